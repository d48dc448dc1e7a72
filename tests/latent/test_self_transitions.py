"""The model P = diag(s) + diag(1 - s) Gamma Lambda against dense matrices and planted chains."""

import tracemalloc

import numpy as np
import pytest
from deeptime.markov.msm import MarkovStateModel
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import xlogy

import distmarkov as dm
from distmarkov.latent import kernels
from distmarkov.markov.linalg.transitions import LowRankTransitions, StickyTransitions
from distmarkov.markov.sampling import sample_chains
from distmarkov.systems.low_rank import rank_five_chain
from tests.latent.factories import METHODS, count_paths, get_codes, ignore_diagnostics

CHAIN = rank_five_chain(40)
BASINS = [np.flatnonzero(CHAIN.basins == basin).tolist() for basin in range(5)]
SELF_TRANSITIONS = np.random.default_rng(0).uniform(0.3, 0.9, 40)
MATRIX = np.diag(SELF_TRANSITIONS) + (1 - SELF_TRANSITIONS[:, None]) * CHAIN.matrix


@pytest.fixture(scope="module")
def states():
    return dm.from_arrays(list(sample_chains(MATRIX, 100, 2000, 0, np.arange(2000) % 40)))


@pytest.fixture(scope="module")
def counts(states):
    return dm.count_transitions(states, 1)


def fit_model(counts, method="dbmr", k=5, **options):
    return dm.fit_latent(counts, k, method, **{"self_transitions": True, "n_starts": 2, "n_samples": 0} | options)


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.integers(2, 120), st.integers(1, 5), st.sampled_from([0, 0.05, 0.49]))
def test_operator_matches_dense_matrix(seed, n, k, spread):
    rng = np.random.default_rng(seed)
    left, right = rng.dirichlet([0.3] * k, n), rng.dirichlet([1] * n, k)
    stays = 0.5 + rng.uniform(-spread, spread, n)
    jumps = LowRankTransitions(left, right, MarkovStateModel(left @ right).stationary_distribution)
    operator, matrix = StickyTransitions(jumps, stays), np.diag(stays) + (1 - stays[:, None]) * (left @ right)
    pi, functions, domain = operator.stationary, rng.random((n, 3)), np.arange(n) > 0
    assert_allclose(pi @ matrix, pi)
    assert_allclose(operator.apply(functions), matrix @ functions)
    assert_allclose(operator.propagate(functions.T), functions.T @ matrix)
    assert_allclose((operator.factors[0] @ operator.factors[1]).toarray(), matrix)
    assert_allclose(operator.reverse_time().apply(np.eye(n)), matrix.T * pi / pi[:, None])
    expected_steps = np.linalg.solve(np.eye(n - 1) - matrix[1:, 1:], np.ones(n - 1))
    assert_allclose(operator.accumulate_reward(np.ones(n), domain)[1:], expected_steps)
    values, vectors = operator.compute_eigenpairs(min(n, 6))
    assert_allclose(np.abs(values), np.sort(np.abs(np.linalg.eigvals(matrix)))[::-1][:6], atol=1e-7)
    assert_allclose(matrix @ vectors, vectors * values, atol=1e-5)


def test_exact_counts_give_the_generating_matrix():
    model = fit_model(1e9 * MATRIX)
    assert_allclose(model.self_transitions, SELF_TRANSITIONS, atol=1e-4)
    assert_allclose(model.transition_matrix, MATRIX, atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_kinetics_match_deeptime(counts, method):
    model = fit_model(counts, method)
    stays = model.self_transitions
    matrix = np.diag(stays) + (1 - stays[:, None]) * (model.memberships @ model.emissions)
    reference = MarkovStateModel(matrix)
    assert model.log_likelihood == pytest.approx(xlogy(counts.matrix.toarray(), matrix).sum())
    assert_allclose(model.invariant_measure, reference.stationary_distribution)
    assert_allclose(model.timescales(8), reference.timescales(8))
    assert_allclose(model.to_deeptime().timescales(8), reference.timescales(8))
    assert model.mfpt([0, 1], [20]) == pytest.approx(reference.mfpt([0, 1], [20]))
    actual, expected = model.flux([0, 1], [20]), reference.reactive_flux([0, 1], [20])
    assert actual.rate == pytest.approx(expected.rate)
    assert_allclose(actual.gross_flux.toarray(), expected.gross_flux, atol=1e-14)
    assert sorted(model.pcca(5).sets) == BASINS


@pytest.mark.slow
def test_default_selects_self_transitions_and_validates(states, counts, tmp_path):
    dm.fit_latent(counts, n_samples=40).save(tmp_path / "model.zarr")
    model, exact = dm.load(tmp_path / "model.zarr"), MarkovStateModel(MATRIX)
    assert (model.n_latent, model.choice.self_transitions, model.warnings) == (5, True, [])
    assert model.choice.self_transition_gain > 0.5
    assert model.to_xarray()["self_transitions"].dims == ("state",)
    bootstrap = model.bootstrap(40, k=10, sets=BASINS)
    assert_allclose(bootstrap.timescales.upper, model.timescale_interval.upper)
    for interval, expected in [
        (bootstrap.timescales, exact.timescales(10)),
        (bootstrap.populations, exact.stationary_distribution),
    ]:
        assert np.mean((interval.lower <= expected) & (expected <= interval.upper)) >= 0.8
        assert np.median(interval.upper / interval.lower) < 1.5
    assert dm.chapman_kolmogorov(model, states, BASINS, n_samples=20).passed
    assert not dm.chapman_kolmogorov(fit_model(counts, k=3), states, BASINS, n_samples=20).passed
    scan = dm.implied_timescales(states, [1, 2], model=model, n_samples=20)
    assert_allclose(scan.timescales[:, 0], exact.timescales(1)[0], rtol=0.15)


@ignore_diagnostics
def test_argument_forces_the_model(counts):
    plain_counts = dm.count_transitions(CHAIN.sample_from_rarest(21, 1000), 1)
    assert fit_model(counts, self_transitions=None).self_transitions is None
    assert fit_model(counts, k=None, self_transitions=False, max_latent=2).self_transitions is None
    assert fit_model(plain_counts, k=None, self_transitions=None).self_transitions is None
    assert fit_model(plain_counts, k=None).self_transitions.max() < 0.05
    with pytest.raises(dm.DistmarkovError, match="self_transitions='auto' must be True, False or None"):
        fit_model(counts, self_transitions="auto")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_default_measure_is_more_accurate_than_full_chain(seed):
    scenario = dm.systems.make_scenario("sticky_states", seed)
    model = dm.fit_latent(count_paths(*scenario.trajectories), n_samples=0)
    expected = MarkovStateModel(scenario.transition_matrix).stationary_distribution
    assert model.n_latent == scenario.cores.max() + 1
    assert np.abs(model.invariant_measure - expected).sum() < np.abs(model.full_chain_measure - expected).sum()


@ignore_diagnostics
@pytest.mark.parametrize(("dwell_frames", "expected_traps"), [(4, []), (300, [[40]])])
def test_final_visit_is_a_trap_only_if_improbably_long(states, dwell_frames, expected_traps):
    model = fit_model(count_paths(*list(states)[:200], np.array([0, 1] + [40] * dwell_frames)))
    assert [trap.tolist() for trap in model.traps] == expected_traps
    assert ("trapped_states" in get_codes(model)) == (model.invariant_measure[40] == 0) == bool(expected_traps)
    assert_allclose(model.invariant_measure @ model.transition_matrix, model.invariant_measure, atol=1e-14)


@pytest.mark.parametrize("method", METHODS)
def test_shards_and_checkpoints_do_not_change_the_fit(counts, method, tmp_path, monkeypatch):
    expected = fit_model(counts, method).transition_matrix
    fit_model(counts, method, self_transitions=False, checkpoint=tmp_path)
    assert_allclose(fit_model(counts, method, n_shards=3, checkpoint=tmp_path).transition_matrix, expected, atol=1e-12)
    for name in ("assign_rows", "accumulate_posteriors", "move_rows"):
        monkeypatch.setattr(kernels, name, None)
    assert_allclose(fit_model(counts, method, checkpoint=tmp_path).transition_matrix, expected, atol=1e-12)


@ignore_diagnostics
@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 8), st.floats(0, 1), st.integers(1, 8), st.sampled_from(METHODS))
def test_arbitrary_counts_give_an_invariant_measure(seed, n, density, k, method):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 30, (n, n)) * (rng.random((n, n)) < density) + np.diag(rng.integers(3, size=n) * 20)
    counts[0, 0] += 1
    model = fit_model(counts, method, min(k, n), n_samples=20 * (seed % 4 == 0), tolerance=1e-3)
    assert_allclose(model.transition_matrix.sum(axis=1), 1)
    assert model.invariant_measure.sum() == pytest.approx(1)
    assert_allclose(model.invariant_measure @ model.transition_matrix, model.invariant_measure, atol=1e-10)


@pytest.mark.slow
def test_peak_memory_is_subquadratic_in_states():
    n, rng = 20_000, np.random.default_rng(0)
    sources = np.repeat(np.arange(n), 12)
    targets = (2 * rng.integers(n // 2, size=len(sources)) + sources + (rng.random(len(sources)) < 0.01)) % n
    matrix = sparse.coo_array((np.ones(len(sources)), (sources, targets)), (n, n)) + sparse.diags_array(
        rng.uniform(10, 50, n)
    )
    tracemalloc.start()
    try:
        model = fit_model(matrix, k=2, n_starts=1)
        model.mfpt(0, 1), model.flux(0, 1), model.pcca(2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < n * n / 4
    assert model.timescales(1)[0] == pytest.approx(3.5 / 0.02, rel=0.1)
