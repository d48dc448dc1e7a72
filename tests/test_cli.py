import subprocess
import sys

import numpy as np
import pytest

import distmarkov as dm
from distmarkov.cli import main

VALID_TOML = '[data]\nsources = "run.npy"\n'


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("run.npy", np.random.default_rng(0).random((200, 2)))
    np.save("tiny.npy", np.ones((3, 2)))
    (tmp_path / "user_directory").mkdir()
    (tmp_path / "user_directory/report.html").write_text("user content")


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("analyze nothing/*.xtc --out s", 1, "nothing/*.xtc"),
        ("analyze run.npy --lag 5 ns --out s", 1, "such as 5ns"),
        ("clean user_directory --older-than nan", 1, "not a length of time"),
        ("analyze --out s", 1, "No files were given"),
        ("analyze run.npy --lag 0.5 --out s", 1, "with a unit"),
        ("analyze run.npy --lag 5ns --out s", 1, "Pass dt"),
        ("analyze run.npy --lag 900 --out s", 1, "No trajectory is longer"),
        ("analyze run.npy --lag 1e300ns --dt 1fs --out s", 1, "more than 2**63 frames"),
        ("analyze run.npy --dt 100 --out s", 1, "with a unit"),
        ("analyze run.npy --workers 0 --out s", 1, "workers"),
        ("analyze tiny.npy --out s", 1, "too few for a kinetic model"),
        ("analyze run.npy --out user_directory", 1, "already holds report.html"),
        ("analyze run.npy --out tiny.npy", 1, "is a file"),
        ("analyze run.npy --out s3://bucket/study", 1, "local directory"),
        ("analyze run.npy", 2, "--out"),
        ("analyse run.npy", 2, "analyze"),
        ("demo --out user_directory", 1, "directory with no demo"),
        ("ingest run.npy", 1, "--out is missing"),
        ("run nothing.toml", 1, "No such file"),
        ("info user_directory", 1, "no distmarkov store"),
    ],
)
def test_invalid_command_prints_an_error_and_writes_nothing(command, status, message, capsys, tmp_path):
    assert main(command.split()) == status
    assert message in capsys.readouterr().err
    assert not (tmp_path / "s/pipeline.toml").exists()
    assert (tmp_path / "user_directory/report.html").read_text() == "user content"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_TOML + "[model]\nn_cluster = 5", "Unknown key model.n_cluster. Did you mean 'n_clusters'?"),
        (VALID_TOML + "lag = 5", "Unknown key data.lag. Did you mean 'model.lag'?"),
        (VALID_TOML + "[modle]", "Did you mean 'model'?"),
        (VALID_TOML + "[cluster]\nworker = 2", "Did you mean 'workers'?"),
        (VALID_TOML + "[model]\nlag = 0.5", "such as '0.5 ns'"),
        (VALID_TOML + "[model]\nn_clusters = 'many'", "model.n_clusters: value"),
        (VALID_TOML + "[model]\nn_metastable = 'many'", "'many'"),
        (VALID_TOML + "stride = '2'", "data.stride is '2'"),
        (VALID_TOML + "features = [1]", "not a feature's name"),
        (VALID_TOML + "sites = 'atoms'", "not 'residues'"),
        ("[data]\nsources = [[1]]", "not a path"),
        ("[model]", "data is required"),
        ("[data]\nsources = run.npy", "line 2"),
        ("[experiment]\nname = 'lorentz'", "Did you mean 'lorenz'?"),
        ("[experiment]\nname = 'lorenz'\n[model]", "[experiment] alone"),
    ],
)
def test_invalid_pipeline_file_names_the_error(text, message, capsys, tmp_path):
    (tmp_path / "pipeline.toml").write_text(text, encoding="utf-8-sig")
    assert main(["run", "pipeline.toml"]) == 1
    assert message in capsys.readouterr().err


def test_ingest_creates_a_store_that_info_describes(capsys, tmp_path):
    assert main(["ingest", "run.npy", "--dry-run"]) == 0
    assert (
        main(["ingest", "run.npy", "tiny.npy", "--join=all", "--discard", "10", "--dt", "2ps", "--out", "s.zarr"]) == 0
    )
    capsys.readouterr()
    assert main(["info", "s.zarr"]) == 0
    assert "193 frames (386 ps)" in capsys.readouterr().out
    assert main(["ingest", "run.npy", "--out", "s.zarr"]) == 1
    assert dm.open_ensemble(tmp_path / "s.zarr").lengths.tolist() == [193]


@pytest.mark.slow
@pytest.mark.integration
def test_help_and_import_load_no_heavy_library():
    code = (
        "import sys, distmarkov.cli as c; c.main(['--help']); print({'numpy', 'dask', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("set()\n")


def test_every_public_name_resolves():
    for package in (dm, dm.report):
        assert all(getattr(package, name) is not None for name in package.__all__)
