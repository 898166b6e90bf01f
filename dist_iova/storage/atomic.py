"""Files and folders that appear whole or not at all."""

import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_iova.errors import DistIovaError, InputError
from dist_iova.storage.failures import explaining_full_disk, writing
from dist_iova.storage.locations import Location, entries, remove
from dist_iova.storage.locks import LOCK_FILE, hidden_beside
from dist_iova.storage.remote import Remote

_JOURNAL = "publishing"  # in a scratch folder: the names that are being put in its parent, in order


def require_vacant(path: Location, *, folder: bool) -> None:
    """Refuse an output path that holds something. A folder with only a lock and scratch in it may be filled."""
    if folder and path.is_dir():
        occupied = any(entry.name != LOCK_FILE and not scratch_owner(entry) for entry in entries(path))
    else:
        occupied = path.exists()
    if occupied:
        raise InputError(f"{path} already exists and would be overwritten. Choose another --out, or remove it.")


@contextmanager
def scratch_beside(path: Location) -> Iterator[Location]:
    """Yield a hidden folder on the same disk or bucket as `path`, and remove it afterwards."""
    scratch = _scratch_name(path)
    with writing(path):
        (scratch / "mark").write_bytes(b"") if isinstance(scratch, Remote) else scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        with suppress(DistIovaError):  # the next command sweeps it
            remove(scratch)


def scratch_owner(entry: Location) -> str | None:
    """Return the name that `entry` was made beside, if it is a scratch folder."""
    found = re.fullmatch(r"\.(.+)\.[0-9a-f]{8}\.partial", entry.name)
    return found[1] if found else None


def half_published(scratch: Location) -> list[Location]:
    """Return the files that an interrupted `staged_folder` has put beside its scratch folder."""
    journal = scratch / _JOURNAL
    names = json.loads(journal.read_bytes()) if journal.is_file() else []
    files = [entry for entry in entries(scratch.parent) if entry.name in names] if names else []
    return files if len(files) < len(names) else []


@contextmanager
def staged(path: Location, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a local file to write to, and put it in place if the block succeeds.

    Without `overwrite`, a file that has appeared at `path` meanwhile is left as it is, and the write is refused.
    """
    with _local_scratch(path) as scratch, explaining_full_disk(path):
        draft = scratch / f"draft{path.suffix}"
        yield draft
        _flush(draft)
        if not overwrite:
            require_vacant(path, folder=False)
        _move(draft, path)


@contextmanager
def staged_folder(path: Location) -> Iterator[Path]:
    """Yield a local folder to write to, and put it in place if the block succeeds.

    It never overwrites. An empty folder, which may be a mount, is filled in place.
    """
    in_place = isinstance(path, Remote) or path.is_dir()
    with _local_scratch(path / "draft" if in_place else path) as scratch, explaining_full_disk(path):
        draft = scratch / "draft"
        draft.mkdir()
        yield draft
        files = sorted(draft.iterdir(), key=lambda file: file.suffix == ".json")  # without its manifest, it is nothing
        for file in files:
            _flush(file)
        require_vacant(path, folder=True)
        if in_place:
            _fill(path, files)
        else:
            _move(draft, path)


def append(path: Location, content: bytes) -> None:
    if isinstance(path, Remote):
        path.write_bytes((path.read_bytes() if path.is_file() else b"") + content)
        return
    with explaining_full_disk(path), path.open("ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _fill(folder: Location, files: list[Path]) -> None:
    """Move files in one by one, under a journal by which a later command can clear up after a kill."""
    scratch = _scratch_name(folder / "draft")
    try:
        with staged(scratch / _JOURNAL) as journal:
            journal.write_text(json.dumps([file.name for file in files]))
        for file in files:
            _move(file, folder / file.name)
    finally:
        with suppress(OSError, DistIovaError):
            for entry in (*half_published(scratch), scratch):
                remove(entry)


def _scratch_name(path: Location) -> Location:
    return hidden_beside(path.resolve(), f".{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def _local_scratch(path: Location) -> Iterator[Path]:
    with scratch_beside(path) if isinstance(path, Path) else tempfile.TemporaryDirectory(prefix="dist-iova-") as folder:
        yield Path(str(folder))


def _flush(draft: Path) -> None:
    """Write a file through to the disk, or a lost machine could leave its name without its content."""
    with draft.open("r+b") as file:
        os.fsync(file.fileno())


def _move(draft: Path, path: Location) -> None:
    path.upload(draft) if isinstance(path, Remote) else draft.replace(path.resolve())
