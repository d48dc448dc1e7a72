"""The source files of an update: scans of those that exist, and stored scans of those that are missing."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from distmarkov.ensemble.provenance import Provenance
from distmarkov.errors import DistmarkovError
from distmarkov.sources.assembly.moves import contains_stored_frames, find_moves, match_segments, relocate_paths
from distmarkov.sources.assembly.options import IngestOptions, find_topology_file
from distmarkov.sources.assembly.scanning import FileScan, SegmentScan, scan_files
from distmarkov.sources.discovery.files import SourceFile
from distmarkov.sources.discovery.layouts import SourceListing, group_sources
from distmarkov.sources.discovery.missing import StoredPaths, make_missing_error
from distmarkov.sources.readers.mdanalysis import TopologyShape, load_topology_shape

# Increase it when a file that a release accepted gives other rows. Older stores then decode their existing files again.
DECODER_VERSION = 2


@dataclass(frozen=True)
class Inventory:
    """A listing of the sources, with the record of the store that it updates.

    Attributes
    ----------
    sources : object
        The argument of `ingest`.
    options : IngestOptions
        The other arguments.
    previous : Provenance
        The provenance of the store; empty for a new store.
    stored_files : mapping of str to FileScan
        The scans in `previous`, by the path at which each file is now expected.
    listing : SourceListing
        The files that `sources` names, grouped into runs.
    signature : str or None
        The hash of `options` and `listing`; None if an option has no hash.
    """

    sources: object
    options: IngestOptions
    previous: Provenance
    stored_files: Mapping[str, FileScan]
    listing: SourceListing
    signature: str | None


def load_stored_scans(provenance: Provenance) -> dict[str, FileScan]:
    """Return the scans that a store was made from, by path."""
    entries = provenance.sources.scans if provenance.sources else {}
    return {path: FileScan.from_stored(path, entry) for path, entry in entries.items()}


def _has_stored_frames(file: FileScan, skipped_paths: set[str]) -> bool:
    return file.file.path not in skipped_paths and bool(file.nonempty_scans)


def _compute_signature(listing: SourceListing, options: IngestOptions, files: Mapping[str, FileScan]) -> str | None:
    """Hash the request, with the size and version tag at which each file was scanned, or else listed."""

    def describe_file(file: SourceFile) -> tuple[str, int, str]:
        file = files[file.path].file if file.path in files else file
        return file.path, file.size, file.version_tag

    runs = [[run.name, run.layout, [describe_file(entry.file) for entry in run.files]] for run in listing.groups]
    return options.compute_signature(
        [DECODER_VERSION, runs, [diagnostic.message for diagnostic in listing.diagnostics]]
    )


def list_sources(
    sources: object, options: IngestOptions, previous: Provenance, stored_files: Mapping[str, FileScan] | None = None
) -> Inventory:
    """List `sources` without opening a file, including missing `stored_files` (default: those of `previous`)."""
    stored_files = load_stored_scans(previous) if stored_files is None else stored_files
    skipped_paths = {path for path, _ in previous.skipped}
    stored_paths = StoredPaths(
        {} if options.drop_missing else {path: file.format for path, file in stored_files.items()},
        {path for path, file in stored_files.items() if _has_stored_frames(file, skipped_paths)},
        options.drop_missing,
    )
    listing = group_sources(sources, options.join, stored_paths)
    if options.drop_missing and any(not entry.is_missing for entry in listing.files):
        notes = [f"{error} It is ignored, since drop_missing is set." for error in listing.match_errors[:3]]
        listing = replace(listing, notes=[*listing.notes, *notes], match_errors=[])
    if listing.match_errors and not stored_files:
        raise listing.match_errors[0]
    return Inventory(sources, options, previous, stored_files, listing, _compute_signature(listing, options, {}))


def _is_scan_compatible(file: FileScan, options: IngestOptions, stored_options: list[str | None]) -> bool:
    """Return whether scanning `file` with `options` would give the same result as with `stored_options`."""
    kind, rows, *column_options = stored_options
    if json.dumps(column_options) != json.dumps(options.array_options.serialize()[2:]):
        return False
    kinds = {"states" if scan.segment.kind == "states" else "features" for scan in file.scans}
    return (rows or "frames") == (options.rows or "frames") and (kind == options.kind or kinds == {options.kind})


def _has_lost_chunks(old: FileScan, new: FileScan) -> bool:
    """Return whether chunk files of a Zarr source were deleted, so that it now reads as fill values there.

    Zarr also omits chunks that equal the fill value. These do not count if they were already absent, or if the stored
    frames are unchanged.
    """
    if new.format != "zarr" or (old.nonempty_scans and contains_stored_frames(old, new)):
        return False
    old_counts, new_counts = (
        {scan.segment.layout.get("array"): scan.segment.layout.get("absent_chunks", 0) for scan in file.scans}
        for file in (old, new)
    )
    return any(new_counts.get(name, 0) > count for name, count in old_counts.items())


def _list_after_moves(inventory: Inventory, moves: Mapping[str, str], relocations: Mapping[str, str]) -> Inventory:
    """List the sources again, without the old paths of `moves`, and with the `relocations` that the sources name."""
    list_again = partial(list_sources, inventory.sources, inventory.options, inventory.previous)
    stored_files = {path: file for path, file in inventory.stored_files.items() if path not in moves}
    if relocations:
        candidates = {new: stored_files[old] for old, new in relocations.items()} | stored_files
        listed_paths = {entry.file.path for entry in list_again(candidates).listing.files}
        for old, new in relocations.items():
            if new in listed_paths and new not in stored_files:
                stored_files[new] = stored_files.pop(old)
    return list_again(stored_files)


def _merge_missing_files(inventory: Inventory, scans: Mapping[str, FileScan]) -> dict[str, FileScan]:
    """Return a scan for each listed file: from `scans` if it exists, and from the store if it is missing."""
    files, drop_missing = {}, inventory.options.drop_missing
    skipped_paths = {path for path, _ in inventory.previous.skipped}
    for entry in inventory.listing.files:
        path, old = entry.file.path, inventory.stored_files.get(entry.file.path)
        if not entry.is_missing and not (old and _has_lost_chunks(old, scans[path])):
            files[path] = scans[path]
        elif old and _has_stored_frames(old, skipped_paths) and not drop_missing:
            file = FileScan.from_stored(path, old.serialize())
            files[path] = replace(file, stored_segments=old.stored_segments, is_missing=True)
        elif old and not entry.is_missing:
            # The layouts stay on record without frames, so that later updates do not ingest the fill values.
            empty_scans = [SegmentScan(replace(scan.segment, file=entry.file, n_frames=0)) for scan in old.scans]
            files[path] = FileScan(entry.file, entry.format, empty_scans)
        elif not drop_missing:  # it has no frames, but still splits its trajectory
            files[path] = FileScan(entry.file, old.format if old else entry.format)
    return files


def _load_shape_for_mdcrd(inventory: Inventory) -> TopologyShape | None:
    """Return the shape of the topology, if that exists and a listed file may be a text mdcrd file."""
    topology = inventory.options.topology
    if topology is None or all(entry.format != "mdcrd" for entry in inventory.listing.files):
        return None
    if isinstance(topology, str | os.PathLike):
        if not (file := find_topology_file(topology)) or not file.size:
            return None
        topology, _temporary_directory = file.make_local_path()
    return load_topology_shape(topology)


def scan_sources(
    inventory: Inventory, store_url: str | None = None, *, checksums: bool = True
) -> tuple[Inventory, dict[str, FileScan]]:
    """Scan the files that changed. Return the inventory without the old paths of moved files, and every scan."""
    options, record, stored_files = inventory.options, inventory.previous.sources, inventory.stored_files
    stored_options = list(record.array_options) if record else []
    # JSON distinguishes time_column=False from time_column=0.
    comparable_files = (
        stored_files if json.dumps(stored_options) == json.dumps(options.array_options.serialize()) else {}
    )
    is_outdated = record is not None and record.decoder_version != DECODER_VERSION
    if is_outdated:  # no version tag matches, so every file is scanned again
        comparable_files = {
            path: replace(file, file=replace(file.file, version_tag="")) for path, file in comparable_files.items()
        }
    scan = partial(scan_files, checksums=checksums, shape=_load_shape_for_mdcrd(inventory))
    scans = scan(inventory.listing.files, options.array_options, comparable_files)
    moves = find_moves(stored_files, scans)
    # If no source file is left, only the store's location shows that the project directory was moved.
    if store_url and record and record.store_url and record.store_url != store_url:
        moves[record.store_url] = store_url
    if moves:
        absent_paths = [path for path in stored_files if path not in scans and path not in moves]
        inventory = _list_after_moves(inventory, moves, relocate_paths(absent_paths, moves, scans))
        new_entries = [entry for entry in inventory.listing.files if entry.file.path not in scans]
        scans |= scan(new_entries, options.array_options, {})
    if inventory.listing.match_errors:
        raise inventory.listing.match_errors[0]
    if not (files := _merge_missing_files(inventory, scans)):
        raise DistmarkovError("Every source file is missing, so drop_missing would leave no frames. Restore the files.")
    missing_paths = [path for path, file in files.items() if file.is_missing]
    if paths := [path for path in missing_paths if not _is_scan_compatible(files[path], options, stored_options)]:
        raise make_missing_error(paths)
    scans = {entry.file.path: scans[entry.file.path] for entry in inventory.listing.files if not entry.is_missing}
    signature = _compute_signature(inventory.listing, options, scans)
    return replace(inventory, signature=signature), files if is_outdated else match_segments(comparable_files, files)
