"""Reads logs as typed events. DuckDB reads the rows and numbers the ids, in bounded memory."""

import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.ingest.columns import ColumnChooser, Layout, stem
from dist_iova.ingest.gathering import Gatherer
from dist_iova.ingest.sorting import sorted_buckets
from dist_iova.ingest.tables import connect, describe
from dist_iova.ingest.text import literal
from dist_iova.ingest.times import Clock
from dist_iova.progress import showing

log = logging.getLogger(__name__)

_DISLIKE = (
    "return(?!ing)|refund|cancel|remov|delet|dislike|thumbs?down|downvote|notinterested|^skip|^hide"
    "|un(like|follow|favou?rite|subscribe|save)"
)


class EventBatch(NamedTuple):
    """All the events of some users, sorted by user and item. Repeats are not merged."""

    user: NDArray[np.int32]
    item: NDArray[np.int32]
    liked: NDArray[np.bool_]
    rating: NDArray[np.float32] | None = None  # NaN where there is none
    time: NDArray[np.int64] | None = None  # nanoseconds since 1970, UTC
    weight: NDArray[np.float32] | None = None  # negative where the column or the event's weight is


@contextmanager
def read_events(sources: Any, chooser: ColumnChooser) -> Iterator["Events"]:
    """Read a path, a glob, a folder, a frame, a scipy matrix, or a list of them, as one log."""
    sources = sources if isinstance(sources, list | tuple) else [sources]
    if not sources:
        raise InputError("No log was given. Give at least one file or table.")
    name = ", ".join(map(describe, sources[:3]))
    with tempfile.TemporaryDirectory(prefix="dist-iova-") as folder, connect(name) as database:
        gathered = Gatherer(database, Path(folder), chooser, name)
        gathered.read(sources)
        yield Events(gathered)


class Events:
    """A log that has been read. Ids are in order of length, then text, so the order of the rows changes nothing.

    The ids include those whose rows were all dropped. `dropped` and `disliked` count rows by cause, and `rows` counts
    those that `batches` delivers, which are all but the dropped ones.
    """

    def __init__(self, gathered: Gatherer) -> None:
        self._gathered, self._database, self.name = gathered, gathered.database, gathered.name
        self.user_ids, self.item_ids = gathered.number("user"), gathered.number("item")
        clock, chooser = gathered.clock(), gathered.chooser
        if clock is None and chooser.in_order:  # the layout then has no time
            clock = Clock(f"place * {10**9}", dated=False)
        self.layout: Layout = gathered.layout
        self.timed, self.dated = clock is not None, clock is not None and clock.dated
        self.weighted = "weight" in self.layout or ("event" in self.layout and bool(chooser.settings.event_weights))

        amount = "coalesce(weight, 1)" if "weight" in self.layout else "1"
        factor = self._event_weight() if "event" in self.layout else "1"
        faults = {"no_id": "user IS NULL OR item IS NULL", "no_rating": "rated_enough IS NULL"}
        faults |= {"no_time": "whole IS NULL"} if "time" in chooser.required else {}
        faults |= {"zero_weight": f"{amount} * {factor} = 0"} if self.weighted else {}
        dislikes = {"below_min_rating": "NOT rated_enough", "negative": f"negative OR least({amount}, {factor}) < 0"}
        causes = [*faults, *dislikes]
        cause = " ".join(f"WHEN {test} THEN {number}" for number, test in enumerate((faults | dislikes).values()))
        rated = "rating" if "rating" in self.layout else "NULL"
        counts = self._database.sql(f"SELECT CASE {cause} END, count(*), count({rated}) FROM events GROUP BY 1")
        found = {None if number is None else causes[number]: rest for number, *rest in counts.fetchall()}
        self.dropped: dict[str, int] = {cause: found.pop(cause, [0])[0] for cause in faults}
        self.disliked: dict[str, int] = {"below_min_rating": 0} | {key: found[key][0] for key in found if key}
        self.rows: int = sum(rows for rows, _ in found.values())
        self.rated = any(ratings for _, ratings in found.values())

        columns = {"liked": f"NOT ({' OR '.join(dislikes.values())})"}
        columns |= {"rating": "coalesce(rating, 'NaN')"} if self.rated else {}
        columns |= {"time": clock.nanoseconds} if clock else {}
        weight = f"(abs({amount} * {factor}) * sign(least({amount}, {factor})))::FLOAT"
        columns |= {"weight": weight} if self.weighted else {}
        self._query = f"""
            SELECT users.code AS "user", items.code AS item, users.bucket,
                   {", ".join(f'{sql} AS "{name}"' for name, sql in columns.items())}
            FROM events JOIN users ON events.user = users.id JOIN items ON item = items.id
            WHERE NOT ({" OR ".join(faults.values())})"""

    def _event_weight(self) -> str:
        """Return SQL for the weight of a row's kind of event, and say what each kind counts for."""
        chooser = self._gathered.chooser
        given = {event.lower(): weight for event, weight in (chooser.settings.event_weights or {}).items()}
        found = self._database.sql(
            "SELECT event, count(*) FROM events GROUP BY 1 HAVING event != '' ORDER BY 2 DESC, 1"
        )
        counts: dict[str, int] = dict(found.fetchall())
        weights = {kind: given.get(kind.lower(), -1 if re.search(_DISLIKE, stem(kind)) else 1) for kind in counts}
        listing = ", ".join(f"{kind}={weights[kind]:g} ({counts[kind]:,} rows)" for kind in list(counts)[:20])
        if not chooser.earlier and (absent := sorted(given.keys() - map(str.lower, counts))):
            if len(absent) == len(given):
                raise InputError(f"{self.name} has no event {absent[0]!r}. Give --event-weight one of {listing}.")
            log.warning("%s has no event %r, which --event-weight names.", self.name, absent[0])
        log.info("%s: events weigh %s. Below 0 is a dislike. --event-weight changes this.", self.name, listing)
        cases = "".join(
            f"WHEN {literal(kind)} THEN {weight}::DOUBLE " for kind, weight in weights.items() if weight != 1
        )
        return f"(CASE event {cases}ELSE 1 END)" if cases else "1"

    def batches(self) -> Iterator[EventBatch]:
        """Yield the events in order of user and item. No user's events are in two batches."""
        done = 0
        with showing("Sorting", lambda: (done / max(self.rows, 1) + self._gathered.query_share()) / 2):
            for columns in sorted_buckets(self._database.sql(self._query), self._gathered.folder):
                done += len(columns["user"])
                yield EventBatch(**columns)
