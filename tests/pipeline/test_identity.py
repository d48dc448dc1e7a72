"""One study never replaces the results or the files of another, or of a newer run."""

import os
import shutil

import numpy as np
import pytest
import tomli_w

import distmarkov as dm
from distmarkov.cli import main
from distmarkov.pipeline import outputs, runner
from tests.pipeline.factories import read_summary, simulate_features, simulate_switches

pytestmark = [pytest.mark.slow, pytest.mark.integration]

EXPERIMENT = '[experiment]\nname = "weak_coupling"\ncouplings = [0, 0.01]\nn_frames = 2000\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, no_figures):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    np.save("wild_type.npy", simulate_switches(3000, 0)[:, 0])
    np.save("mutant.npy", simulate_switches(2000, 1)[:, 0])
    return tmp_path / "project"


def write_pipeline(path, source, stores=".", **model):
    path.parent.mkdir(exist_ok=True)
    tables = {
        "data": {"sources": source},
        "model": {"lag": 1, "n_samples": 20, **model},
        "latent": {"enabled": False},
        "imd": {"enabled": False},
        "output": {"stores": stores},
    }
    path.write_text(tomli_w.dumps(tables))
    return path


def run_file(path, *options):
    return main(["run", str(path), *options])


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def remove_identity(directory):
    """Leave the files that format version 1 wrote."""
    for path in list(directory.rglob(".distmarkov")):
        shutil.rmtree(path)


@pytest.mark.parametrize("format_version_1", [False, True])
@pytest.mark.parametrize("first_name", ["pipeline.toml", "wild_type.toml"])
def test_second_pipeline_file_in_one_directory_is_refused(project, capsys, first_name, format_version_1):
    first = write_pipeline(project / first_name, "wild_type.npy")
    second = write_pipeline(project / "mutant.toml", "mutant.npy")
    assert run_file(first) == 0
    if format_version_1:
        remove_identity(project)
    before = read_all_files(project)
    assert run_file(second) == run_file(second, "--dry-run") == 1
    assert "mutant.toml would replace" in capsys.readouterr().err
    assert read_all_files(project) == before
    assert run_file(write_pipeline(first, "wild_type.npy", lag=2)) == 0
    assert (read_summary(project)["n_frames"], read_summary(project)["lag_frames"]) == (3000, 2)


@pytest.mark.parametrize("format_version_1", [False, True])
def test_stores_of_another_study_are_refused(project, format_version_1):
    for name in ("wild_type", "mutant"):  # equal text, and different data
        write_pipeline(project / name / "pipeline.toml", "run.npy", "../stores")
        shutil.copy(f"{name}.npy", project / name / "run.npy")
    assert run_file("wild_type") == 0
    if format_version_1:
        remove_identity(project)
    before = read_all_files(project)
    assert run_file("mutant") == 1
    assert read_all_files(project) == before
    assert run_file("wild_type") == 0


def test_copy_of_a_study_is_refused_only_if_it_shares_the_stores(project):
    for name, stores, status in [("shared", "../stores", 1), ("separate", ".", 0)]:
        assert run_file(write_pipeline(project / name / "pipeline.toml", "../wild_type.npy", stores)) == 0
        shutil.copytree(project / name, project / f"{name}_copy")
        assert run_file(write_pipeline(project / f"{name}_copy/pipeline.toml", "../mutant.npy", stores)) == status
        assert dm.load(project / name / stores).n_frames == 3000


def test_study_survives_a_rename_a_move_and_a_new_checkout(project):
    stores = str(project.with_name("stores"))
    assert run_file(write_pipeline(project / "a/first.toml", "../wild_type.npy", stores)) == 0
    assert run_file((project / "a/first.toml").rename(project / "a/pipeline.toml")) == 0
    assert run_file((project / "a").rename(project / "b")) == 0
    shutil.rmtree(project / "b")
    assert run_file(write_pipeline(project / "b/pipeline.toml", "../wild_type.npy", stores)) == 0
    assert read_summary(project / "b")["frames_decoded"] == 0
    assert (project / "b/report.html").exists()


def test_edited_report_is_not_replaced_when_the_stores_have_results(project, capsys):
    path = write_pipeline(project / "study/pipeline.toml", "../wild_type.npy", "../stores")
    assert run_file(path) == 0
    (project / "study/report.html").write_text("mine")
    assert run_file(write_pipeline(path, "../wild_type.npy", "../stores", lag=3)) == 1
    assert "already holds report.html" in capsys.readouterr().err
    assert ((project / "study/report.html").read_text(), dm.load("stores").lag) == ("mine", 1)


def test_failed_first_run_does_not_reserve_the_directory(project):
    assert run_file(write_pipeline(project / "typo.toml", "absent.npy")) == 1
    assert run_file(write_pipeline(project / "mutant.toml", "mutant.npy")) == 0


@pytest.mark.parametrize("name", ["figure.png", "summary.json"])
def test_experiment_replaces_only_its_own_files(project, name):
    (project / "experiment.toml").write_text(EXPERIMENT)
    (project / name).write_text("mine")
    assert run_file("experiment.toml") == 1
    assert (project / name).read_text() == "mine"
    (project / name).unlink()
    assert run_file("experiment.toml") == 0
    remove_identity(project)
    assert run_file("experiment.toml") == 0
    assert run_file(write_pipeline(project / "mutant.toml", "mutant.npy")) == 1
    assert read_summary(project)["experiment"] == "weak_coupling"


@pytest.mark.parametrize("slow_clusters", [6, 8], ids=["unchanged", "changed"])
@pytest.mark.parametrize(
    ("module", "function_name"), [(runner, "sync_store"), (runner, "build_study"), (outputs, "publish_files")]
)
def test_slow_run_leaves_the_outputs_of_a_newer_commit(project, monkeypatch, module, function_name, slow_clusters):
    np.save("features.npy", simulate_features(3000, 0))
    path = write_pipeline(project / "study/pipeline.toml", "../features.npy", n_clusters=6)
    assert run_file(path) == 0
    function, published = getattr(module, function_name), {}

    def run_faster_study(*arguments, **keywords):
        monkeypatch.setattr(module, function_name, function)
        assert run_file(write_pipeline(path, "../features.npy", n_clusters=4)) == 0
        published.update({name: (path.parent / name).read_bytes() for name in ("report.html", "summary.json")})
        return function(*arguments, **keywords)

    monkeypatch.setattr(module, function_name, run_faster_study)
    assert run_file(write_pipeline(path, "../features.npy", n_clusters=slow_clusters)) == 3
    assert published == {name: (path.parent / name).read_bytes() for name in ("report.html", "summary.json")}
    assert dm.load("study").token == read_summary(path.parent)["token"]
    assert len(np.unique(dm.open_ensemble("study/states.zarr")[0])) == 4


def test_failed_write_names_its_path(project, monkeypatch, capsys):
    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(outputs, "write_csv", fill_disk)
    assert run_file(write_pipeline(project / "study/pipeline.toml", "../mutant.npy")) == 1
    assert f".csv in {project}/study: " in capsys.readouterr().err


def test_file_name_that_is_not_utf8_is_escaped_in_the_outputs(project, capsys):
    (project / "runs").mkdir()
    source = shutil.copy("mutant.npy", os.fsdecode(b"runs/caf\xe9.npy"))
    assert main(["analyze", source, "--out", "study"]) == 1
    assert "caf\\xe9.npy is not valid UTF-8" in capsys.readouterr().err
    assert main(["analyze", "runs/*.npy", "--lag", "1", "--out", "study"]) == 0
    for name in ("report.html", "tables/restarts.csv"):
        assert "caf\\xe9.npy" in (project / "study" / name).read_text(encoding="utf-8")
    assert main(["run", "study"]) == main(["verify", "."]) == main(["clean", "."]) == 0
