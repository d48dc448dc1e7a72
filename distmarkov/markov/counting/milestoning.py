"""Milestoning: an unassigned frame takes the label of the last assigned one.

A *gap* is a range of -1 between two assigned frames of one trajectory. A scan records the nearest labels outside each
block, so a read searches no further than the boundaries of its first and last blocks, however long a gap is.
"""

from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakSet

import numpy as np

from distmarkov.arrays import Array, find_range_index
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.passes import Statistic
from distmarkov.engine.scan import scan_blocks
from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.ensemble.frames import Frames, ReadCost, make_read_only
from distmarkov.markov.counting import kernels

_MIN_SEARCH_FRAMES = 64
_MAX_SEARCH_BYTES = 2**20

_GAPLESS_ENSEMBLES: WeakSet[Ensemble] = WeakSet()


@dataclass(frozen=True, eq=False)
class _Endpoints:
    """The first and last assigned frame of each column in a range of rows, and whether the range contains a gap.

    `first` and `last` have shape (2, n_columns): the ensemble row and the label, or -1 if no frame is assigned.
    """

    first: Array
    last: Array
    has_gap: bool


def _find_endpoints(block: Block) -> _Endpoints:
    first, last = endpoints = np.full((2, 2, block.data.shape[1]), -1, np.int64)
    if block.data.min() >= 0:
        last[0], first[0], has_gap = block.n_owned - 1, 0, False
    else:
        has_gap = kernels.find_assigned_rows(block.data, block.bounds, first[0], last[0])
    columns = np.flatnonzero(first[0] >= 0)
    endpoints[:, 1, columns] = block.data[endpoints[:, 0, columns], columns]
    endpoints[:, 0, columns] += block.start
    return _Endpoints(first, last, has_gap)


def _merge_endpoints(edges: Array, left: _Endpoints, right: _Endpoints) -> _Endpoints:
    last_rows, next_rows = left.last[0], right.first[0]
    is_gap = (next_rows > last_rows + 1) & (find_range_index(edges, last_rows) == find_range_index(edges, next_rows))
    return _Endpoints(
        np.where(last_rows >= 0, left.first, right.first),
        np.where(next_rows >= 0, right.last, left.last),
        left.has_gap or right.has_gap or bool(is_gap.any()),
    )


def _select_labels(edges: Array, endpoints: list[Array], rows: Array) -> Array:
    """Return the labels of ``endpoints[i]`` that are in the trajectory of ``rows[i]``, and -1 for the others."""
    endpoint_rows, labels = np.stack(endpoints, axis=1)
    return np.where(find_range_index(edges, endpoint_rows) == find_range_index(edges, rows)[:, None], labels, -1)


@dataclass(frozen=True, eq=False)
class _MilestonedFrames:
    """The `n_rows` rows of `source` from `offset` on, with their gaps filled.

    `source` consists of whole blocks of the scan. `edges` and `block_edges` are its trajectory and block boundaries.
    `previous_labels` and `next_labels`, of shape (n_blocks, n_columns), are the nearest labels before and after each
    block, or -1 if the trajectory has none.
    """

    source: Frames
    edges: Array
    block_edges: Array
    previous_labels: Array
    next_labels: Array
    offset: int
    n_rows: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, self.source.shape[1]

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.source.dtype

    @property
    def cost(self) -> ReadCost:
        cost = self.source.cost
        return replace(cost, frame_bytes=cost.frame_bytes + 2 * self.shape[1] * self.dtype.itemsize)

    def _find_nearest_labels(self, row: int, *, backward: bool) -> Array:
        """Return each column's first label in the trajectory from `row` on (or back from it), or -1 if it has none."""
        block, trajectory = int(find_range_index(self.block_edges, row)), int(find_range_index(self.edges, row))
        side, step, outer_labels = (0, -1, self.previous_labels) if backward else (1, 1, self.next_labels)
        cursor = row + 1 if backward else row
        block_distance = abs(int(self.block_edges[block + side]) - cursor)
        trajectory_distance = abs(int(self.edges[trajectory + side]) - cursor)
        n_remaining, max_length = min(block_distance, trajectory_distance), _MAX_SEARCH_BYTES // self.cost.frame_bytes
        labels, length = np.full(self.shape[1], -1, self.dtype), _MIN_SEARCH_FRAMES
        while n_remaining and labels.min() < 0:
            length = max(1, min(length, n_remaining, max_length))
            rows = self.source.read(*sorted((cursor, cursor + step * length)))[::step]
            labels = np.where(labels < 0, rows[np.argmax(rows >= 0, axis=0), np.arange(len(labels))], labels)
            cursor, n_remaining, length = cursor + step * length, n_remaining - length, 4 * length
        return np.where((labels < 0) & (block_distance <= trajectory_distance), outer_labels[block], labels)

    def _clip_edges(self, start: int, stop: int) -> Array:
        first, last = np.searchsorted(self.edges, [start + 1, stop])
        return np.asarray(np.concatenate([[start], self.edges[first:last], [stop]]) - start)

    def read(self, start: int, stop: int) -> Array:
        start, stop = start + self.offset, stop + self.offset
        if start == stop:
            return np.empty((0, self.shape[1]), self.dtype)
        # In the order of the rows, because a stored table caches only its latest chunks.
        previous_labels = self._find_nearest_labels(start, backward=True)
        rows = make_read_only(self.source.read(start, stop))
        next_labels = rows[-1] if rows[-1].min() >= 0 else self._find_nearest_labels(stop - 1, backward=False)
        filled_labels = np.empty_like(rows)
        kernels.fill_gaps(rows, self._clip_edges(start, stop), previous_labels, next_labels >= 0, filled_labels)
        return filled_labels

    def slice_rows(self, start: int, stop: int) -> Frames:
        if start == stop:
            return self.source.slice_rows(0, 0)
        first, last = find_range_index(self.block_edges, [self.offset + start, self.offset + stop - 1])
        source_start, source_stop = int(self.block_edges[first]), int(self.block_edges[last + 1])
        return _MilestonedFrames(
            self.source.slice_rows(source_start, source_stop),
            self._clip_edges(source_start, source_stop),
            self.block_edges[first : last + 2] - source_start,
            self.previous_labels[first : last + 1],
            self.next_labels[first : last + 1],
            self.offset + start - source_start,
            stop - start,
        )

    def select_columns(self, columns: Array) -> Frames:
        return replace(
            self,
            source=self.source.select_columns(columns),
            previous_labels=self.previous_labels[:, columns],
            next_labels=self.next_labels[:, columns],
        )


def apply_milestoning(states: Ensemble) -> Ensemble:
    """Replace each -1 between two assigned frames of a trajectory with the earlier label.

    Each column is treated separately. Unassigned frames at either end of a trajectory stay -1, so padding is harmless.
    The call reads `states` once, and reads nothing if `states` is the result of an earlier call.

    Parameters
    ----------
    states : Ensemble
        An ensemble of states with any number of columns.

    Returns
    -------
    Ensemble
        A lazy ensemble with the same trajectories, or `states` itself if there is nothing to replace.

    Raises
    ------
    DistmarkovError
        If `states` is not an ensemble of states.

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> apply_milestoning(dm.from_arrays([np.array([-1, 7, -1, -1, 9, -1])]))[0].tolist()
    [-1, 7, 7, 7, 9, -1]
    """
    frames, edges = require_ensemble(states, "states").frames, states.edges
    is_milestoned = isinstance(frames, _MilestonedFrames) and np.array_equal(frames.edges, edges)
    if is_milestoned or states in _GAPLESS_ENSEMBLES or not states.n_frames:
        return states
    requirements = PassRequirements(value_bytes=32 * states.n_columns, remedy="Use fewer columns of states.")
    statistic = Statistic("milestoning", _find_endpoints, partial(_merge_endpoints, edges), requirements)
    missing_endpoints = np.full((2, states.n_columns), -1)
    scan = scan_blocks(states, statistic, _Endpoints(missing_endpoints, missing_endpoints, False))
    if not scan.prefixes[-1].has_gap:
        _GAPLESS_ENSEMBLES.add(states)
        return states
    previous_labels = _select_labels(edges, [value.last for value in scan.prefixes[:-1]], scan.edges[:-1])
    next_labels = _select_labels(edges, [value.first for value in scan.suffixes[1:]], scan.edges[1:] - 1)
    previous_labels, next_labels = previous_labels.astype(frames.dtype), next_labels.astype(frames.dtype)
    milestoned_frames = _MilestonedFrames(frames, edges, scan.edges, previous_labels, next_labels, 0, states.n_frames)
    return replace(states, frames=milestoned_frames)
