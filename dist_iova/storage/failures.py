"""Turns a failed read or write into one message that names the file and the fix."""

import errno
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from dist_iova.errors import DistIovaError, InputError

# By text, because DuckDB and safetensors give no errno, and NumPy reports only that its write was short.
_FULL = "|".join([*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), r"\d+ requested and \d+ written"])
_FULL_MESSAGE = "The disk is full"


class DamagedError(InputError):
    """A stored file does not load."""


@contextmanager
def reading(path: object, *also: type[Exception]) -> Iterator[None]:
    """Report a failure to load the stored file `path`."""
    failures: tuple[type[Exception], ...] = (OSError, ValueError, KeyError, EOFError, *also)
    try:
        yield
    except DistIovaError:
        raise
    except failures as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        cause = str(error).partition("\n")[0]
        if hasattr(error, "errors"):  # pydantic's, which has three lines for each field
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}"
        raise DamagedError(f"{path} is missing or damaged ({cause}). Restore it, or make its folder again.") from error


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Report a failure of the first write to the output `path`."""
    try:
        with explaining_full_disk(path):
            yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another --out.") from error


@contextmanager
def explaining_full_disk(path: object) -> Iterator[None]:
    """Report any failure that a full disk caused, however a library or a reader of input has reworded it."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and _FULL_MESSAGE not in str(cause):
            if found := re.search(_FULL, str(cause)):
                reason = os.strerror(errno.ENOSPC) if found[0].endswith("written") else found[0]
                raise DistIovaError(
                    f"{_FULL_MESSAGE} ({reason}), so {path} cannot be written. "
                    f"Free some space there, or in {tempfile.gettempdir()} (TMPDIR)."
                ) from None
            cause = cause.__cause__ or cause.__context__
        raise
