"""The partition's pass over the frames: a bounded sample of the signals of each slow site, and of each subsystem."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array, compute_offsets, expand_ranges
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.graph import run_reductions
from distmarkov.engine.passes import Statistic, plan_reduction
from distmarkov.engine.tiles import count_concurrent_passes
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.imd.dependency.alphabets import Alphabet, encode_states
from distmarkov.imd.dependency.bases import SiteBases
from distmarkov.imd.dependency.contrasts import SamplingDesign, create_sampling_design
from distmarkov.imd.dependency.feature_scores import compute_feature_bases
from distmarkov.imd.dependency.feature_tiles import split_into_bands
from distmarkov.imd.dependency.noise_floor import Signals, concatenate_signals, count_slow_functions
from distmarkov.projection.linear import project_rows

SAMPLE_BYTES = 192 * 2**20
MIN_SAMPLE_PAIRS, MAX_SAMPLE_PAIRS = 2048, 32_768

_MAX_BAND_VALUES = 2**20  # n_signals * n_pairs: the Fourier transforms of a band take about 100 bytes per value
_MAX_SUBSYSTEM_TERMS = 24
_MAX_SUBSYSTEM_SIGNALS = 8


@dataclass(frozen=True, eq=False)
class SignalSample:
    """Hold the signals of the slow sites and, for states, their (2, n_sites, n_pairs) state indices in both frames."""

    design: SamplingDesign
    signals: Signals
    codes: Array | None

    def select_sites(self, mask: Array) -> SignalSample:
        """Return the sample of the sites that the boolean `mask` selects."""
        if mask.all():
            return self
        *signal_arrays, counts = vars(self.signals).values()
        early, late, autocorrelations, persistence, is_slow = (
            array[np.repeat(mask, counts)] for array in signal_arrays
        )
        signals = Signals(early, late, autocorrelations, persistence, is_slow, counts[mask])
        return SignalSample(self.design, signals, None if self.codes is None else self.codes[:, mask])


def _sample_block(rows: Array, convert_rows: Callable[[Array], Array], block: Block) -> list[Array]:
    start, stop = np.searchsorted(rows, [block.start, block.start + block.n_owned])
    return [convert_rows(block.data[rows[start:stop] - block.start])]


def _project_rows(mean: Array, weights: Array, rows: Array) -> Array:
    return project_rows(mean, weights, rows).T.astype(np.float32)


def _gather_pairs(design: SamplingDesign, lag: int, chunks: list[Array]) -> list[Array]:
    """Return the sampled values in the earlier and in the later frame of each pair."""
    values, rows = np.concatenate(chunks, axis=1), np.union1d(design.rows, design.rows + lag)
    return [np.take(values, np.searchsorted(rows, design.rows + offset), axis=1) for offset in (0, lag)]


def _build_feature_signals(design: SamplingDesign, lag: int, counts: Array, chunks: list[Array]) -> SignalSample:
    (early, late), n_signals = _gather_pairs(design, lag, chunks), counts.sum()
    early, late = design.compute_contrasts(early[:n_signals]), design.compute_contrasts(late[n_signals:])
    return SignalSample(design, Signals.from_contrasts(early, late, np.ones(n_signals, bool), counts), None)


def _build_state_signals(
    design: SamplingDesign, lag: int, bases: SiteBases, counts: Array, chunks: list[Array]
) -> SignalSample:
    """Build each site's slow functions and a state-change indicator: rates can be coupled where populations are not."""
    codes = np.stack(_gather_pairs(design, lag, chunks))
    assigned = (codes[0] >= 0) & (codes[1] >= 0)
    changed = (codes[0] != codes[1]) & assigned
    changed = changed - changed.sum(axis=1, keepdims=True) / np.maximum(assigned.sum(axis=1, keepdims=True), 1)
    sites, functions = np.repeat(np.arange(len(counts)), counts + 1), expand_ranges(0 * counts, counts + 1)
    is_slow = functions < counts[sites]
    contrasts = []
    for weights, states in zip((bases.before, bases.after), codes, strict=True):
        values = weights[bases.offsets[sites, None] + np.maximum(states[sites], 0), (functions * is_slow)[:, None]]
        values[~is_slow] = changed
        contrasts.append(design.compute_contrasts(values * assigned[sites]))
    signals = Signals.from_contrasts(contrasts[0], contrasts[1], is_slow, counts + 1)
    return SignalSample(design, signals, np.where(assigned, codes, -1).astype(np.int16))


def sample_signals(
    ens: Ensemble, lag: int, sites: Array, bases: SiteBases, counts: Array, alphabets: Sequence[Alphabet] | None
) -> SignalSample:
    """Sample the signals of the sites with the indices `sites`, given their `bases` and `counts` of slow functions."""
    n_signals = counts + (alphabets is not None)
    size = int(np.clip(SAMPLE_BYTES // (8 * n_signals.sum()), MIN_SAMPLE_PAIRS, MAX_SAMPLE_PAIRS))
    design = create_sampling_design(ens.lengths, None if ens.starts is None else np.asarray(ens.starts), lag, size)
    rows, columns = np.union1d(design.rows, design.rows + lag), list(ens.site_columns.values())
    bands = split_into_bands(n_signals, max(1, _MAX_BAND_VALUES // len(design.rows)))
    n_concurrent_passes, reductions = count_concurrent_passes(len(bands)), []
    for band in bands:
        band_bases = bases.select_sites(band)
        if alphabets is None:
            mask = np.arange(band_bases.values.shape[1]) < counts[band, None]
            weights = [band_bases.build_block_diagonal(side, mask) for side in (band_bases.before, band_bases.after)]
            convert_rows = partial(_project_rows, band_bases.mean, sparse.hstack(weights))
            finalize = partial(_build_feature_signals, design, lag, counts[band])
        else:
            convert_rows = partial(encode_states, [alphabets[site] for site in sites[band]])
            finalize = partial(_build_state_signals, design, lag, band_bases, counts[band])
        band_ens = ens.select_columns(np.concatenate([columns[site] for site in sites[band]]))
        value_bytes = 8 * len(rows) * int(n_signals[band].sum())
        requirements = PassRequirements(frame_bytes=4 * band_ens.n_columns, value_bytes=value_bytes)
        statistic = Statistic("the noise floor", partial(_sample_block, rows, convert_rows), list.__add__, requirements)
        reductions.append(plan_reduction(band_ens, statistic, finalize, n_concurrent_passes=n_concurrent_passes))
    samples = run_reductions(reductions, "the noise floor", processes=ens.frames.cost.holds_gil)
    codes = None if alphabets is None else np.concatenate([sample.codes for sample in samples], axis=1)
    return SignalSample(design, concatenate_signals([sample.signals for sample in samples]), codes)


def _compute_joint_indicators(design: SamplingDesign, codes: Array) -> list[Array]:
    """Compute the indicators of the most frequent joint states of several sites, in the earlier and the later frame."""
    joint_codes = np.zeros(codes.shape[::2], np.int64)
    for states in codes.swapaxes(0, 1):
        joint_codes = np.unique(joint_codes << 16 | states + 1, return_inverse=True)[1].reshape(joint_codes.shape)
    assigned = (codes[0] >= 0).all(axis=0)
    frequent_codes = np.argsort(-np.bincount(joint_codes[0], assigned), kind="stable")[:_MAX_SUBSYSTEM_TERMS, None]
    return [design.compute_contrasts((side == frequent_codes) & assigned) for side in joint_codes]


def _estimate_principal_axes(signals: Array) -> Array:
    """Approximate the leading principal axes by subspace iteration, in time linear in the number of signals."""
    axes = np.random.default_rng(0).standard_normal((len(signals), _MAX_SUBSYSTEM_TERMS), np.float32)
    for _ in range(3):
        axes = np.linalg.qr(signals @ (signals.T @ axes))[0]
    return axes


def _compute_group_signals(sample: SignalSample, sites: Array, offsets: Array) -> Signals:
    signals = sample.signals
    rows = expand_ranges(offsets[sites], signals.counts[sites])
    rows = rows[signals.is_slow[rows]]
    early, late = signals.early[rows], signals.late[rows]
    if len(sites) == 1:
        statistics = signals.autocorrelations[rows], signals.persistence[rows], signals.is_slow[rows]
        return Signals(early, late, *statistics, np.array([len(rows)]))
    if sample.codes is not None:
        indicators = _compute_joint_indicators(sample.design, sample.codes[:, sites])
        early, late = np.vstack([early, indicators[0]]), np.vstack([late, indicators[1]])
    if len(early) > 2 * _MAX_SUBSYSTEM_TERMS:
        early, late = (_estimate_principal_axes(side).T @ side for side in (early, late))
    early, late, n = early.astype(float), late.astype(float), early.shape[1]
    bases = compute_feature_bases(early @ early.T / n, early @ late.T / n, late @ late.T / n, early[:, 0], None)
    counts = np.clip(count_slow_functions(bases.values, bases.ranks, np.array([n]))[0], 1, _MAX_SUBSYSTEM_SIGNALS)
    early, late = bases.before[:, : counts[0]].T @ early, bases.after[:, : counts[0]].T @ late
    return Signals.from_contrasts(early, late, np.ones(len(early), bool), counts)


def compute_subsystem_signals(sample: SignalSample, groups: Sequence[Array]) -> Signals:
    """Compute the slow signals of each group of site indices, from all its components and its joint states."""
    offsets = compute_offsets(sample.signals.counts)
    return concatenate_signals([_compute_group_signals(sample, sites, offsets) for sites in groups])
