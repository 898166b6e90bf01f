"""Adam and SGD whose state is all on the device, and whose step may be applied to a tensor a tile at a time."""

import torch
from torch import Tensor

from dist_iova.config import OptimizerSettings
from dist_iova.ops.interface import Ops, Rule, Sink, Slot


class Optimizer:
    def __init__(self, settings: OptimizerSettings, ops: Ops, device: torch.device) -> None:
        self.settings, self.ops = settings, ops
        self.schedule = torch.tensor([settings.learning_rate, 1, 1], dtype=torch.float64, device=device)
        self._factors = self.schedule.new_tensor([1, *settings.betas])
        self.slots: list[Slot] = []

    def track(self, weights: Tensor, rounded: Tensor | None = None, *, decays: bool = True) -> Sink:
        """Take charge of `weights`. The sink returned applies the current step to the rows that it is given."""
        first, second = (torch.zeros_like(weights) if self.settings.name == "adam" else None for _ in range(2))
        slot = Slot(weights, first, second, rounded)
        rule = Rule(self.schedule, *self.settings.betas, self.settings.weight_decay if decays else 0.0)
        self.slots.append(slot)
        return lambda where, gradient: self.ops.step(slot, where, gradient, rule)

    def begin_step(self) -> None:
        self.schedule *= self._factors
