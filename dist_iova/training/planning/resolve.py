"""Replaces each `auto` in the training settings. Only the device's settings may depend on anything but the data."""

import math

import torch

from dist_iova.config import Config
from dist_iova.errors import InputError
from dist_iova.models.base import Model, Solved
from dist_iova.ops.select import choose_kernels
from dist_iova.store.manifest import StoreSummary
from dist_iova.training.planning.memory import Planner, outline


def resolve(config: Config, summary: StoreSummary, device: torch.device, workers: int, capacity: int) -> Config:
    """Refuses a job that needs more than `capacity` bytes on a worker."""
    config = resolve_training(config, summary, device)
    layout = Planner(config, summary).training_layout(workers, capacity)
    return config.model_copy(update={"parallel": config.parallel.model_copy(update={"layout": layout})})


def resolve_training(config: Config, summary: StoreSummary, device: torch.device) -> Config:
    train, users, validated = config.train, summary.training_users, bool(summary.validation)
    model = outline(config, summary)
    _refuse_mismatches(model, config, summary)
    own = model.training_defaults()
    batches = own.pop("batches", 32)
    usual_size = own.get("batch_size", min(max(2 ** round(math.log2(users / batches)), 32), 1024))
    batch_size = usual_size if train.batch_size == "auto" else train.batch_size
    steps_per_epoch = math.ceil(users / batch_size)

    def epochs_for(steps: int, at_least: int, at_most: int) -> int:
        return min(max(math.ceil(steps / steps_per_epoch), at_least), at_most)

    bf16 = model.fused and device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    chosen = {
        "batch_size": batch_size,
        "patience": epochs_for(500, 5, 50),
        "epochs": 1000 if validated else epochs_for(800, 20, 60),
        "metric": "ndcg@10",
        "device": device.type,
        "precision": "bf16" if bf16 else "fp32",
        "head": "exact",
    } | own
    changes = {name: value for name, value in chosen.items() if getattr(train, name) == "auto"}
    changes["kernels"] = choose_kernels(train.kernels, device.type)
    if isinstance(model, Solved) and (rounds := model.rounds(validated)):
        changes["epochs"] = rounds if train.epochs == "auto" else min(train.epochs, rounds)
    settings = config.model.model_copy(update=model.resolved_settings())
    return config.model_copy(update={"train": train.model_copy(update=changes), "model": settings})


def _refuse_mismatches(model: Model, config: Config, summary: StoreSummary) -> None:
    name = config.model.name
    if model.reads_ratings and not summary.training_ratings:
        raise InputError(
            f"The model {name} needs ratings, and the store has none that differ. Prepare it with --rating."
        )
    if config.train.metric == "rmse" and not model.predicts_ratings:
        raise InputError(f"Setting train.metric is 'rmse', but {name} predicts no ratings. Choose a ranking metric.")
    if config.train.head == "sampled" and not model.fused:
        raise InputError(f"Setting train.head is 'sampled', but {name} has no head to sample. Leave it out.")
    if summary.training_users < summary.users and not model.serves_cold_users:
        raise InputError(f"The model {name} cannot score users that are held out. Prepare with --split per-user.")
