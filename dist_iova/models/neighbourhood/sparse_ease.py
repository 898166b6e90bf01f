"""EASE among the most popular items, cut to each item's largest weights.

With Y the rows, scaled so that every item's penalty is 1, EASE's weights follow from H = I − (I + YᵀY)⁻¹.
The inverse is exact where the items or the users are few. Otherwise it is exact along YᵀY's leading eigenvectors.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from dist_iova.ops.interface import Ops
from dist_iova.ops.item_item import Split, thinned, user_weights
from dist_iova.ops.layers import Catalogue, aligned
from dist_iova.store.rows import Rows

MOST_ITEMS = 1 << 14  # the fit costs their number squared
MOST_EVENTS = 1 << 24  # beyond which users are passed over evenly
LARGEST_INVERSE = 5000  # which takes about two seconds of one core
RANK = 256
_BASIS_VALUES = 1 << 21  # items × rank, which lowers the rank from 8,192 items on
_POWER_ITERATIONS = 3
_COLUMNS_AT_ONCE = 32  # of a product that has a row for each user
_LEAST_DIAGONAL = 0.02  # of the inverse, which an approximation may put at 0

RowsOfH = Callable[[slice], Tensor]


class SparseEase(nn.Module):
    """Its table is by source, so every worker holds all of it.

    A popular item needs small weights from thousands of others, and a table by target would cut those off.
    """

    items: Tensor  # those that it covers, rising
    targets: Tensor  # places in `items`, rising along each row
    weights: Tensor

    def __init__(self, catalogue: Catalogue, kept: int) -> None:
        super().__init__()
        self.catalogue, count = catalogue, min(catalogue.items, MOST_ITEMS)
        self.register_buffer("items", torch.arange(count))
        self.register_buffer("targets", torch.zeros(count, min(kept, count - 1), dtype=torch.int16))
        self.register_buffer("weights", torch.zeros(self.targets.shape))

    def scratch_values(self) -> int:
        side = min(len(self.items), self.catalogue.training_users, LARGEST_INVERSE)
        return 3 * side**2 + 4 * self.weights.numel() + 12 * min(self.catalogue.events, MOST_EVENTS)

    def fit(self, rows: Rows, penalty: float, split: Split) -> None:
        """An item's penalty is `penalty` times the root of its count. `split` shares the items among the workers."""
        catalogue, (count, kept), width = self.catalogue, self.weights.shape, aligned(len(self.items))
        counts = rows.items.bincount(minlength=catalogue.items)
        self.items.copy_(counts.argsort(descending=True, stable=True)[:count].sort().values)
        by_user, scales = self._scaled(rows, penalty, width)
        rows_of_h = _solved(catalogue.ops, by_user, by_user.transposed(width), count)
        first = catalogue.held.start  # from which `best_of` numbers its columns
        bias = scales.new_zeros(width).masked_fill_(torch.arange(width, device=scales.device) >= count, -torch.inf)

        def largest(part: slice) -> Tensor:
            own = torch.arange(part.start, part.stop, device=scales.device)
            h = rows_of_h(part)
            themselves = Rows.of_lengths((own + first).int(), torch.ones_like(own))
            found = catalogue.ops.best_of(h.abs().mul_(scales), bias, themselves, kept).items - first
            found = torch.cat([found.sort().values, own[:, None]], 1)
            return torch.stack([found.int(), h.gather(1, found).view(torch.int32)], 1)

        found, h = split(count, largest, max(catalogue.rows_at_once(width), 256)).unbind(1)
        targets, h, scales = found[:, :kept], h.view(torch.float32), scales[:count]
        diagonal = (1 - h[:, kept]).clamp(min=_LEAST_DIAGONAL)
        self.targets.copy_(targets)
        self.weights.copy_(h[:, :kept] / scales[:, None] * (scales / diagonal)[targets])

    def mixed_with(self, other: Rows, share: float) -> Rows:
        """Return the weighted mean with another layer. Both are by source, with their weights on the items held."""
        assert other.values is not None
        held, shape = self.catalogue.held, (self.catalogue.items,) * 2
        items, targets, weights = (tensor.cpu().numpy() for tensor in (self.items, self.targets, self.weights))
        covered = np.zeros(shape[0], np.int32)
        covered[items] = 1
        offsets = np.cumulative_sum(covered * targets.shape[1], dtype=np.int32, include_initial=True)
        own = sp.csr_array((share * weights.ravel(), items.astype(np.int32)[targets.ravel()], offsets), shape)
        values, columns, starts = (tensor.cpu().numpy() for tensor in (other.values, other.items, other.offsets))
        both = covered.repeat(np.diff(starts)) & covered[held.start :][columns]
        rest = sp.csr_array((np.where(both, (1 - share) * values, values), columns, starts), (shape[0], len(held)))
        mean = own[:, held.start : held.stop] + rest
        arrays = mean.indices.astype(np.int32, copy=False), mean.indptr.astype(np.int64), mean.data
        return Rows.packed(*(torch.from_numpy(array).to(self.items.device) for array in arrays))

    def _scaled(self, rows: Rows, penalty: float, width: int) -> tuple[Rows, Tensor]:
        """Return Y, without its empty rows, and the root of each item's penalty."""
        rows = thinned(rows)
        weights, some = user_weights(rows), slice(None, None, -(-len(rows.items) // MOST_EVENTS))
        places = self.items.new_full((self.catalogue.items,), -1)
        places[self.items] = torch.arange(len(self.items), device=places.device)
        user, item = rows.take(some).entries()
        covered = (item := places[item]) >= 0
        user, item = user[covered], item[covered]
        weights = weights[some][user]
        scales = (penalty * (item.bincount(weights.double(), width) + 1).sqrt()).sqrt().float()
        lengths = user.unique_consecutive(return_counts=True)[1]
        return Rows.of_lengths(item.int(), lengths, weights.sqrt() / scales[item]), scales


def _solved(ops: Ops, by_user: Rows, by_item: Rows, items: int) -> RowsOfH:
    """`by_item` runs on past `items` to the alignment, and so do the rows of H."""
    if items <= min(by_user.size, LARGEST_INVERSE):
        h = _inverse(ops.sparse_product(by_item, by_user, by_item.size)).neg_()
        h.diagonal().add_(1)
        return lambda part: h[part]
    if by_user.size <= LARGEST_INVERSE:
        # The Woodbury identity: H = Yᵀ (I + YYᵀ)⁻¹ Y.
        inverse = _inverse(ops.sparse_product(by_user, by_item, by_user.size))
        return lambda part: ops.row_sums(
            ops.row_sums(inverse, by_item.take(part)).T.contiguous(), by_item
        ).T.contiguous()
    # H has an eigenvalue e / (1 + e) for each e of YᵀY. Those that were not found are taken to be slope × e.
    values, vectors = _leading_eigenvectors(ops, by_user, by_item)
    slope = 1 / (1 + values[0])
    excess = vectors * (slope * values - values / (1 + values))

    def rows_of_h(part: slice) -> Tensor:
        gram = ops.sparse_product(by_item.take(part), by_user, by_item.size)
        return gram.mul_(slope).sub_(ops.product(excess[part], vectors))

    return rows_of_h


def _inverse(gram: Tensor) -> Tensor:
    """Return (I + gram)⁻¹. LAPACK works by columns, and the transposes of these symmetric matrices save copies."""
    gram.diagonal().add_(1)
    return torch.cholesky_inverse(torch.linalg.cholesky(gram.T)).T


def _leading_eigenvectors(ops: Ops, by_user: Rows, by_item: Rows) -> tuple[Tensor, Tensor]:
    """Return YᵀY's largest eigenvalues, rising, and their vectors, by subspace iteration from a fixed start."""

    def times_gram(vectors: Tensor) -> Tensor:
        blocks = vectors.split(_COLUMNS_AT_ONCE, 1)
        return torch.cat([ops.row_sums(ops.row_sums(block.contiguous(), by_user), by_item) for block in blocks], 1)

    rank = min(RANK, _BASIS_VALUES // by_item.size)
    basis = torch.randn(by_item.size, rank, generator=torch.Generator().manual_seed(0)).to(by_item.items.device)
    for _ in range(_POWER_ITERATIONS):
        basis = torch.linalg.qr(times_gram(basis)).Q
    values, rotation = torch.linalg.eigh(basis.T @ times_gram(basis))
    return values, basis @ rotation
