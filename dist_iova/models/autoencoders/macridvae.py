"""MacridVAE (Ma, Zhou, Cui, Yang and Zhu, 2019): items fall into concepts, and a user has a direction in each."""

from collections.abc import Iterator
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from dist_iova.config import Fraction, ModelSettings, OptimizerSettings, Statistics, TrainingDefaults
from dist_iova.models.base import Activations, Metrics, Phase, Trained
from dist_iova.models.layers import Dense, Gaussian, warmed
from dist_iova.models.search_space import LEARNING_RATE, Space, log_uniform, uniform
from dist_iova.ops.batch import Batch
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.ops.layers import Bag, Catalogue, Ranker, Table
from dist_iova.ops.pairs import gathered, pair_products, weighted_sums
from dist_iova.store.rows import Rows

_TINY = 1e-12


class MacridVaeSettings(ModelSettings):
    concepts: PositiveInt = 7
    latent: PositiveInt = 100
    temperature: float = Field(0.1, ge=0.02)  # below that, exp(cosine / temperature) overflows
    deviation: NonNegativeFloat = 0.075
    dropout: Fraction = 0.5
    beta: NonNegativeFloat = 0.2
    warmup_epochs: NonNegativeFloat = 1.0
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=2e-3)

    def training_defaults(self, data: Statistics) -> TrainingDefaults:
        # A batch holds concepts × items values a user.
        return TrainingDefaults(batch_size=min(max(data.users // 32, 32), 256))


class MacridVae(Trained):
    Settings = MacridVaeSettings
    search_space: ClassVar[Space] = {
        LEARNING_RATE: log_uniform(5e-4, 1e-2),
        "model.dropout": uniform(0.1, 0.8),
        "model.beta": log_uniform(0.02, 2),
        "model.concepts": uniform(2, 10),
        "model.temperature": log_uniform(0.05, 0.2),
    }
    settings: MacridVaeSettings
    traceable = False

    def __init__(self, settings: MacridVaeSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.items, self.bag = Table(catalogue, settings.latent), Bag(catalogue, settings.latent)
        self.prototypes = Dense(catalogue, settings.latent, settings.concepts, bias=False)
        self.encoder = Dense(catalogue, settings.latent, 2 * settings.latent)
        self.ranker = Ranker(catalogue)

    def scratch_values(self, rows: int) -> int:
        return (self.settings.concepts + 3) * rows * self.catalogue.items

    def phases(self) -> list[Phase]:
        network = nn.ModuleList([self.items, self.bag, self.prototypes, self.encoder])
        return [Phase("autoencoder", network, self.evidence_bound, self.settings.optimizer)]

    def evidence_bound(self, batch: Batch, activations: Activations) -> Metrics:
        settings, rows, (row, item) = self.settings, batch.rows, batch.rows.entries()
        items = F.normalize(self.items.differentiable())
        uniform = batch.uniform("concepts", torch.arange(len(items), device=row.device), settings.concepts)
        log_shares = (self._affinities(items) - uniform.log().neg().log().float()).log_softmax(1)
        kept = batch.dropout("dropout", batch.entry_keys(row, item), settings.concepts, settings.dropout)
        shares = gathered(self.ops, log_shares, item).exp()
        posterior = self._encode(rows.size, row, item, shares, kept)
        noise = batch.normal("z", settings.concepts * settings.latent).view_as(posterior.mean)
        z = F.normalize(posterior.sample(settings.deviation * noise)) / settings.temperature

        total = torch.stack([logits.exp().sum(1) for logits in self._logits(z, items, log_shares)]).sum(0)
        own = pair_products(self.ops, z, items, *self._by_concept(row, item)).view_as(shares).exp()
        likelihood = (own * shares).sum(1).add(_TINY).log().sum() - (rows.lengths * torch.log(total)).sum()
        reconstruction = -likelihood * batch.scale
        kl = batch.mean(posterior.deviation.square() - 1 - posterior.log_variance) / 2
        loss = reconstruction + settings.beta * warmed(kl, batch, settings.warmup_epochs)
        return {"loss": loss, "reconstruction": reconstruction, "kl": kl}

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        items, (row, item) = F.normalize(self.items.padded), history.entries()
        log_shares, concepts = self._affinities(items).log_softmax(1), self.settings.concepts
        z = self._encode(history.size, row, item, log_shares[item].exp(), 1).mean / self.settings.temperature

        def scores(rows: slice) -> Tensor:
            first, *others = self._logits(z[rows.start * concepts : rows.stop * concepts], items, log_shares)
            first.exp_()
            for logits in others:
                first += logits.exp_()
            return first.log_()

        return self.ranker.top_k(scores, constraints, k, concepts)

    def _affinities(self, items: Tensor) -> Tensor:
        prototypes = F.normalize(self.prototypes.weight) / self.settings.temperature
        return self.ops.linear(items, prototypes, items.new_zeros(()))

    def _by_concept(self, row: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
        """Each entry once for each concept, with a line for each of a user's concepts."""
        concepts = self.settings.concepts
        return (row[:, None] * concepts + torch.arange(concepts, device=row.device)).flatten(), item.repeat_interleave(
            concepts
        )

    def _encode(self, users: int, row: Tensor, item: Tensor, shares: Tensor, kept: Tensor | int) -> Gaussian:
        lengths = shares.new_zeros(users, shares.shape[1]).index_add(0, row, shares.square()).add(_TINY).sqrt()
        factors, (line, item) = (
            (shares * kept / gathered(self.ops, lengths, row)).flatten(),
            self._by_concept(row, item),
        )
        bagged = weighted_sums(self.ops, lengths.numel(), line, self.bag.weight.differentiable(), item, factors)
        direction, precision = self.encoder((bagged + self.bag.bias).tanh()).chunk(2, 1)
        return Gaussian.from_halves(torch.cat([F.normalize(direction), -precision], 1))

    def _logits(self, z: Tensor, items: Tensor, log_shares: Tensor) -> Iterator[Tensor]:
        """For each concept. Cosines are bounded, so their exponentials need no shift."""
        for directions, bias in zip(
            z.unflatten(0, (-1, log_shares.shape[1])).unbind(1), log_shares.T.contiguous(), strict=True
        ):
            yield self.ops.linear(directions, items, bias)
