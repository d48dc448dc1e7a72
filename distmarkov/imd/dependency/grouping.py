"""Grouping of sites by their couplings. A grouping has a group index per site, in order of first appearance."""

import numpy as np

from distmarkov.arrays import Array

_TIE_BREAK_WEIGHT = 1e-6  # of the couplings that are not edges


def find_connected_groups(adjacency: Array) -> Array:
    """Return the connected component of each site, given a symmetric (n_sites, n_sites) boolean `adjacency`.

    >>> find_connected_groups(np.array([[0, 0, 1], [0, 0, 0], [1, 0, 0]], bool)).tolist()
    [0, 1, 0]
    """
    groups, n_groups = np.full(len(adjacency), -1), 0
    for site in range(len(adjacency)):
        if groups[site] < 0:
            frontier = np.array([site])
            while len(frontier):
                groups[frontier] = n_groups
                frontier = np.flatnonzero(adjacency[frontier].any(axis=0) & (groups < 0))
            n_groups += 1
    return groups


def find_linkage_groups(coupling: Array, adjacency: Array, n_groups: int) -> Array:
    """Form exactly `n_groups` groups by average linkage of the couplings that `adjacency` selects."""
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    n_sites = len(coupling)
    roots = np.arange(2 * n_sites - n_groups)
    if n_sites > n_groups:
        similarity = squareform(np.where(adjacency, coupling, coupling * _TIE_BREAK_WEIGHT), checks=False)
        merges = linkage(np.subtract(1, similarity, dtype=np.float64), "average")[: n_sites - n_groups, :2].astype(int)
        for step in reversed(range(len(merges))):
            roots[merges[step]] = roots[n_sites + step]
    _, first_sites, groups = np.unique(roots[:n_sites], return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_sites))[groups]


def compute_jaccard_indices(first: Array, second: Array) -> Array:
    """Compute, for each site, the Jaccard index of its groups in the groupings `first` and `second`.

    >>> compute_jaccard_indices(np.array([0, 0, 1]), np.array([0, 1, 2])).tolist()
    [0.5, 0.5, 1.0]
    """
    _, cells, sizes = np.unique(first * len(first) + second, return_inverse=True, return_counts=True)
    return np.asarray(sizes[cells] / (np.bincount(first)[first] + np.bincount(second)[second] - sizes[cells]))


def compute_group_maxima(values: Array, groups: Array) -> Array:
    """Compute the maximum of (n_sites, n_sites) `values` between each two groups, with a zero diagonal."""
    order = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    maxima: Array = np.maximum.reduceat(np.maximum.reduceat(values[order], starts)[:, order], starts, axis=1)
    np.fill_diagonal(maxima, 0)
    return maxima
