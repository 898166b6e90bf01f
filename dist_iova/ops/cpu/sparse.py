"""Products of sparse rows that carry values, for the models that are solved rather than trained."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, add_scaled, array, f32, helper, kernel
from dist_iova.store.rows import Rows

_LANES = 64  # rows are dealt to these in turn, because neighbours are often alike in length


@helper
def value_at(values: Array | None, place: int) -> f32:
    if values is None:
        return f32(1)
    return values[place]


@kernel
def _row_sums(factors: Array, items: Array, spans: Array, values: Array | None, out: Array) -> None:
    for lane in prange(_LANES):
        for row in range(lane, len(spans), _LANES):
            out[row] = 0
            for place in range(spans[row, 1], spans[row, 2]):
                add_scaled(out[row], factors[items[place]], value_at(values, place))


@kernel
def _row_grams(factors: Array, items: Array, spans: Array, vectors: Array, out: Array) -> None:
    for lane in prange(_LANES):
        for row in range(lane, len(spans), _LANES):
            vector, total = vectors[row], out[row]
            total[:] = 0
            for item in items[spans[row, 1] : spans[row, 2]]:
                factor, score = factors[item], f32(0)
                for column in range(len(vector)):
                    score += factor[column] * vector[column]
                add_scaled(total, factor, score)


@kernel
def _sparse_product(
    items: Array, spans: Array, values: Array | None, columns: Array, right: Array, weights: Array | None, out: Array
) -> None:
    for lane in prange(_LANES):
        for row in range(lane, len(spans), _LANES):
            total = out[row]
            total[:] = 0
            for place in range(spans[row, 1], spans[row, 2]):
                value, line = value_at(values, place), items[place]
                for at in range(np.uint64(right[line, 1]), np.uint64(right[line, 2])):
                    total[np.uint32(columns[at])] += value * value_at(weights, at)


def _arrays(rows: Rows) -> tuple[Array | None, ...]:
    return tuple(None if tensor is None else array(tensor) for tensor in rows[:3])


def row_sums(factors: Tensor, rows: Rows) -> Tensor:
    out = torch.empty(rows.size, factors.shape[1])
    _row_sums(array(factors), *_arrays(rows), array(out))
    return out


def row_grams(factors: Tensor, rows: Rows, vectors: Tensor) -> Tensor:
    out = torch.empty(vectors.shape)
    _row_grams(*map(array, (factors, rows.items, rows.spans, vectors.contiguous(), out)))
    return out


def sparse_product(left: Rows, right: Rows, width: int) -> Tensor:
    out = torch.empty(left.size, width)
    _sparse_product(*_arrays(left), *_arrays(right), array(out))
    return out
