"""The leading eigenvalues of one large matrix, or of a batch of small matrices."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, aslinearoperator, eigs, eigsh

from distmarkov.arrays import Array
from distmarkov.errors import TooLargeError
from distmarkov.markov.linalg.linear_systems import Operator, factorize_matrix, has_small_bandwidth

type Eigenpairs = tuple[Array, Array]

_MAX_DENSE_SIZE = 400
_MAX_FULL_PRECISION_SIZE = 10_000  # above this, timescales have a relative error of 1e-4
_SHIFT = 1 + 1e-12


def select_leading_eigenpairs(values: Array, vectors: Array, k: int) -> Eigenpairs:
    """Select `k` eigenpairs: the stationary one, then the others by decreasing modulus. They are real if possible."""
    moduli = np.abs(values)
    moduli[np.argmin(np.abs(values - 1))] = np.inf
    order = np.lexsort((-values.imag, -moduli))[:k]
    values, vectors = values[order], vectors[:, order]
    return (values, vectors) if values.imag.any() else (values.real, vectors.real)


def compute_eigenpairs(matrix: sparse.csr_array, right: Array, left: Array, k: int, symmetric: bool) -> Eigenpairs:
    """Compute at least the `k` eigenpairs of largest modulus of a `matrix` that is similar to a stochastic matrix.

    `right` and `left` are its eigenvectors for the eigenvalue 1, and their inner product is 1.
    """
    n = matrix.shape[0]
    if n <= max(_MAX_DENSE_SIZE * (3 if symmetric else 1), 4 * k):
        return np.linalg.eigh(matrix.toarray()) if symmetric else np.linalg.eig(matrix.toarray())
    full_precision, is_banded = n <= _MAX_FULL_PRECISION_SIZE, has_small_bandwidth(matrix)
    run_arpack: Callable[..., Eigenpairs] = partial(
        eigsh if symmetric else eigs,
        k=max(1, k - 1) if symmetric else k,  # one extra, so that a complex pair is never split
        v0=np.random.default_rng(0).random(n),
        ncv=max(30, 3 * k),
        tol=1e-10 if full_precision else 1e-4,
    )

    def deflate_operator(operator: Operator) -> LinearOperator:
        """Compose `operator` with the projection that removes the stationary eigenvector from its input."""
        return LinearOperator((n, n), lambda x: operator(x - right * (left @ x)), dtype=float)

    def find_eigenpairs_near(sign: int) -> Eigenpairs:
        """Find the eigenpairs near `sign`, 1 or -1, with a tolerance relative to the distance and so the timescale."""
        identity = sparse.eye_array(n, format="csr")
        find_smallest = partial(run_arpack, which="SA" if symmetric else "SR")
        with suppress(ArpackNoConvergence):
            distance = aslinearoperator(identity) - deflate_operator((sign * matrix).dot)
            values, vectors = find_smallest(distance, maxiter=5 if is_banded else 40)
            if symmetric and full_precision:
                values, vectors = _add_repeated_eigenpairs(find_smallest, distance, values, vectors)
            return sign * (1 - values), vectors
        if is_banded:  # the eigenvalues are clustered, and shift-invert separates them
            solve = factorize_matrix(_SHIFT * identity - sign * matrix)
            inverse = deflate_operator(lambda x: deflate_operator(np.copy) @ solve(x))
            run_inverted = partial(run_arpack, tol=1e-9, ncv=max(20, 2 * k + 3))
            values, vectors = run_inverted(inverse)
            if symmetric and full_precision:
                with suppress(ArpackNoConvergence):
                    find_smallest = partial(run_inverted, which="SA")
                    negated_values, vectors = _add_repeated_eigenpairs(find_smallest, -inverse, -values, vectors)
                    values = -negated_values
            return sign * (_SHIFT - 1 / values), vectors
        # The bandwidth is too large to factorise, but a power of the lazy chain damps all fast processes.
        power = deflate_operator(partial(reduce, lambda x, factor: factor @ x, [(identity + sign * matrix) / 2] * 24))
        try:
            vectors = find_smallest(aslinearoperator(identity) - power, tol=1e-6, maxiter=300)[1]
        except ArpackNoConvergence as error:
            message = f"The slow eigenvalues of {n:,} states cannot be resolved. Use fewer states or a longer lag."
            raise TooLargeError(message) from error
        return (vectors.conj() * (matrix @ vectors)).sum(axis=0), vectors

    def find_nonstationary_eigenpairs() -> Eigenpairs:
        if not symmetric and full_precision:
            with suppress(ArpackNoConvergence):
                return run_arpack(deflate_operator(matrix.dot), maxiter=50)
        values, vectors = find_eigenpairs_near(1)
        min_value = values.real.min()
        if symmetric and 1 - 2 * matrix.diagonal().min() > min_value:  # Gershgorin's bound allows larger moduli near -1
            spectrum_min = run_arpack(matrix + 3 * sparse.eye_array(n), k=1, which="SA", tol=5e-3)[0][0] - 3
            if spectrum_min < 0.02 - min_value:
                negative_values, negative_vectors = find_eigenpairs_near(-1)
                is_new = negative_values < min_value - 1e-9
                return np.append(values, negative_values[is_new]), np.hstack([vectors, negative_vectors[:, is_new]])
        return values, vectors

    values, vectors = find_nonstationary_eigenpairs()
    return np.append(1, values), np.column_stack([right, vectors])


def _add_repeated_eigenpairs(
    find_smallest: Callable[..., Eigenpairs], matrix: LinearOperator, values: Array, vectors: Array
) -> Eigenpairs:
    """Correct the smallest eigenpairs of `matrix` for repeated eigenvalues, which one Krylov sequence can miss."""
    rng, values, vectors = np.random.default_rng(1), values.copy(), vectors.copy()
    while True:
        projector = aslinearoperator(vectors) @ aslinearoperator(vectors.T)
        complement = aslinearoperator(sparse.eye_array(len(vectors))) - projector
        deflated = complement @ matrix @ complement + 3 * projector
        (value,), vector = find_smallest(deflated, k=1, v0=rng.random(len(vectors)), maxiter=50)
        max_index = np.argmax(values)
        if value >= values[max_index] - 1e-8 * abs(values[max_index]):
            return values, vectors
        values[max_index], vectors[:, max_index] = value, vector[:, 0]


def compute_deflated_svd(matrix: sparse.csr_array, left: Array, right: Array, k: int) -> tuple[Array, Array, Array]:
    """Compute up to `k` leading left vectors, positive singular values and right vectors of `matrix`.

    The known singular vectors `left` and `right`, of value 1, are excluded.
    """
    n = len(left)
    if n <= max(_MAX_DENSE_SIZE, 4 * k):
        deflated = matrix.toarray() - np.outer(left, right)
        squares, vectors = np.linalg.eigh(deflated.T @ deflated)
    else:
        deflated = aslinearoperator(matrix) - aslinearoperator(left[:, None]) @ aslinearoperator(right[None])
        initial_vector = np.random.default_rng(0).random(n)
        squares, vectors = eigsh(deflated.T @ deflated, k, v0=initial_vector, ncv=max(40, 2 * k + 1), tol=1e-5)
    indices = np.flatnonzero(squares > 1e-12)[::-1][:k]
    values = np.sqrt(squares[indices])
    return matrix @ vectors[:, indices] / values, values, vectors[:, indices]


def compute_batch_eigenvalues(multiply: Operator, stationary_vectors: Array, k: int) -> tuple[Array, Array]:
    """Compute the `k` eigenvalues of largest modulus of a batch of symmetric matrices, by Lanczos's method.

    Parameters
    ----------
    multiply : callable
        Multiplies each column of an array of shape (n, batch_size) by its matrix.
    stationary_vectors : ndarray of shape (n, batch_size)
        The stationary eigenvector of each matrix, of unit norm, which is excluded.
    k : int
        The number of eigenvalues.

    Returns
    -------
    values : ndarray of shape (batch_size, k)
        The eigenvalues.
    converged : ndarray of shape (batch_size,)
        True where the logarithms of the moduli, and so the timescales, have a relative error of about 1e-4.
    """
    n, batch_size = stationary_vectors.shape
    max_steps = min(n - 1, max(160, 4 * k))
    basis = np.empty((batch_size, max_steps + 2, n))
    basis[:, 0] = stationary_vectors.T
    alpha, beta = np.zeros((2, batch_size, max_steps + 1))  # the diagonal and subdiagonal of the Lanczos matrix
    values, converged = np.zeros((batch_size, k)), np.zeros(batch_size, bool)
    rng, next_check = np.random.default_rng(0), min(max_steps, 3 * k + 9)

    def orthogonalize_vectors(vectors: Array, m: int) -> Array:
        coefficients = basis[:, : m + 1] @ vectors[:, :, None]
        return np.asarray(vectors - (coefficients.transpose(0, 2, 1) @ basis[:, : m + 1])[:, 0])

    vectors = np.tile(rng.standard_normal(n), (batch_size, 1))
    for m in range(max_steps + 1):
        if m:  # after the three-term recurrence, a single reorthogonalisation is sufficient
            alpha[:, m] = np.einsum("bi,bi->b", vectors, basis[:, m])
            vectors -= alpha[:, m, None] * basis[:, m] + beta[:, m - 1, None] * basis[:, m - 1]
        vectors = orthogonalize_vectors(vectors, m)
        norms = np.sqrt(np.einsum("bi,bi->b", vectors, vectors))
        beta[:, m] = norms * (m > 0)
        if m == next_check:
            rows = np.flatnonzero(~converged)
            values[rows], converged[rows] = _compute_ritz_values(alpha[rows, 1 : m + 1], beta[rows, 1 : m + 1], k)
            if converged.all() or m == max_steps:
                break
            next_check = min(max_steps, m + max(8, m // 3))
        if len(rows := np.flatnonzero(norms < 1e-9)):  # the subspace is invariant, so restart from a random vector
            vectors[rows] = orthogonalize_vectors(np.tile(rng.standard_normal(n), (batch_size, 1)), m)[rows]
            norms[rows], beta[rows, m] = np.linalg.norm(vectors[rows], axis=1), 0
        basis[:, m + 1] = vectors / norms[:, None]
        vectors = multiply(basis[:, m + 1].T.copy()).T.copy()
    return values, converged


def _compute_ritz_values(diagonal: Array, subdiagonal: Array, k: int) -> tuple[Array, Array]:
    """Compute the `k` leading eigenvalues of a batch of Lanczos matrices, and a convergence mask."""
    batch_size, m = diagonal.shape
    indices, matrices = np.arange(m), np.zeros((batch_size, m, m))
    matrices[:, indices, indices], matrices[:, indices[1:], indices[:-1]] = diagonal, subdiagonal[:, :-1]
    values, vectors = np.linalg.eigh(matrices)
    residuals = np.abs(vectors[:, -1] * subdiagonal[:, -1:])
    order = np.argsort(-np.abs(values), axis=1)[:, :k]
    values, residuals = (np.take_along_axis(array, order, axis=1) for array in (values, residuals))
    # The error is about the squared residual over the spectral gap, which is of the order of 1 - |value|.
    moduli = np.clip(np.abs(values), 1e-9, 1 - 1e-12)
    return values, np.all(residuals <= 2e-3 * moduli * -np.log(moduli), axis=1)
