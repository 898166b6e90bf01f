"""IOVA-CF (Walker, Zhou, Baagyere, Ahene and Zhang, 2022): a VAE whose prior is its own aggregated posterior q(z).

KL(q(z|x) ‖ q(z)) = KL₀ − E log q(z) / N(z; 0, I), and a discriminator T estimates that log-ratio.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from dist_iova.config import Fraction, Likelihood, OptimizerSettings
from dist_iova.models.base import Activations, Metrics, Phase
from dist_iova.models.layers import Dense, Gaussian, hidden_layers
from dist_iova.models.vae import Vae, VaeSettings
from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Catalogue


class IovaSettings(VaeSettings):
    encoder_layers: tuple[PositiveInt, ...] = ()
    latent: PositiveInt = 128
    decoder_layers: tuple[PositiveInt, ...] = ()
    likelihood: Likelihood = "bernoulli"
    dropout: Fraction = 0.4
    beta: NonNegativeFloat = 0.35
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=3e-3)
    implicit_prior: bool = True
    discriminator_layers: tuple[PositiveInt, ...] = (128, 128)
    discriminator_optimizer: OptimizerSettings = OptimizerSettings()
    autoencoder_steps: PositiveInt = 1  # J₁
    discriminator_steps: PositiveInt = 2  # J₂


VARIANTS: dict[str, dict[str, Any]] = {  # the paper's six, as changes to the defaults
    "iova-ml": {"likelihood": "multinomial"},
    "iova-g": {"gated": True, "encoder_layers": (300,), "decoder_layers": (300,)},
    "iova-h": {"lower_latent": 64},
    "iova-a": {"warmup_epochs": 10.0},
    "iova-dd": {"decoder_dropout": 0.5},
    "iova-noiop": {"implicit_prior": False},
}


class Iova(Vae):
    Settings: ClassVar[type[IovaSettings]] = IovaSettings
    settings: IovaSettings

    def __init__(self, settings: IovaSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        widths = settings.latent, *settings.discriminator_layers
        if settings.implicit_prior:
            self.discriminator = hidden_layers(catalogue, widths).append(Dense(catalogue, widths[-1], 1))

    def phases(self) -> list[Phase]:
        settings = self.settings
        if not settings.implicit_prior:
            return super().phases()
        discriminator = Phase(
            "discriminator",
            self.discriminator,
            self.classification,
            settings.discriminator_optimizer,
            every=settings.autoencoder_steps,
            repeats=settings.discriminator_steps,
        )
        return [*super().phases(), discriminator]

    def divergence(
        self, batch: Batch, posterior: Gaussian, z: Tensor, activations: Activations
    ) -> tuple[Tensor, Metrics]:
        kl0, metrics = super().divergence(batch, posterior, z, activations)
        if not self.settings.implicit_prior:
            return kl0, metrics
        mean_t = self.divergence_mean(batch, self.log_ratio(z))
        return kl0 - mean_t, {**metrics, "mean_t": mean_t}

    def log_ratio(self, z: Tensor) -> Tensor:
        return self.discriminator(z)[:, 0]

    def samples(self, batch: Batch, activations: Activations) -> tuple[Tensor, Tensor]:
        """Of the batch's posteriors, which are reused with fresh noise, and of the standard normal."""
        noise, standard = batch.normal("z", 2 * self.settings.latent).chunk(2, 1)
        return activations["mean"].addcmul(activations["deviation"], noise), standard

    def classification(self, batch: Batch, activations: Activations) -> Metrics:
        on_posterior, on_standard = self.discriminator(torch.cat(self.samples(batch, activations))).tensor_split(2)
        wrongness = torch.cat([-on_posterior, on_standard])
        return {"loss": batch.mean(F.softplus(wrongness)), "accuracy": batch.mean(wrongness < 0) / 2}
