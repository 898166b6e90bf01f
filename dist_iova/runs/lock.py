"""One process at a time trains into a run folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_iova.errors import InputError
from dist_iova.runs.folder import (
    CHECKPOINTS,
    COUNTS_FILE,
    DEPARTED_FILE,
    MANIFEST,
    METRICS_FILE,
    MOVED_FILE,
    RECENT_FILE,
    REFIT,
    WEIGHTS,
    RunFolder,
)
from dist_iova.runs.snapshot import Snapshot
from dist_iova.storage.files import Location, entries, remove, require_vacant, scratch_beside, scratch_owner, writing
from dist_iova.storage.locks import locked
from dist_iova.storage.output import locate_output
from dist_iova.store.ids import ITEMS_FILE, USERS_FILE

_TOKEN = "claim"  # as stored runs spell it
_OWN_FILES = MANIFEST, METRICS_FILE, USERS_FILE, ITEMS_FILE, COUNTS_FILE, RECENT_FILE, MOVED_FILE, DEPARTED_FILE
_OWN_NAMES = *_OWN_FILES, _TOKEN, WEIGHTS, CHECKPOINTS, "wandb"


@contextmanager
def lock_run(address: Location, *, resume: bool) -> Iterator[Location]:
    """Lock a run folder, and yield a fencing token: a new path in it, which the next holder removes.

    A worker that sees the token has the same folder, and may still write there. A new run that ends with nothing saved
    leaves nothing.
    """
    folder = locate_output(address)
    existed = folder.exists()
    _check_contents(folder, resume)
    if isinstance(folder, Path):
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
    try:
        with locked(folder, folder=True, verb="trained"):
            new = not _check_contents(folder, resume)
            for entry in filter(scratch_owner, entries(folder)):
                if _is_own(entry):
                    remove(entry)
            with scratch_beside(folder / _TOKEN) as token:
                try:
                    yield token
                finally:
                    if new and token.exists() and not _has_snapshot(folder):
                        for entry in filter(_is_own, entries(folder)):
                            remove(entry)
    finally:
        if not existed and isinstance(folder, Path):
            with suppress(OSError):
                folder.rmdir()


def require_room_for_refit(folder: Location) -> None:
    """Refuse to put a refit where the user has something of that name. An earlier refit may be replaced."""
    found = RunFolder.found_at(folder / REFIT)
    ours = found.data.refit_of is not None if found else all(map(scratch_owner, entries(folder / REFIT)))
    if not ours or (folder / REFIT).is_file():
        raise InputError(f"{folder / REFIT} already exists, and --refit would overwrite it. Move it away.")


def _has_snapshot(folder: Location) -> bool:
    return any(Snapshot.complete_in(folder / kind) for kind in (WEIGHTS, CHECKPOINTS))


def _is_own(entry: Location) -> bool:
    return (scratch_owner(entry) or entry.name) in _OWN_NAMES


def _check_contents(folder: Location, resume: bool) -> bool:
    """Return whether `folder` holds a run. Refuse other contents, and a run without `resume`."""
    if folder.is_dir() and (folder / MANIFEST).is_file():
        if not resume:
            raise InputError(f"{folder} already exists and holds a run. Give --resume, or choose another --out.")
        return True
    require_vacant(folder, folder=True)
    return False
