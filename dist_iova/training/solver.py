"""The second way of fitting: an epoch is one round of a solved model, with its rows' work split over the workers."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_iova.data.matrix import Matrix
from dist_iova.data.rows import Rows
from dist_iova.models.base import Solved
from dist_iova.parallel.group import Group
from dist_iova.training.fitter import Fitter

SOLVE = "solve"


class Solver(Fitter):
    def __init__(self, model: Solved, matrix: Matrix, group: Group, validated: bool) -> None:
        super().__init__(group, [SOLVE])
        self._model, self.validated = model, validated
        self._figures: dict[str, float] = {}

        def gathered(array: Any) -> Tensor:
            return torch.from_numpy(np.concatenate(list(matrix.in_training(array)))).to(group.device)

        offsets = torch.from_numpy(np.append(0, matrix.training_lengths().cumsum())).to(group.device)
        self.rows = Rows.packed(
            gathered(matrix.indices), offsets, gathered(matrix.ratings) if model.reads_ratings else None
        )

    def split(self, count: int, work: Callable[[slice], Tensor], at_once: int) -> Tensor:
        share = self.group.share(count)
        first = work(slice(share.start, min(share.start + at_once, share.stop)))
        mine = first
        if len(first) < share.stop - share.start:
            mine = first.new_empty(share.stop - share.start, *first.shape[1:])
            mine[:at_once] = first
            for start in range(at_once, len(mine), at_once):
                mine[start : start + at_once] = work(
                    slice(share.start + start, min(share.start + start + at_once, share.stop))
                )
        return self.group.join_shares(mine, count)

    def counts(self) -> Tensor:
        mine = self.rows.items[self.group.share(len(self.rows.items))]
        return self.group.sum(mine.bincount(minlength=self._model.catalogue.items))

    def epoch(self, number: int, batches_done: int) -> Iterator[float]:
        with self.group.through(self._measured), self.watch(SOLVE), torch.no_grad():
            self._figures = self._model.solve(self, number - 1)
        self.steps += 1
        yield 1.0

    def figures(self, *, reset: bool) -> dict[str, float]:
        return self._checked({f"{SOLVE}/{name}": value for name, value in self._figures.items()})
