"""Probabilistic latent semantic analysis (PLSA): each state has a distribution over the latent states.

With W = C / (Gamma Lambda) on the non-zeros, Gamma <- Gamma * (W Lambda^T) and Lambda <- Lambda * (Gamma^T W), both
from the old values and with rows normalised. This is expectation-maximisation, so the likelihood cannot decrease.
"""

from collections.abc import Generator

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.latent import kernels
from distmarkov.latent.factors import Factors, Sweep, Update, compute_pseudocounts, compute_reciprocal, sum_columns

_SMOOTHING_FRACTION = 0.05


def update_rows(rows: sparse.csr_array, memberships: Array, emissions: tuple[Array, Array]) -> Update:
    """Apply one EM step to `rows`. `emissions` holds the emission counts and the reciprocals of their column sums."""
    outputs = np.empty(memberships.shape), np.empty(len(memberships)), np.zeros(emissions[0].shape)
    kernels.accumulate_posteriors(rows.indptr, rows.indices, rows.data, *emissions, memberships, *outputs)
    return Update(*outputs)


def smooth_factors(factors: Factors) -> Factors:
    """Convert DBMR factors to strictly positive initial factors, since a multiplicative update preserves zeros."""
    memberships = (1 - _SMOOTHING_FRACTION) * factors.memberships + _SMOOTHING_FRACTION / factors.n_latent
    pseudocounts = compute_pseudocounts(factors.emission_counts, _SMOOTHING_FRACTION)
    return Factors(memberships, (1 - _SMOOTHING_FRACTION) * factors.emission_counts + pseudocounts)


def iterate_factors(matrix: sparse.csr_array, sweep: Sweep, factors: Factors, tolerance: float) -> Generator[Factors]:
    """Yield the initial factors and those after each step, until the gain per count is at most `tolerance`."""
    history, min_gain, converged = factors.history[:-1], tolerance * matrix.data.sum(), False
    while not converged:
        # A step returns the log-likelihood of its input factors.
        update = sweep(
            update_rows,
            factors.assignment,
            (factors.emission_counts, compute_reciprocal(sum_columns(factors.emission_counts))),
        )
        history = (*history, float(update.log_likelihoods.sum()))
        converged = len(history) > 1 and bool(history[-1] - history[-2] <= min_gain)
        yield Factors(factors.assignment, factors.emission_counts, history, converged)
        factors = Factors(update.assignment, update.emission_counts)
