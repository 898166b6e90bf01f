"""Turns a text file into the plain UTF-8 that DuckDB reads. One that already is so is read where it lies."""

import codecs
import glob
import io
import lzma
import re
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa

from dist_iova.errors import InputError

_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
_BLOCK, _SAMPLE_LINES = 1 << 22, 200


class Text(NamedTuple):
    path: Path
    lines: list[str]  # the first ones
    escape: str  # of a quote

    @property
    def pattern(self) -> str:
        return only(self.path)


class NoEventsError(InputError):
    """A file has no rows, which is no fault in one part of many."""


def only(path: Path) -> str:
    """DuckDB takes every path for a glob. This one matches nothing else."""
    return glob.escape(str(path.resolve()))


def ending(name: str) -> str:
    """Of `a.CSV.gz`, `.csv`."""
    path = Path(name.lower())
    return path.with_suffix("").suffix if path.suffix in _CODECS else path.suffix


def open_text(path: Path, name: str, encoding: str, copy: Path) -> Text:
    codec, fix = _CODECS.get(path.suffix.lower()), "Give its --encoding, such as cp1252 or utf-16, or its --format."
    try:
        plain = not codec and codecs.lookup(encoding).name == "utf-8" and _is_plain(path)
        escape = '"' if plain else _copy_as_utf8(_unpacked(path, codec), copy, encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{name} is not {encoding} text ({error}). {fix}") from None
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise InputError(f"{name} cannot be read: {error}. Check that the file is whole.") from None
    with (path if plain else copy).open(encoding="utf-8") as text:
        lines = list(islice(iter(lambda: text.readline(_BLOCK), ""), _SAMPLE_LINES))
    if not "".join(lines).strip():
        raise NoEventsError(f"{name} is empty. Give a log with a row for each event.")
    if "\0" in lines[0]:
        raise InputError(f"{name} is not {encoding} text (it begins with null bytes). {fix}")
    return Text(path if plain else copy, lines, escape)


def _unpacked(path: Path, codec: str | None) -> IO[bytes]:
    return lzma.LZMAFile(path) if codec == "xz" else pa.input_stream(path, codec)


def _is_plain(path: Path) -> bool:
    """Whether a copy would be the same. Single bytes are looked for first, which is far quicker."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK) + file.readline(_BLOCK):
            if b"\r" in block or (b"\\" in block and b'\\"' in block):
                return False
            if b" " in block and (block.startswith(b" ") or b"\n " in block):
                return False
            if not block.isascii() and re.search("[\ufeff\ufffd]", block.decode(errors="replace")):
                return False
    return True


def _copy_as_utf8(stream: IO[bytes], copy: Path, encoding: str) -> str:
    """With one kind of line ending, and no lines of spaces or byte-order marks. Returns what escapes a quote."""
    escape = '"'
    with io.TextIOWrapper(stream, encoding) as text, copy.open("w", encoding="utf-8", newline="") as out:
        while lines := text.read(_BLOCK) + text.readline(_BLOCK):
            if "\ufeff" in lines:
                lines = lines.removeprefix("\ufeff").replace("\n\ufeff", "\n")
            out.write(re.sub(r"\n +(?=\n|$)", "\n", lines) if " " in lines else lines)
            if "\\" in lines and re.search(r'\\"[^",;|\t\n]', lines):
                escape = "\\"
    return escape
