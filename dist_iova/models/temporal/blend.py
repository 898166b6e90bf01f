"""Adds up what the autoencoder, two item-item layers, the trends and a user's own repeats say of an item.

Which of them matters differs wholly between logs, so small layers set their weights, for each user. The sum stays as
cheap as one product with the catalogue: only a user's own items go through a hidden layer.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dist_iova.models.temporal.history import PAIR_FEATURES, USER_FEATURES, WEIGHTINGS, at, describe
from dist_iova.models.temporal.trends import ITEM_FEATURES, LAST_PERIOD, Trends
from dist_iova.ops.interface import BlendTerms
from dist_iova.ops.item_item import Follows, ItemItem
from dist_iova.ops.layers import Catalogue, Head, aligned
from dist_iova.store.rows import Rows

LINKS = 2 * WEIGHTINGS  # each weighting of a history, through each item-item layer
_TASTES = 2  # ways in which users differ in their liking for what is new or popular
_HIDDEN = 16
_UNBOUNDED = 1e3


class _Layer(nn.Module):
    """A linear map of standardised features, with a hidden layer beside it. It starts at zero."""

    mean: Tensor
    scale: Tensor
    bounds: Tensor  # each feature's least and greatest value in the fit

    def __init__(self, inputs: int, outputs: int, hidden: int = 0, *, bias: bool = True) -> None:
        super().__init__()
        shapes = (inputs, outputs), (inputs + 1, hidden), (hidden, outputs)
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes[: 3 if hidden else 1])
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else 0
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))
        self.register_buffer("bounds", torch.tensor([[-_UNBOUNDED], [_UNBOUNDED]]).repeat(1, inputs))

    def standardise(self, features: Tensor) -> None:
        """Nothing can be learned of values that the fit never sees, so later ones are kept within their range."""
        deviation = features.std(0, correction=0)
        self.mean.copy_(features.mean(0))
        self.scale.copy_(torch.where(deviation > 1e-3, 1 / deviation.clamp(min=0.1), 0))
        self.bounds.copy_(torch.stack(features.aminmax(dim=0)))

    def forward(self, features: Tensor) -> Tensor:
        features = (features.clamp(self.bounds[0], self.bounds[1]) - self.mean) * self.scale
        direct, *hidden = self.weights
        result = features @ direct + self.bias
        return result + (features @ hidden[0][:-1] + hidden[0][-1]).tanh() @ hidden[1] if hidden else result


class UserWeights(NamedTuple):
    links: Tensor  # users × LINKS
    linked: Tensor  # users × 1: of the logarithm of the links' weighted sum
    autoencoder: Tensor  # users × 1
    tastes: Tensor  # to multiply with `Blend.of_items`


class Blend(nn.Module):
    """Each layer corrects a first guess, towards which it is regularised."""

    taste_bounds: Tensor  # what is usual in the fit: a one-item history would else get tastes far beyond any user's

    def __init__(self) -> None:
        super().__init__()
        self.user = _Layer(USER_FEATURES, LINKS + 2 + _TASTES)
        self.item = _Layer(ITEM_FEATURES, 1 + _TASTES, bias=False)  # which would change no list
        self.own = _Layer(PAIR_FEATURES + USER_FEATURES + ITEM_FEATURES + 2, 1, _HIDDEN)
        self.register_buffer("taste_bounds", torch.tensor([[-_UNBOUNDED], [_UNBOUNDED]]).repeat(1, _TASTES))
        self.requires_grad_(False)

    def break_symmetry(self, generator: torch.Generator) -> None:
        self.user.weights[0][:, -_TASTES:].normal_(0, 0.1, generator=generator)
        self.own.weights[1].normal_(0, 0.1, generator=generator)

    def of_users(self, features: Tensor) -> UserWeights:
        links, linked, autoencoder, tastes = self.user(features).split([LINKS, 1, 1, _TASTES], 1)
        tastes = torch.cat([torch.ones_like(linked), tastes.clamp(self.taste_bounds[0], self.taste_bounds[1])], 1)
        return UserWeights(10 * links.clamp(max=20).exp(), 0.5 + 0.3 * linked, 0.3 + 0.3 * autoencoder, tastes)

    def of_items(self, features: Tensor) -> Tensor:
        first, others = self.item(features).split([1, _TASTES], 1)
        return torch.cat([first + features[:, LAST_PERIOD, None], others], 1)

    def of_own_items(self, features: Tensor) -> Tensor:
        """Return what is added for an item that the user has had, from `own_features`."""
        return self.own(features)[..., 0] + 0.7 * features[..., 2] + 3


def own_features(pair: Tensor, user: Tensor, item: Tensor, affinity: Tensor, linked: Tensor) -> Tensor:
    return torch.cat([pair, user, item, affinity[..., None], linked[..., None]], -1)


class Temporal(nn.Module):
    """All that the default model gains on a next-period split."""

    def __init__(self, catalogue: Catalogue) -> None:
        super().__init__()
        self.catalogue, self.trends, self.follows = catalogue, Trends(catalogue), Follows(catalogue)
        self.blend = Blend()
        self._kept: tuple[list[int], Tensor] | None = None

    def fit(self, events: Rows, split: Callable[..., Tensor]) -> None:
        """Count all but the blend from the training events."""
        self.trends.fit(events)
        self.follows.fit(events, split)

    def _item_terms(self) -> Tensor:
        """Return `Blend.of_items` for the items held, a row a term. It is kept, or it would be a third of a request."""
        held, features, layer = self.catalogue.held, self.trends.features, self.blend.item
        versions = [tensor._version for tensor in (features, *layer.parameters(), *layer.buffers())]
        if self._kept is None or self._kept[0] != versions:
            terms = self.blend.of_items(features[held.start : held.stop])
            self._kept = versions, nn.functional.pad(terms, (0, 0, 0, aligned(len(held)) - len(held))).T.contiguous()
        return self._kept[1]

    def scorer(
        self, events: Rows, hidden: Tensor, head: Head, item_item: ItemItem, with_own: bool
    ) -> Callable[[slice], Tensor]:
        """Return the users' scores, a slice of them at a time, in the form that `Ranker.top_k` takes.

        Without `with_own`, the scores of a user's own items mean nothing.
        """
        held, ops, blend = self.catalogue.held, self.catalogue.ops, self.blend
        width, layers = aligned(len(held)), (item_item.by_source, self.follows.by_source)
        of_items = self._item_terms()

        def scores(rows: slice) -> Tensor:
            # The head's bias is left out: the trends know better how much an item is wanted now.
            total = ops.product(hidden[rows], head.weight.padded)
            if not width:
                return total
            history = describe(events.take(rows), self.trends, with_own)
            user, row, item = blend.of_users(history.user_features), history.row, history.pairs.items.long()
            one, other = ((at(part, row) * history.weightings).sum(1) for part in user.links.chunk(2, 1))
            column = (item - held.start).clamp(0, width - 1)
            place = row * width + column
            affinity, histories = at(total.flatten(), place), (history.weighted(one), history.weighted(other))
            terms = BlendTerms(user.autoencoder, user.linked, user.tastes, of_items, histories, layers, column)
            linked = ops.blend(total, terms)
            if not with_own:
                return total
            described = history.pair_features, at(history.user_features, row), at(self.trends.features, item)
            own = blend.of_own_items(own_features(*described, affinity, linked)) * (column == item - held.start)
            return total.flatten().scatter_add_(0, place, own).view_as(total)

        return scores
