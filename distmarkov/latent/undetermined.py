"""Intervals for the weights that the counts do not determine, since transitions were seen in one direction or none.

Every resample lacks the same transitions, so the bootstrap alone gives such a weight an interval of zero width.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from distmarkov.arrays import Array
from distmarkov.latent.measure import DISCONNECTED, RECURRENT, TRANSIENT, StateConnectivity
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.estimation.intervals import Interval
from distmarkov.markov.linalg.connectivity import restrict_matrix
from distmarkov.markov.validation.bootstrap import Bootstrap, convert_to_free_energies

_TAIL_PROBABILITY = 0.025


def compute_weight_limits(matrix: sparse.csr_array, lag: int, connectivity: StateConnectivity, measure: Array) -> Array:
    """Return an upper confidence limit for the weight of each undetermined state, and 0 for the other states.

    The limit is 1 for a trap, and for a disconnected state of `measure` 0. A connected group of transient states was
    left a times and never entered. Given a transitions between it and the main set, the probability that one is an
    entry is at most p = 1 - 0.025^(1/a), so the odds of its weight are at most p / (1 - p) times those of its counts.
    """
    roles, row_sums = connectivity.roles, matrix.sum(axis=1)
    limits = ((connectivity.trap_indices >= 0) | ((roles == DISCONNECTED) & (measure == 0) & (row_sums > 0))) * 1.0
    if len(indices := np.flatnonzero(roles == TRANSIENT)):
        groups = connected_components(restrict_matrix(matrix, indices), connection="weak")[1]
        n_exits = np.bincount(groups, (matrix @ (roles == RECURRENT))[indices]) / (lag * connectivity.count_unit)
        weights = np.bincount(groups, row_sums[indices]) * (_TAIL_PROBABILITY ** (-1 / np.maximum(n_exits, 1)) - 1)
        limits[indices] = (weights / np.maximum(weights + row_sums[roles == RECURRENT].sum(), 1e-300))[groups]
    return np.asarray(limits)


def widen_interval(interval: Interval, limits: Array, transient_limit: float) -> Interval:
    """Add `limits` to the upper bounds, and reduce the lower bounds by the fraction `transient_limit`."""
    lower, upper = interval.lower * (1 - transient_limit), np.minimum(interval.upper + limits, 1.0)
    return Interval(interval.estimate, lower, upper)


def widen_set_intervals(
    result: Bootstrap, counts: Counts, connectivity: StateConnectivity, measure: Array
) -> Bootstrap:
    """Widen the population of each set by the mean limit of its frames, and its free energy accordingly."""
    limits = compute_weight_limits(counts.matrix, counts.lag, connectivity, measure)
    if not (result.sets and limits.any()):
        return result
    members = [np.searchsorted(counts.states, labels) for labels in result.sets]
    set_limits = [limits[indices] @ counts.visits[indices] / (counts.visits[indices].sum() or 1) for indices in members]
    transient_limit = limits[connectivity.roles == TRANSIENT].max(initial=0)
    populations = widen_interval(result.set_populations, np.array(set_limits), transient_limit)
    return replace(result, set_populations=populations, set_free_energies=convert_to_free_energies(populations))
