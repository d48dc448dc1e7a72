"""Intervals and the Chapman-Kolmogorov test of hidden Markov models."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import distmarkov as dm
from distmarkov.hmm import jackknife
from tests.hmm.factories import build_switch, observe_gaussians, sample_labels, sample_switch


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "start"), [((1, 8_000), None), ((200, 100), 1)], ids=["long", "short"])
def test_intervals_cover_the_truth(shape, start):
    is_covered = []
    for seed in range(30):
        result = dm.fit_hmm(sample_switch(100, 0.25, shape, 3, seed, start), 1, 2).bootstrap()
        timescales, populations = result.timescales, result.populations
        assert timescales.upper[0] < 8 * timescales.lower[0]
        is_covered.append(
            [timescales.lower[0] < 100 < timescales.upper[0], populations.lower[1] < 0.25 < populations.upper[1]]
        )
    assert np.sum(is_covered, axis=0).min() >= 25


@pytest.mark.slow
@pytest.mark.parametrize("subsample_frames", [2**20, 2**13])
def test_fold_contributions_predict_refits_without_each_fold(monkeypatch, subsample_frames):
    monkeypatch.setattr(jackknife, "_MIN_SUBSAMPLE_FRAMES", subsample_frames)
    states = sample_switch(30, 0.3, (10, 3_000), 1)
    model = dm.fit_hmm(states, 1, 2, tolerance=1e-5)
    actual, expected = [], []
    for fold in range(10):
        others = states.select_trajectories(np.delete(np.arange(10), fold))
        expected.append(dm.fit_hmm(others, 1, initial=model, tolerance=1e-5).timescales()[0])
        actual.append(dm.fit_msm(model.counts.reweight_folds(np.arange(10) != fold)).timescales()[0])
    assert np.std(np.subtract(actual, expected)) < 0.25 * np.std(expected)


def test_resamples_without_a_transition_are_undetermined():
    hidden = np.zeros((10, 500), int)
    hidden[0, 100:300] = 1
    result = dm.fit_hmm(observe_gaussians(hidden, 4, np.random.default_rng(0)), 1, 2).bootstrap()
    assert (result.timescales.lower[0], result.timescales.upper[0], result.populations.upper[1]) == (0, np.inf, 1)


@pytest.mark.parametrize(("shape", "start"), [((1, 30_000), None), ((1_000, 60), 1)], ids=["long", "short"])
def test_chapman_kolmogorov_passes_the_fit_and_fails_a_wrong_rate(shape, start):
    states = sample_switch(40, 0.2, shape, 2, start=start)
    model = dm.fit_hmm(states, 5)
    result = dm.chapman_kolmogorov(model, states)
    assert result.passed
    assert result.largest_deviation < 0.02
    assert result.sets == model.group_observed_states()
    wrong = replace(model, sparse_matrix=sparse.csr_array(np.linalg.matrix_power(build_switch(15, 0.2), 5)))
    assert not dm.chapman_kolmogorov(wrong, states).passed


def test_chapman_kolmogorov_fails_dwell_times_that_are_not_exponential():
    rng = np.random.default_rng(0)
    hidden = np.repeat(np.arange(400) % 2, rng.integers(25, 35, 400))
    states = observe_gaussians(hidden[None], 3, rng)
    assert not dm.chapman_kolmogorov(dm.fit_hmm(states, 5, 2), states).passed


def test_chapman_kolmogorov_takes_sets_over_a_subset_of_the_labels():
    (run,) = sample_labels(20_000, 1)
    states = dm.from_arrays([run])
    sets = dm.fit_msm(dm.count_transitions(dm.from_arrays([run[run < 4]]), 1)).pcca(2)
    result = dm.chapman_kolmogorov(dm.fit_hmm(states, 2, 3), dm.count_transitions(states, [2, 10]), sets)
    source, target = (np.isin(run, labels) for labels in sets.sets)
    assert result.estimated[1, 0, 1] == pytest.approx(target[10:][source[:-10]].mean())
    assert result.largest_deviation < 0.02
