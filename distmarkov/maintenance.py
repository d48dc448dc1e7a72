"""Verification of stores, and removal of the batches of failed runs and superseded versions."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain, pairwise
from math import prod
from pathlib import Path

import numpy as np
from dask.utils import format_bytes

from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.clusters.checks import PROBE_PREFIX
from distmarkov.engine.clusters.settings import parse_seconds
from distmarkov.engine.graph import map_tasks
from distmarkov.ensemble.store import get_batch_arrays
from distmarkov.errors import DamagedStoreError, DistmarkovError
from distmarkov.results.serialization import get_result_arrays
from distmarkov.storage import manifests
from distmarkov.storage.chunks import ChunkedArray, build_group_metadata
from distmarkov.storage.directory import Location, StorageDirectory

_MAX_STORE_DEPTH = 4  # the deepest level of a store below a study directory
_MAX_TASK_BYTES = 2**30
_SMALL_MANIFEST_BYTES = 4096
_BATCH_FILE = re.compile(r"([^/]+/)?zarr\.json|[^/]+/c(/\d+)+")
_PROBE_NAME = re.compile(rf"{re.escape(PROBE_PREFIX)}[0-9a-f]{{32}}")
_PROBE_FILE = re.compile(r"token|[0-9a-f]{32}")
_CLEAN_CLAIM = b"cleared"
# The keys of zarr.json that determine the values that other Zarr readers return.
_SIGNIFICANT_KEYS = ("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding", "fill_value")


@dataclass(frozen=True)
class VerificationResult:
    """Report the outcome of `verify`.

    Attributes
    ----------
    stores : list of str
        The stores that were checked.
    unfinished : list of str
        The stores of a study that have no commit yet, because their run is in progress or was stopped.
    n_chunks : int
        The number of chunks read.
    n_bytes : int
        The uncompressed size of their values.
    faults : list of str
        A message for each missing or corrupt file.
    """

    stores: list[str]
    unfinished: list[str]
    n_chunks: int
    n_bytes: int
    faults: list[str]

    @property
    def ok(self) -> bool:
        """Return whether no file is missing or corrupt."""
        return not self.faults

    def __str__(self) -> str:
        totals = f"Checked {self.n_chunks:,} chunks ({format_bytes(self.n_bytes)}) in {len(self.stores):,} stores"
        verdict = "all are intact." if self.ok else f"{len(self.faults):,} faults."
        return "\n".join([*self.faults, *(f"Not finished: {url}" for url in self.unfinished), f"{totals}: {verdict}"])


@dataclass(frozen=True)
class CleanResult:
    """Report the outcome of `clean`.

    Attributes
    ----------
    removed : list of str
        The directories that were removed, or that would be in a dry run.
    n_bytes : int
        Their total size.
    retained : list of str
        The unused directories that were not removed, because a run may still use them.
    dry_run : bool
        Whether this was a dry run, which removes nothing.
    """

    removed: list[str]
    n_bytes: int
    retained: list[str]
    dry_run: bool = False

    def __str__(self) -> str:
        verb = "Would remove" if self.dry_run else "Removed"
        suffix = f" Retained {len(self.retained):,} that a run may still be using." if self.retained else ""
        return f"{verb} {len(self.removed):,} unused directories ({format_bytes(self.n_bytes)}).{suffix}"


def _walk_directories(root: StorageDirectory, depth: int = _MAX_STORE_DEPTH) -> Iterator[tuple[str, StorageDirectory]]:
    """Yield each "store" at or below `root`, and each "probe" directory that a killed run did not remove."""
    names = root.list_children()
    yield from (("probe", root / name) for name in names if _PROBE_NAME.fullmatch(name))
    if ("manifests" in names or "batches" in names) and (
        manifests.is_distmarkov_store(root)
        or any(_is_zarr_batch(root, batch) for batch in manifests.list_batches(root))
    ):
        yield "store", root
    elif depth:
        for name in names:
            if not name.startswith(".") and (not root.is_local or Path(root.url, name).is_dir()):
                yield from _walk_directories(root / name, depth - 1)


def _find_stores_and_probes(location: Location | StorageDirectory) -> dict[str, list[StorageDirectory]]:
    """Return the directories at or below `location`, under the keys "store" and "probe"."""
    directories: dict[str, list[StorageDirectory]] = {"store": [], "probe": []}
    for kind, directory in _walk_directories(root := StorageDirectory.from_location(location)):
        directories[kind].append(directory)
    if not directories["store"]:
        raise DistmarkovError(f"There is no distmarkov store at or below {root}. Check the path.")
    return directories


def _contains_only(directory: StorageDirectory, pattern: re.Pattern[str]) -> bool:
    """Return whether `directory` is no link or file, and the relative path of every file below it matches."""
    if directory.is_local and (Path(directory.url).is_symlink() or Path(directory.url).is_file()):
        return False
    return all(pattern.fullmatch(name) for name, _, _ in directory.list_files())


def _is_zarr_batch(store: StorageDirectory, batch: str) -> bool:
    """Return whether `batch` contains nothing but Zarr metadata and chunks."""
    return _contains_only(manifests.get_batch_directory(store, batch), _BATCH_FILE)


def _extract_significant_metadata(content: bytes) -> list[object]:
    document = json.loads(content)
    codecs = [(codec["name"], codec.get("configuration", {}).get("endian")) for codec in document.get("codecs", [])]
    return [*(document.get(key) for key in _SIGNIFICANT_KEYS), codecs]


def _verify_metadata(store: StorageDirectory, batch: str, arrays: list[ChunkedArray]) -> list[str]:
    """Return a message for each Zarr metadata file of `batch` that is missing or does not describe `arrays`."""
    members = {
        array.directory.url.rpartition("/")[2]: (array, [f"axis_{axis}" for axis in range(len(array.shape))])
        for array in arrays
    }
    messages = []
    for name, expected in build_group_metadata(f"batches/{batch}", members, {}).items():
        actual = store.read(name)
        with suppress(ValueError, KeyError, AttributeError, TypeError):
            if _extract_significant_metadata(actual or b"") == _extract_significant_metadata(expected):
                continue
        messages.append(
            f"The Zarr metadata {store}/{name} is {'missing' if actual is None else 'corrupt'}. distmarkov reads "
            "the store without it, but other programs need it. Restore it from a backup."
        )
    return messages


def _verify_chunks(array: ChunkedArray, flat_indices: range) -> list[str]:
    messages = []
    for flat_index in flat_indices:
        try:
            array.read_chunk([int(i) for i in np.unravel_index(flat_index, array.grid_shape)])
        except DamagedStoreError as error:
            messages.append(str(error))
    return messages


def _get_arrays_by_batch(store: StorageDirectory) -> dict[str, list[ChunkedArray]]:
    """Return the arrays of the latest version of `store`, by batch."""
    manifest = manifests.read_manifest(store)
    if manifest.kind == "result":
        return {manifest.batches[0]: list(get_result_arrays(store, manifest).values())}
    return {batch: [array] for batch, array in zip(manifest.batches, get_batch_arrays(store, manifest), strict=True)}


def verify(location: Location | StorageDirectory) -> VerificationResult:
    """Check every chunk and all Zarr metadata of the latest version of one or more stores.

    Parameters
    ----------
    location : str or path-like
        The path or URL of a store, or of a study directory to check every store below it.

    Returns
    -------
    VerificationResult
        The checked stores, and a message for each missing or corrupt file.

    Raises
    ------
    DistmarkovError
        If there is no store at or below `location`.
    """
    stores = _find_stores_and_probes(location)["store"]
    # A writer claims its batch just before it commits, so a store without a claim has not lost a manifest.
    checked = [store for store in stores if manifests.list_versions(store) or _has_writer_claim(store)] or stores
    messages: list[str] = []
    tasks: list[partial[list[str]]] = []
    arrays: list[ChunkedArray] = []
    for store in checked:
        try:
            for batch, members in _get_arrays_by_batch(store).items():
                tasks.append(partial(_verify_metadata, store, batch, members))
                arrays += members
        except DamagedStoreError as error:
            messages.append(str(error))
    n_bytes = sum(prod(array.shape) * array.dtype.itemsize for array in arrays)
    task_bytes = min(_MAX_TASK_BYTES, n_bytes // (4 * get_capacity().n_slots))
    for array in arrays:
        indices = range(prod(array.grid_shape))
        task_chunks = max(1, task_bytes // (prod(array.chunks) * array.dtype.itemsize))
        tasks += [partial(_verify_chunks, array, indices[i : i + task_chunks]) for i in indices[::task_chunks]]
    messages = list(dict.fromkeys(chain(messages, *map_tasks(tasks, "checking chunks"))))
    n_chunks = sum(prod(array.grid_shape) for array in arrays)
    unfinished = [store.url for store in stores if store not in checked]
    return VerificationResult([store.url for store in checked], unfinished, n_chunks, n_bytes, messages)


def _has_writer_claim(store: StorageDirectory) -> bool:
    claims = (store.read(f"claims/{batch}") for batch in manifests.list_batches(store) if _is_zarr_batch(store, batch))
    return any(claim not in (None, _CLEAN_CLAIM) for claim in claims)


def _measure_directory(directory: StorageDirectory) -> tuple[int, datetime]:
    """Return the total size in bytes and the latest modification time of the files in `directory`."""
    files = [(size, modified) for _, size, modified in directory.list_files()]
    if directory.is_local:  # listings omit a first chunk that is still being written
        with directory.wrap_errors("list files"), suppress(FileNotFoundError):
            files.append((0, datetime.fromtimestamp(Path(directory.url).stat().st_mtime, UTC)))
    return sum(size for size, _ in files), max((modified for _, modified in files), default=datetime.now(UTC))


def _find_unused_batches(store: StorageDirectory, cutoff: datetime) -> tuple[dict[str, bool], int]:
    """Map each batch that the latest version does not use to whether it was in use after `cutoff`.

    Also returns the latest version number, or 0 if there is none.
    """
    batches, versions = manifests.list_batches(store), manifests.list_versions(store)
    commit_times = {name: modified for name, _, modified in (store / "manifests").list_files()}
    current: set[str] = set()
    recent: set[str] = set()
    for version in reversed(versions):
        (current if version == versions[-1] else recent).update(manifests.read_manifest(store, version=version).batches)
        if commit_times[f"{version:08d}.json"] <= cutoff:
            break
    unused = [name for name in batches if name not in current and _is_zarr_batch(store, name)]
    return {name: name in recent for name in unused}, max(versions, default=0)


def _retire_manifests(store: StorageDirectory, cutoff: datetime) -> None:
    """Replace the large manifests of versions superseded before `cutoff` by stubs. Each lists every source."""
    files = {name: (size, modified) for name, size, modified in (store / "manifests").list_files()}
    entries = [(version, *files.get(f"{version:08d}.json", (0, cutoff))) for version in manifests.list_versions(store)]
    for (version, size, _), (_, _, superseded_time) in pairwise(entries):
        if size > _SMALL_MANIFEST_BYTES and superseded_time <= cutoff:
            manifests.retire_manifest(store, version)


def _claim_for_removal(store: StorageDirectory, batch: str, latest_version: int, *, dry_run: bool) -> bool:
    """Claim `batch` for removal, and return False if a writer claimed it for a commit that can still succeed."""
    if not dry_run:
        store.create(f"claims/{batch}", _CLEAN_CLAIM)
    claim = store.read(f"claims/{batch}") or _CLEAN_CLAIM
    return claim == _CLEAN_CLAIM or (claim.isdigit() and int(claim) <= latest_version)


def clean(
    location: Location | StorageDirectory, *, older_than: str | float | timedelta = "1 day", dry_run: bool = False
) -> CleanResult:
    """Delete the batches of failed runs and superseded versions.

    The latest version is never changed. Concurrent runs cannot corrupt a store: a run whose batch was deleted fails
    at its commit. A batch is deleted only if its store has a valid manifest or a writer's marker, and it contains only
    Zarr files.

    Parameters
    ----------
    location : str or path-like
        The path or URL of a store, or of a study directory to clean every store below it.
    older_than : str, float or datetime.timedelta
        The minimum time since a batch was written or its version was superseded, in seconds or as a string such
        as "12 h". It should exceed the duration of any run that reads or writes the store.
    dry_run : bool
        Whether to report what would be removed without removing it.

    Returns
    -------
    CleanResult
        The removed and the retained directories.

    Raises
    ------
    DistmarkovError
        If there is no store at or below `location`, or `older_than` is not a duration.
    DamagedStoreError
        If a manifest is corrupt. Nothing is then deleted.
    """
    cutoff = datetime.now(UTC) - timedelta(seconds=parse_seconds(older_than))
    directories = _find_stores_and_probes(location)
    stores = [store for store in directories["store"] if manifests.is_distmarkov_store(store)]
    candidates: list[tuple[StorageDirectory, Callable[[], bool]]] = [
        (probe, lambda: True) for probe in directories["probe"] if _contains_only(probe, _PROBE_FILE)
    ]
    removed, retained, n_bytes = [], [], 0
    # Every manifest is read before anything is deleted, so a corrupt one prevents all deletions.
    for store in stores:
        unused_batches, latest_version = _find_unused_batches(store, cutoff)
        for batch, was_recently_used in unused_batches.items():
            directory = manifests.get_batch_directory(store, batch)
            if was_recently_used:
                retained.append(directory.url)
            else:
                claim_batch = partial(_claim_for_removal, store, batch, latest_version, dry_run=dry_run)
                candidates.append((directory, claim_batch))
    for directory, claim_directory in candidates:
        size, modified = _measure_directory(directory)
        if modified > cutoff or not claim_directory():
            retained.append(directory.url)
            continue
        if not dry_run:
            directory.remove()
        removed.append(directory.url)
        n_bytes += size
    for store in () if dry_run else stores:
        _retire_manifests(store, cutoff)
    return CleanResult(removed, n_bytes, retained, dry_run)
