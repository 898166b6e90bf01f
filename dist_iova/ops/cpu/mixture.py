"""Turns products with the head into the default model's scores, while they are in cache."""

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, array, exp_negative, f32, helper, kernel
from dist_iova.ops.cpu.sparse import value_at
from dist_iova.ops.interface import BlendTerms, Mixture


@helper
def _sigmoid(logit: f32) -> f32:
    small = exp_negative(-abs(logit))
    return (f32(1) if logit > 0 else small) / (f32(1) + small)


@helper
def _dense_term(logits: Array, bias: Array, power: f32, share: f32) -> None:
    # A call to pow does not vectorise, and the two usual powers need no logarithm.
    if power == 1:
        for column in range(len(bias)):
            logits[column] = share * _sigmoid(logits[column] + bias[column])
    elif power == 0.5:
        for column in range(len(bias)):
            logits[column] = share * np.sqrt(_sigmoid(logits[column] + bias[column]))
    else:
        for column in range(len(bias)):
            logit = logits[column] + bias[column]
            log_sigmoid = min(logit, f32(0)) - _log1p_positive(exp_negative(-abs(logit)))
            logits[column] = share * exp_negative(power * log_sigmoid)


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


@helper
def _log1p_positive(value: f32) -> f32:
    """log(1 + max(value, 0)), as arithmetic that vectorises."""
    bits = f32(f32(1) + max(value, f32(0))).view(np.int32)
    power = np.int32(np.int32(bits - np.int32(0x3F3504F3)) >> np.int32(23))  # which leaves √½ to √2
    mantissa = np.int32(bits - np.int32(power << np.int32(23))).view(f32)
    ratio = (mantissa - f32(1)) / (mantissa + f32(1))
    square = ratio * ratio
    series = f32(2) + square * (f32(2 / 3) + square * (f32(2 / 5) + square * f32(2 / 7)))
    return f32(power) * f32(0.6931471805599453) + ratio * series


@helper
def _add_row(totals: Array, layer: tuple[Array, Array, Array], source: int, factor: f32) -> None:
    targets, spans, weights = layer
    for at in range(np.uint64(spans[source, 1]), np.uint64(spans[source, 2])):
        totals[np.uint32(targets[at])] += factor * weights[at]


@helper
def _blend_row(scores: Array, totals: Array, factors: Array, of_items: Array) -> None:
    scale, link_scale, first, second, third = factors[0], factors[1], factors[2], factors[3], factors[4]
    one, two, three = of_items[0], of_items[1], of_items[2]
    for column in range(len(scores)):
        trend = first * one[column] + second * two[column] + third * three[column]
        scores[column] = scale * scores[column] + link_scale * _log1p_positive(totals[column]) + trend
        totals[column] = 0


@kernel
def _blend(
    scores: Array,
    factors: Array,
    of_items: Array,
    history: tuple[Array, ...],
    one: tuple[Array, Array, Array],
    other: tuple[Array, Array, Array],
    lanes: int,
    linked: Array,
) -> None:
    items, spans, into_one, into_other, columns = history
    for lane in prange(lanes):
        totals = np.zeros(scores.shape[1], f32)
        for row in range(lane, len(scores), lanes):
            for place in range(spans[row, 1], spans[row, 2]):
                _add_row(totals, one, items[place], into_one[place])
                _add_row(totals, other, items[place], into_other[place])
            for place in range(spans[row, 1], spans[row, 2]):
                linked[place] = _log1p_positive(totals[columns[place]])
            _blend_row(scores[row], totals, factors[row], of_items)


def blend(scores: Tensor, terms: BlendTerms) -> Tensor:
    linked, factors = torch.empty(len(terms.columns)), torch.cat(terms[:3], 1)
    history = tuple(map(array, (*terms.histories[0][:3], terms.histories[1].values, terms.columns)))
    layers = (tuple(map(array, layer[:3])) for layer in terms.by_source)
    _blend(*map(array, (scores, factors, terms.of_items)), history, *layers, numba.get_num_threads(), array(linked))
    return linked
