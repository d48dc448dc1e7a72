"""The rows of a stored Zarr array."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.chunk_cache import ChunkCache
from distmarkov.ensemble.frames import Frames, ReadCost, as_slice, compose_selections, take_columns
from distmarkov.storage.chunks import ChunkedArray


@dataclass(frozen=True, eq=False)
class StoredFrames:
    """Rows `start` to `stop` of a two-dimensional Zarr array."""

    array: ChunkedArray
    start: int
    stop: int
    columns: Array | None = None
    _cache: ChunkCache = field(default_factory=lambda: ChunkCache(2), init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredFrames, (self.array, self.start, self.stop, self.columns)

    @property
    def shape(self) -> tuple[int, int]:
        return self.stop - self.start, self.array.shape[1] if self.columns is None else len(self.columns)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def cost(self) -> ReadCost:
        chunk_rows, chunk_columns = self.array.chunks
        itemsize = self.dtype.itemsize
        return ReadCost(
            2 * self.shape[1] * itemsize, buffer_bytes=chunk_rows * (2 * self.shape[1] + chunk_columns) * itemsize
        )

    @cached_property
    def _column_groups(self) -> list[tuple[int, Array, Array | slice]]:
        """Return, for each needed column of the chunk grid, its index, the columns to read and their destination."""
        columns = np.arange(self.array.shape[1]) if self.columns is None else self.columns
        grid_columns, offsets = np.divmod(columns, self.array.chunks[1])
        targets = {int(index): np.flatnonzero(grid_columns == index) for index in np.unique(grid_columns)}
        return [(index, offsets[target], as_slice(target)) for index, target in targets.items()]

    def _read_chunk_row(self, grid_row: int) -> Array:
        """Read the selected columns of one row of the chunk grid."""
        if len(self._column_groups) == 1:
            grid_column, offsets, _ = self._column_groups[0]
            return take_columns(self.array.read_chunk((grid_row, grid_column)), offsets)
        rows = self.array.get_chunk_slices((grid_row, 0))[0]
        values = np.empty((rows.stop - rows.start, self.shape[1]), self.dtype)
        for grid_column, offsets, target in self._column_groups:
            values[:, target] = take_columns(self.array.read_chunk((grid_row, grid_column)), offsets)
        return values

    def read(self, start: int, stop: int) -> Array:
        if start >= stop:
            return np.empty((0, self.shape[1]), self.dtype)
        rows = range(self.start + start, self.start + stop)
        return self._cache.read_rows(rows, self.array.chunks[0], self._read_chunk_row)

    def slice_rows(self, start: int, stop: int) -> Frames:
        return replace(self, start=self.start + start, stop=self.start + stop)

    def select_columns(self, columns: Array) -> Frames:
        return replace(self, columns=compose_selections(self.columns, columns))
