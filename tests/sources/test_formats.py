"""The trajectory readers, compared with mdtraj and tested on damaged files."""

import struct

import mdtraj
import netCDF4
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mdtraj.formats import TRRTrajectoryFile, XTCTrajectoryFile

import distmarkov as dm
from distmarkov.diagnostics import InputWarning
from distmarkov.sources.discovery.files import FormatError
from distmarkov.sources.discovery.listing import list_files
from distmarkov.sources.ingest import plan_ingest
from distmarkov.sources.readers import gromacs, open_reader
from distmarkov.sources.readers.reader import ArrayOptions
from distmarkov.sources.retrieve import read_structures
from tests.sources.factories import (
    N_ATOMS,
    TRAJECTORY_SUFFIXES,
    get_frame_ids,
    get_messages,
    ingest_coordinates,
    list_range,
    make_coordinates,
    make_topology,
    plan_coordinates,
    truncate_file,
    write_trajectory,
)
from tests.strategies import seeds


def read_frames(path, frames=slice(None), atoms=None):
    (entry,) = list_files(path)
    reader = open_reader(entry.file, entry.format)
    segment = next(reader.scan(ArrayOptions())).segment
    return reader.read(segment, range(segment.n_frames)[frames], np.arange(segment.width) if atoms is None else atoms)


@pytest.mark.parametrize(
    "name",
    [
        "pentapeptide/job1-protein.xtc",
        "periodic/adk_oplsaa.xtc",
        "periodic/1am7_uncorrected.xtc",
        "three-chains/WT.pcca2.r_00000.prot.xtc",
        "formats/frame0.xtc",
    ],
)
def test_real_xtc_matches_mdtraj_bitwise(data_directory, name):
    with XTCTrajectoryFile(str(data_directory / name)) as file:
        xyz, _, _, boxes = file.read()
    actual_xyz, actual_boxes = read_frames(data_directory / name)
    assert np.array_equal(actual_xyz, xyz)
    assert np.array_equal(actual_boxes, boxes)
    atoms = np.array([0, 3, 4, 20])
    assert np.array_equal(read_frames(data_directory / name, slice(1, None, 3), atoms)[0], xyz[1::3, atoms])


@settings(max_examples=100)
@given(seeds, st.integers(1, 80), st.sampled_from([0.002, 0.1, 3, 300]), st.sampled_from([0, 5, 100, 4000, 30000]))
def test_random_xtc_matches_mdtraj_bitwise(tmp_path_factory, seed, n_atoms, bond_length, spread):
    rng = np.random.default_rng(seed)
    steps = rng.normal(size=(3, n_atoms, 3)) * np.where(
        rng.random((3, n_atoms, 1)) < 0.2, bond_length + spread, bond_length
    )
    steps[:, 1:2] = 0.01  # the writer reads past its table unless two atoms are near each other
    path = write_trajectory(
        tmp_path_factory.getbasetemp() / "any.xtc", range(3), xyz=steps.cumsum(axis=1).astype(np.float32)
    )
    with XTCTrajectoryFile(str(path)) as file:
        assert np.array_equal(read_frames(path)[0], file.read()[0])


def test_rejects_damaged_xtc_frames_without_crashing(data_directory, tmp_path):
    content, path = (data_directory / "periodic/1am7_corrected.xtc").read_bytes(), tmp_path / "damaged.xtc"
    frame = content[: 92 + -(-struct.unpack_from(">i", content, 88)[0] // 4) * 4]
    rng, rejected_count = np.random.default_rng(0), 0
    for trial in range(300):
        damaged = bytearray(frame)
        offset = rng.integers(60, 88) if trial % 3 == 0 else rng.integers(92, len(frame) - 200)
        damaged[offset : offset + 100] = rng.bytes(100)
        damaged[88:92] = frame[88:92]
        path.write_bytes(damaged)
        try:
            read_frames(path)
        except FormatError:
            rejected_count += 1
    assert rejected_count >= 290  # the format has no checksum, so noise can happen to be a valid frame


def test_reads_xtc_with_64_bit_byte_count(tmp_path):
    path = write_trajectory(tmp_path / "one.xtc", [7])
    frame = path.read_bytes()
    (tmp_path / "large.xtc").write_bytes(2 * (struct.pack(">i", 2023) + frame[4:88] + bytes(4) + frame[88:]))
    assert np.array_equal(read_frames(tmp_path / "large.xtc")[0], np.repeat(read_frames(path)[0], 2, axis=0))


def test_five_formats_give_equal_features_without_printing(data_directory, tmp_path, capfd):
    topology, features = data_directory / "formats/native.pdb", {}
    for suffix in TRAJECTORY_SUFFIXES:
        ens = dm.ingest(data_directory / f"formats/frame0.{suffix}", tmp_path / suffix, topology, "positions")
        assert str(ens.dt) == ("None" if suffix == "dcd" else "1 ps")
        features[suffix] = ens[0]
    assert capfd.readouterr() == ("", "")
    for suffix in TRAJECTORY_SUFFIXES:
        np.testing.assert_allclose(
            features[suffix], features["xtc"], atol=0.001 * 3**0.5
        )  # the files agree to 0.001 nm


@pytest.mark.parametrize("suffix", TRAJECTORY_SUFFIXES)
def test_coordinates_and_boxes_match_mdtraj(data_directory, suffix):
    path = str(data_directory / f"formats/frame0.{suffix}")
    expected = mdtraj.load(path, **({} if suffix == "h5" else {"top": data_directory / "formats/native.pdb"}))[3:400:7]
    xyz, boxes = read_frames(path, slice(3, 400, 7), np.array([2, 5, 6]))
    np.testing.assert_allclose(xyz, expected.xyz[:, [2, 5, 6]], atol=1e-6)
    np.testing.assert_allclose(boxes, expected.unitcell_vectors, atol=1e-5)


def test_only_hdf5_needs_no_topology(data_directory):
    assert plan_ingest(data_directory / "formats/frame0.h5").ensemble.n_columns == 4
    with pytest.raises(dm.DistmarkovError, match=r"frame0.xtc contains no topology. Pass one"):
        plan_ingest(data_directory / "formats/frame0.xtc")


def test_reads_charmm_triclinic_box(data_directory):
    files = data_directory / "periodic/tip125_tric_C36.dcd", data_directory / "periodic/tip125_tric_C36.psf"
    ens = plan_ingest(*files, "coordinates").ensemble
    structure = read_structures(ens, [(0, 0)])
    np.testing.assert_allclose(structure.unitcell_lengths[0], [3.544604, 3.506156, 3.41585], atol=2e-6)
    np.testing.assert_allclose(structure.unitcell_angles[0], [91.32802, 61.73521, 44.40703], atol=1e-4)
    # The atoms rotate with the box, so their fractional coordinates equal those in the file.
    xyz, box = ens[0][0, :-9].reshape(-1, 3), ens[0][0, -9:].reshape(3, 3)
    np.testing.assert_allclose(
        structure.xyz[0] @ np.linalg.inv(structure.unitcell_vectors[0]), xyz @ np.linalg.inv(box), atol=1e-5
    )


def write_dcd(path, xyz, marker, free_atoms=None, cell=None, version=24, title=b""):
    def pack_record(data):
        return np.array(len(data), marker).tobytes() + data + np.array(len(data), marker).tobytes()

    byte_order, n_atoms = marker[0], xyz.shape[1]
    control = np.zeros(20, byte_order + "i4")
    control[[0, 8, 10, 19]] = (
        999,
        0 if free_atoms is None else n_atoms - len(free_atoms),
        cell is not None,
        version * (cell is not None),
    )
    records = [
        b"CORD" + control.tobytes(),
        np.array(1, byte_order + "i4").tobytes() + title.ljust(80),
        np.array(n_atoms, byte_order + "i4").tobytes(),
    ]
    records += [] if free_atoms is None else [(free_atoms + 1).astype(byte_order + "i4").tobytes()]
    for index, frame in enumerate(xyz * 10):
        records += [] if cell is None else [np.array(cell, byte_order + "f8").tobytes()]
        records += [
            axis.astype(byte_order + "f4").tobytes()
            for axis in (frame if free_atoms is None or not index else frame[free_atoms]).T
        ]
    path.write_bytes(b"".join(map(pack_record, records)))
    return path


@pytest.mark.parametrize("marker", ["<i4", ">i4", "<i8", ">i8"])
@pytest.mark.parametrize("free_atoms", [None, np.array([0, 4, 5, 9])])
@pytest.mark.parametrize("cell", [None, [30, 60, 40, 90, 90, 50], [30, 0.5, 40, 0, 0, 50]])
def test_reads_dcd_dialect(tmp_path, marker, free_atoms, cell):
    xyz = make_coordinates(range(6))
    if free_atoms is not None:
        fixed_atoms = np.setdiff1d(np.arange(N_ATOMS), free_atoms)
        xyz[:, fixed_atoms] = xyz[0, fixed_atoms]
    path, atoms = write_dcd(tmp_path / "a.dcd", xyz, marker, free_atoms, cell), np.array([0, 1, 5])
    for frames in (slice(None), slice(1, None, 2)):
        actual_xyz, boxes = read_frames(path, frames, atoms)
        np.testing.assert_allclose(actual_xyz, xyz[frames][:, atoms], atol=1e-6)
        np.testing.assert_allclose(boxes[-1], [[3, 0, 0], [2, 12**0.5, 0], [0, 0, 5]] if cell else 0, atol=1e-6)
    if marker == "<i4":  # an independent check of write_dcd
        np.testing.assert_allclose(mdtraj.load(path, top=make_topology()).xyz, xyz, atol=1e-6)


TRICLINIC_BOX = np.array(mdtraj.utils.lengths_and_angles_to_box_vectors(5, 6, 7, 70, 80, 100))
COS_ALPHA, COS_BETA, COS_GAMMA = np.cos(np.radians([70, 80, 100]))


@pytest.mark.parametrize(
    ("version", "title", "cell", "expected"),
    [
        (21, b"Cpptraj", [50, 60, 70, 70, 80, 100], TRICLINIC_BOX),
        (21, b"Cpptraj", [50, 60, 70, 90, 90, 90], np.diag([5, 6, 7])),
        (35, b"Cpptraj", [50, COS_GAMMA, 60, COS_BETA, COS_ALPHA, 70], TRICLINIC_BOX),
        (35, b"Cpptraj", [50, 0, 60, 0, 0, 70], np.diag([5, 6, 7])),
        (35, b"Cpptraj", [50, -9, 60, 8, 7, 70], [[5, -0.9, 0.8], [-0.9, 6, 0.7], [0.8, 0.7, 7]]),
        (36, b"* CHARMM", [50, 0.5, 60, 0, 0, 70], [[5, 0.05, 0], [0.05, 6, 0], [0, 0, 7]]),
        (24, b"REMARKS", [50, 100, 60, 80, 70, 70], TRICLINIC_BOX),
    ],
    ids=["ucell", "ucell_rectangular", "namdcell", "rectangular", "shape", "charmm_nearly_rectangular", "degrees"],
)
def test_reads_dcd_cell_convention(tmp_path, version, title, cell, expected):
    path = write_dcd(tmp_path / "a.dcd", make_coordinates(range(2)), "<i4", None, cell, version, title)
    np.testing.assert_allclose(read_frames(path, slice(None), np.arange(2))[1][-1], expected, atol=1e-5)


def test_reads_dcd_whose_title_is_longer_than_its_markers(tmp_path):
    path = write_dcd(tmp_path / "a.dcd", make_coordinates(range(3)), "<i4")
    content = path.read_bytes()
    path.write_bytes(content[:92] + struct.pack("<ii240si", 164, 3, b" " * 240, 164) + content[184:])
    assert get_frame_ids(plan_coordinates(path)) == [list_range(3)]


def test_reads_double_precision_trr_with_velocity_only_frames(tmp_path):
    def pack_frame(time, xyz, has_velocities):
        sizes = [0, 0, 72, 0, 0, 0, 0, 0 if xyz is None else xyz.size * 8, N_ATOMS * 24 * has_velocities, 0]
        header = struct.pack(">iii12s13idd", 1993, 13, 12, b"GMX_trn_file", *sizes, N_ATOMS, int(time), 0, time, 0)
        values = [np.eye(3) * 9, *([] if xyz is None else [xyz]), np.full(3 * N_ATOMS * has_velocities, 7)]
        return header + b"".join(block.astype(">f8").tobytes() for block in values)

    path = tmp_path / "a.trr"
    path.write_bytes(
        b"".join(
            pack_frame(4 * index, xyz, index % 2) + pack_frame(4 * index + 2, None, 1)
            for index, xyz in enumerate(make_coordinates(range(5)))
        )
    )
    with TRRTrajectoryFile(str(path)) as file:
        np.testing.assert_allclose(file.read(1)[0], make_coordinates([0]))
    ens = plan_coordinates(path)
    assert (get_frame_ids(ens), str(ens.dt), get_messages(ens)) == ([list_range(5)], "4 ps", "")


@pytest.mark.parametrize("suffix", ["xtc", "trr", "dcd", "nc"])
@pytest.mark.parametrize("removed_bytes", [1, 30, 100])
def test_ignores_incomplete_last_frame_with_warning(tmp_path, suffix, removed_bytes):
    truncate_file(write_trajectory(tmp_path / f"a.{suffix}", range(9)), removed_bytes)
    with pytest.warns(InputWarning, match=rf"last frame is incomplete in .*a\.{suffix}"):
        assert get_frame_ids(ingest_coordinates(tmp_path / f"a.{suffix}", tmp_path / "store")) == [list_range(8)]


def test_accepts_trailing_zeros_and_rejects_interior_zeros(tmp_path):
    path = write_trajectory(tmp_path / "a.xtc", range(4))
    content = path.read_bytes()
    path.write_bytes(content + bytes(5000))
    assert get_frame_ids(plan_coordinates(path)) == [list_range(4)]
    assert "incomplete" in get_messages(plan_coordinates(path))
    for zero_count in (400, 5 * 2**20):
        path.write_bytes(content + bytes(zero_count) + content)
        with pytest.raises(dm.DistmarkovError, match=r"a.xtc: frame 4 .* is damaged"):
            plan_coordinates(path)


@pytest.mark.parametrize("suffix", ["trr", "dcd"])
def test_ignores_empty_file_and_rejects_file_with_lost_bytes(tmp_path, suffix):
    path = write_trajectory(tmp_path / f"a.{suffix}", range(9))
    (tmp_path / f"b.{suffix}").touch()
    assert get_frame_ids(plan_coordinates(tmp_path)) == [list_range(9)]
    path.write_bytes(path.read_bytes()[:1000] + path.read_bytes()[1020:])
    with pytest.raises(dm.DistmarkovError, match=rf"a.{suffix}: frame \d.* is damaged"):
        plan_coordinates(tmp_path)


def test_ignores_unwritten_last_netcdf_frame(tmp_path):
    with netCDF4.Dataset(write_trajectory(tmp_path / "a.nc", range(5)), "a") as file:
        file["time"][5] = 50
    assert get_frame_ids(plan_coordinates(tmp_path / "a.nc")) == [list_range(5)]


def test_reads_netcdf4_in_nanometers_without_time_or_box(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        dimensions = [
            file.createDimension(*dimension) for dimension in (("frame", None), ("atom", N_ATOMS), ("spatial", 3))
        ]
        file.createVariable("coordinates", "f4", dimensions)[:] = make_coordinates(range(4))
        file["coordinates"].units = "nanometers"
    ens = plan_coordinates(tmp_path / "a.nc")
    assert (get_frame_ids(ens), ens.dt) == ([list_range(4)], None)
    assert read_structures(ens, [(0, 1)]).unitcell_lengths is None
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file["coordinates"].units = "bohr"
    with pytest.raises(dm.DistmarkovError, match="unit 'bohr'"):
        plan_coordinates(tmp_path / "a.nc")


@pytest.mark.parametrize("suffix", ["xtc", "trr"])
@pytest.mark.parametrize("large_frame_bytes", [2**17, 8], ids=["small_frames", "large_frames"])
def test_seeks_to_strided_frames_in_long_file(tmp_path, monkeypatch, suffix, large_frame_bytes):
    for name, value in (("_LARGE_FRAME_BYTES", large_frame_bytes), ("_BATCH_BYTES", 700), ("_SEEK_POINT_BYTES", 3000)):
        monkeypatch.setattr(gromacs, name, value)
    path = write_trajectory(tmp_path / f"a.{suffix}", range(200))
    for stride, block_frames in ((1, 200), (1, 7), (3, 5), (41, 2)):
        with dm.configure(block_frames=block_frames, task_frames=60):
            assert get_frame_ids(dm.compute(plan_coordinates(path, stride=stride, discard=5))) == [
                list_range(5, 200, stride)
            ]


@pytest.mark.parametrize("suffix", [*TRAJECTORY_SUFFIXES, "npy", "npz"])
@settings(max_examples=25)
@given(seed=seeds)
def test_corrupt_file_is_read_or_named_in_error(tmp_path_factory, suffix, seed):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("corrupt") / f"a.{suffix}"
    is_array = suffix in ("npy", "npz")
    if is_array:
        (np.save if suffix == "npy" else np.savez)(path, rng.random((9, 2)))
    else:
        write_trajectory(path, range(5))
    data = bytearray(path.read_bytes())
    if suffix in ("nc", "h5") or seed % 2:  # the C libraries are tested only with truncation
        data = data[: rng.integers(len(data))]
    else:
        offset = rng.integers(min(len(data), 400) - 4)
        data[offset : offset + 4] = rng.bytes(4)
    path.write_bytes(data)
    try:
        outcome = dm.compute(plan_ingest(path).ensemble if is_array else plan_coordinates(path))
    except dm.DistmarkovError as error:
        outcome = str(error)
    assert str(path) in outcome if isinstance(outcome, str) else all(np.isfinite(rows).all() for rows in outcome)


def test_hdf5_attributes_are_never_unpickled(tmp_path):
    h5py = pytest.importorskip("h5py")
    path, marker_path = write_trajectory(tmp_path / "run.h5", range(4)), tmp_path / "unpickled"
    with h5py.File(path, "a") as file:
        for node in (file, file["coordinates"], file["topology"]):
            node.attrs["note"] = np.bytes_(f"cos\nmkdir\n(V{marker_path}\ntR.")
    assert plan_ingest(path).ensemble[0].shape[0] == 4
    assert not marker_path.exists()
    mdtraj.load(path)
    assert marker_path.exists()
