"""The narrow layers between the bag and the head."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

from dist_iova.ops.layers import Catalogue


class Dense(nn.Linear):
    def __init__(self, catalogue: Catalogue, fan_in: int, fan_out: int) -> None:
        super().__init__(fan_in, fan_out)
        self.ops = catalogue.ops

    def reset_parameters(self) -> None:
        """Left to `Model.initialise`, so that building a model draws nothing from torch's global generator."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.ops.linear(inputs, self.weight, self.bias)


def tanh_layers(catalogue: Catalogue, widths: Sequence[int], *, tanh_first: bool = False) -> nn.Sequential:
    """An affine layer between each pair of widths, with a tanh after it, or before it."""
    layers = nn.Sequential()
    for fan_in, fan_out in pairwise(widths):
        dense = Dense(catalogue, fan_in, fan_out)
        layers.extend([nn.Tanh(), dense] if tanh_first else [dense, nn.Tanh()])
    return layers


class Gaussian(NamedTuple):
    mean: Tensor
    log_variance: Tensor
    deviation: Tensor

    @classmethod
    def from_halves(cls, parameters: Tensor) -> "Gaussian":
        mean, log_variance = parameters.chunk(2, 1)
        log_variance = log_variance.clamp(max=20)  # keeps the variance finite
        return cls(mean, log_variance, (0.5 * log_variance).exp())

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean.addcmul(self.deviation, noise)

    def kl_to_standard(self) -> Tensor:
        return 0.5 * (self.deviation.square() + self.mean.square() - 1 - self.log_variance).sum(1)
