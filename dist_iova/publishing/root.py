"""A nightly root: a folder for each night, and `current.json`, which names the one that is published."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import BaseModel

from dist_iova.errors import InputError
from dist_iova.runs.folder import RunFolder
from dist_iova.storage import locks
from dist_iova.storage.files import Address, Location, entries, reading, remove, scratch_owner, staged
from dist_iova.storage.output import locate_output
from dist_iova.store.folder import Store

CURRENT, NIGHTS = "current.json", "nights"
RECORD, LISTS, RUN, DATA = "night.json", "lists.parquet", "run", "data"


class Score(BaseModel):
    """What the gate remembers of a night."""

    night: str
    events: int
    metric: str
    score: float
    split: str | None = None  # release 0.2 did not record it


class Hits(BaseModel):
    """How the first ten items of a night's lists did on the items that their users had for the first time next day."""

    users: int
    hit_rate: float
    recall: float


class Night(Score):
    """The content of `current.json`, of which each night keeps a copy."""

    lists: str
    run: str
    data: str
    previous: str | None = None  # the night that this one replaced
    new_events: int | None = None
    previous_lists: Hits | None = None
    warm_starts: int = 0  # in a row, up to this night
    recent: list[Score] = []  # the nights that the gate compared this one with, oldest first


@dataclass(frozen=True)
class Root:
    path: Location

    @classmethod
    @contextmanager
    def locked(cls, address: Address) -> Iterator["Root"]:
        path = locate_output(address)
        with locks.locked(path, folder=True):
            yield cls(path)

    def new_folder(self) -> Location:
        return self.folder(datetime.now(UTC).strftime("%Y%m%dT%H%M%S%f"))

    def folder(self, night: str) -> Location:
        return self.path / NIGHTS / night

    def addresses(self, night: str) -> dict[str, str]:
        folder = self.folder(night)
        return {"lists": str(folder / LISTS), "run": str(folder / RUN), "data": str(folder / DATA)}

    def current(self) -> Night | None:
        return self._read(self.path / CURRENT)

    def publish(self, night: Night) -> None:
        for path in (self.folder(night.night) / RECORD, self.path / CURRENT):
            with staged(path) as draft:
                draft.write_text(night.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def roll_back(self) -> Night:
        if self.current() is None:
            raise InputError(f"{self.path} has no {CURRENT}. Give the root of a nightly job that has published.")
        published = self._published(2)
        if len(published) < 2:
            raise InputError(f"{self.path} has no earlier night to go back to. Run `dist-iova nightly` again.")
        folder = self.folder(published[1])
        run = RunFolder.open(folder / RUN)
        with reading(folder / LISTS):
            if not (folder / LISTS).is_file():
                raise FileNotFoundError("no such file")
        night = self._read(folder / RECORD) or self.describe(folder.name, Store.open(folder / DATA), run)
        self.publish(night)
        return night

    def describe(self, night: str, store: Store, run: RunFolder) -> Night:
        metric = run.config.train.metric
        if (score := run.best_record().get(f"validation/{metric}")) is None:
            raise InputError(f"{run.path} has no validation {metric} for the gate to judge by. Check the job's split.")
        known = {"night": night, "events": store.summary.interactions, "split": store.summary.split}
        return Night.model_validate(known | self.addresses(night) | {"metric": metric, "score": score})

    def prune(self, keep: int) -> None:
        """Remove failed and rolled-back nights, and published ones but for the newest `keep`."""
        kept = self._published(max(keep, 2))  # readers may still have the lists that were just replaced
        for night in set(self._nights()) - set(kept):
            remove(self.folder(night))
        for entry in entries(self.path, "."):
            if scratch_owner(entry) == CURRENT:
                remove(entry)

    def _nights(self) -> list[str]:
        return [night.name for night in entries(self.path / NIGHTS) if re.fullmatch(r"\d{8}T\d{12}", night.name)]

    def _published(self, most: int) -> list[str]:
        """Return the current night, the one that it replaced, and so on."""
        nights, current = self._nights(), self.current()

        def last_with_lists(among: list[str]) -> str | None:
            return next((night for night in reversed(among) if (self.folder(night) / LISTS).is_file()), None)

        chain: list[str] = []
        night = current.night if current else last_with_lists(nights)
        while night and len(chain) < most:
            chain.append(night)
            record = self._read(self.folder(night) / RECORD)  # release 0.2 wrote none
            previous, older = record.previous if record else None, [other for other in nights if other < night]
            night = previous if previous in nights else last_with_lists(older)
        return chain

    def _read(self, path: Location) -> Night | None:
        """Return a record, with the addresses that its files have now: the root may have moved."""
        if not path.is_file():
            return None
        with reading(path):
            night = Night.model_validate_json(path.read_bytes())
        return night.model_copy(update=self.addresses(night.night))
