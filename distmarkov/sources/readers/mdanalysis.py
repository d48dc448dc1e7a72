"""The readers for H5MD, LAMMPS dumps and Amber's text trajectories, which the optional MDAnalysis parses."""

import os
import re
from abc import abstractmethod
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError
from distmarkov.sources.discovery.files import FormatError, SourceFile
from distmarkov.sources.readers.containers import open_hdf5
from distmarkov.sources.readers.coordinates import compute_box_vectors
from distmarkov.sources.readers.reader import ArrayOptions, FrameData, Reader, Segment, SegmentMetadata

_DUMP_HEADER_LINES = 9
_PRMTOP_BOX_ANGLE = re.compile(rb"%FLAG BOX_DIMENSIONS\s*(?:%.*\s*)+(\S+)")
_OCTAHEDRON_DEGREES = 109.4712206


class TopologyShape(NamedTuple):
    """The values that a text mdcrd file omits: the number of atoms, and the box angles in degrees, if known."""

    n_atoms: int
    box_angles: list[float] | None


def load_topology_shape(topology: Any) -> TopologyShape:
    """Read the number of atoms and the box angles of `topology`, a local path or an mdtraj object."""
    from mdtraj.utils import box_vectors_to_lengths_and_angles

    from distmarkov.features.system import load_system

    system, angles = load_system(topology, "all"), None
    if system.box is not None:
        angles = [float(angle) for angle in box_vectors_to_lengths_and_angles(*system.box)[3:]]
    elif isinstance(topology, str | os.PathLike) and (
        match := _PRMTOP_BOX_ANGLE.search(Path(topology).expanduser().read_bytes())
    ):
        # A prmtop file has only beta, which determines the other angles of these two boxes.
        angles = {90.0: [90.0] * 3, 109.5: [_OCTAHEDRON_DEGREES] * 3}.get(round(float(match[1]), 1))
    return TopologyShape(system.n_file_atoms, angles)


class _MdanalysisReader(Reader):
    """The logic common to these formats. The library's reader stays open, since it indexes the file when it opens."""

    _library_reader: Any = None

    @abstractmethod
    def _create_library_reader(self, coordinates: Any, path: str, n_atoms: int) -> Any:
        """Open `path` with a class of the module ``MDAnalysis.coordinates``."""

    @abstractmethod
    def _scan_frames(self) -> SegmentMetadata:
        """Return the metadata of a file that is not empty."""

    @cached_property
    def _local_copy(self) -> tuple[str, object]:
        return self.file.make_local_path()

    @contextmanager
    def _open_frames(self, n_atoms: int = 0) -> Iterator[Any]:
        from distmarkov.features.mdanalysis import import_mdanalysis

        coordinates, (path, _) = import_mdanalysis(self.file.path).coordinates, self._local_copy
        try:
            if self._library_reader is None:
                self._library_reader = self._create_library_reader(coordinates, path, n_atoms)
            yield self._library_reader
        except DistmarkovError, FormatError:
            raise
        except Exception as error:  # a malformed line can make the parsers raise any exception
            description = self.format.upper() + (f" with {n_atoms:,} atoms" if n_atoms else "")
            raise FormatError(f"it cannot be read as {description} ({type(error).__name__}: {error})") from None

    def _make_segment(self, n_frames: int, n_atoms: int, **layout: object) -> Segment:
        return Segment(self.file, self.format, "", "atoms", n_frames, n_atoms, layout | {"bytes": [0, self.file.size]})

    def _count_text_frames(self, title_lines: int, frame_lines: int) -> tuple[int, bool]:
        """Count the frames whose last line is terminated, and return whether an incomplete frame follows them."""
        line_count = sum(bytes(data).count(b"\n") for data in self.file.iter_bytes(0, self.file.size))
        n_frames, extra_lines = divmod(max(0, line_count - title_lines), frame_lines)
        return n_frames, bool(extra_lines) or self.file.read(self.file.size - 1, 1).tobytes() != b"\n"

    def scan(self, options: ArrayOptions) -> Iterator[SegmentMetadata]:
        yield self._scan_frames() if self.file.size else SegmentMetadata(self._make_segment(0, 0))

    def read(self, segment: Segment, frames: range, atoms: Array) -> FrameData:
        xyz, cells = np.empty((len(frames), len(atoms), 3), np.float32), np.zeros((len(frames), 6))
        with self._open_frames(segment.width) as library_reader:
            for row, frame in enumerate(frames):
                timestep = library_reader[frame]
                xyz[row] = timestep.positions[atoms]
                cells[row] = 0 if timestep.dimensions is None else timestep.dimensions
        angles = np.broadcast_to(segment.layout.get("box_angles") or cells[:, 3:], (len(frames), 3))
        return xyz / np.float32(10), compute_box_vectors(cells[:, :3] / 10, np.cos(np.radians(angles)))


class H5mdReader(_MdanalysisReader):
    """A reader of H5MD files that declare their units."""

    format = "h5md"

    def _create_library_reader(self, coordinates: Any, path: str, n_atoms: int) -> Any:
        return coordinates.H5MD.H5MDReader(open_hdf5(path))

    def _scan_frames(self) -> SegmentMetadata:
        with self._open_frames() as frames:
            times = np.array([frames[index].time for index in range(len(frames))], np.float64)
            return SegmentMetadata(self._make_segment(len(times), int(frames.n_atoms)), times)


class LammpsDumpReader(_MdanalysisReader):
    """A reader of LAMMPS text dumps in angstrom. Their step numbers reveal gaps and repeats, but give no `dt`."""

    format = "lammps"

    def _create_library_reader(self, coordinates: Any, path: str, n_atoms: int) -> Any:
        return coordinates.LAMMPS.DumpReader(path, dt=1.0)

    def _scan_frames(self) -> SegmentMetadata:
        with self._open_frames() as frames:
            n_frames, is_truncated = self._count_text_frames(0, frames.n_atoms + _DUMP_HEADER_LINES)
            steps = np.array([frames[index].data["step"] for index in range(n_frames)], np.float64)
            segment = self._make_segment(n_frames, frames.n_atoms)
        labels = {"unitless": True, "notes": [f"{self.file.path}: lengths are read as angstrom (units real or metal)."]}
        return SegmentMetadata(segment, steps, 0.0, is_truncated=is_truncated, labels=labels)


class MdcrdReader(_MdanalysisReader):
    """A reader of Amber's text trajectories. Scanning one needs the `shape` of its topology."""

    format = "mdcrd"

    def __init__(self, file: SourceFile, shape: TopologyShape | None = None) -> None:
        super().__init__(file)
        self.shape = shape

    def _create_library_reader(self, coordinates: Any, path: str, n_atoms: int) -> Any:
        return coordinates.TRJ.TRJReader(path, n_atoms=n_atoms)

    def _scan_frames(self) -> SegmentMetadata:
        if self.shape is None:
            raise FormatError(
                "a text mdcrd file has no atom count, so it needs a topology (--top) of exactly its atoms"
            )
        with self._open_frames(self.shape.n_atoms) as frames:
            n_frames, is_truncated = self._count_text_frames(1, frames.lines_per_frame + frames.periodic)
            if frames.periodic and self.shape.box_angles is None:
                raise FormatError(
                    "it has box lengths, but neither it nor the topology has the box angles; pass a topology that has "
                    "them, such as a PDB file with a CRYST1 record"
                )
        segment = self._make_segment(n_frames, self.shape.n_atoms, box_angles=self.shape.box_angles)
        return SegmentMetadata(segment, is_truncated=is_truncated)

    def iter_content(self, segment: Segment) -> Iterator[Buffer]:
        yield f"{segment.width} {segment.layout['box_angles']};".encode()
        yield from super().iter_content(segment)
