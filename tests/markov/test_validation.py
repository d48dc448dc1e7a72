import numpy as np
import pytest
from deeptime.decomposition import VAMP
from deeptime.markov.msm import MaximumLikelihoodMSM
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal

import distmarkov as dm
from distmarkov.markov import chapman_kolmogorov, cross_validate, default_lags, implied_timescales
from distmarkov.projection.cross_validation import cross_validate_features
from tests.markov.factories import WELL_SETS, WELLS, simulate_hidden_wells, simulate_states
from tests.strategies import chunking_options, seeds


@pytest.fixture(scope="module")
def well_states():
    return simulate_states(WELLS, 10_000, 10, dt="10 ps")


def fit_deeptime_msm(states, lag):
    return MaximumLikelihoodMSM(lagtime=lag, maxerr=1e-13).fit_fetch([np.ravel(states[i]) for i in range(len(states))])


def test_implied_timescales_match_deeptime(well_states):
    its = implied_timescales(well_states, [5, "10 ps", 20, 5], k=2, unit="ns")
    assert its.lags.tolist() == [1, 5, 20]
    assert_allclose(its.timescales, [0.01 * fit_deeptime_msm(well_states, lag).timescales()[:2] for lag in (1, 5, 20)])
    assert np.all((its.lower < its.timescales) & (its.timescales < its.upper))
    from_counts = implied_timescales(dm.count_transitions(well_states, [20, 1, 5, 7]), [1, 5, 20], k=2, unit="ns")
    assert_equal(from_counts.upper, its.upper)


def test_markovian_chain_converges_at_lag_one(well_states):
    its = implied_timescales(well_states)
    assert (its.choose_lag().lag, its.choose_lag().converged, its.is_too_short(1)) == (1, True, False)


def test_label_noise_requires_a_longer_lag():
    # The eigenvalue is 0.98^lag (1 - 2 flip_probability)^2, so the timescale is 16.5 at a lag of 1 and 45 at 20.
    its = implied_timescales(simulate_hidden_wells(flip_probability=0.01))
    assert_allclose(its.timescales[:5, 0], -1 / (np.log(0.98) + 2 * np.log(0.98) / its.lags[:5]), rtol=0.05)
    choice = its.choose_lag()
    assert choice.converged
    assert 10 <= choice.lag <= 30
    assert [its.is_too_short(lag) for lag in (1, 2, 20, 10**6)] == [True, True, False, False]


@pytest.mark.parametrize(
    ("flip_probability", "lags", "reason"),
    [(0.1, [1, 2, 5, 10], "still grow"), (0.5, [1, 2, 5], "no process is slower"), (0, [20, 200], "too few")],
    ids=["growing_timescales", "no_slow_process", "too_few_lags"],
)
def test_choose_lag_reports_why_no_lag_converged(flip_probability, lags, reason):
    choice = implied_timescales(simulate_hidden_wells(flip_probability=flip_probability), lags).choose_lag()
    assert not choice.converged
    assert reason in choice.reason
    assert choice.lag in lags


def test_each_lag_has_its_own_connected_set():
    runs = [np.array([90, 10, 90, 20, 10, 20, 20, 10, 10, 20, 20, 10])] * 6
    its = implied_timescales(dm.from_arrays(runs), [1, 3, 11])
    assert [labels.tolist() for labels in its.dropped_states] == [[], [90], [10, 20, 90]]
    assert_allclose(its.dropped_fractions, [0, 1 / 6, 1])
    assert np.isnan(its.timescales[2]).all()


def test_default_lags_are_bounded_by_trajectory_lengths():
    assert default_lags(dm.from_arrays([np.zeros(3, int)])) == [1]
    assert default_lags(dm.from_arrays([np.zeros(21, int)] * 500)) == [1, 2, 3, 4, 5]
    assert default_lags(dm.from_arrays([np.zeros(2_000_000, np.int32)]), 5) == [1, 10, 100, 1000, 10_000]


def test_chapman_kolmogorov_matches_deeptime(well_states):
    msm, references = (
        dm.fit_msm(dm.count_transitions(well_states, 4)),
        [fit_deeptime_msm(well_states, lag) for lag in (4, 8, 12)],
    )
    expected = references[0].ck_test(references, 3, include_lag0=False)
    ck = chapman_kolmogorov(msm, well_states, references[0].pcca(3).memberships, n_lags=3)
    assert_allclose(ck.predicted, expected.predictions, atol=1e-8)
    assert_allclose(ck.estimated, expected.estimates, atol=1e-8)
    assert ck.passed
    assert np.all((ck.estimated_lower < ck.estimated) & (ck.estimated < ck.estimated_upper))


def test_chapman_kolmogorov_matches_closed_form_and_fails_at_short_lag():
    states = simulate_hidden_wells()
    ck = chapman_kolmogorov(dm.fit_msm(dm.count_transitions(states, 1)), dm.count_transitions(states, [1, 2, 5]))
    assert_allclose(ck.predicted[:, 0, 0], (1 + (0.64 * 0.98) ** ck.lags) / 2, atol=0.015)
    assert_allclose(ck.estimated[:, 0, 0], (1 + 0.64 * 0.98**ck.lags) / 2, atol=0.015)
    assert not ck.passed
    assert ck.largest_deviation == pytest.approx((0.64 * 0.98**5 - (0.64 * 0.98) ** 5) / 2, abs=0.015)


@pytest.mark.slow
def test_chapman_kolmogorov_has_low_false_positive_rate():
    outcomes = []
    for seed in range(20):
        states = simulate_states(WELLS, 400, 10, seed)
        msm = dm.fit_msm(dm.count_transitions(states, 10))
        outcomes.append(chapman_kolmogorov(msm, states, WELL_SETS, n_samples=40, tolerance=0).passed)
    assert sum(outcomes) >= 17


@pytest.mark.slow
def test_pentapeptide_passes_validation_at_half_a_nanosecond(pentapeptide):
    projected = dm.fit_tica(pentapeptide, 5, 4).transform(pentapeptide)
    states = dm.fit_kmeans(projected, 100).assign(projected)
    its = implied_timescales(states)
    assert its.choose_lag().converged
    assert its.choose_lag().lag <= 10
    assert not its.is_too_short("0.5 ns")
    assert chapman_kolmogorov(dm.fit_msm(dm.count_transitions(states, 5)), states).passed


@given(chunking_options)
@pytest.mark.slow
def test_feature_cross_validation_matches_deeptime(chunking):
    rng = np.random.default_rng(0)
    runs = list(np.cumsum(rng.normal(size=(10, 60, 4)), axis=1) % 7 + 100)
    with dm.configure(**chunking):
        actual = cross_validate_features(dm.from_arrays(runs), 3, k=2, n_splits=2)
    models = [VAMP(3, dim=2).fit_fetch(runs[split::2]) for split in (0, 1)]
    assert_allclose(actual.scores, [models[1].score(2, models[0]) - 1, models[0].score(2, models[1]) - 1], rtol=1e-5)


def test_state_cross_validation_matches_that_of_indicator_features(well_states):
    indicators = dm.from_arrays([np.eye(6)[np.ravel(well_states[i])] for i in range(10)])
    actual, expected = (
        cross_validate(dm.count_transitions(well_states, 5), 2),
        cross_validate_features(indicators, 5, 2),
    )
    assert_allclose([actual.scores, actual.training_scores], [expected.scores, expected.training_scores], rtol=1e-8)
    exact_score = np.sum(np.sort(np.linalg.eigvals(WELLS))[-3:-1] ** 10)
    assert abs(actual.mean - exact_score) < 3 * actual.standard_error < 0.05 * exact_score


def test_held_out_score_is_lower_with_too_few_or_too_many_states():
    runs, rng = np.array(simulate_states(WELLS, 600, 10).to_xarray().states).reshape(10, -1), np.random.default_rng(0)
    candidates = (runs // 4, runs, runs * 150 + rng.integers(150, size=runs.shape))
    coarse, exact, fine = (
        cross_validate(dm.count_transitions(dm.from_arrays(list(labels)), 5), 2) for labels in candidates
    )
    assert exact.mean > max(coarse.mean, fine.mean) + 0.05
    assert fine.training_scores.mean() > exact.training_scores.mean()


@pytest.mark.filterwarnings("ignore::distmarkov.diagnostics.DistmarkovWarning")
@given(seeds, st.integers(1, 5), st.integers(3, 30), st.sampled_from([1, 2, 6, 12]), st.booleans())
@pytest.mark.slow
def test_validation_handles_minimal_data_without_errors(seed, n_states, n_frames, n_runs, reversible):
    rng = np.random.default_rng(seed)
    states = dm.from_arrays(list(np.cumsum(rng.random((n_runs, n_frames)) < rng.random(), axis=1) % n_states))
    its = implied_timescales(states, [1, 2], n_samples=20, reversible=reversible)
    counts = dm.count_transitions(states, 1)
    assert its.choose_lag().lag in (1, 2)
    assert not cross_validate(counts).mean < 0
    if its.dropped_fractions[0] > 0.999:
        return
    msm = dm.fit_msm(counts, reversible)
    sets = msm.pcca()
    bootstrap = msm.bootstrap(20, sets=sets)
    assert sets.populations.sum() == pytest.approx(1)
    assert not np.any(bootstrap.set_populations.lower > sets.populations + 1e-12)
    assert 0 <= chapman_kolmogorov(msm, states, sets, n_samples=20).largest_deviation <= 1 + 1e-12
    assert "lag" in repr(its)


def test_every_result_round_trips_through_save_and_load(well_states, tmp_path):
    counts = dm.count_transitions(well_states, 2)
    msm, its = dm.fit_msm(counts), implied_timescales(well_states, [1, 2, 4])
    flux, bootstrap = msm.flux(0, 5), msm.bootstrap(sets=WELL_SETS)
    results = [msm, its, its.choose_lag(), msm.pcca(), flux, flux.by_committor(), flux.pathways(), bootstrap]
    results += [bootstrap.evidence, chapman_kolmogorov(msm, well_states), cross_validate(counts)]
    for index, result in enumerate(results):
        result.save(tmp_path / f"{index}.zarr")
        loaded = dm.load(tmp_path / f"{index}.zarr")
        assert repr(loaded) == repr(result)
        assert loaded.to_xarray().identical(result.to_xarray())
    assert bootstrap.to_xarray().mfpt_upper.dims == ("set", "target_set")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        pytest.param(lambda ens, msm: implied_timescales(ens, 5), "lags=5 must be a list", id="scalar_lags"),
        pytest.param(lambda ens, msm: implied_timescales([np.eye(2)]), "found ndarray", id="matrix_as_counts"),
        pytest.param(lambda ens, msm: implied_timescales([msm.counts] * 2), "different lags", id="duplicate_lags"),
        pytest.param(
            lambda ens, msm: implied_timescales([msm.counts], [3]), "no counts at the lags 3", id="missing_lag"
        ),
        pytest.param(
            lambda ens, msm: chapman_kolmogorov(msm.counts, ens),
            "model must be a result of fit_msm",
            id="counts_as_model",
        ),
        pytest.param(
            lambda ens, msm: chapman_kolmogorov(msm, dm.count_transitions(ens, [3])),
            "Count at 4 frames",
            id="no_multiple_of_lag",
        ),
        pytest.param(
            lambda ens, msm: chapman_kolmogorov(msm, simulate_hidden_wells(100)),
            "lacks the model's labels 2, 3",
            id="missing_labels",
        ),
        pytest.param(
            lambda ens, msm: chapman_kolmogorov(msm, dm.from_arrays(list(ens))),
            "must equal model.dt",
            id="different_dt",
        ),
        pytest.param(
            lambda ens, msm: chapman_kolmogorov(msm, ens, tolerance=-1), "tolerance=-1", id="negative_tolerance"
        ),
        pytest.param(
            lambda ens, msm: chapman_kolmogorov(msm, ens, np.full((6, 2), 3.0)),
            "expected memberships",
            id="memberships_above_one",
        ),
        pytest.param(lambda ens, msm: cross_validate_features(ens, [1, 2]), "one lag", id="several_lags"),
    ],
)
def test_validation_rejects_invalid_argument(well_states, call, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        call(well_states, dm.fit_msm(dm.count_transitions(well_states, 2)))
