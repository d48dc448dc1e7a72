"""Torsions of protein backbones, side chains and nucleic acids, as cosines and sines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import ClassVar

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.frames import make_read_only
from distmarkov.errors import DistmarkovError, format_items, require_choice
from distmarkov.features import kernels
from distmarkov.features.molecules import find_backbone_bonds, prepare_boxes, raise_if_broken
from distmarkov.features.residues import index_atoms_by_name, index_residue_atoms
from distmarkov.features.table import Feature, FeatureTable, ReferenceSystem
from distmarkov.storage.hashing import hash_arrays

# The four atoms of each angle. "|" separates alternative names, "," separates alternative quartets, and "-" or "+"
# means the previous or next residue. CHARMM's caps (CY, NT) are atoms of the end residues, and its alanine dipeptide
# is one residue.
_BACKBONE_ANGLES = {
    "phi": "-C|CY N CA C, CLP NL CA CRP",
    "psi": "N CA C +N|NT, NL CA CRP NR",
    "omega": "CA C +N +CA",
}
_NUCLEIC_ANGLES = {
    "alpha": "-O3' P O5' C5'",
    "beta": "P O5' C5' C4'",
    "gamma": "O5' C5' C4' C3'",
    "delta": "C5' C4' C3' O3'",
    "epsilon": "C4' C3' O3' +P",
    "zeta": "C3' O3' +P +O5'",
    "chi": "O4' C1' N9 C4, O4' C1' N1 C2",
}
_PSEUDOURIDINE_CHI = "O4' C1' C5 C4"  # its base is attached by a carbon
_SIDECHAIN_ATOMS = ("N", "CA", "CB", "CG|CG1|OG|OG1|SG", "CD|CD1|OD1|ND1|SD|SE", "CE|NE|OE1", "CZ|NZ", "NH1")
_SIDECHAIN_ANGLES = {f"chi{n}": " ".join(_SIDECHAIN_ATOMS[n - 1 : n + 3]) for n in range(1, 6)}


def _compute_cos_sin(quartets: Array, xyz: Array, boxes: Array | None) -> Array:
    out = np.empty((len(xyz), 2 * len(quartets)), np.float32)
    raise_if_broken(kernels.compute_torsions(make_read_only(xyz), prepare_boxes(boxes), make_read_only(quartets), out))
    return out


@dataclass(frozen=True, kw_only=True)
class _Torsions(Feature):
    angle_atoms: ClassVar[dict[str, str]]
    angles: Sequence[str]
    selection: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        names = self.angles if isinstance(self.angles, list | tuple) else [self.angles]
        angles = [require_choice(f"angle of {self.name}", name, self.angle_atoms) for name in names]
        object.__setattr__(self, "angles", list(dict.fromkeys(angles)))

    def build_table(self, reference: ReferenceSystem) -> FeatureTable:
        """Build a cosine and a sine column for each torsion of one system.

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
            If no selected residue has the atoms of any of `angles`.
        """
        if not (torsions := list(find_torsions(self, reference))):
            raise DistmarkovError(
                f"The atoms {reference.system.describe()} have no {self.name} ({format_items(self.angles)}); expected "
                "residues with standard atom names. Select more atoms, or use distances or positions."
            )
        quartets, residue_ids = np.array([quartet for _, _, quartet in torsions], np.int64), reference.residue_ids
        return FeatureTable(
            columns=[f"{function} {angle} {residue_ids[r]}" for r, angle, _ in torsions for function in ("cos", "sin")],
            sites=[reference.sites[atom] for atom in np.repeat(quartets[:, 1], 2).tolist()],
            compute=partial(_compute_cos_sin, quartets),
            digest=hash_arrays([quartets]),
            needs_whole_molecules=False,
            notes=_describe_chain_gaps(reference) if self.angle_atoms is _BACKBONE_ANGLES else [],
        )


def find_torsions(feature: _Torsions, reference: ReferenceSystem) -> Iterator[tuple[int, str, list[int]]]:
    """Yield the residue index, the angle name and the four atoms of each torsion of `feature` in the system."""
    system, is_nucleic = reference.system, feature.angle_atoms is _NUCLEIC_ANGLES
    atoms, bonds = index_residue_atoms(system.topology), reference.peptide_bonds
    if is_nucleic:
        bonds = find_backbone_bonds(system.topology, reference.xyz, reference.box, "O3'", "P")
    neighbours = {"+": bonds, "-": {second: first for first, second in bonds.items()}}

    def find_atom(residue: int, name: str) -> int:
        if name[0] in neighbours:
            return find_atom(neighbours[name[0]][residue], name[1:]) if residue in neighbours[name[0]] else -1
        return atoms[residue].get(name, -1)

    def find_alternative(residue: int, names: str) -> int:
        return next((atom for name in names.split("|") if (atom := find_atom(residue, name)) >= 0), -1)

    for residue in reference.select_residues(feature.selection):
        for angle in feature.angles:
            is_pseudouridine = angle == "chi" and system.topology.residue(residue).name == "PSU"
            for definition in (_PSEUDOURIDINE_CHI if is_pseudouridine else feature.angle_atoms[angle]).split(","):
                quartet = [find_alternative(residue, names) for names in definition.split()]
                if min(quartet) >= 0:
                    yield residue, angle, quartet
                    break


def _describe_chain_gaps(reference: ReferenceSystem) -> list[str]:
    system = reference.system
    has_backbone = [index_atoms_by_name(residue).keys() >= {"N", "CA", "C"} for residue in system.topology.residues]
    gaps = [
        f"{system.labels[a]} and {system.labels[b]}"
        for a, b in pairwise(range(len(has_backbone)))
        if has_backbone[a]
        and has_backbone[b]
        and system.chains[a] == system.chains[b]
        and a not in reference.peptide_bonds
    ]
    return [f"No peptide bond joins {format_items(gaps, 5)}, so no torsion spans them."] if gaps else []


@dataclass(frozen=True, kw_only=True)
class BackboneTorsions(_Torsions):
    """Compute the cosine and sine of backbone torsions in every chain, except across chain gaps.

    Attributes
    ----------
    angles : str or sequence of str, default ("phi", "psi")
        Any of "phi", "psi" and "omega".
    selection : str or None
        Restricts the columns to the matching residues. Atoms of their neighbours are still used.
    """

    name = "backbone_torsions"
    angle_atoms = _BACKBONE_ANGLES
    angles: Sequence[str] = ("phi", "psi")


@dataclass(frozen=True, kw_only=True)
class SidechainTorsions(_Torsions):
    """Compute the cosine and sine of side-chain torsions.

    Attributes
    ----------
    angles : str or sequence of str, default ("chi1", "chi2", "chi3", "chi4")
        Any of "chi1" to "chi5". The default omits chi5, the planar guanidinium group of arginine.
    selection : str or None
        Restricts the columns to the matching residues.
    """

    name = "sidechain_torsions"
    angle_atoms = _SIDECHAIN_ANGLES
    angles: Sequence[str] = ("chi1", "chi2", "chi3", "chi4")


@dataclass(frozen=True, kw_only=True)
class NucleicTorsions(_Torsions):
    """Compute the cosine and sine of the backbone and glycosidic torsions of RNA and DNA, except across chain gaps.

    Attributes
    ----------
    angles : str or sequence of str, default all
        Any of "alpha", "beta", "gamma", "delta", "epsilon", "zeta" and "chi".
    selection : str or None
        Restricts the columns to the matching residues. Atoms of their neighbours are still used.

    References
    ----------
    IUPAC-IUB Joint Commission on Biochemical Nomenclature, Eur. J. Biochem. 131, 9 (1983).
    """

    name = "nucleic_torsions"
    angle_atoms = _NUCLEIC_ANGLES
    angles: Sequence[str] = tuple(_NUCLEIC_ANGLES)
