"""Replaces each `auto`: first those that follow from the store, and then those that follow from the machines."""

import math

import torch

from dist_iova import models
from dist_iova.config import Config
from dist_iova.errors import InputError
from dist_iova.models.abilities import FitsBlend, PredictsRatings
from dist_iova.models.base import Model, Solved
from dist_iova.ops.select import choose_kernels
from dist_iova.store.manifest import StoreSummary
from dist_iova.training.planning.memory import Planner, outline

_VALIDATED_USERS = 2_000, 20_000  # at least, at most


def resolve_for_data(config: Config, summary: StoreSummary) -> Config:
    """Return the settings that decide the answer, which are the same on any machines."""
    model = outline(config, summary)
    _refuse_mismatches(model, config, summary)
    train, data, validated = config.train, model.catalogue.statistics, bool(summary.validation)
    own = config.model.training_defaults(data)
    usual_size = min(max(2 ** round(math.log2(data.training_users / own.batches)), 32), 1024)
    train = train.filled(batch_size=own.batch_size or usual_size)
    steps_per_epoch = math.ceil(data.training_users / int(train.batch_size))

    def epochs_for(steps: int, at_least: int, at_most: int) -> int:
        return min(max(math.ceil(steps / steps_per_epoch), at_least), at_most)

    if isinstance(model, Solved) and (rounds := model.rounds(validated)):
        train = train.model_copy(update={"epochs": rounds if train.epochs == "auto" else min(train.epochs, rounds)})
    if fits_blend(config, summary):
        train = train.filled(epochs=min(own.epochs or 60, epochs_for(800, 20, 60)))
        train = train.filled(patience=train.epochs)
    train = train.filled(
        epochs=own.epochs or (1000 if validated else epochs_for(800, 20, 60)),
        patience=own.patience or epochs_for(500, 5, 50),
        validation_users=min(max(own.validated_scores // data.items, _VALIDATED_USERS[0]), _VALIDATED_USERS[1]),
        validate_every=own.validate_every,
        metric=own.metric,
        head=own.head,
    )
    return config.model_copy(update={"train": train, "model": config.model.resolved(data)})


def fits_blend(config: Config, summary: StoreSummary) -> bool:
    """Such a run takes a fixed number of epochs: scores without the blend stall long before those with it do."""
    return bool(summary.periods) and issubclass(models.find(config.model.name), FitsBlend)


def resolve_for_workers(
    config: Config, summary: StoreSummary, device: torch.device, workers: int, capacity: int
) -> Config:
    """Add the device's settings and the layout. Refuses a job that needs more than `capacity` bytes on a worker."""
    config = _resolve_for_device(config, device)
    layout = Planner(config, summary).training_layout(workers, capacity)
    return config.model_copy(update={"parallel": config.parallel.model_copy(update={"layout": layout})})


def resolve_training(config: Config, summary: StoreSummary, device: torch.device) -> Config:
    """Return every setting but the layout, for planning without workers."""
    return _resolve_for_device(resolve_for_data(config, summary), device)


def _resolve_for_device(config: Config, device: torch.device) -> Config:
    bf16 = models.find(config.model.name).fused and device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    kernels = choose_kernels(config.train.kernels, device.type)
    train = config.train.filled(device=device.type, precision="bf16" if bf16 else "fp32", kernels=kernels)
    return config.model_copy(update={"train": train})


def _refuse_mismatches(model: Model, config: Config, summary: StoreSummary) -> None:
    name = config.model.name
    if model.reads_ratings and not summary.training_ratings:
        raise InputError(
            f"The model {name} needs ratings, and the store has none that differ. Prepare it with --rating."
        )
    if config.train.metric == "rmse" and not isinstance(model, PredictsRatings):
        raise InputError(f"Setting train.metric is 'rmse', but {name} predicts no ratings. Choose a ranking metric.")
    if config.train.head == "sampled" and not model.fused:
        raise InputError(f"Setting train.head is 'sampled', but {name} has no head to sample. Leave it out.")
    if summary.training_users < summary.users and not model.serves_cold_users:
        raise InputError(f"The model {name} cannot score users that are held out. Prepare with --split per-user.")
