"""Implied timescales as a function of the lag, and the choice of a lag from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble import time
from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.ensemble.time import Duration, Lag, format_frames, format_time, get_frame_duration, to_frames
from distmarkov.errors import DistmarkovError, format_items, require_choice, require_count
from distmarkov.markov.counting.counts import UNASSIGNED_RULES, Counts, count_transitions
from distmarkov.markov.estimation.intervals import compute_interval_scale, compute_percentile_interval, draw_lag_weights
from distmarkov.markov.estimation.resampling import fit_msm_eigenvalues
from distmarkov.markov.protocols import RefittableModel, require_model
from distmarkov.results.base import Result, declare_dimensions

_MAX_CONVERGED_GROWTH = 1.1  # a timescale that grows by at most this factor has converged
_MAX_TOLERATED_GROWTH = 1.3  # a significant growth by a larger factor means that the lag is too short
_MIN_SLOW_FRACTION = 0.2  # timescales below this fraction of the slowest do not affect the choice of lag


@dataclass(frozen=True, eq=False, repr=False)
class LagChoice(Result):
    """Represent the lag that `ImpliedTimescales.choose_lag` selected.

    Attributes
    ----------
    lag : int
        The lag, in frames.
    converged : bool
        True if the slow timescales have converged at `lag`.
    reason : str
        The explanation of the choice, for display.
    """

    lag: int
    converged: bool
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class ImpliedTimescales(Result):
    """Represent the slowest timescales of a model at several lags. They are constant where it is Markovian.

    Attributes
    ----------
    lags : ndarray of shape (n_lags,)
        The lags in frames, in increasing order.
    timescales : ndarray of shape (n_lags, k)
        The timescales in `time_unit`; NaN where a lag has too few connected states for a process.
    lower, upper : ndarray of shape (n_lags, k)
        The 95% bounds of `timescales`; also NaN at a lag with too few folds.
    samples : ndarray of shape (n_lags, n_samples, k)
        The timescales of the resamples. Lags with the same number of folds use the same fold weights.
    interval_scale : ndarray of shape (n_lags,)
        The factor by which the intervals are wider than the spread of the resamples.
    dropped_states : list of ndarray
        The labels outside the connected set of each lag.
    dropped_fractions : ndarray of shape (n_lags,)
        The fraction of the frames in `dropped_states`.
    dt : Duration or None
        The time between frames, if known.
    time_unit : str
        The unit of times.
    reversible : bool
        True if the models impose detailed balance.
    seed : int
        The seed of the resamples.
    """

    lags: Array = field(metadata=declare_dimensions("lag"))
    timescales: Array = field(metadata=declare_dimensions("lag", "process"))
    lower: Array = field(metadata=declare_dimensions("lag", "process"))
    upper: Array = field(metadata=declare_dimensions("lag", "process"))
    samples: Array = field(metadata=declare_dimensions("lag", "sample", "process"))
    interval_scale: Array = field(metadata=declare_dimensions("lag"))
    dropped_states: list[Array]
    dropped_fractions: Array = field(metadata=declare_dimensions("lag"))
    dt: Duration | None
    time_unit: str
    reversible: bool
    seed: int

    @property
    def lag_times(self) -> Array:
        """Return `lags` in `time_unit`."""
        return self.lags * get_frame_duration(self.dt, self.time_unit)

    @cached_property
    def _is_slow(self) -> Array:
        """Return the mask of `timescales` that exceed their lag and are comparable to that lag's slowest."""
        times, min_times = self.timescales, _MIN_SLOW_FRACTION * self.timescales[:, :1]
        return np.asarray(np.isfinite(times) & (times > self.lag_times[:, None]) & (times >= min_times))

    @cached_property
    def _resolved_rows(self) -> range:
        """Return the first consecutive rows that have a slow process. A slow process at a longer lag is noise."""
        is_resolved = [*self._is_slow.any(axis=1), True, False]
        start = is_resolved.index(True)
        return range(start, min(is_resolved.index(False, start), len(self.lags)))

    def _compute_growth(self, row: int, later_row: int) -> tuple[Array, Array]:
        """Compute the ratio of each slow timescale at `later_row` to that at `row`, and its lower 95% bound."""
        mask = self._is_slow[later_row] & (self.timescales[row] > 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = self.timescales[later_row, mask] / self.timescales[row, mask]
            samples = self.samples[later_row][:, mask] / self.samples[row][:, mask]
        if np.isnan(samples).all():
            return ratios, ratios
        return ratios, compute_percentile_interval(ratios, samples, self.interval_scale[later_row]).lower

    def is_too_short(self, lag: Lag) -> bool:
        """Test whether the slow timescales grow significantly beyond a lag.

        Parameters
        ----------
        lag : int or str
            The lag, in frames or with a unit. If it is not in `lags`, the next longer one is used.

        Returns
        -------
        bool
            True if a slow timescale is over 30% longer at a longer lag, at the lower 95% bound of that ratio.
        """
        row = int(np.searchsorted(self.lags, to_frames(lag, self.dt)))
        lower_bounds = (self._compute_growth(row, later)[1] for later in self._resolved_rows if later > row)
        return any(bounds.max(initial=1) > _MAX_TOLERATED_GROWTH for bounds in lower_bounds)

    def choose_lag(self) -> LagChoice:
        """Choose the shortest lag at which the slow timescales have converged.

        A lag is compared with the longer lags up to the first that is at least three times as long, or up to the last
        if that is at least twice as long. It has converged if no slow timescale grows significantly and by over 10%,
        and `is_too_short` is False. Insignificant growth is accepted up to 30%; more is accepted for processes other
        than the slowest, if no lag qualifies otherwise.

        Returns
        -------
        LagChoice
            The lag. If none has converged, it is the lag with the least growth, and `converged` is False.
        """
        rows, lags = self._resolved_rows, self.lags.tolist()
        if not rows:
            shortest = format_frames(lags[0], self.dt)
            reason = f"No lag has converged, as no process is slower than the lag; the shortest, {shortest}, is used."
            return LagChoice(lags[0], False, reason)
        noisy_candidates, fallbacks = [], []
        for row in rows:
            lag, lag_text = lags[row], self._format_lag(lags[row])
            later_rows = [later for later in rows if later > row and lags[later - 1] < 3 * lag]
            if not later_rows or (last_lag := lags[later_rows[-1]]) < 2 * lag:
                continue
            growths = [self._compute_growth(row, later) for later in later_rows]
            is_slowest_stable = all(np.all(ratios[:1] <= _MAX_TOLERATED_GROWTH) for ratios, _ in growths)
            ratios, lower_bounds = np.hstack(growths)
            max_ratio, too_short = ratios.max(initial=1), self.is_too_short(lag)
            percent = np.ceil(100 * (max_ratio - 1))
            growth = f"{percent:,.0f}% between lags of {lag_text} and {self._format_lag(last_lag)}"
            if is_slowest_stable and np.all((ratios <= _MAX_CONVERGED_GROWTH) | (lower_bounds <= 1)) and not too_short:
                suffix = ", which is within their noise" if max_ratio > _MAX_CONVERGED_GROWTH else ""
                reason = f"The slow timescales level off at {lag_text}: they grow by at most {growth}{suffix}."
                if max_ratio <= _MAX_TOLERATED_GROWTH:
                    return LagChoice(lag, True, reason)
                noisy_candidates.append((max_ratio, lag, reason))
            fallbacks.append((too_short, np.log(max_ratio) / np.log(last_lag / lag), growth, lag))
        if noisy_candidates:
            _, lag, reason = min(noisy_candidates)
            return LagChoice(lag, True, reason)
        if fallbacks:
            *_, growth, lag = min(fallbacks)
            return LagChoice(lag, False, f"No lag has converged: the slow timescales still grow, at best by {growth}.")
        reason = f"No lag has converged, as too few are shorter than the slowest process; {lag_text} is used."
        return LagChoice(lags[rows[-1]], False, reason)

    def _format_lag(self, lag: int) -> str:
        return format_time(lag * self.dt.value, self.dt.unit) if self.dt else format_frames(lag, None)

    def summary(self) -> Mapping[str, object]:
        """Summarize the timescales for display.

        Returns
        -------
        mapping of str to object
            The four slowest timescales at each lag, and the reason for the chosen lag.
        """
        rows = {
            f"at {self._format_lag(int(lag))}": ", ".join(format_time(value, self.time_unit) for value in values[:4])
            for lag, values in zip(self.lags, self.timescales, strict=True)
        }
        return {**rows, "lag": self.choose_lag().reason}


def default_lags(ens: Ensemble, n_lags: int = 10) -> list[int]:
    """Choose round lags that are evenly spaced on a logarithmic scale.

    The longest is at most a quarter of the frame-weighted median trajectory length, and leaves enough independent
    ranges for intervals. It is also at most 100,000 frames, because a pass holds that many in memory.

    Parameters
    ----------
    ens : Ensemble
        The trajectories.
    n_lags : int, default 10
        The maximum number of lags.

    Returns
    -------
    list of int
        The lags in frames, in increasing order.

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> default_lags(dm.from_arrays([np.zeros(5001, int)] * 12))
    [1, 2, 3, 5, 10, 20, 30, 50, 100, 200]
    """
    lengths = np.sort(require_ensemble(ens).lengths)
    ens.lag_frames(1)  # raises if the ensemble supports no lag
    median_length = lengths[np.searchsorted(np.cumsum(lengths), lengths.sum() / 2)]
    max_lag = max(1, min(median_length // 4, ens.n_frames // 200, 100_000))
    decades, n_lags = 10 ** np.arange(12), require_count("n_lags", n_lags)
    major_lags, minor_lags = np.outer(decades, [1, 2, 5]).ravel(), np.append(3 * decades, 4)
    major_lags, minor_lags = major_lags[major_lags <= max_lag], minor_lags[minor_lags <= max_lag]
    indices = np.linspace(0, len(major_lags) - 1, min(n_lags, len(major_lags))).round().astype(int)
    return sorted(int(lag) for lag in [*major_lags[indices], *minor_lags][:n_lags])


def resolve_counts(
    states: Ensemble | Counts | Sequence[Counts], lags: Sequence[Lag] | None, unassigned: str = "milestone"
) -> list[Counts]:
    """Return the counts at `lags` in increasing order: taken from a list, or counted with the rule `unassigned`."""
    require_choice("unassigned", unassigned, UNASSIGNED_RULES)
    if lags is not None and not time.is_collection(lags):
        raise DistmarkovError(f"lags={lags!r} must be a list, such as [1, 2, 5] (frames) or ['1 ns', '2 ns'].")
    if isinstance(states, Ensemble):
        frame_lags = states.lag_frames(default_lags(states) if lags is None else lags)
        return count_transitions(states, sorted(set(frame_lags)), unassigned)
    items = list(states) if isinstance(states, Sequence) and time.is_collection(states) else [states]
    counts_by_lag = {item.lag: item for item in items if isinstance(item, Counts)}
    frame_durations = {counts.dt for counts in counts_by_lag.values()}
    if len(counts_by_lag) < len(items) or len(frame_durations) != 1:
        names = [f"counts at lag {item.lag}" if isinstance(item, Counts) else type(item).__name__ for item in items]
        actual = format_items(names) or "an empty list"
        raise DistmarkovError(f"states must be an ensemble of states, or its counts at different lags; found {actual}.")
    (dt,) = frame_durations
    selected_lags = sorted(counts_by_lag if lags is None else {to_frames(lag, dt) for lag in lags})
    if missing_lags := [lag for lag in selected_lags if lag not in counts_by_lag]:
        raise DistmarkovError(f"states has no counts at the lags {format_items(missing_lags)} (frames). Add them.")
    return [counts_by_lag[lag] for lag in selected_lags]


def implied_timescales(
    states: Ensemble | Sequence[Counts],
    lags: Sequence[Lag] | None = None,
    *,
    k: int = 5,
    n_samples: int = 100,
    seed: int = 0,
    reversible: bool = True,
    unit: str | None = None,
    model: RefittableModel | None = None,
    unassigned: str | None = None,
) -> ImpliedTimescales:
    """Compute the slowest timescales of a model at each lag, with 95% intervals.

    Parameters
    ----------
    states : Ensemble or sequence of Counts
        An ensemble of states, which is counted at all lags together, or its counts at several lags.
    lags : sequence of int or str, optional
        An int is frames; a string such as ``"5 ns"`` is physical. By default, `default_lags` or those of the counts.
    k : int, default 5
        The maximum number of timescales at each lag.
    n_samples : int, default 100
        The number of bootstrap resamples of the folds; 0 for no intervals.
    seed : int, default 0
        The seed of the resamples.
    reversible : bool, default True
        If True, the MSMs impose detailed balance. It is ignored if `model` is passed.
    unit : str, optional
        The unit of times. By default, that of `dt`, or frames.
    model : RefittableModel, optional
        A model whose settings are used at every lag: for a latent model, its rank, method, starts and seed.
        By default each lag has an MSM.
    unassigned : {"milestone", "split"}, optional
        The rule for unassigned frames (-1), as in `count_transitions`. By default that of `model`, or else
        "milestone". It is ignored if `states` is a sequence of counts.

    Returns
    -------
    ImpliedTimescales
        The timescales and their intervals.

    Raises
    ------
    DistmarkovError
        If `states` has no counts at one of `lags`, or a parameter is invalid.

    References
    ----------
    .. [1] Swope, Pitera and Suits, "Describing protein folding kinetics by molecular dynamics simulations.
       1. Theory", J. Phys. Chem. B 108, 6571 (2004).

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> flips = np.random.default_rng(0).random(100_000) < 0.01
    >>> its = implied_timescales(dm.from_arrays([np.cumsum(flips) % 2]), [1, 2, 5, 10])
    >>> bool(its.lower[0, 0] < -1 / np.log(0.98) < its.upper[0, 0]), its.choose_lag().lag
    (True, 1)
    """
    model = None if model is None else require_model(model)
    if unassigned is None:
        unassigned = "milestone" if model is None else model.counts.unassigned
    k, counts_by_lag = require_count("k", k), resolve_counts(states, lags, unassigned)
    dt, n_lags = counts_by_lag[0].dt, len(counts_by_lag)
    frame_duration = get_frame_duration(dt, unit)
    weights = draw_lag_weights(counts_by_lag, n_samples, seed, "the implied timescales")
    if model is None:
        fits = fit_msm_eigenvalues(counts_by_lag, weights, k, reversible)
    else:
        fits, reversible = model.refit_eigenvalues(counts_by_lag, weights, k), model.is_reversible
    k = max(len(fit.values) for fit in fits)
    timescales, lower, upper = np.full((3, n_lags, k), np.nan)
    samples, dropped_states, dropped_fractions = np.full((n_lags, n_samples, k), np.nan), [], np.empty(n_lags)
    scales = np.array([compute_interval_scale(counts) for counts in counts_by_lag])
    for row, (counts, fit) in enumerate(zip(counts_by_lag, fits, strict=True)):
        dropped_states.append(np.delete(counts.states, fit.active_indices))
        dropped_fractions[row] = np.delete(counts.histogram, fit.active_indices).sum()
        timescales[row, : len(fit.values)] = time.convert_to_timescales(fit.values, counts.lag * frame_duration)
        if len(fit.moduli):
            samples[row] = time.convert_to_timescales(fit.moduli[:, :k], counts.lag * frame_duration)
            interval = compute_percentile_interval(timescales[row], samples[row], scales[row])
            lower[row], upper[row] = interval.lower, interval.upper
    return ImpliedTimescales(
        lags=np.array([counts.lag for counts in counts_by_lag]),
        timescales=timescales,
        lower=lower,
        upper=upper,
        samples=samples,
        interval_scale=scales,
        dropped_states=dropped_states,
        dropped_fractions=dropped_fractions,
        dt=dt,
        time_unit=unit or time.get_time_unit(dt),
        reversible=bool(reversible),
        seed=int(seed),
    )
