"""Small source files in which the coordinates of each frame encode its ID."""

from functools import cache

import mdtraj
import numpy as np
from mdtraj.formats import XTCTrajectoryFile

import distmarkov as dm

N_ATOMS = 12
TRAJECTORY_SUFFIXES = ["xtc", "trr", "dcd", "nc", "h5"]


@cache
def make_topology(n_atoms=N_ATOMS):
    topology = mdtraj.Topology()
    chain = topology.add_chain("A")
    for index in range(n_atoms):
        topology.add_atom("CA", mdtraj.element.carbon, topology.add_residue("ALA", chain, index + 1))
    return topology


def make_coordinates(frame_ids, n_atoms=N_ATOMS):
    """Make a short chain for each frame, whose first atom has x = 1 + ID / 100 nm."""
    frame_ids = np.asarray(list(frame_ids))
    offsets = 0.05 * np.sin(frame_ids[:, None, None] * 1.7 + np.arange(3 * n_atoms).reshape(n_atoms, 3) ** 2)
    xyz = offsets + 1 + np.arange(n_atoms)[:, None] * [0, 0.3, 0]
    xyz[:, :, 0] += frame_ids[:, None] / 100 - offsets[:, :1, 0]
    return xyz.astype(np.float32)


def write_trajectory(path, frame_ids, times=None, *, xyz=None, steps=None):
    """Write the frames `frame_ids`. The default timestamp of each is 10 ps times its ID."""
    frame_ids = np.asarray(list(frame_ids))
    xyz = make_coordinates(frame_ids) if xyz is None else xyz
    times = np.asarray(10.0 * frame_ids if times is None else list(times), np.float32)
    path.parent.mkdir(parents=True, exist_ok=True)
    boxes = np.tile(np.eye(3, dtype=np.float32) * 20, (len(xyz), 1, 1))
    if path.suffix == ".xtc":
        with XTCTrajectoryFile(str(path), "w") as file:
            file.write(xyz, times, steps, boxes)
    else:
        trajectory = mdtraj.Trajectory(xyz, make_topology(xyz.shape[1]), times)
        trajectory.unitcell_vectors = boxes
        trajectory.save(str(path))
    return path


def truncate_file(path, n_bytes):
    """Remove the last `n_bytes` of a file."""
    path.write_bytes(path.read_bytes()[:-n_bytes])


def plan_coordinates(sources, **options):
    """Return the lazy ensemble of the coordinates in `sources`."""
    return dm.plan_ingest(sources, make_topology(), "coordinates", **options).ensemble


def ingest_coordinates(sources, store, **options):
    return dm.ingest(sources, store, make_topology(), "coordinates", **options)


def get_frame_ids(ens):
    """Return the IDs of the frames of each trajectory."""
    return [np.rint((rows[:, 0] - 1) * 100).astype(int).tolist() for rows in ens]


def list_range(*arguments):
    return list(range(*arguments))


def get_messages(ens, key="warnings"):
    return " ".join(ens.recipe[key])


def get_codes(ens):
    return [diagnostic.code for diagnostic in ens.provenance.diagnostics]
