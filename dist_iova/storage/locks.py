"""One process at a time writes an output. A lock leaves no file behind, and a dead holder's stops nobody."""

import fcntl
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dist_iova.errors import DistIovaError, InputError
from dist_iova.storage.failures import writing
from dist_iova.storage.locations import Location, remove
from dist_iova.storage.remote import Remote

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"
RENEWAL_SECONDS = 2.0
RENEWALS_MISSED = 8  # before a lease's holder counts as dead


def hidden_beside(path: Location, ending: str) -> Location:
    return path.parent / f".{path.name[:100]}{ending}"


@contextmanager
def locked(path: Location, *, folder: bool, verb: str = "written") -> Iterator[None]:
    """Hold the output `path`, or refuse because a live process does.

    A folder's lock is inside it, because its parent may be read-only. That of a file, or of a local folder that is
    yet to appear, is beside it.
    """
    beside = hidden_beside(path, LOCK_FILE)
    with ExitStack() as stack:
        with writing(path):
            try:
                if not folder or (isinstance(path, Path) and (not path.is_dir() or beside.exists())):
                    stack.enter_context(_lock(beside))
                if folder and (isinstance(path, Remote) or path.is_dir()):
                    stack.enter_context(_lock(path / LOCK_FILE))
            except BlockingIOError:
                raise InputError(
                    f"{path} is being {verb} by another process. Stop that one, or choose another place to write."
                ) from None
        yield


@contextmanager
def _lock(path: Location) -> Iterator[None]:
    """Take the kernel's lock, or a lease where there is none. Raises BlockingIOError if it is held."""
    with ExitStack() as stack:
        if isinstance(path, Remote) or not _flock(path, stack):
            stack.enter_context(_lease(path))
        yield


def _flock(path: Path, stack: ExitStack) -> bool:
    """Lock `path` until `stack` closes, and return whether its file system can."""
    stack.callback(_remove_empty, [parent for parent in path.parents if not parent.exists()])
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with ExitStack() as attempt:
            attempt.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:  # as on Lustre without its flock option, or NFS without its lock daemon
                return False
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):  # or the last holder has just removed it
                    attempt.callback(remove, path)
                    stack.push(attempt.pop_all())
                    return True


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


@contextmanager
def _lease(path: Location) -> Iterator[None]:
    """Keep rewriting `path`. Others watch for a change, and so compare no clocks."""
    name, released = uuid.uuid4().hex.encode(), threading.Event()

    def holder() -> bytes:
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return b""

    def write() -> None:
        content = name + uuid.uuid4().hex.encode()
        if isinstance(path, Remote):
            path.write_bytes(content)
            return
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:  # never seen empty
            file.write(content)

    def renew() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with suppress(OSError, DistIovaError):
                if not holder().startswith(name):
                    return
                write()

    if found := holder():
        log.info("Found the lock %s. Waiting to see whether its holder is alive.", path)
        for _ in range(RENEWALS_MISSED):
            time.sleep(RENEWAL_SECONDS)
            if holder() not in (found, b""):
                raise BlockingIOError
    elif isinstance(path, Remote):
        with suppress(InputError):  # another came first, or the server has no conditional writes
            path.create(name)
    if found or not holder():
        write()
    time.sleep(RENEWAL_SECONDS / 2)  # of two plain writes at once, the later wins
    if not holder().startswith(name):
        raise BlockingIOError
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with suppress(OSError, DistIovaError):  # a lease that stays behind runs out
            if holder().startswith(name):
                remove(path)
