"""Downloads public data sets, checks them, and keeps them in a cache."""

import logging
import os
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import urlsplit

import pooch
from filelock import FileLock

from dist_iova.errors import DistIovaError, InputError
from dist_iova.progress import showing
from dist_iova.storage.failures import explaining_full_disk
from dist_iova.storage.files import sha256, staged
from dist_iova.storage.output import locate_output

log = logging.getLogger(__name__)


class DataSet(NamedTuple):
    address: str
    md5: str | None  # None where no checksum is known
    member: str | None  # of the zip archive
    header: bytes  # put above the rows, where the publisher's file has none
    terms: str


def _movielens(name: str, md5: str, member: str, sep: bytes | None) -> DataSet:
    terms = (
        "MovieLens belongs to GroupLens, at the University of Minnesota. It is for research: credit it in what you "
        "publish (Harper and Konstan 2015), imply no endorsement, and ask GroupLens before you redistribute it or use "
        "it commercially. The README in the archive has the full terms."
    )
    header = sep.join([b"user", b"item", b"rating", b"time\n"]) if sep else b""
    return DataSet(f"https://files.grouplens.org/datasets/movielens/{name}.zip", md5, member, header, terms)


DATA_SETS = {
    "ml-100k": _movielens("ml-100k", "0e33842e24a9c977be4e0107933c0723", "ml-100k/u.data", b"\t"),
    "ml-1m": _movielens("ml-1m", "c4d9eecfca2ab87c1945afe126590906", "ml-1m/ratings.dat", b"::"),
    "ml-10m": _movielens("ml-10m", "ce571fd55effeba0271552578f2648bd", "ml-10M100K/ratings.dat", b"::"),
    "ml-20m": _movielens("ml-20m", "cd245b17a1ae2cc31bb14903e1204af3", "ml-20m/ratings.csv", None),
    "amazon-electronics": DataSet(
        "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/ratings_Electronics.csv",
        None,
        None,
        b"user,item,rating,time\n",
        "The Amazon reviews of 2014 were collected by McAuley and others for research: credit them in what you "
        "publish. The file carries no licence, so ask its makers before any other use.",
    ),
}


@dataclass
class _Received:
    """What pooch asks of a progress bar."""

    total: int = 0
    done: int = 0

    def update(self, size: int) -> None:
        self.done += size

    def reset(self) -> None:
        self.done = 0

    close = reset


def fetch(name: str, *, cache: str | os.PathLike[str] | None = None, mirror: str | None = None) -> Path:
    """The data set's ratings file, with a header, so that `prepare` needs no options to read it."""
    if name not in DATA_SETS:
        raise InputError(f"There is no data set {name!r}. Give one of: {', '.join(DATA_SETS)}.")
    wanted = DATA_SETS[name]
    address = _address(wanted.address, mirror or os.environ.get("DIST_IOVA_MIRROR"))
    # The cache is shared, so a second call waits for the first, where another output would be refused.
    folder = locate_output(Path(cache or os.environ.get("DIST_IOVA_CACHE") or pooch.os_cache("dist-iova"), name))
    if not isinstance(folder, Path):
        raise InputError(f"--cache is {folder.parent}. Give a folder on this machine.")
    log.warning("%s", wanted.terms)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"), explaining_full_disk(folder):
        download = _download(address, wanted.md5, folder / Path(wanted.address).name)
        ratings = folder / Path(wanted.member or "ratings.csv").name
        if not ratings.exists() or _recorded(ratings) != sha256(ratings):
            with _rows(download, wanted.member) as rows, staged(ratings) as draft, draft.open("wb") as out:
                out.write(wanted.header)
                shutil.copyfileobj(rows, out)
            _record(ratings)
    return ratings


def _address(official: str, mirror: str | None) -> str:
    if not mirror:
        return official
    if "@" in mirror:
        raise InputError("--mirror holds a login, which would be logged. Put the login in ~/.netrc.")
    if urlsplit(mirror).scheme not in ("http", "https"):
        raise InputError(f"--mirror is {mirror!r}. Give an address that begins with https:// or http://.")
    return f"{mirror.rstrip('/')}/{Path(official).name}"


def _download(address: str, md5: str | None, path: Path) -> Path:
    known, received = f"md5:{md5}" if md5 else _recorded(path), _Received()
    downloader = pooch.HTTPDownloader(progressbar=received, chunk_size=1 << 16)
    try:
        with showing("Downloading", lambda: received.done / received.total if received.total else 0):
            pooch.retrieve(address, known, path.name, path.parent, downloader=downloader)
    except OSError as error:
        fix = f"Give a --mirror, or put a copy of the file at {path}."
        raise DistIovaError(f"Cannot download {address}: {error}. {fix}") from None
    except ValueError:
        fix = "Try again, or give a --mirror." if md5 else f"If the new file is right, remove {_record_of(path)}."
        raise DistIovaError(f"{address} does not have the checksum {known}, and was not kept. {fix}") from None
    if not md5:
        log.warning(
            "No checksum is known for %s, so its first download could not be checked. "
            "Its SHA-256 was %s, and the cache is checked against that.",
            path.name,
            known or _record(path),
        )
    return path


def _rows(download: Path, member: str | None) -> IO[bytes]:
    if member is None:
        return download.open("rb")
    with zipfile.ZipFile(download) as archive:
        return archive.open(member)


def _record_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _recorded(path: Path) -> str | None:
    return _record_of(path).read_text().strip() if _record_of(path).exists() else None


def _record(path: Path) -> str:
    with staged(_record_of(path)) as draft:
        draft.write_text((checksum := sha256(path)) + "\n")
    return checksum
