"""The collective check: the product against one linear model of the slowest functions of all subsystems.

Let x and y hold the slowest eigenfunction of each subsystem in the two frames of a pair. If the subsystems are
independent, no combination v.x decays more slowly than the slowest element of x. Many weak couplings, each too small
to detect, make one that does. For each fold, v is the slowest direction of the other folds, and its decay is the
regression of v.y on v.x in that fold. Unlike a symmetrised estimate, the regression is not biased by a common drift.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import stdtrit

from distmarkov.arrays import Array, find_range_index
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.passes import Statistic
from distmarkov.ensemble.time import convert_to_timescales, format_time, get_frame_duration
from distmarkov.errors import format_items
from distmarkov.imd.product.fit import IMD
from distmarkov.imd.product.subsystems import expand_pool_values
from distmarkov.markov.analysis.labels import locate_labels

type FoldMoments = Mapping[int, Array]  # the sums of x x^T and of x y^T in each fold, with shape (2, n, n)

MAX_COLLECTIVE_SUBSYSTEMS = 256
MIN_TIMESCALE_RATIO = 1.15

_MULTIPLICATION_BUDGET = 2**35  # for the moments: 2^18 frame pairs of 256 subsystems
_SIGNIFICANCE_LEVEL = 0.005
_MIN_FOLDS = 3
_RANK_TOLERANCE = 1e-8
_EXPLAINED_WEIGHT = 0.9


@dataclass(frozen=True)
class CollectiveCheck:
    """Hold both timescales in frames, the outcome, and the subsystems of the collective process by falling weight."""

    timescale: float
    product_timescale: float
    is_slower: bool
    subsystems: list[int]

    def format_verdict(self, imd: IMD) -> str:
        """Format a message that states the outcome, with the timescales in the time unit of `imd`."""
        collective, product = (
            format_time(frames * get_frame_duration(imd.dt), imd.time_unit)
            for frames in (self.timescale, self.product_timescale)
        )
        if not self.is_slower:
            return f"No collective process is measurably slower than the product: {collective} against {product}."
        return (
            f"On held-out data, a collective process of subsystems {format_items(self.subsystems)} has a timescale of "
            f"{collective}, but the slowest of their product is {product}, so they are coupled"
            f"{', or pooled but not identical' * (len(imd.pools) < len(imd.models))}."
        )


def select_collective_subsystems(imd: IMD, n_folds: int) -> list[int]:
    """Return the indices of the slowest subsystems, or an empty list if the check does not apply."""
    dynamic = [index for index, size in enumerate(imd.shape) if size > 1]
    if len(dynamic) < 2 or n_folds < _MIN_FOLDS or len({model.lag for model in imd.models}) > 1:
        return []
    moduli = expand_pool_values(imd.pools, (abs(imd.models[pool[0]].eigenvalues(2)[-1]) for pool in imd.pools))
    return sorted(dynamic, key=lambda index: -moduli[index])[:MAX_COLLECTIVE_SUBSYSTEMS]


def _compute_block_moments(
    functions: Sequence[tuple[int, Array, Array]], lag: int, stride: int, fold_offsets: Array, block: Block
) -> FoldMoments:
    """Sum the moments of every `stride`-th pair. A subsystem is 0 in a pair that spans a -1 or leaves its model."""
    rows = block.compute_pair_rows(lag)
    rows = rows[(rows + block.start) % stride == 0]
    pairs = np.empty((2, len(functions), len(rows)))
    for index, (column, states, values) in enumerate(functions):
        labels = np.ascontiguousarray(block.data[:, column])
        (early, has_early), (late, has_late) = (locate_labels(states, labels[rows + offset]) for offset in (0, lag))
        is_valid = has_early & has_late
        if labels.min() < 0:
            n_unassigned = np.cumsum(labels < 0)
            is_valid &= n_unassigned[rows] == n_unassigned[rows + lag]
        pairs[0, index], pairs[1, index] = values[early] * is_valid, values[late] * is_valid
    folds, starts = np.unique(find_range_index(fold_offsets, rows + block.start), return_index=True)
    fold_pairs = np.split(pairs, starts, axis=2)[1:]
    return {fold: sides[0] @ sides.mT for fold, sides in zip(folds.tolist(), fold_pairs, strict=True)}


def _merge_moments(first: FoldMoments, second: FoldMoments) -> FoldMoments:
    return {**first, **second, **{fold: first[fold] + second[fold] for fold in first.keys() & second.keys()}}


def create_collective_statistic(imd: IMD, subsystems: Sequence[int], fold_offsets: Array) -> Statistic[FoldMoments]:
    """Create the statistic that sums the moments of `subsystems` in each fold, from states with a column for each."""
    functions = [(i, imd.models[i].states, imd.models[i].eigenfunctions(1)[:, 0].real) for i in subsystems]
    stride = 1 + 2 * len(subsystems) ** 2 * int(fold_offsets[-1]) // _MULTIPLICATION_BUDGET
    requirements = PassRequirements(
        overlap=imd.lag,
        frame_bytes=16 * len(subsystems) // stride + 64,
        value_bytes=16 * len(subsystems) ** 2 * len(fold_offsets),
    )
    compute_block = partial(_compute_block_moments, functions, imd.lag, stride, fold_offsets)
    return Statistic("collective moments", compute_block, _merge_moments, requirements)


def _fit_slowest_direction(moments: Array) -> Array:
    """Return the direction of unit variance with the largest autocorrelation, given the (2, n, n) `moments`."""
    variances, axes = np.linalg.eigh(moments[0])
    is_retained = variances > _RANK_TOLERANCE * variances[-1]
    whitening = axes[:, is_retained] / np.sqrt(variances[is_retained])
    return np.asarray(whitening @ np.linalg.eigh(whitening.T @ (moments[1] + moments[1].T) @ whitening)[1][:, -1])


def _estimate_decay(sums: Array) -> tuple[float, Array]:
    """Return 1 - sum(x y) / sum(x x) of the (n_folds, 2) `sums`, and each fold's contribution to its relative error."""
    variances, losses = sums[:, 0], sums[:, 0] - sums[:, 1]
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(losses.sum() / variances.sum()), losses / losses.sum() - variances / variances.sum()


def run_collective_check(imd: IMD, subsystems: Sequence[int], fold_moments: FoldMoments) -> CollectiveCheck | None:
    """Compare the held-out collective timescale with the product's. Return None if the data cannot determine it."""
    moments = np.array([fold_moments[fold] for fold in sorted(fold_moments) if fold_moments[fold].any()])
    if (n_folds := len(moments)) < _MIN_FOLDS:
        return None
    total = moments.sum(axis=0)
    directions = np.array([_fit_slowest_direction(total - held_out) for held_out in moments])
    decay, residuals = _estimate_decay(np.einsum("fi,fsij,fj->fs", directions, moments, directions))
    # The test is paired: the slowest single function is evaluated on the same pairs, so their common noise cancels.
    slowest = np.argmax(total[1].diagonal() / np.maximum(total[0].diagonal(), np.finfo(float).tiny))
    single_decay, single_residuals = _estimate_decay(moments[:, :, slowest, slowest])
    eigenvalues = np.array([max(1 - decay, 0), abs(imd.models[subsystems[0]].eigenvalues(2)[1])])
    timescale, product_timescale = convert_to_timescales(eigenvalues, imd.lag).tolist()
    if not (decay > 0 and single_decay > 0 and np.isfinite(timescale + product_timescale)):
        return None
    error = np.sqrt(np.sum((residuals - single_residuals) ** 2) * n_folds / (n_folds - 1))
    is_significant = np.log(single_decay / decay) > stdtrit(n_folds - 1, 1 - _SIGNIFICANCE_LEVEL) * error
    weights = _fit_slowest_direction(total) ** 2 * total[0].diagonal()
    order = np.argsort(-weights, kind="stable")
    n_members = max(2, 1 + int(np.searchsorted(np.cumsum(weights[order]), _EXPLAINED_WEIGHT * weights.sum())))
    is_slower = bool(is_significant and timescale > MIN_TIMESCALE_RATIO * product_timescale)
    return CollectiveCheck(timescale, product_timescale, is_slower, [subsystems[i] for i in order[:n_members]])
