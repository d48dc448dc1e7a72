from collections import Counter

import numpy as np
import pytest
from deeptime.markov import TransitionCountEstimator
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import distmarkov as dm
from distmarkov.engine.folds import compute_fold_offsets
from distmarkov.markov.counting.counts import count_at_lags
from tests.markov.factories import fill_gaps_in_loop
from tests.strategies import chunking_options, seeds, trajectory_lengths


def count_pairs_in_loop(arrays, lag, fold_offsets):
    pair_counts, offset = Counter(), 0
    for trajectory in arrays:
        for t in range(len(trajectory) - lag):
            if min(trajectory[t : t + lag + 1]) >= 0:
                fold = np.searchsorted(fold_offsets, offset + t, side="right") - 1
                pair_counts[trajectory[t], trajectory[t + lag], fold] += 1
        offset += len(trajectory)
    return pair_counts


def collect_pair_counts(counts):
    pair_counts = Counter()
    for fold, weights in enumerate(np.eye(counts.n_folds, dtype=int)):
        matrix = counts.reweight_folds(weights).tocoo()
        for i, j, count in zip(matrix.row, matrix.col, matrix.data, strict=True):
            pair_counts[counts.states[i], counts.states[j], fold] = count
    return pair_counts


LABEL_SETS = [[0, 1], [1, 2, 5], list(range(40)), [3, 70_000], [0, 10**9, 2**31 - 1]]


@pytest.mark.filterwarnings("ignore:.*no longer than the lag")
@given(
    trajectory_lengths,
    seeds,
    chunking_options,
    st.sampled_from(LABEL_SETS),
    st.sampled_from([0, 0.03]),
    st.sampled_from(["milestone", "split"]),
    st.booleans(),
    st.data(),
)
def test_counts_match_a_plain_loop_for_any_chunking(
    tmp_path_factory, lengths, seed, chunking, labels, unassigned_fraction, rule, use_store, examples
):
    rng = np.random.default_rng(seed)
    arrays = [np.where(rng.random(length) < unassigned_fraction, -1, rng.choice(labels, length)) for length in lengths]
    arrays.append(rng.choice(labels, max(lengths)))
    lags = [1, *examples.draw(st.lists(st.integers(1, max(lengths) - 1), max_size=3))]
    with dm.configure(**chunking):
        ens = dm.from_arrays(arrays, store=tmp_path_factory.mktemp("store") if use_store else None)
        counts_by_lag = dm.count_transitions(ens, lags, rule)
    if rule == "milestone":
        arrays = [fill_gaps_in_loop(trajectory) for trajectory in arrays]
    frames = np.concatenate(arrays)
    for lag, counts in zip(lags, counts_by_lag, strict=True):
        assert counts.unassigned == rule
        assert collect_pair_counts(counts) == count_pairs_in_loop(arrays, lag, compute_fold_offsets(ens, lag))
        assert_array_equal(counts.matrix.toarray(), counts.reweight_folds(np.ones(counts.n_folds)).toarray())
        assert_array_equal([counts.states, counts.visits], np.unique(frames[frames >= 0], return_counts=True))


@pytest.mark.parametrize("n_states", [5, 300, 20_000])
def test_counts_match_deeptime(n_states):
    rng = np.random.default_rng(0)
    arrays = [rng.permutation(np.arange(length) % n_states) for length in (200_000, 30_000)]
    expected = TransitionCountEstimator(7, "sliding", sparse=True).fit(arrays).fetch_model().count_matrix
    assert (dm.count_transitions(dm.from_arrays(arrays), 7).matrix != expected).nnz == 0


def test_with_split_no_pair_spans_an_unassigned_frame():
    counts = dm.count_transitions(dm.from_arrays([np.array([0, 0, 0, -1, 1, 1, 1])]), 2, unassigned="split")
    assert counts.matrix.toarray().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("arrays", "lag", "message"),
    [
        pytest.param([np.zeros(5, int)], 5, "No trajectory is longer", id="lag_longer_than_every_trajectory"),
        pytest.param([np.array([-1, 0, -1])], 1, "at its ends", id="one_assigned_frame"),
        pytest.param([np.full(4, -1)], 1, "at its ends", id="all_frames_unassigned"),
        pytest.param([np.zeros((5, 2), int)], 1, "2 columns", id="two_columns"),
        pytest.param([np.zeros(5)], 1, "Expected an ensemble of states", id="features_instead_of_states"),
        pytest.param([np.zeros(5, int)], 0, "whole number of 1 or more", id="zero_lag"),
        pytest.param([np.zeros(5, int)], "1 ns", "Pass dt", id="physical_lag_without_dt"),
        pytest.param([np.zeros(5, int)], [], "empty", id="empty_lag_list"),
    ],
)
def test_rejects_invalid_states_or_lag(arrays, lag, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        dm.count_transitions(dm.from_arrays(arrays), lag)


@pytest.mark.parametrize(("rule", "message"), [("split", "meets a -1"), ("drop", "Unknown unassigned 'drop'")])
def test_rejects_unknown_rule_or_split_without_pairs(rule, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        dm.count_transitions(dm.from_arrays([np.array([0, -1, 0])]), 1, rule)


def test_counts_are_unchanged_when_memory_limit_forces_several_passes():
    ens, lags = dm.from_arrays([np.random.default_rng(0).integers(200, size=100_000)]), list(range(1, 9))
    with dm.configure(memory="100 MB"):
        actual = count_at_lags(ens, lags, 1, n_states=200)
    assert all((a.matrix != b.matrix).nnz == 0 for a, b in zip(actual, dm.count_transitions(ens, lags), strict=True))
