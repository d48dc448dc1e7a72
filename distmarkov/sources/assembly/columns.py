"""Planning of the columns of an ingest: their labels, their definition, and the decoder that computes them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import google_crc32c
import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Site
from distmarkov.ensemble.provenance import AtomRecord, JsonObject
from distmarkov.errors import DistmarkovError, format_items
from distmarkov.sources.assembly.decoding import Decoder, read_valid_frames
from distmarkov.sources.assembly.inventory import Inventory
from distmarkov.sources.assembly.options import IngestOptions
from distmarkov.sources.assembly.scanning import FileScan, SegmentScan
from distmarkov.sources.assembly.stored_system import restore_scaffold, unpack_reference
from distmarkov.sources.discovery.missing import make_missing_error
from distmarkov.sources.readers import coordinates, open_reader
from distmarkov.sources.readers.column_roles import encode_periodic_columns, expand_periodic_labels
from distmarkov.sources.readers.reader import Segment
from distmarkov.sources.readers.values import require_labels

if TYPE_CHECKING:
    from distmarkov.features.scaffold import Scaffold
    from distmarkov.features.system import System


@dataclass(frozen=True)
class ColumnPlan:
    """The decoder and the labels of the columns, with the fields of `Provenance` that describe them."""

    decoder: Decoder
    names: Sequence[str]
    sites: Sequence[Site]
    feature_spec: JsonObject
    notes: Sequence[str] = ()
    atoms: AtomRecord | None = None


def _merge_periods(scans: Sequence[SegmentScan], names: Sequence[str], options: IngestOptions) -> dict[int, float]:
    """Return the period of each column that is periodic in any of the `scans`, so that all have the same columns."""
    periods: dict[int, float] = {}
    for scan in scans:
        for index, period in scan.labels.get("periods", ()):
            if periods.setdefault(index, period) != period and options.periodic_columns is None:
                raise DistmarkovError(
                    f"Column {names[index]!r} has the period {period:g} in {scan.segment.path}, and {periods[index]:g} "
                    "in an earlier file; expected one unit of angles. Convert the files to degrees or to radians."
                )
            periods[index] = max(period, periods[index])
    return dict(sorted(periods.items()))


def plan_table_columns(template: SegmentScan, scans: Sequence[SegmentScan], options: IngestOptions) -> ColumnPlan:
    """Plan the columns for `scans` of features or states, which all have the columns of `template`."""
    kind, width, labels = template.segment.kind, template.segment.width, template.labels
    names = require_labels("columns", labels.get("columns"), width, "column")
    sites = labels.get("sites") if isinstance(options.sites, str) else options.sites
    sites = require_labels("sites", sites, width, "column", allow_int=True)
    if not (periods := _merge_periods(scans, names, options)):
        decoder = Decoder(width, np.dtype(np.float32 if kind == "features" else np.int32))
        return ColumnPlan(decoder, names, sites, {"features": kind, "width": width})
    items = format_items([f"{names[index]} ({period:g})" for index, period in periods.items()])
    note = f"Periodic columns become a cosine and a sine, with these periods: {items}."
    note += " Their values show that they are angles; periodic_columns overrides that." * (not options.periodic_columns)
    names, sites = expand_periodic_labels(names, sites, periods)
    decoder = Decoder(len(names), np.dtype(np.float32), featurize=partial(encode_periodic_columns, periods))
    spec = {"features": kind, "width": width, "periods": [list(item) for item in periods.items()]}
    return ColumnPlan(decoder, names, sites, spec, [note])


def _read_reference(
    system: System, segment: Segment, frame: int
) -> tuple[Scaffold | None, System, Array, Array | None]:
    """Read the reference frame. Return its scaffold or None, the system made whole by it, the coordinates and box."""
    from distmarkov.features.scaffold import find_scaffold

    reader, atoms = open_reader(segment.file, segment.format), (system.with_backbone or system).atoms
    xyz, boxes = read_valid_frames(reader, segment, range(frame, frame + 1), atoms)
    box = None if boxes is None else boxes[0]
    if system.with_backbone and (result := find_scaffold(system, xyz[0], box)):
        scaffold, system = result
        return scaffold, system, scaffold.make_whole(xyz, boxes)[0], None
    return None, system, xyz[0, np.searchsorted(atoms, system.atoms)], box


def plan_feature_columns(
    system: System, segment: Segment, frame: int, files: Mapping[str, FileScan], inventory: Inventory, is_restored: bool
) -> ColumnPlan:
    """Plan the features of `system`, with `frame` of `segment` as the reference frame.

    The stored reference frame is used instead if it is the same frame, while `files` are missing, or if
    `system` was restored from the store (`is_restored`).
    """
    options, stored, atoms = inventory.options, inventory.previous.atoms, np.asarray(system.atoms, np.int64)
    atom_checksum = int(google_crc32c.value(atoms.tobytes()))
    key: list[Any] = [segment.path, frame, atom_checksum]
    stored_key = list(stored.reference_key) if stored else []
    old_segment = files[segment.file.path].stored_segments.get(segment.member)
    is_unchanged = old_segment and frame < old_segment.n_frames and stored_key == [old_segment.path, *key[1:]]
    is_reusable = is_unchanged and system.with_backbone is None and stored and stored.scaffold is None
    missing_paths = [path for path, file in files.items() if file.is_missing]
    if stored and stored_key[2] == atom_checksum and (missing_paths or is_restored or is_reusable):
        (scaffold, system), (xyz, box) = restore_scaffold(inventory.previous, system), unpack_reference(stored)
        key = key if is_unchanged else [None, None, atom_checksum]
    elif files[segment.file.path].is_missing:
        raise make_missing_error(missing_paths)
    else:
        scaffold, system, xyz, box = _read_reference(system, segment, frame)
    featurize: Callable[[Array, Array | None], Array]
    if options.features in (coordinates.COORDINATES, [coordinates.COORDINATES]):
        featurize, (names, sites) = coordinates.flatten_coordinates, coordinates.make_coordinate_labels(system)
        spec, notes = {"features": coordinates.COORDINATES, "atoms": atom_checksum}, []
    else:
        from distmarkov.features.featurizer import FeatureSpecs, make_featurizer

        featurize = featurizer = make_featurizer(
            cast("FeatureSpecs", options.features), system, xyz, box, sites=options.sites
        )
        names, sites, notes = featurizer.columns, featurizer.sites, featurizer.notes
        # The round trip converts tuples to lists, so that the definition equals its stored form.
        spec = json.loads(json.dumps(featurizer.recipe)) | {"atoms": atom_checksum}
    range_starts = np.flatnonzero(np.diff(atoms, prepend=-2) != 1)
    record = AtomRecord(
        topology=coordinates.pack_topology(system),
        selection=system.selection,
        ranges=[atoms[range_starts].tolist(), np.diff(range_starts, append=len(atoms)).tolist()],
        reference_key=key,
        reference_xyz=coordinates.pack_floats(xyz),
        reference_box=None if box is None else coordinates.pack_floats(box),
        scaffold=scaffold.to_json() if scaffold else None,
    )
    if scaffold:
        spec["scaffold"] = int(google_crc32c.value(scaffold.atoms.tobytes()))
        atoms, featurize = scaffold.atoms, partial(scaffold.compute_features, featurize)
    decoder = Decoder(len(names), np.dtype(np.float32), atoms, featurize)
    return ColumnPlan(decoder, names, sites, spec, [f"Atoms are {system.describe()}.", *notes], record)
