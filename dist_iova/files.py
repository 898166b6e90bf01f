"""Output that appears whole or not at all, and the versioned manifests of stored folders."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dist_iova.errors import InputError


def require_vacant(path: Path, *, folder: bool) -> None:
    """Refuse an output path that holds something. An empty folder may be filled."""
    if path.exists() and not (folder and path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} already exists and would be overwritten. Choose another --out, or remove it.")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden folder on the same disk as `path`, removed afterwards."""
    path = path.resolve()
    scratch = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a path to write to, and move what was written into place if the block succeeds."""
    with scratch_beside(path) as scratch:
        draft = scratch / f"draft{path.suffix}"
        yield draft
        draft.replace(path.resolve())


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """As `staged`. An existing empty folder, which may be a mount or have its own permissions, is filled in place."""
    existed = path.is_dir()
    with scratch_beside(path / "draft") if existed else staged(path) as draft:
        draft.mkdir(exist_ok=True)
        yield draft
        if existed:
            # The manifest goes last: without it, the folder opens as nothing.
            for file in sorted(draft.iterdir(), key=lambda file: file.suffix == ".json"):
                file.rename(path / file.name)


def write_manifest(folder: Path, kind: str, version: int, fields: dict[str, Any]) -> None:
    with staged(folder / f"{kind}.json") as path:
        path.write_text(json.dumps({"version": version, **fields}, indent=2) + "\n", encoding="utf-8")


def read_manifest(folder: Path, kind: str, version: int, maker: str) -> dict[str, Any]:
    path = folder / f"{kind}.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a {kind}: it has no {path.name}. Give a folder made by `dist-iova {maker}`.")
    with reading(path):
        fields: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        found = fields.pop("version")
    if found != version:
        raise InputError(f"{path} has format version {found}; this release reads version {version}. Upgrade dist_iova.")
    return fields


@contextmanager
def reading(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Report a stored file that does not load as damaged."""
    failures: tuple[type[Exception], ...] = (OSError, ValueError, KeyError, EOFError, *also)
    try:
        yield
    except failures as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it, or make its folder again.") from error
