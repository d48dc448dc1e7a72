"""The significance test for the lagged correlation between the slow signals of two sites.

For independent sites, the test statistic of a pair of signals is approximately a squared standard normal variable:

    r^2 / v  *  -ln(1 - c) / c  /  max(1, m / (1 + 2 r^2))

r is the correlation of one signal with the other a lag later, and v is its variance by Bartlett's formula, which grows
with the autocorrelation of both signals. c is r^2 divided by the product of their autocorrelations at the lag: the
common fraction of their slow motion. Its factor makes the first term a likelihood ratio. m is the mean product of their
squares, which discounts a correlation caused by a few rare events. Surrogates, in which one site is taken from another
trajectory or time, calibrate the *noise floor*: the value that the maximum over all pairs can reach by chance.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from distmarkov.arrays import Array, compute_offsets

FALSE_MERGE_RATE = 0.01  # the probability that any pair of independent sites is significant
MIN_SLOW_VALUE = math.exp(-2)  # the singular value of a timescale of half the lag

_MAX_COMMON_FRACTION = 0.95
_MAX_ALIGNED_INFLATION = 2.5  # aligned surrogates pair up duplicated trajectories, whose correlation is not noise
_BATCH_SIGNALS = 512
_N_LAG_BINS = 48


def compute_noise_margin(n_tests: int) -> float:
    """Return a z-score that the maximum of `n_tests` normal variables exceeds with at most `FALSE_MERGE_RATE`."""
    return math.sqrt(2 * math.log(n_tests / FALSE_MERGE_RATE))


def count_slow_functions(values: Array, ranks: Array, n_pairs: Array) -> tuple[Array, Array]:
    """Return, for each site, the number of slow singular `values` and the largest one expected from white noise."""
    margin = compute_noise_margin(len(values))
    noise_levels = (2 * np.sqrt(np.maximum(ranks - 1, 0)) + margin) / np.sqrt(np.maximum(n_pairs, 1))
    return (values > np.maximum(noise_levels, MIN_SLOW_VALUE)[:, None]).sum(axis=1), noise_levels


@dataclass(frozen=True, eq=False)
class Signals:
    """Hold a few standardised signals of each site, over one sample of frame pairs.

    Attributes
    ----------
    early, late : ndarray of shape (n_signals, n_pairs)
        The values in the earlier and in the later frame of each pair.
    autocorrelations : ndarray of shape (n_signals, n_bins)
        Binned autocorrelations, scaled so that the dot product of two rows is Bartlett's variance.
    persistence : ndarray of shape (n_signals,)
        The absolute autocorrelation at the lag, at least `MIN_SLOW_VALUE`.
    is_slow : ndarray of shape (n_signals,)
        False for a signal that only indicates whether a site changed its state.
    counts : ndarray of shape (n_sites,)
        The number of signals of each site. The signals of a site are consecutive.
    """

    early: Array
    late: Array
    autocorrelations: Array
    persistence: Array
    is_slow: Array
    counts: Array

    @classmethod
    def from_contrasts(cls, early: Array, late: Array, is_slow: Array, counts: Array) -> Signals:
        """Standardise centred signals whose variance was about 1 before their drift was removed."""
        early, late = _standardize_signals(early), _standardize_signals(late)
        persistence = np.maximum(np.abs(np.mean(early * late, axis=1)), np.float32(MIN_SLOW_VALUE))
        return cls(early, late, _compute_autocorrelations(early), persistence, is_slow, counts)


def concatenate_signals(signals: Sequence[Signals]) -> Signals:
    """Concatenate the sites of several `Signals` over the same frame pairs."""
    return Signals(*map(np.concatenate, zip(*(vars(item).values() for item in signals), strict=True)))


def _standardize_signals(signals: Array) -> Array:
    deviations = np.sqrt(np.mean(signals**2, axis=1, keepdims=True))
    return np.asarray(signals / np.where(deviations > 1e-5, deviations, np.inf), np.float32)


def _compute_autocorrelations(signals: Array) -> Array:
    """Compute the RMS autocorrelation in geometrically growing bins of lags, truncated where it falls below noise."""
    n = signals.shape[1]
    spectrum = np.fft.rfft(signals, 2 ** (2 * n - 1).bit_length())
    squares = (np.fft.irfft(spectrum.real**2 + spectrum.imag**2)[:, :n] / n) ** 2
    squares[:, 0] = 0.5  # lag 0 counts once, whereas the other lags count with both signs
    bin_edges = np.unique(np.append(0, np.geomspace(1, n, _N_LAG_BINS).round().astype(int)))
    sums = 2 * np.add.reduceat(squares, bin_edges[:-1], axis=1)
    exceeds_noise = sums / (2 * np.diff(bin_edges)) > np.cumsum(sums, axis=1) / n
    exceeds_noise[:, 0] = True
    return np.asarray(np.sqrt(sums * np.logical_and.accumulate(exceeds_noise, axis=1) / n), np.float32)


def _test_pairs(signals: Signals, floor: float, shift: int, mask: Array | None) -> Iterator[tuple[slice, Array, Array]]:
    """Yield batches of sites, each with the maximum statistic and the summed r^2 against every site a lag later.

    The batch is rotated by `shift` frame pairs, and `mask` selects frame pairs. Values below `floor` may be too high.
    """
    offsets, n, n_sites = compute_offsets(signals.counts), signals.early.shape[1], len(signals.counts)
    n_selected = n if mask is None else int(mask.sum())
    persistence, autocorrelations = signals.persistence, signals.autocorrelations
    batch_size = max(1, _BATCH_SIGNALS // int(signals.counts.max()))
    for start in range(0, n_sites, batch_size):
        sites = slice(start, min(start + batch_size, n_sites))
        rows = slice(offsets[sites.start], offsets[sites.stop])
        early = np.roll(signals.early[rows], shift, axis=1)
        if mask is not None:
            early *= mask
        r2 = (early @ signals.late.T / n_selected) ** 2
        c = np.clip(r2 / np.outer(persistence[rows], persistence), 1e-6, _MAX_COMMON_FRACTION)
        statistics = r2 / (autocorrelations[rows] @ autocorrelations.T * (n / n_selected)) * (np.log1p(-c) / -c)
        candidates = np.flatnonzero((statistics > floor).any(axis=0))
        for columns in np.array_split(candidates, 1 + len(candidates) // (4 * _BATCH_SIGNALS)):
            m = early**2 @ (signals.late[columns] ** 2).T / n_selected
            statistics[:, columns] /= np.maximum(1, m / (1 + 2 * np.minimum(r2[:, columns], 1)))
        r2 *= np.outer(signals.is_slow[rows], signals.is_slow)
        if len(signals.early) > n_sites:
            for axis, starts in enumerate([offsets[sites] - rows.start, offsets[:-1]]):
                statistics, r2 = np.maximum.reduceat(statistics, starts, axis), np.add.reduceat(r2, starts, axis)
        yield sites, statistics, r2


def _compute_critical_value(tail_probability: float) -> float:
    """Return the value that a squared standard normal variable exceeds with `tail_probability`."""
    return NormalDist().inv_cdf(tail_probability / 2) ** 2


def estimate_noise_floor(signals: Signals, trajectories: Array, n_surrogates: int, rng: np.random.Generator) -> float:
    """Estimate the statistic that the maximum over all independent pairs exceeds with probability `FALSE_MERGE_RATE`.

    This is the Bonferroni bound for normal variables, multiplied by the factor by which the maxima of the surrogates
    exceed those of normal variables. A surrogate rotates one site of each pair over the sample: by a random large
    shift, or onto the same time in another trajectory. `trajectories` holds the trajectory index of each frame pair.
    """
    n, n_tests = len(trajectories), len(signals.early) ** 2
    normal_median = _compute_critical_value(-math.expm1(math.log(0.5) / n_tests))

    def estimate_inflation(shifts: Array) -> float:
        surrogates = (_test_pairs(signals, normal_median, shift, None) for shift in shifts.tolist())
        maxima = [max(statistics.max() for _, statistics, _ in batches) for batches in surrogates]
        return max(1.0, float(np.median(maxima)) / normal_median)

    inflation = estimate_inflation(rng.integers(n // 8, n - n // 8, n_surrogates))
    starts = np.flatnonzero(np.diff(trajectories)) + 1
    if len(starts := starts[(8 * starts >= n) & (8 * starts <= 7 * n)]) >= 2:
        aligned_inflation = estimate_inflation(rng.permutation(starts)[:n_surrogates])
        inflation = float(np.clip(aligned_inflation, inflation, _MAX_ALIGNED_INFLATION * inflation))
    return _compute_critical_value(FALSE_MERGE_RATE / n_tests) * inflation


def compare_sites(signals: Signals, floor: float, mask: Array | None = None) -> tuple[Array, Array, Array]:
    """Test all pairs of sites against `floor`, on the whole sample or on the frame pairs that `mask` selects.

    Returns
    -------
    fractions : ndarray of shape (n_sites, n_sites)
        The common fraction of the slow motion of two sites, from 0 to 1.
    significant : ndarray of shape (n_sites, n_sites)
        Whether the statistic of the pair exceeds `floor`.
    testable : ndarray of shape (n_sites,)
        Whether a coupling of 2/3 to a site with the same statistics would be significant.
    """
    n_sites = len(signals.counts)
    fractions, significant = np.empty((n_sites, n_sites), np.float32), np.empty((n_sites, n_sites), bool)
    testable = np.empty(n_sites, bool)
    norms = np.sqrt(np.add.reduceat(signals.persistence**2 * signals.is_slow, compute_offsets(signals.counts)[:-1]))
    for sites, statistics, r2 in _test_pairs(signals, floor, 0, mask):
        fractions[sites] = r2 / np.outer(2 * norms[sites], norms)
        significant[sites] = statistics > floor
        testable[sites] = statistics.diagonal(sites.start) * math.log(3) > floor * -math.log(1 - _MAX_COMMON_FRACTION)
    fractions += fractions.T
    significant |= significant.T
    np.fill_diagonal(fractions, 0)
    np.fill_diagonal(significant, False)
    return np.minimum(fractions, 1, out=fractions), significant, testable
