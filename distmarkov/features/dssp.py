"""Secondary structure of each residue, by DSSP."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError
from distmarkov.features.mdtraj_types import Topology
from distmarkov.features.residues import index_atoms_by_name
from distmarkov.features.table import Feature, FeatureTable, ReferenceSystem
from distmarkov.storage.hashing import hash_arrays

_DSSP_CODES = {"helix": "H", "strand": "E"}


def _compute_indicators(topology: Topology, residues: Array, xyz: Array, boxes: Array | None) -> Array:
    import mdtraj

    codes = mdtraj.compute_dssp(mdtraj.Trajectory(xyz, topology), simplified=True)[:, residues]
    return np.stack([codes == code for code in _DSSP_CODES.values()], axis=2, dtype=np.float32).reshape(len(xyz), -1)


@dataclass(frozen=True, kw_only=True)
class SecondaryStructure(Feature):
    """Compute two indicator columns for each residue: helix (DSSP codes H, G, I) and strand (E, B).

    Attributes
    ----------
    selection : str or None
        Restricts the columns to the matching residues. Hydrogen bonds to all other residues still count.

    References
    ----------
    Kabsch and Sander, Biopolymers 22, 2577 (1983).
    """

    name = "secondary_structure"
    selection: str | None = None

    def build_table(self, reference: ReferenceSystem) -> FeatureTable:
        """Build the helix and strand columns for one system.

        Parameters
        ----------
        reference : ReferenceSystem
            The selected atoms and their reference structure.

        Returns
        -------
        FeatureTable
            The column names, their sites, and the function that computes them.

        Raises
        ------
        DistmarkovError
            If no selected residue has the atoms N, CA, C and O.
        """
        topology = reference.system.topology
        residue_atoms = {r: index_atoms_by_name(topology.residue(r)) for r in reference.select_residues(self.selection)}
        alpha_carbons = {r: atoms["CA"] for r, atoms in residue_atoms.items() if atoms.keys() >= {"N", "CA", "C", "O"}}
        if not alpha_carbons:
            raise DistmarkovError(
                f"The atoms {reference.system.describe()} have no secondary structure; expected residues with "
                "N, CA, C and O. Select the whole backbone."
            )
        residues = np.array(list(alpha_carbons))
        return FeatureTable(
            columns=[f"{structure} {reference.residue_ids[r]}" for r in alpha_carbons for structure in _DSSP_CODES],
            sites=[reference.sites[atom] for atom in alpha_carbons.values() for _ in _DSSP_CODES],
            compute=partial(_compute_indicators, topology, residues),
            digest=hash_arrays([residues]),
        )
