"""Transition matrices as operators, which are sparse, of low rank, or diagonal plus low rank."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import linalg, sparse

from distmarkov.arrays import Array
from distmarkov.errors import TooLargeError
from distmarkov.markov.linalg.connectivity import restrict_matrix
from distmarkov.markov.linalg.linear_systems import build_laplacian, solve_gth, solve_system
from distmarkov.markov.linalg.spectra import Eigenpairs, compute_eigenpairs, select_leading_eigenpairs

_MAX_DENSE_SOLVE_STATES = 400
_MAX_EXIT_STEPS = 1e10  # up to this exit time, in lags, ordinary elimination keeps six significant digits
_MAX_GTH_STATES = 5_000
_MAX_DAVIDSON_STEPS = 12
_RESIDUAL_TOLERANCE = 1e-10


class Transitions(Protocol):
    """Provide the operations on a row-stochastic matrix P that the analysis of a chain requires."""

    @property
    def stationary(self) -> Array:
        """Return the distribution pi with pi P = pi."""

    @property
    def rank(self) -> int:
        """Return the number of available eigenvalues, which is an upper bound on the rank of P."""

    @property
    def factors(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return two matrices whose product is P."""

    def apply(self, function: Array) -> Array:
        """Compute P f, the expectation of `function` one lag later."""

    def propagate(self, distribution: Array) -> Array:
        """Compute p P, the `distribution` one lag later."""

    def pool_values(self, values: Array) -> Array:
        """Sum `values`, for each state, over the states whose counts determine its row of P."""

    def compute_eigenpairs(self, k: int) -> Eigenpairs:
        """Compute the `k` eigenvalues of largest modulus, the stationary one first, and their right eigenvectors."""

    def accumulate_reward(self, reward: Array, domain: Array) -> Array:
        """Compute the expected sum x of `reward` until exit from the mask `domain`: x = reward + P x there, else 0."""

    def reverse_time(self) -> Transitions:
        """Return the time-reversed chain, pi_j P_ji / pi_i."""

    def restrict_states(self, indices: Array) -> Transitions:
        """Return the chain on the closed set of states at the sorted `indices`."""


@dataclass(frozen=True, eq=False)
class SparseTransitions:
    """Implement `Transitions` with a sparse `matrix`, which is similar to a symmetric matrix if `reversible`."""

    matrix: sparse.csr_array
    stationary: Array
    reversible: bool
    _eigen_cache: list[Array] = field(default_factory=list, init=False, repr=False)

    @property
    def rank(self) -> int:
        return int(self.matrix.shape[0])

    @property
    def factors(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        return self.matrix, sparse.eye_array(self.rank, format="csr")

    def apply(self, function: Array) -> Array:
        return np.asarray(self.matrix @ function)

    def propagate(self, distribution: Array) -> Array:
        return np.asarray(distribution @ self.matrix)

    def pool_values(self, values: Array) -> Array:
        return values

    def compute_eigenpairs(self, k: int) -> Eigenpairs:
        if not self._eigen_cache or len(self._eigen_cache[0]) < k:
            if self.reversible:
                scales, similar_matrix = np.sqrt(self.stationary), self.matrix.multiply(self.matrix.T).sqrt()
            else:
                scales = np.sqrt(np.maximum(self.stationary, 1e-12 * self.stationary.max()))
                similar_matrix = sparse.diags_array(scales) @ self.matrix @ sparse.diags_array(1 / scales)
            left_vector = self.stationary / scales
            values, vectors = compute_eigenpairs(similar_matrix.tocsr(), scales, left_vector, k, self.reversible)
            # Extra eigenpairs of the dense solver are cached. Those of ARPACK may not be the next in order.
            values, vectors = select_leading_eigenpairs(values, vectors, max(k, 32) if len(values) == self.rank else k)
            self._eigen_cache[:] = values, vectors / scales[:, None]
        return select_leading_eigenpairs(self._eigen_cache[0], self._eigen_cache[1], k)

    @cached_property
    def _laplacian(self) -> sparse.csr_array | Array:
        return build_laplacian(self.matrix.toarray() if self.rank <= _MAX_DENSE_SOLVE_STATES else self.matrix)

    def _solve_on_domain(self, reward: Array, domain: Array) -> tuple[Array, float]:
        """Return the ordinary solver's solution and the longest known exit time, a measure of conditioning."""
        system = self._laplacian[domain][:, domain]
        if isinstance(system, np.ndarray):
            solution, exit_steps = np.linalg.solve(system, np.column_stack([reward[domain], np.ones(len(system))])).T
            return solution, np.abs(exit_steps).max()
        # Scaling the rows by pi makes the system symmetric, unless pi is too small to be accurate.
        symmetric = self.reversible and self.stationary.min() > 1e-100
        weights = self.stationary[domain] if symmetric else np.ones(system.shape[0])
        solution = solve_system(sparse.diags_array(weights) @ system, weights * reward[domain], symmetric=symmetric)
        return solution, np.abs(solution).max() / max(np.abs(reward).max(), 1e-300)

    def accumulate_reward(self, reward: Array, domain: Array) -> Array:
        solution, exit_steps = np.zeros(self.rank), np.inf
        if not domain.any():
            return solution
        with suppress(np.linalg.LinAlgError):
            solution[domain], exit_steps = self._solve_on_domain(reward, domain)
        if not exit_steps < _MAX_EXIT_STEPS and domain.sum() <= _MAX_GTH_STATES:
            rows = self.matrix[domain]
            solution[domain] = solve_gth(rows[:, domain].toarray(), rows[:, ~domain].sum(axis=1), reward[domain])
        elif not exit_steps < 1e3 * _MAX_EXIT_STEPS:
            raise TooLargeError(
                f"The passage time to target exceeds 10^13 lags, which cannot be computed for over {_MAX_GTH_STATES:,} "
                "states. Use 1 / flux(source, target).rate, or fewer states."
            )
        return solution

    def reverse_time(self) -> SparseTransitions:
        if self.reversible:
            return self
        matrix = sparse.diags_array(1 / self.stationary) @ self.matrix.T @ sparse.diags_array(self.stationary)
        return SparseTransitions(matrix.tocsr(), self.stationary, False)

    def restrict_states(self, indices: Array) -> SparseTransitions:
        if len(indices) == self.rank:
            return self
        return SparseTransitions(restrict_matrix(self.matrix, indices), self.stationary[indices], self.reversible)


@dataclass(frozen=True, eq=False)
class LowRankTransitions:
    """Implement `Transitions` with P = `memberships` @ `emissions`, of shapes (n, K) and (K, n), without forming P."""

    memberships: Array
    emissions: Array
    stationary: Array

    @property
    def rank(self) -> int:
        return int(min(self.emissions.shape))

    @property
    def factors(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        return sparse.csr_array(self.memberships), sparse.csr_array(self.emissions)

    def apply(self, function: Array) -> Array:
        return np.asarray(self.memberships @ (self.emissions @ function))

    def propagate(self, distribution: Array) -> Array:
        return np.asarray(distribution @ self.memberships @ self.emissions)

    def pool_values(self, values: Array) -> Array:
        return np.asarray(self.memberships @ (values @ self.memberships))

    def compute_eigenpairs(self, k: int) -> Eigenpairs:
        values, vectors = select_leading_eigenpairs(*np.linalg.eig(self.emissions @ self.memberships), k)
        return values, self.memberships @ vectors

    def accumulate_reward(self, reward: Array, domain: Array) -> Array:
        # The K values y = emissions @ x / row_sums satisfy a K x K system of the same form.
        domain_emissions, exit_weights = self.emissions * domain, self.emissions @ ~domain
        row_sums = domain_emissions @ np.ones(len(domain)) + exit_weights  # not 1 in a time-reversed chain
        latent_matrix = domain_emissions @ self.memberships * row_sums / row_sums[:, None]
        latent_solution = solve_gth(latent_matrix, exit_weights / row_sums, domain_emissions @ reward / row_sums)
        return np.where(domain, reward + self.memberships @ (row_sums * latent_solution), 0.0)

    def reverse_time(self) -> LowRankTransitions:
        pi = self.stationary
        return LowRankTransitions(self.emissions.T / pi[:, None], self.memberships.T * pi, pi)

    def restrict_states(self, indices: Array) -> LowRankTransitions:
        memberships, emissions = self.memberships, self.emissions
        if len(indices) < len(memberships):
            memberships, emissions = memberships[indices], emissions[:, indices]
        if not (is_used := np.ones(len(indices)) @ memberships > 0).all():
            memberships, emissions = memberships[:, is_used], emissions[is_used]
        return LowRankTransitions(memberships, emissions, self.stationary[indices])


@dataclass(frozen=True, eq=False)
class StickyTransitions:
    """Implement `Transitions` with P = diag(s) + diag(1 - s) M, without forming P.

    `self_transitions` is s, which is below 1, and `jumps` is the low-rank chain M.
    """

    jumps: LowRankTransitions
    self_transitions: Array
    _eigen_cache: dict[int, Eigenpairs] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def stationary(self) -> Array:
        weights = self.jumps.stationary / (1 - self.self_transitions)
        return np.asarray(weights / (weights.sum() or 1.0))

    @property
    def memberships(self) -> Array:
        """Return the left factor of M, of shape (n, K)."""
        return self.jumps.memberships

    @property
    def emissions(self) -> Array:
        """Return the right factor of M, of shape (K, n)."""
        return self.jumps.emissions

    @property
    def rank(self) -> int:
        return len(self.self_transitions)

    @property
    def factors(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        (left, right), stays = self.jumps.factors, self.self_transitions
        return (
            sparse.hstack([sparse.diags_array(stays), sparse.diags_array(1 - stays) @ left], format="csr"),
            sparse.vstack([sparse.eye_array(self.rank), right], format="csr"),
        )

    def apply(self, function: Array) -> Array:
        stays = self.self_transitions
        return np.asarray((stays * function.T + (1 - stays) * self.jumps.apply(function).T).T)

    def propagate(self, distribution: Array) -> Array:
        stays = self.self_transitions
        return np.asarray(distribution * stays + self.jumps.propagate(distribution * (1 - stays)))

    def pool_values(self, values: Array) -> Array:
        return self.jumps.pool_values(values)

    def compute_eigenpairs(self, k: int) -> Eigenpairs:
        if k not in self._eigen_cache:
            self._eigen_cache[k] = self.approximate_eigenpairs(k, _MAX_DAVIDSON_STEPS)
        return self._eigen_cache[k]

    def approximate_eigenpairs(self, k: int, max_steps: int) -> Eigenpairs:
        """Compute `k` Ritz pairs, with at most `max_steps` corrections by Davidson's method.

        An eigenvector of eigenvalue 1 - e is (M x)_i / (1 - e t_i), with the dwell times t = 1 / (1 - s). The initial
        basis spans its expansion to first order in e t, and the `k` states of largest t, where the expansion can
        diverge. Unlike a Krylov method, this one is not slowed by the cluster of eigenvalues among the values of s.
        """
        stays, scales = self.self_transitions, np.sqrt(np.maximum(self.stationary, 1e-12 * self.stationary.max()))
        stickiest = np.argsort(-stays, kind="stable")[:k]
        indicators, dwell_times = np.zeros((self.rank, len(stickiest))), 1 / (1 - stays)
        indicators[stickiest, np.arange(len(stickiest))], dwell_times[stickiest] = 1, 0
        columns = initial_columns = [self.memberships, indicators, self.memberships * dwell_times[:, None]]
        for step in range(max_steps + 1):
            basis = _orthonormalize_columns(np.hstack(columns) * scales[:, None])
            functions = basis / scales[:, None]
            projection = basis.T @ (self.apply(functions) * scales[:, None])
            values, coefficients = select_leading_eigenpairs(*np.linalg.eig(projection), k)
            vectors = functions @ coefficients
            if step == max_steps:
                break
            residuals = self.apply(vectors) - values * vectors
            if not (is_inexact := np.linalg.norm(residuals * scales[:, None], axis=0) > _RESIDUAL_TOLERANCE).any():
                break
            gaps = values[is_inexact] - stays[:, None]
            additions = np.hstack([vectors, residuals[:, is_inexact] / np.where(np.abs(gaps) < 1e-14, 1e-14, gaps)])
            columns = [*initial_columns, additions.real, additions.imag]
        return values, vectors

    def accumulate_reward(self, reward: Array, domain: Array) -> Array:
        return self.jumps.accumulate_reward(reward / (1 - self.self_transitions), domain)

    def reverse_time(self) -> StickyTransitions:
        return StickyTransitions(self.jumps.reverse_time(), self.self_transitions)

    def restrict_states(self, indices: Array) -> StickyTransitions:
        return StickyTransitions(self.jumps.restrict_states(indices), self.self_transitions[indices])


def _orthonormalize_columns(columns: Array) -> Array:
    """Return an orthonormal basis of the span of `columns`, which may be zero or linearly dependent."""
    norms = np.linalg.norm(columns, axis=0)
    basis, triangle, _ = linalg.qr(columns[:, norms > 0] / norms[norms > 0], mode="economic", pivoting=True)
    return np.asarray(basis[:, np.abs(triangle.diagonal()) > 1e-13])
