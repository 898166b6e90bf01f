import numpy as np
import torch
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.noise import random_bits, row_state
from dist_iova.ops.cpu.numerics import Array, add_scaled, array, f32, kernel
from dist_iova.ops.noise import Dropout
from dist_iova.store.rows import Rows


@kernel
def _bag(
    weights: Array,
    items: Array,
    spans: Array,
    salt: int,
    step: int,
    threshold: int,
    gain: float,
    out: Array,
    first: int,
) -> None:
    for row in prange(len(spans)):
        user, start, stop = spans[row]
        state, value = row_state(salt, step, user), f32(gain / np.sqrt(stop - start))
        out[row] = 0
        for item in items[start:stop]:
            if np.uint64(item - first) < np.uint64(len(weights)) and random_bits(state, item) >= threshold:
                add_scaled(out[row], weights[item - first], value)


@kernel
def _bag_gradient(
    upstream: Array,
    items: Array,
    spans: Array,
    salt: int,
    step: int,
    threshold: int,
    gain: float,
    out: Array,
    first: int,
    threads: int,
) -> None:
    # Each thread owns a range of items and reads every entry: no atomics, and a fixed order of addition.
    for thread in prange(threads):
        low, high = len(out) * thread // threads, len(out) * (thread + 1) // threads
        out[low:high] = 0
        for row in range(len(spans)):
            user, start, stop = spans[row]
            state, value = row_state(salt, step, user), f32(gain / np.sqrt(stop - start))
            for item in items[start:stop]:
                if np.uint64(item - first - low) < np.uint64(high - low) and random_bits(state, item) >= threshold:
                    add_scaled(out[item - first], upstream[row], value)


def _input(rows: Rows, dropout: Dropout) -> tuple[object, ...]:
    stream = dropout.stream
    return array(rows.items), array(rows.spans), stream.salt, int(stream.step), dropout.threshold, dropout.gain


def bag(weights: Tensor, first: int, rows: Rows, dropout: Dropout) -> Tensor:
    out = torch.empty(rows.size, weights.shape[1])
    _bag(array(weights), *_input(rows, dropout), array(out), first)
    return out


def bag_gradient(tile: slice, rows: Rows, dropout: Dropout, upstream: Tensor) -> Tensor:
    out = torch.empty(tile.stop - tile.start, upstream.shape[1])
    _bag_gradient(array(upstream), *_input(rows, dropout), array(out), tile.start, torch.get_num_threads())
    return out
