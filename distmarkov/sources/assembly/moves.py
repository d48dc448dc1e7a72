"""Matching of source files to stored scans by content, which detects moved and grown files."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from distmarkov.sources.assembly.checksums import is_legacy_checksum_complete
from distmarkov.sources.assembly.scanning import FileScan, SegmentScan
from distmarkov.sources.discovery.files import wrap_file_errors
from distmarkov.sources.discovery.paths import get_basename, get_parent, iter_ancestors
from distmarkov.sources.readers import open_reader
from distmarkov.sources.readers.reader import Segment

# Independent runs can share their first frame, and state trajectories can share long constant ranges.
_MIN_CHANGES = {"features": 1, "states": 3}
_BATCH_VALUES = 2**18


def _is_distinctive(segment: Segment, frame_count: int) -> bool:
    """Return whether the first `frame_count` frames vary enough that no independent run has them too."""
    if segment.kind == "atoms":
        return frame_count > 1
    reader, batch_size, change_count = open_reader(segment.file, segment.format), 1 + _BATCH_VALUES // segment.width, 0
    for start in range(0, frame_count - 1, batch_size):
        with wrap_file_errors(segment.file.path):
            rows = reader.read_rows(segment, range(start, min(start + batch_size + 1, frame_count)))
        change_count += int((rows[1:] != rows[:-1]).any(axis=1).sum())
        if change_count >= _MIN_CHANGES[segment.kind]:
            return True
    return False


def _has_complete_checksum(scan: SegmentScan) -> bool:
    return isinstance(scan.digest, str) or is_legacy_checksum_complete(scan.segment)


def contains_stored_frames(old: FileScan, new: FileScan) -> bool:
    """Return whether each segment of `new` begins with all frames of the same member of `old`."""
    return all(scan.checksum in new.prefix_checksums.get(scan.segment.member, ()) for scan in old.nonempty_scans)


def _is_same_file(old: FileScan, new: FileScan, *, is_new_path: bool) -> bool:
    """Return whether `new` is the file `old` at another path, possibly with more frames."""
    if not contains_stored_frames(old, new):
        return False
    has_same_mtime = old.file.version_tag.split()[:1] == new.file.version_tag.split()[:1]
    if is_new_path and has_same_mtime and old.file.size == new.file.size:
        return True  # a rename preserves the modification time
    is_sampled = any(scan.segment.kind == "states" and not _has_complete_checksum(scan) for scan in old.nonempty_scans)
    if is_sampled and get_basename(old.file.path) != get_basename(new.file.path):
        return False  # two state trajectories can agree in every sample
    segments = {scan.segment.member: scan.segment for scan in new.scans}
    return any(_is_distinctive(segments[scan.segment.member], scan.segment.n_frames) for scan in old.nonempty_scans)


def find_moves(stored: Mapping[str, FileScan], files: Mapping[str, FileScan]) -> dict[str, str]:
    """Map the path of each `stored` file that is not among the existing `files` to the file that has its content."""
    absent_files = {path: file for path, file in stored.items() if path not in files and file.nonempty_scans}
    paths_by_checksum: dict[str, list[str]] = {}
    for path, file in files.items() if absent_files else ():
        for checksum in set().union(*file.prefix_checksums.values()):
            paths_by_checksum.setdefault(checksum, []).append(path)
    old_paths: dict[str, str] = {}
    for old_path, old in absent_files.items():
        candidates = paths_by_checksum.get(old.nonempty_scans[0].checksum, ())
        for path in sorted(candidates, key=lambda path: get_basename(path) != get_basename(old_path)):
            if path not in old_paths and _is_same_file(old, files[path], is_new_path=path not in stored):
                old_paths[path] = old_path
                break
    return {old_path: path for path, old_path in old_paths.items()}


def relocate_paths(paths: Collection[str], moves: Mapping[str, str], existing_paths: Collection[str]) -> dict[str, str]:
    """Map each of the absent `paths` whose directory was moved, as `moves` show, to its path in the new directory."""
    if not paths:
        return {}
    existing_directories = {ancestor for path in existing_paths for ancestor in iter_ancestors(path)}
    destinations: dict[str, Counter[str]] = {}
    for old, new in moves.items():
        while old and new and get_basename(old) == get_basename(new):
            old, new = get_parent(old), get_parent(new)
            if old not in existing_directories:
                destinations.setdefault(old, Counter())[new] += 1
    new_paths = {}
    for path in paths:
        directory = next((ancestor for ancestor in iter_ancestors(path) if ancestor in destinations), None)
        # A file that still exists at its old path was removed from the sources on purpose.
        if directory and not (os.path.exists(path) and os.path.getsize(path)):  # noqa: PTH110, PTH202 (URLs too)
            new_paths[path] = destinations[directory].most_common(1)[0][0] + path.removeprefix(directory)
    return new_paths


def _is_reusable(old: SegmentScan, new: Segment) -> bool:
    if (old.segment.kind, old.segment.width) != (new.kind, new.width):
        return False
    # A CRC-32C is too short to select one file among many.
    has_same_name = get_basename(old.segment.path) == get_basename(new.path)
    return isinstance(old.digest, str) or (_has_complete_checksum(old) and has_same_name)


def match_segments(stored: Mapping[str, FileScan], files: Mapping[str, FileScan]) -> dict[str, FileScan]:
    """Return `files` with the `stored` segment that each changed segment begins with, using none twice."""
    matched_paths = {segment.path for file in files.values() for segment in file.stored_segments.values()}
    unmatched_scans: dict[str, dict[str, SegmentScan]] = {}
    for scan in (scan for file in stored.values() for scan in file.nonempty_scans):
        if scan.segment.path not in matched_paths:
            unmatched_scans.setdefault(scan.checksum, {})[scan.segment.path] = scan
    matches = {path: dict(file.stored_segments) for path, file in files.items()}
    for requires_same_path in (True, False):
        for segment in (scan.segment for file in files.values() for scan in file.nonempty_scans):
            path, member = segment.file.path, segment.member
            for checksum in () if member in matches[path] else reversed(files[path].prefix_checksums.get(member, ())):
                scans = unmatched_scans.get(checksum, {})
                candidates = [scans.get(segment.path)] if requires_same_path else scans.values()
                if old := next((old for old in candidates if old and _is_reusable(old, segment)), None):
                    matches[path][member] = scans.pop(old.segment.path).segment
                    break
    return {path: replace(file, stored_segments=matches[path]) for path, file in files.items()}
