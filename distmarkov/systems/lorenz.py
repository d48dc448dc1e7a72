"""The Lorenz-63 oscillator, with sigma 10, rho 28 and beta 8/3."""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.errors import require_count
from distmarkov.jit import compile_kernel
from distmarkov.markov.sampling import Seed, create_generator
from distmarkov.sources.arrays import from_arrays

TIME_STEP = 1e-3

_BURN_IN_STEPS = 30_000


@compile_kernel
def _compute_velocity(x: float, y: float, z: float) -> tuple[float, float, float]:
    return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z


@compile_kernel
def _integrate_trajectory(x: float, y: float, z: float, trajectory: Array) -> None:
    """Fill `trajectory`, of shape (n_frames, 3), with fourth-order Runge-Kutta steps from (x, y, z)."""
    for t in range(len(trajectory)):
        trajectory[t, 0], trajectory[t, 1], trajectory[t, 2] = x, y, z
        k1 = _compute_velocity(x, y, z)
        k2 = _compute_velocity(x + TIME_STEP / 2 * k1[0], y + TIME_STEP / 2 * k1[1], z + TIME_STEP / 2 * k1[2])
        k3 = _compute_velocity(x + TIME_STEP / 2 * k2[0], y + TIME_STEP / 2 * k2[1], z + TIME_STEP / 2 * k2[2])
        k4 = _compute_velocity(x + TIME_STEP * k3[0], y + TIME_STEP * k3[1], z + TIME_STEP * k3[2])
        x += TIME_STEP / 6 * (k1[0] + 2 * k2[0] + 2 * k3[0] + k4[0])
        y += TIME_STEP / 6 * (k1[1] + 2 * k2[1] + 2 * k3[1] + k4[1])
        z += TIME_STEP / 6 * (k1[2] + 2 * k2[2] + 2 * k3[2] + k4[2])


def sample_lorenz(n_frames: int, seed: Seed = 0, *, n_runs: int = 1) -> Ensemble:
    """Sample trajectories on the Lorenz-63 attractor, with 0.001 time units between frames.

    Parameters
    ----------
    n_frames : int
        The length of each trajectory, after the burn-in.
    seed : int or numpy.random.Generator, default 0
        The random seed, or the generator to draw from.
    n_runs : int, default 1
        The number of trajectories.

    Returns
    -------
    Ensemble
        The features "x", "y" and "z". The sign of x identifies the wing of the attractor.

    Raises
    ------
    DistmarkovError
        If `n_frames` or `n_runs` is not a positive integer.

    Examples
    --------
    >>> sample_lorenz(100, n_runs=2).lengths.tolist()
    [100, 100]
    """
    runs = np.empty((require_count("n_runs", n_runs), _BURN_IN_STEPS + require_count("n_frames", n_frames), 3))
    for (x, y, z), run in zip(create_generator(seed).normal([0, 0, 25], 8, (n_runs, 3)), runs, strict=True):
        _integrate_trajectory(x, y, z, run)
    return from_arrays(list(runs[:, _BURN_IN_STEPS:]), sites=["x", "y", "z"], columns=["x", "y", "z"])
