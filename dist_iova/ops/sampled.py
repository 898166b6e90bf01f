"""The sampled head: the user's own items exactly, the rest of the catalogue through shared negatives.

Only rows that the global batch touches get a gradient, so a step's cost does not grow with the catalogue.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_iova.config import Likelihood
from dist_iova.ops.interface import Ops, Sink, Wide
from dist_iova.ops.noise import Dropout, Stream
from dist_iova.ops.plain import input_values
from dist_iova.parallel.group import Group
from dist_iova.store.rows import Rows

POPULARITY_POWER = 0.5
_TILE_ELEMENTS = 1 << 20  # the same on every machine, because workers reduce these gradients tile by tile


class Sample(NamedTuple):
    """What one step looks at. Items count from `first`, and the first three are the same for all who hold them."""

    negatives: Tensor
    touched: Tensor  # the negatives, then the other distinct items of the global batch
    correction: Tensor  # for every item, the logarithm of how many it stands for when it is a negative
    row: Tensor  # this worker's entries, row by row
    item: Tensor
    place: Tensor  # of each entry's item in `touched`
    first: int  # of the items held
    owners: Group


class Sampler:
    """Cuts the catalogue, in order of popularity, into strata that widen as items get rarer, and takes one from each.

    A stratum's items take turns, from a seeded start. Independent draws would leave some waiting long, and learn worse.
    """

    def __init__(self, counts: Tensor, negatives: int, ops: Ops, seed: int, owners: Group) -> None:
        self._owners, self._held = owners, owners.slice_of(len(counts))
        counts, self._by_popularity = counts.sort(descending=True, stable=True)
        mass = (counts + 1).double().pow(POPULARITY_POWER).cumsum(0).tolist()
        self._starts = counts.new_tensor(_strata(mass, min(negatives, len(mass))))
        self._sizes = self._starts.diff(append=counts.new_tensor([len(mass)]))
        uniform = ops.uniform(Stream.named(seed, "negatives", counts.new_zeros(())), self._starts, 1)[:, 0]
        self._first_turn = ((uniform + 1) / 2 * self._sizes).long()
        correction = self._sizes.log().repeat_interleave(self._sizes)[self._by_popularity.argsort()]
        self._correction = correction[self._held.start : self._held.stop]
        self._places = torch.empty_like(counts)

    def draw(self, step: int, everyone: Rows, mine: Rows) -> Sample:
        negatives = self._by_popularity[self._starts + (self._first_turn + step) % self._sizes]
        row, item = mine.entries()
        if self._owners.size > 1:
            first, stop = self._held.start, self._held.stop
            negatives, held = (
                negatives[(negatives >= first) & (negatives < stop)] - first,
                (item >= first) & (item < stop),
            )
            row, item = row[held], item[held] - first
        items = torch.cat([negatives, item if mine.size == everyone.size else everyone.entries()[1]])
        # Each item's first appearance, without a sort and without a pass over the catalogue.
        order = torch.arange(len(items), device=items.device)
        touched = items[self._places.scatter_reduce_(0, items, order, "amin", include_self=False)[items] == order]
        self._places[touched] = order[: len(touched)]
        return Sample(
            negatives, touched, self._correction, row, item, self._places[item], self._held.start, self._owners
        )


def _strata(mass: list[float], count: int) -> list[int]:
    """Where each stratum starts: it takes an equal share of the mass that is left, and at least one item."""
    starts = [0]
    for left in range(count, 1, -1):
        start = starts[-1]
        used = mass[start - 1] if start else 0.0
        stop = bisect.bisect_right(mass, used + (mass[-1] - used) / left)
        starts.append(min(max(stop, start + 1), len(mass) - left + 1))
    return starts


def _tiles(sample: Sample, width: int) -> Iterator[slice]:
    """Of `touched`. The first holds every negative."""
    height = max(_TILE_ELEMENTS // width, len(sample.negatives))
    return (slice(start, min(start + height, len(sample.touched))) for start in range(0, len(sample.touched), height))


def bag_backward(ops: Ops, rows: Rows, sample: Sample, dropout: Dropout, upstream: Tensor, sink: Sink) -> None:
    values = input_values(rows, sample.row, sample.item + sample.first, dropout)
    for tile in _tiles(sample, upstream.shape[1]):
        sink(sample.touched[tile], ops.pair_sums(tile, sample.place, upstream, sample.row, values))


def _bernoulli(own: Tensor, others: Tensor, sample: Sample) -> Tensor:
    """Keeping one in w of an item's zeros multiplies its odds by w, so its ones are corrected like its zeros."""
    own += sample.correction[sample.item]
    loss = F.softplus(-own).sum() + F.softplus(others).sum()
    own.sigmoid_().sub_(1)
    others.sigmoid_()
    return loss


def _multinomial(own: Tensor, others: Tensor, sample: Sample, lengths: Tensor) -> Tensor:
    """Corrected, the negatives give an unbiased estimate of the normaliser's other terms."""
    row = sample.row
    # A slice of the catalogue may have no negative, and none of a row's items.
    peak = others.amax(1) if others.shape[1] else others.new_full((len(others),), torch.finfo(others.dtype).min)
    peak.scatter_reduce_(0, row, own, "amax")
    total = others.sub_(peak[:, None]).exp_().sum(1).index_add_(0, row, (own - peak[row]).exp_())
    normaliser = sample.owners.log_sum_exp(peak + total.log())
    loss = -own.sub_(normaliser[row]).sum()
    own.exp_().mul_(lengths[row]).sub_(1)
    others.mul_((lengths * (peak - normaliser).exp())[:, None])
    return loss


def head(
    ops: Ops,
    hidden: Tensor,
    weights: Wide,
    bias: Wide,
    rows: Rows,
    sample: Sample,
    likelihood: Likelihood,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """A stand-in for `Ops.head`, equal to it when every item is a negative."""
    negatives, touched, correction, row, item, place, *_ = sample
    drawn, is_negative = weights.values[negatives], place < len(negatives)
    own = ops.pair_scores(hidden, weights.values, row, item) + bias.values[item]
    others = ops.product(hidden, drawn).add_(bias.values[negatives] + correction[negatives])
    others[row[is_negative], place[is_negative]] = -torch.inf
    # Either loss overwrites the logits with their gradient.
    loss = (
        _bernoulli(own, others, sample)
        if likelihood == "bernoulli"
        else _multinomial(own, others, sample, rows.lengths)
    )

    d_hidden = ops.product(others, drawn.T).add_(ops.pair_sums(slice(0, rows.size), row, weights.values, item, own))
    if weights.sink:
        scaled = hidden * scale
        for tile in _tiles(sample, hidden.shape[1]):
            gradient = ops.pair_sums(tile, place, scaled, row, own)
            if tile.start == 0:
                gradient[: len(negatives)] += ops.product(others.T, scaled.T)
            weights.sink(touched[tile], gradient)
    if bias.sink:
        gradient = hidden.new_zeros(len(touched)).index_add_(0, place, own)
        gradient[: len(negatives)] += others.sum(0)
        bias.sink(touched, gradient.mul_(scale))
    return loss * scale, d_hidden.mul_(scale)
