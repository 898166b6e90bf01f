"""Mult-VAE (Liang, Krishnan, Hoffman and Jebara, 2018): multinomial likelihood and an annealed KL weight."""

from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from dist_iova.config import Fraction, OptimizerSettings
from dist_iova.models.search_space import LEARNING_RATE, Space, log_uniform
from dist_iova.models.vae import Vae, VaeSettings


class MultVaeSettings(VaeSettings):
    latent: PositiveInt = 64
    dropout: Fraction = 0.4
    beta: NonNegativeFloat = 0.5
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=2e-3)
    warmup_epochs: NonNegativeFloat = 10.0


class MultVae(Vae):
    Settings = MultVaeSettings
    search_space: ClassVar[Space] = Vae.search_space | {LEARNING_RATE: log_uniform(3e-4, 5e-3)}
