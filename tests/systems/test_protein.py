"""The demo protein, read back and measured by mdtraj."""

import mdtraj
import numpy as np
import pytest

from distmarkov.errors import DistmarkovError
from distmarkov.features import load_system
from distmarkov.systems.protein import write_demo_protein

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return write_demo_protein(tmp_path_factory.mktemp("demo") / "new directory")


@pytest.fixture(scope="module")
def runs(demo):
    return [mdtraj.load(path, top=demo.topology) for path in demo.trajectories]


@pytest.fixture(scope="module")
def psi_sines(demo, runs):
    """Return sin(psi) of every residue except the last, by site, each of shape (n_runs, n_frames)."""
    sines = np.sin([mdtraj.compute_psi(run, periodic=False)[1] for run in runs])
    return dict(zip(load_system(demo.topology).labels, sines.transpose(2, 0, 1), strict=False))


def compute_autocorrelation(values, lag):
    return np.corrcoef(values[:, :-lag].ravel(), values[:, lag:].ravel())[0, 1]


def test_bond_lengths_chirality_and_helices_are_physical(demo, runs):
    run = runs[0][::50]
    assert run.n_residues >= 30
    assert np.diff(runs[0].time) == pytest.approx(demo.dt.to("ps"))
    lengths = mdtraj.compute_distances(run, [(a.index, b.index) for a, b in run.top.bonds])
    assert 0.12 < lengths.min() < lengths.max() < 0.156
    n, ca, c, cb = (run.xyz[:, run.top.select(f"name {name}")] for name in ("N", "CA", "C", "CB"))
    assert np.linalg.norm(np.diff(ca, axis=1), axis=2) == pytest.approx(0.38, abs=0.004)
    assert np.all(np.sum(np.cross(n - ca, c - ca) * (cb - ca), axis=2) > 0)  # L-amino acids
    assert "HHHHHH" in "".join(mdtraj.compute_dssp(mdtraj.load(demo.topology))[0])


def test_residues_of_a_switch_flip_together_with_its_timescale(demo, psi_sines):
    assert len(demo.subsystems) == len(demo.timescales) >= 3
    for sites, timescale in zip(demo.subsystems, demo.timescales, strict=True):
        is_strand = psi_sines[sites[0]] > 0
        assert all(np.mean((psi_sines[site] > 0) == is_strand) > 0.9999 for site in sites[1:])
        assert -5 * demo.dt.to("ps") / np.log(compute_autocorrelation(is_strand, 5)) == pytest.approx(
            timescale, rel=0.1
        )


def test_switches_are_independent_and_other_residues_are_uncorrelated(demo, psi_sines):
    correlations = np.corrcoef([psi_sines[sites[0]].ravel() for sites in demo.subsystems])
    assert np.abs(correlations - np.eye(3)).max() < 0.08
    fast_sites = set(psi_sines).difference(*demo.subsystems)
    assert len(fast_sites) > 15
    assert max(abs(compute_autocorrelation(psi_sines[site], 1)) for site in fast_sites) < 0.02


def test_seed_determines_the_file_contents(demo, tmp_path):
    same_seed_bytes, other_seed_bytes = (
        write_demo_protein(tmp_path / str(seed), seed).trajectories[-1].read_bytes() for seed in (0, 1)
    )
    assert demo.trajectories[-1].read_bytes() == same_seed_bytes != other_seed_bytes


def test_rejects_directory_below_a_file(demo):
    with pytest.raises(DistmarkovError, match="could not be written"):
        write_demo_protein(demo.topology / "below a file")
