import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_iova.ops import noise

_GOLDEN = tl.constexpr(noise.GOLDEN)
_FIRST_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(noise.SECOND_MULTIPLIER)
_BITS = tl.constexpr(noise.BITS)


@triton.jit
def _absorb(state: tl.tensor, value: tl.tensor) -> tl.tensor:
    x = state.to(tl.uint64) + value.to(tl.uint64) * _GOLDEN
    x = (x ^ (x >> 30)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 27)) * _SECOND_MULTIPLIER
    return x ^ (x >> 31)


@triton.jit
def row_state(salt: tl.tensor, step: tl.tensor, key: tl.tensor) -> tl.tensor:
    return _absorb(_absorb(salt, tl.load(step)), key)


@triton.jit
def random_bits(state: tl.tensor, column: tl.tensor) -> tl.tensor:
    return (_absorb(state, column) >> (64 - _BITS)).to(tl.int32)


@triton.jit(do_not_specialize=["salt"])
def _uniform(
    salt: tl.tensor,
    step: tl.tensor,
    keys: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = random_bits(row_state(salt, step, tl.load(keys + row * stride)), columns)
    tl.store(out + row * width + columns, (2 * bits + 1 - 2**_BITS).to(tl.float32) * (1 / 2**_BITS), columns < width)


def uniform(stream: noise.Stream, keys: Tensor, width: int) -> Tensor:
    out = torch.empty(len(keys), width, device=keys.device)
    _uniform[len(keys), triton.cdiv(width, 256)](*stream, keys, keys.stride(0), out, width, BLOCK=256)
    return out
