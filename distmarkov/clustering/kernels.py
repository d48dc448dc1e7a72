"""Compiled loops of k-means."""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.jit import compile_fastmath_kernel, compile_kernel

_TILE_ELEMENTS = 2**16  # a tile of scores fits in the L2 cache
_FLOAT32_EPS = 2.0**-23


@compile_fastmath_kernel
def _compute_squared_distance(rows: Array, t: int, centers: Array, c: int) -> float:
    total = 0.0
    for j in range(rows.shape[1]):
        total += (rows[t, j] - centers[c, j]) ** 2
    return total


@compile_kernel
def _fill_labels(rows: Array, centers: Array, origin: Array, scale: float, coefficients: Array, labels: Array) -> None:
    """Write the nearest centre of each row to `labels`. `coefficients` holds (-2 c, |c|^2) per normalised centre c."""
    n_clusters, n_columns = centers.shape
    tile_size = max(64, min(512, _TILE_ELEMENTS // n_clusters // 64 * 64))
    points = np.ones((tile_size, n_columns + 1), np.float32)
    scores = np.empty((n_clusters, tile_size), np.float32)
    best_scores, second_scores = np.empty(tile_size, np.float32), np.empty(tile_size, np.float32)
    best_labels, squared_norms = np.empty(tile_size, np.int32), np.empty(tile_size)
    for start in range(0, len(rows), tile_size):
        n_rows = min(tile_size, len(rows) - start)
        for t in range(n_rows):
            squared_norm = 0.0
            for j in range(n_columns):
                value = (rows[start + t, j] - origin[j]) * scale
                points[t, j] = value
                squared_norm += value * value
            squared_norms[t] = squared_norm
        np.dot(coefficients, points.T, scores)
        for t in range(tile_size):
            best_scores[t], second_scores[t], best_labels[t] = np.inf, np.inf, 0
        for c in range(n_clusters):
            label = np.int32(c)
            for t in range(tile_size):
                score, best_score, second_score = scores[c, t], best_scores[t], second_scores[t]
                is_better = score < best_score
                worse_score = best_score if is_better else score
                second_scores[t] = worse_score if worse_score < second_score else second_score
                best_labels[t] = label if is_better else best_labels[t]
                best_scores[t] = score if is_better else best_score
        for t in range(n_rows):
            # Twice the maximum float32 rounding error of a score, with every centre inside the unit ball.
            error_bound = (n_columns + 4) * _FLOAT32_EPS * (1 + 2 * np.sqrt(squared_norms[t]))
            if not second_scores[t] - best_scores[t] > error_bound:
                min_distance = np.inf
                for c in range(n_clusters):
                    if not scores[c, t] - best_scores[t] > error_bound:
                        distance = _compute_squared_distance(rows, start + t, centers, c)
                        if distance < min_distance:
                            min_distance, best_labels[t] = distance, c
            labels[start + t] = best_labels[t]


def find_nearest_centers(centers: Array, rows: Array) -> Array:
    """Return the index of the nearest centre of each row, or the lowest index on a tie.

    A float32 matrix product ranks the centres. Where its rounding error could change the result, the candidates'
    distances are recomputed in float64, so the assignment is exact.
    """
    centers = np.array(centers, np.float64, order="C")
    origin = centers.mean(axis=0)
    scale = 1 / (np.linalg.norm(centers - origin, axis=1).max() or 1.0)
    normalized = (centers - origin) * scale
    coefficients = np.column_stack([-2 * normalized, (normalized**2).sum(axis=1)]).astype(np.float32)
    labels = np.empty(len(rows), np.int32)
    _fill_labels(rows, centers, origin, scale, coefficients, labels)
    return labels


@compile_fastmath_kernel
def sum_clusters(rows: Array, centers: Array, labels: Array) -> tuple[Array, Array, float, Array, Array]:
    """Return the fields of `ClusterStatistics`, with the farthest frames as indices into `rows`."""
    n_clusters, n_columns = centers.shape
    sizes, offset_sums, inertia = np.zeros(n_clusters, np.int64), np.zeros((n_clusters, n_columns)), 0.0
    farthest_rows, max_distances = np.zeros(n_clusters, np.int64), np.zeros(n_clusters)
    for t in range(len(rows)):
        c, distance = labels[t], 0.0
        for j in range(n_columns):
            offset = rows[t, j] - centers[c, j]
            offset_sums[c, j] += offset
            distance += offset * offset
        sizes[c] += 1
        inertia += distance
        if distance > max_distances[c]:
            farthest_rows[c], max_distances[c] = t, distance
    return sizes, offset_sums, inertia, farthest_rows, max_distances


@compile_fastmath_kernel
def select_initial_centers(points: Array, draws: Array) -> Array:
    """Return the indices of the centres that greedy k-means++ selects, or fewer if too few points are distinct.

    `points` has shape (n_columns, n_points). `draws` has shape (n_clusters, n_trials) and is uniform in [0, 1).
    """
    n_columns, n_points = points.shape
    center_indices = np.empty(len(draws), np.int64)
    # The squared distance to the nearest centre: currently, with the trial centre, and with the best trial centre.
    distances, trial_distances, best_distances = np.full(n_points, np.inf), np.empty(n_points), np.empty(n_points)
    cumulative = np.arange(1.0, n_points + 1)
    for c in range(len(draws)):
        if cumulative[-1] == 0:
            return center_indices[:c]
        min_potential = np.inf
        for draw in draws[c]:
            candidate = min(n_points - 1, np.searchsorted(cumulative, draw * cumulative[-1], side="right"))
            trial_distances[:] = 0.0
            for j in range(n_columns):
                coordinate = points[j, candidate]
                for t in range(n_points):
                    trial_distances[t] += (points[j, t] - coordinate) ** 2
            potential = 0.0
            for t in range(n_points):
                trial_distances[t] = trial_distances[t] if trial_distances[t] < distances[t] else distances[t]
                potential += trial_distances[t]
            if potential < min_potential:
                min_potential, center_indices[c] = potential, candidate
                best_distances, trial_distances = trial_distances, best_distances
        distances, best_distances = best_distances, distances
        running_sum = 0.0
        for t in range(n_points):
            running_sum += distances[t]
            cumulative[t] = running_sum
    return center_indices
