"""Lets a job save before SIGTERM or Ctrl-C takes effect."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

log = logging.getLogger(__name__)

_STOPPING = signal.SIGTERM, signal.SIGINT


@dataclass
class Stop:
    number: int = 0  # of the signal that was put off


@contextmanager
def handlers_kept() -> Iterator[None]:
    """Undo what the block does to the handlers. Only the main thread has any."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in _STOPPING if on_main_thread}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def signals_put_off() -> Iterator[Stop]:
    """The program's own handler gets the signal once the block has ended. A second Ctrl-C does not wait."""
    stop = Stop()

    def note(number: int, frame: object) -> None:
        if stop.number and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.number = number

    try:
        with handlers_kept():
            for number in _STOPPING if threading.current_thread() is threading.main_thread() else ():
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, note)
            yield stop
    except Exception as error:
        if stop.number:  # the signal is about to take the error's place
            log.error("error: %s", error)
        raise
    finally:
        if stop.number:
            signal.raise_signal(stop.number)
