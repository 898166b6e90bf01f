"""EVCF (Kim and Suh, 2019): gated layers, two latent levels, and a prior mixed from the posteriors of pseudo-users."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from dist_iova.config import Fraction, Likelihood, OptimizerSettings
from dist_iova.models.base import Activations, Metrics, Phase
from dist_iova.models.layers import Gaussian
from dist_iova.models.search_space import LEARNING_RATE, Space, log_uniform
from dist_iova.models.vae import Vae, VaeSettings
from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Catalogue, Table
from dist_iova.ops.pairs import weighted_sums


class EvcfSettings(VaeSettings):
    encoder_layers: tuple[PositiveInt, ...] = (200, 200)
    latent: PositiveInt = 64
    decoder_layers: tuple[PositiveInt, ...] = (200,)
    gated: bool = True
    lower_latent: NonNegativeInt = 64
    likelihood: Likelihood = "bernoulli"
    dropout: Fraction = 0.4
    beta: NonNegativeFloat = 0.5
    warmup_epochs: NonNegativeFloat = 10.0
    decoder_dropout: Literal["same"] = "same"
    pseudo_users: PositiveInt = 128
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=2e-3)


class Evcf(Vae):
    Settings = EvcfSettings
    search_space: ClassVar[Space] = Vae.search_space | {
        LEARNING_RATE: log_uniform(3e-4, 5e-3),
        "model.latent": log_uniform(32, 256),
    }
    settings: EvcfSettings
    fused = False

    def __init__(self, settings: EvcfSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.pseudo_users = Table(catalogue, settings.pseudo_users)

    def phases(self) -> list[Phase]:
        return [Phase("autoencoder", self, self.evidence_bound, self.settings.optimizer)]

    def scratch_values(self, rows: int) -> int:
        return 6 * self.catalogue.items * self.settings.pseudo_users

    @torch.no_grad()
    def initialise(self, seed: int, frequencies: Tensor) -> None:
        super().initialise(seed, frequencies)
        # Of about unit length, as real rows are once normalised.
        values = self.pseudo_users.values.abs_()
        values /= values.norm(dim=0)

    def encode(self, batch: Batch, activations: Activations, dropout: float) -> Gaussian:
        """The batch's rows and the pseudo-users pass through the same weights, the one sparse and the other dense."""
        bag, rows = self.autoencoder.bag, batch.rows
        weights, pseudo = bag.weight.differentiable(), self.pseudo_users.differentiable().clamp(0, 1)
        row, item = rows.entries()
        values = batch.dropout("dropout", batch.entry_keys(row, item), 1, dropout)[:, 0] / rows.lengths[row].sqrt()
        pseudo = pseudo * batch.dropout(
            "pseudo", torch.arange(len(pseudo), device=row.device), pseudo.shape[1], dropout
        )
        real = weighted_sums(self.ops, rows.size, row, weights, item, values) + bag.bias
        encoded = self.autoencoder.encoder(torch.cat([real, self.ops.linear(pseudo.T, weights.T, bag.bias)]))
        means, log_variances = encoded.chunk(2, 1)
        encoded = torch.cat([means, log_variances.clamp(-12, 4)], 1)  # or the expanded squares below lose their digits
        activations["components"] = encoded[rows.size :]
        return Gaussian.from_halves(encoded[: rows.size])

    def divergence(
        self, batch: Batch, posterior: Gaussian, z: Tensor, activations: Activations
    ) -> tuple[Tensor, Metrics]:
        components = Gaussian.from_halves(activations.pop("components"))
        precision = components.deviation.pow(-2)
        # With the squares expanded, the table of log-densities is one product.
        slopes = torch.cat([-0.5 * precision, components.mean * precision], 1)
        at_zero = components.log_densities(z.new_zeros(())).sum(1)
        table = self.ops.linear(torch.cat([z.square(), z], 1), slopes, at_zero)
        kl = batch.mean(posterior.log_densities(z).sum(1) - table.logsumexp(1) + math.log(len(slopes)))
        return kl, {"kl": kl}
