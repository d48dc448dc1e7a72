"""Angles and torsions between atoms that the user names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.frames import make_read_only
from distmarkov.errors import DistmarkovError, format_value
from distmarkov.features import kernels
from distmarkov.features.molecules import prepare_boxes, raise_if_broken
from distmarkov.features.periodic import MAX_UNIMAGED_LENGTH
from distmarkov.features.sites import join_sites, require_groups
from distmarkov.features.table import Feature, FeatureTable, ReferenceSystem
from distmarkov.storage.hashing import hash_arrays


def _compute_angles(
    triplets: Array, quartets: Array, order: Array, is_local: bool, xyz: Array, boxes: Array | None
) -> Array:
    xyz, boxes, blocks = make_read_only(xyz), prepare_boxes(boxes), []
    for atoms, width, kernel in ((triplets, 1, kernels.compute_angle_cosines), (quartets, 2, kernels.compute_torsions)):
        if len(atoms):
            blocks.append(np.empty((len(xyz), width * len(atoms)), np.float32))
            broken_frame = kernel(xyz, boxes, make_read_only(atoms), blocks[-1])
            if is_local:
                raise_if_broken(broken_frame)
    if len(triplets):
        np.arccos(blocks[0], out=blocks[0])
    return blocks[0] if len(blocks) == 1 else np.hstack(blocks).take(order, axis=1)


@dataclass(frozen=True, kw_only=True)
class Angles(Feature):
    """Compute named angles in radians, and the cosine and sine of named torsions.

    Attributes
    ----------
    atoms : mapping of str to sequence of str
        For each name, three selections for an angle or four for a torsion. Each must match one atom.
    """

    name = "angles"
    atoms: Mapping[str, Sequence[str]] | None = None

    def __post_init__(self) -> None:
        atoms = dict(self.atoms) if isinstance(self.atoms, Mapping) else {}
        if not atoms or not all(
            isinstance(value, list | tuple) and len(value) in (3, 4) and all(isinstance(text, str) for text in value)
            for value in atoms.values()
        ):
            raise DistmarkovError(
                f"atoms of angles is {format_value(self.atoms)}; expected names with three or four selections each, "
                "such as {'hinge': ['resSeq 5 and name CA', 'resSeq 40 and name CA', 'resSeq 90 and name CA']}."
            )
        require_groups("atoms", dict.fromkeys(atoms, ""))
        object.__setattr__(self, "atoms", {name: list(selections) for name, selections in atoms.items()})

    def build_table(self, reference: ReferenceSystem) -> FeatureTable:
        """Build one column for each angle and two for each torsion.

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
            If a selection does not match exactly one atom, or an angle repeats an atom.
        """
        indices = {name: _resolve_atoms(reference, name, texts) for name, texts in (self.atoms or {}).items()}
        columns, sites, extra_sites, is_local = [], [], {}, True
        for name, atoms in indices.items():
            # Bonded atoms need only their own minimum images, which is faster than making molecules whole.
            lengths = np.linalg.norm(np.diff(reference.whole_xyz[atoms], axis=0), axis=1)
            is_local &= bool(lengths.max() < MAX_UNIMAGED_LENGTH / 2)
            members = sorted({reference.sites[atom] for atom in atoms}, key=reference.sites.index)
            if len(members) > 2:
                extra_sites[name] = np.unique(atoms)
            names = [f"angle {name}"] if len(atoms) == 3 else [f"cos {name}", f"sin {name}"]
            columns += names
            sites += [name if len(members) > 2 else join_sites(members[0], members[-1])] * len(names)
        triplets, quartets = (
            np.array([atoms for atoms in indices.values() if len(atoms) == n], np.int64).reshape(-1, n) for n in (3, 4)
        )
        order = np.argsort(np.argsort([not column.startswith("angle ") for column in columns], kind="stable"))
        return FeatureTable(
            columns=columns,
            sites=sites,
            compute=partial(_compute_angles, triplets, quartets, order, is_local),
            digest=hash_arrays([triplets, quartets, order]),
            needs_whole_molecules=not is_local,
            extra_sites=extra_sites,
        )


def _resolve_atoms(reference: ReferenceSystem, name: str, selections: Sequence[str]) -> list[int]:
    atoms = []
    for selection in selections:
        if len(matches := reference.select_atoms(selection)) != 1:
            raise DistmarkovError(
                f"{selection!r} in atoms[{name!r}] matches {len(matches):,} atoms; expected 1. "
                "Add its chainid, resSeq or name."
            )
        atoms.append(int(matches[0]))
    if len(set(atoms)) < len(atoms):
        raise DistmarkovError(f"atoms[{name!r}]={list(selections)} repeats an atom; expected distinct atoms.")
    return atoms
