"""Sampled chains, compared with inverse-transform sampling and with the transition matrix."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import connected_components

import distmarkov as dm
from distmarkov.errors import TooLargeError
from distmarkov.systems.chains import count_steps_to_connect, sample_chain, sample_chains
from tests.strategies import seeds


@given(st.integers(1, 9), seeds)
def test_each_step_inverts_the_cumulative_distribution_of_its_row(n_states, seed):
    rng = np.random.default_rng(seed)
    matrix = (
        rng.random((n_states, n_states)) * (rng.random((n_states, n_states)) < 0.5)
        + np.eye(n_states)[rng.permutation(n_states)]
    )
    matrix /= matrix.sum(axis=1, keepdims=True)
    starts = rng.integers(n_states, size=3)
    trajectories = sample_chains(sparse.csr_array(matrix), 50, 3, seed, starts)
    draws = np.random.default_rng(seed).random((3, 50))
    np.testing.assert_array_equal(trajectories[:, 0], starts)
    np.testing.assert_array_equal(
        trajectories[:, 1:], (matrix.cumsum(axis=1)[trajectories[:, :-1]] <= draws[:, 1:, None]).sum(axis=2)
    )


def test_long_runs_continue_across_batches_of_draws():
    trajectories = sample_chains(np.roll(np.eye(7), 1, axis=1), 50_000, 3, start=[1, 5, 2])
    np.testing.assert_array_equal(trajectories, (np.array([[1], [5], [2]]) + np.arange(50_000)) % 7)


def test_rejects_frame_count_above_available_memory():
    with pytest.raises(TooLargeError):
        sample_chain([[1.0]], 10**15)


def test_every_system_is_exported():
    for name in dm.systems.__all__:
        assert getattr(dm.systems, name).__name__ == name


def test_default_start_follows_the_stationary_distribution():
    initial_states = sample_chains([[0.5, 0.5, 0], [0, 0.9, 0.1], [0, 0.3, 0.7]], 1, 20_000)[:, 0]
    assert initial_states.min() == 1
    assert np.mean(initial_states == 1) == pytest.approx(0.75, abs=0.01)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=25))
def test_steps_to_connect_match_strongly_connected_components(trajectory):
    def is_connected(n_steps):
        counts = np.zeros((4, 4))
        counts[trajectory[:n_steps], trajectory[1 : n_steps + 1]] = 1
        return connected_components(counts, connection="strong")[0] == 1

    assert count_steps_to_connect(np.array(trajectory), 4) == next(filter(is_connected, range(len(trajectory))), np.inf)


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (np.ones(3), {}, "square"),
        ([[1.5, -0.5], [0, 1]], {}, "Row 0"),
        ([[1, 0], [np.nan, 1]], {}, "Row 1"),
        (np.eye(2), {}, "Pass start"),
        (np.eye(2), {"start": 2}, "from 0 to 1"),
        (np.eye(2), {"start": 0, "seed": -1}, "seed"),
    ],
    ids=["not_square", "negative_entry", "nan_entry", "reducible_without_start", "start_out_of_range", "negative_seed"],
)
def test_sample_chain_rejects_invalid_argument(matrix, options, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        sample_chain(matrix, 5, **options)
