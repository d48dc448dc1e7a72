"""Zarr, Dask and xarray arrays as frames that are read on demand."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, pairwise
from typing import Any

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.chunk_cache import ChunkCache
from distmarkov.ensemble.frames import Frames, ReadCost, compose_selections, take_columns
from distmarkov.errors import DistmarkovError
from distmarkov.sources.readers.values import remove_mask, require_float32_precision, require_valid_rows

_BATCH_BYTES = 16 * 2**20
_LABEL_BATCH_SIZE = 2**22


def _get_package_name(array: object) -> str:
    return type(array).__module__.partition(".")[0]


def is_lazy_array(array: object) -> bool:
    """Return whether `array` is a Zarr, Dask or xarray object, without importing those packages."""
    return _get_package_name(array) in ("zarr", "dask", "xarray")


@dataclass(frozen=True, eq=False)
class LazyFrames:
    """The rows `start` to `stop` of ``array[index]``, where `index` is empty or selects one stacked trajectory."""

    array: Any
    index: tuple[int, ...]
    name: str
    start: int
    stop: int
    columns: Array | None = None
    _cache: ChunkCache = field(default_factory=lambda: ChunkCache(1), init=False, repr=False)

    @property
    def _width(self) -> int:
        return int(np.prod(self.array.shape[len(self.index) + 1 :]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.stop - self.start, self._width if self.columns is None else len(self.columns)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.array.dtype.kind != "f":
            return np.dtype(np.int32)
        return np.dtype(np.float32 if self.array.dtype.itemsize <= 4 else np.float64)

    @property
    def _batch_size(self) -> int:
        """Return the rows per read: a multiple of the chunk length, since a chunk is read or computed in full."""
        chunk_shape = getattr(self.array, "chunksize", None) or getattr(self.array, "chunks", None)
        chunk_length = max(1, chunk_shape[len(self.index)]) if chunk_shape else 1
        return int(chunk_length * max(1, _BATCH_BYTES // (8 * chunk_length * self._width)))

    @property
    def cost(self) -> ReadCost:
        return ReadCost(16 * self.shape[1], 2 * self._batch_size * self._width * self.array.dtype.itemsize)

    def _read_batch(self, batch_index: int) -> Array:
        start = max(self.start, batch_index * self._batch_size)
        batch = self.array[(*self.index, slice(start, min(self.stop, (batch_index + 1) * self._batch_size)))]
        # This already runs in a task, so a Dask array is computed in the calling thread.
        batch = batch.compute(scheduler="synchronous") if _get_package_name(batch) == "dask" else batch
        rows = remove_mask(batch, self.name).reshape(-1, self._width)
        require_valid_rows(rows, self.name, start)
        return take_columns(rows, self.columns).astype(self.dtype, copy=False)

    def read(self, start: int, stop: int) -> Array:
        if start >= stop:
            return np.empty((0, self.shape[1]), self.dtype)
        rows = range(self.start + start, self.start + stop)
        return self._cache.read_rows(rows, self._batch_size, self._read_batch, self.start)

    def slice_rows(self, start: int, stop: int) -> Frames:
        return replace(self, start=self.start + start, stop=self.start + stop)

    def select_columns(self, columns: Array) -> Frames:
        return replace(self, columns=compose_selections(self.columns, columns))


def read_strided_rows(frames: Frames, rows: range) -> Array:
    """Read the evenly spaced `rows` in batches, which bounds the memory for the rows between them."""
    batch_size = max(1, _BATCH_BYTES // (frames.cost.frame_bytes * rows.step))
    batches = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
    arrays = [frames.read(batch[0], batch[-1] + 1)[:: rows.step].copy() for batch in batches]
    return np.concatenate([np.empty((0, frames.shape[1]), frames.dtype), *arrays])


@dataclass(frozen=True, eq=False)
class StridedFrames:
    """Every `stride`-th row of `source`, starting with the first."""

    source: Frames
    stride: int

    @property
    def shape(self) -> tuple[int, int]:
        return -(-self.source.shape[0] // self.stride), self.source.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    @property
    def cost(self) -> ReadCost:
        return replace(self.source.cost, buffer_bytes=self.source.cost.buffer_bytes + _BATCH_BYTES)

    def read(self, start: int, stop: int) -> Array:
        return read_strided_rows(self.source, range(start * self.stride, stop * self.stride, self.stride))

    def slice_rows(self, start: int, stop: int) -> Frames:
        bounds = (min(row * self.stride, self.source.shape[0]) for row in (start, stop))
        return StridedFrames(self.source.slice_rows(*bounds), self.stride)

    def select_columns(self, columns: Array) -> Frames:
        return StridedFrames(self.source.select_columns(columns), self.stride)


def _find_label_boundaries(labels: Any) -> list[int]:
    """Return 0, the rows at which the label changes, and the number of rows."""
    boundaries = [0]
    for start in range(0, len(labels), _LABEL_BATCH_SIZE):
        batch = np.asarray(labels[start : start + _LABEL_BATCH_SIZE + 1])
        boundaries += (start + 1 + np.flatnonzero(batch[1:] != batch[:-1])).tolist()
    return [*boundaries, len(labels)]


def split_lazy_array(array: Any, first_index: int, allow_stack: bool) -> tuple[list[LazyFrames], dict[str, list[Any]]]:
    """Return the trajectories in `array`, numbered from `first_index`, and its "columns" and "sites" labels, if any.

    With `allow_stack`, the array may have the shape (trajectories, frames, columns).
    """
    labels, boundaries = {}, None
    if hasattr(array, "data_vars"):
        if len(array.data_vars) != 1:
            raise DistmarkovError(
                f"The dataset has the variables {list(array.data_vars)}; expected one. Pass one of them, or combine "
                "them with to_dataarray().T."
            )
        array = next(iter(array.data_vars.values()))
    if not hasattr(array, "dtype") or len(array.shape) not in (1, 2, 2 + allow_stack) or np.isnan(array.shape).any():
        raise DistmarkovError(
            f"Trajectory {first_index} has type {type(array).__name__} and shape {getattr(array, 'shape', None)}; "
            "expected an array of a known shape, (frames,) or (frames, columns). Pass a list with one per trajectory."
        )
    if _get_package_name(array) == "xarray":
        coordinates = {name: coordinate for name, coordinate in array.coords.items() if coordinate.ndim == 1}
        if array.ndim > 1 and array.dims[-1] in ("time", "frame"):
            array = array.transpose(*array.dims[:-2], array.dims[-1], array.dims[-2])
        for label, name in (("columns", array.dims[-1]), ("sites", "site")):
            if array.ndim > 1 and name in coordinates and coordinates[name].dims == array.dims[-1:]:
                labels[label] = coordinates[name].values.tolist()
        if array.ndim < 3 and "trajectory" in coordinates and coordinates["trajectory"].dims == array.dims[:1]:
            boundaries = _find_label_boundaries(coordinates["trajectory"].variable)
        array = array.data if array.chunks else array.variable
    names = (f"Trajectory {index}" for index in count(first_index))
    if len(array.shape) == 3:
        return [LazyFrames(array, (row,), next(names), 0, array.shape[1]) for row in range(array.shape[0])], labels
    return [LazyFrames(array, (), next(names), *rows) for rows in pairwise(boundaries or [0, array.shape[0]])], labels


def require_storable_frames(frames: Frames) -> None:
    """Reject float64 features whose variation the float32 of a store would lose."""
    if frames.dtype == np.float64:
        require_float32_precision(partial(read_strided_rows, frames), frames.shape, "The ensemble")
