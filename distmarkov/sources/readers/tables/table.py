"""The result of the table readers, and its construction from the column roles of any format."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import MAX_LABEL, Site
from distmarkov.ensemble.time import Duration
from distmarkov.sources.readers import column_roles
from distmarkov.sources.readers.column_names import find_bias_columns
from distmarkov.sources.readers.reader import ArrayOptions
from distmarkov.sources.readers.tables.body import TableBody
from distmarkov.sources.readers.tables.messages import LineError
from distmarkov.sources.readers.tables.timestamps import restore_rounded_times

# Features are stored as float32.
_MAX_FEATURE = float(np.finfo(np.float32).max)
MIN_UNNAMED_ROWS = 8  # from which a constant step identifies a time column that has no name


@dataclass(frozen=True, eq=False)
class ParsedTable:
    """Hold the frames of one text file, in file order.

    Attributes
    ----------
    values : ndarray of shape (n_frames, n_columns)
        Features as float64, or states as int64.
    columns : list of str
        The name of each column.
    sites : list of str or int
        The site of each column. The cosine and sine of a periodic column have the same site.
    times : ndarray of shape (n_frames,) or None
        The times in ps, or None if the file has no time column with a unit.
    ticks : ndarray of shape (n_frames,) or None
        The frame indices or unitless times, if `times` is None. They give no `dt`, but show gaps and duplicates.
    restarts : list of int
        The rows, ascending and without 0, at which a repeated header or a data-set separator starts a segment.
    notes, warnings : list of str
        Messages for the user, each prefixed with the file name.
    biases : list of str
        The names of the columns that prove a bias.
    periods : dict of int to float
        The period of each periodic column of `values` that the file itself does not declare. These are not encoded.
    """

    values: Array
    columns: list[str]
    sites: list[Site]
    times: Array | None = None
    ticks: Array | None = None
    restarts: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    biases: list[str] = field(default_factory=list)
    periods: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ColumnRoles:
    """Record the role that a format assigns to each column of `body`, by column index."""

    body: TableBody
    names: list[str]  # A name may be empty.
    time_columns: list[int] = field(default_factory=list)
    units: dict[int, str] = field(default_factory=dict)
    run_columns: list[int] = field(default_factory=list)
    periods: dict[int, float] = field(default_factory=dict)
    restarts: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _find_blank_separators(body: TableBody) -> list[int]:
    """Return the rows that follow blank lines or rows of empty cells, other than those that follow every row."""
    counts = np.diff(body.line_numbers.astype(np.int64)) - 1
    np.subtract.at(counts, [row - 1 for row, _ in body.text_lines if 0 < row <= len(counts)], 1)
    spacing = max(0, int(counts.min())) if len(counts) else 0
    return [int(row) + 1 for row in np.flatnonzero(counts > spacing)]


def build_table(roles: ColumnRoles, name: str, kind: str | None, options: ArrayOptions) -> ParsedTable:
    """Select the data columns, validate their values, infer their kind, and attach column names and times."""
    body = roles.body
    bias_columns, bias_evidence = find_bias_columns(roles.names, body.values, name)
    column_indices, time_column, notes = column_roles.select_columns(
        body.values,
        roles.names,
        options,
        roles.time_columns,
        roles.units,
        [*roles.run_columns, *bias_columns],
        MIN_UNNAMED_ROWS,
    )
    notes[:0] = roles.notes
    values = body.values if column_indices == list(range(len(roles.names))) else body.values[:, column_indices]
    sites = _deduplicate_labels([roles.names[column] or index for index, column in enumerate(column_indices)])
    if any("\N{REPLACEMENT CHARACTER}" in str(site) for site in sites):
        notes.append("characters of the column names that are not UTF-8 were replaced.")
    _require_valid(np.abs(values) <= _MAX_FEATURE, body, column_indices, "a finite number. Fix it, or split the file")
    columns = [str(site) for site in sites]
    kind = kind or ("features" if options.periodic_columns else None)
    if kind != "features":
        is_state = (values == np.rint(values)) & (values >= -1) & (values <= MAX_LABEL)
        if kind == "states":
            expected = f"a whole number from 0 to {MAX_LABEL:,}, or -1 for unassigned"
            _require_valid(is_state, body, column_indices, f"{expected}. If these are not states, give kind='features'")
        elif is_state.all():
            kind = "states"
            notes.append("every value is a whole number, so these are states; kind='features' says otherwise.")
    periods = {}
    if kind == "states":
        values = values.astype(np.int64)
    else:
        declared = {
            index: roles.periods[column] for index, column in enumerate(column_indices) if column in roles.periods
        }
        offsets = np.cumsum([0, *(1 + (column in roles.periods) for column in column_indices)]).tolist()
        other = column_roles.find_periods(body.values, roles.names, column_indices, options)
        periods = {
            offsets[i]: other[column]
            for i, column in enumerate(column_indices)
            if column in other and i not in declared
        }
        if declared:
            values = column_roles.encode_periodic_columns(declared, values)
            columns, sites = column_roles.expand_periodic_labels(columns, sites, declared)
    times, unit, restarts = None, None, roles.restarts
    if time_column is None:
        if blank_rows := _find_blank_separators(body):
            restarts = restarts + blank_rows
            notes.append("there is no time column, so blank rows end a trajectory; remove them if it continues.")
    else:
        times, unit = body.values[:, time_column].copy(), roles.units.get(time_column)
        _require_valid(np.abs(times[:, None]) <= _MAX_FEATURE, body, [time_column], "a finite time. Correct it")
        notes += [] if unit else ["no column has a unit of time, as 'time (ps)' would, so the file gives no dt."]
    restarts = sorted({row for row in restarts if 0 < row < len(values)})
    if times is not None and unit:
        for segment_times in np.split(times, restarts):
            if (restored := restore_rounded_times(segment_times)) is not None:
                segment_times[:] = restored
                step = restored[1] - restored[0]
                notes.append(f"times are printed with too few digits for their step, {step:.2g} {unit}.")
    return ParsedTable(
        values=np.ascontiguousarray(values),
        columns=columns,
        sites=sites,
        times=times * Duration(1, unit).to("ps") if times is not None and unit else None,
        ticks=None if unit else times,
        restarts=restarts,
        notes=[f"{name}: {note}" for note in dict.fromkeys(notes)],
        warnings=[f"{name}: {warning}" for warning in body.warnings],
        biases=[roles.names[index] for index in bias_evidence],
        periods=periods,
    )


def _require_valid(is_valid: Array, body: TableBody, column_indices: list[int], expected: str) -> None:
    if not is_valid.all():
        row, column = divmod(int(is_valid.argmin()), len(column_indices))
        index = column_indices[column]
        value = body.values[row, index]
        raise LineError(body.line_numbers[row], f"column {index + 1} is {value:.15g}; expected {expected}.")


def _deduplicate_labels(labels: list[Site]) -> list[Site]:
    """Number duplicate labels, since columns with the same name are still different sites."""
    counts: Counter[str] = Counter()
    unique_labels: dict[str, Site] = {}
    for label in labels:
        candidate = label
        while str(candidate) in unique_labels:
            counts[str(label)] += 1
            candidate = f"{label} ({counts[str(label)] + 1})"
        unique_labels[str(candidate)] = candidate
    return list(unique_labels.values())
