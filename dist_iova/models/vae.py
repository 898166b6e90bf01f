"""The variational autoencoder that Mult-VAE, IOVA-CF and EVCF share."""

from functools import partial
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from dist_iova.config import Fraction, Likelihood, ModelSettings, OptimizerSettings
from dist_iova.models.base import Activations, Metrics, Phase, Trained
from dist_iova.models.layers import Dense, Gate, Gaussian, after_bag, hidden_layers, warmed
from dist_iova.models.search_space import LEARNING_RATE, Space, log_uniform, uniform
from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Bag, Catalogue, Head
from dist_iova.store.rows import Rows


class VaeSettings(ModelSettings):
    """As in the Mult-VAE paper, less its annealing. Each model overrides what validated better."""

    encoder_layers: tuple[PositiveInt, ...] = (600,)
    latent: PositiveInt = 200
    decoder_layers: tuple[PositiveInt, ...] = (600,)
    gated: bool = False
    lower_latent: NonNegativeInt = 0
    lower_width: PositiveInt = 200
    likelihood: Likelihood = "multinomial"
    dropout: Fraction = 0.5
    decoder_dropout: Fraction | Literal["same"] = "same"  # of the rows from which the decoder learns
    beta: NonNegativeFloat = 0.2
    warmup_epochs: NonNegativeFloat = 0.0
    optimizer: OptimizerSettings = OptimizerSettings()


class LowerLevel(nn.Module):
    """A second latent z₁ below z (Tomczak and Welling, 2018). The decoder then reads features of both."""

    def __init__(self, settings: VaeSettings, catalogue: Catalogue) -> None:
        super().__init__()
        width, upper, lower, gated = settings.lower_width, settings.latent, settings.lower_latent, settings.gated

        def layers(*widths: int) -> nn.Sequential:
            return hidden_layers(catalogue, widths, gated=gated)

        self.bag, self.of_row = Bag(catalogue, width * (1 + gated)), Gate() if gated else nn.Tanh()
        self.of_upper = layers(upper, width)
        self.joint = layers(2 * width, width).append(Dense(catalogue, width, 2 * lower))
        self.prior = layers(upper, width, width).append(Dense(catalogue, width, 2 * lower))
        self.lower_features, self.upper_features = layers(lower, width), layers(upper, width)

    def posterior(self, bagged: Tensor, upper: Tensor) -> Gaussian:
        return Gaussian.from_halves(self.joint(torch.cat([self.of_row(bagged), self.of_upper(upper)], 1)))

    def features(self, lower: Tensor, upper: Tensor) -> Tensor:
        return torch.cat([self.lower_features(lower), self.upper_features(upper)], 1)


class Autoencoder(nn.Module):
    """`own` is a bag's width and the layers after it, in place of those that the settings describe."""

    def __init__(self, settings: VaeSettings, catalogue: Catalogue, own: tuple[int, nn.Module] | None = None) -> None:
        super().__init__()
        width, encoder = own or after_bag(catalogue, settings.encoder_layers, 2 * settings.latent, gated=settings.gated)
        decoded = 2 * settings.lower_width if settings.lower_latent else settings.latent, *settings.decoder_layers
        self.bag, self.encoder = Bag(catalogue, width), encoder
        self.lower = LowerLevel(settings, catalogue) if settings.lower_latent else None
        self.decoder = hidden_layers(catalogue, decoded, gated=settings.gated)
        self.head = Head(catalogue, decoded[-1], settings.likelihood)


class Vae(Trained):
    """With a standard normal prior. A subclass brings another by overriding `divergence`."""

    settings: VaeSettings
    search_space: ClassVar[Space] = {
        LEARNING_RATE: log_uniform(5e-4, 1e-2),
        "model.dropout": uniform(0.1, 0.8),
        "model.beta": log_uniform(0.05, 1.5),
        "model.latent": log_uniform(32, 512),
    }
    fused = True

    def __init__(self, settings: VaeSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.autoencoder = self.new_autoencoder()

    def new_autoencoder(self) -> Autoencoder:
        return Autoencoder(self.settings, self.catalogue)

    @property
    def scoring(self) -> Autoencoder:
        return self.autoencoder

    def phases(self) -> list[Phase]:
        network, optimizer = self.autoencoder, self.settings.optimizer
        if self.settings.decoder_dropout == "same":
            return [Phase("autoencoder", network, self.evidence_bound, optimizer)]
        decoder = nn.ModuleList([network.decoder, network.head])
        encoder = nn.ModuleList(part for part in network.children() if part not in decoder)
        return [
            Phase("autoencoder", encoder, self.evidence_bound, optimizer),
            Phase("decoder", decoder, partial(self.evidence_bound, dropout=self.settings.decoder_dropout), optimizer),
        ]

    @property
    def item_side(self) -> Head:
        return self.scoring.head

    def embed(self, history: Rows) -> Tensor:
        network = self.scoring
        z = network.encoder(network.bag.clean(history))[:, : self.settings.latent].contiguous()
        if network.lower:
            z = network.lower.features(network.lower.posterior(network.lower.bag.clean(history), z).mean, z)
        return network.decoder(z)

    def evidence_bound(self, batch: Batch, activations: Activations, dropout: float | None = None) -> Metrics:
        network, settings = self.autoencoder, self.settings
        rate = settings.dropout if dropout is None else dropout
        posterior = self.encode(batch, activations, rate)
        if dropout is None:
            activations.update(mean=posterior.mean.detach(), deviation=posterior.deviation.detach())
        z = posterior.sample(batch.normal("z", settings.latent))
        divergence, metrics = self.divergence(batch, posterior, z, activations)
        if network.lower:
            lower = network.lower.posterior(network.lower.bag(batch, rate, "lower dropout"), z)
            metrics["lower_kl"] = batch.mean(lower.kl_to(Gaussian.from_halves(network.lower.prior(z))))
            divergence = divergence + metrics["lower_kl"]
            z = network.lower.features(lower.sample(batch.normal("lower z", settings.lower_latent)), z)
        reconstruction = network.head(network.decoder(z), batch)
        loss = reconstruction + settings.beta * warmed(divergence, batch, settings.warmup_epochs)
        return {"loss": loss, "reconstruction": reconstruction, **metrics}

    def encode(self, batch: Batch, activations: Activations, dropout: float) -> Gaussian:
        return Gaussian.from_halves(self.autoencoder.encoder(self.autoencoder.bag(batch, dropout)))

    def divergence(
        self, batch: Batch, posterior: Gaussian, z: Tensor, activations: Activations
    ) -> tuple[Tensor, Metrics]:
        """The mean KL from the posterior to the prior, and its terms for the log."""
        kl0 = self.divergence_mean(batch, posterior.kl_to_standard())
        return kl0, {"kl0": kl0}

    def divergence_mean(self, batch: Batch, per_user: Tensor) -> Tensor:
        return batch.mean(per_user)
