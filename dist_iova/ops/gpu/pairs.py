"""Products over a list of (row, item) pairs, for the sampled head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MOST_COLUMNS = 1024  # EASE's rows are as wide as the catalogue


@triton.jit
def _pair_scores(
    hidden: tl.tensor,
    weights: tl.tensor,
    width: tl.tensor,
    row: tl.tensor,
    item: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    left = tl.load(hidden + tl.load(row + pair) * width + columns, columns < width, other=0.0)
    right = tl.load(weights + tl.load(item + pair) * width + columns, columns < width, other=0.0)
    tl.store(out + pair, tl.sum(left * right, 0))


@triton.jit
def _pair_sums(
    line: tl.tensor,
    source: tl.tensor,
    source_line: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0)
    target, columns = tl.load(line + pair), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < tl.where((target >= 0) & (target < height), width, 0)
    terms = tl.load(factor + pair) * tl.load(source + tl.load(source_line + pair) * width + columns, mask, other=0.0)
    tl.atomic_add(out + target * width + columns, terms, mask, sem="relaxed")


def pair_scores(hidden: Tensor, weights: Tensor, row: Tensor, item: Tensor) -> Tensor:
    out, width = torch.empty(len(row), device=row.device), weights.shape[1]
    _pair_scores[(len(row),)](hidden.contiguous(), weights, width, row, item, out, BLOCK=triton.next_power_of_2(width))
    return out


def pair_sums(tile: slice, line: Tensor, source: Tensor, source_line: Tensor, factor: Tensor) -> Tensor:
    out, width = source.new_zeros(tile.stop - tile.start, source.shape[1]), source.shape[1]
    pairs = line - tile.start, source.contiguous(), source_line, factor.contiguous()
    block = min(triton.next_power_of_2(width), _MOST_COLUMNS)
    _pair_sums[len(line), triton.cdiv(width, block)](*pairs, out, len(out), width, BLOCK=block)
    return out
