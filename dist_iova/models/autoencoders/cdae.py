"""CDAE (Wu, DuBois, Zheng and Ester, 2016): a denoising autoencoder with a learned vector for each user."""

from typing import ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from dist_iova.config import Fraction, ModelSettings, OptimizerSettings
from dist_iova.models.base import Activations, Metrics, Phase, Trained
from dist_iova.models.search_space import LEARNING_RATE, WEIGHT_DECAY, Space, log_uniform, uniform
from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Bag, Catalogue, Head
from dist_iova.ops.user_table import UserTable
from dist_iova.store.rows import Rows


class CdaeSettings(ModelSettings):
    width: PositiveInt = 128
    activation: Literal["sigmoid", "tanh", "relu"] = "sigmoid"
    dropout: Fraction = 0.5
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=5e-3, weight_decay=0.1)


class Cdae(Trained):
    Settings = CdaeSettings
    search_space: ClassVar[Space] = {
        LEARNING_RATE: log_uniform(1e-3, 2e-2),
        WEIGHT_DECAY: log_uniform(0.005, 0.5),
        "model.dropout": uniform(0.1, 0.8),
        "model.width": log_uniform(64, 512),
    }
    settings: CdaeSettings
    fused = True

    def __init__(self, settings: CdaeSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.bag = Bag(catalogue, settings.width)
        self.users = UserTable(catalogue, settings.width, starts_at_zero=True)  # which is also a cold user's
        self.head = Head(catalogue, settings.width, "bernoulli")

    def phases(self) -> list[Phase]:
        return [Phase("autoencoder", self, self.reconstruction, self.settings.optimizer)]

    def reconstruction(self, batch: Batch, activations: Activations) -> Metrics:
        hidden = self._hidden(self.bag(batch, self.settings.dropout), batch.rows, self.users(batch))
        return {"loss": self.head(hidden, batch)}

    def embed(self, history: Rows) -> Tensor:
        mine = self.bag.share(history)
        return self._hidden(self.bag.clean(history), mine, self.users.of(mine.users))

    def _hidden(self, bagged: Tensor, rows: Rows, own: Tensor) -> Tensor:
        """CDAE reads the raw row, so the bag's scaling to unit length is undone."""
        raw = (bagged - self.bag.bias) * rows.lengths[:, None].sqrt() + self.bag.bias
        return getattr(torch, self.settings.activation)(raw + own)
