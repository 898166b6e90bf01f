"""Compilation options and scalar helpers shared by the CPU kernels."""

import logging
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event
from numba.extending import overload
from numpy.typing import NDArray
from torch import Tensor

log = logging.getLogger(__name__)

Array = NDArray[Any]
f32 = np.float32


def _can_cache() -> bool:
    """Whether Numba finds a folder to write to: NUMBA_CACHE_DIR, the package's, or one in the user's home."""
    try:
        numba.njit(cache=True)(_can_cache)
    except RuntimeError:
        return False
    return True


class _CompilationNotice(event.Listener):
    """Says once why nothing seems to happen. Loading from the cache is no event."""

    said = False

    def on_start(self, compilation: event.Event) -> None:
        if not self.said and compilation.data["dispatcher"].py_func.__module__.startswith(__package__):
            self.said = True
            later = "Later runs reuse them" if _CACHE else "To keep them, set NUMBA_CACHE_DIR to a writable folder"
            log.info("Compiling the CPU kernels, which can take half a minute. %s.", later)

    def on_end(self, compilation: event.Event) -> None:
        pass


_CACHE = _can_cache()
event.register("numba:compile", _CompilationNotice())

# Sums may be reordered, so that they vectorise. Infinities and NaNs keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "arcp"}, "error_model": "numpy", "cache": _CACHE}
kernel = numba.njit(parallel=True, nogil=True, **_OPTIONS)
helper = numba.njit(forceinline=True, **_OPTIONS)


def array(tensor: Tensor | None) -> Array | None:
    """The tensor's memory as NumPy sees it. NumPy has no bf16, so that comes as uint16."""
    if tensor is None:
        return None
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def load(values: Array, at: int) -> Any:
    """`values[at]` as float32, from float32 or bf16."""


def store(values: Array, at: int | np.uint64, value: Any) -> None:
    """Set `values[at]`, rounding to the nearest even bf16 if that is what it holds."""


@overload(load, jit_options={"forceinline": True})
def _load(values: Array, at: int) -> Callable[..., Any]:
    def exact(values: Array, at: int) -> Any:
        return values[at]

    def widened(values: Array, at: int) -> Any:
        return np.uint32(np.uint32(values[at]) << np.uint32(16)).view(f32)

    return widened if values.dtype == numba.uint16 else exact


@overload(store, jit_options={"forceinline": True})
def _store(values: Array, at: int, value: Any) -> Callable[..., None]:
    def exact(values: Array, at: int, value: Any) -> None:
        values[at] = value

    def rounded(values: Array, at: int, value: Any) -> None:
        bits = f32(value).view(np.uint32)
        values[at] = np.uint32(bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)

    return rounded if values.dtype == numba.uint16 else exact


@helper
def add_scaled(target: Array, source: Array, factor: f32) -> None:
    for column in range(len(target)):
        target[column] += factor * source[column]


@numba.njit(forceinline=True, fastmath={"contract"}, cache=_CACHE)
def exp_negative(x: Any) -> Any:
    """eˣ for x ≤ 0 to float32 accuracy, as arithmetic that vectorises (a call to libm does not).

    Below -60 it gives exactly 0, which keeps slow denormals out of the products.
    """
    shifted = f32(x * f32(1.4426950408889634) + f32(1.5 * 2**23))  # its low bits are now round(x / ln 2)
    power = shifted - f32(1.5 * 2**23)
    r = x - power * f32(0.693359375) + power * f32(2.12194440e-4)
    series = f32(1 / 120) + r * f32(1 / 720)
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * series))))
    two_to_power = np.int32((shifted.view(np.int32) + np.int32(127)) << np.int32(23)).view(f32)
    return f32(0) if x < f32(-60) else series * two_to_power
