import numpy as np
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, array, exp_negative, f32, helper, kernel, load, store
from dist_iova.store.rows import Rows

_RUN = 512  # a product of this many factors of at most 2 fits a float64


@helper
def _maximum(logits: Array, bias: Array) -> f32:
    # Compared as sortable integers, because a float maximum that respects NaN does not vectorise.
    best = np.int32(-(2**31))
    for column in range(len(bias)):
        bits = f32(load(logits, column) + bias[column]).view(np.int32)
        best = max(best, np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF)))
    return np.int32(best ^ (best >> 31 & 0x7FFFFFFF)).view(f32)


@kernel
def _add_log_sum_exp(logits: Array, bias: Array, normaliser: Array) -> None:
    for row in prange(len(logits)):
        values = logits[row]
        peak, total = _maximum(values, bias), f32(0)
        for column in range(len(bias)):
            total += exp_negative(load(values, column) + bias[column] - peak)
        normaliser[row] = np.logaddexp(normaliser[row], peak + np.log(total))


@helper
def _sigmoid_run(logits: Array, bias: Array) -> float:
    """Overwrite logits with their sigmoids and return the sum of their softpluses, at the cost of one logarithm."""
    linear, factors = f32(0), 1.0
    for column in range(len(bias)):
        logit = load(logits, column) + bias[column]
        small = exp_negative(-abs(logit))
        linear += logit if logit > 0 else f32(0)
        factors *= 1.0 + small
        store(logits, column, (f32(1) if logit > 0 else small) / (f32(1) + small))
    return linear + np.log(factors)


@helper
def _dense_term(logits: Array, bias: Array, length: int, multinomial: bool, normaliser: f32) -> float:
    loss = 0.0
    if multinomial:
        for column in range(len(bias)):
            store(logits, column, f32(length) * exp_negative(load(logits, column) + bias[column] - normaliser))
    else:
        for start in range(0, len(bias), _RUN):
            loss += _sigmoid_run(logits[start : start + _RUN], bias[start : start + _RUN])
    return loss


@kernel
def _logits_to_gradient(
    logits: Array,
    bias: Array,
    first: int,
    items: Array,
    spans: Array,
    multinomial: bool,
    normaliser: Array,
    losses: Array,
) -> None:
    width = np.uint64(len(bias))
    for row in prange(len(logits)):
        values, targets = logits[row], items[spans[row, 1] : spans[row, 2]]
        shift, loss = normaliser[row] if multinomial else f32(0), 0.0
        for item in targets:
            if np.uint64(item - first) < width:
                loss -= load(values, item - first) + bias[item - first] - shift
        losses[row] += loss + _dense_term(values, bias, len(targets), multinomial, shift)
        for item in targets:
            if np.uint64(item - first) < width:
                store(values, item - first, load(values, item - first) - f32(1))


def add_log_sum_exp(logits: Tensor, bias: Tensor, normaliser: Tensor) -> None:
    _add_log_sum_exp(array(logits), array(bias), array(normaliser))


def logits_to_gradient(
    logits: Tensor, bias: Tensor, first: int, rows: Rows, normaliser: Tensor | None, losses: Tensor
) -> None:
    multinomial, shifts = normaliser is not None, losses[:0] if normaliser is None else normaliser
    targets = array(rows.items), array(rows.spans)
    _logits_to_gradient(array(logits), array(bias), first, *targets, multinomial, array(shifts), array(losses))
