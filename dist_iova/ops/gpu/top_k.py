"""Exact in two stages: the k blocks with the greatest keys hold the k greatest keys, and keys never tie."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_iova.ops.gpu.head import load_logits
from dist_iova.ops.gpu.rows import entries_in_tile, span
from dist_iova.store.rows import Rows

_BLOCK, _BLOCKS, _ENTRIES = 16, 128, 128
_MOST_SELECTED = 4096  # keys of a row that are held in registers
_LEAST_KEY, _GREATEST_KEY = tl.constexpr(-(2**63)), tl.constexpr(2**63 - 1)


@triton.jit(do_not_specialize=["first"])
def _hide(
    scores: tl.tensor, width: tl.tensor, first: tl.tensor, items: tl.tensor, spans: tl.tensor, ENTRIES: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    _, start, length = span(spans, row)
    for done in range(0, length, ENTRIES):
        columns, inside = entries_in_tile(items + start, done, length, first, width, ENTRIES)
        tl.store(scores + row * width + columns, -float("inf"), inside)


@triton.jit(do_not_specialize=["first", "count"])
def _keys(
    scores: tl.tensor,
    bias: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Write each block's greatest key or, given `chosen` blocks, all of their keys."""
    row = tl.program_id(0).to(tl.int64)
    places, offsets = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS), tl.arange(0, BLOCK)
    valid, blocks = places < count, places
    if chosen is not None:
        blocks = tl.load(chosen + row * count + places, valid, other=0).to(tl.int32)
    columns = blocks[:, None] * BLOCK + offsets[None, :]
    values = load_logits(scores + row * width, bias, columns, valid[:, None])
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # -0 ties with +0
    keys = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) + (0xFFFFFFFF - (first + columns).to(tl.int64))
    if chosen is not None:
        tl.store(out + (row * count + places[:, None]) * BLOCK + offsets[None, :], keys, valid[:, None])
    else:
        tl.store(out + row * count + places, tl.max(keys, 1), valid)


@triton.jit(do_not_specialize=["count", "k"])
def _select(
    keys: tl.tensor, count: tl.tensor, out: tl.tensor, k: tl.tensor, PLACES: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Writes a row's k greatest keys, or their places, in no order. A bisection finds a bound that just k exceed."""
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    values = tl.load(keys + row * count + at, at < count, other=_LEAST_KEY)
    low, high = tl.min(tl.where(at < count, values, _GREATEST_KEY), 0) - 1, tl.max(values, 0)
    above = count + 0 * row
    while (above > k) & (low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        found = tl.sum((values > middle).to(tl.int32), 0).to(tl.int64)
        low, high = tl.where(found >= k, middle, low), tl.where(found >= k, high, middle)
        above = tl.where(found >= k, found, above)
    # Only the key of "no item" can tie, and it is the least: those above it come first.
    sure = values > tl.where(above > k, high, low)
    slots = tl.cumsum(sure.to(tl.int32), 0) - 1
    tl.store(out + row * k + slots, at.to(tl.int64) if PLACES else values, sure)
    tl.store(out + row * k + at, high, (at >= tl.sum(sure.to(tl.int32), 0)) & (at < k))


def _greatest(keys: Tensor, k: int, *, places: bool = False) -> Tensor:
    if keys.shape[1] > _MOST_SELECTED:
        return keys.topk(k, sorted=False)[places].contiguous()
    out, width = keys.new_empty(len(keys), k), max(triton.next_power_of_2(keys.shape[1]), _MOST_SELECTED // 2)
    _select[(len(keys),)](keys, keys.shape[1], out, k, PLACES=places, WIDTH=width, num_warps=width // 1024)
    return out


def keep_best(scores: Tensor, bias: Tensor, first: int, seen: Rows, best: Tensor) -> Tensor:
    (rows, width), k = scores.shape, best.shape[1]

    def keys(chosen: Tensor | None, count: int) -> Tensor:
        out = best.new_empty(rows, count if chosen is None else count * _BLOCK)
        _keys[rows, triton.cdiv(count, _BLOCKS)](
            scores, bias, width, first, chosen, count, out, BLOCK=_BLOCK, BLOCKS=_BLOCKS
        )
        return out

    _hide[(rows,)](scores, width, first, seen.items, seen.spans, ENTRIES=_ENTRIES)
    chosen = _greatest(keys(None, width // _BLOCK), min(k, width // _BLOCK), places=True)
    return _greatest(torch.cat([best, keys(chosen, chosen.shape[1])], 1), k)


def best_first(best: Tensor) -> Tensor:
    return best.sort(descending=True).values
