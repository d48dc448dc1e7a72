"""Rewritten source files never keep stale rows."""

import hashlib
import os

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import distmarkov as dm
from distmarkov.sources.assembly.checksums import compute_checksums, index_prefix_lengths
from tests.sources.factories import TRAJECTORY_SUFFIXES, make_coordinates, make_topology, write_trajectory


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 5000))
def test_prefix_checksum_is_independent_of_buffer_size(prefix_length, added_length, buffer_size):
    data = np.random.default_rng(0).bytes(prefix_length + added_length)
    (stored_checksum,) = compute_checksums([data[:prefix_length]], {})
    buffers = [data[start : start + buffer_size] for start in range(0, len(data), buffer_size)]
    prefix_checksum, full_checksum = compute_checksums(buffers, index_prefix_lengths([stored_checksum]))
    assert prefix_checksum == stored_checksum
    assert full_checksum.split()[1:] == [str(len(data)), hashlib.sha256(data).hexdigest()[:32]]


@pytest.mark.parametrize("suffix", TRAJECTORY_SUFFIXES)
@pytest.mark.slow
def test_detects_one_changed_value_in_large_file_that_grew(tmp_path, suffix):
    xyz = np.random.default_rng(0).uniform(1, 19, (2010 if suffix == "xtc" else 810, 2000, 3)).astype("f4")
    path, frame_count = tmp_path / f"a.{suffix}", len(xyz) - 10
    options = {"topology": make_topology(2000), "features": "coordinates"}
    for length, is_changed, expected in (
        (frame_count, 0, frame_count),
        (frame_count + 5, 0, 5),
        (len(xyz), 1, len(xyz)),
    ):
        xyz[12, 0, 0] += is_changed
        write_trajectory(path, range(length), xyz=xyz[:length])
        assert path.stat().st_size > 2**24 or suffix == "h5"
        result = dm.sync_store(path, tmp_path / "store", **options)
        assert result.frames_decoded == expected
    np.testing.assert_allclose(result.ensemble[0][:, 0], xyz[:, 0, 0], atol=6e-4)


@pytest.mark.parametrize("added_count", [0, 100])
def test_detects_rewrite_of_large_array_with_preserved_mtime(tmp_path, added_count):
    path, values = tmp_path / "a.npy", np.random.default_rng(0).standard_normal((1_500_000, 4), dtype="f4")
    np.save(path, values)
    dm.sync_store(path, tmp_path / "store")
    status, values[17_000] = path.stat(), 7
    np.save(path, expected := np.r_[values, values[:added_count]])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    np.testing.assert_array_equal(dm.sync_store(path, tmp_path / "store").ensemble[0], expected)


def test_detects_rewritten_zarr_chunk_with_preserved_mtime(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", data=np.arange(9), compressors=None)
    dm.sync_store(tmp_path / "a.zarr", tmp_path / "store")
    status = (chunk := tmp_path / "a.zarr/c/0").stat()
    array[4] = 0
    os.utime(chunk, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert dm.sync_store(tmp_path / "a.zarr", tmp_path / "store").ensemble[0].ravel().tolist()[3:6] == [3, 0, 5]


def test_detects_changed_box_in_container(tmp_path):
    arguments = (
        write_trajectory(tmp_path / "a.h5", range(4), xyz=make_coordinates(range(4))),
        tmp_path / "store",
        None,
        "coordinates",
    )
    dm.sync_store(*arguments)
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "r+") as file:
        file["cell_lengths"][2] = 30
    assert dm.sync_store(*arguments).ensemble[0][:, -1].tolist() == [20, 20, 30, 20]
