"""Compiles every launch of the self-check for sm_90, with no GPU, and prints the kernels' names."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from dist_iova.ops import gpu, selfcheck
from dist_iova.ops.fast import FastOps

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
run = JITFunction.run


def compile_only(kernel, *args, warmup, **kwargs):
    assert run(kernel, *args, warmup=True, **kwargs).asm["cubin"]
    print(kernel.__name__)


JITFunction.run = compile_only
for dtype in selfcheck.TOLERANCE:
    for items, width in ((2501, 72), (19, 1)):
        list(selfcheck._results(FastOps(gpu), torch.device("cpu"), (3, 0, 9), items, width, dtype))
