"""The Chapman-Kolmogorov test, which compares P(lag)^s with P(s * lag)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from distmarkov.arrays import Array
from distmarkov.diagnostics import warn
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.time import Duration, Lag, format_frames, get_frame_duration, get_time_unit
from distmarkov.errors import DistmarkovError, format_items, require_count
from distmarkov.markov.analysis.labels import assign_sets, build_indicator_matrix, group_labels
from distmarkov.markov.analysis.metastable import StateSets
from distmarkov.markov.analysis.observables import require_state_values
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.estimation.intervals import compute_interval_scale, compute_percentile_interval, draw_lag_weights
from distmarkov.markov.protocols import RefittableModel, require_model
from distmarkov.markov.validation.timescales import resolve_counts
from distmarkov.results.base import Result, declare_dimensions

_MAX_STANDARD_ERRORS = 3  # 3 rather than 2, because every pair of sets is compared at every lag
_PROBABILITY_DIMENSIONS = declare_dimensions("lag", "set", "target_set")


@dataclass(frozen=True, eq=False, repr=False)
class ChapmanKolmogorov(Result):
    """Represent the predicted and the estimated transition probabilities between sets, at multiples of the lag.

    Attributes
    ----------
    lags : ndarray of shape (n_lags,)
        The model's lag, then its multiples, in frames.
    sets : list of list of int
        The labels in each set, by largest membership.
    predicted : ndarray of shape (n_lags, n_sets, n_sets)
        The probability from the row's set to the column's, from powers of the model.
    predicted_lower, predicted_upper : ndarray of shape (n_lags, n_sets, n_sets)
        The 95% bounds of `predicted`; NaN if there are too few folds.
    estimated : ndarray of shape (n_lags, n_sets, n_sets)
        The same probability, from the counts at each lag.
    estimated_lower, estimated_upper : ndarray of shape (n_lags, n_sets, n_sets)
        The 95% bounds of `estimated`; NaN at a lag with too few folds.
    errors : ndarray of shape (n_lags, n_sets, n_sets)
        The standard error of the difference: the larger of the bootstrap error and the binomial error.
    tolerance : float
        The difference in probability that is always accepted.
    dt : Duration or None
        The time between frames, if known.
    time_unit : str
        The unit of `lag_times`.
    n_samples : int
        The number of resamples; 0 if no lag has enough folds.
    seed : int
        The seed of the resamples.
    """

    lags: Array = field(metadata=declare_dimensions("lag"))
    sets: list[list[int]]
    predicted: Array = field(metadata=_PROBABILITY_DIMENSIONS)
    predicted_lower: Array = field(metadata=_PROBABILITY_DIMENSIONS)
    predicted_upper: Array = field(metadata=_PROBABILITY_DIMENSIONS)
    estimated: Array = field(metadata=_PROBABILITY_DIMENSIONS)
    estimated_lower: Array = field(metadata=_PROBABILITY_DIMENSIONS)
    estimated_upper: Array = field(metadata=_PROBABILITY_DIMENSIONS)
    errors: Array = field(metadata=_PROBABILITY_DIMENSIONS)
    tolerance: float
    dt: Duration | None
    time_unit: str
    n_samples: int
    seed: int

    @property
    def lag_times(self) -> Array:
        """Return `lags` in `time_unit`."""
        return self.lags * get_frame_duration(self.dt)

    @property
    def deviations(self) -> Array:
        """Return ``abs(predicted - estimated)``, with 0 for a set that is outside a lag's connected set."""
        return np.nan_to_num(np.abs(self.predicted - self.estimated))

    @property
    def largest_deviation(self) -> float:
        """Return the maximum of `deviations` over all pairs of sets and all lags."""
        return float(self.deviations.max())

    @property
    def thresholds(self) -> Array:
        """Return the largest deviation that passes: `tolerance`, or three standard errors if that is more."""
        return np.asarray(np.fmax(self.tolerance, _MAX_STANDARD_ERRORS * self.errors))

    @property
    def passed(self) -> bool:
        """Return True if every deviation is within its entry of `thresholds`."""
        return bool(np.all(self.deviations <= self.thresholds))

    def summary(self) -> Mapping[str, object]:
        """Summarize the test for display.

        Returns
        -------
        mapping of str to object
            The outcome, the lags and the largest deviation.
        """
        row, source, target = np.unravel_index(np.argmax(self.deviations), self.predicted.shape)
        return {
            "passed": self.passed,
            "lags": f"{format_items(self.lags)} frames",
            "largest deviation": f"{self.largest_deviation:.3f}, from set {source} to set {target} after "
            f"{format_frames(int(self.lags[row]), self.dt)}",
        }


def ck_lags(ens: Ensemble, lag: Lag, n_lags: int = 5) -> list[int]:
    """Choose the lags of a Chapman-Kolmogorov test.

    Parameters
    ----------
    ens : Ensemble
        The trajectories.
    lag : int or str
        The model's lag. An int is frames; a string such as ``"5 ns"`` is physical.
    n_lags : int, default 5
        The maximum number of lags, including `lag`.

    Returns
    -------
    list of int
        The multiples of `lag` in frames, up to half the length of the longest trajectory; always at least two.
    """
    base_lag = ens.lag_frames(lag)[0]
    return [base_lag * step for step in range(1, max(2, min(n_lags, int(ens.lengths.max()) // 2 // base_lag)) + 1)]


def _build_memberships(states: Array, sets: StateSets | Array) -> Array:
    if isinstance(sets, np.ndarray) and sets.ndim == 2 and sets.dtype.kind == "f":
        memberships = require_state_values(sets, len(states), "sets")
        if not (memberships.size and np.all((memberships >= 0) & (memberships <= 1))):
            raise DistmarkovError("sets is a float array with values outside [0, 1]; expected memberships.")
        return memberships
    return np.asarray(build_indicator_matrix(*assign_sets(states, sets)).toarray())


def _collect_test_counts(model: RefittableModel, states: Ensemble | Sequence[Counts], n_lags: int) -> list[Counts]:
    """Return the observed counts of `model`, followed by those of `states` at multiples of its lag."""
    lags = ck_lags(states, model.lag, require_count("n_lags", n_lags, 2))[1:] if isinstance(states, Ensemble) else None
    candidates = resolve_counts(states, lags, model.get_observed_counts().unassigned)
    multiples = [counts for counts in candidates if counts.lag > model.lag and counts.lag % model.lag == 0]
    if not multiples:
        raise DistmarkovError(f"states has no counts at a multiple of model.lag. Count at {2 * model.lag} frames.")
    remedy = "Pass the states that the model was fitted to."
    if len(missing_labels := np.setdiff1d(model.observed_states, multiples[0].states)):
        raise DistmarkovError(f"states lacks the model's labels {format_items(missing_labels)}. {remedy}")
    if multiples[0].dt != model.dt:
        raise DistmarkovError(f"states.dt={multiples[0].dt} must equal model.dt={model.dt}. {remedy}")
    return [model.get_observed_counts(), *multiples]


def chapman_kolmogorov(
    model: RefittableModel,
    states: Ensemble | Sequence[Counts],
    sets: StateSets | Array | None = None,
    *,
    n_lags: int = 5,
    n_samples: int = 100,
    seed: int = 0,
    tolerance: float = 0.05,
) -> ChapmanKolmogorov:
    """Compare the predictions of a model at multiples of its lag with estimates from the counts at those lags.

    Parameters
    ----------
    model : RefittableModel
        An MSM, which is compared with an MSM at each lag; or a latent model, which is compared with the row-normalised
        counts, because a refit would repeat the error of too few latent states and so conceal it. An HMM predicts
        the observed labels through its emissions, and is compared with the pooled counts.
    states : Ensemble or sequence of Counts
        The states that `model` was fitted to, or their counts at several lags, of which the multiples are used.
    sets : iterable of iterable of int, MetastableSets, or float ndarray of shape (n_states, n_sets), optional
        Disjoint sets of labels, or fuzzy memberships. By default, ``model.pcca()``. For an HMM they are over its
        `observed_states`, and by default each label is with its most probable hidden state.
    n_lags : int, default 5
        If `states` is an ensemble, the number of multiples, including the lag itself.
    n_samples : int, default 100
        The number of bootstrap resamples; 0 for no intervals.
    seed : int, default 0
        The seed of the resamples.
    tolerance : float, default 0.05
        The difference in probability that is accepted even if it is statistically significant.

    Returns
    -------
    ChapmanKolmogorov
        The probabilities, their intervals and the outcome. There is a warning if the test cannot fail.

    Raises
    ------
    DistmarkovError
        If `states` does not match `model` or has no counts at a multiple of its lag, or a parameter is invalid.

    References
    ----------
    .. [1] Prinz et al., "Markov models of molecular kinetics: generation and validation",
       J. Chem. Phys. 134, 174105 (2011).
    """
    require_model(model)
    if not (isinstance(tolerance, Real) and 0 <= tolerance <= 1):
        raise DistmarkovError(f"tolerance={tolerance!r} must be a probability, such as 0.05.")
    counts_by_lag, labels = _collect_test_counts(model, states, n_lags), model.observed_states
    memberships = _build_memberships(labels, model.group_observed_states() if sets is None else sets)
    lags, n_sets = np.array([counts.lag for counts in counts_by_lag]), memberships.shape[1]
    if sets is None and n_sets == 1:
        message = "The model has no slow process that separates its states, so the test cannot fail."
        warn("uninformative_test", message, "Pass sets explicitly.", n_sets=n_sets)
    weights = draw_lag_weights(counts_by_lag, n_samples, seed, "the Chapman-Kolmogorov test")

    # Along the first axis of `predictions` and of each of `estimates`, the resamples follow the point estimate.
    predictions = model.predict_set_transitions(memberships, counts_by_lag, weights[0])
    estimates = model.estimate_set_transitions(memberships, counts_by_lag, weights, predictions[:, 0])
    if not np.isfinite([samples[0] for samples in estimates[1:]]).any():
        message = "No set has both weight in the model and transitions at a longer lag, so the test cannot fail."
        warn("uninformative_test", message, "Pass sets of recurrent states.", n_sets=n_sets)

    scales = [compute_interval_scale(counts) for counts in counts_by_lag]
    predicted = compute_percentile_interval(predictions[0], predictions[1:], scales[0], probability=True)
    estimated, lower, upper, errors = np.empty((4, len(lags), n_sets, n_sets))
    set_visits = counts_by_lag[0].visits[np.searchsorted(counts_by_lag[0].states, labels)] @ memberships
    for row, samples in enumerate(estimates):
        interval = compute_percentile_interval(samples[0], samples[1:], scales[row], probability=True)
        estimated[row], lower[row], upper[row] = interval.estimate, interval.lower, interval.upper
        # All resamples agree on a set that was visited once, so the binomial error of its starts is a lower bound.
        mean = np.clip((predictions[0, row] + samples[0]) / 2, 0, 1)
        errors[row] = np.sqrt(mean * (1 - mean) / np.maximum(set_visits / lags[row], 1)[:, None])
        if len(samples) == len(predictions) > 1:
            differences = np.ma.masked_invalid(samples[1:] - predictions[1:, row])
            errors[row] = np.maximum(errors[row], scales[row] * differences.std(axis=0).filled(0))
    return ChapmanKolmogorov(
        lags=lags,
        sets=group_labels(labels, np.where(memberships.any(axis=1), memberships.argmax(axis=1), -1), n_sets),
        predicted=predicted.estimate,
        predicted_lower=predicted.lower,
        predicted_upper=predicted.upper,
        estimated=estimated,
        estimated_lower=lower,
        estimated_upper=upper,
        errors=errors,
        tolerance=float(tolerance),
        dt=model.dt,
        time_unit=get_time_unit(model.dt),
        n_samples=max(map(len, weights)),
        seed=int(seed),
    )
