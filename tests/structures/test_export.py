"""Exported frames and subsystems, read back by mdtraj."""

import csv
import re
import shutil

import mdtraj
import numpy as np
import pytest

import distmarkov as dm
from distmarkov import structures
from distmarkov.diagnostics import DistmarkovWarning
from distmarkov.errors import DistmarkovError
from distmarkov.report import style
from distmarkov.structures import coordinates, export

UNSAFE_NAMES = ["<script>", "=1+1", 'a\'; print("x")\nquit\\']


@pytest.fixture(scope="module", autouse=True)
def use_one_worker():
    with dm.configure(workers=1):
        yield


@pytest.fixture(scope="module")
def topology_path(data_directory):
    return data_directory / "pentapeptide/init-ww-penta.pdb"


@pytest.fixture(scope="module")
def ens(data_directory, topology_path, tmp_path_factory):
    runs = [data_directory / f"pentapeptide/job{job}-protein.xtc" for job in (1, 2)]
    return dm.ingest(
        runs, tmp_path_factory.mktemp("peptide") / "study.zarr", topology=topology_path, stride=2, discard=10
    )


@pytest.fixture(scope="module")
def lysozyme(data_directory, tmp_path_factory):
    """Return the ensemble of a trajectory that is broken across its box, and the same trajectory made whole."""
    topology_path = data_directory / "periodic/1am7_protein.pdb"
    store = tmp_path_factory.mktemp("lysozyme") / "study.zarr"
    ens = dm.ingest(data_directory / "periodic/1am7_uncorrected.xtc", store, topology=topology_path)
    return ens, mdtraj.load(data_directory / "periodic/1am7_corrected.xtc", top=topology_path)


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("suffix", "n_samples", "superpose"), [("pdb", 3, True), ("pdb", 20, False), ("xtc", 40, True)]
)
@pytest.mark.slow
def test_exported_frame_is_assigned_to_its_original_state(ens, tmp_path, suffix, n_samples, superpose):
    tica = dm.fit_tica(ens, 2, n_components=4)
    projected = tica.transform(ens)
    kmeans = dm.fit_kmeans(projected, 50)
    states, groups = kmeans.assign(projected), {str(state): state for state in range(50)}
    selections = [
        structures.sample_frames(states, groups, n_samples),
        structures.central_frames(projected, states, groups),
    ]
    frames = np.vstack([group_frames for selection in selections for group_frames in selection.values()])
    expected = [int(name) for selection in selections for name, group_frames in selection.items() for _ in group_frames]
    paths = structures.write_frames(ens, frames, tmp_path / f"frames.{suffix}", superpose=superpose)
    exported = mdtraj.load(paths[0], top=paths[-1 if suffix == "xtc" else 0])
    featurizer = dm.features.make_featurizer(None, dm.features.load_system(exported))
    features = dm.from_arrays([featurizer(exported.xyz)], columns=featurizer.columns)
    assert kmeans.assign(tica.transform(features))[0].tolist() == expected


def test_exported_frames_match_their_recorded_sources(ens, topology_path, tmp_path, monkeypatch):
    monkeypatch.setattr(coordinates, "_BATCH_BYTES", 2 * 94 * 12)
    frames = [(1, 700), (0, 0), (1, 3), (0, 2490), (1, 3)]
    for name in ("frames.pdb", "frames.xtc"):
        path, sources_path, *_ = structures.write_frames(ens, frames, tmp_path / "new" / name)
        exported = mdtraj.load(path, top=topology_path)
        for model, row, (trajectory, frame) in zip(exported, read_csv_rows(sources_path), frames, strict=True):
            assert row["file"].endswith(f"job{trajectory + 1}-protein.xtc")
            assert (int(row["trajectory"]), int(row["frame"])) == (trajectory, frame)
            original = mdtraj.load_frame(row["file"], int(row["file_frame"]), top=topology_path)
            original.superpose(
                mdtraj.load_frame(*ens.source_of(0, 0), top=topology_path), atom_indices=original.top.select("name CA")
            )
            np.testing.assert_allclose(model.xyz, original.xyz, atol=1e-4)
    assert f"MODEL 2 IS FRAME {ens.source_of(0, 0)[1]} (FROM 0) OF\n" in (tmp_path / "new/frames.pdb").read_text()
    assert len(list((tmp_path / "new").iterdir())) == 5


def test_molecule_broken_across_the_box_is_exported_whole(lysozyme, tmp_path):
    ens, whole_trajectory = lysozyme
    exported = mdtraj.load(structures.write_frames(ens, [(0, 5), (0, 50)], tmp_path / "whole.pdb")[0])
    expected = whole_trajectory[[5, 50]].superpose(
        whole_trajectory[0], atom_indices=whole_trajectory.top.select("name CA")
    )
    np.testing.assert_allclose(exported.center_coordinates().xyz, expected.center_coordinates().xyz, atol=0.001)
    assert exported.unitcell_lengths is None


def test_ingested_export_reproduces_the_features(ens, tmp_path):
    path, _, topology = structures.write_frames(ens, [(1, frame) for frame in range(30)], tmp_path / "run.xtc")
    reingested = dm.ingest(path, tmp_path / "reingested.zarr", topology=topology, dt="200 ps")
    assert list(reingested.sites) == list(ens.sites)
    np.testing.assert_allclose(reingested[0], ens[1][:30], atol=1e-4)


@pytest.mark.parametrize(("spacing", "offset"), [(0.15, 0), (3, 0), (40, 0), (0.15, 5000)])
def test_xtc_preserves_sparse_and_distant_coordinates(tmp_path, spacing, offset):
    xyz = (offset + spacing * np.random.default_rng(0).normal(size=(3, 15, 3)).cumsum(axis=1)).astype(np.float32)
    export._write_xtc(tmp_path / "a.xtc", [xyz[:2], xyz[2:]])
    with mdtraj.open(str(tmp_path / "a.xtc")) as file:
        np.testing.assert_allclose(file.read()[0], xyz, rtol=3e-7, atol=1e-5 * spacing)


def test_only_an_earlier_export_is_replaced(data_directory, topology_path, tmp_path):
    run, topology_copy = (
        shutil.copyfile(path, tmp_path / path.name)
        for path in (data_directory / "pentapeptide/job1-protein.xtc", topology_path)
    )
    ens = dm.ingest(run, tmp_path / "study.zarr", topology=topology_copy, stride=100)
    for path in (run, topology_copy):
        original_bytes = path.read_bytes()
        with pytest.raises(DistmarkovError, match="did not write it"):
            structures.write_frames(ens, (0, 0), path)
        assert path.read_bytes() == original_bytes
    for frames in ([(0, 0)], [(0, 1), (0, 2)]):
        structures.write_frames(ens, frames, tmp_path / "export.pdb")
    run.unlink()
    with pytest.raises(DistmarkovError, match=run.name):
        structures.write_frames(ens, (0, 0), tmp_path / "export.pdb")
    assert len(mdtraj.load(tmp_path / "export.pdb")) == 2


@pytest.mark.parametrize(
    ("frames", "name", "message"),
    [
        pytest.param([(0, 0)], "a.dcd", "end in .pdb or .xtc", id="unknown_suffix"),
        pytest.param(np.empty((0, 2), int), "a.pdb", "one or more rows", id="no_frames"),
        pytest.param({"a": [(0, 0)]}, "a.pdb", "one or more rows", id="mapping"),
        pytest.param([(0, 0), (1,)], "a.pdb", "one or more rows", id="ragged_frames"),
        pytest.param([(0, 10**6)], "a.pdb", "no frame 1000000", id="frame_out_of_range"),
        pytest.param([(2, 0)], "a.pdb", "no trajectory 2", id="trajectory_out_of_range"),
        pytest.param([(0, 0)] * 10_000, "a.pdb", "Write an XTC", id="too_many_pdb_models"),
        pytest.param([(0, 0)], "file/a.pdb", "could not be written", id="parent_is_a_file"),
    ],
)
def test_write_frames_rejects_invalid_argument(ens, tmp_path, frames, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(DistmarkovError, match=message):
        structures.write_frames(ens, frames, tmp_path / name)


def test_export_rejects_ensemble_of_arrays(tmp_path):
    with pytest.raises(DistmarkovError, match="arrays"):
        structures.write_frames(dm.from_arrays(np.zeros(3)), (0, 0), tmp_path / "a.pdb")
    with pytest.raises(DistmarkovError, match="no structures"):
        structures.write_subsystems(dm.from_arrays(np.zeros(3)), [[0]], tmp_path)


@pytest.mark.parametrize(
    ("subsystems", "message"),
    [([["X:ALA33"]], "Did you mean 'X:ALA3'"), (7, "lists of sites"), ([7], "no site 7")],
    ids=["misspelled_site", "not_iterable", "unknown_site"],
)
def test_write_subsystems_rejects_invalid_subsystems(ens, tmp_path, subsystems, message):
    with pytest.raises(DistmarkovError, match=message):
        structures.write_subsystems(ens, subsystems, tmp_path)


def read_b_factors(path):
    """Return the B-factor of each residue, which must be equal for all of its atoms."""
    residue_values = {}
    for line in path.read_text().splitlines():
        if line.startswith("ATOM"):
            residue_values.setdefault(int(line[22:26]), set()).add(float(line[60:66]))
    return [value for (value,) in residue_values.values()]


def test_subsystems_are_written_as_b_factors_with_the_figure_colors(ens, tmp_path):
    pdb_path, script_path, csv_path = structures.write_subsystems(
        ens, [["X:LEU4"], ["X:LEU2", "X:ALA3"]], tmp_path, ["X:LEU5"]
    )
    assert read_b_factors(pdb_path) == [-2, 1, 1, 0, -1]
    assert mdtraj.load(pdb_path).n_atoms == 94
    assert f"color 0x{style.get_color(1)[1:]}, subsystem_1" in script_path.read_text()
    assert [tuple(row.values()) for row in read_csv_rows(csv_path)][-2:] == [("1", "X:ALA3"), ("-1", "X:LEU5")]


def test_subsystem_indices_above_99_are_written(lysozyme, tmp_path):
    ens, _ = lysozyme
    pdb_path, *_ = structures.write_subsystems(ens, [[site] for site in ens.site_columns], tmp_path)
    assert read_b_factors(pdb_path) == list(range(158))


def test_joint_sites_color_their_members_and_a_site_without_atoms_warns(data_directory, topology_path, tmp_path):
    features = [
        dm.features.distances(min_separation=2, selection="resSeq 1 to 4"),
        dm.features.distances(groups={"head": "resSeq 1", "tail": "resSeq 5 or (resSeq 4 and name O)"}),
        mdtraj.compute_rg,
    ]
    run = data_directory / "pentapeptide/job1-protein.xtc"
    ens = dm.ingest(run, tmp_path / "study.zarr", topology=topology_path, features=features, stride=500)
    subsystems = [["X:LEU2 -- X:LEU4"], ["X:TRP1 -- X:ALA3", "X:TRP1 -- X:LEU4"], ["compute_rg"]]
    with pytest.warns(DistmarkovWarning, match="Subsystems 2 have no atoms"):
        pdb_path, *_ = structures.write_subsystems(ens, subsystems, tmp_path, ["X:TRP1 -- tail"])
    atom_records = [line for line in pdb_path.read_text().splitlines() if line.startswith("ATOM")]
    assert [float(line[60:66]) for line in atom_records if line[12:16] == " CA "] == [1, 0, 1, 0, -1]


def test_user_supplied_names_are_escaped_in_every_file(data_directory, topology_path, tmp_path):
    run = shutil.copyfile(data_directory / "pentapeptide/job1-protein.xtc", tmp_path / "=1+1\nATOM é.xtc")
    sites = {name: f"resSeq {residue_id}" for residue_id, name in enumerate(UNSAFE_NAMES, 2)}
    ens = dm.ingest(run, tmp_path / "study.zarr", topology=topology_path, sites=sites, stride=500)
    pdb_path, script_path, csv_path = structures.write_subsystems(ens, [[name] for name in UNSAFE_NAMES], tmp_path)
    assert read_b_factors(pdb_path) == [-2, 0, 1, 2, -2]
    lines = script_path.read_text().splitlines()
    assert not set(";\\'\"") & set("".join(lines))
    assert {"# subsystem_0: <script>", "# subsystem_1: =1+1"} < set(lines)
    commands = {line.split()[0] for line in lines if not line.startswith("#")}
    assert commands == {"load", "hide", "show", "set", "color", "select", "deselect", "orient"}
    assert [row["site"] for row in read_csv_rows(csv_path)] == [UNSAFE_NAMES[0], "'=1+1", UNSAFE_NAMES[2]]

    frames_path, sources_path = structures.write_frames(ens, (0, 1), tmp_path / "frame.pdb")
    assert len(re.findall("^ATOM", frames_path.read_text(encoding="ascii"), re.MULTILINE)) == 94
    assert not any(cell.startswith("=") for cell in read_csv_rows(sources_path)[0].values())


def test_dssp_profile_matches_weighted_mdtraj_assignments(lysozyme):
    ens, whole_trajectory = lysozyme
    labels = np.resize([0, 0, 1, 1, 1, 2, 2, 3, 3, 2, 1], 51)
    states = dm.from_arrays(labels)
    model = dm.fit_msm(dm.count_transitions(states, 1))
    committor = np.array([0, 0.2, 0.9, 1])
    profile = structures.dssp_along_committor(ens, states, model, committor, n_bins=2)
    codes, weights = (
        mdtraj.compute_dssp(whole_trajectory),
        (model.stationary_distribution / np.bincount(labels))[labels],
    )
    for column, code in enumerate("HE"):
        expected = [
            np.average(codes[mask] == code, axis=0, weights=weights[mask]) for mask in (labels < 2, labels >= 2)
        ]
        np.testing.assert_allclose(profile.mean[:, column::2], expected, atol=1e-9)
    assert profile.sites[::2] == list(ens.site_columns)
    sampled = structures.dssp_along_committor(ens, states, model, committor, n_bins=2, n_samples=10, seed=3)
    assert (sampled.n_frames.tolist(), sampled.n_samples, sampled.seed) == ([10, 10], 10, 3)
    assert np.abs(sampled.mean - profile.mean).mean() < 0.02
