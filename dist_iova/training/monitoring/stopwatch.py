"""Seconds by activity, on the device's own clock, without making the host wait at each step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch

_MARKS_AT_MOST = 4096


class Stopwatch:
    """Every moment belongs to the innermost running activity, and to `data` when there is none."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._activity = "data"
        self.restart()

    def restart(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._marks: list[tuple[Any, str]] = []
        self._mark(self._activity)

    @contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        outer = self._activity
        self._mark(activity)
        try:
            yield
        finally:
            self._mark(outer)
            if len(self._marks) > _MARKS_AT_MOST:
                self.read()

    def read(self) -> dict[str, float]:
        self._mark(self._activity)
        if self._on_gpu:
            self._marks[-1][0].synchronize()
        for (start, activity), (stop, _) in pairwise(self._marks):
            self._seconds[activity] += start.elapsed_time(stop) / 1000 if self._on_gpu else stop - start
        del self._marks[:-1]
        return dict(self._seconds)

    def _mark(self, activity: str) -> None:
        self._activity = activity
        moment: Any = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if self._on_gpu:
            moment.record()
        self._marks.append((moment, activity))
