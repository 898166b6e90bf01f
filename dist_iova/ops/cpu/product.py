import platform
from typing import Any

import torch
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, array, kernel

# torch's own float32 product goes to MKL, which runs at half of oneDNN's rate on AMD processors.
_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_STRIP = 16


@kernel
def _transpose(source: Array, out: Array) -> None:
    whole = source.shape[1] // _STRIP
    for strip in prange(whole):
        for row in range(source.shape[0]):
            for offset in range(_STRIP):
                out[strip * _STRIP + offset, row] = source[row, strip * _STRIP + offset]
    for column in range(whole * _STRIP, source.shape[1]):
        for row in range(source.shape[0]):
            out[column, row] = source[row, column]


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if not _ONEDNN or left.dtype != torch.float32 or min(*left.shape[1:], *right.shape) <= 1 or not len(left):
        return torch.mm(left, right.T, out=out)
    if not left.is_contiguous():
        # oneDNN wants it row by row, and torch's transposing copy would take as long as the product.
        source, left = left.T.contiguous(), torch.empty(left.shape)
        _transpose(array(source), array(left))
    if not right.T.is_contiguous():
        right = right.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return result if out is None else out.copy_(result)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight).add_(bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(upstream, weight.T) if needed[0] else None,
            product(upstream.T, inputs.T) if needed[1] else None,
            upstream.sum(0) if needed[2] else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _Linear.apply(inputs.contiguous(), weight, bias)
