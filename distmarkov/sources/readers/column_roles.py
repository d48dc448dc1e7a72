"""The rules that tables and arrays share: column references, increasing columns and periodic columns."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Site
from distmarkov.errors import DistmarkovError, format_items
from distmarkov.sources.readers.column_names import is_time_name
from distmarkov.sources.readers.reader import ArrayOptions

# The row counts from which a constant step, or a strict increase by any steps, cannot be a feature's relaxation.
_MIN_CONSTANT_STEP_ROWS = 50
MIN_INCREASING_ROWS = 200
_MIN_ANGLE_ROWS = 100
_MIN_ANGLE_VALUES = 20
_ANGLE_RANGES = ((-np.pi, 2 * np.pi), (0.0, 2 * np.pi), (-180.0, 360.0), (0.0, 360.0))  # lower bound and period
_TORSION_NAME = re.compile(r"(?<![a-z])(?:phi|psi|chi|omega|dihedral|torsion)(?![a-z])", re.IGNORECASE)


def resolve_columns(option: str, references: Iterable[str | int], names: Sequence[str]) -> list[int]:
    """Convert the `references` of `option`, each a name or an index from 0, to indices into `names`."""
    indices = []
    for reference in references:
        if isinstance(reference, str) and names.count(reference) == 1:
            indices.append(names.index(reference))
        elif str(reference).isdecimal() and int(reference) < len(names):
            indices.append(int(reference))
        else:
            expected = f", or a unique name among {format_items(list(filter(None, names)))}" if any(names) else ""
            raise DistmarkovError(f"{option} has {reference!r}; expected an index from 0 to {len(names) - 1}{expected}")
    return indices


def is_increasing(column: Array) -> bool:
    """Test whether `column` increases in at least 80% of its steps, which allows for restarts."""
    return len(column) > 1 and bool(np.mean(column[1:] > column[:-1]) >= 0.8)


def has_constant_step(column: Array) -> bool:
    """Test whether `column` increases by a constant step, allowing for rounding and for a few gaps and restarts."""
    with np.errstate(all="ignore"):
        steps = np.diff(column[:10_000].astype(np.float64))
        step = np.median(steps)
        # Cyclic states also increase by one, but decrease far more often than a time column.
        rarely_decreases = np.count_nonzero(steps < 0) <= len(steps) // 50
        return bool(step > 0 and rarely_decreases and np.mean(np.abs(steps - step) <= 0.01 * step) >= 0.8)


def _find_increasing_columns(values: Array, min_rows: Mapping[int, int]) -> dict[int, bool]:
    """Map the columns of `min_rows` that increase to whether their step is constant. Return none if all increase.

    A constant step counts from ``min_rows[column]`` rows on.
    """
    if len(values) < 2 or len(min_rows) < 2:
        return {}
    head, increasing = values[:MIN_INCREASING_ROWS], {}
    is_candidate = np.mean(head[1:] > head[:-1], axis=0) >= 0.8
    for index in (index for index in min_rows if is_candidate[index]):
        column = values[:, index]
        is_uniform = len(column) >= min_rows[index] and has_constant_step(column)
        if is_uniform or (len(column) >= MIN_INCREASING_ROWS and np.all(column[1:] > column[:-1])):
            increasing[index] = is_uniform
    return increasing if len(increasing) < len(min_rows) else {}


def select_columns(
    values: Array,
    names: Sequence[str],
    options: ArrayOptions,
    named_time_columns: Sequence[int] = (),
    units: Mapping[int, str] | None = None,
    auxiliary_columns: Sequence[int] = (),
    min_unnamed_rows: int = _MIN_CONSTANT_STEP_ROWS,
) -> tuple[list[int], int | None, list[str]]:
    """Return the indices of the data columns, the index of the time column, and a note that names the others.

    A format supplies what it knows by name: the time columns, their `units`, and other columns that are not data.
    """
    selected, units = resolve_columns("columns", options.columns or (), names), units or {}
    excluded, time_columns = set(auxiliary_columns), []
    if options.time_column is not False:
        excluded.update(named_time_columns)
        is_named = [bool(name) and not name.isdecimal() for name in names]
        candidates = (index for index in range(len(names)) if index not in excluded)
        min_rows = {index: _MIN_CONSTANT_STEP_ROWS if is_named[index] else min_unnamed_rows for index in candidates}
        increasing = _find_increasing_columns(values, min_rows)
        excluded.update(increasing)
        uniform = [i for i in increasing if increasing[i] and not (is_named[i] and named_time_columns)]
        time_columns = [index for index in (*named_time_columns, *uniform) if index not in selected]
        if options.time_column is not None:
            time_columns = resolve_columns("time_column", [options.time_column], names)
            excluded.update(time_columns)

    def rank_column(i: int) -> tuple[bool, bool, bool, int]:
        # A time with a unit ranks first and a data frame's index last. Seconds are usually wall-clock time.
        return i not in units, not is_time_name(names[i]), units.get(i) == "s", 0 if names[i] else len(names) - i

    items = format_items([repr(names[index]) if names[index] else f"index {index}" for index in sorted(excluded)])
    note = f"times, row numbers, other increasing columns and biases are neither features nor states: {items}."
    if not (indices := selected or [index for index in range(len(names)) if index not in excluded]):
        raise DistmarkovError(
            "it has only time, index or bias columns; expected features or states. List those in columns"
        )
    return indices, min(time_columns, key=rank_column, default=None), [note] if excluded and not selected else []


def _count_wraps(column: Array, period: float) -> int:
    """Count the steps from one end of the range to the other that are of ordinary length around the circle.

    The count is 0 if such steps can occur by chance: in diffuse noise, or between two wells near the ends.
    """
    values, steps = np.unique(column) / period, np.abs(np.diff(column)) / period
    if len(values) < _MIN_ANGLE_VALUES or np.cos(2 * np.pi * steps).mean() < 0.5 or steps.min() > 0.5:
        return 0
    # The gap between the extremes is no wider than the five values on each side span, up to rounding to degrees.
    if 1 - (values[-1] - values[0]) > (values[-1] - values[-6]) + (values[5] - values[0]) + 1 / 360:
        return 0
    lengths = 1 - steps[steps > 0.75]
    count = int(np.sum(lengths <= 1.5 * np.sqrt(np.mean(steps[steps <= 0.5] ** 2))))
    return count if 3 * count >= len(lengths) else 0


def _infer_periods(values: Array, names: Sequence[str], candidates: Sequence[int]) -> dict[int, float]:
    """Return the period of each of the `candidates` that wraps around, and of the other angles beside it."""
    if len(values) < _MIN_ANGLE_ROWS:
        return {}
    minima, maxima = values.min(axis=0).astype(np.float64), values.max(axis=0).astype(np.float64)
    periods: dict[int, float] = {}
    for lower, period in reversed(_ANGLE_RANGES):
        is_bounded = (minima >= lower - 1e-3 * period) & (maxima <= lower + 1.001 * period)
        periods |= {index: period for index in candidates if is_bounded[index]}
    wide_columns = (index for index, period in periods.items() if maxima[index] - minima[index] > 0.75 * period)
    counts = {index: _count_wraps(values[:, index].astype(np.float64), periods[index]) for index in wide_columns}
    proven_periods = {periods[index] for index, count in counts.items() if count > 1}
    return {
        index: period
        for index, period in periods.items()
        if period in proven_periods and (counts.get(index) or _TORSION_NAME.search(names[index]))
    }


def find_periods(
    values: Array, names: Sequence[str], indices: Sequence[int], options: ArrayOptions
) -> dict[int, float]:
    """Return the period of each periodic column among `indices`: those of `periodic_columns`, or else by `values`."""
    if (declared := options.periodic_columns) is None:
        return _infer_periods(values, names, indices)
    periods = {}
    for reference, period in declared:
        (index,) = resolve_columns("periodic_columns", [reference], names)
        if index not in indices:
            raise DistmarkovError(f"periodic_columns has {reference!r}, which is not a feature. Add it to columns")
        if period is None and (maximum := float(np.abs(values[:, index]).max(initial=0))) > 360.5:
            raise DistmarkovError(
                f"column {reference!r} reaches {maximum:g}; expected radians or degrees. Give its period, as in "
                f"periodic_columns={{{reference!r}: 360}}"
            )
        periods[index] = period or (360.0 if maximum > 2.002 * np.pi else 2 * np.pi)
    return periods


def expand_periodic_labels(
    names: Sequence[str], sites: Sequence[Site], periods: Mapping[int, float]
) -> tuple[list[str], list[Site]]:
    """Return the name and the site of each column that `encode_periodic_columns` returns."""
    templates = [(i, text) for i in range(len(names)) for text in (("cos({})", "sin({})") if i in periods else ("{}",))]
    return [template.format(names[index]) for index, template in templates], [sites[index] for index, _ in templates]


def encode_periodic_columns(periods: Mapping[int, float], values: Array, boxes: Array | None = None) -> Array:
    """Replace each column of `values` in `periods` by its cosine and sine. `boxes` is for `Decoder`, and unused."""
    indices = np.array(sorted(periods), np.int64)
    angles = values[:, indices] * (2 * np.pi / np.array([periods[index] for index in indices.tolist()]))
    encoded = np.repeat(values, [1 + (index in periods) for index in range(values.shape[1])], axis=1)
    cosine_indices = indices + np.arange(len(indices))
    encoded[:, cosine_indices], encoded[:, cosine_indices + 1] = np.cos(angles), np.sin(angles)
    return encoded
