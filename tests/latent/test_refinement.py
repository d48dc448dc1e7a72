"""The split-and-merge refinement against brute-force likelihoods."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import xlogy

import distmarkov as dm
from distmarkov.latent import refinement
from tests.latent.factories import ignore_diagnostics


def compute_log_likelihood(counts, labels):
    rows = [counts[labels == label].sum(axis=0) for label in np.unique(labels)]
    return sum(xlogy(row, row / (row.sum() or 1)).sum() for row in rows)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_rows_move_to_the_most_likely_latent_state(seed):
    rng = np.random.default_rng(seed)
    counts, labels = rng.random((9, 9)) * (rng.random((9, 9)) < 0.7) + np.eye(9), rng.integers(3, size=9)
    actual, _, log_likelihood = refinement.move_rows(sparse.csr_array(counts), labels, 3)
    for row in [*range(9)] * 6:
        candidates = [np.where(np.arange(9) == row, label, labels) for label in range(3)]
        labels = max(candidates, key=lambda candidate: compute_log_likelihood(counts, candidate))
    assert np.array_equal(actual[:, None] == actual, labels[:, None] == labels)
    assert log_likelihood == pytest.approx(compute_log_likelihood(counts, labels))


@pytest.mark.parametrize("seed", range(3))
def test_merges_lose_the_least_likelihood(seed):
    counts, expected = np.random.default_rng(seed).poisson(1.5, (8, 20)).astype(float), np.arange(8)
    for _ in range(5):
        candidates = [np.where(expected == b, a, expected) for a, b in combinations(np.unique(expected), 2)]
        expected = max(candidates, key=lambda candidate: compute_log_likelihood(counts, candidate))
    actual = refinement.merge_latent_states(counts.T, 3)
    assert np.array_equal(actual[:, None] == actual, expected[:, None] == expected)


def test_refinement_separates_merged_basins():
    basins = np.arange(60) // 10
    counts = np.random.default_rng(0).poisson(1 + 20 * (basins[:, None] == basins)).astype(float)
    labels = np.where(basins == 5, 4 + np.arange(60) % 2, np.maximum(basins - 1, 0))
    actual = refinement.refine_labels(sparse.csr_array(counts), labels, 6, 0)
    assert np.array_equal(actual[:, None] == actual, basins[:, None] == basins)


@pytest.mark.slow
@ignore_diagnostics
def test_default_fit_to_alanine_dipeptide_beats_many_unrefined_starts(data_directory, monkeypatch):
    counts = dm.count_transitions(dm.from_arrays(list(np.load(data_directory / "ala2-msm/Assignments.npy"))), 1)
    model = dm.fit_latent(counts, 32, n_samples=0)
    monkeypatch.setattr(refinement, "_MAX_ROUNDS", 0)
    assert model.log_likelihood > dm.fit_latent(counts, 32, n_starts=50, n_samples=0).log_likelihood
    assert np.all(np.diff(model.history) >= 0)
