"""SIGTERM and Ctrl-C: lets a job save before they take effect, and keeps libraries from turning them into errors."""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

log = logging.getLogger(__name__)

_STOPPING = signal.SIGTERM, signal.SIGINT


@dataclass
class Stop:
    number: int = 0  # of the signal that was put off


@contextmanager
def handlers_kept() -> Iterator[dict[signal.Signals, Any]]:
    """Yields the handlers, and undoes what the block does to them. Only the main thread has any."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in _STOPPING if on_main_thread}
    try:
        yield before
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def interrupts_reraised() -> Iterator[None]:
    """Raises what a signal's handler has raised, even if the block caught it. DuckDB raises its own error instead."""
    raised: dict[BaseException, int] = {}

    def handle(handler: Callable[..., object], number: int, frame: object) -> None:
        try:
            handler(number, frame)
        except BaseException as interrupt:
            raised[interrupt] = number
            raise

    def resend(report: Callable[[Any], object], ignored: Any) -> None:
        """Python ignores what is raised in a finaliser, and the job would go on."""
        if number := raised.get(ignored.exc_value):
            timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), number))
            stack.callback(timer.cancel)
            timer.start()
        else:
            report(ignored)

    try:
        with handlers_kept() as handlers, ExitStack() as stack:
            for number, handler in handlers.items():
                if callable(handler):
                    signal.signal(number, partial(handle, handler))
            if handlers:
                stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
                sys.unraisablehook = partial(resend, sys.unraisablehook)
            yield
    finally:
        if raised:
            raise next(iter(raised)) from None


@contextmanager
def signals_put_off() -> Iterator[Stop]:
    """Defers a signal to the program's own handler until the block has ended. A second Ctrl-C does not wait."""
    stop = Stop()

    def note(number: int, frame: object) -> None:
        if stop.number and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.number = number

    try:
        with handlers_kept() as handlers:
            for number, handler in handlers.items():
                if handler != signal.SIG_IGN:
                    signal.signal(number, note)
            yield stop
    except Exception as error:
        if stop.number:  # the signal is about to take the error's place
            log.error("error: %s", error)
        raise
    finally:
        if stop.number:
            signal.raise_signal(stop.number)
