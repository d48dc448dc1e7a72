import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, signal

import distmarkov as dm
from benchmarks.calibration import compute_passage_time
from distmarkov.markov.analysis.set_kinetics import interpolate_set_kinetics
from distmarkov.markov.validation.decay import FoldCorrelator
from distmarkov.markov.validation.reversibility import is_driven
from distmarkov.markov.validation.sampling_diagnostics import compute_timescale_errors
from distmarkov.projection.decay import compute_integrated_times
from distmarkov.study.metastable import match_set_order
from distmarkov.study.model_selection import select_model
from tests.pipeline.factories import simulate_switches


def select_default_model(runs):
    states = dm.from_arrays(list(runs))
    counts = dm.count_transitions(states, dm.default_lags(states))
    return select_model(states, counts, reversible=None, is_lag_fixed=False, n_samples=50, seed=0)


@pytest.mark.parametrize("seed", range(3))
def test_markov_chain_keeps_the_shortest_lag(seed):
    selection = select_default_model(dm.systems.make_scenario("exact_labels", seed).trajectories)
    assert (selection.lag, selection.hmm, selection.reversible) == (1, None, True)


def test_bias_bound_is_below_the_true_bias_and_near_it():
    scenario = dm.systems.make_scenario("noisy_labels")
    msm = dm.fit_msm(dm.count_transitions(dm.from_arrays(list(scenario.trajectories)), 1))
    true_bias = 1 - msm.timescales(1)[0] / scenario.timescales[0]
    selection = select_default_model(scenario.trajectories)
    assert true_bias - 0.15 < selection.initial_bias <= true_bias + 0.02
    assert selection.hmm.timescales(1)[0] == pytest.approx(scenario.timescales[0], rel=0.25)


def test_correlator_equals_the_regression_slope_of_the_frames():
    rng = np.random.default_rng(0)
    labels, function = rng.integers(4, size=500).repeat(3), rng.normal(size=(4, 1))
    counts = dm.count_transitions(dm.from_arrays([labels]), 2)
    slopes = FoldCorrelator(counts, np.empty((0, counts.n_folds))).correlate(np.arange(4), function)
    assert slopes[0, 0] == pytest.approx(np.polyfit(function[labels[:-2], 0], function[labels[2:], 0], 1)[0])


@pytest.mark.parametrize(("backward", "expected"), [(0.1, False), (0.03, True)])
def test_ring_is_driven_only_with_a_net_current(backward, expected):
    identity = np.eye(8)
    matrix = 0.1 * np.roll(identity, 1, 1) + backward * np.roll(identity, -1, 1) + (0.9 - backward) * identity
    runs = [[dm.systems.sample_chain(matrix, 20_000, seed)] for seed in range(5)]
    assert [is_driven(dm.count_transitions(dm.from_arrays(run), 1)) for run in runs] == [expected] * 5


@given(st.integers(2, 5), st.integers(1, 20), st.integers(0, 1000))
def test_passage_times_at_any_lag_give_those_of_one_frame(n_sets, lag, seed):
    rates = np.random.default_rng(seed).uniform(1e-4, 5e-3, (n_sets, n_sets))
    matrix, masks = linalg.expm(rates - np.diag(rates.sum(axis=1))), np.eye(n_sets, dtype=bool)
    steps, expected = (
        np.array([[compute_passage_time(chain, source, target) for target in masks] for source in masks])
        for chain in (np.linalg.matrix_power(matrix, lag), matrix)
    )
    passage_times, rate_matrix = interpolate_set_kinetics(steps, lag)
    assert_allclose(passage_times, expected, rtol=1e-6, atol=1e-6)
    assert_allclose(rate_matrix, matrix - np.eye(n_sets), atol=1e-9)


def test_timescale_error_of_a_switch_is_that_of_its_event_count():
    states = simulate_switches(100_000, 0, [0.005])[:, 0]
    msm = dm.fit_msm(dm.count_transitions(dm.from_arrays([states]), 1))
    errors = compute_timescale_errors(msm, msm.counts.matrix.sum(axis=1), 1)
    assert errors[0] == pytest.approx(np.count_nonzero(np.diff(states)) ** -0.5, rel=0.03)


def test_integrated_time_is_the_timescale_times_the_fraction_of_the_variance():
    rng, memory = np.random.default_rng(0), np.exp(-1 / 50)
    slow = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=(400_000, 2)), axis=0)
    ens = dm.from_arrays([slow + [0, 1] * rng.normal(size=slow.shape)])
    times = compute_integrated_times(dm.fit_tica(ens, 1, 2), ens, dm.default_lags(ens, 20))
    assert_allclose(times, [50, 25], rtol=0.15)


@given(st.permutations(range(5)))
def test_matching_recovers_any_permutation(order):
    previous = np.repeat(np.arange(5), [500, 50, 20, 5, 1])
    assert_array_equal(match_set_order(previous, np.array(order)[previous], 5), order)


def test_set_that_splits_keeps_its_number_in_the_larger_part():
    previous, current = np.repeat([0, 1, 1], [50, 40, 10]), np.repeat([1, 2, 0], [50, 40, 10])
    assert_array_equal(match_set_order(previous, current, 3), [1, 2, 0])
