"""The second way of fitting: an epoch is one round of a solved model, with its rows' work split over the workers."""

from collections.abc import Iterator

import torch

from dist_iova.models.base import Solved
from dist_iova.parallel.group import Group
from dist_iova.store.matrix import Matrix
from dist_iova.training.fitter import Fitter
from dist_iova.training.shared_rows import SOLVE, SharedRows


class Solver(Fitter):
    def __init__(self, model: Solved, matrix: Matrix, group: Group, validated: bool) -> None:
        super().__init__(group, [SOLVE])
        self._model = model
        self._rows = SharedRows(
            matrix, group, lambda part: self.on_solving(part), ratings=model.reads_ratings, validated=validated
        )
        self._metrics: dict[str, float] = {}

    def epoch(self, number: int, batches_done: int) -> Iterator[float]:
        with self.group.intercepted(self._measured), self.watch(SOLVE), torch.no_grad():
            self._metrics = self._model.solve(self._rows, number - 1)
        self.steps += 1
        yield 1.0

    def metrics(self, *, reset: bool) -> dict[str, float]:
        return self._checked({f"{SOLVE}/{name}": value for name, value in self._metrics.items()})
