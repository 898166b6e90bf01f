"""Fast, reproducible training of variational-autoencoder recommenders."""

from dist_iova.api import evaluate, load, prepare, recommend, train
from dist_iova.errors import DistIovaError, InputError

__all__ = ["DistIovaError", "InputError", "evaluate", "load", "prepare", "recommend", "train"]
