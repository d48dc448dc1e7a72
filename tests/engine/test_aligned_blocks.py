"""Blocks that carry named arrays of other ensembles with the same frames."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import distmarkov as dm
from distmarkov.engine.blocks import PassRequirements
from distmarkov.engine.passes import Statistic, reduce_blocks
from tests.strategies import chunking_options, trajectory_lengths

LABEL_OFFSET = 2**24 + 1  # float32 cannot represent this label


def split_rows(rows, lengths):
    return np.split(rows, np.cumsum(lengths)[:-1])


def collect_blocks(ens, aligned, overlap=0):
    statistic = Statistic("test", lambda block: [block], list.__add__, PassRequirements(overlap=overlap))
    return reduce_blocks(ens, statistic, aligned=aligned)


@pytest.mark.slow
@given(trajectory_lengths, st.integers(0, 130), chunking_options)
def test_aligned_arrays_match_the_block_rows_for_any_chunking_and_overlap(tmp_path_factory, lengths, lag, chunking):
    rows = np.arange(sum(lengths))[:, None]
    with dm.configure(**chunking):
        features = dm.from_arrays(split_rows(rows.astype(np.float32), lengths))
        states = dm.from_arrays(split_rows(rows + LABEL_OFFSET, lengths), store=tmp_path_factory.mktemp("states"))
        weights = features.map(lambda values: values.astype(float) / [3, 7], ["a", "b"], np.float64)
        blocks = collect_blocks(features, {"states": states, "weights": weights}, lag)

    pairs = []
    for block in blocks:
        block_rows = rows[block.start : block.start + len(block.data)]
        assert_array_equal(block.data, block_rows.astype(np.float32), strict=True)
        assert_array_equal(block.aligned["states"], (block_rows + LABEL_OFFSET).astype(np.int32), strict=True)
        assert_array_equal(block.aligned["weights"], block_rows / [3, 7], strict=True)
        labels = block.aligned["states"][:, 0] - LABEL_OFFSET
        pairs += [(labels[row], labels[row + lag]) for row in block.compute_pair_rows(lag)]
    trajectories = split_rows(rows[:, 0], lengths)
    assert pairs == [(frames[t], frames[t + lag]) for frames in trajectories for t in range(len(frames) - lag)]


def test_aligned_arrays_are_read_only_and_contiguous():
    states = dm.from_arrays([np.arange(30).reshape(10, 3)]).select_columns([1])
    (block,) = collect_blocks(dm.from_arrays([np.zeros((10, 2))]), {"states": states})
    assert block.aligned["states"].flags.c_contiguous
    assert not block.aligned["states"].flags.writeable


def test_block_has_no_aligned_arrays_by_default():
    statistic = Statistic("test", lambda block: set(block.aligned), set.union)
    assert reduce_blocks(dm.from_arrays([np.zeros((10, 2))]), statistic) == set()


@pytest.mark.parametrize(
    "lengths",
    [[6, 5], [4, 6], [10], [6]],
    ids=["extra_frame", "same_total_other_boundaries", "concatenated", "missing_trajectory"],
)
def test_rejects_aligned_ensemble_with_other_trajectory_lengths(lengths):
    features = dm.from_arrays([np.zeros((6, 2)), np.zeros((4, 2))])
    states = dm.from_arrays([np.zeros(length, int) for length in lengths])
    with pytest.raises(dm.DistmarkovError, match=r"The labels have .* the features have 2 trajectories \(6, 4 frames"):
        collect_blocks(features, {"labels": states})
