"""Tiles of features: the moments of one band of sites or of two, and the scores computed from them.

A *band* is a range of sites. A *diagonal tile* pairs a band with itself, and a *cross tile* pairs two bands.
The keys of the dictionaries in this module are stored in checkpoints.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, pairwise, starmap

import numpy as np

from distmarkov.arrays import Array, compute_offsets
from distmarkov.engine.blocks import Block
from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.passes import Statistic
from distmarkov.engine.tiles import NamedArrays, Tile
from distmarkov.imd.dependency import feature_scores
from distmarkov.imd.dependency.bases import SiteBases
from distmarkov.imd.dependency.feature_scores import BandBases, compute_feature_bases, score_pairs
from distmarkov.projection.linear import compute_column_scales
from distmarkov.projection.moments import Moments, create_moments_statistic, merge_moments

MAX_BAND_COLUMNS = 1536  # beyond this width the products dominate reading, and larger matrices only cost memory

_MATRICES_PER_TASK = 40  # a merge of four values of four matrices each, and as much again for frames
_MOMENT_KEYS = ("n", "mean0", "meant", "m00", "m0t", "mtt", "mt0", "split")  # in the order of the fields of Moments


def split_into_bands(widths: Array, max_width: int) -> list[Array]:
    """Split site indices into few ranges of similar total width, each up to about `max_width` or a single site."""
    offsets = compute_offsets(widths)
    n_bands = -(-int(offsets[-1]) // max_width)
    band_indices = (offsets[:-1] + offsets[1:]) * n_bands // (2 * offsets[-1])
    return np.split(np.arange(len(widths)), np.flatnonzero(np.diff(band_indices)) + 1)


def compute_band_width() -> int:
    """Halve `MAX_BAND_COLUMNS` until a tile fits in memory, so that workers of similar size can share a checkpoint."""
    n_columns, available_bytes = MAX_BAND_COLUMNS, get_capacity().task_bytes
    while n_columns > 1 and _MATRICES_PER_TASK * 8 * n_columns**2 > available_bytes:
        n_columns //= 2
    return n_columns


def _encode_moments(moments: Moments) -> NamedArrays:
    items = zip(_MOMENT_KEYS, vars(moments).values(), strict=True)
    return {key: np.asarray(value) for key, value in items if value is not None}


def _decode_moments(sums: NamedArrays) -> Moments:
    mean0, meant, m00, m0t, mtt = (sums[key] for key in _MOMENT_KEYS[1:6])
    split = int(sums["split"]) if "split" in sums else None
    return Moments(int(sums["n"]), mean0, meant, m00, m0t, mtt, sums.get("mt0"), split)


def _compute_block_sums(compute_moments: Callable[[Block], list[Moments]], block: Block) -> NamedArrays:
    return _encode_moments(compute_moments(block)[0])


def _merge_sums(first: NamedArrays, second: NamedArrays) -> NamedArrays:
    return _encode_moments(merge_moments(_decode_moments(first), _decode_moments(second)))


def _create_statistic(lag: int, n_columns: int, split: int | None = None) -> Statistic[NamedArrays]:
    moments = create_moments_statistic([lag], n_columns, split)
    requirements = replace(
        moments.requirements, remedy="Split the widest sites into narrower ones, or use a shorter lag."
    )
    return Statistic("dependency", partial(_compute_block_sums, moments.compute_block), _merge_sums, requirements)


def _finalize_diagonal_tile(widths: Array, score: str | None, rank: int | None, sums: NamedArrays) -> NamedArrays:
    m00, m0t, mtt, mean, n = sums["m00"], sums["m0t"], sums["mtt"], sums["mean0"], int(sums["n"])
    slices = starmap(slice, pairwise(compute_offsets(widths).tolist()))
    site_bases = [compute_feature_bases(m00[s, s] / n, m0t[s, s] / n, mtt[s, s] / n, mean[s], rank) for s in slices]
    bases = SiteBases.from_bases(site_bases)
    if score is None:
        return bases.to_arrays()
    thresholds = feature_scores.compute_variance_thresholds(bases, compute_column_scales(m00, mtt) / np.sqrt(n))
    return bases.to_arrays() | {
        "cuts": thresholds,
        "site_scores": (bases.values ** feature_scores.SCORE_EXPONENTS[score]).sum(axis=1),
        "n_pairs": np.full(len(widths), n),
        "joint": score_pairs([m00, m0t, m0t.T, mtt], n, (bases, thresholds), None, score),
    }


def _finalize_cross_tile(first: BandBases, second: BandBases, score: str, sums: NamedArrays) -> NamedArrays:
    moments = [sums["m00"], sums["m0t"], sums["mt0"], sums["mtt"]]
    return {"joint": score_pairs(moments, int(sums["n"]), first, second, score)}


def create_diagonal_tile(site_columns: Sequence[Array], lag: int, score: str | None, rank: int | None) -> Tile:
    """Create the tile that computes the bases of a band's sites and, if `score` is given, their scores."""
    widths, columns = np.array([len(site) for site in site_columns]), np.concatenate(site_columns)
    finalize = partial(_finalize_diagonal_tile, widths, score, rank)
    return Tile(columns, _create_statistic(lag, len(columns)), finalize, None, [widths.tolist(), score, rank])


def create_cross_tiles(tiles: Sequence[Tile], results: Sequence[NamedArrays], lag: int, score: str) -> Iterator[Tile]:
    """Create the tile of each pair of bands from the diagonal `tiles` and their `results`."""
    # The bases are built once, so that a task graph serializes each band's bases once.
    band_bases = [(SiteBases.from_arrays(result), result["cuts"]) for result in results]
    for (first, first_bases), (second, second_bases) in combinations(zip(tiles, band_bases, strict=True), 2):
        columns, split = np.concatenate([first.columns, second.columns], dtype=np.int32), len(first.columns)
        finalize = partial(_finalize_cross_tile, first_bases, second_bases, score)
        statistic = _create_statistic(lag, len(columns), split)
        yield Tile(columns, statistic, finalize, split, [first.finalize_key, second.finalize_key])
