"""Features against mdtraj, and the cost of torsions relative to decoding. All rows use one core.

`bench_collective_variables` has the rows of RMSD, native contacts, centres of mass, gyration and surface area.
"""

import tempfile
from functools import partial
from pathlib import Path

import mdtraj
import numpy as np
from mdtraj.formats import XTCTrajectoryFile
from threadpoolctl import threadpool_limits

from benchmarks.harness import ResultRow, compare_with_peer, measure_best_time
from distmarkov import features
from distmarkov.systems.protein import write_demo_protein

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


def _bind_featurizer(feature, trajectory):
    featurizer = features.make_featurizer(feature, features.load_system(trajectory[0]))
    return partial(featurizer, trajectory.xyz, trajectory.unitcell_vectors)


def _benchmark_torsion_overhead(name, path, topology):
    def decode_frames():
        with XTCTrajectoryFile(str(path)) as file:
            return file.read()

    decode_seconds, (xyz, _, _, boxes) = measure_best_time(decode_frames)
    featurizer = features.make_featurizer("backbone_torsions", features.load_system(topology))
    featurizer(xyz[:1], boxes[:1])
    fraction = measure_best_time(lambda: featurizer(xyz, boxes))[0] / decode_seconds
    return ResultRow(
        f"backbone torsions beside decoding, {name}", f"**{fraction:.1%}** more", "under 25%", fraction < 0.25
    )


def _benchmark_features(name, trajectory):
    """Compare each feature with mdtraj.

    mdtraj gets whole molecules, periodic=False and precomputed indices, whereas distmarkov also checks the box.
    """
    size = f"{name}, {len(trajectory):,} frames"

    def is_close(actual, expected):
        return np.allclose(actual, expected, atol=1e-4)

    phi, psi = (
        find_indices(trajectory.top) for find_indices in (mdtraj.geometry.indices_phi, mdtraj.geometry.indices_psi)
    )
    quartets = np.array(sorted(np.vstack([phi, psi]).tolist()))

    def compute_peer_torsions():
        angles = mdtraj.compute_dihedrals(trajectory, quartets, periodic=False)
        return np.cos(angles), np.sin(angles)

    def has_equal_torsions(actual, expected):
        return is_close(actual[:, 0::2], expected[0]) and is_close(actual[:, 1::2], expected[1])

    yield compare_with_peer(
        f"backbone torsions, {size}",
        _bind_featurizer(None, trajectory),
        "mdtraj",
        compute_peer_torsions,
        has_equal_torsions,
        2,
    )

    residue_pairs = np.column_stack(np.triu_indices(trajectory.n_residues, 3))
    alpha_carbon_pairs = trajectory.top.select("name CA")[residue_pairs]
    featurize = _bind_featurizer(features.distances(max_columns=len(residue_pairs)), trajectory)
    compute_peer_distances = partial(mdtraj.compute_distances, trajectory, alpha_carbon_pairs, periodic=False)
    yield compare_with_peer(
        f"{len(residue_pairs):,} C-alpha distances, {size}", featurize, "mdtraj", compute_peer_distances, is_close, 2
    )

    heavy_atoms = trajectory.top.select("not element H")
    reference = trajectory[0].atom_slice(heavy_atoms)

    def compute_peer_positions():
        selected = mdtraj.Trajectory(np.take(trajectory.xyz, heavy_atoms, axis=1), reference.top)
        return selected.superpose(reference, parallel=False).xyz.reshape(len(trajectory), -1)

    yield compare_with_peer(
        f"superposed heavy atoms, {size}",
        _bind_featurizer("positions", trajectory),
        "mdtraj",
        compute_peer_positions,
        is_close,
        2,
    )

    # mdtraj holds all distances between atoms in memory, so use fewer frames.
    short_trajectory = trajectory[: 50_000_000 // len(heavy_atoms) ** 2 * 4]
    members = [
        np.intersect1d([atom.index for atom in residue.atoms], heavy_atoms) for residue in trajectory.top.residues
    ]
    blocks = [np.dstack(np.meshgrid(members[a], members[b])).reshape(-1, 2) for a, b in residue_pairs]
    atom_pairs, starts = np.vstack(blocks), np.cumsum([0, *map(len, blocks[:-1])])

    def compute_peer_closest_distances():
        return np.minimum.reduceat(
            mdtraj.compute_distances(short_trajectory, atom_pairs, periodic=False), starts, axis=1
        )

    featurize = _bind_featurizer(
        features.distances(scheme="closest-heavy", max_columns=len(residue_pairs)), short_trajectory
    )
    yield compare_with_peer(
        f"closest heavy atoms, {name}, {len(short_trajectory):,} frames",
        featurize,
        "mdtraj",
        compute_peer_closest_distances,
        is_close,
        2,
    )


def run_benchmarks(quick):
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        demo = write_demo_protein(Path(directory))
        yield _benchmark_torsion_overhead("demo protein (5 atoms a residue)", demo.trajectories[0], demo.topology)
        if not DATA_DIRECTORY.is_dir():
            yield from _benchmark_features("demo protein", mdtraj.load(demo.trajectories[0], top=demo.topology))
            return
        peptide, lysozyme = DATA_DIRECTORY / "pentapeptide", DATA_DIRECTORY / "periodic/1am7_protein.pdb"
        yield _benchmark_torsion_overhead("pentapeptide", peptide / "job1-protein.xtc", peptide / "init-ww-penta.pdb")
        yield _benchmark_torsion_overhead("broken lysozyme", lysozyme.with_name("1am7_uncorrected.xtc"), lysozyme)
        whole_trajectory = mdtraj.load(lysozyme.with_name("1am7_corrected.xtc"), top=lysozyme)
        yield from _benchmark_features(
            "lysozyme", whole_trajectory[np.arange(20 if quick else 2000) % len(whole_trajectory)]
        )
