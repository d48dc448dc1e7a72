"""Box grids."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distmarkov as dm
from distmarkov.clustering import fit_grid
from distmarkov.errors import TooLargeError


def test_states_match_nonempty_bins_of_numpy_histogram():
    rows = np.random.default_rng(0).normal(size=(3000, 3)) * [1, 10, 100]
    ens = dm.from_arrays([rows[:1000], rows[1000:]], dt="1 ps")
    grid = fit_grid(ens, (7, 12, 5))
    states, (histogram, edges) = grid.assign(ens), np.histogramdd(rows, (7, 12, 5))
    np.testing.assert_array_equal(grid.boxes, np.argwhere(histogram))
    np.testing.assert_array_equal(np.bincount(np.concatenate(list(states))), histogram[histogram > 0])
    np.testing.assert_allclose(grid.centers[:, 1], ((edges[1][1:] + edges[1][:-1]) / 2)[grid.boxes[:, 1]])
    assert (states.dt, states.lengths.tolist()) == (ens.dt, [1000, 2000])


@pytest.mark.slow
@given(st.integers(1, 12), st.sampled_from([1, 3, 300, 2**31 - 1]), st.integers(1, 80), st.integers(1, 80))
def test_any_shape_and_chunking_give_distinct_visited_boxes(n_columns, n_boxes, block_frames, task_frames):
    rng = np.random.default_rng(n_columns)
    rows = rng.normal(size=(25, n_columns))[rng.integers(25, size=60)]
    ens = dm.from_arrays([rows])
    with dm.configure(block_frames=block_frames, task_frames=task_frames):
        grid = fit_grid(ens, n_boxes)
        states = grid.assign(ens)[0]
    indices = np.minimum(((rows - rows.min(axis=0)) / np.ptp(rows, axis=0) * n_boxes).astype(int), n_boxes - 1)
    boxes, expected = np.unique(indices, axis=0, return_inverse=True)
    np.testing.assert_array_equal(grid.boxes, boxes)
    np.testing.assert_array_equal(states, expected.ravel())


def test_frames_outside_visited_boxes_are_unassigned(tmp_path):
    fit_grid(dm.from_arrays([np.array([[0.0, 5], [0.5, 5], [10, 5]])]), 10).save(tmp_path / "grid.zarr")
    grid = dm.load(tmp_path / "grid.zarr")
    new_frames = dm.from_arrays([np.array([[0.9, 5], [5, 5], [9.1, 5], [10.1, 5], [-1e30, 5], [0.2, 6]])])
    grid.assign(new_frames, store=tmp_path / "states.zarr")
    assert dm.open_ensemble(tmp_path / "states.zarr")[0].tolist() == [0, -1, 1, -1, -1, -1]
    assert "visited: 2" in repr(grid)
    assert grid.to_xarray()["boxes"].dims == ("state", "column")


@pytest.fixture
def features():
    return dm.from_arrays([np.random.default_rng(0).random((50, 2))])


@pytest.mark.parametrize(
    ("n_boxes", "message"),
    [(0, "n_boxes is 0"), (2.5, "n_boxes is 2.5"), ([3], "each of 2 columns"), (2**31, "limit")],
    ids=["zero", "float", "wrong_length", "too_large"],
)
def test_rejects_invalid_n_boxes(features, n_boxes, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        fit_grid(features, n_boxes)


def test_assign_rejects_different_columns(features):
    with pytest.raises(dm.DistmarkovError, match="fitted to 2 features"):
        fit_grid(features, 3).assign(features.select_columns([0]))


def test_rejects_ensemble_of_states():
    with pytest.raises(dm.DistmarkovError, match="found states"):
        fit_grid(dm.from_arrays([np.arange(4)]), 3)


def test_rejects_too_many_visited_boxes(features, monkeypatch):
    monkeypatch.setattr("distmarkov.clustering.grid.MAX_BOX_ELEMENTS", 40)
    with dm.configure(block_frames=10), pytest.raises(TooLargeError, match="more than 20 boxes"):
        fit_grid(features, 1000)
