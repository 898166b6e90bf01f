"""The narrow layers between the bag and the head."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from dist_iova.ops.batch import Batch
from dist_iova.ops.layers import Catalogue


class Dense(nn.Linear):
    def __init__(self, catalogue: Catalogue, fan_in: int, fan_out: int, *, bias: bool = True) -> None:
        super().__init__(fan_in, fan_out, bias)
        self.ops = catalogue.ops

    def reset_parameters(self) -> None:
        """Left to `Model.initialise`."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.ops.linear(inputs, self.weight, inputs.new_zeros(()) if self.bias is None else self.bias)


class Gate(nn.Module):
    """In place of a tanh, after a layer of twice the width: its first half times the sigmoid of its second."""

    def forward(self, inputs: Tensor) -> Tensor:
        values, gates = inputs.chunk(2, 1)
        return values * gates.sigmoid()


def hidden_layers(catalogue: Catalogue, widths: Sequence[int], *, gated: bool = False) -> nn.Sequential:
    """An affine layer between each pair of widths, with a tanh or a gate after it."""
    layers = nn.Sequential()
    for fan_in, fan_out in pairwise(widths):
        layers.extend([Dense(catalogue, fan_in, fan_out * (1 + gated)), Gate() if gated else nn.Tanh()])
    return layers


def after_bag(
    catalogue: Catalogue, hidden: Sequence[int], out: int, *, gated: bool = False
) -> tuple[int, nn.Sequential]:
    """A bag's width, and the layers that lead from it through the `hidden` widths to `out` affine outputs."""
    if not hidden:
        return out, nn.Sequential()
    rest = *hidden_layers(catalogue, hidden, gated=gated), Dense(catalogue, hidden[-1], out)
    return hidden[0] * (1 + gated), nn.Sequential(Gate() if gated else nn.Tanh(), *rest)


class Residual(nn.Module):
    """RecVAE's layers after a bag: each is normalised, and sees the sum of all before it."""

    def __init__(self, catalogue: Catalogue, width: int, depth: int, out: int, epsilon: float = 0.1) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Dense(catalogue, width, width) for _ in range(depth - 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width, epsilon) for _ in range(depth))
        self.out = Dense(catalogue, width, out)

    def forward(self, bagged: Tensor) -> Tensor:
        first, *norms = self.norms
        hidden = total = first(F.silu(bagged))
        for layer, norm in zip(self.layers, norms, strict=True):
            hidden = norm(F.silu(layer(hidden) + total))
            total = total + hidden
        return self.out(hidden)


def warmed(term: Tensor, batch: Batch, epochs: float) -> Tensor:
    """`term` under a weight that rises from 0 to 1 over so many epochs."""
    return term * (batch.epochs / epochs).clamp(max=1).float() if epochs else term


class Gaussian(NamedTuple):
    mean: Tensor
    log_variance: Tensor
    deviation: Tensor

    @classmethod
    def from_halves(cls, parameters: Tensor) -> "Gaussian":
        mean, log_variance = parameters.chunk(2, 1)
        log_variance = log_variance.clamp(-40, 20)  # keeps the variance and its inverse finite
        return cls(mean, log_variance, (0.5 * log_variance).exp())

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean.addcmul(self.deviation, noise)

    def kl_to_standard(self) -> Tensor:
        return 0.5 * (self.deviation.square() + self.mean.square() - 1 - self.log_variance).sum(1)

    def kl_to(self, other: "Gaussian") -> Tensor:
        ratio = self.log_variance - other.log_variance
        return 0.5 * (ratio.exp() + ((self.mean - other.mean) / other.deviation).square() - 1 - ratio).sum(1)

    def log_densities(self, z: Tensor) -> Tensor:
        """Of each coordinate."""
        return -0.5 * (((z - self.mean) / self.deviation).square() + self.log_variance + math.log(2 * math.pi))
