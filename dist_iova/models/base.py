"""What a model declares. It knows nothing of workers, devices or files, and keeps no training rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from dist_iova.config import ModelSettings, OptimizerSettings
from dist_iova.models.abilities import PredictsRatings, TrainingRows
from dist_iova.models.abilities import RelatesItems as RelatesItems
from dist_iova.models.search_space import Space
from dist_iova.ops.batch import Batch
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Catalogue, Head, Table
from dist_iova.ops.precision import tensor_cores
from dist_iova.ops.user_table import UserTable
from dist_iova.store.rows import Rows

Metrics = dict[str, Tensor]
"""`loss`, which is minimised, and whatever else should be logged: each a `Batch.mean`."""

Activations = dict[str, Tensor]
"""Tensors that one phase leaves for the later phases of the same batch."""


@dataclass(frozen=True)
class Phase:
    """Takes `repeats` steps on `network` at every `every`-th batch. All other weights are frozen meanwhile."""

    name: str
    network: nn.Module
    metrics: Callable[[Batch, Activations], Metrics]
    optimizer: OptimizerSettings
    every: int = 1
    repeats: int = 1
    passes: Container[int] | None = None  # of an epoch's passes over the users, counted from 0; None is all

    def is_due(self, step: int, in_pass: int) -> bool:
        return step % self.every == 0 and (self.passes is None or in_pass in self.passes)


class Factors(NamedTuple):
    """A vector and a bias for each item, which rank as a head's do."""

    weight: Table
    bias: Table

    def top_k(self, hidden: Tensor, constraints: Constraints, k: int) -> Ranking:
        catalogue = self.weight.catalogue
        bias = constraints.masked(self.bias.padded, catalogue.held)
        return catalogue.ops.top_k(hidden, self.weight.padded, bias, constraints.excluded, k)


class Model(nn.Module, ABC):
    """Ranks items for histories. What else a model can do is in `abilities.py`."""

    Settings: ClassVar[type[ModelSettings]] = ModelSettings
    search_space: ClassVar[Space]  # what `tune` searches, if the model declares it
    fused: ClassVar[bool] = False  # only `Bag`s and a `Head` touch the catalogue: it can be sliced, sampled and graphed
    serves_cold_users: ClassVar[bool] = True  # whether it ranks for users that it was not trained on
    warm_starts: ClassVar[bool] = True  # whether a warm start has any use for its weights
    traceable: ClassVar[bool] = True  # whether `lists` can be exported: see exporting/tracing.py
    validates_with_repeats: ClassVar[bool] = False  # whether a user's own items stay in its validation lists
    head: Head

    def __init__(self, settings: Any, catalogue: Catalogue) -> None:
        super().__init__()
        self.settings, self.catalogue, self.ops = settings, catalogue, catalogue.ops

    @property
    def reads_ratings(self) -> bool:
        return isinstance(self, PredictsRatings)

    @property
    def reads_events(self) -> bool:
        """Whether its lists depend on `history.events`: the times, the repeats and the weights."""
        return False

    @torch.no_grad()
    def initialise(self, seed: int, frequencies: Tensor) -> None:
        """Glorot weights, and a head that starts at `frequencies`, each item's share of the users."""
        generator = torch.Generator().manual_seed(seed)
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                module.weight.copy_(nn.init.xavier_uniform_(torch.empty(module.weight.shape), generator=generator))
                if module.bias is not None:
                    module.bias.zero_()
            elif isinstance(module, Table | UserTable):
                module.fill_glorot(seed, name)
        for module in self.modules():
            if isinstance(module, Head):
                module.start_at(frequencies)

    @property
    def item_side(self) -> Head | Factors | None:
        """The items' vectors and biases, if the model has vectors."""
        return getattr(self, "head", None)

    def embed(self, history: Rows) -> Tensor:
        """The users' vectors, which `item_side` scores, with no dropout and no noise."""
        raise NotImplementedError

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        """Overridden where a score is not just the product of two vectors plus a bias."""
        assert self.item_side is not None
        return self.item_side.top_k(self.embed(history), constraints, k)

    @torch.inference_mode(False)  # whose tensors lack the versions by which a cache knows that it is stale
    @torch.no_grad()
    def rank(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        """All owners of the catalogue give the same rows, and each gets its share of the lists."""
        with tensor_cores(self.catalogue.precision == "bf16"):
            return self.lists(history, constraints, k)


class Trained(Model):
    """Fitted by gradient steps on batches of users."""

    @property
    def passes(self) -> int:
        """Over the users, in one epoch."""
        return 1

    @abstractmethod
    def phases(self) -> list[Phase]: ...


class Solved(Model):
    """Fitted in rounds over all the rows: sweeps of least squares, or candidates for a setting.

    Each round is an epoch to the loop, which validates it, keeps the best and stops when they no longer improve.
    """

    warm_starts = False

    def rounds(self, validated: bool) -> int | None:
        """How many there can be, if there is a limit."""
        return None

    @abstractmethod
    def solve(self, data: TrainingRows, round: int) -> dict[str, float]:
        """Round 0, 1, ... Returns what should be logged."""
