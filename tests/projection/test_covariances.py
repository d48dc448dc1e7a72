"""Time-lagged covariances, against direct sums over all pairs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import distmarkov as dm
from distmarkov.engine.passes import reduce_blocks
from distmarkov.projection.moments import create_moments_statistic
from tests.strategies import chunking_options, seeds, trajectory_lengths


def compute_direct_covariances(arrays, lag):
    x = np.vstack([array[: max(0, len(array) - lag)] for array in arrays]).astype(float)
    y = np.vstack([array[lag:] for array in arrays]).astype(float)
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    return x.T @ x / len(x), x.T @ y / len(x), y.T @ y / len(x)


def make_random_walks(lengths, seed, n_columns=3):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(n, n_columns)).cumsum(axis=0).astype(np.float32) + 1e4 for n in lengths]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no longer than the lag")
@given(trajectory_lengths, seeds, chunking_options, st.booleans(), st.data())
def test_any_chunking_matches_direct_sums(tmp_path_factory, lengths, seed, chunking, is_stored, data):
    arrays = make_random_walks(lengths, seed)
    lags = [1, *data.draw(st.lists(st.integers(1, max(lengths) - 1), max_size=3))]
    with dm.configure(**chunking):
        ens = dm.from_arrays(arrays, store=tmp_path_factory.mktemp("store") if is_stored else None)
        results = dm.covariances(ens, lags)
    for lag, cov in zip(lags, results, strict=True):
        assert cov.n_pairs == sum(max(0, n - lag) for n in lengths)
        assert_allclose([cov.c00, cov.c0t, cov.ctt], compute_direct_covariances(arrays, lag), atol=1e-9)


@given(trajectory_lengths, seeds, chunking_options)
def test_split_gives_off_diagonal_submatrix(lengths, seed, chunking):
    arrays = make_random_walks(lengths, seed, n_columns=5)
    with dm.configure(**chunking):
        (moments,) = reduce_blocks(dm.from_arrays(arrays), create_moments_statistic([1], 5, split=2))
    c00, c0t, ctt = compute_direct_covariances(arrays, 1)
    expected = [matrix[:2, 2:] * moments.n_pairs for matrix in (c00, c0t, ctt, c0t.T)]
    assert_allclose([moments.m00, moments.m0t, moments.mtt, moments.mt0], expected, atol=1e-7)


@pytest.mark.slow
@given(st.lists(st.integers(150, 400), min_size=1, max_size=3), st.lists(st.integers(1, 30), min_size=1), st.data())
def test_several_lags_match_direct_sums_at_any_block_size(lengths, lags, data):
    n_columns = data.draw(st.sampled_from([2, 7, 40, 300]))
    arrays, split = (
        make_random_walks(lengths, data.draw(seeds), n_columns),
        data.draw(st.none() | st.integers(1, n_columns - 1)),
    )
    with dm.configure(block_frames=data.draw(st.integers(4 * lags[0], 500))):
        results = reduce_blocks(dm.from_arrays(arrays), create_moments_statistic(lags[:3], n_columns, split))
    for lag, moments in zip(lags[:3], results, strict=True):
        c00, c0t, ctt = (matrix * moments.n_pairs for matrix in compute_direct_covariances(arrays, lag))
        pairs = [(moments.m00, c00), (moments.m0t, c0t), (moments.mtt, ctt)] + [(moments.mt0, c0t.T)] * bool(split)
        for actual, expected in pairs:
            assert_allclose(actual, expected[:split, split:], atol=1e-12 * c00.max())


def test_trajectories_no_longer_than_lag_are_skipped_and_counted():
    arrays = make_random_walks([500, 2, 0, 3, 700, 1], 0)
    with pytest.warns(dm.DistmarkovWarning, match="4 of 6 trajectories"):
        cov = dm.covariances(dm.from_arrays(arrays), 3)
    assert cov.n_skipped == 4
    assert_allclose([cov.c00, cov.c0t, cov.ctt], compute_direct_covariances(arrays, 3), atol=1e-9)


def test_merge_equals_single_pass_and_preserves_operands():
    arrays = make_random_walks([50, 70], 1)
    first, second = (dm.covariances(dm.from_arrays([array]), 2) for array in arrays)
    original = first.c0t.copy()
    assert_allclose(first.merge(second).c0t, compute_direct_covariances(arrays, 2)[1], atol=1e-9)
    assert np.array_equal(first.c0t, original)


@pytest.mark.parametrize(
    ("lag", "columns", "message"),
    [(3, [0, 1, 2], "other has lag=3.*expected lag=2"), (2, [0, 1], "other.columns must equal the 3 columns")],
    ids=["lag", "columns"],
)
def test_rejects_merge_of_incompatible_covariances(lag, columns, message):
    ens = dm.from_arrays(make_random_walks([50, 70], 1))
    with pytest.raises(dm.DistmarkovError, match=message):
        dm.covariances(ens, 2).merge(dm.covariances(ens.select_columns(columns), lag))


def test_rejects_pass_that_exceeds_memory_and_reports_required_size():
    ens = dm.from_arrays([np.zeros((10, 20_000), np.float32)])
    with (
        dm.configure(memory="2 GB"),
        pytest.raises(dm.DistmarkovError, match=r"needs 35.\d+ GiB.*fewer features"),
    ):
        dm.covariances(ens, 1)
