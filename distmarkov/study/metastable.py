"""The metastable sets of a study, their order across runs, and the flux between them."""

from dataclasses import replace

import numpy as np

from distmarkov.arrays import Array
from distmarkov.hmm import HMM
from distmarkov.markov import MSM, Flux, MetastableSets
from distmarkov.markov.analysis.labels import locate_labels
from distmarkov.markov.analysis.set_kinetics import find_cores

_MIN_ANCHOR_ENTRIES = 10
_EXTRA_PROCESS_COUNT = 5  # a rarely entered state can have a slow process without being a set


def find_metastable_sets(msm: MSM, n_sets: int | None = None) -> MetastableSets:
    """Run PCCA+, anchored on the states that were entered often enough to have reliable eigenvector entries."""
    counts = msm.counts
    entries = (counts.matrix.sum(axis=0) - counts.matrix.diagonal()) / counts.lag
    return msm.pcca(n_sets, anchors=np.intersect1d(msm.states, counts.states[entries >= _MIN_ANCHOR_ENTRIES]))


def map_to_observed_states(sets: MetastableSets, hmm: HMM | None, msm: MSM) -> MetastableSets:
    """Convert `sets` over the hidden states of `hmm` to the states of `msm`. Without an HMM they are the same."""
    if hmm is None:
        return sets
    memberships = hmm.memberships[np.searchsorted(hmm.observed_states, msm.states)][:, hmm.states] @ sets.memberships
    assignments = memberships.argmax(axis=1)
    populations = np.bincount(assignments, msm.stationary_distribution, sets.n_sets)
    return replace(sets, states=msm.states, memberships=memberships, assignments=assignments, populations=populations)


def assign_sets_to_labels(sets: MetastableSets, labels: Array) -> Array:
    """Return the set of each of the state `labels`, or -1."""
    indices, is_known = locate_labels(sets.states, labels)
    return np.where(is_known, sets.assignments[indices], -1)


def match_set_order(previous: Array, current: Array, n_sets: int) -> Array:
    """Return the order that gives each current set the number of the previous set which holds most of its frames.

    `previous` and `current` are the sets of the same frames, or -1. Sets without a match keep their relative order.
    """
    from scipy.optimize import linear_sum_assignment

    is_shared = (previous >= 0) & (previous < n_sets) & (current >= 0)
    overlap = np.zeros((n_sets, n_sets))
    np.add.at(overlap, (previous[is_shared], current[is_shared]), 1)
    # The cosine lets a small set keep its number, and gives the number of a set that has split to its larger part.
    similarity = overlap / np.sqrt(np.maximum(np.outer(overlap.sum(axis=1), overlap.sum(axis=0)), 1))
    ranks = np.arange(n_sets) / n_sets
    return np.asarray(linear_sum_assignment(similarity + 1e-9 * np.outer(ranks, ranks), maximize=True)[1])


def compute_slowest_flux(msm: MSM, sets: MetastableSets) -> Flux | None:
    """Compute the flux between the two end sets of the slowest process, into the more populated one."""
    indices = [index for index in range(sets.n_sets) if index not in sets.empty_sets]
    if len(indices) < 2:
        return None
    modes = msm.eigenfunctions(len(indices) + _EXTRA_PROCESS_COUNT).real * msm.stationary_distribution[:, None]
    # The probability that each process adds to each set. The sets at the two extremes are its ends.
    transfers = np.array([modes[sets.assignments == index].sum(axis=0) for index in indices])
    between_variance = (transfers**2 / sets.populations[indices, None]).sum(axis=0)
    ends = np.argsort(transfers[:, np.argmax(between_variance >= between_variance.max() / 2)], kind="stable")[[0, -1]]
    target, source = sorted((indices[end] for end in ends), key=lambda index: (-sets.populations[index], index))
    cores = find_cores(sets, msm.stationary_distribution)
    return msm.flux(msm.states[cores == source], msm.states[cores == target])
