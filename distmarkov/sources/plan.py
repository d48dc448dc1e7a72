"""The plan of an ingest: a lazy ensemble with everything that can be determined before frames are decoded."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from dask.utils import format_bytes

from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.frames import MappedFrames, concatenate_frames
from distmarkov.ensemble.origins import Origins
from distmarkov.ensemble.provenance import Provenance, SourceRecord
from distmarkov.ensemble.time import format_frames
from distmarkov.errors import DistmarkovError, format_count, format_items
from distmarkov.sources.arrays import from_arrays
from distmarkov.sources.assembly.columns import plan_feature_columns, plan_table_columns
from distmarkov.sources.assembly.consistency import iter_consistency_diagnostics
from distmarkov.sources.assembly.decoding import SourceFrames, should_decode_in_processes
from distmarkov.sources.assembly.inventory import DECODER_VERSION, Inventory
from distmarkov.sources.assembly.options import IngestOptions
from distmarkov.sources.assembly.scanning import FileScan
from distmarkov.sources.assembly.timeline import build_timeline, make_discard_error
from distmarkov.sources.assembly.validation import make_topology_error, validate_sources
from distmarkov.sources.discovery.missing import make_missing_diagnostic
from distmarkov.sources.discovery.paths import get_basename
from distmarkov.sources.readers.column_roles import (
    encode_periodic_columns,
    expand_periodic_labels,
    find_periods,
    resolve_columns,
)
from distmarkov.sources.readers.lazy_arrays import StridedFrames, read_strided_rows, require_storable_frames

_MAX_LISTED_TRAJECTORIES = 20
_SAMPLE_ROWS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class IngestPlan:
    """Describe the ensemble that `ingest` would store.

    Attributes
    ----------
    ensemble : Ensemble
        The result, whose frames are decoded from the sources on demand.
    layouts : sequence of str
        For each trajectory, the rule that grouped its files, such as ``"GROMACS parts"``, or an empty string.
        The sequence is empty if the sources are arrays.
    """

    ensemble: Ensemble
    layouts: Sequence[str] = field(default_factory=list)

    def describe(self) -> str:
        """Summarize the plan as text.

        Returns
        -------
        str
            The grouping of the files, the columns, the size of the store, and every note and warning, including the
            origin of `dt` and the selected atoms.
        """
        ens, provenance = self.ensemble, self.ensemble.provenance
        lines = [f"{format_count(len(ens), 'trajectory')}, {format_frames(ens.n_frames, ens.dt)}"]
        if layout_counts := Counter(filter(None, self.layouts)):
            lines[0] += "; joined as " + ", ".join(f"{layout} ({count:,})" for layout, count in layout_counts.items())
        lines += [self._describe_trajectory(index) for index in range(min(len(ens), _MAX_LISTED_TRAJECTORIES))]
        if len(ens) > _MAX_LISTED_TRAJECTORIES:
            lines.append(f"  and {len(ens) - _MAX_LISTED_TRAJECTORIES:,} more")
        size, column_names = format_bytes(4 * ens.n_frames * ens.n_columns), format_items(ens.columns, 3)
        lines += [
            f"Columns of {ens.kind}: {ens.n_columns:,} ({column_names}); sites: {len(ens.site_columns):,}.",
            f"The store takes {'about' if ens.kind == 'features' else 'at most'} {size}.",
            *provenance.notes,
            *(f"{diagnostic.severity.title()}: {diagnostic}" for diagnostic in provenance.diagnostics),
            *(f"Skipped: {path}: {reason}." for path, reason in provenance.skipped),
        ]
        return "\n".join(lines)

    def _describe_trajectory(self, index: int) -> str:
        ens = self.ensemble
        line = f"  {ens.names[index]}: {format_frames(int(ens.lengths[index]), ens.dt)}"
        if ens.origins is None:
            return line
        file_indices = ens.origins.take_ranges(ens.edges[[index]], ens.lengths[[index]]).file_indices
        paths = [ens.origins.paths[file_index] for file_index in dict.fromkeys(file_indices.tolist())]
        names = list(dict.fromkeys(map(get_basename, paths)))
        return f"{line} from {format_items(names if len(names) == len(paths) else paths, 4)}" if paths[1:] else line

    def __repr__(self) -> str:
        return self.describe()


def plan_files(
    inventory: Inventory, files: Mapping[str, FileScan], decoding_errors: Mapping[str, str], store_url: str | None
) -> IngestPlan:
    """Plan the ingest of the scanned `files`, without those that have `decoding_errors`, into `store_url`."""
    options, previous, listing = inventory.options, inventory.previous, inventory.listing
    sources = validate_sources(files, decoding_errors, options, previous)
    missing_paths = [path for path, file in files.items() if file.is_missing]
    timeline = build_timeline(listing.groups, sources.scans, options)
    segments, all_extents = timeline.segments, [extent for extents in timeline.extents for extent in extents]
    scans = [scan for file_scans in sources.scans.values() for scan in file_scans if scan.segment.n_frames]
    if sources.system is not None or any(segment.format == "store" for segment in segments):
        options.reject_column_options("coordinates or stores")
    if sources.system is None:
        columns = plan_table_columns(sources.template, scans, options)
    else:
        (index, frame, _), topology = all_extents[0], sources.missing_topology
        columns = plan_feature_columns(sources.system, segments[index], frame, files, inventory, bool(topology))
        if topology and columns.feature_spec != previous.feature_spec:
            raise make_topology_error(topology, missing_paths)
    diagnostics = [make_missing_diagnostic(missing_paths)] if missing_paths else []
    diagnostics += iter_consistency_diagnostics(scans, options)
    if sources.system and (names := sources.system.omitted_residue_names):
        message = f"The default selection leaves out {format_items(names)}, so their motion is in no model."
        remedy = f"To include them, set selection (--selection 'protein or resname {names[0]}')."
        diagnostics.append(Diagnostic.note("omitted_molecules", message, remedy, residue_names=names))
    provenance = Provenance(
        is_ingested=True,
        notes=[*columns.notes, *timeline.notes, *sources.notes, *listing.notes],
        diagnostics=[*diagnostics, *listing.diagnostics, *sources.diagnostics, *timeline.diagnostics],
        skipped=[[path, reason] for path, reason in sources.errors.items()],
        feature_spec=columns.feature_spec,
        atoms=columns.atoms,
        sources=SourceRecord(
            scans={path: file.serialize() for path, file in files.items()},
            signature=inventory.signature,
            array_options=options.array_options.serialize(),
            missing=missing_paths,
            store_url=store_url if missing_paths else None,
            decoder_version=DECODER_VERSION,
        ),
    )
    segment_indices, first_frames, counts = np.array(all_extents, np.int64).T
    frame_ranges = segment_indices, first_frames, counts, options.stride
    start_labels = [label or name for label, name in zip(timeline.start_labels, timeline.names, strict=True)]
    ensemble = Ensemble(
        frames=SourceFrames(segments, *frame_ranges, columns.decoder, should_decode_in_processes(segments)),
        lengths=np.array([sum(count for _, _, count in extents) for extents in timeline.extents], np.int64),
        names=timeline.names,
        columns=columns.names,
        sites=columns.sites,
        dt=timeline.dt and timeline.dt * options.stride,
        starts=start_labels if any(timeline.start_labels) else None,
        origins=Origins(tuple(segment.path for segment in segments), *frame_ranges),
        provenance=provenance,
    )
    return IngestPlan(ensemble, timeline.layouts)


def _apply_column_options(ens: Ensemble, options: IngestOptions) -> Ensemble:
    """Apply `columns` and `periodic_columns` to array objects, for which neither is inferred."""
    options.reject_column_options("array objects", ["header", "time_column"])
    indices = resolve_columns("columns", options.columns or range(ens.n_columns), ens.columns)
    periods = {}
    if options.periodic_columns:
        if ens.kind != "features":
            raise DistmarkovError("periodic_columns applies to features, but the arrays hold integers. Convert them.")
        sample = read_strided_rows(ens.frames, range(0, ens.n_frames, -(-ens.n_frames // _SAMPLE_ROWS)))
        declared = find_periods(sample, ens.columns, indices, options.array_options)
        periods = {index: declared[column] for index, column in enumerate(indices) if column in declared}
    ens = ens.select_columns(indices) if options.columns else ens
    if not periods:
        return ens
    names, sites = expand_periodic_labels(ens.columns, ens.sites, periods)
    frames = MappedFrames(ens.frames, partial(encode_periodic_columns, periods), len(names), ens.frames.dtype)
    return replace(ens, frames=frames, columns=names, sites=sites)


def plan_arrays(arrays: Any, options: IngestOptions) -> IngestPlan:
    """Plan the ingest of array objects, as `from_arrays` accepts them."""
    ens = from_arrays(arrays, options.dt, None if isinstance(options.sites, str | Mapping) else options.sites)
    options.reject_coordinate_options(ens.kind)
    require_storable_frames(ens.frames)
    if options.kind not in (None, ens.kind):
        raise DistmarkovError(
            f"kind is {options.kind!r}, but the arrays hold {ens.frames.dtype}. Floats are features and integers are "
            "states, so convert them."
        )
    ens = _apply_column_options(ens, options)
    discard = options.count_discarded_frames(ens.dt)
    if discard or options.stride > 1:
        if not (indices := np.flatnonzero(ens.lengths > discard).tolist()):
            raise make_discard_error(discard, int(ens.lengths.max()))
        windows = [
            ens.frames.slice_rows(int(ens.edges[index]) + discard, int(ens.edges[index + 1])) for index in indices
        ]
        trajectories = [StridedFrames(window, options.stride) for window in windows]
        lengths = np.array([frames.shape[0] for frames in trajectories], np.int64)
        names, dt = [ens.names[index] for index in indices], ens.dt and ens.dt * options.stride
        ens = replace(ens, frames=concatenate_frames(trajectories), lengths=lengths, names=names, dt=dt)
    notes = [f"dt is {options.dt}, as given." if options.dt else "dt is unknown, so times are in frames."]
    return IngestPlan(replace(ens, provenance=Provenance(is_ingested=True, notes=notes)))
