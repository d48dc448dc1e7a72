"""Direct Bayesian model reduction (DBMR): each state belongs to exactly one latent state.

An iteration sets Lambda_kj proportional to sum_i Gamma_ik C_ij, then assigns row i to the k that maximises
sum_j C_ij log Lambda_kj. Neither half can decrease the likelihood.
"""

from collections.abc import Generator
from dataclasses import replace

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.latent import kernels
from distmarkov.latent.factors import Factors, Sweep, Update, compute_pseudocounts, sum_columns
from distmarkov.markov.linalg.connectivity import compute_entry_rows

_MAX_SMOOTHED_ITERATIONS = 8
_SMOOTHING_FRACTION = 0.05


def update_rows(rows: sparse.csr_array, labels: Array, log_emissions: Array) -> Update:
    """Reassign `rows` under `log_emissions` of shape (n_states, n_latent). With shape (0, n_latent), keep `labels`."""
    outputs = labels.astype(np.int32), np.zeros(len(labels)), np.zeros((rows.shape[1], log_emissions.shape[1]))
    kernels.assign_rows(rows.indptr, rows.indices, rows.data, log_emissions, *outputs)
    return Update(*outputs)


def build_factors(sweep: Sweep, labels: Array, n_latent: int) -> Factors:
    """Build the factors of fixed `labels` by summing the rows of each latent state."""
    return Factors(labels, sweep(update_rows, labels, np.empty((0, n_latent))).emission_counts)


def compute_log_emissions(emission_counts: Array) -> tuple[Array, float]:
    """Return log Lambda, of shape (n_states, n_latent), and the log-likelihood of `emission_counts` under it."""
    log_emissions = np.empty(emission_counts.shape)
    return log_emissions, kernels.fill_log_emissions(emission_counts, sum_columns(emission_counts), log_emissions)


def run_smoothed_iterations(sweep: Sweep, factors: Factors) -> Factors:
    """Improve initial factors by a few iterations in which every emission is mixed with the histogram.

    Plain DBMR cannot assign a row to a latent state with zero probability for one of the row's targets, so on sparse
    counts it stays close to its initialization.
    """
    for _ in range(_MAX_SMOOTHED_ITERATIONS):
        smoothed_counts = compute_pseudocounts(factors.emission_counts, _SMOOTHING_FRACTION)
        smoothed_counts += factors.emission_counts
        update = sweep(update_rows, factors.assignment, compute_log_emissions(smoothed_counts)[0])
        if np.array_equal(update.assignment, factors.assignment):
            break
        factors = Factors(update.assignment, update.emission_counts)
    return factors


def _fill_empty_states(matrix: sparse.csr_array, update: Update, empty_states: Array) -> Array:
    """Return labels that give each empty latent state one of the rows furthest below their maximum likelihood."""
    rows, labels = compute_entry_rows(matrix), update.assignment.copy()
    max_log_likelihoods = np.bincount(rows, matrix.data * np.log(matrix.data / matrix.sum(axis=1)[rows]), len(labels))
    order = np.argsort(max_log_likelihoods - update.log_likelihoods, kind="stable")
    order = order[np.diff(matrix.indptr)[order] > 0]
    # Each latent state retains its best-fitted row, so filling one never empties another.
    worst_rows = np.delete(order, np.unique(labels[order], return_index=True)[1])[::-1][: len(empty_states)]
    labels[worst_rows] = empty_states[: len(worst_rows)]
    return labels


def iterate_factors(matrix: sparse.csr_array, sweep: Sweep, factors: Factors) -> Generator[Factors]:
    """Yield the initial factors and those after each iteration, until no label changes."""
    n_latent, history, has_counts = factors.n_latent, factors.history[:-1], np.diff(matrix.indptr) > 0
    while True:
        log_emissions, log_likelihood = compute_log_emissions(factors.emission_counts)
        history = (*history, log_likelihood)
        factors = replace(factors, history=history)
        yield factors
        update = sweep(update_rows, factors.assignment, log_emissions)
        next_factors = Factors(update.assignment, update.emission_counts)
        if len(empty_states := np.flatnonzero(np.bincount(update.assignment[has_counts], minlength=n_latent) == 0)):
            next_factors = build_factors(sweep, _fill_empty_states(matrix, update, empty_states), n_latent)
        if np.array_equal(next_factors.assignment, factors.assignment):
            yield replace(factors, converged=True)
            return
        factors = next_factors
