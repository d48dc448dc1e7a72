"""Lloyd's algorithm, on an in-memory sample or on a statistic that is reduced over all frames."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.clustering.kernels import find_nearest_centers, select_initial_centers, sum_clusters
from distmarkov.ensemble.frames import make_read_only

_SAMPLE_TOLERANCE = 1e-4
_MAX_SAMPLE_ITERATIONS = 100


@dataclass(frozen=True, eq=False)
class ClusterStatistics:
    """Hold the sufficient statistics of one Lloyd iteration.

    Attributes
    ----------
    sizes : ndarray of shape (n_clusters,)
        The number of frames in each cluster.
    offset_sums : ndarray of shape (n_clusters, n_columns)
        The sum of their offsets from the centre.
    inertia : float
        The sum of all squared distances to the nearest centre.
    farthest_frames : ndarray of shape (n_clusters, n_columns)
        The frame of each cluster that is farthest from its centre.
    max_distances : ndarray of shape (n_clusters,)
        The squared distance of that frame.
    """

    sizes: Array
    offset_sums: Array
    inertia: float
    farthest_frames: Array
    max_distances: Array


def accumulate_clusters(rows: Array, centers: Array) -> ClusterStatistics:
    """Assign `rows` to their nearest `centers`, and return the statistics of the clusters."""
    sizes, offset_sums, inertia, indices, distances = sum_clusters(rows, centers, find_nearest_centers(centers, rows))
    return ClusterStatistics(sizes, offset_sums, inertia, rows[indices], distances)


def merge_clusters(a: ClusterStatistics, b: ClusterStatistics) -> ClusterStatistics:
    """Merge the statistics of two sets of frames with the same centres."""
    frames = np.where((b.max_distances > a.max_distances)[:, None], b.farthest_frames, a.farthest_frames)
    distances = np.maximum(a.max_distances, b.max_distances)
    return ClusterStatistics(a.sizes + b.sizes, a.offset_sums + b.offset_sums, a.inertia + b.inertia, frames, distances)


@dataclass(frozen=True, eq=False)
class LloydResult:
    """Hold the final state of Lloyd's algorithm."""

    centers: Array
    inertia: float
    n_iterations: int
    converged: bool


def run_lloyd(
    accumulate: Callable[[Array], ClusterStatistics], centers: Array, k: int, tolerance: float, max_iterations: int
) -> LloydResult:
    """Move `centers` to the means of their clusters until the relative decrease in inertia is at most `tolerance`.

    While fewer than `k` clusters have frames, the frames farthest from their centres become new centres.
    """
    for iteration in range(1, max_iterations + 1):
        clusters = accumulate(np.array(centers))
        has_frames = clusters.sizes > 0
        shifts = clusters.offset_sums[has_frames] / clusters.sizes[has_frames, None]
        decrease = float(np.sum(shifts * clusters.offset_sums[has_frames]))
        outliers = np.argsort(-clusters.max_distances, kind="stable")[: k - has_frames.sum()]
        outliers = outliers[clusters.max_distances[outliers] > 0]
        centers = np.vstack([centers[has_frames] + shifts, clusters.farthest_frames[outliers]])
        if decrease <= tolerance * clusters.inertia and not len(outliers):
            return LloydResult(centers, clusters.inertia - decrease, iteration, True)
    return LloydResult(centers, clusters.inertia - decrease, max_iterations, False)


def fit_sample(sample: Array, k: int, seed: int) -> LloydResult:
    """Run k-means on an in-memory `sample` of shape (n_frames, n_columns), initialized by greedy k-means++."""
    rng = np.random.default_rng(seed)
    candidates = sample[np.sort(rng.permutation(len(sample))[: max(10_000, 16 * k)])]
    draws = rng.random((min(k, len(candidates)), 2 + int(np.log(k))))
    centers = candidates[select_initial_centers(np.array(candidates.T, np.float64, order="C"), draws)]
    accumulate = partial(accumulate_clusters, make_read_only(sample))
    return run_lloyd(accumulate, centers.astype(np.float64), k, _SAMPLE_TOLERANCE, _MAX_SAMPLE_ITERATIONS)


def sort_centers(centers: Array) -> Array:
    """Sort the rows of `centers` lexicographically."""
    return np.asarray(centers[np.lexsort(centers.T[::-1])])
