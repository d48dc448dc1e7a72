"""Conversion between the user's state labels and indices into a model's arrays."""

from collections.abc import Iterable
from numbers import Integral

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError, format_items

type Labels = int | np.integer | Iterable[int]


def locate_labels(states: Array, labels: Array) -> tuple[Array, Array]:
    """Return the index of each label in the sorted `states`, and a mask of the labels that are present.

    An absent label gets an arbitrary index that is within bounds.
    """
    indices = np.minimum(np.searchsorted(states, labels), len(states) - 1)
    return indices, states[indices] == labels


def find_state_indices(states: Array, labels: object, name: str) -> Array:
    """Return the sorted, distinct indices in `states` of `labels`, the value of the parameter `name`."""
    items = list(labels) if isinstance(labels, Iterable) and getattr(labels, "shape", None) != () else [labels]
    if any(item_type is bool or not issubclass(item_type, Integral) for item_type in set(map(type, items))):
        raise DistmarkovError(f"{name}={labels!r:.60} must be an integer label or a list of labels.")
    unique_labels = np.unique(np.array(items))
    indices, is_present = locate_labels(states, unique_labels)
    if not is_present.all():
        raise DistmarkovError(
            f"{name} has labels that are not in the model: {format_items(unique_labels[~is_present])}. They were "
            f"never visited, or are outside its connected set. Choose among its states: {format_items(states)}."
        )
    return indices


def assign_sets(states: Array, sets: object) -> tuple[Array, int]:
    """Return the index of each state's set, or -1, and the number of sets.

    `sets` is a list of disjoint lists of labels, or the result of `pcca`.
    """
    sets = getattr(sets, "sets", sets)
    if isinstance(sets, str) or not isinstance(sets, Iterable) or not (sets := list(sets)):
        raise DistmarkovError(f"sets={sets!r:.60} must be a list of lists of labels, or the result of pcca.")
    assignments = np.full(len(states), -1)
    for set_index, labels in enumerate(sets):
        indices = find_state_indices(states, labels, f"sets[{set_index}]")
        if len(overlap := states[indices[assignments[indices] >= 0]]):
            raise DistmarkovError(f"sets must be disjoint, but sets[{set_index}] repeats {format_items(overlap)}.")
        assignments[indices] = set_index
    return assignments, len(sets)


def group_labels(states: Array, assignments: Array, n_sets: int) -> list[list[int]]:
    """Return the labels in each set, from the index of each state's set."""
    return [states[assignments == set_index].tolist() for set_index in range(n_sets)]


def build_indicator_matrix(assignments: Array, n_sets: int) -> sparse.csr_array:
    """Build the matrix of shape (n_states, n_sets) that is 1 where a state is in a set."""
    rows = np.flatnonzero(assignments >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, assignments[rows])), (len(assignments), n_sets))
