import numpy as np
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, array, f32, helper, kernel, load, store
from dist_iova.ops.interface import ADAM_EPSILON, Rule, Slot

_CHUNK = 4096
# The moments of an untouched row decay for ever; as denormals they would slow every later step.
_NEGLIGIBLE = 1e-30


@helper
def _update(
    weights: Array,
    first: Array | None,
    second: Array | None,
    rounded: Array | None,
    start: int,
    gradient: Array,
    rule: tuple,
) -> None:
    shrink, rate, first_weight, second_weight, second_scale = rule
    for column in range(len(gradient)):
        at = np.uint64(start + column)
        direction = load(gradient, column)
        if first is not None and second is not None:
            mean = first[at] + first_weight * (direction - first[at])
            square = second[at] + second_weight * (direction * direction - second[at])
            first[at] = f32(0) if abs(mean) < f32(_NEGLIGIBLE) else mean
            second[at] = f32(0) if square < f32(_NEGLIGIBLE) else square
            direction = mean / (np.sqrt(square) * second_scale + f32(ADAM_EPSILON))
        weight = weights[at] * shrink - rate * direction
        weights[at] = weight
        if rounded is not None:
            store(rounded, at, weight)


@kernel
def _step(
    weights: Array,
    first: Array | None,
    second: Array | None,
    rounded: Array | None,
    starts: Array,
    width: int,
    gradient: Array,
    rule: tuple,
) -> None:
    for chunk in prange(len(starts)):
        _update(weights, first, second, rounded, starts[chunk], gradient[chunk * width : (chunk + 1) * width], rule)


def step(slot: Slot, where: slice | Tensor, gradient: Tensor, rule: Rule) -> None:
    width = slot.weights.stride(0)
    if isinstance(where, slice):
        starts, width = np.arange(where.start * width, where.stop * width, _CHUNK), _CHUNK
    else:
        starts = where.numpy() * width
    rate, first_power, second_power = rule.schedule.tolist()
    shrink = 1 - rate * rule.weight_decay
    if slot.first_moment is not None:
        rate /= 1 - first_power
    scalars = shrink, rate, 1 - rule.beta1, 1 - rule.beta2, (1 - second_power) ** -0.5
    flat = (None if tensor is None else array(tensor.view(-1)) for tensor in slot)
    _step(*flat, starts, width, array(gradient.reshape(-1)), tuple(map(f32, scalars)))
