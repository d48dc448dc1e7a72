"""Sources, topologies and stores in an S3 bucket, on a local mock server."""

import shutil

import mdtraj
import numpy as np
import pytest
import zarr

import distmarkov as dm
from distmarkov.diagnostics import InputWarning
from distmarkov.sources.ingest import plan_ingest, sync_store
from distmarkov.sources.retrieve import read_structures
from distmarkov.storage.directory import StorageDirectory
from tests.clusters.conftest import bucket, configure_s3, s3_port
from tests.sources.factories import (
    get_frame_ids,
    list_range,
    make_coordinates,
    make_topology,
    plan_coordinates,
    write_trajectory,
)

__all__ = ["bucket", "configure_s3", "s3_port"]

pytestmark = pytest.mark.integration


def upload_directory(directory, url):
    for path in directory.rglob("*"):
        if path.is_file():
            StorageDirectory(url).write(str(path.relative_to(directory)), path.read_bytes())
    shutil.rmtree(directory)


@pytest.mark.slow
def test_syncs_remote_sources_and_topology_into_remote_store(bucket, tmp_path):
    local_directory = tmp_path / "local"
    for index, suffix in enumerate(["dcd", "h5", "nc", "trr", "xtc"]):
        write_trajectory(
            local_directory / f"runs/{index}/md.{suffix}", range(20 * index, 20 * index + 6), range(0, 60, 10)
        )
    mdtraj.Trajectory(make_coordinates([0]), make_topology()).save(local_directory / "top.pdb")
    expected = get_frame_ids(plan_coordinates(local_directory / "runs", stride=2))
    upload_directory(local_directory, bucket)
    arguments = f"{bucket}/runs", f"{bucket}/store", f"{bucket}/top.pdb", "coordinates"
    assert get_frame_ids(sync_store(*arguments, stride=2, dt="10 ps").ensemble) == expected
    assert not sync_store(*arguments, stride=2, dt="10 ps").changed

    write_trajectory(local_directory / "runs/4/md.xtc", range(80, 90), range(0, 100, 10))
    write_trajectory(local_directory / "runs/4/md.part0002.xtc", range(90, 94), range(100, 140, 10))
    upload_directory(local_directory, bucket)
    result = sync_store(*arguments, stride=2, dt="10 ps")
    assert (result.frames_decoded, get_frame_ids(result.ensemble)[-1]) == (4, list_range(80, 94, 2))
    assert (
        get_frame_ids(plan_coordinates(f"{bucket}/**/*.xtc"))
        == get_frame_ids(plan_coordinates(f"{bucket}/runs/[4-9]/*"))
        == [list_range(80, 94)]
    )
    assert get_frame_ids(plan_coordinates(f"{bucket}/runs/3/md.trr")) == [list_range(60, 66)]

    features = plan_ingest(f"{bucket}/store", features="distances").ensemble
    np.testing.assert_allclose(read_structures(features, [(4, 6)]).xyz, make_coordinates([92]), atol=6e-4)
    assert b"dummy-key" not in bytes(StorageDirectory(bucket).read("store/manifests/00000002.json"))
    for source, topology in ((f"{bucket}/none/*.xtc", make_topology()), (f"{bucket}/runs", f"{bucket}/none.pdb")):
        with pytest.raises(dm.DistmarkovError, match="none"):
            plan_ingest(source, topology)


def test_ingests_remote_arrays_and_tables(bucket, tmp_path):
    local_directory, states = tmp_path / "local", np.arange(9)
    zarr.create_array(local_directory / "a.zarr", data=states, chunks=(4,))
    np.save(local_directory / "a.npy", states)
    np.savez(local_directory / "a.npz", states)
    np.savetxt(local_directory / "a.dtraj", states, "%d")
    upload_directory(local_directory, bucket)
    ens = dm.ingest([f"{bucket}/a.{suffix}" for suffix in ("zarr", "npy", "npz", "dtraj")], tmp_path / "store")
    assert [rows.tolist() for rows in ens] == [states.tolist()] * 4


def test_keeps_frames_of_remote_zarr_that_lost_a_chunk(bucket, tmp_path):
    states = np.arange(1, 10)
    zarr.create_array(tmp_path / "local/a.zarr", data=states, chunks=(4,))
    upload_directory(tmp_path / "local", bucket)
    sync_store(f"{bucket}/a.zarr", tmp_path / "store")
    (StorageDirectory(bucket) / "a.zarr/c").remove()
    with pytest.warns(InputWarning, match="1 source file is missing"):
        assert sync_store(f"{bucket}/a.zarr", tmp_path / "store").ensemble[0].tolist() == states.tolist()
