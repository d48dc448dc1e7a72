"""Coordinates of selected frames, read from their source files, made whole and superposed."""

from collections.abc import Iterator

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.errors import DistmarkovError
from distmarkov.features.featurizer import make_reference_system
from distmarkov.features.residues import find_alpha_carbon
from distmarkov.features.superposition import superpose_frames
from distmarkov.features.system import load_system
from distmarkov.features.table import ReferenceSystem
from distmarkov.sources.retrieve import load_reference_structure, read_structures

_BATCH_BYTES = 64 * 2**20


def load_reference_system(ens: Ensemble) -> ReferenceSystem:
    """Load the selected atoms of `ens`, with its first frame as the reference structure."""
    structure = load_reference_structure(ens)
    if structure is None:
        raise DistmarkovError("ens holds arrays or tables and has no structures. Ingest MD files with a topology.")
    return make_reference_system(load_system(structure, "all"))


def read_coordinates(ens: Ensemble, structure: ReferenceSystem, frames: Array, *, superpose: bool) -> Iterator[Array]:
    """Yield the coordinates of `frames` in nm, with whole molecules, in batches of shape (n, n_atoms, 3).

    The superposition uses the C-alpha atoms; the heavy atoms if those are fewer than three; or else all atoms.
    """
    all_atoms, residues = structure.select_atoms(None), structure.system.topology.residues
    alpha_carbons = np.array([atom for atom in map(find_alpha_carbon, residues) if atom is not None])
    fit_atoms = next(
        (atoms for atoms in (alpha_carbons, all_atoms[structure.heavy_mask]) if len(atoms) >= 3), all_atoms
    )
    batch_size = max(1, _BATCH_BYTES // (12 * len(all_atoms)))
    for start in range(0, len(frames), batch_size):
        batch = read_structures(ens, frames[start : start + batch_size])
        xyz = structure.molecules.make_whole(batch.xyz, batch.unitcell_vectors)
        if superpose:
            xyz = superpose_frames(xyz, fit_atoms, structure.whole_xyz[fit_atoms], all_atoms).reshape(xyz.shape)
        yield xyz
