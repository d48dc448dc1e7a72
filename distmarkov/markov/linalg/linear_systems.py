"""Direct and iterative solvers for the linear systems of a Markov chain.

Elimination causes fill-in on a well-connected graph, where Krylov iteration converges quickly. The opposite holds
for a path or a planar grid. The bandwidth of the graph therefore selects the solver.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import lu_factor, lu_solve
from scipy.sparse import linalg
from scipy.sparse.csgraph import reverse_cuthill_mckee

from distmarkov.arrays import Array
from distmarkov.errors import TooLargeError
from distmarkov.markov.linalg.connectivity import compute_entry_rows

type Operator = Callable[[Array], Array]

MAX_DENSE_SIZE = 200

_TRIAL_STEPS = 30
_MAX_STEPS = 20_000
_RESTART_STEPS = 2_000
_MAX_BANDWIDTH = 8_000  # elimination produces a dense block of about this size


def build_laplacian(weights: sparse.csr_array | Array) -> sparse.csr_array | Array:
    """Build ``diag(row sums) - weights``, which is 1 - P for a transition matrix P.

    The diagonal is the sum of the other entries, because 1 - P_ii suffers cancellation in a metastable state.
    """
    build_diagonal = np.diag if isinstance(weights, np.ndarray) else partial(sparse.diags_array, format="csr")
    off_diagonal = weights - build_diagonal(weights.diagonal())
    return build_diagonal(off_diagonal.sum(axis=1)) - off_diagonal


def compute_bandwidth(matrix: sparse.csr_array) -> int:
    """Compute the bandwidth of `matrix` in reverse Cuthill-McKee order."""
    ranks = np.argsort(reverse_cuthill_mckee(abs(matrix)))
    return int(np.abs(ranks[compute_entry_rows(matrix)] - ranks[matrix.indices]).max(initial=0))


def has_small_bandwidth(matrix: sparse.csr_array) -> bool:
    """Return True if elimination costs at most a few hundred matrix-vector products."""
    return matrix.shape[0] <= MAX_DENSE_SIZE or compute_bandwidth(matrix) ** 3 <= max(1e9, 500 * matrix.nnz)


def factorize_matrix(matrix: sparse.csr_array) -> Operator:
    """Compute the LU factors of a diagonally dominant `matrix`, and return the function that applies its inverse."""
    size = matrix.shape[0]
    if size <= MAX_DENSE_SIZE or (size <= _MAX_BANDWIDTH and 4 * compute_bandwidth(matrix) > size):
        return partial(lu_solve, lu_factor(matrix.toarray(), check_finite=False), check_finite=False)
    options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}
    solve: Operator = linalg.splu(matrix.tocsc(), **options).solve
    return solve


def solve_gth(matrix: Array, exit_probabilities: Array, reward: Array) -> Array:
    """Solve ``x = reward + matrix @ x``, where the row sums of `matrix` are ``1 - exit_probabilities``.

    The elimination of Grassmann, Taksar and Heyman (GTH) never subtracts, so it is accurate however rare an exit is.
    """
    n = len(reward)
    system, pivots, solution = np.column_stack([matrix, exit_probabilities, reward]), np.empty(n), np.zeros(n)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):  # x is infinite where there is no exit
        for k in range(n):
            pivots[k] = system[k, k + 1 : n + 1].sum()
            rows = k + 1 + np.flatnonzero(system[k + 1 :, k])
            system[rows, k + 1 :] += np.outer(system[rows, k], system[k, k + 1 :] / pivots[k])
        for k in reversed(range(n)):
            solution[k] = (system[k, -1] + system[k, k + 1 : n] @ solution[k + 1 :]) / pivots[k]
    return solution


def divide_or_zero(numerators: Array | float, denominators: Array) -> Array:
    """Divide elementwise, with a result of 0 where the denominator is not positive."""
    return np.divide(numerators, denominators, out=np.zeros_like(denominators), where=denominators > 0)


def solve_batch_cg(
    multiply: Operator, precondition: Operator, rhs: Array, rtol: float, max_steps: int
) -> tuple[Array, Array]:
    """Solve a symmetric system for each column of `rhs` by conjugate gradients; also return a convergence mask.

    The criterion is the maximum norm of the preconditioned residual, so rare states have the same weight as others.
    """
    solution, residual = np.zeros_like(rhs), rhs.copy()
    direction = preconditioned = precondition(residual)
    error = np.abs(preconditioned).max(axis=0)
    tolerance, rho = rtol * error, np.einsum("ib,ib->b", residual, preconditioned)
    for _ in range(max_steps):
        if not (is_active := error > tolerance).any():
            break
        product = multiply(direction)
        alpha = divide_or_zero(rho, np.einsum("ib,ib->b", direction, product)) * is_active
        solution += alpha * direction
        residual -= alpha * product
        preconditioned = precondition(residual)
        previous_rho, rho = rho, np.einsum("ib,ib->b", residual, preconditioned)
        direction = preconditioned + divide_or_zero(rho, previous_rho) * direction
        error = np.abs(preconditioned).max(axis=0)
    return solution, error <= tolerance


def _solve_krylov(matrix: sparse.csr_array, rhs: Array, symmetric: bool, rtol: float, max_steps: int) -> Array | None:
    """Solve by Jacobi-preconditioned Krylov iteration. Return None if it does not converge in `max_steps`."""
    inverse_diagonal = 1 / matrix.diagonal()
    if symmetric:
        precondition = partial(np.multiply, inverse_diagonal[:, None])
        solution, converged = solve_batch_cg(matrix.dot, precondition, rhs[:, None], rtol, max_steps)
        return solution[:, 0] if converged[0] else None
    matrix, rhs = sparse.diags_array(inverse_diagonal) @ matrix, inverse_diagonal * rhs
    solution, n_steps = np.zeros_like(rhs), 0

    def count_step(_: Array) -> None:
        nonlocal n_steps
        n_steps += 1

    # BiCGSTAB can break down, and its recursive residual drifts, so it is restarted from the true residual.
    while True:
        residual = rhs - matrix @ solution
        error = np.abs(residual).max()
        if np.all(np.abs(residual) <= rtol * np.abs(rhs).max() + 1e-14 * (abs(matrix) @ np.abs(solution))):
            return solution
        if n_steps >= max_steps or not np.isfinite(error):
            return None
        n_steps += 1
        with np.errstate(all="ignore"):
            step_limit = min(_RESTART_STEPS, max_steps - n_steps)
            update, _ = linalg.bicgstab(matrix, residual / error, rtol=1e-5, maxiter=step_limit, callback=count_step)
            solution += error * update


def solve_system(matrix: sparse.csr_array, rhs: Array, *, symmetric: bool = False, rtol: float = 1e-12) -> Array:
    """Solve a diagonally dominant system, such as a graph Laplacian with boundary conditions."""
    size, max_steps = len(rhs), min(len(rhs), _MAX_STEPS)
    solution = _solve_krylov(matrix, rhs, symmetric, rtol, _TRIAL_STEPS) if size > MAX_DENSE_SIZE else None
    if solution is None and not has_small_bandwidth(matrix):
        solution = _solve_krylov(matrix, rhs, symmetric, rtol, max_steps)
        if solution is None and compute_bandwidth(matrix) > _MAX_BANDWIDTH:
            raise TooLargeError(
                f"A linear system over {size:,} states did not converge in {max_steps:,} steps, and its bandwidth "
                f"exceeds {_MAX_BANDWIDTH:,}, the limit of elimination. Use fewer states or a longer lag."
            )
    return factorize_matrix(matrix)(rhs) if solution is None else solution
