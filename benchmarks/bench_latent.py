"""Latent models: an iteration against SciPy, a million states on two workers of 2 GB, and validation."""

import time
from functools import partial

import numpy as np
from deeptime.markov.msm import MarkovStateModel
from scipy import sparse

import distmarkov as dm
from benchmarks.harness import ResultRow, compare_with_peer, measure_best_time, monitor_memory
from distmarkov.latent import dbmr, plsa
from distmarkov.latent.factors import sum_columns
from distmarkov.latent.shards import Shards, count_shards
from distmarkov.markov.estimation.intervals import draw_fold_weights
from distmarkov.markov.linalg.connectivity import compute_entry_rows
from distmarkov.markov.sampling import sample_chains

K = 16


def make_planted_counts(n_states, entries_per_row=20, seed=0):
    """Generate counts among `n_states` states in K shuffled basins, with 2% of the targets in a random basin."""
    rng = np.random.default_rng(seed)
    members = rng.permutation(n_states).astype(np.int32).reshape(K, -1)
    basins = np.empty(n_states, np.int32)
    basins[members] = np.arange(K)[:, None]
    target_basins = np.repeat(basins, entries_per_row)
    is_jump = rng.random(len(target_basins), np.float32) < 0.02
    target_basins[is_jump] = rng.integers(K, size=is_jump.sum())
    targets = members[target_basins, rng.integers(n_states // K, size=len(target_basins), dtype=np.int32)]
    pointers = np.arange(n_states + 1, dtype=np.int32) * entries_per_row
    matrix = sparse.csr_array((rng.integers(1, 4, len(targets)).astype(float), targets, pointers), (n_states, n_states))
    matrix.sum_duplicates()
    return matrix, basins


def run_scipy_dbmr_step(matrix, emissions):
    """Run one DBMR iteration. `emissions` has the shape (n, K), the fastest layout for SciPy's products."""
    n = len(emissions)
    with np.errstate(divide="ignore"):
        labels = (matrix @ np.log(emissions)).argmax(axis=1)
    members = sparse.csr_array((np.ones(n), labels, np.arange(n + 1)), (n, K))
    latent_counts = (members.T.tocsr() @ matrix).toarray(order="F").T
    return labels, latent_counts / (np.ones(n) @ latent_counts)


def run_scipy_plsa_step(matrix, rows, memberships, emissions):
    """Run one PLSA iteration, evaluating the model at the non-zeros in cache-sized batches."""
    probabilities = np.empty(matrix.nnz)
    for start in range(0, matrix.nnz, 4096):
        batch = slice(start, start + 4096)
        np.einsum(
            "ek,ek->e",
            memberships.take(rows[batch], 0),
            emissions.take(matrix.indices[batch], 0),
            out=probabilities[batch],
        )
    ratios = sparse.csr_array((matrix.data / probabilities, matrix.indices, matrix.indptr), matrix.shape)
    memberships, latent_counts = memberships * (ratios @ emissions), emissions * (ratios.T @ memberships)
    emissions = latent_counts / (np.ones(len(latent_counts)) @ latent_counts)
    return memberships / (memberships @ np.ones(K))[:, None], emissions


def has_equal_factors(actual, expected):
    emissions = actual.emission_counts / actual.emission_counts.sum(axis=0)
    return np.allclose(actual.assignment, expected[0]) and np.allclose(emissions, expected[1], atol=1e-14)


def benchmark_iterations(matrix, basins, n_workers):
    """Time one iteration from the planted basins, with 10% of the labels randomised. SciPy's products use one core."""
    rng, n = np.random.default_rng(1), len(basins)
    labels = np.where(rng.random(n) < 0.1, rng.integers(K, size=n), basins).astype(np.int32)
    size = f"{n:,} states, {matrix.nnz:,} non-zeros, K = {K}, {'one core' if n_workers == 1 else 'all cores'}"
    with dm.configure(workers=n_workers):
        shards = Shards.from_matrix(matrix, count_shards(matrix))
        hard_factors = dbmr.build_factors(shards, labels, K)
        soft_factors = plsa.smooth_factors(hard_factors)
        hard_emissions, soft_emissions = (
            factors.emission_counts / factors.emission_counts.sum(axis=0) for factors in (hard_factors, soft_factors)
        )
        # distmarkov also computes the likelihood, which the peer does not.
        yield compare_with_peer(
            f"a DBMR iteration, {size}",
            lambda: shards(dbmr.update_rows, labels, dbmr.compute_log_emissions(hard_factors.emission_counts)[0]),
            "SciPy",
            partial(run_scipy_dbmr_step, matrix, hard_emissions),
            has_equal_factors,
            2,
        )
        yield compare_with_peer(
            f"a PLSA iteration, {size}",
            lambda: shards(
                plsa.update_rows,
                soft_factors.assignment,
                (soft_factors.emission_counts, 1 / sum_columns(soft_factors.emission_counts)),
            ),
            "SciPy",
            partial(run_scipy_plsa_step, matrix, compute_entry_rows(matrix), soft_factors.assignment, soft_emissions),
            has_equal_factors,
            3,
        )


def benchmark_fits(matrix, basins):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": "2 GB"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        workers = set(client.nthreads())
        plsa_options = {"method": "plsa", "n_starts": 1, "n_samples": 0, "tolerance": 1e-4}
        for title, settings in [
            ("DBMR, with the default starts and intervals", {}),
            ("PLSA from one start", plsa_options),
        ]:
            with monitor_memory() as peaks:
                start_time = time.perf_counter()
                model = dm.fit_latent(matrix, K, **settings)
                seconds = time.perf_counter() - start_time
            confusion_matrix = np.zeros((K, K))
            np.add.at(confusion_matrix, (basins, model.memberships.argmax(axis=1)), 1)
            accuracy = confusion_matrix.max(axis=1).sum() / len(basins)
            has_same_workers = set(client.nthreads()) == workers
            yield ResultRow(
                f"{title}, {len(basins):,} states, {matrix.nnz:,} non-zeros, K = {K}",
                f"{seconds:.3g} s, {len(model.history) - 1} iterations, "
                f"{accuracy:.1%} of states in their planted basin; largest worker {peaks.worker / 1e9:.2f} GB",
                "two workers of 2 GB",
                has_same_workers and peaks.worker < 2e9 and model.converged and accuracy > 0.99,
                peaks.driver,
            )


def make_planted_states(n_states, n_basins, n_frames):
    """Sample runs among `n_states` states in `n_basins` equal basins, with 2% of the steps leaving their basin."""
    rng = np.random.default_rng(0)
    jump_weights = rng.random((n_basins, n_basins)) ** 4 * (1 - np.eye(n_basins))
    matrix = 0.98 * np.eye(n_basins) + 0.02 * jump_weights / jump_weights.sum(axis=1, keepdims=True)
    basins, basin_size = sample_chains(matrix, n_frames // 32, 32, rng), n_states // n_basins
    return dm.from_arrays(list((basins * basin_size + rng.integers(basin_size, size=basins.shape)).astype(np.int32)))


def run_deeptime_bootstrap(model, sets, n_samples):
    """Fit the estimate and `n_samples` resamples, each with three SciPy iterations and a dense deeptime model."""
    results, k = [], model.n_latent
    for weights in [np.ones(model.counts.n_folds), *draw_fold_weights(model.counts, 100, 0)[:n_samples]]:
        matrix = model.counts.reweight_folds(weights)
        latent_counts = matrix.T @ model.memberships
        labels, emissions = None, latent_counts / latent_counts.sum(axis=0)
        for _ in range(3):
            labels, emissions = run_scipy_dbmr_step(matrix, emissions)
        peer_model = MarkovStateModel(np.eye(k)[labels] @ emissions.T)
        results.append(
            (peer_model.eigenvalues(6), [[peer_model.mfpt(source, target) for target in sets] for source in sets])
        )
    return results


def benchmark_validation(quick):
    for n_states in (160, 1600):
        model = dm.fit_latent(dm.count_transitions(make_planted_states(n_states, K, 500 * n_states), 1), K, n_samples=0)
        sets, n_samples = np.arange(n_states).reshape(4, -1).tolist(), 9 if n_states < 1000 else 1
        yield compare_with_peer(
            f"100 resamples of a latent model, with passage times among 4 sets, {n_states:,} states, K = {K}",
            partial(model.bootstrap, sets=sets),
            "SciPy and deeptime",
            partial(run_deeptime_bootstrap, model, sets, n_samples),
            lambda actual, expected: np.allclose(actual.mfpt.estimate, expected[0][1]),
            2,
            101 / (n_samples + 1),
        )
    for n_states in (1_000, 10_000) if quick else (1_000, 10_000, 100_000):
        states = make_planted_states(n_states, 10, 100 * n_states)
        counts, sets = dm.count_transitions(states, [1, 2, 3, 4, 5]), np.arange(n_states).reshape(5, -1)
        with monitor_memory() as peaks:
            fit_seconds, model = measure_best_time(partial(dm.fit_latent, counts[0]), 1)
            bootstrap_seconds, _ = measure_best_time(partial(model.bootstrap, sets=sets), 1)
            ck_seconds, ck = measure_best_time(partial(dm.chapman_kolmogorov, model, counts, list(sets)), 1)
        yield ResultRow(
            f"a default fit of {n_states:,} states in 10 basins, {counts[0].matrix.nnz:,} non-zeros",
            f"K = {model.n_latent} in {fit_seconds:.3g} s; `bootstrap` {bootstrap_seconds:.3g} s; "
            f"`chapman_kolmogorov` {ck_seconds:.3g} s",
            "K = 10, and the test passes",
            model.n_latent == 10 and ck.passed,
            peaks.driver,
        )


def run_benchmarks(quick):
    yield from benchmark_validation(quick)
    matrix, basins = make_planted_counts(96_000 if quick else 1_000_000)
    for workers in (1, None):
        yield from benchmark_iterations(matrix, basins, workers)
    yield from benchmark_fits(matrix, basins)
