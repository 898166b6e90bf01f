"""How a job on the workers talks to the process that started it."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Notice(NamedTuple):
    text: str


class Link(NamedTuple):
    report: Callable[[Any], None] = lambda event: None  # reaches the starter from the leader only
    stop_signal: Callable[[], int] = lambda: 0  # the signal that has asked the job to save and stop, or 0
