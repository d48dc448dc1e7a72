"""The scan of source files that precedes decoding: frame counts, timestamps, fingerprints and checksums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import google_crc32c
import numpy as np

from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.graph import map_tasks
from distmarkov.sources.assembly.checksums import PrefixLengths, compute_checksums, format_crc, index_prefix_lengths
from distmarkov.sources.discovery.files import BadFileError, FormatError, SourceFile, wrap_file_errors
from distmarkov.sources.discovery.listing import DiscoveredFile
from distmarkov.sources.readers import open_reader, should_use_processes
from distmarkov.sources.readers.coordinates import pack_floats, unpack_vectors
from distmarkov.sources.readers.detection import detect_format
from distmarkov.sources.readers.mdanalysis import MdcrdReader, TopologyShape
from distmarkov.sources.readers.reader import ArrayOptions, Reader, Segment, SegmentMetadata
from distmarkov.sources.readers.timestamps import TimeAxis, compute_resolution, fit_time_axis

_FINGERPRINT_ATOMS = 8
_MIN_PRECISION_NM = 1e-3  # the usual quantization of XTC, from which any file may have been converted
_MAX_BATCH_FILES = 500
_MAX_BATCH_BYTES = 2**30

type Fingerprint = str | int | None
type _LegacyIndex = Mapping[tuple[object, ...], Sequence[Segment]]


class RangeScan(NamedTuple):
    """A range of evenly spaced frames. `is_resumed` means that the file marks a restart of the run at its start."""

    first_frame: int
    start_time: float
    end_time: float
    first_fingerprint: Fingerprint
    last_fingerprint: Fingerprint
    is_resumed: bool


@dataclass(frozen=True, slots=True)
class SegmentScan:
    """A segment with the data that joining needs, and that lets a later update detect changes.

    Attributes
    ----------
    segment : Segment
        The segment.
    time_axis : TimeAxis or None
        The spacing of the timestamps, if there are usable ones.
    ranges : sequence of RangeScan
        The ranges of evenly spaced frames.
    is_truncated : bool
        Whether an incomplete frame follows the complete ones.
    digest : str or int
        The checksum of all frames, or "" if none was computed. An int is a legacy CRC-32C.
    labels : mapping
        The non-empty labels of the `SegmentMetadata`.
    """

    segment: Segment
    time_axis: TimeAxis | None = None
    ranges: Sequence[RangeScan] = ()
    is_truncated: bool = False
    digest: str | int = ""
    labels: Mapping[str, Any] = field(default_factory=dict)

    @property
    def checksum(self) -> str:
        """Return `digest` as a key that identifies the frames."""
        return self.digest if isinstance(self.digest, str) else format_crc(self.segment, self.digest)


@dataclass(frozen=True, slots=True)
class FileScan:
    """The scanned segments of a file, or the reason that it is unusable.

    Attributes
    ----------
    file : SourceFile
        The file.
    format : str
        The format of the file.
    scans : sequence of SegmentScan
        The segments.
    error : str
        The reason that the file is unusable; empty if it is usable.
    stored_segments : mapping of str to Segment
        By member, the stored segment whose frames it begins with, if there is one.
    prefix_checksums : mapping of str to sequence of str
        By member, the checksums of its prefixes that a stored segment may equal, followed by that of all its frames.
    is_missing : bool
        Whether only the store still holds the frames of the file.
    """

    file: SourceFile
    format: str
    scans: Sequence[SegmentScan] = ()
    error: str = ""
    stored_segments: Mapping[str, Segment] = field(default_factory=dict)
    prefix_checksums: Mapping[str, Sequence[str]] = field(default_factory=dict)
    is_missing: bool = False

    @property
    def nonempty_scans(self) -> list[SegmentScan]:
        """Return the scans of the segments that have frames."""
        return [scan for scan in self.scans if scan.segment.n_frames]

    def serialize(self) -> list[Any]:
        """Convert to an entry of `SourceRecord.scans`. It has no keys, since a store can record very many files."""
        rows = []
        for scan in self.scans:
            segment, axis = scan.segment, scan.time_axis
            row: list[Any] = [segment.member, segment.kind, segment.n_frames, segment.width, segment.layout]
            row += [axis and [axis.step, axis.error, axis.resolution, axis.irregularity], list(map(list, scan.ranges))]
            rows.append([*row, scan.is_truncated, scan.digest, scan.labels])
        return [self.file.size, self.file.version_tag, self.format, self.error, rows]

    @classmethod
    def from_stored(cls, path: str, entry: Sequence[Any]) -> Self:
        """Restore the result of `serialize`, with each segment as its own stored segment."""
        size, version_tag, format, error, rows = entry
        file, scans = SourceFile(path, size, version_tag), []
        for row in rows:
            segment, axis = Segment(file, format, *row[:5]), row[5] and TimeAxis(*row[5])
            scans.append(SegmentScan(segment, axis, list(map(RangeScan._make, row[6])), *row[7:]))
        checksums = {scan.segment.member: [scan.checksum] for scan in scans if scan.digest != ""}
        return cls(file, format, scans, error, {scan.segment.member: scan.segment for scan in scans}, checksums)


def _compute_fingerprint(reader: Reader, metadata: SegmentMetadata, frame: int) -> Fingerprint:
    """Pack a few atoms, the box and the precision of a frame, or hash a row of features.

    Return None for states and other integers, which repeat by chance, and for a store.
    """
    segment = metadata.segment
    if segment.kind == "states" or segment.format == "store":
        return None
    atoms = np.arange(0, segment.width, -(-segment.width // _FINGERPRINT_ATOMS))
    values, boxes = reader.read(segment, range(frame, frame + 1), atoms)
    if segment.kind == "atoms":
        box = np.zeros(9) if boxes is None else boxes.ravel()
        return pack_floats(np.concatenate([values.ravel(), box, [max(metadata.precision, _MIN_PRECISION_NM), 0, 0]]))
    return None if (values == np.rint(values)).all() else int(google_crc32c.value(values.astype("f8").tobytes()))


def is_same_frame(first: Fingerprint, second: Fingerprint) -> bool:
    """Return whether two fingerprints describe the same frame, up to quantization and periodic wrapping."""
    if not isinstance(first, str) or not isinstance(second, str) or len(first) != len(second):
        return first is not None and first == second
    first_vectors, second_vectors = unpack_vectors(first), unpack_vectors(second)
    with np.errstate(all="ignore"):
        shifts, box = first_vectors[:-4] - second_vectors[:-4], first_vectors[-4:-1]
        if np.abs(shifts).max() > 0.5 and abs(np.linalg.det(box)) > 1e-3:
            shifts -= np.rint(shifts @ np.linalg.inv(box)) @ box
        return bool(np.abs(shifts).max() <= 1.1 * max(first_vectors[-1, 0], second_vectors[-1, 0]))


def _scan_segment(reader: Reader, metadata: SegmentMetadata) -> SegmentScan:
    n_frames, times, axis, restarts = metadata.segment.n_frames, metadata.times, None, set(metadata.restarts)
    boundaries, ranges = {0, n_frames, *restarts}, []
    if times is not None and n_frames:
        resolution = compute_resolution(times) if metadata.resolution is None else metadata.resolution
        axis, jumps = fit_time_axis(times, resolution)
        boundaries.update([] if axis is None or axis.irregularity else jumps.tolist())
    for start, stop in pairwise(sorted(boundaries)):
        bounds = (0.0, 0.0) if axis is None or times is None else (float(times[start]), float(times[stop - 1]))
        fingerprints = _compute_fingerprint(reader, metadata, start), _compute_fingerprint(reader, metadata, stop - 1)
        is_resumed = start in restarts and axis is not None and bool(metadata.labels.get("restarts"))
        ranges.append(RangeScan(start, *bounds, *fingerprints, is_resumed))
    labels = {name: value for name, value in metadata.labels.items() if value}
    return SegmentScan(metadata.segment, axis, ranges, metadata.is_truncated, "", labels)


def _get_legacy_keys(scan: SegmentScan) -> list[tuple[object, ...]]:
    """Return the keys that `scan` shares with an earlier scan of its file: unmoved, moved, or moved and grown."""
    segment, fingerprint = scan.segment, scan.ranges[0].first_fingerprint
    return [(segment.path,), (segment.member, fingerprint, segment.file.size), (segment.member, fingerprint)]


def _index_legacy_scans(scans: Sequence[SegmentScan], entries: Sequence[DiscoveredFile]) -> _LegacyIndex:
    """Index the segments that have a legacy checksum. Each comparison with one of them costs a read."""
    is_missing = {entry.file.path: entry.is_missing for entry in entries}
    index: dict[tuple[object, ...], dict[tuple[int, ...], Segment]] = {}
    for scan in scans:
        segment = scan.segment
        # Only a missing file, whose frames would otherwise be counted twice, is compared with longer files.
        key_count = {False: 1, None: 2, True: 3}[is_missing.get(segment.file.path)]
        for key in _get_legacy_keys(scan)[:key_count] if isinstance(scan.digest, int) else ():
            index.setdefault(key, {})[segment.n_frames, *segment.layout.get("bytes", ())] = segment
    return {key: list(segments.values()) for key, segments in index.items()}


def _compute_legacy_checksums(reader: Reader, scan: SegmentScan, legacy_index: _LegacyIndex) -> list[str]:
    """Compute the legacy checksum of each prefix of `scan` that has the shape of a segment in `legacy_index`."""
    new = scan.segment
    prefixes = {
        (old.n_frames, *old.layout.get("bytes", ())): replace(old, file=new.file)
        for key in _get_legacy_keys(scan)
        for old in legacy_index.get(key, ())
        if (old.format, old.kind, old.width) == (new.format, new.kind, new.width) and old.n_frames <= new.n_frames
    }
    return [format_crc(prefix, reader.compute_crc(prefix)) for prefix in prefixes.values()]


def _scan_file(
    entry: DiscoveredFile,
    options: ArrayOptions,
    lengths: PrefixLengths | None,
    legacy_index: _LegacyIndex,
    shape: TopologyShape | None,
) -> FileScan:
    format, scans, prefix_checksums = entry.format, [], {}
    try:
        with wrap_file_errors(entry.file.path):
            if not entry.file.version_tag and entry.format != "store":
                raise FormatError("it is a link to a file that does not exist")
            format = detect_format(entry.file, format)
            reader = MdcrdReader(entry.file, shape) if format == "mdcrd" else open_reader(entry.file, format)
            for metadata in reader.scan(options):
                scan, segment = _scan_segment(reader, metadata), metadata.segment
                if lengths is not None and segment.n_frames:
                    checksums = compute_checksums(reader.iter_content(segment), lengths)
                    prefix_checksums[segment.member] = _compute_legacy_checksums(reader, scan, legacy_index) + checksums
                    scan = replace(scan, digest=checksums[-1])
                scans.append(scan)
    except BadFileError as error:
        return FileScan(entry.file, format, error=error.args[1])
    return FileScan(entry.file, format, scans, prefix_checksums=prefix_checksums)


def _scan_batch(entries: Sequence[DiscoveredFile], *arguments: Any) -> list[FileScan]:
    return [_scan_file(entry, *arguments) for entry in entries]


def split_into_batches(sizes: Sequence[int]) -> list[slice]:
    """Split files of `sizes` bytes into consecutive batches, one per task, with about four tasks per worker slot."""
    task_count = 4 * get_capacity().n_slots
    max_files = min(_MAX_BATCH_FILES, -(-len(sizes) // task_count))
    max_bytes, boundaries, batch_bytes = min(_MAX_BATCH_BYTES, sum(sizes) // task_count + 1), [0], 0
    for stop, size in enumerate(sizes, 1):
        batch_bytes += size
        if batch_bytes >= max_bytes or stop - boundaries[-1] >= max_files or stop == len(sizes):
            boundaries.append(stop)
            batch_bytes = 0
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def _is_reusable(stored: FileScan, shape: TopologyShape | None) -> bool:
    """Return whether the `stored` scan of an unchanged file is valid for a topology of `shape`."""
    if stored.format != "mdcrd" or shape is None:
        return not stored.error
    segments = (scan.segment for scan in stored.nonempty_scans)
    return not stored.error and all((segment.width, segment.layout["box_angles"]) == shape for segment in segments)


def scan_files(
    entries: Sequence[DiscoveredFile],
    options: ArrayOptions,
    stored: Mapping[str, FileScan],
    *,
    checksums: bool = True,
    shape: TopologyShape | None = None,
) -> dict[str, FileScan]:
    """Scan the existing files among `entries`, by path. A file that is unchanged since its `stored` scan is not opened.

    With `checksums`, every other file is read once in full, for its checksum and those of its prefixes. Text mdcrd
    files are scanned with the `shape` of the topology.
    """
    existing_entries, files, changed_entries = [entry for entry in entries if not entry.is_missing], {}, []
    for entry in existing_entries:
        if (old := stored.get(entry.file.path)) and old.file == entry.file and _is_reusable(old, shape):
            files[entry.file.path] = old
        else:
            changed_entries.append(entry)
    stale_scans = [scan for path in stored.keys() - files.keys() for scan in stored[path].nonempty_scans]
    lengths = index_prefix_lengths(scan.digest for scan in stale_scans if scan.digest and isinstance(scan.digest, str))
    arguments = options, lengths if checksums else None, _index_legacy_scans(stale_scans, entries), shape
    batches = split_into_batches([entry.file.size for entry in changed_entries])
    tasks = [partial(_scan_batch, changed_entries[batch], *arguments) for batch in batches]
    use_processes = should_use_processes((entry.format, min(entry.file.size, 2**31)) for entry in changed_entries)
    for results in map_tasks(tasks, "scanning files", processes=use_processes):
        files |= {scan.file.path: scan for scan in results}
    return {entry.file.path: files[entry.file.path] for entry in existing_entries}
