"""Estimation of one Markov model per subsystem."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic, emit_warning
from distmarkov.engine.graph import map_batched
from distmarkov.ensemble.ensemble import Ensemble, Site, require_ensemble
from distmarkov.ensemble.time import Lag, convert_to_timescales, get_frame_duration
from distmarkov.errors import DistmarkovError, format_count, format_items, require_choice, require_count
from distmarkov.imd.dependency.matrix import apply_unassigned_rule
from distmarkov.imd.product import subsystems as options
from distmarkov.imd.product.counting import count_pools
from distmarkov.imd.product.discretization import CountOption, Discretization, fit_discretization
from distmarkov.imd.product.joint_states import JointStates, find_joint_states
from distmarkov.imd.product.model import Product
from distmarkov.imd.product.processes import Processes
from distmarkov.imd.product.sufficiency import SamplingSummary, Sufficiency, diagnose_sampling, summarize_sampling
from distmarkov.markov.counting.counts import UNASSIGNED_RULES, Counts
from distmarkov.markov.estimation.intervals import (
    Interval,
    compute_interval_scale,
    compute_percentile_interval,
    draw_fold_weights,
    warn_too_few_folds,
)
from distmarkov.markov.estimation.maximum_likelihood import TransitionEstimate, estimate_transition_matrix
from distmarkov.markov.estimation.resampling import Resampler, run_resamples
from distmarkov.markov.msm import MSM, build_msm
from distmarkov.results.base import HasDiagnostics, declare_dimensions
from distmarkov.storage.directory import Location

N_RESAMPLED_TIMESCALES = 3  # per subsystem
MAX_RESAMPLED_STATES = 2_000  # above this, every resample costs a full sparse estimate
_MIN_FRAMES_PER_JOINT_STATE = 20
_ENTRIES_PER_TASK = 10_000  # fitting a smaller model holds the GIL throughout, so threads would not run in parallel


@dataclass(frozen=True, eq=False, repr=False)
class IMD(Product, HasDiagnostics):
    """Hold an independent Markov decomposition: a `Product` that was fitted to data.

    Attributes
    ----------
    subsystems : list of list of str or int
        The sites of each subsystem.
    models : list of MSM
        The model of each subsystem.
    joint_states : JointStates or None
        The map from the states of sites to those of subsystems; None for a model of features.
    discretization : Discretization or None
        The map from features to the states of subsystems; None for a model of states.
    pools : list of list of int
        The indices of the subsystems that share each model.
    sufficiency : Sufficiency
        The connectivity and the effective counts of each subsystem.
    diagnostics : list of Diagnostic
        One for each cause, with the indices of its subsystems in ``values["subsystems"]``. `warnings` has their text.
    timescale_samples : ndarray of shape (n_subsystems, n_samples, 3)
        The slowest timescales of each subsystem, in frames, in resamples that draw the same folds for all.
    interval_scale : ndarray of shape (n_subsystems,)
        The factor by which an interval is wider than the spread of the resamples; NaN where there are none.
    reversible : bool
        Whether detailed balance was imposed.
    seed : int
        The seed of the resamples.
    converged : bool
        Whether every model and every clustering converged.
    unassigned : {"milestone", "split"}
        The rule that was applied to unassigned frames. `assign`, `assign_states` and `validate_imd` apply it too.
    """

    discretization: Discretization | None
    pools: list[list[int]]
    sufficiency: Sufficiency
    diagnostics: list[Diagnostic]
    timescale_samples: Array = field(metadata=declare_dimensions("subsystem", "sample", "process"))
    interval_scale: Array = field(metadata=declare_dimensions("subsystem"))
    reversible: bool
    seed: int
    converged: bool
    unassigned: str = "split"  # the rule of stored results that predate this field

    def subsystem_timescales(self, unit: str | None = None) -> Interval:
        """Return the three slowest timescales of each subsystem, with 95% intervals.

        Parameters
        ----------
        unit : str, optional
            The unit of time. Default: `time_unit`.

        Returns
        -------
        Interval
            The estimates and bounds, each of shape (n_subsystems, 3); NaN where there is none.
        """
        values = np.full((3, len(self.models), N_RESAMPLED_TIMESCALES), np.nan)
        for index, model in enumerate(self.models):
            timescales = convert_to_timescales(model.eigenvalues(N_RESAMPLED_TIMESCALES + 1)[1:], model.lag)
            samples = self.timescale_samples[index, :, : len(timescales)]
            interval = compute_percentile_interval(timescales, samples, self.interval_scale[index])
            values[:, index, : len(timescales)] = timescales, interval.lower, interval.upper
        return Interval(*values * get_frame_duration(self.dt, unit))

    def processes(self, k: int | None = None, unit: str | None = None) -> Processes:
        """Return the slowest global processes, with 95% intervals of their timescales.

        Parameters
        ----------
        k : int, optional
            The number of processes. Default: up to 10.
        unit : str, optional
            The unit of time. Default: `time_unit`.

        Returns
        -------
        Processes
            The processes. One has an interval if each of its factors is among the three slowest of its subsystem.

        Raises
        ------
        DistmarkovError
            If the subsystems have different lags, or `k` is out of range.
        """
        processes, frame_duration = Product.processes(self, k, unit), get_frame_duration(self.dt, unit)
        indices = [index for index, ranks in enumerate(processes.ranks) if max(ranks) < N_RESAMPLED_TIMESCALES]
        factors = [(processes.subsystems[index], processes.ranks[index]) for index in indices]
        lower, upper = processes.lower.copy(), processes.upper.copy()
        if indices:
            with np.errstate(divide="ignore"):
                rates = 1 / self.timescale_samples
                samples = frame_duration / np.column_stack([rates[i, :, ranks].sum(axis=0) for i, ranks in factors])
            scales: Any = np.array([self.interval_scale[i].max() for i, _ in factors])
            interval = compute_percentile_interval(processes.timescales[indices], samples, scales)
            lower[indices], upper[indices] = interval.lower, interval.upper
        return replace(processes, lower=lower, upper=upper)

    def assign_states(self, ens: Ensemble) -> Ensemble:
        """Assign the states of the subsystems lazily, or return `ens` if it already holds them.

        Parameters
        ----------
        ens : Ensemble
            Data with the columns of the fitted data, or the output of `assign`.

        Returns
        -------
        Ensemble
            States, with one column per subsystem.

        Raises
        ------
        DistmarkovError
            If `ens` has other columns.
        """
        if self.discretization is not None:
            return self.discretization.assign_states(apply_unassigned_rule(require_ensemble(ens), self.unassigned))
        assert self.joint_states is not None
        is_assigned = list(require_ensemble(ens, "states").columns) == options.create_column_names(len(self.models))
        return (
            ens
            if is_assigned and self.subsystems[0][0] not in ens.site_columns
            else self.joint_states.assign_lazily(apply_unassigned_rule(ens, self.unassigned))
        )

    def assign(self, ens: Ensemble, store: Location | None = None) -> Ensemble:
        """Assign the state of every subsystem in every frame.

        Parameters
        ----------
        ens : Ensemble
            Data with the columns of the fitted data.
        store : str or path-like, optional
            The store to write the states to.

        Returns
        -------
        Ensemble
            States, with one column per subsystem, labelled as in `models`.

        Raises
        ------
        DistmarkovError
            If `ens` has other columns.
        """
        state_map = self.discretization or self.joint_states
        assert state_map is not None
        return state_map.assign(apply_unassigned_rule(require_ensemble(ens), self.unassigned), store)

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The fields of a `Product`, the undersampled subsystems and the convergence flag.
        """
        undersampled = format_items(self.sufficiency.undersampled) or "none"
        return {**Product.summary(self), "undersampled": undersampled, "converged": self.converged}


def fit_subsystem_model(counts: Counts, reversible: bool) -> MSM:
    """Fit an MSM without warnings. If no state is recurrent, the model has only the most frequent state."""
    try:
        return build_msm(counts, *estimate_transition_matrix(counts.matrix, reversible), reversible)
    except DistmarkovError:
        estimate = TransitionEstimate(sparse.csr_array([[1.0]]), np.ones(1))
        return build_msm(counts, np.argmax(counts.visits, keepdims=True), estimate, reversible)


def _fit_and_summarize_model(counts: Counts, reversible: bool) -> tuple[MSM, SamplingSummary]:
    model = fit_subsystem_model(counts, reversible)
    return model, summarize_sampling(model)


def _resample_timescales(models: list[MSM], n_samples: int, seed: int) -> tuple[Array, Array]:
    """Return the slowest timescales of each model's resamples, in frames, and the scale of each model's intervals."""
    jobs = {}
    eligible = {i: model for i, model in enumerate(models) if 1 < len(model.states) <= MAX_RESAMPLED_STATES}
    for i, model in eligible.items():
        if len(weights := draw_fold_weights(model.counts, n_samples, seed)):
            active_indices = np.searchsorted(model.counts.states, model.states)
            jobs[i] = Resampler.from_counts(model.counts, active_indices, model.reversible), weights, None
    if n_samples and len(jobs) < len(eligible):
        warn_too_few_folds()
    samples, scales = np.full((len(models), n_samples, N_RESAMPLED_TIMESCALES), np.nan), np.full(len(models), np.nan)
    results = run_resamples(list(jobs.values()), N_RESAMPLED_TIMESCALES, "resampling subsystems")
    for i, (moduli, _) in zip(jobs, results, strict=True):
        samples[i], scales[i] = convert_to_timescales(moduli, models[i].lag), compute_interval_scale(models[i].counts)
    return samples, scales


def _diagnose_models(subsystems: list[list[Site]], models: list[MSM], n_samples: int) -> Iterator[Diagnostic]:
    """Yield one diagnostic for all models that did not converge, and one for all that are too large to resample."""
    if details := {
        i: format_count(model.n_steps, "Newton step") for i, model in enumerate(models) if not model.converged
    }:
        message = f"The estimate did not converge ({options.format_subsystems(subsystems, details)})."
        yield Diagnostic.warning(
            "not_converged", message, "Use fewer states, or reversible=False.", subsystems=list(details)
        )
    sizes = {i: len(model.states) for i, model in enumerate(models) if len(model.states) > MAX_RESAMPLED_STATES}
    if n_samples and sizes:
        details = {i: f"{sizes[i]:,} states" for i in sorted(sizes, key=lambda i: -sizes[i])}
        message = (
            f"Subsystems with over {MAX_RESAMPLED_STATES:,} states get no error bars "
            f"({options.format_subsystems(subsystems, details)})."
        )
        remedy = "Split them, or call the bootstrap of their models."
        yield Diagnostic.warning("size_limit", message, remedy, subsystems=list(sizes), n_states=max(sizes.values()))


def _fit_product(
    states: Ensemble,
    subsystems: list[list[Site]],
    state_map: Discretization | JointStates,
    pools: list[list[int]],
    lag: Lag | Sequence[Lag],
    reversible: bool,
    n_samples: int,
    seed: int,
    unassigned: str,
) -> IMD:
    """Fit one model per pool to `states`, which `state_map` assigned."""
    lags = options.parse_lags(states, lag, pools)
    states.count_short_trajectories(max(lags))
    pool_lags = [[lags[pool[0]]] for pool in pools]
    pool_counts = [counts for (counts,) in count_pools(states, pools, pool_lags, unassigned)]
    for pool, counts in zip(pools, pool_counts, strict=True):
        if not len(counts.states):
            name = options.format_subsystem(subsystems, pool[0])
            raise DistmarkovError(f"{name} has a -1 in every frame. Omit the site that is never assigned.")
    calls = [partial(_fit_and_summarize_model, counts, reversible) for counts in pool_counts]
    n_tasks = sum(counts.matrix.nnz for counts in pool_counts) // _ENTRIES_PER_TASK
    fits = options.expand_pool_values(pools, map_batched(calls, n_tasks, "fitting subsystems"))
    models, summaries = map(list, zip(*fits, strict=True))
    sufficiency = Sufficiency.from_models(models, summaries, pools)
    diagnostics = [
        *diagnose_sampling(subsystems, models, sufficiency),
        *_diagnose_models(subsystems, models, n_samples),
    ]
    for diagnostic in diagnostics:
        emit_warning(diagnostic)
    samples, scales = _resample_timescales([models[pool[0]] for pool in pools], n_samples, seed)
    pool_indices = options.expand_pool_values(pools, range(len(pools)))
    discretization = state_map if isinstance(state_map, Discretization) else None
    return IMD(
        subsystems=subsystems,
        models=models,
        joint_states=state_map if isinstance(state_map, JointStates) else None,
        discretization=discretization,
        pools=pools,
        sufficiency=sufficiency,
        diagnostics=diagnostics,
        timescale_samples=samples[pool_indices],
        interval_scale=scales[pool_indices],
        reversible=bool(reversible),
        seed=seed,
        converged=all(model.converged for model in models) and (discretization is None or discretization.converged),
        unassigned=unassigned,
    )


def fit_imd_states(
    discretization: Discretization,
    states: Ensemble,
    lag: Lag | Sequence[Lag],
    *,
    reversible: bool = True,
    n_samples: int = 100,
    seed: int = 0,
    unassigned: str = "milestone",
) -> IMD:
    """Fit the model of `fit_imd` to states that a discretisation has already assigned.

    Parameters
    ----------
    discretization : Discretization
        The result of `fit_discretization`.
    states : Ensemble
        The output of ``discretization.assign``, or features to assign.
    lag : int or str, or a list with one per subsystem
        A number of frames, or a physical time such as ``"5 ns"``. It may differ from the lag of the projections.
    reversible : bool, default True
        Whether to impose detailed balance on each subsystem.
    n_samples : int, default 100
        The number of resamples of the folds for the error bars; 0 for none.
    seed : int, default 0
        The seed of the resamples.
    unassigned : {"milestone", "split"}, default "milestone"
        For states, the rule for a -1 between two assigned frames of a column: it takes the earlier label, or, for
        missing data, the frame pairs that span it are omitted.

    Returns
    -------
    IMD
        The product of the models of the subsystems.

    Raises
    ------
    DistmarkovError
        If an argument is invalid, or another discretisation assigned `states`.
    """
    if not isinstance(discretization, Discretization):
        type_name = type(discretization).__name__
        raise DistmarkovError(f"discretization has type {type_name}; expected the result of fit_discretization.")
    n_samples, seed = require_count("n_samples", n_samples, 0), require_count("seed", seed, 0)
    states = discretization.assign_states(apply_unassigned_rule(require_ensemble(states), unassigned))
    subsystems, pools = discretization.subsystems, discretization.pools
    return _fit_product(states, subsystems, discretization, pools, lag, reversible, n_samples, seed, unassigned)


def fit_imd(
    ens: Ensemble,
    part: options.SubsystemsOption,
    lag: Lag | Sequence[Lag],
    *,
    n_components: CountOption = None,
    n_clusters: CountOption = None,
    method: str = "tica",
    reversible: bool = True,
    pool: bool | options.Pools | None = None,
    n_samples: int = 100,
    seed: int = 0,
    unassigned: str = "milestone",
) -> IMD:
    """Fit an MSM to each subsystem, and return their product.

    For features, the columns of each subsystem are projected and clustered separately. For states, the states of a
    subsystem are the combinations of the states of its sites. All subsystems share each of the two passes. An
    undersampled subsystem is reported in the result's `diagnostics`, and does not prevent fitting the others.

    Parameters
    ----------
    ens : Ensemble
        Features or states.
    part : Partition or list of list of str or int
        The sites of each subsystem. Sites that are not listed are ignored.
    lag : int or str, or a list with one per subsystem
        A number of frames, or a physical time such as ``"5 ns"``. With different lags, only the individual `models`
        are usable, since a product needs one lag.
    n_components : int or list of int, optional
        For features, the number of components, for all subsystems or for each. Default: those that hold 95% of the
        kinetic variance, at most 10.
    n_clusters : int or list of int, optional
        For features, the number of states, for all subsystems or for each. Default: 20 per component, at most 100
        and the square root of the effective count.
    method : {"tica", "vamp"}, default "tica"
        For features, the projection. Use "vamp" for short trajectories that start far from equilibrium.
    reversible : bool, default True
        Whether to impose detailed balance on each subsystem.
    pool : bool or list of list of int, optional
        The identical subunits that share their states and counts: True for all subsystems, or lists of subsystem
        indices. Their columns must correspond in order.
    n_samples : int, default 100
        The number of resamples of the folds for the error bars; 0 for none.
    seed : int, default 0
        The seed of the frame sample, the initial centres and the resamples.
    unassigned : {"milestone", "split"}, default "milestone"
        For states, the rule for a -1 between two assigned frames of a column: it takes the earlier label, or, for
        missing data, the frame pairs that span it are omitted.

    Returns
    -------
    IMD
        The product of the models of the subsystems.

    Raises
    ------
    DistmarkovError
        If an argument is invalid, or a subsystem is unassigned in every frame.
    TooLargeError
        If `n_clusters` exceeds its limit, or a subsystem of several columns visits over 2,000 joint states and over
        one per 20 frames, or over 1,000,000. It is raised before anything is counted.

    References
    ----------
    Hempel et al., "Independent Markov decomposition: Toward modeling kinetics of biomolecular complexes",
    PNAS 118, e2105230118 (2021).

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> flips = np.random.default_rng(0).random((100_000, 2)) < [0.01, 0.05]
    >>> imd = dm.fit_imd(dm.from_arrays([flips.cumsum(axis=0) % 2]), [[0], [1]], lag=1)
    >>> (imd.timescales(3) / [49.5, 9.49, 7.96]).round(1).tolist(), imd.processes(3).subsystems
    ([1.0, 1.0, 1.0], [[0], [1], [0, 1]])
    """
    n_samples, seed = require_count("n_samples", n_samples, 0), require_count("seed", seed, 0)
    ens, subsystems = require_ensemble(ens), options.parse_subsystems("part", part)
    require_choice("unassigned", unassigned, UNASSIGNED_RULES)
    if ens.kind == "features":
        discretization = fit_discretization(
            ens, subsystems, lag, n_components=n_components, n_clusters=n_clusters, method=method, pool=pool, seed=seed
        )
        return fit_imd_states(
            discretization, ens, lag, reversible=reversible, n_samples=n_samples, seed=seed, unassigned=unassigned
        )
    if n_components is not None or n_clusters is not None:
        raise DistmarkovError("n_components and n_clusters apply to features, but ens holds states. Omit them.")
    columns = [ens.get_site_columns(sites) for sites in subsystems]
    pools = options.parse_pools(pool, columns)
    options.parse_lags(ens, lag, pools)  # rejects an invalid lag before the first pass
    ens = apply_unassigned_rule(ens, unassigned)
    # Beyond this limit most states are seen a few times, and the estimate takes minutes and means little.
    max_states = max(MAX_RESAMPLED_STATES, ens.n_frames * max(map(len, pools)) // _MIN_FRAMES_PER_JOINT_STATE)
    joint_states = find_joint_states(ens, columns, pools, max_states)
    return _fit_product(
        joint_states.assign_lazily(ens), subsystems, joint_states, pools, lag, reversible, n_samples, seed, unassigned
    )
