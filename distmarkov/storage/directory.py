"""Directories on a file system or in an object store."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from uuid import uuid4

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, ObjectStore

from distmarkov.errors import DistmarkovError, escape_surrogates
from distmarkov.storage.object_store import describe_failure, open_bucket, require_plain_url

type Location = str | os.PathLike[str]

_CONFLICT_DELAYS_SECONDS = (0.1, 0.3, 1.0, 3.0, 10.0)


def _create_durably(path: Path, data: bytes) -> None:
    """Create a file that is flushed before it gets its name. With obstore, a power loss could leave it empty."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging_path = path.with_name(f"{path.name}#{uuid4().int}")  # obstore omits such names from listings
    try:
        with staging_path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        path.hardlink_to(staging_path)
    finally:
        staging_path.unlink(missing_ok=True)


@dataclass(frozen=True)
class StorageDirectory:
    """A directory of files that are read and written whole, at an absolute path or an object store URL."""

    url: str

    @classmethod
    def from_location(cls, location: Location | StorageDirectory) -> StorageDirectory:
        """Create the directory object for a path or URL. The directory need not exist."""
        if isinstance(location, StorageDirectory):
            return location
        if not isinstance(location, str | os.PathLike):
            raise DistmarkovError(f"Expected a path or a URL, found {type(location).__name__}.")
        text = require_plain_url(os.fspath(location).removeprefix("file://"))
        return cls(text.rstrip("/") if "://" in text else str(Path(text).expanduser().resolve()))

    @property
    def is_local(self) -> bool:
        """Return whether the directory is on a file system."""
        return "://" not in self.url

    def __truediv__(self, name: str) -> StorageDirectory:
        return StorageDirectory(f"{self.url}/{name}")

    def __str__(self) -> str:
        return self.url

    def open_store(self, *, create: bool = False) -> ObjectStore:
        """Open this directory as an obstore store. With `create`, a missing local directory is created."""
        if (escaped := escape_surrogates(self.url)) != self.url:
            raise DistmarkovError(f"The path {escaped} is not valid UTF-8, which a store's path must be. Rename it.")
        return LocalStore(self.url, mkdir=create) if self.is_local else open_bucket(self.url)

    def _locate_object(self, name: str, *, create: bool = False) -> tuple[ObjectStore, str]:
        """Return an obstore store and the key of `name` in it. Directories in one bucket reuse its connections."""
        if self.is_local:
            return self.open_store(create=create), name
        scheme, _, bucket, key = f"{self.url}/{name}".split("/", 3)
        return open_bucket(f"{scheme}//{bucket}"), key

    @contextmanager
    def wrap_errors(self, action: str) -> Iterator[None]:
        """Convert file system and service errors to a `DistmarkovError` with `action`, the URL and the cause."""
        try:
            yield
        except (BaseError, OSError) as error:
            # Not chained, because the service's response can quote the request's credentials.
            raise DistmarkovError(f"Could not {action} in {self.url}: {describe_failure(error)}") from None

    def _is_missing(self) -> bool:
        return self.is_local and not Path(self.url).is_dir()

    def read(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it does not exist."""
        with self.wrap_errors(f"read {name}"), suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                return Path(self.url, name).read_bytes()
            return obstore.get(*self._locate_object(name)).bytes().to_bytes()
        return None

    def write(self, name: str, data: bytes) -> None:
        """Create or replace the file `name` atomically."""
        with self.wrap_errors(f"write {name}"):
            obstore.put(*self._locate_object(name, create=True), data, use_multipart=False)

    def create(self, name: str, data: bytes) -> bool:
        """Create the file `name` atomically unless it exists, and return whether it now contains `data`."""
        with self.wrap_errors(f"write {name}"):
            delays = list(_CONFLICT_DELAYS_SECONDS)
            while True:
                try:
                    if self.is_local:
                        _create_durably(Path(self.url, name), data)
                    else:
                        obstore.put(*self._locate_object(name), data, mode="create", use_multipart=False)
                    return True
                except (BaseError, FileExistsError) as error:
                    # The response to a successful request can be lost, so the file's content decides the result.
                    if (content := self.read(name)) is not None:
                        return content == data
                    if not (isinstance(error, AlreadyExistsError) and delays):
                        raise
                time.sleep(delays.pop(0))  # HTTP 409 from S3: a concurrent write is in progress, and may fail

    def list_files(self) -> Iterator[tuple[str, int, datetime]]:
        """Yield the relative path, size in bytes and modification time of every file, recursively."""
        if self._is_missing():
            return
        with self.wrap_errors("list files"):
            store, prefix = self._locate_object("")
            for page in obstore.list(store, prefix or None, chunk_size=1000):
                for entry in page:
                    yield entry["path"].removeprefix(prefix), entry["size"], entry["last_modified"]

    def list_children(self) -> list[str]:
        """Return the sorted names of the files and directories directly in this directory."""
        if self._is_missing():
            return []
        with self.wrap_errors("list files"):
            if self.is_local:  # obstore fails on any name that is not UTF-8; its staging files end in "#<digits>"
                return sorted(path.name for path in Path(self.url).iterdir() if not re.search(r"#\d+$", path.name))
            store, prefix = self._locate_object("")
            listing = obstore.list_with_delimiter(store, prefix or None)
        paths = [*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])]
        # Web consoles and sync tools create an empty placeholder object with the directory's name.
        return sorted({path.removeprefix(prefix) for path in paths if f"{path}/" != prefix})

    def delete(self, *names: str) -> None:
        """Delete the files `names`, in bulk where the service supports it. A missing file is not an error."""
        with self.wrap_errors("delete files"), suppress(FileNotFoundError):
            store, prefix = self._locate_object("")
            obstore.delete(store, [prefix + name for name in names])

    def remove(self) -> None:
        """Delete this directory recursively."""
        if not self.is_local:
            self.delete(*(name for name, _, _ in self.list_files()))
        elif not self._is_missing():
            with self.wrap_errors("delete files"), suppress(FileNotFoundError):  # another process may be deleting it
                shutil.rmtree(self.url)

    def flush(self) -> None:
        """Flush a local directory to disk, recursively. Object stores persist each write before they respond."""
        if not self.is_local:
            return
        with self.wrap_errors("flush files"):
            for path in [*Path(self.url).rglob("*"), Path(self.url), Path(self.url).parent]:
                with suppress(FileNotFoundError):  # another writer's staging file was removed
                    descriptor = os.open(path, os.O_RDONLY)
                    try:
                        os.fsync(descriptor)
                    finally:
                        os.close(descriptor)
