"""Gathers a log's sorted events into matrices: the liked pairs, the events behind them, and the dislikes."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
from numpy.typing import DTypeLike, NDArray

from dist_iova.ingest.columns import ColumnChooser, Layout
from dist_iova.ingest.events import EventBatch, read_events
from dist_iova.ingest.limits import require_memory
from dist_iova.parallel.threads import map_threaded
from dist_iova.storage.failures import explaining_full_disk
from dist_iova.store.chunks import chunks_of, from_rows
from dist_iova.store.matrix import Mask, Matrix


@dataclass(frozen=True)
class Log:
    """Ids are in order of length, then text, so the order of the rows and the type of the file change nothing."""

    matrix: sp.csr_array  # the pairs that are liked in the end: of ratings if there are any, and else boolean
    user_ids: pa.Array
    item_ids: pa.Array
    dropped: dict[str, int]  # rows, by cause
    layout: Layout  # of the first source
    weights: NDArray[np.float32] | None  # beside the matrix's entries
    ranks: NDArray[np.int32] | None  # beside them too: they compare as the first times of one user's pairs do
    events: Matrix | None  # if there are times: all that were positive when they happened
    disliked: Matrix | None
    dated: bool

    @property
    def unreturned_events(self) -> Matrix | None:
        """The events behind `matrix`: those that were never taken back."""
        if self.events is None or self.events.returned is None:
            return self.events
        return replace(self.events, returned=None).without(self.events.returned < np.inf)


def read_log(sources: Any, chooser: ColumnChooser, *, ranked: bool = False) -> Log:
    """Read a log. With `ranked`, it has `ranks`."""
    with _spooling() as (pairs, events, dislikes):
        with read_events(sources, chooser) as found:
            require_memory(found.rows * (9 + 3 * found.rated + 12 * found.timed), found.name)
            returned, liked, min_rating = 0, 0, chooser.settings.min_rating
            for batch, timed in map_threaded(lambda batch: (batch, _in_time_order(batch)), found.batches()):
                pair = batch.user.astype(np.int64) << 32 | batch.item
                returns = _return_times(batch, pair, min_rating) if found.disliked.get("negative") else None
                stands = batch.liked if returns is None else batch.liked & (returns == np.inf)
                liked += int(np.count_nonzero(stands))
                returned += int(np.count_nonzero(batch.liked & ~stands))
                _add_pairs(pairs, batch, pair, stands, ranked)
                if not stands.all():
                    firsts = _firsts(pair)
                    unliked = firsts[~np.logical_or.reduceat(stands, firsts)]
                    dislikes.add(batch.user[unliked], indices=batch.item[unliked])
                if timed is not None:
                    _add_events(events, batch, *timed, returns)
        users, items = len(found.user_ids), len(found.item_ids)
        dropped = found.dropped | found.disliked | ({"returned": returned} if returned else {})
        indices = pairs.column("indices", np.int32)
        return Log(
            from_rows(
                pairs.lengths(users),
                indices,
                pairs.column("ratings", np.float32) if found.rated else np.ones(len(indices), bool),
                items,
            ),
            found.user_ids,
            found.item_ids,
            dropped | {"duplicate": liked - len(indices)},
            found.layout,
            pairs.column("weights", np.float32) if found.weighted or liked > len(indices) else None,
            pairs.column("ranks", np.int32) if ranked else None,
            events.matrix(users, items, skipped=() if returned else ("returned",)) if found.timed else None,
            dislikes.matrix(users, items),
            found.dated,
        )


def shrink(log: Log, users: Mask, items: Mask) -> Log:
    """Returns the log of these users and items. It takes over the arrays of `log`, which is of no more use."""
    if users.all() and items.all():
        return log
    matrix, count = log.matrix, int(items.sum())
    lengths = _compact(matrix.indptr, matrix.indices, [matrix.data, log.weights, log.ranks], users, items)
    size = int(lengths.sum())

    def shrunk(rows: Matrix) -> Matrix:
        others = [array for name, array in rows.columns.items() if name != "indices"]
        lengths = _compact(rows.row_offsets, rows.indices, others, users, items)
        columns = {name: array[: lengths.sum()] for name, array in rows.columns.items()}
        return Matrix.from_lengths(lengths[:, None], items=count, **columns)

    return replace(
        log,
        matrix=from_rows(lengths, matrix.indices[:size], matrix.data[:size], count),
        user_ids=log.user_ids.filter(users),
        item_ids=log.item_ids.filter(items),
        weights=None if log.weights is None else log.weights[:size],
        ranks=None if log.ranks is None else log.ranks[:size],
        events=log.events and shrunk(log.events),
        disliked=log.disliked and shrunk(log.disliked),
    )


def _compact(
    starts: NDArray[np.integer], indices: NDArray[np.int32], others: Sequence[Any], users: Mask, items: Mask
) -> NDArray[np.int64]:
    """Move the entries of these users and items to the front, renumber the items, and return the rows' lengths."""
    new_index, done = np.cumsum(items, dtype=np.int32) - 1, 0
    lengths = np.zeros(len(users), np.int64)
    for chunk in chunks_of(starts, "Filtering"):
        kept = items.take(indices[chunk.events]) & np.repeat(users[chunk.users], chunk.lengths)
        lengths[chunk.users] = chunk.tally(kept)
        place = slice(done, done + int(lengths[chunk.users].sum()))
        indices[place], done = new_index.take(indices[chunk.events][kept]), place.stop
        for array in others:
            if array is not None:
                array[place] = array[chunk.events][kept]
    return lengths[users]


class _Spool:
    """Columns that grow on disk, and come into memory only once their length is known."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.types: dict[str, DTypeLike] = {}
        self._lengths: list[tuple[int, NDArray[np.int64]]] = []  # of consecutive users, from the first
        folder.mkdir()

    def add(self, users: NDArray[np.int32], **columns: NDArray[Any] | None) -> None:
        if len(users):
            self._lengths.append((int(users[0]), np.bincount(users - users[0])))
        for name, array in columns.items():
            if array is not None:
                self.types[name] = array.dtype
                with explaining_full_disk(self.folder), (self.folder / name).open("ab") as file:
                    file.write(array.data)

    def lengths(self, users: int) -> NDArray[np.int64]:
        lengths = np.zeros(users, np.int64)
        for first, some in self._lengths:
            lengths[first : first + len(some)] = some
        return lengths

    def column(self, name: str, kind: DTypeLike) -> NDArray[Any]:
        return np.fromfile(self.folder / name, kind) if name in self.types else np.zeros(0, kind)

    def matrix(self, users: int, items: int, skipped: tuple[str, ...] = ()) -> Matrix | None:
        columns = {name: self.column(name, kind) for name, kind in self.types.items() if name not in skipped}
        return Matrix.from_lengths(self.lengths(users)[:, None], items=items, **columns) if columns else None


@contextmanager
def _spooling() -> Iterator[list[_Spool]]:
    with tempfile.TemporaryDirectory(prefix="dist-iova-") as folder:
        yield [_Spool(Path(folder, name)) for name in ("pairs", "events", "dislikes")]


def _firsts(pair: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.flatnonzero(np.append(True, pair[1:] != pair[:-1])[: len(pair)])


def _seconds(nanoseconds: NDArray[np.int64]) -> NDArray[np.float64]:
    whole = nanoseconds // 10**9
    return whole.astype(np.float64) + (nanoseconds - whole * 10**9) / 1e9


def _return_times(batch: EventBatch, pair: NDArray[np.int64], min_rating: float | None) -> NDArray[np.float64]:
    """For each row, when its pair was next taken back, or infinity. A low rating takes back no higher one."""
    back = ~batch.liked
    if min_rating is not None and batch.rating is not None:
        back &= ~(batch.rating < np.float32(min_rating))
    times = np.zeros(len(pair)) if batch.time is None else _seconds(batch.time)
    order = np.flatnonzero(np.isin(pair, pair[back]))
    order = order[np.lexsort((back[order], times[order], pair[order]))]
    places = np.where(back[order], np.arange(len(order)), len(order) - 1)
    following = order[np.minimum.accumulate(places[::-1])[::-1]]
    returns = np.full(len(pair), np.inf)
    returns[order] = np.where(back[following] & (pair[following] == pair[order]), times[following], np.inf)
    return returns


def _add_pairs(spool: _Spool, batch: EventBatch, pair: NDArray[np.int64], stands: Mask, ranked: bool) -> None:
    """Repeats merge, with the greatest of their ratings, the sum of their weights and the earliest of their times."""
    rows = np.flatnonzero(stands)
    firsts = _firsts(pair[rows])
    weights = np.diff(firsts, append=len(rows))
    if batch.weight is not None:
        weights = np.add.reduceat(batch.weight[rows], firsts, dtype=np.float64)
    ranks = None
    if ranked and batch.time is not None:
        ranks = np.minimum.reduceat(np.unique(batch.time[rows], return_inverse=True)[1], firsts).astype(np.int32)
    merged = rows[firsts]
    spool.add(
        batch.user[merged],
        indices=batch.item[merged],
        ratings=None if batch.rating is None else np.fmax.reduceat(batch.rating[rows], firsts),
        weights=weights.astype(np.float32),
        ranks=ranks,
    )


def _in_time_order(batch: EventBatch) -> tuple[NDArray[np.int64], NDArray[np.float64]] | None:
    """Return the liked rows in order of user and time, and every row's seconds, if there are times."""
    if batch.time is None:
        return None
    times, rows = _seconds(batch.time), np.flatnonzero(batch.liked)
    # Complex numbers sort by their real part first, and in a third of lexsort's time.
    rows = rows[np.argsort(batch.user[rows] + 1j * times[rows], kind="stable")]
    # Where a pair repeats at one time, every column is a key, so that the order of the log's rows leaves no trace.
    repeats = np.flatnonzero((np.diff(times[rows]) == 0) & (np.diff(batch.item[rows]) == 0))
    tied, keys = np.union1d(repeats, repeats + 1), (batch.weight, batch.rating, batch.item, times, batch.user)
    rows[tied] = rows[tied][np.lexsort([key[rows[tied]] for key in keys if key is not None])]
    return rows, times


def _add_events(
    spool: _Spool,
    batch: EventBatch,
    rows: NDArray[np.int64],
    times: NDArray[np.float64],
    returns: NDArray[np.float64] | None,
) -> None:
    columns = {"indices": batch.item, "ratings": batch.rating, "weights": batch.weight, "times": times}
    columns["returned"] = returns
    spool.add(batch.user[rows], **{name: array[rows] for name, array in columns.items() if array is not None})
