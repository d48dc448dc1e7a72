"""Distances and contacts between residues or groups of atoms."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from distmarkov.arrays import Array, compute_offsets, expand_ranges
from distmarkov.ensemble.frames import make_read_only
from distmarkov.errors import DistmarkovError, TooLargeError, format_suggestion, require_choice, require_count
from distmarkov.features import kernels
from distmarkov.features.images import IntermolecularPairs, assign_bodies, find_intermolecular_pairs
from distmarkov.features.mdtraj_types import Topology
from distmarkov.features.residues import find_alpha_carbon, is_nucleotide, is_protein
from distmarkov.features.sites import join_sites, require_groups
from distmarkov.features.table import Feature, FeatureTable, ReferenceSystem
from distmarkov.storage.hashing import hash_arrays

_MAX_COLUMNS = 1_000_000
_SCHEMES = ("ca", "closest", "closest-heavy", "sidechain", "sidechain-heavy")
_MIN_SEARCH_RADIUS = 1.4  # nm between the centres of two residues that can be in contact
_BACKBONE_ATOMS = {"N", "CA", "C", "O", "HA", "H"}
_CAP_ATOMS = {"CY", "OY", "CAY", "HY1", "HY2", "HY3", "NT", "HNT", "CAT"}  # CHARMM patches these into the end residues
_MIN_INVERTED_DISTANCE = 1e-3  # nm; the precision of XTC files


@dataclass(frozen=True, eq=False)
class _AtomGroup:
    """Hold one endpoint of a distance: the atoms of a residue or selection from which the scheme measures."""

    name: str
    site: str
    atoms: Array


def _build_group(reference: ReferenceSystem, name: str, indices: Array, scheme: str, label: str = "") -> _AtomGroup:
    """Select the atoms of `scheme` among `indices`, or else the heavy atoms, as for a ligand without a C-alpha."""
    atoms, heavy_mask = [reference.system.topology.atom(i) for i in indices.tolist()], reference.heavy_mask[indices]
    if scheme == "ca":
        masks = [np.array([a.name in ("CA", "BB") and a.index == find_alpha_carbon(a.residue) for a in atoms])]
    elif scheme.startswith("sidechain"):
        is_sidechain = np.array([a.name not in _BACKBONE_ATOMS | _CAP_ATOMS and is_protein(a.residue) for a in atoms])
        # The side chain of glycine has only a hydrogen.
        masks = [is_sidechain & heavy_mask, is_sidechain] if scheme.endswith("heavy") else [is_sidechain]
    else:
        masks = [] if scheme.endswith("heavy") else [np.ones_like(heavy_mask)]
    indices = next((indices[mask] for mask in (*masks, heavy_mask) if mask.any()), indices)
    sites = {reference.sites[i] for i in indices.tolist()}
    return _AtomGroup(name, sites.pop() if len(sites) == 1 else label or name, indices)


def _group_by_residue(reference: ReferenceSystem, atoms: Array, scheme: str) -> dict[int, _AtomGroup]:
    members: dict[int, list[int]] = {}
    for atom in atoms.tolist():
        residue = reference.system.primary_residues[reference.system.topology.atom(atom).residue.index]
        members.setdefault(residue, []).append(atom)
    ids, labels = reference.residue_ids, reference.system.labels
    return {r: _build_group(reference, ids[r], np.array(members[r]), scheme, labels[r]) for r in sorted(members)}


def _flatten_groups(groups: list[_AtomGroup]) -> tuple[Array, Array]:
    return np.concatenate([group.atoms for group in groups]), compute_offsets([len(group.atoms) for group in groups])


def _compute_pair_features(
    atoms: Array, offsets: Array, pairs: Array, cutoff: float | None, xyz: Array, boxes: Array | None
) -> Array:
    """Return the (n_frames, n_pairs) minimum distances between groups, or contact indicators if `cutoff` is set."""
    out = np.empty((len(xyz), len(pairs)), np.float32)
    if len(atoms) == len(offsets) - 1:
        starts = np.flatnonzero((np.diff(pairs, axis=0, prepend=-2) != (0, 1)).any(axis=1))
        runs = np.column_stack([pairs[starts], np.diff(starts, append=len(pairs))])
        kernels.compute_atom_distances(make_read_only(xyz), make_read_only(atoms), make_read_only(runs), out)
    else:
        atoms, offsets, pairs = map(make_read_only, (atoms, offsets, pairs))
        kernels.compute_min_distances(make_read_only(xyz), atoms, offsets, pairs, out)
    return out if cutoff is None else np.less(out, cutoff, out=out)


def _compute_columns(
    index_arrays: tuple[Array, Array, Array],
    intermolecular_pairs: IntermolecularPairs | None,
    cutoff: float | None,
    is_inverse: bool,
    xyz: Array,
    boxes: Array | None,
) -> Array:
    out = _compute_pair_features(*index_arrays, None, xyz, None)
    if intermolecular_pairs is not None:
        intermolecular_pairs.apply_minimum_images(xyz, boxes, out)
    if is_inverse:
        return np.reciprocal(np.maximum(out, _MIN_INVERTED_DISTANCE, out=out), out=out)
    return out if cutoff is None else np.less(out, cutoff, out=out)


def _sample_evenly(indices: Array, size: int) -> Array:
    return np.asarray(indices[np.linspace(0, len(indices) - 1, min(size, len(indices))).round().astype(np.int64)])


def _pair_with_host(bodies: Array, guests: Array, max_pairs: int) -> Array:
    """Pair each of the bodies `guests` with evenly spaced groups of other bodies. `bodies` is that of each group."""
    hosts, quota = np.flatnonzero(~np.isin(bodies, guests)), max(1, max_pairs // len(guests))
    pairs = []
    for guest in guests:
        members = _sample_evenly(np.flatnonzero(bodies == guest), max(math.isqrt(quota), quota // len(hosts)))
        pairs += [(host, member) for host in _sample_evenly(hosts, quota // len(members)) for member in members]
    return np.sort(np.array(pairs, np.int64), axis=1)[:max_pairs]


def _count_partners(positions: Array, separation: int) -> Array:
    """Count, for each of the ascending sequence `positions`, the later ones at least `separation` away."""
    return np.asarray(len(positions) - np.searchsorted(positions, positions + separation))


def _enumerate_pairs(positions: Array, separation: int) -> Array:
    """Return the (n, 2) index pairs of the ascending sequence `positions` that are at least `separation` apart."""
    counts = _count_partners(positions, separation)
    return np.column_stack([np.repeat(np.arange(len(counts)), counts), expand_ranges(len(counts) - counts, counts)])


@dataclass(frozen=True, kw_only=True)
class Distances(Feature):
    """Compute distances in nm between all pairs of residues, or as specified by one of `to`, `groups` and `pairs`.

    Attributes
    ----------
    scheme : str or None
        The atoms to measure between: C-alphas ("ca"), or the closest of all atoms ("closest"), of heavy atoms
        ("closest-heavy") or of side chains ("sidechain", "sidechain-heavy"). Default: "ca" between residues,
        "closest-heavy" with `to` or `groups`.
    selection : str or None
        Restricts the residues, and their atoms, to this selection.
    to : str or None
        A selection, such as a ligand. The columns are the distances of all other residues to it.
    groups : mapping of str to str, or None
        Named selections. The columns are the distances between every two.
    pairs : sequence of (str, str), or None
        Pairs of residues, by label (``"A:LEU42"``) or by chain and number (``"A:42"``).
    min_separation : int, default 3
        Among all pairs, those fewer than this many residues apart in one chain are excluded.
    max_columns : int, default 3000
        If there are more pairs of residues, only those of evenly spaced residues are used.
    """

    name = "distances"
    _is_inverse: ClassVar[bool] = False
    scheme: str | None = None
    selection: str | None = None
    to: str | None = None
    groups: Mapping[str, str] | None = None
    pairs: Sequence[Sequence[str]] | None = None
    min_separation: int = 3
    max_columns: int = 3000

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scheme is not None:
            require_choice("scheme", self.scheme, _SCHEMES)
        for option in ("min_separation", "max_columns"):
            object.__setattr__(self, option, require_count(option, getattr(self, option)))
        if self.max_columns > _MAX_COLUMNS:
            raise TooLargeError(f"max_columns={self.max_columns:,} must be at most {_MAX_COLUMNS:,}.")
        if len(options := self._get_pair_options()) > 1:
            raise DistmarkovError(f"{self.name} sets {' and '.join(options)}; expected one. Use a feature for each.")
        if self.groups is not None:
            object.__setattr__(self, "groups", require_groups("groups", self.groups))
            if (n_pairs := math.comb(len(self.groups), 2)) > _MAX_COLUMNS:
                raise TooLargeError(f"groups gives {n_pairs:,} pairs; the limit is {_MAX_COLUMNS:,}. Use fewer groups.")
        if self.pairs is not None:
            object.__setattr__(self, "pairs", _require_pairs(self.pairs))

    def _get_pair_options(self) -> list[str]:
        return [option for option in ("to", "groups", "pairs") if getattr(self, option) is not None]

    def _resolve_scheme_and_cutoff(self, topology: Topology) -> tuple[str, float | None]:
        return self.scheme or ("ca" if self.to is None and self.groups is None else "closest-heavy"), None

    def build_table(self, reference: ReferenceSystem) -> FeatureTable:
        """Build one column for each pair of residues or groups of one system.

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
            If there is no pair, or `pairs` names an unknown residue.
        """
        scheme, cutoff = self._resolve_scheme_and_cutoff(reference.system.topology)
        groups, pairs, notes = self._select_pairs(reference, scheme)
        if not len(pairs):
            raise DistmarkovError(
                f"There is no pair for {self.name} among the atoms {reference.system.describe()}; expected two groups "
                "or two residues. Widen the selection, or select atoms with groups={...}."
            )
        uses_reference = cutoff is not None and bool(notes)  # contacts are subsampled by their reference distance
        if len(pairs) < 10 and self.min_separation > 1 and not self._get_pair_options():
            notes.append(f"Only {len(pairs)} pairs are measured. Lower min_separation={self.min_separation} for more.")
        group_indices, pairs = np.unique(pairs, return_inverse=True)
        groups, pairs = [groups[i] for i in group_indices], pairs.reshape(-1, 2)
        index_arrays = (*_flatten_groups(groups), pairs)
        intermolecular_pairs = find_intermolecular_pairs(reference.system, *index_arrays)
        prefix = f"{scheme} distance" if cutoff is None else f"{scheme} contact ({cutoff:g} nm)"
        prefix = f"inverse {prefix}" if self._is_inverse else prefix
        system_sites, sites = dict.fromkeys(reference.sites), [group.site for group in groups]
        ranks = {site: rank for rank, site in enumerate(system_sites | dict.fromkeys(sites))}
        return FeatureTable(
            columns=[f"{prefix} {groups[a].name} to {groups[b].name}" for a, b in pairs.tolist()],
            sites=[join_sites(*sorted((sites[a], sites[b]), key=ranks.__getitem__)) for a, b in pairs.tolist()],
            compute=partial(_compute_columns, index_arrays, intermolecular_pairs, cutoff, self._is_inverse),
            digest=hash_arrays(index_arrays),
            uses_reference=uses_reference,
            notes=notes,
            extra_sites={group.site: group.atoms for group in groups if group.site not in system_sites},
            uses_boxes=intermolecular_pairs is not None,
        )

    def _select_pairs(self, reference: ReferenceSystem, scheme: str) -> tuple[list[_AtomGroup], Array, list[str]]:
        """Return the atom groups, the (n, 2) index pairs of those to measure, and a note if pairs were subsampled."""
        if self.groups is not None:
            group_atoms = {name: reference.select_atoms(selection) for name, selection in self.groups.items()}
            groups = [_build_group(reference, name, atoms, scheme) for name, atoms in group_atoms.items()]
            return groups, np.column_stack(np.triu_indices(len(groups), 1)), []
        atoms, topology = reference.select_atoms(self.selection), reference.system.topology
        if self.to is not None:
            target_atoms = reference.select_atoms(self.to)
            groups = [*_group_by_residue(reference, np.setdiff1d(atoms, target_atoms), scheme).values()]
            pairs = np.column_stack([np.arange(len(groups)), np.full(len(groups), len(groups))])
            return [*groups, _build_group(reference, self.to, target_atoms, scheme)], pairs, []
        residues = _group_by_residue(reference, atoms, scheme)
        if self.pairs is not None:
            return [*residues.values()], _resolve_residue_pairs(reference, list(residues), self.pairs), []
        # Caps and solvent have no C-alpha, and are excluded unless fewer than two residues have one.
        system, ligands = reference.system, set(reference.system.find_ligand_residues())
        amino_acids = {r for r in residues if find_alpha_carbon(topology.residue(r)) is not None}
        if scheme == "ca" and len(amino_acids) > 1:
            included = amino_acids | ligands | {r for r in residues if is_nucleotide(topology.residue(r))}
            residues = {r: group for r, group in residues.items() if r in included}
        bodies, n_chains = assign_bodies(system)
        has_polymer = max(system.chain_indices) >= 0
        primaries = np.unique(system.primary_residues)
        chain_ids = np.unique(system.chains, return_inverse=True)[1]
        is_start = np.diff(chain_ids[primaries], prepend=0) != 0
        if has_polymer:
            is_start |= np.diff(np.where(np.isin(primaries, list(ligands)), primaries, -1), prepend=-1) != 0
        # Offset each chain and ligand by min_separation, so that no pair between two of them is excluded.
        all_positions = np.arange(len(primaries)) + self.min_separation * np.cumsum(is_start)
        groups, positions = [*residues.values()], all_positions[np.searchsorted(primaries, list(residues))]
        # A molecule that is too short for min_separation uses all pairs.
        separation = self.min_separation if _count_partners(positions, self.min_separation).any() else 1
        if (n_pairs := _count_partners(positions, separation).sum()) <= self.max_columns:
            return groups, _enumerate_pairs(positions, separation), []
        pairs, criterion = self._subsample_pairs(reference, groups, positions, separation)
        # A ligand can bind anywhere, and so can a chain that the sample pairs with no other molecule.
        bodies, is_ligand = bodies[list(residues)], np.isin(list(residues), list(ligands))
        is_chain, pair_bodies = bodies < n_chains, bodies[pairs]
        if has_polymer and is_chain.any() and self.max_columns > 1:
            paired_bodies = [
                np.bincount(bodies[is_chain]).argmax(),
                *pair_bodies[pair_bodies[:, 0] != pair_bodies[:, 1]].flat,
            ]
            is_guest = is_ligand | (is_chain & ~np.isin(bodies, paired_bodies))
            if is_guest.any():
                indices = np.flatnonzero(is_chain | is_guest)
                guest_pairs = indices[
                    _pair_with_host(bodies[indices], np.unique(bodies[is_guest]), self.max_columns // 2)
                ]
                remainder = replace(self, max_columns=self.max_columns - len(guest_pairs))
                pairs, criterion = remainder._subsample_pairs(reference, groups, positions, separation)
                pairs = np.unique(np.vstack([pairs, guest_pairs]), axis=0)
                criterion += f", and {len(guest_pairs):,} to ligands and unbound chains"
        note = (
            f"All {self.name} of {len(groups):,} residues would be {n_pairs:,} columns; kept {len(pairs):,}, "
            f"{criterion}. Raise max_columns, or give a selection, to change that."
        )
        return groups, pairs, [note]

    def _subsample_pairs(
        self, reference: ReferenceSystem, groups: list[_AtomGroup], positions: Array, separation: int
    ) -> tuple[Array, str]:
        """Return at most `max_columns` pairs, and a description of how they were chosen."""

        def sample_evenly(size: int) -> Array:
            return np.linspace(0, len(groups) - 1, size).round().astype(np.int64)

        def count_pairs(size: int) -> int:
            return int(_count_partners(positions[sample_evenly(size)], separation).sum())

        sample = sample_evenly(bisect_right(range(len(groups)), self.max_columns, key=count_pairs) - 1)
        pairs = sample[_enumerate_pairs(positions[sample], separation)]
        return pairs, f"those of {len(sample):,} evenly spaced residues"


@dataclass(frozen=True, kw_only=True)
class InverseDistances(Distances):
    """Compute the reciprocals of `distances`, in 1/nm, which resolve contacts better than distant pairs.

    Attributes
    ----------
    scheme, selection, to : str or None
        As for `distances`.
    groups : mapping of str to str, or None
        As for `distances`.
    pairs : sequence of (str, str), or None
        As for `distances`.
    min_separation, max_columns : int
        As for `distances`.
    """

    name = "inverse_distances"
    _is_inverse = True


@dataclass(frozen=True, kw_only=True)
class Contacts(Distances):
    """Compute contact indicators: 1 where a distance is below `cutoff`, else 0.

    Attributes
    ----------
    scheme : str or None
        As for `distances`. Default: "closest-heavy", or "ca" for a model with one atom per residue.
    selection, to : str or None
        As for `distances`.
    groups : mapping of str to str, or None
        As for `distances`.
    pairs : sequence of (str, str), or None
        As for `distances`.
    min_separation : int, default 3
        As for `distances`.
    max_columns : int, default 3000
        If there are more pairs of residues, the closest in the reference structure are used.
    cutoff : float or None
        The contact distance in nm, at most 3. Default: 0.8 for the scheme "ca", else 0.45.
    """

    name = "contacts"
    cutoff: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        cutoff = self.cutoff
        if cutoff is not None and (type(cutoff) is bool or not isinstance(cutoff, int | float) or not 0 < cutoff <= 3):
            raise DistmarkovError(f"cutoff={cutoff!r} must be above 0 and at most 3, in nm, such as 0.45 for 4.5 Å.")

    def _resolve_scheme_and_cutoff(self, topology: Topology) -> tuple[str, float]:
        scheme = self.scheme or ("ca" if topology.n_atoms == topology.n_residues else "closest-heavy")
        return scheme, self.cutoff or (0.8 if scheme == "ca" else 0.45)

    def _subsample_pairs(
        self, reference: ReferenceSystem, groups: list[_AtomGroup], positions: Array, separation: int
    ) -> tuple[Array, str]:
        from scipy.spatial import KDTree

        xyz, n_candidates = reference.whole_xyz, min(4 * self.max_columns, _count_partners(positions, separation).sum())
        tree, radius, pairs = KDTree([xyz[group.atoms].mean(axis=0) for group in groups]), 0.5, np.empty((0, 2), int)
        # Long side chains can be in contact while their centres are far apart, so centres only select candidates.
        while len(pairs) < n_candidates or radius < _MIN_SEARCH_RADIUS:
            pairs = tree.query_pairs(radius := radius * math.sqrt(2), output_type="ndarray")
            pairs = pairs[np.diff(positions[pairs])[:, 0] >= separation]
        pairs = np.unique(pairs, axis=0)
        distances = _compute_pair_features(*_flatten_groups(groups), pairs, None, xyz[None].astype(np.float32), None)[0]
        nearest = np.argsort(distances, kind="stable")[: self.max_columns]
        return pairs[np.sort(nearest)], f"those within {distances[nearest[-1]]:.2f} nm in the reference structure"


def _require_pairs(pairs: object) -> list[list[str]]:
    def is_pair(pair: object) -> bool:
        return isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(name, str) for name in pair)

    if not isinstance(pairs, list | tuple) or not all(map(is_pair, pairs)):
        raise DistmarkovError("pairs must be a list of pairs of residue names, such as [['A:LEU42', 'B:7']].")
    return [list(pair) for pair in pairs]


def _resolve_residue_pairs(reference: ReferenceSystem, residues: list[int], pairs: Sequence[Sequence[str]]) -> Array:
    """Convert pairs of residue labels or ids to (n, 2) indices into `residues`."""
    indices = {ids[r]: i for ids in (reference.system.labels, reference.residue_ids) for i, r in enumerate(residues)}
    for name in (name for pair in pairs for name in pair if name not in indices):
        raise DistmarkovError(f"{name!r} in pairs is not a selected residue. {format_suggestion(name, indices)}")
    return np.array([[indices[a], indices[b]] for a, b in pairs], np.int64).reshape(-1, 2)
