"""The versioned JSON manifests of stored folders, and the checksums that they hold."""

import hashlib
import json
from pathlib import Path
from typing import Any

from dist_iova.errors import InputError
from dist_iova.storage.atomic import staged
from dist_iova.storage.failures import reading
from dist_iova.storage.locations import Location


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Location, kind: str, version: int, fields: dict[str, Any]) -> None:
    with staged(folder / f"{kind}.json") as path:
        path.write_text(json.dumps({"version": version, **fields}, indent=2) + "\n", encoding="utf-8")


def read_manifest(folder: Location, kind: str, version: int, maker: str) -> dict[str, Any]:
    path = folder / f"{kind}.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a {kind}: it has no {path.name}. Give a folder made by `dist-iova {maker}`.")
    with reading(path):
        fields: dict[str, Any] = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or not isinstance(found := fields.pop("version", None), int):
            raise ValueError("it has no format version")
    if found not in range(1, version + 1):
        raise InputError(f"{path} has format version {found}; this release reads up to {version}. Upgrade dist_iova.")
    return fields
