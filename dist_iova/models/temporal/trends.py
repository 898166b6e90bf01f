"""What the log says of each item as of its last event: how much the item is wanted, and whether that is rising."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dist_iova.ops.layers import Catalogue
from dist_iova.store.chunks import edges
from dist_iova.store.rows import Rows

_OF_EVENTS = 1 / 64, 1 / 16, 1 / 4, 1, 4, math.inf  # half-lives, in validation periods
_OF_USERS = 1 / 4, 2, math.inf  # and of the counts of each user's first event with the item
LAST_PERIOD, ALL_TIME = _OF_EVENTS.index(1), _OF_EVENTS.index(math.inf)
ITEM_FEATURES = len(_OF_EVENTS) + len(_OF_USERS) + 2


class Trends(nn.Module):
    """Every worker holds all of it, because a user is described by items that other workers own."""

    features: Tensor
    now: Tensor  # the time of the last training event
    gap: Tensor  # the mean time from one of a user's events to the next

    def __init__(self, catalogue: Catalogue) -> None:
        super().__init__()
        self.period = catalogue.period
        self.register_buffer("features", torch.zeros(catalogue.items, ITEM_FEATURES))
        self.register_buffer("now", torch.zeros((), dtype=torch.float64))
        self.register_buffer("gap", torch.ones((), dtype=torch.float64))

    def fit(self, events: Rows) -> None:
        """Count on the host, from packed rows."""
        assert events.times is not None
        items, now = len(self.features), events.times.max()
        columns = torch.zeros(ITEM_FEATURES, items, dtype=torch.float64)
        *counts, oldest, newest = columns
        newest += (now - events.times.min()) / self.period
        for row, item, age in _aged(events, self.period):
            keys, pair = torch.unique(row * items + item, return_inverse=True)
            first_age = age.new_zeros(len(keys)).scatter_reduce(0, pair, age, "amax")
            counted = [(item, age, life) for life in _OF_EVENTS] + [
                (keys % items, first_age, life) for life in _OF_USERS
            ]
            for count, (which, ages, half_life) in zip(counts, counted, strict=True):
                count.index_add_(0, which, torch.exp2(-ages / half_life))
            oldest.scatter_reduce_(0, item, age, "amax")
            newest.scatter_reduce_(0, item, age, "amin")
        floors = torch.tensor([0.3] * len(counts) + [0.05, 0.05])
        self.features.copy_((columns.T + floors).log())

        _, starts, stops = events.spans[events.lengths > 0].T
        spanned = (events.times[stops - 1] - events.times[starts]).sum()
        self.now.copy_(now)
        self.gap.copy_((spanned / max(len(events.items) - len(starts), 1)).clamp(min=self.period / 1000))


def _aged(events: Rows, unit: float) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the row, the item and the age of each event, for a bounded number of whole rows at a time."""
    assert events.times is not None
    now, bounds = events.times.max(), edges(events.offsets.numpy())
    for rows in map(slice, bounds, bounds[1:]):
        row, place = events.take(rows).places()
        yield row, events.items[place].long(), (now - events.times[place]) / unit
