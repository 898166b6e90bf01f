"""Exact in two stages: the k blocks with the greatest keys hold the k greatest keys, and keys never tie."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_iova.ops.gpu.head import load_logits
from dist_iova.ops.gpu.rows import entries_in_tile, span
from dist_iova.store.rows import Rows

_BLOCK, _BLOCKS, _ENTRIES = 16, 128, 128


@triton.jit(do_not_specialize=["first"])
def _hide(
    scores: tl.tensor, width: tl.tensor, first: tl.tensor, items: tl.tensor, spans: tl.tensor, ENTRIES: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    _, start, length = span(spans, row)
    for done in range(0, length, ENTRIES):
        columns, inside = entries_in_tile(items + start, done, length, first, width, ENTRIES)
        tl.store(scores + row * width + columns, -float("inf"), inside)


@triton.jit(do_not_specialize=["first"])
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


def keep_best(scores: Tensor, bias: Tensor, first: int, seen: Rows, best: Tensor) -> Tensor:
    (rows, width), k = scores.shape, best.shape[1]

    def keys(chosen: Tensor | None, count: int) -> Tensor:
        out = best.new_empty(rows, count if chosen is None else count * _BLOCK)
        _keys[rows, triton.cdiv(count, _BLOCKS)](
            scores, bias, width, first, chosen, count, out, BLOCK=_BLOCK, BLOCKS=_BLOCKS
        )
        return out

    _hide[(rows,)](scores, width, first, seen.items, seen.spans, ENTRIES=_ENTRIES)
    chosen = keys(None, width // _BLOCK).topk(min(k, width // _BLOCK), sorted=False).indices.contiguous()
    return torch.cat([best, keys(chosen, chosen.shape[1])], 1).topk(k, sorted=False).values


def best_first(best: Tensor) -> Tensor:
    return best.sort(descending=True).values
