"""Synthetic inputs that are common to several topics."""

import numpy as np
from scipy.signal import lfilter


def make_slow_features(n_frames, n_columns, seed=0, dtype=np.float32):
    """Generate white noise plus a linear mixture of up to eight slow processes, of shape (n_frames, n_columns)."""
    rng = np.random.default_rng(seed)
    processes = lfilter([0.14], [1, -0.99], rng.standard_normal((min(8, n_columns), n_frames)), axis=1).T
    rows = rng.standard_normal((n_frames, n_columns), np.float32)
    rows += processes.astype(np.float32) @ rng.standard_normal((processes.shape[1], n_columns), np.float32)
    return rows.astype(dtype, copy=False)


def make_basin_features(n_frames, n_columns, seed=0):
    """Generate jumps among twenty basins of unequal weight and width, which resemble projected MD data."""
    rng = np.random.default_rng(seed)
    centers, widths = 2 * rng.standard_normal((20, n_columns)), rng.uniform(0.2, 0.8, 20)
    basin_indices = np.repeat(rng.choice(20, -(-n_frames // 200), p=rng.dirichlet(np.ones(20))), 200)[:n_frames]
    fluctuations = lfilter([0.6], [1, -0.8], rng.standard_normal((n_columns, n_frames)), axis=1).T
    return np.ascontiguousarray(centers[basin_indices] + widths[basin_indices, None] * fluctuations, np.float32)


def make_random_walk(n_frames, n_states, seed=0):
    """Generate states that step to a nearby state in about half of the frames, with shuffled labels."""
    rng = np.random.default_rng(seed)
    steps = rng.integers(-5, 7, n_frames) * (rng.random(n_frames) < 0.5)
    return rng.permutation(n_states).astype(np.int32)[np.cumsum(steps) % n_states]
