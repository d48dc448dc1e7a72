"""Transition probabilities between sets: predicted by a chain, from refitted MSMs, or from row-normalised counts."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.engine.schedulers import limit_blas_threads
from distmarkov.markov.analysis.labels import locate_labels
from distmarkov.markov.analysis.observables import propagate_observable
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.estimation.resampling import Resampler, estimate_chain, run_resamples
from distmarkov.markov.linalg.connectivity import compute_entry_rows
from distmarkov.markov.linalg.transitions import Transitions
from distmarkov.markov.protocols import AnalyzableModel, RefittableModel

_BATCH_ELEMENTS = 2**17  # array elements per batch of rows, so that a batch fits in the CPU cache


def predict_set_transitions(
    start_weights: Array, memberships: Array, steps: list[int], active_indices: Array, chain: Transitions
) -> Array:
    """Predict the probabilities after each of `steps`, as a flattened array of shape (len(steps), n_sets, n_sets).

    Each column of `start_weights` is renormalised on `active_indices`, the states of `chain`.
    """
    totals = start_weights[active_indices].sum(axis=0)
    start_distributions = start_weights[active_indices] / np.where(totals > 0, totals, np.nan)
    return propagate_observable(chain, start_distributions.T.dot, memberships[active_indices], steps).ravel()


def _predict_at_lags(
    start_weights: Sequence[Array], memberships: Array, steps: list[int], active_indices: Array, chain: Transitions
) -> Array:
    """Predict like `predict_set_transitions`, from separate `start_weights` for each of `steps`."""
    n_sets, rows = memberships.shape[1], np.arange(len(steps))
    predictions = predict_set_transitions(np.hstack(start_weights), memberships, steps, active_indices, chain)
    return predictions.reshape(len(steps), len(steps), n_sets, n_sets)[rows, rows].ravel()


def propagate_sets(
    model: RefittableModel, start_weights: Sequence[Array], memberships: Array, counts: Sequence[Counts], weights: Array
) -> Array:
    """Predict at the lag of each of `counts`, then for each resample: shape (1 + n_samples, n_lags, n_sets, n_sets).

    `memberships`, and the `start_weights` of each lag, have a row for each of ``model.states`` and a column per set.
    """
    statistic = partial(_predict_at_lags, start_weights, memberships, [item.lag // model.lag for item in counts])
    predictions = statistic(model.recurrent_indices, model.recurrent_transitions)
    if len(weights):
        predictions = np.vstack([predictions, model.refit_resamples(model.counts, weights, 0, statistic).statistics])
    return predictions.reshape(-1, len(counts), memberships.shape[1], memberships.shape[1])


def reindex_rows(values: Array, states: Array, new_states: Array) -> Array:
    """Convert `values` from rows over `states` to rows over `new_states`, with zeros for absent labels."""
    indices, is_present = locate_labels(states, new_states)
    return np.asarray(values[indices] * is_present[:, None])


def refit_set_transitions(
    model: RefittableModel, memberships: Array, counts_by_lag: Sequence[Counts], weights: Sequence[Array]
) -> list[Array]:
    """Compute one step of an MSM at each lag, then of its resamples, with shape (1 + n_samples, n_sets, n_sets)."""
    start_weights, estimates, jobs = memberships * model.stationary_distribution[:, None], [], {}
    for row, counts in enumerate(counts_by_lag):
        with limit_blas_threads():
            active_indices, chain = estimate_chain(counts.matrix, model.is_reversible)
        reindex = partial(reindex_rows, states=model.states, new_states=counts.states[active_indices])
        statistic = partial(predict_set_transitions, reindex(start_weights), reindex(memberships), [1])
        estimates.append(statistic(np.arange(len(active_indices)), chain))
        if len(active_indices) and len(weights[row]):
            jobs[row] = Resampler.from_counts(counts, active_indices, model.is_reversible), weights[row], statistic
    for row, (_, samples) in zip(jobs, run_resamples(list(jobs.values()), 0, "Chapman-Kolmogorov test"), strict=True):
        estimates[row] = np.vstack([estimates[row], samples])
    return [samples.reshape(-1, memberships.shape[1], memberships.shape[1]) for samples in estimates]


def pool_set_transitions(states: Array, memberships: Array, counts: Counts, weights: Array) -> Array:
    """Compute the fraction of each set's counts that end in each set, with shape (1 + n_samples, n_sets, n_sets).

    `memberships` has a row for each of `states`. Unlike `count_set_transitions`, each label has its weight in the data.
    """
    memberships, n_sets = reindex_rows(memberships, states, counts.states), memberships.shape[1]
    rows, by_fold = compute_entry_rows(counts.matrix), counts.by_fold.T.astype(np.float64)
    targets = np.column_stack([memberships, np.ones(len(memberships))])[counts.matrix.indices]
    fold_totals = np.stack([by_fold @ (memberships[rows, index, None] * targets) for index in range(n_sets)], axis=1)
    totals = np.tensordot(np.vstack([np.ones(counts.n_folds), weights]), fold_totals, 1)
    return np.asarray(totals[..., :-1] / np.where(totals[..., -1:] > 0, totals[..., -1:], np.nan))


def count_set_transitions(model: AnalyzableModel, memberships: Array, counts: Counts, weights: Array) -> Array:
    """Compute one step of P_ij = C_ij / c_i, then of its resamples, with shape (1 + n_samples, n_sets, n_sets).

    Only counts between the recurrent states of `model` are used, and they need not be connected. Each start
    distribution is renormalised on the states that have such counts.
    """
    pi, n_sets = model.stationary_distribution[:, None], memberships.shape[1]
    n_states, n_folds, indptr = len(counts.states), counts.n_folds, counts.matrix.indptr
    start_weights = reindex_rows(memberships * pi, model.states, counts.states)
    # The last column sums the counts into all recurrent states, which normalises the other columns.
    targets = reindex_rows(np.column_stack([memberships, np.ones(len(pi))]) * (pi > 0), model.states, counts.states)
    weights = np.vstack([np.ones(n_folds), weights])
    totals = np.zeros((n_sets, len(weights), n_sets + 1))
    batch_size = max(1, _BATCH_ELEMENTS // (max(weights.shape) * (n_sets + 1)))
    with limit_blas_threads():
        for start in range(0, n_states, batch_size):
            rows = counts.matrix[start : start + batch_size]
            entries = counts.by_fold[indptr[start] : indptr[start] + rows.nnz].tocoo()
            coordinates = compute_entry_rows(rows)[entries.row] * n_folds + entries.col, rows.indices[entries.row]
            by_fold = sparse.coo_array((entries.data, coordinates), (rows.shape[0] * n_folds, n_states)) @ targets
            probabilities = weights @ by_fold.reshape(-1, n_folds, n_sets + 1)
            probabilities /= np.maximum(probabilities[..., -1:], np.finfo(float).tiny)
            totals += np.tensordot(start_weights[start : start + batch_size], probabilities, (0, 0))
    totals = totals.swapaxes(0, 1)
    return np.ascontiguousarray(totals[..., :-1] / np.where(totals[..., -1:] > 0, totals[..., -1:], np.nan))
