"""Atomic commits: immutable batches, published by a numbered manifest that only one writer can create."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import google_crc32c

from distmarkov.errors import CommitConflictError, DamagedStoreError, DistmarkovError
from distmarkov.storage.directory import StorageDirectory

FORMAT_VERSION = 2
_RETIRED_KIND = "nothing"

_MANIFEST_NAME = re.compile(r"\d{8}\.json")
_BATCH_NAME = re.compile(r"[0-9a-f]{32}")
_MARKER_FILE = ".distmarkov-store"
_STORE_ENTRIES = {"zarr.json", "batches", "claims", "manifests"}


@dataclass(frozen=True)
class Manifest:
    """One version of a store: its number, its kind ("ensemble" or "result"), its batches, and their metadata."""

    version: int
    kind: str
    batches: list[str]
    content: Mapping[str, Any]


def _compute_checksum(manifest: Mapping[str, Any]) -> int:
    return int(google_crc32c.value(json.dumps(manifest).encode()))


def _encode_manifest(manifest: Mapping[str, Any]) -> bytes:
    return json.dumps({**manifest, "crc32c": _compute_checksum(manifest)}).encode()


def list_versions(directory: StorageDirectory) -> list[int]:
    """Return the committed version numbers of a store in ascending order."""
    return [int(name[:8]) for name in (directory / "manifests").list_children() if _MANIFEST_NAME.fullmatch(name)]


def read_manifest(directory: StorageDirectory, kind: str | None = None, version: int | None = None) -> Manifest:
    """Read the manifest of `version`, by default the latest, and verify its checksum, format and `kind`."""
    versions = list_versions(directory)
    if not versions:
        if "batches" in directory.list_children():
            raise DamagedStoreError(
                f"{directory} has no manifest: the run that wrote it did not finish, or the manifest was lost. "
                "Repeat that run."
            )
        raise DistmarkovError(f"There is no distmarkov store at {directory}. Check the path.")
    version = versions[-1] if version is None else version
    if version not in versions:
        raise DistmarkovError(f"{directory} has no version {version}; its latest is {versions[-1]}.")
    name = f"manifests/{version:08d}.json"
    try:
        manifest = json.loads(directory.read(name) or b"")
        is_valid = manifest.pop("crc32c") == _compute_checksum(manifest)
    except ValueError, KeyError, AttributeError, TypeError:
        is_valid = False
    if not is_valid:
        raise DamagedStoreError(f"{directory}/{name} is damaged. Restore it from a backup, or rebuild the store.")
    if manifest["format_version"] > FORMAT_VERSION:
        raise DistmarkovError(
            f"{directory} has format version {manifest['format_version']}, and this distmarkov reads up to "
            f"{FORMAT_VERSION}. Upgrade distmarkov."
        )
    if kind is not None and manifest["holds"] == _RETIRED_KIND:
        raise DamagedStoreError(f"Version {version} of {directory} was superseded, and was deleted by clean.")
    if kind not in (None, manifest["holds"]):
        reader_name = "open_ensemble" if manifest["holds"] == "ensemble" else "load"
        raise DistmarkovError(f"{directory} is a store of kind {manifest['holds']!r}; {reader_name} reads it.")
    return Manifest(version, manifest["holds"], manifest["batches"], manifest["content"])


def read_latest_manifest(directory: StorageDirectory, kind: str) -> Manifest | None:
    """Read the latest manifest, or return None if nothing has been committed."""
    return read_manifest(directory, kind) if list_versions(directory) else None


def retire_manifest(directory: StorageDirectory, version: int) -> None:
    """Replace a superseded manifest by a stub. Deleting it would let a stale writer commit that version again."""
    stub = {"format_version": FORMAT_VERSION, "holds": _RETIRED_KIND, "batches": [], "content": {}}
    directory.write(f"manifests/{version:08d}.json", _encode_manifest(stub))


def list_batches(store: StorageDirectory) -> list[str]:
    """Return the entries of a store's ``batches`` directory that have the name of a batch."""
    return [name for name in (store / "batches").list_children() if _BATCH_NAME.fullmatch(name)]


def mark_store(store: StorageDirectory) -> None:
    """Mark a directory as a store before its first batch is written, so that `clean` may remove a failed write."""
    store.write(_MARKER_FILE, b"")


def is_distmarkov_store(store: StorageDirectory) -> bool:
    """Return whether a directory has a manifest, which readers verify, or the marker of a first write."""
    return bool(list_versions(store)) or store.read(_MARKER_FILE) is not None


def require_store_or_empty(directory: StorageDirectory) -> None:
    """Raise if `directory` contains anything other than a committed or uncommitted store."""
    names = {name for name in directory.list_children() if not name.startswith(".")}
    unknown_names = names - _STORE_ENTRIES or (names and "batches" not in names)
    if names and not unknown_names and not is_distmarkov_store(directory):
        unknown_names = set((directory / "batches").list_children()) - set(list_batches(directory))
    if unknown_names or (directory.is_local and Path(directory.url).is_file()):
        raise DistmarkovError(f"{directory} exists and is not a distmarkov store. Choose a new path.")


def get_batch_directory(directory: StorageDirectory, batch: str) -> StorageDirectory:
    """Return the directory of the Zarr group of `batch`."""
    return directory / "batches" / batch


def commit_manifest(directory: StorageDirectory, manifest: Manifest, new_batches: Iterable[str]) -> None:
    """Claim and flush `new_batches`, then publish `manifest`.

    Raises
    ------
    CommitConflictError
        If another writer committed the same version first, or `clean` claimed a batch. The store is then unchanged.
    """
    for batch in new_batches:
        # `clean` creates the same claim file before it deletes a batch, so only one of them can succeed.
        if not directory.create(f"claims/{batch}", str(manifest.version).encode()):
            raise CommitConflictError(f"clean deleted this run's batch in {directory} before its commit. Run again.")
        get_batch_directory(directory, batch).flush()
    document = {
        "format_version": FORMAT_VERSION,
        "writer": uuid4().hex,  # makes the content unique, so that reading it back identifies the writer
        "holds": manifest.kind,
        "batches": manifest.batches,
        "content": manifest.content,
    }
    if not directory.create(f"manifests/{manifest.version:08d}.json", _encode_manifest(document)):
        raise CommitConflictError(f"Another run committed to {directory} first; this run changed nothing. Run again.")
    (directory / "manifests").flush()
