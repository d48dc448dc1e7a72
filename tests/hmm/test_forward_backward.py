"""The sharded expectation step and decoding equal a plain loop, wherever they run."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distmarkov as dm
from distmarkov.engine.capacity import Capacity
from distmarkov.engine.folds import compute_fold_offsets
from distmarkov.hmm import forward_backward
from distmarkov.hmm.decoding import decode_labels
from distmarkov.hmm.forward_backward import Parameters, ShardedLabels
from tests.hmm.factories import EMISSIONS, run_reference, sample_labels
from tests.strategies import chunking_options, seeds, trajectory_lengths


@pytest.mark.slow
@settings(max_examples=40, deadline=None)
@given(trajectory_lengths, st.integers(1, 7), chunking_options, st.integers(1, 40), seeds)
def test_expectations_and_decoding_equal_a_plain_loop(lengths, lag, options, task_frames, seed):
    rng = np.random.default_rng(seed)
    runs = [rng.integers(-1, 4, length) for length in lengths]
    for run in runs:
        run[: rng.integers(30)] = run[len(run) - rng.integers(30) :][: len(run) // 2] = -1
    parameters = Parameters(*(rng.dirichlet(np.ones(size), shape) for size, shape in [(3, 3), (4, 3), (3, None)]))
    log_likelihood, counts, posteriors = run_reference(runs, lag, *vars(parameters).values())
    states, posteriors = dm.from_arrays(runs), np.vstack(posteriors)
    with dm.configure(**options | {"task_frames": task_frames}):
        labels = ShardedLabels(states, np.arange(4), lag, np.array([0, sum(lengths) // 3, sum(lengths)]), 3)
        (actual,) = labels.compute_expectations([parameters], [None], by_fold=True)
        decoded = dm.compute(decode_labels(states, np.arange(4), lag, parameters))
    assert actual.log_likelihood == pytest.approx(log_likelihood)
    np.testing.assert_allclose(actual.transitions.sum(axis=0), counts, atol=1e-9)
    expected_emissions = posteriors.T @ (np.concatenate(runs)[:, None] == np.arange(4))
    np.testing.assert_allclose(actual.emissions.sum(axis=0), expected_emissions, atol=1e-9)
    expected_states = np.where(posteriors.any(axis=1), posteriors.argmax(axis=1), -1)
    np.testing.assert_array_equal(np.concatenate(list(decoded)), expected_states)


@pytest.mark.parametrize(("task_bytes", "is_read_again"), [(2**30, False), (1_000, True)])
def test_labels_are_read_again_only_if_they_exceed_the_memory_plan(monkeypatch, task_bytes, is_read_again):
    monkeypatch.setattr(forward_backward, "get_capacity", lambda: Capacity(1, task_bytes))
    runs, reads = sample_labels(500, 2), []
    states = dm.from_arrays(runs).map(lambda rows: reads.append(len(rows)) or rows, ["state"], np.int32)
    parameters = Parameters(np.array([[0.9, 0.1], [0.2, 0.8]]), np.full((2, 6), 1 / 6), np.full(2, 0.5))
    labels = ShardedLabels(states, np.arange(6), 1, compute_fold_offsets(states, 1), 2)
    reads.clear()
    (actual,) = labels.compute_expectations([parameters], [None])
    assert sum(reads) == 1_000 * is_read_again
    assert actual.log_likelihood == pytest.approx(-1_000 * np.log(6))


@pytest.mark.slow
@pytest.mark.integration
def test_cluster_gives_the_local_result(cluster, tmp_path):
    from distributed import Client

    states = dm.store_ensemble(dm.from_arrays(sample_labels(2_000, 2)), tmp_path / "states.zarr")
    expected = dm.fit_hmm(states, 2, 3)
    expected_states = list(expected.decode_states(states))
    with Client(cluster), dm.configure(task_frames=1_000):
        actual = dm.fit_hmm(states, 2, 3)
        decoded = actual.decode_states(states, tmp_path / "hidden.zarr")
    np.testing.assert_allclose(actual.counts.by_fold.toarray(), expected.counts.by_fold.toarray(), atol=1e-5)
    np.testing.assert_array_equal(list(decoded), expected_states)


@pytest.mark.parametrize("lag", [1, 3])
def test_long_shards_are_rescaled_and_joined_from_their_ends(lag):
    (run,) = sample_labels(8_002, 1)
    parameters = Parameters(0.02 + 0.94 * np.eye(3), EMISSIONS, np.full(3, 1 / 3))
    log_likelihood, counts, _ = run_reference([run], lag, *vars(parameters).values())
    with dm.configure(task_frames=2_500):
        labels = ShardedLabels(dm.from_arrays([run]), np.arange(6), lag, np.array([0, len(run)]), 3)
    (actual,) = labels.compute_expectations([parameters], [None])
    assert actual.log_likelihood == pytest.approx(log_likelihood, abs=1e-7)
    np.testing.assert_allclose(actual.transitions[0], counts, atol=1e-7)
