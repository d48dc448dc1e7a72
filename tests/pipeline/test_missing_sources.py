"""A study finishes when its source files are gone."""

import json
import shutil

import pytest

import distmarkov as dm
from distmarkov.cli import main
from distmarkov.systems.protein import write_demo_protein


@pytest.mark.slow
@pytest.mark.integration
def test_study_prefers_existing_files_and_survives_a_full_purge(tmp_path, no_figures):
    demo, directory = write_demo_protein(tmp_path / "md"), tmp_path / "study"
    arguments = ["--top", str(demo.topology), "--out", str(directory), "--stride", "5"]
    assert main(["analyze", str(tmp_path / "md/run_[123].xtc"), *arguments]) == 0
    before = dm.load(directory / "results.zarr")

    def run_study():
        assert main(["run", str(directory)]) == 0
        summary, study = json.loads((directory / "summary.json").read_text()), dm.load(directory / "results.zarr")
        assert summary["frames_decoded"] == 0
        assert study.msm.timescales(1) == pytest.approx(before.msm.timescales(1))
        return summary, study

    (tmp_path / "md/run_1.xtc").unlink()
    summary, study = run_study()
    assert summary["verdict"] == "warning"
    assert "run_1.xtc" in (directory / "report.html").read_text()
    assert {trajectory for frames in study.frames.set_frames.values() for trajectory, _ in frames.tolist()} == {1, 2}
    assert {restart.trajectory for restart in study.restarts} <= {1, 2}
    assert study.frames.secondary_structure is not None

    shutil.rmtree(tmp_path / "md")
    _, study = run_study()
    assert study.frames.secondary_structure is None
    assert all(f"run_{index}.xtc" in (directory / "report.html").read_text() for index in (1, 2, 3))
