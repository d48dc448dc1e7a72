"""Box grids (Ulam's method). Only visited boxes are enumerated."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.passes import Statistic, reduce_blocks
from distmarkov.engine.write import materialize_ensemble
from distmarkov.ensemble.ensemble import MAX_LABEL, Ensemble, require_columns, require_ensemble
from distmarkov.errors import DistmarkovError, TooLargeError, format_items, require_count
from distmarkov.results.base import Result, declare_dimensions
from distmarkov.storage.directory import Location

MAX_BOX_ELEMENTS = 10**8  # visited boxes times columns

_BIG_ENDIAN_UINT32 = np.dtype(">u4")


def _encode_boxes(boxes: Array, shape: Array) -> Array:
    """Return a key per box that sorts lexicographically: its flat index, or its bytes if that would overflow int64."""
    if math.prod(shape.tolist()) < 2**63:
        return np.asarray(boxes @ np.append(np.cumprod(shape[:0:-1])[::-1], 1))
    return np.ascontiguousarray(boxes, _BIG_ENDIAN_UINT32).view(f"V{4 * len(shape)}")[:, 0]


def _decode_boxes(keys: Array, shape: Array) -> Array:
    """Invert `_encode_boxes`."""
    if keys.dtype.kind == "V":
        return keys.view(_BIG_ENDIAN_UINT32).reshape(-1, len(shape)).astype(np.int32)
    return np.asarray(keys[:, None] // np.append(np.cumprod(shape[:0:-1])[::-1], 1) % shape, np.int32)


def _compute_box_keys(low: Array, high: Array, shape: Array, rows: Array) -> Array:
    """Return the key of the box of each row, after clipping the row to the range of the grid."""
    coordinates = (rows - low) / np.where(high > low, high - low, 1.0) * shape
    return _encode_boxes(np.clip(coordinates, 0, shape - 1, out=coordinates).astype(np.int64), shape)


def _assign_states(low: Array, high: Array, shape: Array, visited_keys: Array, rows: Array) -> Array:
    """Return the index of each row's box in the sorted `visited_keys`, or -1 if it is absent or out of range."""
    keys = _compute_box_keys(low, high, shape, rows)
    indices = np.minimum(np.searchsorted(visited_keys, keys), len(visited_keys) - 1)
    in_range = ((rows >= low) & (rows <= high)).all(axis=1)
    return np.where(in_range & (visited_keys[indices] == keys), indices, -1).astype(np.int32)


@dataclass(frozen=True, eq=False, repr=False)
class Grid(Result):
    """Discretize features by a regular grid of boxes over their range.

    Attributes
    ----------
    low, high : ndarray of shape (n_columns,)
        The minimum and the maximum of each column.
    shape : ndarray of shape (n_columns,)
        The number of boxes along each column.
    boxes : ndarray of shape (n_states, n_columns)
        The grid indices of the visited boxes, sorted lexicographically. State ``i`` is the frames in ``boxes[i]``.
    columns : list of str
        The names of the fitted features.
    """

    low: Array = field(metadata=declare_dimensions("column"))
    high: Array = field(metadata=declare_dimensions("column"))
    shape: Array = field(metadata=declare_dimensions("column"))
    boxes: Array = field(metadata=declare_dimensions("state", "column"))
    columns: list[str] = field(metadata=declare_dimensions("column"))

    @property
    def centers(self) -> Array:
        """Return the centre of each visited box.

        Returns
        -------
        ndarray of shape (n_states, n_columns)
            The centres, in the units of the features.
        """
        return np.asarray(self.low + (self.boxes + 0.5) * (self.high - self.low) / self.shape)

    def assign(self, ens: Ensemble, *, store: Location | None = None) -> Ensemble:
        """Assign each frame to the state of its box.

        Parameters
        ----------
        ens : Ensemble
            Features with the fitted `columns`.
        store : str or path-like, optional
            A directory or URL to write the states to. Without it, the states of in-memory frames are computed
            immediately, and those of stored frames on each use.

        Returns
        -------
        Ensemble
            The state of each frame, or -1 if the frame is in no box that the fitted data visited.

        Raises
        ------
        DistmarkovError
            If the columns of `ens` differ from `columns`.
        """
        assign_states = partial(_assign_states, self.low, self.high, self.shape, _encode_boxes(self.boxes, self.shape))
        states = require_columns(ens, self.columns, "grid").map(assign_states, ["state"], np.int32)
        return materialize_ensemble(states, store, "assigning states")

    def summary(self) -> Mapping[str, object]:
        """Summarize the grid for display.

        Returns
        -------
        mapping of str to object
            The shape of the grid and the number of visited boxes.
        """
        return {"boxes along each column": format_items(self.shape), "visited": f"{len(self.boxes):,}"}


def _compute_block_range(block: Block) -> Array:
    return np.array([block.data.min(axis=0), block.data.max(axis=0)], np.float64)


def _merge_ranges(first: Array, second: Array) -> Array:
    return np.array([np.minimum(first[0], second[0]), np.maximum(first[1], second[1])])


def _deduplicate_keys(keys: Array) -> Array:
    keys = np.sort(keys, kind="stable" if keys.dtype.kind == "V" else None)
    return np.asarray(keys[np.append(True, keys[1:] != keys[:-1])])


def _find_visited_keys(low: Array, high: Array, shape: Array, block: Block) -> Array:
    return _deduplicate_keys(_compute_box_keys(low, high, shape, block.data))


def _merge_visited_keys(n_columns: int, first: Array, second: Array) -> Array:
    keys = _deduplicate_keys(np.concatenate([first, second]))
    if len(keys) * n_columns > MAX_BOX_ELEMENTS:
        raise TooLargeError(
            f"The frames visit more than {MAX_BOX_ELEMENTS // n_columns:,} boxes, the limit for {n_columns:,} columns. "
            "Lower n_boxes, or reduce the features to a few components first."
        )
    return keys


def fit_grid(ens: Ensemble, n_boxes: int | Sequence[int]) -> Grid:
    """Fit a regular grid to the range of the features, and enumerate its visited boxes.

    Parameters
    ----------
    ens : Ensemble
        The features of any time series, usually with few columns.
    n_boxes : int or sequence of int
        The number of boxes along every column, or along each column. Their product is not limited.

    Returns
    -------
    Grid
        The grid, with one state per visited box.

    Raises
    ------
    DistmarkovError
        If `ens` holds states, or `n_boxes` is not one positive integer or one per column.
    TooLargeError
        If an entry of `n_boxes` exceeds 2^31 - 1, or the visited boxes times the columns exceed 10^8.

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> from distmarkov.clustering import fit_grid
    >>> ens = dm.from_arrays([np.array([0.0, 0.5, 9.5, 10.0, 4.2])])
    >>> grid = fit_grid(ens, 10)
    >>> grid.assign(ens)[0].tolist(), grid.centers.ravel().tolist()
    ([0, 0, 2, 2, 1], [0.5, 4.5, 9.5])
    """
    n_columns = require_ensemble(ens, "features").n_columns
    sizes = list(n_boxes) if isinstance(n_boxes, list | tuple | np.ndarray) else [n_boxes] * n_columns
    if len(sizes) != n_columns:
        raise DistmarkovError(f"n_boxes has {len(sizes)} entries; expected one for each of {n_columns} columns.")
    shape = np.array([require_count("n_boxes", size) for size in sizes])
    if shape.max() > MAX_LABEL:
        raise TooLargeError(f"n_boxes={shape.max()} exceeds the limit of {MAX_LABEL:,} per column. Lower it.")
    low, high = reduce_blocks(ens, Statistic("the range of a grid", _compute_block_range, _merge_ranges))
    # Large blocks amortise the merge of all visited boxes that follows each block.
    requirements = PassRequirements(frame_bytes=24 * n_columns + 16, block_bytes=2**27)
    compute_block, merge = partial(_find_visited_keys, low, high, shape), partial(_merge_visited_keys, n_columns)
    keys = reduce_blocks(ens, Statistic("visited boxes", compute_block, merge, requirements))
    return Grid(low, high, shape, _decode_boxes(keys, shape), list(ens.columns))
