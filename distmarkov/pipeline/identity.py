"""The identity of a study, which ties an output directory and its stores to one pipeline file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from distmarkov.errors import DamagedStoreError, DistmarkovError
from distmarkov.pipeline.file import flatten_sources
from distmarkov.pipeline.publication import METADATA_DIRECTORY, read_summary
from distmarkov.results.serialization import load
from distmarkov.storage.directory import StorageDirectory
from distmarkov.storage.manifests import list_versions

_IDENTITY_FILE = f"{METADATA_DIRECTORY}/study.json"
_REMEDY = (
    "Put each pipeline file in a directory of its own, with its own [output] stores. If this is the same study, "
    "run its original file, or move its directory as a whole."
)


@dataclass(frozen=True)
class _Identity:
    """A random identifier that moves with the study's directory, its pipeline file, and that file's sources."""

    study_id: str
    pipeline_path: Path
    sources: list[str | list[str]]

    def encode(self, directory: StorageDirectory) -> bytes:
        # A relative path stays valid when the study and its stores are moved together.
        path = os.path.relpath(self.pipeline_path, directory.url) if directory.is_local else str(self.pipeline_path)
        return json.dumps({"id": self.study_id, "pipeline": path, "sources": self.sources}).encode()

    def is_successor_of(self, owner: _Identity) -> bool:
        """Return whether this is the study `owner` after an edit, a move, a rename or a new checkout."""
        same_path, same_sources = self.pipeline_path == owner.pipeline_path, self.sources == owner.sources
        if not same_path and owner.pipeline_path.exists():
            return False
        if self.study_id == owner.study_id:
            return self.pipeline_path.name == owner.pipeline_path.name or same_sources
        return same_path and same_sources


def _read_identity(directory: StorageDirectory) -> _Identity | None:
    if (data := directory.read(_IDENTITY_FILE)) is None:
        return None
    try:
        record = json.loads(data)
        path = Path(os.path.normpath(Path(directory.url if directory.is_local else "/", record["pipeline"])))
        return _Identity(record["id"], path, record["sources"])
    except ValueError, KeyError, TypeError:
        raise DamagedStoreError(f"{directory}/{_IDENTITY_FILE} is damaged. Delete it and run again.") from None


def _owns_legacy_results(identity: _Identity, directory: StorageDirectory) -> bool:
    """Return whether results without an identity file, as format version 1 wrote them, are those of `identity`."""
    path, sources = identity.pipeline_path, identity.sources
    summary = read_summary(path.parent)
    is_inside = directory.is_local and Path(directory.url).is_relative_to(path.parent)
    if list_versions(directory / "results.zarr"):
        study = load(directory / "results.zarr")
        stored_sources = getattr(study, "settings", {}).get("data", {}).get("sources", sources)
        if not is_inside and summary.get("token") != getattr(study, "token", None):
            # Only absolute sources identify the data from another directory.
            is_absolute = all("://" in source or source.startswith("/") for source in flatten_sources(sources))
            return sources == stored_sources and is_absolute
    elif is_inside and summary:
        stored_sources = [summary["experiment"]] if "experiment" in summary else sources
    else:
        return True
    other_files = {file.name for file in path.parent.glob("*.toml")} - {path.name}
    return "pipeline.toml" not in other_files and (sources == stored_sources or not other_files)


def validate_identity(
    pipeline_path: Path, sources: list[str | list[str]], stores: StorageDirectory
) -> dict[StorageDirectory, bytes]:
    """Check that a pipeline file owns its directory and its stores, or that they have no owner.

    Parameters
    ----------
    pipeline_path : Path
        The pipeline file, in its resolved directory.
    sources : list
        The file's ``[data] sources``, or the name of its experiment.
    stores : StorageDirectory
        The directory of the study's stores.

    Returns
    -------
    dict of StorageDirectory to bytes
        The content that the identity file of each of the two directories must have.

    Raises
    ------
    DistmarkovError
        If either directory belongs to another study.
    """
    owners = {
        directory: _read_identity(directory)
        for directory in (StorageDirectory.from_location(pipeline_path.parent), stores)
    }
    local_owner = owners[StorageDirectory.from_location(pipeline_path.parent)]
    identity = _Identity(local_owner.study_id if local_owner else uuid4().hex, pipeline_path, sources)
    for directory, owner in owners.items():
        if not (identity.is_successor_of(owner) if owner else _owns_legacy_results(identity, directory)):
            description = f"the study of {owner.pipeline_path}" if owner else "another study"
            raise DistmarkovError(f"{directory} holds {description}, which {pipeline_path} would replace. {_REMEDY}")
    return {directory: identity.encode(directory) for directory in owners}


@contextmanager
def claim_directories(pipeline_path: Path, sources: list[str | list[str]], stores: StorageDirectory) -> Iterator[None]:
    """Record a pipeline file as the owner of its directory and its stores, for the run in a ``with`` block.

    A first run that fails before it has stored anything releases the directories again. The parameters and the
    errors are those of `validate_identity`.
    """
    claimed_directories: list[StorageDirectory] = []
    try:
        for directory in dict.fromkeys([StorageDirectory.from_location(pipeline_path.parent), stores]):
            content = validate_identity(pipeline_path, sources, stores)[directory]
            if directory.read(_IDENTITY_FILE) is None and directory.create(_IDENTITY_FILE, content):
                claimed_directories.append(directory)
        # Validated again, since a concurrent first run may have created the files.
        for directory, content in validate_identity(pipeline_path, sources, stores).items():
            if directory.read(_IDENTITY_FILE) != content:
                directory.write(_IDENTITY_FILE, content)
        yield
    except DistmarkovError:
        for directory in claimed_directories:
            with suppress(DistmarkovError):
                if not list_versions(stores / "ensemble.zarr") and not read_summary(pipeline_path.parent):
                    directory.delete(_IDENTITY_FILE)
                    if directory.is_local:
                        with suppress(OSError):
                            Path(directory.url, METADATA_DIRECTORY).rmdir()
        raise
