"""Describes users' events: how recent, how frequent and how heavy each of their items is.

Ages are in validation periods, so that the same half-lives suit a news feed and a furniture shop. Events with one
time are a basket, and nothing here depends on their order. All of it can be traced to ONNX.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_iova.models.temporal.trends import ALL_TIME, LAST_PERIOD, Trends
from dist_iova.store.rows import Rows

WEIGHTINGS, PAIR_FEATURES, USER_FEATURES = 6, 14, 8


class History(NamedTuple):
    """Each user's distinct items. A pair is a user with one of them."""

    pairs: Rows  # packed, with rising items
    row: Tensor  # of each pair
    weightings: Tensor  # pairs × WEIGHTINGS: ways to weigh a history, from all of it alike to its last basket alone
    pair_features: Tensor
    user_features: Tensor

    def weighted(self, values: Tensor) -> Rows:
        """Return the pairs with a value for each."""
        return type(self.pairs)(self.pairs.items, self.pairs.spans, values.contiguous())


def describe(events: Rows, trends: Trends) -> History:
    """Summarise rows of events. A time of NaN stands for an event of which only the place in its row is known."""
    assert events.times is not None
    users, items = events.size, trends.features.shape[0]
    row, place = events.places()
    number, final = torch.ones_like(row).cumsum(0) - 1, (events.lengths.cumsum(0) - 1)[row]
    times = events.times[place]
    times = torch.where(times.isnan(), trends.now - (final - number) * trends.gap, times)
    age = ((times[final].maximum(trends.now) - times) / trends.period).float()

    before = (number - 1).clamp(min=0)
    opens = ((times != times[before]) | (row != row[before]) | (number == 0)).long()
    basket = opens.cumsum(0) - 1
    size, start = (sums(row.shape[0], basket, terms)[basket] for terms in (torch.ones_like(row), number * opens))
    events_later, baskets_later = (final - start) - (size - 1) / 2, (basket[final] - basket).float()
    # Beside the user's own geometric mean, so that a history with no weights is an ordinary one.
    weight = torch.zeros_like(age) if events.weights is None else events.weights[place].log()
    weight = (weight - (sums(users, row, weight) / events.lengths.clamp(min=1))[row]).clamp(max=30).exp()

    keys, pair = torch.unique(row * items + events.items[place], return_inverse=True)
    owner, item = keys // items, keys % items
    by_time = [_halved(age, half_life) for half_life in (0.25, 1, 4, 16)]
    by_basket = [_halved(baskets_later, half_life) for half_life in (2, 10)]
    terms = [torch.ones_like(age), weight, weight * by_time[-1], *by_time, *by_basket]
    count, total, strength, *decayed = (sums(keys.shape[0], pair, term) for term in terms)
    last, first_age, baskets_since = (_maxima(keys.shape[0], pair, term) for term in (number, age, baskets_later))
    last_age, later = age[last], events_later[last]

    in_last_basket = (baskets_later[last] == 0) / size[last]
    ways = torch.ones_like(count), _halved(later, 20), _halved(later, 3), in_last_basket, _halved(last_age, 1)
    weightings = [way * (sums(users, owner, way) + 0.3).rsqrt()[owner] for way in (*ways, strength.log1p())]
    between = (first_age - last_age) / (count - 1).clamp(min=1)
    of_pairs = [*decayed, count, total / count, last_age, first_age, between, 1 + later, 1 + baskets_later[last]]
    of_pairs.append(count / (1 + baskets_since))  # the share of the baskets that had it, since the first did

    lengths = sums(users, owner, torch.ones_like(owner))
    distinct, stops = lengths.clamp(min=1).float(), lengths.cumsum(0)
    oldest = _maxima(users, row, age)
    baskets, idle, active = (sums(users, row, term) for term in (opens.float(), age * (number == final), by_time[1]))
    of_users = torch.stack([distinct, events.lengths / distinct, baskets, idle, oldest, 1 + active], 1)
    # Whether the user's items are popular ones, and whether they are rising.
    tastes = [sums(users, owner, trends.features[:, column][item]) / distinct for column in (ALL_TIME, LAST_PERIOD)]
    return History(
        type(events)(item.int(), torch.stack([events.users, stops - lengths, stops], 1)),
        owner,
        torch.stack(weightings, 1),
        (torch.stack(of_pairs, 1) + 0.03).log(),
        torch.cat([(of_users + 0.03).log(), torch.stack([tastes[0], tastes[1] - tastes[0]], 1)], 1),
    )


def sums(size: int, places: Tensor, terms: Tensor) -> Tensor:
    return terms.new_zeros(size).scatter_add(0, places, terms)


def _maxima(size: int, places: Tensor, terms: Tensor) -> Tensor:
    return terms.new_zeros(size).scatter_reduce(0, places, terms, "amax")


def _halved(distance: Tensor, half_life: float) -> Tensor:
    """The floor keeps denormals, which are slow, out of what follows."""
    return (distance * (-0.6931472 / half_life)).clamp(min=-30).exp()
