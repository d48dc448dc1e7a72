"""Committors and passage times of an irreducible chain. Sets of states are boolean masks."""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.markov.linalg.transitions import Transitions


def compute_committor(transitions: Transitions, source: Array, target: Array) -> Array:
    """Compute the probability q of reaching `target` before `source`, from q = P q on the other states."""
    intermediate = transitions.accumulate_reward(transitions.apply(target.astype(float)), ~(source | target))
    return np.asarray(np.clip(intermediate + target, 0, 1))


def compute_passage_steps(transitions: Transitions, target: Array) -> Array:
    """Compute the expected number m of steps from each state to `target`, from m = 1 + P m outside it."""
    return transitions.accumulate_reward(np.ones(len(target)), ~target)


def compute_set_passage_steps(transitions: Transitions, assignments: Array, n_sets: int) -> Array:
    """Compute the expected steps between sets, of shape (n_sets, n_sets); NaN from or to an empty set.

    The states of the starting set are weighted by their stationary probability.
    """
    steps, masks = np.full((n_sets, n_sets), np.nan), assignments == np.arange(n_sets)[:, None]
    nonempty_sets = np.flatnonzero(masks.any(axis=1))
    weights = masks[nonempty_sets] * transitions.stationary
    for target in nonempty_sets:
        steps[nonempty_sets, target] = weights @ compute_passage_steps(transitions, masks[target]) / weights.sum(axis=1)
    return steps
