"""Maximum-likelihood transition matrices from strongly connected counts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError
from distmarkov.markov.estimation.kernels import accumulate_balance_terms
from distmarkov.markov.linalg import linear_systems
from distmarkov.markov.linalg.connectivity import label_connected_components, restrict_matrix

_MAX_STEPS = 200
_STEP_TOLERANCE = 1e-7  # the error after a Newton step is about the square of that step
_MAX_STEP_LENGTH = 30.0
_DIAGONAL_SHIFT = 1e-14  # relative to the diagonal; keeps a Laplacian's pivots above the rounding error
_MIN_POSITIVE = 1e-300


@dataclass(frozen=True, eq=False)
class TransitionEstimate:
    """Hold a row-stochastic matrix, its stationary distribution and the status of the Newton iteration."""

    matrix: sparse.csr_array
    stationary: Array
    n_steps: int = 0
    converged: bool = True


def replace_data(pattern: sparse.csr_array, data: Array) -> sparse.csr_array:
    """Return the matrix with the sparsity pattern of `pattern` and the entries `data`."""
    return sparse.csr_array((data, pattern.indices, pattern.indptr), pattern.shape)


def divide_rows(pattern: sparse.csr_array, data: Array, row_sums: Array) -> sparse.csr_array:
    """Return ``replace_data(pattern, data)`` with each row divided by its element of `row_sums`."""
    return replace_data(pattern, data / np.repeat(row_sums, np.diff(pattern.indptr)))


def _normalize_weights(weights: Array) -> Array:
    return np.asarray(np.maximum(weights / weights.sum(), _MIN_POSITIVE))


def compute_stationary_distribution(matrix: sparse.csr_array | Array, guess: Array | None = None) -> Array:
    """Solve pi P = pi for an irreducible `matrix` P, starting from the unnormalised weights `guess`."""
    n_states = matrix.shape[0]
    pi = _normalize_weights(np.ones(n_states) if guess is None else guess)
    if n_states == 1:
        return pi
    system = sparse.csr_array(linear_systems.build_laplacian(matrix).T)
    if not linear_systems.has_small_bandwidth(system):
        for _ in range(100):  # damped Jacobi iterations smooth the guess, so that the system is well scaled
            pi -= 0.7 * (system @ pi) / system.diagonal()
        system = system @ sparse.diags_array(pi)
        unknowns = np.delete(np.arange(n_states), np.argmax(pi))
        pi[unknowns] *= 1 + linear_systems.solve_system(system[unknowns][:, unknowns], -system.sum(axis=1)[unknowns])
        return _normalize_weights(pi)
    # Inverse iteration adds only positive terms, so the smallest probabilities keep their relative precision.
    shift = _DIAGONAL_SHIFT * system.diagonal()
    solve = linear_systems.factorize_matrix(system + sparse.diags_array(shift))
    for _ in range(_MAX_STEPS):
        previous, pi = pi, _normalize_weights(solve(shift * pi))
        if np.allclose(pi, previous, rtol=1e-10, atol=0):
            break
    return pi


@dataclass(frozen=True, eq=False)
class DetailedBalanceEquations:
    """Represent the equations of the reversible maximum-likelihood estimate, for a batch of count matrices C.

    With S = C + C^T and row sums c, v solves sum_j S_ij / (1 + exp(v_j - v_i)) = c_i, and then
    pi_i P_ij is proportional to S_ij / (exp(v_i) + exp(v_j)). The equation is the gradient of a convex
    function whose Hessian is a graph Laplacian. Every v has shape (n_states, batch_size).

    Attributes
    ----------
    pattern : sparse array of shape (n_states, n_states)
        The sparsity pattern of S.
    forward_counts, backward_counts : ndarray of shape (pattern.nnz, batch_size)
        C_ij and C_ji at each entry (i, j).
    """

    pattern: sparse.csr_array
    forward_counts: Array
    backward_counts: Array

    @classmethod
    def from_matrix(cls, counts: sparse.csr_array) -> Self:
        """Create the equations of a single count matrix."""
        paired = (counts + 1j * counts.T).tocsr()  # one complex sum aligns C_ij with C_ji
        forward, backward = paired.data.real, paired.data.imag
        indices, indptr = paired.indices.astype(np.int32), paired.indptr.astype(np.int32)
        pattern = sparse.csr_array((forward + backward, indices, indptr), paired.shape)
        return cls(pattern, forward[:, None].copy(), backward[:, None].copy())

    def compute_terms(self, v: Array, *, hessian: bool = True) -> tuple[Array, Array, Array]:
        """Compute the gradient at `v`, the edge weights of the Laplacian, and its diagonal.

        If not `hessian`, the last two are the unnormalised entries of P and their row sums.
        """
        terms = np.zeros(v.shape), np.empty(self.forward_counts.shape), np.zeros(v.shape)
        is_log_scale = bool(np.abs(v).max() > 150)
        counts = (self.pattern.indptr, self.pattern.indices, self.forward_counts, self.backward_counts)
        accumulate_balance_terms(*counts, v if is_log_scale else np.exp(v), is_log_scale, hessian, *terms)
        return terms

    def run_newton(
        self, v: Array, solve_step: Callable[[Array, Array, Array], Array], tolerance: float, max_steps: int
    ) -> tuple[Array, int, Array]:
        """Run damped Newton steps from `v`. Return the solution, the step count and a convergence mask over the batch.

        `solve_step` takes the results of `compute_terms`, and applies the inverse Hessian to the gradient.
        """
        terms, n_steps = self.compute_terms(v), 0
        converged = ~terms[0].any(axis=0)
        while not np.all(converged) and n_steps < max_steps:
            step, n_steps = -solve_step(*terms), n_steps + 1
            step_length = np.ptp(step, axis=0)
            if step_length.max() > 0.5:  # only differences between adjacent states matter
                differences = step[self.pattern.indices] - np.repeat(step, np.diff(self.pattern.indptr), axis=0)
                step_length = differences.max(axis=0)
            converged = step_length < tolerance
            damping, slope = _MAX_STEP_LENGTH / np.maximum(step_length, _MAX_STEP_LENGTH), (terms[0] * step).sum(axis=0)
            while not converged.all():
                terms = self.compute_terms(v + damping * step)
                # A short step is always accepted. A long one must not overshoot the minimum along its direction.
                overshoots = (damping * step_length > 0.5) & ((terms[0] * step).sum(axis=0) > -0.1 * slope)
                if not overshoots.any():
                    break
                damping[overshoots] /= 2
            v = v + damping * step
        return v, n_steps, np.asarray(converged)

    def build_hessian(self, weights: Array, diagonal: Array) -> sparse.csr_array | Array:
        """Build the Laplacian of the first matrix of the batch; it is dense if it is small.

        Only differences of v matter, so one state is grounded. That removes the null space and changes no difference.
        """
        grounded_diagonal = np.maximum(diagonal[:, 0] * (1 + _DIAGONAL_SHIFT), _MIN_POSITIVE)
        grounded_diagonal[np.argmax(grounded_diagonal)] *= 2
        off_diagonal = replace_data(self.pattern, weights[:, 0])
        if len(diagonal) <= linear_systems.MAX_DENSE_SIZE:
            return np.diag(grounded_diagonal) - off_diagonal.toarray()
        return sparse.diags_array(grounded_diagonal, format="csr") - off_diagonal

    def find_optimum(self) -> tuple[Array, int, Array]:
        """Call `run_newton` to full precision, for a batch of size 1."""

        def solve_step(gradient: Array, weights: Array, diagonal: Array) -> Array:
            hessian = self.build_hessian(weights, diagonal)
            if isinstance(hessian, np.ndarray):
                return np.linalg.solve(hessian, gradient)
            return linear_systems.solve_system(hessian, gradient[:, 0], symmetric=True, rtol=1e-6)[:, None]

        return self.run_newton(np.zeros((self.pattern.shape[0], 1)), solve_step, _STEP_TOLERANCE, _MAX_STEPS)

    def compute_estimates(self, v: Array) -> tuple[Array, Array, Array]:
        """Compute the unnormalised entries of P, their row sums, and pi, which is 0 for a state without counts."""
        _, entries, row_sums = self.compute_terms(v, hessian=False)
        min_v = np.where(row_sums > 0, v, v.max()).min(axis=0)
        weights = row_sums * np.exp(np.clip(min_v - v, -650, 0))
        return entries, row_sums, weights / np.maximum(weights.sum(axis=0), _MIN_POSITIVE)


def select_connected_component(counts: sparse.csr_array) -> tuple[Array, sparse.csr_array]:
    """Return the indices of the main connected set, which are empty if no state recurs, and the counts within it."""
    active_indices = np.flatnonzero(label_connected_components(counts) == 0)
    active_counts = restrict_matrix(counts, active_indices)
    return (active_indices if active_counts.nnz else active_indices[:0]), active_counts


def estimate_transition_matrix(matrix: sparse.csr_array, reversible: bool) -> tuple[Array, TransitionEstimate]:
    """Return the indices of the main connected set of a count `matrix`, and the maximum-likelihood estimate on it."""
    active_indices, counts = select_connected_component(matrix)
    if not len(active_indices):
        raise DistmarkovError("counts has no connected set, because no state recurs. Use fewer states or more data.")
    if not reversible:
        row_sums = counts.sum(axis=1).astype(np.float64)
        transitions = divide_rows(counts, counts.data, row_sums)
        return active_indices, TransitionEstimate(transitions, compute_stationary_distribution(transitions, row_sums))
    equations = DetailedBalanceEquations.from_matrix(counts)
    v, n_steps, converged = equations.find_optimum()
    entries, row_sums, stationary = (batch[:, 0] for batch in equations.compute_estimates(v))
    transitions = divide_rows(equations.pattern, entries, row_sums)
    return active_indices, TransitionEstimate(transitions, stationary, n_steps, bool(converged[0]))
