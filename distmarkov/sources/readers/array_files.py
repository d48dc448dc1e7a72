"""The readers for features and states in NumPy files and Zarr arrays. Nothing is unpickled."""

import io
import zipfile
import zlib
from abc import abstractmethod
from collections.abc import Buffer, Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import IO, Any, Literal

import google_crc32c
import numpy as np
from numpy.lib import format as npy_format

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError
from distmarkov.sources.discovery.files import FormatError, SourceFile, format_member
from distmarkov.sources.discovery.listing import list_descendants
from distmarkov.sources.discovery.paths import make_natural_key
from distmarkov.sources.readers import column_names, column_roles
from distmarkov.sources.readers.reader import ArrayOptions, FrameData, Reader, Segment, SegmentMetadata, make_slice
from distmarkov.sources.readers.values import require_float32_precision
from distmarkov.storage.directory import StorageDirectory

_BATCH_BYTES = 16 * 2**20
_MAX_NPZ_ARRAY_BYTES = 2 * 2**30  # an array in an .npz file is decompressed in full
_SAMPLE_VALUES = 2**20  # at the start of an array, from which the roles of its columns are inferred
_MAX_NPY_HEADER_BYTES = 10_016

type _ArrayDescription = tuple[str, tuple[int, ...], np.dtype[Any]]


def count_unpadded_frames(states: Array) -> int:
    """Count the frames of `states` (frames, sites) before the trailing rows of -1."""
    return int(np.flatnonzero((states != -1).any(axis=1)).max(initial=-1)) + 1


def require_storable_segment(reader: Reader, segment: Segment, dtype: np.dtype[Any]) -> Segment:
    """Return `segment`, unless converting it from `dtype` to float32 would lose the variation of a feature."""
    if segment.kind == "features" and not np.can_cast(dtype, np.float32):
        shape = segment.n_frames, segment.width
        try:
            require_float32_precision(partial(reader.read_rows, segment), shape, format_member(segment.member))
        except DistmarkovError as error:
            raise FormatError(str(error)) from None
    return segment


class _ArrayReader(Reader):
    """A reader of a file of arrays, each of which is one trajectory or a stack of trajectories."""

    @abstractmethod
    def _iter_arrays(self) -> Iterator[_ArrayDescription]:
        """Yield the name, shape and dtype of each array."""

    @abstractmethod
    def _read_slice(self, name: str, index: tuple[Any, ...]) -> Array:
        """Read `index` of an array: a slice of frames, preceded by the row if the array is a stack."""

    def _make_layout(self, name: str, n_bytes: int, is_stack: bool) -> dict[str, Any]:
        """Make the `Segment.layout` of the array `name`, which has `n_bytes` uncompressed."""
        return {"array": name, "held": _BATCH_BYTES}

    def scan(self, options: ArrayOptions) -> Iterator[SegmentMetadata]:
        is_stack = options.rows == "trajectories"
        for name, shape, dtype in self._iter_arrays():
            if dtype.kind not in "fiub":
                content = "pickled objects, which are never loaded" if dtype.hasobject else dtype
                raise FormatError(
                    f"{format_member(name)} holds {content}; expected floats or integers, in one array per trajectory"
                )
            if len(shape) - is_stack not in (1, 2) or 0 in shape[1 + is_stack :]:
                raise FormatError(
                    f"{format_member(name)} has the shape {shape}; expected (frames,) or (frames, columns), or with "
                    "rows='trajectories' an additional leading axis"
                )
            is_features = dtype.kind == "f" or options.periodic_columns
            kind: Literal["features", "states"] = options.kind or ("features" if is_features else "states")
            width = shape[-1] if len(shape) - is_stack == 2 else 1
            layout = self._make_layout(name, int(np.prod(shape)) * dtype.itemsize, is_stack)
            if not is_stack:
                self._reject_auxiliary_array(name, shape)
                segment = Segment(self.file, self.format, name, kind, shape[0], width, layout)
                yield self._scan_columns(segment, dtype, options)
                continue
            for row in range(shape[0]):
                length = shape[1]
                if kind == "states":
                    length = count_unpadded_frames(self._read_slice(name, (row, slice(length))).reshape(length, width))
                segment = Segment(self.file, self.format, f"{name}[{row}]", kind, length, width, layout | {"row": row})
                yield self._scan_columns(segment, dtype, options)

    def _scan_columns(self, segment: Segment, dtype: np.dtype[Any], options: ArrayOptions) -> SegmentMetadata:
        """Select the data columns of `segment`, and find its time column and its periodic columns."""
        if not segment.n_frames:
            return SegmentMetadata(segment)
        row_count = min(segment.n_frames, max(column_roles.MIN_INCREASING_ROWS, _SAMPLE_VALUES // segment.width))
        sample, names = self.read_rows(segment, range(row_count)), [""] * segment.width
        try:
            indices, time_column, notes = column_roles.select_columns(sample, names, options)
            periods = column_roles.find_periods(sample, names, indices, options) if segment.kind == "features" else {}
        except DistmarkovError as error:
            raise FormatError(str(error)) from None
        times = None
        if time_column is not None:
            times = np.concatenate([rows[:, time_column].astype(np.float64) for rows in self._iter_batches(segment)])
        if indices != list(range(segment.width)):
            segment = replace(
                segment, width=len(indices), layout={**segment.layout, "columns": indices, "width": segment.width}
            )
        labels: dict[str, object] = {
            "notes": [f"{segment.path}: {note}" for note in notes],
            "unitless": times is not None,
        }
        labels["periods"] = [[index, periods[column]] for index, column in enumerate(indices) if column in periods]
        resolution = None if times is None or dtype == np.float32 else 1e-14 * float(np.abs(times).max())
        return SegmentMetadata(require_storable_segment(self, segment, dtype), times, resolution, labels=labels)

    def _reject_auxiliary_array(self, name: str, shape: tuple[int, ...]) -> None:
        """Reject an array of times or biases, beside which the other arrays could be either columns or trajectories."""
        if shape[1:] in ((), (1,)) and column_names.find_bias_columns([name], np.zeros((1, 1)), "")[0]:
            raise FormatError(
                f"its array {name!r} holds a bias or weights; expected a trajectory in each array. Save the file "
                "without it. The kinetics of a biased run are not physical"
            )
        is_time_name = column_names.is_time_name(name) or column_names.normalize_name(name) in ("times", "ts")
        is_candidate = is_time_name or column_names.is_index_name(name) or column_names.is_possible_time_name(name)
        first_frames = slice(0, min(shape[0], 1000))
        if (
            is_candidate
            and shape[1:] in ((), (1,))
            and column_roles.is_increasing(self._read_slice(name, (first_frames,)))
        ):
            raise FormatError(
                f"its array {name!r} holds times or frame numbers; expected a trajectory in each array. Save the "
                "file without it, with the columns of one trajectory in one array (np.column_stack), and give dt"
            )

    def read(self, segment: Segment, frames: range, atoms: Array) -> FrameData:
        stack_index = [segment.layout["row"]] if "row" in segment.layout else []
        values = self._read_slice(segment.layout["array"], (*stack_index, make_slice(frames)))
        width = segment.layout.get("width", segment.width)
        if values.size != len(frames) * width:
            raise FormatError("it has changed since the ingest was planned")
        return values.reshape(len(frames), width)[:, segment.layout.get("columns", slice(None))], None

    def _iter_batches(self, segment: Segment) -> Iterator[Array]:
        batch_size = max(1, _BATCH_BYTES // (8 * segment.layout.get("width", segment.width)))
        frames = range(segment.n_frames)
        return (self.read_rows(segment, frames[start : start + batch_size]) for start in frames[::batch_size])

    def iter_content(self, segment: Segment) -> Iterator[Buffer]:
        for index, rows in enumerate(self._iter_batches(segment)):
            if not index:
                yield f"{rows.dtype.str} {segment.width};".encode()
            yield np.ascontiguousarray(rows).view(np.uint8).data

    def compute_crc(self, segment: Segment) -> int:
        crc = 0
        for rows in self._iter_batches(segment):
            crc = google_crc32c.extend(crc, rows.tobytes())
        return int(crc)


def _read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the dtype."""
    try:
        is_version_1 = npy_format.read_magic(stream) == (1, 0)
        return (npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0)(stream)
    except Exception:  # the header is a Python literal, and its parser raises many types of exception
        raise FormatError("it is not in NumPy's format") from None


class NpyReader(_ArrayReader):
    """A reader of one array, by byte ranges."""

    format = "npy"

    @cached_property
    def _header(self) -> tuple[int, tuple[int, ...], bool, np.dtype[Any]]:
        """Return the offset of the data, followed by the result of `_read_npy_header`."""
        stream = io.BytesIO(self.file.read(0, _MAX_NPY_HEADER_BYTES).tobytes())
        shape, is_fortran, dtype = _read_npy_header(stream)
        if not dtype.hasobject and stream.tell() + int(np.prod(shape)) * dtype.itemsize > self.file.size:
            raise FormatError(f"it is truncated: {self.file.size:,} bytes do not hold an array of the shape {shape}")
        return stream.tell(), shape, is_fortran, dtype

    def _iter_arrays(self) -> Iterator[_ArrayDescription]:
        _, shape, _, dtype = self._header
        yield "", shape, dtype

    def _read_elements(self, start: int, count: int) -> Array:
        offset, _, _, dtype = self._header
        return self.file.read(offset + start * dtype.itemsize, count * dtype.itemsize).view(dtype)

    @cached_property
    def _fortran_array(self) -> Array:
        _, shape, _, _ = self._header
        return self._read_elements(0, int(np.prod(shape))).reshape(shape, order="F")

    def _make_layout(self, name: str, n_bytes: int, is_stack: bool) -> dict[str, Any]:
        _, _, is_fortran, _ = self._header
        return {"array": name, "held": self.file.size if is_stack and is_fortran else _BATCH_BYTES}

    def _read_slice(self, name: str, index: tuple[Any, ...]) -> Array:
        _, shape, is_fortran, dtype = self._header
        if is_fortran and len(index) == 2:  # the trajectories are interleaved throughout the file
            return np.asarray(self._fortran_array[index])
        n_frames, width = shape[len(index) - 1], int(np.prod(shape[len(index) :]))
        first_row, frames = index[0] * n_frames if len(index) == 2 else 0, range(n_frames)[index[-1]]
        values, stride = np.empty((len(frames), width), dtype), frames.step
        batch_size = max(1, _BATCH_BYTES // (8 * stride * width))
        for rows in (slice(start, start + batch_size) for start in range(0, len(frames), batch_size)):
            first, count = first_row + frames[rows][0], frames[rows][-1] + 1 - frames[rows][0]
            if is_fortran:
                for column in range(width):
                    values[rows, column] = self._read_elements(column * n_frames + first, count)[::stride]
            else:
                values[rows] = self._read_elements(first * width, count * width).reshape(-1, width)[::stride]
        return values

    def compute_crc(self, segment: Segment) -> int:
        offset, _, is_fortran, dtype = self._header
        if is_fortran or segment.member or "columns" in segment.layout:
            return super().compute_crc(segment)
        crc = self.file.compute_crc(offset, offset + segment.n_frames * segment.width * dtype.itemsize)
        return int(google_crc32c.extend(crc, dtype.str.encode()))


class _SourceStream(io.RawIOBase):
    """A seekable stream over a source file, for zipfile."""

    def __init__(self, file: SourceFile) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(0, offset + (0, self.position, self.file.size)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = self.file.read(self.position, len(buffer))
        buffer[: len(data)] = data.data
        self.position += len(data)
        return len(data)


class NpzReader(_ArrayReader):
    """A reader of the arrays in an archive, in the natural order of their names."""

    format = "npz"
    _cached_array: tuple[str, Array] | None = None

    @cached_property
    def _archive(self) -> zipfile.ZipFile:
        try:
            return zipfile.ZipFile(io.BufferedReader(_SourceStream(self.file), 2**16))
        except zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError:
            raise FormatError("it is truncated, or is not an .npz archive") from None

    def _make_layout(self, name: str, n_bytes: int, is_stack: bool) -> dict[str, Any]:
        return {"array": name, "held": n_bytes}

    def _read_member[T](self, name: str, parse_stream: Callable[[IO[bytes]], T]) -> T:
        try:
            with self._archive.open(f"{name}.npy") as stream:
                return parse_stream(stream)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError) as error:
            raise FormatError(f"its array {name!r} cannot be read ({error})") from None

    def _iter_arrays(self) -> Iterator[_ArrayDescription]:
        for name in sorted((name.removesuffix(".npy") for name in self._archive.namelist()), key=make_natural_key):
            shape, _, dtype = self._read_member(name, _read_npy_header)
            if int(np.prod(shape)) * dtype.itemsize > _MAX_NPZ_ARRAY_BYTES:
                raise FormatError(f"its array {name!r} exceeds the limit of 2 GiB; save it as an .npy file")
            yield name, shape, dtype

    def _read_slice(self, name: str, index: tuple[Any, ...]) -> Array:
        if self._cached_array is None or self._cached_array[0] != name:
            self._cached_array = name, self._read_member(name, partial(npy_format.read_array, allow_pickle=False))
        return np.asarray(self._cached_array[1][index])


class ZarrReader(_ArrayReader):
    """A reader of a Zarr array or group. A layout's "absent_chunks" counts the chunks that have no file, if any."""

    format = "zarr"

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        import zarr

        try:
            store = zarr.storage.ObjectStore(StorageDirectory(self.file.path).open_store(), read_only=True)
            root = zarr.open(store, mode="r")
            arrays: dict[str, Any] = {"": root} if isinstance(root, zarr.Array) else dict(root.arrays())
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(f"it cannot be opened as Zarr ({error})") from None
        # xarray stores coordinates beside the data, named after a dimension or in the attribute "coordinates".
        coordinate_names: set[str] = set()
        for array in arrays.values():
            dimension_names = array.metadata.to_dict().get("dimension_names")
            coordinate_names.update(dimension_names or array.attrs.get("_ARRAY_DIMENSIONS", []))
            coordinate_names.update(str(array.attrs.get("coordinates", "")).split())
        return {name: arrays[name] for name in sorted(arrays, key=make_natural_key) if name not in coordinate_names}

    @cached_property
    def _paths(self) -> set[str]:
        return {file.path for file in list_descendants(StorageDirectory(self.file.path))}

    def _iter_arrays(self) -> Iterator[_ArrayDescription]:
        return ((name, array.shape, np.dtype(array.dtype)) for name, array in self._arrays.items())

    def _make_layout(self, name: str, n_bytes: int, is_stack: bool) -> dict[str, Any]:
        array, directory = self._arrays[name], f"{self.file.path}/{name}".rstrip("/")
        grid_shape = -(-np.array(array.shape) // np.maximum(array.shards or array.chunks, 1))
        keys = map(array.metadata.encode_chunk_key, np.ndindex(*grid_shape))
        absent_count = sum(f"{directory}/{key}" not in self._paths for key in keys)
        return super()._make_layout(name, n_bytes, is_stack) | ({"absent_chunks": absent_count} if absent_count else {})

    def _read_slice(self, name: str, index: tuple[Any, ...]) -> Array:
        array = self._arrays[name]
        try:
            return np.asarray(array[index])
        except (ValueError, RuntimeError) as error:
            raise FormatError(f"a chunk of it is damaged ({error})") from None
