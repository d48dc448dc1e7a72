"""Interpretation of arrays: masks, stacked trajectories, arrays of times, and large offsets."""

import dask.array as da
import numpy as np
import pytest

import distmarkov as dm

NOISE = np.random.default_rng(0).normal(size=(300, 2))


def test_reads_text_rows_as_trajectories_or_frames(tmp_path):
    padded = np.array([[2, 1, -1, 2, -1], [3, 4, 5, 6, 7], [8, -1, -1, -1, -1]])
    np.savetxt(path := tmp_path / "a.txt", padded, fmt="%d")
    ens = dm.ingest(path, tmp_path / "rows", rows="trajectories")
    assert [rows.tolist() for rows in ens] == [[2, 1, -1, 2], [3, 4, 5, 6, 7], [8]]
    assert dm.ingest(path, tmp_path / "frames", rows="frames")[0].tolist() == padded.tolist()
    with pytest.raises(dm.DistmarkovError, match="3 rows of 5 integers, which can be read in two ways"):
        dm.ingest(path, tmp_path / "ambiguous")


def test_rows_with_time_column_are_frames(tmp_path):
    (path := tmp_path / "a.csv").write_text("time,a,b,c\n0,1,1,0\n1,0,1,0\n")
    assert dm.ingest(path, tmp_path / "frames").lengths.tolist() == [2]
    with pytest.raises(dm.DistmarkovError, match="Leave out rows='trajectories'"):
        dm.ingest(path, tmp_path / "rows", rows="trajectories")


def test_decodes_table_with_same_kind_as_scan(tmp_path):
    (path := tmp_path / "a.csv").write_text("a, b\n-5,1\n2,0\n")
    assert dm.ingest(path, tmp_path / "store")[0].tolist() == [[-5, 1], [2, 0]]


@pytest.mark.parametrize("name", ["time", "t", "times", "frame", "time_ps"])
def test_rejects_array_of_times(tmp_path, name):
    np.savez(tmp_path / "a.npz", rmsd=NOISE[:, 0], **{name: np.arange(300.0)})
    with pytest.raises(dm.DistmarkovError, match=f"its array '{name}' holds times.*column_stack"):
        dm.ingest(tmp_path / "a.npz", tmp_path / "store")


@pytest.mark.parametrize(
    "wrap_array",
    [lambda array: array, lambda array: [array], da.from_array, lambda array: [array, da.zeros(2, dtype=array.dtype)]],
    ids=["array", "list", "dask", "mixed_list"],
)
def test_masked_states_are_unassigned_and_masked_features_are_rejected(wrap_array):
    states = np.ma.array([0, 1, 5, 0], np.uint8, mask=[0, 0, 1, 0])
    assert dm.from_arrays(wrap_array(states))[0].tolist() == [0, 1, -1, 0]
    assert dm.from_arrays(wrap_array(np.ma.array([0.5, 1], mask=False)))[0].ravel().tolist() == [0.5, 1]
    with pytest.raises(dm.DistmarkovError, match="Trajectory 0 has masked features"):
        dm.from_arrays(wrap_array(states.astype(float)))[0]


@pytest.fixture(params=["arrays", "npy", "txt"])
def store_values(request, tmp_path):
    def write_store(values):
        if request.param == "arrays":
            return dm.from_arrays([values], store=tmp_path / "store")
        path = tmp_path / f"a.{request.param}"
        (np.save if request.param == "npy" else np.savetxt)(path, values)
        return dm.ingest(path, tmp_path / "store")

    return write_store


@pytest.mark.parametrize("offset", [1e7, -1e8, 1e11])
def test_rejects_offset_that_float32_cannot_resolve(store_values, offset):
    with pytest.raises(dm.DistmarkovError, match=r"in feature 1, .*Subtract that offset"):
        store_values(NOISE + np.array([0, offset]))


def test_accepts_offsets_that_lose_no_variation(store_values):
    noise = NOISE[:, 0]
    values = np.c_[
        noise + 1e4,
        noise * 0 + 1e8 + 0.1,
        (noise + 1e8 + 0.1) - noise,
        0.1 + 1e-9 * noise,
        1e8 + 1e4 * noise,
        1e8 + 8 * (noise > 0),
    ]
    assert np.array_equal(store_values(values)[0], values.astype(np.float32))
