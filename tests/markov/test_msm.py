import numpy as np
import pytest
from deeptime.markov.msm import MaximumLikelihoodMSM
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.io import mmread

import distmarkov as dm
from tests.strategies import seeds


def make_random_counts(seed, n_states):
    rng = np.random.default_rng(seed)
    return rng.poisson(20 * rng.random((n_states, n_states)) ** 8) + np.roll(np.eye(n_states, dtype=int), 1, axis=1)


@pytest.mark.filterwarnings("ignore:Using eigenvalues with non-zero imaginary part")
@pytest.mark.parametrize("reversible", [True, False])
@pytest.mark.parametrize("n_states", [2, 30, pytest.param(600, marks=pytest.mark.slow)])
def test_estimates_match_deeptime(n_states, reversible):
    counts = make_random_counts(n_states, n_states) + np.diag(np.arange(n_states) * 50)
    reference = MaximumLikelihoodMSM(reversible=reversible, maxerr=1e-14).fit(counts.astype(float)).fetch_model()
    msm = dm.fit_msm(counts, reversible)
    assert_allclose(msm.transition_matrix, reference.transition_matrix, atol=1e-10)
    assert_allclose(msm.stationary_distribution, reference.stationary_distribution, rtol=1e-8)
    assert_allclose(msm.timescales(min(3, n_states - 1)), reference.timescales()[:3], rtol=1e-7)


@given(seeds, st.integers(2, 12), st.sampled_from([1, 10**4, 10**9]))
def test_reversible_estimate_satisfies_optimality_condition(seed, n_states, skew):
    counts = make_random_counts(seed, n_states)
    counts = np.triu(counts) * skew + np.tril(counts, -1)
    msm = dm.fit_msm(counts)
    pi, row_sums = msm.stationary_distribution, counts.sum(axis=1)
    expected = (counts + counts.T) / np.add.outer(row_sums / pi, row_sums / pi)
    assert msm.converged
    assert_allclose(pi[:, None] * msm.transition_matrix, expected, rtol=1e-6)


@pytest.mark.parametrize("reversible", [True, False])
def test_stationary_distribution_of_long_birth_death_chain_matches_closed_form(reversible):
    n = 20_000
    rng = np.random.default_rng(0)
    up, down = rng.integers(90, 110, size=(2, n))
    up[-1] = down[0] = 0
    counts = sparse.diags_array([down[1:], 1000 - up - down, up[:-1]], offsets=[-1, 0, 1], dtype=int)
    expected = np.append(1, np.cumprod(up[:-1] / down[1:]))
    assert_allclose(dm.fit_msm(counts, reversible).stationary_distribution, expected / expected.sum(), rtol=1e-4)


def test_timescales_of_large_ring_match_closed_form():
    n = 5_001
    ring = sparse.diags_array([1, 1, 8, 1, 1], offsets=[1 - n, -1, 0, 1, n - 1], shape=(n, n), dtype=int)
    msm = dm.fit_msm(ring)
    assert sparse.issparse(msm.transition_matrix)
    assert_allclose(msm.timescales(2), [-1 / np.log(0.8 + 0.2 * np.cos(2 * np.pi / n))] * 2, rtol=1e-6)


def test_ala2_model_matches_reference_files(data_directory):
    ens = dm.from_arrays(list(np.load(data_directory / "ala2-msm/Assignments.npy")), dt="1 ps")
    msm = dm.fit_msm(dm.count_transitions(ens, "1 ps"))
    assert_allclose(msm.transition_matrix, mmread(data_directory / "ala2-msm/tProb.mtx").toarray(), atol=3e-6)
    assert_allclose(msm.stationary_distribution, np.loadtxt(data_directory / "ala2-msm/Populations.dat"), atol=3e-8)
    counts = dm.count_transitions(ens, 3).matrix
    assert_allclose(3 * dm.fit_msm(counts + counts.T).timescales(3), [17.23238707, 9.72075172, 4.27197183], rtol=1e-8)


def test_pentapeptide_timescales_match_reference_values(pentapeptide):
    projected = dm.fit_tica(pentapeptide, 5, 4).transform(pentapeptide)
    states = dm.fit_kmeans(projected, 100).assign(projected)
    msm = dm.fit_msm(dm.count_transitions(states, "0.5 ns"))
    assert_allclose(msm.timescales(4, "ns"), [4.65, 4.53, 2.78, 2.54], rtol=0.1)
    assert_allclose(msm.timescales(4), msm.timescales(4, "frames") * 100)


def test_dropped_states_are_reported_by_label():
    trajectory = np.array([50, 10, 20, 10, 10, 20] + [90] * 30)
    with pytest.warns(dm.DistmarkovWarning, match="dropped: 50, 90") as records:
        msm = dm.fit_msm(dm.count_transitions(dm.from_arrays([trajectory]), 1))
    assert records[0].message.diagnostic.values == {"n_dropped": 2, "dropped_fraction": msm.dropped_fraction}
    assert msm.states.tolist() == [10, 20]
    assert msm.dropped_fraction == pytest.approx(31 / 36)
    assert "2 of 4 visited" in repr(msm)


def test_negative_and_complex_eigenvalues_give_positive_timescales():
    assert dm.fit_msm(np.array([[0, 5], [5, 0]])).timescales(1).tolist() == [np.inf]
    cycle = dm.fit_msm(np.array([[1, 9, 0], [0, 1, 9], [9, 0, 1]]), reversible=False)
    with pytest.warns(dm.DistmarkovWarning, match="has 2"):
        assert_allclose(cycle.timescales(5), [-1 / np.log(abs(0.1 + 0.9 * np.exp(2j * np.pi / 3)))] * 2)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        pytest.param(np.array([[0, 1], [0, 0]]), "no connected set", id="no_recurrent_state"),
        pytest.param(np.ones((2, 3)), "square", id="not_square"),
        pytest.param(-np.eye(2), "negative", id="negative_entry"),
        pytest.param([1, 2], "found list", id="not_a_matrix"),
    ],
)
def test_rejects_invalid_count_matrix(counts, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        dm.fit_msm(counts)
