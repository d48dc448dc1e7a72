"""Data that a release stored opens in every later one. The archives here are never rewritten."""

import json
import shutil
from dataclasses import MISSING, fields
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distmarkov as dm
from distmarkov.results.migrations import migrate_stage_record
from distmarkov.results.registry import SCHEMAS, build_result
from tests.pipeline.factories import run_study

FIXTURE_DIRECTORY = Path(__file__).parent
VERSION_1_KEYS = json.loads((FIXTURE_DIRECTORY / "result_fields.json").read_text())
CURRENT_SCHEMAS = json.loads((FIXTURE_DIRECTORY / "current_schemas.json").read_text())


def get_stored_fields(schema):
    specs = [spec for spec in fields(schema.result_type) if "unsaved" not in spec.metadata]
    return {schema.stored_keys.get(spec.name, spec.name): spec for spec in specs}


def test_format_1_study_opens_with_its_values(tmp_path):
    shutil.unpack_archive(FIXTURE_DIRECTORY / "version_1.zip", tmp_path)
    assert dm.verify(tmp_path).ok
    ens, study = dm.open_ensemble(tmp_path / "ensemble.zarr"), dm.load(tmp_path)
    expected = np.load(tmp_path / "expected.npz")
    assert (ens.version, str(ens.dt), ens.source_of(0, 450)) == (2, "10 ps", ("/data/runs/r0.npy", 450))
    assert_array_equal(np.vstack(list(ens)), expected["features"])
    assert_array_equal(np.hstack(list(dm.open_ensemble(tmp_path / "states.zarr"))), expected["states"])
    assert_array_equal(np.hstack(list(study.kmeans.assign(study.projection.transform(ens)))), expected["states"])
    assert_allclose(study.msm.timescales(2), expected["timescales"])
    assert_allclose(study.imd.timescales(2), expected["product_timescales"])
    assert_allclose(study.latent.invariant_measure, expected["measure"])
    assert dm.report.tables_of(study)
    assert dm.report.judge(study).findings


@pytest.mark.parametrize("tag", VERSION_1_KEYS)
def test_stored_keys_of_format_1_map_to_the_current_fields(tag):
    schema, members = SCHEMAS[tag], {key: [] for key in VERSION_1_KEYS[tag]}
    for migrate in schema.migrations:
        members = migrate(members)
    keys = get_stored_fields(schema)
    required = {key for key, spec in keys.items() if spec.default is MISSING and spec.default_factory is MISSING}
    assert required <= members.keys() <= keys.keys()


@pytest.mark.parametrize("tag", sorted({*SCHEMAS, *CURRENT_SCHEMAS}))
def test_stored_keys_change_only_with_the_schema_version(tag):
    """If this fails, map the renamed field in `SCHEMAS`, or add a migration and update current_schemas.json."""
    assert [SCHEMAS[tag].version, sorted(get_stored_fields(SCHEMAS[tag]))] == CURRENT_SCHEMAS[tag]


@pytest.mark.parametrize(("tag", "version"), [("os.system", 1), ("markov.Interval", 2)], ids=["tag", "version"])
def test_rejects_result_of_unknown_tag_or_newer_version(tag, version):
    with pytest.raises(dm.DistmarkovError, match=f"'{tag}', version {version}, is unknown"):
        build_result(tag, {"estimate": 1, "lower": 0, "upper": 2}, version)


def test_format_1_choice_record_gains_its_keys():
    record = migrate_stage_record({"key": "k", "data": "d", "value": (2, "Reason."), "warnings": []})
    assert record["value"] == {"value": 2, "reason": "Reason."}


@pytest.fixture
def released_study(tmp_path, monkeypatch):
    """Unpack a ``keep_states`` study of synthetic data that version 0.1.0 ran, updated and judged (verdict.json).

    Its report has no figures, to keep the archive small.
    """
    monkeypatch.setattr("distmarkov.report.page._render_plot", lambda plot, study: "")
    shutil.unpack_archive(FIXTURE_DIRECTORY / "version_1_warnings.zip", tmp_path)
    return tmp_path


def test_format_1_study_keeps_its_answer_and_one_warning_for_each_cause(released_study):
    assert dm.verify(released_study).ok
    study, released = dm.load(released_study), json.loads((released_study / "summary.json").read_text())
    assert_allclose(study.kinetics.timescales.estimate, released["msm"]["timescales"])
    assert_allclose(study.kinetics.populations.estimate, released["msm"]["set_populations"])
    codes = [item.code for item in dm.report.judge(study).diagnostics if item.severity == "warning"]
    assert codes == ["model_drift", "insufficient_transitions", "source_files"]
    stored = [*study.state_space.drift, *study.data.diagnostics, *study.imd.diagnostics]
    assert {str(item) for item in stored} <= set(json.loads((released_study / "verdict.json").read_text())["doubts"])
    assert "Passage times" in dm.report.render_report(study)


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize("keep_states", [True, False])
def test_format_1_study_updates_and_keeps_its_states_on_request(released_study, keep_states):
    stores = ("states.zarr", "subsystem_states.zarr")
    before = dm.load(released_study)
    old_labels = [list(dm.open_ensemble(released_study / store)) for store in stores]
    np.save(released_study / "runs/z.npy", np.load(released_study / "runs/r0.npy")[::-1])
    pipeline = released_study / "pipeline.toml"
    pipeline.write_text(pipeline.read_text().replace("keep_states = true", f"keep_states = {json.dumps(keep_states)}"))
    summary = run_study(released_study)
    after = dm.load(released_study)
    assert dm.verify(released_study).ok
    assert (summary["verdict"], after.n_frames) == ("warning", before.n_frames + 700)
    assert np.array_equal(after.kmeans.centers, before.kmeans.centers) == keep_states
    if keep_states:
        assert after.projection.lag == before.lag
        assert_array_equal(after.projection.components, before.projection.components)
        assert_array_equal(after.partition.coupling, before.partition.coupling)
        assert after.sets.sets == before.sets.sets
        assert [snapshot.n_frames for snapshot in after.history] == [2101, 2701, 3401]
        for store, labels in zip(stores, old_labels, strict=True):
            assert_array_equal(
                np.concatenate(list(dm.open_ensemble(released_study / store))[:-1]), np.concatenate(labels)
            )
