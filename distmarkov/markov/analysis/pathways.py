"""Decomposition of a net flux into paths, by decreasing bottleneck."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, dijkstra

from distmarkov.arrays import Array


def _filter_edges(flux: sparse.csr_array, min_flux: float) -> sparse.csr_array:
    entries = np.flatnonzero(flux.data >= min_flux)
    indptr = np.searchsorted(entries, flux.indptr).astype(flux.indices.dtype)
    return sparse.csr_array((flux.data[entries], flux.indices[entries], indptr), flux.shape)


def _find_bottleneck(flux: sparse.csr_array, start: int, end: int, max_flux: float) -> float:
    """Find the largest flux, up to `max_flux`, that every edge of a path carries; 0 if there is no path."""
    thresholds = np.unique(flux.data[(flux.data > 0) & (flux.data <= max_flux)])
    low, high = -1, len(thresholds)
    while high - low > 1:
        middle = (low + high) // 2
        is_reachable = breadth_first_order(_filter_edges(flux, thresholds[middle]), start)[1][end] >= 0
        low, high = (middle, high) if is_reachable else (low, middle)
    return float(thresholds[low]) if low >= 0 else 0.0


def decompose_flux(net_flux: sparse.csr_array, source: Array, target: Array) -> Iterator[tuple[Array, float]]:
    """Yield the path with the largest bottleneck and its flux, subtract that flux, and repeat.

    `source`, `target` and the paths are state indices.
    """
    n_states = net_flux.shape[0]
    edges, start, end = net_flux.tocoo(), n_states, n_states + 1
    # A super-source and a super-sink reduce the problem to a search between two nodes.
    rows = np.concatenate([edges.row, np.full(len(source), start), target]).astype(np.int32)
    columns = np.concatenate([edges.col, source, np.full(len(target), end)]).astype(np.int32)
    data = np.append(edges.data, np.full(len(source) + len(target), np.inf))
    flux, bottleneck = sparse.csr_array((data, (rows, columns)), (end + 1, end + 1)), float(edges.data.max(initial=0))
    while bottleneck := _find_bottleneck(flux, start, end, bottleneck):
        costs = _filter_edges(flux, bottleneck)
        costs.data = (bottleneck / costs.data) ** 16 + 1e-15  # break ties against paths with other weak edges
        predecessors, reversed_path = dijkstra(costs, indices=start, return_predecessors=True)[1], [end]
        while reversed_path[-1] != start:
            reversed_path.append(int(predecessors[reversed_path[-1]]))
        path = np.array(reversed_path[-2:0:-1])
        for row, column in pairwise(path):
            low, high = flux.indptr[row : row + 2]
            flux.data[low + np.searchsorted(flux.indices[low:high], column)] -= bottleneck
        yield path, bottleneck
