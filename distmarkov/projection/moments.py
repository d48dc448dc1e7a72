"""Centred second moments of time-lagged pairs of frames: the statistic from which all covariances are computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from distmarkov.arrays import Array, expand_ranges
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.passes import Statistic, merge_elementwise
from distmarkov.ensemble.frames import make_read_only
from distmarkov.projection.kernels import center_rows
from distmarkov.projection.products import BlockProducts, change_lag, compute_block_products, multiply_transposed

_CANCELLATION_THRESHOLD = 1e-4  # the smallest accepted ratio of a sum of squares to the magnitude of its terms


@dataclass(frozen=True, eq=False)
class Moments:
    """Hold the means and centred product sums of `n_pairs` pairs (x, y) = (frame t, frame t + lag).

    x and y are each centred on the mean of their time window. With a `split`, each matrix holds only its submatrix
    ``[:split, split:]``, so `mt0` is needed too. Otherwise `mt0` is None, since it is the transpose of `m0t`.
    """

    n_pairs: int
    mean0: Array
    meant: Array
    m00: Array
    m0t: Array
    mtt: Array
    mt0: Array | None = None
    split: int | None = None


def _add_outer_products(total: Array, a: Array, b: Array, weights: Array, split: int | None) -> Array:
    """Return `total` plus the weighted outer products of the rows of `a` and `b`."""
    result = multiply_transposed(a * weights[:, None], b, split)
    result += total
    return result


def merge_moments(a: Moments, b: Moments) -> Moments:
    """Merge the moments of two sets of pairs, by the update of Chan, Golub and LeVeque."""
    if not (a.n_pairs and b.n_pairs):
        return a if a.n_pairs else b
    n_pairs, delta0, deltat = a.n_pairs + b.n_pairs, b.mean0 - a.mean0, b.meant - a.meant

    def merge_matrices(first: Array, second: Array, left_delta: Array, right_delta: Array) -> Array:
        total = np.multiply.outer(left_delta[: a.split] * (a.n_pairs * b.n_pairs / n_pairs), right_delta[a.split :])
        total += first
        total += second
        return total

    mean0, meant = a.mean0 + delta0 * (b.n_pairs / n_pairs), a.meant + deltat * (b.n_pairs / n_pairs)
    m00, mtt = merge_matrices(a.m00, b.m00, delta0, delta0), merge_matrices(a.mtt, b.mtt, deltat, deltat)
    m0t = merge_matrices(a.m0t, b.m0t, delta0, deltat)
    mt0 = None if a.mt0 is None or b.mt0 is None else merge_matrices(a.mt0, b.mt0, deltat, delta0)
    return Moments(n_pairs, mean0, meant, m00, m0t, mtt, mt0, a.split)


def _approximate_mean(rows: Array) -> Array:
    """Return the mean of a subsample. It is computed relative to the first row, so is exact for a constant column."""
    origin = rows[0].astype(np.float64) if len(rows) else np.zeros(rows.shape[1])
    offsets = rows[:: max(1, len(rows) // 32)] - origin
    return np.asarray(origin + offsets.sum(axis=0) / max(1, len(offsets)))


def _center_window(rows: Array) -> tuple[Array, Array]:
    """Return `rows` minus their mean in float64, and that mean."""
    center = _approximate_mean(rows)
    centered = center_rows(make_read_only(rows), center)
    shift = np.ones(len(rows)) @ centered / max(1, len(rows))
    centered -= shift
    return centered, center + shift


def _compute_direct_moments(block: Block, lag: int, split: int | None) -> Moments:
    """Compute the moments at one lag from copies of the two time windows."""
    rows = block.compute_pair_rows(lag)
    (x, mean0), (y, meant) = _center_window(block.data[rows]), _center_window(block.data[rows + lag])
    m00, m0t, mtt = (multiply_transposed(a, b, split) for a, b in ((x, x), (x, y), (y, y)))
    mt0 = None if split is None else multiply_transposed(y, x, split)
    return Moments(len(rows), mean0, meant, m00, m0t, mtt, mt0, split)


def _derive_moments(
    block: Block, center: Array, products: BlockProducts, lag: int, split: int | None
) -> Moments | None:
    """Compute the moments at one lag from the `products` of the owned rows, or return None on cancellation.

    Both windows equal the owned rows except at the ends of the trajectories. So at any lag each is the Gram matrix
    with a few rows removed or added, and subtracting the mean is one more such rank-one update.
    """
    data, omitted_rows = block.data, products.omitted_rows
    n_paired = min(block.n_owned, len(data) - lag)  # rows that have a lagged row in the block, in any trajectory
    starts, stops = block.compute_pair_ranges(lag)
    stops = np.minimum(stops, n_paired)
    crossing_rows = expand_ranges(stops, np.minimum(np.append(starts[1:], n_paired), n_paired) - stops)
    n_pairs = n_paired - len(crossing_rows)

    def stack_corrections(removed: list[Array], added: Array) -> tuple[Array, Array]:
        """Return the centred correction rows and their weights. The last row is reserved for the mean."""
        rows = np.concatenate([*removed, added, center[None]])
        rows -= center
        return rows, np.repeat([-1.0, 1.0, -n_pairs], [len(rows) - len(added) - 1, len(added), 1])

    def correct_window(removed: list[Array], added: Array) -> tuple[Array, Array, bool]:
        """Return the mean of a window relative to `center`, its centred Gram matrix, and whether a variance cancels."""
        rows, weights = stack_corrections(removed, added)
        rows[-1] = (products.sums + weights @ rows) / n_pairs
        squares = rows * rows
        # If a column varies only outside the window, its corrected variance is pure rounding error.
        threshold = _CANCELLATION_THRESHOLD * (products.squares + np.abs(weights) @ squares)
        cancels = bool((products.squares + weights @ squares < threshold).any())
        return rows[-1].copy(), _add_outer_products(products.gram, rows, rows, weights, split), cancels

    x_crossing, y_crossing = data[crossing_rows], data[crossing_rows + lag]
    mean0, m00, x_cancels = correct_window([x_crossing, data[n_paired : block.n_owned]], data[:0])
    meant, mtt, y_cancels = correct_window([y_crossing, data[:lag]], data[block.n_owned : n_paired + lag])
    if x_cancels or y_cancels:
        return None
    x, weights = stack_corrections([x_crossing], data[omitted_rows])
    y, _ = stack_corrections([y_crossing], data[omitted_rows + lag])
    x[-1], y[-1] = mean0, meant
    m0t = _add_outer_products(products.forward, x, y, weights, split)
    mt0 = None if products.backward is None else _add_outer_products(products.backward, y, x, weights, split)
    return Moments(n_pairs, center + mean0, center + meant, m00, m0t, mtt, mt0, split)


def compute_block_moments(lags: Sequence[int], split: int | None, block: Block) -> list[Moments]:
    """Compute the moments of `block` at each lag, from one Gram matrix where most frames are paired."""
    center, products, centered, moments_by_lag = _approximate_mean(block.data), None, None, []
    for lag in lags:
        starts, stops = block.compute_pair_ranges(lag)
        moments = None
        if (stops - starts).sum() >= 0.75 * block.n_owned and 4 * lag <= block.n_owned:
            if products is None:
                products = compute_block_products(block, center, lag, split)
            else:
                centered = center_rows(block.data, center) if centered is None else centered
                products = change_lag(products, centered, block.n_owned, lag, split)
            moments = _derive_moments(block, center, products, lag, split)
        moments_by_lag.append(moments or _compute_direct_moments(block, lag, split))
    return moments_by_lag


def create_moments_statistic(lags: Sequence[int], n_columns: int, split: int | None = None) -> Statistic[list[Moments]]:
    """Create the statistic of the moments at all `lags`, of all columns or between the two sides of `split`."""
    n_elements = 3 * n_columns**2 if split is None else 4 * split * (n_columns - split)
    requirements = PassRequirements(
        overlap=max(lags),
        frame_bytes=24 * n_columns,
        value_bytes=8 * n_elements * len(lags),
        block_bytes=16 * 2**20,
        min_frames=min(8192, 16 * n_columns),  # amortises the passes over the matrices at the end of each block
        remedy="Use fewer features or fewer lags at once, or reduce each site to its slow components first.",
    )
    merge = partial(merge_elementwise, merge_moments)
    return Statistic("covariances", partial(compute_block_moments, lags, split), merge, requirements)
