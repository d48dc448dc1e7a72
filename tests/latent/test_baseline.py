"""The full-chain baseline, on short trajectories of chains for which a K that predicts well has a biased measure."""

import numpy as np
import pytest
from deeptime.markov.msm import MarkovStateModel

import distmarkov as dm
from distmarkov.latent.baseline import fit_baseline
from distmarkov.latent.measure import classify_states
from distmarkov.markov.sampling import sample_chains
from distmarkov.systems.low_rank import rank_five_chain
from tests.latent.factories import count_paths, get_codes


def sample_counts(matrix, starts, lag, seed):
    return count_paths(*sample_chains(matrix, 20, len(starts), seed, starts), lag=lag)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(trap|biased):distmarkov.DistmarkovWarning")
def test_k_increases_until_double_well_has_boltzmann_weights():
    x = np.linspace(-1.6, 1.6, 100)
    energies = 4 * (x**2 - 1) ** 2 + x
    moves = 0.4 * np.minimum(1, np.exp(energies[:, None] - energies)) * (np.eye(100, k=1) + np.eye(100, k=-1))
    matrix = np.linalg.matrix_power(moves + np.diag(1 - moves.sum(axis=1)), 200)
    left_well_probability, errors = np.exp(-energies[x < 0]).sum() / np.exp(-energies).sum(), []
    for seed in range(6):
        model = dm.fit_latent(sample_counts(matrix, np.full(3000, 80), 4, seed), n_samples=0)
        (by_score_measure,) = model.choice.measures[model.choice.candidates == model.choice.by_score]
        measures = model.invariant_measure, by_score_measure
        errors.append([abs(measure[x[model.states] < 0].sum() - left_well_probability) for measure in measures])
        assert ("latent_rank_increased" in get_codes(model)) == (model.n_latent > model.choice.by_score)
    selected_error, by_score_error = np.mean(errors, axis=0)
    assert selected_error < 0.07
    assert by_score_error > 2 * selected_error


@pytest.mark.slow
def test_warns_if_no_candidate_removes_the_bias():
    """Each state has a different self-transition probability, which requires one latent state per state."""
    chain, rng = rank_five_chain(100), np.random.default_rng(0)
    self_transitions = rng.uniform(0, 0.9, 100)
    matrix = np.diag(self_transitions) + (1 - self_transitions[:, None]) * chain.matrix
    counts = sample_counts(matrix, rng.integers(20, size=20_000), 1, 0)
    with pytest.warns(dm.DistmarkovWarning, match="The measure is biased"):
        model = dm.fit_latent(counts, self_transitions=False, n_samples=0, max_latent=4)
    expected = MarkovStateModel(matrix).stationary_distribution
    assert np.abs(model.full_chain_measure - expected).sum() < np.abs(model.invariant_measure - expected).sum() / 2


def test_specified_k_with_biased_measure_gets_a_note():
    counts = dm.count_transitions(rank_five_chain(50).sample_from_rarest(21, 3000), 1)
    models = [dm.fit_latent(counts, k, n_samples=0) for k in (1, 3, 5)]
    assert ["biased_measure" in get_codes(model) for model in models] == [True, True, False]


def test_no_baseline_if_connected_set_covers_too_few_counts():
    matrix = count_paths([0, 1] * 60, [2, 3] * 40).matrix
    assert fit_baseline(matrix, classify_states(matrix)) is None
    baseline = fit_baseline(matrix[:2, :2], classify_states(matrix[:2, :2]))
    assert baseline.stationary_distribution.tolist() == [0.5, 0.5]


def test_rejects_counts_too_large_to_split_into_folds():
    with pytest.raises(dm.DistmarkovError, match=r"limit is 2\^63"):
        dm.fit_latent(np.full((3, 3), 1e20))
