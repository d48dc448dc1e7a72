"""The experiments at small sizes, compared with their exact and published values."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from distmarkov.experiments import channel_dimer, hodgkin_huxley, lorenz, sampling_scaling, terminal_trap, weak_coupling

PIPELINE_DIRECTORY = Path(__file__).parents[2] / "pipelines"


def run_experiment(module, output_directory, **parameters):
    results = module.run(module.Parameters(**parameters), output_directory)
    assert (output_directory / "figure.png").read_bytes().startswith(b"\x89PNG")
    return json.loads(json.dumps(results, allow_nan=False))


@pytest.mark.parametrize(
    "module", [channel_dimer, hodgkin_huxley, lorenz, sampling_scaling, terminal_trap, weak_coupling]
)
def test_pipeline_file_matches_the_default_parameters(module):
    name = module.__name__.rpartition(".")[2]
    table = tomllib.loads((PIPELINE_DIRECTORY / name / "pipeline.toml").read_text())["experiment"]
    assert table.pop("name") == name
    assert module.Parameters(**table) == module.Parameters()
    with pytest.raises(ValidationError):
        module.Parameters(sead=1)


@pytest.mark.slow
def test_connection_steps_match_the_published_plot(tmp_path):
    steps = run_experiment(sampling_scaling, tmp_path, n_chains=[2, 3, 5], n_realizations=200)["mean_steps"]
    # Read from the authors' plot, which itself averages few runs.
    np.testing.assert_allclose(steps["chains"], [60, 70, 80], rtol=0.15)
    np.testing.assert_allclose(steps["pairs"], [155, 185, 200], rtol=0.15)
    np.testing.assert_allclose(steps["full"], [155, 410, 3_700], rtol=0.15)


@pytest.mark.slow
def test_weak_coupling_scores_match_exact_values(tmp_path):
    results = run_experiment(weak_coupling, tmp_path, couplings=[0, 0.01, 0.05])
    for score, expected in {"trace": [0, 0.032, 0.16], "frobenius": [0, 0.039936, 0.1792]}.items():
        np.testing.assert_allclose(results[f"exact_{score}"], expected, atol=1e-12)
        np.testing.assert_allclose(results[f"sampled_{score}"], expected, atol=0.008)
    assert max(results["sampled_feature_score"]) < 1e-3
    assert results["joint_is_better"] == [False, True, True]


@pytest.mark.slow
def test_gates_connect_sooner_than_the_classical_channel_model(tmp_path):
    results = run_experiment(hodgkin_huxley, tmp_path, sampling=[3, 300, 10_000], n_realizations=40)
    assert np.round(results["exact"]["conductance_at_2_4_8"], 3).tolist() == [3.677, 10.748, 15.430]
    # Both times are close to exponential, so the mean of 40 has a relative standard error of 16%.
    assert results["imd"]["mean_time_to_connect"] == pytest.approx(40, rel=0.3)
    assert results["classical"]["mean_time_to_connect"] == pytest.approx(6_000, rel=0.4)
    assert results["imd"]["connected_share"] == [0, 1, 1]
    assert results["classical"]["connected_share"][1] < 0.2
    np.testing.assert_allclose(results["imd"]["timescales"][2], [1.6963, 0.8481, 0.5654, 0.4241], rtol=0.015)
    assert results["imd"]["largest_conductance_error"][2] < results["classical"]["largest_conductance_error"][2] / 2


@pytest.mark.slow
def test_dimer_is_partitioned_into_its_two_channels(tmp_path):
    results = run_experiment(channel_dimer, tmp_path, couplings=[0.5, 1])
    assert np.round(results["exact"]["switch, own gate"], 4).tolist() == [0.2805, 0.3221]
    assert np.round(results["exact"]["gates of one channel"], 4).tolist() == [0.3489, 0.4179]
    assert results["largest_error"] < 0.02
    expected = [[f"{name}:switch", *(f"{name}:gate{gate}" for gate in range(1, 5))] for name in "AB"]
    assert results["subsystems"] == [expected, expected]


@pytest.mark.slow
def test_lorenz_latent_states_are_the_wings_and_the_measure_matches_the_histogram(tmp_path):
    sizes = {"n_frames": 300_000, "n_boxes": 40, "lengths": [20_000, 200_000], "grids": [8, 16]}
    results = run_experiment(lorenz, tmp_path, n_realizations=2, reference_frames=10**6, **sizes)
    assert results["wing_agreement"] > 0.95
    assert results["distance_from_histogram"] < 0.02
    assert results["errors"]["latent"][1] < 0.7 * results["errors"]["latent"][0]
    assert results["errors"]["latent"][1] == pytest.approx(results["errors"]["histogram"][1], rel=0.1)
    assert results["bic"]["full_chain_seen_pairs"] < results["bic"]["latent"] < results["bic"]["full_chain"]
    assert (tmp_path / "figure.png").stat().st_size > 20_000


@pytest.mark.slow
def test_trap_has_weight_one_in_the_literal_measure_and_zero_in_the_latent_measure(tmp_path):
    results = run_experiment(terminal_trap, tmp_path, n_states=50)
    assert (results["n_latent"], results["traps"]) == (6, [[50, 51, 52, 53, 54]])
    assert results["trap_weight"] == pytest.approx({"latent": 0, "histogram": 0.05, "literal": 1})
    assert results["l1_error"]["latent"] < results["l1_error"]["histogram"]
    np.testing.assert_allclose(results["timescales"]["latent"], results["timescales"]["exact"], rtol=0.1)
    assert (tmp_path / "figure.png").stat().st_size > 20_000
