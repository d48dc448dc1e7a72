"""Transition path theory: the flux of the trajectories that go from a source to a target."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError, TooLargeError, format_items, require_count
from distmarkov.markov.analysis.labels import assign_sets, build_indicator_matrix, group_labels
from distmarkov.markov.analysis.metastable import StateSets
from distmarkov.markov.analysis.pathways import decompose_flux
from distmarkov.results.base import Result, declare_dimensions

MAX_FLUX_ENTRIES = 50_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Pathways(Result):
    """Represent the decomposition of a net flux into paths, by decreasing flux.

    Attributes
    ----------
    paths : list of list of int
        The labels along each path, from a source state to a target state.
    fluxes : ndarray of shape (n_paths,)
        The flux of each path, per `time_unit`.
    fractions : ndarray of shape (n_paths,)
        The flux of each path, as a fraction of the total flux.
    fraction : float
        The requested fraction of the total flux.
    converged : bool
        True if the paths together carry `fraction`.
    time_unit : str
        The unit of time.
    """

    paths: list[list[int]]
    fluxes: Array = field(metadata=declare_dimensions("path"))
    fractions: Array = field(metadata=declare_dimensions("path"))
    fraction: float
    converged: bool
    time_unit: str

    def summary(self) -> Mapping[str, object]:
        """Summarize the decomposition for display.

        Returns
        -------
        mapping of str to object
            The number of paths, and the five with the largest flux.
        """
        rows = {"paths": f"{len(self.paths)}, with {self.fractions.sum():.1%} of the flux"}
        for index, path in enumerate(self.paths[:5]):
            rows[f"path {index + 1}"] = f"{self.fractions[index]:.1%} through {format_items(path, 12)}"
        return rows


@dataclass(frozen=True, eq=False, repr=False)
class Flux(Result):
    """Represent the reactive flux f_ij = pi_i q-_i P_ij q+_j from a source to a target.

    Attributes
    ----------
    states : ndarray of shape (n_states,)
        The user's labels; in a lumped flux, the indices of `sets`.
    stationary_distribution : ndarray of shape (n_states,)
        The equilibrium probabilities pi.
    forward_committor : ndarray of shape (n_states,)
        The probability q+ of reaching the target before the source; NaN where pi is 0.
    backward_committor : ndarray of shape (n_states,)
        The probability q- of having come from the source rather than the target; NaN where pi is 0.
    source, target : list of int
        The elements of `states` in the source and in the target.
    left_factor, right_factor : sparse arrays of shapes (n_states, rank) and (rank, n_states)
        The factors of f, per `time_unit`. For a latent model, rank is the number of latent states.
    time_unit : str
        The unit of time.
    sets : list of list of int, or None
        In a lumped flux, the user's labels in each set.
    """

    states: Array = field(metadata=declare_dimensions("state"))
    stationary_distribution: Array = field(metadata=declare_dimensions("state"))
    forward_committor: Array = field(metadata=declare_dimensions("state"))
    backward_committor: Array = field(metadata=declare_dimensions("state"))
    source: list[int]
    target: list[int]
    left_factor: sparse.csr_array
    right_factor: sparse.csr_array
    time_unit: str
    sets: list[list[int]] | None = None

    @property
    def total_flux(self) -> float:
        """Return the number of transitions from source to target per `time_unit`, at equilibrium."""
        return float(np.isin(self.states, self.source) @ (self.left_factor @ self.right_factor.sum(axis=1)))

    @property
    def rate(self) -> float:
        """Return the rate constant: `total_flux` over the fraction of time in which the source was visited last."""
        return self.total_flux / float(np.nansum(self.stationary_distribution * self.backward_committor))

    @cached_property
    def gross_flux(self) -> sparse.csr_array:
        """Return f without its diagonal, as a sparse array of shape (n_states, n_states).

        Raises
        ------
        TooLargeError
            If the product of the low-rank factors would have over 50 million entries.
        """
        n_states, left, right = len(self.states), self.left_factor, self.right_factor
        n_products = np.bincount(left.indices, minlength=right.shape[0]) @ np.diff(right.indptr)
        if min(n_products, n_states**2) > max(MAX_FLUX_ENTRIES, left.nnz):
            raise TooLargeError(
                f"The flux between all {n_states:,} states of this latent model has more than {MAX_FLUX_ENTRIES:,} "
                "entries. Lump it first, with lumped(sets) or by_committor()."
            )
        flux = left @ right
        return flux - sparse.diags_array(flux.diagonal(), format="csr")

    @cached_property
    def net_flux(self) -> sparse.csr_array:
        """Return max(f_ij - f_ji, 0), the flux without recrossings, as a sparse array."""
        return (self.gross_flux - self.gross_flux.T).maximum(0).tocsr()

    def pathways(self, fraction: float = 0.95, *, max_paths: int = 100) -> Pathways:
        """Decompose the net flux into paths, by decreasing bottleneck.

        Parameters
        ----------
        fraction : float, default 0.95
            The decomposition stops when the paths carry this fraction of `total_flux`.
        max_paths : int, default 100
            The maximum number of paths.

        Returns
        -------
        Pathways
            The paths and their fluxes.

        Raises
        ------
        DistmarkovError
            If `fraction` is outside (0, 1], or `max_paths` is below 1.
        """
        if not (isinstance(fraction, Real) and 0 < fraction <= 1):
            raise DistmarkovError(f"fraction={fraction!r} must be a number above 0 and at most 1.")
        require_count("max_paths", max_paths)
        total, paths, path_fluxes = self.total_flux, [], []
        required_flux = total * fraction * (1 - 1e-9)  # the margin keeps rounding residue from forming paths
        endpoints = (np.searchsorted(self.states, labels) for labels in (self.source, self.target))
        for path, flux in decompose_flux(self.net_flux, *endpoints):
            paths.append(self.states[path].tolist())
            path_fluxes.append(flux)
            if sum(path_fluxes) >= required_flux or len(paths) == max_paths:
                break
        fluxes, converged = np.array(path_fluxes), sum(path_fluxes) >= required_flux
        return Pathways(paths, fluxes, fluxes / total, float(fraction), converged, self.time_unit)

    def lumped(self, sets: StateSets) -> Flux:
        """Aggregate the flux over sets of states, preserving `total_flux` and `rate`.

        Each set keeps its index. A set that mixes source, target and intermediate states is split. Its additional
        subsets, and then the states in no set, are appended after the last set.

        Parameters
        ----------
        sets : iterable of iterable of int, or MetastableSets
            Disjoint sets of labels.

        Returns
        -------
        Flux
            The flux between the sets.

        Raises
        ------
        DistmarkovError
            If the sets overlap, or a label is not in `states`.
        """
        assignments, n_sets = assign_sets(self.states, sets)
        assignments[(assignments < 0) & (self.stationary_distribution > 0)] = n_sets
        roles = np.isin(self.states, self.source) + 2 * np.isin(self.states, self.target)
        is_assigned = assignments >= 0
        subset_keys, subset_indices = np.unique(3 * assignments[is_assigned] + roles[is_assigned], return_inverse=True)
        parents = subset_keys // 3
        is_appended = (np.diff(parents, prepend=-1) == 0) | (parents == n_sets)
        assignments[is_assigned] = np.where(is_appended, n_sets - 1 + np.cumsum(is_appended), parents)[subset_indices]
        n_sets += int(is_appended.sum())
        indicators = build_indicator_matrix(assignments, n_sets)
        populations = self.stationary_distribution @ indicators

        def average_by_set(values: Array) -> Array:
            sums = np.nan_to_num(values * self.stationary_distribution) @ indicators
            return np.asarray(sums / np.where(populations > 0, populations, np.nan))

        groups = group_labels(self.states, assignments, n_sets)
        if self.sets is not None:
            groups = [sorted(label for index in group for label in self.sets[index]) for group in groups]
        return replace(
            self,
            states=np.arange(n_sets),
            stationary_distribution=populations,
            forward_committor=average_by_set(self.forward_committor),
            backward_committor=average_by_set(self.backward_committor),
            source=np.unique(assignments[is_assigned & (roles == 1)]).tolist(),
            target=np.unique(assignments[is_assigned & (roles == 2)]).tolist(),
            left_factor=(indicators.T @ self.left_factor).tocsr(),
            right_factor=self.right_factor @ indicators,
            sets=groups,
        )

    def by_committor(self, n_bins: int = 5) -> Flux:
        """Aggregate the flux over equal-width bins of the forward committor.

        Parameters
        ----------
        n_bins : int, default 5
            The number of bins between the source and the target.

        Returns
        -------
        Flux
            The flux between the source, the non-empty bins and the target, in that order.
        """
        bins = np.minimum(np.floor(self.forward_committor * require_count("n_bins", n_bins)), n_bins - 1)
        bins[np.isin(self.states, self.source)], bins[np.isin(self.states, self.target)] = -1, n_bins
        return self.lumped([self.states[bins == index] for index in np.unique(bins[np.isfinite(bins)])])

    def summary(self) -> Mapping[str, object]:
        """Summarize the flux for display.

        Returns
        -------
        mapping of str to object
            The state count, the source, the target, the total flux and the rate.
        """
        unit = "frame" if self.time_unit == "frames" else self.time_unit
        return {
            "states" if self.sets is None else "sets": f"{len(self.states):,}",
            "source": format_items(self.source),
            "target": format_items(self.target),
            "total flux": f"{self.total_flux:.4g} per {unit}",
            "rate": f"{self.rate:.4g} per {unit}",
        }
