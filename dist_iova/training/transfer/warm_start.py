"""What a run takes from the one that it starts from: its settings, and the knowledge of which events it has seen."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dist_iova import models
from dist_iova.config import Config, override
from dist_iova.errors import InputError
from dist_iova.models.base import Trained
from dist_iova.runs.folder import DEPARTED_FILE, MOVED_FILE, Origin, RunFolder
from dist_iova.runs.manifest import Lineage, WarmStart
from dist_iova.store.folder import Store
from dist_iova.store.ids import positions
from dist_iova.store.manifest import StoreSummary
from dist_iova.store.matrix import VALIDATION
from dist_iova.store.views import Places, places_of
from dist_iova.training.planning.resolve import fits_blend
from dist_iova.training.transfer.overlap import Hashes, departed_from, trained_on_in

_INHERITED = "model.", "train.batch_size", "train.metric", "train.seed", "train.head", "train.negatives"
_SHORTER = 5  # times, than a fresh run
_LEAST_PATIENCE = 3


def warm_config(run: RunFolder, store: Store, changes: Mapping[str, Any]) -> Config:
    """The earlier run's model and way of training, with `changes`."""
    name = run.config.model.name
    if changes.get("model.name", name) != name:
        raise InputError(f"The model is {changes['model.name']!r}, but {run.path} holds {name!r}. Leave --model out.")
    if positions(store.item_ids, run.item_ids).max() < 0:
        raise InputError(
            f"No item of {store.path} (such as {store.item_ids[0].as_py()!r}) is in {run.path} (such as "
            f"{run.item_ids[0].as_py()!r}). Check the item column, or train without --warm-start."
        )
    inherited = {key: value for key, value in run.settings.items() if key.startswith(_INHERITED)}
    return models.configure(inherited | ({} if store.summary.validation else run.chosen_settings()) | dict(changes))


def shortened(given: Config, resolved: Config, summary: StoreSummary) -> Config:
    """Cut the epochs and the patience that were `auto`, for weights that start near their best."""
    if not issubclass(models.find(given.model.name), Trained):
        return resolved
    changes = {}
    if given.train.patience == "auto":
        changes["train.patience"] = max(int(resolved.train.patience) // _SHORTER, _LEAST_PATIENCE)
    if given.train.epochs == "auto" and (not summary.validation or fits_blend(given, summary)):
        changes["train.epochs"] = math.ceil(int(resolved.train.epochs) / _SHORTER)
    return override(resolved, changes)


def warm_origin(run: RunFolder, store: Store, refit: bool) -> Origin:
    """Return the start from `run`, with the events outside today's training part that its weights have seen."""
    moved, departed, clean = _seen_already(run, store)
    noted = WarmStart(path=str(run.path), id=run.id, moved_events=len(moved))
    lineage = Lineage(refit=refit, warm_start=noted, unchecked_start=not clean)
    return Origin(lineage, run, {MOVED_FILE: moved, DEPARTED_FILE: departed})


def leakage_warning(origin: Origin, store: Store) -> str | None:
    start = origin.lineage.warm_start
    if start is None or origin.weights is None:
        return None
    if origin.lineage.unchecked_start and (start.moved_events or store.summary.test):
        return (
            f"Which events {start.path} has seen is not known, because its store, or an earlier one, is gone. "
            "So this run takes a fixed number of epochs without validation, and its test scores are not clean."
        )
    if start.moved_events:
        return (
            f"{start.path} was trained on {start.moved_events:,} of today's held-out events, so they count as "
            "training events here. To keep the held-out parts whole, prepare with --continues."
        )
    return None


def _seen_already(run: RunFolder, store: Store) -> tuple[Places, Hashes, bool]:
    """Return the held-out events that were seen, those that have left the store, and whether that is certain.

    Where it is not, validation could only mislead, so all of its events count as seen.
    """
    nothing, today = np.zeros(0, np.int64), Origin().training_view(store)
    if not models.find(run.config.model.name).warm_starts:
        return nothing, nothing, True
    try:
        earlier = run.as_trained(store if store.hash == run.data.hash else run.training_store())
    except InputError:
        earlier = None
    if earlier is None or not run.clean:
        return places_of(today.matrix, VALIDATION), nothing, False
    departed = run.departed_events()
    return trained_on_in(earlier, departed, today), np.union1d(departed, departed_from(earlier, today)), True
