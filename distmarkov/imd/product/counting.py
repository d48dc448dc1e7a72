"""Transition counts of many columns of states, from one pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from distmarkov.arrays import Array
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.folds import compute_fold_offsets
from distmarkov.engine.passes import Statistic, merge_elementwise, reduce_blocks
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.frames import make_read_only
from distmarkov.imd.product.subsystems import Pools
from distmarkov.jit import compile_kernel
from distmarkov.markov.counting.counts import Counts, build_counts
from distmarkov.markov.counting.sparse_counts import SparseCounts, count_labels, merge_sparse_counts

type _PoolCounts = list[list[SparseCounts]]

_TILE_ROWS = 64

_merge_pool_counts = partial(merge_elementwise, merge_sparse_counts)


@compile_kernel
def _transpose_rows(rows: Array, columns: Array) -> None:
    """Write ``rows.T`` to `columns` in tiles that fit the CPU cache, several times faster than NumPy's copy."""
    for start in range(0, len(rows), _TILE_ROWS):
        tile = rows[start : start + _TILE_ROWS]
        for j in range(rows.shape[1]):
            output = columns[j, start : start + _TILE_ROWS]
            for t in range(len(tile)):
                output[t] = tile[t, j]


def _count_block(
    pools: Pools, pool_lags: Sequence[Sequence[int]], fold_offsets: Mapping[int, Array], block: Block
) -> _PoolCounts:
    columns, counts = np.empty(block.data.shape[::-1], np.int32), []
    _transpose_rows(make_read_only(block.data), columns)
    for pool, lags in zip(pools, pool_lags, strict=True):
        offsets = [fold_offsets[lag] for lag in lags]
        counts.append(reduce(_merge_pool_counts, (count_labels(columns[i], block, lags, offsets) for i in pool)))
    return counts


def _plan_pool_counts(
    states: Ensemble, pools: Pools, pool_lags: Sequence[Sequence[int]], unassigned: str
) -> tuple[Statistic[_PoolCounts], Callable[[_PoolCounts], list[list[Counts]]]]:
    """Return the statistic of `count_pools`, and the function that finalizes its value."""
    fold_offsets = {lag: compute_fold_offsets(states, lag) for lag in set().union(*pool_lags)}
    requirements = PassRequirements(
        overlap=max(fold_offsets),
        frame_bytes=4 * states.n_columns + 16 + 20 * len(fold_offsets),
        block_bytes=2**26,
        min_frames=2**15,  # each column costs a few calls and a merge in every block
        remedy="Use a shorter lag.",
    )
    count_block = partial(_count_block, pools, pool_lags, fold_offsets)
    statistic = Statistic("subsystem counts", count_block, partial(merge_elementwise, _merge_pool_counts), requirements)
    n_skipped = {lag: int((states.lengths <= lag).sum()) for lag in fold_offsets}

    def finalize_counts(pool_counts: _PoolCounts) -> list[list[Counts]]:
        return [
            [
                build_counts(
                    visits, transitions, len(fold_offsets[lag]) - 1, lag, states.dt, n_skipped[lag], unassigned
                )
                for lag, transitions in zip(lags, transitions_by_lag, strict=True)
            ]
            for lags, (visits, *transitions_by_lag) in zip(pool_lags, pool_counts, strict=True)
        ]

    return statistic, finalize_counts


def count_pools(
    states: Ensemble, pools: Pools, pool_lags: Sequence[Sequence[int]], unassigned: str = "milestone"
) -> list[list[Counts]]:
    """Sum the transition counts of each pool of columns, at each of that pool's lags.

    All columns share their folds, so a resample draws the same time intervals from each. No pair that spans a -1 is
    counted: `unassigned` only records the rule that the caller has applied to `states`.
    """
    statistic, finalize_counts = _plan_pool_counts(states, pools, pool_lags, unassigned)
    return finalize_counts(reduce_blocks(states, statistic))


def _compute_both[A, B](first: Statistic[A], second: Statistic[B], block: Block) -> tuple[A, B]:
    return first.compute_block(block), second.compute_block(block)


def _merge_both[A, B](first: Statistic[A], second: Statistic[B], a: tuple[A, B], b: tuple[A, B]) -> tuple[A, B]:
    return first.merge(a[0], b[0]), second.merge(a[1], b[1])


def count_pools_and_reduce[T](
    states: Ensemble, pools: Pools, pool_lags: Sequence[Sequence[int]], unassigned: str, other: Statistic[T]
) -> tuple[list[list[Counts]], T]:
    """Return `count_pools` and the value of `other` from one pass. The overlap of `other` must not exceed the lags."""
    counting, finalize_counts = _plan_pool_counts(states, pools, pool_lags, unassigned)
    requirements = replace(
        counting.requirements,
        frame_bytes=counting.requirements.frame_bytes + other.requirements.frame_bytes,
        value_bytes=counting.requirements.value_bytes + other.requirements.value_bytes,
    )
    compute_block, merge = partial(_compute_both, counting, other), partial(_merge_both, counting, other)
    pool_counts, value = reduce_blocks(states, Statistic("subsystem counts", compute_block, merge, requirements))
    return finalize_counts(pool_counts), value
