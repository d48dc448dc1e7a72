import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import distmarkov as dm
from distmarkov.ensemble.frames import MemoryFrames, concatenate_frames, take_ranges
from distmarkov.ensemble.origins import Origins

ROWS = np.arange(60.0).reshape(15, 4)


@pytest.fixture
def ens():
    return dm.from_arrays([ROWS[:10], ROWS[10:]], "1 ns", ["a", "b", "a", "<c>"], starts=["x", "y"])


@given(st.lists(st.tuples(st.integers(0, 14), st.integers(0, 15)), min_size=1, max_size=6), st.data())
def test_ranges_windows_and_columns_compose_like_indexing(ranges, data):
    starts, lengths = np.array([(start, min(length, 15 - start)) for start, length in ranges]).T
    frames = take_ranges(
        concatenate_frames([MemoryFrames(rows) for rows in np.split(ROWS, [4, 4, 9])]), starts, lengths
    )
    expected = np.vstack([ROWS[start : start + length] for start, length in zip(starts, lengths, strict=True)])
    window_start, window_stop = sorted(data.draw(st.tuples(*[st.integers(0, len(expected))] * 2)))
    window = pickle.loads(
        pickle.dumps(
            frames.select_columns(np.array([3, 0, 1]))
            .slice_rows(window_start, window_stop)
            .select_columns(np.array([0, 2]))
        )
    )
    assert_array_equal(window.read(0, window_stop - window_start), expected[window_start:window_stop, [3, 1]])


def test_selection_preserves_names_starts_columns_and_sites(ens):
    selection = ens.select_trajectories([1]).select_sites("a")
    assert_array_equal(selection[0], ROWS[10:, [0, 2]])
    assert (selection.names, selection.starts, selection.columns, selection.sites) == (
        ["1"],
        ["y"],
        ["0", "2"],
        ["a", "a"],
    )
    assert ens.locate_row(12) == (1, 2)


def test_source_of_returns_file_and_frame_after_storing_and_selecting(ens, tmp_path):
    origins = Origins(("p", "q"), np.array([0, 1, 0]), np.array([5, 1, 100]), np.array([4, 6, 5]), stride=2)
    stored = dm.store_ensemble(replace(ens, origins=origins), tmp_path / "store")
    assert [stored.source_of(0, 3), stored.source_of(0, 4), stored.source_of(-1, 2)] == [
        ("p", 11),
        ("q", 1),
        ("p", 104),
    ]
    assert stored.select_rows(np.array([2]), np.array([5])).source_of(0, 3) == ("q", 3)
    assert (stored.version, stored.select_sites("a").version) == (1, None)


def test_lazy_map_is_computed_in_row_order(ens):
    doubled = ens.map(lambda rows: 2 * rows[:, :2], ["u", "v"], np.float64).select_sites("v")
    with dm.configure(task_frames=4, block_frames=3):
        assert_array_equal(np.vstack(list(dm.compute(doubled))), 2 * ROWS[:, 1:2])


def test_html_repr_escapes_labels(ens):
    assert "&lt;c&gt;" in ens._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ens: ens[2], "from 0 to 1"),
        (lambda ens: ens[:1], "select_trajectories"),
        (lambda ens: ens.select_sites(["d"]), "no site 'd'"),
        (lambda ens: ens.select_sites([]), "sites is empty"),
        (lambda ens: ens.select_columns([4]), "from 0 to 3"),
        (lambda ens: ens.source_of(0, 0), "created from arrays"),
        (lambda ens: dm.covariances([ROWS], 1), "from_arrays"),
        (lambda ens: dm.open_ensemble("nowhere.zarr"), "no distmarkov store"),
        (lambda ens: dm.configure(memory="lots"), "amount of memory"),
    ],
    ids=[
        "trajectory_out_of_range",
        "slice_index",
        "unknown_site",
        "empty_sites",
        "column_out_of_range",
        "source_of_arrays",
        "list_instead_of_ensemble",
        "missing_store",
        "malformed_memory",
    ],
)
def test_invalid_argument_raises_error_with_remedy(ens, call, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        call(ens)
