"""The partition of sites into independent subsystems, with its stability and diagnostics."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.ensemble import Ensemble, Site
from distmarkov.ensemble.time import Duration, format_frames
from distmarkov.errors import DistmarkovError, format_items, format_value, require_count
from distmarkov.features.sites import separable_sites
from distmarkov.imd.dependency import grouping
from distmarkov.imd.dependency.alphabets import build_alphabets
from distmarkov.imd.dependency.bases import SiteBases
from distmarkov.imd.dependency.decay import count_faint_functions, find_redundant_sites
from distmarkov.imd.dependency.noise_floor import Signals, compare_sites, count_slow_functions, estimate_noise_floor
from distmarkov.imd.dependency.sample import SignalSample, compute_subsystem_signals, sample_signals
from distmarkov.results.base import HasDiagnostics, Result, declare_dimensions

DEFAULT_THRESHOLD = 0.1
MIN_STABILITY = 0.8

_N_INTERVALS, _N_RESAMPLED_INTERVALS = 16, 12
_MULTIPLICATION_BUDGET = 2e10  # for the surrogates, and again for the resamples
_MIN_DIVISOR = 0.25  # otherwise a barely slow site would appear coupled to all its neighbours, and connect them
_MAX_SUBSYSTEM_FRACTION = 0.9
_MAX_NOISE_LEVEL = 0.5  # the singular value of white noise above which slow processes are undetectable


@dataclass(frozen=True, eq=False)
class SiteStatistics:
    """Hold the per-site inputs of a partition: labels, bases, frame pair counts and, for states, the label keys."""

    sites: list[Site]
    bases: SiteBases
    n_pairs: Array
    label_keys: Array | None
    lag: int
    dt: Duration | None


@dataclass(frozen=True, eq=False, repr=False)
class Partition(Result, HasDiagnostics):
    """Hold groups of sites that move independently of each other.

    Attributes
    ----------
    subsystems : list of list of str or int
        The sites of each subsystem, in the order of the ensemble. Subsystems are ordered by their first sites.
    fast_sites, slow_sites : list of str or int
        The sites without a slow process at the lag, which are in no subsystem, and those with one. A joint site
        (``A -- B``) is in neither list, since it would connect its two members.
    subsystem_indices : ndarray of shape (n_slow,)
        The index of the subsystem of each slow site.
    stability : ndarray of shape (n_slow,)
        The mean Jaccard index, from 0 to 1, of a site's subsystem and its subsystem in resampled data.
    testable : ndarray of shape (n_slow,)
        False where a site makes too few transitions for even a strong coupling to be significant.
    coupling : ndarray of shape (n_slow, n_slow)
        The larger of the normalised dependency, with a divisor of at least 0.25, and the common fraction of the slow
        motion of two sites; at most 1.
    significant : ndarray of shape (n_slow, n_slow)
        Whether the test statistic of the pair exceeds `noise_floor`.
    between, between_significant : ndarray of shape (n_subsystems, n_subsystems)
        The coupling and its significance for whole subsystems. They can exceed those of every pair of their sites.
    noise_floor : float or None
        The test statistic, a squared z-score, that a pair must exceed; None if there is no slow site.
    threshold : float
        The minimum coupling that counts as large.
    n_subsystems : int or None
        The requested number of subsystems, if any.
    seed : int
        The seed of the surrogates and the resamples.
    lag : int
        The lag, in frames.
    dt : Duration or None
        The time between frames, if known.
    diagnostics : list of Diagnostic
        The problems with this partition. `warnings` has their text.
    """

    subsystems: list[list[Site]]
    fast_sites: list[Site]
    slow_sites: list[Site] = field(metadata=declare_dimensions("slow_site"))
    subsystem_indices: Array = field(metadata=declare_dimensions("slow_site"))
    stability: Array = field(metadata=declare_dimensions("slow_site"))
    testable: Array = field(metadata=declare_dimensions("slow_site"))
    coupling: Array = field(metadata=declare_dimensions("slow_site", "other_slow_site"))
    significant: Array = field(metadata=declare_dimensions("slow_site", "other_slow_site"))
    between: Array = field(metadata=declare_dimensions("subsystem", "other_subsystem"))
    between_significant: Array = field(metadata=declare_dimensions("subsystem", "other_subsystem"))
    noise_floor: float | None
    threshold: float
    n_subsystems: int | None
    seed: int
    lag: int
    dt: Duration | None
    diagnostics: list[Diagnostic]

    @property
    def kept(self) -> Array:
        """Return the (n_slow, n_slow) mask of the couplings that are significant and at least `threshold`."""
        return np.asarray(self.significant & (self.coupling >= self.threshold))

    @property
    def significant_pairs(self) -> list[list[int]]:
        """Return the index pairs of the subsystems with a significant residual coupling, the largest first."""
        pairs = np.argwhere(np.triu(self.between_significant, 1))
        return list(pairs[np.argsort(-self.between[tuple(pairs.T)], kind="stable")].tolist())

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The subsystems, the fast sites, the lag, the minimum stability, the residual coupling and the warnings.
        """
        groups = format_items([f"[{format_items(sites, 6)}]" for sites in self.subsystems], 6)
        items = {
            "subsystems": f"{len(self.subsystems):,}" + (f": {groups}" if groups else ""),
            "fast sites": format_items(self.fast_sites) or "none",
            "lag": format_frames(self.lag, self.dt),
        }
        if self.subsystems:
            items["minimum stability"] = f"{self.stability.min():.2f}"
            items["largest residual coupling"] = f"{self.between[self.between_significant].max(initial=0):.3g}"
        return items | {f"warning {index}": text for index, text in enumerate(self.warnings, 1)}


def _count_repetitions(signals: Signals, minimum: int, maximum: int) -> int:
    """Return how many comparisons of all sites fit in `_MULTIPLICATION_BUDGET`, clipped to the given bounds."""
    return int(np.clip(_MULTIPLICATION_BUDGET // (len(signals.early) * signals.early.size), minimum, maximum))


def _draw_resample_masks(n_pairs: int, n_masks: int, rng: np.random.Generator) -> Iterator[Array]:
    """Yield masks that each omit a quarter of the sample, in long intervals. Every four omit each frame pair once."""
    intervals = np.arange(n_pairs) * _N_INTERVALS // n_pairs
    for _ in range(n_masks // 4):
        order = rng.permutation(_N_INTERVALS)
        for shift in range(0, _N_INTERVALS, _N_INTERVALS - _N_RESAMPLED_INTERVALS):
            mask = np.roll(order, shift)[intervals] < _N_RESAMPLED_INTERVALS
            yield mask if mask.any() else ~mask


def _compare_subsystems(
    sample: SignalSample, groups: Array, coupling: Array, significant: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the coupling between whole subsystems, and whether it is significant."""
    if groups.max() + 1 == len(groups):
        return coupling, significant
    between_significant = grouping.compute_group_maxima(significant, groups)
    # The mask keeps the noise of insignificant pairs from determining the maximum.
    between = grouping.compute_group_maxima(coupling * significant, groups)
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    if len(members) > 1:
        signals, trajectories = compute_subsystem_signals(sample, members), sample.design.get_contrast_trajectories()
        floor = estimate_noise_floor(signals, trajectories, _count_repetitions(signals, 2, 15), rng)
        fractions, jointly_significant, _ = compare_sites(signals, floor)
        between = np.maximum(between, fractions * (jointly_significant | ~between_significant))
        between_significant |= jointly_significant
    return between, between_significant


def _diagnose_partition(partition: Partition, noisy_sites: list[Site], is_superposed: bool) -> Iterator[Diagnostic]:
    """Yield the diagnostics of `partition`. In `noisy_sites`, which count as fast, noise could hide a slow process."""
    n_slow = len(partition.slow_sites)

    def format_sites(mask: Array) -> str:
        sites = [partition.slow_sites[site] for site in np.flatnonzero(mask)]
        return f"{len(sites):,} of {n_slow:,} slow sites ({format_items(sites, 5)})"

    if noisy_sites:
        listed = f"{len(noisy_sites):,} of the fast sites ({format_items(noisy_sites, 5)})"
        message = f"The data is too short to tell slow motion from noise in {listed}."
        remedy = "Add frames, or use fewer features per site."
        yield Diagnostic.note("insufficient_frames", message, remedy, n_sites=len(noisy_sites))
    if not n_slow:
        if not noisy_sites:
            message = f"No site has a slow process at the lag of {format_frames(partition.lag, partition.dt)}."
            yield Diagnostic.note("no_slow_process", message, "Try a shorter lag.", lag=partition.lag)
        return
    if (untestable := ~partition.testable).any():
        message = (
            f"The data is too short to tell whether {format_sites(untestable)} are independent: they make so few "
            "transitions that a strong coupling is indistinguishable from noise."
        )
        remedy = "More sampling may merge their subsystems."
        yield Diagnostic.note("untestable_independence", message, remedy, n_sites=int(untestable.sum()))
    max_size = max(map(len, partition.subsystems))
    if n_slow == 1:
        message = f"The system does not decompose: {partition.slow_sites[0]} is the only site with a slow process."
        yield Diagnostic.note("no_decomposition", message, n_sites=1, n_slow_sites=1)
    elif max_size > _MAX_SUBSYSTEM_FRACTION * n_slow and partition.n_subsystems is None:
        message = f"The system does not decompose: {max_size:,} of its {n_slow:,} slow sites form one subsystem."
        remedy = "Superposition alone can couple positions; try torsions." if is_superposed else ""
        yield Diagnostic.note("no_decomposition", message, remedy, n_sites=max_size, n_slow_sites=n_slow)
    residual = np.triu(partition.between * (partition.between_significant & (partition.between >= partition.threshold)))
    if n_pairs := int(np.count_nonzero(residual)):
        first, second = (format_items(partition.subsystems[i], 3) for i in divmod(residual.argmax(), len(residual)))
        message = (
            f"The system does not decompose cleanly: a significant coupling of {partition.threshold:g} or more remains "
            f"in {n_pairs:,} of the pairs of subsystems, up to {residual.max():.2f} between [{first}] and [{second}]."
        )
        remedy = "A product model ignores it; consider merging them."
        yield Diagnostic.warning("coupled_subsystems", message, remedy, n_pairs=n_pairs, coupling=float(residual.max()))
    if (unstable := partition.stability < MIN_STABILITY).any():
        message = f"The subsystems of {format_sites(unstable)} change when the data is resampled."
        yield Diagnostic.note("unstable_partition", message, n_sites=int(unstable.sum()))


def _classify_sites(ens: Ensemble, statistics: SiteStatistics) -> tuple[Array, Array, Array, SignalSample | None]:
    """Return the indices of the slow sites, the fast sites and the noisy fast sites, and a sample of the slow ones."""
    bases, lag, separable = statistics.bases, statistics.lag, set(separable_sites(statistics.sites))
    counts, noise_levels = count_slow_functions(bases.values, bases.ranks, statistics.n_pairs)
    is_separable, is_faint = np.array([site in separable for site in statistics.sites]), counts == 0
    alphabets = None if statistics.label_keys is None else build_alphabets(ens, statistics.label_keys)
    undecided = np.flatnonzero(is_separable & is_faint)
    counts[undecided] = count_faint_functions(ens, lag, undecided, bases, noise_levels, alphabets)
    slow, sample = np.flatnonzero(is_separable & (counts > 0)), None
    if len(slow):
        sample = sample_signals(ens, lag, slow, bases.select_sites(slow), counts[slow], alphabets)
        is_retained = ~find_redundant_sites(sample, bases.values[slow, 0], is_faint[slow])
        slow, sample = slow[is_retained], sample.select_sites(is_retained)
    fast = np.setdiff1d(np.flatnonzero(is_separable), slow)
    return slow, fast, fast[noise_levels[fast] > _MAX_NOISE_LEVEL], sample


def find_partition(
    ens: Ensemble,
    statistics: SiteStatistics,
    normalize_submatrix: Callable[[Array, type, float], Array],
    n_subsystems: int | None,
    threshold: float | None,
    seed: int,
) -> Partition:
    """Group the slow sites of `ens` by their significant and large couplings.

    ``normalize_submatrix(site_indices, dtype, min_divisor)`` returns the normalised dependency of the given sites.
    It is called only for the slow ones. The other options are those of `Dependency.partition`.
    """
    threshold = DEFAULT_THRESHOLD if threshold is None else threshold
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 <= threshold <= 1:
        raise DistmarkovError(f"threshold={format_value(threshold)} must be a coupling from 0 to 1, such as 0.1.")
    rng = np.random.default_rng(require_count("seed", seed, 0))
    n_subsystems = None if n_subsystems is None else require_count("n_subsystems", n_subsystems)
    sites = statistics.sites
    slow, fast, noisy, sample = _classify_sites(ens, statistics)
    if n_subsystems is not None and n_subsystems > len(slow):
        raise DistmarkovError(
            f"n_subsystems={n_subsystems}, but only {len(slow):,} of the {len(sites):,} sites have a slow process. "
            "Reduce n_subsystems, or omit it."
        )

    def group_sites(signals: Signals, floor: float, mask: Array | None) -> tuple[Array, Array, Array, Array]:
        coupling, significant, testable = compare_sites(signals, floor, mask)
        adjacency = significant & (np.maximum(coupling, normalized, out=coupling) >= threshold)
        if n_subsystems is None:
            return grouping.find_connected_groups(adjacency), coupling, significant, testable
        return grouping.find_linkage_groups(coupling, adjacency, n_subsystems), coupling, significant, testable

    floor, groups, stability, testable = None, slow, np.empty(0), np.empty(0, bool)
    coupling = between = np.empty((0, 0), np.float32)
    significant = between_significant = np.empty((0, 0), bool)
    if sample is not None:
        signals, trajectories = sample.signals, sample.design.get_contrast_trajectories()
        normalized = np.minimum(normalize_submatrix(slow, np.float32, _MIN_DIVISOR), 1)
        floor = estimate_noise_floor(signals, trajectories, _count_repetitions(signals, 2, 15), rng)
        masks = _draw_resample_masks(len(trajectories), _count_repetitions(signals, 8, 24), rng)
        resamples = [group_sites(signals, floor, mask)[0] for mask in masks]
        groups, coupling, significant, testable = group_sites(signals, floor, None)
        stability = np.mean([grouping.compute_jaccard_indices(groups, resample) for resample in resamples], axis=0)
        between, between_significant = _compare_subsystems(sample, groups, coupling, significant, rng)

    partition = Partition(
        subsystems=[[sites[site] for site in slow[groups == group]] for group in range(len(between))],
        fast_sites=[sites[site] for site in fast],
        slow_sites=[sites[site] for site in slow],
        subsystem_indices=groups,
        stability=stability,
        testable=testable,
        coupling=coupling,
        significant=significant,
        between=between,
        between_significant=between_significant,
        noise_floor=floor,
        threshold=float(threshold),
        n_subsystems=n_subsystems,
        seed=int(seed),
        lag=statistics.lag,
        dt=statistics.dt,
        diagnostics=[],
    )
    noisy_sites = [sites[site] for site in noisy]
    is_superposed = "positions" in str(ens.provenance.feature_spec.get("features", ""))
    partition.diagnostics.extend(_diagnose_partition(partition, noisy_sites, is_superposed))
    return partition
