"""Reading sparse rows inside a kernel."""

import triton
import triton.language as tl

from dist_iova.ops.gpu.types import Pointer, Value


@triton.jit
def span(spans: Pointer, row: Value) -> Value:
    """The row's user, where its entries start, and how many it has."""
    start = tl.load(spans + 3 * row + 1)
    return tl.load(spans + 3 * row), start, (tl.load(spans + 3 * row + 2) - start).to(tl.int32)


@triton.jit
def entries_in_tile(
    items: Pointer, done: Value, length: Value, first: Value, width: Value, ENTRIES: tl.constexpr
) -> Value:
    """The next entries of the row at `items` as columns of the tile that starts at item `first`, and which are in it."""
    at = done + tl.arange(0, ENTRIES)
    columns = tl.load(items + at, at < length, other=-1) - first
    return columns, (columns >= 0) & (columns < width)
