"""Output that appears whole or not at all, on a disk or on S3, and the versioned manifests of stored folders."""

import errno
import hashlib
import json
import os
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dist_iova.errors import DistIovaError, InputError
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


def entries(folder: Location) -> list[Location]:
    return sorted(folder.iterdir(), key=lambda entry: entry.name) if folder.is_dir() else []


def remove(path: Location) -> None:
    if isinstance(path, Remote):
        path.remove()
    elif path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_vacant(path: Location, *, folder: bool) -> None:
    """Refuse an output path that holds something. An empty folder may be filled."""
    if path.exists() and not (folder and path.is_dir() and not entries(path)):
        raise InputError(f"{path} already exists and would be overwritten. Choose another --out, or remove it.")


@contextmanager
def scratch_beside(path: Location) -> Iterator[Location]:
    """A hidden folder on the same disk or bucket as `path`, removed afterwards."""
    path = path.resolve()
    scratch = path.parent / f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial"
    with claiming(path):
        (scratch / "mark").write_bytes(b"") if isinstance(scratch, Remote) else scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        remove(scratch)


def scratch_owner(entry: Location) -> str | None:
    """If `entry` is such a folder, which a killed process leaves behind, the name that it was made beside."""
    found = re.fullmatch(r"\.(.+)\.[0-9a-f]{8}\.partial", entry.name)
    return found[1] if found else None


@contextmanager
def _local_scratch(path: Location) -> Iterator[Path]:
    with scratch_beside(path) if isinstance(path, Path) else tempfile.TemporaryDirectory(prefix="dist-iova-") as folder:
        yield Path(str(folder))


def _publish(draft: Path, path: Location) -> None:
    if isinstance(path, Remote):
        path.upload(draft)
        return
    with draft.open("r+b") as file:
        os.fsync(file.fileno())  # or a lost machine could leave the name without the content
    draft.replace(path.resolve())


@contextmanager
def staged(path: Location) -> Iterator[Path]:
    """Yield a local file to write to, and put it in place if the block succeeds."""
    with _local_scratch(path) as scratch:
        draft = scratch / f"draft{path.suffix}"
        yield draft
        _publish(draft, path)


@contextmanager
def staged_folder(path: Location) -> Iterator[Path]:
    """As `staged`. An existing empty folder, which may be a mount or have its own permissions, is filled in place."""
    in_place = isinstance(path, Remote) or path.is_dir()
    with _local_scratch(path / "draft" if in_place else path) as scratch:
        draft = scratch / "draft"
        draft.mkdir()
        yield draft
        if isinstance(path, Path) and not in_place:
            draft.replace(path.resolve())
            return
        # The manifest goes last: without it, the folder opens as nothing.
        for file in sorted(draft.iterdir(), key=lambda file: file.suffix == ".json"):
            _publish(file, path / file.name)


@contextmanager
def fetched(path: Location) -> Iterator[Path]:
    """The file itself or, for the time of the block, a local copy."""
    if isinstance(path, Path):
        yield path
        return
    with _local_scratch(path) as scratch:
        path.download(scratch / path.name)
        yield scratch / path.name


def append(path: Location, content: bytes) -> None:
    if isinstance(path, Remote):
        path.write_bytes((path.read_bytes() if path.is_file() else b"") + content)
        return
    with path.open("ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_manifest(folder: Location, kind: str, version: int, fields: dict[str, Any]) -> None:
    with staged(folder / f"{kind}.json") as path:
        path.write_text(json.dumps({"version": version, **fields}, indent=2) + "\n", encoding="utf-8")


def read_manifest(folder: Location, kind: str, version: int, maker: str) -> dict[str, Any]:
    path = folder / f"{kind}.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a {kind}: it has no {path.name}. Give a folder made by `dist-iova {maker}`.")
    with reading(path):
        fields: dict[str, Any] = json.loads(path.read_bytes())
        found = fields.pop("version")
    if found != version:
        raise InputError(f"{path} has format version {found}; this release reads version {version}. Upgrade dist_iova.")
    return fields


def unseen(folder: Location) -> InputError:
    return InputError(
        f"A worker on {socket.gethostname()} cannot see what this process sees in {folder}. "
        "Use a disk that every node mounts at the same path, or s3:// with credentials on every node."
    )


def require_seen(entry: Location) -> None:
    if not entry.exists():
        raise unseen(entry.parent)


class DamagedError(InputError):
    """A stored file does not load."""


@contextmanager
def reading(path: Location, *also: type[Exception]) -> Iterator[None]:
    failures: tuple[type[Exception], ...] = (OSError, ValueError, KeyError, EOFError, *also)
    try:
        yield
    except DistIovaError:
        raise
    except failures as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        raise DamagedError(f"{path} is missing or damaged ({error}). Restore it, or make its folder again.") from error


@contextmanager
def claiming(path: Location) -> Iterator[None]:
    """Around the first write to an output path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another --out.") from error
