"""Estimation of a latent Markov model from transition counts."""

from numbers import Real

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.diagnostics import emit_warning
from distmarkov.engine.schedulers import limit_blas_threads
from distmarkov.ensemble.time import convert_to_timescales, get_frame_duration
from distmarkov.errors import DistmarkovError, TooLargeError, format_value, require_choice, require_count
from distmarkov.latent.baseline import fit_baseline, shrink_dwell_times
from distmarkov.latent.diagnostics import check_bias, check_fit, check_sampling, check_selection
from distmarkov.latent.factors import sort_latent_states
from distmarkov.latent.initialization import FitProblem
from distmarkov.latent.measure import (
    classify_model_states,
    classify_states,
    compute_invariant_measure,
    compute_moduli,
    count_processes,
)
from distmarkov.latent.model import LatentModel
from distmarkov.latent.multistart import FitJob, FitOptions, fit_jobs, is_large
from distmarkov.latent.resampling import RANDOM_FOLDS_NOTE, ReferenceFit, assign_random_folds, fit_resamples
from distmarkov.latent.selection import compute_search_limits, select_rank
from distmarkov.latent.shards import require_worker_memory
from distmarkov.markov.counting.counts import Counts, convert_to_counts
from distmarkov.markov.estimation import intervals
from distmarkov.storage.directory import Location, StorageDirectory

_MAX_LATENT = 4_096
_MAX_TIMESCALES = 10  # the default of `Chain.timescales`


def fit_latent(
    counts: Counts | Array | sparse.sparray,
    n_latent: int | None = None,
    method: str = "dbmr",
    seed: int = 0,
    *,
    self_transitions: bool | None = None,
    max_latent: int | None = None,
    n_starts: int | None = None,
    n_samples: int | None = None,
    tolerance: float = 1e-6,
    max_iterations: int = 1000,
    checkpoint: Location | None = None,
    n_shards: int | None = None,
) -> LatentModel:
    """Fit a low-rank Markov model, and compute its invariant measure over all visited states.

    Several defaults differ for *large* counts, whose number of non-zeros plus 8 per state exceeds 2^21.

    Parameters
    ----------
    counts : Counts, or ndarray or sparse array of shape (n_states, n_states)
        The result of `count_transitions`, or a count matrix, whose lag is taken as one frame.
    n_latent : int, optional
        The number K of latent states, at most `n_states` and 4,096. By default it is selected by cross-validation.
    method : {"dbmr", "plsa"}, default "dbmr"
        DBMR assigns each state to one latent state. PLSA gives it a distribution over the latent states.
    seed : int, default 0
        The seed of the starts, the resamples, and the random folds of counts that have too few.
    self_transitions : bool, optional
        Whether the model is P = diag(s) + diag(1 - s) Gamma Lambda rather than Gamma Lambda. By default this is
        selected together with K, and is False if `n_latent` is given.
    max_latent : int, optional
        The upper limit of the search for K. The default ranges from 256 for small counts to 16 for large ones, and is
        extended while the score still improves and could reach that of the full chain.
    n_starts : int, optional
        The number of initializations: one spectral, and the others random. Default: 8, or 3 for large counts. With
        more than one, the best DBMR fit is refined by split-and-merge moves.
    n_samples : int, optional
        The number of bootstrap resamples, or 0 for no intervals. Default: 100, or 20 for large counts.
    tolerance : float, default 1e-6
        PLSA stops when a step gains at most this log-likelihood per count. DBMR stops when no label changes.
    max_iterations : int, default 1000
        The iteration limit of each run. A warning is issued if the best run reaches it.
    checkpoint : str or path-like, optional
        A directory or URL for the checkpoints of the runs. The same call resumes from them, and recomputes a run
        whose checkpoint is damaged.
    n_shards : int, optional
        The number of row shards of the counts on the workers. By default only large counts are sharded.

    Returns
    -------
    LatentModel
        The factors, the invariant measure, their intervals and the diagnostics.

    Raises
    ------
    DistmarkovError
        If an argument is invalid, or `n_latent` exceeds the number of states.
    TooLargeError
        If K exceeds 4,096, or the arrays of the largest K would not fit in the memory of a worker.

    References
    ----------
    .. [1] Gerber, Olsson, Noé and Horenko, "A scalable approach to the computation of invariant measures for
       high-dimensional Markovian systems", Scientific Reports (2018), doi:10.1038/s41598-018-19863-4.

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> counts = np.kron([[90, 2], [1, 45]], np.ones((3, 3), int))
    >>> model = dm.fit_latent(counts)
    >>> model.n_latent, model.memberships.argmax(axis=1).tolist()
    (2, [0, 0, 0, 1, 1, 1])
    >>> model.invariant_measure.round(3).tolist()
    [0.167, 0.167, 0.167, 0.167, 0.167, 0.167]
    """
    counts = convert_to_counts(counts)
    n_states, has_large_counts = len(counts.states), is_large(counts.matrix)
    if not (isinstance(tolerance, Real) and 0 <= tolerance < 1):
        raise DistmarkovError(f"tolerance={format_value(tolerance)} must be a number in [0, 1), such as 1e-6.")
    if not isinstance(self_transitions, bool | np.bool_ | None):
        raise DistmarkovError(f"self_transitions={format_value(self_transitions)} must be True, False or None.")
    options = FitOptions(
        require_choice("method", method, ("dbmr", "plsa")),
        require_count("seed", seed, 0),
        float(tolerance),
        require_count("max_iterations", max_iterations),
        None if n_shards is None else min(require_count("n_shards", n_shards), n_states),
        None if checkpoint is None else StorageDirectory.from_location(checkpoint),
    )
    n_starts = (3 if has_large_counts else 8) if n_starts is None else require_count("n_starts", n_starts)
    n_samples = (20 if has_large_counts else 100) if n_samples is None else require_count("n_samples", n_samples, 0)
    if n_latent is None:
        max_latent = None if max_latent is None else require_count("max_latent", max_latent)
        max_k = max(limits := compute_search_limits(counts.matrix, max_latent))
    elif (max_k := require_count("n_latent", n_latent)) > n_states:
        raise DistmarkovError(f"n_latent={n_latent} must not exceed the {n_states:,} states. Lower it, or omit it.")
    if max_k > _MAX_LATENT:
        argument = f"max_latent={max_latent}" if n_latent is None else f"n_latent={n_latent}"
        raise TooLargeError(f"{argument} must be at most {_MAX_LATENT:,}.")
    require_worker_memory(n_states, max_k)

    needs_random_folds = (n_latent is None or n_samples > 0) and counts.n_folds < intervals.MIN_FOLDS
    fold_counts = assign_random_folds(counts, options.seed) if needs_random_folds else counts
    weights = intervals.draw_fold_weights(fold_counts, n_samples, options.seed)
    with limit_blas_threads():
        baseline, choice = fit_baseline(FitProblem(counts.matrix).matrix, classify_states(counts.matrix)), None
        if n_latent is None and np.count_nonzero(fold_counts.by_fold.sum(axis=0)) > 1:
            choice, factors = select_rank(fold_counts, self_transitions, baseline, limits, n_starts, options)
        else:  # without a fold to hold out, the default is the histogram
            problem = FitProblem(counts.matrix, bool(self_transitions))
            (factors,) = fit_jobs([FitJob(problem, 1 if n_latent is None else max_k, n_starts)], options)
        factors = sort_latent_states(factors)
        connectivity = classify_model_states(counts, factors.self_transitions is not None)
        measure, chain = compute_invariant_measure(factors, connectivity)
        moduli = compute_moduli(factors, chain, measure, min(_MAX_TIMESCALES, count_processes(factors, chain, measure)))
        fit = ReferenceFit(fold_counts, factors, connectivity, options, measure)
        resamples = fit_resamples(fit, weights, len(moduli))
    lag_time, interval_scale = counts.lag * get_frame_duration(counts.dt), intervals.compute_interval_scale(fold_counts)
    timescales, sampled_timescales = (convert_to_timescales(values, lag_time) for values in (moduli, resamples.moduli))

    diagnostics = [*check_fit(fit, chain), *check_sampling(counts, measure, choice)]
    diagnostics += [] if choice is None else check_selection(choice)
    diagnostics += [RANDOM_FOLDS_NOTE] if needs_random_folds else []
    if fit.has_self_transitions:
        baseline = shrink_dwell_times(baseline, counts.matrix)
    diagnostics += check_bias(baseline, measure, is_k_selected=n_latent is None)
    for diagnostic in diagnostics:
        if diagnostic.severity == "warning":
            emit_warning(diagnostic)
    return LatentModel(
        states=counts.states,
        stationary_distribution=measure,
        lag=counts.lag,
        dt=counts.dt,
        memberships=factors.memberships,
        emissions=factors.emissions,
        measure_interval=resamples.populations,
        timescale_interval=intervals.compute_percentile_interval(timescales, sampled_timescales, interval_scale),
        recurrent_latent_indices=chain.active_indices,
        roles=connectivity.roles,
        trap_indices=connectivity.trap_indices,
        history=np.array(factors.history),
        counts=counts,
        choice=choice,
        diagnostics=sorted(diagnostics, key=lambda diagnostic: diagnostic.severity != "warning"),
        method=method,
        seed=options.seed,
        n_starts=n_starts,
        n_samples=len(weights),
        tolerance=options.tolerance,
        max_iterations=options.max_iterations,
        converged=factors.converged,
        self_transitions=factors.self_transitions,
    )
