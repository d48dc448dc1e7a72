"""Whole studies of data with known answers."""

import json
import subprocess
import sys
import tomllib

import mdtraj
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_allclose

import distmarkov as dm
from distmarkov.cli import main
from distmarkov.study import parameter_selection
from distmarkov.study.verdict import judge
from distmarkov.systems.chains import sample_chain
from distmarkov.systems.low_rank import rank_five_chain
from tests.pipeline.factories import (
    TIMESCALES,
    read_summary,
    run_study,
    simulate_features,
    simulate_switches,
    write_runs,
    write_toml,
)

pytestmark = [pytest.mark.slow, pytest.mark.integration]


def test_demo_recovers_the_planted_switches(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    protein = dm.systems.write_demo_protein(tmp_path / "reference")
    summary = read_summary(tmp_path)
    assert sorted(summary["imd"]["subsystems"]) == sorted(protein.subsystems)
    assert_allclose(summary["msm"]["timescales"][:2], protein.timescales[:2], rtol=0.1)
    assert (summary["verdict"], summary["time_unit"]) == ("ok", "ps")
    assert "Synthetic" in capsys.readouterr().out
    assert "synthetic" in (tmp_path / "report.html").read_text()

    # An exported frame, featurized again, is assigned to the set that it was exported for.
    study = dm.load(tmp_path / "results.zarr")
    for index in (0, study.sets.n_sets - 1):
        sample = tmp_path / f"structures/set_{index}_sample.xtc"
        exported = dm.ingest(sample, tmp_path / f"{index}.zarr", f"{sample}.pdb", dt="1 ps")
        assert set(study.kmeans.assign(study.projection.transform(exported))[0]) <= set(study.sets.sets[index])
    assert mdtraj.load(tmp_path / "structures/restarts.pdb").n_frames == len(study.restarts)

    moved = tmp_path.rename(tmp_path.with_name(f"{tmp_path.name} [moved]"))
    assert run_study(moved)["msm"] == summary["msm"]


def test_pentapeptide_agrees_locally_and_on_a_scheduler(data_directory, tmp_path, cluster, no_figures):
    directory = data_directory / "pentapeptide"
    command = ["analyze", str(directory / "*.xtc"), "--top", str(directory / "init-ww-penta.pdb"), "--lag", "0.5ns"]
    assert main([*command, "--features", "backbone_torsions", "--out", str(tmp_path / "local")]) == 0
    assert main([*command, "--out", str(tmp_path / "remote"), "--scheduler", cluster.scheduler_address]) == 0
    local, remote = read_summary(tmp_path / "local"), read_summary(tmp_path / "remote")
    assert (local["n_trajectories"], local["n_frames"], local["frames_decoded"]) == (12, 60_012, 60_012)
    assert_allclose(local["msm"]["timescales"][:4], [4650, 4530, 2780, 2540], rtol=0.1)
    assert local["imd"]["subsystems"] == remote["imd"]["subsystems"] == [["X:LEU2"], ["X:ALA3"], ["X:LEU4"]]
    assert_allclose(local["imd"]["timescales"][:3], local["msm"]["timescales"][:3], rtol=0.15)
    # Each slow residue's flip is a set. The rare states with two flips must not replace them.
    assert np.sum(np.array(local["msm"]["set_populations"]) > 0.005) >= 4
    study = dm.load(tmp_path / "local/results.zarr")
    assert 0.7 < study.sets.crispness <= 1
    ends = study.flux.source, study.flux.target
    source, target = (study.sets.assignments[np.searchsorted(study.msm.states, end[0])] for end in ends)
    assert 1 / study.flux.rate == pytest.approx(study.bootstrap.mfpt.estimate[source, target], rel=0.2)
    for key in ("msm", "imd", "latent"):
        assert_allclose(remote[key]["timescales"], local[key]["timescales"], rtol=1e-6)
    with Client(cluster) as client:  # attaching to a scheduler must leave it running
        assert len(client.nthreads()) == 2


def test_analyze_keeps_choices_automatic_and_rejects_a_different_study(tmp_path, capsys, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    write_runs(tmp_path / "runs", {f"r{seed}": simulate_features(4000, seed) for seed in range(6)})
    command = ["analyze", "runs/*.npy", "--dt", "1ns", "--out", "study"]
    assert main([*command, "--lag", "1.5ns"]) == 1
    assert main(command) == 0
    text, summary = (tmp_path / "study/pipeline.toml").read_text(), read_summary(tmp_path / "study")
    tables = tomllib.loads(text)
    assert tables["data"]["sources"] == ["../runs/*.npy"]
    study = dm.load(tmp_path / "study")
    assert {tables["model"][key] for key in study.reasons} == {"auto"}
    assert "auto" not in study.settings["model"].values()
    assert study.reasons["n_clusters"].startswith("The fewest whose held-out")
    assert summary["imd"]["subsystems"] == [[0, 1], [2]]
    assert_allclose(summary["imd"]["timescales"][:2], TIMESCALES, rtol=0.15)
    assert_allclose(summary["msm"]["timescales"][:2], TIMESCALES, rtol=0.15)

    assert run_study(tmp_path / "study") == {**summary, "frames_decoded": 0}
    capsys.readouterr()
    assert main(["analyze", "runs/r0.npy", *command[2:]]) == 1
    assert "differs in data.sources" in capsys.readouterr().err
    assert (tmp_path / "study/pipeline.toml").read_text() == text
    orphan_file = tmp_path / "study/ensemble.zarr/batches" / ("0" * 32) / "zarr.json"
    orphan_file.parent.mkdir()
    orphan_file.write_text("{}")
    assert main(["clean", "study", "--older-than", "0", "--dry-run"]) == 0
    assert orphan_file.exists()
    assert main(["info", "study"]) == main(["verify", "study"]) == main(["clean", "study", "--older-than", "0"]) == 0
    assert not orphan_file.exists()
    assert run_study(tmp_path / "study") == {**summary, "frames_decoded": 0}
    next(tmp_path.glob("study/ensemble.zarr/batches/*/features/c/0/0")).unlink()
    assert main(["verify", "study"]) == 4


def test_repeated_analyze_applies_a_corrected_option_unless_the_file_was_edited(tmp_path, capsys, no_figures):
    write_runs(tmp_path / "runs", {seed: simulate_switches(4000, seed)[:, 0] for seed in range(6)})
    command, file = (
        ["analyze", f"{tmp_path}/runs/*.npy", "--out", f"{tmp_path}/study"],
        tmp_path / "study/pipeline.toml",
    )
    assert main([*command, "--dt", "3ps"]) == 0
    (timescale,) = read_summary(file.parent)["kinetics"]["timescales"]
    assert main([*command, "--dt", "7ps"]) == 0
    assert read_summary(file.parent)["kinetics"]["timescales"] == pytest.approx([timescale * 7 / 3])
    text = file.read_text()
    assert main([*command, "--dt", "7ps", "--lag", "10ps"]) == 1
    assert file.read_text() == text
    file.write_text(edited := text.replace("n_samples = 100", "n_samples = 50"))
    assert main([*command, "--dt", "0.007ns"]) == 0
    capsys.readouterr()
    assert main([*command, "--dt", "5ps"]) == 1
    assert "differs in data.dt" in capsys.readouterr().err
    assert file.read_text() == edited


def test_state_files_with_one_two_or_twenty_sites_give_known_timescales(tmp_path, no_figures):
    for name, flip_probabilities in [("one", [0.01]), ("two", [0.01, 0.03]), ("many", [0.01] + [0.05] * 19)]:
        write_runs(
            tmp_path / name / "runs",
            {f"r{seed}": simulate_switches(4000, seed, flip_probabilities) + 5 for seed in range(6)},
        )
        summary = run_study(write_toml(tmp_path / name / "study", data={"kind": "states"}, model={"lag": "auto"}))
        assert summary["imd"]["subsystems"] == (
            [] if name == "one" else [[site] for site in range(len(flip_probabilities))]
        )
        slowest = summary["imd" if name == "many" else "msm"]["timescales"][0]
        assert (summary["time_unit"], slowest) == ("frames", pytest.approx(TIMESCALES[0], rel=0.15))
    assert "too many combinations" in " ".join(summary["warnings"])


def test_wide_features_are_reduced_per_site(tmp_path, monkeypatch, no_figures):
    monkeypatch.setattr(parameter_selection, "MAX_PROJECTED_COLUMNS", 3)
    monkeypatch.setattr(parameter_selection, "MAX_REDUCED_COLUMNS", 3)
    write_runs(tmp_path / "runs", {f"r{seed}": simulate_features(4000, seed)[:, ::-1] for seed in range(6)})
    directory = write_toml(tmp_path / "study", model={"lag": "auto"}, imd={"subsystems": [[2, 3], [1]]})
    summary = run_study(directory)
    assert_allclose(summary["msm"]["timescales"][:2], TIMESCALES, rtol=0.15)
    assert summary["imd"]["subsystems"] == [[2, 3], [1]]
    assert "too many for one projection" in (directory / "report.html").read_text()


def run_states_study(tmp_path, runs, lag):
    write_runs(tmp_path / "runs", dict(enumerate(runs)))
    summary = run_study(write_toml(tmp_path / "study", data={"kind": "states"}, model={"lag": lag}))
    return summary["verdict"], " ".join(summary["warnings"])


def test_mislabelled_frames_select_a_hidden_markov_model(tmp_path, no_figures):
    hidden = [simulate_switches(20_000, seed, [0.002])[:, 0] for seed in range(10)]
    rng = np.random.default_rng(99)
    observed = [np.where(rng.random(len(states)) < 0.1, 1 - states, states) for states in hidden]
    for name, runs in (("hmm", observed), ("msm", hidden)):
        assert run_states_study(tmp_path / name, runs, 1)[0] == "ok"
        kinetics = read_summary(tmp_path / name / "study")["kinetics"]
        assert kinetics["model"] == name
        assert (
            kinetics["timescales_lower"][0]
            < 250
            < kinetics["timescales_upper"][0]
            < 1.5 * kinetics["timescales_lower"][0]
        )
        assert_allclose(kinetics["mfpt"], [[0, 500], [500, 0]], rtol=0.2)
        assert_allclose(kinetics["rates"], [[-0.002, 0.002], [0.002, -0.002]], rtol=0.2)


def test_fixed_lag_that_no_model_corrects_is_a_warning(tmp_path, no_figures):
    scenario = dm.systems.make_scenario("two_timescales")
    # The labels follow the slow switch only while the fast one is off, so their noise is correlated in time.
    runs = list(scenario.hidden_states == 2)
    verdict, warnings = run_states_study(tmp_path / "fixed", [run.astype(int) for run in runs], 1)
    assert (verdict, "too short: correlations take" in warnings, 'Set lag = "auto"' in warnings) == (
        "warning",
        True,
        True,
    )
    assert run_states_study(tmp_path / "auto", [run.astype(int) for run in runs], "auto")[0] == "ok"
    slowest = read_summary(tmp_path / "auto/study")["kinetics"]["timescales"][0]
    assert slowest == pytest.approx(scenario.timescales[0], rel=0.25)


@pytest.mark.parametrize(("unassigned", "n_transitions"), [("milestone", 50), ("split", 25)])
def test_unassigned_setting_decides_whether_transitions_across_gaps_count(
    tmp_path, no_figures, unassigned, n_transitions
):
    write_runs(tmp_path / "runs", {0: np.append(np.tile(np.repeat([0, 1, 0, -1, 1, -1], [9, 9, 9, 1, 9, 1]), 25), 0)})
    run_study(write_toml(tmp_path / "study", model={"lag": 1, "unassigned": unassigned}))
    assert dm.load(tmp_path / "study").msm.counts.matrix[0, 1] == n_transitions


@pytest.mark.parametrize(("n_latent", "passes"), [("auto", True), (2, False)])
def test_latent_model_is_validated_on_the_global_sets(tmp_path, no_figures, n_latent, passes):
    chain = rank_five_chain(30)
    write_runs(tmp_path / "runs", {seed: sample_chain(chain.matrix, 20_000, seed) for seed in range(8)})
    tables = {"model": {"lag": 1, "n_metastable": 5}, "latent": {"n_latent": n_latent}}
    summary = run_study(write_toml(tmp_path / "study", data={"kind": "states"}, **tables))
    assert (summary["verdict"], summary["latent"]["ck_passed"]) == ("ok", passes)
    assert any("The latent model fails" in message for message in summary["warnings"]) != passes
    assert_allclose(summary["latent"]["set_populations"], chain.weights, atol=0.03)
    table = np.loadtxt(tmp_path / "study/tables/latent_sets.csv", delimiter=",", skiprows=1)
    assert_allclose(table[:, [1, 4]].T, [summary[key]["set_populations"] for key in ("latent", "msm")])
    assert np.all((table[:, 2] < table[:, 1]) & (table[:, 1] < table[:, 3]))
    latent, sets = (study := dm.load(tmp_path / "study")).latent, study.sets.sets
    times, passages = (
        np.loadtxt(tmp_path / f"study/tables/latent_{name}.csv", delimiter=",", skiprows=1, ndmin=2)
        for name in ("timescales", "passage_times")
    )
    assert_allclose(times[:, 1], latent.timescales())
    assert passages[0, :3] == pytest.approx([0, 1, latent.mfpt(sets[0], sets[1])])


def test_too_few_transitions_are_a_warning(tmp_path):
    verdict, warnings = run_states_study(tmp_path, [np.repeat([0, 1, 0, 1, 0], 2000)], 5)
    assert (verdict, "too few transitions" in warnings) == ("warning", True)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([np.zeros(500, int)], "shows no kinetics"),
        ([np.tile([0, 1, 1], 5)], "no error bars"),
        (
            [np.r_[sample_chain(np.full((2, 2), 0.5), 900, 0), [2] * 300]],
            "only one way. The model leaves out states with 25%",
        ),
        ([sample_chain(np.full((2, 2), 0.5), 900, 0), np.full(300, 2)], "25% of the frames, which no transition"),
        (
            [np.tile([0, 0, 1, 1], 2000), *[np.repeat([0, 2], 3)] * 200, np.repeat([2, 0], 3)],
            "of the population, because",
        ),
    ],
    ids=["one_state", "too_short", "one_way", "disconnected", "reweighted"],
)
def test_degenerate_data_is_a_warning(tmp_path, runs, message):
    verdict, warnings = run_states_study(tmp_path, runs, 1)
    assert (verdict, message in warnings) == ("warning", True)


def test_experiment_writes_figure_and_summary(tmp_path):
    (tmp_path / "pipeline.toml").write_text('[experiment]\nname = "weak_coupling"\n')
    subprocess.run([sys.executable, "-m", "distmarkov", "run", tmp_path], check=True)
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "summary.json").read_text())["experiment"] == "weak_coupling"


def test_too_many_features_or_no_model_is_a_warning(tmp_path, no_figures):
    rng = np.random.default_rng(0)
    write_runs(tmp_path / "runs", {f"r{index}": rng.normal(size=(250, 100)) for index in range(6)})
    assert "too few for 100 features" in " ".join(run_study(write_toml(tmp_path / "study"))["warnings"])
    verdict, warnings = run_states_study(tmp_path / "states", [rng.integers(2, size=(2000, 30))], 1)
    assert (verdict, "No model could be fitted" in warnings) == ("warning", True)


def test_rarely_entered_slow_state_does_not_define_a_set(tmp_path, no_figures):
    matrix = np.array([[0.7, 0.297, 0.003], [0.3, 0.7, 0], [0.01, 0, 0.99]])
    runs = [np.ravel(sample_chain(matrix, 20_000, seed)) for seed in range(3)]
    runs = [np.insert(states, np.flatnonzero(states == 1)[500], [1] + [3] * 300) for states in runs]
    write_runs(tmp_path / "runs", dict(enumerate(runs)))
    run_study(directory := write_toml(tmp_path / "study"))
    study = dm.load(directory / "results.zarr")
    assert study.sets.sets == [[0, 1, 3], [2]]
    assert 1 / study.flux.rate == pytest.approx(100, rel=0.25)
    run_study(write_toml(directory, model={"n_metastable": 3}))
    assert dm.load(directory / "results.zarr").sets.sets == [[0, 1], [2], [3]]


def test_product_faster_than_the_lag_is_a_warning(tmp_path, no_figures):
    write_runs(tmp_path / "runs", {seed: simulate_switches(6000, seed, [0.02] * 16) for seed in range(3)})
    summary = run_study(write_toml(tmp_path / "study", model={"lag": 40}))
    assert (summary["verdict"], summary["msm"]["timescales"]) == ("warning", [])
    assert "none is resolved" in summary["warnings"][0]


def test_product_is_the_answer_if_the_global_model_lacks_a_process(tmp_path, no_figures):
    write_runs(tmp_path / "runs", {seed: simulate_features(6000, seed) for seed in range(5)})
    assert run_study(write_toml(tmp_path / "study"))["kinetics"]["model"] == "msm"
    summary = run_study(write_toml(tmp_path / "study", model={"n_components": 1}))
    kinetics = summary["kinetics"]
    assert (summary["verdict"], kinetics["model"], kinetics["subsystem"]) == ("ok", "product", 0)
    assert "The global model lacks a process" in kinetics["reason"]
    assert_allclose(kinetics["timescales"], [*TIMESCALES, 1 / sum(1 / time for time in TIMESCALES)], rtol=0.15)
    table = np.loadtxt(tmp_path / "study/tables/timescales.csv", delimiter=",", skiprows=1)
    assert_allclose(table[:, 1], kinetics["timescales"])


@pytest.mark.parametrize(("n_other_sites", "severity"), [(1, "note"), (14, "warning")])
def test_coupled_subsystems_are_a_warning_only_if_the_product_is_the_answer(
    tmp_path, no_figures, n_other_sites, severity
):
    columns = [0, *range(n_other_sites + 1)]
    probabilities = [0.01] + [0.03] * n_other_sites
    write_runs(tmp_path / "runs", {seed: simulate_switches(6000, seed, probabilities)[:, columns] for seed in range(4)})
    summary = run_study(write_toml(tmp_path / "study", imd={"n_subsystems": len(columns)}))
    assert {item["code"]: item["severity"] for item in summary["diagnostics"]}["coupled_subsystems"] == severity


def test_many_undersampled_subsystems_are_one_warning(tmp_path, no_figures):
    write_runs(tmp_path / "runs", {0: simulate_switches(6000, 0, [0.001] * 12 + [0.05] * 14)})
    run_study(write_toml(tmp_path / "study", imd={"subsystems": [[site] for site in range(26)]}))
    verdict = judge(dm.load(tmp_path / "study"))
    assert [item.code for item in verdict.diagnostics if item.severity == "warning"] == ["insufficient_transitions"]


def test_chapman_kolmogorov_test_of_short_runs_is_uninformative(tmp_path, no_figures):
    runs = simulate_switches(100_000, 0, [0.002])[:, 0].reshape(-1, 20)
    np.save(tmp_path / "runs.npy", runs)
    run_study(write_toml(tmp_path / "study", "../runs.npy", data={"rows": "trajectories"}))
    verdict = judge(dm.load(tmp_path / "study"))
    assert "uninformative_test" in [item.code for item in verdict.diagnostics]
    assert not any("Chapman" in message for message in verdict.passed)


def test_product_does_not_replace_a_global_model_with_a_slower_process(tmp_path, no_figures):
    runs = [simulate_switches(30_000, seed, [1 / 80, 1 / 60, 0.5, 1 / 4000]) for seed in range(9)]
    for run in runs:
        run[:, 3] ^= run[:, 2]  # neither site shows the slow switch alone
    write_runs(tmp_path / "runs", dict(enumerate(runs)))
    assert run_study(write_toml(tmp_path / "study"))["kinetics"]["timescales"][0] == pytest.approx(2000, rel=0.3)


def test_chapman_kolmogorov_test_of_indistinguishable_sets_is_uninformative(tmp_path, no_figures):
    hidden = np.array(
        [sample_chain(np.array([[0.9995, 0.0005], [0.0045, 0.9955]]), 30_000, seed) for seed in range(10)]
    )
    labels = (np.random.default_rng(99).random(hidden.shape) < np.where(hidden, 0.7, 0.2)).astype(int)
    write_runs(tmp_path / "runs", dict(enumerate(labels)))
    summary = run_study(write_toml(tmp_path / "study"))
    assert summary["kinetics"]["populations"][1] == pytest.approx(0.1, abs=0.03)
    assert "uninformative_test" in [item["code"] for item in summary["diagnostics"]]
