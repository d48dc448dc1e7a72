"""Passage times and rates between the cores of metastable sets."""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.markov.analysis.metastable import MetastableSets

_CORE_MEMBERSHIP_RATIO = 0.98


def find_cores(sets: MetastableSets, stationary: Array) -> Array:
    """Return the index of the set whose core each state is in, or -1.

    A core is the states whose membership is near or above the set's median, weighted by `stationary`. Relative to the
    maximum membership, it could be one rare state with a very long passage time.
    """
    cores = np.full(len(sets.states), -1)
    for index in np.flatnonzero(sets.populations):
        members = np.flatnonzero(sets.assignments == index)
        memberships = sets.memberships[members, index]
        median = np.quantile(memberships, 0.5, weights=stationary[members], method="inverted_cdf")
        cores[members[memberships >= _CORE_MEMBERSHIP_RATIO * median]] = index
    return cores


def interpolate_set_kinetics(passage_steps: Array, lag: int) -> tuple[Array, Array]:
    """Convert passage times between cores, in lags, to passage times in frames and a rate matrix per frame.

    A model sees a core only once per lag, so it misses short visits and its passage times are too long. The passage
    times determine a unique chain on the sets; its root is the chain for a single frame. Both results are NaN
    if a passage time is undetermined.
    """
    n_sets = len(passage_steps)
    if not np.isfinite(passage_steps).all():
        return lag * passage_steps, np.full_like(passage_steps, np.nan)
    inverse = np.linalg.pinv(passage_steps)
    stationary = inverse.sum(axis=1) / inverse.sum()  # Kemeny: passage_steps @ stationary is constant
    if not (stationary > 0).all():  # no chain on the sets has these passage times
        return lag * passage_steps, np.full_like(passage_steps, np.nan)
    eigenvalues, right = np.linalg.eig(np.eye(n_sets) + (np.diag(1 / stationary) - 1) @ inverse)
    left, is_decaying = np.linalg.pinv(right), np.arange(n_sets) != np.argmin(np.abs(eigenvalues - 1))
    # A process that is faster than the lag has no measurable rate, and keeps a timescale of half a lag.
    roots = (
        np.where(eigenvalues.real > np.exp(-2), eigenvalues + 0j, np.exp(-2)) ** (1 / lag) if lag > 1 else eigenvalues
    )
    fundamental = ((right * np.divide(1, 1 - roots, out=np.zeros_like(roots), where=is_decaying)) @ left).real
    rates = np.maximum(((right * (roots - 1)) @ left).real, 0) * ~np.eye(n_sets, dtype=bool)
    passage_frames = np.clip(
        (np.diag(fundamental) - fundamental) / stationary, lag * passage_steps / 2, lag * passage_steps
    )
    return passage_frames, rates - np.diag(rates.sum(axis=1))
