"""Estimates, starts, diagnostics and conversions of hidden Markov models."""

import pickle

import numpy as np
import pytest

import distmarkov as dm
from distmarkov.diagnostics import collect_diagnostics
from distmarkov.errors import DistmarkovError
from distmarkov.hmm.fit import refine_msm
from tests.hmm.factories import (
    EMISSIONS,
    TRANSITIONS,
    build_switch,
    emit_labels,
    run_reference,
    sample_labels,
    sample_switch,
)

START = 0.05 + 0.85 * np.eye(3), (EMISSIONS + 0.1) / 1.6, np.full(3, 1 / 3)


@pytest.fixture(scope="module")
def states():
    return dm.from_arrays(sample_labels(5_000, 4), dt="2 ps")


@pytest.fixture(scope="module")
def hmm(states):
    return dm.fit_hmm(states, 1)


def fit_with_codes(*arguments, **options):
    with collect_diagnostics() as diagnostics:
        model = dm.fit_hmm(*arguments, **options)
    assert diagnostics == model.diagnostics
    return model, [diagnostic.code for diagnostic in diagnostics]


def test_recovers_the_parameters_by_decreasing_population(hmm):
    order = [1, 2, 0]
    np.testing.assert_allclose(hmm.transition_matrix, TRANSITIONS[np.ix_(order, order)], atol=0.006)
    np.testing.assert_allclose(hmm.emission_matrix, EMISSIONS[order], atol=0.025)


@pytest.mark.slow
@pytest.mark.parametrize(("lag", "reversible"), [(1, True), (3, False)])
def test_likelihood_equals_deeptime_from_the_same_start(lag, reversible):
    peer = pytest.importorskip("deeptime.markov.hmm")
    runs = [run.astype(np.int32) for run in sample_labels(1_000, 3)]
    estimator = peer.MaximumLikelihoodHMM(
        peer.HiddenMarkovModel(*START), lagtime=lag, reversible=reversible, accuracy=1e-7
    )
    expected = estimator.fit(runs).fetch_model()
    first, codes = fit_with_codes(dm.from_arrays(runs), lag, initial=START, max_iterations=1)
    actual = dm.fit_hmm(dm.from_arrays(runs), lag, reversible=reversible, initial=START, tolerance=1e-7)
    assert (codes, first.converged) == (["not_converged"], False)
    assert first.log_likelihood == pytest.approx(expected.likelihoods[0], abs=1e-6)
    assert actual.log_likelihood == pytest.approx(expected.likelihood, abs=1e-3)
    np.testing.assert_allclose(actual.timescales(), expected.transition_model.timescales(), rtol=1e-3)


def test_sparse_labels_and_a_permuted_start_change_nothing(states, hmm):
    labels = np.array([3, 70, 10**5, 10**7, 10**9, 2**31 - 1])
    relabelled = dm.from_arrays([labels[run] for run in states])
    actual = dm.fit_hmm(relabelled, 1, initial=(START[0], START[1][::-1]))
    np.testing.assert_array_equal(actual.observed_states, labels)
    np.testing.assert_allclose(actual.emission_matrix, hmm.emission_matrix, atol=1e-3)


def test_fitted_model_is_a_start_at_another_lag(states, hmm):
    np.testing.assert_allclose(dm.fit_hmm(states, "6 ps", initial=hmm).timescales(), hmm.timescales(), rtol=0.1)


@pytest.mark.slow
def test_default_finds_a_faint_slow_process_beside_a_strong_fast_one():
    rng = np.random.default_rng(0)
    slow, fast = (dm.systems.sample_chains(build_switch(time, 0.5), 10_000, 4, rng) for time in (300, 10))
    labels = 2 * emit_labels(slow, np.array([[0.75, 0.25], [0.25, 0.75]]), rng) + fast
    model = dm.fit_hmm(dm.from_arrays(list(labels)), 1)
    assert model.n_hidden == 4
    np.testing.assert_allclose(model.timescales(2), [300, 10], rtol=0.25)


def test_white_noise_has_no_slow_process():
    model, codes = fit_with_codes(dm.from_arrays([np.random.default_rng(0).integers(5, size=2_000)]), 1)
    assert (model.n_hidden, codes[0]) == (2, "no_slow_process")


def test_split_treats_unassigned_frames_as_missing(states, hmm):
    rng = np.random.default_rng(0)
    runs = [np.where(rng.random(len(run)) < 0.4, -1, run) for run in states]
    model = dm.fit_hmm(dm.from_arrays(runs, dt="2 ps"), 1, 3, unassigned="split")
    np.testing.assert_allclose(model.timescales(), hmm.timescales(), rtol=0.1)


@pytest.mark.parametrize("matrix", [[[1, 0], [0.1, 0.9]], np.eye(2)])
def test_absorbing_start_does_not_stay_absorbing(matrix):
    states = sample_switch(50, 0.3, (40, 100), 1.5)
    expected = dm.fit_hmm(states, 1, 2)
    actual = dm.fit_hmm(states, 1, initial=(matrix, expected.emission_matrix), tolerance=0.1)
    np.testing.assert_allclose(actual.transition_matrix, expected.transition_matrix, atol=0.002)


@pytest.mark.parametrize("error_rate", [0, 0.1])
@pytest.mark.parametrize("lag", [1, 4])
def test_one_way_data_has_a_diagnostic_and_unbounded_intervals(error_rate, lag):
    rng = np.random.default_rng(0)
    hidden = np.arange(300) > rng.integers(50, 250, (20, 1))
    labels = (hidden ^ (rng.random(hidden.shape) < error_rate)).astype(int)
    labels[:, -12:] = 1  # an error in the last frames cannot be told from a return
    model, codes = fit_with_codes(dm.from_arrays(list(labels)), lag)
    assert (codes, model.diagnostics[0].values) == (["one_way_transition"], {"sources": [0], "targets": [1]})
    result = model.bootstrap(sets=[[0], [1]])
    assert (result.timescales.lower[0], result.timescales.upper[0], result.mfpt.upper[0, 1]) == (0, np.inf, np.inf)
    assert (result.populations.lower.tolist(), result.populations.upper.tolist()) == ([0, 0], [1, 1])


def test_empty_hidden_state_has_a_diagnostic_and_is_no_slow_process():
    labels = dm.systems.sample_chains(build_switch(20, 0.3), 5_000, 1)[0]
    labels[2_000] = 2
    start = [[0.95, 0.05, 0], [0.05, 0.95, 0], [0, 0, 1]], [[0.9, 0, 0.1], [0, 0.9, 0.1], [0.5, 0.5, 0]], [0.5, 0.5, 0]
    model, codes = fit_with_codes(dm.from_arrays([labels]), 1, initial=start, max_iterations=7, tolerance=10)
    assert codes == ["fewer_than_requested"]
    assert model.timescales(1)[0] == pytest.approx(20, rel=0.25)
    assert model.bootstrap().timescales.upper[0] < 40


def test_refinement_keeps_the_folds_and_the_order_of_the_sets(states, hmm):
    msm = dm.fit_msm(dm.count_transitions(states, 1))
    sets = msm.pcca(3)
    model = refine_msm(states, msm, sets)
    assert model.log_likelihood == pytest.approx(hmm.log_likelihood, abs=0.05)
    assert model.group_observed_states() == sets.sets
    np.testing.assert_allclose(model.counts.by_fold.sum(axis=0), msm.counts.by_fold.sum(axis=0), rtol=0.05)


def test_decoding_of_a_store_is_lazy_and_follows_the_exported_parameters(states, hmm, tmp_path):
    pytest.importorskip("deeptime")
    with dm.configure(task_frames=700):
        decoded = hmm.decode_states(dm.store_ensemble(states, tmp_path / "states.zarr"))
    assert not decoded.frames.cost.in_memory
    peer = hmm.to_deeptime()
    likelihoods = peer.output_probabilities
    matrix = peer.transition_model.transition_matrix
    posteriors = run_reference([states[1]], 1, matrix, likelihoods, peer.initial_distribution)[2][0]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(decoded))[1], posteriors.argmax(axis=1))
    with pytest.raises(DistmarkovError, match=r"states\.dt=None must equal hmm\.dt"):
        hmm.decode_states(dm.from_arrays(list(states)))


def test_saved_model_loads_with_the_same_results(hmm, tmp_path):
    hmm.save(tmp_path / "hmm.zarr")
    loaded = dm.load(tmp_path / "hmm.zarr")
    assert loaded.to_xarray().identical(hmm.to_xarray())
    assert loaded.to_xarray().emission_matrix.sel(state=0, observed_state=2) == hmm.emission_matrix[0, 2]
    assert "3 hidden, 6 observed" in repr(loaded)
    np.testing.assert_array_equal(loaded.bootstrap().timescales.upper, hmm.bootstrap().timescales.upper)


def test_implied_timescales_refuses_the_model(states, hmm):
    with pytest.raises(DistmarkovError, match="Call fit_hmm"):
        dm.implied_timescales(states, [1, 2], model=hmm)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lag": [1, 2]}, "single lag"),
        ({"n_hidden": 1}, "n_hidden is 1"),
        ({"n_hidden": 7}, "n_hidden=7 must be at most 6"),
        ({"unassigned": "drop"}, "Unknown unassigned"),
        ({"tolerance": 0}, "tolerance=0"),
        ({"max_iterations": 0}, "max_iterations is 0"),
        ({"initial": "pcca"}, "must be an HMM"),
        ({"initial": START, "n_hidden": 2}, r"expected \(2, 2\)"),
        ({"initial": (START[0], 2 * START[1])}, "emission_matrix of initial must be non-negative"),
        ({"states": dm.from_arrays([np.zeros(9, int)])}, "at least 2 labels"),
        ({"states": dm.from_arrays([np.zeros((9, 2), int)])}, "2 columns"),
    ],
)
def test_rejects_invalid_parameters(states, options, message):
    with pytest.raises(DistmarkovError, match=message):
        dm.fit_hmm(**{"states": states, "lag": 1} | options)
