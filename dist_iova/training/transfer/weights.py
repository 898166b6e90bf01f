"""Copies an earlier run's weights and optimiser state to today's users and items, by their ids."""

import torch
from torch import Tensor

from dist_iova.errors import InputError
from dist_iova.models.base import Model
from dist_iova.models.temporal.blend import Blend
from dist_iova.models.temporal.trends import Trends
from dist_iova.ops.item_item import SparseLayer
from dist_iova.ops.user_table import UserTable
from dist_iova.runs.folder import CHECKPOINTS, RunFolder
from dist_iova.runs.notes import CheckpointNotes
from dist_iova.runs.snapshot import Snapshot, Tensors
from dist_iova.store.folder import Store
from dist_iova.store.ids import positions
from dist_iova.training.fitter import Fitter

_ROWS_AT_ONCE = 1 << 16


def transfer_weights(run: RunFolder, model: Model, fitter: Fitter, store: Store) -> None:
    """From its best weights and its last checkpoint. What is new today keeps the start that it was given."""
    if not model.warm_starts:
        return
    held, modules = model.catalogue.held, dict(model.named_modules())
    items = torch.tensor(positions(store.item_ids[held.start : held.stop], run.item_ids))
    known = items[items >= 0]
    needed = range(int(known.min()), int(known.max()) + 1) if len(known) else range(0)
    by_user = [name for name, module in modules.items() if isinstance(module, UserTable)]
    users = torch.tensor(positions(store.user_ids, run.user_ids) if by_user else [])
    solved_anew = tuple(f"{name}." for name, module in modules.items() if isinstance(module, SparseLayer | Trends))
    # A run that was not split by time has no blend.
    optional = tuple(f"{name}." for name, module in modules.items() if isinstance(module, Blend))

    def has_user_rows(name: str) -> bool:
        owner = name.split("/")[-2] if "/" in name else name.rpartition(".")[0]  # within its phase, for a moment
        return any(f".{table}".endswith(f".{owner}") for table in by_user)

    def copy(snapshot: Snapshot, narrow: dict[str, Tensor], wide: dict[str, Tensor]) -> None:
        wanted = {name: tensor for name, tensor in (narrow | wide).items() if not name.startswith(solved_anew)}
        missing = {name for name in wanted if not name.startswith(optional)}
        for name, first, stored in snapshot.chunks(wanted, needed):
            rows = items if name in wide else users if has_user_rows(name) else None
            if stored.shape[rows is not None :] != wanted[name].shape[rows is not None :]:
                break
            missing.discard(name)
            if rows is None:
                wanted[name].copy_(stored)
            else:
                _copy_rows(wanted[name], stored, rows - first)
        if missing:
            raise InputError(
                f"The settings given change the model's shape: {run.path} has no {min(missing)} that fits. "
                "Leave them out, or train without --warm-start."
            )

    live = Tensors.of(model)
    copy(run.weights, live.narrow, live.wide)
    counters, checkpoints = fitter.counters(), Snapshot.complete_in(run.path / CHECKPOINTS)
    if checkpoints and _optimizers(run.config.model.model_dump()) == _optimizers(
        model.settings.model_dump(mode="json")
    ):
        checkpoint, (narrow, wide) = Snapshot.open(checkpoints[-1], CheckpointNotes), fitter.optimizer_state()
        rates = {name: schedule[0].clone() for name, schedule in narrow.items() if name.endswith("/schedule")}
        copy(checkpoint, narrow, wide)
        for name, rate in rates.items():
            narrow[name][0] = rate  # today's
        counters = counters.model_copy(update=checkpoint.notes.counters.model_dump(include={"steps", "epochs"}))
    fitter.restored(counters)


def _optimizers(settings: dict) -> dict[str, object]:
    return {key: (value["name"], value["betas"]) for key, value in settings.items() if key.endswith("optimizer")}


def _copy_rows(live: Tensor, stored: Tensor, source: Tensor) -> None:
    for rows in ((source >= 0) & (source < len(stored))).nonzero()[:, 0].split(_ROWS_AT_ONCE):
        live[rows.to(live.device)] = stored[source[rows]].to(live.device)
