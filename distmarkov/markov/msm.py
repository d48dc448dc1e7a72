"""Maximum-likelihood Markov state models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.diagnostics import warn
from distmarkov.ensemble.time import format_frames, format_time
from distmarkov.errors import DistmarkovError, format_items
from distmarkov.markov.counting.counts import MAX_DENSE_STATES, Counts, add_matrix_variable, convert_to_counts
from distmarkov.markov.estimated_chain import EstimatedChain
from distmarkov.markov.estimation.intervals import ChainStatistic, LeadingEigenvalues, Resamples
from distmarkov.markov.estimation.maximum_likelihood import TransitionEstimate, estimate_transition_matrix
from distmarkov.markov.estimation.resampling import fit_msm_eigenvalues, resample_msm
from distmarkov.markov.linalg.connectivity import restrict_matrix
from distmarkov.markov.linalg.transitions import SparseTransitions
from distmarkov.markov.validation.set_transitions import refit_set_transitions
from distmarkov.results.base import declare_dimensions

if TYPE_CHECKING:
    import xarray as xr
    from deeptime.markov.msm import MarkovStateModel


@dataclass(frozen=True, eq=False, repr=False)
class MSM(EstimatedChain):
    """Represent a maximum-likelihood Markov state model on the main connected set of its counts.

    Attributes
    ----------
    states : ndarray of shape (n_states,)
        The labels in the connected set, sorted. Every array over states follows this order.
    stationary_distribution : ndarray of shape (n_states,)
        The equilibrium probability of each state.
    lag : int
        The lag, in frames.
    dt : Duration or None
        The time between frames, if known.
    counts : Counts
        The counts that the model was estimated from, over every visited state.
    sparse_matrix : sparse array of shape (n_states, n_states)
        The row-stochastic transition matrix.
    dropped_states : ndarray of shape (n_dropped,)
        The labels that were visited but are outside the connected set.
    reversible : bool
        True if detailed balance was imposed.
    n_steps : int
        The number of Newton steps of the reversible estimator.
    converged : bool
        False if the reversible estimator reached its step limit.
    """

    sparse_matrix: sparse.csr_array
    dropped_states: Array = field(metadata=declare_dimensions("dropped_state"))
    reversible: bool
    n_steps: int
    converged: bool

    @property
    def transition_matrix(self) -> Array | sparse.csr_array:
        """Return the transition matrix: a NumPy array up to 5,000 states, and `sparse_matrix` above that."""
        return self.sparse_matrix.toarray() if len(self.states) <= MAX_DENSE_STATES else self.sparse_matrix

    @cached_property
    def transitions(self) -> SparseTransitions:
        """Return the transition matrix as an operator."""
        return SparseTransitions(self.sparse_matrix, self.stationary_distribution, self.reversible)

    @property
    def dropped_fraction(self) -> float:
        """Return the fraction of the assigned frames that are in `dropped_states`."""
        return float(self.counts.histogram[np.isin(self.counts.states, self.dropped_states)].sum())

    @property
    def is_reversible(self) -> bool:
        """Return True if the estimator imposes detailed balance."""
        return self.reversible

    def refit_resamples(self, counts: Counts, weights: Array, k: int, statistic: ChainStatistic) -> Resamples:
        """Refit the model to resamples of the folds of its counts.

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
            The eigenvalue moduli and the statistic of each resample, and the interval of the populations.
        """
        active_indices = np.searchsorted(counts.states, self.states)
        return resample_msm(counts, active_indices, self.transitions, weights, k, statistic)

    def refit_eigenvalues(self, counts: Sequence[Counts], weights: Sequence[Array], k: int) -> list[LeadingEigenvalues]:
        """Compute the leading eigenvalues of an MSM with the same `reversible`, and of its resamples, at each lag.

        Parameters
        ----------
        counts : sequence of Counts
            The counts at each lag.
        weights : sequence of ndarray of shape (n_samples, n_folds)
            The fold weights of the resamples at each lag.
        k : int
            The maximum number of non-stationary eigenvalues.

        Returns
        -------
        list of LeadingEigenvalues
            The result for each lag.
        """
        return fit_msm_eigenvalues(counts, weights, k, self.reversible)

    def estimate_set_transitions(
        self, memberships: Array, counts: Sequence[Counts], weights: Sequence[Array], one_step: Array
    ) -> list[Array]:
        """Estimate the transition probabilities between sets from an MSM at each lag, for the Chapman-Kolmogorov test.

        Parameters
        ----------
        memberships : ndarray of shape (n_states, n_sets)
            The membership of each state in each set.
        counts : sequence of Counts
            The model's counts, then those at multiples of its lag.
        weights : sequence of ndarray of shape (n_samples, n_folds)
            The fold weights of the resamples at each lag.
        one_step : ndarray of shape (1 + n_samples, n_sets, n_sets)
            The probabilities at the model's lag, from the model and its resamples, which need no refit.

        Returns
        -------
        list of ndarray of shape (1 + n_samples, n_sets, n_sets)
            For each lag, the estimate followed by its resamples.
        """
        return [one_step, *refit_set_transitions(self, memberships, counts[1:], weights[1:])]

    def to_deeptime(self) -> MarkovStateModel:
        """Convert the model to deeptime's ``MarkovStateModel``.

        Returns
        -------
        deeptime.markov.msm.MarkovStateModel
            A copy with times in frames and states numbered from 0. The labels are in ``count_model.state_symbols``.

        Raises
        ------
        DistmarkovError
            If deeptime is not installed.
        """
        try:
            from deeptime.markov import TransitionCountModel
            from deeptime.markov.msm import MarkovStateModel
        except ModuleNotFoundError as error:
            raise DistmarkovError("to_deeptime needs deeptime. Install 'distmarkov[deeptime]'.") from error

        def convert_matrix(matrix: sparse.csr_array) -> Array | sparse.csr_matrix:
            copy = sparse.csr_matrix(matrix, dtype=np.float64, copy=True)
            return copy.toarray() if len(self.states) <= MAX_DENSE_STATES else copy

        active_indices = np.searchsorted(self.counts.states, self.states)
        counts = TransitionCountModel(
            convert_matrix(restrict_matrix(self.counts.matrix, active_indices)),
            counting_mode="sliding",
            lagtime=self.lag,
            state_histogram=self.counts.visits[active_indices],
            state_symbols=self.states.copy(),
        )
        stationary = self.stationary_distribution.copy()
        return MarkovStateModel(convert_matrix(self.sparse_matrix), stationary, self.reversible, count_model=counts)

    def to_xarray(self) -> xr.Dataset:
        """Convert the model to a dataset.

        Returns
        -------
        xarray.Dataset
            The stationary distribution and the transition matrix.
        """
        return add_matrix_variable(super().to_xarray(), "transition_matrix", self.sparse_matrix)

    def summary(self) -> Mapping[str, object]:
        """Summarize the model for display.

        Returns
        -------
        mapping of str to object
            The state count, the lag, the estimator's status and the four slowest timescales.
        """
        return {
            "states": f"{len(self.states):,} of {len(self.counts.states):,} visited "
            f"({1 - self.dropped_fraction:.1%} of the frames)",
            "lag": format_frames(self.lag, self.dt),
            "reversible": self.reversible,
            "timescales": ", ".join(format_time(time, self.time_unit) for time in self.timescales()[:4]),
            "converged": self.converged,
        }


def build_msm(counts: Counts, active_indices: Array, estimate: TransitionEstimate, reversible: bool) -> MSM:
    """Build the MSM of an `estimate` over the states ``counts.states[active_indices]``."""
    return MSM(
        states=counts.states[active_indices],
        stationary_distribution=estimate.stationary,
        lag=counts.lag,
        dt=counts.dt,
        sparse_matrix=estimate.matrix,
        counts=counts,
        dropped_states=np.delete(counts.states, active_indices),
        reversible=bool(reversible),
        n_steps=estimate.n_steps,
        converged=estimate.converged,
    )


def fit_msm(counts: Counts | Array | sparse.sparray, reversible: bool = True) -> MSM:
    """Estimate a Markov state model on the strongly connected set with the most counts.

    Parameters
    ----------
    counts : Counts, ndarray or sparse array
        The result of `count_transitions`, or a square count matrix, whose lag is then one frame.
    reversible : bool, default True
        If True, impose detailed balance, which holds for dynamics at equilibrium.

    Returns
    -------
    MSM
        The model. There is a warning if states were dropped or the estimator did not converge.

    Raises
    ------
    DistmarkovError
        If `counts` is not a valid count matrix, or has no recurrent state.

    References
    ----------
    .. [1] Prinz et al., "Markov models of molecular kinetics: generation and validation",
       J. Chem. Phys. 134, 174105 (2011).

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> msm = dm.fit_msm(np.array([[90, 10], [10, 290]]))
    >>> msm.stationary_distribution.round(2).tolist(), msm.timescales(1).round(2).tolist()
    ([0.25, 0.75], [6.99])
    """
    counts = convert_to_counts(counts)
    msm = build_msm(counts, *estimate_transition_matrix(counts.matrix, reversible), reversible)
    if n_dropped := len(msm.dropped_states):
        message = (
            f"{n_dropped:,} of {len(counts.states):,} states, with {msm.dropped_fraction:.2%} of the frames, "
            f"are not connected both ways to the rest and were dropped: {format_items(msm.dropped_states)}."
        )
        remedy = "To include them, use fewer states or more data."
        warn("disconnected_states", message, remedy, n_dropped=n_dropped, dropped_fraction=msm.dropped_fraction)
    if not msm.converged:
        message = f"The reversible estimate had not converged after {msm.n_steps} Newton steps."
        warn("not_converged", message, "Use fewer states, or reversible=False.", n_steps=msm.n_steps)
    return msm
