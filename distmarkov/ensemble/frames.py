"""Lazy tables of rows: in memory, computed on demand, or joined from other tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from distmarkov.arrays import Array, compute_offsets, split_ranges

_MAX_OPEN_BUFFER_BYTES = 32 * 2**20


@dataclass(frozen=True)
class ReadCost:
    """The memory and concurrency costs of reading a table, from which the engine plans a pass.

    Attributes
    ----------
    frame_bytes : int
        The memory needed for each row being read, including the inputs that it is computed from.
    buffer_bytes : int
        The memory that a reader holds regardless of the number of rows read.
    in_memory : bool
        Whether the rows come from arrays in this process.
    holds_gil : bool
        Whether reading holds the GIL, so that local parallelism needs processes.
    """

    frame_bytes: int
    buffer_bytes: int = 0
    in_memory: bool = False
    holds_gil: bool = False


class Frames(Protocol):
    """A picklable table with one row for each frame of the concatenated trajectories."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def cost(self) -> ReadCost: ...

    def read(self, start: int, stop: int) -> Array:
        """Read the rows from `start` to `stop`. The caller must not modify the result."""

    def slice_rows(self, start: int, stop: int) -> Frames:
        """Return a lazy view that references only the rows from `start` to `stop`, to send to a worker."""

    def select_columns(self, columns: Array) -> Frames:
        """Return a lazy view of `columns`."""


def compose_selections(outer: Array | None, inner: Array) -> Array:
    """Return the original column indices that `inner` selects from the selection `outer`."""
    return inner if outer is None else outer[inner]


def as_slice(columns: Array) -> Array | slice:
    """Convert consecutive `columns` to a slice, which indexes without a copy. Return others unchanged."""
    if len(columns) and np.all(np.diff(columns) == 1):
        return slice(int(columns[0]), int(columns[-1]) + 1)
    return columns


def take_columns(rows: Array, columns: Array | None) -> Array:
    """Return the `columns` of `rows`, or all columns if it is None."""
    if columns is None:
        return rows
    index = as_slice(columns)
    return rows[:, index] if isinstance(index, slice) else np.take(rows, index, axis=1)


@dataclass(frozen=True, eq=False)
class MemoryFrames:
    """Rows of a NumPy array."""

    array: Array
    columns: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.array), self.array.shape[1] if self.columns is None else len(self.columns)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def cost(self) -> ReadCost:
        return ReadCost(self.shape[1] * self.array.itemsize, in_memory=True)

    def read(self, start: int, stop: int) -> Array:
        return take_columns(self.array[start:stop], self.columns)

    def slice_rows(self, start: int, stop: int) -> Frames:
        return MemoryFrames(self.array[start:stop], self.columns)

    def select_columns(self, columns: Array) -> Frames:
        columns = compose_selections(self.columns, columns)
        index = as_slice(columns)
        return MemoryFrames(self.array[:, index]) if isinstance(index, slice) else MemoryFrames(self.array, columns)


@dataclass(frozen=True, eq=False)
class MappedFrames:
    """Rows computed on demand, each from the same row of `source`."""

    source: Frames
    function: Callable[[Array], Array]
    width: int
    dtype: np.dtype[Any]
    columns: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape[0], self.width if self.columns is None else len(self.columns)

    @property
    def cost(self) -> ReadCost:
        cost = self.source.cost
        # The function may allocate a float64 copy of its input and of its output.
        return replace(cost, frame_bytes=cost.frame_bytes + 8 * (self.source.shape[1] + 2 * self.width))

    def read(self, start: int, stop: int) -> Array:
        values = self.function(make_read_only(self.source.read(start, stop)))
        return take_columns(values.reshape(stop - start, self.width), self.columns).astype(self.dtype, copy=False)

    def slice_rows(self, start: int, stop: int) -> Frames:
        return replace(self, source=self.source.slice_rows(start, stop))

    def select_columns(self, columns: Array) -> Frames:
        return replace(self, columns=compose_selections(self.columns, columns))


@dataclass(frozen=True, eq=False)
class JoinedFrames:
    """A concatenation of extents of other tables.

    Extent ``i`` is ``lengths[i]`` rows of ``tables[table_indices[i]]``, starting at row ``offsets[i]``.
    """

    tables: Sequence[Frames]
    table_indices: Array
    offsets: Array
    lengths: Array
    # Each reader caches chunks and each update adds a table, so only the most recently used readers stay open.
    _readers: dict[int, Frames] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedFrames, (self.tables, self.table_indices, self.offsets, self.lengths)

    @cached_property
    def _edges(self) -> Array:
        return compute_offsets(self.lengths)

    @property
    def shape(self) -> tuple[int, int]:
        return int(self._edges[-1]), self.tables[0].shape[1]

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*{table.dtype for table in self.tables})

    @cached_property
    def cost(self) -> ReadCost:
        costs = [table.cost for table in self.tables]
        buffer_sizes = [cost.buffer_bytes for cost in costs]
        return ReadCost(
            max(cost.frame_bytes for cost in costs),
            min(sum(buffer_sizes), _MAX_OPEN_BUFFER_BYTES + max(buffer_sizes)),
            all(cost.in_memory for cost in costs),
            any(cost.holds_gil for cost in costs),
        )

    def find_extents(self, starts: Array, lengths: Array) -> tuple[Array, Array, Array]:
        """Return the table indices, offsets and lengths of the extents that cover the specified row ranges."""
        _, extent_indices, offsets, extent_lengths = split_ranges(self._edges, starts, lengths)
        return self.table_indices[extent_indices], self.offsets[extent_indices] + offsets, extent_lengths

    def _read_extent(self, table_index: int, offset: int, length: int) -> Array:
        table, readers = self.tables[table_index], self._readers
        if not self.cost.buffer_bytes:
            return table.read(offset, offset + length)
        if (reader := readers.pop(table_index, None)) is None:
            reader, open_bytes = table.slice_rows(0, table.shape[0]), 0
            for open_index in reversed(list(readers)):
                open_bytes += self.tables[open_index].cost.buffer_bytes
                if open_bytes > _MAX_OPEN_BUFFER_BYTES:
                    readers.pop(open_index, None)
        readers[table_index] = reader
        return reader.read(offset, offset + length)

    def read(self, start: int, stop: int) -> Array:
        indices, offsets, lengths = self.find_extents(np.array([start]), np.array([stop - start]))
        if len(indices) == 1:
            return self._read_extent(int(indices[0]), int(offsets[0]), int(lengths[0])).astype(self.dtype, copy=False)
        rows = np.empty((stop - start, self.shape[1]), self.dtype)
        extents = np.column_stack([indices, offsets, lengths, compute_offsets(lengths)[:-1]]).tolist()
        # Sorted by table, so that each chunk is read once even if the extents alternate between tables.
        for table_index, offset, length, first_row in sorted(extents):
            rows[first_row : first_row + length] = self._read_extent(table_index, offset, length)
        return rows

    def slice_rows(self, start: int, stop: int) -> Frames:
        indices, offsets, lengths = self.find_extents(np.array([start]), np.array([stop - start]))
        if not len(indices):
            return self.tables[0].slice_rows(0, 0)
        used_indices, indices = np.unique(indices, return_inverse=True)
        starts, stops = np.full(len(used_indices), np.iinfo(np.int64).max), np.zeros(len(used_indices), np.int64)
        np.minimum.at(starts, indices, offsets)
        np.maximum.at(stops, indices, offsets + lengths)
        windows = zip(map(int, used_indices), starts.tolist(), stops.tolist(), strict=True)
        tables = [
            self.tables[index].slice_rows(window_start, window_stop) for index, window_start, window_stop in windows
        ]
        if len(indices) == 1 and tables[0].dtype == self.dtype:
            return tables[0]
        return JoinedFrames(tables, indices, offsets - starts[indices], lengths)

    def select_columns(self, columns: Array) -> Frames:
        return replace(self, tables=[table.select_columns(columns) for table in self.tables])


def merge_extents(table_indices: Array, offsets: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """Drop empty extents, and merge consecutive extents that are contiguous in the same table."""
    table_indices, offsets, lengths = (values[lengths > 0] for values in (table_indices, offsets, lengths))
    is_start = np.ones(len(lengths), bool)
    is_start[1:] = (table_indices[1:] != table_indices[:-1]) | (offsets[1:] != offsets[:-1] + lengths[:-1])
    return table_indices[is_start], offsets[is_start], np.diff(compute_offsets(lengths)[np.append(is_start, True)])


def concatenate_frames(tables: Sequence[Frames]) -> Frames:
    """Concatenate entire `tables` lazily."""
    if len(tables) == 1:
        return tables[0]
    lengths = np.array([table.shape[0] for table in tables], np.int64)
    return JoinedFrames(tables, np.arange(len(tables)), np.zeros_like(lengths), lengths)


def take_ranges(frames: Frames, starts: Array, lengths: Array) -> Frames:
    """Concatenate the specified row ranges of `frames` lazily."""
    if isinstance(frames, JoinedFrames):
        return JoinedFrames(frames.tables, *merge_extents(*frames.find_extents(starts, lengths)))
    return JoinedFrames([frames], *merge_extents(np.zeros_like(starts), starts, lengths))


def make_read_only(rows: Array) -> Array:
    """Return a read-only, C-contiguous view, so that kernels compile for only one array type."""
    view = np.ascontiguousarray(rows).view()
    view.flags.writeable = False
    return view
