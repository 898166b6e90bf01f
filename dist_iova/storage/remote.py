"""A place on S3-compatible storage, with the few methods of `Path` that stores and runs need."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from dist_iova.errors import InputError
from dist_iova.storage.s3 import connect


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
        return replace(self, key=self.key.parent) if self._object else self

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
        with suppress(FileNotFoundError):
            return bool(self._object and self._request("read", lambda s3, at: s3.head_object(**at)))
        return False

    def is_dir(self) -> bool:
        return bool(self._keys(limit=1))

    def iterdir(self, prefix: str = "") -> Iterator[Remote]:
        """Yield the files, and the folders that hold any, whose names begin with `prefix`."""
        return (self / name for name in {file.key.relative_to(self.key).parts[0] for file in self.files(prefix)})

    def files(self, prefix: str = "") -> list[Remote]:
        """Return the files at any depth whose keys go on with `prefix`."""
        bucket = self.key.parts[0]
        return [replace(self, key=PurePosixPath(bucket, key)) for key in self._keys(prefix) if not key.endswith("/")]

    def matches(self) -> set[Remote]:
        """Return the files and folders that this key matches as a glob. `?` is no wildcard: it begins the options."""
        fixed, *wild = re.split(r"[*\[]", self._object)
        files = replace(self, key=PurePosixPath(self.key.parts[0])).files(fixed) if wild else []
        keys = {key for file in files for key in (file.key, *file.key.parents)}
        return {replace(self, key=key) for key in keys if _fits(key.parts, self.key.parts)}

    def read_bytes(self) -> bytes:
        return self._request("read", lambda s3, at: bytes(s3.get_object(**at)["Body"].read()))

    def write_bytes(self, content: bytes) -> None:
        self._request("write", lambda s3, at: s3.put_object(Body=content, **at))

    def create(self, content: bytes) -> None:
        """Write a new object. A server with conditional writes refuses if there is one."""
        self._request("write", lambda s3, at: s3.put_object(Body=content, IfNoneMatch="*", **at))

    def upload(self, file: Path) -> None:
        """Copy `file` here, streamed in parallel parts. The object appears only once all of them are accepted."""
        self._request("write", lambda s3, at: s3.upload_file(str(file), **at))

    def download(self, file: Path) -> None:
        self._request("read", lambda s3, at: s3.download_file(Filename=str(file), **at))

    def remove(self) -> None:
        for key in [self._object] if self.is_file() else self._keys():
            with suppress(FileNotFoundError):
                self._request("remove", lambda s3, at: s3.delete_object(**at), key)

    @property
    def _object(self) -> str:
        return "/".join(self.key.parts[1:])

    def _keys(self, prefix: str = "", limit: int | None = None) -> list[str]:
        """Return the keys below this one, with the folder markers that some tools write."""

        def listing(s3: Any, at: dict[str, str]) -> list[str]:
            pages = s3.get_paginator("list_objects_v2").paginate(
                Bucket=at["Bucket"],
                Prefix=f"{self._object}/".lstrip("/") + prefix,
                PaginationConfig={"MaxItems": limit},  # SeaweedFS may end a listing early if its pages are tiny
            )
            return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

        return self._request("list", listing)

    def _request[T](self, verb: str, call: Callable[[Any, dict[str, str]], T], key: str | None = None) -> T:
        at = {"Bucket": self.key.parts[0], "Key": key or self._object}
        return connect(self.options).request(f"{verb} {self}", lambda s3: call(s3, at))
