"""The detection of faint slow processes by the decay of their correlation between two lags.

A process of timescale t with a fraction a of a site's variance has the correlation c(lag) = a exp(-lag / t). A small
c(lag) therefore means either a fast process or a faint one. The ratio c(2 lag) / c(lag) = exp(-lag / t) does not depend
on a, and distinguishes the two.
"""

import math
from collections.abc import Sequence

import numpy as np

from distmarkov.arrays import Array, compute_offsets, expand_ranges
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.imd.dependency.alphabets import Alphabet
from distmarkov.imd.dependency.bases import SiteBases
from distmarkov.imd.dependency.noise_floor import compare_sites, compute_noise_margin, estimate_noise_floor
from distmarkov.imd.dependency.sample import SignalSample, sample_signals

MIN_FAINT_VALUE = 0.05  # below this, two sites with one process have a coupling under the default threshold

_MIN_DECAY_RATIO = math.exp(-1)  # a timescale of one lag
_MIN_SOURCE_RATIO, _MIN_SOURCE_COUPLING = 2, 0.1
_N_SURROGATES = 3
_MIN_READ_VALUES, _MAX_READ_FRACTION = 2**27, 1 / 8
_MIN_LAGS_PER_TRAJECTORY = 8


def _truncate_trajectories(ens: Ensemble, n_columns: int, lag: int) -> Ensemble:
    """Keep the first frames of each trajectory, so that reading `n_columns` columns is a fraction of a full pass."""
    fraction = max(_MIN_READ_VALUES / ens.n_frames, _MAX_READ_FRACTION * ens.n_columns) / n_columns
    if fraction >= 1:
        return ens
    lengths = np.minimum(ens.lengths, np.maximum(fraction * ens.lengths, _MIN_LAGS_PER_TRAJECTORY * lag).astype(int))
    return ens.select_rows(ens.edges[:-1], lengths)


def count_faint_functions(
    ens: Ensemble, lag: int, sites: Array, bases: SiteBases, noise_levels: Array, alphabets: Sequence[Alphabet] | None
) -> Array:
    """Count the leading functions of each of `sites`, up to the last that is significantly slower than `lag`.

    `bases`, `noise_levels` and `alphabets` cover all sites. Only sites with a singular value above both their noise
    level and `MIN_FAINT_VALUE` are read.
    """
    counts = (bases.values[sites] > np.maximum(noise_levels[sites], MIN_FAINT_VALUE)[:, None]).sum(axis=1)
    candidates, n_functions = sites[counts > 0], counts[counts > 0]
    if not len(candidates) or ens.lengths.max() <= 2 * lag:
        return np.zeros_like(counts)
    bases, columns = bases.select_sites(candidates), list(ens.site_columns.values())
    ens = _truncate_trajectories(ens, sum(len(columns[site]) for site in candidates), lag)
    signals = sample_signals(ens, 2 * lag, candidates, bases, n_functions, alphabets).signals
    correlations = np.einsum("ij,ij->i", signals.early, signals.late)[signals.is_slow] / signals.early.shape[1]
    errors = np.linalg.norm(signals.autocorrelations[signals.is_slow], axis=1)
    functions = expand_ranges(0 * n_functions, n_functions)
    values = bases.values[np.repeat(np.arange(len(candidates)), n_functions), functions]
    is_slow = correlations - compute_noise_margin(len(values)) * errors > _MIN_DECAY_RATIO * values
    counts[counts > 0] = np.maximum.reduceat((functions + 1) * is_slow, compute_offsets(n_functions)[:-1])
    return counts


def find_redundant_sites(sample: SignalSample, values: Array, is_faint: Array) -> Array:
    """Return the mask of the faint sites that are coupled to a site with over twice their leading singular value.

    Such a site repeats a process that the other site resolves better, and could connect independent subsystems.
    """
    is_source = values > _MIN_SOURCE_RATIO * values[is_faint, None]
    is_redundant = np.zeros_like(is_faint)
    if is_source.any():
        trajectories = sample.design.get_contrast_trajectories()
        floor = estimate_noise_floor(sample.signals, trajectories, _N_SURROGATES, np.random.default_rng(0))
        coupling, significant, _ = compare_sites(sample.signals, floor)
        is_coupled = significant[is_faint] & (coupling[is_faint] >= _MIN_SOURCE_COUPLING)
        is_redundant[is_faint] = (is_source & is_coupled).any(axis=1)
    return is_redundant
