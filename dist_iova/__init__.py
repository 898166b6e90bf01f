"""Fast, reproducible training of variational-autoencoder recommenders."""

from dist_iova.api import asgi_app, evaluate, export, fetch, load, prepare, recommend, serve, similar, train
from dist_iova.errors import DistIovaError, InputError
from dist_iova.publishing.interface import nightly, rollback
from dist_iova.reporting.api import report
from dist_iova.study.api import compare, tune

__all__ = [
    "DistIovaError",
    "InputError",
    "asgi_app",
    "compare",
    "evaluate",
    "export",
    "fetch",
    "load",
    "nightly",
    "prepare",
    "recommend",
    "report",
    "rollback",
    "serve",
    "similar",
    "train",
    "tune",
]
