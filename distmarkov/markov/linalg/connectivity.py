"""Strongly connected components and submatrices of CSR matrices."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from distmarkov.arrays import Array


def compute_entry_rows(matrix: sparse.csr_array) -> Array:
    """Compute the row index of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0], dtype=matrix.indices.dtype), np.diff(matrix.indptr))


def label_connected_components(matrix: sparse.csr_array) -> Array:
    """Return the rank of each state's strongly connected component; the main connected set has rank 0.

    Components are ranked by their internal counts, except that a single state, which has no kinetics to model,
    comes after every larger component. Ties go to the component with the lowest state index.
    """
    n_components, labels = connected_components(matrix, directed=True, connection="strong")
    if n_components == 1:
        return np.asarray(labels)
    row_labels = labels[compute_entry_rows(matrix)]
    totals = np.bincount(row_labels, np.where(row_labels == labels[matrix.indices], matrix.data, 0), n_components)
    _, first_indices, sizes = np.unique(labels, return_index=True, return_counts=True)
    return np.asarray(np.argsort(np.lexsort((first_indices, -totals, sizes == 1)))[labels])


def restrict_matrix(matrix: sparse.csr_array, indices: Array) -> sparse.csr_array:
    """Return the submatrix of the rows and columns at the sorted `indices`."""
    return matrix if len(indices) == matrix.shape[0] else matrix[indices][:, indices]
