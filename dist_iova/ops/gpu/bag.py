import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_iova.ops.gpu.noise import random_bits, row_state
from dist_iova.ops.gpu.rows import entries_in_tile, span
from dist_iova.ops.noise import Dropout
from dist_iova.store.rows import Rows

_ENTRIES, _COLUMNS = 64, 64


@triton.jit(do_not_specialize=["first", "height", "vectors", "salt", "threshold"])
def _bag(
    table: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    hidden: tl.tensor,
    vectors: tl.tensor,
    items: tl.tensor,
    spans: tl.tensor,
    salt: tl.tensor,
    step: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    VECTOR: tl.constexpr,
    BACKWARD: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum a row's kept entries of `table` into `hidden` or, going backward, add `hidden` to each of them."""
    row, width = tl.program_id(0).to(tl.int64), vectors * VECTOR
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    user, start, length = span(spans, row)
    state = row_state(salt, step, user)
    value = gain / tl.sqrt(tl.maximum(length, 1).to(tl.float32))
    terms = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    if BACKWARD:
        terms += value * tl.load(hidden + row * width + columns, columns < width, other=0.0)[None, :]
    for done in range(0, length, ENTRIES):
        lines, kept = entries_in_tile(items + start, done, length, first, height, ENTRIES)
        kept = kept & (random_bits(state, lines + first) >= threshold)
        cells = table + lines[:, None].to(tl.int64) * width + columns[None, :]
        mask = kept[:, None] & (columns < width)[None, :]
        if BACKWARD:
            tl.atomic_add(cells, terms, mask, sem="relaxed")
        else:
            terms += tl.load(cells, mask, other=0.0)
    if not BACKWARD:
        tl.store(hidden + row * width + columns, value * tl.sum(terms, 0), columns < width)


def _launch(table: Tensor, first: int, hidden: Tensor, rows: Rows, dropout: Dropout, backward: bool) -> None:
    height, width = table.shape
    vector = 1 if width % 4 else 4  # Triton would itself use wide loads only where 16 divides the width
    noise = *dropout.stream, dropout.threshold, dropout.gain
    _bag[rows.size, triton.cdiv(width, _COLUMNS)](
        table,
        first,
        height,
        hidden,
        width // vector,
        *rows[:2],
        *noise,
        VECTOR=vector,
        BACKWARD=backward,
        ENTRIES=_ENTRIES,
        COLUMNS=_COLUMNS,
    )


def bag(weights: Tensor, first: int, rows: Rows, dropout: Dropout) -> Tensor:
    hidden = weights.new_empty(rows.size, weights.shape[1])
    _launch(weights, first, hidden, rows, dropout, backward=False)
    return hidden


def bag_gradient(tile: slice, rows: Rows, dropout: Dropout, upstream: Tensor) -> Tensor:
    gradient = torch.zeros(tile.stop - tile.start, upstream.shape[1], device=upstream.device)
    _launch(gradient, tile.start, upstream, rows, dropout, backward=True)
    return gradient
