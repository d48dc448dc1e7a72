"""Selecting the simplest model, and its lag, whose timescales are not measurably biased."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from distmarkov.arrays import Array
from distmarkov.diagnostics import collect_diagnostics
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.errors import DistmarkovError
from distmarkov.hmm import HMM
from distmarkov.hmm.fit import refine_msm
from distmarkov.markov import MSM, Counts, fit_msm
from distmarkov.markov.validation.decay import MAX_PROCESSES, BiasEstimate, DecayProfile, FoldCorrelator
from distmarkov.markov.validation.reversibility import is_driven
from distmarkov.markov.validation.sampling_diagnostics import compute_sampling_diagnostics
from distmarkov.results.base import Result
from distmarkov.study.metastable import find_metastable_sets

MAX_REPORTED_BIAS = 0.15

TIMESCALE_RANGE = 30  # processes up to this many times faster than the slowest must be unbiased too
_MIN_LAGS_PER_TIMESCALE = 2  # a faster process is not resolved
_MAX_HMM_FITS = 2


@dataclass(frozen=True, eq=False, repr=False)
class ModelSelection(Result):
    """Describe the model that was selected for one set of states.

    Attributes
    ----------
    lag : int
        The lag of the model, in frames.
    reversible : bool
        Whether the estimator imposes detailed balance.
    hmm : HMM or None
        The hidden Markov model, or None if the Markov state model was selected.
    n_processes : int
        The number of leading processes that are resolved and have a bias under 15%.
    bias : float
        A lower bound on the fraction by which the slowest timescale is too short.
    resolution : float
        The smallest such bias that the test would have detected; infinite if it could not have failed.
    initial_lag : int
        The first lag that was tried, in frames.
    initial_bias : float
        The `bias` of the Markov state model at `initial_lag`.
    decay_time : float
        The longest decay time that the data shows, in frames.
    max_lag : int
        The longest lag of the test, in frames.
    """

    lag: int
    reversible: bool
    hmm: HMM | None
    n_processes: int
    bias: float
    resolution: float
    initial_lag: int
    initial_bias: float
    decay_time: float
    max_lag: int


@dataclass(frozen=True, eq=False)
class _Candidate:
    model: MSM
    hmm: HMM | None
    bias: BiasEstimate

    def _count_leading_processes(self, tolerances: Array | float) -> int:
        is_resolved = self.model.timescales(unit="frames")[:MAX_PROCESSES] >= _MIN_LAGS_PER_TIMESCALE * self.model.lag
        return int(np.logical_and.accumulate(is_resolved & (self.bias.lower_bounds <= tolerances)).sum())

    @property
    def n_unbiased(self) -> int:
        """Return the number of leading processes whose bias is small beside their statistical error."""
        tolerances = np.clip(self.bias.relative_errors / 2, 0.03, MAX_REPORTED_BIAS)
        tolerances[0] = np.clip(self.bias.relative_errors[0] / 4, 0.01, MAX_REPORTED_BIAS)
        return self._count_leading_processes(tolerances)

    @property
    def n_reportable(self) -> int:
        """Return the number of leading processes that may be reported."""
        return self._count_leading_processes(MAX_REPORTED_BIAS)


def _convert_to_rates(autocorrelations: Array, lag: int) -> Array:
    return np.asarray(-np.log(np.maximum(autocorrelations, 1e-12)) / lag)


def _assess_msm(profile: DecayProfile, row: int, msm: MSM) -> _Candidate:
    curves = profile.get_model_curves(row)
    return _Candidate(msm, None, profile.estimate_bias(curves, _convert_to_rates(curves[:, 0], msm.lag)))


def _assess_hmm(profile: DecayProfile, row: int, hmm: HMM) -> _Candidate:
    functions = hmm.eigenfunctions(MAX_PROCESSES)
    rates = _convert_to_rates(FoldCorrelator(hmm.counts, profile.weights).correlate(hmm.states, functions), hmm.lag)
    curves = profile.compute_curves(row, hmm.observed_states, hmm.memberships @ functions)
    return _Candidate(hmm, hmm, profile.estimate_bias(curves, rates))


def _count_hidden_states(profile: DecayProfile, row: int) -> int | None:
    """Return one more than the processes that a lag resolves; None if too many, or not its leading eigenfunctions."""
    is_resolved = profile.estimate_times(row) >= _MIN_LAGS_PER_TIMESCALE * profile.lags[row]
    n_processes = int(np.flatnonzero(is_resolved).max(initial=0)) + 1
    return n_processes + 1 if n_processes < MAX_PROCESSES and n_processes <= is_resolved.sum() + 1 else None


def _generate_candidates(
    states: Ensemble, profile: DecayProfile, msms: Sequence[MSM], fastest_time: float, min_hidden: int
) -> Iterator[_Candidate]:
    """Yield models in order of preference: MSMs at rising lags, HMMs, then MSMs at lags that lose fast processes."""
    lags, slowest_time = profile.lags[: len(msms)], profile.slowest_time
    n_short = max(1, int(np.sum(lags <= min(fastest_time / _MIN_LAGS_PER_TIMESCALE, slowest_time / 10))))
    n_usable = max(1, int(np.sum(lags <= slowest_time / 4)))
    yield from (_assess_msm(profile, row, msms[row]) for row in range(n_short))
    # The lag of an HMM must outlast the motion within its hidden states, which it treats as independent noise.
    first_row = min(n_usable - 1, int(np.sum(lags < min(fastest_time / 8, slowest_time / 40))))
    sizes = [(row, size) for row in range(first_row, n_usable) if (size := _count_hidden_states(profile, row))]
    for row, size in sizes[:_MAX_HMM_FITS]:
        try:
            sets = find_metastable_sets(msms[row], max(size, min_hidden))
        except DistmarkovError:  # the model has fewer independent eigenfunctions
            continue
        yield _assess_hmm(profile, row, refine_msm(states, msms[row], sets))
    yield from (_assess_msm(profile, row, msms[row]) for row in range(n_short, n_usable))


def _count_sampled_processes(msm: MSM) -> int:
    """Count the leading processes with enough transitions for their bias to matter beside their error."""
    sampling = compute_sampling_diagnostics(msm, MAX_PROCESSES, np.full(len(msm.states), -1), 0)
    return min(sampling.undersampled_processes, default=MAX_PROCESSES)


def _fit_msms_by_lag(counts: Sequence[Counts], reversible: bool) -> list[MSM]:
    """Fit an MSM at each lag, up to the first that has other folds or no process."""
    msms: list[MSM] = []
    for lag_counts in counts:
        try:
            msm = fit_msm(lag_counts, reversible)
        except DistmarkovError:  # no state is returned to
            break
        if lag_counts.n_folds != counts[0].n_folds or len(msm.states) < 2:
            break
        msms.append(msm)
    return msms


def select_model(
    states: Ensemble,
    counts: Sequence[Counts],
    *,
    reversible: bool | None,
    is_lag_fixed: bool,
    n_samples: int,
    seed: int,
    min_hidden: int = 2,
) -> ModelSelection:
    """Select an MSM or an HMM of the milestoned `states`, given their `counts` at rising lags.

    The model's lag is that of ``counts[0]`` if `is_lag_fixed`, and otherwise at least that. The first candidate with no
    measurable bias in any slow process is selected; failing that, the one with most such processes, or the least bias.
    If `reversible` is None, detailed balance is imposed unless held-out counts refute it.
    """
    initial_lag = counts[0].lag
    with collect_diagnostics():  # the diagnostics of the selected model are issued when it is fitted again
        reversible = not is_driven(counts[0]) if reversible is None else reversible
        if not (msms := _fit_msms_by_lag(counts, reversible)):
            return ModelSelection(initial_lag, reversible, None, 0, 0.0, np.inf, initial_lag, 0.0, 0.0, initial_lag)
        profile = DecayProfile(msms, counts[: len(msms)], n_samples, seed)
        times = np.sort(profile.estimate_times(0))[::-1]
        min_time = max(profile.slowest_time / TIMESCALE_RANGE, _MIN_LAGS_PER_TIMESCALE * initial_lag)
        n_required = max(1, min(int(np.sum(times >= min_time)), _count_sampled_processes(msms[0]), MAX_PROCESSES - 1))
        candidates = []
        for candidate in _generate_candidates(
            states, profile, msms[:1] if is_lag_fixed else msms, times[n_required - 1], min_hidden
        ):
            candidates.append(candidate)
            if candidate.n_unbiased >= n_required or not profile.slowest_time:
                break
        best = max(candidates, key=lambda candidate: candidate.n_unbiased)
        if not best.n_unbiased:
            min_bias = min(candidate.bias.lower_bounds[0] for candidate in candidates)
            best = next(candidate for candidate in candidates if candidate.bias.lower_bounds[0] <= min_bias + 0.03)
        return ModelSelection(
            lag=best.model.lag,
            reversible=reversible,
            hmm=best.hmm,
            n_processes=best.n_reportable,
            bias=float(best.bias.lower_bounds[0]),
            resolution=best.bias.resolution,
            initial_lag=initial_lag,
            initial_bias=float(candidates[0].bias.lower_bounds[0]),
            decay_time=profile.slowest_time,
            max_lag=int(profile.lags[-1]),
        )
