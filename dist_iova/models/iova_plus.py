"""The default model: IOVA-CF with averaged weights, mixed with a sparse item-item regression.

The autoencoder learns broad tastes. The regression learns what a few hundred latent dimensions cannot hold, such as
that a sequel follows its original. Both estimate the probability of an event, so they mix without rescaling. Where
histories are short the autoencoder's probabilities are small and flat, and their square root mixes better.
"""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from dist_iova.config import Auto, Fraction, OptimizerSettings
from dist_iova.data.rows import Rows
from dist_iova.models.base import Dial, TrainingRows
from dist_iova.models.iova import Iova, IovaSettings
from dist_iova.models.knn import TIE_BREAK
from dist_iova.models.layers import Residual
from dist_iova.models.vae import Autoencoder
from dist_iova.ops.batch import Batch
from dist_iova.ops.interface import Ranking
from dist_iova.ops.item_item import GRAM_VALUES_AT_ONCE, ItemItem
from dist_iova.ops.layers import Catalogue, Ranker

_SHARES = tuple(tenths / 10 for tenths in range(1, 10))
_LONG_HISTORY = 50  # events a user
_FOR_LONG_HISTORIES = {"depth": 3, "power": 1.0, "share": 0.5}
_FOR_SHORT_HISTORIES = {"depth": 0, "power": 0.5, "share": 0.3}
_SAMPLED_FROM = 1 << 15  # items
_ROWS_AT_LEAST = 64  # of a product with the head, which would else wait on memory


class IovaPlusSettings(IovaSettings):
    depth: NonNegativeInt | Auto = "auto"  # residual layers of the encoder, in place of `encoder_layers`
    width: PositiveInt = 400
    likelihood: Literal["bernoulli"] = "bernoulli"
    dropout: Fraction = 0.5
    beta: NonNegativeFloat = 0.6  # for a history of the mean length
    optimizer: OptimizerSettings = OptimizerSettings(learning_rate=2e-3)
    averaged_epochs: PositiveInt = 3
    neighbours: PositiveInt | Auto = "auto"
    penalty: PositiveFloat | Auto = "auto"
    power: PositiveFloat | Auto = "auto"  # of the autoencoder's probability in a score
    share: Annotated[float, Field(ge=0, le=1)] | Auto = "auto"  # of that term


class IovaPlus(Iova):
    Settings = IovaPlusSettings
    settings: IovaPlusSettings
    solves_first = True
    share: Tensor
    epochs_seen: Tensor  # by the averaged weights

    def __init__(self, settings: IovaPlusSettings, catalogue: Catalogue) -> None:
        self._mean_length = catalogue.events / catalogue.training_users
        usual = _FOR_LONG_HISTORIES if self._mean_length >= _LONG_HISTORY else _FOR_SHORT_HISTORIES
        usual = usual | ({"depth": 0} if settings.encoder_layers else {})
        depth, self._power, share = (
            usual[name] if (given := getattr(settings, name)) == "auto" else given for name in usual
        )
        self._depth = int(depth)
        super().__init__(settings, catalogue)
        self.averaged = self.new_autoencoder().requires_grad_(False)
        neighbours = _usual_neighbours(catalogue) if settings.neighbours == "auto" else settings.neighbours
        self.item_item, self.ranker = ItemItem(catalogue, min(neighbours, catalogue.items)), Ranker(catalogue)
        self.register_buffer("share", torch.tensor(float(share)))
        self.register_buffer("epochs_seen", torch.zeros((), dtype=torch.int64))

    def new_autoencoder(self) -> Autoencoder:
        if not self._depth:
            return super().new_autoencoder()
        encoder = Residual(self.catalogue, self.settings.width, self._depth, 2 * self.settings.latent)
        return Autoencoder(self.settings, self.catalogue, (self.settings.width, encoder))

    @property
    def scoring(self) -> Autoencoder:
        return self.averaged

    @property
    def dial(self) -> Dial | None:
        return Dial("share", self.share, _SHARES) if self.settings.share == "auto" else None

    def training_defaults(self) -> dict[str, Any]:
        return {"head": "sampled"} if self.catalogue.items >= _SAMPLED_FROM else {}

    def shaping_settings(self) -> dict[str, Any]:
        return {"depth": self._depth, "power": self._power}

    def scratch_values(self, rows: int) -> int:
        catalogue = self.catalogue
        return min(catalogue.items * self.item_item.width**2, GRAM_VALUES_AT_ONCE) + 8 * catalogue.events

    def divergence_mean(self, batch: Batch, per_user: Tensor) -> Tensor:
        """The likelihood grows with a history's length, and so does the weight of its KL."""
        return batch.mean(per_user * batch.rows.lengths) / self._mean_length

    def solve_first(self, data: TrainingRows) -> None:
        penalty = self.settings.penalty
        if penalty == "auto":
            penalty = 9 * (self.catalogue.events / self.catalogue.items) ** 0.5
        if self.settings.share != "auto":  # a warm start has brought its own
            self.share.fill_(self.settings.share)
        self.item_item.fit(data.rows, penalty, data.split)
        self.ranker.fill(TIE_BREAK * data.counts() / self.catalogue.training_users)

    @torch.no_grad()
    def end_epoch(self) -> None:
        """A moving average, whose memory is kept short while the run is young."""
        rate = max(1 / self.settings.averaged_epochs, 3 / (int(self.epochs_seen.add_(1)) + 2))
        latest = self.autoencoder.state_dict()
        for name, average in self.averaged.state_dict().items():
            average.lerp_(latest[name], rate)

    def lists(self, history: Rows, seen: Rows, k: int) -> Ranking:
        head, owners = self.averaged.head, self.catalogue.owners
        hidden = owners.join_shares(self.embed(history), seen.size)

        def scores(rows: slice) -> Tensor:
            broad = self.ops.product(hidden[rows], head.weight.padded).add_(head.bias.padded).sigmoid_()
            return self.item_item(history.take(rows)).lerp_(broad.pow_(self._power), self.share)

        return self.ranker.top_k(scores, seen, k, 1, _ROWS_AT_LEAST)


def _usual_neighbours(catalogue: Catalogue) -> int:
    """Fitting costs items × neighbours², which is kept under 2³⁰ up to a million items."""
    return max((count for count in (64, 128) if catalogue.items * count**2 <= 1 << 30), default=32)
