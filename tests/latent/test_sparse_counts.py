"""Fits to a few hundred short trajectories over thousands of states, most of which have only a few counts."""

from itertools import product

import numpy as np
import pytest
from scipy.special import xlogy

import distmarkov as dm
from distmarkov.systems.low_rank import BasinChain, rank_five_chain
from tests.latent.factories import METHODS, count_paths, get_codes, has_diagnostic, ignore_diagnostics

pytestmark = [ignore_diagnostics, pytest.mark.slow]

CHAIN = rank_five_chain(2000)


def sample_counts(chain, n_runs, seed, lag=1):
    return dm.count_transitions(chain.sample_from_rarest(21, n_runs, seed), lag)


def fit_true_basins(chain, counts):
    """Return the log-likelihood and the slowest timescale of the model whose latent states are the true basins."""
    memberships = np.eye(len(chain.weights))[chain.basins[counts.states]]
    emission_counts = memberships.T @ counts.matrix
    emissions = emission_counts / emission_counts.sum(axis=1, keepdims=True)
    return xlogy(emission_counts, emissions).sum(), -1 / np.log(
        np.sort(np.abs(np.linalg.eigvals(emissions @ memberships)))[-2]
    )


def has_unseen_note(model):
    return has_diagnostic(model, "sparse_counts", "unseen_fraction")


def has_unvisited_note(model):
    return has_diagnostic(model, "sparse_counts", "unvisited_probability")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("n_runs", "seed", "lag"),
    [(500, 0, 1), (700, 0, 1), (1000, 1, 1), (1000, 3, 1), (2000, 0, 5), (5000, 0, 5)],
)
def test_fit_is_at_least_as_likely_as_true_basins(n_runs, seed, lag, method):
    counts = sample_counts(CHAIN, n_runs, seed, lag)
    model, (log_likelihood, timescale) = dm.fit_latent(counts, 5, method, n_samples=0), fit_true_basins(CHAIN, counts)
    assert model.log_likelihood >= log_likelihood
    assert model.timescales(1)[0] == pytest.approx(lag * timescale, rel=0.15)
    assert np.all(np.diff(model.history) >= 0)


@pytest.mark.parametrize("method", METHODS)
def test_fit_to_300_trajectories_overfits_and_reports_undersampling(method):
    counts = sample_counts(CHAIN, 300, 0)
    model = dm.fit_latent(counts, 5, method, n_samples=0)
    assert model.log_likelihood > fit_true_basins(CHAIN, counts)[0]
    assert has_unvisited_note(model)


@pytest.mark.parametrize("scale", [1e-3, 1, 50])
def test_linear_chain_of_basins_is_recovered_at_any_count_scale(scale):
    basins, basin_matrix = np.repeat(np.arange(4), 300), 0.03 * (np.eye(4, k=1) + np.eye(4, k=-1))
    chain = BasinChain(
        basins, np.full(1200, 1 / 300), basin_matrix + np.diag(1 - basin_matrix.sum(axis=1)), np.full(4, 0.25)
    )
    counts = sample_counts(chain, 700, 0)
    model = dm.fit_latent(counts.matrix * scale, 4, n_samples=0)
    assert model.log_likelihood / scale >= fit_true_basins(chain, counts)[0]


@pytest.mark.parametrize("self_transition", [0.0, 0.5])
def test_non_metastable_basins_are_recovered(self_transition):
    """The basins are visited cyclically, so the slow eigenvectors of C + C^T do not separate them."""
    basin_matrix = self_transition * np.eye(8) + (1 - self_transition) * np.roll(np.eye(8), 1, axis=1)
    chain = BasinChain(np.repeat(np.arange(8), 200), np.full(1600, 1 / 200), basin_matrix, np.full(8, 1 / 8))
    counts = sample_counts(chain, 600, 0)
    assert dm.fit_latent(counts, 8, n_samples=0).log_likelihood >= fit_true_basins(chain, counts)[0] - 1e-6


def test_rarely_visited_basin_is_recovered_or_reported_as_rank_sensitivity():
    is_recovered = {}
    for n_runs, seed in product((1000, 2000), range(4)):
        model = dm.fit_latent(sample_counts(CHAIN, n_runs, seed, lag=5), n_samples=0)
        assert ("latent_rank_sensitivity" in get_codes(model)) == (model.n_latent < 5)
        error = np.abs(np.bincount(CHAIN.basins[model.states], model.invariant_measure) - CHAIN.weights).sum()
        is_recovered[n_runs, seed] = model.n_latent == 5 and error < 0.25
    assert sum(is_recovered[2000, seed] for seed in range(4)) >= 3


def test_sharded_fit_equals_unsharded_fit():
    counts = sample_counts(CHAIN, 300, 2)
    unsharded, sharded = (dm.fit_latent(counts, 5, n_starts=1, n_samples=0, n_shards=n) for n in (None, 3))
    np.testing.assert_array_equal(sharded.memberships, unsharded.memberships)
    np.testing.assert_allclose(sharded.history, unsharded.history, rtol=1e-12)


def test_selects_true_rank_from_700_trajectories():
    model = dm.fit_latent(sample_counts(CHAIN, 700, 0), n_samples=0)
    assert model.n_latent == 5
    assert not has_unseen_note(model)


@pytest.mark.parametrize(("method", "seed"), [("dbmr", 0), ("dbmr", 1), ("plsa", 2)])
def test_fit_to_100_trajectories_has_low_rank_and_reports_sparse_counts(method, seed):
    model = dm.fit_latent(sample_counts(CHAIN, 100, seed), method=method, n_samples=0)
    assert 2 <= model.n_latent <= 5
    assert has_unseen_note(model)
    assert not model.choice.full_chain_wins


@pytest.mark.parametrize(("n_runs", "is_undersampled"), [(500, True), (2000, False)])
def test_unvisited_probability_is_estimated_and_reported_with_specified_k(n_runs, is_undersampled):
    models = [dm.fit_latent(sample_counts(CHAIN, n_runs, seed), 5, n_samples=0) for seed in range(4)]
    unvisited_probability = np.mean([1 - CHAIN.stationary_distribution[model.states].sum() for model in models])
    assert np.mean([model.unvisited_share for model in models]) == pytest.approx(unvisited_probability, rel=0.4)
    assert all(has_unvisited_note(model) == is_undersampled for model in models)


def test_unvisited_probability_is_accurate_for_long_dwell_times_and_raw_matrices():
    path = np.random.default_rng(0).integers(5000, size=4000)
    long_dwell, short_dwell = (count_paths(np.repeat(path, dwell_frames), lag=3) for dwell_frames in (5, 1))
    weighted = short_dwell.matrix.astype(float)
    weighted.data[0] = 0.5
    for counts in (long_dwell, short_dwell.matrix, weighted, short_dwell.matrix / 1000):
        assert dm.fit_latent(counts, 1, n_samples=0).unvisited_share == pytest.approx(np.exp(-4 / 5), abs=0.04)


def test_sparse_independent_frames_select_one_latent_state():
    path = np.random.default_rng(0).integers(500, size=1000)
    assert dm.fit_latent(count_paths(path), n_samples=0).n_latent == 1
