"""The file names, metadata and time stamps that simulation programs write."""

import struct
import subprocess
import sys

import netCDF4
import numpy as np
import pytest

import distmarkov as dm
from tests.sources.factories import (
    TRAJECTORY_SUFFIXES,
    get_codes,
    get_frame_ids,
    get_messages,
    list_range,
    make_coordinates,
    make_topology,
    plan_coordinates,
    write_trajectory,
)


@pytest.mark.parametrize("suffix", TRAJECTORY_SUFFIXES)
@pytest.mark.parametrize("name", ["prod.mdcrd", "prod.crd", "rem.nc.000", "prod", "prod.xtc", "prod.nc", "prod.h5"])
def test_detects_format_from_first_bytes(tmp_path, suffix, name):
    path = write_trajectory(tmp_path / f"a.{suffix}", range(3)).rename(tmp_path / name)
    assert get_frame_ids(plan_coordinates(path)) == [list_range(3)]


def test_detects_netcdf4_under_any_name(tmp_path):
    with netCDF4.Dataset(tmp_path / "prod.mdcrd", "w", format="NETCDF4") as file:
        for name, size in (("frame", None), ("atom", 12), ("spatial", 3)):
            file.createDimension(name, size)
        file.createVariable("coordinates", "f4", ("frame", "atom", "spatial"))[:] = 10 * make_coordinates(range(3))
    assert get_frame_ids(plan_coordinates(tmp_path / "prod.mdcrd")) == [list_range(3)]


def test_lists_amber_names_in_directory(tmp_path):
    for index, name in enumerate(["prod.mdcrd", "rem.nc.000", "rem.nc.001"]):
        write_trajectory(tmp_path / "a.nc", range(5 * index, 5 * index + 2)).rename(tmp_path / name)
    (tmp_path / "start.crd").write_text("title\n")
    assert get_frame_ids(plan_coordinates(tmp_path)) == [[0, 1], [5, 6], [10, 11]]


@pytest.mark.filterwarnings("ignore::distmarkov.diagnostics.InputWarning")
def test_keeps_missing_segment_whose_suffix_is_not_its_format(tmp_path):
    for index in range(2):
        path = write_trajectory(tmp_path / "md/a.nc", range(3 * index, 3 * index + 3))
        path = path.rename(tmp_path / f"md/prod{index}.mdcrd")
    arguments = tmp_path / "md", tmp_path / "store", make_topology(), "coordinates"
    dm.sync_store(*arguments, join="folders")
    path.unlink()
    assert get_frame_ids(dm.sync_store(*arguments, join="folders").ensemble) == [list_range(6)]


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("stems", [("traj_comp", "traj"), ("md", "md")])
def test_counts_xtc_and_trr_of_one_run_once(tmp_path, stems, is_listed):
    paths = []
    for part, start in (("", 0), (".part0002", 4)):
        paths += [write_trajectory(tmp_path / f"{stems[0]}{part}.xtc", range(start, start + 4))]
        paths += [write_trajectory(tmp_path / f"{stems[1]}{part}.trr", range(start, start + 4, 2))]
    ens = plan_coordinates(paths if is_listed else tmp_path)
    assert (get_frame_ids(ens), get_codes(ens)) == ([list_range(8)], ["duplicate_files"] * is_listed)


@pytest.mark.parametrize(("frame_ids", "expected"), [(range(4), ["duplicate_files"]), ([0, 7, 8, 9], [])])
def test_warns_of_run_converted_to_another_format(tmp_path, frame_ids, expected):
    paths = [write_trajectory(tmp_path / "md.xtc", range(4)), write_trajectory(tmp_path / "md.dcd", frame_ids)]
    assert get_codes(plan_coordinates(paths, dt="10 ps")) == expected


@pytest.mark.parametrize(
    ("name", "values", "evidence"),
    [
        ("temp0", [300, 330, 300], "temp0 varies from 300 to 330"),
        ("remd_indices", [1, 2, 1], "remd_indices"),
        ("remd_values", [7, 7, 7], "remd_values"),
        ("temp0", [300, 300, 300], None),
        ("temp0", [300, 300], None),
    ],
)
def test_warns_of_replica_exchange(tmp_path, name, values, evidence):
    with netCDF4.Dataset(write_trajectory(tmp_path / "a.nc", range(3)), "a") as file:
        file.createVariable(name, "f8", ("frame",))[: len(values)] = values
    ens = plan_coordinates(tmp_path / "a.nc")
    assert get_codes(ens) == (["biased_simulation"] if evidence else [])
    assert (evidence or "") in get_messages(ens)


@pytest.mark.integration
@pytest.mark.parametrize("is_swmr", [False, True])
def test_reads_hdf5_that_another_process_is_writing(tmp_path, is_swmr):
    pytest.importorskip("h5py")
    np.save(tmp_path / "xyz.npy", make_coordinates(range(4)))
    script = (
        f"import h5py, numpy; file = h5py.File('a.h5', 'w', libver={'latest' if is_swmr else None!r})\n"
        "file['coordinates'], file['time'] = numpy.load('xyz.npy'), [0.0, 10, 20]\n"
        f"{'file.swmr_mode = True' if is_swmr else 'file.flush()'}; print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        ens = plan_coordinates(tmp_path / "a.h5")
        assert (get_frame_ids(ens), str(ens.dt), get_codes(ens)) == ([list_range(3)], "10 ps", ["incomplete_file"])
        writer.communicate(b"\n")


@pytest.mark.parametrize(("step", "text"), [(1e6, "1 \N{MICRO SIGN}s"), (2e-5, "0.02 fs"), (1e4, None)])
def test_warns_of_implausible_timestamps_unless_dt_is_given(tmp_path, step, text):
    path = write_trajectory(tmp_path / "a.xtc", range(4), step * np.arange(4))
    messages = get_messages(plan_coordinates(path))
    assert (f"are {text} apart" in messages and "--dt" in messages) if text else not messages
    assert not get_codes(plan_coordinates(path, dt="1 ns"))


@pytest.mark.parametrize(
    ("files", "dt", "is_suspect"),
    [
        ([(5000, 2), (50000, 2)], None, True),
        ([(5000, 2), (50000, 2)], "10 ps", True),
        ([(5000, 2), (2500, 4)], None, False),
        (["xtc", (50000, 2)], None, True),
        (["xtc", (5000, 2)], None, False),
        (["xtc", "dcd"], None, True),
        (["xtc", "dcd"], "10 ps", False),
        (["dcd", "dcd"], None, False),
    ],
)
def test_warns_if_pooled_files_may_differ_in_interval(tmp_path, files, dt, is_suspect):
    for index, file in enumerate(files):
        path = tmp_path / f"run{index}.{'xtc' if file == 'xtc' else 'dcd'}"
        content = bytearray(write_trajectory(path, range(9 * index, 9 * index + 3)).read_bytes())
        if isinstance(file, tuple):
            steps_per_frame, step_fs = file
            struct.pack_into("<i", content, 16, steps_per_frame)
            struct.pack_into("<f", content, 44, step_fs / 48.88821)
            path.write_bytes(content)
    assert get_codes(plan_coordinates(tmp_path, dt=dt)) == ["suspect_time_stamps"] * is_suspect
