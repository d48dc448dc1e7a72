"""The readers for Amber NetCDF and MDTraj HDF5, container formats that a C library reads from a local path."""

import struct
import threading
from abc import abstractmethod
from collections.abc import Buffer, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import google_crc32c
import numpy as np

from distmarkov.arrays import Array
from distmarkov.sources.discovery.files import MAX_CRC_BYTES, FormatError, SourceFile
from distmarkov.sources.readers.coordinates import compute_box_vectors
from distmarkov.sources.readers.reader import ArrayOptions, FrameData, Reader, Segment, SegmentMetadata, make_slice

_LIBRARY_LOCK = threading.Lock()  # neither C library is thread-safe
_BATCH_BYTES = 4 * 2**20
_NM_PER_UNIT = {"angstrom": 0.1, "nanometer": 1.0}
_PS_PER_UNIT = {"femtosecond": 1e-3, "picosecond": 1.0, "nanosecond": 1e3}
_CELL_ARRAYS = ("cell_lengths", "cell_angles")
_FRAME_ARRAYS = ("coordinates", *_CELL_ARRAYS)
_MIN_FILL_VALUE = 9e36
_REPLICA_ARRAYS = ("remd_indices", "remd_values", "remd_repidx", "remd_crdidx")  # only replica exchange writes these
_STATE_ARRAYS = {"temp0": "the thermostat temperature temp0", "lambda": "the alchemical parameter lambda"}


def open_hdf5(path: str) -> Any:
    """Open an HDF5 file for reading with h5py. PyTables would unpickle the file's attributes."""
    from distmarkov.features.hdf5 import open_file

    return open_file(path)


def detect_hdf5_convention(file: SourceFile, suffix_format: str) -> str:
    """Return the format of an HDF5 `file`: "hdf5" for MDTraj's convention, "netcdf" for Amber's, or "h5md"."""
    is_declared = suffix_format in ("hdf5", "netcdf", "h5md")
    if find_spec("h5py") and (file.is_local or not is_declared):  # a remote file would be copied once more
        path, _temporary_directory = file.make_local_path()
        with suppress(OSError, RuntimeError), _LIBRARY_LOCK, open_hdf5(path) as handle:  # the reader reports errors
            is_amber = "AMBER" in str(handle.attrs.get("Conventions")) or "_NCProperties" in handle.attrs
            return "h5md" if "h5md" in handle else "netcdf" if is_amber else "hdf5"
    return suffix_format if is_declared else "netcdf"


def _find_exchange_evidence(arrays: dict[str, Any], n_frames: int) -> str:
    """Describe the arrays which show that the thermodynamic state changes between frames; empty if none does."""
    for name, description in _STATE_ARRAYS.items():
        values = np.array(arrays[name][:n_frames], float) if name in arrays and arrays[name].shape else np.empty(0)
        values = values[np.abs(values) < _MIN_FILL_VALUE]
        if len(values) and values.min() < values.max():
            return f"{description} varies from {values.min():g} to {values.max():g}"
    return next((f"it has the replica-exchange array {name}" for name in _REPLICA_ARRAYS if name in arrays), "")


class _ContainerReader(Reader):
    """The logic common to both formats, which name their arrays coordinates, time, cell_lengths and cell_angles."""

    default_length_unit: str

    @abstractmethod
    def _open_file(self, path: str) -> Any:
        """Open the file, and return the library's handle as a context manager."""

    @abstractmethod
    def _get_arrays(self, handle: Any) -> dict[str, Any]:
        """Return the arrays of the open file, by name."""

    @abstractmethod
    def _get_unit(self, array: Any) -> str:
        """Return the unit that `array` declares, or an empty string."""

    @abstractmethod
    def _count_complete_frames(self, arrays: dict[str, Any]) -> int:
        """Count the frames that were written completely."""

    def _get_unit_factor(self, array: Any, factors: dict[str, float], default_unit: str) -> float:
        unit = self._get_unit(array) or default_unit
        if (factor := factors.get(unit.lower().removesuffix("s"))) is None:
            raise FormatError(f"it uses the unit {unit!r}; expected {' or '.join(factors)}")
        return factor

    @cached_property
    def _local_copy(self) -> tuple[str, object]:
        return self.file.make_local_path()

    @contextmanager
    def _open_arrays(self) -> Iterator[dict[str, Any]]:
        path, _ = self._local_copy
        try:
            with _LIBRARY_LOCK, self._open_file(path) as handle:
                arrays = self._get_arrays(handle)
                if "coordinates" not in arrays or arrays["coordinates"].shape[2:] != (3,):
                    raise FormatError("it has no array of coordinates with the shape (frames, atoms, 3)")
                yield arrays
        except (OSError, RuntimeError, IndexError, AttributeError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise FormatError(f"it cannot be read as {self.format.upper()} ({cause})") from None

    def scan(self, options: ArrayOptions) -> Iterator[SegmentMetadata]:
        with self._open_arrays() as arrays:
            declared_frames, n_atoms, _ = arrays["coordinates"].shape
            n_frames, times = self._count_complete_frames(arrays), None
            if "time" in arrays and len(arrays["time"]) >= n_frames:
                times = np.array(arrays["time"][:n_frames], np.float64)
                times *= self._get_unit_factor(arrays["time"], _PS_PER_UNIT, "picosecond")
            labels = {"exchange_evidence": _find_exchange_evidence(arrays, n_frames)}
        segment = Segment(self.file, self.format, "", "atoms", int(n_frames), int(n_atoms))
        yield SegmentMetadata(segment, times, is_truncated=bool(n_frames < declared_frames), labels=labels)

    def read(self, segment: Segment, frames: range, atoms: Array) -> FrameData:
        xyz, boxes = np.empty((len(frames), len(atoms), 3), np.float32), None
        atom_start, atom_stop = int(atoms.min()), int(atoms.max()) + 1
        batch_size = max(1, _BATCH_BYTES // (12 * (atom_stop - atom_start)))
        with self._open_arrays() as arrays:
            coordinates = arrays["coordinates"]
            if len(coordinates) <= frames[-1]:
                raise FormatError(f"it had {segment.n_frames:,} frames when the ingest was planned, and now has fewer")
            for rows in (slice(start, start + batch_size) for start in range(0, len(frames), batch_size)):
                xyz[rows] = coordinates[make_slice(frames[rows]), atom_start:atom_stop][:, atoms - atom_start]
            xyz *= np.float32(self._get_unit_factor(coordinates, _NM_PER_UNIT, self.default_length_unit))
            if all(name in arrays for name in _CELL_ARRAYS):
                lengths, angles = (np.array(arrays[name][make_slice(frames)], float) for name in _CELL_ARRAYS)
                lengths *= self._get_unit_factor(arrays["cell_lengths"], _NM_PER_UNIT, self.default_length_unit)
                boxes = compute_box_vectors(lengths, np.cos(np.radians(angles)))
        return xyz, boxes

    def iter_content(self, segment: Segment) -> Iterator[Buffer]:
        # The byte offsets in a container change when it grows, so the decoded frames are hashed.
        batch_size, frames = max(1, 2 * _BATCH_BYTES // (12 * max(1, segment.width))), range(segment.n_frames)
        for start in frames[::batch_size]:
            xyz, boxes = self.read(segment, frames[start : start + batch_size], np.arange(segment.width))
            yield (xyz if boxes is None else np.concatenate([xyz, boxes], axis=1)).tobytes()

    def compute_crc(self, segment: Segment) -> int:
        if not (stride := -(-12 * segment.width * segment.n_frames // MAX_CRC_BYTES)):
            return 0
        frames = range((segment.n_frames - 1) % stride, segment.n_frames, stride)
        return int(google_crc32c.value(self.read(segment, frames, np.arange(segment.width))[0].tobytes()))


class NetcdfReader(_ContainerReader):
    """A reader of NetCDF files in the Amber convention."""

    format, default_length_unit = "netcdf", "angstrom"

    def _open_file(self, path: str) -> Any:
        import netCDF4

        return netCDF4.Dataset(path)

    def _get_arrays(self, handle: Any) -> dict[str, Any]:
        handle.set_auto_mask(False)
        return dict(handle.variables)

    def _get_unit(self, array: Any) -> str:
        return getattr(array, "units", "")

    def _count_complete_frames(self, arrays: dict[str, Any]) -> int:
        n_frames, header = len(arrays["coordinates"]), self.file.read(0, 2**20).tobytes()
        record_arrays = [array for array in arrays.values() if array.shape and array.get_dims()[0].isunlimited()]
        if record_arrays and header[:4] in (b"CDF\x01", b"CDF\x02"):
            # The library returns zeros beyond the end of a classic file, so the file size limits the count.
            sizes = (int(np.prod(array.shape[1:])) * array.dtype.itemsize for array in record_arrays)
            record_bytes = sum(-(-size // 4) * 4 for size in sizes)
            n_frames = min(n_frames, max(0, self.file.size - _find_record_offset(header)) // record_bytes)
        # An interrupted writer has counted its last frame, but left fill values in it.
        frame_arrays = [array for array in record_arrays if array.name in _FRAME_ARRAYS]
        while n_frames and any((np.abs(array[n_frames - 1]) > _MIN_FILL_VALUE).any() for array in frame_arrays):
            n_frames -= 1
        return n_frames


def _find_record_offset(header: bytes) -> int:
    """Parse the `header` of a classic NetCDF file for the offset of its first frame, which netCDF4 does not expose."""
    offset = 8

    def read_integer(code: str = ">i") -> int:
        nonlocal offset
        offset += struct.calcsize(code)
        return int(struct.unpack_from(code, header, offset - struct.calcsize(code))[0])

    def skip_array(item_bytes: int = 1) -> None:
        nonlocal offset
        count = read_integer()
        offset += -(-count * item_bytes // 4) * 4

    def iter_entries() -> Iterator[None]:
        read_integer()  # the tag of the list
        for _ in range(read_integer()):
            skip_array()  # the name of the entry
            yield

    def skip_attributes() -> None:
        for _ in iter_entries():
            skip_array({3: 2, 4: 4, 5: 4, 6: 8}.get(read_integer(), 1))  # bytes per item, by type code

    try:
        dimension_sizes, record_offsets = [read_integer() for _ in iter_entries()], []
        skip_attributes()
        for _ in iter_entries():
            shape = [dimension_sizes[read_integer()] for _ in range(read_integer())]
            skip_attributes()
            read_integer(">q")  # the type and size of the variable
            data_offset = read_integer(">i" if header[3] == 1 else ">q")
            record_offsets += [data_offset] if shape[:1] == [0] else []
    except struct.error:
        raise FormatError("its NetCDF header is truncated, or longer than 1 MiB") from None
    return min(record_offsets)


class Hdf5Reader(_ContainerReader):
    """A reader of HDF5 files in the MDTraj convention."""

    format, default_length_unit = "hdf5", "nanometer"

    def _open_file(self, path: str) -> Any:
        return open_hdf5(path)

    def _get_arrays(self, handle: Any) -> dict[str, Any]:
        return {name: handle[name] for name in ("time", "lambda", *_FRAME_ARRAYS) if name in handle}

    def _get_unit(self, array: Any) -> str:
        return str(np.array(array.attrs.get("units", "")).astype(str).item())

    def _count_complete_frames(self, arrays: dict[str, Any]) -> int:
        n_frames = min(len(array) for name, array in arrays.items() if name in _FRAME_ARRAYS)
        # A writer may have appended the last frame's coordinates, but not yet its time.
        return n_frames - (0 < len(arrays.get("time", ())) == n_frames - 1)
