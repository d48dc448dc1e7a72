"""Markov chains over the joint states of sites, and the connectivity of sampled trajectories."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble, Site
from distmarkov.ensemble.time import Duration
from distmarkov.errors import DistmarkovError, format_suggestion, require_count
from distmarkov.markov.estimation.maximum_likelihood import compute_stationary_distribution
from distmarkov.markov.sampling import Seed, require_stochastic_matrix, sample_chain, sample_chains
from distmarkov.sources.arrays import from_arrays

__all__ = ["SiteChain", "compute_kronecker_power", "count_steps_to_connect", "sample_chain", "sample_chains"]


def compute_kronecker_power(matrix: ArrayLike, n: int) -> Array:
    """Compute the transition matrix of `n` independent copies of a chain.

    Parameters
    ----------
    matrix : array_like of shape (m, m)
        The transition matrix of one copy.
    n : int
        The number of copies.

    Returns
    -------
    ndarray of shape (m**n, m**n)
        The Kronecker product of the copies.
    """
    return reduce(np.kron, [np.asarray(matrix, np.float64)] * n)


def count_steps_to_connect(trajectory: Array, n_states: int) -> float:
    """Count the steps of one trajectory until its transition graph is strongly connected over `n_states` states.

    Parameters
    ----------
    trajectory : ndarray of shape (n_frames,)
        The state of each frame.
    n_states : int
        The number of states to connect.

    Returns
    -------
    float
        The number of steps, or infinity if the states never connect.

    Examples
    --------
    >>> count_steps_to_connect(np.array([0, 0, 1, 2, 1, 0, 2]), 3), count_steps_to_connect(np.array([0, 1, 2, 1]), 3)
    (5.0, inf)
    """
    transition_steps = np.flatnonzero(np.diff(trajectory, prepend=-1))
    first_visits: dict[int, int] = {}
    component_starts = []  # the first visit to each strongly connected component so far
    for step, state in zip(transition_steps.tolist(), trajectory[transition_steps].tolist(), strict=True):
        if first_visits.setdefault(state, step) == step:
            component_starts.append(step)
        while component_starts[-1] > first_visits[state]:
            component_starts.pop()
        if len(component_starts) == 1 and len(first_visits) == n_states:
            return float(step)
    return np.inf


@dataclass(frozen=True, eq=False)
class SiteChain:
    """Represent a Markov chain over the joint states of a few sites, with an exact transition matrix.

    Attributes
    ----------
    matrix : ndarray of shape (n_states, n_states)
        The transition matrix between frames. States are in Kronecker order: the last site changes fastest.
    shape : tuple of int
        The number of states of each site.
    sites : tuple of str or int
        The name of each site.
    dt : Duration or None
        The time between frames, if it is defined.
    """

    matrix: Array
    shape: tuple[int, ...]
    sites: tuple[Site, ...]
    dt: Duration | None = None

    @property
    def stationary_distribution(self) -> Array:
        """Return the stationary probability of each joint state, of shape (n_states,)."""
        return compute_stationary_distribution(require_stochastic_matrix(self.matrix))

    @property
    def site_states(self) -> Array:
        """Return the state of each site in each joint state, of shape (n_states, n_sites)."""
        return np.indices(self.shape, np.int32).reshape(len(self.shape), -1).T.copy()

    def pair_probabilities(self, sites: Sequence[Site], lag: int = 1) -> Array:
        """Compute the equilibrium probability of each pair of joint states of `sites` that are `lag` frames apart.

        Parameters
        ----------
        sites : sequence of str or int
            The sites to observe.
        lag : int, default 1
            The lag in frames.

        Returns
        -------
        ndarray of shape (m, m)
            The limit of the normalised transition counts among the m joint states of `sites`, in Kronecker order.

        Raises
        ------
        DistmarkovError
            If a site is unknown, or `lag` is not a positive integer.
        """
        for site in sites:
            if site not in self.sites:
                suggestion = format_suggestion(str(site), list(map(str, self.sites)))
                raise DistmarkovError(f"sites has the unknown site {site!r}. {suggestion}")
        columns = [self.sites.index(site) for site in sites]
        shape = [self.shape[column] for column in columns]
        indicators = np.eye(int(np.prod(shape)))[np.ravel_multi_index(tuple(self.site_states[:, columns].T), shape)]
        propagated = np.linalg.matrix_power(self.matrix, require_count("lag", lag)) @ indicators
        return np.asarray((indicators.T * self.stationary_distribution) @ propagated)

    def sample(self, n_frames: int, seed: Seed = 0, *, n_runs: int = 1, start: Sequence[int] | None = None) -> Ensemble:
        """Sample trajectories of the chain.

        Parameters
        ----------
        n_frames : int
            The length of each trajectory.
        seed : int or numpy.random.Generator, default 0
            The random seed, or the generator to draw from.
        n_runs : int, default 1
            The number of trajectories.
        start : sequence of int, optional
            The initial state of each site. By default, each trajectory starts from the stationary distribution.

        Returns
        -------
        Ensemble
            States, with a column per site.

        Raises
        ------
        DistmarkovError
            If `start` does not hold a valid state for each site, or a count is not a positive integer.
        """
        start_state = None
        if start is not None:
            if np.shape(start) != (len(self.shape),) or any(start[i] not in range(n) for i, n in enumerate(self.shape)):
                raise DistmarkovError(f"start={start!r} must hold a state for each site, below {self.shape}.")
            start_state = np.ravel_multi_index(tuple(start), self.shape)
        trajectories = sample_chains(self.matrix, n_frames, n_runs, seed, start_state)
        return from_arrays(self.site_states[trajectories], self.dt, self.sites, columns=list(map(str, self.sites)))
