"""The block statistic of transition counting: sorted lists of label pairs, with their counts in each fold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from distmarkov.arrays import Array
from distmarkov.engine.blocks import Block
from distmarkov.ensemble.frames import make_read_only
from distmarkov.markov.counting import kernels

_MAX_TABLE_SIZE = 2**23


@dataclass(frozen=True, eq=False)
class SparseCounts:
    """Hold the non-zero count of each key in each fold, in parallel arrays sorted by key and then fold."""

    keys: Array
    folds: Array
    counts: Array


def _allocate_entries(size: int) -> kernels.Entries:
    return np.empty(size, np.int64), np.empty(size, np.uint8), np.empty(size, np.int64)


def merge_sparse_counts(a: SparseCounts, b: SparseCounts) -> SparseCounts:
    """Return the sum of `a` and `b`."""
    out = _allocate_entries(len(a.keys) + len(b.keys))
    size = kernels.merge_sorted_entries((a.keys, a.folds, a.counts), (b.keys, b.folds, b.counts), out)
    return SparseCounts(*(column[:size] for column in out))


def _find_assigned_ranges(labels: Array, block: Block) -> tuple[Array, Array]:
    """Return the starts and stops of the maximal ranges of `block` that are within one trajectory and have no -1."""
    is_assigned = labels >= 0
    bounds = np.union1d(block.bounds, np.flatnonzero(is_assigned[1:] != is_assigned[:-1]) + 1)
    mask = is_assigned[bounds[:-1]]
    return bounds[:-1][mask], bounds[1:][mask]


def _count_pairs(codes: Array, n_codes: int, lag: int, starts: Array, stops: Array, offsets: Array) -> SparseCounts:
    """Count the pairs that begin in the sorted ranges, split at the fold `offsets`, in a dense table or by sorting."""
    ranges = np.empty((3, len(starts) + len(offsets)), np.int64)
    starts, stops, folds = ranges[:, : kernels.split_at_folds(starts, stops, offsets, ranges)]
    n_pairs, code_bits = int((stops - starts).sum()), max(1, (n_codes - 1).bit_length())
    if not n_pairs:
        return SparseCounts(*_allocate_entries(0))
    arguments = (codes, lag, starts, stops, folds - folds[0], code_bits)
    n_folds = int(folds[-1] - folds[0]) + 1
    if n_codes << code_bits <= min(_MAX_TABLE_SIZE, 16 * n_pairs):
        fold_bits, table = kernels.FOLD_BITS, np.zeros(n_codes << code_bits, np.int32)
        entries = np.empty(min(n_pairs, n_folds * n_codes**2), np.int64)
        entries = np.sort(entries[: kernels.count_in_table(*arguments, table, entries)])
        packed, counts = split_keys(entries)
    else:
        fold_bits = (n_folds - 1).bit_length()
        packed = np.empty(n_pairs, np.uint32 if 2 * code_bits + fold_bits <= 32 else np.int64)
        kernels.pack_pairs(*arguments, fold_bits, packed)
        packed.sort()
        counts = np.empty(n_pairs, np.int64)
        counts.resize(kernels.count_sorted_values(packed, counts), refcheck=False)
    keys, entry_folds, _ = _allocate_entries(len(counts))
    kernels.unpack_pairs(packed, code_bits, fold_bits, folds[0], keys, entry_folds)
    return SparseCounts(keys, entry_folds, counts)


def count_labels(labels: Array, block: Block, lags: Sequence[int], fold_offsets: Sequence[Array]) -> list[SparseCounts]:
    """Return the counts of `labels`, which has an entry per row of `block`, then those of the pairs at each lag."""
    codes, label_by_code = make_read_only(labels), None
    min_label, max_label = kernels.find_label_range(codes)
    n_codes = int(max_label) + 1
    if n_codes > max(2**21, len(labels)):  # encode sparse labels by rank, so that memory scales with visited states
        label_by_code = np.unique(labels[labels >= 0]).astype(np.int64)
        codes = make_read_only(np.where(labels >= 0, np.searchsorted(label_by_code, labels), -1).astype(labels.dtype))
        n_codes = len(label_by_code)
    starts, ends = _find_assigned_ranges(labels, block) if min_label < 0 else (block.bounds[:-1], block.bounds[1:])

    def compute_stops(lag: int) -> Array:
        return np.asarray(np.maximum(starts, np.minimum(ends - lag, block.n_owned)))

    pair_counts = [
        _count_pairs(codes, n_codes, lag, starts, compute_stops(lag), offsets - block.start)
        for lag, offsets in zip(lags, fold_offsets, strict=True)
    ]
    # Every frame begins a pair except the last `lag` of its range, so only those are read again.
    visits, first_pairs = np.zeros(n_codes, np.int64), pair_counts[0]
    kernels.count_visits(first_pairs.keys, first_pairs.counts, codes, compute_stops(lags[0]), compute_stops(0), visits)
    states = visited_codes = np.flatnonzero(visits > 0)
    if label_by_code is not None:
        states = label_by_code[visited_codes]
        for index, pairs in enumerate(pair_counts):
            sources, targets = label_by_code[np.array(split_keys(pairs.keys))]
            pair_counts[index] = replace(pairs, keys=(sources << kernels.LABEL_BITS) | targets)
    return [SparseCounts(states, np.zeros(len(states), np.uint8), visits[visited_codes]), *pair_counts]


def split_keys(keys: Array) -> tuple[Array, Array]:
    """Split pair keys into their first and second labels."""
    return keys >> kernels.LABEL_BITS, keys & (2**kernels.LABEL_BITS - 1)
