"""Fitting a hidden Markov model."""

from collections.abc import Sequence
from dataclasses import fields, replace
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic, emit_warning
from distmarkov.engine.folds import compute_fold_offsets
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.time import Lag, is_collection
from distmarkov.errors import DistmarkovError, format_items, require_choice, require_count
from distmarkov.hmm.baum_welch import PSEUDOCOUNT, Solution, iterate_to_maximum, normalize_counts, run_iterations
from distmarkov.hmm.forward_backward import Parameters, ShardedLabels
from distmarkov.hmm.initialization import convert_start, initialize_from_counts, initialize_from_sets
from distmarkov.hmm.jackknife import compute_fold_contributions
from distmarkov.hmm.model import HMM, require_labels
from distmarkov.hmm.resampling import find_unreachable_pairs, find_visited_states
from distmarkov.markov import MSM, Counts, MetastableSets
from distmarkov.markov.counting.counts import count_at_lags
from distmarkov.markov.counting.milestoning import apply_milestoning
from distmarkov.markov.estimation.intervals import MIN_FOLDS
from distmarkov.markov.estimation.maximum_likelihood import estimate_transition_matrix
from distmarkov.markov.msm import build_msm

_MIN_EVENT_FRACTION = 0.25


def _find_maximum(
    labels: ShardedLabels, start: Parameters, reversible: bool, tolerance: float, max_iterations: int, min_count: float
) -> Solution:
    """Run Baum-Welch. If the hidden chain ends disconnected, reopen its transitions and continue from there.

    A probability near 0 grows too slowly to register in the likelihood, even where the data has the transition.
    """
    (solution,) = run_iterations(labels, [iterate_to_maximum(start, reversible, tolerance, max_iterations)], [None])
    counts, n_remaining = solution.expectations.transitions.sum(axis=0), max_iterations - solution.n_iterations
    is_complete = find_visited_states(counts, min_count).all() and not find_unreachable_pairs(counts, min_count).any()
    if is_complete or not solution.converged or not n_remaining:
        return solution
    emissions = solution.expectations.emissions
    start = Parameters(
        normalize_counts(counts + counts.T + np.sqrt(counts.sum() * labels.lag) / len(counts) ** 2),
        0.9 * solution.parameters.emissions + 0.1 * normalize_counts(emissions.sum(axis=0)),
        np.full(len(counts), 1 / len(counts)),
    )
    (retry,) = run_iterations(labels, [iterate_to_maximum(start, reversible, tolerance, n_remaining)], [None])
    best = max(solution, retry, key=lambda candidate: candidate.expectations.log_likelihood)
    return replace(best, n_iterations=solution.n_iterations + retry.n_iterations)


def _build_hidden_chain(observed: Counts, contributions: Array, visits: Array, reversible: bool) -> MSM:
    matrix = sparse.csr_array(contributions.sum(axis=0) + PSEUDOCOUNT)
    by_fold = contributions.reshape(len(contributions), -1).T
    by_fold = sparse.csr_array(by_fold * (by_fold > 1e-6))
    counts = Counts(np.arange(len(visits)), matrix, visits, by_fold, observed.lag, observed.dt, observed.n_skipped)
    return build_msm(counts, *estimate_transition_matrix(matrix, reversible), reversible)


def _collect_diagnostics(counts: Array, min_count: float, solution: Solution) -> list[Diagnostic]:
    diagnostics = []
    if (is_unreachable := find_unreachable_pairs(counts, min_count)).any():
        sources, targets = (indices.tolist() for indices in np.nonzero(is_unreachable))
        message = (
            f"The data has no path of transitions from hidden state {sources[0]} to hidden state {targets[0]}, so the "
            "populations and the timescales are undetermined, and their intervals are unbounded."
        )
        remedy = f"Add runs that start in hidden state {sources[0]}, or use fewer hidden states."
        diagnostics.append(Diagnostic.warning("one_way_transition", message, remedy, sources=sources, targets=targets))
    if empty := np.flatnonzero(~find_visited_states(counts, min_count)).tolist():
        message = f"The fit left {len(empty)} of {len(counts)} hidden states empty: {format_items(empty)}."
        diagnostics.append(
            Diagnostic.warning(
                "fewer_than_requested",
                message,
                "Use fewer hidden states.",
                n_requested=len(counts),
                n_available=len(counts) - len(empty),
            )
        )
    if not solution.converged:
        message = f"The hidden Markov model had not converged after {solution.n_iterations} iterations."
        remedy = "Use fewer hidden states, or call fit_hmm with a larger max_iterations."
        diagnostics.append(Diagnostic.warning("not_converged", message, remedy, n_iterations=solution.n_iterations))
    return diagnostics


def _fit_from_start(
    states: Ensemble,
    observed: Counts,
    start: Parameters,
    reversible: bool,
    tolerance: float,
    max_iterations: int,
    *,
    sort: bool,
) -> HMM:
    """Fit to `states`, whose counts are `observed`. Without `sort`, the hidden states keep the order of `start`."""
    lag, order = observed.lag, np.arange(len(start.initial))
    labels = ShardedLabels(states, observed.states, lag, compute_fold_offsets(states, lag), len(order))
    # One event is counted once by each of the interleaved sequences that span it.
    min_count = _MIN_EVENT_FRACTION * float(np.minimum(states.lengths[states.lengths > lag] - lag, lag).mean())
    solution = _find_maximum(labels, start, reversible, tolerance * lag, max_iterations, min_count)
    parameters, contributions = solution.parameters, solution.expectations.transitions
    if len(folds := np.flatnonzero(observed.by_fold.sum(axis=0))) >= MIN_FOLDS:
        contributions = compute_fold_contributions(labels, parameters, folds)
    is_visited = find_visited_states(contributions.sum(axis=0), min_count)
    contributions = contributions * np.outer(is_visited, is_visited)  # an empty state must not be a slow process
    visits = solution.expectations.emissions.sum(axis=1)
    if sort:
        populations = _build_hidden_chain(observed, contributions, visits, reversible).stationary_distribution
        order = np.lexsort((parameters.emissions.argmax(axis=1), -populations.round(8), ~is_visited))
    contributions = contributions[:, order][:, :, order]
    hidden = replace(
        _build_hidden_chain(observed, contributions, visits[order], reversible), converged=solution.converged
    )
    return HMM(
        **{spec.name: getattr(hidden, spec.name) for spec in fields(hidden) if spec.name != "converged"},
        converged=solution.converged,
        observed_counts=observed,
        emission_matrix=parameters.emissions[order],
        initial_distribution=parameters.initial[order],
        log_likelihood=solution.expectations.log_likelihood,
        n_iterations=solution.n_iterations,
        unassigned=observed.unassigned,
        min_count=min_count,
        diagnostics=_collect_diagnostics(contributions.sum(axis=0), min_count, solution),
    )


def refine_msm(
    states: Ensemble, msm: MSM, sets: MetastableSets, *, tolerance: float = 1e-2, max_iterations: int = 500
) -> HMM:
    """Fit a hidden state for each of the `sets` of `msm`, which was estimated from the same, milestoned `states`.

    The hidden states are in the order of `sets`. The diagnostics are stored, and not issued as warnings.
    """
    start = initialize_from_sets(msm, sets)
    return _fit_from_start(states, msm.counts, start, msm.reversible, tolerance, max_iterations, sort=False)


def fit_hmm(
    states: Ensemble,
    lag: Lag,
    n_hidden: int | None = None,
    *,
    reversible: bool = True,
    unassigned: Literal["milestone", "split"] = "milestone",
    initial: HMM | Sequence[ArrayLike] | None = None,
    tolerance: float = 1e-2,
    max_iterations: int = 500,
) -> HMM:
    """Fit a hidden Markov model by maximum likelihood, whose kinetics are not biased by overlapping states.

    Parameters
    ----------
    states : Ensemble
        An ensemble of states with one column.
    lag : int or str
        An int is frames; a string such as ``"5 ns"`` is physical.
    n_hidden : int, optional
        The number of hidden states, at least 2. By default it is that of `initial`, or else it is chosen, up to 8, at
        the last gap between the timescales that the decay of the correlations from `lag` to twice `lag` implies.
    reversible : bool, default True
        If True, impose detailed balance on the hidden chain.
    unassigned : {"milestone", "split"}, default "milestone"
        With "milestone", a frame labelled -1 takes the last assigned label. With "split", it has no observation.
    initial : HMM or tuple of array_like, optional
        The start: a fitted model, or ``(transition_matrix, emission_matrix)`` with an optional initial distribution
        as a third item. The columns of the emission matrix are the visited labels, sorted. By default, PCCA+.
    tolerance : float, default 0.01
        The fit stops when three iterations gain at most this log-likelihood, times the lag in frames.
    max_iterations : int, default 500
        The maximum number of expectation steps.

    Returns
    -------
    HMM
        The model, with the hidden states by decreasing population. Each of its `diagnostics` is also a warning.

    Raises
    ------
    DistmarkovError
        If `states` is not one column with at least two labels and a pair at `lag`, or a parameter is invalid.

    References
    ----------
    .. [1] Noé, Wu, Prinz and Plattner, "Projected and hidden Markov models for calculating kinetics and metastable
       states of complex molecules", J. Chem. Phys. 139, 184114 (2013).

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> rng = np.random.default_rng(0)
    >>> hidden = np.cumsum(rng.random(100_000) < 0.01) % 2
    >>> hmm = dm.fit_hmm(dm.from_arrays([hidden ^ (rng.random(100_000) < 0.1)]), lag=1)
    >>> hmm.n_hidden, bool(45 < hmm.timescales(1)[0] < 55)
    (2, True)
    """
    if is_collection(lag):
        raise DistmarkovError(f"lag={lag!r:.60} must be a single lag. Call fit_hmm once for each.")
    (lag_frames,) = require_labels(states).lag_frames(lag)
    n_hidden = None if n_hidden is None else require_count("n_hidden", n_hidden, 2)
    max_iterations = require_count("max_iterations", max_iterations)
    if not (isinstance(tolerance, Real) and 0 < tolerance < np.inf):
        raise DistmarkovError(f"tolerance={tolerance!r} must be a positive gain in log-likelihood, such as 0.01.")
    if require_choice("unassigned", unassigned, ("milestone", "split")) == "milestone":
        states = apply_milestoning(states)
    needs_second_lag = initial is None and states.lengths.max() > 2 * lag_frames
    counts = count_at_lags(
        states, [lag_frames, 2 * lag_frames][: 1 + int(needs_second_lag)], lag_frames, unassigned=unassigned
    )
    if len(counts[0].states) < 2:
        raise DistmarkovError(f"states has only the label {counts[0].states[0]}; expected at least 2 labels.")
    diagnostics = []
    if initial is not None:
        start = convert_start(initial, n_hidden, counts[0])
    else:
        start, n_processes = initialize_from_counts(counts, n_hidden)
        if n_hidden is None and not n_processes:
            message = f"No process is significant at lag={lag!r}, so the 2 hidden states may describe only noise."
            diagnostics.append(Diagnostic.warning("no_slow_process", message, "Use a shorter lag.", lag=lag_frames))
    hmm = _fit_from_start(states, counts[0], start, bool(reversible), float(tolerance), max_iterations, sort=True)
    hmm = replace(hmm, diagnostics=diagnostics + hmm.diagnostics)
    for diagnostic in hmm.diagnostics:
        emit_warning(diagnostic)
    return hmm
