"""The sparse solvers on ill-conditioned graphs that are small enough to compare with dense solvers."""

from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import distmarkov as dm
from distmarkov.markov.linalg import linear_systems, spectra


@pytest.fixture(autouse=True)
def force_sparse_eigensolver(monkeypatch):
    monkeypatch.setattr(spectra, "_MAX_DENSE_SIZE", 100)


def make_grid_graph(*shape):
    flows = sparse.csr_array((1, 1))
    for side in shape:
        flows = sparse.kronsum(flows, sparse.diags_array([1.0], offsets=[1], shape=(side, side)))
    return flows


def make_clustered_graph(n_states, n_clusters, coupling):
    rng, size, states = np.random.default_rng(0), n_states // n_clusters, np.tile(np.arange(n_states), 4)
    within_clusters = sparse.csr_array(
        (np.ones(4 * n_states), (states, states // size * size + rng.integers(size, size=4 * n_states))),
        (n_states, n_states),
    )
    first_states = np.arange(0, n_states, size)
    return within_clusters + sparse.csr_array(
        (np.full(n_clusters, coupling), (first_states, np.roll(first_states, 1) + 1)), (n_states, n_states)
    )


GRAPH_FACTORIES = {
    "plane": lambda: make_grid_graph(20, 30),
    "cube": lambda: make_grid_graph(7, 8, 11),
    "expander": lambda: make_clustered_graph(600, 1, 1),
    "clusters": lambda: make_clustered_graph(600, 12, 1e-3),
}


@pytest.mark.parametrize("large_bandwidth", [False, True])
@pytest.mark.parametrize("reversible", [True, False])
@pytest.mark.parametrize("graph_name", GRAPH_FACTORIES)
@pytest.mark.slow
def test_sparse_solvers_match_dense_solvers_far_from_equilibrium(graph_name, reversible, large_bandwidth, monkeypatch):
    if large_bandwidth:  # selects the Krylov solvers
        monkeypatch.setattr(linear_systems, "compute_bandwidth", lambda _: 2_000)
    rng, flows = np.random.default_rng(1), sparse.csr_array(GRAPH_FACTORIES[graph_name]())
    flows.data *= rng.uniform(0.5, 2, flows.nnz)
    n = flows.shape[0]
    flows = flows + flows.T + 5 * sparse.eye_array(n)
    row_sums = flows.sum(axis=1)
    msm = dm.fit_msm(sparse.diags_array(np.exp(rng.normal(0, 2, n))) @ flows, reversible)
    assert_allclose(msm.stationary_distribution, row_sums / row_sums.sum(), rtol=1e-6)
    eigenvalues = np.linalg.eigvalsh(flows.toarray() / np.sqrt(np.outer(row_sums, row_sums)))
    assert_allclose(msm.timescales(3), -1 / np.log(eigenvalues[-2:-5:-1]), rtol=1e-6)
    steps = np.linalg.solve(np.eye(n - 1) - (flows.toarray() / row_sums[:, None])[:-1, :-1], np.ones(n - 1))
    assert_allclose([msm.mfpt(0, n - 1), 1 / msm.flux(0, n - 1).rate], steps[0], rtol=1e-6)


@pytest.mark.parametrize("reversible", [True, False])
def test_populations_spanning_hundreds_of_decades_are_accurate(reversible):
    n = 300
    counts = sparse.diags_array([10.0, 50, 40], offsets=[-1, 0, 1], shape=(n, n)).toarray()
    counts[0, 0], counts[-1, -1] = 60, 90
    counts[0] *= 1000  # the best-sampled state is the rarest
    msm = dm.fit_msm(counts, reversible)
    assert_allclose(msm.free_energies, np.log(4) * np.arange(n)[::-1], atol=1e-8)
    assert msm.mfpt(n - 2, n - 1) == pytest.approx(1 / 0.3)


def test_eigenvalues_near_minus_one_are_found_in_large_chain():
    flows = make_grid_graph(500) + make_grid_graph(500).T + 0.001 * sparse.eye_array(500)
    row_sums = flows.sum(axis=1)
    eigenvalues = np.linalg.eigvalsh(flows.toarray() / np.sqrt(np.outer(row_sums, row_sums)))
    assert_allclose(dm.fit_msm(flows).eigenvalues(30), eigenvalues[np.argsort(-np.abs(eigenvalues))][:30], atol=1e-10)
    assert eigenvalues[np.argsort(-np.abs(eigenvalues))][:30].min() < 0


def test_repeated_eigenvalue_has_its_full_multiplicity():
    gates = reduce(sparse.kron, [sparse.csr_array([[0.95, 0.05], [0.02, 0.98]])] * 9)
    assert_allclose(dm.fit_msm(gates).eigenvalues(12), [1] + [0.93] * 9 + [0.93**2] * 2)


def test_clustered_eigenvalues_are_resolved_without_factorization(monkeypatch):
    monkeypatch.setattr(linear_systems, "compute_bandwidth", lambda _: 2_000)
    ring = sparse.diags_array([1, 1, 8, 1, 1], offsets=[-1499, -1, 0, 1, 1499], shape=(1500, 1500), dtype=int)
    assert_allclose(dm.fit_msm(ring).timescales(1), -1 / np.log(0.8 + 0.2 * np.cos(2 * np.pi / 1500)), rtol=1e-6)


def test_rejects_system_that_neither_converges_nor_can_be_factorized(monkeypatch):
    monkeypatch.setattr(linear_systems, "compute_bandwidth", lambda _: 50_000)
    monkeypatch.setattr(linear_systems, "_MAX_STEPS", 40)
    with pytest.raises(dm.DistmarkovError, match="Use fewer states"):
        dm.fit_msm(make_grid_graph(500) + make_grid_graph(500).T).mfpt(0, 499)
