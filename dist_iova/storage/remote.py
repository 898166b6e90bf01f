"""A place on S3-compatible storage, with the few methods of `Path` that stores and runs need."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from dist_iova.errors import DistIovaError, InputError

T = TypeVar("T")

RETRY_SECONDS = 1, 2, 4, 8, 15, 30, 30, 30
_answered: set[int] = set()  # file systems, which are never freed


@cache
def _file_system(bucket: str, options: str) -> Any:
    from pyarrow import fs

    try:
        return fs.FileSystem.from_uri(f"s3://{bucket}{options}")[0]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach s3://{bucket}: {error}. Check the bucket and AWS_ENDPOINT_URL.") from None


def _fits(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(_fits(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


@dataclass(frozen=True)
class Remote:
    key: PurePosixPath  # with the bucket first
    options: str = ""  # the address's query, such as ?endpoint_override=...

    @classmethod
    def parse(cls, address: str) -> Remote:
        scheme, _, rest = address.partition("://")
        key, mark, options = rest.partition("?")
        if re.match(r"[^/@]*[:@]", key) or "@" in options:
            raise InputError(
                "An address holds a login or a port, and would be logged. Give s3://bucket/path, with "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL in the environment."
            )
        if scheme != "s3" or not key.strip("/"):
            raise InputError(f"{scheme}://{key} is not a place to keep data. Give a path, or s3://bucket/path.")
        return cls(PurePosixPath(key.strip("/")), mark + options)

    def __str__(self) -> str:
        return f"s3://{self.key}{self.options}"

    def __truediv__(self, name: str) -> Remote:
        return replace(self, key=self.key / name)

    @property
    def parent(self) -> Remote:
        return replace(self, key=self.key.parent)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    def resolve(self) -> Remote:
        return self

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return self._kind() == "File"

    def is_dir(self) -> bool:
        return self._kind() == "Directory"

    def iterdir(self) -> Iterator[Remote]:
        """Without empty folders, which some servers go on listing for a while after they are removed."""
        return (self / name for name in {file.key.relative_to(self.key).parts[0] for file in self.files()})

    def files(self) -> list[Remote]:
        """At any depth."""
        from pyarrow.fs import FileSelector

        selector = FileSelector(str(self.key), allow_not_found=True, recursive=True)
        below = self._ask(lambda system: system.get_file_info(selector))
        return [replace(self, key=PurePosixPath(entry.path)) for entry in below if entry.is_file]

    def matches(self) -> set[Remote]:
        """The files and folders that this key matches as a glob. `?` is no wildcard: it begins the options."""
        bucket, *pattern = self.key.parts
        fixed = list(takewhile(lambda part: not re.search(r"[*\[]", part), pattern))
        if fixed == pattern:
            return set()
        files = replace(self, key=PurePosixPath(bucket, *fixed)).files()
        keys = {key for file in files for key in (file.key, *file.key.parents)}
        return {replace(self, key=key) for key in keys if _fits(key.parts, self.key.parts)}

    def read_bytes(self) -> bytes:
        def read(system: Any) -> bytes:
            with system.open_input_stream(str(self.key), compression=None) as stream:
                return bytes(stream.read())

        return self._ask(read)

    def write_bytes(self, content: bytes) -> None:
        def write(system: Any) -> None:
            with system.open_output_stream(str(self.key), compression=None) as stream:
                stream.write(content)

        self._ask(write)

    def upload(self, file: Path) -> None:
        from pyarrow.fs import LocalFileSystem, copy_files

        self._ask(lambda system: copy_files(str(file), str(self.key), LocalFileSystem(), system))

    def download(self, file: Path) -> None:
        from pyarrow.fs import LocalFileSystem, copy_files

        self._ask(lambda system: copy_files(str(self.key), str(file), system, LocalFileSystem()))

    def remove(self) -> None:
        if (kind := self._kind()) != "NotFound":
            with suppress(FileNotFoundError):
                self._ask(lambda system: (system.delete_file if kind == "File" else system.delete_dir)(str(self.key)))

    def _kind(self) -> str:
        return str(self._ask(lambda system: system.get_file_info(str(self.key))).type.name)

    def _ask(self, request: Callable[[Any], T]) -> T:
        """A server that has answered before is given time to come back. One that never has is a wrong setting."""
        system, waits = _file_system(self.key.parts[0], self.options), iter(RETRY_SECONDS)
        while True:
            try:
                answer = request(system)
            except OSError as error:
                if error.errno or isinstance(error, FileNotFoundError):  # no such object, or the local disk's fault
                    raise
                if id(system) not in _answered or "ACCESS_DENIED" in str(error):
                    raise InputError(
                        f"Cannot reach {self}: {error}. Check the credentials and AWS_ENDPOINT_URL."
                    ) from None
                if (wait := next(waits, None)) is None:
                    raise DistIovaError(
                        f"{self} has been out of reach for {sum(RETRY_SECONDS):.0f} s: {error}"
                    ) from None
                time.sleep(wait)
            else:
                _answered.add(id(system))
                return answer
