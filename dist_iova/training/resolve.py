"""Replaces each `auto` in the training settings. Only the device's settings may depend on anything but the data."""

import math
from typing import Any

import torch

from dist_iova.config import Config
from dist_iova.ops.select import choose_kernels
from dist_iova.training.planning import Planner


def resolve(config: Config, summary: dict[str, Any], device: torch.device, workers: int, capacity: int) -> Config:
    """Refuses a job that needs more than `capacity` bytes on a worker."""
    config = resolve_training(config, summary, device)
    layout = Planner(config, summary).training_layout(workers, capacity)
    return config.model_copy(update={"parallel": config.parallel.model_copy(update={"layout": layout})})


def resolve_training(config: Config, summary: dict[str, Any], device: torch.device) -> Config:
    train, users = config.train, summary["users"]
    batch_size = (
        min(max(2 ** round(math.log2(users / 32)), 32), 1024) if train.batch_size == "auto" else train.batch_size
    )
    steps_per_epoch = math.ceil(users / batch_size)

    def epochs_for(steps: int, at_least: int, at_most: int) -> int:
        return min(max(math.ceil(steps / steps_per_epoch), at_least), at_most)

    chosen = {
        "batch_size": batch_size,
        "patience": epochs_for(500, 5, 50),
        "epochs": 1000 if summary["validation"] else epochs_for(800, 20, 60),
        "device": device.type,
        "precision": "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else "fp32",
        "head": "exact",
    }
    changes = {name: value for name, value in chosen.items() if getattr(train, name) == "auto"}
    changes["kernels"] = choose_kernels(train.kernels, device.type)
    return config.model_copy(update={"train": train.model_copy(update=changes)})
