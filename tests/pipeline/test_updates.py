"""A study reuses its stages when its data or its settings change."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distmarkov as dm
from distmarkov.cli import main
from distmarkov.pipeline import outputs, runner
from distmarkov.storage.chunks import ChunkedArray
from distmarkov.storage.directory import StorageDirectory
from distmarkov.storage.manifests import list_versions
from distmarkov.systems.chains import sample_chain
from tests.pipeline.factories import (
    read_summary,
    run_study,
    simulate_features,
    simulate_switches,
    write_runs,
    write_toml,
)

RUNS = {f"r{seed}": simulate_features(3000, seed) for seed in range(5)}


pytestmark = [pytest.mark.slow, pytest.mark.integration, pytest.mark.usefixtures("no_figures")]


@pytest.fixture
def study_directory(tmp_path):
    write_runs(tmp_path / "runs", {"r0": RUNS["r0"][:1700], **{name: RUNS[name] for name in ("r1", "r2", "r4")}})
    directory = write_toml(tmp_path / "study")
    run_study(directory)
    return directory


@pytest.fixture
def batches_read(monkeypatch):
    """Record the (store, batch) of each chunk of frames that is read."""
    read_chunk, batches = ChunkedArray.read_chunk, set()

    def record_read(self, index):
        if self.directory.url.endswith(("/features", "/states")):
            batches.add(tuple(self.directory.url.split("/")[-4::2]))
        return read_chunk(self, index)

    monkeypatch.setattr(ChunkedArray, "read_chunk", record_read)
    return batches


def list_store_versions(directory):
    stores = [*directory.glob("*.zarr"), *(directory / "cache").iterdir()]
    return {
        store.name: list_versions(StorageDirectory.from_location(store)) for store in stores if store.name != "tiles"
    }


def assert_same_study(actual, expected):
    actual, expected = (dm.load(directory / "results.zarr") for directory in (actual, expected))
    assert_allclose(actual.projection.spectrum, expected.projection.spectrum, rtol=1e-10)
    assert_allclose(actual.dependency.matrix, expected.dependency.matrix, atol=1e-10)
    assert_array_equal(actual.msm.counts.matrix.toarray(), expected.msm.counts.matrix.toarray())
    assert actual.imd.subsystems == expected.imd.subsystems
    assert_allclose(actual.imd.timescales(), expected.imd.timescales(), rtol=1e-8)


def test_unchanged_study_reads_no_frame_and_commits_nothing(study_directory, batches_read):
    before, summary = list_store_versions(study_directory), read_summary(study_directory)
    assert run_study(study_directory) == {**summary, "frames_decoded": 0}
    assert (batches_read, list_store_versions(study_directory)) == (set(), before)


def test_update_after_file_changes_equals_a_fresh_run(study_directory, tmp_path):
    write_runs(tmp_path / "runs", {name: RUNS[name] for name in ("r0", "r3")})
    assert run_study(study_directory)["frames_decoded"] == 1300 + 3000
    run_study(fresh := write_toml(tmp_path / "fresh"))
    assert_same_study(study_directory, fresh)
    assert [snapshot.n_frames for snapshot in dm.load(study_directory / "results.zarr").history] == [10_700, 15_000]

    write_runs(tmp_path / "runs", {"r1": simulate_features(2000, 9)})
    (tmp_path / "runs/r2.npy").unlink()
    pipeline = study_directory / "pipeline.toml"
    pipeline.write_text(pipeline.read_text().replace("[data]", "[data]\ndrop_missing = true"))
    assert run_study(study_directory)["frames_decoded"] == 2000
    run_study(fresh := write_toml(tmp_path / "second_fresh"))
    assert_same_study(study_directory, fresh)


def test_keep_states_preserves_labels_and_reads_only_new_features(study_directory, tmp_path, batches_read):
    old_states, (old_batch,) = (
        dm.open_ensemble(study_directory / "states.zarr")[2],
        (study_directory / "ensemble.zarr/batches").glob("*/"),
    )
    before = dm.load(study_directory / "results.zarr")
    write_runs(tmp_path / "runs", {"r3": RUNS["r3"]})
    run_study(write_toml(study_directory, model={"keep_states": True}))
    assert ("ensemble.zarr", old_batch.name) not in batches_read
    after, states = dm.load(study_directory / "results.zarr"), dm.open_ensemble(study_directory / "states.zarr")
    assert_array_equal(after.kmeans.centers, before.kmeans.centers)
    assert_array_equal(states[2], old_states)
    new = before.projection.transform(dm.from_arrays([RUNS["r3"]], columns=before.projection.columns))
    assert_array_equal(states[3], before.kmeans.assign(new)[0])
    assert (after.msm.counts.matrix.sum(), after.state_space.drift) == (13_700 - 5 * 2, [])


@pytest.mark.parametrize(
    ("column", "message"),
    [(0, "kept states do not fit"), (3, "kept components do not fit")],
    ids=["clusters", "projection"],
)
def test_model_drift_is_reported(study_directory, tmp_path, column, message):
    shifted = simulate_features(6000, 7)
    shifted[:, column] += 5 * (np.arange(6000) // 500 % 2)
    write_runs(tmp_path / "runs", {"r9": shifted})
    summary = run_study(write_toml(study_directory, model={"keep_states": True}))
    assert summary["verdict"] == "warning"
    assert message in " ".join(summary["warnings"])
    assert summary["diagnostics"][0]["code"] == "model_drift"
    assert message in (study_directory / "report.html").read_text()


def test_changed_setting_reruns_only_downstream_stages(study_directory):
    before = list_store_versions(study_directory)
    run_study(write_toml(study_directory, latent={"n_latent": 2}))
    after = list_store_versions(study_directory)
    changed = {name for name in after if after[name] != before[name]}
    assert changed == {"latent", "latent_bootstrap", "latent_ck_test", "results.zarr"}
    run_study(write_toml(study_directory, model={"n_clusters": 9}, latent={"n_latent": 2}))
    changed = {name for name, versions in list_store_versions(study_directory).items() if versions != after[name]}
    assert {"clusters", "states.zarr", "msm", "latent"} <= changed
    assert not changed & {"ensemble.zarr", "covariances", "projected.zarr", "partition", "imd"}


def test_dry_run_lists_stages_and_writes_nothing(study_directory, tmp_path, capsys):
    def get_plan(directory):
        files = {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
        assert main(["run", str(directory), "--dry-run"]) == 0
        assert files == {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    assert not any("to run" in line for line in get_plan(study_directory))
    lines = get_plan(write_toml(study_directory, model={"n_clusters": 9}))
    assert {"covariances reused", "msm to run"} <= set(lines)
    write_runs(tmp_path / "runs", {"r3": RUNS["r3"]})
    lines = get_plan(write_toml(study_directory, model={"keep_states": True}))
    assert "components kept" in lines
    assert any(line.startswith("3,000 frames to decode") for line in lines)
    assert any(line.startswith("covariances to run 214.06 kiB 1 ") for line in get_plan(write_toml(tmp_path / "new")))


def test_failed_or_conflicting_run_preserves_previous_outputs(study_directory, monkeypatch, capsys):
    published = {
        name: (study_directory / name).read_bytes() for name in ("summary.json", "report.html", "tables/sets.csv")
    }
    write_toml(study_directory, model={"n_clusters": 9})

    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    def commit_concurrently(*arguments):
        dm.load(study_directory / "results.zarr").save(study_directory / "results.zarr")
        return outputs.publish_study(*arguments)

    for module, name, replacement, status in [
        (outputs, "write_csv", fill_disk, 1),
        (runner, "publish_study", commit_concurrently, 3),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, replacement)
            assert main(["run", str(study_directory)]) == status
        assert published == {name: (study_directory / name).read_bytes() for name in published}
        assert len(dm.load(study_directory / "results.zarr").msm.states) == 12
    assert "Another run committed" in capsys.readouterr().err
    assert run_study(study_directory)["msm"]["n_states"] == 9


def test_deleted_output_is_rewritten_and_user_files_are_preserved(study_directory):
    (study_directory / "report.html").unlink()
    (study_directory / "tables/mine.csv").write_text("x")
    run_study(study_directory)
    assert (study_directory / "report.html").exists()
    run_study(write_toml(study_directory, latent={"enabled": False}, imd={"enabled": False}))
    assert {path.name for path in (study_directory / "tables").glob("[im][ni]*")} == {"mine.csv"}


def test_keep_states_restores_clusters_when_a_setting_is_restored(study_directory, tmp_path):
    centers = dm.load(study_directory).kmeans.centers
    shifted = simulate_features(6000, 7)
    shifted[:, 3] += 5 * (np.arange(6000) // 500 % 2)
    write_runs(tmp_path / "runs", {"r9": shifted})
    warnings = " ".join(
        run_study(write_toml(study_directory, model={"keep_states": True, "n_clusters": 9}))["warnings"]
    )
    assert "labels are new" in warnings
    assert "kept components do not fit" in warnings
    summary = run_study(write_toml(study_directory, model={"keep_states": True}, imd={"n_subsystems": 1}))
    assert len(summary["imd"]["subsystems"]) == 1
    assert_array_equal(dm.load(study_directory).kmeans.centers, centers)


def test_new_state_combinations_are_reported_with_keep_states(tmp_path):
    write_runs(tmp_path / "runs", {f"r{seed}": simulate_switches(3000, seed) for seed in range(3)})
    directory = write_toml(tmp_path / "study", model={"keep_states": True})
    run_study(directory)
    write_runs(tmp_path / "runs", {"r9": simulate_switches(3000, 9) + 2})
    assert "about 25% of all frames" in " ".join(run_study(directory)["warnings"])


def test_study_neither_ingests_its_tables_nor_replaces_user_files(tmp_path, capsys):
    np.savetxt(tmp_path / "run.csv", RUNS["r0"], delimiter=",")
    directory = write_toml(tmp_path / "study", "..", output={"stores": "../.scratch"})
    (directory / "tables").mkdir()
    (directory / "tables/states.txt.gz").write_text("mine")
    assert main(["run", str(directory)]) == 1
    assert "already holds tables/" in capsys.readouterr().err
    (directory / "tables/states.txt.gz").unlink()
    assert run_study(directory)["n_trajectories"] == run_study(directory)["n_trajectories"] == 1


def test_sets_keep_their_numbers_when_populations_cross(tmp_path):
    def sample_two_wells(up, down, seed):
        return sample_chain(np.array([[1 - up, up], [down, 1 - down]]), 6000, seed)

    write_runs(tmp_path / "runs", {"first": sample_two_wells(0.01, 0.03, 0)})
    assert run_study(write_toml(tmp_path / "study"))["msm"]["set_populations"][0] > 0.6
    directory = write_toml(tmp_path / "study", model={"keep_states": True})
    write_runs(tmp_path / "runs", {f"later{seed}": sample_two_wells(0.03, 0.01, seed) for seed in range(1, 5)})
    assert run_study(directory)["msm"]["set_populations"][0] < 0.45
    assert dm.load(directory / "results.zarr").sets.sets == [[0], [1]]
    assert run_study(write_toml(tmp_path / "fresh"))["msm"]["set_populations"][0] > 0.55


def test_sets_keep_their_numbers_when_the_states_are_fitted_again(tmp_path):
    def sample_features(up, down, seed):
        states = sample_chain(np.array([[1 - up, up], [down, 1 - down]]), 6000, seed).reshape(-1, 1)
        return states + 0.1 * np.random.default_rng(seed).normal(size=(6000, 2))

    write_runs(tmp_path / "runs", {"m": sample_features(0.01, 0.03, 0)})
    assert run_study(write_toml(tmp_path / "study"))["kinetics"]["populations"][0] > 0.6
    write_runs(tmp_path / "runs", {f"a{seed}": sample_features(0.03, 0.01, seed) for seed in range(1, 5)})
    assert run_study(tmp_path / "study")["kinetics"]["populations"][0] < 0.45


@pytest.mark.parametrize("n_sites", [2, 15])
def test_slowed_fast_site_is_reported_with_keep_states(tmp_path, n_sites):
    flip_probabilities = [0.03] * n_sites
    write_runs(tmp_path / "runs", {"first": simulate_switches(5000, 0, [*flip_probabilities, 0.5])})
    directory = write_toml(tmp_path / "study", model={"keep_states": True})
    assert run_study(directory)["imd"]["fast_sites"] == [n_sites]
    write_runs(tmp_path / "runs", {"second": simulate_switches(5000, 1, [*flip_probabilities, 0.5])})
    assert "kept partition" not in " ".join(run_study(directory)["warnings"])
    write_runs(tmp_path / "runs", {"third": simulate_switches(80_000, 2, [*flip_probabilities, 0.01])})
    assert f"now have a slow process ({n_sites})" in " ".join(run_study(directory)["warnings"])


def test_lag_in_frames_or_in_time_has_the_same_key(tmp_path):
    write_runs(tmp_path / "runs", RUNS)
    run_study(directory := write_toml(tmp_path / "study", data={"dt": "1 ns"}, model={"lag": "2 ns"}))
    before = list_store_versions(directory)
    run_study(write_toml(directory, data={"dt": "1 ns"}, model={"lag": 2}))
    assert {name for name, versions in list_store_versions(directory).items() if versions != before[name]} == {
        "results.zarr"
    }


def test_changed_data_setting_resets_reasons_and_history(tmp_path):
    write_runs(tmp_path / "runs", RUNS)
    directory = write_toml(tmp_path / "study", data={"discard": 500}, model={"n_components": "auto"})
    run_study(directory)
    fixed_settings = {"n_components": dm.load(directory / "results.zarr").settings["model"]["n_components"]}
    run_study(write_toml(directory, data={"discard": 500}, model=fixed_settings))
    assert "n_components" in dm.load(directory / "results.zarr").reasons
    run_study(write_toml(directory, model=fixed_settings))
    study = dm.load(directory / "results.zarr")
    assert ("n_components" in study.reasons, len(study.history)) == (False, 1)


def test_second_pipeline_file_does_not_replace_a_study(study_directory, capsys):
    (study_directory / "long.toml").write_text(
        (study_directory / "pipeline.toml").read_text().replace("lag = 2", "lag = 9")
    )
    assert main(["run", str(study_directory / "long.toml")]) == 1
    assert "directory of its own" in capsys.readouterr().err
    assert read_summary(study_directory)["lag_frames"] == 2


def test_edit_during_analyze_is_preserved(tmp_path, monkeypatch):
    def edit_and_publish(*arguments):
        with (tmp_path / "study/pipeline.toml").open("a") as file:
            file.write("# mine\n")
        return outputs.publish_study(*arguments)

    monkeypatch.setattr(runner, "publish_study", edit_and_publish)
    write_runs(tmp_path / "runs", RUNS)
    assert main(["analyze", str(tmp_path / "runs"), "--lag", "2", "--out", str(tmp_path / "study")]) == 0
    assert (tmp_path / "study/pipeline.toml").read_text().endswith("# mine\n")
