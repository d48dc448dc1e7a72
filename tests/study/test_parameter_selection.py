import numpy as np
import pytest

import distmarkov as dm
from distmarkov.study import parameter_selection
from tests.pipeline.factories import simulate_features, simulate_switches


def test_short_runs_from_one_start_select_vamp():
    relaxing = dm.from_arrays([simulate_switches(30, seed) + simulate_features(30, seed)[:, 3:] for seed in range(400)])
    stationary = dm.from_arrays([simulate_features(5000, seed) for seed in range(6)])
    assert [
        parameter_selection.choose_projection(dm.covariances(ens, 2), ens).value for ens in (relaxing, stationary)
    ] == [
        "vamp",
        "tica",
    ]


@pytest.mark.parametrize("lengths", [[5000], [100] * 300, [9000, 10, 10]])
def test_subsample_has_a_bounded_size_and_contiguous_frames(lengths, monkeypatch):
    monkeypatch.setattr(parameter_selection, "_SUBSAMPLE_FRAMES", 1000)
    subsample = parameter_selection.subsample_ensemble(dm.from_arrays([np.arange(n) for n in lengths]))
    assert 900 <= subsample.n_frames <= 1100
    assert all(np.all(np.diff(trajectory) == 1) for trajectory in subsample)


def test_lag_is_short_in_any_order_of_many_sites():
    runs = [simulate_switches(8000, seed, [0.5] * 12 + [0.01] * 8) for seed in range(3)]
    for order in (slice(None), slice(None, None, -1)):
        assert parameter_selection.choose_lag(dm.from_arrays([states[:, order] for states in runs]), True, 0).value == 2


def test_constant_sites_get_a_lag_of_one_frame():
    assert parameter_selection.choose_lag(dm.from_arrays([np.zeros((500, 2), int)]), True, 0).value == 1


def test_one_set_needs_no_anchor():
    assert dm.fit_msm(np.array([[5, 1], [1, 5]])).pcca(1, anchors=[]).sets == [[0, 1]]


def test_faint_slow_process_is_the_first_component():
    scenario = dm.systems.make_scenario("faint_process")
    ens, slow_switch = dm.from_arrays(list(scenario.trajectories)), (scenario.hidden_states // 8).ravel()
    cov = dm.covariances(ens, 2)
    correlations = [
        abs(np.corrcoef(np.vstack(list(projection.transform(ens)))[:, 0], slow_switch)[0, 1])
        for projection in (parameter_selection.fit_projection(cov, ens, "tica", 4), dm.fit_tica(cov))
    ]
    assert correlations[0] > 0.5 > 0.1 > correlations[1]


def test_fast_noise_gets_no_component():
    ens = dm.from_arrays(list(dm.systems.make_scenario("nuisance").trajectories))
    assert parameter_selection.choose_n_components(dm.covariances(ens, 5), ens, "tica").value == 1
