"""Ranking and scaling components by how slowly they decay, not by their amplitude at one lag."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.passes import Statistic, reduce_blocks
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.jit import compile_fastmath_kernel
from distmarkov.projection.linear import Projection, project_rows

_SIGNIFICANCE = 3  # standard errors by which an autocorrelation must exceed 0
_MAX_TAIL_FACTOR = 5


@compile_fastmath_kernel
def _add_pair_sums(values: Array, starts: Array, stops: Array, lag: int, sums: Array) -> None:
    """Add, for each column, the sums of 1, x, y, x^2, y^2 and xy over the pairs (x, y) that start in the ranges."""
    for index in range(len(starts)):
        sums[0] += stops[index] - starts[index]
        for row in range(starts[index], stops[index]):
            for column in range(values.shape[1]):
                x, y = values[row, column], values[row + lag, column]
                sums[1, column] += x
                sums[2, column] += y
                sums[3, column] += x * x
                sums[4, column] += y * y
                sums[5, column] += x * y


def _sum_block(mean: Array, components: Array, lags: Sequence[int], block: Block) -> Array:
    values, sums = project_rows(mean, components, block.data), np.zeros((len(lags), 6, components.shape[1]))
    for lag, lag_sums in zip(lags, sums, strict=True):
        _add_pair_sums(values, *block.compute_pair_ranges(lag), lag, lag_sums)
    return sums


def compute_integrated_times(projection: Projection, ens: Ensemble, lags: Sequence[int]) -> Array:
    """Return the integrated autocorrelation time of each component, in frames, from one pass at rising `lags`.

    It is a process's timescale times the fraction of the component's variance that the process carries, so a faint slow
    process outranks a strong fast one. The integral ends where the autocorrelation ends in noise.
    """
    requirements = PassRequirements(overlap=lags[-1], frame_bytes=8 * sum(projection.components.shape))
    sum_block = partial(_sum_block, projection.mean, projection.components, lags)
    sums = reduce_blocks(ens, Statistic("autocorrelations", sum_block, np.add, requirements)).swapaxes(0, 1)
    n_pairs, (x, y, xx, yy, xy) = sums[0], sums[1:] / sums[0]
    correlations = np.maximum(xy - x * y, 0) / np.sqrt(np.maximum((xx - x**2) * (yy - y**2), 1e-20))
    times, last, is_significant = (1 + correlations[0]) / 2, np.zeros_like(x[0]), np.ones(x.shape[1], bool)
    for row in range(1, len(lags)):
        is_significant &= correlations[row] > np.minimum(0.5, _SIGNIFICANCE * np.sqrt(2 * times / n_pairs[row]))
        times += is_significant * (lags[row] - lags[row - 1]) * np.sqrt(correlations[row] * correlations[row - 1])
        last = np.where(is_significant, correlations[row], last)
    # An exponential that has fallen to the fraction f has the fraction f of its integral left.
    return np.asarray(times / np.maximum(1 - last / np.maximum(correlations[0], 1e-9), 1 / _MAX_TAIL_FACTOR))


def select_by_decay[P: Projection](projection: P, times: Array, n_components: int) -> P:
    """Keep the components with the longest integrated `times`, scaled by the square root of those (a commute map)."""
    order = np.argsort(-times, kind="stable")
    selected = order[:n_components]
    arrays = {
        spec.name: getattr(projection, spec.name)[:, selected]
        for spec in fields(projection)
        if spec.metadata.get("dimensions") == ("column", "component")
    }
    scales = np.sqrt(times[selected] / times[selected[0]])
    return replace(projection, **arrays, spectrum=projection.spectrum[order], scales=scales)
