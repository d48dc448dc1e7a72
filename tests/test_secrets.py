"""No message repeats a credential. Every input here is refused before anything is contacted."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distmarkov.cli import main
from distmarkov.engine.clusters import ClusterSettings, queues
from distmarkov.errors import DistmarkovError, redact_secrets
from distmarkov.pipeline.schema import Pipeline

SECRET = "hunter2"
URL = f"s3://key:{SECRET}@bucket/a.pdb"
KEYS = [(table, key) for table, field in Pipeline.model_fields.items() for key in field.annotation.model_fields]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("run.npy", np.ones((1, 2)))  # too short for a model, so that every run ends in an error


@pytest.mark.parametrize(
    "value", [f'"{URL}"', f'["{URL}"]', f'{{password = "{SECRET}"}}', f'[{{password = "{SECRET}"}}]']
)
@pytest.mark.slow
def test_secret_under_any_key_is_not_echoed(tmp_path, capsys, value):
    for table, key in KEYS:
        lines = [] if key == "sources" else ['data.sources = "run.npy"']
        (tmp_path / "pipeline.toml").write_text("\n".join([*lines, f"{table}.{key} = {value}"]))
        assert main(["run", "pipeline.toml"]) == 1
        assert SECRET not in "".join(capsys.readouterr()), (table, key)


@pytest.mark.parametrize("url", [URL, f"https://host.invalid/a.xtc?signature={SECRET}", f"s3://k:{SECRET}/x@b/a"])
@pytest.mark.parametrize(
    "command",
    [
        "run {}",
        "run a.toml {}",
        "info {}",
        "verify {}",
        "clean {}",
        "demo --out {}",
        "analyze {} --out study",
        "analyze run.npy --out {}",
        "analyze run.npy --top {} --out study",
        "analyze run.npy --scheduler {} --out study",
        "analyze run.npy --seed {} --out study",
        "ingest run.npy --out {}",
    ],
)
def test_secret_in_an_argument_is_not_echoed(tmp_path, capsys, command, url):
    assert main(command.format(url).split()) in (1, 2)
    assert SECRET not in "".join(capsys.readouterr())
    assert [path.name for path in tmp_path.iterdir()] == ["run.npy"]


def test_job_prologue_of_the_wrong_type_is_not_echoed(tmp_path):
    settings = ClusterSettings(kind="slurm", memory="1 GB", options={"job_script_prologue": f"export KEY={SECRET}"})
    with pytest.raises(DistmarkovError, match="job_script_prologue") as error:
        queues._build_cluster_options(settings, tmp_path)
    assert SECRET not in str(error.value)


def test_demo_to_a_url_leaves_no_local_directory(tmp_path, capsys):
    assert main(["demo", "--out", "s3://bucket/demo"]) == 1
    assert "--out is a URL" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["run.npy"]


@given(st.text("aZ9/+=:@%", min_size=1))
def test_password_is_masked_whatever_its_characters(password):
    assert redact_secrets(f"Cannot read s3://key:{password}@bucket/a.xtc.") == "Cannot read s3://***@bucket/a.xtc."


@pytest.mark.parametrize("text", ["s3://bucket/user@lab/run?.xtc", "/data/a@b:c/run.xtc", "tls://host:8786"])
def test_location_without_a_secret_is_unchanged(text):
    assert redact_secrets(text) == text
