"""The elements and masses of atoms, for topologies that guess elements from atom names."""

from string import digits

import numpy as np

from distmarkov.arrays import Array
from distmarkov.features.mdtraj_types import Atom
from distmarkov.features.residues import is_heavy, is_protein
from distmarkov.features.table import ReferenceSystem

VIRTUAL_SITE = "VS"
_AMBIGUOUS_SYMBOLS = {"Ca", "Cd", "Ce", "Nd", "Ne", "Og", "Sg"}  # CA, CD, CE, ND, NE, OG and SG of amino acids


def _get_element_symbol(atom: Atom) -> str:
    symbol: str = getattr(atom.element, "symbol", VIRTUAL_SITE)
    if is_heavy(atom):
        return symbol[0] if symbol in _AMBIGUOUS_SYMBOLS and is_protein(atom.residue) else symbol
    if symbol == "D":
        return symbol
    return "H" if symbol != VIRTUAL_SITE or atom.name.lstrip(digits).startswith("H") else VIRTUAL_SITE


def get_element_symbols(reference: ReferenceSystem) -> list[str] | None:
    """Return the element of each atom, or None for a coarse-grained model, whose beads have none."""
    atoms = list(reference.system.topology.atoms)
    symbols = [_get_element_symbol(atom) for atom in atoms]
    has_beads = any(atom.name in ("BB", "BB1") for atom in atoms)
    has_unknown_elements = (reference.heavy_mask & (np.array(symbols) == VIRTUAL_SITE)).any()
    return None if has_beads or has_unknown_elements else symbols


def get_masses(reference: ReferenceSystem) -> tuple[Array, list[str]]:
    """Return the mass of each atom in daltons or, without elements, equal masses and a note."""
    from mdtraj.core.element import get_by_symbol

    if (symbols := get_element_symbols(reference)) is None:
        return np.ones(len(reference.xyz)), ["Some particles have no element, so all have equal masses."]
    return np.array([get_by_symbol(symbol).mass for symbol in symbols]), []
