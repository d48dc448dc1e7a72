"""Transition counts against deeptime."""

import numpy as np
from deeptime.markov import TransitionCountEstimator
from scipy import sparse

import distmarkov as dm
from benchmarks.harness import ResultRow, compare_with_peer, measure_best_time
from benchmarks.inputs import make_random_walk

LAG = 5


def has_equal_counts(actual, expected):
    return (actual.matrix != sparse.csr_array(expected)[actual.states][:, actual.states]).nnz == 0


def benchmark_counts(states, n_states):
    arrays = list(states.reshape(10, -1))
    ens, estimator = dm.from_arrays(arrays), TransitionCountEstimator(LAG, "sliding", sparse=n_states > 1000)
    return compare_with_peer(
        f"counts, {len(states):,} frames, {n_states:,} states",
        lambda: dm.count_transitions(ens, LAG),
        "deeptime",
        lambda: estimator.fit(arrays).fetch_model().count_matrix,
        has_equal_counts,
        10,
    )


def run_benchmarks(quick):
    n_frames = 10**5 if quick else 10**7
    for n_states in [100, 1000, 10**4, 10**6]:
        yield benchmark_counts(make_random_walk(n_frames, n_states), n_states)
    states = make_random_walk(n_frames, 100)
    single_run, short_runs = dm.from_arrays([states]), dm.from_arrays(list(states.reshape(-1, 100)))
    times = [
        measure_best_time(lambda ens=ens: dm.count_transitions(ens, LAG), 20)[0] for ens in (short_runs, single_run)
    ]
    ratio = times[0] / times[1]
    yield ResultRow("counts, 100,000 runs of 100 frames", f"**{ratio:.2f}x** the time of one run", "2x", ratio <= 2)
    with_gaps = dm.from_arrays([np.where(states % 10 == 0, -1, states)])
    ratio = measure_best_time(lambda: dm.count_transitions(with_gaps, LAG), 20)[0] / times[1]
    yield ResultRow("counts, 10% of states unassigned", f"**{ratio:.2f}x** the time without -1", "10x", ratio <= 10)
