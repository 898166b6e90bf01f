"""Ranking metrics as sums over users, so that shards add up exactly."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from dist_iova.config import CUTOFFS
from dist_iova.parallel.group import Group
from dist_iova.store.rows import Rows

USER_METRICS = ("precision", "recall", "capped_recall", "ndcg")


def higher_is_better(metric: str) -> bool:
    """Return the direction of a metric, such as `ndcg@10` or `validation/rmse`."""
    return metric.rpartition("/")[2] != "rmse"


def signed(metric: str, value: float) -> float:
    """Return a metric's value with the sign that makes more better."""
    return value if higher_is_better(metric) else -value


class Tally:
    def __init__(self, items: int, device: torch.device, cutoffs: Sequence[int] = CUTOFFS, *, kept: int = 0) -> None:
        """Each user's own metrics are `kept` too, if that is the number of users."""
        self.cutoffs, self.depth = cutoffs, max(cutoffs)
        self._k = torch.tensor(cutoffs, device=device)
        self._gains = 1 / torch.arange(2, self.depth + 2, dtype=torch.float64, device=device).log2()
        self._sums = self._gains.new_zeros(len(USER_METRICS), len(cutoffs))
        self._by_user = self._gains.new_zeros(len(USER_METRICS), kept, len(cutoffs)) if kept else None
        self._errors = self._gains.new_zeros(2)  # their count, and their sum of squares
        # A row for the ranks between each two cut-offs. The last column takes the -1 of a short list.
        self._listed = torch.zeros(len(cutoffs), items + 1, dtype=torch.int32, device=device)

    def add(self, lists: Tensor, held_out: Rows, unreachable: Tensor | int = 0) -> None:
        """`lists` are ranked items, and every row must have something held out, if only `unreachable` items."""
        row, item = held_out.entries()
        entry, rank = (lists.int()[row, : self.depth] == item.int()[:, None]).nonzero().unbind(1)
        sizes = (held_out.lengths + unreachable)[row[entry], None]
        capped = sizes.minimum(self._k)
        hit = (rank[:, None] < self._k).double()
        ndcg = hit * self._gains[rank, None] / self._gains.cumsum(0)[capped - 1]
        by_hit = torch.stack([hit / self._k, hit / sizes, hit / capped, ndcg])
        self._sums += by_hit.sum(1)
        if self._by_user is not None:
            self._by_user.index_add_(1, held_out.users[row[entry]], by_hit)
        for listed, (start, stop) in zip(self._listed, pairwise((0, *self.cutoffs)), strict=True):
            listed.index_fill_(0, lists[:, start:stop].flatten(), 1)

    def add_errors(self, errors: Tensor) -> None:
        """Of predicted ratings. NaN is an event with no rating."""
        self._errors += torch.stack([(~errors.isnan()).sum(), errors.double().square().nansum()])

    def of_users(self, users: Tensor) -> dict[str, Tensor]:
        """Of this worker's users only."""
        assert self._by_user is not None
        return {
            f"{name}@{k}": column
            for name, table in zip(USER_METRICS, self._by_user.cpu()[:, users], strict=True)
            for k, column in zip(self.cutoffs, table.T, strict=True)
        }

    def means(self, users: int, group: Group) -> dict[str, float]:
        """Over `users` users of all workers; one who was never added scores 0."""
        coverage = group.all_reduce(self._listed)[:, :-1].cumsum(0).bool().double().mean(1)
        table = torch.cat([group.all_reduce(self._sums) / users, coverage[None]]).tolist()
        rated, squares = group.all_reduce(self._errors).tolist()
        return ({"rmse": (squares / rated) ** 0.5} if rated else {}) | {
            f"{name}@{k}": value
            for name, values in zip((*USER_METRICS, "coverage"), table, strict=True)
            for k, value in zip(self.cutoffs, values, strict=True)
        }
