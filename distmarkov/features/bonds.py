"""Validation of a topology against a frame, by the lengths of the bonds that its atom names imply."""

import math
import re
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np

from distmarkov.arrays import Array
from distmarkov.features.mdtraj_types import Atom, Residue
from distmarkov.features.molecules import BrokenMoleculeError
from distmarkov.features.residues import index_atoms_by_name, is_heavy, is_nucleotide
from distmarkov.features.system import System

_AMINO_ACID_BONDS = ("N CA", "CA C", "C O", "CA CB")
_NUCLEOTIDE_BONDS = ("P O5'", "O5' C5'", "C5' C4'", "C4' C3'", "C3' O3'", "C4' O4'", "O4' C1'", "C1' C2'", "C2' C3'")
_ATOM_NAME = re.compile(
    r"[CNOS][ABGDEZH]?\d?'?|O?P\d?|OXT"
)  # excludes beads, and hydrogens, whose names are unreliable
_HEAVY_RADIUS, _RADII = 0.0725, {"S": 0.1075, "P": 0.0875}  # nm; a bond's length is the sum of two
_ALPHA_CARBON_DISTANCE = 0.38  # nm, across a trans peptide bond
_MIN_TOLERANCE = 0.06  # nm; over ten thermal standard deviations, and less than the step to a second neighbour
_MAX_TOLERANCE = 0.15  # nm
_BOND_LENGTH_RANGE = (0.11, 0.19)  # nm between the heavy atoms of a ligand
_MAX_LIGAND_ATOMS = 256  # bounds the quadratic search for bonds
_NOISE_FACTOR = 7.5  # five standard deviations, in units of the median absolute deviation
_MAX_UNWRAPPED_LENGTH = 0.85  # nm; a longer bond may cross the box, and is checked when molecules are made whole


@dataclass(frozen=True, eq=False)
class ExpectedBonds:
    """Hold atom pairs whose distance is fixed by chemistry.

    Attributes
    ----------
    pairs : ndarray of shape (n_bonds, 2)
        Indices into the selected atoms.
    lengths : ndarray of shape (n_bonds,)
        The expected distances in nm.
    atom_names : list of str
        The residue label and the name of each selected atom.
    is_trace : bool
        Whether the pairs are consecutive C-alphas, of which only the majority must have the expected distance.
    """

    pairs: Array
    lengths: Array
    atom_names: list[str]
    is_trace: bool

    def validate_frame(self, xyz: Array) -> None:
        """Raise `BrokenMoleculeError` if the bond lengths in `xyz` (n_atoms, 3) contradict the topology."""
        vectors = xyz.take(self.pairs[:, 0], axis=0) - xyz.take(self.pairs[:, 1], axis=0)
        actual = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        indices = np.flatnonzero(actual < _MAX_UNWRAPPED_LENGTH)
        errors = (actual - self.lengths)[indices]
        if self.is_trace:
            is_invalid = np.abs(errors) > _MIN_TOLERANCE
            is_invalid &= is_invalid.sum() > max(2, len(errors) / 2)
        elif (is_invalid := errors > _MIN_TOLERANCE).any():
            # Coordinates of low precision widen the tolerance. A permutation of atoms always lengthens some bond.
            is_invalid &= errors > min(_NOISE_FACTOR * np.median(np.abs(errors)), _MAX_TOLERANCE)
        if is_invalid.any():
            index = indices[is_invalid.argmax()]
            first, second = (self.atom_names[atom] for atom in self.pairs[index])
            raise BrokenMoleculeError(
                f"The bond from {first} to {second} is {actual[index]:.2f} nm long; expected about "
                f"{self.lengths[index]:.2f} nm ({is_invalid.sum():,} of {len(actual):,} bonds are invalid). The "
                "topology does not list the trajectory's atoms in the same order. Pass the topology that the "
                "simulation program used or wrote."
            )


def _get_bond_length(first: Atom, second: Atom) -> float:
    return sum(_RADII.get(atom.name[0], _HEAVY_RADIUS) for atom in (first, second))


def _get_backbone_bonds(source: Residue) -> tuple[str, ...]:
    """Return the bonds of an atomistic amino acid or nucleotide, as pairs of names; none for any other residue."""
    names = [atom.name for atom in source.atoms if is_heavy(atom)]
    if len(set(names)) < len(names):
        return ()
    return _AMINO_ACID_BONDS if {"N", "CA", "C"} <= set(names) else _NUCLEOTIDE_BONDS if is_nucleotide(source) else ()


def _find_residue_bonds(system: System) -> dict[tuple[int, int], float]:
    """Return the expected length of each bond between selected heavy atoms of one residue, other than beads."""
    topology, xyz, bonds = system.topology, system.xyz, {}
    monomers, atomistic_ligands = set(), set()
    for residue in topology.residues:
        source = system.source.atom(int(system.source_atoms[residue.atom(0).index])).residue
        if system.chain_indices[residue.index] >= 0 and (backbone_bonds := _get_backbone_bonds(source)):
            monomers.add(residue.index)
            atoms = index_atoms_by_name(residue)
            for names in map(str.split, backbone_bonds):
                if set(names) <= atoms.keys():
                    a, b = sorted(atoms[name] for name in names)
                    bonds[a, b] = _get_bond_length(topology.atom(a), topology.atom(b))
        elif xyz is not None and residue.n_atoms <= _MAX_LIGAND_ATOMS:
            # The names of a ligand imply nothing, so its bonds are those of the topology's structure.
            for a, b in combinations([atom.index for atom in residue.atoms if is_heavy(atom)], 2):
                if _BOND_LENGTH_RANGE[0] < (length := math.dist(xyz[a], xyz[b])) < _BOND_LENGTH_RANGE[1]:
                    bonds[a, b] = length
        elif xyz is None and any(atom.element.symbol == "H" for atom in source.atoms):
            atomistic_ligands.add(residue.index)
    for first, second in topology.bonds:
        if first.residue is not second.residue:
            continue
        pair, length = (first.index, second.index), _get_bond_length(first, second)
        if first.residue.index in atomistic_ligands:
            if {first.element.symbol, second.element.symbol} <= {"C", "N", "O"}:
                bonds[pair] = 2 * _HEAVY_RADIUS
        elif first.residue.index in monomers:
            # If the topology's own structure lacks a side-chain bond, the atoms are misnamed but not out of order.
            is_bonded = xyz is None or math.dist(xyz[first.index], xyz[second.index]) < length + _MIN_TOLERANCE
            if is_bonded and _ATOM_NAME.fullmatch(first.name) and _ATOM_NAME.fullmatch(second.name):
                bonds[pair] = length
    return bonds


def _find_alpha_carbon_pairs(system: System) -> list[tuple[int, int]]:
    """Return the C-alphas that are adjacent in the topology's structure."""
    if (xyz := system.xyz) is None:
        return []
    atoms = [atom.index for atom in system.topology.atoms if atom.name == "CA"]
    return [(a, b) for a, b in pairwise(atoms) if abs(math.dist(xyz[a], xyz[b]) - _ALPHA_CARBON_DISTANCE) < 0.03]


def find_expected_bonds(system: System) -> ExpectedBonds:
    """Return the bonds of `system` or, without any, the pairs of adjacent C-alphas."""
    names = [f"{system.labels[atom.residue.index]} {atom.name}" for atom in system.topology.atoms]
    is_trace = not (bonds := _find_residue_bonds(system))
    if is_trace:
        bonds = dict.fromkeys(_find_alpha_carbon_pairs(system), _ALPHA_CARBON_DISTANCE)
    return ExpectedBonds(np.array(list(bonds), np.int64).reshape(-1, 2), np.array([*bonds.values()]), names, is_trace)
