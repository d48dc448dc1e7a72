"""Validation of a decomposition: its lag, its sampling, and the independence of its subsystems."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic, DiagnosticValue
from distmarkov.engine.folds import compute_fold_offsets
from distmarkov.ensemble.ensemble import Ensemble, Site
from distmarkov.ensemble.time import Lag, format_frames
from distmarkov.errors import DistmarkovError, format_count, format_items
from distmarkov.imd.product import collective, joint_comparison
from distmarkov.imd.product.counting import count_pools, count_pools_and_reduce
from distmarkov.imd.product.fit import IMD, MAX_RESAMPLED_STATES, N_RESAMPLED_TIMESCALES
from distmarkov.imd.product.joint_comparison import JointComparison, JointSpace, plan_joint_spaces
from distmarkov.imd.product.subsystems import expand_pool_values, format_subsystems
from distmarkov.imd.product.sufficiency import Sufficiency
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.validation.timescales import ImpliedTimescales, default_lags, implied_timescales
from distmarkov.results.base import HasDiagnostics, Result

_N_ALWAYS_RESAMPLED_POOLS = 16


@dataclass(frozen=True, eq=False, repr=False)
class IMDValidation(Result, HasDiagnostics):
    """Hold the results of the checks of an `IMD`.

    Attributes
    ----------
    subsystems : list of list of str or int
        The sites of each subsystem.
    timescales : list of ImpliedTimescales or None
        The implied timescales of each subsystem; None for a model of one state. The 16 slowest subsystems have
        intervals, and so does any other whose timescales appear to rise, unless it has over 2,000 states.
    rising : list of int
        The indices of the subsystems for which the model's lag is too short.
    sufficiency : Sufficiency
        The connectivity and the effective counts, and the gain of the product over a joint model.
    comparisons : list of JointComparison
        The product against joint models on held-out folds: of the whole system, where that can be estimated; of the
        slowest processes of the four slowest subsystems; of those of the most dependent pair among the twelve
        slowest; and of those of the most dependent extra pair.
    notes : list of str
        Messages on the gain of the product, on each comparison, and on each that could not be made.
    diagnostics : list of Diagnostic
        The checks that failed. Undersampling is in the `diagnostics` of the model instead.
    n_samples : int
        The number of resamples for the intervals.
    seed : int
        The seed of the resamples.
    collective_timescale, product_timescale : float or None
        The held-out timescale of the slowest linear combination of the subsystems' slowest functions, and the slowest
        timescale of the product, in frames; None if the collective check could not be made.
    collective_is_slower : bool
        Whether `collective_timescale` exceeds `product_timescale` significantly and by more than 15%.
    """

    subsystems: list[list[Site]]
    timescales: list[ImpliedTimescales | None]
    rising: list[int]
    sufficiency: Sufficiency
    comparisons: list[JointComparison]
    notes: list[str]
    diagnostics: list[Diagnostic]
    n_samples: int
    seed: int
    collective_timescale: float | None = None
    product_timescale: float | None = None
    collective_is_slower: bool = False

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The subsystems that fail each check, the notes and the warnings.
        """
        return {
            "subsystems": len(self.subsystems),
            "lag too short for": format_items(self.rising) or "none",
            "undersampled": format_items(self.sufficiency.undersampled) or "none",
            "notes": " ".join(self.notes),
            "warnings": " ".join(self.warnings) or "none",
        }


def _append_joint_states(spaces: Sequence[JointSpace], rows: Array) -> Array:
    return np.column_stack([rows, *(space.encode_states(rows) for space in spaces)])


def _select_default_lags(lag: int, max_lag: int) -> list[int]:
    return [value for value in (lag // 4, lag // 2, 2 * lag, 4 * lag, 8 * lag) if 1 <= value <= max(lag, max_lag)]


def _compute_pool_timescales(
    imd: IMD, pool_counts: list[list[Counts]], n_samples: int, seed: int
) -> Iterator[ImpliedTimescales | None]:
    """Yield the implied timescales of each pool, given its counts at each lag."""
    scan_lags = partial(implied_timescales, k=N_RESAMPLED_TIMESCALES, seed=seed, reversible=imd.reversible)
    slowest_timescales = imd.subsystem_timescales().estimate[[pool[0] for pool in imd.pools], 0]
    slowest_pools = np.argsort(-slowest_timescales, kind="stable")[:_N_ALWAYS_RESAMPLED_POOLS]
    for index, (pool, counts_by_lag) in enumerate(zip(imd.pools, pool_counts, strict=True)):
        model, counts = imd.models[pool[0]], [counts for counts in counts_by_lag if counts.matrix.nnz]
        if len(model.states) == 1 or not counts:
            yield None
        elif len(model.states) > MAX_RESAMPLED_STATES:
            yield scan_lags(counts, n_samples=0)
        else:
            # Intervals can only turn a failed lag test into a pass, so a pool that passes without them needs none.
            result = None if index in slowest_pools else scan_lags(counts, n_samples=0)
            yield result if result and not result.is_too_short(model.lag) else scan_lags(counts, n_samples=n_samples)


def _format_gain_notes(sufficiency: Sufficiency) -> Iterator[str]:
    if np.count_nonzero(sufficiency.n_connected > 1) >= 2:
        yield (
            f"The least sampled global state has {sufficiency.product_count:.2g} effective counts in the product. "
            f"One joint model would need {sufficiency.log10_gain:.1f} orders of magnitude more data to match that."
        )


def _diagnose_lags(imd: IMD, rising: list[int]) -> Iterator[Diagnostic]:
    """Yield one diagnostic for all subsystems in `rising`, which names the slowest."""
    if rising:
        timescales = imd.subsystem_timescales().estimate[:, 0]
        details = {
            i: f"lag of {format_frames(imd.models[i].lag, imd.dt)}"
            for i in sorted(rising, key=lambda i: -timescales[i])
        }
        message = (
            f"In {len(rising):,} of {format_count(len(imd.models), 'subsystem')}, the timescales still rise beyond the "
            f"lag ({format_subsystems(imd.subsystems, details)})."
        )
        remedy, lag = (
            "They are underestimated: use a longer lag, or more states.",
            max(imd.models[i].lag for i in rising),
        )
        yield Diagnostic.warning("subsystem_lag_too_short", message, remedy, subsystems=rising, lag=lag)


def _diagnose_coupling(
    imd: IMD, comparisons: list[JointComparison], check: collective.CollectiveCheck | None
) -> Iterator[Diagnostic]:
    """Yield one diagnostic for the collective `check` and the last coupled comparison, if either failed."""
    messages: list[str] = []
    values: dict[str, DiagnosticValue] = {}
    indices: set[int] = set()
    if check and check.is_slower:
        messages.append(check.format_verdict(imd))
        values |= {"collective_timescale": check.timescale, "product_timescale": check.product_timescale}
        indices.update(check.subsystems)
    if last := next((comparison for comparison in reversed(comparisons) if comparison.coupled), None):
        messages.append(last.verdict)
        values["gain"] = last.gain
        indices.update(map(int, last.subsystems))
    if messages:
        remedy = "Merge the subsystems that depend on each other."
        yield Diagnostic.warning("coupled_subsystems", messages[0], remedy, subsystems=sorted(indices), **values)


def validate_imd(
    imd: IMD,
    states: Ensemble,
    lags: Sequence[Lag] | None = None,
    *,
    pairs: Sequence[Sequence[int]] = (),
    n_samples: int = 100,
    seed: int = 0,
    unassigned: str | None = None,
) -> IMDValidation:
    """Check the lag of each subsystem, and cross-validate the product against joint and collective models, in one pass.

    Parameters
    ----------
    imd : IMD
        The result of `fit_imd`.
    states : Ensemble
        The data that `imd` was fitted to, or the output of ``imd.assign``.
    lags : sequence of int or str, optional
        The lags of the implied timescales, besides the model's. Default: from 1/4 to 8 times the model's lag.
    pairs : sequence of sequence of int, optional
        Index pairs of subsystems to compare besides the slowest, such as a partition's `significant_pairs`.
    n_samples : int, default 100
        The number of resamples of the folds for the intervals.
    seed : int, default 0
        The seed of the resamples.
    unassigned : {"milestone", "split"}, optional
        The rule for unassigned frames, which must be that of the fit. Default: ``imd.unassigned``.

    Returns
    -------
    IMDValidation
        The implied timescales, the comparisons and the diagnostics.

    Raises
    ------
    DistmarkovError
        If `imd` is not a fitted decomposition, `states` differs from the fitted data in its columns or `dt`, or
        `unassigned` differs from the rule of the fit.

    Examples
    --------
    >>> import distmarkov as dm
    >>> from distmarkov.systems import weak_coupling
    >>> states = weak_coupling(0.05).sample(20_000)
    >>> validate_imd(dm.fit_imd(states, [["A"], ["B"]], 1), states).comparisons[0].coupled
    True
    """
    if not isinstance(imd, IMD):
        raise DistmarkovError(f"imd has type {type(imd).__name__}; expected the result of fit_imd.")
    if unassigned not in (None, imd.unassigned):
        raise DistmarkovError(
            f"unassigned={unassigned!r} must equal imd.unassigned={imd.unassigned!r}. Omit it, or refit."
        )
    states = imd.assign_states(states)
    if imd.dt and states.dt and not states.dt.equals(imd.dt):
        raise DistmarkovError(f"states.dt={states.dt} must equal imd.dt={imd.dt}. Pass the states that were fitted.")
    model_lags = [imd.models[pool[0]].lag for pool in imd.pools]
    max_lag, joint_lag = default_lags(states)[-1], states.lag_frames(max(model_lags))[0]
    requested_lags = None if lags is None else states.lag_frames(lags)
    pool_lags = [sorted({lag, *(requested_lags or _select_default_lags(lag, max_lag))}) for lag in model_lags]

    n_pairs = int(np.maximum(states.lengths - joint_lag, 0).sum())
    fold_offsets = compute_fold_offsets(states, joint_lag)
    n_folds, n_pools = len(fold_offsets) - 1, len(imd.pools)
    main_spaces, pair_spaces, notes = plan_joint_spaces(imd, n_pairs, n_folds, pairs)
    spaces = main_spaces + pair_spaces
    columns = [*states.columns, *(f"joint {index}" for index in range(len(spaces)))]
    extended_states = states.map(partial(_append_joint_states, spaces), columns, np.int32)
    joint_columns = [[column] for column in range(states.n_columns, len(columns))]
    counted_pools, counted_lags = imd.pools + joint_columns, pool_lags + [[joint_lag]] * len(spaces)
    if members := collective.select_collective_subsystems(imd, n_folds):
        statistic = collective.create_collective_statistic(imd, members, fold_offsets)
        counts, moments = count_pools_and_reduce(
            extended_states, counted_pools, counted_lags, imd.unassigned, statistic
        )
        check = collective.run_collective_check(imd, members, moments)
        notes.append(
            check.format_verdict(imd) if check else "Too few transitions were sampled for the collective check."
        )
        if len(members) < np.count_nonzero(imd.sufficiency.n_connected > 1):
            notes.append(f"The collective check covers only the {len(members)} slowest subsystems.")
    else:
        counts, check = count_pools(extended_states, counted_pools, counted_lags, imd.unassigned), None

    timescales = expand_pool_values(imd.pools, _compute_pool_timescales(imd, counts[:n_pools], n_samples, seed))
    rising = [i for i, result in enumerate(timescales) if result is not None and result.is_too_short(imd.models[i].lag)]
    space_counts = [(space, joint_counts) for space, (joint_counts,) in zip(spaces, counts[n_pools:], strict=True)]
    main_results = [joint_comparison.compare_joint_space(imd, *item) for item in space_counts[: len(main_spaces)]]
    comparisons = [comparison for result in main_results for comparison in result]
    comparisons += joint_comparison.compare_extra_pairs(imd, space_counts[len(main_spaces) :])
    if not all(main_results):
        notes.append("Too few frames have every subsystem assigned to compare the product with a joint model.")
    notes = [*_format_gain_notes(imd.sufficiency), *notes, *(comparison.verdict for comparison in comparisons)]
    return IMDValidation(
        subsystems=imd.subsystems,
        timescales=timescales,
        rising=rising,
        sufficiency=imd.sufficiency,
        comparisons=comparisons,
        notes=notes,
        diagnostics=[*_diagnose_lags(imd, rising), *_diagnose_coupling(imd, comparisons, check)],
        n_samples=int(n_samples),
        seed=int(seed),
        collective_timescale=check.timescale if check else None,
        product_timescale=check.product_timescale if check else None,
        collective_is_slower=check is not None and check.is_slower,
    )
