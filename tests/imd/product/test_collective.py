"""The collective check, on rings with an exact timescale and on independent switches."""

import numpy as np
import pytest
from hypothesis import given, settings

import distmarkov as dm
from distmarkov.imd import fit_imd, validate_imd
from distmarkov.imd.product import collective
from distmarkov.systems import make_scenario
from tests.strategies import chunking_options, seeds

pytestmark = pytest.mark.filterwarnings("ignore::distmarkov.diagnostics.DistmarkovWarning")


def validate_single_sites(trajectories, lag):
    ens = dm.from_arrays(list(trajectories))
    imd = fit_imd(ens, [[site] for site in ens.site_columns], lag, n_samples=0)
    return validate_imd(imd, ens, [lag], n_samples=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 4])
def test_ring_gives_one_warning_with_both_timescales(seed, tmp_path):
    ring = make_scenario("spin_ring", seed)
    validation = validate_single_sites(ring.trajectories, 5)
    (diagnostic,) = validation.diagnostics
    assert diagnostic.code == "coupled_subsystems"
    assert diagnostic.values["collective_timescale"] == pytest.approx(ring.timescales[0], rel=0.15)
    assert diagnostic.values["product_timescale"] < 0.7 * ring.timescales[0]
    validation.save(tmp_path / "validation")
    loaded = dm.load(tmp_path / "validation")
    assert (loaded.collective_is_slower, loaded.collective_timescale) == (True, validation.collective_timescale)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "flip_probability"), [((1, 20_000), 0.001), ((200, 100), 0.005)], ids=["few_transitions", "common_start"]
)
def test_independent_switches_are_not_slower(shape, flip_probability):
    for seed in range(5):
        flips = np.random.default_rng(seed).random((*shape, 12)) < flip_probability
        validation = validate_single_sites(flips.cumsum(axis=1) % 2, 2)
        assert validation.collective_timescale > 0
        assert not validation.collective_is_slower


@settings(max_examples=10)
@given(seeds, chunking_options)
def test_timescale_matches_brute_force_for_any_chunking(seed, chunking):
    rng = np.random.default_rng(seed)
    paths = (rng.random((10, 60, 1)) < 0.1).cumsum(axis=1) % 2 ^ (rng.random((10, 60, 3)) < 0.1)
    imd = fit_imd(dm.from_arrays(list(paths)), [[0], [1], [2]], 2, n_samples=0)
    values = paths - [model.stationary_distribution[1] for model in imd.models]
    covariance = variance = 0
    for fold in range(10):
        training = np.delete(values, fold, axis=0)
        x, y = training[:, :-2].reshape(-1, 3), training[:, 2:].reshape(-1, 3)
        eigenvalues, vectors = np.linalg.eig(np.linalg.solve(x.T @ x, x.T @ y + y.T @ x))
        direction = vectors[:, eigenvalues.argmax()].real
        series = values[fold] @ direction / np.linalg.norm(x @ direction)
        covariance, variance = covariance + series[:-2] @ series[2:], variance + series[:-2] @ series[:-2]
    with dm.configure(**chunking):
        validation = validate_single_sites(paths, 2)
    assert validation.collective_timescale == pytest.approx(-2 / np.log(covariance / variance))


def test_limits_keep_slowest_subsystems_and_subsample_pairs(monkeypatch):
    monkeypatch.setattr(collective, "MAX_COLLECTIVE_SUBSYSTEMS", 3)
    monkeypatch.setattr(collective, "_MULTIPLICATION_BUDGET", 300_000)
    rng = np.random.default_rng(0)
    paths = (rng.random((40_000, 6)) < [0.2, 0.2, 0.2, 0.01, 0.01, 0.01]).cumsum(axis=0) % 2
    paths[:, 3:] = paths[:, [3]] ^ (rng.random((40_000, 3)) < 0.05)
    validation = validate_single_sites([paths], 2)
    assert validation.diagnostics[-1].values["subsystems"] == [3, 4, 5]
    assert validation.collective_is_slower
    assert "The collective check covers only the 3 slowest subsystems." in validation.notes
