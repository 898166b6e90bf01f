"""What a run takes from the one that it starts from: its settings, and the knowledge of which events it has seen."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from dist_iova import models
from dist_iova.config import Config, override
from dist_iova.errors import InputError
from dist_iova.models.base import Trained
from dist_iova.runs.folder import RunFolder
from dist_iova.store.folder import Store
from dist_iova.store.ids import positions
from dist_iova.store.manifest import StoreSummary
from dist_iova.store.matrix import VALIDATION
from dist_iova.store.views import Places, places_of
from dist_iova.training.planning.resolve import resolve_training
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


def shortened(config: Config, summary: StoreSummary) -> Config:
    """Its `auto` epochs and patience, for weights that start near their best."""
    if not issubclass(models.find(config.model.name), Trained):
        return config
    given = config.train
    usual = resolve_training(override(config, {"train.kernels": "auto"}), summary, torch.device("cpu")).train
    changes = {}
    if given.patience == "auto":
        changes["train.patience"] = max(int(usual.patience) // _SHORTER, _LEAST_PATIENCE)
    if given.epochs == "auto" and not summary.validation:
        changes["train.epochs"] = math.ceil(int(usual.epochs) / _SHORTER)
    return override(config, changes)


class Seen(NamedTuple):
    """What an earlier run's weights have seen, outside the training part of today's store."""

    held_out: Places
    departed: Hashes  # events that are not in the store
    certain: bool = True


def seen_already(run: RunFolder, store: Store) -> Seen:
    """Where it is not certain, validation could only mislead, so all of its events are given."""
    nothing = np.zeros(0, np.int64)
    if not models.find(run.config.model.name).carries_over:
        return Seen(nothing, nothing)
    try:
        earlier = run.as_trained(store if store.hash == run.data.hash else run.training_store())
    except InputError:
        earlier = None
    if earlier is None or not run.clean:
        return Seen(places_of(store.matrix, VALIDATION), nothing, certain=False)
    departed = run.departed_events()
    return Seen(trained_on_in(earlier, departed, store), np.union1d(departed, departed_from(earlier, store)))
