"""RecVAE (Shenbin, Alekseev, Tutubalina, Malykh and Nikolenko, 2020): a deep encoder, held near its earlier self."""

import math
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from dist_iova.config import Fraction, ModelSettings, OptimizerSettings, Statistics, TrainingDefaults
from dist_iova.models.base import Activations, Metrics, Phase, Trained
from dist_iova.models.layers import Gaussian, Residual
from dist_iova.models.search_space import LEARNING_RATE, Space, log_uniform, uniform
from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Bag, Catalogue, Head
from dist_iova.store.rows import Rows

_STANDARD, _EARLIER, _BROAD = map(math.log, (0.15, 0.75, 0.1))  # the prior's mixture
_BROAD_LOG_VARIANCE = 10.0


class RecVaeSettings(ModelSettings):
    width: PositiveInt = 600
    depth: PositiveInt = 5
    latent: PositiveInt = 200
    dropout: Fraction = 0.5
    gamma: NonNegativeFloat = 0.007  # the KL's weight for each item of a history
    norm_epsilon: PositiveFloat = 0.1
    encoder_passes: PositiveInt = 3
    decoder_passes: PositiveInt = 1
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=5e-4)
    decoder_optimizer: OptimizerSettings = OptimizerSettings(learning_rate=1e-3)

    def training_defaults(self, data: Statistics) -> TrainingDefaults:
        return TrainingDefaults(patience=8)


class Encoder(Residual):
    def __init__(self, settings: RecVaeSettings, catalogue: Catalogue) -> None:
        super().__init__(catalogue, settings.width, settings.depth, 2 * settings.latent, settings.norm_epsilon)
        self.bag = Bag(catalogue, settings.width)

    def posterior(self, batch: Batch, dropout: float) -> Gaussian:
        return Gaussian.from_halves(self(self.bag(batch, dropout)))


class RecVae(Trained):
    Settings = RecVaeSettings
    search_space: ClassVar[Space] = {
        LEARNING_RATE: log_uniform(1e-4, 2e-3),
        "model.dropout": uniform(0.2, 0.7),
        "model.gamma": log_uniform(1e-3, 0.1),
        "model.latent": log_uniform(64, 400),
    }
    settings: RecVaeSettings
    fused = True

    def __init__(self, settings: RecVaeSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.encoder, self.earlier = Encoder(settings, catalogue), Encoder(settings, catalogue).requires_grad_(False)
        self.head = Head(catalogue, settings.latent, "multinomial")

    @property
    def passes(self) -> int:
        return self.settings.encoder_passes + self.settings.decoder_passes

    def phases(self) -> list[Phase]:
        settings, turn = self.settings, self.settings.encoder_passes
        return [
            Phase("encoder", self.encoder, self.evidence_bound, settings.optimizer, passes=range(turn)),
            Phase(
                "decoder", self.head, self.reconstruction, settings.decoder_optimizer, passes=range(turn, self.passes)
            ),
        ]

    def begin_epoch(self) -> None:
        self.earlier.load_state_dict(self.encoder.state_dict())

    def evidence_bound(self, batch: Batch, activations: Activations) -> Metrics:
        posterior = self.encoder.posterior(batch, self.settings.dropout)
        z = posterior.sample(batch.normal("z", self.settings.latent))
        earlier = self.earlier.posterior(batch, 0.0).log_densities(z) + _EARLIER
        squares, constant = z.square() / 2, math.log(2 * math.pi) / 2
        standard = (_STANDARD - constant) - squares
        broad = (_BROAD - constant - _BROAD_LOG_VARIANCE / 2) - squares * math.exp(-_BROAD_LOG_VARIANCE)
        prior = torch.stack([standard, earlier, broad]).logsumexp(0)
        kl = (posterior.log_densities(z) - prior).sum(1)
        reconstruction = self.head(z, batch)
        loss = reconstruction + self.settings.gamma * batch.mean(kl * batch.rows.lengths)
        return {"loss": loss, "reconstruction": reconstruction, "kl": batch.mean(kl)}

    def reconstruction(self, batch: Batch, activations: Activations) -> Metrics:
        """The decoder learns from clean rows."""
        z = self.encoder.posterior(batch, 0.0).sample(batch.normal("z", self.settings.latent))
        return {"loss": self.head(z, batch)}

    def embed(self, history: Rows) -> Tensor:
        return self.encoder(self.encoder.bag.clean(history))[:, : self.settings.latent].contiguous()
