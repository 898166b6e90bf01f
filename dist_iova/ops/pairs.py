"""Products over lists of (row, item) pairs, under autograd, for models that fit neither the bag nor the head."""

from typing import Any

import torch
from torch import Tensor

from dist_iova.ops.interface import Ops


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ops: Ops, height: int, line: Tensor, source: Tensor, source_line: Tensor, factor: Tensor
    ) -> Tensor:
        ctx.ops = ops
        ctx.save_for_backward(line, source, source_line, factor)
        return ops.pair_sums(slice(0, height), line, source, source_line, factor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        line, source, source_line, factor = ctx.saved_tensors
        d_source = ctx.ops.pair_sums(slice(0, len(source)), source_line, upstream, line, factor)
        d_factor = ctx.ops.pair_scores(upstream, source, line, source_line) if ctx.needs_input_grad[5] else None
        return None, None, None, d_source, None, d_factor


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: Ops, left: Tensor, right: Tensor, row: Tensor, item: Tensor) -> Tensor:
        ctx.ops = ops
        ctx.save_for_backward(left, right, row, item)
        return ops.pair_scores(left, right, row, item)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        left, right, row, item = ctx.saved_tensors
        d_left = ctx.ops.pair_sums(slice(0, len(left)), row, right, item, upstream)
        return None, d_left, ctx.ops.pair_sums(slice(0, len(right)), item, left, row, upstream), None, None


def weighted_sums(ops: Ops, height: int, line: Tensor, source: Tensor, source_line: Tensor, factor: Tensor) -> Tensor:
    """`height` rows, to which each pair adds `factor * source[source_line]` at row `line`."""
    return _Sums.apply(ops, height, line, source.contiguous(), source_line, factor)


def pair_products(ops: Ops, left: Tensor, right: Tensor, row: Tensor, item: Tensor) -> Tensor:
    """`left[row] · right[item]`, with neither side ever gathered."""
    return _Products.apply(ops, left.contiguous(), right.contiguous(), row, item)


def gathered(ops: Ops, source: Tensor, lines: Tensor) -> Tensor:
    """`source[lines]`, summed over a row of `lines` if it has rows. torch would add up its gradient on one thread."""
    order = torch.arange(len(lines), device=lines.device).repeat_interleave(lines.shape[1:].numel())
    return weighted_sums(ops, len(lines), order, source, lines.flatten(), source.new_ones(len(order)))


def squared_lengths(vectors: Tensor, chosen: Tensor) -> Tensor:
    """Their sum over `vectors[chosen]`, which is not gathered."""
    return vectors.square().sum(1) @ chosen.bincount(minlength=len(vectors)).float()
