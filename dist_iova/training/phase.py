"""Runs one of a model's phases: its gradients, their reduction over workers, and its optimiser."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_iova.models.base import Carry, Figures, Phase
from dist_iova.ops.batch import Batch
from dist_iova.ops.interface import ALIGNMENT, Ops, Sink
from dist_iova.ops.layers import Table
from dist_iova.ops.optimizer import Optimizer
from dist_iova.parallel.group import Group

Reduce = Callable[[Tensor], Tensor]

_EVERYTHING_IN_ONE_BUCKET_MB = 1024


class _Objective(nn.Module):
    """The phase's own network and no other, with the loss computed inside `forward`, as DDP needs."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.network, self._figures = phase.network, phase.figures

    def forward(self, batch: Batch, carry: Carry) -> Figures:
        return self._figures(batch, carry)


class PhaseRunner:
    """The trunk (the autograd parameters) lives in one flat buffer, so that one kernel updates it.

    On one worker, tables are updated tile by tile as their gradients appear. On several, DDP sums the trunk's gradient,
    and `reduce` sums `exchanged`: the tables' gradients, which fire no DDP hook. Hooks cannot run inside a replayed
    graph either, so when `graphed`, the trunk's gradient is part of `exchanged`.
    """

    def __init__(self, phase: Phase, ops: Ops, group: Group, reduce: Reduce, *, graphed: bool, sparse: bool) -> None:
        self.phase, self.optimizer = phase, Optimizer(phase.optimizer, ops, group.device)
        self.figure_names: list[str] = []
        self.figure_sums = torch.zeros(0)
        self.parameters = list(phase.network.parameters())
        self.tables = [module for module in phase.network.modules() if isinstance(module, Table)]
        for table in self.tables:
            if table.rounds and not sparse:
                table.rounded = table.padded.bfloat16()
        sinks = [
            self.optimizer.track(table.padded, table.rounded, decays=table.padded.dim() > 1) for table in self.tables
        ]

        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in self.parameters]
        deferred = [table.padded for table in self.tables] if group.size > 1 and not sparse else []
        trunk = torch.zeros(sum(sizes), device=group.device)
        gradients = trunk.new_zeros(len(trunk) + sum(map(torch.numel, deferred)))
        self._trunk_gradient, *pieces = gradients.split([len(trunk), *map(torch.numel, deferred)])
        for parameter, weights, gradient in zip(
            self.parameters, trunk.split(sizes), self._trunk_gradient.split(sizes), strict=True
        ):
            parameter.data = weights[: parameter.numel()].view_as(parameter).copy_(parameter.detach())
            parameter.grad = gradient[: parameter.numel()].view_as(parameter)

        self._due_at_update = [(self.optimizer.track(trunk), self._trunk_gradient)]
        if deferred:
            buffers = [piece.view_as(table) for piece, table in zip(pieces, deferred, strict=True)]
            self._due_at_update += zip(sinks, buffers, strict=True)
            sinks = [buffer.__setitem__ for buffer in buffers]
        elif group.size > 1:
            sinks = [_reducing(sink, reduce) for sink in sinks]
        self._sinks = sinks

        self._objective: nn.Module = _Objective(phase)
        self.exchanged = gradients if group.size > 1 else gradients[:0]
        if group.size > 1 and not graphed:
            self._objective, self.exchanged = _summing_ddp(self._objective, reduce), gradients[len(trunk) :]
        self._set_trainable(False)

    def backward(self, batch: Batch, carry: Carry, repeat: int) -> None:
        batch.scope = f"{self.phase.name}/{repeat}"
        self._set_trainable(True)
        self._trunk_gradient.zero_()
        self.optimizer.begin_step()
        figures = self._objective(batch, carry)
        figures["loss"].backward()
        self._set_trainable(False)
        values = torch.stack([value.detach() for value in figures.values()])
        if not self.figure_names:
            self.figure_names, self.figure_sums = list(figures), torch.zeros_like(values, dtype=torch.float64)
        self.figure_sums.add_(values, alpha=1 / batch.scale)

    def update(self) -> None:
        for sink, gradient in self._due_at_update:
            sink(slice(0, len(gradient)), gradient)

    def _set_trainable(self, trainable: bool) -> None:
        for parameter in self.parameters:
            parameter.requires_grad_(trainable)
        for table, sink in zip(self.tables, self._sinks, strict=True):
            table.sink = sink if trainable else None


def _reducing(sink: Sink, reduce: Reduce) -> Sink:
    """For row-sparse gradients, whose rows every worker agrees on."""
    return lambda where, gradient: sink(where, reduce(gradient))


def _summing_ddp(objective: nn.Module, reduce: Reduce) -> nn.Module:
    """Losses are already divided by the global batch, so gradients are summed rather than averaged."""

    def hook(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer = bucket.buffer()
        done: torch.futures.Future[Tensor] = torch.futures.Future(devices=[buffer.device] if buffer.is_cuda else None)
        done.set_result(reduce(buffer))
        return done

    # Every worker computes the same initial weights, so there is nothing to broadcast.
    ddp = DistributedDataParallel(
        objective, init_sync=False, broadcast_buffers=False, bucket_cap_mb=_EVERYTHING_IN_ONE_BUCKET_MB
    )
    ddp.register_comm_hook(None, hook)
    return ddp
