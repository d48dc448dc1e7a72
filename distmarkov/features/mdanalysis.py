"""Reading of the topology formats that mdtraj lacks, with the optional dependency MDAnalysis."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from distmarkov.errors import DistmarkovError
from distmarkov.features.mdtraj_types import Topology, Trajectory

SUFFIXES = (".tpr", ".data", ".pqr")
_MASS_TOLERANCE = 0.1  # in dalton


def import_mdanalysis(path: object) -> Any:
    """Return the MDAnalysis module, or raise an error that names `path` and the extra to install."""
    try:
        import MDAnalysis
    except ModuleNotFoundError:
        raise DistmarkovError(
            f"Reading {path} requires MDAnalysis, which is not installed. Install it with: pip install "
            "'distmarkov[mdanalysis]'. If MDAnalysis has no build for this Python version, use Python 3.14."
        ) from None
    return MDAnalysis


def _infer_element(symbol: str, name: str, mass: float) -> Any:
    """Return the element `symbol` or, if the file has none, that of `mass` or of the first letter of `name`."""
    from mdtraj.core import element

    elements = element.Element._elements_by_symbol
    if symbol or mass == 0:
        return elements.get(symbol.upper(), element.virtual)
    if name.isdigit():  # a LAMMPS atom type
        nearest = min(elements.values(), key=lambda candidate: abs(candidate.mass - mass))
        return nearest if abs(nearest.mass - mass) < _MASS_TOLERANCE else element.carbon
    return elements.get(name.lstrip("0123456789")[:1].upper(), element.virtual)


def _find_chain_starts(universe: Any) -> list[bool]:
    """Return whether each atom starts a chain: a segment, or a molecule of several residues."""
    atoms = universe.atoms
    is_start = np.diff(atoms.segindices, prepend=-1) != 0
    if hasattr(atoms, "molnums"):
        is_polymer = np.bincount(universe.residues.molnums)[atoms.molnums] > 1
        is_start |= (np.diff(atoms.molnums, prepend=-1) != 0) & is_polymer
    return list(is_start)


def _convert_topology(universe: Any) -> Topology:
    """Convert to an mdtraj Topology, with the standard names that mdtraj gives to the atoms of a GRO or PDB file."""
    import mdtraj
    from mdtraj.formats import PDBTrajectoryFile

    PDBTrajectoryFile._loadNameReplacementTables()
    atoms, topology = universe.atoms, mdtraj.Topology()

    def get_values(attribute: str, default: object) -> list[Any]:
        return list(getattr(atoms, attribute).tolist()) if hasattr(atoms, attribute) else [default] * len(atoms)

    names = get_values("names" if hasattr(atoms, "names") else "types", "X")
    elements = map(_infer_element, get_values("elements", ""), names, get_values("masses", np.nan), strict=True)
    residues = zip(atoms.resindices.tolist(), get_values("resnames", "MOL"), atoms.resids.tolist(), strict=True)
    rows = zip(_find_chain_starts(universe), get_values("chainIDs", ""), residues, names, elements, strict=True)
    previous_index = None
    for is_chain_start, chain_id, (residue_index, residue_name, number), name, element in rows:
        if is_chain_start:
            chain = topology.add_chain(chain_id if len(chain_id) == 1 else None)
        if is_chain_start or residue_index != previous_index:
            residue_name = PDBTrajectoryFile._residueNameReplacements.get(residue_name, residue_name)
            residue, previous_index = topology.add_residue(residue_name, chain, number), residue_index
        topology.add_atom(
            PDBTrajectoryFile._atomNameReplacements.get(residue.name, {}).get(name, name), element, residue
        )
    for first, second in universe.bonds.indices.tolist() if hasattr(universe, "bonds") else ():
        topology.add_bond(topology.atom(first), topology.atom(second))
    return topology


def read_structure(path: Path) -> Trajectory | Topology:
    """Read a file with one of the `SUFFIXES` as an mdtraj Trajectory, or as a Topology if it has no coordinates."""
    import mdtraj

    with warnings.catch_warnings(action="ignore"):  # about the attributes that the format lacks
        universe = import_mdanalysis(path).Universe(str(path), to_guess=())
    topology = _convert_topology(universe)
    if not hasattr(universe, "trajectory"):
        return topology
    structure = mdtraj.Trajectory(universe.atoms.positions / 10, topology)
    if (cell := universe.dimensions) is not None and cell.all():
        structure.unitcell_lengths, structure.unitcell_angles = cell[None, :3] / 10, cell[None, 3:]
    return structure
