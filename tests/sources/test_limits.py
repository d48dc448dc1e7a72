"""Extreme options, and file names that are not UTF-8."""

import os

import mdtraj
import numpy as np
import pytest
import zarr

import distmarkov as dm
from distmarkov.cli import main
from distmarkov.sources.retrieve import read_structures
from tests.sources.factories import (
    TRAJECTORY_SUFFIXES,
    get_frame_ids,
    list_range,
    make_coordinates,
    make_topology,
    write_trajectory,
)

LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(("name", "value"), [("stride", 10**20), ("discard", 10**20), ("discard", "1e305 s")])
def test_rejects_option_above_limit(tmp_path, capsys, name, value):
    np.save(path := tmp_path / "a.npy", np.arange(9))
    for sources in (path, [np.arange(9)]):
        with pytest.raises(dm.DistmarkovError, match=f"{name} is .*limit of 1,000,000,000"):
            dm.ingest(sources, tmp_path / "store", dt="1 ps", **{name: value})
    for command in ("ingest", "analyze"):
        assert main([command, str(path), "--out", str(tmp_path / command), "--dt", "1ps", f"--{name}", str(value)]) == 1
        assert "limit of 1,000,000,000" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("suffix", TRAJECTORY_SUFFIXES)
def test_accepts_stride_at_limit(tmp_path, suffix):
    path = write_trajectory(tmp_path / f"a.{suffix}", range(5))
    assert get_frame_ids(
        dm.ingest(path, tmp_path / "store", make_topology(), "coordinates", stride=10**9, discard=2)
    ) == [[2]]


@pytest.mark.parametrize("suffix", TRAJECTORY_SUFFIXES)
@pytest.mark.parametrize("topology_suffix", ["pdb", "gro", "h5"])
def test_ingests_trajectory_and_topology_with_non_utf8_names(tmp_path, suffix, topology_suffix):
    (runs := tmp_path / LATIN_1).mkdir()
    write_trajectory(tmp_path / f"a.{suffix}", range(5)).rename(runs / f"{LATIN_1}.{suffix}")
    mdtraj.Trajectory(make_coordinates([0]), make_topology()).save(path := tmp_path / f"top.{topology_suffix}")
    arguments = runs, tmp_path / "store", path.rename(path.with_stem(LATIN_1)), "distances"
    ens = dm.sync_store(*arguments).ensemble
    assert dm.open_ensemble(tmp_path / "store").names == [f"{LATIN_1}.{suffix}"]
    assert get_frame_ids([read_structures(ens, [(0, frame) for frame in range(5)]).xyz[:, 0]]) == [list_range(5)]
    assert not dm.sync_store(*arguments).changed


def test_ingests_arrays_and_tables_with_non_utf8_names(tmp_path):
    (runs := tmp_path / LATIN_1 / "tables").mkdir(parents=True)
    paths = [runs / f"{LATIN_1}.{suffix}" for suffix in ("npy", "npz", "dtraj")]
    for save, path in zip((np.save, np.savez, np.savetxt), paths, strict=True):
        save(path, np.arange(9))
    for index, sources in enumerate((paths, [runs / f"*.{suffix}" for suffix in ("npy", "npz", "dtraj")])):
        assert [rows.ravel().tolist() for rows in dm.ingest(sources, tmp_path / f"store{index}")] == [list_range(9)] * 3


def test_rejects_zarr_and_url_with_non_utf8_name(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(9))
    for source in ((tmp_path / "a.zarr").rename(tmp_path / f"{LATIN_1}.zarr"), f"s3://bucket/{LATIN_1}.npy"):
        with pytest.raises(dm.DistmarkovError, match=r"caf.*not UTF-8"):
            dm.ingest(source, tmp_path / "store")


def test_rejects_encrypted_npz_by_name(tmp_path):
    np.savez(path := tmp_path / "a.npz", np.arange(9))
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\x01\x02") + 8] |= 1  # the encryption flag in the central directory
    path.write_bytes(data)
    with pytest.raises(dm.DistmarkovError, match=r"a\.npz: its array 'arr_0' cannot be read"):
        dm.ingest(path, tmp_path / "store")
