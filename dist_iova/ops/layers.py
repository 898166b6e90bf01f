"""The two catalogue-wide layers that models are built on.

Their tables are not autograd parameters: each sends its gradient to a sink that the training loop sets.
Where workers own slices of the catalogue, each runs its slice for the whole batch, and they exchange activations so
that the model between the two layers sees only its share of the users.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dist_iova.config import Likelihood, Statistics
from dist_iova.ops import sampled
from dist_iova.ops.batch import Batch
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Mixture, Ops, Ranking, Sink, Wide
from dist_iova.ops.noise import Dropout, Stream
from dist_iova.parallel.group import ALIGNMENT, Group
from dist_iova.store.manifest import StoreSummary
from dist_iova.store.rows import Rows

_INITIALISED_AT_ONCE = 1 << 12
_VALUES_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 27, "meta": 1 << 21}


@dataclass(frozen=True)
class Catalogue:
    """Where and how the wide layers run. Models only pass it on."""

    items: int
    ops: Ops
    owners: Group  # the workers among which it is divided
    precision: str = "fp32"
    users: int = 0
    training_users: int = 0  # those of them that are not held out
    events: int = 0  # that are trained on
    period: float = 0.0  # the seconds in a validation period, if the split is by time

    @classmethod
    def of(cls, summary: StoreSummary, ops: Ops, owners: Group, precision: str) -> "Catalogue":
        counts = summary.users, summary.training_users, summary.train
        return cls(summary.items, ops, owners, precision, *counts, summary.period)

    @property
    def statistics(self) -> Statistics:
        return Statistics(self.users, self.training_users, self.items, self.events)

    def rows_at_once(self, width: int) -> int:
        return rows_at_once(width, self.device)

    @property
    def device(self) -> torch.device:
        return self.owners.device

    @property
    def held(self) -> range:
        return self.owners.slice_of(self.items)

    def for_exchange(self, activations: Tensor) -> Tensor:
        """Round what the owners send each other in a training step, if the precision allows it."""
        return activations.bfloat16() if self.precision == "bf16" and self.owners.size > 1 else activations


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def rows_at_once(width: int, device: torch.device) -> int:
    """For work that needs `width` float32 values a row."""
    return max(_VALUES_AT_ONCE[device.type] // width, 8)


def fill_uniform(values: Tensor, first: int, bound: float, ops: Ops, seed: int, name: str) -> None:
    """Keyed by the row's number from `first`, so its values depend on neither the device nor who holds it."""
    stream = Stream.named(seed, name, torch.zeros((), dtype=torch.int64, device=values.device))
    for rows in torch.arange(len(values), device=values.device).split(_INITIALISED_AT_ONCE):
        values[rows] = ops.uniform(stream, rows + first, values.shape[1]) * bound


class Table(nn.Module):
    """A row for each item held. `padded` runs on to the alignment; `values` is the part that is saved."""

    values: Tensor

    def __init__(
        self,
        catalogue: Catalogue,
        *shape: int,
        padding: float = 0.0,
        rounds: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.catalogue, held = catalogue, len(catalogue.held)
        self.padded = torch.empty(aligned(held), *shape, dtype=dtype, device=catalogue.device)
        self.padded[held:] = padding
        self.rounds = rounds  # whether training may read it through a bf16 copy
        self.rounded: Tensor | None = None
        self.sink: Sink | None = None
        self.register_buffer("values", self.padded[:held])

    def fill_glorot(self, seed: int, name: str) -> None:
        if self.values.dim() == 2 and self.values.is_floating_point():
            catalogue, bound = self.catalogue, math.sqrt(6 / (self.catalogue.items + self.values.shape[1]))
            fill_uniform(self.values, catalogue.held.start, bound, catalogue.ops, seed, name)

    def fill(self, whole: Tensor) -> None:
        """From a tensor with a row for every item of the catalogue."""
        self.values.copy_(whole[self.catalogue.held.start : self.catalogue.held.stop])

    def for_training(self) -> Wide:
        return Wide(self.padded if self.rounded is None else self.rounded, self.sink)

    def differentiable(self) -> Tensor:
        """Its values under autograd, at most once a step, for a model that is not `fused`."""
        sink = self.sink
        whole = self.padded if sink is None else tapped(self.padded, lambda d: sink(slice(0, len(d)), d.contiguous()))
        return whole[: len(self.values)]


class Ranker(Table):
    """A bias for each item, which ranks scores that are no head's. Padding is never listed."""

    def __init__(self, catalogue: Catalogue) -> None:
        super().__init__(catalogue, padding=-torch.inf)
        self.values.zero_()

    def top_k(
        self,
        scores: Callable[[slice], Tensor],
        constraints: Constraints,
        k: int,
        values_an_item: int = 1,
        least_rows: int = 1,
    ) -> Ranking:
        """`scores` gives some of the rows' scores for every item held, padding included."""
        seen, bias = constraints.excluded, constraints.masked(self.padded, self.catalogue.held)
        height = max(rows_at_once(max(len(self.padded), 1) * values_an_item, self.padded.device), least_rows)
        chunks = [slice(start, start + height) for start in range(0, max(seen.size, 1), height)]
        rankings = [self.catalogue.ops.best_of(scores(rows), bias, seen.take(rows), k) for rows in chunks]
        return _merged(Ranking(*map(torch.cat, zip(*rankings, strict=True))), self.catalogue.owners)

    def mixed_top_k(self, mixture: Mixture, constraints: Constraints, k: int) -> Ranking:
        """The mixture's `hidden` holds this worker's share of the rows."""
        owners, bias = self.catalogue.owners, constraints.masked(self.padded, self.catalogue.held)
        mixture = mixture._replace(hidden=owners.all_gather_rows(mixture.hidden, constraints.size))
        return _merged(self.catalogue.ops.mixed_top_k(mixture, bias, constraints.excluded, k), owners)


def _merged(ranking: Ranking, owners: Group) -> Ranking:
    """This worker's share of the lists, from each owner's lists of its own items."""
    if owners.size == 1:
        return ranking
    # The slices' lists stand in order of item, so a stable sort breaks ties as one list would.
    items, scores = (owners.all_to_all(tensor).transpose(0, 1).flatten(1) for tensor in ranking)
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    k = ranking.items.shape[1]
    return Ranking(items.gather(1, order[:, :k]), scores[:, :k])


def tapped(constant: Tensor, watch: Callable[[Tensor], None]) -> Tensor:
    """`constant` as a leaf of the graph, whose gradient goes to `watch`."""
    return _Tap.apply(constant.detach().requires_grad_(), watch, False)


class _Tap(torch.autograd.Function):
    """Passes a tensor through, and shows its gradient to `watch`, before passing that back if `onward`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, watch: Callable[[Tensor], None], onward: bool) -> Tensor:
        ctx.watch, ctx.onward = watch, onward
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.watch(upstream)
        return upstream if ctx.onward else None, None, None


class _KnownGradient(torch.autograd.Function):
    """A loss whose gradient at `hidden` was found along with its value. `error` gains 1 less the loss's factor."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, gradient: Tensor, error: Tensor | None) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.error = None if error is None else error.add_(1)
        return loss.view_as(loss)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, None, None]:
        if ctx.error is not None:
            ctx.error.sub_(upstream)
        return ctx.saved_tensors[0] * upstream if ctx.needs_input_grad[0] else None, None, None, None


class Bag(nn.Module):
    """An affine layer on the normalised, dropped-out rows of a binary matrix."""

    def __init__(self, catalogue: Catalogue, width: int) -> None:
        super().__init__()
        self.ops, self.owners = catalogue.ops, catalogue.owners
        self.weight = Table(catalogue, width)
        self.bias = nn.Parameter(torch.zeros(width))
        self._no_dropout = Dropout(
            0.0, Stream.named(0, "", torch.zeros((), dtype=torch.int64, device=catalogue.device))
        )

    def forward(self, batch: Batch, dropout_rate: float, purpose: str = "dropout") -> Tensor:
        rows, sample, (weights, sink) = batch.for_tables, batch.sample, self.weight.for_training()
        dropout = Dropout(dropout_rate, batch.stream(purpose))
        rounded = self.weight.catalogue.for_exchange
        hidden = self.owners.reduce_scatter(rounded(self.ops.bag(weights, rows, dropout))) + self.bias
        if sink is None:
            return hidden

        def send_gradient(mine: Tensor) -> None:
            upstream = self.owners.all_gather_rows(rounded(mine), rows.size).to(mine.dtype)
            if sample is None:
                self.ops.bag_backward(len(weights), rows, dropout, upstream, sink)
            else:
                sampled.bag_backward(self.ops, rows, sample, dropout, upstream, sink)

        return _Tap.apply(hidden, send_gradient, True)

    def share(self, rows: Rows) -> Rows:
        """The rows that `clean` gives this worker."""
        return rows.take(self.owners.share(rows.size))

    def clean(self, rows: Rows) -> Tensor:
        """For scoring this worker's share of `rows`: no dropout, and no gradient for the table."""
        return self.owners.reduce_scatter(self.ops.bag(self.weight.padded, rows, self._no_dropout)) + self.bias


class Head(nn.Module):
    """An affine layer onto the catalogue, fused with its likelihood or with the ranking."""

    def __init__(self, catalogue: Catalogue, width: int, likelihood: Likelihood) -> None:
        super().__init__()
        self.ops, self.owners, self.likelihood = catalogue.ops, catalogue.owners, likelihood
        self.weight = Table(catalogue, width, rounds=catalogue.precision == "bf16")
        # With a bias of -inf, padding has no loss, no gradient and no rank.
        self.bias = Table(catalogue, padding=-torch.inf)
        # Stays 0 while its loss is used unscaled. It is summed on the device, so that no step waits for it.
        self.scaling_error = torch.zeros((), device=catalogue.device)

    def start_at(self, frequencies: Tensor) -> None:
        self.bias.fill(frequencies.logit() if self.likelihood == "bernoulli" else frequencies.log())

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The mean negative log-likelihood of the batch's rows.

        Add it to a loss as it is: the tables' gradients are sent during this call, so a later factor would miss them,
        and training refuses it.
        """
        rounded, update = self.weight.catalogue.for_exchange, None
        with torch.no_grad():
            rows, tables = batch.for_tables, (self.weight.for_training(), self.bias.for_training())
            arguments = self.owners.all_gather_rows(rounded(hidden.detach()), rows.size).to(hidden.dtype), *tables, rows
            if batch.sample is None:
                loss, gradient = self.ops.head(*arguments, self.likelihood, batch.scale)
            else:
                loss, gradient, update = sampled.head(self.ops, *arguments, batch.sample, self.likelihood, batch.scale)
            gradient = self.owners.reduce_scatter(rounded(gradient), meanwhile=update)
        learns = self.weight.sink is not None
        loss, error = loss.detach().requires_grad_(learns), self.scaling_error if learns else None
        return _KnownGradient.apply(hidden, loss, gradient, error)

    def top_k(self, hidden: Tensor, constraints: Constraints, k: int) -> Ranking:
        """For this worker's share of the rows, which is what `hidden` holds."""
        hidden = self.owners.all_gather_rows(hidden, constraints.size)
        bias = constraints.masked(self.bias.padded, self.bias.catalogue.held)
        return _merged(self.ops.top_k(hidden, self.weight.padded, bias, constraints.excluded, k), self.owners)
