"""Distances between the centres of mass of residues or groups of atoms."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from distmarkov.arrays import Array, compute_offsets
from distmarkov.ensemble.frames import make_read_only
from distmarkov.errors import DistmarkovError
from distmarkov.features import collective_kernels, kernels
from distmarkov.features.elements import get_masses
from distmarkov.features.images import IntermolecularPairs, find_intermolecular_pairs
from distmarkov.features.pairs import Distances
from distmarkov.features.sites import join_sites
from distmarkov.features.table import FeatureTable, ReferenceSystem
from distmarkov.storage.hashing import hash_arrays


def _compute_center_distances(
    atoms: Array,
    offsets: Array,
    weights: Array,
    pairs: Array,
    intermolecular_pairs: IntermolecularPairs | None,
    xyz: Array,
    boxes: Array | None,
) -> Array:
    centers, out = np.empty((len(xyz), len(offsets) - 1, 3), np.float32), np.empty((len(xyz), len(pairs)), np.float32)
    xyz, atoms, offsets, weights = map(make_read_only, (xyz, atoms, offsets, weights))
    collective_kernels.compute_centers(xyz, atoms, offsets, weights, centers)
    starts = np.flatnonzero((np.diff(pairs, axis=0, prepend=-2) != (0, 1)).any(axis=1))
    runs = np.column_stack([pairs[starts], np.diff(starts, append=len(pairs))])
    indices = make_read_only(np.arange(centers.shape[1]))
    kernels.compute_atom_distances(make_read_only(centers), indices, make_read_only(runs), out)
    if intermolecular_pairs is not None and boxes is not None:
        intermolecular_pairs.apply_minimum_images(np.concatenate([xyz, centers], axis=1), boxes, out)
    return out


def _find_intermolecular_centers(
    reference: ReferenceSystem, first_atoms: Array, pairs: Array
) -> IntermolecularPairs | None:
    """Select the `pairs` of centres in different molecules. A centre is in the molecule of its group's first atom."""
    selected = find_intermolecular_pairs(reference.system, first_atoms, np.arange(len(first_atoms) + 1), pairs)
    center_indices = len(reference.xyz) + np.arange(len(first_atoms))  # the centres follow the atoms of a frame
    return selected and replace(selected, parts=(center_indices, *selected.parts[1:]))


@dataclass(frozen=True, kw_only=True)
class CenterOfMassDistances(Distances):
    """Compute distances in nm between centres of mass: of all pairs of residues, or by `to`, `groups` or `pairs`.

    Attributes
    ----------
    scheme : None
        Not applicable. Restrict the atoms with `selection`.
    selection, to : str or None
        As for `distances`.
    groups : mapping of str to str, or None
        As for `distances`.
    pairs : sequence of (str, str), or None
        As for `distances`.
    min_separation, max_columns : int
        As for `distances`.
    """

    name = "center_of_mass_distances"

    def __post_init__(self) -> None:
        if self.scheme is not None:
            raise DistmarkovError(f"scheme={self.scheme!r} does not apply to {self.name}. Set selection instead.")
        super().__post_init__()

    def build_table(self, reference: ReferenceSystem) -> FeatureTable:
        """Build the columns for one system.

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
            If there is no pair, `pairs` names an unknown residue, or a group has no mass.
        """
        groups, pairs, notes = self._select_pairs(reference, "closest")  # the scheme that keeps all atoms
        if not len(pairs):
            raise DistmarkovError(
                f"There is no pair for {self.name} among the atoms {reference.system.describe()}; expected two groups "
                "or two residues. Widen the selection, or select atoms with groups={...}."
            )
        (masses, mass_notes), (group_indices, pairs) = get_masses(reference), np.unique(pairs, return_inverse=True)
        groups, pairs = [groups[index] for index in group_indices], pairs.reshape(-1, 2)
        for group in (group for group in groups if not masses[group.atoms].any()):
            raise DistmarkovError(f"The group {group.name!r} has only virtual sites; expected atoms with a mass.")
        atoms = np.concatenate([group.atoms for group in groups]).astype(np.uint32)
        offsets = compute_offsets([len(group.atoms) for group in groups]).astype(np.uint32)
        weights = np.concatenate([masses[group.atoms] / masses[group.atoms].sum() for group in groups])
        system_sites, sites = dict.fromkeys(reference.sites), [group.site for group in groups]
        ranks = {site: rank for rank, site in enumerate(system_sites | dict.fromkeys(sites))}
        intermolecular_pairs = _find_intermolecular_centers(reference, atoms[offsets[:-1]], pairs)
        suffix = f" ({self.selection})" if self.selection else ""
        return FeatureTable(
            columns=[f"center distance {groups[a].name} to {groups[b].name}{suffix}" for a, b in pairs.tolist()],
            sites=[join_sites(*sorted((sites[a], sites[b]), key=ranks.__getitem__)) for a, b in pairs.tolist()],
            compute=partial(_compute_center_distances, atoms, offsets, weights, pairs, intermolecular_pairs),
            digest=hash_arrays([atoms, offsets, masses[atoms], pairs]),
            notes=[*notes, *mass_notes],
            extra_sites={group.site: group.atoms for group in groups if group.site not in system_sites},
            uses_boxes=intermolecular_pairs is not None,
        )
