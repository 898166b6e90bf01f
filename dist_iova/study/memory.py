"""Frees one training's memory before the next begins."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

_WORTH_COLLECTING_SECONDS = 2.0  # a quicker training held little, and a collection takes about a tenth of this


@contextmanager
def freed_afterwards() -> Iterator[None]:
    """A model and its phases refer to each other, and the collector does not know how large their tensors are."""
    started = time.monotonic()
    try:
        yield
    finally:
        if time.monotonic() - started > _WORTH_COLLECTING_SECONDS:
            gc.collect()
