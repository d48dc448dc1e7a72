"""Groups of states, and the weighted moments of per-frame values in each group."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from distmarkov.arrays import Array, expand_ranges
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.passes import Statistic, reduce_blocks
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.errors import DistmarkovError, format_value

type NamedGroups = Mapping[str, int | Iterable[int]]


@dataclass(frozen=True, eq=False)
class StateGroups:
    """Map states to groups, with one entry per membership. A state may be in any number of groups.

    Attributes
    ----------
    n_groups : int
        The number of groups.
    labels : ndarray of shape (n_entries,)
        The state of each entry, in ascending order.
    group_indices : ndarray of shape (n_entries,)
        The group of each entry.
    weights : ndarray of shape (n_entries,)
        The weight of each of the state's frames in that group.
    """

    n_groups: int
    labels: Array
    group_indices: Array
    weights: Array

    @classmethod
    def from_mapping(cls, groups: NamedGroups) -> Self:
        """Create unweighted groups from a state label, or a collection of labels, for each name."""
        if not isinstance(groups, Mapping) or not groups:
            raise DistmarkovError(f"groups={format_value(groups)} must map names to states, as in {{'open': [3, 7]}}.")
        members = [_parse_labels(name, labels) for name, labels in groups.items()]
        labels, group_indices = np.concatenate(members), np.repeat(np.arange(len(members)), list(map(len, members)))
        order = np.argsort(labels, kind="stable")
        return cls(len(members), labels[order], group_indices[order], np.ones(len(labels)))

    @property
    def max_groups_per_state(self) -> int:
        """Return the largest number of groups that contain one state."""
        return int(np.unique(self.labels, return_counts=True)[1].max(initial=1))

    def find_entries(self, states: Array) -> tuple[Array, Array]:
        """Return the row of `states` and the entry index of each (frame, group) membership."""
        states = states.astype(np.int64)
        first_entries = np.searchsorted(self.labels, states)
        entry_counts = np.searchsorted(self.labels, states, side="right") - first_entries
        return np.repeat(np.arange(len(states)), entry_counts), expand_ranges(first_entries, entry_counts)


def _parse_labels(name: str, value: int | Iterable[int]) -> Array:
    try:
        labels = np.array(list(value) if np.iterable(value) else [value])
    except ValueError:  # a ragged list
        labels = np.array([None])
    if labels.size and (labels.ndim > 1 or labels.dtype.kind not in "iu"):
        raise DistmarkovError(f"groups[{name!r}]={format_value(value)} must be an integer label or a list of them.")
    return np.unique(labels.astype(np.int64))


@dataclass(frozen=True, eq=False)
class GroupMoments:
    """Hold the weighted first and second moments of each column in each group.

    Attributes
    ----------
    n_frames, total_weight : ndarray of shape (n_groups,)
        The number of frames in each group, and the sum of their weights.
    mean, squared_deviations : ndarray of shape (n_groups, n_columns)
        The weighted mean, and the weighted sum of squared deviations from it.
    """

    n_frames: Array
    total_weight: Array
    mean: Array
    squared_deviations: Array

    @property
    def std(self) -> Array:
        """Return the weighted standard deviations of the non-empty groups, of shape (n_nonempty, n_columns)."""
        is_nonempty = self.total_weight > 0
        return np.asarray(np.sqrt(self.squared_deviations[is_nonempty] / self.total_weight[is_nonempty, None]))


def _divide_or_zero(numerator: Array | float, denominator: Array) -> Array:
    return np.asarray(np.divide(numerator, denominator, out=np.zeros(len(denominator)), where=denominator > 0))


def _compute_block_moments(groups: StateGroups, block: Block) -> GroupMoments:
    rows, entries = groups.find_entries(block.data[:, 0])
    group_indices, weights = groups.group_indices[entries], groups.weights[entries]
    values = block.aligned["values"][rows].astype(float)
    total_weight = np.bincount(group_indices, weights, groups.n_groups).astype(float)
    weight_matrix = csr_array((weights, (group_indices, np.arange(len(rows)))), shape=(groups.n_groups, len(rows)))
    mean = (weight_matrix @ values) * _divide_or_zero(1.0, total_weight)[:, None]
    n_frames = np.bincount(group_indices, minlength=groups.n_groups)
    return GroupMoments(n_frames, total_weight, mean, weight_matrix @ (values - mean[group_indices]) ** 2)


def _merge_moments(left: GroupMoments, right: GroupMoments) -> GroupMoments:
    total_weight, delta = left.total_weight + right.total_weight, right.mean - left.mean
    fraction = _divide_or_zero(right.total_weight, total_weight)[:, None]
    deviations = left.squared_deviations + right.squared_deviations + delta**2 * fraction * left.total_weight[:, None]
    return GroupMoments(left.n_frames + right.n_frames, total_weight, left.mean + fraction * delta, deviations)


def compute_group_moments(states: Ensemble, values: Ensemble, groups: StateGroups) -> GroupMoments:
    """Compute the moments of `values` in each group, in one pass."""
    requirements = PassRequirements(
        frame_bytes=32 * groups.max_groups_per_state * (values.n_columns + 2),
        value_bytes=16 * groups.n_groups * (values.n_columns + 1),
        min_frames=groups.n_groups,
        remedy="Process fewer columns at a time, with select_columns.",
    )
    statistic = Statistic("means by state", partial(_compute_block_moments, groups), _merge_moments, requirements)
    return reduce_blocks(states, statistic, {"values": values})
