"""Tiles of states: the joint transition counts of every pair of sites, and the scores computed from them.

Pairs of sites with few states are counted as bit sets, 64 frames per word. Other pairs are counted individually, into
sparse counts whose size grows with the observed transitions. The keys of the dictionaries are stored in checkpoints.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np

from distmarkov.arrays import Array
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.passes import Statistic
from distmarkov.engine.tiles import NamedArrays, Tile
from distmarkov.ensemble.frames import make_read_only
from distmarkov.imd.dependency import state_scores
from distmarkov.imd.dependency.alphabets import Alphabet, encode_states
from distmarkov.imd.dependency.bases import MAX_SLOW_FUNCTIONS, SiteBases
from distmarkov.imd.dependency.feature_tiles import split_into_bands
from distmarkov.imd.dependency.kernels import count_common_bits, pack_states
from distmarkov.imd.dependency.state_scores import multiply_functions, score_counts, score_entries
from distmarkov.markov.counting.sparse_counts import SparseCounts, count_labels, merge_sparse_counts, split_keys

type Band = Sequence[Alphabet]

MAX_BITSET_STATES = 6  # the cost per 64 frames grows with the fourth power of the number of states
MAX_BAND_TRANSITIONS = 1024

_ENTRY_BYTES = 17
_CELL_BITS = 40  # a key is pair_index << _CELL_BITS | cell, where cell < MAX_SITE_STATES ** 4
_SINGLE_FOLD = [np.array([0, 2**62])]
_SPARSE_KEYS = ("keys", "folds", "counts")  # in the order of the fields of SparseCounts


def split_into_state_bands(alphabets: Band, n_frames: int) -> list[Array]:
    """Return each band's site indices. Its sites have equal state counts, or all exceed `MAX_BITSET_STATES`."""
    sizes = np.array([alphabet.size for alphabet in alphabets])
    max_entries = min(2**28, get_capacity().task_bytes // 8) // _ENTRY_BYTES
    entries_per_pair = min(n_frames, int(sizes.max()) ** 4)
    size_classes, bands = np.minimum(sizes, MAX_BITSET_STATES + 1), []
    for size in np.unique(size_classes).tolist():
        sites = np.flatnonzero(size_classes == size)
        max_sites = MAX_BAND_TRANSITIONS // max(2, size) ** 2
        if size > MAX_BITSET_STATES:  # a power of two, so that appending a few frames leaves the tiles unchanged
            max_sites = min(32, 2 ** int(math.log2(max(1, max_entries // entries_per_pair)) / 2))
        bands += [sites[band] for band in split_into_bands(np.ones_like(sites), max(1, max_sites))]
    return bands


def _count_columns(band: Band) -> int:
    return sum(len(alphabet.columns) for alphabet in band)


@dataclass(frozen=True, eq=False)
class _SitePairs:
    """Pair each site of `first` with each of `second`. On a diagonal tile, only the upper triangle is paired."""

    first: Band
    second: Band
    lag: int
    is_diagonal: bool

    @property
    def sites(self) -> Band:
        return self.first if self.is_diagonal else [*self.first, *self.second]

    @property
    def uses_bitsets(self) -> bool:
        return max(self.first[0].size, self.second[0].size) <= MAX_BITSET_STATES

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((i, j) for i in range(len(self.first)) for j in range(i if self.is_diagonal else 0, len(self.second)))


def _pack_transitions(band: Band, rows: Array, block: Block, lag: int) -> Array:
    """Pack whether each frame pair is each transition of each site into (n_sites * n_states^2, n_words) bits."""
    if _count_columns(band) == len(band):
        labels = np.column_stack([alphabet.labels[0] for alphabet in band])
    else:
        rows, labels = encode_states(band, rows).T, np.tile(np.arange(band[0].size)[:, None], len(band))
    n = max(0, min(block.n_owned, len(rows) - lag))
    rows = np.ascontiguousarray(rows, np.int32)
    early, late = rows[:n], rows[lag : lag + n]
    if rows.min() < 0:
        n_unassigned = np.cumsum(rows < 0, axis=0, dtype=np.int32)
        early = np.where(n_unassigned[lag : lag + n] > n_unassigned[:n], np.int32(-1), early)
    sources, targets = (pack_states(make_read_only(side), labels.astype(np.int32)) for side in (early, late))
    is_pair = np.zeros(64 * sources.shape[2], bool)
    is_pair[block.compute_pair_rows(lag)] = True
    sources &= np.packbits(is_pair, bitorder="little").view("<i8")
    return np.reshape(sources[:, :, None] & targets[:, None], (labels.size * len(labels), sources.shape[2]))


def _count_with_bitsets(pairs: _SitePairs, block: Block) -> NamedArrays:
    split = _count_columns(pairs.first)
    first = _pack_transitions(pairs.first, block.data[:, :split], block, pairs.lag)
    second = first if pairs.is_diagonal else _pack_transitions(pairs.second, block.data[:, split:], block, pairs.lag)
    return {"counts": count_common_bits(first, second, pairs.is_diagonal)}


def _merge_dense_sums(first: NamedArrays, second: NamedArrays) -> NamedArrays:
    return {"counts": first["counts"] + second["counts"]}


def _count_sparse_pairs(pairs: _SitePairs, block: Block) -> NamedArrays:
    codes = encode_states(pairs.sites, block.data)
    has_gaps, second_codes = codes.min() < 0, codes[-len(pairs.second) :]
    keys, counts = [], []
    for pair_index, (i, j) in enumerate(pairs):
        size = pairs.second[j].size
        joint_codes = codes[i] * np.int32(size) + second_codes[j]
        if has_gaps:
            joint_codes[(codes[i] < 0) | (second_codes[j] < 0)] = -1
        transitions = count_labels(joint_codes, block, [pairs.lag], _SINGLE_FOLD)[1]
        sources, targets = split_keys(transitions.keys)
        keys.append(pair_index << _CELL_BITS | sources * (pairs.first[i].size * size) + targets)
        counts.append(transitions.counts)
    folds = np.zeros(sum(map(len, keys)), np.uint8)
    return {"keys": np.concatenate(keys), "folds": folds, "counts": np.concatenate(counts)}


def _merge_sparse_sums(first: NamedArrays, second: NamedArrays) -> NamedArrays:
    total = merge_sparse_counts(*(SparseCounts(*(sums[key] for key in _SPARSE_KEYS)) for sums in (first, second)))
    return dict(zip(_SPARSE_KEYS, vars(total).values(), strict=True))


def _iterate_entries(pairs: _SitePairs, sums: NamedArrays) -> Iterator[tuple[int, int, Array, Array, Array]]:
    """Yield the indices of each pair of sites, with the rows, columns and values of its joint counts."""
    for pair_index, (i, j) in enumerate(pairs):
        entries = slice(*np.searchsorted(sums["keys"], [pair_index << _CELL_BITS, (pair_index + 1) << _CELL_BITS]))
        rows, columns = np.divmod(sums["keys"][entries] % 2**_CELL_BITS, pairs.first[i].size * pairs.second[j].size)
        yield i, j, rows, columns, sums["counts"][entries]


def _extract_site_counts(pairs: _SitePairs, sums: NamedArrays) -> Iterator[Array]:
    """Yield the count matrix of each site of a diagonal tile, from its joint counts with itself."""
    if pairs.uses_bitsets:
        yield from np.diag(sums["counts"]).reshape(-1, pairs.first[0].size, pairs.first[0].size)
        return
    for i, j, rows, columns, values in _iterate_entries(pairs, sums):
        if i == j:
            size = pairs.first[i].size
            counts = np.zeros((size, size), np.int64)
            counts[rows // size, columns // size] = values
            yield counts


def _score_pairs(
    pairs: _SitePairs, score: str, functions: tuple[Array, Array] | None, sums: NamedArrays
) -> NamedArrays:
    """Compute R(AB) of every pair. With a rank, `functions` holds each band's concatenated leading functions."""
    scores = np.zeros((len(pairs.first), len(pairs.second)))
    if pairs.uses_bitsets:
        (n_a, n_b), a, b = scores.shape, pairs.first[0].size, pairs.second[0].size
        counts = sums["counts"].reshape(n_a, a, a, n_b, b, b).transpose(0, 3, 1, 4, 2, 5)
        i, j = np.triu_indices(n_a, 1) if pairs.is_diagonal else np.indices(scores.shape).reshape(2, -1)
        if len(i):
            products = functions and multiply_functions(
                functions[0].reshape(2, n_a, a, -1)[:, i], functions[1].reshape(2, n_b, b, -1)[:, j]
            )
            scores[i, j] = score_counts(counts[i, j].reshape(-1, a * b, a * b).astype(float), score, products)
        return {"joint": scores}
    by_site = functions and [
        np.split(band_functions, np.cumsum([site.size for site in band]), axis=1)
        for band_functions, band in zip(functions, (pairs.first, pairs.second), strict=True)
    ]
    for first, second, rows, columns, values in _iterate_entries(pairs, sums):
        if first != second or not pairs.is_diagonal:
            products = multiply_functions(by_site[0][first], by_site[1][second]) if by_site else None
            scores[first, second] = score_entries(rows, columns, values, score, products)
    return {"joint": scores}


def _finalize_diagonal_tile(pairs: _SitePairs, score: str, rank: int | None, sums: NamedArrays) -> NamedArrays:
    bases, functions, site_scores, n_pairs = [], [], [], []
    for counts in _extract_site_counts(pairs, sums):
        bases.append(state_scores.compute_state_bases(counts))
        functions += [state_scores.compute_leading_functions(counts, score, rank)] if rank else []
        site_scores.append(score_counts(counts, score, list(functions[-1]) if rank else None))
        n_pairs.append(counts.sum())
    result = SiteBases.from_bases(bases, MAX_SLOW_FUNCTIONS).to_arrays()
    result |= {"site_scores": np.array(site_scores), "n_pairs": np.array(n_pairs)}
    if rank:
        result["limits"] = np.concatenate(functions, axis=1)
    return result | _score_pairs(pairs, score, (result["limits"],) * 2 if rank else None, sums)


def _create_tile(pairs: _SitePairs, finalize: partial[NamedArrays], n_frames: int, finalize_key: object) -> Tile:
    columns = np.concatenate([site.columns for site in pairs.sites])
    n_cells = np.outer([site.size for site in pairs.first], [site.size for site in pairs.second]) ** 2
    create_requirements = partial(PassRequirements, pairs.lag, remedy="Use fewer states per site, or a shorter lag.")
    if pairs.uses_bitsets:
        requirements = create_requirements(16 * len(columns) + 24, 8 * int(n_cells.sum()), min_frames=2**14)
        statistic = Statistic("dependency", partial(_count_with_bitsets, pairs), _merge_dense_sums, requirements)
    else:
        value_bytes = _ENTRY_BYTES * int(np.minimum(n_cells, n_frames).sum())
        requirements = create_requirements(16 * len(columns) + 48, value_bytes, block_bytes=2**27)
        statistic = Statistic("dependency", partial(_count_sparse_pairs, pairs), _merge_sparse_sums, requirements)
    site_labels = [[labels.tolist() for labels in site.labels] for site in pairs.sites]
    return Tile(columns, statistic, finalize, [len(pairs.first), site_labels], finalize_key)


def create_diagonal_tile(band: Band, lag: int, score: str, rank: int | None, n_frames: int) -> Tile:
    """Create the tile that computes the bases and scores of the sites of `band`, and the scores of their pairs."""
    pairs = _SitePairs(band, band, lag, is_diagonal=True)
    return _create_tile(pairs, partial(_finalize_diagonal_tile, pairs, score, rank), n_frames, [score, rank])


def create_cross_tiles(
    bands: Sequence[Band], results: Sequence[NamedArrays], lag: int, score: str, rank: int | None, n_frames: int
) -> Iterator[Tile]:
    """Create the tile of each pair of `bands` from the `results` of their diagonal tiles."""
    for (first, first_result), (second, second_result) in combinations(zip(bands, results, strict=True), 2):
        pairs = _SitePairs(first, second, lag, is_diagonal=False)
        functions = (first_result["limits"], second_result["limits"]) if rank else None
        yield _create_tile(pairs, partial(_score_pairs, pairs, score, functions), n_frames, [score, rank])
