"""Reads logs as typed events, which wait in temporary files and come in sorted batches."""

import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.ingest import sorting
from dist_iova.ingest.columns import ColumnChooser, stem
from dist_iova.ingest.gathering import Gatherer
from dist_iova.ingest.sorting import Numbered
from dist_iova.ingest.tables import connect, describe
from dist_iova.ingest.text import literal
from dist_iova.ingest.times import Clock
from dist_iova.parallel.threads import map_threaded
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
    with tempfile.TemporaryDirectory(prefix="dist-iova-") as folder:
        with connect(name) as database:
            gathered = Gatherer(database, Path(folder), chooser, name)
            gathered.read(sources)
            events = Events(gathered)
        yield events


class Events:
    """A log that has been read. Ids are in order of length, then text, so the order of the rows changes nothing.

    The ids include those whose rows were all dropped. `dropped` and `disliked` count rows by cause, and `rows` counts
    those that `batches` delivers, which are all but the dropped ones.
    """

    def __init__(self, gathered: Gatherer) -> None:
        (users, items), chooser = gathered.number(), gathered.chooser
        clock = gathered.clock()
        if clock is None and chooser.in_order:  # the layout then has no time
            clock = Clock(f"place * {10**9}", dated=False)
        self.name, self.layout, self.user_ids, self.item_ids = gathered.name, gathered.layout, users.ids, items.ids
        self.timed, self.dated = clock is not None, clock is not None and clock.dated
        self.weighted = "weight" in self.layout or ("event" in self.layout and bool(chooser.settings.event_weights))
        self.rated = False

        # A row's cause is the first test that it meets. Only the codes show which rows have no id.
        amount = "coalesce(weight, 1)" if "weight" in self.layout else "1"
        factor = _event_weight(gathered) if "event" in self.layout else "1"
        faults = {"no_id": "false", "no_rating": "rated_enough IS NULL"}
        faults |= {"no_time": "whole IS NULL"} if "time" in chooser.required else {}
        faults |= {"zero_weight": f"{amount} * {factor} = 0"} if self.weighted else {}
        dislikes = {"below_min_rating": "NOT rated_enough", "negative": f"negative OR least({amount}, {factor}) < 0"}
        causes = faults | dislikes | {"liked": "true"}
        cases = " ".join(f"WHEN {test} THEN {number}::TINYINT" for number, test in enumerate(causes.values()))
        selected = ["place", f"CASE {cases} END AS cause"]
        if "rating" in self.layout:
            selected.append("coalesce(rating, 'NaN') AS rating")
        if clock:
            selected.append(f"coalesce({clock.nanoseconds}, 0) AS time")
        if self.weighted:
            selected.append(f"(abs({amount} * {factor}) * sign(least({amount}, {factor})))::FLOAT AS weight")
        rows = gathered.database.sql(f"SELECT {', '.join(selected)} FROM events").to_arrow_reader(sorting.ROWS_AT_ONCE)

        self._counts = np.zeros(len(causes), np.int64)
        with showing("Grouping", lambda: self._counts.sum() / gathered.rows):
            kept = (self._kept(batch, users, items, len(faults)) for batch in rows)
            self._files = sorting.scatter(kept, users.sizes, gathered.folder)
        found = dict(zip(causes, self._counts.tolist(), strict=True))
        self.dropped: dict[str, int] = {cause: found[cause] for cause in faults}
        self.disliked = {cause: found[cause] for cause in dislikes if found[cause] or cause == "below_min_rating"}
        self.rows = gathered.rows - sum(self.dropped.values())

    def _kept(self, batch: pa.RecordBatch, users: Numbered, items: Numbered, faults: int) -> sorting.Columns:
        """Count rows by cause, and return those with none of the `faults` first causes, with their ids' codes."""
        rows = {name: batch[name].to_numpy() for name in batch.column_names}
        place = rows.pop("place")
        rows |= {"user": users.codes.take(place), "item": items.codes.take(place)}
        cause = np.where((rows["user"] < 0) | (rows["item"] < 0), 0, rows.pop("cause"))
        self._counts += np.bincount(cause, minlength=len(self._counts))
        rows["liked"] = cause == len(self._counts) - 1
        if not (kept := cause >= faults).all():
            rows = {name: array[kept] for name, array in rows.items()}
        self.rated = self.rated or ("rating" in rows and not np.isnan(rows["rating"]).all())
        return rows

    def batches(self) -> Iterator[EventBatch]:
        """Yield the events, once, in order of user and item. No user's events are in two batches."""
        done = 0
        with showing("Sorting", lambda: done / max(self.rows, 1)):
            for columns in map_threaded(sorting.read_sorted, self._files):
                batch = EventBatch(**columns)
                done += len(batch.user)
                yield batch if self.rated else batch._replace(rating=None)


def _event_weight(gathered: Gatherer) -> str:
    """Return SQL for the weight of a row's kind of event, and say what each kind counts for."""
    chooser, name = gathered.chooser, gathered.name
    given = {event.lower(): weight for event, weight in (chooser.settings.event_weights or {}).items()}
    found = gathered.database.sql("SELECT event, count(*) FROM events GROUP BY 1 HAVING event != '' ORDER BY 2 DESC, 1")
    counts: dict[str, int] = dict(found.fetchall())
    weights = {kind: given.get(kind.lower(), -1 if re.search(_DISLIKE, stem(kind)) else 1) for kind in counts}
    listing = ", ".join(f"{kind}={weights[kind]:g} ({counts[kind]:,} rows)" for kind in list(counts)[:20])
    if not chooser.earlier and (absent := sorted(given.keys() - map(str.lower, counts))):
        if len(absent) == len(given):
            raise InputError(f"{name} has no event {absent[0]!r}. Give --event-weight one of {listing}.")
        log.warning("%s has no event %r, which --event-weight names.", name, absent[0])
    log.info("%s: events weigh %s. Below 0 is a dislike. --event-weight changes this.", name, listing)
    cases = "".join(f"WHEN {literal(kind)} THEN {weight}::DOUBLE " for kind, weight in weights.items() if weight != 1)
    return f"(CASE event {cases}ELSE 1 END)" if cases else "1"
