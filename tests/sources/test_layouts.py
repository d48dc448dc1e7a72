"""Listing of sources, grouping of files into runs, and joining of their segments."""

import numpy as np
import pytest

import distmarkov as dm
from distmarkov.diagnostics import InputWarning
from distmarkov.sources.ingest import plan_ingest
from tests.sources.factories import (
    get_codes,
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


def test_joins_segments_in_natural_order(tmp_path):
    for number in range(1, 12):
        write_trajectory(tmp_path / f"run_{number}.dcd", range(3 * number, 3 * number + 3))
    assert get_frame_ids(plan_coordinates([[tmp_path / "run_*.dcd"]])) == [list_range(3, 36)]
    assert get_frame_ids(plan_coordinates(tmp_path, join="folders")) == [list_range(3, 36)]


@pytest.mark.parametrize("suffix", ["xtc", "dcd"])
def test_joins_listed_segments_with_nonconsecutive_numbers(tmp_path, suffix):
    paths = [
        write_trajectory(tmp_path / f"run_{number}.{suffix}", range(4 * index, 4 * index + 4))
        for index, number in enumerate([1, 2, 10])
    ]
    assert get_frame_ids(plan_coordinates([paths])) == [list_range(12)]


def test_sorts_segments_by_timestamp(tmp_path):
    paths = [write_trajectory(tmp_path / "run_2.xtc", range(5, 9)), write_trajectory(tmp_path / "run_10.xtc", range(6))]
    for sources in ([paths], [[tmp_path / "*.xtc"]]):
        ens = plan_coordinates(sources)
        assert get_frame_ids(ens) == [list_range(9)]
        assert "sorted by their time stamps" in get_messages(ens)
        assert get_codes(ens) == ["suspect_segments"]


def test_does_not_join_overlapping_segments_in_reverse_order(tmp_path):
    paths = [write_trajectory(tmp_path / "b.xtc", range(5, 12)), write_trajectory(tmp_path / "a.xtc", range(8))]
    assert get_frame_ids(plan_coordinates([paths])) == [list_range(5, 12), list_range(8)]


@pytest.mark.parametrize("suffix", ["xtc", "dcd", "nc"])
@pytest.mark.parametrize("resets_time", [False, True])
def test_drops_duplicate_frame_at_each_boundary(tmp_path, suffix, resets_time):
    segments = [list_range(5), list_range(4, 9), list_range(9, 13), list_range(12, 16)]
    paths = []
    for index, frame_ids in enumerate(segments):
        xyz = make_coordinates(frame_ids) + np.float32(0.0004) * (index == 3)  # within the rounding of an XTC
        paths.append(
            write_trajectory(
                tmp_path / f"{index}.{suffix}",
                frame_ids,
                10 * np.arange(len(frame_ids)) if resets_time else None,
                xyz=xyz,
            )
        )
    ens = plan_coordinates([paths])
    assert (get_frame_ids(ens), get_messages(ens)) == ([list_range(16)], "")
    assert "repeat the end of the segment before: 2." in get_messages(ens, "notes")
    assert ens.source_of(0, 5) == (str(paths[1]), 1)


def test_detects_duplicate_frame_after_periodic_wrapping(tmp_path):
    wrapped_xyz = make_coordinates(range(4, 8))
    wrapped_xyz[:, 4:, 1] -= 20
    paths = [
        write_trajectory(tmp_path / "a.dcd", range(5)),
        write_trajectory(tmp_path / "b.dcd", range(4), xyz=wrapped_xyz),
    ]
    assert get_frame_ids(plan_coordinates([paths])) == [list_range(8)]


def test_joins_segments_whose_time_resets_to_one_step(tmp_path):
    paths = [
        write_trajectory(tmp_path / "a.nc", range(4)),
        *(write_trajectory(tmp_path / f"{n}.nc", range(n, n + 3), [10, 20, 30]) for n in (4, 7)),
    ]
    assert get_frame_ids(plan_coordinates([paths])) == [list_range(10)]


def test_later_gromacs_part_replaces_overlapping_frames(tmp_path):
    write_trajectory(tmp_path / "md.xtc", range(20))
    # This part ended before its first checkpoint.
    write_trajectory(tmp_path / "md.part0002.xtc", range(112, 118), range(120, 180, 10))
    write_trajectory(tmp_path / "md.part0003.xtc", range(212, 230), range(120, 300, 10))
    write_trajectory(tmp_path / "md.part0004.xtc", range(325, 335), range(250, 350, 10))
    write_trajectory(tmp_path / "x.xtc", range(9)).rename(tmp_path / "#md.xtc.1#")
    write_trajectory(tmp_path / "md.trr", range(0, 20, 5))
    (tmp_path / "md.log").write_text("log")
    for sources in (tmp_path, tmp_path / "*", sorted(tmp_path.glob("*xtc*")), [[tmp_path / "*.xtc"]]):
        ens = plan_coordinates(sources)
        assert (get_frame_ids(ens), ens.names, get_messages(ens)) == (
            [list_range(12) + list_range(212, 225) + list_range(325, 335)],
            ["md.xtc"],
            "",
        )
    assert len(plan_coordinates(tmp_path, join="none")) == 4


@pytest.mark.parametrize("suffix", ["xtc", "dcd"])
@pytest.mark.parametrize("resets_time", [False, True])
def test_missing_segment_splits_trajectory(tmp_path, suffix, resets_time):
    times = range(0, 40, 10) if resets_time else None
    paths = [write_trajectory(tmp_path / f"md.part{n:04d}.{suffix}", range(4 * n, 4 * n + 4), times) for n in (1, 2, 4)]
    paths = [path.with_name(f"seg{path.stem[-1]}.{suffix}") for path in paths]
    for number, path in zip((1, 2, 4), paths, strict=True):
        write_trajectory(path, range(4 * number, 4 * number + 4), times)
    for sources in (tmp_path / "md*", [paths], [[tmp_path / "seg*"]]):
        ens = plan_coordinates(sources)
        assert get_frame_ids(ens) == [list_range(4, 12), list_range(16, 20)]
        assert "split where frames are missing" in get_messages(ens)
        assert get_codes(ens) == ["split_trajectory"]


def test_unnumbered_segment_comes_first(tmp_path):
    for index, name in enumerate(["prod", "prod2", "prod3"]):
        write_trajectory(tmp_path / f"{name}.dcd", range(3 * index, 3 * index + 3))
    assert get_frame_ids(plan_coordinates(tmp_path, join="folders")) == [list_range(9)]


@pytest.mark.parametrize(
    "names", [["eq", "prod1", "prod2", "prod4"], ["md_0-100ns", "md_100-190ns", "md_200-300ns", "md_400-500ns"]]
)
def test_detects_missing_segment_from_file_names(tmp_path, names):
    for name, first_id in zip(names, [0, 3, 6, 12], strict=True):
        write_trajectory(tmp_path / f"{name}.dcd", range(first_id, first_id + 3))
    assert get_frame_ids(plan_coordinates(tmp_path, join="folders")) == [list_range(9), list_range(12, 15)]


def test_keeps_frames_beyond_end_of_later_part(tmp_path):
    write_trajectory(tmp_path / "md.xtc", range(30))
    write_trajectory(tmp_path / "md.part0002.xtc", range(110, 113), range(100, 130, 10))
    assert get_frame_ids(plan_coordinates(tmp_path)) == [list_range(10) + list_range(110, 113), list_range(13, 30)]


def test_keeps_all_frames_of_parts_that_start_at_one_step(tmp_path):
    write_trajectory(tmp_path / "md.xtc", range(20))
    for number in (2, 3):
        write_trajectory(
            tmp_path / f"md.part000{number}.xtc", range(100 * number, 100 * number + 20), range(10, 210, 10)
        )
    assert get_frame_ids(plan_coordinates(tmp_path)) == [list_range(20), list_range(200, 220) + list_range(300, 320)]


def test_discard_counts_missing_frames_and_restarts_with_each_run(tmp_path):
    write_trajectory(tmp_path / "gap.xtc", [*range(4), *range(10, 16)])
    write_trajectory(tmp_path / "two.xtc", [*range(100, 108), *range(200, 208)], [*range(0, 80, 10)] * 2)
    assert get_frame_ids(plan_coordinates(tmp_path, discard=6)) == [
        list_range(10, 16),
        list_range(106, 108),
        list_range(206, 208),
    ]


def test_warns_of_copies_of_a_run(tmp_path):
    write_trajectory(tmp_path / "a.xtc", range(5))
    write_trajectory(tmp_path / "b.xtc", range(100, 105), range(0, 50, 10))
    assert not get_messages(plan_coordinates(tmp_path))
    write_trajectory(tmp_path / "a_noPBC_fit.xtc", range(5), xyz=make_coordinates(list_range(5)) + np.float32(0.3))
    write_trajectory(tmp_path / "c.xtc", range(100, 105), range(0, 50, 10))
    assert "a.xtc and a_noPBC_fit.xtc, b.xtc and c.xtc" in get_messages(plan_coordinates(tmp_path))
    assert get_codes(plan_coordinates(tmp_path)) == ["duplicate_files"]


def test_reads_backup_only_from_inner_list(tmp_path):
    paths = [write_trajectory(tmp_path / "bck.0.md.xtc", range(5)), write_trajectory(tmp_path / "md.xtc", range(5, 9))]
    assert get_frame_ids(plan_coordinates([paths])) == [list_range(9)]
    for sources in (paths, tmp_path):
        assert get_frame_ids(ens := plan_coordinates(sources)) == [list_range(5, 9)]
        assert f"preferred kind: {paths[0]}." in ens.recipe["notes"][-1]


def test_empty_part_does_not_split_trajectory(tmp_path):
    write_trajectory(tmp_path / "md.xtc", range(4))
    (tmp_path / "md.part0002.xtc").touch()
    write_trajectory(tmp_path / "md.part0004.xtc", range(4, 8))
    ens = plan_coordinates(tmp_path)
    assert get_frame_ids(ens) == [list_range(8)]
    assert "no complete frame in" in get_messages(ens)
    assert get_codes(ens) == ["incomplete_file"]


def test_truncated_segment_splits_trajectory(tmp_path):
    paths = [write_trajectory(tmp_path / "a.dcd", range(5)), write_trajectory(tmp_path / "b.dcd", range(5, 9))]
    truncate_file(paths[0], 10)
    assert get_frame_ids(plan_coordinates([paths])) == [list_range(4), list_range(5, 9)]


@pytest.mark.parametrize("suffix", ["xtc", "trr", "nc", "h5"])
def test_time_jumps_within_file_split_trajectory(tmp_path, suffix):
    frame_ids = [*list_range(5), 4, *list_range(5, 8), *list_range(9, 14), *list_range(50, 55)]
    ens = plan_coordinates(write_trajectory(tmp_path / f"a.{suffix}", frame_ids, [10 * (i % 50) for i in frame_ids]))
    assert get_frame_ids(ens) == [list_range(8), list_range(9, 14), list_range(50, 55)]
    assert ens.names == [f"a.{suffix}", f"a.{suffix} [2]", f"a.{suffix} [3]"]


@pytest.mark.parametrize("start", [0, 5_000_000, 40_000_000])
def test_recovers_rounded_timestamps_from_step_counts(tmp_path, start):
    """Cover 40 us, where the float32 spacing is 4 ps and the 32-bit step count has overflowed several times."""
    for name, frame_ids in (("md.xtc", np.arange(60)), ("md.part0002.xtc", np.r_[50:90, 91:150])):
        write_trajectory(
            tmp_path / name, frame_ids, start + frame_ids, steps=((start + frame_ids) * 500).astype(np.int32)
        )
    ens = plan_coordinates(tmp_path)
    assert (get_frame_ids(ens), str(ens.dt)) == ([list_range(90), list_range(91, 150)], "1 ps")


def test_rounded_timestamps_without_step_counts_do_not_split_file(tmp_path):
    ens = plan_coordinates(write_trajectory(tmp_path / "a.nc", range(300), 3e6 + 0.2 * np.arange(300)))
    assert (get_frame_ids(ens), str(ens.dt)) == ([list_range(300)], "0.2 ps")


def test_file_listed_twice_is_read_once_with_warning(tmp_path):
    path = write_trajectory(tmp_path / "a.xtc", range(4))
    (tmp_path / "link.xtc").symlink_to(path)
    with pytest.warns(InputWarning, match="listed more than once"):
        assert len(ingest_coordinates([path, tmp_path / "*.xtc"], tmp_path / "store")) == 1


def test_files_with_equal_basenames_are_separate_trajectories(data_directory, tmp_path):
    for index in range(100):
        write_trajectory(tmp_path / f"job{index}/traj.xtc", [index, index + 1], [0, 10])
    ens = plan_coordinates(tmp_path / "*/traj.xtc")
    assert ens.names == [f"job{index}/traj.xtc" for index in range(100)]
    assert get_frame_ids(ens) == [[index, index + 1] for index in range(100)]
    real_ens = plan_ingest(data_directory / "ala2-msm/XTC", data_directory / "ala2-msm/native.pdb").ensemble
    assert (real_ens.lengths.tolist(), len(set(real_ens.names)), get_messages(real_ens)) == ([501] * 12, 12, "")


@pytest.mark.parametrize("generation", ["frame{}.xtc", "results{}/positions.xtc", "results{}/traj_comp.xtc"])
def test_joins_folding_at_home_generations_per_clone(tmp_path, generation):
    for index in range(12):
        write_trajectory(
            tmp_path / "P1/RUN0/CLONE0" / generation.format(index), range(2 * index, 2 * index + 3), [0, 10, 20]
        )
    for index in (0, 2):
        write_trajectory(
            tmp_path / "P1/RUN0/CLONE10" / generation.format(index),
            range(50 + 3 * index, 53 + 3 * index),
            [0, 10, 20],
        )
    write_trajectory(tmp_path / "P1/RUN1/CLONE2" / generation.format(0), [90], [0])
    write_trajectory(tmp_path / "P1/RUN0/CLONE0/0x0000001c" / generation.format(12), range(70, 73))
    ens = plan_coordinates(tmp_path)
    assert get_frame_ids(ens) == [list_range(25), list_range(50, 53), list_range(56, 59), [90]]
    assert ens.names == ["RUN0/CLONE0", "RUN0/CLONE10", "RUN0/CLONE10 [2]", "RUN1/CLONE2"]
    assert ens.starts == ["RUN0", "RUN0", "RUN0", "RUN1"]
    assert get_frame_ids(plan_coordinates(tmp_path / "**/*.xtc")) == get_frame_ids(ens)
    listed_ens = plan_coordinates([[clone] for clone in sorted(tmp_path.glob("*/*/CLONE*"))])
    assert (get_frame_ids(listed_ens), listed_ens.starts) == (get_frame_ids(ens), ens.starts)


def test_duplicate_generation_is_read_once(tmp_path):
    for name in ("frame0.xtc", "results0/positions.xtc"):
        write_trajectory(tmp_path / "RUN0/CLONE0" / name, range(3))
    assert get_frame_ids(plan_coordinates(tmp_path)) == [list_range(3)]
    assert "second copies" in get_messages(plan_coordinates(tmp_path))
    assert get_codes(plan_coordinates(tmp_path)) == ["duplicate_files"]


@pytest.mark.parametrize("stem", ["2F4K-0-protein/2F4K-0-protein", "DESRES-Trajectory_bpti/x/bpti-prot"])
def test_joins_d_e_shaw_series_without_dt(tmp_path, stem):
    for index in range(3):
        write_trajectory(tmp_path / f"{stem}-{index:03d}.dcd", range(4 * index, 4 * index + 4))
    ens = plan_coordinates(tmp_path)
    assert (get_frame_ids(ens), ens.dt) == ([list_range(12)], None)


def test_does_not_join_atlas_replicas(tmp_path):
    for number in (1, 2, 3):
        write_trajectory(
            tmp_path / f"1abc_A_R{number}_fit.xtc", [0, *range(10 * number, 10 * number + 3)], [0, 10, 20, 30]
        )
    ens = plan_coordinates(tmp_path)
    assert (ens.lengths.tolist(), get_messages(ens)) == ([4, 4, 4], "")
    assert plan_coordinates([[tmp_path]]).lengths.tolist() == [4, 4, 4]  # a common first frame prevents joining


@pytest.mark.parametrize(("suffix", "overlap"), [("xtc", 0), ("dcd", 1)])
def test_warns_of_unjoined_segments_of_one_run(tmp_path, suffix, overlap):
    for index in range(3):
        write_trajectory(tmp_path / f"run-{index:03d}.{suffix}", range(4 * index, 4 * index + 4 + overlap))
    ens = plan_coordinates(tmp_path)
    assert len(ens) == 3
    assert f"one run, but are read as separate trajectories: run-000.{suffix} and run-001" in get_messages(ens)
    assert get_codes(ens) == ["suspect_segments"]
    assert get_frame_ids(plan_coordinates(tmp_path, join="folders")) == [list_range(12 + overlap)]


def test_infers_dt_from_single_frame_segments(tmp_path):
    ens = plan_coordinates(
        [[write_trajectory(tmp_path / f"{name}.xtc", [i]) for name, i in zip("abcd", [3, 4, 5, 7], strict=True)]]
    )
    assert (get_frame_ids(ens), str(ens.dt)) == ([[3, 4, 5], [7]], "10 ps")


def test_ignores_study_output_among_sources(tmp_path):
    write_trajectory(tmp_path / "a.xtc", range(4))
    ingest_coordinates(tmp_path, tmp_path / "study/ensemble.zarr")
    ingest_coordinates(tmp_path, tmp_path / "beside.zarr")
    write_trajectory(tmp_path / "study/structures/state0.xtc", range(9))
    assert (
        get_frame_ids(plan_coordinates(tmp_path)) == get_frame_ids(plan_coordinates(tmp_path / "*")) == [list_range(4)]
    )
    assert get_frame_ids(plan_coordinates(tmp_path / "**/*.xtc")) == [list_range(4)]


def test_plan_describes_grouping_dt_selection_and_size(tmp_path):
    write_trajectory(tmp_path / "md.xtc", range(10))
    write_trajectory(tmp_path / "md.part0002.xtc", range(9, 1000))
    text = plan_ingest(tmp_path, make_topology(), "coordinates", stride=2, selection="resSeq 1 to 4").describe()
    assert "1 trajectory, 500 frames (10 ns); joined as GROMACS parts (1)" in text
    assert "md.xtc: 500 frames (10 ns) from md.xtc, md.part0002.xtc" in text
    assert "dt is 10 ps, from the time stamps" in text
    assert "'resSeq 1 to 4': 4 of 12 atoms" in text
    assert f"about {500 * 21 * 4 / 1024:.2f} kiB" in text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("none*.xtc", "No file matches"),
        ("empty", "There are no trajectory files in"),
        ("top.pdb", "Pass a topology as the topology"),
        ("index.pickl", "never loaded"),
        (3, "is not a path"),
        (dm.from_arrays([[1]]), "store_ensemble"),
        ([], "an empty list"),
        ("s3://name:hunter2@bucket/a.xtc", "^(?!.*hunter2).*no secret"),
    ],
    ids=[
        "unmatched_glob",
        "empty_directory",
        "topology",
        "pickle",
        "integer",
        "ensemble",
        "empty_list",
        "url_with_password",
    ],
)
def test_rejects_source_without_trajectory_files(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "top.pdb").touch()
    (tmp_path / "index.pickl").touch()
    with pytest.raises(dm.DistmarkovError, match=message):
        plan_coordinates(source)


def test_accepts_names_with_brackets_spaces_and_accents(tmp_path, monkeypatch):
    write_trajectory(tmp_path / "a.xtc", range(3))
    (tmp_path / "[é] x").mkdir()
    path = (tmp_path / "a.xtc").rename(tmp_path / "[é] x/run[1].xtc")
    monkeypatch.chdir(path.parent)
    assert (
        get_frame_ids(plan_coordinates(path))
        == get_frame_ids(plan_coordinates("*.xtc"))
        == get_frame_ids(plan_coordinates("."))
        == [list_range(3)]
    )
