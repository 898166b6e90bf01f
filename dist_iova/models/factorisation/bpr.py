"""BPR (Rendle, Freudenthaler, Gantner and Schmidt-Thieme, 2009): a touched item should outscore an untouched one."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from dist_iova.config import ModelSettings, OptimizerSettings
from dist_iova.models.base import Activations, Metrics, Phase, Trained
from dist_iova.models.search_space import LEARNING_RATE, Space, log_uniform
from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Catalogue, Head
from dist_iova.ops.pairs import pair_products, squared_lengths
from dist_iova.ops.user_table import UserTable
from dist_iova.store.rows import Rows


class BprSettings(ModelSettings):
    factors: PositiveInt = 64
    penalty: NonNegativeFloat = 0.005  # on the squared lengths of a triple's three vectors
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=1e-2)


class Bpr(Trained):
    Settings = BprSettings
    search_space: ClassVar[Space] = {
        LEARNING_RATE: log_uniform(2e-3, 3e-2),
        "model.factors": log_uniform(32, 256),
        "model.penalty": log_uniform(5e-4, 0.05),
    }
    settings: BprSettings
    serves_cold_users = False

    def __init__(self, settings: BprSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.users, self.head = UserTable(catalogue, settings.factors), Head(catalogue, settings.factors, "bernoulli")

    def phases(self) -> list[Phase]:
        return [Phase("factors", self, self.preference, self.settings.optimizer)]

    def preference(self, batch: Batch, activations: Activations) -> Metrics:
        """One triple for each of the batch's events."""
        users, items, bias = self.users(batch), self.head.weight.differentiable(), self.head.bias.differentiable()
        row, item = batch.rows.entries()
        both = torch.cat([item, batch.untouched(row, item, len(items), 1)[:, 0]])
        own, other = (
            pair_products(self.ops, users, items, row.repeat(2), both) + bias.index_select(0, both)
        ).tensor_split(2)
        lengths = squared_lengths(users, row) + squared_lengths(items, both)
        return {"loss": batch.mean(F.softplus(other - own)) + self.settings.penalty * batch.mean(lengths)}

    def embed(self, history: Rows) -> Tensor:
        return self.users.of(history.users)
