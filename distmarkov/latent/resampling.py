"""Refits of a latent model: to bootstrap resamples of its counts, and to counts at other lags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse, special

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic, warn
from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.schedulers import limit_blas_threads
from distmarkov.errors import TooLargeError, format_items
from distmarkov.latent import block_model, dbmr, multistart, undetermined
from distmarkov.latent.factors import Factors, create_local_sweep
from distmarkov.latent.initialization import FitProblem
from distmarkov.latent.measure import (
    TRANSIENT,
    StateConnectivity,
    build_transitions,
    classify_model_states,
    compute_invariant_measure,
    compute_moduli,
    count_processes,
    estimate_unvisited_probability,
)
from distmarkov.latent.multistart import FitJob, FitOptions, is_large
from distmarkov.latent.shards import require_worker_memory
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.estimation.intervals import (
    ChainStatistic,
    Interval,
    LeadingEigenvalues,
    Resamples,
    compute_interval_scale,
)

_N_RANDOM_FOLDS = 10
_REFIT_ITERATIONS = 3
_MAX_UNVISITED_PROBABILITY = 0.03  # above this, the error of the memberships is comparable to the sampling noise
_BLOCK_STARTS, _LARGE_BLOCK_STARTS = 16, 2

RANDOM_FOLDS_NOTE = Diagnostic.note(
    "insufficient_folds",
    f"The counts had too few folds, so they were split at random into {_N_RANDOM_FOLDS}. That treats transitions as "
    "independent: if they are not, the intervals are too narrow and a selected K is too large.",
    n_folds=_N_RANDOM_FOLDS,
)


def assign_random_folds(counts: Counts, seed: int) -> Counts:
    """Assign each count to one of 10 folds at random. The fractional remainder of an entry goes to a single fold."""
    rng, data, index_dtype = np.random.default_rng(seed), counts.matrix.data, counts.matrix.indptr.dtype
    if data.max() >= 2**63:
        raise TooLargeError(f"counts has an entry of {data.max():.3g}; to split it into folds, the limit is 2^63.")
    remaining = np.floor(data).astype(np.int64)
    fractions, fraction_folds = data - remaining, rng.integers(_N_RANDOM_FOLDS, size=len(data), dtype=np.int8)
    entries, values = [], []
    for fold in range(_N_RANDOM_FOLDS):
        integer_counts = rng.binomial(remaining, 1 / (_N_RANDOM_FOLDS - fold))
        remaining -= integer_counts
        fold_counts = integer_counts + fractions * (fraction_folds == fold)
        entries.append(np.flatnonzero(fold_counts).astype(index_dtype))
        values.append(fold_counts[entries[-1]])
    csc_arrays = np.concatenate(values), np.concatenate(entries), np.cumsum([0, *map(len, values)], dtype=index_dtype)
    return replace(counts, by_fold=sparse.csc_array(csc_arrays, (len(data), _N_RANDOM_FOLDS)).tocsr())


@dataclass(frozen=True, eq=False)
class ReferenceFit:
    """Hold a fit to `counts` with its invariant `measure`, from which the refits of the resamples start."""

    counts: Counts
    factors: Factors
    connectivity: StateConnectivity
    options: FitOptions
    measure: Array

    @property
    def has_self_transitions(self) -> bool:
        """Test whether the model has the self-transition term."""
        return self.factors.self_transitions is not None


def _fit_alternative_labels(fit: ReferenceFit) -> Array | None:
    """Return a second partition of the states if many are seen only once or twice, and otherwise None.

    The likelihood hardly depends on the memberships of such states, so refits keep them, errors included. The block
    model determines them from pooled statistics. Alternate resamples use its partition, so the intervals span both.
    """
    matrix, k = fit.counts.matrix, fit.factors.n_latent
    if not 1 < k <= block_model.MAX_BLOCKS or (
        estimate_unvisited_probability(fit.counts, fit.measure) <= _MAX_UNVISITED_PROBABILITY
    ):
        return None
    n_starts, labels = (
        _LARGE_BLOCK_STARTS if is_large(matrix) else _BLOCK_STARTS,
        fit.factors.memberships.argmax(axis=1),
    )
    return block_model.fit_best_block_labels(FitProblem(matrix).matrix, labels, k, n_starts, fit.options.seed)


def _refit_resample(fit: ReferenceFit, fold_weights: Array, fixed_labels: Array | None) -> Factors:
    """Fit the counts reweighted by `fold_weights`, with `fixed_labels` or else by a few iterations from `fit`."""
    problem = FitProblem(fit.counts.reweight_folds(fold_weights), fit.has_self_transitions)
    sweep, factors = create_local_sweep(problem.matrix), Factors(fit.factors.assignment, fit.factors.emission_counts)
    if fixed_labels is not None:
        return problem.complete_factors(dbmr.build_factors(sweep, fixed_labels, factors.n_latent))
    if factors.is_hard:
        factors = dbmr.build_factors(sweep, factors.assignment, factors.n_latent)
        if is_large(fit.counts.matrix):
            return problem.complete_factors(factors)
    options = replace(fit.options, max_iterations=_REFIT_ITERATIONS)
    return problem.complete_factors(multistart.run_iterations(problem.matrix, sweep, factors, options))


def _refit_batch(
    fit: ReferenceFit, k: int, statistic: ChainStatistic | None, labels: Array | None, weights: Array, indices: Array
) -> tuple[Array, Array, list[Array]]:
    """Refit the resamples at `indices` among the rows of `weights`. Those of odd index get the alternative `labels`.

    Returns
    -------
    moments : ndarray of shape (3, n_states)
        The sums of 1, d and d^2 over the resamples that have a measure, where d is the change in its square root.
    moduli : ndarray of shape (n_samples, k)
        The moduli of the `k` slowest eigenvalues of each resample.
    values : list of ndarray
        The value of `statistic` on each resample.
    """
    sqrt_measure = np.sqrt(fit.measure)
    moments, moduli, values = np.zeros((3, len(sqrt_measure))), np.zeros((len(indices), k)), []
    for row, index in enumerate(indices):
        factors = _refit_resample(fit, weights[index], labels if index % 2 else None)
        measure, chain = compute_invariant_measure(factors, fit.connectivity)
        moduli[row] = compute_moduli(factors, chain, measure, k, is_resample=True)
        if measure.any():
            deviations = np.sqrt(measure) - sqrt_measure
            moments += np.ones_like(deviations), deviations, deviations**2
        if statistic is not None:
            recurrent_indices = np.flatnonzero(measure)
            transitions = build_transitions(
                factors.memberships, factors.emissions, factors.self_transitions, chain.active_indices, measure
            )
            values.append(statistic(recurrent_indices, transitions.restrict_states(recurrent_indices)))
    return moments, moduli, values


def _compute_measure_interval(measure: Array, moments: Array, interval_scale: float) -> Interval:
    """Return a normal interval for the square root of `measure`. Quantiles fail for states that many resamples lack."""
    n_samples, sums, sums_of_squares = moments
    if n_samples[0] < 2:
        return Interval(measure, *np.full((2, len(measure)), np.nan))
    variances = np.maximum(sums_of_squares - sums**2 / n_samples, 0) / (n_samples - 1)
    half_width = special.ndtri(0.975) * interval_scale * np.sqrt(variances)
    lower, upper = np.clip(np.sqrt(measure) + np.array([-half_width, half_width]), 0, 1) ** 2
    return Interval(measure, np.minimum(lower, measure), np.maximum(upper, measure))


def fit_resamples(fit: ReferenceFit, weights: Array, k: int, statistic: ChainStatistic | None = None) -> Resamples:
    """Refit one resample per row of fold `weights`. Arrays over states are summed, to bound the memory."""
    matrix, labels = fit.counts.matrix, _fit_alternative_labels(fit) if len(weights) else None
    refit_batch, indices = partial(_refit_batch, fit, k, statistic, labels, weights), np.arange(len(weights))
    if is_large(matrix) or not len(weights):
        with limit_blas_threads():
            results = [refit_batch(indices)]
    else:
        calls = [partial(refit_batch, batch) for batch in np.array_split(indices, get_capacity().n_slots)]
        total_cost = multistart.estimate_sweep_cost(matrix) * fit.factors.n_latent * len(weights)
        results = multistart.run_batched(calls, total_cost, "resampled latent models")
    moments, moduli, values = zip(*results, strict=True)
    interval = _compute_measure_interval(fit.measure, np.sum(moments, axis=0), compute_interval_scale(fit.counts))
    limits = undetermined.compute_weight_limits(matrix, fit.counts.lag, fit.connectivity, fit.measure)
    interval = undetermined.widen_interval(interval, limits, limits[fit.connectivity.roles == TRANSIENT].max(initial=0))
    return Resamples(np.vstack(moduli), np.array([value for batch in values for value in batch]), interval)


def fit_eigenvalues_by_lag(
    counts: Sequence[Counts],
    weights: Sequence[Array],
    k: int,
    n_latent: int,
    n_starts: int,
    options: FitOptions,
    self_transitions: bool,
) -> list[LeadingEigenvalues]:
    """Fit a latent model to the counts at each lag, and return its `k` slowest processes and those of its resamples."""
    eigenvalues, unconverged_lags = [], []
    for lag_counts, lag_weights in zip(counts, weights, strict=True):
        rank, connectivity = min(n_latent, len(lag_counts.states)), classify_model_states(lag_counts, self_transitions)
        require_worker_memory(len(lag_counts.states), rank)
        with limit_blas_threads():
            (factors,) = multistart.fit_jobs(
                [FitJob(FitProblem(lag_counts.matrix, self_transitions), rank, n_starts)], options
            )
            measure, chain = compute_invariant_measure(factors, connectivity)
        moduli = compute_moduli(factors, chain, measure, min(k, count_processes(factors, chain, measure)))
        fit = ReferenceFit(lag_counts, factors, connectivity, options, measure)
        resamples = fit_resamples(fit, lag_weights, k if self_transitions else min(k, rank))
        eigenvalues.append(LeadingEigenvalues(np.flatnonzero(measure), moduli, resamples.moduli))
        if not factors.converged:
            unconverged_lags.append(int(lag_counts.lag))
    if unconverged_lags:
        message = (
            f"{options.method.upper()} was still improving after max_iterations={options.max_iterations} iterations "
            f"at the lags {format_items(unconverged_lags)} (frames)."
        )
        warn("not_converged", message, "Fit the model with a higher max_iterations.", lags=unconverged_lags)
    return eigenvalues
