"""Validation of input values: finite features that survive float32, states in range, and labels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import MAX_LABEL
from distmarkov.errors import DistmarkovError, format_value

# Below this offset float32 resolves four decimals, and smaller variation is treated as the noise of a constant.
_MIN_OFFSET = 1000.0
_MIN_SAMPLE_ROWS = 20
_MAX_SAMPLE_ROWS = 1000
_SAMPLE_VALUES = 2**18
_MAX_RELATIVE_ROUNDING = 0.1  # of a column's standard deviation, which adds 1% to its variance


def passes_fast_validation(rows: Array) -> bool:
    """Return whether `rows` pass a validity test without temporaries. Valid features above 1e19 also fail it."""
    if not rows.size:
        return True
    if rows.dtype.kind != "f":
        return bool(rows.min() >= -1 and (rows.dtype == np.int32 or rows.max() <= MAX_LABEL))
    with np.errstate(all="ignore"):
        values = rows.ravel("K") if rows.flags.forc else rows
        return bool(np.isfinite(values @ values if values.ndim == 1 else values.sum()))


def require_valid_rows(rows: Array, name: str, first_frame: int = 0, stride: int = 1) -> None:
    """Reject `rows` (frames, columns) that contain a non-finite feature or a state that is out of range."""
    if passes_fast_validation(rows):
        return
    is_features = rows.dtype.kind == "f"
    is_invalid = ~np.isfinite(rows) if is_features else (rows < -1) | (rows > MAX_LABEL)
    if is_invalid.any():
        row, column = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        location = f"frame {first_frame + row * stride}, column {column}"
        expected = "finite features" if is_features else f"states from 0 to {MAX_LABEL:,}, or -1 for unassigned"
        raise DistmarkovError(f"{name} has {rows[row, column]} at {location}; expected {expected}.")


def remove_mask(array: ArrayLike, name: str) -> Array:
    """Convert `array` to an ndarray with -1 for masked states. Reject masked features."""
    if not isinstance(array, np.ma.MaskedArray) or array.dtype.kind not in "fiub" or not np.any(array.mask):
        return np.asarray(array)
    if array.dtype.kind == "f":
        raise DistmarkovError(
            f"{name} has masked features; expected a value in every frame. Fill them in, or split the trajectory "
            "into separate arrays at the masked frames."
        )
    return np.where(array.mask, -1, np.asarray(array, np.int64))


def require_float32_precision(read_rows: Callable[[range], Array], shape: tuple[int, int], name: str) -> None:
    """Reject features whose offset is so large that float32 loses their variation, judging by a sample of rows."""
    n_frames, width = shape
    if n_frames < _MIN_SAMPLE_ROWS:
        return
    if not (columns := np.flatnonzero(np.abs(read_rows(range(1))[0]) >= _MIN_OFFSET)).size:
        return
    row_count = min(_MAX_SAMPLE_ROWS, max(_MIN_SAMPLE_ROWS, _SAMPLE_VALUES // width))
    sample = read_rows(range(0, n_frames, max(1, n_frames // row_count)))[:, columns].astype(np.float64)
    with np.errstate(all="ignore"):
        std, rounding_std = (sample - sample[0]).std(axis=0), (sample - sample.astype(np.float32)).std(axis=0)
        # A constant may vary in the last digits of float64.
        is_lossy = (rounding_std > _MAX_RELATIVE_ROUNDING * std) & (std > 1e-13 * np.abs(sample[0]))
    if is_lossy.any():
        index = is_lossy.argmax()
        raise DistmarkovError(
            f"{name} varies by {std[index]:.2g} around {sample[:, index].mean():.6g} in feature {columns[index]}, "
            "which the float32 of a store cannot resolve. Subtract that offset, the same from every trajectory."
        )


def require_labels(name: str, labels: Any, count: int, unit: str, *, allow_int: bool = False) -> list[Any]:
    """Return the `count` labels of the parameter `name`, one per `unit`, as strings. Default: the indices from 0."""
    labels = range(count) if labels is None else labels
    if isinstance(labels, str) or not hasattr(labels, "__len__") or len(labels) != count:
        actual = f"{len(labels):,} labels" if isinstance(labels, list | tuple | np.ndarray) else format_value(labels)
        raise DistmarkovError(f"{name} is {actual}; expected a list with one for each {unit}, {count:,} in all.")
    return [int(label) if allow_int and isinstance(label, int | np.integer) else str(label) for label in labels]
