"""SHA-256 checks of a run's files, and of its manifests' own content."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dist_iova.storage.files import Location, fetched, reading, sha256


def sealed(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest's fields, and their own checksum after them."""
    return fields | {"sha256": hashlib.sha256(json.dumps(fields).encode()).hexdigest()}


def unsealed(stored: dict[str, Any]) -> dict[str, Any]:
    """Return what `sealed` was given, or raise ValueError if it has changed."""
    fields = {key: value for key, value in stored.items() if key != "sha256"}
    if sealed(fields)["sha256"] != stored["sha256"]:
        raise ValueError("its checksum has changed")
    return fields


@contextmanager
def verified(path: Location, checksum: str | None) -> Iterator[Path]:
    """Yield the file, or a local copy, if it has that checksum. None is for files that were stored without one."""
    with reading(path), fetched(path) as file:
        if checksum is not None and sha256(file) != checksum:
            raise ValueError("its checksum has changed")
        yield file
