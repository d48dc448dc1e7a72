"""Selection of the scanned files that can be ingested together, with the reason for each that cannot."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.provenance import Provenance
from distmarkov.errors import DistmarkovError, format_count, format_items
from distmarkov.sources.assembly.inventory import load_stored_scans
from distmarkov.sources.assembly.options import IngestOptions, find_topology_file
from distmarkov.sources.assembly.scanning import FileScan, SegmentScan
from distmarkov.sources.assembly.stored_system import restore_system
from distmarkov.sources.discovery.files import is_utf8
from distmarkov.sources.discovery.messages import MAX_LISTED_ITEMS, make_diagnostics
from distmarkov.sources.discovery.missing import make_missing_error
from distmarkov.sources.readers.coordinates import unpack_topology
from distmarkov.sources.readers.reader import SegmentKind
from distmarkov.sources.readers.store import load_source_store

if TYPE_CHECKING:
    from distmarkov.features.system import System

_MAX_LISTED_ERRORS = 200
_MAX_ATOM_COUNT_CANDIDATES = 3
_KIND_NAMES = {"atoms": "coordinates", "features": "features", "states": "states"}


@dataclass(frozen=True)
class ValidatedSources:
    """The usable scans, which all have one kind and width, and the errors of the other files.

    Attributes
    ----------
    scans : dict of str to sequence of SegmentScan
        The scans of each usable file, by path.
    errors : dict of str to str
        The reason that each skipped file is unusable, by path.
    template : SegmentScan
        A usable scan with frames, whose width and columns all others have.
    system : System or None
        The topology and the selection, if the files hold coordinates.
    missing_topology : str or None
        The path of the topology file, if it is missing and `system` was restored from the store.
    notes : list of str
        The choices that the table readers made.
    diagnostics : list of Diagnostic
        The problems of the usable and the skipped files.
    """

    scans: dict[str, Sequence[SegmentScan]]
    errors: dict[str, str]
    template: SegmentScan
    system: System | None
    missing_topology: str | None
    notes: list[str]
    diagnostics: list[Diagnostic]


def _make_bad_files_error(errors: Mapping[str, str], remedy: str) -> DistmarkovError:
    lines = [f"  {path}: {reason}." for path, reason in list(errors.items())[:_MAX_LISTED_ERRORS]]
    lines += [f"  and {len(errors) - _MAX_LISTED_ERRORS:,} more."] if len(errors) > _MAX_LISTED_ERRORS else []
    return DistmarkovError("\n".join([f"{format_count(len(errors), 'source file')} cannot be used:", *lines, remedy]))


def validate_sources(
    files: Mapping[str, FileScan], decoding_errors: Mapping[str, str], options: IngestOptions, previous: Provenance
) -> ValidatedSources:
    """Separate usable `files` from bad ones. Unless `skip_bad` is set, raise one error that lists every bad file.

    The topology of the `previous` version of the store replaces a missing topology file.
    """
    errors = {path: reason for path, file in files.items() if (reason := file.error or decoding_errors.get(path))}
    scans = [scan for path, file in files.items() if path not in errors for scan in file.scans]
    axes = ((scan.segment.file.path, scan.time_axis) for scan in scans)
    irregularities = {path: axis.irregularity for path, axis in axes if axis and axis.irregularity}
    if options.dt is None:
        errors |= {path: f"{reason}; if the time stamps are wrong, give dt" for path, reason in irregularities.items()}
    candidates = [scan for scan in scans if scan.segment.n_frames and scan.segment.file.path not in errors]
    if not candidates:
        errors |= {path: "it holds no complete frame" for path in files if path not in errors}
        raise _make_bad_files_error(errors, "No usable file is left.")
    missing_paths, topology, system = [path for path, file in files.items() if file.is_missing], None, None
    if _require_common_kind(candidates, options) != "atoms":
        template = _select_table_template(candidates, options)
    elif previous.atoms and (topology := _find_missing_topology(candidates, missing_paths, options)):
        template, system = _restore_matching_system(candidates, options, previous)
        if system is None:
            raise make_topology_error(topology, missing_paths)
    else:
        template, system = _load_matching_system(candidates, options)
    errors |= {scan.segment.file.path: reason for scan in candidates if (reason := _describe_mismatch(scan, template))}
    errors = {path: errors[path] for path in files if path in errors}
    if errors and not options.skip_bad:
        remedy = "Repair or remove them, or set skip_bad (--skip-bad) to continue without them."
        raise _make_bad_files_error(errors, remedy)
    if unusable_paths := [path for path in missing_paths if path in errors]:
        raise make_missing_error(unusable_paths)
    scans = [scan for scan in scans if scan.segment.file.path not in errors]
    diagnostics = _collect_diagnostics(scans, errors, irregularities)
    if topology and options.topology is not None:
        message = "The topology {} is missing, so the store's copy of the selected atoms is used."
        diagnostics[:0] = make_diagnostics("missing_files", [topology], message, "Restore the file.")
    usable_scans = {path: file.scans for path, file in files.items() if path not in errors}
    notes = list(_merge_messages(scans, "notes"))
    return ValidatedSources(usable_scans, errors, template, system, topology, notes, diagnostics)


def _require_common_kind(scans: Sequence[SegmentScan], options: IngestOptions) -> SegmentKind:
    paths_by_kind = {scan.segment.kind: scan.segment.path for scan in reversed(scans)}
    contents = " and ".join(f"{path} holds {_KIND_NAMES[kind]}" for kind, path in paths_by_kind.items())
    if len(paths_by_kind) > 1:
        remedy = "Ingest them separately." if "atoms" in paths_by_kind else "Pass kind='features' or kind='states'."
        raise DistmarkovError(f"The sources are not of one kind: {contents}. {remedy}")
    (kind,) = paths_by_kind
    if options.kind not in (None, "features" if kind == "atoms" else kind):
        raise DistmarkovError(f"kind is {options.kind!r}, but {contents}. Leave kind out.")
    return kind


def _select_table_template(scans: Sequence[SegmentScan], options: IngestOptions) -> SegmentScan:
    """Select a scan with the most common width and, among those, the most common column names."""
    segment = scans[0].segment
    options.reject_coordinate_options(segment.kind)
    if (segment.kind, options.rows) == ("states", None) and all(map(_has_ambiguous_orientation, scans)):
        raise DistmarkovError(
            f"{segment.path} holds {segment.n_frames:,} rows of {segment.width:,} integers, which can be read in "
            "two ways. Set rows (--rows) to 'trajectories' if each row is one, padded with -1, or to 'frames' if "
            "each row is a frame with a state for each site."
        )
    ((width, _),) = Counter(scan.segment.width for scan in scans).most_common(1)
    scans = [scan for scan in scans if scan.segment.width == width]
    name_counts = Counter(filter(None, map(_get_column_names, scans)))
    return max(scans, key=lambda scan: name_counts[_get_column_names(scan)])


def _get_column_names(scan: SegmentScan) -> tuple[str, ...]:
    """Return the column names of `scan`; empty if they are only the column indices."""
    columns = tuple(scan.labels.get("columns", ()))
    return columns if any(column != str(index) for index, column in enumerate(columns)) else ()


def _has_ambiguous_orientation(scan: SegmentScan) -> bool:
    """Return whether an array has more columns than rows, and neither column names nor timestamps."""
    segment, is_unlabelled = scan.segment, scan.time_axis is None and not _get_column_names(scan)
    return segment.format in ("npy", "npz", "zarr", "text") and is_unlabelled and segment.width > segment.n_frames


def _describe_mismatch(scan: SegmentScan, template: SegmentScan) -> str:
    actual, expected = scan.segment, template.segment
    if actual.width != expected.width:
        unit = "atoms" if actual.kind == "atoms" else "columns"
        return f"it has {actual.width} {unit}, and {expected.path} has {expected.width}"
    names, expected_names = _get_column_names(scan), tuple(template.labels.get("columns", ()))
    if names and names != expected_names:
        return f"its columns are {format_items(names)}, and those of {expected.path} are {format_items(expected_names)}"
    return ""


def make_topology_error(topology: str, missing_paths: Sequence[str]) -> DistmarkovError:
    """Return the error for options that need more than the store's copy of the missing `topology`."""
    message = (
        f"The topology {topology} is missing, and the store's copy supports only the stored selection and features. "
        "Restore the file, or revert the change of options."
    )
    return DistmarkovError(f"{message} {make_missing_error(missing_paths)}" if missing_paths else message)


def _find_missing_topology(scans: list[SegmentScan], missing_paths: list[str], options: IngestOptions) -> str | None:
    """Return the path of the file that the topology would be read from, if that file is missing."""
    if isinstance(options.topology, str | os.PathLike):
        file = find_topology_file(options.topology)
        return None if file and file.size else os.fspath(options.topology)
    format = "store" if scans[0].segment.format == "store" else "hdf5"
    path = next((scan.segment.file.path for scan in scans if scan.segment.format == format), None)
    return path if options.topology is None and path in missing_paths else None


def _restore_matching_system(
    scans: Sequence[SegmentScan], options: IngestOptions, previous: Provenance
) -> tuple[SegmentScan, System | None]:
    """Return a scan with the stored number of atoms, and the stored system; None if that does not match."""
    skipped_paths = {path for path, _ in previous.skipped}
    stored_files = (file for path, file in load_stored_scans(previous).items() if path not in skipped_paths)
    width = next(scan.segment.width for file in stored_files for scan in file.nonempty_scans)
    if (template := next((scan for scan in scans if scan.segment.width == width), None)) is None:
        return scans[0], None
    is_from_store = options.topology is None and scans[0].segment.format == "store"
    return template, restore_system(previous, options.selection or ("all" if is_from_store else None), width)


def _load_matching_system(scans: Sequence[SegmentScan], options: IngestOptions) -> tuple[SegmentScan, System]:
    """Return a scan with the most common number of atoms that the topology allows, and the system for it."""
    from distmarkov.features.system import load_system

    topology, selection, first = options.topology, options.selection, scans[0].segment
    file = find_topology_file(topology)
    if topology is None and first.format == "store" and (record := load_source_store(first.file)[0].provenance.atoms):
        # The stored atoms were already selected, and may include a ligand.
        topology, selection = unpack_topology(record.topology), selection or "all"
    elif topology is None:
        file = next((scan.segment.file for scan in scans if scan.segment.format == "hdf5"), None)
        if file is None:
            raise DistmarkovError(
                f"{first.path} contains no topology. Pass one (--top): a PDB, mmCIF, GRO, PSF or prmtop file."
            )
    if file is not None and (topology is None or not file.is_local or not is_utf8(os.fspath(topology))):
        topology, _temporary_directory = file.make_local_path()
    messages = []
    for width, _ in Counter(scan.segment.width for scan in scans).most_common(_MAX_ATOM_COUNT_CANDIDATES):
        template = next(scan for scan in scans if scan.segment.width == width)
        try:
            return template, load_system(topology, selection, n_file_atoms=width)
        except DistmarkovError as error:
            messages.append(f"{template.segment.path}: {error}")
    # Without an atom count, this raises only errors of the topology or the selection, which name no trajectory.
    load_system(topology, selection)
    raise DistmarkovError(messages[0])


def _merge_messages(scans: Sequence[SegmentScan], label: str) -> dict[str, list[str]]:
    """Merge the messages under `label` that differ only in their leading path. Map each result to its paths."""
    paths_by_text: dict[str, list[str]] = {}
    for scan in scans:
        for message in scan.labels.get(label, ()):
            paths_by_text.setdefault(message.removeprefix(scan.segment.path), []).append(scan.segment.path)
    return {format_items(paths, 2) + text: paths for text, paths in paths_by_text.items()}


def _collect_diagnostics(
    scans: Sequence[SegmentScan], errors: Mapping[str, str], irregularities: Mapping[str, str]
) -> list[Diagnostic]:
    truncated_paths = [scan.segment.path for scan in scans if scan.is_truncated and scan.segment.n_frames]
    empty_paths = [scan.segment.path for scan in scans if not scan.segment.n_frames]
    diagnostics = make_diagnostics("skipped_files", errors, "Bad files were skipped: {}.", "Repair or remove them.")
    for paths, template in (
        (truncated_paths, "The last frame is incomplete in {}. The complete frames are kept."),
        (empty_paths, "There is no complete frame in {}."),
    ):
        diagnostics += make_diagnostics("incomplete_file", paths, template, "Update again once the files are complete.")
    reasons = {path: reason for path, reason in irregularities.items() if path not in errors}
    template = "dt was given, so uneven time stamps are ignored, and gaps cannot be detected in {}."
    diagnostics += make_diagnostics("suspect_time_stamps", reasons, template, "Check that no frames are missing.")
    evidence = {scan.segment.path: text for scan in scans if (text := scan.labels.get("exchange_evidence"))}
    template = "The kinetics are not physical, since these runs exchange or change their thermodynamic state: {}."
    remedy = "For kinetics, use runs at one temperature and Hamiltonian."
    diagnostics += make_diagnostics("biased_simulation", evidence, template, remedy)
    for message, paths in _merge_messages(scans, "warnings").items():
        diagnostics += [Diagnostic.warning("source_files", message, count=len(paths), items=paths[:MAX_LISTED_ITEMS])]
    return diagnostics
