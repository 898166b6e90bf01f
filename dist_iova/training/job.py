"""All that each worker does for one `train`: the run, from nothing or from an earlier one, and then its refit."""

import gc
from dataclasses import dataclass
from typing import Any

from dist_iova import models
from dist_iova.config import Config, flatten
from dist_iova.data.regroup import whole_input, with_training
from dist_iova.data.store import Store
from dist_iova.files import Location, remove, require_seen
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import REFIT, Origin, RunFolder
from dist_iova.training.events import Link, Notice
from dist_iova.training.loop import Trainer
from dist_iova.training.warm_start import seen_already, shortened


@dataclass(frozen=True)
class TrainingJob:
    store: Store
    out: Location
    claim: Location
    warm: Location | None  # the run to start from
    refit: bool
    group: Group
    link: Link

    def run(self, config: Config) -> int:
        """Returns the signal that stopped it, or 0."""
        stop_signal = self._first(config)
        if stop_signal or not self.refit:
            return stop_signal
        gc.collect()  # the first model and its optimisers refer to each other
        return self._refit(self.group.led(lambda: RunFolder.open(self.out)))

    def _first(self, config: Config) -> int:
        begun = self.group.led(lambda: RunFolder.checkpointed_at(self.out))
        notes: dict[str, Any] = {"refit": True} if self.refit else {}
        if begun:
            store, origin = begun.as_trained(self.store), Origin(begun.origin | notes)
        elif warm := self._opened_warm():
            seen, clean = self.group.led(lambda: seen_already(warm, self.store))
            self._tell_of_leakage(warm, len(seen), clean)
            notes["warm_start"] = {"path": str(warm.path), "id": warm.id, "moved_events": len(seen)}
            notes["unchecked_start"] = not clean
            store, origin = with_training(self.store, seen), Origin(notes, warm, seen)
            config = shortened(config, store.summary)
        else:
            store, origin = self.store, Origin(notes)
        return Trainer(config, store, self.group, self.link).fit(self.out, self.claim, origin)

    def _refit(self, run: RunFolder) -> int:
        store, out = whole_input(self.store), self.out / REFIT
        if store.summary["train"] == run.data["summary"]["train"]:
            return 0  # nothing was held back from the first weights
        # Earlier refits are never checked against today's test events.
        notes = {"refit_of": run.best_epoch, "unchecked_start": self.warm is not None}

        def is_begun() -> bool:
            earlier = RunFolder.checkpointed_at(out)
            if earlier is None or earlier.origin != notes:  # or the run has gone on to a better epoch
                remove(out)
            return out.exists()

        warm = None if self.group.led(is_begun) else self._opened_warm()
        config = models.configure(dict(flatten(run.config)) | run.chosen_settings() | {"train.epochs": run.best_epoch})
        return Trainer(config, store, self.group, self.link).fit(out, self.claim, Origin(notes, warm and warm.served))

    def _opened_warm(self) -> RunFolder | None:
        if (path := self.warm) is None:
            return None
        warm = self.group.led(lambda: RunFolder.open(path))
        self.group.together(lambda: require_seen(warm.manifest))
        return warm

    def _tell_of_leakage(self, warm: RunFolder, moved: int, clean: bool) -> None:
        if not clean:
            text = (
                f"Which events {warm.path} has seen is not known, because its store, or an earlier one, is gone. "
                "So this run takes a fixed number of epochs without validation, and its test scores are not clean."
            )
        else:
            text = (
                f"{warm.path} was trained on {moved:,} of today's held-out events, so they count as training events "
                "here. To keep the held-out parts whole, prepare with --continues."
            )
        if moved or not clean:
            self.link.report(Notice(text))
