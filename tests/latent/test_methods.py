"""DBMR and PLSA against dense implementations of their formulas."""

from itertools import islice, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import xlogy

import distmarkov as dm
from distmarkov.latent import dbmr, plsa, spectral
from distmarkov.latent.factors import Factors, create_local_sweep
from tests.latent.factories import METHODS, count_paths, get_codes, ignore_diagnostics


def make_random_counts(seed, n, density=0.5):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 30, (n, n)) * (rng.random((n, n)) < density)
    counts[0, 0] += 1
    return counts


def compute_log_likelihood(counts, matrix):
    return xlogy(counts, matrix).sum()


def normalize_rows(matrix):
    return matrix / matrix.sum(axis=1, keepdims=True)


def make_matrix_and_sweep(counts):
    matrix = sparse.csr_array(counts.astype(float))
    return matrix, create_local_sweep(matrix)


@pytest.mark.parametrize("k", [2, 5, 19])
def test_plsa_step_matches_dense_formula(k):
    counts, rng = make_random_counts(k, 30), np.random.default_rng(0)
    gamma, emissions = normalize_rows(rng.random((30, k))), normalize_rows(rng.random((k, 30)))
    initial, updated = islice(
        plsa.iterate_factors(*make_matrix_and_sweep(counts), Factors(gamma, emissions.T.copy()), 0.0), 2
    )
    ratios = counts / (gamma @ emissions)
    np.testing.assert_allclose(updated.memberships, normalize_rows(gamma * (ratios @ emissions.T)), rtol=1e-12)
    np.testing.assert_allclose(
        normalize_rows(updated.emission_counts.T), normalize_rows(emissions * (gamma.T @ ratios)), rtol=1e-12
    )
    assert initial.history == pytest.approx([compute_log_likelihood(counts, gamma @ emissions)], rel=1e-12)


@pytest.mark.parametrize("k", [2, 3, 9])
def test_dbmr_iteration_matches_dense_formula(k):
    counts, labels = make_random_counts(k, 60), np.arange(60, dtype=np.int32) % k
    matrix, sweep = make_matrix_and_sweep(counts)
    _, updated = islice(dbmr.iterate_factors(matrix, sweep, dbmr.build_factors(sweep, labels, k)), 2)
    emissions = normalize_rows(np.eye(k)[labels].T @ counts)
    expected = xlogy(counts[:, None, :], emissions).sum(axis=2).argmax(axis=1)
    assert (expected != labels).any()
    np.testing.assert_array_equal(updated.assignment, expected)
    np.testing.assert_array_equal(updated.emission_counts.T, np.eye(k)[expected].T @ counts)


def test_empty_latent_state_gets_worst_fitted_row():
    counts = np.array([[50, 50, 0, 0], [50, 50, 0, 1], [0, 0, 0, 30], [50, 49, 1, 0]])
    matrix, sweep = make_matrix_and_sweep(counts)
    *_, final = dbmr.iterate_factors(matrix, sweep, dbmr.build_factors(sweep, np.zeros(4, np.int32), 2))
    assert final.assignment.tolist() == [0, 0, 1, 0]
    assert final.converged


@pytest.mark.parametrize("seed", range(4))
def test_dbmr_finds_optimal_partition_of_small_matrix(seed):
    counts = make_random_counts(seed, 7, 0.9)
    partitions = (np.eye(2)[[0, *labels]] for labels in product([0, 1], repeat=6) if any(labels))
    max_log_likelihood = max(
        compute_log_likelihood(counts, gamma @ normalize_rows(gamma.T @ counts)) for gamma in partitions
    )
    assert dm.fit_latent(counts, 2, n_starts=40, n_samples=0).log_likelihood == pytest.approx(
        max_log_likelihood, rel=1e-12
    )


@pytest.mark.slow
@ignore_diagnostics
@given(st.integers(0, 10**6), st.integers(1, 14), st.floats(0.05, 1), st.integers(1, 14), st.sampled_from(METHODS))
def test_arbitrary_counts_give_stochastic_factors_and_invariant_measure(seed, n, density, k, method):
    counts = make_random_counts(seed, n, density)
    model = dm.fit_latent(counts, min(k, n), method, n_starts=2, n_samples=0)
    assert model.memberships.shape == model.emissions.T.shape == (n, min(k, n))
    for distributions in (
        model.memberships,
        model.emissions,
        model.invariant_measure[None],
        model.transitions.emissions,
    ):
        assert distributions.min() >= 0
        np.testing.assert_allclose(distributions.sum(axis=1), 1)
    assert np.all(np.diff(model.history) >= -1e-9)
    assert model.log_likelihood == pytest.approx(
        compute_log_likelihood(counts, model.memberships @ model.emissions), abs=1e-8
    )
    np.testing.assert_allclose(
        model.transitions.propagate(model.invariant_measure), model.invariant_measure, atol=1e-10
    )
    assert not model.invariant_measure[model.trap_indices >= 0].any()


@pytest.mark.parametrize("method", METHODS)
def test_one_latent_state_gives_histogram(method):
    path = np.random.default_rng(0).choice([3, 8, 9, 40], 500, p=[0.1, 0.2, 0.3, 0.4])
    model = dm.fit_latent(count_paths(path), 1, method)
    labels, frame_counts = np.unique(path[1:], return_counts=True)
    np.testing.assert_array_equal(model.states, labels)
    np.testing.assert_allclose(model.invariant_measure, frame_counts / 499, rtol=1e-13)
    assert len(model.timescales()) == 0


@pytest.mark.parametrize(("method", "rtol"), [("dbmr", 1e-10), ("plsa", 1e-4)])
def test_one_latent_state_per_state_gives_full_chain(method, rtol):
    counts = make_random_counts(1, 12) + 200 * np.eye(12, dtype=int)
    model, msm = dm.fit_latent(counts, 12, method, tolerance=1e-13, n_samples=0), dm.fit_msm(counts, reversible=False)
    np.testing.assert_allclose(model.memberships @ model.emissions, normalize_rows(counts), atol=rtol)
    np.testing.assert_allclose(model.invariant_measure, msm.stationary_distribution, rtol=rtol)
    np.testing.assert_allclose(model.timescales(3), msm.timescales(3), rtol=rtol)


def test_only_plsa_recovers_matrix_with_fractional_memberships():
    rng = np.random.default_rng(0)
    true_matrix = rng.dirichlet([0.7] * 3, 25) @ rng.dirichlet([0.5] * 25, 3)
    options = {"tolerance": 1e-12, "max_iterations": 50_000, "n_starts": 1, "n_samples": 0}
    plsa_model, dbmr_model = (dm.fit_latent(1e4 * true_matrix, 3, method, **options) for method in ("plsa", "dbmr"))
    assert np.abs(plsa_model.memberships @ plsa_model.emissions - true_matrix).max() < 1e-4
    assert np.abs(dbmr_model.memberships @ dbmr_model.emissions - true_matrix).max() > 1e-2


@pytest.mark.parametrize("method", METHODS)
def test_state_without_outgoing_counts_joins_latent_state_that_emits_it(method):
    counts = np.pad(np.kron([[90, 1], [1, 40]], np.ones((2, 2), int)), (0, 1))
    counts[3, 4] = 2
    model = dm.fit_latent(counts, 2, method, n_samples=0)
    assert model.memberships.argmax(axis=1).tolist() == [0, 0, 1, 1, 1]
    assert (model.terminal_states.tolist(), model.traps) == ([4], [])
    assert model.invariant_measure[4] > 0


def test_warns_at_iteration_limit():
    with pytest.warns(dm.DistmarkovWarning, match="PLSA was still improving after max_iterations=3 iterations"):
        model = dm.fit_latent(make_random_counts(0, 20), 4, "plsa", max_iterations=3, n_samples=0)
    assert (model.converged, len(model.history)) == (False, 4)
    assert get_codes(model) == ["not_converged", "biased_measure"]


@pytest.mark.parametrize("max_elements", [2**22, 0], ids=["float64", "float32"])
def test_approximate_eigenvectors_span_exact_subspace(max_elements, monkeypatch):
    monkeypatch.setattr(spectral, "_MAX_FLOAT64_ELEMENTS", max_elements)
    # Two disconnected paths, so the eigenvalue 1 is repeated and the next eigenvalues are close to it.
    matrix = sparse.block_diag([sparse.eye_array(n, k=1) + sparse.eye_array(n) for n in (150, 100)], "csr")
    exact, approximate = spectral.compute_eigenvectors(matrix, 4, 0), spectral.approximate_eigenvectors(matrix, 4, 0)
    overlap = exact[:, :4].T @ approximate[:, :4]
    assert np.linalg.svd(overlap, compute_uv=False).min() > 0.999


@ignore_diagnostics
def test_spectral_start_ignores_undersampled_tail():
    basins = np.kron([[200, 1], [1, 200]], np.ones((10, 10), int))
    counts = sparse.block_diag([basins, sparse.eye_array(40, k=-1)], "lil")
    counts[20, 0] = 1
    labels = dm.fit_latent(counts.tocsr(), 2, n_starts=1, n_samples=0).memberships.argmax(axis=1)
    assert len({*labels[:10]}) == len({*labels[10:20]}) == 1
    assert labels[0] != labels[10]
