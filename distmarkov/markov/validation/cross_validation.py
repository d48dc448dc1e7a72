"""The held-out VAMP-2 score of a discretisation."""

from functools import partial

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.engine.schedulers import limit_blas_threads
from distmarkov.errors import require_count
from distmarkov.markov.counting.counts import Counts, convert_to_counts
from distmarkov.markov.linalg.linear_systems import divide_or_zero
from distmarkov.markov.linalg.spectra import compute_deflated_svd
from distmarkov.projection.cross_validation import (
    CrossValidation,
    assign_fold_splits,
    compute_vamp2_score,
    score_splits,
)


def _compute_covariance(counts: sparse.csr_array, left: Array, right: Array) -> Array:
    """Compute the covariance of the functions `left`, of each pair's first state, and `right`, of its second."""
    total = counts.sum()
    mean_term = np.outer(counts.sum(axis=1) @ left, counts.sum(axis=0) @ right) / total
    return np.asarray((left.T @ (counts @ right) - mean_term) / total)


def _score_split(k: int, training_splits: list[sparse.csr_array], held_out: sparse.csr_array) -> tuple[float, float]:
    """Return the training score and the held-out score of the `k` slowest processes of `training_splits`."""
    training = sum(training_splits[1:], training_splits[0])
    training = training / training.sum()
    row_norms, column_norms = (np.sqrt(training.sum(axis=axis)) for axis in (1, 0))
    # A state without training counts gets the mean, 0, of every function.
    row_scaling, column_scaling = (sparse.diags_array(divide_or_zero(1, norms)) for norms in (row_norms, column_norms))
    left, values, right = compute_deflated_svd(row_scaling @ training @ column_scaling, row_norms, column_norms, k)
    if not len(values):
        return 0.0, 0.0
    u, v = row_scaling @ left, column_scaling @ right
    row_sums, column_sums = (sparse.diags_array(held_out.sum(axis=axis)) for axis in (1, 0))
    c00, ctt = _compute_covariance(row_sums, u, u), _compute_covariance(column_sums, v, v)
    return float(values @ values), compute_vamp2_score(c00, _compute_covariance(held_out, u, v), ctt)


def cross_validate(counts: Counts, k: int = 5, *, n_splits: int = 5) -> CrossValidation:
    """Score a discretisation by the cross-validated VAMP-2 score of its slowest processes.

    For each split of the folds, the processes are estimated without that split and scored on it. The score increases
    with the number of states until the model overfits, and then decreases.

    Parameters
    ----------
    counts : Counts
        The result of `count_transitions`.
    k : int, default 5
        The number of processes.
    n_splits : int, default 5
        The number of splits.

    Returns
    -------
    CrossValidation
        The held-out and the training score of each split, without the 1 of the constant function.

    References
    ----------
    .. [1] Wu and Noé, "Variational approach for learning Markov processes from time series data",
       J. Nonlinear Sci. 30, 23 (2020).

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> flips = np.random.default_rng(0).random(100_000) < 0.1
    >>> round(cross_validate(dm.count_transitions(dm.from_arrays([np.cumsum(flips) % 2]), 1)).mean, 1)
    0.6
    """
    counts, k = convert_to_counts(counts), require_count("k", k)
    fold_splits = assign_fold_splits(counts.n_folds, n_splits)
    splits = [counts.reweight_folds((fold_splits == index).astype(np.float64)) for index in np.unique(fold_splits)]
    with limit_blas_threads():
        nonempty_splits = [matrix for matrix in splits if matrix.nnz]
        return score_splits(nonempty_splits, partial(_score_split, k), k, counts.lag, counts.dt)
