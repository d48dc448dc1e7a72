"""The one answer of a study: its timescales, and the populations, passage times and rates of its metastable sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.time import convert_to_timescales, format_time, get_frame_duration, get_time_unit
from distmarkov.markov import MSM, ChapmanKolmogorov, Counts, Flux, Interval, MetastableSets, chapman_kolmogorov
from distmarkov.markov.analysis.labels import group_labels
from distmarkov.markov.analysis.passage import compute_set_passage_steps
from distmarkov.markov.analysis.set_kinetics import find_cores, interpolate_set_kinetics
from distmarkov.markov.counting.counts import count_at_lags
from distmarkov.markov.estimation.intervals import (
    compute_interval_scale,
    compute_percentile_interval,
    draw_fold_weights,
)
from distmarkov.markov.linalg.transitions import Transitions
from distmarkov.markov.protocols import RefittableModel
from distmarkov.markov.validation.sampling_diagnostics import compute_sampling_diagnostics, compute_timescale_errors
from distmarkov.results.base import Result, format_numbers
from distmarkov.study.metastable import compute_slowest_flux, map_to_observed_states
from distmarkov.study.model_selection import TIMESCALE_RANGE, ModelSelection

MAX_TIMESCALES = 5

_MAX_NOISE_SHIFT = 0.03
_MIN_TEST_WINDOWS = 100  # five folds of 20 lags
_MAX_TEST_STEPS = 100_000


@dataclass(frozen=True, eq=False, repr=False)
class Kinetics(Result):
    """Hold the kinetics that a study reports, from the simplest model that is not measurably biased.

    Attributes
    ----------
    model : {"msm", "hmm", "product"}
        The kind of model.
    reason : str
        Why that model was selected.
    lag : int
        The model's lag, in frames. For a product it is that of the slowest subsystem.
    time_unit : str
        The unit of the times, and the inverse of the unit of the rates.
    timescales : Interval of shape (n_processes,)
        The relaxation times that are resolved and not measurably biased, slowest first: up to five that lie
        between the sets or within a factor of 30 of the slowest. The slowest is always given.
    timescale_samples : ndarray of shape (n_samples, n_processes)
        The timescales of the resamples.
    model_sets : MetastableSets
        The metastable sets over the model's own states. For a product they are the sets of the slowest subsystem.
    set_states, core_states : list of list of int
        The state labels in each set, and in its core.
    populations : Interval of shape (n_sets,)
        The equilibrium probability of each set.
    mfpt : Interval of shape (n_sets, n_sets)
        The mean first passage time from the core of the row's set to the core of the column's.
    rates : Interval of shape (n_sets, n_sets)
        The rate from the row's set to the column's. Each row of the estimate sums to 0.
    process_transitions : ndarray of shape (n_processes,)
        How often each process was crossed, in its rarer direction.
    set_transitions : ndarray of shape (n_sets,)
        How often each set was entered, or left if that is rarer.
    flux : Flux or None
        The flux between the cores at the two ends of the slowest process, over the states of `model_sets`.
    ck_test : ChapmanKolmogorov or None
        The test of the model on these sets, up to its slowest timescale if the runs are long enough.
    selection : ModelSelection or None
        The test that selected the model. None for a study of release 0.1.0, which reports its MSM.
    subsystem : int or None
        For a product, the index of the slowest subsystem, whose labels `set_states` holds.
    """

    model: str
    reason: str
    lag: int
    time_unit: str
    timescales: Interval
    timescale_samples: Array
    model_sets: MetastableSets
    set_states: list[list[int]]
    core_states: list[list[int]]
    populations: Interval
    mfpt: Interval
    rates: Interval
    process_transitions: Array
    set_transitions: Array
    flux: Flux | None
    ck_test: ChapmanKolmogorov | None = None
    selection: ModelSelection | None = None
    subsystem: int | None = None

    @property
    def sets(self) -> list[str]:
        """Return the name of each metastable set."""
        return [f"set {index}" for index in range(len(self.set_states))]

    def summary(self) -> Mapping[str, object]:
        """Summarize the kinetics for display.

        Returns
        -------
        mapping of str to object
            The printed entries.
        """
        return {
            "model": f"{self.model} ({self.reason})",
            "timescales": ", ".join(format_time(time, self.time_unit) for time in self.timescales.estimate),
            "populations": format_numbers(self.populations.estimate, 8),
        }


def _compute_set_statistics(
    assignments: Array, cores: Array, n_sets: int, lag: int, active_indices: Array, chain: Transitions
) -> Array:
    """Return the populations of the sets, then their flattened passage times and rates, in frames."""
    populations = np.bincount(assignments[active_indices] + 1, chain.stationary, n_sets + 1)[1:]
    steps = compute_set_passage_steps(chain, cores[active_indices], n_sets)
    is_present = np.ix_(*[np.isfinite(np.diag(steps))] * 2)
    matrices = np.full((2, n_sets, n_sets), np.nan)
    if is_present[0].size > 1:
        matrices[0][is_present], matrices[1][is_present] = interpolate_set_kinetics(steps[is_present], lag)
    return np.append(populations, matrices)


def _compute_matrix_interval(samples: Array, scale: float) -> Interval:
    """Return the interval of a matrix of times or rates, whose diagonal is 0 or negative."""
    magnitudes = compute_percentile_interval(np.abs(samples[0]), np.abs(samples[1:]), scale)
    is_diagonal = np.eye(samples.shape[1], dtype=bool)
    lower, upper = (np.where(bound < 1e-200, 0, bound) for bound in (magnitudes.lower, magnitudes.upper))
    upper = np.where(is_diagonal & (samples[0] == 0), lower, upper)
    return Interval(samples[0].copy(), np.where(is_diagonal, 0 - upper, lower), np.where(is_diagonal, 0 - lower, upper))


def _calibrate_timescale_samples(estimate: Array, samples: Array, min_errors: Array) -> Array:
    """Widen the resampled timescales to `min_errors`, and omit the processes from the first that noise determines.

    The spread of a few folds is itself uncertain, and the error of independent transitions is a lower bound on it. The
    largest of many similar eigenvalues is biased upwards by noise, which shifts its resamples by the same amount.
    """
    if not len(samples):
        return samples
    with np.errstate(divide="ignore", invalid="ignore"):
        deviations = np.log(samples / estimate)
        shifts, spreads = np.median(deviations, axis=0), deviations.std(axis=0)
        deviations = shifts + (deviations - shifts) * np.fmax(1, min_errors / spreads)
    is_noise = shifts > np.maximum(spreads, _MAX_NOISE_SHIFT)
    widened = np.where(np.isfinite(deviations), estimate * np.exp(deviations), samples)
    return widened[:, : 1 + [*is_noise[1:], True].index(True)]


def _describe_selection(selection: ModelSelection, model: MSM) -> str:
    lag, initial_lag = (
        format_time(frames * get_frame_duration(model.dt), model.time_unit)
        for frames in (selection.lag, selection.initial_lag)
    )
    if selection.hmm is None and selection.lag == selection.initial_lag:
        return f"No other model has measurably less bias than the Markov state model at a lag of {lag}."
    cause = (
        f"makes the slowest timescale at least {selection.initial_bias:.0%} too short"
        if selection.initial_bias >= 0.01
        else "is biased in a faster process"
    )
    remedy = f"a hidden Markov model of {len(model.states)} states" if selection.hmm else "one"
    return f"A Markov state model at a lag of {initial_lag} {cause}, so {remedy} at a lag of {lag} is used."


def compute_kinetics(selection: ModelSelection, msm: MSM, sets: MetastableSets, n_samples: int, seed: int) -> Kinetics:
    """Compute the kinetics of the selected model, with `sets` over its states. `msm` has the same lag."""
    model, n_sets = selection.hmm or msm, sets.n_sets
    times, frame_duration = model.timescales()[:MAX_TIMESCALES], get_frame_duration(model.dt)
    n_relevant = max(n_sets - 1, int(np.sum(times >= times[0] / TIMESCALE_RANGE)))
    k = int(np.clip(min(selection.n_processes, n_relevant), 1, MAX_TIMESCALES))
    cores = find_cores(sets, model.stationary_distribution)
    statistic = partial(_compute_set_statistics, sets.assignments, cores, n_sets, model.lag)
    samples, moduli = statistic(model.recurrent_indices, model.recurrent_transitions)[None], np.empty((0, k))
    if len(weights := draw_fold_weights(model.counts, n_samples, seed)):
        resamples = model.refit_resamples(model.counts, weights, k, statistic)
        samples, moduli = np.vstack([samples, resamples.statistics]), resamples.moduli
    scale = compute_interval_scale(model.counts)
    mfpt, rates = samples[:, n_sets:].reshape(-1, 2, n_sets, n_sets).swapaxes(0, 1)
    sampling = compute_sampling_diagnostics(model, k, sets.assignments, n_sets)
    timescale_samples = _calibrate_timescale_samples(
        model.timescales(k),
        np.where(np.isnan(moduli), np.nan, convert_to_timescales(moduli, model.lag * frame_duration)),
        compute_timescale_errors(model, sampling.state_transitions, k) / scale,
    )
    k = timescale_samples.shape[1]
    observed_sets = map_to_observed_states(sets, selection.hmm, msm)
    observed_cores = find_cores(observed_sets, msm.stationary_distribution)
    return Kinetics(
        model="hmm" if selection.hmm else "msm",
        reason=_describe_selection(selection, model),
        lag=model.lag,
        time_unit=get_time_unit(model.dt),
        timescales=compute_percentile_interval(model.timescales(k), timescale_samples, scale),
        timescale_samples=timescale_samples,
        model_sets=sets,
        set_states=observed_sets.sets,
        core_states=group_labels(msm.states, observed_cores, n_sets),
        populations=compute_percentile_interval(samples[0, :n_sets], samples[1:, :n_sets], scale, probability=True),
        mfpt=_compute_matrix_interval(mfpt * frame_duration, scale),
        rates=_compute_matrix_interval(rates / frame_duration, scale),
        process_transitions=sampling.process_transitions[:k],
        set_transitions=sampling.set_transitions,
        flux=compute_slowest_flux(model, sets),
        selection=selection,
    )


def count_test_lags(states: Ensemble, model: MSM, unassigned: str) -> list[Counts]:
    """Count at four multiples of the lag of `model`, which reach its slowest timescale if the data allows."""
    max_steps = min(int(states.lengths.max()) // 2, states.n_frames // _MIN_TEST_WINDOWS) // model.lag
    last_step = max(2, min(max_steps, int(np.clip(model.timescales(1, "frames")[0] / model.lag, 5, _MAX_TEST_STEPS))))
    steps = np.unique(np.linspace(1, last_step, 5).round().astype(int))
    return count_at_lags(states, (model.lag * steps).tolist(), model.lag, len(model.states), unassigned)[1:]


def run_ck_test(
    model: RefittableModel, counts: Sequence[Counts], sets: MetastableSets, n_samples: int, seed: int
) -> ChapmanKolmogorov | None:
    """Test `model` on `sets` of observed states, or return None if there are no `counts` at a longer lag."""
    return chapman_kolmogorov(model, counts, sets, n_samples=n_samples, seed=seed) if counts else None
