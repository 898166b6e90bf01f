"""A location is a local path or an S3 key. These functions take either."""

import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dist_iova.errors import InputError
from dist_iova.storage.failures import explaining_full_disk
from dist_iova.storage.remote import Remote

Location = Path | Remote
Address = str | os.PathLike[str] | Remote


def locate(address: Address) -> Location:
    if isinstance(address, Remote):
        return address
    text = os.fspath(address)
    if text.startswith("s3:/") and "://" not in text:  # pathlib has joined the two slashes
        text = text.replace("/", "//", 1)
    return Remote.parse(text) if "://" in text else Path(text).expanduser()


def entries(folder: Location, prefix: str = "") -> list[Location]:
    """Return what is in `folder` and has a name that begins with `prefix`, in order."""
    found = folder.iterdir(prefix) if isinstance(folder, Remote) else folder.iterdir() if folder.is_dir() else ()
    return sorted((entry for entry in found if entry.name.startswith(prefix)), key=lambda entry: entry.name)


def remove(path: Location) -> None:
    if isinstance(path, Remote):
        path.remove()
    elif path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def fetched(path: Location) -> Iterator[Path]:
    """Yield the file itself or, for the time of the block, a local copy."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="dist-iova-") as folder:
        copy = Path(folder, path.name)
        with explaining_full_disk(copy):
            path.download(copy)
        yield copy


def unseen(folder: Location) -> InputError:
    return InputError(
        f"A worker on {socket.gethostname()} cannot see what this process sees in {folder}. "
        "Use a disk that every node mounts at the same path, or s3:// with credentials on every node."
    )


def require_seen(entry: Location) -> None:
    if not entry.exists():
        raise unseen(entry.parent)
