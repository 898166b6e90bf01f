"""Products over a list of (row, item) pairs, for the sampled head."""

import torch
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, add_scaled, array, f32, kernel


@kernel
def _pair_scores(hidden: Array, weights: Array, row: Array, item: Array, out: Array) -> None:
    for pair in prange(len(out)):
        left, right, total = hidden[row[pair]], weights[item[pair]], f32(0)
        for column in range(len(left)):
            total += left[column] * right[column]
        out[pair] = total


@kernel
def _pair_sums(line: Array, source: Array, source_line: Array, factor: Array, out: Array, threads: int) -> None:
    for thread in prange(threads):
        low, high = len(out) * thread // threads, len(out) * (thread + 1) // threads
        out[low:high] = 0
        for pair in range(len(line)):
            if low <= line[pair] < high and factor[pair] != 0:
                add_scaled(out[line[pair]], source[source_line[pair]], factor[pair])


def pair_scores(hidden: Tensor, weights: Tensor, row: Tensor, item: Tensor) -> Tensor:
    out = torch.empty(len(row))
    _pair_scores(*map(array, (hidden.contiguous(), weights, row, item, out)))
    return out


def pair_sums(tile: slice, line: Tensor, source: Tensor, source_line: Tensor, factor: Tensor) -> Tensor:
    out = torch.empty(tile.stop - tile.start, source.shape[1])
    _pair_sums(
        *map(array, (line - tile.start, source.contiguous(), source_line, factor.contiguous(), out)),
        torch.get_num_threads(),
    )
    return out
