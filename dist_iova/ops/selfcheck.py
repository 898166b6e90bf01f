"""Runs every operation on a small, awkward batch, and compares it with the plain definition."""

from collections.abc import Iterator
from typing import get_args

import torch
from torch import Tensor

from dist_iova.config import Likelihood
from dist_iova.errors import DistIovaError
from dist_iova.ops.interface import Mixture, Ops, Rule, Sink, Slot, Wide
from dist_iova.ops.layers import aligned
from dist_iova.ops.noise import Dropout, Stream
from dist_iova.ops.plain import PlainOps
from dist_iova.store.rows import Rows

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
"""On ‖fast − plain‖ / ‖plain‖, by the type that the head's weights are read in."""


def check_against_plain(
    ops: Ops, device: torch.device, lengths: tuple[int, ...] = (3, 0, 1, 700, 65), items: int = 2501, width: int = 80
) -> None:
    """Triton compiles a kernel apart for sizes that 16 divides, so the width is one such, as the models' are."""
    for dtype, tolerance in TOLERANCE.items():
        case = device, lengths, items, width, dtype
        for (name, found), (_, wanted) in zip(_results(ops, *case), _results(PlainOps(), *case), strict=True):
            found, wanted = (tensor.double().nan_to_num(torch.nan, neginf=0) for tensor in (found, wanted))
            error = float((found - wanted).norm() / wanted.norm().clamp(min=1e-3))
            if not error <= (0 if name.startswith("exact") else tolerance):
                raise DistIovaError(
                    f"The kernels differ from their plain definition on {device}: {name} ({dtype}) is off by "
                    f"{error:.1e}. Please report this; train.kernels=plain trains without them."
                )


def _results(
    ops: Ops, device: torch.device, lengths: tuple[int, ...], items: int, width: int, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def into(target: Tensor) -> Sink:
        return lambda where, gradient: target.__setitem__(where, gradient)

    stops = torch.tensor(lengths).cumsum(0)
    spans = torch.stack([torch.arange(len(lengths)) * 7 + 2**31, stops - torch.tensor(lengths), stops], 1)
    indices = torch.cat([torch.randperm(items, generator=generator)[:length] for length in lengths])
    rows = Rows(indices.int().to(device), spans.to(device))
    padded = aligned(items)
    hidden, weights, bias = normal(rows.size, width), normal(padded, width) * 3 / width**0.5, normal(padded) - 2
    bias[items:] = -torch.inf
    dropout = Dropout(0.3, Stream.named(1, "check", torch.tensor(5, device=device)))

    for likelihood in get_args(Likelihood):
        d_weights, d_bias = torch.full_like(weights, torch.nan), torch.full_like(bias, torch.nan)
        tables = Wide(weights.to(dtype), into(d_weights)), Wide(bias, into(d_bias))
        results = *ops.head(hidden, *tables, rows, likelihood, 0.25), d_weights, d_bias
        for name, result in zip(("loss", "hidden gradient", "weight gradient", "bias gradient"), results, strict=True):
            yield f"{likelihood} {name}", result

    rule = Rule(torch.tensor([0.1, 0.9**3, 0.999**3], dtype=torch.float64, device=device), 0.9, 0.999, 0.5)
    for first, second in ((normal(padded, width), normal(padded, width).square() + 0.1), (None, None)):
        slot = Slot(weights.clone(), first, second, None if dtype == torch.float32 else weights.to(dtype))
        ops.step(slot, slice(16, padded), normal(padded - 16, width).to(dtype), rule)
        ops.step(slot, torch.tensor([1, padded - 1, 17], device=device), normal(3, width), rule)
        yield from ((f"optimiser {name}", tensor) for name, tensor in slot._asdict().items() if tensor is not None)

    if dtype != torch.float32:
        return
    yield "exact noise", ops.uniform(dropout.stream, rows.users, width)
    yield "bag", ops.bag(weights, rows, dropout)
    d_weights = torch.full_like(weights, torch.nan)
    ops.bag_backward(padded, rows, dropout, hidden, into(d_weights))
    yield "bag gradient", d_weights
    logits = normal(rows.size, padded)
    yield "softplus", ops.softplus_to_gradient(logits, bias)
    yield "softplus gradient", logits
    row, item = rows.entries()
    yield "pair scores", ops.pair_scores(hidden, weights, row, item)
    yield "pair sums", ops.pair_sums(slice(7, items - 3), item, hidden, row, normal(len(row)))
    valued = rows._replace(values=normal(len(rows.items)))
    yield "row sums", ops.row_sums(weights, valued)
    yield "row grams", ops.row_grams(weights, rows, hidden)
    for left in (valued, rows):
        yield "sparse product", ops.sparse_product(left, left.transposed(items), rows.size)
    chosen = torch.rand(items, padded, generator=generator) < 8 / padded
    by_source = Rows.of_lengths(
        chosen.nonzero()[:, 1].int().to(device), chosen.sum(1).to(device), normal(int(chosen.sum()))
    )
    for power in (0.5, 1.0, 0.7):
        mixture = Mixture(hidden, weights, bias, power, normal().sigmoid(), rows, by_source)
        yield "mixed top-k", ops.mixed_top_k(mixture, bias.clamp(max=-1), rows, 10).scores
    yield "exact best of", ops.best_of(normal(rows.size, padded).round(), bias.round(), rows, 30).items
    # Small whole numbers make every score exact, and ties common.
    ranking = ops.top_k(hidden.round(), (weights * width**0.5 / 3).round(), bias.round(), rows, 100)
    yield "exact top-k items", ranking.items
    yield "exact top-k scores", ranking.scores
