"""The stationary distribution of the full chain, as a baseline for the invariant measure of a latent model.

If trajectories start away from equilibrium, the measure depends on a few transitions between basins. The held-out
likelihood is insensitive to those, so a K that predicts well can still have a biased measure. The full chain has no
such bias.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.errors import TooLargeError
from distmarkov.latent.measure import RECURRENT, StateConnectivity, compute_count_unit
from distmarkov.latent.multistart import is_large
from distmarkov.latent.self_transitions import shrink_fractions, split_diagonal
from distmarkov.markov.estimation.maximum_likelihood import estimate_transition_matrix
from distmarkov.markov.linalg.connectivity import restrict_matrix

# In total variation. On planted chains a redundant latent state changes the measure less, and a missing basin more.
MEASURE_TOLERANCE = 0.05

_MAX_SAMPLING_ERROR = 0.15  # above this, a K that agrees with the full chain has only fitted the same noise
_MIN_COVERAGE = 0.9  # fraction of the counts outside traps; a smaller connected set is a biased sample of the states


def compute_total_variation(first: Array, second: Array) -> float:
    """Return the total variation distance between two distributions of shape (n_states,)."""
    return float(np.abs(first - second).sum() / 2)


@dataclass(frozen=True, eq=False)
class FullChainBaseline:
    """Hold the non-reversible maximum-likelihood estimate on the main connected set.

    Attributes
    ----------
    active_indices : ndarray of shape (n_active,)
        The indices of the states in the main connected set.
    stationary_distribution : ndarray of shape (n_active,)
        The stationary distribution pi on those states.
    sampling_error : float
        The probability that depends on a single transition from each state: the sum of pi_i / (c_i + 1).
    """

    active_indices: Array
    stationary_distribution: Array
    sampling_error: float

    def compute_distance(self, measure: Array) -> float:
        """Return the total variation distance to `measure`, renormalised on the active states."""
        restricted = measure[self.active_indices]
        return compute_total_variation(restricted / (restricted.sum() or 1.0), self.stationary_distribution)

    def agrees_with(self, measure: Array) -> bool:
        """Test whether the distance to `measure` is within the tolerance plus the sampling error."""
        return self.compute_distance(measure) <= MEASURE_TOLERANCE + self.sampling_error


def fit_baseline(matrix: sparse.csr_array, connectivity: StateConnectivity) -> FullChainBaseline | None:
    """Fit the full chain, or return None if it covers too few of the counts, is too noisy or is too expensive."""
    row_sums, is_recurrent = matrix.sum(axis=1), connectivity.roles == RECURRENT
    if is_large(matrix) or row_sums[is_recurrent].sum() < _MIN_COVERAGE * row_sums[connectivity.trap_indices < 0].sum():
        return None
    try:
        active_indices, estimate = estimate_transition_matrix(matrix, reversible=False)
    except TooLargeError:
        return None
    error = float(estimate.stationary @ (1 / (row_sums[active_indices] + 1)))
    return FullChainBaseline(active_indices, estimate.stationary, error) if error <= _MAX_SAMPLING_ERROR else None


def shrink_dwell_times(baseline: FullChainBaseline | None, matrix: sparse.csr_array) -> FullChainBaseline | None:
    """Return the baseline for a model with self-transitions, or None if it is too noisy.

    That model removes the noise of the dwell times, which must not count as a bias, so they are shrunk here too. Only
    the exits of a state are then independent observations.
    """
    if baseline is None or len(baseline.active_indices) == 1:
        return baseline
    off_diagonal, diagonal = split_diagonal(restrict_matrix(matrix, baseline.active_indices))
    stays, exits = (values / compute_count_unit(matrix) for values in (diagonal, off_diagonal.sum(axis=1)))
    shrunk = shrink_fractions(stays, exits, np.full(len(stays), stays.sum() / (stays + exits).sum()))
    weights = baseline.stationary_distribution * exits / (stays + exits) / np.maximum(1 - shrunk, 1e-15)
    weights /= weights.sum()
    error = float(weights @ (1 / (exits + 1)))
    return FullChainBaseline(baseline.active_indices, weights, error) if error <= _MAX_SAMPLING_ERROR else None
