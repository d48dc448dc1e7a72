"""Passes over frames: reducing a statistic, and gathering selected rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np

from distmarkov.arrays import Array
from distmarkov.engine.blocks import NO_ALIGNED, Block, PassRequirements, Span, compute_read_cost, plan_spans
from distmarkov.engine.graph import Reduction, run_reductions
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.errors import DistmarkovError


@dataclass(frozen=True)
class Statistic[T]:
    """Define a quantity that is computed block by block and merged.

    Attributes
    ----------
    label : str
        The name of the pass in progress bars and messages.
    compute_block : callable
        Returns the value of one `Block`. For a block without pairs it returns the identity of `merge`.
    merge : callable
        Combines the values of two adjacent ranges of blocks. It is associative and mutates neither operand.
    requirements : PassRequirements
        The overlap and memory that `compute_block` needs.
    """

    label: str
    compute_block: Callable[[Block], T]
    merge: Callable[[T, T], T]
    requirements: PassRequirements = field(default_factory=PassRequirements)


def _reduce_span[T](statistic: Statistic[T], span: Span) -> T:
    return reduce(statistic.merge, map(statistic.compute_block, span.read_blocks()))


def plan_reduction[T](
    ens: Ensemble,
    statistic: Statistic[T],
    finalize: Callable[[T], object] | None = None,
    *,
    n_concurrent_passes: int = 1,
    aligned: Mapping[str, Ensemble] = NO_ALIGNED,
) -> Reduction[T]:
    """Plan one pass as a reduction, which `run_reductions` runs with ``n_concurrent_passes - 1`` similar ones."""
    if not ens.n_frames:
        raise DistmarkovError(f"There are no frames for {statistic.label}; expected at least one.")
    spans = plan_spans(
        ens, statistic.requirements, statistic.label, n_concurrent_passes=n_concurrent_passes, aligned=aligned
    )
    return Reduction([partial(_reduce_span, statistic, span) for span in spans], statistic.merge, finalize)


def reduce_blocks[T](ens: Ensemble, statistic: Statistic[T], aligned: Mapping[str, Ensemble] = NO_ALIGNED) -> T:
    """Compute a statistic over all frames in one parallel pass.

    Parameters
    ----------
    ens : Ensemble
        The frames, which each block provides as ``block.data``.
    statistic : Statistic
        The function of a block, and the merge of its values.
    aligned : mapping of str to Ensemble, optional
        Ensembles with the trajectory lengths of `ens`. Each block provides their rows as ``block.aligned[name]``.

    Returns
    -------
    object
        The merged value of all blocks.

    Raises
    ------
    DistmarkovError
        If `ens` has no frames, or an aligned ensemble has other trajectory lengths.
    TooLargeError
        If a task does not fit in a worker's memory.
    """
    reduction = plan_reduction(ens, statistic, aligned=aligned)
    value: T = run_reductions([reduction], statistic.label, processes=compute_read_cost(ens, aligned).holds_gil)[0]
    return value


def merge_elementwise[T](merge: Callable[[T, T], T], left: list[T], right: list[T]) -> list[T]:
    """Merge two lists element by element, so that one pass serves several lags or subsystems."""
    return [merge(a, b) for a, b in zip(left, right, strict=True)]


def _select_block_rows(rows: Array, block: Block) -> list[Array]:
    start, stop = np.searchsorted(rows, [block.start, block.start + block.n_owned])
    return [block.data[rows[start:stop] - block.start]]


def gather_rows(ens: Ensemble, rows: Array) -> Array:
    """Read the sorted `rows` of `ens` into an array of shape (len(rows), n_columns)."""
    requirements = PassRequirements(
        value_bytes=len(rows) * ens.n_columns * ens.frames.dtype.itemsize // 2,
        remedy="Reduce the features to a few components first, with fit_tica.",
    )
    statistic = Statistic("a sample", partial(_select_block_rows, rows), list.__add__, requirements)
    return np.concatenate(reduce_blocks(ens, statistic))


def sample_rows(n_frames: int, size: int, seed: int) -> Array:
    """Draw up to `size` sorted rows, one from each of `size` equal strata. They depend only on the arguments."""
    if size >= n_frames:
        return np.arange(n_frames)
    edges = np.linspace(0, n_frames, size + 1).astype(np.int64)
    rows: Array = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
    return rows
