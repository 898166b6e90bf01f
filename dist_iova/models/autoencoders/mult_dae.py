"""Mult-DAE (Liang, Krishnan, Hoffman and Jebara, 2018): a denoising autoencoder with the multinomial likelihood."""

from typing import ClassVar

from pydantic import Field, PositiveInt
from torch import Tensor

from dist_iova.config import Fraction, ModelSettings, OptimizerSettings
from dist_iova.models.base import Activations, Metrics, Phase, Trained
from dist_iova.models.layers import hidden_layers
from dist_iova.models.search_space import LEARNING_RATE, WEIGHT_DECAY, Space, log_uniform, uniform
from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Bag, Catalogue, Head
from dist_iova.store.rows import Rows


class MultDaeSettings(ModelSettings):
    layers: tuple[PositiveInt, ...] = Field((200,), min_length=1)
    dropout: Fraction = 0.5
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=2e-3, weight_decay=0.1)


class MultDae(Trained):
    Settings = MultDaeSettings
    search_space: ClassVar[Space] = {
        LEARNING_RATE: log_uniform(5e-4, 1e-2),
        WEIGHT_DECAY: log_uniform(0.01, 1),
        "model.dropout": uniform(0.1, 0.8),
        "model.layers": [[100], [200], [400], [600]],
    }
    settings: MultDaeSettings
    fused = True

    def __init__(self, settings: MultDaeSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.bag = Bag(catalogue, settings.layers[0])
        self.layers = hidden_layers(catalogue, settings.layers)
        self.head = Head(catalogue, settings.layers[-1], "multinomial")

    def phases(self) -> list[Phase]:
        return [Phase("autoencoder", self, self.reconstruction, self.settings.optimizer)]

    def reconstruction(self, batch: Batch, activations: Activations) -> Metrics:
        return {"loss": self.head(self.layers(self.bag(batch, self.settings.dropout).tanh()), batch)}

    def embed(self, history: Rows) -> Tensor:
        return self.layers(self.bag.clean(history).tanh())
