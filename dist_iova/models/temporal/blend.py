"""Adds up what the autoencoder, two item-item layers, the trends and a user's own repeats say of an item.

Which of them matters differs wholly between logs, so small layers set their weights, for each user. The sum stays as
cheap as one product with the catalogue: only a user's own items go through a hidden layer.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dist_iova.models.temporal.history import PAIR_FEATURES, USER_FEATURES, WEIGHTINGS, History, describe
from dist_iova.models.temporal.trends import ITEM_FEATURES, LAST_PERIOD, Trends
from dist_iova.ops.item_item import Follows, ItemItem
from dist_iova.ops.layers import Catalogue, Head, aligned
from dist_iova.store.rows import Rows

LINKS = 2 * WEIGHTINGS  # each weighting of a history, through each item-item layer
_TASTES = 2  # ways in which users differ in their liking for what is new or popular
_HIDDEN = 16
_FARTHEST = 12  # standard deviations


class _Layer(nn.Module):
    """A linear map of standardised features, with a hidden layer beside it. It starts at zero."""

    mean: Tensor
    scale: Tensor

    def __init__(self, inputs: int, outputs: int, hidden: int = 0, *, bias: bool = True) -> None:
        super().__init__()
        shapes = (inputs, outputs), (inputs + 1, hidden), (hidden, outputs)
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes[: 3 if hidden else 1])
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else 0
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))

    def standardise(self, features: Tensor) -> None:
        """A feature that never varied is never read, because nothing can have been learned of it."""
        deviation = features.std(0, correction=0)
        self.mean.copy_(features.mean(0))
        self.scale.copy_(torch.where(deviation > 1e-3, 1 / deviation.clamp(min=0.1), 0))

    def forward(self, features: Tensor) -> Tensor:
        features = ((features - self.mean) * self.scale).clamp(-_FARTHEST, _FARTHEST)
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

    def __init__(self) -> None:
        super().__init__()
        self.user = _Layer(USER_FEATURES, LINKS + 2 + _TASTES)
        self.item = _Layer(ITEM_FEATURES, 1 + _TASTES, bias=False)  # which would change no list
        self.own = _Layer(PAIR_FEATURES + USER_FEATURES + ITEM_FEATURES + 2, 1, _HIDDEN)
        self.requires_grad_(False)

    def break_symmetry(self, generator: torch.Generator) -> None:
        self.user.weights[0][:, -_TASTES:].normal_(0, 0.1, generator=generator)
        self.own.weights[1].normal_(0, 0.1, generator=generator)

    def of_users(self, features: Tensor) -> UserWeights:
        links, linked, autoencoder, tastes = self.user(features).split([LINKS, 1, 1, _TASTES], 1)
        tastes = torch.cat([torch.ones_like(linked), tastes], 1)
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
        self.catalogue, self.trends, self.follows, self.blend = (
            catalogue,
            Trends(catalogue),
            Follows(catalogue),
            Blend(),
        )

    def fit(self, events: Rows, split: Callable[..., Tensor]) -> None:
        """Count all but the blend from the training events."""
        self.trends.fit(events)
        self.follows.fit(events, split)

    def scorer(self, events: Rows, hidden: Tensor, head: Head, item_item: ItemItem) -> Callable[[slice], Tensor]:
        """Return the users' scores, a slice of them at a time, in the form that `Ranker.top_k` takes."""
        held, blend = self.catalogue.held, self.blend
        width = aligned(len(held))
        of_items = blend.of_items(self.trends.features[held.start : held.stop])
        of_items = nn.functional.pad(of_items, (0, 0, 0, width - len(held))).T.contiguous()

        def scores(rows: slice) -> Tensor:
            history = describe(events.take(rows), self.trends)
            user = blend.of_users(history.user_features)
            alike, next_ = ((history.weightings * part[history.row]).sum(1) for part in user.links.chunk(2, 1))
            linked = item_item(history.weighted(alike)).add_(self.follows(history.weighted(next_))).relu_().log1p_()
            # The head's bias is left out: the trends know better how much an item is wanted now.
            affinity = self.catalogue.ops.product(hidden[rows], head.weight.padded)
            row, item, features = _held_pairs(history, self.catalogue)
            place = row * width + (item - held.start)
            gathered = affinity.flatten()[place], linked.flatten()[place]
            own = own_features(features, history.user_features[row], self.trends.features[item], *gathered)
            total = affinity.mul_(user.autoencoder).addcmul_(linked, user.linked).addmm_(user.tastes, of_items)
            return total.flatten().scatter_add_(0, place, blend.of_own_items(own)).view_as(total)

        return scores


def _held_pairs(history: History, catalogue: Catalogue) -> tuple[Tensor, Tensor, Tensor]:
    row, item, features = history.row, history.pairs.items.long(), history.pair_features
    if catalogue.owners.size == 1:
        return row, item, features
    mine = (item >= catalogue.held.start) & (item < catalogue.held.stop)
    return row[mine], item[mine], features[mine]
