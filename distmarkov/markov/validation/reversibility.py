"""A test of detailed balance on held-out counts."""

import numpy as np
from scipy import special

from distmarkov.arrays import Array
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.estimation.intervals import MIN_FOLDS
from distmarkov.markov.estimation.resampling import estimate_chain
from distmarkov.markov.linalg.connectivity import compute_entry_rows

_FALSE_POSITIVE_RATE = 1e-3
# The non-reversible estimate is mixed with this much of the reversible one, or an unseen transition would decide alone.
_SMOOTHING = 0.1


def _predict_entries(counts: Counts, fold_weights: Array, reversible: bool) -> Array:
    """Return the probability of each stored entry of `counts` under a model of the weighted folds."""
    active_indices, chain = estimate_chain(counts.reweight_folds(fold_weights), reversible)
    positions = np.full(len(counts.states), -1)
    positions[active_indices] = np.arange(len(active_indices))
    rows, columns = positions[compute_entry_rows(counts.matrix)], positions[counts.matrix.indices]
    probabilities, is_active = np.zeros(len(rows)), (rows >= 0) & (columns >= 0)
    if is_active.any():
        probabilities[is_active] = chain.matrix[rows[is_active], columns[is_active]]
    return probabilities


def is_driven(counts: Counts) -> bool:
    """Return whether the non-reversible estimator predicts held-out folds significantly better than the reversible."""
    if counts.n_folds < MIN_FOLDS:
        return False
    gains, is_odd = np.zeros(counts.n_folds), np.arange(counts.n_folds) % 2 == 1
    for is_held_out in (is_odd, ~is_odd):
        reversible, general = (_predict_entries(counts, 1.0 * ~is_held_out, option) for option in (True, False))
        ratios = np.divide(general, reversible, out=np.ones(len(general)), where=reversible > 0)
        gains[is_held_out] = (counts.by_fold.T @ np.log(_SMOOTHING + (1 - _SMOOTHING) * ratios))[is_held_out]
    threshold = special.stdtrit(len(gains) - 1, 1 - _FALSE_POSITIVE_RATE) * gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > max(threshold, counts.lag / len(gains)))  # and by at least one nat in all
