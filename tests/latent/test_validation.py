"""Bootstrap intervals, the Chapman-Kolmogorov test and implied timescales of latent models."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from deeptime.markov.msm import MarkovStateModel
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import distmarkov as dm
from distmarkov.latent import resampling
from distmarkov.markov import chapman_kolmogorov, implied_timescales
from distmarkov.markov.estimation.intervals import (
    compute_interval_scale,
    compute_percentile_interval,
    draw_fold_weights,
)
from distmarkov.markov.validation import set_transitions
from distmarkov.systems.low_rank import rank_five_chain
from tests.latent.factories import METHODS
from tests.markov.factories import simulate_hidden_wells

CHAIN = rank_five_chain(40)
BASINS = [np.flatnonzero(CHAIN.basins == basin).tolist() for basin in range(5)]
MEMBERSHIPS = np.eye(5)[CHAIN.basins]
FAST_OPTIONS = {"n_starts": 1, "n_samples": 0}


@pytest.fixture(scope="module")
def states():
    return CHAIN.sample_from_rarest(21, 3000)


@pytest.fixture(scope="module")
def latent(states):
    return dm.fit_latent(dm.count_transitions(states, 1), 5, **FAST_OPTIONS)


def suppress_diagnostics():
    return warnings.catch_warnings(action="ignore", category=dm.DistmarkovWarning)


def compute_passage_times(reference, sets):
    return np.array([[reference.mfpt(source, target) for target in sets] for source in sets])


def fit_true_basins(counts):
    """Return deeptime's model of the dense matrix whose latent states are the true basins."""
    emission_counts = MEMBERSHIPS.T @ counts
    return MarkovStateModel(MEMBERSHIPS @ (emission_counts / emission_counts.sum(axis=1, keepdims=True)))


def is_covered(interval, value):
    return (interval.lower <= value) & (value <= interval.upper)


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
def test_bootstrap_matches_dense_models_of_resamples(latent, is_large, monkeypatch):
    monkeypatch.setattr(resampling, "is_large", lambda matrix: is_large)
    sets = [[0, 1, 9], [17, 30], [33]]  # they overlap several basins, and omit most states
    interval_scale = compute_interval_scale(latent.counts)
    bootstrap = latent.bootstrap(20, seed=3, k=3, sets=sets)
    weights = np.vstack([np.ones(latent.counts.n_folds), draw_fold_weights(latent.counts, 20, 3)])
    references = [fit_true_basins(latent.counts.reweight_folds(fold_weights)) for fold_weights in weights]
    populations = [[reference.stationary_distribution[labels].sum() for labels in sets] for reference in references]
    for interval, is_probability, values in [
        (bootstrap.timescales, False, [reference.timescales(3) for reference in references]),
        (bootstrap.mfpt, False, [compute_passage_times(reference, sets) for reference in references]),
        (bootstrap.set_populations, True, populations),
    ]:
        expected = compute_percentile_interval(
            np.array(values[0]), np.array(values[1:]), interval_scale, probability=is_probability
        )
        for attribute in ("estimate", "lower", "upper"):
            assert_allclose(getattr(interval, attribute), getattr(expected, attribute), rtol=1e-7, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_intervals_cover_true_populations_and_passage_times(method):
    passage_times, covered = compute_passage_times(MarkovStateModel(CHAIN.matrix), BASINS), []
    for seed in range(40):
        counts = dm.count_transitions(CHAIN.sample_from_rarest(21, 1500, seed), 1)
        bootstrap = dm.fit_latent(counts, 5, method, **FAST_OPTIONS).bootstrap(40, seed=seed, sets=BASINS)
        covered.append(
            [
                is_covered(bootstrap.set_populations, CHAIN.weights).mean(),
                is_covered(bootstrap.mfpt, passage_times)[passage_times > 0].mean(),
            ]
        )
    assert all(0.88 <= coverage <= 0.99 for coverage in np.mean(covered, axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_loaded_model_reproduces_fit_intervals_with_other_worker_count(states, method, tmp_path):
    fitted = dm.fit_latent(dm.count_transitions(states, 2), 6, method, 4, n_starts=1, n_samples=30)
    fitted.save(tmp_path / "model.zarr")
    with dm.configure(workers=3):
        bootstrap = dm.load(tmp_path / "model.zarr").bootstrap(30, seed=4, sets=BASINS)
    pairs = [(bootstrap.populations, fitted.measure_interval), (bootstrap.timescales, fitted.timescale_interval)]
    for actual, expected in pairs:
        assert_allclose([actual.lower, actual.upper], [expected.lower, expected.upper], rtol=1e-7)
    bootstrap.save(tmp_path / "bootstrap.zarr")
    assert dm.load(tmp_path / "bootstrap.zarr").to_xarray().identical(bootstrap.to_xarray())


@pytest.mark.slow
def test_one_latent_state_per_state_matches_full_chain_validation():
    states = dm.from_arrays([10 * run for run in rank_five_chain(10).sample_from_rarest(200, 60)], dt="2 ns")
    counts, sets = dm.count_transitions(states, 2), [[0, 10, 20], [40], [80, 90]]
    models = dm.fit_latent(counts, 10, **FAST_OPTIONS), dm.fit_msm(counts, reversible=False)
    actual, expected = (model.bootstrap(20, k=3, sets=sets, unit="us").to_xarray() for model in models)
    for name in expected:
        if not name.startswith(("populations_", "free_energies_")):  # per-state intervals use a different method
            assert_allclose(actual[name], expected[name], rtol=1e-6, err_msg=name)
    actual, expected = (chapman_kolmogorov(model, states, sets, n_samples=20).to_xarray() for model in models)
    for name in expected:
        assert_allclose(actual[name], expected[name], atol=1e-9, err_msg=name)
    actual, expected = (implied_timescales(states, [1, 3], k=3, n_samples=20, model=model) for model in models)
    assert_allclose(
        [actual.timescales, actual.lower, actual.upper],
        [expected.timescales, expected.lower, expected.upper],
        rtol=1e-6,
    )
    assert not actual.reversible


def test_sampling_diagnostics_match_lumped_chain(states, latent):
    evidence = latent.bootstrap(0, k=4, sets=BASINS).evidence
    lumped = dm.fit_msm(MEMBERSHIPS.T @ latent.counts.matrix @ MEMBERSHIPS, reversible=False).bootstrap(0, k=4).evidence
    assert_allclose(evidence.process_transitions, lumped.process_transitions)
    assert_allclose(evidence.priorities @ MEMBERSHIPS, lumped.priorities)
    paths = CHAIN.basins[np.array(list(states))]
    has_transition = paths[:, 1:] != paths[:, :-1]
    exit_counts, entry_counts = np.bincount(paths[:, :-1][has_transition]), np.bincount(paths[:, 1:][has_transition])
    assert_array_equal(evidence.set_transitions, np.minimum(exit_counts, entry_counts))
    assert evidence.undersampled_states[0] in BASINS[lumped.undersampled_states[0]]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_trap_is_excluded_from_resamples_and_validation(method):
    states = CHAIN.sample_into_trap(40_000, 0.1)
    with pytest.warns(dm.DistmarkovWarning, match="trap"):
        latent = dm.fit_latent(dm.count_transitions(states, 1), 6, method, n_samples=0)
    sets = [*BASINS, latent.traps[0]]
    bootstrap, ck = latent.bootstrap(20, sets=sets), chapman_kolmogorov(latent, states, sets, n_samples=20)
    assert bootstrap.set_populations.upper[5] == bootstrap.populations.upper[40:].min() == 1
    assert bootstrap.set_populations.lower[5] == bootstrap.populations.lower[40:].max() == 0
    assert np.isnan([bootstrap.mfpt.estimate[5], bootstrap.mfpt.estimate[:, 5]]).all()
    assert np.isfinite(bootstrap.mfpt.upper[:5, :5]).all()
    assert bootstrap.evidence.undersampled_sets == [5]
    assert not bootstrap.evidence.priorities[40:].any()
    untrapped = dm.fit_latent(latent.counts.matrix[:40, :40], 5, method, **FAST_OPTIONS).bootstrap(0, k=4).evidence
    assert_allclose(bootstrap.evidence.process_transitions[:4], untrapped.process_transitions, rtol=1e-3)
    with pytest.warns(dm.DistmarkovWarning, match="cannot fail"):
        chapman_kolmogorov(latent, states, [[40, 41], [42]], n_samples=0)
    with suppress_diagnostics():
        assert not dm.fit_latent(latent.counts, 1, method, **FAST_OPTIONS).bootstrap(0).evidence.priorities[40:].any()
    assert ck.passed
    assert_allclose(ck.estimated[:, :5, :5].sum(axis=2), 1)
    its = implied_timescales(states, [1, 2], n_samples=0, model=latent)
    assert [dropped.tolist() for dropped in its.dropped_states] == [[40, 41, 42, 43, 44]] * 2
    assert its.timescales.max() < 100


def test_bootstrap_of_raw_matrix_uses_random_folds(latent):
    matrix_model = dm.fit_latent(latent.counts.matrix, 5, **FAST_OPTIONS)
    with pytest.warns(dm.DistmarkovWarning, match="split at random into 10"):
        bootstrap = matrix_model.bootstrap(sets=BASINS)
    expected = latent.bootstrap(sets=BASINS).set_populations
    assert bootstrap.n_folds == 10
    ratios = (bootstrap.set_populations.upper - bootstrap.set_populations.lower) / (expected.upper - expected.lower)
    assert np.all((ratios > 0.5) & (ratios < 2))
    assert not matrix_model.bootstrap(0).has_intervals


@pytest.mark.slow
@given(st.integers(0, 2**16), st.sampled_from([30, 300]), st.sampled_from([1, 2**8, 2**17]))
def test_ck_test_matches_dense_matrix_powers_and_frame_counts(seed, n_runs, max_elements):
    """With 30 runs, many states have no outgoing counts at the longer lags, and the counts are not connected."""
    paths = np.array(list(rank_five_chain(150).sample_from_rarest(12, n_runs, seed))) * 3
    states = dm.from_arrays(list(paths))
    with pytest.MonkeyPatch.context() as patch, suppress_diagnostics():
        patch.setattr(set_transitions, "_BATCH_ELEMENTS", max_elements)
        latent = dm.fit_latent(dm.count_transitions(states, 2), 3, METHODS[seed % 2], tolerance=1e-3, **FAST_OPTIONS)
        memberships = np.random.default_rng(seed).dirichlet([0.3] * 3, len(latent.states))
        ck = chapman_kolmogorov(latent, states, memberships, n_lags=3, n_samples=0)
    pi, indices = latent.invariant_measure, np.searchsorted(latent.states, paths)
    for row, lag in enumerate([2, 4, 6]):
        start_weights = memberships.T * pi
        predicted = start_weights @ np.linalg.matrix_power(latent.transition_matrix, lag // 2) @ memberships
        assert_allclose(ck.predicted[row], predicted / start_weights.sum(axis=1, keepdims=True), atol=1e-10)
        sources, targets = indices[:, :-lag].ravel(), indices[:, lag:].ravel()
        sources, targets = sources[pi[targets] > 0], targets[pi[targets] > 0]
        pair_weights = start_weights[:, sources] / np.bincount(sources)[sources]
        assert_allclose(
            ck.estimated[row], pair_weights @ memberships[targets] / pair_weights.sum(axis=1, keepdims=True), atol=1e-10
        )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("k", "should_pass"), [(1, False), (2, False), (4, False), (5, True), (8, True)])
def test_ck_test_fails_only_if_k_is_too_small(states, k, should_pass, method):
    latent = dm.fit_latent(dm.count_transitions(states, 1), k, method, tolerance=1e-4, **FAST_OPTIONS)
    assert chapman_kolmogorov(latent, states, BASINS, n_samples=20).passed == should_pass


@pytest.mark.slow
def test_ck_test_matches_closed_form_and_fails_at_short_lag():
    rng = np.random.default_rng(0)
    states = dm.from_arrays([10 * np.ravel(run) + rng.integers(10, size=len(run)) for run in simulate_hidden_wells()])
    latent = dm.fit_latent(dm.count_transitions(states, 1), 2, **FAST_OPTIONS)
    ck = chapman_kolmogorov(latent, states, n_samples=20)
    assert_allclose(ck.predicted[:, 0, 0], (1 + (0.64 * 0.98) ** ck.lags) / 2, atol=0.015)
    assert_allclose(ck.estimated[:, 0, 0], (1 + 0.64 * 0.98**ck.lags) / 2, atol=0.015)
    assert not ck.passed
    its = implied_timescales(states, [1, 5, 20, 50], n_samples=20, model=latent)
    assert_allclose(its.timescales[:, 0], -its.lags / np.log(0.64 * 0.98**its.lags), rtol=0.1)
    assert its.is_too_short(1)


@pytest.mark.slow
def test_ck_test_rarely_fails_on_true_model_and_intervals_cover_truth():
    expected, passed, covered = (
        np.array([np.linalg.matrix_power(CHAIN.basin_transition_matrix, s) for s in range(1, 6)]),
        [],
        [],
    )
    for seed in range(20):
        states = CHAIN.sample_from_rarest(21, 1000, seed)
        latent = dm.fit_latent(dm.count_transitions(states, 1), 5, **FAST_OPTIONS)
        ck = chapman_kolmogorov(latent, states, BASINS, n_samples=40, tolerance=0)
        passed.append(ck.passed)
        bands = (ck.predicted_lower, ck.predicted_upper), (ck.estimated_lower, ck.estimated_upper)
        covered.append([((lower <= expected) & (expected <= upper))[expected > 0.01].mean() for lower, upper in bands])
    assert sum(passed) >= 17
    assert all(0.88 <= coverage <= 0.99 for coverage in np.mean(covered, axis=0))


def test_ck_test_on_one_set_warns_that_it_cannot_fail(states):
    with pytest.warns(dm.DistmarkovWarning, match="cannot fail"):
        chapman_kolmogorov(dm.fit_latent(dm.count_transitions(states, 1), 1, **FAST_OPTIONS), states, n_samples=0)


@pytest.mark.parametrize("method", METHODS)
def test_implied_timescales_match_separate_fit_at_each_lag(states, method):
    counts = dm.count_transitions(states, [1, 2, 4])
    fits = [dm.fit_latent(lag_counts, 5, method, 7, n_starts=2, n_samples=20) for lag_counts in counts]
    its = implied_timescales(counts, n_samples=20, seed=7, model=fits[0])
    for attribute, values in [("estimate", its.timescales), ("lower", its.lower), ("upper", its.upper)]:
        assert_allclose(values, [getattr(fit.timescale_interval, attribute) for fit in fits], rtol=1e-7)
    assert_allclose(
        its.timescales, np.tile(MarkovStateModel(CHAIN.basin_transition_matrix).timescales(), (3, 1)), rtol=0.2
    )
    assert its.choose_lag().lag == 1


@pytest.mark.slow
@given(st.integers(0, 2**16), st.integers(1, 6), st.integers(3, 30), st.sampled_from([1, 2, 6, 12]), st.integers(1, 6))
def test_validation_handles_very_short_trajectories(seed, n, n_frames, n_runs, k):
    rng = np.random.default_rng(seed)
    states = dm.from_arrays(list(np.cumsum(rng.random((n_runs, n_frames)) < rng.random(), axis=1) % n))
    counts = dm.count_transitions(states, 1)
    with suppress_diagnostics():
        latent = dm.fit_latent(counts, min(k, len(counts.states)), METHODS[seed % 2], max_iterations=30, **FAST_OPTIONS)
        if not latent.invariant_measure.any():
            with pytest.raises(dm.DistmarkovError, match="No state of this model recurs"):
                latent.bootstrap()
            return
        sets = latent.pcca()
        bootstrap, ck = latent.bootstrap(20, sets=sets), chapman_kolmogorov(latent, states, sets, n_samples=20)
        its = implied_timescales(states, [1, 2], n_samples=20, model=latent)
    assert_allclose(bootstrap.set_populations.estimate, sets.populations)
    assert not np.any(bootstrap.set_populations.lower > sets.populations + 1e-12)
    assert bootstrap.evidence.priorities.sum() == pytest.approx(1)
    assert 0 <= ck.largest_deviation <= 1 + 1e-12
    assert its.choose_lag().lag in (1, 2)


@pytest.mark.slow
def test_pentapeptide_model_passes_ck_test_and_agrees_with_msm(pentapeptide):
    projected = dm.fit_tica(pentapeptide, 5, 4).transform(pentapeptide)
    states = dm.fit_kmeans(projected, 100).assign(projected)
    counts = dm.count_transitions(states, 5)
    latent, msm = dm.fit_latent(counts, 16, n_samples=0), dm.fit_msm(counts)
    sets = latent.pcca()
    actual, expected = latent.bootstrap(sets=sets), msm.bootstrap(sets=sets)
    assert chapman_kolmogorov(latent, states, sets).passed
    assert is_covered(actual.set_populations, expected.set_populations.estimate).all()
    assert is_covered(actual.mfpt, expected.mfpt.estimate).all()


def test_implied_timescales_warn_with_unconverged_lags(states):
    with suppress_diagnostics():
        latent = dm.fit_latent(dm.count_transitions(states, 1), 5, "plsa", max_iterations=2, **FAST_OPTIONS)
    with pytest.warns(dm.DistmarkovWarning, match="still improving after max_iterations=2 iterations at the lags 1, 3"):
        implied_timescales(states, [1, 3], n_samples=0, model=latent)


def test_ck_test_ignores_states_absent_from_model(states, latent):
    extended = dm.from_arrays([*states, *[np.array([0, 0, 99, 99, 99, 0])] * 200])
    assert_allclose(
        chapman_kolmogorov(latent, extended, BASINS, n_samples=0).estimated[:, :, 4],
        chapman_kolmogorov(latent, states, BASINS, n_samples=0).estimated[:, :, 4],
        atol=0.002,
    )


def test_intervals_are_invariant_to_count_scale(latent):
    scaled = replace(latent.counts, matrix=latent.counts.matrix / 1e6, by_fold=latent.counts.by_fold / 1e6)
    actual, expected = (
        model.bootstrap(20, sets=BASINS).mfpt for model in (dm.fit_latent(scaled, 5, **FAST_OPTIONS), latent)
    )
    assert_allclose([actual.lower, actual.upper], [expected.lower, expected.upper], rtol=1e-6)


def test_implied_timescales_reject_non_model_argument(states):
    with pytest.raises(dm.DistmarkovError, match="fit_latent, found int"):
        implied_timescales(states, model=5)
