"""Connectivity and bootstrap of expected counts, which are never exactly 0 even where there is no transition."""

from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.markov import Counts
from distmarkov.markov.estimation.intervals import (
    ChainStatistic,
    Resamples,
    compute_interval_scale,
    compute_percentile_interval,
)
from distmarkov.markov.estimation.resampling import Resampler, run_resamples
from distmarkov.markov.linalg.transitions import SparseTransitions, Transitions


def find_visited_states(counts: Array, min_count: float) -> Array:
    """Return the mask (..., m) of the states that start or end at least `min_count` of the `counts` (..., m, m)."""
    return np.asarray(np.maximum(counts.sum(axis=-1), counts.sum(axis=-2)) >= min_count)


def find_unreachable_pairs(counts: Array, min_count: float) -> Array:
    """Return the mask (..., m, m) of the pairs of visited states with no path of entries of at least `min_count`."""
    is_reachable = (counts >= min_count) | np.eye(counts.shape[-1], dtype=bool)
    for _ in range(counts.shape[-1].bit_length()):
        is_reachable = is_reachable @ is_reachable
    is_visited = find_visited_states(counts, min_count)
    return np.asarray(~is_reachable & is_visited[..., :, None] & is_visited[..., None, :])


def _evaluate_chain(is_visited: Array, statistic: ChainStatistic, active_indices: Array, chain: Transitions) -> Array:
    """Return the populations of all states, followed by `statistic`, for a `chain` within the visited states."""
    populations, indices = np.zeros(len(is_visited)), np.flatnonzero(is_visited)[active_indices]
    populations[indices] = chain.stationary
    return np.append(populations, statistic(indices, chain))


def resample_hidden_chain(
    counts: Counts, chain: SparseTransitions, min_count: float, weights: Array, k: int, statistic: ChainStatistic
) -> Resamples:
    """Refit `chain` on each resample's main connected set. It is NaN for one state, or for disconnected `counts`."""
    n_hidden = len(counts.states)
    matrices = (counts.by_fold @ weights.T).T.reshape(-1, n_hidden, n_hidden)
    is_visited, is_unreachable = find_visited_states(matrices, min_count), find_unreachable_pairs(matrices, min_count)
    is_connected = ~(is_unreachable | is_unreachable.mT) & is_visited[:, None, :] & is_visited[:, :, None]
    component_counts = np.where(is_connected.sum(axis=2) > 1, np.matvec(is_connected, matrices.sum(axis=2)), 0)
    is_visited = is_connected[np.arange(len(weights)), component_counts.argmax(axis=1)]
    is_determined = (is_visited.sum(axis=1) > 1) & ~find_unreachable_pairs(counts.matrix.toarray(), min_count).any()
    jobs, groups = [], []
    for mask in np.unique(is_visited[is_determined], axis=0):
        groups.append(is_determined & np.all(is_visited == mask, axis=1))
        resampler = Resampler.from_counts(counts, np.flatnonzero(mask), chain.reversible)
        jobs.append((resampler, weights[groups[-1]], partial(_evaluate_chain, mask, statistic)))
    n_values = n_hidden + len(statistic(np.arange(n_hidden), chain))
    moduli, samples = np.full((len(weights), k), np.nan), np.full((len(weights), n_values), np.nan)
    for group, results in zip(groups, run_resamples(jobs, k, "bootstrap"), strict=True):
        moduli[group], samples[group] = results
    scale = compute_interval_scale(counts)
    populations = compute_percentile_interval(chain.stationary, samples[:, :n_hidden], scale, probability=True)
    return Resamples(moduli, samples[:, n_hidden:], populations)
