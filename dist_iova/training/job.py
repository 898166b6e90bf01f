"""All that each worker does for one `train`: the run, and then its refit."""

import gc
from dataclasses import dataclass

import torch

from dist_iova import models
from dist_iova.config import Config
from dist_iova.parallel.group import Group
from dist_iova.parallel.link import Link, Notice
from dist_iova.runs.folder import REFIT, Origin, RunFolder
from dist_iova.runs.manifest import StoredConfig
from dist_iova.storage.files import Location
from dist_iova.store.folder import Store
from dist_iova.store.manifest import StoreSummary
from dist_iova.training.loop import Trainer
from dist_iova.training.planning.resolve import resolve_for_workers
from dist_iova.training.transfer.refit import plan_refit


@dataclass(frozen=True)
class TrainingJob:
    """A resolved request. Workers that are restarted run it again, and go on from its newest checkpoint."""

    store: Store
    out: Location
    settings: StoredConfig  # which, unlike a model's own Config, can be pickled
    summary: StoreSummary  # of the store as it is trained on
    origin: Origin
    warm_start: Location | None
    warning: str | None

    @property
    def config(self) -> Config:
        return models.configure(self.settings.model_dump())

    def require_fits(self, device: torch.device, workers: int, capacity: int) -> None:
        resolve_for_workers(self.config, self.summary, device, workers, capacity)

    def run(self, group: Group, link: Link, lock: Location | None = None) -> int:
        """Train, and return the signal that stopped it, or 0."""
        if self.warning:
            link.report(Notice(self.warning))
        stop_signal = self._fit(self.config, self.origin, self.out, group, link, lock)
        if stop_signal or not self.origin.lineage.refit:
            return stop_signal
        gc.collect()  # the first model and its optimisers refer to each other
        run = group.run_on_leader(lambda: RunFolder.open(self.out))
        plan = group.run_on_leader(lambda: plan_refit(run, self.store))
        if plan is None:
            return 0
        settings, origin = plan
        return self._fit(models.configure(settings), origin, self.out / REFIT, group, link, lock)

    def _fit(
        self, config: Config, origin: Origin, out: Location, group: Group, link: Link, lock: Location | None
    ) -> int:
        # A refit's settings are not known until validation has chosen them.
        trainer = Trainer(config, origin.training_view(self.store), group, link, resolved=origin is self.origin)
        return trainer.fit(out, lock or self.out, origin)
