"""The intervals and diagnostics of weights that the counts do not determine."""

import numpy as np
import pytest
from scipy import stats

import distmarkov as dm
from distmarkov.systems.low_rank import rank_five_chain
from tests.latent.factories import count_paths, get_codes, ignore_diagnostics

pytestmark = ignore_diagnostics


@pytest.mark.parametrize("self_transitions", [False, True])
@pytest.mark.parametrize("n_runs", [1, 10])
def test_states_before_absorbing_set_get_the_binomial_limit(n_runs, self_transitions):
    rng = np.random.default_rng(0)
    paths = [np.append(rng.integers(4, size=2300), 4 + rng.integers(4, size=7701)) for _ in range(n_runs)]
    model = dm.fit_latent(count_paths(*paths), 2, self_transitions=self_transitions, n_samples=20)
    entry_probability = stats.binomtest(0, n_runs).proportion_ci().high
    odds = entry_probability / (1 - entry_probability) * 2300 / 7700
    limit, bootstrap = odds / (1 + odds), model.bootstrap(20, sets=[range(4), range(4, 8)])
    assert model.measure_interval.upper[:4] == pytest.approx(limit)
    assert bootstrap.set_populations.upper == pytest.approx([limit, 1])
    assert bootstrap.set_populations.lower[0] == 0
    assert model.measure_interval.lower[4:] == pytest.approx((1 - limit) / 4, rel=0.15)
    assert bootstrap.set_free_energies.lower[0] == pytest.approx(-np.log(limit))
    assert get_codes(model) == ["one_way_transition"]


def test_trap_and_disconnected_states_have_upper_bound_one():
    rng = np.random.default_rng(0)
    paths = np.append(rng.integers(4, size=9000), 4 + rng.integers(2, size=500)), 6 + rng.integers(2, size=500)
    model = dm.fit_latent(count_paths(*paths), 3, n_samples=20)
    assert model.measure_interval.upper[4:].tolist() == [1] * 4
    assert not model.measure_interval.lower[4:].any()
    assert model.measure_interval.upper[:4].max() < 0.3
    assert get_codes(model) == ["trapped_states", "disconnected_states"]


@pytest.mark.slow
def test_intervals_cover_populations_if_most_states_are_seen_once_or_twice():
    chain, is_covered = rank_five_chain(2000), []
    for seed in range(12):
        model = dm.fit_latent(dm.count_transitions(chain.sample_from_rarest(21, 300, seed), 1), 5, n_samples=0)
        sets = [model.states[chain.basins[model.states] == basin] for basin in range(5)]
        interval = model.bootstrap(20, k=1, sets=sets).set_populations
        is_covered.append((interval.lower <= chain.weights) & (chain.weights <= interval.upper))
    assert np.mean(is_covered) >= 0.88
