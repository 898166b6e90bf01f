"""What the loop asks of a way of fitting."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from torch import Tensor

from dist_iova.errors import DivergedError
from dist_iova.parallel.group import Group
from dist_iova.runs.notes import Counters
from dist_iova.training.monitoring.stopwatch import Stopwatch

COMMUNICATION = "communication"


class Fitter(ABC):
    def __init__(self, group: Group, activities: list[str]) -> None:
        self.group, self.activities, self.watch = group, activities, Stopwatch(group.device)
        self.steps, self.bytes_sent = 0, 0.0
        self.on_solving: Callable[[float], None] = lambda part: None  # told how much of a closed form is done

    @abstractmethod
    def epoch(self, number: int, batches_done: int) -> Iterator[float]:
        """Take the remaining steps of epoch `number`, and yield after each the part of the epoch that is done."""

    @abstractmethod
    def metrics(self, *, reset: bool) -> dict[str, float]:
        """Since the last reset, the same on every worker. Stops the run if one is not finite."""

    def optimizer_state(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Views of it by name: what is narrow, and what has a row for each item held."""
        return {}, {}

    def counters(self) -> Counters:
        """All that a checkpoint needs beside the tensors."""
        return Counters(steps=self.steps)

    def restored(self, counters: Counters) -> None:
        """Go on from `counters`, with weights that have just been loaded."""
        self.steps = counters.steps

    def _measured(self, collective: Callable[[], object], sent: float) -> None:
        self.bytes_sent += sent
        with self.watch(COMMUNICATION):
            collective()

    def _checked(self, metrics: dict[str, float]) -> dict[str, float]:
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise DivergedError(f"{name} is {value} at step {self.steps}")
        return metrics
