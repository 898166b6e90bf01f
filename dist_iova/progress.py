"""Shows slow work on standard error: a bar on a terminal, and a line now and then in a log."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

log = logging.getLogger(__name__)

SECONDS_A_FRAME, SECONDS_A_LINE = 0.25, 10.0


@contextmanager
def showing(step: str, share_done: Callable[[], float]) -> Iterator[None]:
    """`share_done` is asked from another thread. A step that is soon over shows nothing."""
    console, over = Console(stderr=True), threading.Event()

    def draw() -> None:
        columns = TextColumn(step), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        if over.wait(SECONDS_A_FRAME):
            return
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(step, total=1)
            while not over.wait(SECONDS_A_FRAME):
                bar.update(task, completed=share_done())

    def write() -> None:
        start = time.monotonic()
        while not over.wait(SECONDS_A_LINE):
            done = share_done()
            left = f", about {(time.monotonic() - start) * (1 / done - 1):,.0f} s left" if done > 0 else ""
            log.info("%s: %.0f%%%s", step, 100 * done, left)

    watcher = threading.Thread(target=draw if console.is_terminal else write, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
