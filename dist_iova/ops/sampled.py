"""The sampled head: the user's own items exactly, the rest of the catalogue through shared negatives.

Only rows that the global batch touches get a gradient, so a step's cost does not grow with the catalogue.
For a CUDA graph, a sample is padded to a fixed `Capacity`, so that no shape depends on the rows.
"""

import bisect
from collections.abc import Callable, Iterator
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
_TILE_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 28}  # fixed, because workers reduce these gradients tile by tile
_HEADROOM = 1.125  # of a capacity over the size that outgrew the last one


class Capacity(NamedTuple):
    """The lengths to which a sample is padded."""

    entries: int = 0  # of the global batch
    negatives: int = 0  # among the items held


class Sample(NamedTuple):
    """What one step looks at. Items count from `first`, and the first three are the same for all who hold them."""

    negatives: Tensor  # -1 is padding, here and in `touched` and `place`
    touched: Tensor  # the negatives, then the other distinct items of the global batch
    correction: Tensor  # for every item, the logarithm of how many it stands for when it is a negative
    row: Tensor  # this worker's entries, row by row
    item: Tensor
    place: Tensor  # of each entry's item in `touched`
    first: int  # of the items held
    owners: Group


class _Strata(NamedTuple):
    by_popularity: Tensor
    starts: Tensor
    sizes: Tensor
    first_turn: Tensor

    def negatives(self, step: Tensor | int) -> Tensor:
        return self.by_popularity[self.starts + (self.first_turn + step) % self.sizes]


class Sampler:
    """Cuts the catalogue, in order of popularity, into strata that widen as items get rarer, and takes one from each.

    A stratum's items take turns, from a seeded start. Independent draws would leave some waiting long, and learn worse.
    Items with fewer than `least_count` users are in no sample, and so their rows never change.
    """

    def __init__(
        self, counts: Tensor, negatives: int, ops: Ops, seed: int, owners: Group, least_count: int = 0
    ) -> None:
        self._owners, self._held = owners, owners.slice_of(len(counts))
        self._learns = counts >= least_count if least_count else None
        self._learning = int((counts[self._held.start : self._held.stop] >= least_count).sum())  # of the items held
        counts, by_popularity = counts.sort(descending=True, stable=True)
        mass = (counts[counts >= least_count] + 1).double().pow(POPULARITY_POWER).cumsum(0).tolist()
        starts = counts.new_tensor(_strata(mass, min(negatives, len(mass))))
        sizes = starts.diff(append=counts.new_tensor([len(mass)]))
        uniform = ops.uniform(Stream.named(seed, "negatives", counts.new_zeros(())), starts, 1)[:, 0]
        self._strata = _Strata(by_popularity, starts, sizes, ((uniform + 1) / 2 * sizes).long())
        self._on_host = _Strata(*(tensor.cpu() for tensor in self._strata))
        correction = torch.zeros(len(counts), device=counts.device)
        correction[by_popularity[: len(mass)]] = sizes.log().repeat_interleave(sizes)
        self._correction = correction[self._held.start : self._held.stop]
        self._places = counts.new_empty(len(self._held) + 1)  # padding has the last

    def capacity(self, step: int, entries: int, last: Capacity) -> Capacity:
        """Returns `last` if that holds the step, whose global batch has so many entries, and else a larger one."""
        negatives = all_negatives = len(self._on_host.starts)
        if self._owners.size > 1:
            negatives = int((self._in_slice(self._on_host.negatives(step)) >= 0).sum())
        if entries <= last.entries and negatives <= last.negatives:
            return last
        return Capacity(
            max(int(entries * _HEADROOM), last.entries),
            max(min(int(negatives * _HEADROOM), all_negatives, len(self._held)), last.negatives),
        )

    def draw(self, step: Tensor, everyone: Rows, share: slice, capacity: Capacity | None = None) -> Sample:
        """Returns the sample for the rows `share` of a global batch. With a `capacity`, the host never waits."""
        negatives = self._strata.negatives(step)
        row, item = everyone.entries() if capacity is None else _padded_entries(everyone, capacity.entries)
        if self._learns is not None:
            item = item.where(self._learns[item], -1)
        if self._owners.size > 1:
            negatives, item = self._in_slice(negatives), self._in_slice(item)
            negatives = _selected(negatives, negatives >= 0, capacity and capacity.negatives)
        items = torch.cat([negatives, item])
        # Each item's first appearance, without a sort and without a pass over the catalogue.
        slots, order = items % len(self._places), torch.arange(len(items), device=items.device)
        is_first = (self._places.scatter_reduce_(0, slots, order, "amin", include_self=False)[slots] == order) & (
            items >= 0
        )
        is_first[: len(negatives)] = True
        touched = _selected(items, is_first, capacity and min(len(items), len(negatives) + self._learning))
        self._places[touched] = order[: len(touched)]

        size, mine = share.stop - share.start, (item >= 0) & (row >= share.start) & (row < share.stop)
        place = self._places[item].where(mine, -1)
        if not size or not self._held:
            row, item, place = row[:0], item[:0], place[:0]
        elif capacity is None and (size < everyone.size or self._owners.size > 1 or self._learns is not None):
            row, item, place = row[mine], item[mine], place[mine]
        row, item = (row - share.start).clamp_(0, size - 1), item.clamp(min=0)
        return Sample(negatives, touched, self._correction, row, item, place, self._held.start, self._owners)

    def _in_slice(self, items: Tensor) -> Tensor:
        """Counts `items` from the first that is held. Others become -1."""
        return (items - self._held.start).where((items >= self._held.start) & (items < self._held.stop), -1)


def _padded_entries(rows: Rows, count: int) -> tuple[Tensor, Tensor]:
    """As `Rows.entries`, filled up to `count` with the item -1."""
    stops, at = rows.lengths.cumsum(0), torch.arange(count, device=rows.spans.device)
    row = torch.searchsorted(stops, at, right=True).clamp_(max=rows.size - 1)
    is_entry = at < stops[-1]
    return row, rows.items[(at + (rows.spans[:, 2] - stops)[row]) * is_entry].long().where(is_entry, -1)


def _selected(values: Tensor, mask: Tensor, count: int | None) -> Tensor:
    """Returns `values[mask]`, filled up to `count` with -1 if that is given."""
    if count is None:
        return values[mask]
    padded = values.new_full((count + 1,), -1)
    return padded.scatter_(0, torch.where(mask, mask.cumsum(0) - 1, count), values)[:count]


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
    height = max(_TILE_ELEMENTS[sample.touched.device.type] // width, len(sample.negatives))
    return (slice(start, min(start + height, len(sample.touched))) for start in range(0, len(sample.touched), height))


def bag_backward(ops: Ops, rows: Rows, sample: Sample, dropout: Dropout, upstream: Tensor, sink: Sink) -> None:
    values = input_values(rows, sample.row, sample.item + sample.first, dropout)
    for tile in _tiles(sample, upstream.shape[1]):
        sink(sample.touched[tile], ops.pair_sums(tile, sample.place, upstream, sample.row, values))


def _bernoulli(ops: Ops, own: Tensor, others: Tensor, shifts: Tensor, sample: Sample) -> Tensor:
    """Keeping one in w of an item's zeros multiplies its odds by w, so its ones are corrected like its zeros."""
    own.add_(sample.correction[sample.item]).masked_fill_(sample.place < 0, torch.inf)
    loss = F.softplus(-own).sum() + ops.softplus_to_gradient(others, shifts)
    own.sigmoid_().sub_(1)
    return loss


def _multinomial(own: Tensor, others: Tensor, sample: Sample, lengths: Tensor) -> Tensor:
    """Corrected, the negatives give an unbiased estimate of the normaliser's other terms."""
    row, is_padding, lowest = sample.row, sample.place < 0, torch.finfo(others.dtype).min
    # A slice of the catalogue may have no negative, and none of a row's items.
    peak = others.amax(1).clamp_(min=lowest) if others.shape[1] else others.new_full((len(others),), lowest)
    peak.scatter_reduce_(0, row, own.masked_fill_(is_padding, -torch.inf), "amax")
    total = others.sub_(peak[:, None]).exp_().sum(1).index_add_(0, row, (own - peak[row]).exp_())
    normaliser = sample.owners.log_sum_exp(peak + total.log())
    loss = -own.sub_(normaliser[row]).masked_fill_(is_padding, 0).sum()
    own.exp_().mul_(lengths[row]).sub_(1).masked_fill_(is_padding, 0)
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
) -> tuple[Tensor, Tensor, Callable[[], None]]:
    """Does what `Ops.head` would if every item were a negative. The function returned sends the tables' gradients."""
    negatives, touched, correction, row, item, place, *_ = sample
    drawn, is_negative = weights.values[negatives], (place >= 0) & (place < len(negatives))
    own = ops.pair_scores(hidden, weights.values, row, item) + bias.values[item]
    shifts = (bias.values[negatives] + correction[negatives]).masked_fill_(negatives < 0, -torch.inf)
    others = ops.product(hidden, drawn)
    if len(negatives):  # a user's own item is no negative for that user
        places = row * len(negatives) + place.clamp(0, len(negatives) - 1)
        others.view(-1).index_add_(0, places, torch.where(is_negative, -torch.inf, 0.0))
    # Either loss overwrites the logits with their gradient.
    loss = (
        _bernoulli(ops, own, others, shifts, sample)
        if likelihood == "bernoulli"
        else _multinomial(own, others.add_(shifts), sample, rows.lengths)
    )

    d_hidden = ops.product(others, drawn.T).add_(ops.pair_sums(slice(0, rows.size), row, weights.values, item, own))

    def send_gradients() -> None:
        if weights.sink:
            scaled = hidden * scale
            for tile in _tiles(sample, hidden.shape[1]):
                gradient = ops.pair_sums(tile, place, scaled, row, own)
                if tile.start == 0:
                    gradient[: len(negatives)] += ops.product(others.T, scaled.T)
                weights.sink(touched[tile], gradient)
        if bias.sink:
            gradient = hidden.new_zeros(len(touched) + 1).index_add_(0, place + 1, own)[1:]
            gradient[: len(negatives)] += others.sum(0)
            bias.sink(touched, gradient.mul_(scale))

    return loss * scale, d_hidden.mul_(scale), send_gradients
