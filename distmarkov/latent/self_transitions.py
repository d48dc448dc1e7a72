"""The self-transition term of P = diag(s) + diag(1 - s) Gamma Lambda.

Gamma is fitted to the off-diagonal counts. A diagonal count is either a stay, or a *jump* by Gamma Lambda that returns
to its source. With M = Gamma Lambda, state i has M_ii / (1 - M_ii) such jumps per off-diagonal count, which determines
Lambda and the number of stays. The measure is proportional to 1 / (1 - s), which a few visits do not determine, so s is
the posterior mean under a beta prior that is estimated from all states.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import betaln

from distmarkov.arrays import Array
from distmarkov.latent.factors import Factors, compute_reciprocal, sum_columns
from distmarkov.markov.linalg.connectivity import compute_entry_rows

_MAX_ITERATIONS = 50
_TOLERANCE = 1e-6  # the change in the returning jumps, relative to the off-diagonal counts
_CONCENTRATIONS = 4.0 ** np.arange(9)  # the candidate weights of the prior, in counts
_MAX_PRIOR_STATES = 10_000  # a regular subsample of this size determines that weight


def split_diagonal(matrix: sparse.csr_array) -> tuple[sparse.csr_array, Array]:
    """Return the off-diagonal counts and the diagonal.

    If the off-diagonal counts have no cycle, they define no measure. `matrix` is then returned with a zero diagonal
    vector, so that s is 0.
    """
    off_diagonal, n_states = matrix.copy(), matrix.shape[0]
    off_diagonal.data[matrix.indices == compute_entry_rows(matrix)] = 0
    off_diagonal.eliminate_zeros()
    is_acyclic = connected_components(off_diagonal, connection="strong")[0] == n_states
    return (matrix, np.zeros(n_states)) if is_acyclic else (off_diagonal, matrix.diagonal())


def shrink_fractions(stays: Array, jumps: Array, prior_means: Array) -> Array:
    """Return the posterior mean of each stay probability, under the most likely beta prior with `prior_means`."""
    prior_means, stride = np.clip(prior_means, 1e-12, 1 - 1e-12), -(-len(stays) // _MAX_PRIOR_STATES)
    alpha, beta = (_CONCENTRATIONS[:, None] * means[::stride] for means in (prior_means, 1 - prior_means))
    log_evidence = (betaln(stays[::stride] + alpha, jumps[::stride] + beta) - betaln(alpha, beta)).sum(axis=1)
    concentration = _CONCENTRATIONS[log_evidence.argmax()]
    return np.asarray((stays + concentration * prior_means) / (stays + jumps + concentration))


def add_self_transitions(factors: Factors, off_diagonal: sparse.csr_array, diagonal: Array) -> Factors:
    """Complete `factors` of the `off_diagonal` counts with s, and with the jumps that return to their source."""
    exits, memberships, totals = off_diagonal.sum(axis=1), factors.memberships, sum_columns(factors.emission_counts)
    # Only a state with exits has returning jumps, and under DBMR they belong to one latent state.
    rows, columns = np.nonzero(memberships * (np.minimum(exits, diagonal) > 0)[:, None])
    weights, entry_counts, returns = memberships[rows, columns], factors.emission_counts[rows, columns], 0.0 * rows
    for _ in range(_MAX_ITERATIONS):
        joint = weights * (entry_counts + returns)
        joint *= compute_reciprocal(totals + np.bincount(columns, returns, len(totals)))[columns]
        probabilities = np.bincount(rows, joint, len(exits))
        state_returns = np.minimum(diagonal, exits * probabilities / np.maximum(1 - probabilities, 1e-12))
        previous, returns = returns, joint * (state_returns * compute_reciprocal(probabilities))[rows]
        if np.abs(returns - previous).sum() <= _TOLERANCE * exits.sum():
            break
    emission_counts = factors.emission_counts.copy()
    emission_counts[rows, columns] += returns
    count_unit = min(1.0, float(off_diagonal.data.min()))
    stays, jumps = (diagonal - state_returns) / count_unit, (exits + state_returns) / count_unit
    pooled_means = np.full(factors.n_latent, stays.sum() / (stays + jumps).sum())
    latent_means = shrink_fractions(stays @ memberships, jumps @ memberships, pooled_means)
    self_transitions = shrink_fractions(stays, jumps, memberships @ latent_means)
    return replace(factors, emission_counts=emission_counts, self_transitions=np.minimum(self_transitions, 1 - 1e-15))
