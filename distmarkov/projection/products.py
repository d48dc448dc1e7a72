"""The instantaneous and time-lagged products of a block's frames, in two thirds of the direct formula's operations.

Divide the frames into periods of one lag. For each frame e of an even period, o is the frame one lag later and e' the
frame two lags later. Then

    sum of x x^T  =  e e^T + o o^T   =  (P + M) / 2                     with P = (e + o)(e + o)^T
    sum of x y^T  =  e o^T + o e'^T  =  (P - M) / 2 + o (e' - e)^T      and M = (e - o)(e - o)^T

P and M are symmetric, so each costs half a matrix product, and all three sums run over half of the frames.
"""

from dataclasses import dataclass, replace

import numpy as np

from distmarkov.arrays import Array
from distmarkov.engine.blocks import Block
from distmarkov.projection.kernels import interleave_frames

_BATCH_ELEMENTS = 256


def multiply_transposed(a: Array, b: Array, split: int | None) -> Array:
    """Return ``a.T @ b``, or with a `split` its submatrix ``[:split, split:]``."""
    # NumPy detects when both operands are the same array, and then computes one triangle.
    a, b = a[:, :split], b[:, split:]
    # `@` holds the GIL if the result is small, however long the sum. `dot` releases it, but copies a column slice.
    return np.asarray(a.T @ b if split and a.shape[1] * b.shape[1] > 500 else np.dot(a.T, b))


@dataclass(frozen=True, eq=False)
class BlockProducts:
    """Hold sums over a block's owned frames x and the frames y one lag later, ignoring trajectory boundaries.

    Attributes
    ----------
    sums, squares : ndarray of shape (n_columns,)
        The sums of x and of its squares.
    gram, forward : ndarray
        The sums of x x^T and of x y^T.
    backward : ndarray or None
        The sum of y x^T, or None without a split.
    omitted_rows : ndarray of int
        The owned rows that have a y in the block but are missing from `forward` and `backward`; at most one lag.
    """

    sums: Array
    squares: Array
    gram: Array
    forward: Array
    backward: Array | None
    omitted_rows: Array


def compute_block_products(block: Block, center: Array, lag: int, split: int | None) -> BlockProducts:
    """Compute the products of the frames of `block` after subtracting `center`."""
    (n_cycles, remainder), width = divmod(block.n_owned, 2 * lag), len(center)
    batch_size = max(1, min(lag, _BATCH_ELEMENTS // width))
    out, totals = np.empty((4, n_cycles * lag + min(remainder, lag), width)), np.zeros((2, batch_size, width))
    centers = np.tile(center, batch_size)
    interleave_frames(block.data, centers, block.n_owned, lag, out.reshape(4, -1), totals.reshape(2, -1))
    (plus, minus, odd, step), (sums, squares) = out, totals.sum(axis=1)
    forward, gram = multiply_transposed(plus, plus, split), multiply_transposed(minus, minus, split)
    gram += forward
    gram *= 0.5
    forward -= gram  # (P - M) / 2, the symmetric term of both directions
    backward = None if split is None else multiply_transposed(step, odd, split) + forward
    forward += multiply_transposed(odd, step, split)
    last_rows = np.arange(block.n_owned - lag, min(block.n_owned, len(block.data) - lag))
    return BlockProducts(sums, squares / 2, gram, forward, backward, last_rows[last_rows // lag % 2 == 0])


def change_lag(products: BlockProducts, centered: Array, n_owned: int, lag: int, split: int | None) -> BlockProducts:
    """Recompute the time-lagged sums of `products` at another `lag`, from the `centered` frames of the block."""
    y = centered[lag : n_owned + lag]
    x = centered[: len(y)]
    backward = None if split is None else multiply_transposed(y, x, split)
    return replace(products, forward=multiply_transposed(x, y, split), backward=backward, omitted_rows=np.zeros(0, int))
