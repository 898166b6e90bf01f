"""Turns a text file into the plain UTF-8 that DuckDB reads. One that already is so is read where it lies."""

import glob
import io
import lzma
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from dist_iova.errors import InputError

_CODECS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d[1\x17]",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    "xz": rb"\xfd7zXZ",
}
_UNTIDY = {b"\r", b"\n ", "\ufeff".encode()}
_MARKS = _UNTIDY | {b'"', b'\\"', b"'", b"\\,", b"\\\n"}
_BLOCK, _SAMPLE_LINES = 1 << 22, 200
ENCODING_FIX = "Give its --encoding, such as cp1252 or utf-16, or its --format."


class Text(NamedTuple):
    name: str  # for messages
    path: Path
    lines: list[str]  # the first ones
    marks: set[bytes]  # the quotes and escapes that are anywhere in it


class NoEventsError(InputError):
    """A file has no rows, which is no fault in one part of many."""


def literal(text: str | Path | None) -> str:
    """Return a value as SQL. A path is escaped too, because DuckDB takes every path for a glob."""
    text = glob.escape(str(text.resolve())) if isinstance(text, Path) else text
    return "NULL::VARCHAR" if text is None else "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def _marks(path: Path) -> set[bytes]:
    """Return those of the marks that a file holds. Their single bytes are looked for first, which is far quicker."""
    with path.open("rb") as file:
        blocks = iter(lambda: b"".join((file.read(_BLOCK), file.readline(_BLOCK), file.peek(1)[:1])), b"")
        return {mark for block in blocks for mark in _MARKS if all(byte in block for byte in mark) and mark in block}


def _copy_plainly(path: Path, codec: str | None, encoding: str, copy: Path) -> None:
    """Write UTF-8 with one kind of line ending, and with no byte-order marks or lines of spaces."""
    with (
        lzma.LZMAFile(path) if codec == "xz" else pa.input_stream(path, codec) as stream,
        io.TextIOWrapper(stream, encoding) as text,
        copy.open("w", encoding="utf-8") as out,
    ):
        while block := text.read(_BLOCK) + text.readline(_BLOCK):
            lines = f"\n{block}".replace("\n\ufeff", "\n")
            out.write(re.sub(r"\n +(?=\n|$)", "\n", lines)[1:])


def open_text(path: Path, name: str, start: bytes, encoding: str, copy: Path) -> Text:
    """Open a file whose first bytes are `start`."""
    codec = next((codec for codec, magic in _CODECS.items() if re.match(magic, start)), None)
    try:
        marks = None if codec or encoding != "utf-8" or start.startswith(b" ") else _marks(path)
        if marks is None or marks & _UNTIDY:
            _copy_plainly(path, codec, encoding, copy)
            path, marks = copy, _marks(copy)
        with path.open(encoding="utf-8") as file:
            lines = list(islice(iter(lambda: file.readline(_BLOCK), ""), _SAMPLE_LINES))
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{name} is not {encoding} text ({error}). {ENCODING_FIX}") from None
    if not "".join(lines).strip():
        raise NoEventsError(f"{name} is empty. Give a log with a row for each event.")
    if "\0" in lines[0]:
        raise InputError(f"{name} is not {encoding} text (it begins with null bytes). {ENCODING_FIX}")
    return Text(name, path, lines, marks)
