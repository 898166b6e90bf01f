"""One training step, as a model sees it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_iova.ops.interface import Ops
from dist_iova.ops.noise import BITS, Stream
from dist_iova.ops.sampled import Sample
from dist_iova.store.rows import Rows


@dataclass
class Batch:
    rows: Rows  # this worker's share
    for_tables: Rows  # the same or, where workers own slices of the catalogue, the global batch
    size: int  # of the global batch
    epochs: Tensor  # trained so far, with its fraction: what schedules count
    step: Tensor
    seed: int
    ops: Ops
    scope: str = ""  # the phase and its repeat, so that each draws its own noise
    sample: Sample | None = None

    @property
    def scale(self) -> float:
        return 1 / self.size

    def mean(self, per_user: Tensor) -> Tensor:
        """This worker's part of the mean over the global batch."""
        return per_user.sum() * self.scale

    def stream(self, purpose: str) -> Stream:
        return Stream.named(self.seed, f"{self.scope}/{purpose}", self.step)

    def normal(self, purpose: str, width: int) -> Tensor:
        """Standard normal noise for each user."""
        return self.ops.uniform(self.stream(purpose), self.rows.users, width).erfinv_().mul_(math.sqrt(2))

    def uniform(self, purpose: str, keys: Tensor, width: int) -> Tensor:
        """Within (0, 1), and the same on every worker for the same key."""
        return self.ops.uniform(self.stream(purpose), keys, width).double().add_(1).div_(2)

    def dropout(self, purpose: str, keys: Tensor, width: int, rate: float) -> Tensor:
        """Factors that are 0 at that rate, and 1 on average."""
        return (self.ops.uniform(self.stream(purpose), keys, width) >= 2 * rate - 1) / (1 - rate)

    def entry_keys(self, row: Tensor, item: Tensor) -> Tensor:
        return self.rows.users[row] << 32 | item

    def untouched(self, row: Tensor, item: Tensor, items: int, draws: int) -> Tensor:
        """For each entry, `draws` items that its user has not touched, uniformly and without rejection."""
        coarse, fine = self.uniform("untouched", self.entry_keys(row, item), 2 * draws).chunk(2, 1)
        room, first = (items - self.rows.lengths)[row, None], self.rows.offsets[row]
        nth = ((coarse + (fine - 0.5) / 2**BITS) * room).long()
        # Below a user's j-th item lie item - j untouched ones, so the n-th of those is past as many as have at most n.
        gaps = row << 32 | item - (torch.arange(len(row), device=row.device) - first)
        passed = torch.searchsorted(gaps, row[:, None] << 32 | nth, right=True) - first[:, None]
        return (nth + passed).clamp_(max=items - 1)  # for a user who has touched everything
