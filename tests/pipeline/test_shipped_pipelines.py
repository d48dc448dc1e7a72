from pathlib import Path

import pytest

from distmarkov.pipeline.experiment import run_experiment
from distmarkov.pipeline.file import parse_pipeline, read_toml

PIPELINES = sorted(Path(__file__).parents[2].glob("pipelines/*/pipeline.toml"))


@pytest.mark.parametrize("path", PIPELINES, ids=lambda path: path.parent.name)
def test_every_shipped_pipeline_is_valid(path):
    tables = read_toml(path)
    if "experiment" in tables:
        assert tables["experiment"]["name"] in run_experiment(tables, path, dry_run=True)
    else:
        assert parse_pipeline(tables, path).data.sources
