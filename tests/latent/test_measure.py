"""The invariant measure, traps, and the kinetic analysis of a latent model."""

import numpy as np
import pytest
from deeptime.markov.msm import MarkovStateModel
from scipy import linalg, sparse

import distmarkov as dm
from distmarkov.clustering import fit_grid
from distmarkov.errors import TooLargeError
from distmarkov.latent import measure
from distmarkov.systems.lorenz import sample_lorenz
from distmarkov.systems.low_rank import rank_five_chain
from tests.latent.factories import METHODS, count_paths

CHAIN = rank_five_chain(40)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*trap:distmarkov.DistmarkovWarning")
def test_two_latent_states_separate_lorenz_wings_at_published_size():
    ens = sample_lorenz(1_000_000, seed=1)
    states = fit_grid(ens, 100).assign(ens)
    model = dm.fit_latent(dm.count_transitions(states, 1), 2)
    agreement = np.mean(model.memberships.argmax(axis=1)[states[0]] == (ens[0][:, 0] > 0))
    assert 16_000 < len(model.states) < 20_000
    assert max(agreement, 1 - agreement) >= 0.95


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("k", [None, 1, 2, 6, 20, 45])
@pytest.mark.parametrize("trapped_fraction", [0.01, 0.1])
def test_trap_gets_probability_zero(method, k, trapped_fraction):
    counts = dm.count_transitions(CHAIN.sample_into_trap(20_000, trapped_fraction), 1)
    with pytest.warns(
        dm.DistmarkovWarning, match=f"A trap holds {100 * trapped_fraction:g}% of the frames.* 40, 41, 42, 43, 44"
    ):
        model = dm.fit_latent(counts, k, method, n_starts=2, n_samples=0, tolerance=1e-4)
    assert [trap.tolist() for trap in model.traps] == [model.terminal_states.tolist()] == [[40, 41, 42, 43, 44]]
    assert model.trap_weights == pytest.approx([trapped_fraction])
    assert not model.invariant_measure[40:].any()
    # One long trajectory: conditional on not being trapped, the measure is the histogram of the frames before the trap.
    assert np.abs(model.invariant_measure[:40] - model.histogram[:40] / (1 - trapped_fraction)).sum() < 0.02
    assert np.all(model.timescales() < 100)


def test_states_outside_main_set_are_classified_and_reported():
    main_path = [1, 2, 3, 1, 1, 2, 2, 3, 3] * 30
    counts = count_paths([9, *main_path, 20, 21, 20, 22], [*main_path, 30, 30], [*main_path, 40], [50, 51, 50])
    with pytest.warns(dm.DistmarkovWarning, match="2 traps hold"):
        model = dm.fit_latent(counts, 1, n_samples=0)
    # The first trap ends on a new state, so it is not strongly connected.
    assert [trap.tolist() for trap in model.traps] == [[20, 21, 22], [30]]
    np.testing.assert_allclose(model.trap_weights, np.array([4, 2]) / counts.visits.sum())
    assert model.terminal_states.tolist() == [20, 21, 22, 30, 40]
    assert (model.transient_states.tolist(), model.disconnected_states.tolist()) == ([9], [50, 51])
    assert model.states[model.invariant_measure > 0].tolist() == [1, 2, 3, 40, 50, 51]
    assert model.states[model.full_chain_measure > 0].tolist() == [1, 2, 3]
    assert [diagnostic.values["role"] for diagnostic in model.diagnostics[1:3]] == ["transient", "disconnected"]
    assert "connected set: 9." in model.warnings[1]
    assert "connected set: 50, 51." in model.warnings[2]


@pytest.mark.parametrize("method", METHODS)
def test_disconnected_latent_states_get_probability_zero(method):
    minor_component = np.kron([[20, 1], [1, 20]], np.ones((2, 2), int))
    counts = linalg.block_diag(minor_component, np.full((3, 3), 100))
    with pytest.warns(dm.DistmarkovWarning, match="Disconnected states with 15.7% of the frames"):
        model = dm.fit_latent(counts, 3, method, n_samples=0)
    np.testing.assert_allclose(model.invariant_measure, [0] * 4 + [1 / 3] * 3, atol=1e-6)


@pytest.mark.parametrize("k", [2, 3, 4])
def test_residual_plsa_flows_make_no_state_recurrent(k):
    mean_counts = np.kron([[100, 5, 0], [5, 100, 0], [0, 0, 80]], np.ones((4, 4)))
    counts = np.random.default_rng(0).poisson(mean_counts)
    with pytest.warns(dm.DistmarkovWarning, match="get probability 0"):
        model = dm.fit_latent(counts, k, "plsa", n_samples=20)
    assert not model.invariant_measure[8:].any()
    assert not model.measure_interval.lower[8:].any()
    assert np.all(model.measure_interval.upper[8:] == 1)
    assert not model.transition_matrix[:, 8:].any()
    np.testing.assert_allclose(model.invariant_measure @ model.transition_matrix, model.invariant_measure, atol=1e-14)
    assert np.isnan(model.committor(0, 4)).tolist() == [False] * 8 + [True] * 4
    assert (model.pcca().assignments == -1).tolist() == [False] * 8 + [True] * 4
    with pytest.raises(dm.DistmarkovError, match="probability 0: 8"):
        model.mfpt(0, 8)


def test_counts_without_recurrent_states_have_measure_but_no_full_chain():
    model = dm.fit_latent(count_paths([4, 5, 6, 7]))
    np.testing.assert_allclose(model.invariant_measure, [0, 1 / 3, 1 / 3, 1 / 3])
    assert (model.traps, model.full_chain_measure.sum()) == ([], 0)


@pytest.mark.slow
def test_intervals_cover_true_measure():
    covered = []
    for seed in range(40):
        counts = dm.count_transitions(CHAIN.sample_from_rarest(21, 1500, seed), 1)
        interval = dm.fit_latent(counts, 5, n_starts=1, n_samples=40, seed=seed).measure_interval
        covered.append(
            (interval.lower <= CHAIN.stationary_distribution) & (interval.upper >= CHAIN.stationary_distribution)
        )
    assert 0.9 <= np.mean(covered) <= 0.99


@pytest.mark.slow
def test_intervals_cover_true_timescales():
    expected, covered = -2 / np.log(np.sort(np.linalg.eigvals(CHAIN.basin_transition_matrix).real)[-2::-1]), []
    for seed in range(40):
        states = dm.from_arrays(list(CHAIN.sample_from_rarest(21, 1500, seed)), dt="2 ns")
        model = dm.fit_latent(dm.count_transitions(states, 1), 5, n_starts=1, n_samples=40, seed=seed)
        interval = model.timescale_interval
        np.testing.assert_allclose(interval.estimate, model.timescales())
        covered.append((interval.lower <= expected) & (expected <= interval.upper))
    assert 0.9 <= np.mean(covered) <= 0.99


@pytest.mark.slow
def test_iterative_and_dense_eigensolvers_give_equal_timescales(monkeypatch):
    counts = dm.count_transitions(rank_five_chain(600).sample_from_rarest(21, 3000), 1)
    actual = dm.fit_latent(counts, 520, n_starts=1, n_samples=0).timescale_interval
    monkeypatch.setattr(measure, "_MAX_DENSE_LATENT_STATES", 520)
    expected = dm.fit_latent(counts, 520, n_starts=1, n_samples=0).timescale_interval
    np.testing.assert_allclose(actual.estimate, expected.estimate, rtol=1e-6)
    assert np.isnan([actual.lower, actual.upper]).all()


def test_rejects_dense_matrix_above_state_limit():
    model = dm.fit_latent(sparse.eye_array(5001, k=1) + sparse.eye_array(5001, k=-1), 1, n_samples=0)
    for densify in (lambda: model.transition_matrix, model.to_deeptime):
        with pytest.raises(TooLargeError, match=r"5,001 states.*transitions\.memberships"):
            densify()


def test_plsa_and_dbmr_intervals_have_equal_width_if_models_agree():
    counts = dm.count_transitions(CHAIN.sample_from_rarest(21, 3000), 1)
    dbmr_interval, plsa_interval = (dm.fit_latent(counts, 5, method, n_starts=1).measure_interval for method in METHODS)
    np.testing.assert_allclose(
        plsa_interval.upper - plsa_interval.lower, dbmr_interval.upper - dbmr_interval.lower, rtol=0.15
    )


@pytest.mark.parametrize("method", METHODS)
def test_kinetics_match_deeptime_on_chain_without_trap(method):
    path = CHAIN.sample_into_trap(30_000, 0.05)[0]
    counts = dm.count_transitions(dm.from_arrays([path * 10], dt="2 ns"), 1)
    with pytest.warns(dm.DistmarkovWarning, match="trap"):
        model = dm.fit_latent(counts, 6, method, n_starts=1, n_samples=0)
    matrix = model.transition_matrix[:40, :40]
    fitted = (model.memberships @ model.emissions)[:40, :40]
    np.testing.assert_allclose(matrix, fitted / fitted.sum(axis=1, keepdims=True), atol=1e-3)
    reference = MarkovStateModel(matrix)
    np.testing.assert_allclose(model.invariant_measure[:40], reference.stationary_distribution)
    np.testing.assert_allclose(model.timescales(4), 2 * reference.timescales(4))
    converted = model.to_deeptime()
    np.testing.assert_array_equal(converted.count_model.state_symbols, np.arange(0, 400, 10))
    np.testing.assert_allclose(converted.timescales(4), reference.timescales(4))
    assert model.mfpt([0, 10], [200, 210], "us") == pytest.approx(2e-3 * reference.mfpt([0, 1], [20, 21]))
    flux = reference.reactive_flux([0, 1], [20, 21])
    np.testing.assert_allclose(model.committor([0, 10], [200, 210])[:40], flux.forward_committor, atol=1e-10)
    assert model.flux([0, 10], [200, 210]).rate == pytest.approx(flux.rate / 2)
    assert sorted(model.pcca(5).sets) == [list(range(80 * basin, 80 * basin + 80, 10)) for basin in range(5)]
    eigenfunction = model.eigenfunctions(1)[:40, 0]
    np.testing.assert_allclose(matrix @ eigenfunction, model.eigenvalues(2)[1] * eigenfunction, atol=1e-10)
    with pytest.raises(dm.DistmarkovError, match="probability 0: 400"):
        model.mfpt(0, 400)


@pytest.mark.slow
def test_pentapeptide_timescales_are_slightly_below_full_chain(pentapeptide):
    projected = dm.fit_tica(pentapeptide, 5, 4).transform(pentapeptide)
    counts, published = (
        dm.count_transitions(dm.fit_kmeans(projected, 100).assign(projected), 5),
        [4.65, 4.53, 2.78, 2.54],
    )
    # The chosen K is 5 to 7, depending on the clustering. The smaller values do not resolve the fourth process.
    selected = dm.fit_latent(counts)
    for model, k in [(selected, 3), (dm.fit_latent(counts, 16, n_samples=0), 4)]:
        ratios = model.timescales(k, "ns") / published[:k]
        assert np.all((ratios > 0.8) & (ratios < 1.02))
    assert not selected.choice.full_chain_wins
