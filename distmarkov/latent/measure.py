"""The invariant measure nu Lambda, where nu is the stationary distribution of Q = Lambda Gamma without the traps.

With self-transitions s, that is the measure of the jumps, and each state is weighted by its dwell time 1 / (1 - s).
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components

from distmarkov.arrays import Array
from distmarkov.errors import TooLargeError
from distmarkov.latent.factors import Factors, compute_reciprocal, sum_columns
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.estimation.intervals import MIN_FOLDS
from distmarkov.markov.estimation.maximum_likelihood import compute_stationary_distribution
from distmarkov.markov.linalg.connectivity import compute_entry_rows, label_connected_components, restrict_matrix
from distmarkov.markov.linalg.transitions import LowRankTransitions, SparseTransitions, StickyTransitions

RECURRENT, TRANSIENT, TERMINAL, DISCONNECTED = range(4)  # the stored values of `roles`

# PLSA's flows decay towards 0 without reaching it. Between latent states that no count connects, the ratio of two
# such residual flows would determine the measure, so a flow below this fraction of one count is treated as 0.
_MIN_FLOW = 1e-3
_MAX_DENSE_LATENT_STATES = 400  # up to this size, the dense eigensolver is faster
_DWELL_SIGNIFICANCE = 0.01


@dataclass(frozen=True, eq=False)
class StateConnectivity:
    """Describe the relation of each state to the main connected set of the counts.

    Attributes
    ----------
    roles : ndarray of shape (n_states,)
        `RECURRENT` in the main set, `TRANSIENT` if it leads there, `TERMINAL` if it is entered and has no path back,
        and otherwise `DISCONNECTED`.
    trap_indices : ndarray of shape (n_states,)
        The index of each state's trap, or -1.
    count_unit : float
        The result of `compute_count_unit`.
    """

    roles: Array
    trap_indices: Array
    count_unit: float


def compute_count_unit(matrix: sparse.csr_array) -> float:
    """Return the weight of a single count, which is below 1 only in a matrix of weighted counts."""
    return min(1.0, float(matrix.data.min()))


def classify_model_states(counts: Counts, self_transitions: bool) -> StateConnectivity:
    """Find the roles and the traps for a model with or without `self_transitions`."""
    connectivity = classify_states(counts.matrix)
    return _release_censored_states(connectivity, counts.matrix, counts.lag) if self_transitions else connectivity


def classify_states(matrix: sparse.csr_array) -> StateConnectivity:
    """Find the roles and the traps: sets outside the main one that are entered, have counts inside and have no exit."""
    n_states, in_main_set = matrix.shape[0], label_connected_components(matrix) == 0
    roles, trap_indices = np.full(n_states, RECURRENT, np.int8), np.full(n_states, -1, np.int32)
    count_unit = compute_count_unit(matrix)
    if in_main_set.all():
        return StateConnectivity(roles, trap_indices, count_unit)
    sources, targets = compute_entry_rows(matrix), matrix.indices
    if not np.any(in_main_set[sources] & in_main_set[targets]):  # no state recurs, so there is no main set to leave
        return StateConnectivity(np.full_like(roles, TRANSIENT), trap_indices, count_unit)
    no_return = np.ones(n_states, bool)
    no_return[breadth_first_order(matrix.T, int(in_main_set.argmax()), return_predecessors=False)] = False
    # A trap need not be strongly connected: a trajectory in one often ends on a state that it had not visited.
    labels = np.full(n_states, -1)
    labels[no_return] = connected_components(restrict_matrix(matrix, np.flatnonzero(no_return)), connection="weak")[1]
    entered_labels = np.unique(labels[targets[~no_return[sources] & no_return[targets]]])
    roles[~in_main_set] = TRANSIENT
    roles[no_return] = DISCONNECTED
    roles[np.isin(labels, entered_labels)] = TERMINAL
    trap_labels = np.intersect1d(entered_labels, labels[no_return & (np.diff(matrix.indptr) > 0)])
    is_trapped = np.isin(labels, trap_labels)
    trap_indices[is_trapped] = np.searchsorted(trap_labels, labels[is_trapped])
    return StateConnectivity(roles, trap_indices, count_unit)


def _release_censored_states(connectivity: StateConnectivity, matrix: sparse.csr_array, lag: int) -> StateConnectivity:
    """Remove the traps of one state whose dwell time is typical, for a model with self-transitions.

    Many trajectories end during their first visit to a state. Such a state is a trap only if the pooled self-transition
    probability of the other states makes so long a visit improbable, with Bonferroni's correction.
    """
    trap_indices, diagonal = connectivity.trap_indices.copy(), matrix.diagonal()
    if not (is_trapped := trap_indices >= 0).any():
        return connectivity
    stay_probability = diagonal[~is_trapped].sum() / matrix.sum(axis=1)[~is_trapped].sum()
    is_single = is_trapped & (np.bincount(trap_indices + 1)[trap_indices + 1] == 1)
    p_values = stay_probability ** (diagonal / (lag * connectivity.count_unit))
    is_trapped &= ~(is_single & (p_values * is_single.sum() > _DWELL_SIGNIFICANCE))
    trap_indices[~is_trapped] = -1
    trap_indices[is_trapped] = np.unique(trap_indices[is_trapped], return_inverse=True)[1]
    return replace(connectivity, trap_indices=trap_indices)


@dataclass(frozen=True, eq=False)
class LatentChain:
    """Hold Q, restricted to its strongly connected set with the most counts.

    Attributes
    ----------
    active_indices : ndarray of shape (n_active,)
        The latent states of that set.
    matrix : ndarray of shape (n_active, n_active)
        The transition matrix Q.
    stationary_distribution : ndarray of shape (n_active,)
        Its stationary distribution nu.
    is_excluded : ndarray of bool of shape (n_states,)
        The states that the chain may not enter: traps, and states that only residual flows of PLSA reach.
    """

    active_indices: Array
    matrix: Array
    stationary_distribution: Array
    is_excluded: Array

    def compute_moduli(self, k: int) -> Array:
        """Return the eigenvalue moduli of the `k` slowest processes, padded with 0 if the chain has fewer."""
        eigenvalues = None
        if len(self.matrix) > _MAX_DENSE_LATENT_STATES:
            with suppress(TooLargeError):  # the iterative solver fails on clustered eigenvalues
                transitions = SparseTransitions(sparse.csr_array(self.matrix), self.stationary_distribution, False)
                eigenvalues = transitions.compute_eigenpairs(k + 1)[0]
        if eigenvalues is None:
            eigenvalues = np.linalg.eigvals(self.matrix)
        return np.append(np.sort(np.abs(eigenvalues))[-2::-1], np.zeros(k))[:k]


def _build_latent_chain(memberships: Array, emission_counts: Array, connectivity: StateConnectivity) -> LatentChain:
    """Build the chain of the latent states, without the transitions into traps."""
    is_excluded, min_flow = connectivity.trap_indices >= 0, _MIN_FLOW * connectivity.count_unit
    while True:
        flows = (emission_counts * ~is_excluded[:, None] if is_excluded.any() else emission_counts).T @ memberships
        edges = flows > min_flow
        labels = np.zeros(len(flows), int) if edges.all() else connected_components(edges, connection="strong")[1]
        is_active = labels == np.bincount(labels, (flows * (labels[:, None] == labels)).sum(axis=1)).argmax()
        if is_active.all():
            break
        # The flow from the active set through each state back to the set. A residual must not make a state recurrent.
        return_flows = (emission_counts @ is_active) * (memberships @ is_active) * ~is_excluded
        if not (is_residual := (return_flows > 0) & (return_flows <= min_flow)).any():
            break
        is_excluded = is_excluded | is_residual
    if len(active_indices := np.flatnonzero(is_active)) == 1:
        return LatentChain(active_indices, np.ones((1, 1)), np.ones(1), is_excluded)
    flows = flows[np.ix_(active_indices, active_indices)]
    totals = flows.sum(axis=1)
    matrix = flows / totals[:, None]
    return LatentChain(
        active_indices, matrix, compute_stationary_distribution(sparse.csr_array(matrix), totals), is_excluded
    )


def _condition_factors(memberships: Array, emissions: Array, active: Array, is_excluded: Array) -> tuple[Array, Array]:
    """Condition the factors on never entering an excluded state or a latent state outside the indices `active`."""
    if len(active) == len(emissions) and not emissions[:, is_excluded].any():
        return memberships, emissions
    memberships = memberships[:, active]
    row_sums = memberships.sum(axis=1)
    emissions = emissions[active] * (row_sums * ~is_excluded)
    # A state with a row sum of 0 is unreachable, so any row that keeps the matrix stochastic is valid.
    memberships = np.where(row_sums[:, None] > 0, memberships * compute_reciprocal(row_sums)[:, None], 1 / len(active))
    return memberships, emissions * compute_reciprocal(emissions.sum(axis=1, keepdims=True))


def compute_invariant_measure(factors: Factors, connectivity: StateConnectivity) -> tuple[Array, LatentChain]:
    """Return the measure of shape (n_states,), which is all 0 if no state recurs, and its latent chain."""
    memberships, emission_counts = factors.memberships, factors.emission_counts
    chain = _build_latent_chain(memberships, emission_counts, connectivity)
    emissions = _condition_factors(memberships, emission_counts.T, chain.active_indices, chain.is_excluded)[1]
    measure = (chain.stationary_distribution * compute_reciprocal(sum_columns(emissions.T))) @ emissions
    if factors.self_transitions is not None:
        measure /= 1 - factors.self_transitions
        measure /= measure.sum() or 1.0
    return measure, chain


def count_processes(factors: Factors, chain: LatentChain, measure: Array) -> int:
    """Return the number of relaxation processes of the model."""
    max_rank = len(chain.matrix) if factors.self_transitions is None else len(measure)
    return int(np.clip(np.count_nonzero(measure), 1, max_rank)) - 1


def compute_moduli(factors: Factors, chain: LatentChain, measure: Array, k: int, *, is_resample: bool = False) -> Array:
    """Return the eigenvalue moduli of the `k` slowest processes, padded with 0 if the model has fewer.

    With self-transitions, a resample gets the Ritz values of the initial basis, whose error is far below the noise.
    """
    if not k or not measure.any():
        return np.zeros(k)
    if factors.self_transitions is None:
        return chain.compute_moduli(k)
    jumps = _build_jumps(
        factors.memberships, factors.emissions, factors.self_transitions, chain.active_indices, measure
    )
    transitions = StickyTransitions(jumps, factors.self_transitions).restrict_states(np.flatnonzero(measure))
    values, _ = transitions.approximate_eigenpairs(k + 1, 0) if is_resample else transitions.compute_eigenpairs(k + 1)
    return np.append(np.abs(values[1:]), np.zeros(k))[:k]


def estimate_unvisited_probability(counts: Counts, measure: Array) -> float:
    """Return the Good-Turing estimate of the probability of unvisited states: that of the states entered only once.

    One visit produces many counts, so "once" means in one fold. With too few folds, it means by one count.
    """
    matrix, by_fold = counts.matrix, counts.by_fold
    if counts.n_folds < MIN_FOLDS:
        return float(measure[matrix.sum(axis=0) <= min(1.0, np.median(matrix.data))].sum())
    targets, reference_folds = np.repeat(matrix.indices, np.diff(by_fold.indptr)), np.zeros(len(measure), np.int32)
    reference_folds[targets] = by_fold.indices
    return float(np.delete(measure, targets[reference_folds[targets] != by_fold.indices]).sum())


def _build_jumps(
    memberships: Array, emissions: Array, self_transitions: Array, active: Array, measure: Array
) -> LowRankTransitions:
    jump_measure = measure * (1 - self_transitions)
    jump_measure /= jump_measure.sum() or 1.0
    return LowRankTransitions(*_condition_factors(memberships, emissions, active, measure == 0), jump_measure)


def build_transitions(
    memberships: Array, emissions: Array, self_transitions: Array | None, active: Array, measure: Array
) -> LowRankTransitions | StickyTransitions:
    """Build the transition operator over all states with invariant `measure`, from the latent states `active`."""
    if self_transitions is None:
        return LowRankTransitions(*_condition_factors(memberships, emissions, active, measure == 0), measure)
    jumps = _build_jumps(memberships, emissions, self_transitions, active, measure)
    return StickyTransitions(jumps, self_transitions * (measure > 0))
