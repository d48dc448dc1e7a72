"""The interface of a format reader, and the records that it returns."""

from abc import ABC, abstractmethod
from collections.abc import Buffer, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from distmarkov.arrays import Array
from distmarkov.sources.discovery.files import SourceFile

type SegmentKind = Literal["atoms", "features", "states"]
type FrameData = tuple[Array, Array | None]


@dataclass(frozen=True, slots=True)
class Segment:
    """The frames of one file, or of one array in a file that holds several. Every field is stored as JSON.

    Attributes
    ----------
    file : SourceFile
        The file.
    format : str
        The format of the file.
    member : str
        The name of the array in the file; empty if the file has only one.
    kind : {"atoms", "features", "states"}
        The content of a frame.
    n_frames, width : int
        The number of frames, and of atoms or columns in each.
    layout : mapping
        The format-specific data that locates a frame. Its key "held" is the reader's buffer size in bytes.
    """

    file: SourceFile
    format: str
    member: str
    kind: SegmentKind
    n_frames: int
    width: int
    layout: Mapping[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> str:
        """Return the path of the file, followed by a colon and `member` if there is one."""
        return f"{self.file.path}:{self.member}" if self.member else self.file.path


@dataclass(frozen=True, eq=False)
class SegmentMetadata:
    """The properties of a segment that a reader determines without decoding its frames.

    Attributes
    ----------
    segment : Segment
        The segment.
    times : ndarray of shape (n_frames,) or None
        The timestamps in ps.
    resolution : float or None
        The rounding error of the timestamps in ps; None if it is that of float32.
    restarts : sequence of int
        The frames at which the file marks a restart or a new data set.
    is_truncated : bool
        Whether an incomplete frame follows the complete ones.
    precision : float
        The quantization step of the coordinates in nm.
    labels : mapping
        Any of "name", "columns", "sites", "start", "dt", "restarts", "unitless", "notes" and "warnings";
        for coordinates also "header_interval", in ps, and "exchange_evidence".
    """

    segment: Segment
    times: Array | None = None
    resolution: float | None = None
    restarts: Sequence[int] = ()
    is_truncated: bool = False
    precision: float = 0.0
    labels: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ArrayOptions:
    """The options of `ingest` that determine how arrays and tables are interpreted. Each is a JSON value."""

    kind: Literal["features", "states"] | None = None
    rows: Literal["frames", "trajectories"] | None = None
    header: bool | None = None
    time_column: str | int | None = None  # False: there is none
    columns: Sequence[str | int] | None = None
    periodic_columns: Sequence[Sequence[Any]] | None = None  # pairs of a column and its period or None

    def serialize(self) -> list[Any]:
        """Return the arguments of the constructor, without the options after `rows` if none of them is set."""
        column_options = [self.header, self.time_column, self.columns, self.periodic_columns]
        return [self.kind, self.rows, *(column_options if any(value is not None for value in column_options) else [])]


class Reader(ABC):
    """A reader of one file. It keeps no file open, may cache its position, and raises `FormatError` for bad content."""

    format: ClassVar[str]

    def __init__(self, file: SourceFile) -> None:
        self.file = file

    @abstractmethod
    def scan(self, options: ArrayOptions) -> Iterator[SegmentMetadata]:
        """Yield the metadata of each segment in the file."""

    @abstractmethod
    def read(self, segment: Segment, frames: range, atoms: Array) -> FrameData:
        """Read coordinates (frames, atoms, 3) and boxes (frames, 3, 3) or None, in nm; or table rows and None."""

    def read_rows(self, segment: Segment, frames: range) -> Array:
        """Read the rows (frames, columns) of a segment of features or states."""
        return self.read(segment, frames, np.empty(0))[0]

    def iter_content(self, segment: Segment) -> Iterator[Buffer]:
        """Yield bounded buffers that determine every frame of `segment`. New frames only append to their bytes."""
        return self.file.iter_bytes(*segment.layout["bytes"])

    def compute_crc(self, segment: Segment) -> int:
        """Compute the legacy CRC-32C of `segment`, which may describe the file as it was before it grew."""
        return self.file.compute_crc(*segment.layout["bytes"])


def make_slice(frames: range) -> slice:
    """Convert a range to the equivalent slice."""
    return slice(frames.start, frames.stop, frames.step)
