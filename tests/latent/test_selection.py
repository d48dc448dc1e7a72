"""The selection of the number K of latent states."""

from collections import Counter

import numpy as np
import pytest
from scipy import sparse
from scipy.special import xlogy

import distmarkov as dm
from distmarkov.latent import multistart, scores, selection, spectral
from distmarkov.latent.resampling import assign_random_folds
from distmarkov.markov.counting.counts import convert_to_counts
from distmarkov.systems.chains import sample_chain
from distmarkov.systems.low_rank import BasinChain, rank_five_chain
from tests.latent.factories import METHODS, count_paths, get_codes, ignore_diagnostics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "n", "seed"), [("dbmr", 200, 0), ("dbmr", 200, 1), ("dbmr", 500, 2), ("plsa", 50, 3)]
)
def test_short_trajectories_from_rarest_basin_give_true_rank_and_measure(method, n, seed):
    chain = rank_five_chain(n)
    model = dm.fit_latent(dm.count_transitions(chain.sample_from_rarest(21, 5000, seed), 1), method=method)
    error, histogram_error = (
        np.abs(p - chain.stationary_distribution).sum() for p in (model.invariant_measure, model.histogram)
    )
    assert model.n_latent == model.choice.chosen == 5
    assert error < histogram_error / 5
    assert len(model.choice.candidates) <= 10
    assert not model.warnings
    assert model.choice.unseen[0] == 0 < model.choice.full_unseen
    np.testing.assert_allclose(model.choice.measures[model.choice.candidates == 5][0], model.invariant_measure)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "n", "n_runs"), [("dbmr", 30, 500), ("plsa", 30, 500), ("dbmr", 1500, 2000)])
def test_selected_model_equals_fit_with_that_k(method, n, n_runs):
    counts = dm.count_transitions(rank_five_chain(n).sample_from_rarest(21, n_runs), 1)
    selected = dm.fit_latent(counts, method=method, n_samples=0)
    specified = dm.fit_latent(counts, selected.n_latent, method, n_samples=0)
    np.testing.assert_array_equal(selected.emissions, specified.emissions)


def test_rejects_search_whose_largest_k_exceeds_worker_memory(monkeypatch):
    counts = sparse.eye_array(20_000, k=1) + sparse.eye_array(20_000, k=-1)
    monkeypatch.setattr(multistart, "execute_run", None)
    with dm.configure(memory="250 MB"), pytest.raises(dm.DistmarkovError, match=r"128 latent states.*max_latent"):
        dm.fit_latent(counts)


@pytest.mark.slow
def test_plsa_refines_one_start_per_candidate_and_all_starts_of_selected_k(tmp_path):
    counts = dm.count_transitions(rank_five_chain(20).sample_from_rarest(21, 1000), 1)
    model = dm.fit_latent(
        counts, method="plsa", self_transitions=False, n_starts=3, n_samples=0, tolerance=1e-4, checkpoint=tmp_path
    )
    starts = Counter(tuple(path.name.split("-")[2:4]) for path in tmp_path.glob("*.bin"))
    assert model.n_latent == 5
    assert {start: n for (k, start), n in starts.items() if k == "k4"} == {"start0to2": 6}
    assert [starts["k5", f"start{start}"] for start in ("0to2", 0, 1, 2)] == [5, 1, 1, 1]


@pytest.mark.slow
def test_nearby_candidates_reuse_eigenvectors(monkeypatch):
    requested_counts, compute_eigenvectors = [], spectral.compute_eigenvectors

    def record_request(matrix, k, seed):
        requested_counts.append(k)
        return compute_eigenvectors(matrix, k, seed)

    monkeypatch.setattr(spectral, "compute_eigenvectors", record_request)
    model = dm.fit_latent(
        dm.count_transitions(rank_five_chain(1500).sample_from_rarest(21, 2000), 1), self_transitions=False, n_samples=0
    )
    assert len(model.choice.candidates) >= 8
    assert sorted(requested_counts) == [2] * 6 + [10] * 6 + [18] * 6  # five training sets, and all the counts
    assert all(k <= spectral.get_eigenvector_count(10**6, k) < 2 * k + 5 for k in range(1, 5000))


@pytest.mark.slow
@pytest.mark.parametrize(("n_basins", "n", "expected"), [(20, 200, (20, 64)), (400, 400, (16, 16))])
def test_search_exceeds_soft_limit_only_if_full_chain_score_is_reachable(n_basins, n, expected, monkeypatch):
    monkeypatch.setattr(selection, "_HARD_LIMIT_ELEMENTS", 64 * n)
    basin_matrix = 0.9 * np.eye(n_basins) + 0.1 * np.roll(np.eye(n_basins), 1, axis=1)
    chain = BasinChain(np.arange(n) % n_basins, np.full(n, n_basins / n), basin_matrix, np.full(n_basins, 1 / n_basins))
    counts = count_paths(sample_chain(chain.matrix, 200_000, 0))
    monkeypatch.setattr(selection, "_SOFT_LIMIT_COST", 17 * multistart.estimate_sweep_cost(counts.matrix))
    # The soft limit is rounded to 16, since a last step from 16 to 17 would show no gain.
    assert selection.compute_search_limits(counts.matrix, None) == (16, 64)
    model = dm.fit_latent(counts, self_transitions=False, n_samples=0)
    assert (model.n_latent, model.choice.limit) == expected
    assert ("size_limit" in get_codes(model)) == (n_basins == n)
    assert dm.fit_latent(counts, max_latent=16, n_samples=0).choice.limit == 16


@pytest.mark.parametrize("seed", range(4))
def test_independent_frames_select_one_latent_state(seed):
    path = np.random.default_rng(seed).integers(30, size=20_000)
    assert dm.fit_latent(count_paths(path)).n_latent == 1


@pytest.mark.slow
def test_full_rank_chain_prefers_full_chain_and_k_stays_below_parameter_bound():
    path = sample_chain(0.7 * np.eye(12) + 0.3 * np.roll(np.eye(12), 1, axis=1), 20_000, 0)
    model = dm.fit_latent(count_paths(path))
    assert model.n_latent == model.choice.limit == 6  # 12 * 12 / 23 is 6.26
    assert model.choice.full_chain_wins
    assert get_codes(model) == ["full_chain_preferred"]
    assert "AIC prefers: the full chain" in repr(model.choice)
    diagnostic = dm.fit_latent(model.counts, max_latent=3).diagnostics[1]
    assert (diagnostic.code, diagnostic.values) == ("size_limit", {"limit": 3})


def test_information_criteria_divide_sliding_counts_by_lag():
    counts = dm.count_transitions(rank_five_chain(20).sample_from_rarest(400, 20), 4)
    model, dense = dm.fit_latent(counts), counts.matrix.toarray()
    k, is_chosen = model.n_latent, model.choice.candidates == model.n_latent
    n_parameters, deviance = k * 19 + 20 * (k - 1), -2 * model.log_likelihood / 4
    assert model.choice.aic[is_chosen] == pytest.approx(deviance + 2 * n_parameters)
    assert model.choice.bic[is_chosen] == pytest.approx(deviance + n_parameters * np.log(dense.sum() / 4))
    full_log_likelihood = xlogy(dense, dense / dense.sum(axis=1, keepdims=True)).sum()
    assert model.choice.full_aic == pytest.approx(-2 * full_log_likelihood / 4 + 2 * 20 * 19)


def test_held_out_scores_approach_entropy_of_true_chain():
    chain = rank_five_chain(20)
    model = dm.fit_latent(count_paths(sample_chain(chain.matrix, 400_000, 0)))
    measure = chain.stationary_distribution
    assert model.choice.score == pytest.approx(measure @ xlogy(chain.matrix, chain.matrix).sum(axis=1), abs=0.01)
    assert model.choice.scores[0] == pytest.approx(xlogy(measure, measure).sum(), abs=0.02)


def test_unseen_transition_has_finite_score():
    by_fold = sparse.csr_array(np.array([[99], [1]]))
    (score,), (unseen,) = scores.score_folds(np.array([1.0, 0.0]), np.full(2, 0.5), np.zeros(2, bool), by_fold)
    assert unseen == 1
    assert score == pytest.approx(99 * np.log(0.99) + np.log(0.01), abs=0.1)  # the maximum over all models


@pytest.mark.parametrize("peak", [1, 2, 3, 7, 13, 40, 100])
def test_search_finds_maximum_in_few_evaluations(peak):
    def score_candidates(candidates):
        return [np.full((2, 5), -abs(np.log(k / peak))) for k in candidates]

    fold_scores = selection.search_candidates(score_candidates, np.ones(5), (100, 100), -np.inf)
    assert min(abs(np.log(k / peak)) for k in fold_scores) < 0.08
    assert len(fold_scores) <= 14
    assert max(fold_scores) <= 100


def test_search_stops_if_gains_are_within_standard_error():
    noise = np.array([1, -1, 1, -1, 0]) * 0.1

    def score_candidates(candidates):
        return [np.array([min(k, 3) + max(k - 3, 0) * (0.001 + noise), np.zeros(5)]) for k in candidates]

    fold_scores = selection.search_candidates(score_candidates, np.ones(5), (1000, 1000), -np.inf)
    assert 3 in fold_scores
    assert max(fold_scores) <= 16


@pytest.mark.parametrize("scale", [1, 0.37])
def test_random_folds_preserve_counts_and_have_equal_sizes(scale):
    counts = convert_to_counts(np.random.default_rng(0).integers(0, 40, (50, 50)) * scale)
    fold_counts = assign_random_folds(counts, 0)
    np.testing.assert_allclose(fold_counts.by_fold.sum(axis=1), counts.matrix.data)
    np.testing.assert_allclose(fold_counts.by_fold.sum(axis=0), counts.matrix.sum() / 10, rtol=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
def test_raw_matrix_gets_random_folds_and_a_note(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(multistart, "_LARGE_SWEEP_COST", 0)
    matrix = dm.count_transitions(rank_five_chain(50).sample_from_rarest(21, 3000), 1).matrix
    model = dm.fit_latent(sparse.coo_matrix(matrix))
    assert (model.n_latent, model.n_samples) == (5, 20 if is_large else 100)
    assert "split at random into 10" in model.warnings[0]
    assert np.all(model.measure_interval.lower < model.invariant_measure)


@ignore_diagnostics
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "matrix",
    [[[1]], [[300]], [[0, 1], [0, 0]], [[0, 9], [9, 0]], [[9, 0], [0, 9]], [[9, 1], [0, 5]], [[0.2, 0], [0, 0]]],
    ids=["one_count", "one_state", "one_transition", "periodic", "disconnected", "absorbing", "fractional"],
)
def test_degenerate_counts_give_normalized_measure(matrix, method):
    for k in (None, len(matrix)):
        model = dm.fit_latent(np.array(matrix), k, method, n_samples=20)
        assert model.invariant_measure.sum() == pytest.approx(1)
        assert f"latent states: {k or 1}" in repr(model)
