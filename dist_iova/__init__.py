"""Fast, reproducible training of variational-autoencoder recommenders."""

from dist_iova.api import evaluate, export, fetch, load, prepare, recommend, similar, train
from dist_iova.errors import DistIovaError, InputError
from dist_iova.study.interface import compare, report, tune

__all__ = [
    "DistIovaError",
    "InputError",
    "compare",
    "evaluate",
    "export",
    "fetch",
    "load",
    "prepare",
    "recommend",
    "report",
    "similar",
    "train",
    "tune",
]
