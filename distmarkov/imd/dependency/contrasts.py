"""The frame pairs that the partition samples, and the removal of the drift common to trajectories of one start.

Trajectories from one starting structure relax together, so independent sites drift together. Each trajectory is
therefore compared with the others of its start at the same time index: trajectory j is replaced by its difference from
the mean of the preceding ones, scaled to preserve its variance (Helmert contrasts). The contrasts are mutually
uncorrelated, preserve autocorrelations and true couplings, and have no common drift. Frames at a time index that no
other trajectory reaches, as in a single trajectory, are only centred.
"""

from dataclasses import dataclass

import numpy as np

from distmarkov.arrays import Array, compute_offsets, expand_ranges

_MIN_PAIRS_PER_TRAJECTORY = 8  # for a trajectory of typical length
_TRAJECTORIES_PER_BATCH = 8  # adjacent trajectories are sampled together, so that each start retains several


@dataclass(frozen=True, eq=False)
class SamplingDesign:
    """Describe a sample of frame pairs, ordered by trajectory and then by time.

    Attributes
    ----------
    rows : ndarray of shape (n_pairs,)
        The row of the earlier frame of each pair.
    trajectories, starts, times : ndarray of shape (n_pairs,)
        The index of each pair's trajectory, of that trajectory's start, and of the pair within the trajectory.
    """

    rows: Array
    trajectories: Array
    starts: Array
    times: Array

    def _group_pairs(self) -> tuple[Array, Array, Array]:
        """Group the pairs by (start, time). Return the sort order, then each sorted pair's rank and group size."""
        order = np.lexsort((self.trajectories, self.times, self.starts))
        is_first = np.append(True, (np.diff(self.times[order]) != 0) | (np.diff(self.starts[order]) != 0))
        sizes = np.diff(np.append(np.flatnonzero(is_first), len(order)))
        return order, expand_ranges(np.zeros_like(sizes), sizes), np.repeat(sizes, sizes)

    def get_contrast_trajectories(self) -> Array:
        """Return the trajectory index of each column of `compute_contrasts`."""
        order, ranks, sizes = self._group_pairs()
        return np.asarray(self.trajectories[np.sort(order[(ranks > 0) | (sizes == 1)])])

    def compute_contrasts(self, signals: Array) -> Array:
        """Remove the common drift of (n_signals, n_pairs) `signals`. Each shared start loses one trajectory."""
        order, ranks, sizes = self._group_pairs()
        values = np.take(signals, order, axis=1).astype(np.float64)
        prefix_sums = np.cumsum(values, axis=1) - values
        prefix_sums -= np.take(prefix_sums, np.arange(len(order)) - ranks, axis=1)
        contrasts = (values - prefix_sums / np.maximum(ranks, 1)) * np.sqrt(ranks / (ranks + 1))
        for start in np.unique(self.starts[order][sizes == 1]):
            is_singleton = (sizes == 1) & (self.starts[order] == start)
            contrasts[:, is_singleton] = values[:, is_singleton] - values[:, is_singleton].mean(axis=1, keepdims=True)
        columns = np.flatnonzero((ranks > 0) | (sizes == 1))
        return np.take(contrasts, columns[np.argsort(order[columns])], axis=1)


def create_sampling_design(lengths: Array, start_labels: Array | None, lag: int, size: int) -> SamplingDesign:
    """Select up to about `size` frame pairs, deterministically, at the same evenly spaced times in every trajectory."""
    n_pairs = np.maximum(lengths - lag, 0)
    starts = np.zeros(len(lengths), np.int64)
    if start_labels is not None:
        starts = np.unique(start_labels, return_inverse=True)[1]
        # Trajectories with a unique start form one group.
        starts = np.where(np.bincount(starts, n_pairs > 0)[starts] > 1, starts, -1)
    max_stride = int(np.sum(n_pairs.astype(float) ** 2) / n_pairs.sum()) // _MIN_PAIRS_PER_TRAJECTORY
    stride = max(min(-(-int(n_pairs.sum()) // size), max_stride), -(-int(n_pairs.max()) // size))
    counts = (n_pairs + (stride - 1) // 2) // stride
    selected = np.lexsort((-counts, starts))
    selected = selected[counts[selected] > 0]
    if counts.sum() > 1.25 * size:
        batches, fraction = np.arange(len(selected)) // _TRAJECTORIES_PER_BATCH, size / counts.sum()
        selected = selected[np.floor(batches * fraction) > np.floor((batches - 1) * fraction)]
    times = expand_ranges(np.zeros_like(selected), counts[selected])[: 2 * size]
    trajectories = np.repeat(np.arange(len(selected)), counts[selected])[: 2 * size]
    rows = compute_offsets(lengths)[selected[trajectories]] + stride // 2 + stride * times
    return SamplingDesign(rows, trajectories, starts[selected[trajectories]], times)
