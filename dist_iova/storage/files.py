"""The names that other packages commonly take from this one."""

from dist_iova.storage.atomic import append, require_vacant, scratch_beside, scratch_owner, staged, staged_folder
from dist_iova.storage.failures import DamagedError, reading, writing
from dist_iova.storage.locations import Address, Location, entries, fetched, locate, remove, require_seen, unseen
from dist_iova.storage.manifests import read_manifest, sha256, write_manifest

__all__ = [
    "Address", "DamagedError", "Location", "append", "entries", "fetched", "locate", "read_manifest",
    "reading", "remove", "require_seen", "require_vacant", "scratch_beside", "scratch_owner", "sha256", "staged",
    "staged_folder", "unseen", "write_manifest", "writing",
]  # fmt: skip
