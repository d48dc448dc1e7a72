"""Selection of representative frames for groups of states: random samples and central frames."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from distmarkov.arrays import Array, find_range_index
from distmarkov.diagnostics import warn
from distmarkov.engine.blocks import NO_ALIGNED, Block, PassRequirements
from distmarkov.engine.passes import Statistic, reduce_blocks
from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.errors import format_items, require_count
from distmarkov.sources.retrieve import find_missing_rows, is_missing_row
from distmarkov.structures.groups import NamedGroups, StateGroups, compute_group_moments
from distmarkov.structures.validation import require_states

type _Selection = tuple[Array, Array, Array]  # group indices, keys and rows, sorted in that order
type _KeyFunction = Callable[[Block, Array, Array], Array]  # (block, rows, group indices) -> a key per row

_MISSING_KEY_SCALE = 1e100  # above any squared distance between float32 rows


def _select_smallest(n_samples: int, group_indices: Array, keys: Array, rows: Array) -> _Selection:
    """Select the `n_samples` smallest keys of each group. Ties go to the lowest row."""
    order = np.lexsort((rows, keys, group_indices))
    sorted_groups = group_indices[order]
    order = order[np.arange(len(order)) - np.searchsorted(sorted_groups, sorted_groups) < n_samples]
    return group_indices[order], keys[order], rows[order]


def _select_in_block(groups: StateGroups, n_samples: int, compute_keys: _KeyFunction, block: Block) -> _Selection:
    rows, entries = groups.find_entries(block.data[:, 0])
    group_indices = groups.group_indices[entries]
    keys = compute_keys(block, rows, group_indices)
    # Sorting dominates the cost, so discard the keys above each group's n_samples-th smallest in a subsample.
    subsample_groups, subsample_keys, _ = _select_smallest(n_samples, group_indices[::32], keys[::32], rows[::32])
    max_keys = np.full(groups.n_groups, np.inf)
    full_groups = np.flatnonzero(np.bincount(subsample_groups, minlength=groups.n_groups) == n_samples)
    max_keys[full_groups] = subsample_keys[np.searchsorted(subsample_groups, full_groups) + n_samples - 1]
    candidates = keys <= max_keys[group_indices]
    return _select_smallest(n_samples, group_indices[candidates], keys[candidates], rows[candidates] + block.start)


def _merge_selections(n_samples: int, left: _Selection, right: _Selection) -> _Selection:
    return _select_smallest(n_samples, *map(np.concatenate, zip(left, right, strict=True)))


def _rank_missing_last(bounds: Array, compute_keys: _KeyFunction, block: Block, rows: Array, groups: Array) -> Array:
    keys = compute_keys(block, rows, groups)
    return np.where(is_missing_row(bounds, rows + block.start), _MISSING_KEY_SCALE * (1 + keys), keys)


def select_rows(
    states: Ensemble,
    groups: StateGroups,
    n_samples: int,
    compute_keys: _KeyFunction,
    aligned: Mapping[str, Ensemble] = NO_ALIGNED,
) -> list[Array]:
    """Return the sorted rows of the `n_samples` frames with the smallest keys in each group.

    Frames of missing source files are selected only where a group has too few others.
    """
    if len(missing_bounds := find_missing_rows(states)):
        compute_keys = partial(_rank_missing_last, missing_bounds, compute_keys)
    n_columns = sum(ens.n_columns for ens in (states, *aligned.values()))
    requirements = PassRequirements(
        frame_bytes=groups.max_groups_per_state * (64 + 24 * n_columns),
        value_bytes=24 * min(n_samples * groups.n_groups, groups.max_groups_per_state * states.n_frames),
        remedy="Reduce n_samples.",
    )
    select, merge = partial(_select_in_block, groups, n_samples, compute_keys), partial(_merge_selections, n_samples)
    group_indices, _, rows = reduce_blocks(states, Statistic("choosing frames", select, merge, requirements), aligned)
    return list(map(np.sort, np.split(rows, np.searchsorted(group_indices, np.arange(1, groups.n_groups)))))


def draw_random_keys(seed: int, block: Block, rows: Array, group_indices: Array) -> Array:
    """Draw a uniform key for each of `rows` that depends only on `seed` and the global row index."""
    # Philox is counter-based, so it advances to any row in constant time. Each counter step yields four values.
    n_steps, offset = divmod(block.start, 4)
    keys: Array = np.random.Generator(np.random.Philox(seed).advance(n_steps)).random(offset + block.n_owned)
    return keys[offset:][rows]


def _compute_squared_distances(centers: Array, block: Block, rows: Array, group_indices: Array) -> Array:
    return np.asarray(np.sum((block.aligned["values"][rows] - centers[group_indices]) ** 2, axis=1))


def convert_rows_to_frames(ens: Ensemble, rows: Array) -> Array:
    """Convert global row indices to (trajectory, frame) pairs, of shape (n, 2)."""
    trajectories = find_range_index(ens.edges, rows)
    return np.column_stack([trajectories, rows - ens.edges[trajectories]])


def _index_frames_by_name(states: Ensemble, groups: NamedGroups, group_rows: list[Array]) -> dict[str, Array]:
    frames = {name: convert_rows_to_frames(states, rows) for name, rows in zip(groups, group_rows, strict=True)}
    if empty_names := [name for name in frames if not len(frames[name])]:
        message = f"No frame is in the states of {format_items(list(map(repr, empty_names)))}, so none was selected."
        warn("insufficient_frames", message, "Check their labels.", groups=list(map(str, empty_names)))
    return frames


def sample_frames(states: Ensemble, groups: NamedGroups, n_samples: int = 10, seed: int = 0) -> dict[str, Array]:
    """Sample frames uniformly and without replacement from each group of states, in one pass.

    Parameters
    ----------
    states : Ensemble
        The state of each frame, in one column.
    groups : mapping of str to int or iterable of int
        A state label, or several, for each name. Groups may overlap.
    n_samples : int, default 10
        The number of frames per group. A group with fewer frames returns all of them.
    seed : int, default 0
        The random seed. The sample does not depend on the block size or the worker count.

    Returns
    -------
    dict of str to ndarray of shape (n, 2)
        The sorted (trajectory, frame) pairs of each group.

    Raises
    ------
    DistmarkovError
        If `states` is not one column of states, or `groups`, `n_samples` or `seed` is invalid.

    Examples
    --------
    >>> import distmarkov as dm
    >>> sample_frames(dm.from_arrays([np.array([5, 5, 7]), np.array([7, 5])]), {"rare": 7})["rare"].tolist()
    [[0, 2], [1, 0]]
    """
    states, compute_keys = require_states(states), partial(draw_random_keys, require_count("seed", seed, 0))
    rows = select_rows(states, StateGroups.from_mapping(groups), require_count("n_samples", n_samples), compute_keys)
    return _index_frames_by_name(states, groups, rows)


def central_frames(projected: Ensemble, states: Ensemble, groups: NamedGroups) -> dict[str, Array]:
    """Find the frame of each group of states that is nearest to the group's mean, in two passes.

    Parameters
    ----------
    projected : Ensemble
        The features in which distances are measured, usually those that were clustered.
    states : Ensemble
        The state of each frame of `projected`, in one column.
    groups : mapping of str to int or iterable of int
        A state label, or several, for each name. Groups may overlap.

    Returns
    -------
    dict of str to ndarray of shape (1, 2)
        The (trajectory, frame) pair of each group. The shape is (0, 2) for a group without frames.

    Raises
    ------
    DistmarkovError
        If the two ensembles have different frames or the wrong kind, or `groups` is invalid.
    """
    state_groups = StateGroups.from_mapping(groups)
    centers = compute_group_moments(require_states(states), require_ensemble(projected, "features"), state_groups).mean
    rows = select_rows(states, state_groups, 1, partial(_compute_squared_distances, centers), {"values": projected})
    return _index_frames_by_name(states, groups, rows)
