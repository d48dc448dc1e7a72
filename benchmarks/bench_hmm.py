"""Whole fits of hidden Markov models, from the labels to the converged model."""

import numpy as np
from deeptime.markov.hmm import MaximumLikelihoodHMM
from deeptime.markov.hmm.init.discrete import metastable_from_data

import distmarkov as dm
from benchmarks.harness import compare_with_peer

MATRIX = np.array([[0.997, 0.003, 0.0], [0.002, 0.993, 0.005], [0.0, 0.008, 0.992]])
TOLERANCE = 1e-2


def sample_labels(n_frames, n_runs):
    """Observe three hidden states as Gaussians 2.5 deviations apart, in 50 bins."""
    rng = np.random.default_rng(0)
    hidden = dm.systems.sample_chains(MATRIX, n_frames // n_runs, n_runs, rng)
    return list(np.digitize(2.5 * hidden + rng.normal(size=hidden.shape), np.linspace(-2.5, 7.5, 49)).astype(np.int32))


def fit_peer_hmm(runs):
    start = metastable_from_data(runs, n_hidden_states=3, lagtime=1)
    return MaximumLikelihoodHMM(start, lagtime=1, accuracy=TOLERANCE).fit(runs).fetch_model()


def has_equal_likelihood(actual, expected):
    """Compare to one unit, which is far more than the tolerance but statistically insignificant."""
    return abs(actual.log_likelihood - expected.likelihood) < 1


def benchmark_fit(n_frames, n_runs):
    runs = sample_labels(n_frames, n_runs)
    states = dm.from_arrays(runs)
    return compare_with_peer(
        f"HMM with its jackknife, 3 hidden states, {n_runs:,} x {n_frames // n_runs:,} frames",
        lambda: dm.fit_hmm(states, 1, 3, tolerance=TOLERANCE),
        "deeptime",
        lambda: fit_peer_hmm(runs),
        has_equal_likelihood,
        5,
    )


def run_benchmarks(quick):
    n_frames = 10**5 if quick else 10**7
    for n_runs in (n_frames // 1_000, 1):
        yield benchmark_fit(n_frames, n_runs)
