"""Describes this machine, and measures its peak rates and a function's time and memory on it."""

import gc
import multiprocessing
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from dist_iova.ops.interface import Ops
from dist_iova.parallel import memory


def describe(device_name: str) -> str:
    processors = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*:\s*(.+)", processors.read_text()) if processors.exists() else None
    processor = f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"
    return f"{processor if device_name == 'cpu' else f'{device_name} with {processor}'}, torch {torch.__version__}"


def seconds(work: Callable[[], object], device: torch.device, at_least: float) -> float:
    """Return the least time that `work` took, when repeated for `at_least` seconds."""
    times: list[float] = []
    while sum(times) < at_least:
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def flops_per_second(ops: Ops, device: torch.device, precision: str) -> float:
    side = 8192 if device.type == "cuda" else 1024
    square = torch.randn(side, side, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    return 2 * side**3 / seconds(lambda: ops.product(square, square.T), device, 0.5)


def bytes_per_second(device: torch.device) -> float:
    """Return the memory bandwidth, read plus written, of updating an array too large for any cache."""
    values = torch.ones(1 << (28 if device.type == "cuda" else 25), device=device)
    return 2 * values.nbytes / seconds(values.neg_, device, 0.5)


def with_peak_memory(device: torch.device, work: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """Return `work`'s results with `peak_memory_gib`: of the GPU's tensors, or resident in a process of its own."""
    if device.type == "cuda":
        gc.collect()
        torch.compiler.reset()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return {**work(*arguments), "peak_memory_gib": memory.peak(device) / memory.GIB}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        results = pool.submit(work, *arguments).result()
        return {**results, "peak_memory_gib": pool.submit(memory.peak, device).result() / memory.GIB}
