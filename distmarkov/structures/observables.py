"""Means of per-frame observables: by state, and along the committor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.passes import Statistic, reduce_blocks
from distmarkov.ensemble.ensemble import Ensemble, Site
from distmarkov.errors import DistmarkovError, format_items, require_count
from distmarkov.results.base import Result, declare_dimensions, format_numbers
from distmarkov.sources.arrays import from_arrays
from distmarkov.structures.groups import StateGroups, compute_group_moments
from distmarkov.structures.validation import require_states

type Observable = Ensemble | ArrayLike | Sequence[ArrayLike]


@runtime_checkable
class CommittorModel(Protocol):
    """Describe a model that has state labels, a stationary distribution and a committor."""

    @property
    def states(self) -> Array: ...
    @property
    def stationary_distribution(self) -> Array: ...
    @property
    def committor(self) -> Callable[..., Array]: ...


@dataclass(frozen=True, eq=False, repr=False)
class StateMeans(Result):
    """Hold the mean and standard deviation of an observable in each visited state.

    Attributes
    ----------
    states : ndarray of shape (n_states,)
        The state labels, in ascending order.
    n_frames : ndarray of shape (n_states,)
        The number of frames in each state.
    columns : list of str
        The name of each column.
    sites : list of str or int
        The site of each column.
    mean, std : ndarray of shape (n_states, n_columns)
        The mean and the standard deviation over frames. `std` is not the standard error of the mean.
    """

    states: Array = field(metadata=declare_dimensions("state"))
    n_frames: Array = field(metadata=declare_dimensions("state"))
    columns: list[str] = field(metadata=declare_dimensions("column"))
    sites: list[Site] = field(metadata=declare_dimensions("column"))
    mean: Array = field(metadata=declare_dimensions("state", "column"))
    std: Array = field(metadata=declare_dimensions("state", "column"))

    def of(self, labels: ArrayLike) -> Array:
        """Return the means in the states `labels`, in that order.

        Parameters
        ----------
        labels : int or array_like of shape (n,)
            State labels, such as a model's `states`.

        Returns
        -------
        ndarray of shape (n, n_columns)
            The mean of each column in each of these states.

        Raises
        ------
        DistmarkovError
            If one of the states was not visited.
        """
        labels = np.atleast_1d(labels)
        if len(unvisited := labels[~np.isin(labels, self.states)]):
            raise DistmarkovError(f"labels must be visited states, but no frame is in {format_items(unvisited)}.")
        return np.asarray(self.mean[np.searchsorted(self.states, labels)])

    def summary(self) -> Mapping[str, object]:
        """Return the entries that the result prints.

        Returns
        -------
        mapping of str to object
            The printed value of each entry, by name.
        """
        return {
            "states": f"{len(self.states):,} ({int(self.n_frames.sum()):,} frames)",
            "columns": f"{len(self.columns):,} ({format_items(self.columns, 3)})",
        }


@dataclass(frozen=True, eq=False, repr=False)
class CommittorProfile(Result):
    """Hold the equilibrium mean of an observable in bins of the committor. Empty bins are omitted.

    Attributes
    ----------
    bins : ndarray of shape (n_nonempty,)
        The index of each non-empty bin.
    committor, population : ndarray of shape (n_nonempty,)
        The mean committor and the total stationary probability of the states in each bin.
    n_frames : ndarray of shape (n_nonempty,)
        The number of frames that were averaged in each bin.
    columns : list of str
        The name of each column.
    sites : list of str or int
        The site of each column.
    mean, std : ndarray of shape (n_nonempty, n_columns)
        The weighted mean and standard deviation over frames. `std` is not the standard error of the mean.
    n_bins : int
        The number of equal bins of the interval [0, 1].
    n_samples, seed : int or None
        The maximum number of frames sampled per bin, and the random seed. None if every frame was used.
    """

    bins: Array = field(metadata=declare_dimensions("bin"))
    committor: Array = field(metadata=declare_dimensions("bin"))
    population: Array = field(metadata=declare_dimensions("bin"))
    n_frames: Array = field(metadata=declare_dimensions("bin"))
    columns: list[str] = field(metadata=declare_dimensions("column"))
    sites: list[Site] = field(metadata=declare_dimensions("column"))
    mean: Array = field(metadata=declare_dimensions("bin", "column"))
    std: Array = field(metadata=declare_dimensions("bin", "column"))
    n_bins: int
    n_samples: int | None = None
    seed: int | None = None

    def summary(self) -> Mapping[str, object]:
        """Return the entries that the result prints.

        Returns
        -------
        mapping of str to object
            The printed value of each entry, by name.
        """
        return {
            "committor": f"{format_numbers(self.committor)} ({len(self.committor)} of {self.n_bins} bins hold frames)",
            "frames": f"{int(self.n_frames.sum()):,}{'' if self.n_samples is None else ', sampled'}",
            "columns": f"{len(self.columns):,} ({format_items(self.columns, 3)})",
        }


def _count_block_frames(block: Block) -> tuple[Array, Array]:
    return np.unique(block.data[block.data >= 0], return_counts=True)


def _merge_frame_counts(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
    labels = np.union1d(left[0], right[0])
    counts = np.zeros(len(labels), np.int64)
    for partial_labels, partial_counts in (left, right):
        counts[np.searchsorted(labels, partial_labels)] += partial_counts
    return labels, counts


def _count_frames_by_state(states: Ensemble) -> tuple[Array, Array]:
    """Return the sorted labels of the visited states, and the frame count of each."""
    requirements = PassRequirements(frame_bytes=16)
    statistic = Statistic("frames by state", _count_block_frames, _merge_frame_counts, requirements)
    labels, counts = reduce_blocks(require_states(states), statistic)
    if not len(labels):
        raise DistmarkovError("states must have an assigned frame, but every frame is unassigned (-1).")
    return labels, counts


def _convert_to_ensemble(observable: Observable) -> Ensemble:
    if isinstance(observable, Ensemble):
        return observable
    arrays = map(np.asarray, observable if isinstance(observable, list | tuple) else [observable])
    # `from_arrays` would read integers and booleans as state labels.
    return from_arrays([array.astype(float) if array.dtype.kind in "biu" else array for array in arrays])


def mean_by_state(observable: Observable, states: Ensemble) -> StateMeans:
    """Compute the mean and standard deviation of an observable in every visited state.

    Parameters
    ----------
    observable : Ensemble, array_like or list of array_like
        An ensemble with the same frames as `states`, or an array per trajectory, of shape (n_frames,) or
        (n_frames, n_columns).
    states : Ensemble
        The state of each frame, in one column.

    Returns
    -------
    StateMeans
        The moments in each state. Unassigned frames are ignored.

    Raises
    ------
    DistmarkovError
        If `observable` and `states` have different frames, or no frame is assigned.

    Examples
    --------
    >>> import distmarkov as dm
    >>> mean_by_state(np.array([1.0, 3.0, 9.0, 5.0]), dm.from_arrays(np.array([4, 4, -1, 8]))).mean.tolist()
    [[2.0], [5.0]]
    """
    values = _convert_to_ensemble(observable)
    labels, counts = _count_frames_by_state(states)
    groups = StateGroups(len(labels), labels, np.arange(len(labels)), np.ones(len(labels)))
    moments = compute_group_moments(states, values, groups)
    return StateMeans(labels, counts, list(values.columns), list(values.sites), moments.mean, moments.std)


@dataclass(frozen=True, eq=False)
class CommittorBins:
    """Group a model's states into equal bins of the committor.

    Attributes
    ----------
    groups : StateGroups
        The bin of each state. A frame's weight is its state's stationary probability over its state's frame count.
    committor, population : ndarray of shape (n_bins,)
        The mean committor and the total stationary probability of each bin.
    """

    groups: StateGroups
    committor: Array
    population: Array

    @classmethod
    def from_model(cls, states: Ensemble, model: CommittorModel, committor: ArrayLike, n_bins: int) -> Self:
        """Create the bins, with one pass over `states`."""
        n_bins = require_count("n_bins", n_bins)
        if not isinstance(model, CommittorModel):
            raise DistmarkovError(f"Expected a model from fit_msm or fit_latent, found {type(model).__name__}.")
        # A state outside the recurrent set, such as a trap, has probability 0 and no committor.
        q, pi = np.asarray(committor), model.stationary_distribution
        if q.shape != pi.shape or q.dtype.kind not in "iuf" or not np.all(np.abs(q[pi > 0] - 0.5) < 0.5 + 1e-8):
            raise DistmarkovError(
                f"committor (shape {q.shape}) must hold a value from 0 to 1 for each of the model's "
                f"{len(model.states):,} states, in the order of model.states."
            )
        labels, counts = _count_frames_by_state(states)
        common_labels, model_indices, data_indices = np.intersect1d(model.states[pi > 0], labels, return_indices=True)
        if not len(common_labels):
            raise DistmarkovError(
                f"states ({format_items(labels)}) has no label in model.states ({format_items(model.states)}). "
                "Pass the states that the model was fitted to."
            )
        q, pi = np.clip(q[pi > 0][model_indices], 0, 1), pi[pi > 0][model_indices]
        bin_indices = np.minimum((q * n_bins).astype(np.int64), n_bins - 1)
        population = np.bincount(bin_indices, pi, n_bins)
        mean_q = np.bincount(bin_indices, pi * q, n_bins) / np.where(population > 0, population, 1)
        return cls(StateGroups(n_bins, common_labels, bin_indices, pi / counts[data_indices]), mean_q, population)

    def compute_profile(self, states: Ensemble, values: Ensemble) -> CommittorProfile:
        """Compute the weighted moments of `values` in each non-empty bin, in one pass."""
        moments = compute_group_moments(states, values, self.groups)
        bins = np.flatnonzero(moments.total_weight > 0)
        return CommittorProfile(
            bins=bins,
            committor=self.committor[bins],
            population=self.population[bins],
            n_frames=moments.n_frames[bins],
            columns=list(values.columns),
            sites=list(values.sites),
            mean=moments.mean[bins],
            std=moments.std,
            n_bins=self.groups.n_groups,
        )


def mean_along_committor(
    observable: Observable, states: Ensemble, model: CommittorModel, committor: ArrayLike, *, n_bins: int = 10
) -> CommittorProfile:
    """Compute the equilibrium mean of an observable in bins of the committor, over all frames.

    A frame in state i has the weight ``pi[i] / n_frames[i]``, so oversampled states do not dominate a bin.
    Frames outside the model's states are ignored.

    Parameters
    ----------
    observable : Ensemble, array_like or list of array_like
        An ensemble with the same frames as `states`, or an array per trajectory, of shape (n_frames,) or
        (n_frames, n_columns).
    states : Ensemble
        The state of each frame, in one column.
    model : MSM or LatentModel
        The model that was fitted to `states`. It provides the stationary distribution ``pi``.
    committor : array_like of shape (len(model.states),)
        The forward committor of each state, from ``model.committor(source, target)``.
    n_bins : int, default 10
        The number of equal bins of the interval [0, 1].

    Returns
    -------
    CommittorProfile
        The weighted moments in each non-empty bin.

    Raises
    ------
    DistmarkovError
        If `observable`, `model` or `committor` does not match `states`.
    """
    values = _convert_to_ensemble(observable)
    return CommittorBins.from_model(states, model, committor, n_bins).compute_profile(states, values)
