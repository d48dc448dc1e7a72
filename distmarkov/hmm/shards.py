"""Shards: the ranges of rows on which a task runs the forward and backward recursions."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from distmarkov.arrays import Array, find_range_index
from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.graph import map_tasks
from distmarkov.engine.settings import get_setting
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.frames import Frames
from distmarkov.markov.analysis.labels import locate_labels

_MIN_SHARD_FRAMES = 2**16
_MAX_SHARD_FRAMES = 2**20
_TARGET_SHARD_COUNT = 16
_MAX_TABLE_SIZE = 2**16
_SEARCH_FRAMES = 2**12


def _read_indices(frames: Frames, start: int, stop: int, states: Array) -> Array:
    """Read the index in `states` of each frame's label; -1 for any other label."""
    labels = frames.read(start, stop)[:, 0]
    if states[-1] < _MAX_TABLE_SIZE:
        table = np.full(states[-1] + 2, -1, np.int32)
        table[states] = np.arange(len(states))
        return np.asarray(table[np.minimum(labels, len(table) - 1, dtype=np.int64)])
    indices, is_known = locate_labels(states, labels)
    return np.where(is_known, indices, -1).astype(np.int32)


def compute_frame_bytes(frames: Frames, n_hidden: int) -> int:
    """Compute the memory that a task needs for each row: to read it, to index its label, and for its posterior."""
    return frames.cost.frame_bytes + 32 + 8 * n_hidden


@dataclass(frozen=True, eq=False)
class Shard:
    """Unread rows, with the offsets of their trajectories and folds, and whether a trajectory is cut at either end."""

    frames: Frames
    states: Array
    offsets: Array
    fold_offsets: Array
    is_continuation: bool
    is_continued: bool

    def load(self) -> tuple[Array, Array]:
        """Return the index in `states` of each frame's label, or -1, and the bounds of each unpadded trajectory."""
        labels = _read_indices(self.frames, 0, self.frames.shape[0], self.states)
        bounds = np.column_stack([self.offsets[:-1], self.offsets[1:]])
        if not (self.is_continuation or self.is_continued) and labels.min() < 0:
            known_rows = np.flatnonzero(labels >= 0)
            first, last = np.searchsorted(known_rows, bounds).T
            bounds = np.column_stack([known_rows[first[last > first]], known_rows[last[last > first] - 1] + 1])
        return labels, bounds


def _find_unpadded_range(frames: Frames, states: Array) -> tuple[int, int]:
    """Return the rows from the first to the last label in `states`, reading inwards from both ends."""
    n_rows, ends = frames.shape[0], []
    for direction in (1, -1):
        for start in range(0, n_rows, _SEARCH_FRAMES)[::direction]:
            indices = _read_indices(frames, start, min(start + _SEARCH_FRAMES, n_rows), states)
            if len(known_rows := np.flatnonzero(indices >= 0)):
                ends.append(start + int(known_rows[::direction][0]))
                break
    return (ends[0], ends[1] + 1) if ends else (0, 0)


def _choose_shard_size(ens: Ensemble, lag: int, n_hidden: int) -> int:
    """Choose a multiple of `lag`. A shard has fewer than three times as many rows, and gets half a task's memory."""
    capacity, row_bytes = get_capacity(), 6 * compute_frame_bytes(ens.frames, n_hidden)
    capacity.require_memory(lag * row_bytes, "The hidden Markov model", "Use a shorter lag or a smaller n_hidden.")
    default_size = np.clip(ens.n_frames // _TARGET_SHARD_COUNT, _MIN_SHARD_FRAMES, _MAX_SHARD_FRAMES)
    size = int(get_setting("task_frames") or min(default_size, capacity.task_bytes // row_bytes))
    return max(size // lag, 1) * lag


def plan_shards(ens: Ensemble, states: Array, lag: int, fold_offsets: Array, n_hidden: int) -> list[Shard]:
    """Cut `ens` into shards. A long trajectory is cut at multiples of `lag` from its first label."""
    size, edges = _choose_shard_size(ens, lag, n_hidden), ens.edges
    long_ranges = [(int(edges[i]), int(edges[i + 1])) for i in np.flatnonzero(ens.lengths >= 2 * size)]
    tasks = [partial(_find_unpadded_range, ens.frames.slice_rows(*rows), states) for rows in long_ranges]
    inner_cuts: set[int] = set()
    cuts = {*edges[np.searchsorted(edges, np.arange(0, ens.n_frames, size))].tolist(), ens.n_frames}
    for (start, stop), (first, last) in zip(long_ranges, map_tasks(tasks, "finding padding"), strict=True):
        inner_cuts.update(range(start + first + size, start + last - size + 1, size))
        cuts.update(range(start, start + first, size), range(start + last, stop, size), [start + first, stop])
    shards = []
    for start, stop in pairwise(sorted(cuts | inner_cuts)):
        offsets = edges[find_range_index(edges, start) : np.searchsorted(edges, stop) + 1]
        offsets, folds = (np.clip(rows, start, stop) - start for rows in (offsets, fold_offsets))
        frames = ens.frames.slice_rows(start, stop)
        shards.append(Shard(frames, states, offsets, folds, start in inner_cuts, stop in inner_cuts))
    return shards
