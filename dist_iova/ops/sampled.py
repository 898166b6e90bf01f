"""The sampled head: the user's own items exactly, the rest of the catalogue through shared, weighted negatives.

Only rows that the global batch touches get a gradient, so a step's cost does not grow with the catalogue.
"""

import bisect
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_iova.config import Likelihood
from dist_iova.data.rows import Rows
from dist_iova.ops.interface import Ops, Sink, Wide
from dist_iova.ops.noise import Dropout, Stream
from dist_iova.ops.plain import input_values

POPULARITY_POWER = 0.5


class Sample(NamedTuple):
    """What one step looks at. All but `row`, `item` and `place` are the same on every worker."""

    negatives: Tensor
    stands_for: Tensor  # how many items each negative represents
    touched: Tensor  # the distinct items of the global batch, ascending
    row: Tensor  # this worker's entries, row by row
    item: Tensor
    place: Tensor  # of each entry's item in `touched`


class Sampler:
    """Cuts the catalogue, in order of popularity, into strata that widen as items get rarer, and draws one from each.

    The negatives are thus distinct, and weighting each by its stratum's size makes any sum over items unbiased.
    """

    def __init__(self, counts: Tensor, negatives: int, ops: Ops) -> None:
        self.ops = ops
        counts, self._by_popularity = counts.sort(descending=True, stable=True)
        mass = (counts + 1).double().pow(POPULARITY_POWER).cumsum(0).tolist()
        self._starts = torch.tensor(_strata(mass, min(negatives, len(mass))), device=counts.device)
        self._sizes = self._starts.diff(append=self._starts.new_tensor([len(mass)]))

    def draw(self, stream: Stream, everyone: Rows, mine: Rows) -> Sample:
        uniform = self.ops.uniform(stream, self._starts, 1)[:, 0].double()
        negatives = self._by_popularity[self._starts + ((uniform + 1) / 2 * self._sizes).long()]
        row, item = mine.entries()
        touched = (item if mine.size == everyone.size else everyone.entries()[1]).unique()
        return Sample(negatives, self._sizes.float(), touched, row, item, torch.searchsorted(touched, item))


def _strata(mass: list[float], count: int) -> list[int]:
    """Where each stratum starts: it takes an equal share of the mass that is left, and at least one item."""
    starts = [0]
    for left in range(count, 1, -1):
        start = starts[-1]
        used = mass[start - 1] if start else 0.0
        stop = bisect.bisect_right(mass, used + (mass[-1] - used) / left)
        starts.append(min(max(stop, start + 1), len(mass) - left + 1))
    return starts


def _sum_by(group: Tensor, groups: int, index: Tensor, source: Tensor, factor: Tensor) -> Tensor:
    """For each group, the sum of `factor * source[index]` over its members."""
    group, order = group.sort(stable=True)
    offsets = torch.searchsorted(group, torch.arange(groups, device=group.device))
    return F.embedding_bag(index[order], source, offsets, mode="sum", per_sample_weights=factor[order])


def bag_backward(rows: Rows, sample: Sample, dropout: Dropout, upstream: Tensor, sink: Sink) -> None:
    values = input_values(rows, sample.row, sample.item, dropout)
    sink(sample.touched, _sum_by(sample.place, len(sample.touched), sample.row, upstream.contiguous(), values))


def _loss(own: Tensor, others: Tensor, sample: Sample, lengths: Tensor, likelihood: Likelihood) -> Tensor:
    """From the logits of the rows' own items, and of the negatives (-inf where a row holds the negative)."""
    if likelihood == "bernoulli":
        return F.softplus(-own).sum() + (F.softplus(others) @ sample.stands_for).sum()
    peak = others.detach().amax(1).scatter_reduce(0, sample.row, own.detach(), "amax")
    total = ((others - peak[:, None]).exp() @ sample.stands_for).index_add(
        0, sample.row, (own - peak[sample.row]).exp()
    )
    return (lengths * (peak + total.log())).sum() - own.sum()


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
    """An estimate of `Ops.head`, equal to it when every item is a negative."""
    row, item, negatives = sample.row, sample.item, sample.negatives
    changed, places = torch.cat([sample.touched, negatives]).unique(return_inverse=True)
    own_place, negative_place = places[sample.place], places[len(sample.touched) :]
    column = torch.full_like(changed, -1).index_put_((negative_place,), torch.arange(len(negatives), device=row.device))
    clash = column[own_place] >= 0

    drawn = weights.values[negatives]
    own = ops.pair_scores(hidden, weights.values, row, item) + bias.values[item]
    others = ops.product(hidden, drawn).add_(bias.values[negatives])
    others[row[clash], column[own_place[clash]]] = -torch.inf
    with torch.enable_grad():
        loss = scale * _loss(own.requires_grad_(), others.requires_grad_(), sample, rows.lengths, likelihood)
    d_own, d_others = torch.autograd.grad(loss, (own, others))

    d_hidden = ops.product(d_others, drawn.T) + _sum_by(row, rows.size, item, weights.values, d_own)
    if weights.sink:
        gradient = _sum_by(own_place, len(changed), row, hidden.contiguous(), d_own)
        weights.sink(changed, gradient.index_add_(0, negative_place, ops.product(d_others.T, hidden.T)))
    if bias.sink:
        gradient = hidden.new_zeros(len(changed)).index_add_(0, own_place, d_own)
        bias.sink(changed, gradient.index_add_(0, negative_place, d_others.sum(0)))
    return loss.detach(), d_hidden
