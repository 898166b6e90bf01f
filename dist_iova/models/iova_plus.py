"""The default model: IOVA-CF with averaged weights, mixed with a sparse item-item regression.

The autoencoder learns broad tastes. The regression learns what a few hundred latent dimensions cannot hold, such as
that a sequel follows its original. Both estimate the probability of an event, so they mix without rescaling. Where
histories are short the autoencoder's probabilities are small and flat, and their square root mixes better.

On a next-period split that mixture only shows how training goes, and the lists come from the blend in `temporal/`.
"""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from dist_iova.config import Auto, Fraction, OptimizerSettings, Statistics, TrainingDefaults
from dist_iova.models.abilities import TrainingRows, TunedSetting
from dist_iova.models.iova import Iova, IovaSettings
from dist_iova.models.layers import Residual
from dist_iova.models.neighbourhood.knn import TIE_BREAK
from dist_iova.models.neighbourhood.regression import EASE_SHARES, Regression, RegressionSettings, by_history_length
from dist_iova.models.search_space import Space, log_uniform
from dist_iova.models.temporal.blend import Blend, Temporal
from dist_iova.models.temporal.fitting import Sources, draw_examples, fit_blend
from dist_iova.models.vae import Autoencoder
from dist_iova.ops.batch import Batch
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Mixture, Ranking
from dist_iova.ops.layers import Catalogue, Ranker
from dist_iova.store.rows import Rows

_SHARES = 0.03, *(tenths / 10 for tenths in range(1, 10))
_LARGE = 1 << 13  # users, and as many items
_ALWAYS_SAMPLED = 1 << 15  # items
_LARGEST_BATCH = 1 << 16
_ROWS_AT_LEAST = 128  # of a product with the head, which would else wait on memory


class _OptimizerSettings(OptimizerSettings):
    learning_rate: PositiveFloat | Auto = "auto"  # type: ignore[assignment]
    betas: tuple[Fraction, Fraction] | Auto = "auto"  # type: ignore[assignment]


class IovaPlusSettings(RegressionSettings, IovaSettings):
    depth: NonNegativeInt | Auto = "auto"  # residual layers of the encoder, in place of `encoder_layers`
    width: PositiveInt = 400
    embedded_items: PositiveInt = 1 << 16  # at most so many of the most popular have vectors, with the sampled head
    likelihood: Literal["bernoulli"] = "bernoulli"
    dropout: Fraction | Auto = "auto"  # type: ignore[assignment]
    beta: NonNegativeFloat | Auto = "auto"  # type: ignore[assignment]  # for a history of the mean length
    optimizer: _OptimizerSettings = _OptimizerSettings()
    autoencoder_steps: PositiveInt | Auto = "auto"  # type: ignore[assignment]
    discriminator_steps: PositiveInt | Auto = "auto"  # type: ignore[assignment]
    averaged_epochs: PositiveInt | Auto = "auto"
    power: PositiveFloat | Auto = "auto"  # of the autoencoder's probability in a score
    share: Annotated[float, Field(ge=0, le=1)] | Auto = "auto"  # of that term

    def resolved(self, data: Statistics) -> Self:
        """Take what validated best for short histories, what did for long ones, or values between them."""
        between, large = partial(by_history_length, data), _is_large(data)
        short_rate = min(max(2 / data.training_users**0.5, 2e-3), 8e-3) * (2.5 if large else 1)
        own = self.filled(
            autoencoder_steps=4,
            discriminator_steps=1,
            depth=0 if self.encoder_layers else int(between(0, 3)),
            dropout=between(0.3 if large else 0.5, 0.6),
            beta=between(0.6, 0.5),
            averaged_epochs=round(between(3, 6)),
            power=between(0.5, 1),
            **self.regression_defaults(data),
        )
        # A rare item's row is seldom updated, and with the usual betas its moments would be epochs old.
        betas = (between(0.5, 0.9), between(0.99, 0.999)) if large else (0.9, 0.999)
        optimizer = self.optimizer.filled(learning_rate=between(short_rate, 2e-3), betas=betas)
        return own.model_copy(update={"optimizer": optimizer})

    def first_share(self, data: Statistics) -> float:
        """Return the share from which validation starts."""
        return float(self.filled(share=round(by_history_length(data, 0.3, 0.5), 1)).share)

    def training_defaults(self, data: Statistics) -> TrainingDefaults:
        between = partial(by_history_length, data)
        sampled = data.items >= (between(1, 2) * _LARGE if _is_large(data) else _ALWAYS_SAMPLED)
        usual = TrainingDefaults(patience=round(between(8, 10)), head="sampled" if sampled else "exact")
        if not _is_large(data):
            return usual._replace(batches=round(between(64, 32)))
        # At least 64 steps an epoch, and beyond that a batch that several GPUs can share.
        batch_size = min(1 << (data.training_users // 64).bit_length() - 1, _LARGEST_BATCH)
        return usual._replace(
            epochs=4 * round(between(3, 12)),
            batch_size=batch_size if batch_size > 1024 else None,
            validate_every=4,
            validated_scores=1 << 27,
        )


def _is_large(data: Statistics) -> bool:
    """Short histories then leave most items rare, and larger steps with less dropout take a third of the epochs."""
    return min(data.items, data.training_users) >= _LARGE


class IovaPlus(Iova):
    Settings = IovaPlusSettings
    search_space: ClassVar[Space] = Iova.search_space | {
        "model.beta": log_uniform(0.15, 2.4),
        "model.penalty": log_uniform(10, 1000),
    }
    settings: Any  # with no `auto` left but the shares
    share: Tensor
    ease_share: Tensor
    epochs_seen: Tensor  # by the averaged weights

    def __init__(self, settings: IovaPlusSettings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self.averaged = self.new_autoencoder().requires_grad_(False)
        self.item_item = Regression(self.settings, catalogue)
        if self.settings.ease_weights:
            self.register_buffer("ease_share", self.item_item.ease_share)  # here, where a warm start copies it
        self.ranker = Ranker(catalogue)
        self.temporal = Temporal(catalogue) if catalogue.period else None
        self.register_buffer("share", torch.tensor(settings.first_share(catalogue.statistics)))
        self.register_buffer("epochs_seen", torch.zeros((), dtype=torch.int64))

    def new_autoencoder(self) -> Autoencoder:
        if not self.settings.depth:
            return super().new_autoencoder()
        encoder = Residual(self.catalogue, self.settings.width, self.settings.depth, 2 * self.settings.latent)
        return Autoencoder(self.settings, self.catalogue, (self.settings.width, encoder))

    @property
    def scoring(self) -> Autoencoder:
        return self.averaged

    @property
    def reads_events(self) -> bool:
        return self.temporal is not None

    def tuned_settings(self) -> list[TunedSetting]:
        found = [TunedSetting("ease_share", self.ease_share, EASE_SHARES, every=3)] if self.item_item.ease else []
        found.append(TunedSetting("share", self.share, _SHARES))
        return [each for each in found if getattr(self.settings, each.name) == "auto" and not self.temporal]

    def scratch_values(self, rows: int) -> int:
        return self.item_item.scratch_values()

    def divergence_mean(self, batch: Batch, per_user: Tensor) -> Tensor:
        """The likelihood grows with a history's length, and so does the weight of its KL."""
        return batch.mean(per_user * batch.rows.lengths) * (self.catalogue.training_users / self.catalogue.events)

    def drop_rare_items(self, counts: Tensor) -> int:
        """Most of a large catalogue has too few events for a vector, and is left to the regression."""
        if len(counts) <= self.settings.embedded_items:
            return 0
        least = int(counts.topk(self.settings.embedded_items + 1).values[-1])
        least += bool(least < counts.max())  # those that tie at the limit all go, unless none would be left
        held = self.catalogue.held
        for network in (self.autoencoder, self.averaged):
            for table in (network.bag.weight, network.head.weight):
                table.values.index_fill_(0, (counts[held.start : held.stop] < least).nonzero()[:, 0], 0)
        return least

    def solve_first(self, data: TrainingRows) -> None:
        if self.settings.share != "auto":  # a warm start has brought a share of its own
            self.share.fill_(self.settings.share)
        self.item_item.solve(data)
        self.ranker.fill(TIE_BREAK * data.counts() / self.catalogue.training_users)
        if self.temporal:
            self.temporal.fit(data.events(), data.split)

    def fit_blend(self, batches: Iterable[tuple[Rows, Rows]], seed: int) -> list[dict[str, Tensor]]:
        """Return the fitted blend and, should that rank the whole catalogue worse, the first guess."""
        assert self.temporal is not None
        sources = Sources(self.temporal, self.averaged.head, self.item_item, self.ranker)
        generator = torch.Generator().manual_seed(seed)
        examples = [draw_examples(sources, past, self._hidden(past), later, generator) for past, later in batches]
        blend = fit_blend(examples, self.temporal.trends.features.cpu(), generator)
        return [each.state_dict(prefix="temporal.blend.") for each in (blend, Blend())]

    @torch.no_grad()
    def end_epoch(self) -> None:
        """A moving average, whose memory is kept short while the run is young."""
        rate = max(1 / self.settings.averaged_epochs, 3 / (int(self.epochs_seen.add_(1)) + 2))
        latest = self.autoencoder.state_dict()
        for name, average in self.averaged.state_dict().items():
            average.lerp_(latest[name], rate)

    def lists(self, history: Rows, constraints: Constraints, k: int) -> Ranking:
        if self.temporal and history.events is not None:
            parts = self._hidden(history), self.averaged.head, self.item_item
            blended = self.temporal.scorer(history.events, *parts, with_own=not constraints.hides_history)
            return self.ranker.top_k(blended, constraints, k, least_rows=_ROWS_AT_LEAST)
        head, power = self.averaged.head, self.settings.power
        dense = self.embed(history), head.weight.padded, head.bias.padded, power
        return self.ranker.mixed_top_k(Mixture(*dense, self.share, history, self.item_item.by_source), constraints, k)

    def _hidden(self, history: Rows) -> Tensor:
        return self.catalogue.owners.all_gather_rows(self.embed(history), history.size)
