"""One batch through a model's phases."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from dist_iova.data.rows import Rows
from dist_iova.errors import DistIovaError
from dist_iova.models.base import Carry, Model
from dist_iova.ops.batch import Batch
from dist_iova.ops.sampled import Sampler
from dist_iova.parallel.group import Group
from dist_iova.training.graphs import Graphs, Work
from dist_iova.training.phase import PhaseRunner
from dist_iova.training.stopwatch import Stopwatch

COMMUNICATION = "communication"


class _Plan(NamedTuple):
    """The work for batches of one size. All that varies between them is in tensors, so it can be replayed."""

    batch: Batch
    stretches: list[tuple[str, Work]]


class Stepper:
    def __init__(
        self, model: Model, group: Group, seed: int, users: int, sampler: Sampler | None, graphs: Graphs | None
    ) -> None:
        self.group, self.watch = group, Stopwatch(group.device)
        self._ops, self._seed, self._users = model.catalogue.ops, seed, users
        self._sampler, self._graphs = sampler, graphs
        self.steps = 0
        self._step = torch.zeros((), dtype=torch.int64, device=group.device)
        self._epochs = torch.zeros((), dtype=torch.float64, device=group.device)
        self._plans: dict[tuple[object, ...], _Plan] = {}
        self._users_by_phase = Counter[str]()
        self.runners = [
            PhaseRunner(phase, self._ops, group, self._reduce, graphed=graphs is not None, sparse=sampler is not None)
            for phase in model.phases()
        ]

    def step(self, everyone: Rows) -> None:
        """Train on a global batch, of which this worker takes its share."""
        self.steps += 1
        mine = everyone.take(self.group.share(everyone.size))
        due = [runner for runner in self.runners if self.steps % runner.phase.every == 0]
        key = everyone.size, everyone.items.data_ptr(), *due
        if key not in self._plans:
            self._plans[key] = self._plan(mine, everyone.size, due)
        batch, stretches = self._plans[key]
        batch.rows.spans.copy_(mine.spans)
        if self._sampler:
            batch.sample = self._sampler.draw(self.steps, everyone, mine)
        for activity, work in stretches:
            with self.watch(activity):
                work()
        self._users_by_phase.update({runner.phase.name: everyone.size * runner.phase.repeats for runner in due})

    def figures(self, *, reset: bool) -> dict[str, float]:
        """Means over users since the last reset, the same on every worker. Stops the run if one is not finite."""
        means: dict[str, float] = {}
        for runner in self.runners:
            if users := self._users_by_phase[runner.phase.name]:
                values = (self.group.sum(runner.figure_sums.clone()) / users).tolist()
                means |= {
                    f"{runner.phase.name}/{name}": value
                    for name, value in zip(runner.figure_names, values, strict=True)
                }
            if reset:
                runner.figure_sums.zero_()
        if reset:
            self._users_by_phase.clear()
        for name, value in means.items():
            if not math.isfinite(value):
                raise diverged(f"{name} is {value} at step {self.steps}")
        return means

    def _reduce(self, gradient: Tensor) -> Tensor:
        with self.watch(COMMUNICATION):
            return self.group.sum(gradient)

    def _plan(self, mine: Rows, global_size: int, due: list[PhaseRunner]) -> _Plan:
        rows = Rows(mine.items, torch.empty_like(mine.spans))
        batch = Batch(rows, 1 / global_size, self._epochs, self._step, self._seed, self._ops)
        carry: Carry = {}
        pieces: list[tuple[str, Callable[[], object]]] = []
        for runner in due:
            for repeat in range(runner.phase.repeats):
                pieces.append((runner.phase.name, partial(runner.backward, batch, carry, repeat)))
                if len(runner.exchanged):
                    pieces.append((COMMUNICATION, partial(self.group.sum, runner.exchanged)))
                pieces.append((runner.phase.name, runner.update))
        last = pieces[-1][0]
        pieces += [(last, partial(self._step.add_, 1)), (last, partial(self._epochs.add_, global_size / self._users))]

        stretches = []
        for activity, neighbours in groupby(pieces, key=lambda piece: piece[0]):
            work: Work = partial(_run_all, [piece[1] for piece in neighbours])
            stretches.append(
                (activity, self._graphs.replayed(work) if self._graphs and activity != COMMUNICATION else work)
            )
        return _Plan(batch, stretches)


def _run_all(pieces: list[Callable[[], object]]) -> None:
    for piece in pieces:
        piece()


def diverged(symptom: str) -> DistIovaError:
    return DistIovaError(
        f"Training diverged: {symptom}. Weights that are not finite are never saved. "
        "Lower model.optimizer.learning_rate."
    )
