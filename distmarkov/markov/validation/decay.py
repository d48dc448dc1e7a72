"""A test of a model's timescales against the decay of autocorrelations between two lags.

A poor discretisation, or overlap between states, multiplies a slow function's autocorrelation by a constant below 1,
which shortens the timescale of a Markov model. The constant cancels in the ratio of the autocorrelations at two lags,
which gives a decay time without this bias. For reversible dynamics no such time exceeds the true slowest timescale.
Arrays of samples hold the point estimate, followed by its value in each resample of the folds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.markov.analysis.labels import locate_labels
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.estimation.intervals import compute_interval_scale, draw_fold_weights
from distmarkov.markov.linalg.connectivity import compute_entry_rows
from distmarkov.markov.protocols import AnalyzableModel

MAX_PROCESSES = 8

_SEARCHED_PROCESSES = 3  # from each lag's model, in the search for a process that another model misses
_SIGNIFICANCE = 4  # standard errors by which an autocorrelation must exceed 0
_MIN_AUTOCORRELATION_RATIO = 0.1  # below this, traces of slower processes dominate a function's decay
_OWN_STANDARD_ERRORS, _SEARCH_STANDARD_ERRORS = 2, 3  # the search makes many more comparisons


@dataclass(frozen=True, eq=False)
class BiasEstimate:
    """For each process of a model: a lower bound on the fraction by which its timescale is too short.

    `relative_errors` are the standard errors of the timescales, and `resolution` is the smallest bias of the slowest
    that the test would have detected; it is infinite where the test could not have failed.
    """

    lower_bounds: Array
    relative_errors: Array
    resolution: float


def _compute_spread(samples: Array) -> Array:
    """Return the standard deviation of the resamples. It is infinite if over half are undetermined."""
    values = np.ma.masked_invalid(samples[1:])
    return np.where(2 * values.count(axis=0) > len(values), values.std(axis=0).filled(np.inf), np.inf)


class FoldCorrelator:
    """Compute autocorrelations of functions of the states from the counts at one lag, for each row of fold weights."""

    def __init__(self, counts: Counts, weights: Array) -> None:
        self._states, self._weights = counts.states, np.vstack([np.ones(counts.n_folds), weights])
        entries, n_states = counts.by_fold.tocoo(), len(counts.states)
        rows = entries.col.astype(np.int64) * n_states + compute_entry_rows(counts.matrix)[entries.row]
        coordinates = rows, counts.matrix.indices[entries.row]
        self._stacked = sparse.csr_array(
            (entries.data.astype(float), coordinates), (counts.n_folds * n_states, n_states)
        )

    def correlate(self, states: Array, functions: Array) -> Array:
        """Return the slope of each function on its earlier value, of shape (1 + n_samples, n_functions).

        For an eigenfunction this is the eigenvalue, in or out of equilibrium. Only pairs in `states` count.
        """
        indices, is_known = locate_labels(states, self._states)
        values = np.column_stack([is_known, functions[indices] * is_known[:, None]])
        propagated = (self._stacked @ values).reshape(-1, *values.shape)
        row_sums, ends, starts = propagated[:, :, 0], propagated[:, :, 1:], values[:, 1:].conj()
        fold_sums = (
            row_sums @ values[:, :1],
            row_sums @ starts,
            values[:, 0] @ ends,
            row_sums @ np.abs(starts) ** 2,
            np.einsum("ik,fik->fk", starts, ends),
        )
        count, start_sum, end_sum, square_sum, product_sum = (self._weights @ sums for sums in fold_sums)
        with np.errstate(divide="ignore", invalid="ignore"):
            variance = (square_sum - np.abs(start_sum) ** 2 / count).real
            slopes = (product_sum - start_sum * end_sum / count) / np.where(
                variance > 1e-9 * square_sum, variance, np.nan
            )
        return np.asarray(np.where(np.iscomplex(functions).any(axis=0), np.abs(slopes), slopes.real))


class DecayProfile:
    """The decay of the slow eigenfunctions of Markov models at several lags, whose counts have the same folds."""

    def __init__(self, models: Sequence[AnalyzableModel], counts: Sequence[Counts], n_samples: int, seed: int) -> None:
        self.lags = np.array([lag_counts.lag for lag_counts in counts])
        self.weights, self._scale = draw_fold_weights(counts[0], n_samples, seed), compute_interval_scale(counts[0])
        self._correlators = [FoldCorrelator(lag_counts, self.weights) for lag_counts in counts]
        self._n_pairs = float(counts[0].matrix.sum())
        self._curves = [
            self.compute_curves(row, model.states, model.eigenfunctions(MAX_PROCESSES))
            for row, model in enumerate(models)
        ]

    def compute_curves(self, row: int, states: Array, functions: Array) -> Array:
        """Return the autocorrelations from the lag of `row` on, of shape (1 + n_samples, n_lags - row, n_functions)."""
        return np.stack([correlator.correlate(states, functions) for correlator in self._correlators[row:]], axis=1)

    def get_model_curves(self, row: int) -> Array:
        """Return `compute_curves` of the eigenfunctions of the model at the lag of `row`."""
        return self._curves[row]

    def _compute_rates(self, curves: Array) -> Array:
        """Return the decay rates from the first lag of `curves` to each later one; NaN once the decay ends in noise."""
        lags, first, later = self.lags[-curves.shape[1] :], curves[:, :1], curves[:, 1:]
        is_significant = later[0] > np.maximum(
            _SIGNIFICANCE * self._scale * _compute_spread(later), _MIN_AUTOCORRELATION_RATIO * first[0]
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            rates = np.log(first / later) / (lags[1:] - lags[0])[:, None]
        return np.where(np.logical_and.accumulate(is_significant & (first[0] > 0)), rates, np.nan)

    @cached_property
    def _searched_rates(self) -> Array:
        rates = (self._compute_rates(curves[..., :_SEARCHED_PROCESSES]) for curves in self._curves)
        return np.hstack([values.reshape(len(values), -1) for values in rates])

    def _convert_to_times(self, rates: Array) -> Array:
        """Return the longest decay time along axis 1, shortened by one standard error; 0 if there is none."""
        upper = rates[0] + self._scale * _compute_spread(rates)
        return np.asarray(1 / np.where(upper > 0, upper, np.inf).min(axis=0, initial=np.inf))

    @property
    def slowest_time(self) -> float:
        """Return the longest decay time of any model's slow functions, in frames."""
        return float(self._convert_to_times(self._searched_rates))

    def estimate_times(self, row: int) -> Array:
        """Return the decay time of each eigenfunction of the model at the lag of `row`, in frames."""
        return self._convert_to_times(self._compute_rates(self._curves[row]))

    def _bound_bias(self, rates: Array, model_rates: Array, n_errors: float) -> tuple[float, float]:
        """Return the largest lower bound on the bias over the columns of `rates`, and the narrowest margin of error."""
        with np.errstate(divide="ignore", invalid="ignore"):
            biases = (model_rates[:, None] - rates) / model_rates[0]
            margins = n_errors * self._scale * _compute_spread(biases)
            return float(np.fmax.reduce(biases[0] - margins, initial=0)), float(margins.min(initial=np.inf))

    def _estimate_tail_bias(self, curves: Array, model_rate: float) -> float:
        """Return the bias that an autocorrelation shows by outlasting the model's fivefold timescale.

        A process with one or two transitions vanishes from many resamples, so only this comparison detects it.
        """
        lags, values = self.lags[-curves.shape[1] :], curves[0, :, 0]
        if not (lags[-1] * model_rate > 5 and values[0] > 0):
            return 0.0
        if not values[-1] > max(0.1, 5 * np.sqrt(2 / (model_rate * self._n_pairs))):
            return 0.0
        return float(min(1, 1 - np.log(values[0] / values[-1]) / max(1, lags[-1] - lags[0]) / model_rate))

    def estimate_bias(self, curves: Array, model_rates: Array) -> BiasEstimate:
        """Compare a model's rates per frame, (1 + n_samples, n_processes), with the `curves` of its eigenfunctions.

        The slowest rate is also compared with the decay of the eigenfunctions at every other lag.
        """
        rates = self._compute_rates(curves)
        bounds, margins = np.array(
            [self._bound_bias(rates[..., k], model_rates[:, k], _OWN_STANDARD_ERRORS) for k in range(rates.shape[2])]
        ).T
        searched_bound = self._bound_bias(self._searched_rates, model_rates[:, 0], _SEARCH_STANDARD_ERRORS)[0]
        bounds[0] = max(bounds[0], searched_bound, self._estimate_tail_bias(curves, model_rates[0, 0]))
        with np.errstate(divide="ignore", invalid="ignore"):
            relative_errors = self._scale * _compute_spread(model_rates) / model_rates[0]
        return BiasEstimate(np.minimum(bounds, 1), np.nan_to_num(relative_errors, posinf=0), float(margins[0]))
