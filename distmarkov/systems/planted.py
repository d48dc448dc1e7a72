"""Synthetic features of sites that follow hidden switches, so that the true partition is known."""

from collections.abc import Sequence

import numpy as np

from distmarkov.ensemble.ensemble import Ensemble, Site
from distmarkov.errors import DistmarkovError, require_count
from distmarkov.sources.arrays import from_arrays


def planted_groups(
    sizes: Sequence[int],
    n_frames: int = 20_000,
    *,
    n_noise_sites: int = 0,
    n_trajectories: int = 1,
    dwell_frames: float = 100.0,
    width: int = 2,
    noise: float = 0.5,
    common_start: bool = False,
    seed: int = 0,
) -> tuple[Ensemble, list[list[Site]]]:
    """Generate groups of sites that each follow one two-state switch, shuffled among sites of pure noise.

    Parameters
    ----------
    sizes : sequence of int
        The number of sites in each group. A group of one site is an independent switch.
    n_frames : int, default 20000
        The length of each trajectory.
    n_noise_sites : int, default 0
        The number of sites that follow no switch.
    n_trajectories : int, default 1
        The number of trajectories.
    dwell_frames : float, default 100.0
        The mean dwell time of a switch in one state, in frames.
    width : int, default 2
        The number of columns per site. The switch displaces a site by +1 or -1 along a random direction.
    noise : float, default 0.5
        The standard deviation of the white noise on every column.
    common_start : bool, default False
        Whether every switch of every trajectory starts in the same state, so that all relax together.
    seed : int, default 0
        The random seed.

    Returns
    -------
    ens : Ensemble
        The features, with the sites 0, 1, ...
    subsystems : list of list of int
        The true subsystems, in the canonical order of a partition.

    Raises
    ------
    DistmarkovError
        If there is no site, a count is invalid, `dwell_frames` is less than 1, or `noise` is negative.

    Examples
    --------
    >>> import distmarkov as dm
    >>> ens, expected = planted_groups([3, 1, 2], n_noise_sites=2)
    >>> dm.score_dependency(ens, lag=5).partition().subsystems == expected
    True
    """
    sizes = [require_count(f"sizes[{index}]", size) for index, size in enumerate(sizes)]
    n_sites = require_count("The site count", sum(sizes) + require_count("n_noise_sites", n_noise_sites, 0))
    n_frames, width = require_count("n_frames", n_frames), require_count("width", width)
    if not (dwell_frames >= 1 and noise >= 0):
        raise DistmarkovError(f"dwell_frames={dwell_frames!r} must be at least 1, and noise={noise!r} at least 0.")
    rng = np.random.default_rng(require_count("seed", seed, 0))
    site_groups = rng.permutation(np.repeat(np.arange(len(sizes) + 1), [*sizes, n_noise_sites]))
    directions = rng.standard_normal((n_sites, width), np.float32)
    directions *= (site_groups < len(sizes))[:, None] / np.linalg.norm(directions, axis=1, keepdims=True)
    arrays = []
    for _ in range(require_count("n_trajectories", n_trajectories)):
        flips = rng.random((n_frames, len(sizes) + 1)) < 1 / dwell_frames
        flips[0] = False if common_start else rng.random(len(sizes) + 1) < 0.5
        switches = np.where(np.logical_xor.accumulate(flips), np.float32(1), np.float32(-1))
        frames = rng.standard_normal((n_frames, n_sites, width), np.float32)
        frames *= noise
        for column in range(width):
            frames[:, :, column] += switches[:, site_groups] * directions[:, column]
        arrays.append(frames.reshape(n_frames, -1))
    subsystems: list[list[Site]] = [[*np.flatnonzero(site_groups == index).tolist()] for index in range(len(sizes))]
    return from_arrays(arrays, sites=np.repeat(np.arange(n_sites), width).tolist()), sorted(subsystems)
