"""Turns a tile of logits into the default model's scores, while it is in cache."""

import numpy as np
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, array, exp_negative, f32, helper, kernel
from dist_iova.ops.cpu.sparse import value_at
from dist_iova.ops.interface import Mixture


@helper
def _sigmoid(logit: f32) -> f32:
    small = exp_negative(-abs(logit))
    return (f32(1) if logit > 0 else small) / (f32(1) + small)


@helper
def _dense_term(logits: Array, bias: Array, power: f32, share: f32) -> None:
    # The two usual powers have loops of their own, because a call to pow does not vectorise.
    if power == 1:
        for column in range(len(bias)):
            logits[column] = share * _sigmoid(logits[column] + bias[column])
    elif power == 0.5:
        for column in range(len(bias)):
            logits[column] = share * np.sqrt(_sigmoid(logits[column] + bias[column]))
    else:
        for column in range(len(bias)):
            logits[column] = share * _sigmoid(logits[column] + bias[column]) ** power


@kernel
def _mix(
    logits: Array,
    bias: Array,
    power: f32,
    share: f32,
    first: int,
    items: Array,
    spans: Array,
    values: Array | None,
    targets: Array,
    by_source: Array,
    weights: Array,
) -> None:
    for row in prange(len(logits)):
        scores = logits[row]
        _dense_term(scores, bias, power, share)
        for place in range(spans[row, 1], spans[row, 2]):
            factor = (f32(1) - share) * value_at(values, place)
            start, stop = by_source[items[place], 1], by_source[items[place], 2]
            at = start + np.searchsorted(targets[start:stop], first)
            while at < stop and targets[np.uint64(at)] < first + len(bias):
                scores[np.uint64(targets[np.uint64(at)] - first)] += factor * weights[np.uint64(at)]
                at += 1


def mix(logits: Tensor, tile: slice, mixture: Mixture) -> None:
    scalars = f32(mixture.power), f32(mixture.share), tile.start
    sparse = map(array, (*mixture.history[:3], *mixture.by_source[:3]))
    _mix(array(logits), array(mixture.bias[tile]), *scalars, *sparse)
