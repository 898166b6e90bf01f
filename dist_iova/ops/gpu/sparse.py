"""Products of sparse rows that carry values, for the models that are solved rather than trained."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_iova.ops.gpu.pairs import pair_scores, pair_sums
from dist_iova.ops.gpu.rows import span
from dist_iova.store.rows import Rows

_ENTRIES = 128


@triton.jit
def _sparse_product(
    row: tl.tensor,
    line: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    right: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    """Adds one row of the right side, scaled by one entry of the left."""
    pair = tl.program_id(0)
    _, start, length = span(right, tl.load(line + pair))
    out += tl.load(row + pair) * width
    for done in range(0, length, ENTRIES):
        at = done + tl.arange(0, ENTRIES)
        terms = tl.zeros((ENTRIES,), tl.float32) + tl.load(values + pair)
        if weights is not None:
            terms *= tl.load(weights + start + at, at < length, other=0.0)
        tl.atomic_add(out + tl.load(columns + start + at, at < length, other=0), terms, at < length, sem="relaxed")


def row_sums(factors: Tensor, rows: Rows) -> Tensor:
    row, item, values = rows.valued_entries()
    return pair_sums(slice(0, rows.size), row, factors, item, values)


def row_grams(factors: Tensor, rows: Rows, vectors: Tensor) -> Tensor:
    row, item = rows.entries()
    return pair_sums(slice(0, rows.size), row, factors, item, pair_scores(vectors, factors, row, item))


def sparse_product(left: Rows, right: Rows, width: int) -> Tensor:
    row, line, values = left.valued_entries()
    out = torch.zeros(left.size, width, device=row.device)
    _sparse_product[(len(row),)](row, line, values, *right[:3], out, width, ENTRIES=_ENTRIES)
    return out
