"""A place on S3-compatible storage, with the few methods of `Path` that stores and runs need."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from dist_iova.errors import InputError


@cache
def _file_system(bucket: str, options: str) -> Any:
    from pyarrow import fs

    try:
        return fs.FileSystem.from_uri(f"s3://{bucket}{options}")[0]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach s3://{bucket}: {error}. Check the bucket and AWS_ENDPOINT_URL.") from None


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
        from pyarrow.fs import FileSelector

        below = self._system.get_file_info(FileSelector(str(self.key), allow_not_found=True, recursive=True))
        names = {PurePosixPath(entry.path).relative_to(self.key).parts[0] for entry in below if entry.is_file}
        return (self / name for name in names)

    def read_bytes(self) -> bytes:
        with self._system.open_input_stream(str(self.key), compression=None) as stream:
            return bytes(stream.read())

    def write_bytes(self, content: bytes) -> None:
        with self._system.open_output_stream(str(self.key), compression=None) as stream:
            stream.write(content)

    def upload(self, file: Path) -> None:
        from pyarrow import fs

        fs.copy_files(
            str(file), str(self.key), source_filesystem=fs.LocalFileSystem(), destination_filesystem=self._system
        )

    def download(self, file: Path) -> None:
        from pyarrow import fs

        fs.copy_files(
            str(self.key), str(file), source_filesystem=self._system, destination_filesystem=fs.LocalFileSystem()
        )

    def remove(self) -> None:
        if kind := {"File": self._system.delete_file, "Directory": self._system.delete_dir}.get(self._kind()):
            kind(str(self.key))

    @property
    def _system(self) -> Any:
        return _file_system(self.key.parts[0], self.options)

    def _kind(self) -> str:
        try:
            return str(self._system.get_file_info(str(self.key)).type.name)
        except OSError as error:
            raise InputError(f"Cannot reach {self}: {error}. Check the credentials and AWS_ENDPOINT_URL.") from None
