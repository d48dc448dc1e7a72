"""MSMs of bootstrap resamples, which draw the folds of the counts with replacement.

Resamples have the sparsity pattern of the data and are close to its estimate. Newton's and Lanczos's methods therefore
run on a batch of them at once, starting from that estimate and preconditioned by its Hessian. A resample that does
not converge in its batch is estimated separately, like any other count matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.engine.graph import map_tasks
from distmarkov.engine.schedulers import limit_blas_threads
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.estimation import intervals
from distmarkov.markov.estimation.intervals import ChainStatistic, LeadingEigenvalues, Resamples
from distmarkov.markov.estimation.kernels import add_products
from distmarkov.markov.estimation.maximum_likelihood import (
    DetailedBalanceEquations,
    divide_rows,
    estimate_transition_matrix,
    replace_data,
    select_connected_component,
)
from distmarkov.markov.linalg.connectivity import compute_entry_rows
from distmarkov.markov.linalg.linear_systems import divide_or_zero, solve_batch_cg
from distmarkov.markov.linalg.spectra import compute_batch_eigenvalues
from distmarkov.markov.linalg.transitions import SparseTransitions, Transitions

_MAX_BATCHED_STATES = 2_000
_BATCH_ENTRIES = 2**18  # matrix entries per batch, so that a batch fits in the CPU cache


@dataclass(frozen=True, eq=False)
class Resampler:
    """Hold counts on their main connected set, in the layout that resampling needs.

    Attributes
    ----------
    equations : DetailedBalanceEquations
        The counts, on a symmetric sparsity pattern.
    by_fold : sparse array of shape (pattern.nnz, n_folds)
        The counts of each entry in each fold.
    transpose_indices : ndarray of shape (pattern.nnz,)
        The index of the entry (j, i), for each entry (i, j).
    reversible : bool
        True if the estimates impose detailed balance.
    warm_start : tuple of ndarray, or None
        The reversible optimum and its inverse Hessian; None if each resample is estimated separately.
    """

    equations: DetailedBalanceEquations
    by_fold: sparse.csr_array
    transpose_indices: Array
    reversible: bool
    warm_start: tuple[Array, Array] | None

    @classmethod
    def from_counts(cls, counts: Counts, active_indices: Array, reversible: bool) -> Self:
        """Create the resampler of `counts` restricted to `active_indices`."""
        # Replacing the counts by 1, 2, 3, ... maps each entry of the pattern to its row of `by_fold`; 0 is absent.
        entry_ids = replace_data(counts.matrix, np.arange(1.0, counts.matrix.nnz + 1))
        layout = DetailedBalanceEquations.from_matrix(entry_ids[active_indices][:, active_indices])
        pattern, rows = layout.pattern, layout.forward_counts[:, 0].astype(np.int64)
        zero_row = sparse.csr_array((1, counts.n_folds))
        by_fold = sparse.vstack([zero_row, counts.by_fold], format="csr", dtype=np.float64)[rows]
        transpose_indices = replace_data(pattern, np.arange(pattern.nnz)).T.tocsr().data
        totals = by_fold @ np.ones((counts.n_folds, 1))
        equations, warm_start = DetailedBalanceEquations(pattern, totals, totals[transpose_indices]), None
        if reversible and 1 < len(active_indices) <= _MAX_BATCHED_STATES:
            with limit_blas_threads():
                optimum = equations.find_optimum()[0]
                hessian = equations.build_hessian(*equations.compute_terms(optimum)[1:])
                warm_start = optimum, np.linalg.inv(hessian if isinstance(hessian, np.ndarray) else hessian.toarray())
        return cls(equations, by_fold, transpose_indices, reversible, warm_start)

    def split_batches(self, weights: Array) -> list[Array]:
        """Split the rows of `weights` into batches, whose size depends only on the counts."""
        max_size = int(np.clip(_BATCH_ENTRIES // len(self.transpose_indices) // 16 * 16, 16, 64))
        batch_size = 4 if self.warm_start is None else max_size
        return [weights[start : start + batch_size] for start in range(0, len(weights), batch_size)]


def _multiply_batch(pattern: sparse.csr_array, entries: Array, vectors: Array) -> Array:
    out = np.zeros(vectors.shape)
    add_products(pattern.indptr, pattern.indices, entries, vectors, out)
    return out


def _find_ancestors(pattern: sparse.csr_array, edge_bits: Array, root: int) -> Array:
    """Find the states that can reach `root`. Bit b of `edge_bits` and of the result belongs to resample b."""
    state_bits = np.zeros(pattern.shape[0], np.uint64)
    state_bits[root] = ~state_bits[root]
    while True:
        updated = state_bits | np.bitwise_or.reduceat(edge_bits & state_bits[pattern.indices], pattern.indptr[:-1])
        if np.array_equal(updated, state_bits):
            return state_bits
        state_bits = updated


def _restrict_batch(resampler: Resampler, weights: Array) -> tuple[DetailedBalanceEquations, Array, Array]:
    """Restrict each resample to the strongly connected set of the state with the most counts.

    Return the equations, the mask of that set, of shape (n_states, batch_size), and the mask of the resamples in which
    it is guaranteed to be the main connected set.
    """
    pattern, by_fold, transpose = resampler.equations.pattern, resampler.by_fold, resampler.transpose_indices
    counts, shifts = by_fold @ np.ascontiguousarray(weights.T, np.float64), np.arange(len(weights), dtype=np.uint64)
    fold_bits = np.bitwise_or.reduce((weights > 0).astype(np.uint64) << shifts[:, None])
    edge_bits = np.bitwise_or.reduceat(np.append(fold_bits[by_fold.indices], np.uint64(0)), by_fold.indptr[:-1])
    edge_bits[np.diff(by_fold.indptr) == 0] = 0
    root = int(np.argmax(np.add.reduceat(resampler.equations.forward_counts, pattern.indptr[:-1])))
    state_bits = _find_ancestors(pattern, edge_bits, root) & _find_ancestors(pattern, edge_bits[transpose], root)
    is_active = (state_bits[:, None] >> shifts & np.uint64(1)).astype(bool)
    is_main_set = is_active.sum(axis=0) > 1
    if not is_active.all():
        rows, is_ever_dropped = compute_entry_rows(pattern), np.any(~is_active, axis=1).ravel()
        entries = np.flatnonzero(is_ever_dropped[rows] | is_ever_dropped[pattern.indices])
        dropped_counts = counts[entries] * ~(is_active[rows[entries]] & is_active[pattern.indices[entries]])
        counts[entries] -= dropped_counts
        is_main_set &= 2 * dropped_counts.sum(axis=0) < weights @ by_fold.sum(axis=0)
    return DetailedBalanceEquations(pattern, counts, counts[transpose]), is_active, is_main_set


def _solve_batch(
    resampler: Resampler, weights: Array, k: int, optimum: Array, inverse_hessian: Array
) -> tuple[Array, Array, Callable[[int], tuple[Array, SparseTransitions]]]:
    """Estimate the resamples of a batch together, starting from the `optimum` of the data.

    Return their eigenvalue moduli, of shape (batch_size, k); the mask of those that converged; and a function from
    the index of a resample to its active indices and its chain.
    """
    equations, is_active, is_valid = _restrict_batch(resampler, weights)
    pattern, n_active = equations.pattern, is_active.sum(axis=0)

    def solve_step(gradient: Array, edge_weights: Array, diagonal: Array) -> Array:
        def apply_hessian(vectors: Array) -> Array:
            return np.asarray(diagonal * vectors - _multiply_batch(pattern, edge_weights, vectors))

        # Rounding gives the gradient a component in the null space of the Hessian, which must be removed.
        rhs = gradient - diagonal * (gradient.sum(axis=0) / np.maximum(diagonal.sum(axis=0), 1e-300))
        step, solved = solve_batch_cg(apply_hessian, lambda r: inverse_hessian.dot(r) * is_active, rhs, 1e-2, 50)
        is_valid[~solved] = False
        return np.asarray(step * is_valid - (step * is_active).sum(axis=0) / n_active * is_active * is_valid)

    v, _, converged = equations.run_newton(np.tile(optimum, len(weights)), solve_step, 1e-3, 12)
    entries, row_sums, stationary = equations.compute_estimates(v)
    is_valid &= converged
    row_sums[row_sums == 0] = 1
    eigenvalues = np.zeros((len(weights), k))
    if n_processes := min(k, len(row_sums) - 1):
        sqrt_pi = np.sqrt(stationary)
        row_scales, column_scales = sqrt_pi / row_sums, divide_or_zero(1, sqrt_pi)
        eigenvalues[:, :n_processes], converged = compute_batch_eigenvalues(
            lambda x: row_scales * _multiply_batch(pattern, entries, column_scales * x), sqrt_pi, n_processes
        )
        is_valid &= converged
        eigenvalues[np.arange(k) >= n_active[:, None] - 1] = 0

    def build_chain(index: int) -> tuple[Array, SparseTransitions]:
        matrix = divide_rows(pattern, entries[:, index], row_sums[:, index])
        active_indices = np.flatnonzero(is_active[:, index])
        return active_indices, SparseTransitions(matrix, stationary[:, index], True).restrict_states(active_indices)

    return np.abs(eigenvalues), is_valid, build_chain


def estimate_chain(counts: sparse.csr_array, reversible: bool) -> tuple[Array, SparseTransitions]:
    """Return the indices of the main connected set and the chain estimated on it; both are empty if no state recurs."""
    active_indices, active_counts = select_connected_component(counts)
    if not len(active_indices):
        return active_indices, SparseTransitions(sparse.csr_array((0, 0)), np.zeros(0), reversible)
    estimate = estimate_transition_matrix(active_counts, reversible)[1]
    return active_indices, SparseTransitions(estimate.matrix, estimate.stationary, reversible)


def _run_batch(resampler: Resampler, weights: Array, k: int, statistic: ChainStatistic | None) -> tuple[Array, Array]:
    """Return the eigenvalue moduli and the `statistic` of the resample of each row of `weights`."""
    moduli, is_solved, statistics = np.zeros((len(weights), k)), np.zeros(len(weights), bool), []
    if resampler.warm_start is not None:
        moduli, is_solved, build_chain = _solve_batch(resampler, weights, k, *resampler.warm_start)
        moduli[~is_solved] = 0
    for index, fold_weights in enumerate(weights):
        if not is_solved[index]:
            counts = replace_data(resampler.equations.pattern, resampler.by_fold @ fold_weights).copy()
            counts.eliminate_zeros()
            active_indices, chain = estimate_chain(counts, resampler.reversible)
            if (n_processes := min(k, len(active_indices) - 1)) > 0:
                moduli[index, :n_processes] = np.abs(chain.compute_eigenpairs(n_processes + 1)[0][1:])
        if statistic is not None:
            statistics.append(statistic(*build_chain(index)) if is_solved[index] else statistic(active_indices, chain))
    return moduli, np.array(statistics)


def run_resamples(
    jobs: Sequence[tuple[Resampler, Array, ChainStatistic | None]], k: int, label: str
) -> list[tuple[Array, Array]]:
    """Estimate a model for each row of each job's fold weights, in a single task graph named `label`.

    Return, for each job, the eigenvalue moduli of the `k` slowest processes, of shape (n_samples, k), which are 0 for
    processes that a resample lacks, and the value of the job's statistic for each resample.
    """
    tasks_by_job = [
        [partial(_run_batch, resampler, batch, k, statistic) for batch in resampler.split_batches(weights)]
        for resampler, weights, statistic in jobs
    ]
    results = iter(map_tasks([task for tasks in tasks_by_job for task in tasks], label))
    results_by_job = [zip(*[next(results) for _ in tasks], strict=True) for tasks in tasks_by_job]
    return [(np.vstack(moduli), np.concatenate(statistics)) for moduli, statistics in results_by_job]


def _prepend_populations(n_states: int, statistic: ChainStatistic, active_indices: Array, chain: Transitions) -> Array:
    """Return the populations of all states, which are 0 outside `active_indices`, followed by `statistic`."""
    populations = np.zeros(n_states)
    populations[active_indices] = chain.stationary
    return np.append(populations, statistic(active_indices, chain))


def resample_msm(
    counts: Counts, active_indices: Array, chain: SparseTransitions, weights: Array, k: int, statistic: ChainStatistic
) -> Resamples:
    """Refit the MSM `chain`, which covers the `active_indices` of `counts`, for each row of the fold `weights`."""
    n_states, scale = len(active_indices), intervals.compute_interval_scale(counts)
    resampler = Resampler.from_counts(counts, active_indices, chain.reversible)
    job = resampler, weights, partial(_prepend_populations, n_states, statistic)
    ((moduli, samples),) = run_resamples([job], k, "bootstrap")
    interval = intervals.compute_percentile_interval(chain.stationary, samples[:, :n_states], scale, probability=True)
    return Resamples(moduli, samples[:, n_states:], interval)


def _fit_at_lag(counts: Counts, k: int, reversible: bool, resample: bool) -> tuple[Array, Array, Resampler | None]:
    """Return the active indices, the leading non-stationary eigenvalues and, if `resample`, the resampler."""
    active_indices, chain = estimate_chain(counts.matrix, reversible)
    if len(active_indices) < 2:
        return active_indices, np.zeros(0), None
    eigenvalues = chain.compute_eigenpairs(min(k + 1, len(active_indices)))[0][1:]
    return active_indices, eigenvalues, Resampler.from_counts(counts, active_indices, reversible) if resample else None


def fit_msm_eigenvalues(
    counts_by_lag: Sequence[Counts], weights: Sequence[Array], k: int, reversible: bool
) -> list[LeadingEigenvalues]:
    """Compute `k` leading eigenvalues of an MSM at each lag, and of its resamples with that lag's fold `weights`."""
    tasks = [partial(_fit_at_lag, counts, k, reversible, len(weights[i]) > 0) for i, counts in enumerate(counts_by_lag)]
    fits = map_tasks(tasks, "timescales")
    k = max(len(eigenvalues) for _, eigenvalues, _ in fits)
    jobs = [(resampler, weights[i], None) for i, (_, _, resampler) in enumerate(fits) if resampler is not None]
    results = iter(run_resamples(jobs, k, "resampled timescales"))
    return [
        LeadingEigenvalues(active_indices, eigenvalues, np.zeros((0, k)) if resampler is None else next(results)[0])
        for active_indices, eigenvalues, resampler in fits
    ]
