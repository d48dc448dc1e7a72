import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import distmarkov as dm
from distmarkov.markov import implied_timescales
from distmarkov.markov.counting.milestoning import apply_milestoning
from tests.markov.factories import fill_gaps_in_loop
from tests.strategies import chunking_options, seeds, trajectory_lengths


def make_recording_ensemble(labels):
    read_lengths = []

    def record_read(rows):
        read_lengths.append(len(rows))
        return rows

    return dm.from_arrays([np.array(labels)]).map(record_read, ["state"], np.int32), read_lengths


@given(trajectory_lengths, seeds, chunking_options, st.sampled_from([0, 0.02, 0.5, 0.97]), st.booleans())
def test_any_slice_matches_a_plain_loop(tmp_path_factory, lengths, seed, chunking, unassigned_fraction, use_store):
    rng = np.random.default_rng(seed)
    arrays = [np.where(rng.random((n, 3)) < unassigned_fraction, -1, rng.integers(5, size=(n, 3))) for n in lengths]
    expected = np.concatenate([np.apply_along_axis(fill_gaps_in_loop, 0, array) for array in arrays])
    with dm.configure(**chunking):
        states = dm.from_arrays(arrays, store=tmp_path_factory.mktemp("store") if use_store else None)
        filled = apply_milestoning(states)
    assert (filled is states) == np.array_equal(expected, np.concatenate(arrays))
    assert_array_equal(np.concatenate(list(filled)), expected)
    frames = filled.frames
    for _ in range(3):
        start, stop = sorted(rng.integers(len(expected) + 1, size=2).tolist())
        assert_array_equal(frames.read(start, stop), expected[start:stop])
        columns = rng.permutation(3)
        frames = pickle.loads(pickle.dumps(frames.slice_rows(start, stop).select_columns(columns)))
        expected = expected[start:stop, columns]
        assert_array_equal(frames.read(0, len(expected)), expected)


def test_read_in_a_long_gap_stays_within_one_block():
    states, read_lengths = make_recording_ensemble([4, *[-1] * 20_000, 5, *[-1] * 20_000])
    with dm.configure(block_frames=1000):
        filled = apply_milestoning(states)
    for row, expected in [(900, 4), (10_500, 4), (20_900, -1), (30_500, -1)]:
        read_lengths.clear()
        assert filled.frames.read(row, row + 1).item() == expected
        assert sum(read_lengths) <= 1002


@pytest.mark.parametrize("labels", [[0, 1, 1], [-1, 0, 1, -1], [0, -1, 1]])
def test_reads_once_and_not_again_for_its_own_result(labels):
    states, read_lengths = make_recording_ensemble(labels)
    filled = apply_milestoning(states)
    assert apply_milestoning(filled) is filled
    assert sum(read_lengths) == len(labels)


def test_counting_without_unassigned_frames_takes_one_pass():
    states, read_lengths = make_recording_ensemble([0, 1, 1, 0])
    dm.count_transitions(states, [1, 2])
    assert sum(read_lengths) == 4


@pytest.mark.parametrize("rule", ["milestone", "split"])
def test_implied_timescales_use_the_rule_of_the_model(rule):
    rng = np.random.default_rng(0)
    states = dm.from_arrays([np.where(rng.random(5000) < 0.3, -1, np.cumsum(rng.random(5000) < 0.05) % 2)])
    model = dm.fit_msm(dm.count_transitions(states, 2, rule))
    for options in ({"model": model}, {"unassigned": rule}):
        actual = implied_timescales(states, [2], n_samples=0, **options).timescales[0]
        assert actual == pytest.approx(model.timescales(1))


def test_slowest_timescale_is_recovered_with_an_unassigned_barrier():
    ratios = []
    for seed in range(9):
        scenario = dm.systems.make_scenario("unassigned_barrier", seed)
        model = dm.fit_msm(dm.count_transitions(dm.from_arrays(list(scenario.trajectories)), 20))
        ratios.append(model.timescales(1)[0] / scenario.timescales[0])
    assert np.median(ratios) == pytest.approx(1, abs=0.15)
