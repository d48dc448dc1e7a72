"""Lorenz-63 and the rank-5 chain."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import distmarkov as dm
from distmarkov.systems.lorenz import TIME_STEP, sample_lorenz
from distmarkov.systems.low_rank import rank_five_chain


def test_lorenz_matches_the_scipy_integrator():
    run, other_run = sample_lorenz(2001, seed=3, n_runs=2)

    def compute_velocity(_, p):
        return [10 * (p[1] - p[0]), p[0] * (28 - p[2]) - p[1], p[0] * p[1] - 8 / 3 * p[2]]

    solution = solve_ivp(
        compute_velocity, (0, 2), run[0], "DOP853", TIME_STEP * np.arange(2001), rtol=1e-12, atol=1e-12
    )
    np.testing.assert_allclose(run, solution.y.T, atol=1e-5)
    assert np.abs(run - other_run).max() > 1


def test_rank_five_chain_has_the_stationary_distribution_and_spectrum_of_its_basins():
    chain = rank_five_chain(23)
    np.testing.assert_allclose(chain.matrix.sum(axis=1), 1)
    np.testing.assert_allclose(np.linalg.matrix_power(chain.matrix, 2000)[0], chain.stationary_distribution)
    eigenvalues = np.sort(np.abs(np.linalg.eigvals(chain.matrix)))
    np.testing.assert_allclose(
        eigenvalues, np.append(np.zeros(18), np.sort(np.linalg.eigvals(chain.basin_transition_matrix))), atol=1e-7
    )


def test_runs_start_in_the_rarest_basin_or_end_in_the_trap():
    chain = rank_five_chain(20)
    assert {run[0] for run in chain.sample_from_rarest(3, 200)} == {16, 17, 18, 19}
    np.testing.assert_array_equal(chain.sample_into_trap(1000, 0.03)[0] >= 20, np.arange(1000) >= 970)


def test_rejects_trap_that_covers_every_frame():
    with pytest.raises(dm.DistmarkovError, match="trapped_share=1"):
        rank_five_chain(20).sample_into_trap(1000, 1)
