"""The array type alias, and arithmetic on ranges of rows."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]


def compute_offsets(lengths: ArrayLike) -> Array:
    """Return the n + 1 boundaries of n consecutive ranges with the given `lengths`.

    >>> compute_offsets([2, 3]).tolist()
    [0, 2, 5]
    """
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def expand_ranges(starts: Array, lengths: Array) -> Array:
    """Return the row indices of the ranges given by `starts` and `lengths`, concatenated.

    >>> expand_ranges(np.array([10, 0]), np.array([2, 3])).tolist()
    [10, 11, 0, 1, 2]
    """
    edges = compute_offsets(lengths)
    rows: Array = np.arange(edges[-1]) + np.repeat(starts - edges[:-1], lengths)
    return rows


def find_range_index(edges: Array, rows: ArrayLike) -> Array:
    """Return the index of the range between `edges` that contains each row. Empty ranges are skipped.

    >>> find_range_index(np.array([0, 2, 2, 5]), [0, 1, 2, 4]).tolist()
    [0, 0, 2, 2]
    """
    return np.asarray(np.searchsorted(edges, rows, side="right") - 1)


def split_ranges(edges: Array, starts: Array, lengths: Array) -> tuple[Array, Array, Array, Array]:
    """Split ranges of rows at the boundaries `edges` of consecutive intervals.

    Returns four arrays with an entry per subrange: the index of its input range, the index of the interval that
    contains it, its offset in that interval, and its length.

    >>> [column.tolist() for column in split_ranges(np.array([0, 4, 9]), np.array([3]), np.array([4]))]
    [[0, 0], [0, 1], [3, 0], [1, 3]]
    """
    stops = starts + lengths
    first_intervals = find_range_index(edges, starts)
    subrange_counts = np.where(lengths > 0, np.searchsorted(edges, stops, side="left") - first_intervals, 0)
    range_indices = np.repeat(np.arange(len(starts)), subrange_counts)
    intervals = expand_ranges(first_intervals, subrange_counts)
    lower, upper = np.maximum(starts[range_indices], edges[intervals]), edges[intervals + 1]
    return range_indices, intervals, lower - edges[intervals], np.minimum(stops[range_indices], upper) - lower
