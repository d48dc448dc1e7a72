"""Kinetic analysis of a Markov chain over the user's state labels, independent of its estimator."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.diagnostics import warn
from distmarkov.ensemble import time
from distmarkov.ensemble.time import Duration, Lag, get_frame_duration
from distmarkov.errors import DistmarkovError, format_items, require_count
from distmarkov.markov.analysis import metastable
from distmarkov.markov.analysis.flux import Flux
from distmarkov.markov.analysis.labels import Labels, find_state_indices
from distmarkov.markov.analysis.observables import convert_to_lag_steps, propagate_observable, require_state_values
from distmarkov.markov.analysis.passage import compute_committor, compute_passage_steps
from distmarkov.markov.linalg.transitions import Transitions
from distmarkov.results.base import Result, declare_dimensions


@dataclass(frozen=True, eq=False, repr=False)
class Chain(Result, ABC):
    """Implement `AnalyzableModel` for a subclass that provides `transitions`.

    All computations run on the recurrent set, where the chain is irreducible.

    Attributes
    ----------
    states : ndarray of shape (n_states,)
        The user's labels, sorted. Every array over states follows this order.
    stationary_distribution : ndarray of shape (n_states,)
        The equilibrium probabilities. States of probability 0 are not recurrent, and do not affect the kinetics.
    lag : int
        The lag, in frames.
    dt : Duration or None
        The time between frames, if known.
    """

    states: Array = field(metadata=declare_dimensions("state"))
    stationary_distribution: Array = field(metadata=declare_dimensions("state"))
    lag: int
    dt: Duration | None

    @property
    @abstractmethod
    def transitions(self) -> Transitions:
        """Return the transition matrix over `states`, as an operator."""

    @property
    def time_unit(self) -> str:
        """Return the default unit of times: that of `dt`, or "frames"."""
        return time.get_time_unit(self.dt)

    @property
    def free_energies(self) -> Array:
        """Return the relative free energy ``-log(pi / pi.max())`` of each state, in kT."""
        return metastable.compute_free_energies(self.stationary_distribution)

    @cached_property
    def recurrent_indices(self) -> Array:
        """Return the indices in `states` of the states with positive stationary probability."""
        return np.flatnonzero(self.stationary_distribution > 0)

    @cached_property
    def recurrent_transitions(self) -> Transitions:
        """Return `transitions` restricted to `recurrent_indices`."""
        return self.transitions.restrict_states(self.recurrent_indices)

    @property
    def recurrent_distribution(self) -> Array:
        """Return `stationary_distribution` restricted to `recurrent_indices`."""
        return np.asarray(self.stationary_distribution[self.recurrent_indices])

    def _expand_to_states(self, recurrent_values: Array) -> Array:
        values = np.full((len(self.states), *recurrent_values.shape[1:]), np.nan, recurrent_values.dtype)
        values[self.recurrent_indices] = recurrent_values
        return values

    def _build_mask(self, labels: Labels, name: str) -> Array:
        """Return the mask over the recurrent states that selects `labels`, the value of the parameter `name`."""
        indices = find_state_indices(self.states, labels, name)
        mask = np.isin(self.recurrent_indices, indices)
        excluded = self.states[np.setdiff1d(indices, self.recurrent_indices)].tolist()
        if not mask.any():
            problem = f"has only states of stationary probability 0: {format_items(excluded)}"
            raise DistmarkovError(f"{name} {problem if excluded else 'is empty'}. Include a recurrent state.")
        if name == "target" and excluded:
            message = f"target has states of stationary probability 0, which are ignored: {format_items(excluded)}."
            warn("empty_selection", message, "Remove them from target.", states=excluded)
        return mask

    def _build_disjoint_masks(self, source: Labels, target: Labels) -> tuple[Array, Array]:
        in_source, in_target = self._build_mask(source, "source"), self._build_mask(target, "target")
        if len(overlap := self.states[self.recurrent_indices[in_source & in_target]]):
            raise DistmarkovError(f"source and target must be disjoint, but both contain {format_items(overlap)}.")
        return in_source, in_target

    def _compute_eigenpairs(self, k: int) -> tuple[Array, Array]:
        return self.recurrent_transitions.compute_eigenpairs(
            min(require_count("k", k), self.recurrent_transitions.rank)
        )

    def eigenvalues(self, k: int) -> Array:
        """Compute the eigenvalues of largest modulus.

        Parameters
        ----------
        k : int
            The maximum number of eigenvalues.

        Returns
        -------
        ndarray of shape (k,)
            The stationary eigenvalue 1, then the others by decreasing modulus. Fewer if the rank is below `k`.
        """
        return self._compute_eigenpairs(k)[0]

    def timescales(self, k: int | None = None, unit: str | None = None) -> Array:
        """Compute the slowest relaxation times, ``-lag / log(abs(eigenvalue))``.

        Parameters
        ----------
        k : int, optional
            The number of timescales. By default, up to 10.
        unit : str, optional
            The unit of the result, such as ``"ns"``. By default, `time_unit`.

        Returns
        -------
        ndarray of shape (k,)
            The timescales in decreasing order. If the model has fewer than `k`, there is a warning.
        """
        lag_time, n_available = self.lag * get_frame_duration(self.dt, unit), self.recurrent_transitions.rank - 1
        if k is not None and require_count("k", k) > n_available:
            message = f"k={k} timescales were requested, but this model has {n_available}."
            warn("fewer_than_requested", message, "Use a smaller k.", n_requested=int(k), n_available=n_available)
        return time.convert_to_timescales(self.eigenvalues((k or 10) + 1)[1:], lag_time)

    def eigenfunctions(self, k: int) -> Array:
        """Compute the right eigenvectors of the slowest processes.

        Parameters
        ----------
        k : int
            The maximum number of processes.

        Returns
        -------
        ndarray of shape (n_states, k)
            Columns in the order of `timescales`. Each has mean 0 and variance 1 at equilibrium, and its entry of
            largest magnitude is positive. Entries are NaN outside the recurrent set, and complex where a
            non-reversible chain has complex eigenvalues.
        """
        vectors = self._compute_eigenpairs(require_count("k", k) + 1)[1][:, 1:]
        vectors = vectors - self.recurrent_distribution @ vectors
        magnitudes = np.abs(vectors)
        # The first entry near the maximum fixes the sign, because a symmetric chain has ties.
        peak_rows = np.argmax(magnitudes >= 0.999 * magnitudes.max(axis=0), axis=0)
        scales = np.sign(vectors[peak_rows].diagonal()) * np.sqrt(self.recurrent_distribution @ magnitudes**2)
        return self._expand_to_states(vectors / np.where(scales == 0, 1, scales))

    def mfpt(self, source: Labels, target: Labels, unit: str | None = None) -> float:
        """Compute the mean first passage time from `source` to `target`.

        Parameters
        ----------
        source, target : int or iterable of int
            State labels. The source states are weighted by their stationary probability.
        unit : str, optional
            The unit of the result. By default, `time_unit`.

        Returns
        -------
        float
            The mean first passage time.

        Raises
        ------
        DistmarkovError
            If a label is not in `states`, or `source` or `target` has no recurrent state.

        Examples
        --------
        >>> import numpy as np, distmarkov as dm
        >>> round(dm.fit_msm(np.array([[90, 10], [10, 290]])).mfpt(0, 1), 6)
        10.0
        """
        in_source, lag_time = self._build_mask(source, "source"), self.lag * get_frame_duration(self.dt, unit)
        steps = compute_passage_steps(self.recurrent_transitions, self._build_mask(target, "target"))
        return lag_time * float(np.average(steps[in_source], weights=self.recurrent_distribution[in_source]))

    def committor(self, source: Labels, target: Labels, backward: bool = False) -> Array:
        """Compute the probability, from each state, of reaching `target` before `source`.

        Parameters
        ----------
        source, target : int or iterable of int
            Disjoint sets of state labels.
        backward : bool, default False
            If True, compute the probability of having come from `source` rather than `target`.

        Returns
        -------
        ndarray of shape (n_states,)
            The committor; NaN outside the recurrent set.

        Raises
        ------
        DistmarkovError
            If a label is not in `states`, the sets overlap, or either has no recurrent state.
        """
        in_source, in_target = self._build_disjoint_masks(source, target)
        if backward:
            committor = compute_committor(self.recurrent_transitions.reverse_time(), in_target, in_source)
        else:
            committor = compute_committor(self.recurrent_transitions, in_source, in_target)
        return self._expand_to_states(committor)

    def flux(self, source: Labels, target: Labels, unit: str | None = None) -> Flux:
        """Compute the reactive flux from `source` to `target` by transition path theory.

        Parameters
        ----------
        source, target : int or iterable of int
            Disjoint sets of state labels.
        unit : str, optional
            The flux is per this unit of time. By default, `time_unit`.

        Returns
        -------
        Flux
            The flux, with its committors, rate and pathways.

        Raises
        ------
        DistmarkovError
            If a label is not in `states`, the sets overlap, or either has no recurrent state.

        References
        ----------
        .. [1] Metzner, Schütte and Vanden-Eijnden, "Transition path theory for Markov jump processes",
           Multiscale Model. Simul. 7, 1192 (2009).

        Examples
        --------
        >>> import numpy as np, distmarkov as dm
        >>> flux = dm.fit_msm(np.array([[90, 10, 0], [10, 0, 10], [0, 10, 90]])).flux(0, 2)
        >>> flux.forward_committor.round(2).tolist(), flux.pathways().paths
        ([0.0, 0.5, 1.0], [[0, 1, 2]])
        """
        lag_time, (left, right) = self.lag * get_frame_duration(self.dt, unit), self.transitions.factors
        masks, pi = self._build_disjoint_masks(source, target), self.stationary_distribution
        sources, targets = (self.states[self.recurrent_indices[mask]].tolist() for mask in masks)
        forward, backward = self.committor(sources, targets), self.committor(sources, targets, backward=True)
        left = (sparse.diags_array(np.nan_to_num(backward) * pi / lag_time) @ left).tocsr()
        right = (right @ sparse.diags_array(np.nan_to_num(forward))).tocsr()
        return Flux(self.states, pi, forward, backward, sources, targets, left, right, unit or self.time_unit)

    def pcca(self, n: int | None = None, *, anchors: Labels | None = None) -> metastable.MetastableSets:
        """Group the states into metastable sets by PCCA+.

        Parameters
        ----------
        n : int, optional
            The number of sets, at most 200. By default it is chosen at the largest gap between the timescales, is
            at most 8, and leaves no set empty.
        anchors : int or iterable of int, optional
            The labels of the states that may be vertices of the simplex. The default is all states, so a set can
            form around a state that the data rarely visits. With `anchors`, the sets are those of the chain censored
            to these states, if it has enough slow processes; every other state joins the set that it leads to.

        Returns
        -------
        MetastableSets
            The sets, by decreasing population.

        Raises
        ------
        DistmarkovError
            If `n` exceeds 200 or the number of independent eigenfunctions, or an anchor is not in `states`.

        References
        ----------
        .. [1] Röblitz and Weber, "Fuzzy spectral clustering by PCCA+: application to Markov state models and data
           classification", Adv. Data Anal. Classif. 7, 147 (2013).

        Examples
        --------
        >>> import numpy as np, distmarkov as dm
        >>> dm.fit_msm(np.array([[50, 50, 0], [50, 50, 1], [0, 1, 90]])).pcca().sets
        [[0, 1], [2]]
        """
        max_sets = metastable.MAX_AUTOMATIC_SETS if n is None else require_count("n", n)
        if max_sets > metastable.MAX_SETS:
            raise DistmarkovError(f"n={n} must be at most {metastable.MAX_SETS}.")
        indices = self.recurrent_indices if anchors is None else find_state_indices(self.states, anchors, "anchors")
        is_anchor, pi = np.isin(self.recurrent_indices, indices), self.recurrent_distribution
        n_extra = min(int((~is_anchor).sum()), metastable.MAX_EXTRA_PROCESSES)
        eigenvalues, basis = metastable.build_slow_basis(*self._compute_eigenpairs(max_sets + 3 + n_extra), pi)
        if n is not None and n > basis.shape[1]:
            raise DistmarkovError(f"n={n} must be at most {basis.shape[1]}, the number of independent eigenfunctions.")
        censored_eigenvalues, censored_basis = metastable.censor_slow_basis(is_anchor, eigenvalues, basis, pi)
        if censored_basis.shape[1] >= max(2, n or 2):
            eigenvalues, basis = censored_eigenvalues, censored_basis
        else:
            is_anchor[:] = True
        for n_sets in range(n or min(metastable.choose_set_count(eigenvalues), basis.shape[1]), 0, -1):
            sets = metastable.run_pcca(self.states, self.stationary_distribution, basis[:, :n_sets], is_anchor)
            if n is not None or not sets.empty_sets:
                break
        if n_empty := len(sets.empty_sets):
            message = f"{n_empty} of the n={n} sets are empty: no state has its largest membership in them."
            warn("fewer_than_requested", message, "Use a smaller n.", n_requested=n_sets, n_available=n_sets - n_empty)
        return sets

    def _restrict_observable(self, values: ArrayLike, name: str = "observable") -> Array:
        return np.asarray(require_state_values(values, len(self.states), name)[self.recurrent_indices])

    def _compute_time_series(self, weights: Array, observable: Array, times: Lag | Iterable[Lag]) -> Array:
        """Return the sum over states of `weights` times the propagated `observable`, at each of `times`."""
        steps = convert_to_lag_steps(times, self.lag, self.dt)
        series = propagate_observable(
            self.recurrent_transitions, lambda values: (weights.T * values.T).sum(axis=-1), observable, steps
        )
        return series if time.is_collection(times) else series[0]

    def expectation(self, observable: ArrayLike) -> Array:
        """Compute the equilibrium mean of an observable.

        Parameters
        ----------
        observable : array_like of shape (n_states,) or (n_states, n_columns)
            The value in each state.

        Returns
        -------
        float or ndarray of shape (n_columns,)
            The mean under the stationary distribution.

        Raises
        ------
        DistmarkovError
            If `observable` is not numeric or has the wrong shape.
        """
        return self.recurrent_distribution @ self._restrict_observable(observable)

    def relaxation(self, start: Labels | Array, observable: ArrayLike, times: Lag | Iterable[Lag]) -> Array:
        """Compute the mean of an observable over time, from a non-equilibrium start.

        Parameters
        ----------
        start : int, iterable of int, or float ndarray of shape (n_states,)
            State labels, which are weighted by their stationary probability, or a distribution over `states`.
        observable : array_like of shape (n_states,) or (n_states, n_columns)
            The value in each state.
        times : int, str or iterable of these
            Multiples of the lag. An int is frames; a string such as ``"5 ns"`` is physical.

        Returns
        -------
        ndarray of shape (n_times,) or (n_times, n_columns)
            The mean at each time. The first axis is absent if `times` is a single time.

        Raises
        ------
        DistmarkovError
            If `start` or `observable` is invalid, or a time is not a multiple of the lag.
        """
        start_array = np.asarray(start)
        if start_array.size and start_array.dtype.kind == "f":
            distribution = require_state_values(start_array, len(self.states), "start")
            weights = distribution[self.recurrent_indices]
            if weights.ndim > 1 or distribution.min() < 0 or not np.allclose([distribution.sum(), weights.sum()], 1):
                raise DistmarkovError("start must be a non-negative vector that sums to 1 over the recurrent states.")
        elif start_array.size == len(self.states) > len(np.unique(start_array)):
            raise DistmarkovError("start repeats labels. Pass distinct labels, or a distribution as floats.")
        else:
            weights = self._build_mask(start, "start") * self.recurrent_distribution
        return self._compute_time_series(weights / weights.sum(), self._restrict_observable(observable), times)

    def correlation(
        self, observable: ArrayLike, times: Lag | Iterable[Lag], *, other: ArrayLike | None = None
    ) -> Array:
        """Compute the equilibrium mean of ``observable(0) * other(t)``, without subtracting the means.

        Parameters
        ----------
        observable : array_like of shape (n_states,) or (n_states, n_columns)
            The value in each state.
        times : int, str or iterable of these
            Multiples of the lag. An int is frames; a string such as ``"5 ns"`` is physical.
        other : array_like, optional
            A second observable of the same shape. By default, `observable`.

        Returns
        -------
        ndarray of shape (n_times,) or (n_times, n_columns)
            The correlation at each time. The first axis is absent if `times` is a single time.

        Raises
        ------
        DistmarkovError
            If an observable has the wrong shape, or a time is not a multiple of the lag.
        """
        initial = self._restrict_observable(observable)
        lagged = initial if other is None else self._restrict_observable(other, "other")
        if initial.shape != lagged.shape:
            raise DistmarkovError(f"other.shape={lagged.shape} must equal observable.shape={initial.shape}.")
        return self._compute_time_series((initial.T * self.recurrent_distribution).T, lagged, times)
