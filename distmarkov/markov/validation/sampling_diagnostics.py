"""Effective transition counts of a model, and the states from which more sampling reduces its variance most."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from distmarkov.arrays import Array
from distmarkov.errors import format_items
from distmarkov.markov.linalg.connectivity import compute_entry_rows, restrict_matrix
from distmarkov.markov.protocols import RefittableModel
from distmarkov.results.base import Result, declare_dimensions, format_numbers

MIN_TRANSITIONS = 10  # a rate from N events has a relative error of 1 / sqrt(N), which is about a third here


@dataclass(frozen=True, eq=False, repr=False)
class SamplingDiagnostics(Result):
    """Represent the effective transition counts of a model: its sliding-window counts divided by the lag.

    Attributes
    ----------
    states : ndarray of shape (n_states,)
        The model's labels.
    process_transitions : ndarray of shape (k,)
        The number of transitions of each slow process, in its rarer direction.
    set_transitions : ndarray of shape (n_sets,)
        The smaller of the numbers of entries into each set and of exits from it.
    state_transitions : ndarray of shape (n_states,)
        The number of independent transitions from each state, including self-transitions.
    priorities : ndarray of shape (n_states,)
        The expected reduction in the relative variance of the slow timescales by a new run from each state,
        normalised to sum to 1.

    References
    ----------
    .. [1] Hinrichs and Pande, J. Chem. Phys. 126, 244101 (2007).
    """

    states: Array = field(metadata=declare_dimensions("state"))
    process_transitions: Array = field(metadata=declare_dimensions("process"))
    set_transitions: Array = field(metadata=declare_dimensions("set"))
    state_transitions: Array = field(metadata=declare_dimensions("state"))
    priorities: Array = field(metadata=declare_dimensions("state"))

    @property
    def undersampled_states(self) -> Array:
        """Return every label, by decreasing priority as the start of a new simulation."""
        return self.states[np.lexsort((self.state_transitions, -self.priorities))]

    @property
    def undersampled_processes(self) -> list[int]:
        """Return the indices of the slow processes with fewer than 10 transitions."""
        return [int(index) for index in np.flatnonzero(self.process_transitions < MIN_TRANSITIONS)]

    @property
    def undersampled_sets(self) -> list[int]:
        """Return the indices of the sets with fewer than 10 entries or exits."""
        return [int(index) for index in np.flatnonzero(self.set_transitions < MIN_TRANSITIONS)]

    def summary(self) -> Mapping[str, object]:
        """Summarize the diagnostics for display.

        Returns
        -------
        mapping of str to object
            The transition counts of the processes and the sets, and the five states of highest priority.
        """
        rows = {"transitions of each process": format_numbers(self.process_transitions)}
        if len(self.set_transitions):
            rows["transitions of each set"] = format_numbers(self.set_transitions, 8)
        return rows | {"states to simulate next": format_items(self.undersampled_states[:5])}


def _compute_row_variances(model: RefittableModel, pooled_sums: Array, eigenvalue: complex, psi: Array) -> Array:
    """Return what each row, with `pooled_sums` effective counts, adds to the relative variance of a timescale."""
    # To first order, row i adds (pi_i psi_i)^2 Var(psi one lag later) / (c_i + 1) to an eigenvalue's variance.
    # States that have a row in common are pooled.
    pi, chain, psi_squared = model.stationary_distribution, model.transitions, np.abs(psi) ** 2
    leverage = np.abs(chain.pool_values(pi * psi)) ** 2 * (pi > 0)
    variance = np.maximum(chain.apply(psi_squared) - abs(eigenvalue) ** 2 * psi_squared, 0)
    modulus = np.clip(abs(eigenvalue), np.exp(-1), 1 - 1e-14)
    return np.asarray(leverage * variance / ((pooled_sums + 1) * (modulus * np.log(modulus)) ** 2))


def compute_timescale_errors(model: RefittableModel, effective_counts: Array, k: int) -> Array:
    """Return the relative standard errors of `k` timescales if each state's `effective_counts` were independent."""
    pooled_sums = model.transitions.pool_values(effective_counts)
    processes = zip(model.eigenvalues(k + 1)[1:], np.nan_to_num(model.eigenfunctions(k)).T.copy(), strict=True)
    return np.sqrt([_compute_row_variances(model, pooled_sums, *process).sum() for process in processes])


def compute_sampling_diagnostics(
    model: RefittableModel, k: int, assignments: Array, n_sets: int
) -> SamplingDiagnostics:
    """Compute the diagnostics of the `k` slowest processes and of the sets; `assignments` is each state's set or -1."""
    counts = restrict_matrix(model.counts.matrix, np.searchsorted(model.counts.states, model.states))
    rows, columns, effective_counts = compute_entry_rows(counts), counts.indices, counts.data / model.lag
    pi, chain = model.stationary_distribution, model.transitions
    row_sums, is_recurrent = np.bincount(rows, effective_counts, len(pi)), pi > 0
    eigenvalues, eigenfunctions = model.eigenvalues(k + 1)[1:], np.nan_to_num(model.eigenfunctions(k))
    recurrent_counts = effective_counts * (is_recurrent[rows] & is_recurrent[columns])
    crossings, gains, pooled_sums = np.zeros(len(eigenvalues)), np.zeros(len(pi)), chain.pool_values(row_sums)
    for index, (eigenvalue, psi) in enumerate(zip(eigenvalues, np.ascontiguousarray(eigenfunctions.T), strict=True)):
        # Between two wells of weights p and 1 - p the squared jump is 1 / (p (1 - p)), which is 3 + <psi^4>.
        psi_squared, jumps = np.abs(psi) ** 2, psi[columns] - psi[rows]
        squared_jumps_by_direction = np.bincount(jumps.real > 0, recurrent_counts * np.abs(jumps) ** 2, 2)
        crossings[index] = squared_jumps_by_direction.min() / (3 + pi @ psi_squared**2)
        gains += _compute_row_variances(model, pooled_sums, eigenvalue, psi) / (pooled_sums + 2)
    sources, targets = assignments[rows] + 1, assignments[columns] + 1  # 0 for a state in no set
    between_sets = effective_counts * (sources != targets)
    exits, entries = (np.bincount(set_ids, between_sets, n_sets + 1)[1:] for set_ids in (sources, targets))
    gains = gains if gains.any() else is_recurrent / (row_sums + 1)
    return SamplingDiagnostics(model.states, crossings, np.minimum(exits, entries), row_sums, gains / gains.sum())
