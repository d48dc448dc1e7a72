from functools import partial

import numpy as np
import pytest
from deeptime.markov.msm import MaximumLikelihoodMSM
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import distmarkov as dm
from distmarkov.markov.estimation import resampling
from distmarkov.markov.estimation.intervals import compute_percentile_interval, draw_fold_weights
from distmarkov.markov.estimation.maximum_likelihood import select_connected_component
from tests.markov.factories import FLOWS, WELL_SETS, WELLS, make_block_counts, simulate_states
from tests.strategies import seeds


@pytest.mark.parametrize(
    ("n_frames", "n_runs", "start"),
    [(30_000, 1, None), (50, 600, None), (50, 600, np.arange(600) % 6)],
    ids=["one_long_run", "many_short_runs", "many_short_runs_off_equilibrium"],
)
@pytest.mark.slow
def test_intervals_cover_exact_timescale_and_population(n_frames, n_runs, start):
    exact_timescale, exact_population = -1 / np.log(np.sort(np.linalg.eigvals(WELLS))[-2]), FLOWS[0].sum() / FLOWS.sum()
    is_covered = []
    for seed in range(200):
        states = simulate_states(WELLS, n_frames, n_runs, seed, start=start)
        result = dm.fit_msm(dm.count_transitions(states, 2)).bootstrap(k=1, seed=seed)
        pairs = ((result.timescales, exact_timescale), (result.populations, exact_population))
        is_covered.append([bounds.lower[0] <= exact <= bounds.upper[0] for bounds, exact in pairs])
    assert all(0.88 <= coverage <= 0.99 for coverage in np.mean(is_covered, axis=0))


def expand_populations(n_states, active_indices, chain):
    populations = np.zeros(n_states)
    populations[active_indices] = chain.stationary
    return populations


@given(seeds, st.integers(2, 70), st.sampled_from([4, 12, 60, 400]), st.booleans())
@pytest.mark.slow
def test_batched_resamples_match_separate_estimates_even_if_disconnected(seed, n_states, n_frames, reversible):
    matrix = make_block_counts(seed, n_states) ** 2
    counts = dm.count_transitions(simulate_states(matrix / matrix.sum(axis=1, keepdims=True), n_frames, 8, seed), 1)
    active_indices, weights = select_connected_component(counts.matrix)[0], draw_fold_weights(counts, 20, seed)[:8]
    if not len(active_indices):
        return
    resampler = resampling.Resampler.from_counts(counts, active_indices, reversible)
    job = resampler, weights, partial(expand_populations, len(active_indices))
    ((moduli, populations),) = resampling.run_resamples([job], 3, "test")
    for fold_weights, actual_moduli, actual_populations in zip(weights, moduli, populations, strict=True):
        indices, active_counts = select_connected_component(
            counts.reweight_folds(fold_weights)[active_indices][:, active_indices]
        )
        if not len(indices):
            assert not actual_populations.any()
            continue
        msm = dm.fit_msm(active_counts, reversible)
        expected = np.abs(msm.eigenvalues(4)[1:])
        assert_allclose(actual_moduli, np.pad(expected, (0, 3 - len(expected))), atol=1e-4)
        assert_allclose(actual_populations[indices], msm.stationary_distribution, rtol=1e-4)
        assert np.count_nonzero(actual_populations) == len(indices)


@pytest.mark.filterwarnings("ignore:Using eigenvalues with non-zero imaginary part")
@pytest.mark.parametrize("reversible", [True, False])
def test_bootstrap_matches_deeptime_fits_of_the_resamples(reversible):
    counts = dm.count_transitions(simulate_states(WELLS, 3_000, 10, dt="2 ns"), 3)
    result = dm.fit_msm(counts, reversible).bootstrap(20, k=2, sets=WELL_SETS, seed=4, unit="us")
    estimator = MaximumLikelihoodMSM(reversible=reversible, maxerr=1e-12)
    references = [
        estimator.fit_fetch(counts.reweight_folds(weights).toarray()) for weights in draw_fold_weights(counts, 20, 4)
    ]
    scale = np.sqrt(10 / 9) * 2.262157 / 1.959964  # Student's t for 9 degrees of freedom, over the normal's
    for actual, samples, probability in [
        (result.timescales, [0.006 * model.timescales()[:2] for model in references], False),
        (
            result.set_populations,
            [model.stationary_distribution.reshape(3, 2).sum(axis=1) for model in references],
            True,
        ),
        (
            result.mfpt,
            [[[0.006 * model.mfpt(a, b) for b in WELL_SETS] for a in WELL_SETS] for model in references],
            False,
        ),
    ]:
        expected = compute_percentile_interval(actual.estimate, np.array(samples), scale, probability=probability)
        assert_allclose([actual.lower, actual.upper], [expected.lower, expected.upper], rtol=1e-4)
    energies, populations = result.free_energies, result.populations
    assert_allclose(energies.upper - energies.lower, np.log(populations.upper / populations.lower))


def test_intervals_do_not_depend_on_worker_count():
    msm = dm.fit_msm(dm.count_transitions(simulate_states(WELLS, 2_000, 10), 1))
    with dm.configure(workers=1):
        expected = msm.bootstrap(200)
    with dm.configure(workers=3):
        assert_array_equal(msm.bootstrap(200).timescales.upper, expected.timescales.upper)


def test_set_visited_by_one_trajectory_has_unbounded_intervals():
    runs = [np.random.default_rng(seed).integers(2, size=500) for seed in range(10)]
    runs[3][100:150] = 7
    result = dm.fit_msm(dm.count_transitions(dm.from_arrays(runs), 2)).bootstrap(sets=[[0, 1], [7]])
    assert (result.set_populations.lower[1], result.set_free_energies.upper[1]) == (0, np.inf)
    assert result.mfpt.upper.tolist() == [[0, np.inf], [np.inf, 0]]
    assert_allclose(result.evidence.set_transitions, [1, 1])
    assert result.evidence.process_transitions[0] == pytest.approx(1, rel=0.05)
    assert (result.evidence.undersampled_processes, result.evidence.undersampled_sets) == ([0], [0, 1])
    assert result.evidence.undersampled_states[0] == 7


@pytest.mark.parametrize("lag", [1, 10])
def test_effective_transition_counts_match_observed_crossings(lag):
    states = simulate_states(np.array([[0.999, 0.001], [0.004, 0.996]]), 100_000, 1)
    evidence = dm.fit_msm(dm.count_transitions(states, lag)).bootstrap(0, sets=[0, 1]).evidence
    crossings = np.count_nonzero(np.diff(np.ravel(states[0]))) / 2
    assert_allclose([*evidence.process_transitions, *evidence.set_transitions], crossings, rtol=0.06)


def test_priorities_match_variance_reduction_of_slowest_eigenvalue():
    counts = WELLS * np.array([9e5, 9e5, 9e5, 2e4, 9e5, 9e5])[:, None]
    evidence, rng = dm.fit_msm(counts).bootstrap(0, k=1).evidence, np.random.default_rng(0)
    gains = []
    for state, row in enumerate(counts):
        perturbed_matrices = np.tile(WELLS, (2000, 1, 1))
        perturbed_matrices[:, state] = rng.multinomial(round(row.sum()), WELLS[state], 2000) / row.sum()
        gains.append(np.sort(np.linalg.eigvals(perturbed_matrices).real)[:, -2].var() / row.sum())
    assert_allclose(evidence.priorities, gains / np.sum(gains), rtol=0.15)


def test_too_few_folds_give_nan_bounds_and_a_warning():
    with pytest.warns(dm.DistmarkovWarning, match="at least 5 folds"):
        result = dm.fit_msm(FLOWS).bootstrap(sets=WELL_SETS)
    assert not result.has_intervals
    assert np.isnan([result.mfpt.lower, result.mfpt.upper]).all()
    assert_allclose(result.set_populations.estimate, np.array([806, 330, 534]) / FLOWS.sum())


def test_rejects_too_few_samples():
    with pytest.raises(dm.DistmarkovError, match="n_samples=5 must be 20 to 100,000"):
        dm.fit_msm(FLOWS).bootstrap(5)


@pytest.mark.slow
@pytest.mark.integration
def test_intervals_on_a_cluster_match_local_intervals(cluster):
    msm = dm.fit_msm(dm.count_transitions(simulate_states(WELLS, 2_000, 10), 1))
    with Client(cluster):
        cluster_result = msm.bootstrap(sets=WELL_SETS)
    assert_allclose(cluster_result.mfpt.upper, msm.bootstrap(sets=WELL_SETS).mfpt.upper, rtol=1e-9)
