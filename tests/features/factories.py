"""Builders of small molecules and boxes."""

import mdtraj
import numpy as np

DODECAHEDRON = np.array([[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0.5**0.5]])
OCTAHEDRON = np.array([[1, 0, 0], [1 / 3, 8**0.5 / 3, 0], [-1 / 3, 2**0.5 / 3, 6**0.5 / 3]])
RING = 0.14 * np.array([[0, np.cos(k * np.pi / 3), np.sin(k * np.pi / 3)] for k in range(6)])
RING_ATOMS = "C1 C2 C3 C4 C5 C6"


def build_trajectory(residues, xyz=None):
    """Build a trajectory from (chain, name, number, atom names) tuples. The default structure is a zigzag chain."""
    topology, chain = mdtraj.Topology(), None
    for chain_id, name, number, atom_names in residues:
        if chain is None or chain.chain_id != chain_id:
            chain = topology.add_chain(chain_id)
        residue = topology.add_residue(name, chain, number)
        for atom_name in atom_names.split():
            symbol = atom_name[0] if atom_name[0] in "CNOSPH" else "VS"
            topology.add_atom(atom_name, mdtraj.element.get_by_symbol(symbol), residue)
    indices = np.arange(topology.n_atoms)
    zigzag = np.column_stack([0.12 * indices, 0.07 * (indices % 2), 0.03 * (indices % 3)])
    return mdtraj.Trajectory(zigzag[None] if xyz is None else xyz, topology)


def list_alanines(count, chain="A"):
    return [(chain, "ALA", number, "N CA C") for number in range(1, count + 1)]
