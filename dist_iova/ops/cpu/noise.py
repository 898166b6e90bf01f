import numpy as np
import torch
from numba import prange
from torch import Tensor

from dist_iova.ops.cpu.numerics import Array, array, f32, helper, kernel
from dist_iova.ops.noise import BITS, FIRST_MULTIPLIER, GOLDEN, SECOND_MULTIPLIER, Stream

u64 = np.uint64


@helper
def _absorb(state: u64, value: int) -> u64:
    x = u64(state) + u64(value) * u64(GOLDEN)
    x = (x ^ x >> u64(30)) * u64(FIRST_MULTIPLIER)
    x = (x ^ x >> u64(27)) * u64(SECOND_MULTIPLIER)
    return x ^ x >> u64(31)


@helper
def row_state(salt: int, step: int, key: int) -> u64:
    return _absorb(_absorb(salt, step), key)


@helper
def random_bits(state: u64, column: int) -> np.int32:
    return np.int32(_absorb(state, column) >> u64(64 - BITS))


@kernel
def _uniform(salt: int, step: int, keys: Array, out: Array) -> None:
    for row in prange(len(keys)):
        state, values = row_state(salt, step, keys[row]), out[row]
        for column in range(len(values)):
            values[column] = f32(2 * random_bits(state, column) + 1 - 2**BITS) * f32(2.0**-BITS)


def uniform(stream: Stream, keys: Tensor, width: int) -> Tensor:
    out = torch.empty(len(keys), width)
    _uniform(stream.salt, int(stream.step), array(keys.contiguous()), array(out))
    return out
