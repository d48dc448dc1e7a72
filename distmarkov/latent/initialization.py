"""The initial factors of each start, and the comparison of the runs from different starts."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.latent import block_model, dbmr, spectral
from distmarkov.latent.factors import Factors, Sweep
from distmarkov.latent.self_transitions import add_self_transitions, split_diagonal

_TIE_TOLERANCE = 1e-11
_SINGLETON_LOG_LIKELIHOOD_MARGIN = 0.1


class FitProblem:
    """Hold a count matrix in float64, and cache its eigenvectors by their number, since they cost more than a run.

    With `self_transitions`, `matrix` holds the off-diagonal counts and `diagonal` the others.
    """

    def __init__(self, matrix: sparse.csr_array, self_transitions: bool = False) -> None:
        values = matrix.data.astype(float, copy=False)
        self.matrix = sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)
        self.diagonal: Array | None = None
        if self_transitions:
            self.matrix, self.diagonal = split_diagonal(self.matrix)
        self.n_states: int = matrix.shape[0]
        self.eigenvector_cache: dict[int, Array] = {}

    @cached_property
    def min_improvement(self) -> float:
        """Return the minimum log-likelihood improvement required to replace the best initialization.

        It is proportional to the number of states with one incoming count, whose labels can fit noise.
        """
        min_count = self.matrix.data.min()
        n_singletons = np.count_nonzero(self.matrix.sum(axis=0) == min_count)
        return float(_SINGLETON_LOG_LIKELIHOOD_MARGIN * min_count * n_singletons)

    def complete_factors(self, factors: Factors) -> Factors:
        """Add the self-transitions to the `factors` of `matrix`, if the problem has them."""
        return factors if self.diagonal is None else add_self_transitions(factors, self.matrix, self.diagonal)

    def get_eigenvectors(self, k: int, seed: int) -> Array:
        """Return the eigenvectors for `k` latent states. They do not depend on the order of the calls."""
        if (n_vectors := spectral.get_eigenvector_count(self.n_states, k)) not in self.eigenvector_cache:
            self.eigenvector_cache[n_vectors] = spectral.compute_eigenvectors(self.matrix, n_vectors, seed)
        return self.eigenvector_cache[n_vectors]


def initialize_factors(problem: FitProblem, sweep: Sweep, k: int, start_index: int, seed: int) -> Factors:
    """Return initial DBMR factors. Start 0 is spectral and the others random; 1, 2, 4, 6, ... use the block model."""
    matrix = problem.matrix
    nonempty_rows = np.flatnonzero(np.diff(matrix.indptr))
    if k == 1 or k >= len(nonempty_rows):
        labels = np.zeros(problem.n_states, np.int32)
        labels[nonempty_rows] = np.arange(len(nonempty_rows)) % k
        return dbmr.build_factors(sweep, labels, k)
    if start_index > 0:
        rng = np.random.default_rng([seed, k, start_index])
        if (start_index == 1 or start_index % 2 == 0) and k <= block_model.MAX_BLOCKS:
            labels = block_model.fit_block_labels(matrix, k, rng)
        else:
            labels = rng.integers(k, size=problem.n_states, dtype=np.int32)
        return dbmr.run_smoothed_iterations(sweep, dbmr.build_factors(sweep, labels, k))
    partitions = spectral.compute_spectral_partitions(matrix, problem.get_eigenvectors(k, seed), k, seed)
    candidates = (dbmr.build_factors(sweep, labels, k) for labels in partitions)
    return dbmr.run_smoothed_iterations(
        sweep, max(candidates, key=lambda factors: dbmr.compute_log_emissions(factors.emission_counts)[1])
    )


def select_best_run(problem: FitProblem, runs: Iterable[Factors]) -> Factors:
    """Return the most likely run, or the earliest of those within ``problem.min_improvement`` or rounding error."""
    best = next(runs := iter(runs))
    for factors in runs:
        if factors.history[-1] > best.history[-1] * (1 - _TIE_TOLERANCE) + problem.min_improvement:
            best = factors
        del factors  # release its arrays before the next run allocates new ones
    return best
