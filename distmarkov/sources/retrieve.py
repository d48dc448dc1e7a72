"""Retrieval of the atomic structures of an ensemble's frames."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array, expand_ranges
from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.ensemble.provenance import AtomRecord, SourceRecord
from distmarkov.errors import DistmarkovError
from distmarkov.sources.assembly.decoding import read_valid_frames
from distmarkov.sources.assembly.moves import match_segments
from distmarkov.sources.assembly.scanning import FileScan, scan_files
from distmarkov.sources.assembly.stored_system import unpack_reference
from distmarkov.sources.discovery.listing import DiscoveredFile, list_files
from distmarkov.sources.readers import open_reader
from distmarkov.sources.readers.coordinates import has_coordinates, make_trajectory, split_coordinates
from distmarkov.sources.readers.reader import ArrayOptions, Segment

if TYPE_CHECKING:
    import mdtraj

# An alias is evaluated lazily, so that signatures can be inspected without importing mdtraj.
type Trajectory = mdtraj.Trajectory


def load_reference_structure(ens: Ensemble) -> Trajectory | None:
    """Load the selected atoms of the first ingested frame from the store; None if `ens` has no atoms."""
    if (record := require_ensemble(ens).provenance.atoms) is None:
        return None
    xyz, box = unpack_reference(record)
    return make_trajectory(record.topology, xyz[None], None if box is None else box[None])


def find_missing_rows(ens: Ensemble) -> Array:
    """Find the rows whose source file was missing at the last update of the store.

    Returns
    -------
    ndarray of shape (2 * n_ranges,)
        The start and stop of each range of such rows, in order. Test rows against it with `is_missing_row`.
    """
    sources, origins = ens.provenance.sources, ens.origins
    if sources is None or not sources.missing or origins is None:
        return np.empty(0, np.int64)
    files = (FileScan.from_stored(path, sources.scans[path]) for path in sources.missing)
    paths = {scan.segment.path for file in files for scan in file.scans}
    extents = np.flatnonzero(np.array([path in paths for path in origins.paths])[origins.file_indices])
    return np.column_stack([origins.edges[extents], origins.edges[extents + 1]]).ravel()


def is_missing_row(bounds: Array, rows: Array) -> Array:
    """Return whether each of `rows` lies within the `bounds` that `find_missing_rows` returned."""
    return np.asarray(np.searchsorted(bounds, rows, side="right") % 2 == 1)


def select_readable_frames(ens: Ensemble, frames: ArrayLike) -> Array:
    """Select the frames whose structures can be read, omitting those of missing source files.

    Parameters
    ----------
    ens : Ensemble
        An ensemble that `sync_store` returned.
    frames : array_like of shape (n_frames, 2)
        The trajectory index and the frame index of each frame.

    Returns
    -------
    ndarray of shape (n_readable, 2)
        The readable frames, in the order of `frames`. It may be empty.
    """
    pairs = np.asarray(frames, np.int64).reshape(-1, 2)
    if has_coordinates(ens):
        return pairs
    return pairs[~is_missing_row(find_missing_rows(ens), ens.edges[pairs[:, 0]] + pairs[:, 1])]


def read_structures(ens: Ensemble, frames: Iterable[tuple[int, int]]) -> Trajectory:
    """Read the selected atoms and the boxes of frames.

    Parameters
    ----------
    ens : Ensemble
        An ensemble that was ingested from coordinates, or one derived from it, such as its states.
    frames : iterable of (int, int)
        The trajectory index and the frame index of each frame.

    Returns
    -------
    mdtraj.Trajectory
        The structures in the order of `frames`, in nm.

    Raises
    ------
    DistmarkovError
        If `ens` was not ingested from coordinates, if a frame does not exist, or if a source file is missing or has
        changed since the ingest.
    """
    record, sources = require_ensemble(ens).provenance.atoms, ens.provenance.sources
    if record is None or sources is None or ens.origins is None:
        raise DistmarkovError("This ensemble was not ingested from coordinates, so its frames have no structures.")
    pairs = [(int(trajectory), int(frame)) for trajectory, frame in frames]
    locations = [ens.source_of(*pair) for pair in pairs]
    xyz, boxes = np.empty((len(pairs), record.n_atoms, 3), np.float32), np.zeros((len(pairs), 3, 3), np.float32)
    if has_coordinates(ens):
        for index, (trajectory, frame) in enumerate(pairs):
            row = int(ens.edges[trajectory % len(ens)]) + frame
            xyz[index : index + 1], boxes[index : index + 1] = split_coordinates(ens.frames.read(row, row + 1))
    else:
        _decode_structures(record, sources, locations, xyz, boxes)
    return make_trajectory(record.topology, xyz, boxes)


def _decode_structures(
    record: AtomRecord, sources: SourceRecord, locations: list[tuple[str, int]], xyz: Array, boxes: Array
) -> None:
    """Fill `xyz` and `boxes` with the frames at `locations`, given as (segment path, frame index)."""
    from distmarkov.features.scaffold import Scaffold

    scaffold = Scaffold.from_json(record.scaffold) if record.scaffold else None
    atoms = scaffold.atoms if scaffold else expand_ranges(*map(np.array, record.ranges))
    segment = reader = None
    for index, (path, frame) in sorted(enumerate(locations), key=lambda item: item[1]):
        if segment is None or reader is None or segment.path != path:
            segment = _find_unchanged_segment(sources, path)
            reader = open_reader(segment.file, segment.format)
        frame_xyz, box = read_valid_frames(reader, segment, range(frame, frame + 1), atoms)
        if scaffold:
            frame_xyz, box = scaffold.make_whole(frame_xyz, box), None
        xyz[index], boxes[index] = frame_xyz[0], 0 if box is None else box[0]


def _find_unchanged_segment(sources: SourceRecord, segment_path: str) -> Segment:
    """Return the current segment at `segment_path`, provided that it still begins with the ingested frames."""
    path, member = (segment_path, "") if segment_path in sources.scans else segment_path.rpartition(":")[::2]
    remedy = "Structures are read from the source files: restore it, or update the store."
    try:
        entries = list_files(path)
    except DistmarkovError:
        raise DistmarkovError(f"The source {path} is gone or cannot be reached. {remedy}") from None
    file = _rescan_file(tuple(entries), path, json.dumps([sources.array_options, sources.scans[path]]))
    if file is None or member not in file.stored_segments or file.stored_segments[member].path != segment_path:
        raise DistmarkovError(f"The source {path} has changed since it was ingested. {remedy}")
    return next(scan.segment for scan in file.scans if scan.segment.member == member)


@lru_cache(maxsize=256)
def _rescan_file(entries: tuple[DiscoveredFile, ...], path: str, stored_json: str) -> FileScan | None:
    """Compare a file with its stored array options and scan. Cached, since a grown file is read in full."""
    array_options, stored_scan = json.loads(stored_json)
    stored_files = {path: FileScan.from_stored(path, stored_scan)}
    return match_segments(stored_files, scan_files(entries, ArrayOptions(*array_options), stored_files)).get(path)
