"""The second fit, on events that the first held out, with what the first one's validation chose."""

from typing import Any

from dist_iova import models
from dist_iova.runs.folder import REFIT, Origin, RunFolder
from dist_iova.runs.manifest import Lineage
from dist_iova.storage.files import remove
from dist_iova.store.folder import Store
from dist_iova.store.views import whole_input

_SHORTER = 6  # times, than the first fit


def refit_settings(run: RunFolder) -> dict[str, Any]:
    """A model that can go on from the run's best weights takes a few epochs. Any other is solved again."""
    goes_on = models.find(run.config.model.name).warm_starts
    epochs = max(round(len(run.metrics()) / _SHORTER), 1) if goes_on else run.best_epoch
    return run.settings | run.chosen_settings() | {"train.epochs": epochs}


def plan_refit(run: RunFolder, store: Store) -> tuple[dict[str, Any], Origin] | None:
    """Return the refit's settings and start, or None if nothing was held back. Removes a refit that is out of date."""
    whole, seen = whole_input(store).summary, run.data.summary
    if (whole.train, whole.times) == (seen.train, seen.times):
        return None
    # Earlier runs are never checked against the test events of the refit's view.
    unchecked = run.data.warm_start is not None
    lineage = Lineage(refit_of=run.best_epoch, refit_after=len(run.metrics()), unchecked_start=unchecked)
    settings, begun = refit_settings(run), RunFolder.checkpointed_at(run.path / REFIT)
    # A refit of release 0.2 has no `refit_after`.
    if begun and begun.lineage in (lineage, lineage.model_copy(update={"refit_after": None})):
        return settings | {"train.epochs": begun.config.train.epochs}, Origin(begun.lineage)
    remove(run.path / REFIT)
    return settings, Origin(lineage, run)
