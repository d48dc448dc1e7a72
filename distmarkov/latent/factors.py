"""The factors of a latent model during a fit, and the result of one pass over the counts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array


@dataclass(frozen=True, eq=False)
class Factors:
    """Hold the factors of P = Gamma Lambda, or of P = diag(s) + diag(1 - s) Gamma Lambda.

    Attributes
    ----------
    assignment : ndarray of shape (n_states,) or (n_states, n_latent)
        Gamma: the latent state of each row (DBMR), or a distribution over the latent states (PLSA).
    emission_counts : ndarray of shape (n_states, n_latent)
        The counts into each state that are attributed to each latent state. Column k is row k of Lambda, unnormalised.
    history : tuple of float
        The log-likelihood after each iteration. The last value belongs to these factors.
    converged : bool
        Whether the iteration met its stopping criterion.
    self_transitions : ndarray of shape (n_states,) or None
        s, or None without that term. With it, `history` refers to the off-diagonal counts.
    """

    assignment: Array
    emission_counts: Array
    history: tuple[float, ...] = ()
    converged: bool = False
    self_transitions: Array | None = None

    @property
    def n_latent(self) -> int:
        """Return the number K of latent states."""
        return int(self.emission_counts.shape[1])

    @property
    def is_hard(self) -> bool:
        """Test whether `assignment` holds labels (DBMR) rather than distributions (PLSA)."""
        return self.assignment.ndim == 1

    @property
    def memberships(self) -> Array:
        """Return Gamma, of shape (n_states, n_latent)."""
        return np.eye(self.n_latent)[self.assignment] if self.is_hard else self.assignment

    @property
    def emissions(self) -> Array:
        """Return Lambda, of shape (n_latent, n_states). An empty latent state emits the histogram."""
        totals = sum_columns(self.emission_counts)
        emissions = (self.emission_counts * compute_reciprocal(totals)).T
        if not totals.all():
            emissions[totals == 0] = self.emission_counts.sum(axis=1) / totals.sum()
        return np.asarray(emissions)


@dataclass(frozen=True, eq=False)
class Update:
    """Hold the result of a step on a range of rows: their rows of Gamma, log-likelihoods and emission counts."""

    assignment: Array
    log_likelihoods: Array
    emission_counts: Array


# Takes a range of rows of the counts, their rows of Gamma, and the method's representation of Lambda.
type Step = Callable[[sparse.csr_array, Array, Any], Update]
# Applies a step to all rows, in this process or on the workers.
type Sweep = Callable[[Step, Array, Any], Update]


def merge_updates(first: Update, second: Update) -> Update:
    """Merge the updates of two adjacent ranges of rows."""
    log_likelihoods = np.concatenate([first.log_likelihoods, second.log_likelihoods])
    assignment = np.concatenate([first.assignment, second.assignment])
    return Update(assignment, log_likelihoods, first.emission_counts + second.emission_counts)


def create_local_sweep(matrix: sparse.csr_array) -> Sweep:
    """Return a sweep that applies a step to all rows of `matrix` in this process."""
    return lambda step, assignment, emissions: step(matrix, assignment, emissions)


def sum_columns(table: Array) -> Array:
    """Return the sum of each column of an (n_states, n_latent) array."""
    return np.asarray(np.einsum("jk->k", table))  # several times faster than sum(axis=0) on a narrow array


def compute_reciprocal(values: Array) -> Array:
    """Return ``1 / values`` where they are positive, and 0 elsewhere."""
    return np.asarray(np.divide(1.0, values, out=np.zeros(values.shape), where=values > 0))


def compute_pseudocounts(emission_counts: Array, fraction: float) -> Array:
    """Return `fraction` of the total of each latent state, distributed over the states like the histogram."""
    totals = sum_columns(emission_counts)
    return np.outer(emission_counts.sum(axis=1), totals * (fraction / totals.sum()))


def assign_terminal_states(factors: Factors, has_counts: Array) -> Factors:
    """Assign each state without outgoing counts to the latent states that emit it. The likelihood is unchanged."""
    if has_counts.all():
        return factors
    assignment, incoming = factors.assignment.copy(), factors.emission_counts[~has_counts]
    incoming[~incoming.any(axis=1)] = sum_columns(factors.emission_counts)
    assignment[~has_counts] = incoming.argmax(axis=1) if factors.is_hard else incoming / incoming.sum(axis=1)[:, None]
    return replace(factors, assignment=assignment)


def sort_latent_states(factors: Factors) -> Factors:
    """Order the latent states by decreasing counts, and break ties by the mean index of the emitted state."""
    totals = sum_columns(factors.emission_counts)
    order = np.lexsort(
        (np.arange(len(factors.emission_counts)) @ factors.emission_counts, -np.round(totals / totals.sum(), 12))
    )
    assignment = np.argsort(order)[factors.assignment] if factors.is_hard else factors.assignment[:, order]
    emission_counts = np.ascontiguousarray(factors.emission_counts[:, order])
    return replace(factors, assignment=np.ascontiguousarray(assignment), emission_counts=emission_counts)
