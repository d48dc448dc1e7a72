"""The scan: a statistic of each block, accumulated on the driver, so that a later map knows each block's context."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np

from distmarkov.arrays import Array
from distmarkov.engine.blocks import Block
from distmarkov.engine.passes import Statistic, reduce_blocks
from distmarkov.ensemble.ensemble import Ensemble

_MAX_BLOCKS = 1024


@dataclass(frozen=True, eq=False)
class Scan[T]:
    """The values of a statistic on either side of each block boundary.

    Attributes
    ----------
    edges : ndarray of shape (n_blocks + 1,)
        The first row of each block, followed by the number of rows.
    prefixes, suffixes : list of length n_blocks + 1
        The merged values of the rows before ``edges[i]``, and of the rows from ``edges[i]`` on.
    """

    edges: Array
    prefixes: list[T]
    suffixes: list[T]


def _list_block_value[T](compute_block: Callable[[Block], T], block: Block) -> list[tuple[int, T]]:
    return [(block.start, compute_block(block))]


def scan_blocks[T](ens: Ensemble, statistic: Statistic[T], identity: T) -> Scan[T]:
    """Compute `statistic` for each block in one parallel pass, and accumulate the values in both directions.

    `identity` is the value of no rows. ``statistic.merge`` runs only on the driver. Blocks grow with `ens` as far as
    a task's memory allows, so that the driver holds about 1,024 values, plus one for each task.
    """
    total_bytes = ens.n_frames * (ens.frames.cost.frame_bytes + statistic.requirements.frame_bytes)
    n_blocks = min(_MAX_BLOCKS, 1 + total_bytes // statistic.requirements.block_bytes)
    requirements = replace(
        statistic.requirements,
        min_frames=max(statistic.requirements.min_frames, -(-ens.n_frames // _MAX_BLOCKS)),
        value_bytes=statistic.requirements.value_bytes * n_blocks,
    )
    compute_block = partial(_list_block_value, statistic.compute_block)
    items = reduce_blocks(ens, Statistic(statistic.label, compute_block, list.__add__, requirements))
    starts, values = zip(*items, strict=True)
    prefixes = list(accumulate(values, statistic.merge, initial=identity))
    suffixes = list(accumulate(reversed(values), lambda right, left: statistic.merge(left, right), initial=identity))
    return Scan(np.array([*starts, ens.n_frames]), prefixes, suffixes[::-1])
