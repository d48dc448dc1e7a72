"""Random initial labels, refined by a degree-corrected block model.

The model is P_ij = Q_ab d_j / D_b, for state i in block a and state j in block b. DBMR scores a state by its few
successor states, which on sparse counts it fits under any label. The block model scores a state by its predecessor
and successor blocks, whose statistics pool all states, so it can recover structure from a random partition.
"""

from functools import partial

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.latent.kernels import CsrArrays, add_block_flows, assign_blocks

MAX_BLOCKS = 256

_MAX_ITERATIONS = 20
_TOLERANCE = 1e-2  # relative change in the mutual information of consecutive blocks
_POLISHING_SWEEPS = 40
_PSEUDOCOUNT = 1e-3  # relative to the smallest count


def _compute_flows(forward: CsrArrays, labels: Array, n_blocks: int) -> Array:
    """Return the (n_blocks, n_blocks) counts between blocks, plus a pseudocount."""
    flows = np.zeros((n_blocks, n_blocks))
    add_block_flows(forward, labels, flows)
    return np.asarray(flows + _PSEUDOCOUNT * forward[2].min())


def _compute_log_ratios(flows: Array) -> Array:
    """Return the pointwise mutual information of consecutive blocks."""
    return np.asarray(np.log(flows * flows.sum() / np.outer(flows.sum(axis=1), flows.sum(axis=0))))


def _refine_labels(forward: CsrArrays, backward: CsrArrays, labels: Array, n_blocks: int) -> Array:
    """Reassign all states simultaneously to their most likely blocks, until the mutual information converges."""
    information = 0.0
    for _ in range(_MAX_ITERATIONS):
        flows = _compute_flows(forward, labels, n_blocks)
        log_ratios = _compute_log_ratios(flows)
        previous_information, information = information, float(np.vdot(flows, log_ratios))
        if abs(information - previous_information) <= _TOLERANCE * information:
            break
        labels = assign_blocks(forward, backward, np.vstack([log_ratios.T, log_ratios]) - log_ratios.max(), labels)
    return labels


def _compute_log_likelihood(forward: CsrArrays, labels: Array, n_blocks: int) -> float:
    """Return the log-likelihood of the block model, up to a constant."""
    flows = _compute_flows(forward, labels, n_blocks)
    return float(np.vdot(flows, _compute_log_ratios(flows)))


def merge_blocks(flows: Array, n_groups: int) -> Array:
    """Return the group of each block, by Ward's method on the square roots of the outgoing and incoming flows."""
    profiles, groups = np.hstack([flows, flows.T]), np.arange(len(flows), dtype=np.int32)
    weights = profiles.sum(axis=1)
    points = np.sqrt(profiles / weights[:, None])
    costs = np.maximum(2 - 2 * points @ points.T, 0) / np.add.outer(1 / weights, 1 / weights)
    np.fill_diagonal(costs, np.inf)
    for _ in range(len(flows) - n_groups):
        a, b = np.unravel_index(costs.argmin(), costs.shape)
        # The Lance-Williams update of the cost of merging with the new group.
        numerator = (weights + weights[a]) * costs[a] + (weights + weights[b]) * costs[b] - weights * costs[a, b]
        costs[a] = costs[:, a] = numerator / (weights + weights[a] + weights[b])
        costs[b] = costs[:, b] = np.inf
        weights[a] += weights[b]
        groups[groups == b] = a
    return np.asarray(np.unique(groups, return_inverse=True)[1], np.int32)


def fit_block_labels(matrix: sparse.csr_array, k: int, rng: np.random.Generator) -> Array:
    """Partition the states into `k` blocks. It fits ``2 * k`` blocks and merges them, to resolve small basins."""
    forward, backward = ((csr.indptr, csr.indices, csr.data) for csr in (matrix, matrix.T.tocsr()))
    labels = _refine_labels(forward, backward, rng.integers(2 * k, size=matrix.shape[0], dtype=np.int32), 2 * k)
    return _refine_labels(forward, backward, merge_blocks(_compute_flows(forward, labels, 2 * k), k)[labels], k)


def _polish_labels(
    forward: CsrArrays, backward: CsrArrays, labels: Array, n_blocks: int, rng: np.random.Generator
) -> Array:
    """Update a random half of the states in each sweep, since simultaneous updates oscillate short of the optimum."""
    for _ in range(_POLISHING_SWEEPS):
        log_ratios = _compute_log_ratios(_compute_flows(forward, labels, n_blocks))
        updated = assign_blocks(forward, backward, np.vstack([log_ratios.T, log_ratios]) - log_ratios.max(), labels)
        labels = np.where(rng.random(len(labels)) < 0.5, updated, labels)
    return labels


def fit_best_block_labels(matrix: sparse.csr_array, labels: Array, k: int, n_starts: int, seed: int) -> Array:
    """Return the partition that is most likely under the block model, from `labels` and `n_starts` random starts."""
    forward, backward = ((csr.indptr, csr.indices, csr.data) for csr in (matrix, matrix.T.tocsr()))
    rng, score_labels = np.random.default_rng([seed, k]), partial(_compute_log_likelihood, forward, n_blocks=k)
    starts = [labels.astype(np.int32), *(fit_block_labels(matrix, k, rng) for _ in range(n_starts))]
    best_starts = sorted(starts, key=score_labels)[-1 - n_starts // 4 :]
    return max((_polish_labels(forward, backward, start, k, rng) for start in best_starts), key=score_labels)
