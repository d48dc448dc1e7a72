"""Scores of sites and of pairs of sites, from transition counts (Hempel et al. 2021, Eqs. 4 and 7).

``vamp1`` and ``vamp2`` are the sum of the singular values, and of their squares, of
C_ij / sqrt(rowsum_i colsum_j). ``trace`` and ``frobenius`` are those of the transition matrix C_ij / rowsum_i.
Each score R is multiplicative over independent sites.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError, TooLargeError, format_value, require_choice, require_count
from distmarkov.imd.dependency.bases import SiteBases
from distmarkov.projection.linear import RANK_TOLERANCE

STATE_SCORES = ("vamp1", "vamp2", "trace", "frobenius")
MAX_DECOMPOSED_STATES = 4096

_SQUARED_SCORES = ("vamp2", "frobenius")
_TRANSITION_MATRIX_SCORES = ("trace", "frobenius")


def _invert_positive(values: Array) -> Array:
    return np.asarray(np.divide(1.0, values, out=np.zeros(values.shape), where=values > 0))


def _compute_scales(row_sums: Array, column_sums: Array, score: str) -> tuple[Array, Array]:
    """Compute the factors that normalise the rows and the columns of a count matrix for `score`."""
    if score in _TRANSITION_MATRIX_SCORES:
        return _invert_positive(row_sums), np.ones(column_sums.shape)
    return _invert_positive(np.sqrt(row_sums)), _invert_positive(np.sqrt(column_sums))


def _normalize_counts(counts: Array, score: str) -> Array:
    row_scales, column_scales = _compute_scales(counts.sum(axis=-1), counts.sum(axis=-2), score)
    return np.asarray(counts * row_scales[..., :, None] * column_scales[..., None, :])


def _orthonormalize_columns(vectors: Array) -> Array:
    axes, norms, _ = np.linalg.svd(vectors, full_matrices=False)
    return np.asarray(axes * (norms**2 > RANK_TOLERANCE * norms[..., :1] ** 2)[..., None, :])


def score_counts(counts: Array, score: str, functions: Sequence[Array] | None = None) -> Array:
    """Compute R of (..., n, n) `counts`, within the span of the earlier and later (..., n, r) `functions` if given."""
    operator = _normalize_counts(counts, score)
    if functions is not None:
        compute_weights = np.sign if score in _TRANSITION_MATRIX_SCORES else np.sqrt  # 0 for an unvisited state
        before = _orthonormalize_columns(functions[0] * compute_weights(counts.sum(axis=-1))[..., None])
        after = _orthonormalize_columns(functions[1] * compute_weights(counts.sum(axis=-2))[..., None])
        operator = before.mT @ operator @ after
    if score in _SQUARED_SCORES:
        return np.asarray(np.einsum("...ij,...ij->...", operator, operator))
    return np.asarray(np.linalg.svd(operator, compute_uv=False).sum(axis=-1))


def score_entries(rows: Array, columns: Array, counts: Array, score: str, functions: Sequence[Array] | None) -> float:
    """Apply `score_counts` to one matrix that is given by its non-zero entries."""
    if not len(counts):
        return 0.0
    (sources, rows), (targets, columns) = (np.unique(states, return_inverse=True) for states in (rows, columns))
    if functions is None and score in _SQUARED_SCORES:
        row_scales, column_scales = _compute_scales(np.bincount(rows, counts), np.bincount(columns, counts), score)
        return float(np.sum((counts * row_scales[rows] * column_scales[columns]) ** 2))
    if (n_visited := max(len(sources), len(targets))) > MAX_DECOMPOSED_STATES:
        raise TooLargeError(
            f"Two sites visit {n_visited:,} joint states; the limit for an SVD is {MAX_DECOMPOSED_STATES:,}. "
            "Use score='vamp2' or 'frobenius' without a rank, or fewer states per site."
        )
    matrix = np.zeros((len(sources), len(targets)))
    matrix[rows, columns] = counts
    return float(score_counts(matrix, score, functions and (functions[0][sources], functions[1][targets])))


def multiply_functions(a: Array, b: Array) -> list[Array]:
    """Form all products of the (2, ..., n, r) functions of two sites on their joint states, for each of both frames."""
    products = a[..., :, None, :, None] * b[..., None, :, None, :]
    return list(products.reshape(*products.shape[:-4], a.shape[-2] * b.shape[-2], -1))


def compute_state_bases(counts: Array) -> SiteBases:
    """Compute the non-constant singular functions of one site, as values on its states."""
    joint = counts / max(counts.sum(), np.finfo(float).tiny)
    row_sums, column_sums = joint.sum(axis=1), joint.sum(axis=0)
    row_scales, column_scales = _compute_scales(row_sums, column_sums, "vamp2")
    left, values, right = np.linalg.svd((joint - np.outer(row_sums, column_sums)) * np.outer(row_scales, column_scales))
    is_nonzero = values > 1e-12
    before, after = left * is_nonzero * row_scales[:, None], right.T * is_nonzero * column_scales[:, None]
    return SiteBases.from_site(values * is_nonzero, before, after, row_sums)


def compute_leading_functions(counts: Array, score: str, rank: int) -> Array:
    """Compute the constant and `rank` more functions of one site in both frames, zero-padded to (2, n, rank + 1)."""
    if score in _TRANSITION_MATRIX_SCORES:
        left, _, right = np.linalg.svd(_normalize_counts(counts, score))
        functions = np.stack([left, right.T])
    else:
        bases = compute_state_bases(counts)
        functions = np.stack([np.column_stack([np.ones(len(counts)), side]) for side in (bases.before, bases.after)])
    padded = np.zeros((2, len(counts), rank + 1))
    padded[..., : functions.shape[2]] = functions[..., : rank + 1]
    return padded


def score_transition_matrix(
    matrix: ArrayLike, shape: tuple[int, int], score: str = "vamp2", *, stationary: ArrayLike | None = None
) -> float:
    """Compute the dependency of two sites whose joint transition matrix is known exactly.

    Parameters
    ----------
    matrix : array_like of shape (n_a * n_b, n_a * n_b)
        The row-stochastic transition matrix. The joint state (a, b) has the index ``a * n_b + b``, as in ``np.kron``.
    shape : tuple of int
        The numbers of states of the two sites, ``(n_a, n_b)``.
    score : {"vamp2", "vamp1", "trace", "frobenius"}, default "vamp2"
        The score R.
    stationary : array_like of shape (n_a * n_b,), optional
        The distribution of the earlier frame. Default: the stationary distribution of `matrix`.

    Returns
    -------
    float
        The dependency ``|R(AB) - R(A) R(B)|``.

    Raises
    ------
    DistmarkovError
        If an argument is invalid, or `stationary` is omitted and `matrix` has several stationary distributions.

    References
    ----------
    Hempel et al., "Independent Markov decomposition: Toward modeling kinetics of biomolecular complexes",
    PNAS 118, e2105230118 (2021), Eq. 7.

    Examples
    --------
    >>> flip = np.array([[0.9, 0.1], [0.1, 0.9]])
    >>> coupled = np.kron(flip, flip) + 0.01 * np.kron([[-1, 1], [1, -1]], np.ones((2, 2)))
    >>> round(score_transition_matrix(coupled, (2, 2), "frobenius"), 6)
    0.039936
    """
    require_choice("score", score, STATE_SCORES)
    if np.shape(shape) != (2,):
        raise DistmarkovError(f"shape is {format_value(shape)}; expected (n_a, n_b), the sizes of two sites.")
    n_a, n_b = (require_count(f"shape[{axis}]", size) for axis, size in enumerate(shape))
    n, matrix = n_a * n_b, np.asarray(matrix, float)
    if matrix.shape != (n, n) or not (matrix.min() >= -1e-12 and np.allclose(matrix.sum(axis=1), 1)):
        raise DistmarkovError(f"matrix has shape {matrix.shape}; expected {(n, n)}, non-negative rows that sum to 1.")
    weights = _compute_stationary_distribution(matrix) if stationary is None else np.asarray(stationary, float)
    if weights.shape != (n,) or not (weights.min() >= 0 and np.isclose(weights.sum(), 1)):
        raise DistmarkovError(f"stationary has shape {weights.shape}; expected {n} probabilities that sum to 1.")
    counts = weights[:, None] * np.maximum(matrix, 0)
    r_a, r_b = (score_counts(counts.reshape(n_a, n_b, n_a, n_b).sum(axis=axes), score) for axes in [(1, 3), (0, 2)])
    return float(abs(score_counts(counts, score) - r_a * r_b))


def _compute_stationary_distribution(matrix: Array) -> Array:
    _, singular_values, vectors = np.linalg.svd(matrix.T - np.eye(len(matrix)))
    if np.count_nonzero(singular_values < 1e-13) > 1:
        raise DistmarkovError("matrix has more than one stationary distribution. Select one with stationary=.")
    weights = vectors[-1] / vectors[-1].sum()
    return np.where(weights > 1e-14, weights, 0.0)
