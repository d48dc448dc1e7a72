"""The latent Markov model."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic, DistmarkovWarning, emit_warning
from distmarkov.ensemble.time import format_frames, format_time
from distmarkov.errors import TooLargeError
from distmarkov.latent import measure, resampling, scores, undetermined
from distmarkov.latent.factors import Factors
from distmarkov.latent.measure import StateConnectivity, build_transitions
from distmarkov.latent.multistart import FitOptions
from distmarkov.latent.selection import LatentChoice
from distmarkov.markov.analysis.metastable import StateSets
from distmarkov.markov.counting.counts import MAX_DENSE_STATES, Counts
from distmarkov.markov.estimated_chain import EstimatedChain
from distmarkov.markov.estimation.intervals import MIN_FOLDS, ChainStatistic, Interval, LeadingEigenvalues, Resamples
from distmarkov.markov.estimation.maximum_likelihood import TransitionEstimate
from distmarkov.markov.linalg.transitions import LowRankTransitions, StickyTransitions
from distmarkov.markov.msm import MSM, build_msm, fit_msm
from distmarkov.markov.protocols import require_model
from distmarkov.markov.validation.bootstrap import Bootstrap
from distmarkov.results.base import HasDiagnostics, declare_dimensions

if TYPE_CHECKING:
    import xarray as xr
    from deeptime.markov.msm import MarkovStateModel


@dataclass(frozen=True, eq=False, repr=False)
class LatentModel(EstimatedChain, HasDiagnostics):
    """Represent a low-rank transition matrix, ``memberships @ emissions``, over all visited states.

    With `self_transitions` s, the matrix is ``diag(s) + diag(1 - s) @ memberships @ emissions``. The factors are stored
    as fitted. The measure, the timescales and all other analyses are conditional on not being trapped.

    Attributes
    ----------
    states : ndarray of shape (n_states,)
        The sorted state labels. Every array over states follows this order.
    stationary_distribution : ndarray of shape (n_states,)
        The invariant measure. States of probability 0 are excluded from the kinetics.
    lag : int
        The lag in frames.
    dt : Duration or None
        The time between frames, if known.
    counts : Counts
        The counts that the model was fitted to.
    memberships : ndarray of shape (n_states, n_latent)
        The probability of each latent state given a state. With DBMR, each row is one-hot.
    emissions : ndarray of shape (n_latent, n_states)
        The probability of each next state given a latent state. Latent states are ordered by decreasing counts.
    measure_interval : Interval
        The 95% bootstrap interval of `invariant_measure`. Its bounds are NaN if there were no resamples. The upper
        bound of a trap is 1, and that of a transient state allows for a return that was not observed.
    recurrent_latent_indices : ndarray of int
        The indices of the latent states on which the measure is defined.
    roles : ndarray of shape (n_states,)
        0 in the main connected set of the counts, and 1, 2 or 3 for a transient, terminal or disconnected state.
    trap_indices : ndarray of shape (n_states,)
        The index of each state's trap in `traps`, or -1.
    history : ndarray of shape (n_iterations + 1,)
        The log-likelihood of the best run, initially and after each iteration. With `self_transitions`, it is that of
        the off-diagonal counts.
    choice : LatentChoice or None
        The record of the search for K, or None if there was no search.
    diagnostics : list of Diagnostic
        The warnings of the fit, then its notes. `warnings` has their text.
    method : {"dbmr", "plsa"}
        The estimator.
    seed, n_starts, n_samples, max_iterations : int
        The arguments of `fit_latent`, with their defaults resolved.
    tolerance : float
        The stopping threshold of PLSA, in log-likelihood per count.
    converged : bool
        Whether the best run converged within `max_iterations`.
    timescale_interval : Interval or None
        The 95% bootstrap interval of ``timescales()``, in `time_unit`. None in a stored model that lacks it.
    self_transitions : ndarray of shape (n_states,) or None
        The probability s that a state is kept without a draw from the latent states. None without that term.
    """

    memberships: Array = field(metadata=declare_dimensions("state", "latent"))
    emissions: Array = field(metadata=declare_dimensions("latent", "state"))
    measure_interval: Interval
    recurrent_latent_indices: Array
    roles: Array = field(metadata=declare_dimensions("state"))
    trap_indices: Array = field(metadata=declare_dimensions("state"))
    history: Array = field(metadata=declare_dimensions("iteration"))
    choice: LatentChoice | None
    diagnostics: list[Diagnostic]
    method: str
    seed: int
    n_starts: int
    n_samples: int
    tolerance: float
    max_iterations: int
    converged: bool
    timescale_interval: Interval | None = None
    self_transitions: Array | None = field(default=None, metadata=declare_dimensions("state"))

    @property
    def n_latent(self) -> int:
        """Return the number of latent states.

        Returns
        -------
        int
            K, the number of rows of `emissions`.
        """
        return len(self.emissions)

    @property
    def invariant_measure(self) -> Array:
        """Return the equilibrium probability of each state.

        Returns
        -------
        ndarray of shape (n_states,)
            The same array as `stationary_distribution`.
        """
        return self.stationary_distribution

    @property
    def log_likelihood(self) -> float:
        """Return the log-likelihood of the counts.

        Returns
        -------
        float
            The sum of C_ij log P_ij.
        """
        return float(scores.compute_log_likelihood(self._build_factors(), self.counts.matrix))

    @property
    def histogram(self) -> Array:
        """Return the empirical distribution of the frames.

        Returns
        -------
        ndarray of shape (n_states,)
            The fraction of frames in each state.
        """
        return self.counts.histogram

    @property
    def unvisited_share(self) -> float:
        """Estimate the equilibrium probability of the states that no trajectory visited.

        Returns
        -------
        float
            The Good-Turing estimate. `invariant_measure` distributes this probability over the visited states.
        """
        return measure.estimate_unvisited_probability(self.counts, self.invariant_measure)

    @cached_property
    def transitions(self) -> LowRankTransitions | StickyTransitions:
        """Return the transition matrix as a factored operator.

        Returns
        -------
        LowRankTransitions or StickyTransitions
            The factors, conditioned on never entering a state of probability 0.
        """
        return build_transitions(
            self.memberships,
            self.emissions,
            self.self_transitions,
            self.recurrent_latent_indices,
            self.invariant_measure,
        )

    @property
    def _fit_options(self) -> FitOptions:
        return FitOptions(self.method, self.seed, self.tolerance, self.max_iterations)

    def _build_factors(self) -> Factors:
        assignment = self.memberships.argmax(axis=1) if self.method == "dbmr" else self.memberships
        # Every use normalises the emission counts, so the emissions can replace them.
        emission_counts = np.ascontiguousarray(self.emissions.T)
        return Factors(assignment, emission_counts, tuple(self.history), self.converged, self.self_transitions)

    def _build_connectivity(self) -> StateConnectivity:
        return StateConnectivity(self.roles, self.trap_indices, measure.compute_count_unit(self.counts.matrix))

    def bootstrap(
        self, n_samples: int = 100, *, seed: int = 0, k: int = 5, sets: StateSets | None = None, unit: str | None = None
    ) -> Bootstrap:
        """Compute 95% intervals by resampling the folds, and widen those of the populations that are undetermined.

        Parameters
        ----------
        n_samples : int, default 100
            The number of resamples, from 20 to 100,000. With 0, the result has only the estimates and `evidence`.
        seed : int, default 0
            The seed of the resamples.
        k : int, default 5
            The maximum number of timescales.
        sets : iterable of iterable of int, or MetastableSets, optional
            Disjoint sets of labels, for which populations and passage times are computed.
        unit : str, optional
            The unit of times. By default, `time_unit`.

        Returns
        -------
        Bootstrap
            The estimates and their intervals. The upper bound of a set rises by the limit of its trapped, transient
            or disconnected states, weighted by their fraction of its frames.

        Raises
        ------
        DistmarkovError
            If `n_samples` is out of range, `sets` is invalid, or the model has no recurrent state.
        """
        result = super().bootstrap(n_samples, seed=seed, k=k, sets=sets, unit=unit)
        return undetermined.widen_set_intervals(result, self.counts, self._build_connectivity(), self.invariant_measure)

    def get_resampling_counts(self, seed: int) -> Counts:
        """Return the counts in the folds that `bootstrap` resamples.

        Parameters
        ----------
        seed : int
            The seed of the random folds.

        Returns
        -------
        Counts
            The model's counts. With fewer than 5 folds, they are split at random into 10, with a warning.
        """
        if self.counts.n_folds >= MIN_FOLDS:
            return self.counts
        emit_warning(resampling.RANDOM_FOLDS_NOTE)
        return resampling.assign_random_folds(self.counts, seed)

    def refit_resamples(self, counts: Counts, weights: Array, k: int, readout: ChainStatistic) -> Resamples:
        """Refit the model to bootstrap resamples, with a few iterations from the fitted factors.

        Parameters
        ----------
        counts : Counts
            The result of `get_resampling_counts`.
        weights : ndarray of shape (n_samples, n_folds)
            The weight of each fold in each resample.
        k : int
            The number of eigenvalues to compute.
        readout : callable
            Maps the indices of a resample's recurrent states, and its transitions on them, to a flat array.

        Returns
        -------
        Resamples
            The eigenvalue moduli and the values of `readout` per resample, and the interval of the measure.
        """
        factors, connectivity = self._build_factors(), self._build_connectivity()
        fit = resampling.ReferenceFit(counts, factors, connectivity, self._fit_options, self.invariant_measure)
        return resampling.fit_resamples(fit, weights, k, readout)

    def refit_eigenvalues(self, counts: Sequence[Counts], weights: Sequence[Array], k: int) -> list[LeadingEigenvalues]:
        """Fit a model with the same K and settings at each lag, and compute its leading eigenvalues.

        Parameters
        ----------
        counts : sequence of Counts
            The counts at each lag.
        weights : sequence of ndarray of shape (n_samples, n_folds)
            The fold weights of the resamples at each lag.
        k : int
            The maximum number of eigenvalues.

        Returns
        -------
        list of LeadingEigenvalues
            The eigenvalue moduli of the fit and of its resamples at each lag.
        """
        settings = self.n_latent, self.n_starts, self._fit_options, self.self_transitions is not None
        return resampling.fit_eigenvalues_by_lag(counts, weights, k, *settings)

    @property
    def transition_matrix(self) -> Array:
        """Return the dense transition matrix on which the measure and the kinetics are based.

        Returns
        -------
        ndarray of shape (n_states, n_states)
            The row-stochastic matrix. No transition enters a state of probability 0. The row of a trapped state, or of
            a state whose latent states have probability 0, serves only to keep the matrix stochastic.

        Raises
        ------
        TooLargeError
            If the model has more than 5,000 states.
        """
        if len(self.states) > MAX_DENSE_STATES:
            raise TooLargeError(
                f"transition_matrix is dense, and the model has {len(self.states):,} states; the limit is "
                f"{MAX_DENSE_STATES:,}. Use its factors, transitions.memberships and transitions.emissions, or "
                "multiply by it with transitions.apply and transitions.propagate."
            )
        matrix = self.transitions.memberships @ self.transitions.emissions
        if isinstance(self.transitions, StickyTransitions):
            stays = self.transitions.self_transitions
            matrix = np.diag(stays) + (1 - stays[:, None]) * matrix
        return np.asarray(matrix)

    def to_deeptime(self) -> MarkovStateModel:
        """Convert `transition_matrix`, restricted to the states of positive probability, to a deeptime model.

        Returns
        -------
        deeptime.markov.msm.MarkovStateModel
            The model, with times in frames. Its states are numbered from 0, and their labels are in
            ``count_model.state_symbols``.

        Raises
        ------
        DistmarkovError
            If no state recurs, or deeptime is not installed.
        TooLargeError
            If the model has more than 5,000 states.
        """
        indices = require_model(self).recurrent_indices
        matrix = sparse.csr_array(self.transition_matrix[np.ix_(indices, indices)])
        estimate = TransitionEstimate(matrix, self.recurrent_distribution, 0, self.converged)
        return build_msm(self.counts, indices, estimate, False).to_deeptime()

    @cached_property
    def full_chain(self) -> MSM:
        """Fit the full chain on first access, as a baseline.

        Returns
        -------
        MSM
            The non-reversible MSM on the main connected set of the counts.
        """
        with warnings.catch_warnings(action="ignore", category=DistmarkovWarning):  # the latent fit already warned
            return fit_msm(self.counts, reversible=False)

    @property
    def full_chain_measure(self) -> Array:
        """Return the stationary distribution of `full_chain` over all states.

        Returns
        -------
        ndarray of shape (n_states,)
            The probability of each state, which is 0 outside the main connected set.
        """
        distribution = np.zeros(len(self.states))
        if (is_recurrent := self.roles == measure.RECURRENT).any():
            distribution[is_recurrent] = self.full_chain.stationary_distribution
        return distribution

    @property
    def transient_states(self) -> Array:
        """Return the states that lead to the main connected set, but are not reachable from it.

        Returns
        -------
        ndarray of int
            The state labels.
        """
        return np.asarray(self.states[self.roles == measure.TRANSIENT])

    @property
    def terminal_states(self) -> Array:
        """Return the states that are entered and have no path back to the main connected set.

        Returns
        -------
        ndarray of int
            The labels of the states in traps, and of those visited only at the end of a trajectory.
        """
        return np.asarray(self.states[self.roles == measure.TERMINAL])

    @property
    def disconnected_states(self) -> Array:
        """Return the states that no transition connects to the main connected set, in either direction.

        Returns
        -------
        ndarray of int
            The state labels.
        """
        return np.asarray(self.states[self.roles == measure.DISCONNECTED])

    @property
    def traps(self) -> list[Array]:
        """Return the states of each trap. Their measure is set to 0, since the data cannot determine it.

        Returns
        -------
        list of ndarray of int
            The state labels of each trap.
        """
        order = np.argsort(self.trap_indices, kind="stable")
        offsets = np.searchsorted(self.trap_indices[order], np.arange(self.trap_indices.max() + 1))
        return np.split(self.states[order], offsets)[1:]

    @property
    def trap_weights(self) -> Array:
        """Return the fraction of frames in each trap.

        Returns
        -------
        ndarray of shape (n_traps,)
            The fractions, in the order of `traps`.
        """
        return np.bincount(self.trap_indices + 1, self.histogram)[1:]

    def to_xarray(self) -> xr.Dataset:
        """Convert the model to a dataset with named dimensions.

        Returns
        -------
        xarray.Dataset
            The arrays of the model, plus ``histogram``, ``measure_lower`` and ``measure_upper``.
        """
        interval = self.measure_interval
        variables = {"histogram": self.histogram, "measure_lower": interval.lower, "measure_upper": interval.upper}
        dataset = super().to_xarray().assign({name: ("state", values) for name, values in variables.items()})
        return dataset.assign_attrs(n_latent=self.n_latent, log_likelihood=self.log_likelihood)

    def summary(self) -> Mapping[str, object]:
        """Summarize the model for display.

        Returns
        -------
        mapping of str to object
            The sizes, the settings, the slowest timescales and the diagnostics.
        """
        return {
            "states": f"{len(self.states):,}",
            "latent states": f"{self.n_latent} ({'specified' if self.choice is None else 'by cross-validation'})",
            "self-transitions": "none"
            if self.self_transitions is None
            else f"mean {self.invariant_measure @ self.self_transitions:.3g}",
            "method": f"{self.method}, seed {self.seed}",
            "lag": format_frames(self.lag, self.dt),
            "log-likelihood": f"{self.log_likelihood:.8g}",
            "timescales": ", ".join(format_time(time, self.time_unit) for time in self.timescales()[:4]) or "none",
            "converged": f"{self.converged} ({len(self.history) - 1} iterations)",
            **{f"warning {index}": message for index, message in enumerate(self.warnings, 1)},
        }
