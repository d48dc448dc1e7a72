"""Reversible estimates, bootstrapped timescales, and PCCA+ and flux of a large chain."""

from functools import partial

import numpy as np
from deeptime.markov import TransitionCountEstimator, TransitionCountModel
from deeptime.markov.msm import MaximumLikelihoodMSM
from scipy import sparse

import distmarkov as dm
from benchmarks.harness import ResultRow, compare_with_peer, measure_best_time, monitor_memory
from distmarkov.markov import implied_timescales
from distmarkov.markov.sampling import sample_chains

LAGS = [1, 2, 3, 5, 10, 20, 30, 50, 100, 200]


def make_well_matrix(n_states, n_wells, escape_weight, seed=0):
    """Generate a reversible matrix of wells in a line. `escape_weight` scales the flow between adjacent wells."""
    rng = np.random.default_rng(seed)
    well_indices = np.arange(n_states) * n_wells // n_states
    well_distances = np.abs(well_indices[:, None] - well_indices)
    flows = rng.random((n_states, n_states)) ** 4 * np.select(
        [well_distances == 0, well_distances == 1], [1, escape_weight]
    )
    weights = np.exp(rng.normal(0, 0.5, n_states))
    flows = (flows + flows.T) * np.outer(weights, weights)
    return flows / flows.sum(axis=1, keepdims=True)


def fit_peer_msm(counts, **options):
    model = TransitionCountModel(counts)
    return MaximumLikelihoodMSM(sparse=sparse.issparse(counts), **options).fit_from_counts(model).fetch_model()


def choose_peer_format(matrix):
    """Return the counts as a dense or a sparse matrix, whichever deeptime iterates on faster."""
    candidates = [matrix.toarray().astype(float), sparse.csr_matrix(matrix, dtype=float)]
    return min(
        candidates,
        key=lambda candidate: measure_best_time(partial(fit_peer_msm, candidate, maxerr=1e-3), max_repeats=2)[0],
    )


def benchmark_estimate(label, runs, target, rtol):
    counts = dm.count_transitions(dm.from_arrays(list(runs)), 1)
    peer_counts = choose_peer_format(counts.matrix)

    def has_equal_distribution(actual, expected):
        return np.allclose(actual.stationary_distribution, expected.stationary_distribution, rtol=rtol, atol=0)

    label = f"reversible MSM, {label} ({len(counts.states):,} states)"
    return compare_with_peer(
        label, lambda: dm.fit_msm(counts), "deeptime", lambda: fit_peer_msm(peer_counts), has_equal_distribution, target
    )


def benchmark_timescales(n_states, n_frames, n_peer_samples):
    runs = list(sample_chains(make_well_matrix(n_states, 6, 0.005), n_frames, 20))
    states = dm.from_arrays(runs)
    # The peer draws the same folds as distmarkov, so that every resample can be compared.
    weights = np.random.default_rng(0).multinomial(20, np.full(20, 0.05), 100)[:n_peer_samples]

    def fit_peer_timescales(matrix, lag):
        model = TransitionCountModel(matrix, lagtime=lag).submodel_largest()
        return MaximumLikelihoodMSM().fit_from_counts(model).fetch_model().timescales()[:5]

    def run_peer_bootstrap():
        timescales = []
        for lag in LAGS:
            estimator = TransitionCountEstimator(lag, "sliding", n_states=n_states)
            run_counts = np.array([estimator.fit_fetch(run).count_matrix for run in runs])
            timescales.append(
                [fit_peer_timescales(np.tensordot(fold_weights, run_counts, 1), lag) for fold_weights in weights]
            )
        return np.array(timescales)

    def has_equal_samples(actual, expected):
        return np.allclose(actual.samples[:, :n_peer_samples], expected, rtol=1e-3)

    label = f"timescales at 10 lags with 100 bootstrap samples ({n_states} states)"
    return compare_with_peer(
        label,
        lambda: implied_timescales(states, LAGS),
        "a deeptime loop",
        run_peer_bootstrap,
        has_equal_samples,
        10,
        100 / len(weights),
    )


def benchmark_mechanism(side_length):
    line_graph = sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(side_length, side_length))
    flows = sparse.kronsum(line_graph, line_graph, format="csr")
    flows.data = np.random.default_rng(0).uniform(10, 30, flows.nnz)
    counts = flows + flows.T + 40 * sparse.eye_array(side_length**2)

    def analyze_chain():
        msm = dm.fit_msm(counts)
        sets = msm.pcca(4).sets
        return msm.flux(sets[0], sets[-1]).by_committor().pathways(), msm.mfpt(sets[0], sets[-1])

    with monitor_memory() as peaks:
        seconds, _ = measure_best_time(analyze_chain, max_repeats=1)
    label = f"MSM, PCCA+, flux and a passage time on a grid of {side_length**2:,} states"
    return ResultRow(label, f"{seconds:.3g} s", peak_bytes=peaks.driver)


def run_benchmarks(quick):
    n_states = 100 if quick else 1_000
    # Short runs that start uniformly over the states, and therefore far from equilibrium.
    starts = np.arange(20 * n_states) % n_states
    yield benchmark_estimate(
        "metastable", sample_chains(make_well_matrix(n_states, 5, 0.005), 100, len(starts), start=starts), 20, 1e-3
    )
    yield benchmark_estimate(
        "well mixed", sample_chains(make_well_matrix(n_states, 1, 0), 1_000 * n_states, 2), 2, 1e-6
    )
    for n_states, n_peer_samples in [(30, 1)] if quick else [(100, 10), (300, 4)]:
        yield benchmark_timescales(n_states, 5_000, n_peer_samples)
    yield benchmark_mechanism(30 if quick else 316)
