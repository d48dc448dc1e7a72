"""Sampled and central frames, compared with brute-force loops."""

import numpy as np
import pytest
from hypothesis import given
from scipy.stats import chisquare

import distmarkov as dm
from distmarkov.diagnostics import DistmarkovWarning
from distmarkov.errors import DistmarkovError
from distmarkov.structures import central_frames, sample_frames
from tests.strategies import chunking_options, seeds, trajectory_lengths

LABELS = np.array([-1, 3, 40, 10**9])
GROUPS = {"single": 3, "overlapping": [3, 10**9], "a set": {40}}


def make_ragged_states(lengths, seed):
    rng = np.random.default_rng(seed)
    return [LABELS, *(rng.choice(LABELS, n) for n in lengths)]


def list_member_frames(arrays, labels):
    labels = list(labels) if np.iterable(labels) else [labels]
    return [
        (trajectory, frame)
        for trajectory, array in enumerate(arrays)
        for frame, state in enumerate(array)
        if state in labels
    ]


@given(trajectory_lengths, seeds, chunking_options)
@pytest.mark.slow
def test_samples_are_distinct_members_for_any_chunking(lengths, seed, chunking):
    arrays = make_ragged_states(lengths, seed)
    states = dm.from_arrays(arrays)
    expected = sample_frames(states, GROUPS, 2, seed)
    with dm.configure(**chunking):
        actual = sample_frames(states, GROUPS, 2, seed)
    for name, labels in GROUPS.items():
        np.testing.assert_array_equal(actual[name], expected[name])
        sampled, members = set(map(tuple, actual[name].tolist())), list_member_frames(arrays, labels)
        assert sampled <= set(members)
        assert len(sampled) == len(actual[name]) == min(2, len(members))


def test_every_frame_of_a_group_is_equally_likely():
    labels = np.tile([0, 0, 0, 1, 2], 80)  # state 0 has three times the frames of state 1
    states, counts = dm.from_arrays(labels), np.zeros(400)
    for seed in range(300):
        counts[sample_frames(states, {"union": [0, 1]}, 8, seed)["union"][:, 1]] += 1
    assert not counts[labels == 2].any()
    assert chisquare(counts[labels < 2]).pvalue > 0.01


@given(trajectory_lengths, seeds, chunking_options)
@pytest.mark.slow
def test_central_frame_is_the_member_nearest_to_the_mean(lengths, seed, chunking):
    arrays = make_ragged_states(lengths, seed)
    rng = np.random.default_rng(seed)
    points = [rng.normal(size=(len(array), 3)).astype(np.float32) for array in arrays]
    with dm.configure(**chunking):
        actual = central_frames(dm.from_arrays(points), dm.from_arrays(arrays), GROUPS)
    for name, labels in GROUPS.items():
        members = list_member_frames(arrays, labels)
        member_points = np.array([points[trajectory][frame] for trajectory, frame in members], float)
        distances = np.linalg.norm(member_points - member_points.mean(axis=0), axis=1)
        assert actual[name].shape == (1, 2)
        assert distances[members.index(tuple(actual[name][0]))] == pytest.approx(distances.min())


def test_central_frame_tie_goes_to_the_first_frame():
    points, states = dm.from_arrays(np.array([9.0, 1, 1, 1, 1, 1])), dm.from_arrays(np.array([0, 1, 1, 1, 1, 1]))
    with dm.configure(block_frames=2, task_frames=2):
        assert central_frames(points, states, {"ties": 1})["ties"].tolist() == [[0, 1]]


def test_group_without_frames_warns_and_is_empty():
    states, points = dm.from_arrays(np.array([0, 0, 2])), dm.from_arrays(np.zeros(3))
    groups = {"unvisited": 1, "visited": 2, "empty": []}
    for select in (lambda: sample_frames(states, groups), lambda: central_frames(points, states, groups)):
        with pytest.warns(DistmarkovWarning, match="'unvisited', 'empty'"):
            assert [frames.shape for frames in select().values()] == [(0, 2), (1, 2), (0, 2)]


@pytest.mark.parametrize(
    ("array", "groups", "n_samples", "message"),
    [
        pytest.param(np.zeros(3, int), [0], 1, "map names to states", id="groups_not_a_mapping"),
        pytest.param(np.zeros(3, int), {"a": [0.5]}, 1, "integer label", id="float_label"),
        pytest.param(np.zeros(3, int), {"a": [[0], [1, 2]]}, 1, "integer label", id="ragged_labels"),
        pytest.param(np.zeros(3, int), {"a": 0}, 0, "n_samples", id="zero_samples"),
        pytest.param(np.zeros((3, 2), int), {"a": 0}, 1, "select_sites", id="two_columns"),
        pytest.param(np.zeros(3), {"a": 0}, 1, "ensemble of states", id="features"),
    ],
)
def test_sample_frames_rejects_invalid_argument(array, groups, n_samples, message):
    with pytest.raises(DistmarkovError, match=message):
        sample_frames(dm.from_arrays([array]), groups, n_samples)


def test_central_frames_rejects_ensembles_of_different_lengths():
    with pytest.raises(DistmarkovError, match="same files"):
        central_frames(dm.from_arrays(np.zeros(4)), dm.from_arrays(np.array([0, 0, 2])), {"a": 0})
