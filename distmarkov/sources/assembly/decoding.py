"""Lazy frames that are decoded from source files, and validated, when they are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from distmarkov.arrays import Array, compute_offsets, split_ranges
from distmarkov.engine.graph import map_tasks
from distmarkov.ensemble.frames import Frames, ReadCost, compose_selections, take_columns
from distmarkov.errors import DistmarkovError
from distmarkov.sources.assembly.scanning import split_into_batches
from distmarkov.sources.discovery.files import BadFileError, FormatError, format_member, wrap_file_errors
from distmarkov.sources.readers import open_reader, should_use_processes
from distmarkov.sources.readers.reader import FrameData, Reader, Segment
from distmarkov.sources.readers.values import require_valid_rows

_MAX_COORDINATE_NM = 9999.0  # above this, float32 is coarser than the 0.001 nm of XTC
_READER_BUFFER_BYTES = 24 * 2**20
_BATCH_BYTES = 8 * 2**20


def read_valid_frames(reader: Reader, segment: Segment, frames: range, atoms: Array) -> FrameData:
    """Read `frames` of a segment. Raise `BadFileError`, naming the frame, for values that no simulation produces."""
    with wrap_file_errors(segment.file.path):
        values, boxes = reader.read(segment, frames, atoms)
        if segment.kind != "atoms":
            return _convert_rows(values, segment, frames), None
        _require_valid_coordinates(values, boxes, frames)
    return values, boxes if boxes is not None and boxes.any() else None


def _require_valid_coordinates(xyz: Array, boxes: Array | None, frames: range) -> None:
    rows = xyz.reshape(len(xyz), -1)
    with np.errstate(all="ignore"):
        squared_norms = np.vecdot(rows, rows)
    for row in np.flatnonzero(~((squared_norms > 0) & (squared_norms <= _MAX_COORDINATE_NM**2))).tolist():
        maximum = np.abs(rows[row]).max()
        if not 0 < maximum <= _MAX_COORDINATE_NM:
            description = "NaN" if np.isnan(maximum) else f"as large as {maximum:.3g} nm" if maximum else "all zero"
            raise FormatError(f"frame {frames[row]:,} has coordinates that are {description}")
    if boxes is not None and not (is_valid := np.abs(boxes) <= _MAX_COORDINATE_NM).all():
        frame = frames[is_valid.all(axis=(1, 2)).argmin()]
        raise FormatError(f"frame {frame:,} has a box that is NaN or larger than {_MAX_COORDINATE_NM:,.0f} nm")


def _convert_rows(values: Array, segment: Segment, frames: range) -> Array:
    """Validate `values`, and convert features to float32 and states to int32."""
    name = format_member(segment.member)
    with np.errstate(all="ignore"):
        if segment.kind == "features":
            values = values.astype(np.float32, copy=False)
        elif values.dtype.kind == "f":
            if not (is_integer := (values == np.rint(values)) & (np.abs(values) < 2**62)).all():
                row, column = np.argwhere(~is_integer)[0]
                raise FormatError(f"{name} has {values[row, column]} at frame {frames[row]:,}; expected integer states")
            values = values.astype(np.int64)
    try:
        require_valid_rows(values, name, frames.start, frames.step)
    except DistmarkovError as error:
        raise FormatError(str(error)) from None
    return values.astype(np.int32, copy=False) if segment.kind == "states" else values


@dataclass(frozen=True, eq=False)
class Decoder:
    """A conversion of source frames to rows of `width` columns. For coordinates it applies `featurize` to `atoms`."""

    width: int
    dtype: np.dtype[Any]
    atoms: Array = field(default_factory=lambda: np.empty(0, np.int64))
    featurize: Callable[[Array, Array | None], Array] | None = None

    @property
    def frame_bytes(self) -> int:
        """Return the memory per frame: three copies of its coordinates, and three of its row."""
        return 36 * len(self.atoms) + 12 * self.width

    @property
    def batch_size(self) -> int:
        """Return the number of frames to decode at a time."""
        return max(1, _BATCH_BYTES // self.frame_bytes)

    def decode_rows(self, reader: Reader, segment: Segment, frames: range) -> Array:
        """Decode and validate `frames`, and return their rows (frames, width)."""
        values, boxes = read_valid_frames(reader, segment, frames, self.atoms)
        if self.featurize is None:
            return values
        from distmarkov.features.molecules import BrokenMoleculeError

        try:
            rows = self.featurize(values, boxes)
        except BrokenMoleculeError as error:
            reason = f"in frame {frames[error.frame]:,}, {str(error).rstrip('.')}"
            raise BadFileError(segment.file.path, reason) from None
        with wrap_file_errors(segment.file.path):
            return _convert_rows(rows, replace(segment, kind="features"), frames)


@dataclass(frozen=True, eq=False)
class SourceFrames:
    """A concatenation of extents of segments, decoded on demand.

    Extent ``i`` has ``lengths[i]`` frames of ``segments[segment_indices[i]]``: frame ``first_frames[i]`` and every
    `stride`-th frame after it.
    """

    segments: Sequence[Segment]
    segment_indices: Array
    first_frames: Array
    lengths: Array
    stride: int
    decoder: Decoder
    holds_gil: bool
    columns: Array | None = None
    # The reader of the latest read, by path. It caches its position in the file.
    _cached_reader: dict[str, Reader] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceFrames, tuple(getattr(self, field.name) for field in fields(self) if field.init)

    @cached_property
    def _offsets(self) -> Array:
        return compute_offsets(self.lengths)

    @property
    def shape(self) -> tuple[int, int]:
        return int(self._offsets[-1]), self.decoder.width if self.columns is None else len(self.columns)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.decoder.dtype

    @cached_property
    def cost(self) -> ReadCost:
        segments = (self.segments[index] for index in np.unique(self.segment_indices).tolist())
        buffer_sizes = (segment.layout.get("held", _READER_BUFFER_BYTES + 48 * segment.width) for segment in segments)
        return ReadCost(self.decoder.frame_bytes, max(buffer_sizes, default=0), holds_gil=self.holds_gil)

    def _split_rows(self, starts: Array, lengths: Array) -> tuple[Array, Array, Array]:
        """Split row ranges at extent boundaries into segment indices, first frames and frame counts."""
        _, extents, offsets, counts = split_ranges(self._offsets, starts, lengths)
        return self.segment_indices[extents], self.first_frames[extents] + offsets * self.stride, counts

    def take_rows(self, starts: Array, lengths: Array) -> SourceFrames:
        """Select row ranges. The result references only the segments that they need."""
        indices, first_frames, counts = self._split_rows(starts, lengths)
        unique_indices, indices = np.unique(indices, return_inverse=True)
        segments = [self.segments[index] for index in unique_indices.tolist()]
        return replace(self, segments=segments, segment_indices=indices, first_frames=first_frames, lengths=counts)

    def read(self, start: int, stop: int) -> Array:
        extents = np.column_stack(self._split_rows(np.array([start]), np.array([stop - start])))
        rows, row, batch_size = np.empty((stop - start, self.shape[1]), self.dtype), 0, self.decoder.batch_size
        for index, first_frame, count in extents.tolist():
            segment, frames = self.segments[index], range(first_frame, first_frame + count * self.stride, self.stride)
            # The reader leaves the cache while it is in use, so that two threads never share it.
            reader = self._cached_reader.pop(segment.file.path, None) or open_reader(segment.file, segment.format)
            self._cached_reader.clear()
            for offset in range(0, count, batch_size):
                values = self.decoder.decode_rows(reader, segment, frames[offset : offset + batch_size])
                rows[row : row + len(values)] = take_columns(values, self.columns)
                row += len(values)
            self._cached_reader[segment.file.path] = reader
        return rows

    def slice_rows(self, start: int, stop: int) -> SourceFrames:
        return self.take_rows(np.array([start]), np.array([stop - start]))

    def select_columns(self, columns: Array) -> Frames:
        return replace(self, columns=compose_selections(self.columns, columns))


def should_decode_in_processes(segments: Sequence[Segment]) -> bool:
    """Return whether decoding `segments` holds the GIL for longer than processes take to start."""
    formats = {segment.file: segment.format for segment in segments}
    return should_use_processes((format, file.size) for file, format in formats.items())


def _collect_errors(frames: SourceFrames) -> dict[str, str]:
    errors: dict[str, str] = {}
    for start, count in zip(compute_offsets(frames.lengths).tolist(), frames.lengths.tolist(), strict=False):
        try:
            for row in range(start, start + count, frames.decoder.batch_size):
                frames.read(row, min(row + frames.decoder.batch_size, start + count))
        except BadFileError as error:
            errors.setdefault(*error.args)
    return errors


def find_decoding_errors(frames: SourceFrames) -> dict[str, str]:
    """Decode all `frames`, and return only the first error of each bad file, by path."""
    offsets = compute_offsets(frames.lengths).tolist()
    batches = split_into_batches((frames.lengths * frames.decoder.frame_bytes).tolist())
    windows = (frames.slice_rows(offsets[batch.start], offsets[batch.stop]) for batch in batches)
    tasks = [partial(_collect_errors, window) for window in windows]
    results = map_tasks(tasks, "checking files", processes=frames.holds_gil)
    return {path: reason for errors in reversed(results) for path, reason in errors.items()}
