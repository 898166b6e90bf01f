"""NeuMF (He, Liao, Zhang, Nie, Hu and Chua, 2017): a weighted product and a small network score each pair."""

from itertools import pairwise
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from dist_iova.config import ModelSettings, OptimizerSettings
from dist_iova.models.base import Activations, Metrics, Phase, Trained
from dist_iova.models.layers import Dense
from dist_iova.models.search_space import LEARNING_RATE, Space, log_uniform, uniform
from dist_iova.ops.batch import Batch
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Catalogue, Ranker, Table
from dist_iova.ops.pairs import gathered, pair_products, squared_lengths
from dist_iova.ops.user_table import UserTable
from dist_iova.store.rows import Rows


class NeuMfSettings(ModelSettings):
    factors: PositiveInt = 64
    network_factors: PositiveInt = 32
    layers: tuple[PositiveInt, ...] = Field((32, 16), min_length=1)
    negatives: PositiveInt = 4  # for each event
    penalty: NonNegativeFloat = 0.01  # on the squared lengths of a pair's vectors
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=1e-2)


class NeuMf(Trained):
    """The network's first layer is a user's part plus an item's part, and each is found once for all their pairs."""

    Settings = NeuMfSettings
    search_space: ClassVar[Space] = {
        LEARNING_RATE: log_uniform(2e-3, 3e-2),
        "model.factors": log_uniform(16, 128),
        "model.negatives": uniform(2, 8),
        "model.penalty": log_uniform(5e-4, 0.05),
    }
    settings: NeuMfSettings
    serves_cold_users = False

    def __init__(self, settings: NeuMfSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self._widths, first = [settings.factors, settings.network_factors], settings.layers[0]
        self.users, self.items = UserTable(catalogue, sum(self._widths)), Table(catalogue, sum(self._widths))
        self.product_weights = nn.Parameter(torch.ones(settings.factors))
        self.user_part = Dense(catalogue, settings.network_factors, first)
        self.item_part = Dense(catalogue, settings.network_factors, first, bias=False)
        self.network = nn.Sequential()
        for fan_in, fan_out in pairwise((*settings.layers, 1)):
            self.network.extend([nn.ReLU(inplace=True), Dense(catalogue, fan_in, fan_out)])
        self.ranker = Ranker(catalogue)

    def scratch_values(self, rows: int) -> int:
        pairs = rows * self.catalogue.events // self.catalogue.users * (1 + self.settings.negatives)
        return 4 * pairs * sum(self.settings.layers)

    def phases(self) -> list[Phase]:
        return [Phase("factors", self, self.classification, self.settings.optimizer)]

    def classification(self, batch: Batch, activations: Activations) -> Metrics:
        users, items, (row, own) = self.users(batch), self.items.differentiable(), batch.rows.entries()
        others = batch.untouched(row, own, len(items), self.settings.negatives)
        row, item = row.repeat_interleave(1 + others.shape[1]), torch.cat([own[:, None], others], 1).flatten()
        (user_factors, user_part), (item_factors, item_part) = self._of_users(users), self._of_items(items)
        parts, pairs = torch.cat([user_part, item_part]), torch.stack([row, item + len(users)], 1)
        chunks = pairs.split(self.catalogue.rows_at_once(2 * parts.shape[1]))  # each stays in cache
        logits = torch.cat([self.network(gathered(self.ops, parts, chunk)) for chunk in chunks])[:, 0]
        logits = (logits + pair_products(self.ops, user_factors, item_factors, row, item)).view(-1, 1 + others.shape[1])
        loss = batch.mean(F.softplus(-logits[:, 0])) + batch.mean(F.softplus(logits[:, 1:]))
        lengths = squared_lengths(users, row) + squared_lengths(items, item)
        return {"loss": loss + self.settings.penalty * batch.mean(lengths)}

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        user_factors, user_part = self._of_users(self.users.of(history.users))
        item_factors, item_part = self._of_items(self.items.padded)

        def scores(rows: slice) -> Tensor:
            products = self.ops.product(user_factors[rows], item_factors)
            return products.add_(self.network((user_part[rows, None] + item_part).flatten(0, 1)).view_as(products))

        return self.ranker.top_k(scores, constraints, k, self.settings.layers[0])

    def _of_users(self, users: Tensor) -> tuple[Tensor, Tensor]:
        factors, rest = users.split(self._widths, 1)
        return factors * self.product_weights, self.user_part(rest)

    def _of_items(self, items: Tensor) -> tuple[Tensor, Tensor]:
        factors, rest = items.split(self._widths, 1)
        return factors.contiguous(), self.item_part(rest)
