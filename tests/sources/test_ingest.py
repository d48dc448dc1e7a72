"""Ingest of trajectory files: time steps, bad files, options, parallel execution and structure retrieval."""

import pickle
import re
import subprocess
import sys

import mdtraj
import numpy as np
import pytest
from distributed import Client
from hypothesis import given, settings

import distmarkov as dm
from distmarkov.diagnostics import InputWarning
from distmarkov.sources import readers
from distmarkov.sources.ingest import plan_ingest, sync_store
from distmarkov.sources.retrieve import load_reference_structure, read_structures
from tests.sources.factories import (
    TRAJECTORY_SUFFIXES,
    get_codes,
    get_frame_ids,
    get_messages,
    ingest_coordinates,
    list_range,
    make_coordinates,
    make_topology,
    plan_coordinates,
    write_trajectory,
)
from tests.strategies import chunking_options


@pytest.fixture(scope="module")
def pentapeptide_paths(data_directory):
    return data_directory / "pentapeptide/*.xtc", data_directory / "pentapeptide/init-ww-penta.pdb"


def test_pentapeptide_reproduces_published_eigenvalues(pentapeptide_paths, tmp_path):
    ens = dm.ingest(pentapeptide_paths[0], tmp_path / "store", pentapeptide_paths[1])
    assert (ens.lengths.tolist(), str(ens.dt), ens.names[:2]) == (
        [5001] * 12,
        "100 ps",
        ["job1-protein.xtc", "job2-protein.xtc"],
    )
    np.testing.assert_allclose(
        dm.fit_tica(ens, "0.5 ns").eigenvalues[:4], [0.83074233, 0.80489714, 0.78696931, 0.65657135], atol=1e-5
    )


@pytest.mark.parametrize("features", ["backbone_torsions", "distances", "positions"])
def test_lysozyme_split_by_box_matches_corrected_trajectory(data_directory, features):
    broken, corrected = (
        plan_ingest(
            data_directory / f"periodic/1am7_{name}.xtc",
            data_directory / "periodic/1am7_protein.pdb",
            features,
            stride=10,
        ).ensemble[0]
        for name in ("uncorrected", "corrected")
    )
    np.testing.assert_allclose(broken, corrected, atol=0.005)


def test_memory_of_solvated_system_depends_on_selected_atoms(data_directory, tmp_path):
    files = (
        data_directory / "formats/alanine-dipeptide-explicit.dcd",
        data_directory / "formats/alanine-dipeptide-explicit.prmtop",
    )
    ens = plan_ingest(*files).ensemble
    assert ens.frames.cost.frame_bytes < 12 * 2269 / 10
    assert "22 of 2,269 atoms" in get_messages(ens, "notes")
    solvated = mdtraj.load(files[0], top=files[1])
    np.testing.assert_allclose(ens[0][:, 0], np.cos(mdtraj.compute_phi(solvated)[1][:, 0]), atol=1e-4)
    solvated.atom_slice(range(22)).save(tmp_path / "protein.xtc")  # as GROMACS writes a group
    np.testing.assert_allclose(plan_ingest(tmp_path / "protein.xtc", files[1]).ensemble[0], ens[0], atol=0.03)


@pytest.mark.parametrize(
    ("name", "times"),
    [("a.dcd", None), ("a.xtc", [0] * 9), ("a.xtc", [np.nan] * 9)],
    ids=["dcd", "constant_times", "nan_times"],
)
def test_dt_is_none_without_usable_timestamps(tmp_path, name, times):
    ens = plan_coordinates(write_trajectory(tmp_path / name, range(9), times))
    assert (ens.dt, ens.lag_frames(2), get_frame_ids(ens)) == (None, [2], [list_range(9)])
    with pytest.raises(dm.DistmarkovError, match="Pass dt"):
        ens.lag_frames("5 ns")
    with pytest.raises(dm.DistmarkovError, match="Pass dt"):
        plan_coordinates(tmp_path / name, discard="1 ns")
    assert plan_coordinates([tmp_path / name, write_trajectory(tmp_path / "stamped.xtc", range(5))]).dt is None


def test_explicit_dt_overrides_timestamps_that_count_frames(tmp_path):
    path = write_trajectory(tmp_path / "a.xtc", range(9), range(9))
    ens = ingest_coordinates(path, tmp_path / "explicit", dt="200 ps")
    assert str(ens.dt) == "200 ps"
    assert "dt is 200 ps, as given; the time stamps say 1 ps." in ens.recipe["notes"]
    with pytest.warns(InputWarning, match="equal the frame numbers"):
        assert str(ingest_coordinates(path, tmp_path / "flagged").dt) == "1 ps"


def test_rejects_files_with_different_time_steps(tmp_path):
    write_trajectory(tmp_path / "a.xtc", range(9))
    write_trajectory(tmp_path / "b.xtc", range(5), range(0, 100, 20))
    with pytest.raises(dm.DistmarkovError, match=r"a.xtc has 10 ps, .*b.xtc has 20 ps"):
        plan_coordinates(tmp_path, skip_bad=True)
    assert "stamps differ" in get_messages(ens := plan_coordinates(tmp_path, dt="10 ps"))
    assert get_codes(ens) == ["suspect_time_stamps"]


@pytest.mark.parametrize(
    "times",
    [[*range(0, 300, 10), *range(300, 500, 20)], np.random.default_rng(0).random(40)],
    ids=["step_change", "random_times"],
)
def test_irregular_timestamps_require_dt(tmp_path, times):
    path = write_trajectory(tmp_path / "a.xtc", range(40), times)
    with pytest.raises(dm.DistmarkovError, match=r"a.xtc: its .* give dt"):
        plan_coordinates(path)
    assert get_frame_ids(ens := plan_coordinates(path, dt="5 ps")) == [list_range(40)]
    assert get_codes(ens) == ["suspect_time_stamps"]


def test_stride_preserves_physical_times(tmp_path):
    write_trajectory(tmp_path / "md.xtc", range(31))
    write_trajectory(tmp_path / "md.part0002.xtc", range(30, 70))
    write_trajectory(tmp_path / "short.xtc", range(4))
    ens = plan_coordinates(tmp_path, stride=4, discard="45 ps")
    assert (get_frame_ids(ens), str(ens.dt), ens.lag_frames("0.2 ns")) == ([list_range(5, 70, 4)], "40 ps", [5])
    assert "no frames left after discarding: short.xtc" in get_messages(ens)
    assert plan_coordinates(tmp_path, stride=4, dt="1 ns").lag_frames("8 ns") == [2]
    with pytest.raises(dm.DistmarkovError, match="no multiple"):
        ens.lag_frames("50 ps")
    with pytest.raises(dm.DistmarkovError, match="leaves none"):
        plan_coordinates(tmp_path, discard=70)


def test_selection_error_is_not_attributed_to_a_trajectory(tmp_path):
    with pytest.raises(dm.DistmarkovError, match="resSeq 99") as error_info:
        plan_coordinates(write_trajectory(tmp_path / "a.xtc", range(3)), selection="resSeq 99")
    assert "a.xtc" not in str(error_info.value)


def test_topology_selects_matching_atom_count_over_most_common_count(tmp_path):
    write_trajectory(tmp_path / "c.xtc", range(4))
    for name in "ab":
        write_trajectory(tmp_path / f"{name}.xtc", range(3), xyz=make_coordinates(range(3), 15))
    assert get_frame_ids(plan_coordinates(tmp_path, skip_bad=True)) == [list_range(4)]


def test_atom_count_error_names_both_counts(tmp_path):
    with pytest.raises(dm.DistmarkovError, match=r"a.xtc: .* 15 atoms, but the topology has 12"):
        plan_coordinates(write_trajectory(tmp_path / "a.xtc", range(3), xyz=make_coordinates(range(3), 15)))


@pytest.mark.parametrize(
    ("value", "description"),
    [(np.nan, "NaN"), (0, "all zero"), (3e8, "as large as 3e+08 nm"), (np.inf, "as large as inf")],
)
def test_invalid_coordinates_error_names_file_and_frame(tmp_path, value, description):
    xyz = make_coordinates(range(9))
    xyz[6, : None if value == 0 else 1] = value
    with pytest.raises(dm.DistmarkovError, match=re.escape(f"bad.trr: frame 6 has coordinates that are {description}")):
        ingest_coordinates(write_trajectory(tmp_path / "bad.trr", range(9), xyz=xyz), tmp_path / "store", stride=2)
    # The failed ingest does not block a retry.
    ingest_coordinates(write_trajectory(tmp_path / "bad.trr", range(9)), tmp_path / "store")


@pytest.mark.parametrize("suffix", ["xtc", "dcd", "nc", "h5"])
@pytest.mark.parametrize("value", [np.nan, 0, 1e6])
def test_every_format_reports_invalid_frame(tmp_path, suffix, value):
    xyz = make_coordinates(range(9))
    xyz[6, : None if value == 0 else 1] = value
    with pytest.raises(dm.DistmarkovError, match=rf"bad.{suffix}: frame 6 "):
        ingest_coordinates(write_trajectory(tmp_path / f"bad.{suffix}", range(9), xyz=xyz), tmp_path / "store")


def test_broken_molecule_error_names_file_and_frame(pentapeptide_paths, data_directory, tmp_path):
    structure = mdtraj.load_frame(data_directory / "pentapeptide/job1-protein.xtc", 0, top=pentapeptide_paths[1])
    xyz = np.repeat(structure.xyz, 5, axis=0)
    xyz[3, 40:] += 5
    write_trajectory(tmp_path / "broken.xtc", range(5), xyz=xyz)
    with pytest.raises(dm.DistmarkovError, match=r"broken.xtc: in frame 3, "):
        dm.ingest(tmp_path / "broken.xtc", tmp_path / "store", pentapeptide_paths[1])


def test_bad_files_are_listed_in_one_error_or_skipped(tmp_path):
    run_directory = tmp_path / "runs"
    write_trajectory(run_directory / "good.xtc", range(4))
    write_trajectory(run_directory / "other.xtc", range(3), xyz=make_coordinates(range(3), 15))
    (run_directory / "broken_link.xtc").symlink_to(tmp_path / "nowhere")
    for suffix in TRAJECTORY_SUFFIXES:
        (run_directory / f"{suffix}.{suffix}").write_bytes(b"<html>not found</html>" * 20)
    with pytest.raises(dm.DistmarkovError, match="7 source files cannot be used") as error_info:
        ingest_coordinates(run_directory, tmp_path / "store")
    with pytest.warns(InputWarning, match="Bad files were skipped"):
        ens = ingest_coordinates(run_directory, tmp_path / "store", skip_bad=True)
    skipped = dict(dm.open_ensemble(tmp_path / "store").recipe["skipped"])
    assert (get_frame_ids(ens), len(skipped)) == ([list_range(4)], 7)
    assert all(f"{path}: {reason}" in str(error_info.value) for path, reason in skipped.items())
    (diagnostic,) = dm.open_ensemble(tmp_path / "store").provenance.diagnostics
    assert (diagnostic.code, diagnostic.values) == ("skipped_files", {"count": 7, "items": list(skipped)})
    assert diagnostic.remedy
    with pytest.raises(dm.DistmarkovError, match="No usable file is left"):
        plan_coordinates(run_directory / "nc.nc", skip_bad=True)


def corrupt_xtc_frame(path, frame):
    """Fill a frame's bits with ones, which makes the C decoder write past its buffer."""
    with mdtraj.formats.XTCTrajectoryFile(str(path)) as file:
        start, stop = file.offsets[frame] + 92, file.offsets[frame + 1]
    data = bytearray(path.read_bytes())
    data[start:stop] = b"\xff" * (stop - start)
    path.write_bytes(data)


def test_skipping_corrupt_xtc_splits_trajectory(tmp_path):
    for index in range(1, 6):
        write_trajectory(tmp_path / f"runs/md.part{index:04d}.xtc", range(5 * index, 5 * index + 5), range(0, 50, 10))
    corrupt_xtc_frame(tmp_path / "runs/md.part0002.xtc", 2)
    corrupt_xtc_frame(tmp_path / "runs/md.part0005.xtc", 3)
    with pytest.raises(dm.DistmarkovError, match=r"part000(2.xtc: frame 2|5.xtc: frame 3) is damaged"):
        ingest_coordinates(tmp_path / "runs", tmp_path / "store")
    with pytest.warns(dm.DistmarkovWarning):
        ens = ingest_coordinates(tmp_path / "runs", tmp_path / "store", skip_bad=True)
    assert (get_frame_ids(ens), len(ens.recipe["skipped"])) == ([list_range(5, 10), list_range(15, 25)], 2)


def test_skipped_first_file_is_not_the_reference(tmp_path):
    write_trajectory(tmp_path / "a.dcd", range(3), xyz=np.zeros((3, 12, 3), np.float32))
    write_trajectory(tmp_path / "b.dcd", range(5, 8))
    np.testing.assert_allclose(
        load_reference_structure(plan_coordinates(tmp_path, skip_bad=True)).xyz, make_coordinates([5]), atol=1e-6
    )


@pytest.mark.parametrize("suffix", TRAJECTORY_SUFFIXES)
def test_lengths_are_fixed_at_planning(tmp_path, suffix):
    path = write_trajectory(tmp_path / f"a.{suffix}", range(6))
    ens = plan_coordinates(path)
    write_trajectory(path, range(20))
    assert get_frame_ids(dm.compute(ens)) == [list_range(6)]
    write_trajectory(path, range(3))
    with pytest.raises(dm.DistmarkovError, match=rf"a.{suffix}: .*planned"):
        dm.compute(ens)


def test_never_overwrites_store_or_writes_beside_sources(tmp_path):
    paths = {
        write_trajectory(tmp_path / f"runs/{suffix}.{suffix}", range(4 + index))
        for index, suffix in enumerate(TRAJECTORY_SUFFIXES)
    }
    contents = {path: path.read_bytes() for path in paths}
    ingest_coordinates(tmp_path / "runs", tmp_path / "store", dt="10 ps")
    assert {path: path.read_bytes() for path in (tmp_path / "runs").iterdir()} == contents
    with pytest.raises(dm.DistmarkovError, match="already holds a store"):
        ingest_coordinates(tmp_path / "runs", tmp_path / "store")
    with pytest.raises(dm.DistmarkovError, match="not a distmarkov store"):
        ingest_coordinates(tmp_path / "runs", tmp_path / "runs")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 0}, "stride is 0"),
        ({"discard": -1}, "discard is -1"),
        ({"dt": 5}, "is not a time"),
        ({"strides": 2}, "Did you mean 'stride'"),
        ({"kind": "states"}, "holds coordinates"),
        ({"join": "folder"}, "Did you mean 'folders'"),
    ],
    ids=["zero_stride", "negative_discard", "unitless_dt", "unknown_name", "wrong_kind", "unknown_join"],
)
def test_rejects_invalid_option(tmp_path, options, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        plan_coordinates(write_trajectory(tmp_path / "a.xtc", range(3)), **options)


@settings(max_examples=10)
@given(chunking_options)
def test_store_is_independent_of_chunking(tmp_path_factory, chunking):
    directory = tmp_path_factory.mktemp("chunking")
    paths = [
        write_trajectory(directory / "a.xtc", range(50)),
        write_trajectory(directory / "b.trr", range(49, 80)),
        write_trajectory(directory / "c.nc", range(80, 130)),
    ]
    with dm.configure(**chunking | {"chunk_shape": (chunking["chunk_shape"][0], 20)}):
        assert get_frame_ids(
            ingest_coordinates([paths, write_trajectory(directory / "d.h5", range(9))], directory / "store", stride=2)
        ) == [
            list_range(0, 130, 2),
            list_range(0, 9, 2),
        ]


def test_pickled_window_references_only_its_files(tmp_path):
    for index in range(60):
        write_trajectory(tmp_path / f"{index}.xtc", range(3))
    ens = plan_coordinates(tmp_path)
    window = pickle.dumps(ens.select_columns([0]).frames.slice_rows(31, 33))
    assert window.count(b".xtc") == 1
    np.testing.assert_allclose(pickle.loads(window).read(0, 2), [[1.01], [1.02]], atol=1e-6)


@pytest.mark.slow
@pytest.mark.integration
def test_processes_and_cluster_match_threads_and_report_bad_file(tmp_path, monkeypatch, cluster):
    paths = [
        write_trajectory(tmp_path / f"{index}.xtc", range(10 * index, 10 * index + 6), range(0, 60, 10))
        for index in range(4)
    ]
    expected = get_frame_ids(plan_coordinates(paths))
    assert not plan_coordinates(paths).frames.cost.holds_gil
    with monkeypatch.context() as patch, dm.configure(workers=2):
        patch.setattr(readers, "_PROCESS_STARTUP_SECONDS", 0)
        assert plan_coordinates(paths).frames.cost.holds_gil
        assert get_frame_ids(ingest_coordinates(paths, tmp_path / "processes")) == expected
    corrupt_xtc_frame(paths[3], 2)
    with Client(cluster), pytest.warns(InputWarning, match=r"3.xtc \(frame 2 is damaged"):
        assert get_frame_ids(ingest_coordinates(paths, tmp_path / "cluster", skip_bad=True)) == expected[:3]


@pytest.mark.integration
def test_small_ingest_imports_no_heavy_module(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((5, 2)))
    heavy_modules = {"loky", "distributed", "numba", "mdtraj"}
    script = f"import sys, distmarkov; distmarkov.ingest('a.npy', 's'); print({heavy_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "set()\n"


def test_store_of_coordinates_gives_same_features_as_files(data_directory, tmp_path):
    files = data_directory / "three-chains/*.xtc", data_directory / "three-chains/WT.pcca2.r_00000.prot.pdb"
    options = {"dt": "1 ns", "selection": "name N CA C"}
    stored = dm.ingest(files[0], tmp_path / "xyz", files[1], "coordinates", **options)
    direct = plan_ingest(*files, **options).ensemble
    derived = dm.ingest(tmp_path / "xyz", tmp_path / "features")
    assert (derived.names, derived.columns, derived.sites, derived.dt) == (
        direct.names,
        direct.columns,
        direct.sites,
        direct.dt,
    )
    assert all(np.array_equal(a, b) for a, b in zip(derived, direct, strict=True))
    expected = mdtraj.load(data_directory / "three-chains/WT.pcca2.r_00002.prot.xtc", top=files[1])
    expected = expected.atom_slice(expected.topology.select("name N CA C"))[[2, 0]]
    for ens in (stored, direct, derived, derived.select_trajectories([1, 2])):
        actual = read_structures(ens, [(-1, 2), (-1, 0)])
        assert np.array_equal(actual.xyz, expected.xyz)
        np.testing.assert_allclose(actual.unitcell_vectors, expected.unitcell_vectors, atol=1e-5)
        assert list(map(str, actual.topology.atoms)) == list(map(str, expected.topology.atoms))
    with pytest.raises(dm.DistmarkovError, match="among its own sources"):
        sync_store(tmp_path / "xyz", tmp_path / "xyz")


def test_reads_structures_only_from_unchanged_files(tmp_path):
    path = write_trajectory(tmp_path / "a.xtc", range(9))
    ens = dm.ingest(path, tmp_path / "store", make_topology(), "distances", stride=2, selection="resSeq 3 to 9")
    write_trajectory(path, range(20))
    np.testing.assert_allclose(read_structures(ens, [(0, 3), (0, 1)]).xyz, make_coordinates([6, 2])[:, 2:9], atol=6e-4)
    with pytest.raises(dm.DistmarkovError, match="no frame 5"):
        read_structures(ens, [(0, 5)])
    write_trajectory(path, range(1, 30))
    with pytest.raises(dm.DistmarkovError, match="has changed"):
        read_structures(ens, [(0, 0)])
    path.unlink()
    with pytest.raises(dm.DistmarkovError, match="is gone"):
        read_structures(ens, [(0, 0)])
    np.testing.assert_allclose(load_reference_structure(ens).xyz, make_coordinates([0])[:, 2:9], atol=6e-4)
    assert load_reference_structure(dm.from_arrays([np.ones(3)])) is None
    with pytest.raises(dm.DistmarkovError, match="no structures"):
        read_structures(dm.from_arrays([np.ones(3)]), [(0, 0)])
