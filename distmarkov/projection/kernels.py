"""Compiled loops of the covariance pass and of the projections."""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.jit import compile_kernel


@compile_kernel
def _subtract_center(rows: Array, center: Array, out: Array) -> None:
    for t in range(len(rows)):
        for j in range(rows.shape[1]):
            out[t, j] = rows[t, j] - center[j]


def center_rows(rows: Array, center: Array) -> Array:
    """Return ``rows - center`` in float64."""
    out = np.empty(rows.shape)
    _subtract_center(rows, np.array(center, np.float64), out)
    return out


@compile_kernel
def interleave_frames(rows: Array, centers: Array, n_owned: int, lag: int, out: Array, totals: Array) -> None:
    """Write e + o, e - o, o and e' - e to the four rows of `out`, for each owned frame e in an even period of `lag`.

    o is the frame one lag later, or 0 if that is not owned; e' is the frame two lags later, or 0 if there is none.
    Frames with few columns are processed in batches, so that the loops vectorise. `centers`, which is subtracted from
    the frames, and `totals`, which receives their sums and twice their sums of squares, are tiled to the batch size.
    """
    width = rows.shape[1]
    frames, batch_size, row = rows.reshape(-1), len(centers) // width, 0
    plus, minus, odd, step, sums, squares = out[0], out[1], out[2], out[3], totals[0], totals[1]
    while row * width < len(plus):
        t = row + row // lag * lag
        has_odd, has_next = t + lag < n_owned, t + 2 * lag < len(rows)
        n_frames = min(batch_size, lag - row % lag) if t + 2 * lag + batch_size <= n_owned else 1
        first, offset = np.uint64(t * width), np.uint64(row * width)
        second, third = first + np.uint64(lag * width * has_odd), first + np.uint64(2 * lag * width * has_next)
        for j in range(np.uint64(n_frames * width)):
            e, o = frames[first + j] - centers[j], (frames[second + j] - centers[j]) * has_odd
            odd[offset + j] = o
            step[offset + j] = (frames[third + j] - centers[j]) * has_next - e
            plus[offset + j], minus[offset + j] = e + o, e - o
        for j in range(np.uint64(n_frames * width)):
            sums[j] += plus[offset + j]
            squares[j] += plus[offset + j] ** 2 + minus[offset + j] ** 2
        row += n_frames
