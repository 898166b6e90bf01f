import triton
import triton.language as tl
from torch import Tensor

from dist_iova.ops.gpu.rows import entries_in_tile, span
from dist_iova.store.rows import Rows

_BLOCK, _ENTRIES, _WARPS = 2048, 256, 8


@triton.jit
def load_logits(logits: tl.tensor, bias: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(logits + columns, mask, other=0.0).to(tl.float32) + tl.load(
        bias + columns, mask, other=-float("inf")
    )


@triton.jit
def _add_log_sum_exp(
    logits: tl.tensor, bias: tl.tensor, width: tl.tensor, normaliser: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    peak = tl.load(normaliser + row)
    total = tl.full((), 1.0, tl.float32)
    for done in range(0, width, BLOCK):
        columns = done + tl.arange(0, BLOCK)
        values = load_logits(logits + row * width, bias, columns, columns < width)
        higher = tl.maximum(peak, tl.max(values, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher), 0)
        peak = higher
    tl.debug_barrier()
    tl.store(normaliser + row, peak + tl.log(total))


@triton.jit(do_not_specialize=["first"])
def _logits_to_gradient(
    logits: tl.tensor,
    bias: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    items: tl.tensor,
    spans: tl.tensor,
    normaliser: tl.tensor,
    losses: tl.tensor,
    BLOCK: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    _, start, length = span(spans, row)
    shift = 0.0
    if normaliser is not None:
        shift = tl.load(normaliser + row)

    sparse = tl.zeros((ENTRIES,), tl.float32)
    for done in range(0, length, ENTRIES):
        targets, inside = entries_in_tile(items + start, done, length, first, width, ENTRIES)
        sparse += tl.where(inside, load_logits(logits, bias, targets, inside) - shift, 0.0)

    # The three passes touch the same cells from different threads.
    tl.debug_barrier()
    dense = tl.zeros((BLOCK,), tl.float32)
    for done in range(0, width, BLOCK):
        columns = done + tl.arange(0, BLOCK)
        values = load_logits(logits, bias, columns, columns < width)
        if normaliser is not None:
            gradient = length * tl.exp(values - shift)
        else:
            small = tl.exp(-tl.abs(values))
            # 1 + small would round away the many tiny terms that a large catalogue adds up.
            dense += tl.maximum(values, 0.0) + tl.where(small < 1e-2, small - small * small / 2, tl.log(1 + small))
            gradient = tl.where(values > 0, 1.0, small) / (1 + small)
        tl.store(logits + columns, gradient, columns < width)

    tl.debug_barrier()
    for done in range(0, length, ENTRIES):
        targets, inside = entries_in_tile(items + start, done, length, first, width, ENTRIES)
        tl.store(logits + targets, tl.load(logits + targets, inside, other=0.0).to(tl.float32) - 1, inside)
    tl.atomic_add(losses + row, tl.sum(dense, 0) - tl.sum(sparse, 0), sem="relaxed")


def add_log_sum_exp(logits: Tensor, bias: Tensor, normaliser: Tensor) -> None:
    _add_log_sum_exp[(len(logits),)](logits, bias, len(bias), normaliser, BLOCK=_BLOCK, num_warps=_WARPS)


def logits_to_gradient(
    logits: Tensor, bias: Tensor, first: int, rows: Rows, normaliser: Tensor | None, losses: Tensor
) -> None:
    _logits_to_gradient[(len(logits),)](
        logits, bias, len(bias), first, *rows[:2], normaliser, losses, BLOCK=_BLOCK, ENTRIES=_ENTRIES, num_warps=_WARPS
    )
