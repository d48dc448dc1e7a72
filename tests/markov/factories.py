"""Chains with known answers, for the tests of Markov models."""

from dataclasses import dataclass, replace

import numpy as np

import distmarkov as dm
from distmarkov.ensemble.time import Duration
from distmarkov.markov.chain import Chain
from distmarkov.markov.counting.counts import convert_to_counts
from distmarkov.markov.linalg.transitions import LowRankTransitions
from distmarkov.markov.sampling import sample_chains

# The symmetric equilibrium flows of three wells with two states each.
FLOWS = np.array(
    [
        [300, 150, 0, 0, 0, 0],
        [150, 200, 6, 0, 0, 0],
        [0, 6, 100, 60, 0, 0],
        [0, 0, 60, 100, 4, 0],
        [0, 0, 0, 4, 150, 90],
        [0, 0, 0, 0, 90, 200],
    ]
)
WELLS = FLOWS / FLOWS.sum(axis=1, keepdims=True)
WELL_SETS = [[0, 1], [2, 3], [4, 5]]


def make_block_counts(seed, n_states, n_blocks=3, coupling=0.02):
    """Create dense counts without detailed balance, in metastable blocks of unequal size."""
    rng = np.random.default_rng(seed)
    blocks = (n_blocks * (np.arange(n_states) / n_states) ** 1.3).astype(int)
    return 100 * rng.random((n_states, n_states)) ** 2 * np.where(blocks[:, None] == blocks, 1, coupling)


def make_labelled_msm(matrix, reversible=True):
    """Fit an MSM on the labels 5, 15, 25, ..., at a lag of 4 frames of 50 ps."""
    counts = replace(convert_to_counts(matrix), states=10 * np.arange(len(matrix)) + 5, lag=4, dt=Duration(50, "ps"))
    return dm.fit_msm(counts, reversible)


def simulate_states(matrix, n_frames, n_runs, seed=0, dt=None, start=None):
    return dm.from_arrays(list(sample_chains(matrix, n_frames, n_runs, seed, start)), dt=dt)


def simulate_hidden_wells(n_frames=20_000, n_runs=10, flip_probability=0.1):
    """Simulate two wells with a timescale of 49.5 frames, and label noise that makes short lags non-Markovian."""
    rng = np.random.default_rng(0)
    wells = np.cumsum(rng.random((n_runs, n_frames)) < 0.01, axis=1)
    return dm.from_arrays(list((wells + (rng.random(wells.shape) < flip_probability)) % 2))


@dataclass(frozen=True, eq=False, repr=False)
class LowRankChain(Chain):
    operator: LowRankTransitions

    @property
    def transitions(self):
        return self.operator


def make_low_rank_model(seed, n_states, rank=4, n_transient=0):
    """Create a chain of low rank whose first `n_transient` states are never entered."""
    rng = np.random.default_rng(seed)
    is_in_block = np.arange(n_states)[:, None] % rank == np.arange(rank)
    memberships, emissions = (rng.random((n_states, rank)) * np.where(is_in_block, 1, 0.03) for _ in range(2))
    emissions[:n_transient] = 0
    memberships, emissions = memberships / memberships.sum(axis=1, keepdims=True), (emissions / emissions.sum(axis=0)).T
    stationary = np.linalg.matrix_power(emissions @ memberships, 4096)[0] @ emissions
    stationary /= stationary.sum()
    return LowRankChain(
        np.arange(n_states), stationary, 1, None, LowRankTransitions(memberships, emissions, stationary)
    )


def fill_gaps_in_loop(labels):
    filled = labels.copy()
    assigned_rows = [t for t, label in enumerate(labels) if label >= 0]
    for t in range(min(assigned_rows, default=0), max(assigned_rows, default=0)):
        if filled[t] < 0:
            filled[t] = filled[t - 1]
    return filled
