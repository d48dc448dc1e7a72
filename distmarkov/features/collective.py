"""Collective variables of a selection: RMSD, the fraction of native contacts and the radius of gyration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike, fspath

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.frames import make_read_only
from distmarkov.errors import DistmarkovError, format_value, require_count
from distmarkov.features import collective_kernels
from distmarkov.features.elements import get_masses
from distmarkov.features.molecules import BrokenMoleculeError, Molecules
from distmarkov.features.references import load_matched_coordinates, select_matched_atoms
from distmarkov.features.sites import join_sites
from distmarkov.features.superposition import superpose_frames
from distmarkov.features.table import Feature, FeatureTable, ReferenceSystem, require_number
from distmarkov.storage.hashing import hash_arrays

_MAX_BONDS_PER_EDGE = 3  # as between consecutive C-alphas
_BATCH_VALUES = 2**16  # fits in the processor's cache


def _assign_site(reference: ReferenceSystem, atoms: Array) -> str:
    """Return the site of `atoms` or, if they span several, the joint site of the first and the last.

    A site of its own would move with all of those, and so couple subsystems that are independent.
    """
    sites = list(dict.fromkeys(reference.sites[atom] for atom in atoms.tolist()))
    return join_sites(sites[0], sites[-1])


def _select_polymer_atoms(reference: ReferenceSystem) -> Array:
    """Return the atoms of all chains, without ligands and solvent, or all atoms if there is no chain."""
    is_polymer = np.array(reference.system.chain_indices)[reference.atom_residues] >= 0
    return np.flatnonzero(is_polymer) if is_polymer.any() else reference.select_atoms(None)


def _select_heavy_atoms(reference: ReferenceSystem, selection: str | None) -> Array:
    atoms = reference.select_atoms(selection) if selection else _select_polymer_atoms(reference)
    return atoms[is_heavy] if (is_heavy := reference.heavy_mask[atoms]).any() else atoms


def _restrict_molecule(molecules: Molecules, atoms: Array) -> Molecules | None:
    """Return the tree that makes the sorted `atoms` whole without the others, or None if they are not connected."""
    if len(molecules.offsets) > 2 or not molecules.is_atomistic:
        return None
    parents = np.full(len(molecules.order) + 1, -1)  # the last entry makes -1 its own parent
    parents[molecules.order] = molecules.parents
    order = molecules.order[np.isin(molecules.order, atoms)]
    ancestors = parents[order]
    for _ in range(_MAX_BONDS_PER_EDGE - 1):
        ancestors = np.where(np.isin(ancestors, atoms), ancestors, parents[ancestors])
    if not np.isin(ancestors[1:], atoms).all():
        return None
    new_parents = np.append(-1, np.searchsorted(atoms, ancestors[1:]))
    return replace(
        molecules, order=np.searchsorted(atoms, order), parents=new_parents, offsets=np.array([0, len(atoms)])
    )


def _stack_columns(functions: Sequence[partial[Array]], xyz: Array, boxes: Array | None) -> Array:
    return np.column_stack([function(make_read_only(xyz)) for function in functions])


def _stack_subset_columns(
    atoms: Array, molecule: Molecules, functions: Sequence[partial[Array]], xyz: Array, boxes: Array | None
) -> Array:
    batch_size, atoms = max(1, _BATCH_VALUES // len(atoms)), atoms.astype(np.uint32)
    out, buffer = np.empty((len(xyz), len(functions)), np.float32), np.empty((batch_size, len(atoms), 3), np.float32)
    for start in range(0, len(xyz), batch_size):
        rows = slice(start, start + batch_size)
        collective_kernels.gather_atoms(make_read_only(xyz[rows]), atoms, subset := buffer[: len(xyz[rows])])
        try:
            whole_xyz = molecule.make_whole(subset, None if boxes is None else boxes[rows])
        except BrokenMoleculeError as error:
            error.frame += start
            raise
        out[rows] = _stack_columns(functions, whole_xyz, None)
    return out


def _reindex_function(function: partial[Array], atoms: Array) -> partial[Array]:
    """Convert the integer arguments of `function`, which are atom indices, to indices into `atoms`."""
    arguments = [
        np.searchsorted(atoms, item) if np.asarray(item).dtype.kind in "iu" else item for item in function.args
    ]
    return partial(function.func, *arguments)


@dataclass(frozen=True, kw_only=True)
class _ReferenceFeature(Feature):
    """The base of the features that have one column for each reference structure."""

    reference: str | Sequence[str] | None = None
    selection: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference is None:
            return
        is_list = isinstance(self.reference, list | tuple)
        paths = list(self.reference) if is_list else [self.reference]
        if not paths or not all(isinstance(path, str | PathLike) for path in paths):
            raise DistmarkovError(
                f"reference of {self.name} is {format_value(self.reference)}; expected a path or a list of paths."
            )
        texts = [fspath(path) for path in paths if isinstance(path, str | PathLike)]
        object.__setattr__(self, "reference", texts if is_list else texts[0])

    def _list_paths(self) -> Sequence[str | None]:
        return [self.reference] if isinstance(self.reference, str | None) else self.reference

    def _join_columns(
        self,
        reference: ReferenceSystem,
        used_atoms: Array,
        columns: list[tuple[Array, partial[Array]]],
        notes: list[str],
    ) -> FeatureTable:
        """Build the table from the atoms and the function of each column. A function's arguments define its column."""
        digests = [hash_arrays([np.asarray(argument) for argument in function.args]) for _, function in columns]
        sites = [_assign_site(reference, atoms) for atoms, _ in columns]
        label = self.name.replace("_", " ") + (f" of {self.selection}" if self.selection else "")
        functions = [function for _, function in columns]
        compute = partial(_stack_columns, functions)
        # Making all atoms whole would take longer than the feature itself.
        if molecule := _restrict_molecule(reference.molecules, used_atoms):
            functions = [_reindex_function(function, used_atoms) for function in functions]
            compute = partial(_stack_subset_columns, used_atoms, molecule, functions)
        return FeatureTable(
            # The names identify the structure, so that a saved model rejects values relative to another.
            columns=[f"{label} (reference {digest[:6]})" for digest in digests],
            sites=sites,
            compute=compute,
            needs_whole_molecules=molecule is None,
            digest=hash_arrays([np.frombuffer("".join(digests).encode(), np.uint8)]),
            uses_reference=self.reference is None,
            notes=notes,
            extra_sites={
                site: atoms for site, (atoms, _) in zip(sites, columns, strict=True) if site not in reference.sites
            },
        )


def _compute_minimum_rmsd(atoms: Array, target: Array, xyz: Array) -> Array:
    out, centered = np.empty(len(xyz), np.float32), np.ascontiguousarray((target - target.mean(axis=0)).T)
    collective_kernels.compute_rmsd(xyz, atoms.astype(np.uint32), centered, out)
    return out


def _compute_fitted_rmsd(atoms: Array, target: Array, fit_atoms: Array, fit_target: Array, xyz: Array) -> Array:
    deviations = superpose_frames(xyz, fit_atoms, fit_target, atoms)
    deviations -= target.ravel().astype(np.float32)
    return np.asarray(np.sqrt(np.vecdot(deviations, deviations) / len(atoms)))


@dataclass(frozen=True, kw_only=True)
class RMSD(_ReferenceFeature):
    """Compute the root-mean-square deviation in nm from each reference structure, after superposition.

    Attributes
    ----------
    reference : str, path-like, list of these, or None
        The structure files, one for each column. Default: the topology file's coordinates, or else the first frame.
    selection : str or None
        The atoms to compare. Default: the heavy atoms, without ligands and solvent.
    fit : str or None
        The atoms to superpose, such as the protein for the RMSD of a ligand. Default: those of `selection`.
    """

    name = "rmsd"
    fit: str | None = None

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
            If a reference file is missing or lacks most of the atoms, or the atoms to fit define no orientation.
        """
        selected = reference.select_atoms(self.selection) if self.selection else _select_heavy_atoms(reference, None)
        selected_fit = selected if self.fit is None else reference.select_atoms(self.fit)
        columns, notes = [], []
        for path in self._list_paths():
            target = load_matched_coordinates(reference, path)
            atoms, atom_notes = select_matched_atoms(reference, selected, target, path)
            fit_atoms, fit_notes = atoms, atom_notes
            function = partial(_compute_minimum_rmsd, atoms, target[atoms])
            if self.fit is not None:
                fit_atoms, fit_notes = select_matched_atoms(reference, selected_fit, target, path)
                function = partial(_compute_fitted_rmsd, atoms, target[atoms], fit_atoms, target[fit_atoms])
            if np.linalg.matrix_rank(target[fit_atoms] - target[fit_atoms].mean(axis=0), tol=1e-3) < 2:
                raise DistmarkovError(
                    f"rmsd has {len(fit_atoms)} atoms to superpose, which define no orientation; expected three or "
                    "more that are not collinear. Widen the selection, or set fit."
                )
            columns.append((atoms, function))
            notes += atom_notes + fit_notes
        return self._join_columns(reference, np.union1d(selected, selected_fit), columns, notes)


def _compute_native_fraction(pairs: Array, thresholds: Array, beta: float, xyz: Array) -> Array:
    batch_size, pairs = max(1, _BATCH_VALUES // len(pairs)), pairs.astype(np.uint32)
    out, buffer = np.empty(len(xyz), np.float32), np.empty((batch_size, len(pairs)), np.float32)
    thresholds = thresholds.astype(np.float32)
    for start in range(0, len(xyz), batch_size):
        values = buffer[: len(frames := xyz[start : start + batch_size])]
        collective_kernels.compute_contact_exponents(frames, pairs, thresholds, beta, values)
        np.exp(values, out=values)  # NumPy vectorises the exponential, and numba does not
        values += 1
        out[start : start + batch_size] = np.reciprocal(values, out=values).mean(axis=1)
    return out


@dataclass(frozen=True, kw_only=True)
class NativeContacts(_ReferenceFeature):
    """Compute the fraction of native contacts: the mean of 1 / (1 + exp(beta (r - tolerance r0))) over them.

    A native contact is a pair of heavy atoms whose distance r0 in the reference structure is below `cutoff`.

    Attributes
    ----------
    reference : str, path-like, list of these, or None
        The structure files, one for each column. Default: the topology file's coordinates, or else the first frame.
    selection : str or None
        The atoms whose contacts count. Default: all, without ligands and solvent.
    to : str or None
        A selection, such as a ligand or a chain. Only its contacts with the other atoms count.
    cutoff : float or None
        The contact distance in nm. Default: 0.45, or 0.8 with one atom per residue.
    tolerance : float or None
        The multiple of r0 at which a contact counts one half. Default: 1.8, or 1.2 with one atom per residue.
    beta : float, default 50
        The steepness of the switching function, per nm.
    min_separation : int, default 4
        Pairs that are fewer than this many residues apart in one chain are excluded, unless `to` is set.

    References
    ----------
    Best, Hummer and Eaton, PNAS 110, 17874 (2013).
    """

    name = "native_contacts"
    to: str | None = None
    cutoff: float | None = None
    tolerance: float | None = None
    beta: float = 50.0
    min_separation: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "min_separation", require_count("min_separation", self.min_separation))
        object.__setattr__(self, "beta", require_number("beta", self.beta, 1000, "per nm"))
        for option, maximum, unit in (("cutoff", 3, "in nm"), ("tolerance", 10, "as a multiple of r0")):
            if (value := getattr(self, option)) is not None:
                object.__setattr__(self, option, require_number(option, value, maximum, unit))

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
            If a reference file is missing, lacks most of the atoms, or has no contact.
        """
        from scipy.spatial import KDTree

        residues = reference.atom_residues
        chains = np.array(reference.system.chain_indices)[residues]
        partners = np.empty(0, np.int64) if self.to is None else _select_heavy_atoms(reference, self.to)
        selected = np.setdiff1d(_select_heavy_atoms(reference, self.selection), partners)
        has_one_bead = len(np.unique(residues[selected])) == len(selected)
        cutoff = self.cutoff or (0.8 if has_one_bead else 0.45)
        tolerance = self.tolerance or (1.2 if has_one_bead else 1.8)
        columns, notes = [], []
        for path in self._list_paths():
            target = load_matched_coordinates(reference, path)
            matches = [select_matched_atoms(reference, group, target, path) for group in (selected, partners)]
            atoms = np.union1d(matches[0][0], matches[1][0])
            notes += matches[0][1] + matches[1][1]
            pairs = np.unique(atoms[KDTree(target[atoms]).query_pairs(cutoff, output_type="ndarray")], axis=0)
            first, second = pairs.T
            if self.to is None:
                is_distant = np.abs(residues[first] - residues[second]) >= self.min_separation
                pairs = pairs[is_distant | (chains[first] != chains[second])]
            else:
                pairs = pairs[np.isin(first, partners) != np.isin(second, partners)]
            if not len(pairs):
                raise DistmarkovError(
                    f"{'The reference structure' if path is None else f'reference={path!r}'} has no native contact "
                    f"within cutoff={cutoff:g} nm. Set reference to a folded or bound structure, or raise cutoff."
                )
            thresholds = tolerance * np.linalg.norm(target[pairs[:, 0]] - target[pairs[:, 1]], axis=1).round(6)
            columns.append((np.unique(pairs), partial(_compute_native_fraction, pairs, thresholds, self.beta)))
        return self._join_columns(reference, np.union1d(selected, partners), columns, notes)


def _compute_gyration_radius(atoms: Array, weights: Array, xyz: Array, boxes: Array | None) -> Array:
    out = np.empty(len(xyz), np.float32)
    collective_kernels.compute_gyration_radius(make_read_only(xyz), atoms.astype(np.uint32), weights.copy(), out)
    return out[:, None]


@dataclass(frozen=True, kw_only=True)
class RadiusOfGyration(Feature):
    """Compute the radius of gyration in nm.

    Attributes
    ----------
    selection : str or None
        The atoms. Default: all, without ligands and solvent.
    mass_weighted : bool, default True
        Whether atoms are weighted by their masses, as in GROMACS, or equally, as by default in mdtraj.
    """

    name = "radius_of_gyration"
    selection: str | None = None
    mass_weighted: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.mass_weighted, bool):
            raise DistmarkovError(f"mass_weighted is {format_value(self.mass_weighted)}; expected true or false.")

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
            If fewer than two of the atoms have a mass.
        """
        atoms = reference.select_atoms(self.selection) if self.selection else _select_polymer_atoms(reference)
        masses, notes = get_masses(reference) if self.mass_weighted else (np.ones(len(reference.xyz)), [])
        if (n_massive := np.count_nonzero(masses[atoms])) < 2:
            raise DistmarkovError(
                f"selection={self.selection!r} of {self.name} has {n_massive} atoms with a mass; expected at least 2."
            )
        weights = masses[atoms] / masses[atoms].sum()
        site = _assign_site(reference, atoms)
        label = "radius of gyration" if self.mass_weighted else "unweighted radius of gyration"
        return FeatureTable(
            columns=[f"{label} of {self.selection}" if self.selection else label],
            sites=[site],
            compute=partial(_compute_gyration_radius, atoms, weights),
            digest=hash_arrays([atoms, masses[atoms]]),
            notes=notes,
            extra_sites={} if site in reference.sites else {site: atoms},
        )
