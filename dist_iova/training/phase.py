"""Runs one of a model's phases: its gradients, their reduction over workers, and its optimiser."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_iova.models.base import Activations, Metrics, Phase
from dist_iova.ops.batch import Batch
from dist_iova.ops.interface import Sink
from dist_iova.ops.layers import Catalogue, Ranker, Table, aligned
from dist_iova.ops.user_table import UserTable
from dist_iova.parallel.group import Group
from dist_iova.training.optimizer import Optimizer

BUCKET_BYTES = 16 << 20
_EVERYTHING_IN_ONE_BUCKET_MB = 1024


class _Objective(nn.Module):
    """The phase's own network and no other, with the loss computed inside `forward`, as DDP needs."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.network, self._metrics = phase.network, phase.metrics

    def forward(self, batch: Batch, activations: Activations) -> Metrics:
        return self._metrics(batch, activations)


class PhaseRunner:
    """The trunk (the autograd parameters) lives in one flat buffer, so that one kernel updates it.

    DDP sums the trunk's gradient or, because its hooks cannot run inside a replayed graph, `update` does when
    `graphed`. A table that no other worker holds is updated tile by tile as its gradient appears. One that others hold
    too fires no DDP hook: each bucket of its gradient is summed in the background while the next is computed.
    """

    def __init__(self, phase: Phase, catalogue: Catalogue, group: Group, *, graphed: bool, sparse: bool) -> None:
        self.phase, self.optimizer = phase, Optimizer(phase.optimizer, catalogue.ops, group.device)
        self._group, self._graphed = group, graphed
        self.metric_names: list[str] = []
        self.metric_sums = torch.zeros(0)
        self.parameters = dict(phase.network.named_parameters())
        self.tables = {
            name: module
            for name, module in phase.network.named_modules()
            if isinstance(module, Table) and not isinstance(module, Ranker)
        }
        self._user_tables = {
            name: module for name, module in phase.network.named_modules() if isinstance(module, UserTable)
        }
        self._batch_size = 0
        self._awaiting_sums: list[Callable[[], None]] = []
        self._sinks = [self._track(table, group.replicas(catalogue.owners), sparse) for table in self.tables.values()]
        self._sinks += [self._track_users(table) for table in self._user_tables.values()]

        self._sizes = [aligned(parameter.numel()) for parameter in self.parameters.values()]
        trunk, self._trunk_gradient = (torch.zeros(sum(self._sizes), device=group.device) for _ in range(2))
        weights, gradients = self._by_parameter(trunk), self._by_parameter(self._trunk_gradient)
        for name, parameter in self.parameters.items():
            parameter.data, parameter.grad = weights[name].copy_(parameter.detach()), gradients[name]
        self._update_trunk = self.optimizer.track(trunk)

        self._objective: nn.Module = _Objective(phase)
        if group.size > 1 and self.parameters and not graphed:
            self._objective = _summing_ddp(self._objective, group)
        self._set_trainable(False)

    def backward(self, batch: Batch, activations: Activations, repeat: int) -> None:
        batch.scope, self._batch_size = f"{self.phase.name}/{repeat}", batch.size
        self._set_trainable(True)
        self._trunk_gradient.zero_()
        self.optimizer.begin_step()
        metrics = self._objective(batch, activations)
        if metrics["loss"].requires_grad:  # a head alone has found its gradient by now
            metrics["loss"].backward()
        self._set_trainable(False)
        values = torch.stack([value.detach() for value in metrics.values()])
        if not self.metric_names:
            self.metric_names, self.metric_sums = list(metrics), torch.zeros_like(values, dtype=torch.float64)
        self.metric_sums.add_(values, alpha=batch.size)

    def update(self) -> None:
        for update in self._awaiting_sums:
            self._group.wait()
            update()
        self._awaiting_sums.clear()
        if self._graphed and self.parameters:
            self._group.all_reduce(self._trunk_gradient)
        self._update_trunk(slice(0, len(self._trunk_gradient)), self._trunk_gradient)

    def optimizer_state(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Views of it by name: what is narrow, and what has a row for each item held."""
        narrow, wide = {"schedule": self.optimizer.schedule}, dict[str, Tensor]()
        *table_slots, trunk_slot = self.optimizer.slots
        for kind in ("first_moment", "second_moment") if trunk_slot.first_moment is not None else ():
            narrow |= {f"{name}/{kind}": view for name, view in self._by_parameter(getattr(trunk_slot, kind)).items()}
            for (name, table), slot in zip((self.tables | self._user_tables).items(), table_slots, strict=True):
                (wide if name in self.tables else narrow)[f"{name}/{kind}"] = getattr(slot, kind)[: len(table.values)]
        return narrow, wide

    def _by_parameter(self, flat: Tensor) -> dict[str, Tensor]:
        chunks = zip(self.parameters.items(), flat.split(self._sizes) if self._sizes else (), strict=True)
        return {name: chunk[: parameter.numel()].view_as(parameter) for (name, parameter), chunk in chunks}

    def _track(self, table: Table, replicas: Group, sparse: bool) -> Sink:
        if table.rounds and not sparse:
            table.rounded = table.padded.bfloat16()
        update = self.optimizer.track(table.padded, table.rounded, decays=table.padded.dim() > 1)
        if replicas.size == 1:
            return update
        if sparse:  # every worker agrees on the rows
            return lambda where, gradient: update(where, replicas.all_reduce(gradient))

        # Buckets rather than tiles, whose size depends on a worker's threads and share.
        total, height = torch.zeros_like(table.padded), max(BUCKET_BYTES // table.padded[0].nbytes, 1)
        buckets = [slice(start, min(start + height, len(total))) for start in range(0, len(total), height)]

        def collect(tile: slice | Tensor, gradient: Tensor) -> None:
            assert isinstance(tile, slice)
            total[tile] = gradient
            if whole := [bucket for bucket in buckets if tile.start < bucket.stop <= tile.stop]:
                replicas.start_all_reduces([total[bucket] for bucket in whole])
                self._awaiting_sums += [partial(update, bucket, total[bucket]) for bucket in whole]

        return collect

    def _track_users(self, table: UserTable) -> Sink:
        update = self.optimizer.track(table.values)

        def apply_everyones(users: slice | Tensor, gradient: Tensor) -> None:
            assert isinstance(users, Tensor)
            update(*(self._group.all_gather_rows(mine.contiguous(), self._batch_size) for mine in (users, gradient)))

        return apply_everyones

    def _set_trainable(self, trainable: bool) -> None:
        for parameter in self.parameters.values():
            parameter.requires_grad_(trainable)
        for table, sink in zip((self.tables | self._user_tables).values(), self._sinks, strict=True):
            table.sink = sink if trainable else None


def _summing_ddp(objective: nn.Module, group: Group) -> nn.Module:
    """Losses are already divided by the global batch, so gradients are summed rather than averaged."""

    def hook(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer = bucket.buffer()
        done: torch.futures.Future[Tensor] = torch.futures.Future(devices=[buffer.device] if buffer.is_cuda else None)
        done.set_result(group.all_reduce(buffer))
        return done

    # Every worker computes the same initial weights, so there is nothing to broadcast.
    ddp = DistributedDataParallel(objective, init_sync=False, bucket_cap_mb=_EVERYTHING_IN_ONE_BUCKET_MB)
    ddp.broadcast_buffers = False  # the tables; as an argument, torch 2.13 has renamed it
    ddp.register_comm_hook(None, hook)
    return ddp
