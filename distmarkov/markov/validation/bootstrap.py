"""Bootstrap confidence intervals for the timescales, populations and passage times of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.time import convert_to_timescales, get_frame_duration, get_time_unit
from distmarkov.errors import require_count
from distmarkov.markov.analysis.labels import assign_sets, group_labels
from distmarkov.markov.analysis.metastable import StateSets, compute_free_energies
from distmarkov.markov.analysis.passage import compute_set_passage_steps
from distmarkov.markov.estimation import intervals
from distmarkov.markov.estimation.intervals import Interval, Resamples, compute_percentile_interval
from distmarkov.markov.linalg.transitions import Transitions
from distmarkov.markov.protocols import RefittableModel
from distmarkov.markov.validation.sampling_diagnostics import SamplingDiagnostics, compute_sampling_diagnostics
from distmarkov.results.base import Result, declare_dimensions

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Result):
    """Represent the estimates of a model with their 95% bootstrap intervals.

    Attributes
    ----------
    states : ndarray of shape (n_states,)
        The model's labels.
    sets : list of list of int
        The labels in each set; empty if no sets were passed.
    timescales : Interval of shape (k,)
        The slowest timescales, in `time_unit`.
    populations : Interval of shape (n_states,)
        The stationary probability of each state.
    free_energies : Interval of shape (n_states,)
        The free energy of each state in kT, relative to the estimate for the most populated state.
    set_populations, set_free_energies : Interval of shape (n_sets,)
        The same quantities for `sets`.
    mfpt : Interval of shape (n_sets, n_sets)
        The mean first passage time from the row's set to the column's, in `time_unit`.
    evidence : SamplingDiagnostics
        The effective transition counts, and the states to simulate next.
    time_unit : str
        The unit of times.
    n_samples : int
        The number of resamples. It is 0 if there were too few folds, and every bound is then NaN.
    n_folds : int
        The number of folds that were resampled.
    seed : int
        The seed of the resamples.
    """

    states: Array = field(metadata=declare_dimensions("state"))
    sets: list[list[int]]
    timescales: Interval = field(metadata={"interval_dimensions": ("process",)})
    populations: Interval = field(metadata={"interval_dimensions": ("state",)})
    free_energies: Interval = field(metadata={"interval_dimensions": ("state",)})
    set_populations: Interval = field(metadata={"interval_dimensions": ("set",)})
    set_free_energies: Interval = field(metadata={"interval_dimensions": ("set",)})
    mfpt: Interval = field(metadata={"interval_dimensions": ("set", "target_set")})
    evidence: SamplingDiagnostics
    time_unit: str
    n_samples: int
    n_folds: int
    seed: int

    @property
    def has_intervals(self) -> bool:
        """Return True if the folds were resampled, so that the bounds are defined."""
        return self.n_samples > 0

    def to_xarray(self) -> xr.Dataset:
        """Convert the estimates and their intervals to a dataset.

        Returns
        -------
        xarray.Dataset
            Each quantity with its ``_lower`` and ``_upper`` bounds, and the arrays of `evidence`.
        """
        dataset = super().to_xarray().assign(self.evidence.to_xarray())
        for spec in fields(self):
            if isinstance(interval := getattr(self, spec.name), Interval):
                for suffix, values in (("", interval.estimate), ("_lower", interval.lower), ("_upper", interval.upper)):
                    dataset[spec.name + suffix] = (spec.metadata["interval_dimensions"], values)
        return dataset

    def summary(self) -> Mapping[str, object]:
        """Summarize the intervals for display.

        Returns
        -------
        mapping of str to object
            The number of resamples, the timescales, the populations of the sets and the summary of `evidence`.
        """
        return {
            "resamples": f"{self.n_samples} of {self.n_folds} folds" if self.has_intervals else "none, so no intervals",
            f"timescales ({self.time_unit})": self.timescales,
            **({"populations of sets": self.set_populations} if self.sets else {}),
            **self.evidence.summary(),
        }


def _compute_set_statistics(assignments: Array, n_sets: int, active_indices: Array, chain: Transitions) -> Array:
    """Return the populations of the sets, followed by the flattened matrix of passage times in lags."""
    populations = np.bincount(assignments[active_indices] + 1, chain.stationary, n_sets + 1)[1:]
    return np.append(populations, compute_set_passage_steps(chain, assignments[active_indices], n_sets))


def convert_to_free_energies(populations: Interval) -> Interval:
    """Convert `populations` to free energies in kT, relative to the largest estimate."""
    convert = partial(compute_free_energies, reference=float(populations.estimate.max(initial=1e-300)))
    return Interval(convert(populations.estimate), convert(populations.upper), convert(populations.lower))


def run_bootstrap(
    model: RefittableModel, n_samples: int, seed: int, k: int, sets: StateSets | None, unit: str | None
) -> Bootstrap:
    """Compute the intervals of `model`. `EstimatedChain.bootstrap` documents the parameters."""
    n_states, lag_time = len(model.states), model.lag * get_frame_duration(model.dt, unit)
    assignments, n_sets = (np.full(n_states, -1), 0) if sets is None else assign_sets(model.states, sets)
    counts = model.get_resampling_counts(require_count("seed", seed, 0)) if n_samples else model.counts
    weights, scale = intervals.draw_fold_weights(counts, n_samples, seed), intervals.compute_interval_scale(counts)
    evidence = compute_sampling_diagnostics(model, require_count("k", k), assignments, n_sets)
    eigenvalues, statistic = model.eigenvalues(k + 1)[1:], partial(_compute_set_statistics, assignments, n_sets)
    estimate = statistic(model.recurrent_indices, model.recurrent_transitions)
    if len(weights):
        resamples = model.refit_resamples(counts, weights, len(eigenvalues), statistic)
    else:
        populations = compute_percentile_interval(model.stationary_distribution, np.empty(0), scale)
        resamples = Resamples(np.empty((0, len(eigenvalues))), np.empty((0, len(estimate))), populations)
        if n_samples:
            intervals.warn_too_few_folds()
    samples = resamples.statistics
    set_populations = compute_percentile_interval(estimate[:n_sets], samples[:, :n_sets], scale, probability=True)
    passage_times = lag_time * np.vstack([estimate, samples])[:, n_sets:].reshape(1 + len(samples), n_sets, n_sets)
    mfpt = compute_percentile_interval(passage_times[0].copy(), passage_times[1:], scale)
    timescales = [convert_to_timescales(values, lag_time) for values in (eigenvalues, resamples.moduli)]
    return Bootstrap(
        states=model.states,
        sets=group_labels(model.states, assignments, n_sets),
        timescales=compute_percentile_interval(timescales[0], timescales[1], scale),
        populations=resamples.populations,
        free_energies=convert_to_free_energies(resamples.populations),
        set_populations=set_populations,
        set_free_energies=convert_to_free_energies(set_populations),
        mfpt=replace(mfpt, upper=np.where(mfpt.estimate == 0, mfpt.lower, mfpt.upper)),
        evidence=evidence,
        time_unit=unit or get_time_unit(model.dt),
        n_samples=len(weights),
        n_folds=counts.n_folds,
        seed=int(seed),
    )
