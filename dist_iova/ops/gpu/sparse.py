"""Products of sparse rows that carry values, for the models that are solved rather than trained."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_iova.ops.gpu.pairs import pair_scores, pair_sums
from dist_iova.ops.gpu.rows import entries_in_tile, span
from dist_iova.ops.interface import Mixture
from dist_iova.store.rows import Rows

_ENTRIES = 128


@triton.jit(do_not_specialize=["first"])
def _sparse_product(
    row: tl.tensor,
    line: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    right: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    """Adds one row of the right side, scaled by one entry of the left, to the columns from `first`."""
    pair = tl.program_id(0)
    _, start, length = span(right, tl.load(line + pair))
    out += tl.load(row + pair) * width
    for done in range(0, length, ENTRIES):
        targets, inside = entries_in_tile(columns + start, done, length, first, width, ENTRIES)
        terms = tl.zeros((ENTRIES,), tl.float32) + tl.load(values + pair)
        if weights is not None:
            terms *= tl.load(weights + start + done + tl.arange(0, ENTRIES), inside, other=0.0)
        tl.atomic_add(out + targets, terms, inside, sem="relaxed")


def row_sums(factors: Tensor, rows: Rows) -> Tensor:
    row, item, values = rows.valued_entries()
    return pair_sums(slice(0, rows.size), row, factors, item, values)


def row_grams(factors: Tensor, rows: Rows, vectors: Tensor) -> Tensor:
    row, item = rows.entries()
    return pair_sums(slice(0, rows.size), row, factors, item, pair_scores(vectors, factors, row, item))


def _add_product(out: Tensor, first: int, left: Rows, right: Rows, factor: Tensor | int = 1) -> Tensor:
    row, line, values = left.valued_entries()
    _sparse_product[(len(row),)](row, line, values * factor, *right[:3], out, first, out.shape[1], ENTRIES=_ENTRIES)
    return out


def sparse_product(left: Rows, right: Rows, width: int) -> Tensor:
    return _add_product(torch.zeros(left.size, width, device=left.spans.device), 0, left, right)


def mix(logits: Tensor, tile: slice, mixture: Mixture) -> None:
    logits.add_(mixture.bias[tile]).sigmoid_().pow_(mixture.power).mul_(mixture.share)
    _add_product(logits, tile.start, mixture.history, mixture.by_source, 1 - mixture.share)
