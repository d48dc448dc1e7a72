"""The dependency matrix against deeptime, the partition's error rates, and 5,000 sites on two workers of 2 GB."""

import time
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import mdtraj
import numpy as np
from deeptime.covariance import Covariance
from deeptime.decomposition import VAMP
from deeptime.markov import TransitionCountEstimator

import distmarkov as dm
from benchmarks.harness import (
    ResultRow,
    compare_with_peer,
    compute_rate_fraction,
    measure_best_time,
    measure_matmul_rate,
    monitor_memory,
)
from distmarkov.systems.planted import planted_groups

LAG = 5


def _select_pairs(n_sites, max_sites):
    """Return the pairs of the first `max_sites` sites, and the factor that scales their count to all pairs."""
    pairs = list(combinations(range(min(max_sites, n_sites)), 2))
    return pairs, n_sites * (n_sites - 1) / 2 / len(pairs)


def _has_equal_scores(dep, scores, tolerance=1e-7):
    """Check the peer's joint `scores` by pair against `dep`. The differences also check the site scores."""
    combine = np.multiply if dep.kind == "states" else np.add
    site_scores = dep.site_scores
    return all(
        abs(abs(joint - combine(site_scores[i], site_scores[j])) - dep.matrix[i, j]) < tolerance
        for (i, j), joint in scores.items()
    )


def _score_pairs_with_vamp(sites, pairs):
    return {(i, j): VAMP(lagtime=LAG).fit_fetch(np.hstack([sites[i], sites[j]])).score(2) - 1 for i, j in pairs}


def _score_pairs_from_covariance(frames, width):
    estimator = Covariance(LAG, compute_c0t=True, compute_ctt=True, remove_data_mean=True, bessels_correction=False)
    model = estimator.fit_fetch(frames)
    c00, c0t, ctt = model.cov_00, model.cov_0t, model.cov_tt
    columns, scores = np.arange(frames.shape[1]).reshape(-1, width), {}
    for i, j in combinations(range(len(columns)), 2):
        block = np.ix_(*[columns[[i, j]].ravel()] * 2)
        scores[i, j] = np.sum(np.linalg.solve(c00[block], c0t[block]) * np.linalg.solve(ctt[block], c0t[block].T).T)
    return scores


def _score_pairs_from_counts(trajectories, n_states, pairs):
    estimator, scores = TransitionCountEstimator(LAG, "sliding"), {}
    for i, j in pairs:
        counts = estimator.fit_fetch(trajectories[i] * n_states + trajectories[j]).count_matrix
        scores[i, j] = np.sum(counts**2 / np.maximum(np.outer(counts.sum(axis=1), counts.sum(axis=0)), 1))
    return scores


def _benchmark_features(n_sites, width, n_frames):
    frames = planted_groups([5] * (n_sites // 5), n_frames, width=width)[0][0].astype(np.float64)
    ens = dm.from_arrays([frames], sites=np.repeat(range(n_sites), width))
    sites = [np.ascontiguousarray(site) for site in np.split(frames, n_sites, axis=1)]
    pairs, scale = _select_pairs(n_sites, 15)
    label = f"dependency on features, {n_sites} sites of {width} columns, {n_frames:,} frames"

    def compute_dependency():
        return dm.score_dependency(ens, LAG)

    yield compare_with_peer(
        label,
        compute_dependency,
        "one deeptime VAMP per pair",
        lambda: _score_pairs_with_vamp(sites, pairs),
        _has_equal_scores,
        15,
        scale,
    )
    yield compare_with_peer(
        label,
        compute_dependency,
        "one deeptime covariance and a loop",
        lambda: _score_pairs_from_covariance(frames, width),
        _has_equal_scores,
        2,
    )


def _benchmark_files(n_frames):
    """Benchmark lysozyme's 158 residues, from its 51 frames in random order with noise that makes them distinct."""
    directory = Path(__file__).parents[2] / "shared/data/periodic"
    label = f"XTC files to dependency matrix, 158 residues, {n_frames:,} frames"
    if not directory.is_dir():
        return ResultRow(label, "skipped: the lysozyme data is absent")
    topology, rng = directory / "1am7_protein.pdb", np.random.default_rng(0)
    frame_indices = np.repeat(rng.integers(51, size=n_frames // 20), 20)
    run = mdtraj.load(directory / "1am7_corrected.xtc", top=topology)[frame_indices]
    run.xyz += rng.normal(0, 0.005, run.xyz.shape).astype(np.float32)
    run.time = np.arange(n_frames) * 10.0
    with TemporaryDirectory() as temporary_directory:
        run.save(path := f"{temporary_directory}/run.xtc")

        def compute_dependency():
            with TemporaryDirectory() as store:
                return dm.score_dependency(dm.ingest(path, store, topology), LAG)

        def compute_peer_torsions():
            trajectory, angles = mdtraj.load(path, top=topology), [[] for _ in range(158)]
            for compute, atom_index in ((mdtraj.compute_phi, 1), (mdtraj.compute_psi, 0)):
                quartets, values = compute(trajectory, periodic=False)
                for quartet, angle in zip(quartets, values.T, strict=True):
                    residue = trajectory.topology.atom(quartet[atom_index]).residue
                    angles[residue.index] += [np.cos(angle), np.sin(angle)]
            return [np.column_stack(columns).astype(np.float64) for columns in angles]

        compute_dependency()
        seconds, dep = measure_best_time(compute_dependency)
        read_seconds, sites = measure_best_time(compute_peer_torsions)
    pairs, scale = _select_pairs(158, 15)
    score_seconds, scores = measure_best_time(lambda: _score_pairs_with_vamp(sites, pairs))
    assert _has_equal_scores(dep, scores, 1e-3)
    peer_seconds = read_seconds + score_seconds * scale
    times = f"{seconds:.3g} s against {peer_seconds:.3g} s, the pairs scaled from 1/{scale:.0f} of the work"
    return ResultRow(
        label,
        f"**{peer_seconds / seconds:.1f}x** mdtraj and one VAMP per pair ({times})",
        "15x",
        peer_seconds >= 15 * seconds,
    )


def _benchmark_states(n_sites, n_states, n_frames):
    steps = np.random.default_rng(0).random((n_sites, n_frames), np.float32) < 0.05
    trajectories = np.cumsum(steps, axis=1, dtype=np.int32) % n_states
    ens = dm.from_arrays([np.ascontiguousarray(trajectories.T)])
    pairs, scale = _select_pairs(n_sites, 20)
    return compare_with_peer(
        f"dependency on states, {n_sites} sites of {n_states} states, {n_frames:,} frames",
        lambda: dm.score_dependency(ens, LAG),
        "one deeptime count per pair",
        lambda: _score_pairs_from_counts(trajectories, n_states, pairs),
        _has_equal_scores,
        100,
        scale,
    )


def _benchmark_error_rates(n_seeds):
    n_exact = 0
    for seed in range(n_seeds):
        ens, expected = planted_groups(range(1, 11), 5000, n_noise_sites=15, seed=seed)
        n_exact += dm.score_dependency(ens, LAG).partition().subsystems == expected
    label = "partition of groups of 1 to 10 sites among 15 of noise, 50 transitions each"
    yield ResultRow(label, f"exact on **{n_exact} of {n_seeds}** seeds", "19 of 20", n_exact >= 0.95 * n_seeds)
    for name, n_runs in (("one run", 1), ("ten runs from one state", 10)):
        n_merges, options = 0, {"n_trajectories": n_runs, "dwell": 200, "noise": 0.2, "common_start": n_runs > 1}
        for seed in range(n_seeds):
            ens, _ = planted_groups([1] * 30, 2000 // n_runs, seed=seed, **options)
            partition = dm.score_dependency(ens, LAG).partition()
            n_merges += len(partition.slow_sites) - len(partition.subsystems)
        label = f"partition of 30 independent switches, ten transitions each, {name}"
        yield ResultRow(
            label, f"**{n_merges}** false merges in {n_seeds} data sets", "under 1 in 2", 2 * n_merges < n_seeds
        )


def _benchmark_out_of_core(n_sites, n_frames):
    rate = measure_matmul_rate(1000 if n_sites < 1000 else 4000)
    with TemporaryDirectory() as temporary_directory:
        ens, expected = planted_groups([5] * (n_sites // 10), n_frames, n_noise_sites=n_sites // 2, width=6)
        ens = dm.store_ensemble(ens, Path(temporary_directory) / "features.zarr")
        with dm.connect(dm.ClusterSettings(workers=2, memory="2 GB")):
            dm.score_dependency(ens.select_sites(range(20)), LAG)  # loads the kernels
            with monitor_memory(interval_seconds=0.25) as peaks:
                start_time = time.perf_counter()
                dep = dm.score_dependency(ens, LAG)
                seconds = time.perf_counter() - start_time
            fraction, measured = compute_rate_fraction(ens, seconds, rate)
            label = f"dependency of {n_sites:,} sites of 6 columns, {n_frames:,} frames, two workers of 2 GB"
            yield ResultRow(label, measured, "70%", fraction >= 0.7 and peaks.worker < 2e9, peaks.worker)
            with monitor_memory(interval_seconds=0.25) as peaks:
                start_time = time.perf_counter()
                is_exact = dep.partition().subsystems == expected
                seconds = time.perf_counter() - start_time
            measured = f"{seconds:.3g} s, {'exact' if is_exact else 'not exact'}"
            yield ResultRow(
                "its partition, half the sites slow (memory of the driver)", measured, "", None, peaks.driver
            )


def run_benchmarks(quick):
    for size in [(15, 4, 2000)] if quick else [(200, 6, 10_000), (100, 4, 100_000)]:
        yield from _benchmark_features(*size)
    yield _benchmark_files(400 if quick else 10_000)
    yield _benchmark_states(*((20, 2, 5000) if quick else (200, 2, 200_000)))
    yield _benchmark_states(*((20, 3, 5000) if quick else (200, 3, 200_000)))
    # Bit-packed counting is slower with many states per site, so the target does not apply.
    yield replace(_benchmark_states(*((5, 20, 5000) if quick else (20, 20, 200_000))), target="", is_met=None)
    yield from _benchmark_error_rates(2 if quick else 100)
    yield from _benchmark_out_of_core(*((50, 2000) if quick else (5000, 10_000)))
