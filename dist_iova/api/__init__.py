"""The Python interface. The command line is a thin layer over it.

Each function imports what it needs, so that preparing data loads no torch and training loads no DuckDB.
"""

from dist_iova.api.preparing import fetch, prepare
from dist_iova.api.serving import asgi_app, export, load, recommend, serve, similar
from dist_iova.api.training import evaluate, train

__all__ = ["asgi_app", "evaluate", "export", "fetch", "load", "prepare", "recommend", "serve", "similar", "train"]
