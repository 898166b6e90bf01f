"""Products over a list of (row, item) pairs, for the sampled head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PAIRS, _COLUMNS = 16, 128


@triton.jit(do_not_specialize=["count"])
def _pair_scores(
    hidden: tl.tensor,
    weights: tl.tensor,
    width: tl.tensor,
    row: tl.tensor,
    item: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    left = hidden + tl.load(row + pairs, pairs < count, other=0)[:, None] * width
    right = weights + tl.load(item + pairs, pairs < count, other=0)[:, None] * width
    terms = tl.zeros((PAIRS, COLUMNS), tl.float32)
    for done in range(0, width, COLUMNS):
        columns = done + tl.arange(0, COLUMNS)[None, :]
        terms += tl.load(left + columns, columns < width, other=0.0) * tl.load(
            right + columns, columns < width, other=0.0
        )
    tl.store(out + pairs, tl.sum(terms, 1), pairs < count)


@triton.jit(do_not_specialize=["count", "first", "height"])
def _pair_sums(
    line: tl.tensor,
    source: tl.tensor,
    source_line: tl.tensor,
    factor: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    target, factors = (
        tl.load(line + pairs, pairs < count, other=0) - first,
        tl.load(factor + pairs, pairs < count, other=0.0),
    )
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = ((target >= 0) & (target < height) & (factors != 0))[:, None] & (columns < width)
    values = tl.load(
        source + tl.load(source_line + pairs, pairs < count, other=0)[:, None] * width + columns, mask, other=0.0
    )
    tl.atomic_add(out + target[:, None] * width + columns, factors[:, None] * values, mask, sem="relaxed")


def pair_scores(hidden: Tensor, weights: Tensor, row: Tensor, item: Tensor) -> Tensor:
    out = torch.empty(len(row), device=row.device)
    _pair_scores[(triton.cdiv(len(row), _PAIRS),)](
        hidden.contiguous(), weights, weights.shape[1], row, item, len(row), out, PAIRS=_PAIRS, COLUMNS=_COLUMNS
    )
    return out


def pair_sums(tile: slice, line: Tensor, source: Tensor, source_line: Tensor, factor: Tensor) -> Tensor:
    out, width = source.new_zeros(tile.stop - tile.start, source.shape[1]), source.shape[1]
    pairs = line, source.contiguous(), source_line, factor.contiguous(), len(line)
    _pair_sums[triton.cdiv(len(line), _PAIRS), triton.cdiv(width, _COLUMNS)](
        *pairs, out, tile.start, len(out), width, PAIRS=_PAIRS, COLUMNS=_COLUMNS
    )
    return out
