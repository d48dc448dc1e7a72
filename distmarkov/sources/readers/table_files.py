"""The reader for text tables, which adapts the parser in `tables` to the interface of a format reader."""

import re
from collections.abc import Buffer, Iterator
from typing import TYPE_CHECKING, Literal

import google_crc32c
import numpy as np

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError
from distmarkov.sources.discovery.files import FormatError
from distmarkov.sources.readers.array_files import count_unpadded_frames, require_storable_segment
from distmarkov.sources.readers.reader import ArrayOptions, FrameData, Reader, Segment, SegmentMetadata, make_slice

if TYPE_CHECKING:
    from distmarkov.sources.readers.tables import ParsedTable


class TextReader(Reader):
    """A reader of a text table, which is parsed in full and cached."""

    format = "text"
    _table: ParsedTable | None = None

    def _parse_table(self, options: ArrayOptions) -> ParsedTable:
        from distmarkov.sources.readers.tables import MAX_BYTES, read_table

        if self._table is None:
            if self.file.size > MAX_BYTES:
                raise FormatError(f"it exceeds the limit of {MAX_BYTES // 2**30} GiB of text; save it as an .npy file")
            try:
                self._table = read_table(
                    self.file.read(0, self.file.size).tobytes(), self.file.path, options.kind, options
                )
            except DistmarkovError as error:
                raise FormatError(str(error).removeprefix(self.file.path).lstrip(":, ")) from None
        return self._table

    def scan(self, options: ArrayOptions) -> Iterator[SegmentMetadata]:
        table = self._parse_table(options)
        dtype, times = table.values.dtype, table.ticks if table.times is None else table.times
        kind: Literal["features", "states"] = "features" if dtype.kind == "f" else "states"
        # The requested kind is stored, not the detected one, so that a later parse equals this one.
        layout: dict[str, object] = {"held": 8 * self.file.size, "kind": options.kind}
        if column_options := options.serialize()[2:]:
            layout["options"] = column_options
        if options.rows == "trajectories":
            if options.periodic_columns or options.columns:
                raise FormatError("its rows are trajectories, so columns and periodic_columns do not apply")
            if times is not None:
                raise FormatError(
                    "it has a column of times or row numbers, so its rows seem to be frames. Leave out "
                    "rows='trajectories', or give time_column=False"
                )
            for row, values in enumerate(table.values[:, :, None]):
                n_frames = count_unpadded_frames(values) if kind == "states" else len(values)
                segment = Segment(self.file, "text", f"[{row}]", kind, n_frames, 1, layout | {"row": row})
                messages = [] if row else table.warnings
                yield SegmentMetadata(require_storable_segment(self, segment, dtype), labels={"warnings": messages})
            return
        segment = Segment(self.file, "text", "", kind, len(table.values), table.values.shape[1], layout)
        # Only PLUMED repeats its header when a run resumes. In other formats a new header begins new data.
        is_resumed = bool(table.restarts and re.search(rb"(?i)#!\W*FIELDS", self.file.read(0, 2**20).tobytes()))
        labels = {"columns": table.columns, "sites": table.sites, "notes": table.notes, "warnings": table.warnings}
        labels |= {"restarts": is_resumed, "unitless": table.times is None, "biases": table.biases}
        labels["periods"] = [list(item) for item in table.periods.items()]
        restarts = table.restarts
        if is_resumed and times is not None:
            # A reset to the first time may begin another replica, so it is treated as an undeclared jump in time.
            restarts = [row for row in restarts if not times[row - 1] > times[row] <= times[0]]
        # If consecutive timestamps always differ, any float32 rounding in them is negligible.
        resolution = None if times is None or not np.diff(times).all() else 1e-14 * float(np.abs(times).max(initial=0))
        segment = require_storable_segment(self, segment, dtype)
        yield SegmentMetadata(segment, times, resolution, restarts, labels=labels)

    def _get_values(self, segment: Segment) -> Array:
        options = ArrayOptions(segment.layout.get("kind", segment.kind), None, *segment.layout.get("options", ()))
        values, row = self._parse_table(options).values, segment.layout.get("row")
        return (values if row is None else values[row : row + 1].T)[: segment.n_frames]

    def read(self, segment: Segment, frames: range, atoms: Array) -> FrameData:
        values = self._get_values(segment)
        if values.shape[1] != segment.width or len(values) <= frames[-1]:
            raise FormatError("it has changed since the ingest was planned")
        return values[make_slice(frames)], None

    def iter_content(self, segment: Segment) -> Iterator[Buffer]:
        values = self._get_values(segment)
        yield f"{values.dtype.str} {segment.width};".encode()
        yield np.ascontiguousarray(values).view(np.uint8).data

    def compute_crc(self, segment: Segment) -> int:
        return int(google_crc32c.value(self._get_values(segment).tobytes()))
