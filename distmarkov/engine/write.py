"""Map passes: computing the rows of an ensemble into a store or into memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from uuid import uuid4

import numpy as np
import psutil
from dask.utils import format_bytes

from distmarkov.arrays import Array, compute_offsets, find_range_index
from distmarkov.engine.blocks import PassRequirements, Span, plan_spans
from distmarkov.engine.capacity import get_active_client
from distmarkov.engine.graph import map_tasks
from distmarkov.engine.settings import get_setting
from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.ensemble.frames import Frames, MemoryFrames, concatenate_frames, merge_extents, take_ranges
from distmarkov.ensemble.store import (
    choose_chunk_shape,
    get_batch_arrays,
    load_ensemble,
    load_frames,
    serialize_ensemble,
)
from distmarkov.errors import CommitConflictError, DamagedStoreError, DistmarkovError, TooLargeError
from distmarkov.storage import manifests
from distmarkov.storage.chunks import ChunkedArray, write_group
from distmarkov.storage.directory import Location, StorageDirectory
from distmarkov.storage.hashing import hash_json

type _ErrorTypes = tuple[type[BaseException], ...]


def _read_span(span: Span) -> Array:
    rows = np.empty(span.frames.shape, span.frames.dtype)
    for block in span.read_blocks():
        rows[block.start - span.start :][: block.n_owned] = block.data
    return rows


def compute(ens: Ensemble) -> Ensemble:
    """Evaluate all frames of an ensemble in parallel, into the memory of this process.

    Parameters
    ----------
    ens : Ensemble
        A lazy or stored ensemble.

    Returns
    -------
    Ensemble
        The same trajectories, backed by NumPy arrays.

    Raises
    ------
    TooLargeError
        If the frames do not fit in the available memory.
    """
    ens = require_ensemble(ens)
    required_bytes = ens.n_frames * ens.n_columns * ens.frames.dtype.itemsize
    if required_bytes > (available_bytes := psutil.virtual_memory().available):
        raise TooLargeError(
            f"The frames need {format_bytes(required_bytes)}, and {format_bytes(available_bytes)} is available. "
            "Write them to a store with store_ensemble instead."
        )
    spans = plan_spans(ens, PassRequirements(), "computing frames")
    tasks = [partial(_read_span, span) for span in spans]
    arrays = map_tasks(tasks, "computing frames", processes=ens.frames.cost.holds_gil)
    return replace(ens, frames=concatenate_frames([MemoryFrames(array) for array in arrays]))


def _is_chunk_row_valid(array: ChunkedArray, grid_row: int) -> bool:
    """Return whether every chunk in one row of the chunk grid exists and passes its checksum."""
    try:
        for grid_column in range(array.grid_shape[1]):
            array.read_chunk((grid_row, grid_column))
    except DamagedStoreError:
        return False
    return True


def _write_span(array: ChunkedArray, span: Span) -> int:
    """Write `span` from its first missing or corrupt chunk on, and return the number of rows written."""
    chunk_rows, chunk_columns = array.chunks
    while span.n_owned and _is_chunk_row_valid(array, span.start // chunk_rows):
        span = span.skip_rows(min(chunk_rows, span.n_owned))
    buffer, n_buffered, grid_row = np.empty((chunk_rows, array.shape[1]), array.dtype), 0, span.start // chunk_rows
    for block in span.read_blocks():
        rows = block.data
        while n_copied := min(len(rows), chunk_rows - n_buffered):
            try:
                with np.errstate(over="raise"):
                    buffer[n_buffered : n_buffered + n_copied] = rows[:n_copied]
            except FloatingPointError:
                raise DistmarkovError("A feature exceeds 3.4e38, the float32 limit of a store. Rescale it.") from None
            rows, n_buffered = rows[n_copied:], n_buffered + n_copied
            if n_buffered == chunk_rows or grid_row * chunk_rows + n_buffered == array.shape[0]:
                for grid_column, start in enumerate(range(0, array.shape[1], chunk_columns)):
                    array.write_chunk((grid_row, grid_column), buffer[:n_buffered, start : start + chunk_columns])
                n_buffered, grid_row = 0, grid_row + 1
    return span.n_owned


def _derive_batch_name(directory: StorageDirectory, identity: object) -> str:
    """Return the first name derived from `identity` that `clean` has not claimed."""
    names = (hash_json(identity, attempt, length=32) for attempt in count())
    return next(name for name in names if (directory.read(f"claims/{name}") or b"0").isdigit())


def _write_batch(ens: Ensemble, frames: Frames, array: ChunkedArray, label: str) -> int:
    """Write `frames`, a subset of the rows of `ens`, to `array`. Return the number of rows computed."""
    batch = replace(ens, frames=frames, lengths=np.array([frames.shape[0]]))
    requirements = PassRequirements(value_bytes=array.chunks[0] * frames.shape[1])
    spans = plan_spans(batch, requirements, label, row_alignment=array.chunks[0])  # no two tasks write the same chunk
    tasks = [partial(_write_span, array, span) for span in spans]
    n_computed = sum(map_tasks(tasks, label, processes=frames.cost.holds_gil))
    if get_active_client() is not None and array.directory.is_local:
        n_visible = sum(name.startswith("c/") for name, _, _ in array.directory.list_files())
        if n_visible < (n_expected := int(np.prod(array.grid_shape))):
            raise DistmarkovError(
                f"The workers wrote {n_expected:,} chunks to {array.directory}, and this process sees {n_visible:,}: "
                "they do not share that directory. Put the store on a shared file system or in an object store."
            )
    return n_computed


def store_ensemble(ens: Ensemble, store: Location | StorageDirectory, *, label: str = "writing frames") -> Ensemble:
    """Evaluate an ensemble into a new Zarr store.

    An existing store is never overwritten, and a failed call commits nothing.

    Parameters
    ----------
    ens : Ensemble
        The trajectories to store.
    store : str or path-like
        A new path, or a URL such as ``s3://bucket/frames.zarr``.
    label : str
        The name of the pass in progress bars and messages.

    Returns
    -------
    Ensemble
        The stored ensemble: float32 for features, int32 for states.

    Raises
    ------
    DistmarkovError
        If `store` contains a committed store or other files, `ens` has no frames, or a value overflows float32.
    """
    directory = StorageDirectory.from_location(store)
    require_new_store(directory)
    return update_ensemble(require_ensemble(ens), directory, None, np.empty((0, 3), np.int64), label=label)[0]


def materialize_ensemble(ens: Ensemble, store: Location | StorageDirectory | None, label: str) -> Ensemble:
    """Write `ens` to `store`, if any. Otherwise evaluate in-memory sources and leave the others lazy."""
    if store is not None:
        return store_ensemble(ens, store, label=label)
    return compute(ens) if ens.frames.cost.in_memory else ens


def require_new_store(directory: StorageDirectory) -> None:
    """Raise if `directory` contains a committed store, or files that distmarkov did not write."""
    manifests.require_store_or_empty(directory)
    if manifests.list_versions(directory):
        raise DistmarkovError(f"{directory} already holds a store. Open it with open_ensemble, or choose a new path.")


def update_ensemble(
    ens: Ensemble,
    directory: StorageDirectory,
    base: manifests.Manifest | None,
    reused_rows: Array,
    *,
    label: str,
    identity: str | None = None,
    before_commit: Callable[[], None] = lambda: None,
) -> tuple[Ensemble, int]:
    """Commit `ens` as the version after `base`, computing only the rows that `base` lacks.

    Parameters
    ----------
    ens : Ensemble
        The complete content of the new version.
    directory : StorageDirectory
        The store.
    base : Manifest or None
        The latest version, or None for a new store.
    reused_rows : ndarray of shape (n_ranges, 3)
        The sorted row ranges that are already stored: start in `ens`, start in `base`, and length.
    label : str
        The name of the pass in progress bars and messages.
    identity : str, optional
        A string that changes whenever the rows of `ens` do. With it, the chunks of a failed attempt are
        retained, and the next attempt computes only the remaining ones.
    before_commit : callable
        Called after the rows are written. It raises `CommitConflictError` to prevent the commit.

    Returns
    -------
    stored : Ensemble
        The committed version.
    n_computed : int
        The number of rows that were computed.
    """
    if not ens.n_frames:
        raise DistmarkovError("There are no frames to store; expected at least one.")
    new_starts, base_starts, reused_lengths = reused_rows.T
    gap_starts = np.append(0, new_starts + reused_lengths)
    gap_lengths = np.append(new_starts, ens.n_frames) - gap_starts
    batches, arrays = ([], []) if base is None else (base.batches, get_batch_arrays(directory, base))
    # Each column is an extent (start in `ens`, batch index, offset, length): first the gaps, which form the new batch.
    gap_offsets = compute_offsets(gap_lengths)[:-1]
    extents = np.stack([gap_starts, np.full_like(gap_starts, len(batches)), gap_offsets, gap_lengths])
    if base is None:
        manifests.mark_store(directory)
    else:
        reused_extents = load_frames(directory, base).find_extents(base_starts, reused_lengths)
        starts = _compute_extent_starts(new_starts, reused_lengths, reused_extents[2])
        extents = np.hstack([extents, [starts, *reused_extents]])
    batch_indices, offsets, lengths = merge_extents(*extents[1:, np.argsort(extents[0], kind="stable")])

    version, new_batches, n_computed = base.version + 1 if base else 1, [], 0
    if gap_lengths.any():
        frames = take_ranges(ens.frames, gap_starts, gap_lengths)
        chunk_shape = tuple(get_setting("chunk_shape") or choose_chunk_shape(frames))
        batch_identity = [identity, version, reused_rows.tolist(), frames.shape, chunk_shape]
        batch = uuid4().hex if identity is None else _derive_batch_name(directory, batch_identity)
        dtype = np.dtype(np.float32 if ens.kind == "features" else np.int32)
        array_directory = manifests.get_batch_directory(directory, batch) / ens.kind
        arrays.append(ChunkedArray(array_directory, frames.shape, chunk_shape, dtype))
        new_batches.append(batch)
        with _remove_batches_on((BaseException,) if identity is None else (), directory, new_batches):
            n_computed = _write_batch(ens, frames, arrays[-1], label)
            attributes = {"columns": list(ens.columns), "sites": list(ens.sites), "dt": ens.dt and str(ens.dt)}
            write_group(directory, f"batches/{batch}", {ens.kind: (arrays[-1], ("frame", "column"))}, attributes)
    used_indices, batch_indices = np.unique(batch_indices, return_inverse=True)
    content = serialize_ensemble(ens, [arrays[i] for i in used_indices], (batch_indices, offsets, lengths))
    manifest = manifests.Manifest(version, "ensemble", [(batches + new_batches)[i] for i in used_indices], content)
    # The run that won a conflict may use the same batch if it has an identity, so only `clean` removes such a batch.
    with _remove_batches_on((CommitConflictError,) if identity is None else (), directory, new_batches):
        before_commit()
        manifests.commit_manifest(directory, manifest, new_batches)
    return load_ensemble(directory, manifest), n_computed


def _compute_extent_starts(starts: Array, lengths: Array, extent_lengths: Array) -> Array:
    """Return the first row of each extent, where the ranges (`starts`, `lengths`) were split into `extent_lengths`."""
    extent_offsets, edges = compute_offsets(extent_lengths)[:-1], compute_offsets(lengths)
    range_indices = find_range_index(edges, extent_offsets)
    return np.asarray(starts[range_indices] + extent_offsets - edges[range_indices])


@contextmanager
def _remove_batches_on(errors: _ErrorTypes, directory: StorageDirectory, batches: list[str]) -> Iterator[None]:
    try:
        yield
    except errors:
        for batch in batches:
            with suppress(DistmarkovError):  # the original error is the one to report
                manifests.get_batch_directory(directory, batch).remove()
        raise
