import triton
import triton.language as tl
from torch import Tensor

from dist_iova.ops.interface import ADAM_EPSILON, Rule, Slot

_EPSILON = tl.constexpr(ADAM_EPSILON)
_BLOCK = 1024


@triton.jit
def _step(
    weights: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    rounded: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    gradient: tl.tensor,
    count: tl.tensor,
    schedule: tl.tensor,
    first_weight: tl.tensor,
    second_weight: tl.tensor,
    weight_decay: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < count
    direction = tl.load(gradient + at, mask, other=0.0).to(tl.float32)
    if rows is not None:
        row = tl.load(rows + at // width, mask, other=-1)
        at, mask = row * width + at % width, row >= 0  # a sample for a CUDA graph is padded with -1
    rate = tl.load(schedule).to(tl.float32)
    if first is not None:
        mean, square = tl.load(first + at, mask, other=0.0), tl.load(second + at, mask, other=0.0)
        mean += first_weight * (direction - mean)
        square += second_weight * (direction * direction - square)
        tl.store(first + at, mean, mask)
        tl.store(second + at, square, mask)
        first_scale = 1 / (1 - tl.load(schedule + 1)).to(tl.float32)
        second_scale = 1 / (1 - tl.load(schedule + 2)).to(tl.float32)
        direction = mean * first_scale / (tl.sqrt(square * second_scale) + _EPSILON)
    updated = tl.load(weights + at, mask, other=0.0) * (1 - rate * weight_decay) - rate * direction
    tl.store(weights + at, updated, mask)
    if rounded is not None:
        tl.store(rounded + at, updated, mask)


def step(slot: Slot, where: slice | Tensor, gradient: Tensor, rule: Rule) -> None:
    rows = None if isinstance(where, slice) else where
    tensors = (tensor if tensor is None or rows is not None else tensor[where] for tensor in slot)
    count, scalars = gradient.numel(), (1 - rule.beta1, 1 - rule.beta2, rule.weight_decay)
    _step[(triton.cdiv(count, _BLOCK),)](
        *tensors, rows, slot.weights.stride(0), gradient.contiguous(), count, rule.schedule, *scalars, BLOCK=_BLOCK
    )
