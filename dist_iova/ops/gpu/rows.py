"""Reading sparse rows inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def span(spans: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The row's user, where its entries start, and how many it has."""
    start = tl.load(spans + 3 * row + 1)
    return tl.load(spans + 3 * row), start, (tl.load(spans + 3 * row + 2) - start).to(tl.int32)


@triton.jit
def entries_in_tile(
    items: tl.tensor, done: tl.tensor, length: tl.tensor, first: tl.tensor, width: tl.tensor, ENTRIES: tl.constexpr
) -> tl.tensor:
    """A row's next entries as columns of the tile that starts at item `first`, and which of them are in it."""
    at = done + tl.arange(0, ENTRIES)
    columns = tl.load(items + at, at < length, other=-1) - first
    return columns, (columns >= 0) & (columns < width)
