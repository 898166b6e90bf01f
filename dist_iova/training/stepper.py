"""One batch through a model's phases."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_iova.config import TrainSettings
from dist_iova.errors import InputError
from dist_iova.models.abilities import BeginsEpochs, EndsEpochs, HasClosedForm
from dist_iova.models.base import Activations, Trained
from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Head
from dist_iova.ops.sampled import Capacity, Sampler
from dist_iova.parallel.group import Group
from dist_iova.runs.notes import Counters
from dist_iova.store.loader import BatchLoader
from dist_iova.store.matrix import TRAIN
from dist_iova.store.rows import Rows
from dist_iova.training.fitter import Fitter
from dist_iova.training.graphs import Graphs, Work
from dist_iova.training.phase import PhaseRunner
from dist_iova.training.shared_rows import SOLVE, SharedRows


class _Plan(NamedTuple):
    """The work for batches of one size. All that varies between them is in tensors, so it can be replayed."""

    spans: Tensor  # of the global batch
    phases: list[tuple[str, Work]]


class Stepper(Fitter):
    def __init__(
        self,
        model: Trained,
        loader: BatchLoader,
        group: Group,
        train: TrainSettings,
        sampler: Sampler | None,
        graphs: Graphs | None,
    ) -> None:
        super().__init__(group, [phase.name for phase in model.phases()] + [SOLVE] * isinstance(model, HasClosedForm))
        self._model, self._catalogue, self._loader, self._users = (
            model,
            model.catalogue,
            loader,
            loader.matrix.training_users(),
        )
        self._seed, self._batch_size = train.seed, int(train.batch_size)
        self._replicas, self._sampler, self._graphs = group.replicas(model.catalogue.owners), sampler, graphs
        self._step = torch.zeros((), dtype=torch.int64, device=group.device)
        self._epochs = torch.zeros((), dtype=torch.float64, device=group.device)
        self._lengths = loader.matrix.lengths(TRAIN)
        self._capacity: Capacity | None = None  # of a sample, where it must be padded
        self._plans: dict[tuple[object, ...], _Plan] = {}
        self._users_by_phase = Counter[str]()
        self.runners = [
            PhaseRunner(phase, model.catalogue, group, graphed=graphs is not None, sparse=sampler is not None)
            for phase in model.phases()
        ]

    def epoch(self, number: int, batches_done: int) -> Iterator[float]:
        rng, users, size = np.random.default_rng([self._seed, number]), self._users, self._batch_size
        passes = range(self._model.passes)
        batches = [batch for _ in passes for batch in np.split(rng.permutation(users), range(size, len(users), size))]
        if not batches_done:
            if number == 1 and isinstance(self._model, HasClosedForm):
                with self.group.intercepted(self._measured), self.watch(SOLVE), torch.no_grad():
                    self._model.solve_first(SharedRows(self._loader.matrix, self.group, self.on_solving))
            if isinstance(self._model, BeginsEpochs):
                self._model.begin_epoch()
        for place, block in enumerate(self._loader.blocks(batches[batches_done:]), batches_done):
            if self._sampler and self._graphs:
                entries = int(self._lengths[batches[place]].sum())
                self._capacity = self._sampler.capacity(self.steps + 1, entries, self._capacity or Capacity())
            self.step(block.rows(TRAIN), place * len(passes) // len(batches))
            yield (place + 1) / len(batches)
        if isinstance(self._model, EndsEpochs):
            self._model.end_epoch()

    def step(self, everyone: Rows, in_pass: int = 0) -> None:
        """Train on a global batch, of which this worker takes its share."""
        self.steps += 1
        due = [runner for runner in self.runners if runner.phase.is_due(self.steps, in_pass)]
        key = everyone.size, everyone.items.data_ptr(), self._capacity, *due
        if key not in self._plans:
            self._plans[key] = self._plan(everyone, due)
        spans, phases = self._plans[key]
        spans.copy_(everyone.spans)
        with self.group.intercepted(self._exchange):
            for name, work in phases:
                with self.watch(name):
                    work()
        self._users_by_phase.update({runner.phase.name: everyone.size * runner.phase.repeats for runner in due})

    def metrics(self, *, reset: bool) -> dict[str, float]:
        """Return means over users."""
        self._require_unscaled_heads()
        means = {
            f"{phase}/{name}": total / self._users_by_phase[phase]
            for phase, totals in self._metric_totals().items()
            for name, total in totals.items()
        }
        if reset:
            self._users_by_phase.clear()
            for runner in self.runners:
                runner.metric_sums.zero_()
        return self._checked(means)

    def optimizer_state(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        narrow, wide = dict[str, Tensor](), dict[str, Tensor]()
        for runner in self.runners:
            for state, added in zip((narrow, wide), runner.optimizer_state(), strict=True):
                state |= {f"optimizer/{runner.phase.name}/{name}": tensor for name, tensor in added.items()}
        return narrow, wide

    def counters(self) -> Counters:
        totals, users = self._metric_totals(), dict(self._users_by_phase)
        return Counters(steps=self.steps, epochs=self._epochs.item(), metric_totals=totals, users=users)

    def restored(self, counters: Counters) -> None:
        self.steps, self._users_by_phase = counters.steps, Counter(counters.users)
        self._step.fill_(self.steps)
        self._epochs.fill_(counters.epochs)
        for runner in self.runners:
            totals = counters.metric_totals.get(runner.phase.name, {})
            runner.metric_names = list(totals)
            runner.metric_sums = self._epochs.new_tensor(list(totals.values())) * self.group.is_leader
            for table in runner.tables.values():
                if table.rounded is not None:
                    table.rounded.copy_(table.padded)

    def _require_unscaled_heads(self) -> None:
        for name, module in self._model.named_modules():
            if isinstance(module, Head) and self.group.all_reduce(module.scaling_error.abs()):
                raise InputError(
                    f"The model {self._model.settings.name} scales the loss of `{name}`, or leaves it out of `loss`. "
                    "A Head applies its gradient as it is called: add its loss unscaled, and weight the other terms."
                )

    def _metric_totals(self) -> dict[str, dict[str, float]]:
        return {
            runner.phase.name: dict(
                zip(runner.metric_names, self.group.all_reduce(runner.metric_sums.clone()).tolist(), strict=True)
            )
            for runner in self.runners
            if self._users_by_phase[runner.phase.name]
        }

    def _exchange(self, collective: Callable[[], object], sent: float) -> None:
        measured = partial(self._measured, collective, sent)
        self._graphs.outside(measured) if self._graphs else measured()

    def _plan(self, everyone: Rows, due: list[PhaseRunner]) -> _Plan:
        everyone, global_size = everyone._replace(spans=torch.empty_like(everyone.spans)), everyone.size
        share, capacity = self._replicas.share(global_size), self._capacity
        for_tables = everyone.take(share)
        mine = for_tables.take(self._catalogue.owners.share(for_tables.size))
        batch = Batch(mine, for_tables, global_size, self._epochs, self._step, self._seed, self._catalogue.ops)
        activations: Activations = {}

        def run(runner: PhaseRunner) -> None:
            if self._sampler and runner is due[0]:
                batch.sample = self._sampler.draw(self._step + 1, everyone, share, capacity)
            for repeat in range(runner.phase.repeats):
                runner.backward(batch, activations, repeat)
                runner.update()
            if runner is due[-1]:
                self._step.add_(1)
                self._epochs.add_(global_size / (len(self._users) * self._model.passes))

        prepared = self._graphs.replayed if self._graphs else lambda work: work
        return _Plan(everyone.spans, [(runner.phase.name, prepared(partial(run, runner))) for runner in due])
