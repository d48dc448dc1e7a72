"""Split-and-merge refinement of the best DBMR start.

DBMR compares a row with emissions that include the row itself, so with few states per latent state almost every
partition is a fixed point. Here a row moves if the exact likelihood increases (Hartigan's rule). A round then splits
every latent state in two, and merges the pairs that lose the least likelihood until K remain.
"""

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from distmarkov.arrays import Array
from distmarkov.latent import kernels

_MAX_ROUNDS = 3
_MAX_SWEEPS = 6
_COST_BUDGET = 2**24  # the maximum of the number of rounds, times K, times (non-zeros + K * n_states)
# On sparser counts a higher likelihood fits noise, and the measure and the timescales get worse.
_MAX_SINGLETON_STATES = 0.05  # the fraction of the states that have one incoming count
_MAX_SINGLETON_COUNTS = 0.5  # the fraction of the counts whose pair of states occurs once


def count_rounds(matrix: sparse.csr_array, k: int) -> int:
    """Return the number of rounds within the budget, or 0 if `matrix` is too sparse or `k` leaves no choice."""
    min_count = matrix.data.min()
    singleton_counts = min_count * np.count_nonzero(matrix.data == min_count) / matrix.data.sum()
    if np.mean(matrix.sum(axis=0) == min_count) > _MAX_SINGLETON_STATES or singleton_counts > _MAX_SINGLETON_COUNTS:
        return 0
    cost = k * (matrix.nnz + k * matrix.shape[0])
    return int(min(_MAX_ROUNDS, _COST_BUDGET // cost)) if 1 < k < np.count_nonzero(np.diff(matrix.indptr)) else 0


def move_rows(matrix: sparse.csr_array, labels: Array, k: int) -> tuple[Array, Array, float]:
    """Apply Hartigan's rule, and return the labels, the (n_states, k) emission counts and the log-likelihood."""
    labels, emission_counts = labels.astype(np.int32), np.ascontiguousarray(matrix.T @ np.eye(k)[labels])
    kernels.move_rows(matrix.indptr, matrix.indices, matrix.data, labels, emission_counts, _MAX_SWEEPS)
    emission_counts = matrix.T @ np.eye(k)[labels]  # the kernel's running sums have rounding errors
    return labels, emission_counts, float(_compute_log_likelihoods(emission_counts.T).sum())


def _compute_log_likelihoods(counts: Array) -> Array:
    """Return the maximum log-likelihood of each row of `counts`."""
    totals = counts.sum(axis=1)
    return np.asarray(xlogy(counts, counts).sum(axis=1) - xlogy(totals, totals))


def merge_latent_states(emission_counts: Array, k: int) -> Array:
    """Return the group of each latent state, after greedily merging the pairs of least loss until `k` remain."""
    counts, groups = emission_counts.T.copy(), np.arange(emission_counts.shape[1])

    def compute_losses(a: int, others: Array) -> Array:
        # Only the targets of `a` contribute, apart from the totals.
        targets, totals = np.flatnonzero(counts[a]), counts.sum(axis=1)
        own, other = counts[a, targets], counts[np.ix_(others, targets)]
        changes = (xlogy(own, own) + xlogy(other, other) - xlogy(own + other, own + other)).sum(axis=1)
        return np.asarray(
            changes - _compute_log_likelihoods(np.stack(np.broadcast_arrays(totals[a], totals[others]), 1))
        )

    losses = np.full((len(groups), len(groups)), np.inf)
    for a in groups[1:]:
        losses[a, :a] = losses[:a, a] = compute_losses(a, groups[:a])
    for _ in range(len(groups) - k):
        a, b = divmod(int(losses.argmin()), len(groups))
        counts[a] += counts[b]
        groups[groups == b], losses[b], losses[:, b] = a, np.inf, np.inf
        others = np.setdiff1d(groups, a)
        losses[a, others] = losses[others, a] = compute_losses(a, others)
    return np.asarray(np.unique(groups, return_inverse=True)[1])


def refine_labels(matrix: sparse.csr_array, labels: Array, k: int, seed: int) -> Array:
    """Return labels that are at least as likely as `labels`. The rounds end early if one reproduces its input."""
    rng, (labels, _, log_likelihood) = np.random.default_rng([seed, k]), move_rows(matrix, labels, k)
    for _ in range(count_rounds(matrix, k)):
        halves, emission_counts, _ = move_rows(matrix, 2 * labels + rng.integers(2, size=len(labels)), 2 * k)
        new_labels, _, new_log_likelihood = move_rows(matrix, merge_latent_states(emission_counts, k)[halves], k)
        if np.isclose(new_log_likelihood, log_likelihood, rtol=1e-11, atol=0):
            break
        if new_log_likelihood > log_likelihood:
            labels, log_likelihood = new_labels, new_log_likelihood
    return labels
