"""Atom positions after least-squares superposition on a reference structure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike, fspath

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.frames import make_read_only
from distmarkov.errors import DistmarkovError, require_choice
from distmarkov.features import kernels
from distmarkov.features.references import load_reference_file
from distmarkov.features.sites import require_groups
from distmarkov.features.table import Feature, FeatureTable, ReferenceSystem
from distmarkov.storage.hashing import hash_arrays

_GLOBAL_FIT_NOTE = (
    "Positions are superposed as a whole, which makes domains joined by a hinge look coupled. "
    "To find independent subsystems, use torsions, or positions with domains."
)


def superpose_frames(xyz: Array, fit_atoms: Array, target: Array, atoms: Array) -> Array:
    """Superpose `fit_atoms` on `target` (len(fit_atoms), 3), and return `atoms` as (n_frames, 3 * len(atoms))."""
    out, center = np.empty((len(xyz), 3 * len(atoms)), np.float32), target.mean(axis=0, dtype=float)
    # With unsigned indices, the kernel omits its check for negative ones.
    fit_atoms, atoms = fit_atoms.astype(np.uint32), atoms.astype(np.uint32)
    kernels.superpose_atoms(make_read_only(xyz), fit_atoms, target - center, center, atoms, out)
    return out


def _superpose_domains(domains: Sequence[tuple[Array, Array, Array]], xyz: Array, boxes: Array | None) -> Array:
    blocks = [superpose_frames(xyz, *domain) for domain in domains]
    return blocks[0] if len(blocks) == 1 else np.hstack(blocks)


def _build_atom_names(reference: ReferenceSystem) -> list[str]:
    """Return a unique name for each atom. Duplicates are numbered, since ligands often name every carbon C."""
    counts: Counter[str] = Counter()
    names = []
    for atom in reference.system.topology.atoms:
        counts[name := f"{reference.residue_ids[atom.residue.index]} {atom.name}"] += 1
        names.append(name if counts[name] == 1 else f"{name}.{counts[name]}")
    return names


@dataclass(frozen=True, kw_only=True)
class Positions(Feature):
    """Compute x, y and z in nm, after least-squares superposition on a reference structure.

    Attributes
    ----------
    selection : str or None
        The atoms whose positions become columns. Default: the heavy atoms.
    fit : str or None
        The atoms to superpose. Default: those of `selection`, without ligands and solvent if it has a polymer.
    domains : {"chains", "sites"}, mapping of str to str, or None
        The domains, or their names and selections. Each is superposed separately, so that hinge motion does not
        couple them. Atoms in no domain are excluded.
    reference : str, path-like or None
        A structure file to superpose on. Atoms are matched by chain, residue number and name.
        Default: the topology file's coordinates, or else the first frame.

    References
    ----------
    Horn, J. Opt. Soc. Am. A 4, 629 (1987).
    """

    name = "positions"
    selection: str | None = None
    fit: str | None = None
    domains: str | Mapping[str, str] | None = None
    reference: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.reference, PathLike):
            object.__setattr__(self, "reference", fspath(self.reference))
        super().__post_init__()
        if isinstance(self.domains, str):
            require_choice("domains", self.domains, ("chains", "sites"))
        elif self.domains is not None:
            object.__setattr__(self, "domains", require_groups("domains", self.domains))

    def build_table(self, reference: ReferenceSystem) -> FeatureTable:
        """Build the x, y and z columns of the selected atoms of one system.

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
            If the atoms to fit are collinear or missing from the reference file, or no domain has a selected atom.
        """
        selected_atoms = (
            np.flatnonzero(reference.heavy_mask) if self.selection is None else reference.select_atoms(self.selection)
        )
        all_fit_atoms = selected_atoms if self.fit is None else reference.select_atoms(self.fit)
        names, domains, columns, sites = _build_atom_names(reference), [], [], []
        is_polymer = np.array(
            [reference.system.chain_indices[a.residue.index] >= 0 for a in reference.system.topology.atoms]
        )
        target_system = reference if self.reference is None else load_reference_file(self.reference)
        target_xyz = dict(zip(_build_atom_names(target_system), target_system.whole_xyz, strict=True))
        for description, domain_atoms in self._select_domains(reference).items():
            atoms, fit_atoms = np.intersect1d(selected_atoms, domain_atoms), np.intersect1d(all_fit_atoms, domain_atoms)
            if self.domains is not None and not len(atoms):
                continue
            if self.fit is None and is_polymer[fit_atoms].sum() >= 3:
                fit_atoms = fit_atoms[is_polymer[fit_atoms]]
            if missing := [names[i] for i in fit_atoms.tolist() if names[i] not in target_xyz]:
                raise DistmarkovError(
                    f"reference={self.reference!r} lacks {len(missing):,} of the atoms to fit, such as {missing[0]}. "
                    "Fit on atoms that are in both structures, as with fit='name CA'."
                )
            target = np.array([target_xyz[names[i]] for i in fit_atoms.tolist()])
            if len(fit_atoms) < 3 or np.linalg.matrix_rank(target - target.mean(axis=0), tol=1e-3) < 2:
                raise DistmarkovError(
                    f"{description} has {len(fit_atoms)} atoms to superpose, which define no orientation; expected "
                    "three or more that are not collinear. Widen the selection, or use distances."
                )
            domains.append((fit_atoms, target, atoms))
            # The names identify the target, so that a saved model rejects positions fitted to another reference.
            target_digest = hash_arrays([target])[:6]
            columns += [f"{axis} {names[i]} (fit {target_digest})" for i in atoms.tolist() for axis in "xyz"]
            sites += [reference.sites[i] for i in np.repeat(atoms, 3).tolist()]
        if not domains:
            raise DistmarkovError(f"No domain contains an atom of selection={self.selection!r}. Check domains.")
        return FeatureTable(
            columns=columns,
            sites=sites,
            compute=partial(_superpose_domains, domains),
            digest=hash_arrays([array for domain in domains for array in domain]),
            uses_reference=self.reference is None,
            notes=[_GLOBAL_FIT_NOTE] if self.domains is None else [],
        )

    def _select_domains(self, reference: ReferenceSystem) -> dict[str, Array]:
        """Return the atoms of each domain, keyed by its description in error messages."""
        if self.domains is None:
            return {"The selection": reference.select_atoms(None)}
        if not isinstance(self.domains, str):
            return {
                f"The domain {name!r}": reference.select_atoms(selection) for name, selection in self.domains.items()
            }
        domain_atoms: dict[str, list[int]] = {}
        for atom in reference.system.topology.atoms:
            chain = reference.system.chains[atom.residue.index]
            name = reference.sites[atom.index] if self.domains == "sites" else chain
            domain_atoms.setdefault(name, []).append(atom.index)
        return {f"The domain {name!r}": np.array(atoms) for name, atoms in domain_atoms.items()}
