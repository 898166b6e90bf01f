"""The Python interface. The command line is a thin layer over it.

Each function imports what it needs, so that preparing data loads no torch and training loads no DuckDB.
"""

from dist_iova.api.preparing import prepare
from dist_iova.api.serving import load, recommend
from dist_iova.api.training import evaluate, train

__all__ = ["evaluate", "load", "prepare", "recommend", "train"]
