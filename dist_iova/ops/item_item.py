"""Sparse item-item layers: a regression of each item on its nearest items, and counts of what follows what."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from dist_iova.ops.fast import FastOps
from dist_iova.ops.interface import Gram
from dist_iova.ops.layers import Catalogue, Table
from dist_iova.store.rows import Rows

SHRINK = 10.0  # added to the product of two items' norms, so that one shared user does not make them near
LEAST_KEPT = 64  # or half of an item's weights, the largest in size; the rest would cost time in every list
LONGEST_ROW = 2000  # a row costs its length squared, so a longer one is thinned evenly
GRAM_VALUES_AT_ONCE = 1 << 27
FOLLOWED = 32  # items that are kept as leading to each
_SOLVED_VALUES_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 27}

Split = Callable[[int, Callable[[slice], Tensor], int], Tensor]


class SparseLayer(nn.Module):
    """An item's score is a weighted sum over `kept` other items."""

    def __init__(self, catalogue: Catalogue, kept: int) -> None:
        super().__init__()
        self.catalogue, self.kept = catalogue, kept
        self.neighbours = Table(catalogue, kept, dtype=torch.int32)  # -1 where an item has too few
        self.weights = Table(catalogue, kept)

    def forward(self, history: Rows) -> Tensor:
        """The rows' scores for the items held, padding included."""
        return self.catalogue.ops.sparse_product(history, self.by_source, len(self.weights.padded))

    def _fill(self, whole: Tensor) -> None:
        """From items × 2 × `kept`: the neighbours, and the bits of their weights."""
        self.neighbours.fill(whole[:, 0])
        self.weights.fill(whole[:, 1].view(torch.float32))
        vars(self).pop("by_source", None)

    @cached_property
    def by_source(self) -> Rows:
        """For each item of the catalogue, its weights in the scores of the items held."""
        neighbours = self.neighbours.values
        return Rows.of_table(neighbours, self.weights.values, neighbours >= 0).transposed(self.catalogue.items)


class ItemItem(SparseLayer):
    """A ridge regression. A neighbour's penalty grows with its rank, so their number is not a delicate setting."""

    def __init__(self, catalogue: Catalogue, neighbours: int) -> None:
        super().__init__(catalogue, max(neighbours // 2, min(neighbours, LEAST_KEPT)))
        self.width = neighbours

    def fit(self, rows: Rows, penalty: float, popularity_power: float, split: Split) -> None:
        """Solves every item's regression, on the device. `split` shares the items among the workers."""
        catalogue, device, rows = self.catalogue, self.catalogue.device, thinned(rows)
        gram = _gram(rows, user_weights(rows), catalogue)
        by_rank = penalty * (torch.arange(self.width, device=device) + 8) / 16
        mean_count, order = len(rows.items) / catalogue.items, balanced_order(rows, catalogue.items)
        height = max(_SOLVED_VALUES_AT_ONCE[device.type] // self.width**2, 1)

        def regress(part: slice) -> Tensor:
            found, solved = gram.nearest(order[part], self.width, SHRINK)
            for squares, sides in zip(gram.among(found).split(height), solved.split(height), strict=True):
                counts = squares.diagonal(dim1=1, dim2=2)
                counts += by_rank * ((counts + 1) / mean_count) ** popularity_power
                sides.copy_(torch.cholesky_solve(sides[..., None], torch.linalg.cholesky(squares.mT))[..., 0])
            largest = solved.abs().argsort(dim=1, descending=True, stable=True)[:, : self.kept]
            return torch.stack([found.gather(1, largest), solved.gather(1, largest).view(torch.int32)], 1)

        in_order = split(catalogue.items, regress, max(GRAM_VALUES_AT_ONCE // self.width**2, 1))
        self._fill(in_order[order.argsort()])


class Follows(SparseLayer):
    """How often an item came soon after another, or beside it, per event of that other. Recent pairs weigh most."""

    def __init__(self, catalogue: Catalogue) -> None:
        super().__init__(catalogue, FOLLOWED)

    def fit(self, events: Rows, split: Split) -> None:
        """Counts on the host, from packed rows. `split` shares the items among the workers."""
        from dist_iova.ops.cpu.follows import Sequences

        catalogue = self.catalogue
        sequences = Sequences(events, catalogue.items, 3 * catalogue.period)
        self._fill(
            split(catalogue.items, lambda part: sequences.leading_to(part, FOLLOWED).to(catalogue.device), 1 << 18)
        )


def _gram(rows: Rows, weights: Tensor, catalogue: Catalogue) -> Gram:
    if catalogue.device.type == "cuda":
        from dist_iova.ops import gpu
        from dist_iova.ops.gpu.neighbours import GpuGram

        return GpuGram(rows, weights, catalogue.items, FastOps(gpu))
    from dist_iova.ops.cpu.neighbours import CpuGram

    return CpuGram(rows, weights, catalogue.items)


def balanced_order(rows: Rows, items: int) -> Tensor:
    """Returns the items in an order of which equal stretches hold nearly equal numbers of pairs."""
    pairs = rows.items.bincount(rows.lengths.repeat_interleave(rows.lengths).double(), items)
    # Multiples of the golden ratio spread any run of ranks evenly over the unit interval.
    places = (torch.arange(items, device=pairs.device, dtype=torch.float64) * (5**0.5 - 1) / 2).frac()
    return pairs.argsort(descending=True, stable=True)[places.argsort()]


def user_weights(rows: Rows) -> Tensor:
    """Long rows hold most of the pairs, but each user counts once in a metric. The mean over events is 1."""
    weights = rows.lengths.clamp(min=1).double().rsqrt()
    return (weights * len(rows.items) / (weights * rows.lengths).sum()).float()


def thinned(rows: Rows) -> Rows:
    if rows.lengths.max() <= LONGEST_ROW:
        return rows
    kept = torch.ones_like(rows.items, dtype=torch.bool)
    for _, start, stop in rows.spans[rows.lengths > LONGEST_ROW].tolist():
        kept[start:stop] = False
        kept[start + torch.arange(LONGEST_ROW, device=kept.device) * (stop - start) // LONGEST_ROW] = True
    return Rows.of_lengths(rows.items[kept], rows.lengths.clamp(max=LONGEST_ROW))
