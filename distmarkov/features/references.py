"""Reference structure files, and the matching of their atoms to those of a system."""

from collections import Counter
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError
from distmarkov.features.system import load_system
from distmarkov.features.table import ReferenceSystem


def load_reference_file(path: str) -> ReferenceSystem:
    """Read the first structure of the file that the option ``reference`` names, without its water."""
    if not Path(path).expanduser().is_file():
        raise DistmarkovError(
            f"reference={path!r} is not an existing local file; expected a structure such as a PDB or GRO file. "
            "Check the path. In a pipeline file, it is relative to that file."
        )
    system = load_system(path, "not water")
    if system.xyz is None:
        raise DistmarkovError(f"reference={path!r} has no coordinates; expected a PDB or GRO file.")
    return ReferenceSystem(system, system.xyz, system.box, {}, [])


def _match_residues(source: ReferenceSystem, target: ReferenceSystem) -> dict[int, int]:
    """Map residue indices by chain and number or, if that pairs more residues of equal names, by sequence."""
    names, target_names = ([r.name for r in item.system.topology.residues] for item in (source, target))
    target_indices = dict(zip(target.residue_ids, target.system.primary_residues, strict=True))
    by_number = {i: target_indices[key] for i, key in enumerate(source.residue_ids) if key in target_indices}
    by_sequence: dict[int, int] = {}
    for _, start, stop, target_start, target_stop in SequenceMatcher(None, names, target_names, False).get_opcodes():
        if stop - start == target_stop - target_start:  # equal residues, or mutations
            by_sequence.update(zip(range(start, stop), range(target_start, target_stop), strict=True))
    return max(by_number, by_sequence, key=lambda pairs: sum(names[i] == target_names[j] for i, j in pairs.items()))


def _index_atoms(reference: ReferenceSystem) -> dict[tuple[int, str, int], int]:
    """Map the residue, name and occurrence of each atom to its index. Ligands often name every carbon C."""
    counts: Counter[tuple[int, str]] = Counter()
    indices = {}
    for atom, residue in zip(reference.system.topology.atoms, reference.atom_residues.tolist(), strict=True):
        counts[residue, atom.name] += 1
        indices[residue, atom.name, counts[residue, atom.name]] = atom.index
    return indices


def load_matched_coordinates(reference: ReferenceSystem, path: str | None) -> Array:
    """Return the (n_atoms, 3) positions of the system's atoms in the file `path`, with NaN for those that it lacks.

    None selects the system's own reference structure.
    """
    if path is None:
        return reference.whole_xyz
    target, xyz = load_reference_file(path), np.full(reference.xyz.shape, np.nan)
    residues, target_atoms = _match_residues(reference, target), _index_atoms(target)
    for (residue, name, occurrence), atom in _index_atoms(reference).items():
        if (key := (residues.get(residue, -1), name, occurrence)) in target_atoms:
            xyz[atom] = target.whole_xyz[target_atoms[key]]
    return xyz


def select_matched_atoms(
    reference: ReferenceSystem, atoms: Array, target: Array, path: str | None
) -> tuple[Array, list[str]]:
    """Return those `atoms` that have a position in `target`, and a note on the others, which must be a minority."""
    is_missing = np.isnan(target[atoms, 0])
    if not is_missing.any():
        return atoms, []
    example = reference.system.topology.atom(int(atoms[is_missing][0]))
    message = f"reference={path!r} lacks {is_missing.sum():,} of {len(atoms):,} selected atoms, such as {example}"
    if is_missing.mean() >= 0.5:
        raise DistmarkovError(f"{message}; expected the same molecule. Set selection to atoms that both contain.")
    return atoms[~is_missing], [f"{message}. They are excluded."]
