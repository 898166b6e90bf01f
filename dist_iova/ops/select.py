"""Chooses the operations for a device, and checks them there before they are trusted."""

import importlib
import importlib.util
import os
from functools import cache
from types import ModuleType

import torch

from dist_iova.errors import InputError
from dist_iova.ops.fast import FastOps
from dist_iova.ops.interface import Ops
from dist_iova.ops.layers import Catalogue
from dist_iova.ops.plain import PlainOps
from dist_iova.ops.precision import tensor_cores
from dist_iova.ops.selfcheck import check_against_plain
from dist_iova.parallel.group import Group
from dist_iova.store.manifest import StoreSummary

_PACKAGES = {"numba": "dist_iova.ops.cpu", "triton": "dist_iova.ops.gpu"}


def choose_kernels(wanted: str, device_type: str) -> str:
    native = "triton" if device_type == "cuda" else "numba"
    kernels = native if wanted == "auto" else wanted
    interpreted = kernels == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if kernels not in (native, "plain") and not interpreted:
        raise InputError(f"Setting train.kernels is {kernels!r}, which does not run on {device_type}. Use {native}.")
    if kernels == "triton" and importlib.util.find_spec("triton") is None:
        raise InputError("The GPU kernels need Triton, which is not installed. Install it, or choose the cpu device.")
    return kernels


def load_ops(
    kernels: str, device: torch.device, owners: Group | None = None, first: int = 0, *, check: bool = False
) -> Ops:
    """On a GPU, or with `check`, the kernels are first compared with their plain definition."""
    if kernels == "plain":
        return PlainOps()
    package = importlib.import_module(_PACKAGES[kernels])
    if check or device.type == "cuda":
        require_agreement(package, device)
    return FastOps(package, owners, first)


@cache
def require_agreement(kernels: ModuleType, device: torch.device) -> None:
    with tensor_cores(False):
        check_against_plain(FastOps(kernels), device)


def open_catalogue(summary: StoreSummary, kernels: str, precision: str, owners: Group) -> Catalogue:
    ops = load_ops(kernels, owners.device, owners, owners.slice_of(summary.items).start)
    return Catalogue.of(summary, ops, owners, precision)
