"""Features with options on the command line, and ``features = "auto"``."""

import csv

import mdtraj
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import distmarkov as dm
from distmarkov.cli import main
from distmarkov.errors import DistmarkovError
from distmarkov.pipeline import feature_selection
from distmarkov.pipeline.feature_syntax import parse_feature_text
from distmarkov.pipeline.file import parse_pipeline
from distmarkov.projection import CrossValidation
from distmarkov.sources.assembly.decoding import Decoder
from distmarkov.study import checks
from distmarkov.study.feature_ranking import select_candidate
from distmarkov.systems import protein
from tests.pipeline.factories import run_study, write_toml

# Residues 5 to 8 of the demo protein are its slowest switch, and residues 1 to 3 have only noise.
SWITCH = {"name": "backbone_torsions", "selection": "resid 4 to 7"}
NOISE = {"name": "backbone_torsions", "selection": "resid 0 to 2"}
SWITCH_LABEL, NOISE_LABEL = "backbone_torsions:selection=resid 4 to 7", "backbone_torsions:selection=resid 0 to 2"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Write four short runs of the demo protein to ``runs``, and make the report without figures."""
    monkeypatch.setattr("distmarkov.report.page._render_plot", lambda plot, study: "")
    monkeypatch.setattr(protein, "_N_RUNS", 4)
    monkeypatch.setattr(protein, "_N_FRAMES", 1000)
    protein.write_demo_protein(tmp_path / "runs")
    return tmp_path


def write_study(project, candidates, **model):
    data = {"topology": "../runs/protein.pdb", "features": "auto"} | ({"candidates": candidates} if candidates else {})
    disabled, model = {"enabled": False}, {"n_clusters": 4, "n_components": 1, **model}
    return write_toml(project / "study", "../runs/*.xtc", data, model, imd=disabled, latent=disabled)


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("f:cutoff=0.5, count=3,weighted=false", {"cutoff": 0.5, "count": 3, "weighted": False}),
        ("f:selection=resSeq >= 3 and name CA", {"selection": "resSeq >= 3 and name CA"}),
        ("f:atoms=[O3',P,O5',C5'],to='a,b'", {"atoms": ["O3'", "P", "O5'", "C5'"], "to": "a,b"}),
        ('f:pairs=[[A:1,A:5],["A:2", "A:9"]]', {"pairs": [["A:1", "A:5"], ["A:2", "A:9"]]}),
        ("f:groups={lid=resid 1 to 5,ion=resname 'NA+'}", {"groups": {"lid": "resid 1 to 5", "ion": "resname 'NA+'"}}),
        ("f:reference=1e5.pdb,to='12'", {"reference": "1e5.pdb", "to": "12"}),
    ],
)
def test_parses_options_of_any_feature(text, options):
    assert parse_feature_text(text) == [{"name": "f", **options}]


@pytest.mark.parametrize("text", ["f:", "f:native.pdb", "f:a=", "f:a=[1,2", "f:a=1,a=2", "f:name=g"])
def test_rejects_malformed_feature_text(text):
    with pytest.raises(DistmarkovError, match="Expected NAME:KEY=VALUE"):
        parse_feature_text(text)


@pytest.mark.parametrize("data", [{"candidates": ["sasa"]}, {"features": ["auto", "sasa"]}])
def test_rejects_candidates_unless_features_is_auto_alone(data):
    with pytest.raises(DistmarkovError, match='expected features = "auto" alone'):
        parse_pipeline({"data": {"sources": "*.xtc", **data}}, "the test")


@pytest.mark.parametrize(
    ("gains", "current", "expected"),
    [
        ([0.3, -0.2, 0.4, -0.1, 0.2], None, "new"),
        ([0.3, -0.2, 0.4, -0.1, 0.2], "old", "old"),  # within noise
        ([0.01] * 5, "old", "old"),  # significant, but under 2%
        ([0.3, 0.35, 0.4, 0.3, 0.32], "old", "new"),
    ],
)
def test_current_candidate_is_replaced_only_by_a_significantly_better_one(gains, current, expected):
    old = np.array([2.0, 1.0, 1.5, 2.5, 1.8])
    scores = {
        name: CrossValidation(values, values, 5, 1, None) for name, values in (("old", old), ("new", old + gains))
    }
    assert select_candidate(scores, current)[0] == expected


@pytest.mark.integration
def test_ingest_command_takes_options_and_decodes_again_for_a_new_reference(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    traj, text = mdtraj.load("runs/run_1.xtc", top="runs/protein.pdb"), "rmsd:reference=native.pdb,selection=name CA"
    command = ["ingest", "runs/run_1.xtc", "--top", "runs/protein.pdb", "--out", "store", "--features"]
    assert main([*command, text]) == 1
    assert "reference='native.pdb' is not an existing local file" in capsys.readouterr().err
    assert main([*command, "sasa", text]) == 1
    assert "Repeat --features" in capsys.readouterr().err
    traj[500].save("native.pdb")
    assert main([*command, text]) == 0
    # Kabsch's algorithm in float64, since mdtraj's float32 iteration is imprecise for so elongated a molecule.
    atoms = traj.top.select("name CA")
    xyz = np.vstack([mdtraj.load("native.pdb").xyz, traj.xyz])[:, atoms].astype(float)
    xyz -= xyz.mean(axis=1, keepdims=True)
    expected = [Rotation.align_vectors(xyz[0], frame)[1] / np.sqrt(len(atoms)) for frame in xyz[1:]]
    assert_allclose(dm.open_ensemble("store")[0][:, 0], expected, atol=1e-4)
    arguments = ("runs/run_1.xtc", "store", "runs/protein.pdb", parse_feature_text(text))
    assert dm.sync_store(*arguments).frames_decoded == 0
    traj[0].save("native.pdb")
    assert dm.sync_store(*arguments).frames_decoded == 1000


@pytest.mark.slow
@pytest.mark.integration
def test_analyze_uses_and_reports_the_best_candidate_and_repeats_without_reading(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    monkeypatch.setattr(feature_selection, "_SAMPLE_FRAMES", 2000)
    command = ["analyze", "runs/*.xtc", "--top", "runs/protein.pdb", "--out", "study", "--lag", "2", "--clusters", "4"]
    rmsd = "rmsd:reference=[runs/protein.pdb],selection=resid 0 to 2"
    command += ["--features", "auto", "--candidates", f"{NOISE_LABEL} + {rmsd}", "--candidates", SWITCH_LABEL]
    assert main(command) == 0
    study, ens = dm.load("study"), dm.open_ensemble("study/ensemble.zarr")
    ranking = study.feature_ranking
    assert ranking.selected == ranking.candidates[0] == SWITCH_LABEL
    assert (study.settings["data"]["features"], ranking.lag, ranking.n_frames) == ([SWITCH], 2, 2000)
    assert_allclose(ranking.scores[0], dm.cross_validate_features(dm.from_arrays([x[::2] for x in ens]), 1).mean)
    assert_allclose(ranking.scores, [np.exp(-2 * 2 / 70), 0], atol=0.1)  # the switch has a timescale of 70 frames
    with (project / "study/tables/feature_ranking.csv").open(encoding="utf-8-sig") as file:
        assert [row["features"] for row in csv.DictReader(file)] == ranking.candidates
    assert f"The study uses {SWITCH_LABEL}" in (project / "study/report.html").read_text()
    assert "candidates" in checks._suggest_feature_option(study)

    monkeypatch.setattr(Decoder, "decode_rows", lambda *_: pytest.fail("a frame was decoded"))
    files = list_files(project)
    assert main(["run", "study", "--dry-run"]) == 0
    assert f"features: {SWITCH_LABEL}, as in the previous run" in capsys.readouterr().out
    assert list_files(project) == files
    assert run_study(project / "study")["token"] == study.token


@pytest.mark.slow
@pytest.mark.integration
def test_update_switches_features_only_without_keep_states_and_missing_files(project, capsys):
    def update_study(candidates, **model):
        frames_decoded = run_study(write_study(project, candidates, **model))["frames_decoded"]
        return dm.load(project / "study").feature_ranking.selected, frames_decoded

    assert update_study([NOISE], keep_states=True) == (NOISE_LABEL, 4000)
    assert update_study([NOISE, SWITCH], keep_states=True) == (NOISE_LABEL, 0)
    assert main(["run", str(write_study(project, [SWITCH], keep_states=True))]) == 1
    assert "are not among data.candidates" in capsys.readouterr().err
    (project / "runs/run_4.xtc").rename(project / "purged.xtc")
    assert update_study([NOISE, SWITCH]) == (NOISE_LABEL, 0)
    assert dm.load(project / "study").n_frames == 4000
    (project / "purged.xtc").rename(project / "runs/run_4.xtc")
    assert update_study([NOISE, SWITCH]) == (SWITCH_LABEL, 4000)


@pytest.mark.slow
@pytest.mark.integration
def test_default_candidates_omit_those_that_the_molecule_lacks_and_a_dry_run_ranks_none(project, monkeypatch, capsys):
    directory = write_study(project, None)
    files = list_files(project)
    assert main(["run", str(directory), "--dry-run"]) == 0
    assert "candidates to rank on a sample" in capsys.readouterr().out
    assert list_files(project) == files
    monkeypatch.setattr(feature_selection, "DEFAULT_CANDIDATES", [["sidechain_torsions"], [SWITCH]])
    run_study(directory)
    assert dm.load(directory).feature_ranking.candidates == [SWITCH_LABEL]
