"""The readers for XTC and TRR, in which frames vary in size and each header gives the offset of the next.

`xtc_kernels` gives the reasons for the XTC decoder. The TRR reader of mdtraj 1.11.2 cannot replace this one, because it

- returns uninitialized memory as the coordinates of a frame that has only velocities or forces, which GROMACS writes
  when ``nstvout`` or ``nstfout`` is not a multiple of ``nstxout``;
- counts an incomplete last frame in the length of the file, and raises an error only when that frame is read;
- opens only local paths, so it cannot read byte ranges from an object store.
"""

import struct
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from distmarkov.arrays import Array
from distmarkov.sources.discovery.files import FormatError
from distmarkov.sources.readers.reader import ArrayOptions, FrameData, Reader, Segment, SegmentMetadata
from distmarkov.sources.readers.timestamps import STEP_TOLERANCE, compute_resolution, recover_exact_times

_BATCH_BYTES = 4 * 2**20
_LARGE_FRAME_BYTES = 2**17  # above this size, seeking from header to header is faster than reading a local file
_SEEK_POINT_BYTES = 16 * 2**20  # the spacing of the (frame, offset) pairs that a layout stores under "marks"
_HEADER_BYTES = 256
_PADDING_BYTES = 256  # the XTC kernels read past the end of a frame
_TRR_MAGIC = 1993
# The magic number, a version string with two lengths, ten block sizes, and the atom, step and energy counts.
_TRR_HEADER = struct.Struct(">i20x13i")


def _gather_values(data: Array, offsets: Array, count: int, dtype: str) -> Array:
    """Read `count` values of `dtype` at each of the byte `offsets`, which are multiples of 4."""
    words = data[: len(data) // 4 * 4].view(np.uint32)
    values: Array = words[offsets[:, None] // 4 + np.arange(count * np.dtype(dtype).itemsize // 4)]
    return values.view(dtype)


class _SequentialReader(Reader):
    """The traversal of frame headers. A subclass parses the headers and decodes the frames of one format."""

    _cursor = (0, 0)  # the index and the offset of the frame after the latest read

    @abstractmethod
    def _parse_first_header(self, data: Array) -> tuple[int, int, dict[str, Any]]:
        """Return the number of atoms, the approximate bytes per frame, and the format's entries of the layout."""

    @abstractmethod
    def _find_frames(self, data: Array, size: int, n_atoms: int) -> tuple[Array, Array, int, bool]:
        """Return the starts and stops of the frames with headers in `data`, the next offset, and if that is invalid."""

    @abstractmethod
    def _read_timestamps(self, data: Array, starts: Array, layout: Mapping[str, Any]) -> tuple[Array, Array]:
        """Return the times in ps and the integrator's step counts of the frames at `starts`."""

    @abstractmethod
    def _decode_frames(self, data: Array, starts: Array, n_atoms: int, atoms: Array, xyz: Array, boxes: Array) -> int:
        """Fill `xyz` and `boxes`, and return the number of frames before the first invalid one."""

    def scan(self, options: ArrayOptions) -> Iterator[SegmentMetadata]:
        file = self.file
        if file.size < (92 if self.format == "trr" else 56):  # shorter than a header
            segment = Segment(file, self.format, "", "atoms", 0, 0, {"bytes": [0, 0]})
            yield SegmentMetadata(segment, is_truncated=file.size > 0)
            return
        n_atoms, frame_bytes, layout = self._parse_first_header(file.read(0, _HEADER_BYTES, padding=_PADDING_BYTES))
        reads_only_headers = frame_bytes > (_LARGE_FRAME_BYTES if file.is_local else _BATCH_BYTES)
        timestamps, seek_points, n_frames, offset, last_start, end = [], [[0, 0]], 0, 0, 0, 0
        while offset < file.size:
            data = file.read(offset, _HEADER_BYTES if reads_only_headers else _BATCH_BYTES, padding=_PADDING_BYTES)
            starts, stops, next_offset, is_invalid = self._find_frames(data, len(data) - _PADDING_BYTES, n_atoms)
            is_complete = offset + stops <= file.size
            if offset >= seek_points[-1][1] + _SEEK_POINT_BYTES:
                seek_points.append([n_frames, offset])
            if is_complete.any():
                timestamps.append(self._read_timestamps(data, starts[is_complete], layout))
                n_frames += int(is_complete.sum())
                last_start, end = offset + int(starts[is_complete][-1]), offset + int(stops[is_complete][-1])
            offset += next_offset
            # A crash can leave zeros at the end of a file. Any other invalid header is damage.
            tail_offsets = (offset, max(offset, file.size - _BATCH_BYTES))
            if is_invalid and any(file.read(start, _BATCH_BYTES).any() for start in tail_offsets):
                location = f"frame {n_frames:,} (byte {offset:,})"
                raise FormatError(f"{location} is damaged: it has no {self.format.upper()} header")
            if is_invalid or not next_offset:
                break
        precision = layout.pop("precision", 0.0)
        layout |= {"bytes": [0, end], "marks": sorted([*seek_points, [max(0, n_frames - 1), last_start]])}
        segment = Segment(file, self.format, "", "atoms", n_frames, n_atoms, layout)
        times, resolution = _merge_timestamps(timestamps)
        yield SegmentMetadata(segment, times, resolution, is_truncated=offset != file.size, precision=precision)

    def read(self, segment: Segment, frames: range, atoms: Array) -> FrameData:
        xyz, boxes = np.empty((len(frames), len(atoms), 3), np.float32), np.zeros((len(frames), 3, 3), np.float32)
        seek_points, end = segment.layout["marks"], segment.layout["bytes"][1]
        frame_bytes, row, min_read_bytes = end // segment.n_frames + 1, 0, 0
        frame, offset = self._cursor if self._cursor[0] <= frames[0] else (0, 0)
        while row < len(frames):
            target = frames[row]
            frame, offset = max((frame, offset), tuple(seek_points[bisect_right(seek_points, [target, end]) - 1]))
            remaining_count, is_large = frames[-1] + 1 - frame, frame_bytes > _LARGE_FRAME_BYTES
            read_bytes = min(int(1.05 * frame_bytes * remaining_count), max(_BATCH_BYTES, 2 * frame_bytes))
            if is_large and frames.step > 1 and frame == target:
                read_bytes = int(1.05 * frame_bytes)
            read_bytes = 0 if is_large and frame < target and self.file.is_local else max(read_bytes, min_read_bytes)
            data = self.file.read(offset, min(_HEADER_BYTES + read_bytes, end - offset), padding=_PADDING_BYTES)
            size = len(data) - _PADDING_BYTES
            starts, stops, next_offset, _ = self._find_frames(data, size, segment.width)
            if not next_offset:
                raise FormatError(f"frame {frame:,} is not at the offset that it had when the ingest was planned")
            consumed_count, min_read_bytes = min(len(starts), remaining_count), 0
            indices = np.arange(target - frame, consumed_count, frames.step)
            # A skipped frame needs only its header in `data`. A requested frame that is cut off is read again.
            if len(indices) and stops[last := int(indices[-1])] > size:
                if offset + stops[last] > end:
                    raise FormatError(f"frame {frame + last:,} has changed since the ingest was planned")
                consumed_count, min_read_bytes, indices = last, int(stops[last] - starts[last]), indices[:-1]
            if len(indices):
                rows = slice(row, row + len(indices))
                row += self._decode_frames(data, starts[indices], segment.width, atoms, xyz[rows], boxes[rows])
                if row < rows.stop:
                    raise FormatError(f"frame {frames[row]:,} is damaged, or was written from coordinates that are NaN")
            frame += consumed_count
            offset += int(starts[consumed_count]) if consumed_count < len(starts) else next_offset
        self._cursor = (frame, offset)
        return xyz, boxes


def _merge_timestamps(batches: list[tuple[Array, Array]]) -> tuple[Array, float | None]:
    """Concatenate batches of (times, step counts). Return the times, and their resolution if it is not float32's."""
    if not batches:
        return np.empty(0), None
    with np.errstate(invalid="ignore"):
        times = np.concatenate([times for times, _ in batches]).astype(np.float64)
    if np.isfinite(times).all() and compute_resolution(times) * len(times) > STEP_TOLERANCE * np.ptp(times):
        exact_times = recover_exact_times(times, np.concatenate([step_counts for _, step_counts in batches]))
        if exact_times is not None:
            return exact_times, 1e-14 * float(np.abs(exact_times).max())
    return times, None


class XtcReader(_SequentialReader):
    """A reader of XTC files, which hold compressed coordinates."""

    format = "xtc"

    def _parse_first_header(self, data: Array) -> tuple[int, int, dict[str, Any]]:
        from distmarkov.sources.readers.xtc_kernels import MAGIC, MAGIC_LARGE, MAX_UNCOMPRESSED_ATOMS

        magic, n_atoms = struct.unpack_from(">ii", data.data)
        if magic not in (MAGIC, MAGIC_LARGE) or n_atoms < 1:
            raise FormatError("it does not begin with an XTC header")
        scale = struct.unpack_from(">f", data.data, 56)[0] if n_atoms > MAX_UNCOMPRESSED_ATOMS else 0
        return n_atoms, 4 * n_atoms, {"precision": 1 / scale if scale > 0 else 0.0}

    def _find_frames(self, data: Array, size: int, n_atoms: int) -> tuple[Array, Array, int, bool]:
        from distmarkov.sources.readers.xtc_kernels import find_frames

        offsets = np.empty(size // 68 + 2, np.int64)
        count, is_invalid = find_frames(data, size, n_atoms, offsets)
        return offsets[:count], offsets[1 : count + 1], int(offsets[count]), is_invalid

    def _read_timestamps(self, data: Array, starts: Array, layout: Mapping[str, Any]) -> tuple[Array, Array]:
        words = data[: len(data) // 4 * 4]
        return words.view(">f4")[starts // 4 + 3], words.view(">i4")[starts // 4 + 2]

    def _decode_frames(self, data: Array, starts: Array, n_atoms: int, atoms: Array, xyz: Array, boxes: Array) -> int:
        from distmarkov.sources.readers.xtc_kernels import MAX_UNCOMPRESSED_ATOMS, decode_frames

        headers = _gather_values(data, starts + 16, 11, ">f4")
        boxes[:] = headers[:, :9].reshape(-1, 3, 3)
        if n_atoms <= MAX_UNCOMPRESSED_ATOMS:
            xyz[:] = _gather_values(data, starts + 56, 3 * n_atoms, ">f4").reshape(len(starts), -1, 3)[:, atoms]
            return len(starts)
        with np.errstate(all="ignore"):
            scales = np.float32(1) / headers[:, 10].astype(np.float32)
        return int(decode_frames(data, starts, scales, n_atoms, atoms, xyz))


class _TrrHeader(NamedTuple):
    n_atoms: int
    float_bytes: int
    box_bytes: int
    xyz_offset: int  # 0 if the frame has no coordinates
    frame_bytes: int


def _parse_trr_header(data: Array, offset: int) -> _TrrHeader | None:
    """Parse the header at `offset`; return None if it is invalid."""
    magic, *block_sizes, n_atoms, _, _ = _TRR_HEADER.unpack_from(data.data, offset)
    _, _, box, virial, pressure, _, _, *vector_sizes = block_sizes
    if magic != _TRR_MAGIC or n_atoms < 1 or min(block_sizes) < 0:
        return None
    float_bytes = box // 9 or max(vector_sizes) // (3 * n_atoms)
    has_valid_matrices = float_bytes in (4, 8) and {box, virial, pressure} <= {0, 9 * float_bytes}
    if not has_valid_matrices or set(vector_sizes) - {0, 3 * n_atoms * float_bytes}:
        return None
    xyz_offset = _TRR_HEADER.size + 2 * float_bytes + box + virial + pressure
    return _TrrHeader(n_atoms, float_bytes, box, xyz_offset if vector_sizes[0] else 0, xyz_offset + sum(vector_sizes))


class TrrReader(_SequentialReader):
    """A reader of TRR files, which skips the frames that have only velocities or forces."""

    format = "trr"

    def _parse_first_header(self, data: Array) -> tuple[int, int, dict[str, Any]]:
        if (header := _parse_trr_header(data, 0)) is None:
            raise FormatError("it does not begin with a TRR header")
        return header.n_atoms, header.frame_bytes, {"real": f">f{header.float_bytes}"}

    def _find_frames(self, data: Array, size: int, n_atoms: int) -> tuple[Array, Array, int, bool]:
        bounds, offset, last_offset = [], 0, size - _TRR_HEADER.size - 8
        while offset <= last_offset and (header := _parse_trr_header(data, offset)) and header.n_atoms == n_atoms:
            if header.xyz_offset:
                bounds.append((offset, offset + header.frame_bytes))
            offset += header.frame_bytes
        starts, stops = np.array(bounds, np.int64).reshape(-1, 2).T
        return starts, stops, offset, offset <= last_offset

    def _read_timestamps(self, data: Array, starts: Array, layout: Mapping[str, Any]) -> tuple[Array, Array]:
        times = _gather_values(data, starts + 76, 1, layout["real"])
        return times[:, 0], _gather_values(data, starts + 68, 1, ">i4")[:, 0]

    def _decode_frames(self, data: Array, starts: Array, n_atoms: int, atoms: Array, xyz: Array, boxes: Array) -> int:
        with np.errstate(all="ignore"):
            for frame, offset in enumerate(starts.tolist()):
                _, float_bytes, box_bytes, xyz_offset, _ = _parse_trr_header(data, offset) or (0, 0, 0, 0, 0)
                dtype = f">f{float_bytes}"
                xyz[frame] = np.frombuffer(data, dtype, 3 * n_atoms, offset + xyz_offset).reshape(-1, 3)[atoms]
                if box_bytes:
                    boxes[frame].flat = np.frombuffer(data, dtype, 9, offset + _TRR_HEADER.size + 2 * float_bytes)
        return len(starts)
