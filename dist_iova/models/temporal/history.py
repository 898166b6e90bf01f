"""Describes users' events: how recent, how frequent and how heavy each of their items is.

Ages are in validation periods, so that the same half-lives suit a news feed and a furniture shop. Events with one
time are a basket, and nothing here depends on their order. All of it can be traced to ONNX.
"""

from functools import partial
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


def describe(events: Rows, trends: Trends, with_pair_features: bool = True) -> History:
    """Summarise rows of events. A time of NaN stands for an event of which only the place in its row is known."""
    assert events.times is not None
    users, items = events.size, trends.features.shape[0]
    row, place = events.places()
    number, final = torch.ones_like(row).cumsum(0) - 1, at(events.lengths.cumsum(0) - 1, row)
    times = at(events.times, place)
    times = torch.where(times.isnan(), trends.now - (final - number) * trends.gap, times)
    age = ((at(times, final).maximum(trends.now) - times) / trends.period).float()

    before = (number - 1).clamp(min=0)
    opens = ((times != at(times, before)) | (row != at(row, before)) | (number == 0)).long()
    basket = opens.cumsum(0) - 1
    size, start = (at(sums(row.shape[0], basket, terms), basket) for terms in (torch.ones_like(row), number * opens))
    events_later, baskets_later = (final - start) - (size - 1) / 2, (at(basket, final) - basket).float()
    weight = torch.ones_like(age)
    if events.weights is not None:
        # Beside the user's own geometric mean, so that a history with no weights is an ordinary one.
        weight = at(events.weights, place).log()
        weight = (weight - at(sums(users, row, weight) / events.lengths.clamp(min=1), row)).clamp(max=30).exp()

    keys, pair = torch.unique(row * items + at(events.items, place), return_inverse=True)
    by_pair, last = partial(sums, keys.shape[0], pair), _maxima(keys.shape[0], pair, number)
    owner, item = at(row, last), at(events.items, at(place, last))
    last_age, later, baskets_since, last_size = (at(each, last) for each in (age, events_later, baskets_later, size))
    recency = _halved(later, 20), _halved(later, 3), (baskets_since == 0) / last_size, _halved(last_age, 1)
    ways = torch.ones_like(later), *recency, by_pair(weight * _halved(age, 16)).log1p()
    weightings = torch.stack([way * at((sums(users, owner, way) + 0.3).rsqrt(), owner) for way in ways], 1)

    def pair_features() -> Tensor:
        decayed = [by_pair(_halved(age, half_life)) for half_life in (0.25, 1, 4, 16)]
        decayed += [by_pair(_halved(baskets_later, half_life)) for half_life in (2, 10)]
        count = by_pair(torch.ones_like(age))
        first_age, since_first = (_maxima(keys.shape[0], pair, each) for each in (age, baskets_later))
        timing = last_age, first_age, (first_age - last_age) / (count - 1).clamp(min=1), 1 + later, 1 + baskets_since
        return _logarithms(*decayed, count, by_pair(weight) / count, *timing, count / (1 + since_first))

    lengths = sums(users, owner, torch.ones_like(owner))
    distinct, stops = lengths.clamp(min=1).float(), lengths.cumsum(0)
    baskets, idle, active = (sums(users, row, x) for x in (opens.float(), age * (number == final), _halved(age, 1)))
    habits = _logarithms(distinct, events.lengths / distinct, baskets, idle, _maxima(users, row, age), 1 + active)
    # Whether the user's items are popular ones, and whether they are rising.
    ever, lately = (sums(users, owner, at(trends.features[:, x], item)) / distinct for x in (ALL_TIME, LAST_PERIOD))
    return History(
        type(events)(item.int(), torch.stack([events.users, stops - lengths, stops], 1)),
        owner,
        weightings,
        pair_features() if with_pair_features else weightings[:, :0],
        torch.cat([habits, torch.stack([ever, lately - ever], 1)], 1),
    )


def at(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`, at several times the speed on a CPU."""
    return values.index_select(0, places)


def _logarithms(*columns: Tensor) -> Tensor:
    return (torch.stack(columns, 1) + 0.03).log()


def sums(size: int, places: Tensor, terms: Tensor) -> Tensor:
    return terms.new_zeros(size).scatter_add(0, places, terms)


def _maxima(size: int, places: Tensor, terms: Tensor) -> Tensor:
    return terms.new_zeros(size).scatter_reduce(0, places, terms, "amax")


def _halved(distance: Tensor, half_life: float) -> Tensor:
    """The floor keeps denormals, which are slow, out of what follows."""
    return (distance * (-0.6931472 / half_life)).clamp(min=-30).exp()
