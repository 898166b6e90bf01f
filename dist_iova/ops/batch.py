"""One training step, as a model sees it."""

import math
from dataclasses import dataclass

from torch import Tensor

from dist_iova.data.rows import Rows
from dist_iova.ops.interface import Ops
from dist_iova.ops.noise import Stream
from dist_iova.ops.sampled import Sample


@dataclass
class Batch:
    rows: Rows  # this worker's share
    for_tables: Rows  # the same or, where workers own slices of the catalogue, the global batch
    scale: float  # one over the size of the global batch
    epochs: Tensor  # trained so far, with its fraction: what schedules count
    step: Tensor
    seed: int
    ops: Ops
    scope: str = ""  # the phase and its repeat, so that each draws its own noise
    sample: Sample | None = None

    def mean(self, per_user: Tensor) -> Tensor:
        """This worker's part of the mean over the global batch."""
        return per_user.sum() * self.scale

    def stream(self, purpose: str) -> Stream:
        return Stream.named(self.seed, f"{self.scope}/{purpose}", self.step)

    def normal(self, purpose: str, width: int) -> Tensor:
        """Standard normal noise for each user."""
        return self.ops.uniform(self.stream(purpose), self.rows.users, width).erfinv_().mul_(math.sqrt(2))
