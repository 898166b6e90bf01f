"""What a model declares. It knows nothing of workers, devices, files or the training rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from dist_iova.config import ModelSettings, OptimizerSettings
from dist_iova.data.rows import Rows
from dist_iova.ops.batch import Batch
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Catalogue, Head, Table
from dist_iova.ops.precision import tensor_cores

Figures = dict[str, Tensor]
"""`loss`, which is minimised, and whatever else should be logged: each a `Batch.mean`."""

Carry = dict[str, Tensor]
"""Tensors that one phase leaves for the later phases of the same batch."""


@dataclass(frozen=True)
class Phase:
    """Takes `repeats` steps on `network` at every `every`-th batch. All other weights are frozen meanwhile."""

    name: str
    network: nn.Module
    figures: Callable[[Batch, Carry], Figures]
    optimizer: OptimizerSettings
    every: int = 1
    repeats: int = 1


class Model(nn.Module, ABC):
    Settings: ClassVar[type[ModelSettings]]

    def __init__(self, settings: ModelSettings, catalogue: Catalogue) -> None:
        super().__init__()
        self.catalogue = catalogue

    @property
    @abstractmethod
    def head(self) -> Head: ...

    @abstractmethod
    def phases(self) -> list[Phase]: ...

    @abstractmethod
    def embed(self, history: Rows) -> Tensor:
        """The head's input for scoring, with no dropout and no noise."""

    @torch.no_grad()
    def initialise(self, seed: int, frequencies: Tensor) -> None:
        """Glorot weights, and a head that starts at `frequencies`, each item's share of the users."""
        generator = torch.Generator().manual_seed(seed)
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                module.weight.copy_(nn.init.xavier_uniform_(torch.empty(module.weight.shape), generator=generator))
                module.bias.zero_()
            elif isinstance(module, Table) and module.values.dim() == 2:
                module.fill_glorot(seed, name)
        self.head.bias.fill(frequencies.logit() if self.head.likelihood == "bernoulli" else frequencies.log())

    @torch.no_grad()
    def rank(self, history: Rows, seen: Rows, k: int) -> Ranking:
        """All owners of the catalogue give the same rows, and each gets its share of the lists."""
        with tensor_cores(self.catalogue.precision == "bf16"):
            return self.head.top_k(self.embed(history), seen, k)
