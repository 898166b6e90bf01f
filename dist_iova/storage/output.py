"""Reserves a command's output for as long as the command runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_iova.errors import DistIovaError, InputError
from dist_iova.storage.atomic import half_published, require_vacant, scratch_owner
from dist_iova.storage.failures import explaining_full_disk
from dist_iova.storage.locations import Address, Location, entries, locate, remove
from dist_iova.storage.locks import hidden_beside, locked


def locate_output(address: Address) -> Location:
    """Return the resolved location to write to. A Ray job's relative path is refused."""
    path = locate(address)
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and isinstance(path, Path) and not path.is_absolute():
        raise InputError(
            f"The output {path} is a relative path, which in a Ray job is inside Ray's temporary folder. "
            "Give an absolute path on a shared disk, or s3://bucket/path."
        )
    return path.resolve()


@contextmanager
def reserve_output(address: Address, *, folder: bool, overwrite: bool = False) -> Iterator[Location]:
    """Lock a command's output, clear what a killed command left there, and yield its resolved location.

    An occupied output is refused, unless it is a file and `overwrite` is given. Write it with `staged_folder`, or
    with `staged(path, overwrite=overwrite)`. Under torchrun, the first rank holds the lock for all.
    """
    path, torchrun = locate_output(address), "TORCHELASTIC_RUN_ID" in os.environ

    def check() -> None:
        if folder or not (overwrite and path.is_file()):
            require_vacant(path, folder=folder)

    if not any(map(half_published, _scratch_in(path))):
        check()  # before the lock is put in a folder of the user's
    if torchrun and os.environ["RANK"] != "0":
        yield path
        return
    with locked(path, folder=folder), explaining_full_disk(path):
        for scratch in _scratch_in(path):
            if files := half_published(scratch):
                for entry in (*files, scratch):
                    remove(entry)
        check()
        if not torchrun:  # where the other ranks may have made their scratch already
            _sweep(path)
        try:
            yield path
        finally:
            _sweep(path)


def _scratch_in(folder: Location, prefix: str = ".") -> list[Location]:
    return list(filter(scratch_owner, entries(folder, prefix)))


def _sweep(path: Location) -> None:
    """Remove the scratch in and beside `path`, as far as this user may list and remove it."""
    hidden = hidden_beside(path, "").name
    with suppress(OSError, DistIovaError):
        for scratch in _scratch_in(path):
            remove(scratch)
        for scratch in _scratch_in(path.parent, hidden):
            if f".{scratch_owner(scratch)}" == hidden:
                remove(scratch)
