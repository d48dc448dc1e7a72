"""HDF5 input without h5py, which has no build for Python 3.15."""

import sys

import pytest

import distmarkov as dm
from tests.sources.factories import make_topology, write_trajectory


@pytest.fixture
def paths_without_h5py(tmp_path, monkeypatch):
    """Return an XTC file and an HDF5 file, and make h5py unimportable."""
    monkeypatch.setitem(sys.modules, "h5py", None)
    return [write_trajectory(tmp_path / name, range(5)) for name in ("first.xtc", "second.h5")]


@pytest.mark.parametrize("skip_bad", [False, True])
def test_hdf5_trajectory_names_the_missing_package_and_is_not_skipped(paths_without_h5py, tmp_path, skip_bad):
    with pytest.raises(dm.DistmarkovError, match=r"second\.h5 requires h5py.*pip install h5py.*Python 3\.14"):
        dm.ingest(paths_without_h5py, tmp_path / "store", make_topology(), "coordinates", skip_bad=skip_bad)


def test_hdf5_topology_names_the_missing_package(paths_without_h5py, tmp_path):
    with pytest.raises(dm.DistmarkovError, match=r"second\.h5 requires h5py.*pip install h5py"):
        dm.ingest(paths_without_h5py[0], tmp_path / "store", paths_without_h5py[1], "coordinates")


def test_other_formats_do_not_need_h5py(paths_without_h5py, tmp_path):
    assert [
        len(rows) for rows in dm.ingest(paths_without_h5py[0], tmp_path / "store", make_topology(), "coordinates")
    ] == [5]
