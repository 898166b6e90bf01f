"""Finds the files that a path, a glob, a folder or a zip archive stands for, on a disk or on S3."""

import glob
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from dist_iova.errors import InputError
from dist_iova.storage.files import Address, Location, fetched, locate
from dist_iova.storage.remote import Remote

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_DELTA_LOG = "_delta_log"


class LogFile(NamedTuple):
    name: str  # for messages
    path: Location
    partition: dict[str, str | None]  # the columns that its folders' names hold, as in day=2024-05-01/


def ending(name: str) -> str:
    """Return `.csv` for `a.CSV.gz`."""
    return Path(re.sub(r"\.(gz|gzip|bz2|zst|zstd|lz4|xz)$", "", name.lower())).suffix


@contextmanager
def delta_table(address: Address) -> Iterator[Any]:
    """Yield the Delta table at an address, or None. One on S3 is copied here, with the credentials of other files."""
    path = locate(address)
    if not (path / _DELTA_LOG).is_dir():
        yield None
        return
    import deltalake

    with tempfile.TemporaryDirectory(prefix="dist-iova-") as folder:
        for file in path.files() if isinstance(path, Remote) else ():
            (copy := Path(folder, *_relative(file, path))).parent.mkdir(parents=True, exist_ok=True)
            file.download(copy)
        try:
            yield deltalake.DeltaTable(folder if isinstance(path, Remote) else path.resolve())
        except deltalake.exceptions.DeltaError as error:
            raise InputError(f"{path} cannot be read: {error}. Check that the Delta table is whole.") from None


@contextmanager
def listed(address: Address) -> Iterator[list[LogFile]]:
    """Yield the files in order of name: of a Delta table, those of its log. An archive is unpacked meanwhile."""
    path = locate(address)
    if (path / _DELTA_LOG).is_dir():
        yield _matching(path / _DELTA_LOG / "*.json")
    elif not path.is_file():
        yield _in_folder(path, str(path)) if path.is_dir() else _matching(path)
    elif path.suffix.lower() != ".zip":
        yield [LogFile(str(path), path, _partition(path))]
    else:
        with tempfile.TemporaryDirectory(prefix="dist-iova-") as folder:
            _unzip(path, Path(folder))
            yield _in_folder(Path(folder), str(path))


@contextmanager
def here(file: LogFile) -> Iterator[list[LogFile]]:
    """The file on this machine's disk or, if it is an archive among other files, its members."""
    if file.path.suffix.lower() == ".zip":
        with listed(file.path) as members:
            yield [member._replace(partition=file.partition | member.partition) for member in members]
    else:
        with fetched(file.path) as path:
            yield [file._replace(path=path)]


def _unzip(path: Location, folder: Path) -> None:
    try:
        # shutil would silently pass over a member with two dots in a row in its name.
        with fetched(path) as file, zipfile.ZipFile(file) as archive:
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path} cannot be read: {error}. Check that it is whole and has no password.") from None


def _is_hidden(parts: Sequence[str]) -> bool:
    """As _SUCCESS, .part-0.crc, __MACOSX/ and Hadoop's day=1_$folder$ are. A partition such as _day=1 is not."""
    return any(re.search(r"^\.|^_[^=]*$|_\$folder\$$", part) for part in parts)


def _parts(path: Location) -> tuple[str, ...]:
    return (path.key if isinstance(path, Remote) else path).parts


def _relative(file: Location, folder: Location) -> tuple[str, ...]:
    return _parts(file)[len(_parts(folder)) :]


def _below(folder: Location) -> list[Location]:
    if isinstance(folder, Remote):
        files: list[Location] = [*folder.files()]
    else:  # glob follows links to folders, which pathlib does not
        names = glob.iglob("**", root_dir=folder, recursive=True)  # noqa: PTH207
        files = [folder / name for name in names if not (folder / name).is_dir()]
    if any(_DELTA_LOG in _relative(file, folder) for file in files):
        raise InputError(f"{folder} holds a Delta table, whose files also hold deleted rows. Give the table's path.")
    return [file for file in files if not _is_hidden(_relative(file, folder))]


def _in_folder(folder: Location, name: str) -> list[LogFile]:
    files = [
        LogFile("/".join((name, *_relative(path, folder))), path, _partition(path))
        for path in sorted(_below(folder), key=_parts)
    ]
    if not files:
        raise InputError(f"{name} holds no files, or only hidden ones. Give a log with a row for each event.")
    if len(kinds := {ending(file.path.name): file.name for file in files}) > 1:
        raise InputError(
            f"{name} holds files of several kinds, such as {' and '.join(list(kinds.values())[:2])}. "
            "Give the log's own files, or a glob that matches only those."
        )
    return files


def _matching(pattern: Location) -> list[LogFile]:
    wanted = _parts(pattern)
    if isinstance(pattern, Remote):
        matches: list[Location] = [*pattern.matches()]
    else:
        matches = [*map(Path, glob.iglob(str(pattern), recursive=True))]  # noqa: PTH207
    matches = [path for path in matches if not _is_hidden([part for part in _parts(path) if part not in wanted])]
    files = {file for path in matches for file in (_below(path) if path.is_dir() else [path])}
    if not files:
        raise InputError(f"{pattern} is not a file or a folder, and matches none. Give its path.")
    return [LogFile(str(path), path, _partition(path)) for path in sorted(files, key=_parts)]


def _partition(path: Location) -> dict[str, str | None]:
    pairs = filter(None, (re.fullmatch("(.+?)=(.*)", part) for part in _parts(path)[:-1]))
    return {unquote(pair[1]): None if pair[2] == _NO_VALUE else unquote(pair[2]) for pair in pairs}
