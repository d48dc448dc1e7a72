"""Restoration of the selected atoms and the reference frame from a store, for when their files are missing."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from distmarkov.arrays import Array, expand_ranges
from distmarkov.ensemble.provenance import AtomRecord, Provenance
from distmarkov.sources.readers.coordinates import unpack_topology, unpack_vectors

if TYPE_CHECKING:
    from distmarkov.features.scaffold import Scaffold
    from distmarkov.features.system import System


def unpack_reference(record: AtomRecord) -> tuple[Array, Array | None]:
    """Return the coordinates (atoms, 3) and the box (3, 3) or None of the reference frame, in nm."""
    return unpack_vectors(record.reference_xyz), unpack_vectors(record.reference_box) if record.reference_box else None


def restore_system(provenance: Provenance, selection: str | None, n_file_atoms: int) -> System | None:
    """Rebuild the system that a store was made with; return None if `selection` differs from the stored one."""
    from distmarkov.features.system import load_system

    record, reference = provenance.atoms, provenance.feature_spec.get("reference")
    assert record is not None
    topology = unpack_topology(record.topology)
    # Without a protein, the default names the solute's residues, and the stored topology has no solvent to omit.
    if selection is None and not record.selection.startswith("resname '"):
        selection = load_system(topology).selection
    if selection not in (None, record.selection):
        return None
    return replace(
        load_system(topology, "all"),
        atoms=expand_ranges(*map(np.array, record.ranges)),
        selection=record.selection,
        xyz=None if reference is None else np.array(reference, np.float32),
        n_file_atoms=n_file_atoms,
    )


def restore_scaffold(provenance: Provenance, system: System) -> tuple[Scaffold | None, System]:
    """Return the stored scaffold, if any, and `system` with its structure made whole by that scaffold."""
    from distmarkov.features.scaffold import Scaffold

    if provenance.atoms is None or provenance.atoms.scaffold is None:
        return None, system
    scaffold, backbone, xyz = Scaffold.from_json(provenance.atoms.scaffold), system.with_backbone, system.xyz
    if (reference := provenance.feature_spec.get("reference")) is not None:
        xyz = np.array(reference, np.float32)
    elif backbone and backbone.xyz is not None and np.array_equal(backbone.atoms, scaffold.atoms):
        xyz = scaffold.make_whole(backbone.xyz[None], None if backbone.box is None else backbone.box[None])[0]
    return scaffold, replace(system, xyz=xyz, box=None)
