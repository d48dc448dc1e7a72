"""Ranged reads of a local file or a remote object, limited to the size that it had when it was listed."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import google_crc32c
import numpy as np
import obstore

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError
from distmarkov.sources.discovery.paths import get_basename
from distmarkov.storage.directory import StorageDirectory

MAX_CRC_BYTES = 16 * 2**20  # a legacy checksum of a longer byte range covers only samples of it
_CRC_SAMPLE_COUNT = 64
_READ_BYTES = 8 * 2**20
_COPY_BYTES = 64 * 2**20


class BadFileError(DistmarkovError):
    """A source file cannot be used. The arguments are its path and the reason."""

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}. Repair or remove the file, or set skip_bad to continue without it."


class FormatError(ValueError):
    """A reader found invalid content. The message is the reason, to which `wrap_file_errors` adds the path."""


@contextmanager
def wrap_file_errors(path: str) -> Iterator[None]:
    """Convert format and permission errors to `BadFileError`, and other I/O errors to `DistmarkovError`."""
    try:
        yield
    except FormatError as error:
        raise BadFileError(path, str(error).rstrip(".")) from None
    except (FileNotFoundError, PermissionError) as error:
        raise BadFileError(path, f"it cannot be opened ({error.strerror or 'not found'})") from None
    except OSError as error:
        raise DistmarkovError(f"Could not read {path}: {error}. Check the disk, and run again.") from error


def is_utf8(path: str) -> bool:
    """Return whether `path` is valid UTF-8. Python decodes the other bytes of a file name as surrogates."""
    return not re.search(r"[\ud800-\udfff]", path)


def split_url(url: str) -> tuple[StorageDirectory, str]:
    """Split an object's URL into its bucket and its key."""
    scheme, location = url.split("://", 1)
    bucket, _, key = location.partition("/")
    return StorageDirectory(f"{scheme}://{bucket}"), key


@dataclass(frozen=True, slots=True)
class SourceFile:
    """An absolute path or a URL, its size in bytes, and a tag that changes whenever its content may have changed."""

    path: str
    size: int
    version_tag: str

    @classmethod
    def from_stat(cls, path: str, status: os.stat_result) -> Self:
        """Describe a local file. The ctime in its tag reveals a rewrite that preserved the mtime."""
        return cls(path, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")

    @classmethod
    def from_object_metadata(cls, bucket: StorageDirectory, metadata: Mapping[str, Any]) -> Self:
        """Describe an object of `bucket`, given its entry in a listing."""
        tag = metadata["e_tag"] or metadata["last_modified"]
        return cls(f"{bucket}/{metadata['path']}", metadata["size"], str(tag))

    @property
    def is_local(self) -> bool:
        """Return whether `path` is on a file system."""
        return "://" not in self.path

    def format_key(self) -> str:
        """Return the text that represents this file in stored hashes. Its format is fixed."""
        return f"SourceFile(path={self.path!r}, size={self.size}, stamp={self.version_tag!r})"

    def read(self, offset: int, count: int, *, padding: int = 0) -> Array:
        """Read up to `count` bytes, stopping at `size`, and append `padding` zero bytes."""
        count = max(0, min(count, self.size - offset))
        data = np.empty(count + padding, np.uint8)
        data[count:] = 0
        bytes_read = 0
        if self.is_local:
            with open(self.path, "rb") as stream:  # noqa: PTH123 (a Path costs as much as the read of a small file)
                stream.seek(offset)
                bytes_read = stream.readinto(data[:count].data)
        elif count:
            bucket, key = split_url(self.path)
            with bucket.wrap_errors(f"read {key}"):
                response = memoryview(obstore.get_range(bucket.open_store(), key, start=offset, length=count))
            bytes_read = len(response)
            data[:bytes_read] = response
        if bytes_read < count:
            raise FormatError(f"it had {self.size:,} bytes when the ingest was planned, and has since been truncated")
        return data

    def iter_bytes(self, start: int, stop: int) -> Iterator[memoryview]:
        """Yield a byte range in buffers of bounded size."""
        for offset in range(start, stop, _READ_BYTES):
            yield self.read(offset, min(_READ_BYTES, stop - offset)).data

    def compute_crc(self, start: int, stop: int) -> int:
        """Compute the legacy CRC-32C of a byte range, or of evenly spaced samples beyond `MAX_CRC_BYTES`."""
        if stop - start <= MAX_CRC_BYTES:
            return int(google_crc32c.value(self.read(start, stop - start)))
        sample_bytes = MAX_CRC_BYTES // _CRC_SAMPLE_COUNT
        offsets = np.linspace(start, stop - sample_bytes, _CRC_SAMPLE_COUNT).astype(np.int64).tolist()
        return int(google_crc32c.value(np.concatenate([self.read(offset, sample_bytes) for offset in offsets])))

    def make_local_path(self) -> tuple[str, object]:
        """Return a local UTF-8 path to the content, and an object that must stay referenced while the path is used."""
        if self.is_local and is_utf8(self.path):
            return self.path, None
        directory = TemporaryDirectory(prefix="distmarkov-")
        local_path = Path(directory.name) / get_basename(self.path).encode(errors="replace").decode()
        if self.is_local:
            local_path.symlink_to(self.path)
        else:
            with local_path.open("wb") as stream:
                stream.writelines(self.read(offset, _COPY_BYTES).data for offset in range(0, self.size, _COPY_BYTES))
        return str(local_path), directory


def format_member(member: str) -> str:
    """Return the subject of a `FormatError` message about the array `member`, or about the file if that is empty."""
    return f"its array {member!r}" if member else "it"


def require_utf8(path: str) -> None:
    """Reject a `path` that is not valid UTF-8."""
    if not is_utf8(path):
        raise DistmarkovError(f"The path {path!a} is not UTF-8, which Zarr stores and URLs require. Rename it.")
