"""One process at a time trains into a run folder."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dist_iova.errors import DistIovaError, InputError
from dist_iova.runs.folder import (
    CHECKPOINTS,
    COUNTS_FILE,
    DEPARTED_FILE,
    MANIFEST,
    METRICS_FILE,
    MOVED_FILE,
    REFIT,
    WEIGHTS,
    RunFolder,
)
from dist_iova.runs.snapshot import Snapshot
from dist_iova.storage.files import Location, claiming, entries, remove, require_vacant, scratch_beside, scratch_owner
from dist_iova.storage.remote import Remote
from dist_iova.store.ids import ITEMS_FILE, USERS_FILE

log = logging.getLogger(__name__)

LOCK_FILE, _CLAIM = ".lock", "claim"
_OWN_FILES = LOCK_FILE, MANIFEST, METRICS_FILE, USERS_FILE, ITEMS_FILE, COUNTS_FILE, MOVED_FILE, DEPARTED_FILE
_OWN_NAMES = *_OWN_FILES, _CLAIM, WEIGHTS, CHECKPOINTS, "wandb"
RENEWAL_SECONDS = 2.0
RENEWALS_MISSED = 8  # before a lease's holder counts as dead


@contextmanager
def claimed(folder: Location, *, resume: bool) -> Iterator[Location]:
    """Hold `folder`, and yield a new path in it. A worker that sees it has the same folder, and may still write there.

    A new run that ends with nothing saved leaves nothing.
    """
    existed = folder.exists()
    _check_contents(folder, resume)
    with _leased(folder) if isinstance(folder, Remote) else _locked(folder):
        new = not _check_contents(folder, resume)
        for entry in entries(folder):
            if scratch_owner(entry) in _OWN_NAMES:
                remove(entry)
        with scratch_beside(folder / _CLAIM) as claim:
            try:
                yield claim
            finally:
                if (
                    new
                    and claim.exists()
                    and not any(Snapshot.complete_in(folder / kind) for kind in (WEIGHTS, CHECKPOINTS))
                ):
                    for entry in filter(_is_own, entries(folder)):
                        remove(entry)
                    if not existed and not entries(folder):
                        remove(folder)


def require_room_for_refit(folder: Location) -> None:
    """An earlier refit may be replaced, but not something of the user's that has its name."""
    found = RunFolder.found_at(folder / REFIT)
    ours = found.data.refit_of is not None if found else all(map(scratch_owner, entries(folder / REFIT)))
    if not ours or (folder / REFIT).is_file():
        raise InputError(f"{folder / REFIT} already exists, and --refit would overwrite it. Move it away.")


def _is_own(entry: Location) -> bool:
    return (scratch_owner(entry) or entry.name) in _OWN_NAMES


def _check_contents(folder: Location, resume: bool) -> bool:
    """Whether `folder` holds a run."""
    if folder.is_dir() and (folder / MANIFEST).is_file():
        if not resume:
            raise InputError(f"{folder} already exists and holds a run. Give --resume, or choose another --out.")
        return True
    if folder.is_file() or any(
        entry.name != LOCK_FILE and scratch_owner(entry) not in _OWN_NAMES for entry in entries(folder)
    ):
        require_vacant(folder, folder=True)
    return False


def _in_use(folder: Location) -> InputError:
    return InputError(f"{folder} is being trained by another process. Stop that one, or choose another --out.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The kernel drops the lock when its holder dies."""
    lock = FileLock(folder / LOCK_FILE)
    with claiming(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise _in_use(folder) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _leased(folder: Remote) -> Iterator[None]:
    """S3 has no locks, so the holder keeps rewriting an object. Others watch for a change, and compare no clocks."""
    lease, name, released = folder / LOCK_FILE, uuid.uuid4().hex.encode(), threading.Event()

    def holder() -> bytes:
        return lease.read_bytes() if lease.is_file() else b""

    def renew() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with suppress(OSError, DistIovaError):
                if not holder().startswith(name):
                    return
                lease.write_bytes(name + uuid.uuid4().hex.encode())

    if found := holder():
        log.info("%s is locked. Waiting to see whether its holder is alive.", folder)
        for _ in range(RENEWALS_MISSED):
            time.sleep(RENEWAL_SECONDS)
            if holder() not in (found, b""):
                raise _in_use(folder)
    with claiming(folder):
        lease.write_bytes(name)
    time.sleep(RENEWAL_SECONDS / 2)  # of two that came at once, the later write wins
    if holder() != name:
        raise _in_use(folder)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        if holder().startswith(name):
            lease.remove()
