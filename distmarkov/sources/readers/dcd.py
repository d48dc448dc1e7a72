"""The reader for DCD files, whose frames are Fortran records of a fixed size.

The frame count and the time step in the header are often wrong, and are not used.

The reader of mdtraj 1.11.2 cannot replace this one, because it

- takes CHARMM's symmetric box matrix for lengths and angles (-2.6, 9.6 and 14.6 degrees for 91.3, 61.7 and 44.4);
- returns the frames before a damaged record, or before an incomplete last frame, without raising an error;
- prints to standard output from C whenever it opens a file;
- opens only local paths, so it cannot read byte ranges from an object store.
"""

from collections.abc import Buffer, Iterator, Mapping
from typing import Any

import numpy as np

from distmarkov.arrays import Array
from distmarkov.sources.discovery.files import FormatError
from distmarkov.sources.readers.coordinates import compute_box_vectors
from distmarkov.sources.readers.reader import ArrayOptions, FrameData, Reader, Segment, SegmentMetadata

_BATCH_BYTES = 4 * 2**20
_MAX_EMULATED_VERSION = 24  # programs other than CHARMM write at most this CHARMM version in the header
_NM_PER_ANGSTROM = np.float32(0.1)
# The type of a record's length marker, by the bytes with which such a file begins.
_MARKER_TYPES = {np.array(84, marker).tobytes() + b"CORD": marker for marker in ("<i4", ">i4", "<i8", ">i8")}


def _make_frame_dtype(layout: Mapping[str, Any], n_atoms: int) -> np.dtype[np.void]:
    """Make the dtype of a frame: an optional cell record and a record per axis, each between two length markers."""
    marker, byte_order = layout["marker"], layout["marker"][0]

    def make_record(dtype: str, count: int) -> list[Any]:
        return [("head", marker), ("values", byte_order + dtype, (count,)), ("tail", marker)]

    cell = [("cell", make_record("f8", 6))] if layout["cell"] else []
    return np.dtype([*cell, ("axes", make_record("f4", n_atoms), (layout["axes"],))])


def _convert_cells(cells: Array, is_charmm: bool) -> Array:
    """Convert cell records (n, 6) to boxes (n, 3, 3) in nm. A record holds degrees, cosines or a symmetric matrix."""
    lengths, angles = cells[:, [0, 2, 5]], cells[:, [4, 3, 1]]
    are_cosines = (np.abs(angles).max(axis=1, keepdims=True) <= 1) & (not is_charmm)
    boxes = compute_box_vectors(lengths / 10, np.where(are_cosines, angles, np.cos(np.radians(angles))))
    # CHARMM writes the lower triangle of a symmetric matrix of box vectors, in the frame of the coordinates.
    # Read as degrees, its off-diagonal elements give a cell that no program would accept.
    are_degrees = (angles >= 30).all(axis=1) & (angles <= 150).all(axis=1) & np.isfinite(boxes).all(axis=(1, 2))
    is_matrix = ~are_cosines[:, 0] & ~are_degrees
    boxes[is_matrix] = cells[is_matrix][:, [[0, 1, 3], [1, 2, 4], [3, 4, 5]]] / 10
    return boxes


class DcdReader(Reader):
    """A reader of CHARMM, NAMD, OpenMM, LAMMPS and X-PLOR files, in either byte order, with or without fixed atoms."""

    format = "dcd"

    def _read_record(self, offset: int, marker: str) -> tuple[Array, int]:
        """Return the payload of the header record at `offset`, and the offset of the next record."""
        marker_bytes = np.dtype(marker).itemsize
        length = int(self.file.read(offset, marker_bytes, padding=marker_bytes)[:marker_bytes].view(marker)[0])
        data = self.file.read(offset + marker_bytes, length + marker_bytes)
        if length < 0 or len(data) < length + marker_bytes or data[length:].view(marker)[0] != length:
            raise FormatError("its DCD header is damaged or truncated")
        return data[:length], offset + length + 2 * marker_bytes

    def scan(self, options: ArrayOptions) -> Iterator[SegmentMetadata]:
        if not self.file.size:
            yield SegmentMetadata(Segment(self.file, "dcd", "", "atoms", 0, 0, {"bytes": [0, 0]}))
            return
        magic = self.file.read(0, 12).tobytes()
        if not (marker := _MARKER_TYPES.get(magic[:8]) or _MARKER_TYPES.get(magic)):
            raise FormatError("it does not begin with the header of a DCD file of coordinates")
        integer_type = marker[0] + "i4"
        data, offset = self._read_record(0, marker)
        control = data[4:].view(integer_type).tolist()
        delta = float(data[40:48].view(marker[0] + ("f4" if control[19] else "f8"))[0])
        # Converters write NSAVC = 1 whatever the interval. It gives no dt, and is only compared between files.
        interval = float(f"{control[2] * delta:.4g}") if control[2] > 1 and 0 < delta < 1e9 else None
        data, offset = self._read_record(self._read_record(offset, marker)[1], marker)  # after the title record
        n_atoms = int(data.view(integer_type)[0]) if len(data) == 4 else 0
        n_fixed, version = control[8], control[19]
        if not 0 <= n_fixed < n_atoms < 2**27:
            raise FormatError(f"its DCD header is damaged: it declares {n_atoms:,} atoms, {n_fixed:,} of them fixed")
        has_cell, has_fourth_axis = version != 0 and control[10] != 0, version != 0 and control[11] == 1
        layout = {"marker": marker, "cell": has_cell, "axes": 3 + has_fourth_axis, "version": version}
        if n_fixed:  # the first frame has every atom, and later frames have only the atoms that this record lists
            layout["free"], offset = offset, self._read_record(offset, marker)[1]
        first_bytes, frame_bytes = (_make_frame_dtype(layout, count).itemsize for count in (n_atoms, n_atoms - n_fixed))
        n_frames = max(0, (self.file.size - offset - first_bytes) // frame_bytes + 1)
        end = offset + (first_bytes + (n_frames - 1) * frame_bytes if n_frames else 0)
        segment = Segment(self.file, "dcd", "", "atoms", n_frames, n_atoms, layout | {"bytes": [offset, end]})
        yield SegmentMetadata(segment, is_truncated=end != self.file.size, labels={"interval": interval})

    def iter_content(self, segment: Segment) -> Iterator[Buffer]:
        # The header's frame count changes as the file grows, so only the fields that decoding uses are included.
        layout = segment.layout
        yield f"{layout['marker']} {layout['cell']} {layout['axes']} {layout['version']};".encode()
        yield from self.file.iter_bytes(layout.get("free", layout["bytes"][0]), layout["bytes"][1])

    def _read_frames(self, offset: int, dtype: np.dtype[np.void], frames: range) -> Array:
        """Read `frames`, the first of which is at `offset`, and verify their length markers."""
        records = self.file.read(offset, (frames[-1] + 1 - frames[0]) * dtype.itemsize).view(dtype)[:: frames.step]
        axes = records["axes"]
        is_valid = ((axes["head"] == 4 * axes["values"].shape[-1]) & (axes["tail"] == axes["head"])).all(axis=1)
        if not is_valid.all():
            raise FormatError(f"frame {frames[is_valid.argmin()]:,} is damaged")
        return records

    def read(self, segment: Segment, frames: range, atoms: Array) -> FrameData:
        layout, offset = segment.layout, segment.layout["bytes"][0]
        xyz, cells = np.empty((len(frames), len(atoms), 3), np.float32), np.zeros((len(frames), 6))
        dtype, record_indices, first_row = _make_frame_dtype(layout, segment.width), atoms, 0
        output_indices: Array | slice = slice(None)
        if "free" in layout:
            free_atoms = self._read_record(layout["free"], layout["marker"])[0].view(layout["marker"][0] + "i4") - 1
            first_frame = self._read_frames(offset, dtype, range(1))
            xyz[:] = first_frame["axes"]["values"][0, :3, atoms]
            if layout["cell"]:
                cells[:] = first_frame["cell"]["values"]
            _, output_indices, record_indices = np.intersect1d(atoms, free_atoms, return_indices=True)
            free_dtype = _make_frame_dtype(layout, len(free_atoms))
            offset, dtype, first_row = offset + dtype.itemsize - free_dtype.itemsize, free_dtype, int(frames[0] == 0)
        batch_size = max(1, _BATCH_BYTES // (dtype.itemsize * frames.step))
        for start in range(first_row, len(frames), batch_size):
            rows = slice(start, start + batch_size)
            records = self._read_frames(offset + frames[start] * dtype.itemsize, dtype, frames[rows])
            for axis in range(3):
                xyz[rows, output_indices, axis] = records["axes"]["values"][:, axis, record_indices]
            if layout["cell"]:
                cells[rows] = records["cell"]["values"]
        with np.errstate(all="ignore"):
            return xyz * _NM_PER_ANGSTROM, _convert_cells(cells, layout["version"] > _MAX_EMULATED_VERSION)
