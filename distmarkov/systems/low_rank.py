"""Chains of low rank, whose latent models are known exactly."""

from dataclasses import dataclass

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.errors import DistmarkovError, require_count
from distmarkov.markov.sampling import Seed, create_generator, sample_chain, sample_chains
from distmarkov.sources.arrays import from_arrays

_BASIN_WEIGHTS = np.array([0.4, 0.3, 0.17, 0.1, 0.03])
_BASIN_FLUX = 0.004  # the fraction of all steps that go from one basin to the next in the ring


@dataclass(frozen=True, eq=False)
class BasinChain:
    """Represent a chain of rank K: a step draws the next basin, then a state in it, regardless of the last state.

    Attributes
    ----------
    basins : ndarray of shape (n_states,)
        The basin of each state.
    fractions : ndarray of shape (n_states,)
        The probability of each state within its basin.
    basin_transition_matrix : ndarray of shape (K, K)
        The transition matrix of the basins, whose eigenvalues are the chain's non-zero eigenvalues.
    weights : ndarray of shape (K,)
        The stationary distribution of the basins.
    """

    basins: Array
    fractions: Array
    basin_transition_matrix: Array
    weights: Array

    @property
    def matrix(self) -> Array:
        """Return the transition matrix, of shape (n_states, n_states) and rank K."""
        return np.asarray(self.basin_transition_matrix[np.ix_(self.basins, self.basins)] * self.fractions)

    @property
    def stationary_distribution(self) -> Array:
        """Return the stationary probability of each state, of shape (n_states,)."""
        return np.asarray(self.weights[self.basins] * self.fractions)

    def sample_from_rarest(self, n_frames: int, n_runs: int, seed: Seed = 0) -> Ensemble:
        """Sample trajectories that start far from equilibrium, in the least populated basin.

        Parameters
        ----------
        n_frames : int
            The length of each trajectory.
        n_runs : int
            The number of trajectories.
        seed : int or numpy.random.Generator, default 0
            The random seed, or the generator to draw from.

        Returns
        -------
        Ensemble
            States, in one column.

        Raises
        ------
        DistmarkovError
            If `n_frames` or `n_runs` is not a positive integer.
        """
        rng, fractions = create_generator(seed), self.fractions * (self.basins == self.weights.argmin())
        starts = rng.choice(len(fractions), require_count("n_runs", n_runs), p=fractions)
        return from_arrays(list(sample_chains(self.matrix, n_frames, n_runs, rng, starts)))

    def sample_into_trap(
        self, n_frames: int, trapped_share: float, seed: Seed = 0, *, n_trap_states: int = 5
    ) -> Ensemble:
        """Sample one trajectory that ends in a trap: a set of new states that it never leaves.

        Parameters
        ----------
        n_frames : int
            The length of the trajectory.
        trapped_share : float
            The fraction of the frames that are in the trap.
        seed : int or numpy.random.Generator, default 0
            The random seed, or the generator to draw from.
        n_trap_states : int, default 5
            The number of trap states. Their labels follow those of the chain.

        Returns
        -------
        Ensemble
            States, in one column.

        Raises
        ------
        DistmarkovError
            If `trapped_share` leaves fewer than two frames inside or outside the trap.
        """
        n_trapped = round(trapped_share * require_count("n_frames", n_frames))
        if not 2 <= n_trapped <= n_frames - 2:
            raise DistmarkovError(f"trapped_share={trapped_share!r} must leave 2 frames in the trap and 2 before it.")
        rng = create_generator(seed)
        chain_states = sample_chain(self.matrix, n_frames - n_trapped, rng)
        trap_states = len(self.basins) + rng.integers(require_count("n_trap_states", n_trap_states), size=n_trapped)
        return from_arrays([np.concatenate([chain_states, trap_states])])


def rank_five_chain(n_states: int = 200, seed: Seed = 0) -> BasinChain:
    """Create five metastable basins in a ring, with the populations 0.4, 0.3, 0.17, 0.1 and 0.03.

    Parameters
    ----------
    n_states : int, default 200
        The number of states, divided evenly among the basins.
    seed : int or numpy.random.Generator, default 0
        The random seed, or the generator to draw from.

    Returns
    -------
    BasinChain
        The chain, with random state probabilities within each basin.

    Raises
    ------
    DistmarkovError
        If `n_states` is less than 5.

    Examples
    --------
    >>> int(np.linalg.matrix_rank(rank_five_chain(50).matrix))
    5
    """
    basins = np.arange(require_count("n_states", n_states, 5)) * 5 // n_states
    weights = create_generator(seed).uniform(0.25, 1.75, n_states)
    adjacency = np.roll(np.eye(5), 1, axis=1)
    basin_matrix = _BASIN_FLUX * (adjacency + adjacency.T) / _BASIN_WEIGHTS[:, None]
    basin_matrix += np.diag(1 - basin_matrix.sum(axis=1))
    return BasinChain(basins, weights / np.bincount(basins, weights)[basins], basin_matrix, _BASIN_WEIGHTS)
