"""Copies a remote store to this machine's disk, once for all of its workers, because objects cannot be mapped."""

import os
import tempfile
import time
from pathlib import Path

from filelock import FileLock

from dist_iova.errors import InputError
from dist_iova.storage.failures import explaining_full_disk
from dist_iova.storage.files import reading, remove, sha256
from dist_iova.storage.remote import Remote

KEPT_SECONDS = 2 * 24 * 3600  # since its last use; nightly stores would otherwise fill the disk


def mirrored(source: Remote, name: str, fingerprints: dict[str, str]) -> Path:
    """Return the folder of a checked copy of the store `source`, whose hash is `name`."""
    cache = _private_folder()
    copy = cache / name
    with FileLock(cache / "lock"):
        copy.mkdir(exist_ok=True)
        os.utime(copy)
        for other in cache.iterdir():
            if other.is_dir() and other.stat().st_mtime < time.time() - KEPT_SECONDS:
                remove(other)
        for file, fingerprint in fingerprints.items():
            if not (copy / file).exists() or sha256(copy / file) != fingerprint:
                remove(copy / file)
                with reading(source / file), explaining_full_disk(copy):
                    (source / file).download(copy / file)
                    if sha256(copy / file) != fingerprint:
                        raise ValueError("its checksum has changed")
    return copy


def _private_folder() -> Path:
    """Return the cache, under TMPDIR rather than home, which the nodes of a cluster often share."""
    folder = Path(tempfile.gettempdir(), f"dist-iova-stores-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise InputError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder
