"""Initial labels from the leading eigenvectors of the degree-normalised matrix C + C^T."""

from functools import partial

import numpy as np
from scipy import linalg, sparse

from distmarkov.arrays import Array
from distmarkov.latent.factors import compute_reciprocal
from distmarkov.latent.kernels import apply_chebyshev_step

_MAX_DENSE_STATES = 1_200
_EXTRA_VECTORS = 6
_MULTIPLICATION_BUDGET = 4e9
_MIN_MATRIX_PRODUCTS = 20
_MAX_REGULARIZED_PRODUCTS = 60  # where regularised vectors are useful, a spectral gap makes them converge quickly
_MAX_FILTER_GAIN = 1e3  # amplification of the first vector over the last by one filter; float32 must resolve both
_MAX_FLOAT64_ELEMENTS = 2**22


def _build_normalized_adjacency(matrix: sparse.csr_array, regularized: bool = False) -> sparse.csr_array:
    """Return D^(-1/2) (C + C^T) D^(-1/2), where D holds the degrees."""
    adjacency = (matrix + matrix.T).tocsr()
    degrees = adjacency.sum(axis=1)
    if regularized:
        # The mean degree over the square root of the mean neighbour count estimates the noise in a degree, in any unit.
        degrees += degrees.sum() / np.sqrt(float(adjacency.nnz) * np.count_nonzero(degrees))
    scales = compute_reciprocal(np.sqrt(degrees))
    adjacency.data *= scales[adjacency.indices]
    adjacency.data *= np.repeat(scales, np.diff(adjacency.indptr))
    return adjacency


def get_eigenvector_count(n_states: int, k: int) -> int:
    """Round `k` up to 2, 10, 18, 34, 66, ..., so that nearby K reuse eigenvectors. The dense solver computes all."""
    if n_states <= _MAX_DENSE_STATES:
        return n_states
    return min(n_states, 2 if k <= 2 else 2 + max(8, 1 << (k - 3).bit_length()))


def compute_eigenvectors(matrix: sparse.csr_array, k: int, seed: int) -> Array:
    """Return at least `k` eigenvectors as columns, by decreasing eigenvalue."""
    if matrix.shape[0] <= _MAX_DENSE_STATES:
        return np.asarray(np.linalg.eigh(_build_normalized_adjacency(matrix).toarray())[1][:, ::-1])
    return approximate_eigenvectors(matrix, k, seed)


def approximate_eigenvectors(matrix: sparse.csr_array, k: int, seed: int, *, regularized: bool = False) -> Array:
    """Return the leading `k` eigenvectors and a few more, by subspace iteration with Chebyshev filters.

    An initialization need not be exact. Unlike the Lanczos method, this one gives a usable result whenever its budget
    ends, and resolves the repeated eigenvalues of disconnected counts. If `regularized`, a constant is added to every
    degree, which lowers the eigenvalues of undersampled components most.
    """
    n_states = matrix.shape[0]
    n_vectors = min(n_states, -(-(k + _EXTRA_VECTORS) // 8) * 8)  # a multiple of the SIMD width
    dtype = np.float32 if n_states * n_vectors > _MAX_FLOAT64_ELEMENTS else np.float64
    adjacency = _build_normalized_adjacency(matrix, regularized).astype(dtype, copy=False)
    apply_step = partial(apply_chebyshev_step, adjacency.indptr, adjacency.indices, adjacency.data)
    vectors = np.random.default_rng(seed).standard_normal((n_states, n_vectors), dtype)
    budget = max(_MIN_MATRIX_PRODUCTS, int(_MULTIPLICATION_BUDGET / ((adjacency.nnz + 4 * n_states) * n_vectors)))
    if regularized:
        budget = min(budget, _MAX_REGULARIZED_PRODUCTS)
    cutoff, previous_mean = 0.0, -np.inf
    while budget > 0:
        # The polynomial is bounded by 1 on the eigenvalues below the cutoff, and grows fastest above it.
        center, half_width = (cutoff - 1) / 2, (cutoff + 1) / 2
        degree = min(budget, int(np.arccosh(_MAX_FILTER_GAIN) / np.arccosh((1 - center) / half_width)))
        buffer = np.zeros_like(vectors)
        for order in range(degree):
            apply_step(vectors, center, (2 if order else 1) / half_width, buffer)
            vectors, buffer = buffer, vectors
        vectors = np.ascontiguousarray(linalg.qr(vectors, mode="economic", check_finite=False)[0])
        buffer[:] = 0
        apply_step(vectors, 0.0, 1.0, buffer)
        ritz_values, rotation = np.linalg.eigh(vectors.T @ buffer)
        vectors, budget = vectors @ rotation[:, ::-1], budget - degree - 1
        cutoff, mean_value = float(np.clip(ritz_values[0], 0, 1 - 1e-9)), float(ritz_values[-k:].mean())
        if mean_value - previous_mean < 1e-3 * (1 - cutoff):
            break
        previous_mean = mean_value
    return np.asarray(vectors)


def _cluster_rows(vectors: Array) -> Array:
    """Select K nearly orthogonal rows by a pivoted QR decomposition, and assign each row to the best aligned one."""
    pivots = linalg.qr(vectors.T, mode="r", pivoting=True, check_finite=False)[1][: vectors.shape[1]]
    left, _, right = np.linalg.svd(vectors[pivots].T)
    return np.asarray((vectors @ (left @ right)).argmax(axis=1), np.int32)


def compute_spectral_partitions(matrix: sparse.csr_array, vectors: Array, k: int, seed: int) -> list[Array]:
    """Return up to three partitions of the states into `k` sets, as label arrays.

    The first clusters the leading `vectors`. One of those can be localised on an undersampled tail or a trap with few
    frames; the second partition then skips the localised vectors. Sparse counts have more such components than there
    are extra vectors, so the third uses regularised vectors. These do not suffice alone: where states have only near
    neighbours, as on a grid, they concentrate on the states with the most counts.
    """
    vectors, degrees = vectors[:, : k + _EXTRA_VECTORS], matrix.sum(axis=0) + matrix.sum(axis=1)
    weights = compute_reciprocal(degrees / degrees.sum())
    # The inverse participation ratio: for the indicator of a set, 1 over that set's fraction of the counts.
    is_localized = np.array([np.square(np.square(vector)) @ weights for vector in vectors.T]) > 4 * k
    partitions = [_cluster_rows(vectors[:, :k])]
    if (delocalized_indices := np.sort(np.argsort(is_localized, kind="stable")[:k]))[-1] >= k:
        partitions.append(_cluster_rows(vectors[:, delocalized_indices]))
    if is_localized[:k].any():
        partitions.append(_cluster_rows(approximate_eigenvectors(matrix, k, seed, regularized=True)[:, :k]))
    return partitions
