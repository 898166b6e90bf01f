"""The user × item matrix: CSR in which each user's row is laid out as training, validation, then test items.

Any run of neighbouring parts is thus one span, so no union of splits is ever built.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dist_iova.parallel.threads import map_threaded, run_threaded
from dist_iova.store.chunks import edges, tally

PARTS = 3
COLUMNS = "indices", "ratings", "weights", "times", "returned"

Mask = NDArray[np.bool_]


class Parts(NamedTuple):
    start: int
    stop: int


TRAIN, VALIDATION, TEST, EVERYTHING = Parts(0, 1), Parts(1, 2), Parts(2, 3), Parts(0, 3)


@dataclass(frozen=True)
class Matrix:
    """Each user's distinct items, which rise within a part, or each user's events, which are in time order there."""

    offsets: NDArray[np.int64]  # part p of user u is indices[offsets[3u + p]:offsets[3u + p + 1]]
    indices: NDArray[np.int32]
    items: int
    ratings: NDArray[np.float32] | None = None  # beside `indices`, NaN where the log gave none
    trained: Mask | None = None  # where users are held out, those that are not
    weights: NDArray[np.float32] | None = None  # of a pair, the sum over its events in that part. None is all 1
    times: NDArray[np.float64] | None = None  # of events, in seconds
    returned: NDArray[np.float64] | None = None  # of events: when the user took each back, or infinity
    events: "Matrix | None" = None  # those behind the pairs, if the log has times

    @classmethod
    def from_lengths(
        cls,
        lengths: NDArray[np.integer],
        indices: NDArray[np.integer],
        items: int,
        ratings: NDArray[np.float32] | None = None,
        **columns: Any,
    ) -> "Matrix":
        """`lengths` has a row for each user, with the sizes of its leading parts."""
        offsets = np.zeros(PARTS * len(lengths) + 1, np.int64)
        offsets[1:].reshape(-1, PARTS)[:, : lengths.shape[1]] = lengths
        return cls(np.cumsum(offsets, out=offsets), indices.astype(np.int32, copy=False), items, ratings, **columns)

    @classmethod
    def of_events(cls, events: "Matrix") -> "Matrix":
        """Returns the distinct pairs of `events`, each in the first part that has it."""
        pairs = events._merged(repeats=False)
        if events.times is None:
            return pairs
        return replace(pairs, events=events if events._is_in_time_order() else events.rearranged(events.parts()))

    def with_repeats(self) -> "Matrix":
        """Returns the distinct items of each part's events, with those that an earlier part has too."""
        return self if self.events is None else replace(self.events._merged(repeats=True), events=self.events)

    @property
    def users(self) -> int:
        return len(self.offsets) // PARTS

    @property
    def columns(self) -> dict[str, NDArray[Any]]:
        """The arrays that have a value for each entry."""
        return {name: array for name in COLUMNS if (array := getattr(self, name)) is not None}

    @cached_property
    def row_offsets(self) -> NDArray[np.int64]:
        return np.ascontiguousarray(self.offsets[::PARTS])

    def lengths(self, parts: Parts) -> NDArray[np.int64]:
        return self.offsets[parts.stop :: PARTS][: self.users] - self.offsets[parts.start : -1 : PARTS]

    def bounds(self, users: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.offsets[PARTS * users[:, None] + np.arange(PARTS + 1)]

    def parts(self) -> NDArray[np.int8]:
        """Returns the part of each entry."""
        return np.repeat(np.tile(np.arange(PARTS, dtype=np.int8), self.users), np.diff(self.offsets))

    def chunks(self) -> Iterator[tuple[slice, slice]]:
        """Yields a bounded number of whole users at a time, with the places of their entries."""
        for first, last in pairwise(edges(self.row_offsets)):
            yield slice(first, last), slice(self.row_offsets[first], self.row_offsets[last])

    def owners(self, users: slice) -> NDArray[np.int64]:
        """Returns the user of each entry of these users."""
        return np.repeat(np.arange(users.start, users.stop), np.diff(self.row_offsets[users.start : users.stop + 1]))

    def take(self, users: NDArray[np.int64]) -> "Matrix":
        """Returns a compact copy of these users' rows."""
        columns = {
            name: pa.LargeListArray.from_arrays(self.row_offsets, array).take(users).values.to_numpy().copy()
            for name, array in self.columns.items()
        }
        events = self.events and self.events.take(users)
        return Matrix.from_lengths(np.diff(self.bounds(users)), items=self.items, events=events, **columns)

    def without(self, dropped: Mask) -> "Matrix":
        """Returns the same rows less some entries. It leaves `events` as they are."""
        if not dropped.any():
            return self
        kept, offsets = ~dropped, self.offsets - np.searchsorted(np.flatnonzero(dropped), self.offsets)
        return self._with(offsets, {name: array[kept] for name, array in self.columns.items()})

    def renumbered(self, new_index: NDArray[np.int32], items: int) -> "Matrix":
        """Returns the same rows over another catalogue, less the entries whose new index is negative."""
        indices = np.empty_like(self.indices)
        for _, places in self.chunks():
            indices[places] = new_index[self.indices[places]]
        events = self.events and self.events.renumbered(new_index, items)
        return replace(self, indices=indices, items=items, events=events).without(indices < 0)

    def among(self, users: Mask, items: Mask) -> "Matrix":
        """Returns the matrix of these users and items, which keep their order."""
        matrix = self if users.all() else self.take(np.flatnonzero(users))
        new_index = np.where(items, np.cumsum(items, dtype=np.int32) - 1, -1)
        return matrix if items.all() else matrix.renumbered(new_index, int(items.sum()))

    def rearranged(self, parts: NDArray[np.int8]) -> "Matrix":
        """Returns a copy with each entry in the part given. It leaves `events` as they are."""
        columns = {name: np.empty_like(array) for name, array in self.columns.items()}
        offsets = np.zeros_like(self.offsets)
        for users, places in self.chunks():
            span = (self.owners(users) - users.start) * PARTS + parts[places]
            if self.times is None:
                order = np.argsort(span << 32 | self.indices[places], kind="stable")
            else:
                order = np.lexsort((self.indices[places], self.times[places], span))
            sizes = offsets[1:][PARTS * users.start : PARTS * users.stop]
            sizes[:] = np.bincount(span, minlength=len(sizes))
            for name, array in self.columns.items():
                columns[name][places] = array[places][order]
        return self._with(np.cumsum(offsets, out=offsets), columns)

    def parts_in(self, pairs: "Matrix") -> NDArray[np.int8]:
        """Returns, for each entry, the part of its user and item in `pairs`, which has them all."""
        found, parts = np.empty(len(self.indices), np.int8), pairs.parts()

        def look_up(chunk: tuple[slice, slice]) -> None:
            users, places = chunk
            theirs = slice(pairs.row_offsets[users.start], pairs.row_offsets[users.stop])
            keys = pairs.owners(users) << 32 | pairs.indices[theirs]
            order, wanted = np.argsort(keys, kind="stable"), self.owners(users) << 32 | self.indices[places]
            found[places] = parts[theirs][order][np.searchsorted(keys[order], wanted)]

        run_threaded(look_up, self.chunks())
        return found

    def count(self, marked: Mask) -> NDArray[np.int64]:
        """Returns how many entries are marked in each part of each user."""
        return tally(marked, self.offsets).reshape(-1, PARTS)

    def training_users(self) -> NDArray[np.int64]:
        return np.arange(self.users) if self.trained is None else np.flatnonzero(self.trained)

    def training_lengths(self) -> NDArray[np.int64]:
        """The first part of a user who is held out is a history to score from, and is never trained on."""
        return self.lengths(TRAIN) * (True if self.trained is None else self.trained)

    def in_training(self, array: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """Yields the training entries of one of the columns, a bounded chunk at a time."""
        for users, places in self.chunks():
            sizes = np.diff(self.offsets[PARTS * users.start : PARTS * users.stop + 1])
            chosen = np.zeros(len(sizes), bool)
            chosen[TRAIN.start :: PARTS] = True if self.trained is None else self.trained[users]
            yield array[places][np.repeat(chosen, sizes)]

    def training_counts(self) -> NDArray[np.int64]:
        """Returns how many users have each item in their training part."""
        counts = np.zeros(self.items, np.int64)
        for indices in self.in_training(self.indices):
            np.add.at(counts, indices, 1)
        return counts

    def recent_counts(self, half_life: float) -> NDArray[np.float64]:
        """Returns each item's number of training events. One that is `half_life` older than the last counts half."""
        events, counts = self.events, np.zeros(self.items)
        assert events is not None
        assert events.times is not None
        now = max(times.max(initial=-np.inf) for times in events.in_training(events.times))
        for indices, times in zip(events.in_training(events.indices), events.in_training(events.times), strict=True):
            np.add.at(counts, indices, np.exp2((times - now) / half_life))
        return counts

    def _with(self, offsets: NDArray[np.int64], columns: dict[str, Any]) -> "Matrix":
        return replace(self, offsets=offsets, **columns)

    def _is_in_time_order(self) -> bool:
        assert self.times is not None
        falls = np.flatnonzero(self.times[1:] < self.times[:-1]) + 1
        return bool((self.offsets[np.searchsorted(self.offsets, falls)] == falls).all())

    def _merged(self, *, repeats: bool) -> "Matrix":
        """Events of one item in one part merge, with the greatest of their ratings and the sum of their weights."""
        size, done, sizes, parts = len(self.indices), 0, np.zeros((self.users, PARTS), np.int64), self.parts()
        indices, weights = np.empty(size, np.int32), np.empty(size, np.float32)
        ratings = None if self.ratings is None else np.empty(size, np.float32)

        def merge(chunk: tuple[slice, slice]) -> list[NDArray[Any]]:
            users, places = chunk
            keys = ((self.owners(users) - users.start) * PARTS + parts[places]) << 32 | self.indices[places]
            order = np.argsort(keys)
            firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
            span, item = np.divmod(keys[order[firsts]], 1 << 32)
            kept = np.arange(len(span))
            if not repeats:
                kept = np.sort(np.unique(span // PARTS << 32 | item, return_index=True)[1])
            sizes[users] = np.bincount(span[kept], minlength=sizes[users].size).reshape(-1, PARTS)
            given = np.ones(len(keys)) if self.weights is None else self.weights[places][order].astype(np.float64)
            rated = [] if self.ratings is None else [np.fmax.reduceat(self.ratings[places][order], firsts)]
            return [column[kept] for column in (item, np.add.reduceat(given, firsts), *rated)]

        for item, weight, *rating in map_threaded(merge, self.chunks()):
            place, done = slice(done, done + len(item)), done + len(item)
            indices[place], weights[place] = item, weight
            if ratings is not None:
                (ratings[place],) = rating
        rated, weighed = None if ratings is None else ratings[:done], weights[:done]
        merged = Matrix.from_lengths(sizes, indices[:done], self.items, rated, trained=self.trained)
        return merged if (weighed == 1).all() else replace(merged, weights=weighed)
