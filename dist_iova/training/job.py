"""All that each worker does for one `train`: the run, from nothing or from an earlier one, and then its refit."""

import gc
from dataclasses import dataclass

from dist_iova import models
from dist_iova.config import Config
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import DEPARTED_FILE, MOVED_FILE, REFIT, Origin, RunFolder
from dist_iova.runs.manifest import Lineage, WarmStart
from dist_iova.storage.files import Location, remove, require_seen
from dist_iova.store.folder import Store
from dist_iova.store.views import Places, whole_input, with_training
from dist_iova.training.events import Link, Notice
from dist_iova.training.loop import Trainer
from dist_iova.training.transfer.warm_start import seen_already, shortened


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
        return self._refit(self.group.run_on_leader(lambda: RunFolder.open(self.out)))

    def _first(self, config: Config) -> int:
        begun = self.group.run_on_leader(lambda: RunFolder.checkpointed_at(self.out))
        if begun:
            store, origin = begun.as_trained(self.store), Origin(begun.lineage.model_copy(update={"refit": self.refit}))
        elif self.warm:
            store, origin = self._warm_start(self.warm)
        else:
            store, origin = self.store, Origin(Lineage(refit=self.refit))
        if origin.lineage.warm_start:
            config = shortened(config, store.summary)
        return Trainer(config, store, self.group, self.link).fit(self.out, self.claim, origin)

    def _warm_start(self, path: Location) -> tuple[Store, Origin]:
        warm, arrays = self._opened(path), {}

        def look() -> tuple[Places, bool]:
            seen = seen_already(warm, self.store)
            arrays.update({MOVED_FILE: seen.held_out, DEPARTED_FILE: seen.departed})  # the leader writes them
            return seen.held_out, seen.certain

        moved, clean = self.group.run_on_leader(look)
        self._tell_of_leakage(warm, len(moved), clean)
        noted = WarmStart(path=str(warm.path), id=warm.id, moved_events=len(moved))
        origin = Origin(Lineage(refit=self.refit, warm_start=noted, unchecked_start=not clean), warm, arrays)
        return with_training(self.store, moved), origin

    def _refit(self, run: RunFolder) -> int:
        store, out = whole_input(self.store), self.out / REFIT
        if store.summary.train == run.data.summary.train:
            return 0  # nothing was held back from the first weights
        # Earlier refits are never checked against today's test events.
        lineage = Lineage(refit_of=run.best_epoch, unchecked_start=self.warm is not None)

        def is_begun() -> bool:
            earlier = RunFolder.checkpointed_at(out)
            if earlier is None or earlier.lineage != lineage:  # or the run has gone on to a better epoch
                remove(out)
            return out.exists()

        start = None if self.group.run_on_leader(is_begun) or self.warm is None else self._refit_start(run, self.warm)
        config = models.configure(run.settings | run.chosen_settings() | {"train.epochs": run.best_epoch})
        return Trainer(config, store, self.group, self.link).fit(out, self.claim, Origin(lineage, start))

    def _refit_start(self, run: RunFolder, warm: Location) -> RunFolder:
        """The few epochs of a warm start go furthest from the weights that have seen the most."""
        found = self.group.run_on_leader(lambda: RunFolder.found_at(warm))
        if found and run.data.warm_start and found.id == run.data.warm_start.id:
            return self._opened(warm).served
        self.link.report(Notice(f"{warm} is gone, so the refit starts from this run's own weights."))
        return run

    def _opened(self, path: Location) -> RunFolder:
        run = self.group.run_on_leader(lambda: RunFolder.open(path))
        self.group.run_on_all(lambda: require_seen(run.manifest))
        return run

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
        if moved or (not clean and self.store.summary.test):
            self.link.report(Notice(text))
