"""Coupled spins under Glauber dynamics, whose sites look nearly independent in pairs."""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.jit import compile_kernel


@compile_kernel
def _update_spins(coupling: float, sites: Array, uniforms: Array, spins: Array) -> None:
    """Fill `spins[1:]` by redrawing one site per frame from its distribution given its two neighbours."""
    n_spins = spins.shape[1]
    for frame in range(1, len(spins)):
        for site in range(n_spins):
            spins[frame, site] = spins[frame - 1, site]
        site = sites[frame]
        field = 2 * (spins[frame, site - 1] + spins[frame, (site + 1) % n_spins]) - 2
        spins[frame, site] = uniforms[frame] < (1 + np.tanh(coupling * field)) / 2


def sample_glauber_ring(n_spins: int, coupling: float, n_frames: int, n_runs: int, rng: np.random.Generator) -> Array:
    """Return equilibrated runs of a ring of spins, as 0 and 1 of shape (n_runs, n_frames, n_spins).

    One spin is updated per frame, so the slowest eigenvalue is ``1 - (1 - tanh(2 * coupling)) / n_spins``.
    """
    n_steps = n_frames + int(20 * n_spins / (1 - np.tanh(2 * coupling)))
    spins = rng.integers(2, size=(n_runs, n_steps, n_spins), dtype=np.int32)
    for run in spins:
        _update_spins(coupling, rng.integers(n_spins, size=n_steps), rng.random(n_steps), run)
    return spins[:, -n_frames:]


def compute_three_body_matrix(coupling: float, update_probability: float) -> Array:
    """Return the (8, 8) transition matrix of three spins with the energy ``-coupling * s1 * s2 * s3``."""
    states = np.arange(8)
    parity = 1 - 2.0 * (np.bitwise_count(states) % 2)
    is_single_flip = np.bitwise_count(states[:, None] ^ states) == 1
    flips = is_single_flip * (update_probability * (1 - np.tanh(coupling * parity)) / 2)[:, None] / 3
    return np.asarray(flips + np.diag(1 - flips.sum(axis=1)))
