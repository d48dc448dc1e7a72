"""Collective variables against mdtraj, on one core.

mdtraj gets whole molecules, periodic=False and precomputed indices, whereas distmarkov also makes molecules whole.
"""

import tempfile
from functools import partial
from pathlib import Path

import mdtraj
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.bench_features import DATA_DIRECTORY
from benchmarks.harness import compare_with_peer
from distmarkov import features
from distmarkov.systems.protein import write_demo_protein


def _list_cases(trajectory):
    """Yield the label, the feature, the frames and mdtraj's function of each row."""
    topology, reference = trajectory.top, trajectory[0]
    for label, selection in (("heavy atoms", "not element H"), ("C-alphas", "name CA")):
        peer = partial(mdtraj.rmsd, trajectory[:], reference, atom_indices=topology.select(selection), parallel=False)
        yield f"RMSD of {label}", features.rmsd(selection=selection), trajectory, peer

    heavy_atoms = topology.select("not element H")
    residues = np.array([atom.residue.index for atom in topology.atoms])
    pairs = heavy_atoms[np.column_stack(np.triu_indices(len(heavy_atoms), 1))]
    pairs = pairs[residues[pairs[:, 1]] - residues[pairs[:, 0]] > 3]
    distances = mdtraj.compute_distances(reference, pairs, periodic=False)[0]
    pairs, native_distances = pairs[distances < 0.45], distances[distances < 0.45]

    def compute_native_fraction():
        distances = mdtraj.compute_distances(trajectory, pairs, periodic=False)
        return np.mean(1 / (1 + np.exp(50 * (distances - 1.8 * native_distances))), axis=1)

    if len(pairs):
        yield f"fraction of {len(pairs):,} native contacts", "native_contacts", trajectory, compute_native_fraction

    half = topology.n_residues // 2
    groups = {"first": f"resid < {half}", "second": f"resid >= {half}"}

    def compute_center_distance():
        first, second = (mdtraj.compute_center_of_mass(trajectory, selection) for selection in groups.values())
        return np.linalg.norm(first - second, axis=1)

    feature = features.center_of_mass_distances(groups=groups)
    yield "distance between two centres of mass", feature, trajectory, compute_center_distance
    feature = features.radius_of_gyration(mass_weighted=False)
    yield "radius of gyration", feature, trajectory, partial(mdtraj.compute_rg, trajectory)
    frames = trajectory[:10]
    yield "solvent-accessible area by residue", "sasa", frames, partial(mdtraj.shrake_rupley, frames, mode="residue")


def _is_close(actual, expected):
    return np.allclose(actual.ravel(), expected.ravel(), rtol=2e-3, atol=3e-3)  # one sphere point is 0.0013 nm²


def run_benchmarks(quick):
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        name, topology = "lysozyme", DATA_DIRECTORY / "periodic/1am7_protein.pdb"
        path = topology.with_name("1am7_corrected.xtc")
        if not DATA_DIRECTORY.is_dir():
            demo = write_demo_protein(Path(directory))
            name, topology, path = "demo protein", demo.topology, demo.trajectories[0]
        trajectory = mdtraj.load(path, top=topology)
        trajectory = trajectory[np.arange(20 if quick else 2000) % len(trajectory)]
        system = features.load_system(trajectory[0])
        for label, feature, frames, peer in _list_cases(trajectory):
            call = partial(features.make_featurizer(feature, system), frames.xyz, frames.unitcell_vectors)
            yield compare_with_peer(f"{label}, {name}, {len(frames):,} frames", call, "mdtraj", peer, _is_close, 2)
