"""The stored form of coordinates, as columns of an ensemble, and of topologies, as compressed JSON."""

import base64
import json
import zlib
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble

if TYPE_CHECKING:
    import mdtraj

    from distmarkov.features.system import System

COORDINATES = "coordinates"
_BOX_COLUMNS = [f"box {vector} {axis}" for vector in "abc" for axis in "xyz"]


def flatten_coordinates(xyz: Array, boxes: Array | None) -> Array:
    """Return rows (frames, 3 * atoms + 9): x, y and z of each atom, then the box vectors or zeros, in nm."""
    box_rows = np.zeros((len(xyz), 9), np.float32) if boxes is None else boxes.reshape(-1, 9)
    return np.hstack([xyz.reshape(len(xyz), -1), box_rows])


def split_coordinates(rows: Array) -> tuple[Array, Array]:
    """Split the rows of `flatten_coordinates` into coordinates (frames, atoms, 3) and boxes (frames, 3, 3)."""
    return rows[:, :-9].reshape(len(rows), -1, 3), rows[:, -9:].reshape(-1, 3, 3)


def make_coordinate_labels(system: System) -> tuple[list[str], list[str]]:
    """Return the name and the site of each column of `flatten_coordinates`."""
    atoms = [(system.labels[atom.residue.index], atom.name, atom.index) for atom in system.topology.atoms]
    columns = [f"{site} {name}#{index} {axis}" for site, name, index in atoms for axis in "xyz"]
    return columns + _BOX_COLUMNS, [site for site, _, _ in atoms for _ in "xyz"] + ["box"] * 9


def has_coordinates(ens: Ensemble) -> bool:
    """Return whether `ens` has all the columns of `flatten_coordinates`."""
    atoms = ens.provenance.atoms
    if atoms is None or ens.provenance.feature_spec.get("features") != COORDINATES:
        return False
    return list(ens.columns[-9:]) == _BOX_COLUMNS and ens.n_columns == 3 * atoms.n_atoms + 9


def pack_floats(values: Array) -> str:
    """Encode `values` as base64 of little-endian float32."""
    return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()


def unpack_vectors(text: str) -> Array:
    """Decode the result of `pack_floats` as an array of shape (n, 3)."""
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(-1, 3).copy()


def _serialize_residue(residue: mdtraj.core.topology.Residue) -> list[object]:
    atoms = [[atom.name, atom.element.symbol, atom.serial and int(atom.serial)] for atom in residue.atoms]
    return [residue.name, int(residue.resSeq), residue.segment_id, atoms]


def pack_topology(system: System) -> str:
    """Encode the topology of the selected atoms as text. The JSON of mdtraj would lose the chain names."""
    # One mdtraj chain of a GRO or prmtop file can contain several chains of the system.
    groups = groupby(system.topology.residues, lambda residue: (residue.chain.index, system.chains[residue.index]))
    chains = [[name, list(map(_serialize_residue, residues))] for (_, name), residues in groups]
    bonds = [[first.index, second.index] for first, second in system.topology.bonds]
    return base64.b64encode(zlib.compress(json.dumps([chains, bonds]).encode())).decode()


def unpack_topology(text: str) -> mdtraj.Topology:
    """Decode the result of `pack_topology`."""
    import mdtraj

    chains, bonds = json.loads(zlib.decompress(base64.b64decode(text)))
    topology = mdtraj.Topology()
    for chain_id, residues in chains:
        chain = topology.add_chain(chain_id)
        for residue_name, sequence_number, segment_id, atoms in residues:
            residue = topology.add_residue(residue_name, chain, sequence_number, segment_id)
            for atom_name, symbol, serial in atoms:
                topology.add_atom(atom_name, mdtraj.element.get_by_symbol(symbol), residue, serial)
    for first, second in bonds:
        topology.add_bond(topology.atom(first), topology.atom(second))
    return topology


def make_trajectory(packed_topology: str, xyz: Array, boxes: Array | None) -> mdtraj.Trajectory:
    """Make an mdtraj Trajectory from coordinates (frames, atoms, 3) and boxes (frames, 3, 3), in nm."""
    import mdtraj

    trajectory = mdtraj.Trajectory(xyz, unpack_topology(packed_topology))
    if boxes is not None and (np.abs(np.linalg.det(boxes)) > 0).all():
        trajectory.unitcell_vectors = boxes
        # mdtraj stores only lengths and angles, which rotates a to x and b into the xy plane. The atoms must follow.
        if len(frames := np.flatnonzero(np.abs(np.triu(boxes, 1)).max(axis=(1, 2)) > 1e-4)):
            trajectory.xyz[frames] = xyz[frames] @ np.linalg.solve(boxes[frames], trajectory.unitcell_vectors[frames])
    return trajectory


def compute_box_vectors(lengths: Array, cosines: Array) -> Array:
    """Compute boxes (n, 3, 3) as row vectors from edge lengths (n, 3) and the cosines of alpha, beta and gamma (n, 3).

    The vector a lies along x, and b in the xy plane. A zero length, which means that there is no box, gives zeros.
    """
    cos_alpha, cos_beta, cos_gamma = np.where(np.abs(cosines) < 1e-7, 0.0, cosines).T
    axes, scales = np.zeros((len(lengths), 3, 3)), lengths[:, :, None]
    with np.errstate(all="ignore"):
        sin_gamma = np.sqrt(1 - cos_gamma**2)
        c_y = (cos_alpha - cos_beta * cos_gamma) / sin_gamma
        axes[:, 0, 0], axes[:, 1, 0], axes[:, 1, 1] = 1, cos_gamma, sin_gamma
        axes[:, 2, 0], axes[:, 2, 1], axes[:, 2, 2] = cos_beta, c_y, np.sqrt(1 - cos_beta**2 - c_y**2)
        return np.where(scales.all(axis=1, keepdims=True), axes * scales, 0).astype(np.float32)
