"""The settings with which a run goes on, and what may not change."""

from collections.abc import Mapping
from typing import Any

from dist_iova import models
from dist_iova.config import Config, flatten
from dist_iova.errors import InputError
from dist_iova.runs.folder import CHECKPOINTS, RunFolder
from dist_iova.runs.snapshot import Snapshot
from dist_iova.storage.files import Location, locate
from dist_iova.store.folder import Store
from dist_iova.training.planning.resolve import resolve_for_data

# These belong to the machines.
CHOSEN_ANEW = "train.device", "train.kernels", "train.stream", "train.cuda_graphs", "parallel.layout"
_FREE = *CHOSEN_ANEW, "train.epochs", "train.patience", "parallel.", "checkpoint.", "tracking."


def resumed_config(run: RunFolder, store: Store, changes: Mapping[str, Any]) -> Config:
    """The run's own settings, with those of `changes` that leave its course so far as it was."""
    run.require_trained_on(store)
    stored, epochs = run.settings, len(run.metrics())
    if (epochs > 1 or run.finished) and not Snapshot.complete_in(run.path / CHECKPOINTS):
        raise InputError(f"{run.path} has lost its checkpoints, so it cannot go on. Restore them, or train a new run.")

    def refusal(key: str, value: object, fix: str) -> InputError:
        return InputError(f"Setting {key} is {value!r}, but {run.path} was trained with {stored[key]!r}. {fix}.")

    other_run = "That would change the answer: leave it out, or train a new run"
    if changes.get("model.name", stored["model.name"]) != stored["model.name"]:
        raise refusal("model.name", changes["model.name"], other_run)
    kept = {key: value for key, value in stored.items() if key not in CHOSEN_ANEW}
    # `auto` still stands for what it was resolved to.
    unresolved = {key for key, value in changes.items() if value == "auto" and key in kept}
    settled = {key for key in unresolved if key.startswith("train.")}
    if asked := {key: "auto" for key in unresolved if key.startswith("model.")}:
        fresh = resolve_for_data(models.configure(kept | asked), run.data.summary)
        settled |= {key for key, value in flatten(fresh.model_dump()) if key in asked and value != "auto"}
    config = models.configure(kept | {key: value for key, value in changes.items() if key not in settled})
    for key, value in flatten(config.model_dump(mode="json")):
        if key in stored and value != stored[key] and not key.startswith(_FREE):
            raise refusal(key, value, other_run)
    if int(config.train.epochs) < epochs:
        raise refusal("train.epochs", config.train.epochs, f"It has done {epochs}: give at least that")
    if int(config.train.patience) < stored["train.patience"]:
        raise refusal("train.patience", config.train.patience, "It may be raised, but not lowered")
    return config


def resumed_warm_start(run: RunFolder, given: Location | None) -> Location | None:
    """The run that it started from. One that is given may have moved, but must be the same."""
    noted = run.data.warm_start
    if given is None:
        given = locate(noted.path) if noted else None
        if given is None or RunFolder.checkpointed_at(run.path):
            return given
    found = RunFolder.found_at(given)
    if noted is None or (found and found.id != noted.id):
        began = f"from {noted.path}" if noted else "from nothing"
        raise InputError(f"{run.path} began {began}, not from the run that is now at {given}. Check --warm-start.")
    return given.resolve()
