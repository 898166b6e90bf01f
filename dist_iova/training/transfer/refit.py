"""The second run, on the whole input, with what the first one's validation chose."""

from dist_iova import models
from dist_iova.config import Config
from dist_iova.runs.folder import REFIT, Origin, RunFolder
from dist_iova.runs.manifest import Lineage
from dist_iova.storage.files import Location, remove
from dist_iova.store.folder import Store
from dist_iova.store.views import whole_input
from dist_iova.training.events import Link, Notice


def refit_config(run: RunFolder) -> Config:
    return models.configure(run.settings | run.chosen_settings() | {"train.epochs": run.best_epoch})


def refit_origin(run: RunFolder, store: Store, warm: Location | None, link: Link) -> Origin | None:
    """Return what the refit starts from, or None if nothing was held back. Removes a refit that is out of date."""
    if whole_input(store).summary.train == run.data.summary.train:
        return None
    # Earlier refits are never checked against today's test events.
    lineage = Lineage(refit_of=run.best_epoch, unchecked_start=warm is not None)
    begun = RunFolder.checkpointed_at(run.path / REFIT)
    if begun and begun.lineage == lineage:
        return Origin(lineage)
    remove(run.path / REFIT)
    if warm is None:
        return Origin(lineage)
    # The few epochs of a warm start go furthest from the weights that have seen the most.
    found = RunFolder.found_at(warm)
    if found and run.data.warm_start and found.id == run.data.warm_start.id:
        return Origin(lineage, RunFolder.open(warm).served)
    link.report(Notice(f"{warm} is gone, so the refit starts from this run's own weights."))
    return Origin(lineage, run)
