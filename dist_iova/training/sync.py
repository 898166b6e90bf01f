"""Every so often the workers stop to agree on what to do next. They count steps, because their clocks differ."""

import time
from typing import NamedTuple

import torch

from dist_iova.parallel.group import Group

SECONDS_APART = 1.0  # agreeing makes the host wait for the device, and the workers for each other


class Decision(NamedTuple):
    save: bool
    stop_signal: int


class WorkerSync:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._steps, self._steps_apart, self._last = 0, 1, time.perf_counter()

    def due_after_step(self) -> bool:
        self._steps += 1
        return self._steps >= self._steps_apart

    def agree(self, save: bool, stop_signal: int) -> Decision:
        """What any worker wants, all do."""
        now = time.perf_counter()
        apart = min(max(int(self._steps * SECONDS_APART / (now - self._last)), 1), 2 * self._steps_apart)
        wishes = torch.tensor([save, stop_signal, apart], device=self._group.device)
        anyone_saves, stop_signal, self._steps_apart = self._group.all_gather(wishes).amax(0).tolist()
        self._steps, self._last = 0, now
        return Decision(bool(anyone_saves or stop_signal), stop_signal)
