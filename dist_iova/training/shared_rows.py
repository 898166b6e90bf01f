"""The training rows for a closed form or least squares, with its work split over the workers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_iova.parallel.group import Group
from dist_iova.store.matrix import Matrix
from dist_iova.store.rows import Rows

SOLVE = "solve"


class SharedRows:
    def __init__(
        self,
        matrix: Matrix,
        group: Group,
        report: Callable[[float], None] = lambda part: None,
        *,
        ratings: bool = False,
        validated: bool = False,
    ) -> None:
        self._matrix, self._group, self._report, self.validated = matrix, group, report, validated

        def gathered(array: Any) -> Tensor:
            return _in_training(matrix, array).to(group.device)

        lengths = torch.from_numpy(matrix.training_lengths()).to(group.device)
        self.rows = Rows.of_lengths(gathered(matrix.indices), lengths, gathered(matrix.ratings) if ratings else None)

    def split(self, count: int, work: Callable[[slice], Tensor], at_once: int) -> Tensor:
        share = self._group.share(count)
        first = work(slice(share.start, min(share.start + at_once, share.stop)))
        mine = first
        if len(first) < share.stop - share.start:
            mine = first.new_empty(share.stop - share.start, *first.shape[1:])
            mine[:at_once] = first
            for start in range(at_once, len(mine), at_once):
                self._report(start / len(mine))
                mine[start : start + at_once] = work(
                    slice(share.start + start, min(share.start + start + at_once, share.stop))
                )
        return self._group.all_gather_rows(mine, count)

    def counts(self) -> Tensor:
        return self.rows.items.bincount(minlength=self._matrix.items)

    def recent_counts(self, half_life: float) -> Tensor:
        return torch.from_numpy(self._matrix.recent_counts(half_life)).to(self._group.device)

    def events(self) -> Rows:
        events = self._matrix.events
        assert events is not None
        rows = Rows.of_lengths(_in_training(events, events.indices), torch.from_numpy(events.training_lengths()))
        weights = None if events.weights is None else _in_training(events, events.weights)
        return rows._replace(times=_in_training(events, events.times), weights=weights)


def _in_training(matrix: Matrix, column: Any) -> Tensor:
    return torch.from_numpy(np.concatenate(list(matrix.in_training(column))))
