"""Bootstrap fold weights, and the 95% intervals that are computed from the resamples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from distmarkov.arrays import Array
from distmarkov.diagnostics import warn
from distmarkov.errors import DistmarkovError, format_items, require_count
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.linalg.transitions import Transitions
from distmarkov.results.base import Result

# Maps the indices of a resample's recurrent states among the model's states, and its chain on them, to a vector.
ChainStatistic = Callable[[Array, Transitions], Array]

MIN_FOLDS = 5
MIN_SAMPLES = 20
MAX_SAMPLES = 100_000

_MAX_LOG = 1e6  # replaces an infinite logarithm, so that quantiles can be interpolated


@dataclass(frozen=True, eq=False, repr=False)
class Interval(Result):
    """Represent estimates with their 95% confidence intervals.

    Attributes
    ----------
    estimate : ndarray
        The point estimates.
    lower, upper : ndarray
        The bounds, with the shape of `estimate`; NaN where there is no interval.
    """

    estimate: Array
    lower: Array
    upper: Array

    def __str__(self) -> str:
        items = [
            f"{estimate:.4g}" + ("" if np.isnan(lower) else f" ({lower:.3g} to {upper:.3g})")
            for estimate, lower, upper in zip(self.estimate.flat[:4], self.lower.flat, self.upper.flat, strict=False)
        ]
        return ", ".join(items + ["..."] * (self.estimate.size > 4))

    def summary(self) -> Mapping[str, object]:
        """Summarize the intervals for display.

        Returns
        -------
        mapping of str to object
            The first four estimates with their bounds.
        """
        return {"estimate (95% interval)": str(self)}


@dataclass(frozen=True, eq=False)
class Resamples:
    """Hold the results of refitting a model to its resamples.

    Attributes
    ----------
    moduli : ndarray of shape (n_samples, k)
        The eigenvalue moduli of the slowest processes; 0 for a process that a resample lacks.
    statistics : ndarray of shape (n_samples, n_values)
        The values of a `ChainStatistic`.
    populations : Interval of shape (n_states,)
        The stationary distribution, with its interval.
    """

    moduli: Array
    statistics: Array
    populations: Interval


@dataclass(frozen=True, eq=False)
class LeadingEigenvalues:
    """Hold the leading non-stationary eigenvalues of a model at one lag.

    Attributes
    ----------
    active_indices : ndarray of shape (n_recurrent,)
        The indices of the model's recurrent states in the counts.
    values : ndarray of shape (n_processes,)
        The eigenvalues, by decreasing modulus.
    moduli : ndarray of shape (n_samples, k)
        The eigenvalue moduli of the resamples.
    """

    active_indices: Array
    values: Array
    moduli: Array


def draw_fold_weights(counts: Counts, n_samples: int, seed: int) -> Array:
    """Draw the multiplicity of each fold in each resample, (n_samples, n_folds); no rows with too few folds."""
    if 0 < require_count("n_samples", n_samples, 0) < MIN_SAMPLES or n_samples > MAX_SAMPLES:
        raise DistmarkovError(f"n_samples={n_samples} must be {MIN_SAMPLES} to {MAX_SAMPLES:,}, or 0 for no intervals.")
    is_nonempty = counts.by_fold.sum(axis=0) > 0
    n_folds = int(is_nonempty.sum())
    rng = np.random.default_rng(require_count("seed", seed, 0))
    return rng.multinomial(n_folds, is_nonempty / n_folds, n_samples * (n_folds >= MIN_FOLDS)).astype(np.float64)


def draw_lag_weights(counts_by_lag: Sequence[Counts], n_samples: int, seed: int, subject: str) -> list[Array]:
    """Draw the fold weights at each lag. Warn of the lags with too few folds for intervals on `subject`."""
    weights = [draw_fold_weights(counts, n_samples, seed) for counts in counts_by_lag]
    if n_samples and (lags := [counts.lag for row, counts in enumerate(counts_by_lag) if not len(weights[row])]):
        warn_too_few_folds(f" on {subject} at the lags {format_items(lags)} (frames)", lags)
    return weights


def warn_too_few_folds(context: str = "", lags: list[int] | None = None) -> None:
    """Warn that counts cannot be resampled. `context` is inserted in the message, and `lags` are in frames."""
    message = (
        f"There are no error bars{context}: resampling needs at least {MIN_FOLDS} folds, which are whole "
        "trajectories or ranges of 20 lags or more."
    )
    warn("insufficient_folds", message, "Use more data or a shorter lag.", min_folds=MIN_FOLDS, lags=lags)


def compute_interval_scale(counts: Counts) -> float:
    """Compute the factor by which an interval must be wider than the spread of the resamples of `counts`.

    Resamples of F folds underestimate the standard deviation by sqrt((F - 1) / F), and Student's t accounts for the
    uncertainty of that estimate. F is the effective number of folds, which is smaller if their sizes differ.
    """
    sizes = counts.by_fold.sum(axis=0).astype(np.float64)
    n_folds = max(sizes.sum() ** 2 / (sizes @ sizes), 2.0)
    return float(np.sqrt(n_folds / (n_folds - 1)) * special.stdtrit(n_folds - 1, 0.975) / special.ndtri(0.975))


def compute_percentile_interval(
    estimate: Array, samples: Array, scale: float, *, probability: bool = False
) -> Interval:
    """Compute the central 95% of `samples` along the first axis, widened by `scale` and to contain `estimate`.

    It is widened on the log scale, or on the logit scale if `probability`. A NaN sample is undetermined, and counts
    as an extreme value for both bounds.
    """
    if not len(samples):
        return Interval(estimate, np.full_like(estimate, np.nan), np.full_like(estimate, np.nan))
    with np.errstate(divide="ignore", over="ignore"):
        log_samples, log_estimate = (
            np.clip(special.logit(np.clip(values, 0, 1)) if probability else np.log(values), -_MAX_LOG, _MAX_LOG)
            for values in (samples, estimate)
        )
        bounds = []
        for level, sign in ((0.025, -1), (0.975, 1)):
            imputed = np.where(np.isnan(log_samples), sign * _MAX_LOG, log_samples)
            # With Weibull's plotting positions, the expected tail probability is exactly `level`.
            median, quantile = np.quantile(imputed, [0.5, level], axis=0, method="weibull")
            offset = scale * (quantile - median)
            # If the bound would fall on the wrong side of the estimate, apply the offset to the estimate instead.
            center = np.where(sign * (median + offset) < sign * log_estimate, log_estimate, median)
            bounds.append((special.expit if probability else np.exp)(center + offset))
    return Interval(estimate, np.minimum(bounds[0], estimate), np.maximum(bounds[1], estimate))
