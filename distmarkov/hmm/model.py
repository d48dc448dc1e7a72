"""The hidden Markov model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic
from distmarkov.engine.write import materialize_ensemble
from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.ensemble.time import format_frames, format_time
from distmarkov.errors import DistmarkovError
from distmarkov.hmm.baum_welch import normalize_counts
from distmarkov.hmm.decoding import decode_labels
from distmarkov.hmm.forward_backward import Parameters
from distmarkov.hmm.resampling import resample_hidden_chain
from distmarkov.markov.analysis.labels import group_labels
from distmarkov.markov.analysis.metastable import StateSets
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.counting.milestoning import apply_milestoning
from distmarkov.markov.estimation.intervals import ChainStatistic, LeadingEigenvalues, Resamples
from distmarkov.markov.msm import MSM
from distmarkov.markov.validation.bootstrap import Bootstrap
from distmarkov.markov.validation.set_transitions import pool_set_transitions, propagate_sets, reindex_rows
from distmarkov.results.base import HasDiagnostics, declare_dimensions, format_numbers
from distmarkov.storage.directory import Location

if TYPE_CHECKING:
    import xarray as xr
    from deeptime.markov.hmm import HiddenMarkovModel

_N_MIXTURE_ITERATIONS = 200


def require_labels(states: Ensemble) -> Ensemble:
    """Return `states`. Raise unless it is an ensemble with one column of states and at least one frame."""
    if require_ensemble(states, "states").n_columns != 1:
        raise DistmarkovError(f"states has {states.n_columns} columns; expected 1. Select a site with select_sites.")
    if not states.n_frames:
        raise DistmarkovError("states has no frames; expected at least one.")
    return states


@dataclass(frozen=True, eq=False, repr=False)
class HMM(MSM, HasDiagnostics):
    """Represent a Markov chain of hidden states, each of which emits the observed states at random.

    The methods of `MSM` describe the hidden chain.

    Attributes
    ----------
    states : ndarray of shape (n_hidden,)
        The hidden states, 0 to ``n_hidden - 1``.
    stationary_distribution : ndarray of shape (n_hidden,)
        The equilibrium probability of each hidden state.
    lag : int
        The lag, in frames.
    dt : Duration or None
        The time between frames, if known.
    counts : Counts
        The expected hidden transitions, split into the contributions of the folds of `observed_counts`.
    sparse_matrix : sparse array of shape (n_hidden, n_hidden)
        The row-stochastic transition matrix.
    dropped_states : ndarray of shape (0,)
        Empty, because no hidden state is dropped.
    reversible : bool
        True if detailed balance was imposed.
    n_steps : int
        The number of Newton steps of the last reversible estimate.
    converged : bool
        False if Baum-Welch reached its iteration limit.
    observed_counts : Counts
        The transition counts between the observed labels.
    emission_matrix : ndarray of shape (n_hidden, n_observed)
        The probability of each of `observed_states` in each hidden state.
    initial_distribution : ndarray of shape (n_hidden,)
        The distribution of the hidden state in the first `lag` frames of a trajectory.
    log_likelihood : float
        The sum over the `lag` interleaved sequences of every trajectory.
    n_iterations : int
        The number of expectation steps.
    unassigned : {"milestone", "split"}
        The treatment of the label -1, in the fit and in `decode_states`.
    min_count : float
        The expected count below which a hidden transition is regarded as unobserved: a quarter of one event's.
    diagnostics : list of Diagnostic
        The problems of the fit.
    """

    observed_counts: Counts
    emission_matrix: Array = field(metadata=declare_dimensions("state", "observed_state"))
    initial_distribution: Array = field(metadata=declare_dimensions("state"))
    log_likelihood: float
    n_iterations: int
    unassigned: str
    min_count: float
    diagnostics: list[Diagnostic]

    @property
    def n_hidden(self) -> int:
        """Return the number of hidden states."""
        return len(self.states)

    @property
    def observed_states(self) -> Array:
        """Return every visited label, sorted, in the order of the columns of `emission_matrix`."""
        return self.observed_counts.states

    @property
    def memberships(self) -> Array:
        """Return the probability of each hidden state given each observed state, of shape (n_observed, n_hidden)."""
        joint = self.emission_matrix.T * self.counts.visits
        return np.asarray(joint / joint.sum(axis=1, keepdims=True))

    def decode_states(self, states: Ensemble, store: Location | None = None) -> Ensemble:
        """Assign each frame to its most probable hidden state, given its whole sequence at the model's lag.

        Parameters
        ----------
        states : Ensemble
            Observed states with the model's `dt`. A label outside `observed_states` is a frame without an observation.
        store : str or path-like, optional
            A new store for the result. Without one, the result is lazy unless `states` is in memory.

        Returns
        -------
        Ensemble
            The hidden states; -1 before the first and after the last observation of a trajectory.

        Raises
        ------
        DistmarkovError
            If `states` is not one column of states, or its `dt` differs from the model's.
        """
        if require_labels(states).dt != self.dt:
            raise DistmarkovError(f"states.dt={states.dt} must equal hmm.dt={self.dt}. Pass states with the same dt.")
        labels = apply_milestoning(states) if self.unassigned == "milestone" else states
        arrays = self.sparse_matrix.toarray(), self.emission_matrix, self.initial_distribution
        decoded = decode_labels(labels, self.observed_states, self.lag, Parameters(*map(normalize_counts, arrays)))
        return materialize_ensemble(decoded, store, "decoding states")

    def bootstrap(
        self, n_samples: int = 100, *, seed: int = 0, k: int = 5, sets: StateSets | None = None, unit: str | None = None
    ) -> Bootstrap:
        """Compute 95% intervals by resampling the folds' contributions to the hidden counts, without reading frames.

        Parameters
        ----------
        n_samples, seed, k, sets, unit : object
            The parameters of `MSM.bootstrap`. The `sets` are of hidden states.

        Returns
        -------
        Bootstrap
            The estimates and their intervals, which are unbounded if over 2.5% of the resamples are undetermined.
        """
        result = super().bootstrap(n_samples, seed=seed, k=k, sets=sets, unit=unit)
        # An undetermined eigenvalue converts to an infinite timescale, but it does not bound the timescale from below.
        lower = np.where(np.isinf(result.timescales.upper), 0, result.timescales.lower)
        return replace(result, timescales=replace(result.timescales, lower=lower))

    def refit_resamples(self, counts: Counts, weights: Array, k: int, statistic: ChainStatistic) -> Resamples:
        """Refit the hidden chain to resamples of the folds' contributions to its counts.

        Parameters
        ----------
        counts : Counts
            The model's counts.
        weights : ndarray of shape (n_samples, n_folds)
            The multiplicity of each fold in each resample, with at least one row.
        k : int
            The number of non-stationary eigenvalues.
        statistic : callable
            Maps the indices of a resample's recurrent states, and its transition operator, to a vector.

        Returns
        -------
        Resamples
            The results, on each resample's main connected set. They are NaN if that is a single hidden state.
        """
        return resample_hidden_chain(counts, self.transitions, self.min_count, weights, k, statistic)

    def refit_eigenvalues(self, counts: Sequence[Counts], weights: Sequence[Array], k: int) -> list[LeadingEigenvalues]:
        """Refuse to refit from counts, which do not determine a hidden Markov model.

        Parameters
        ----------
        counts, weights, k : object
            The parameters of `MSM.refit_eigenvalues`.

        Returns
        -------
        list of LeadingEigenvalues
            Never returned.

        Raises
        ------
        DistmarkovError
            Always.
        """
        raise DistmarkovError(
            "model is an HMM, which is fitted to sequences and cannot be refitted from counts. "
            "Call fit_hmm(states, lag, initial=model).bootstrap() at each lag."
        )

    def get_observed_counts(self) -> Counts:
        """Return the counts between the labels of the data, at the model's lag.

        Returns
        -------
        Counts
            The model's `observed_counts`.
        """
        return self.observed_counts

    def group_observed_states(self) -> list[list[int]]:
        """Group `observed_states` by their most probable hidden state.

        Returns
        -------
        list of list of int
            The labels of each hidden state. A list is empty if its state is the most probable for no label.
        """
        return group_labels(self.observed_states, self.memberships.argmax(axis=1), self.n_hidden)

    def _estimate_start_weights(self, counts: Counts) -> Array:
        """Estimate how many pairs of `counts` start in each hidden and each observed state, (n_hidden, n_observed).

        Out of equilibrium the occupancy of the first frames depends on the lag, so it is fitted to their histogram.
        """
        histogram = reindex_rows(counts.matrix.sum(axis=1)[:, None], counts.states, self.observed_states)[:, 0]
        occupancy = normalize_counts(self.counts.visits)
        for _ in range(_N_MIXTURE_ITERATIONS):
            ratios = histogram / (occupancy @ self.emission_matrix)
            occupancy = normalize_counts(occupancy * (self.emission_matrix @ ratios))
        return np.asarray(occupancy[:, None] * self.emission_matrix * (histogram / (occupancy @ self.emission_matrix)))

    def predict_set_transitions(self, memberships: Array, counts: Sequence[Counts], weights: Array) -> Array:
        """Predict the transition probabilities between sets of observed states, for the Chapman-Kolmogorov test.

        Parameters
        ----------
        memberships : ndarray of shape (n_observed, n_sets)
            The membership of each observed state in each set.
        counts : sequence of Counts
            The observed counts at the model's lag, then those at its multiples.
        weights : ndarray of shape (n_samples, n_folds)
            The fold weights of the resamples.

        Returns
        -------
        ndarray of shape (1 + n_samples, n_lags, n_sets, n_sets)
            The prediction from the hidden occupancy of the data, followed by its resamples.
        """
        start_weights = [self._estimate_start_weights(item) @ memberships for item in counts]
        return propagate_sets(self, start_weights, self.emission_matrix @ memberships, counts, weights)

    def estimate_set_transitions(
        self, memberships: Array, counts: Sequence[Counts], weights: Sequence[Array], one_step: Array
    ) -> list[Array]:
        """Count the transitions between sets of observed states, for the Chapman-Kolmogorov test.

        Parameters
        ----------
        memberships : ndarray of shape (n_observed, n_sets)
            The membership of each observed state in each set.
        counts : sequence of Counts
            The observed counts at the model's lag, then those at its multiples.
        weights : sequence of ndarray of shape (n_samples, n_folds)
            The fold weights of the resamples at each lag.
        one_step : ndarray of shape (1 + n_samples, n_sets, n_sets)
            Unused, because the model need not reproduce the counts even at its own lag.

        Returns
        -------
        list of ndarray of shape (1 + n_samples, n_sets, n_sets)
            For each lag, the fraction of each set's counts that end in each set, followed by its resamples.
        """
        lag_data = zip(counts, weights, strict=True)
        return [pool_set_transitions(self.observed_states, memberships, *item) for item in lag_data]

    def to_deeptime(self) -> HiddenMarkovModel:
        """Convert the model to deeptime's ``HiddenMarkovModel``.

        Returns
        -------
        deeptime.markov.hmm.HiddenMarkovModel
            A copy with times in frames, whose observations are indices into `observed_states`.

        Raises
        ------
        DistmarkovError
            If deeptime is not installed.
        """
        hidden_chain = super().to_deeptime()
        from deeptime.markov.hmm import HiddenMarkovModel

        return HiddenMarkovModel(
            hidden_chain, self.emission_matrix.copy(), self.initial_distribution.copy(), np.array([self.log_likelihood])
        )

    def to_xarray(self) -> xr.Dataset:
        """Convert the model to a dataset.

        Returns
        -------
        xarray.Dataset
            The distributions, the transition and emission matrices, and the memberships.
        """
        dataset = super().to_xarray().assign(memberships=(("observed_state", "state"), self.memberships))
        return dataset.assign_coords(observed_state=self.observed_states)

    def summary(self) -> Mapping[str, object]:
        """Summarize the model for display.

        Returns
        -------
        mapping of str to object
            The state counts, the lag, the populations, the four slowest timescales and the status of the fit.
        """
        return {
            "states": f"{self.n_hidden} hidden, {len(self.observed_states):,} observed",
            "lag": format_frames(self.lag, self.dt),
            "reversible": self.reversible,
            "populations": format_numbers(self.stationary_distribution, 8),
            "timescales": ", ".join(format_time(time, self.time_unit) for time in self.timescales()[:4]),
            "log-likelihood": f"{self.log_likelihood:,.2f} after {self.n_iterations} iterations",
            "converged": self.converged,
            **({"warnings": " ".join(self.warnings)} if self.diagnostics else {}),
        }
