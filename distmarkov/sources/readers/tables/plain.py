"""Column roles in CSV, TSV and state files, and in plain columns of numbers."""

import re

import numpy as np

from distmarkov.arrays import Array
from distmarkov.sources.readers import column_names
from distmarkov.sources.readers.column_roles import has_constant_step, is_increasing, resolve_columns
from distmarkov.sources.readers.reader import ArrayOptions
from distmarkov.sources.readers.tables.body import TableBody, normalize_line
from distmarkov.sources.readers.tables.dialect import TableDialect
from distmarkov.sources.readers.tables.header import TableHeader
from distmarkov.sources.readers.tables.messages import LineError, quote_text
from distmarkov.sources.readers.tables.table import MIN_UNNAMED_ROWS, ColumnRoles
from distmarkov.sources.readers.tables.text import is_comment

_RUN_WORDS = "traj|trajectory|run|replica|replicate|rep|repeat|walker|clone|sim|simulation|trial|seed"
_RUN_NAME = re.compile(f"(?:{_RUN_WORDS}){column_names.INDEX_SUFFIX_PATTERN}")
_FILE_NAME = re.compile(r"[^\s\",;#]+\.[A-Za-z]\w{1,5}\b")


def read_plain(dialect: TableDialect, header: TableHeader, body: TableBody, options: ArrayOptions) -> ColumnRoles:
    """Find the time, index and run columns by their names."""
    labels = [f"{name} {unit}".strip() for name, unit in zip(header.names, header.units, strict=False)] or header.names
    columns = body.values.T
    time_columns = [i for i, label in enumerate(labels) if _is_time_column(label, columns[i], header.is_certain)]
    start = int(header.has_index and (is_increasing(columns[0]) or _is_integral(columns[0])))
    time_columns = sorted({*time_columns, *range(start)})
    run_columns = [
        i
        for i, label in enumerate(labels)
        if _RUN_NAME.fullmatch(column_names.normalize_name(label))
        and _is_integral(columns[i])
        and (header.is_certain or np.all(np.diff(columns[i]) >= 0))
    ]
    if (
        start + 2 < len(labels)
        and start not in time_columns
        and _is_run_column(columns[start], columns[start + 1], labels[start])
    ):
        run_columns.append(start)
    if len({*time_columns, *run_columns}) == len(labels):  # the only data column may be named "traj" or "index"
        run_columns = []
        time_columns = [
            i for i in time_columns if i < start or column_names.is_time_name(labels[i]) or is_increasing(columns[i])
        ]
    selected = resolve_columns("columns", options.columns or (), header.names)
    for index in sorted({*run_columns} - {*selected}):
        if row := int((columns[index] != columns[index, 0]).argmax()):
            raise LineError(
                body.line_numbers[row],
                f"{quote_text(labels[index] or f'column {index + 1}')} changes from {columns[index, 0]:g} to "
                f"{columns[index, row]:g}, so the file holds several runs; expected one. Save each trajectory in a "
                "separate file, or list that column in columns if it is data.",
            )
    notes = []
    if dialect.titles and not header.is_certain:
        title = dialect.titles[-1]
        notes.append(f"line {title.number}, {quote_text(title.text)}, is read as a title, not as column names.")
    units = {index: unit for index, label in enumerate(labels) if (unit := column_names.parse_time_unit(label))}
    restarts = _find_restarts(dialect, body)
    return ColumnRoles(body, header.names, time_columns, units, run_columns, restarts=restarts, notes=notes)


def _is_integral(column: Array) -> bool:
    return np.array_equal(column, np.rint(column))


def _is_time_column(label: str, column: Array, is_certain: bool) -> bool:
    if column_names.is_time_or_index_name(label):
        return is_certain or len(column) == 1 or bool(np.mean(column[1:] > column[:-1]) >= 0.5)
    return column_names.is_possible_time_name(label) and is_increasing(column)


def _is_run_column(column: Array, next_column: Array, label: str) -> bool:
    """Test for the first column of "run, frame, ...": `next_column` has a constant step while `column` is constant."""
    is_same_run = column[1:] == column[:-1]
    if is_same_run.sum() < MIN_UNNAMED_ROWS - 1 or not _is_integral(column):
        return False
    resets_with_run = not is_same_run.all() and np.array_equal(~is_same_run, next_column[1:] < next_column[:-1])
    is_counter = (not label or label.isdecimal()) and bool(np.all(column[1:] >= column[:-1]))
    with np.errstate(all="ignore"):
        return (resets_with_run or is_counter) and has_constant_step(np.cumsum(np.diff(next_column)[is_same_run]))


def _find_restarts(dialect: TableDialect, body: TableBody) -> list[int]:
    """Return the rows at which a header line recurs, possibly with another number, letter or file name ("# run 2")."""

    def extract_template(text: str) -> str:
        masked = re.sub(r'(?<=\w[ _-])[A-Za-z](?=[\s",;:]*$)', "0", _FILE_NAME.sub("/", text[:1000]))
        return re.sub(r"\d+", "0", normalize_line(masked))

    templates = {extract_template(line.text) for line in dialect.comments} - {"#"}
    return [
        row
        for row, line in body.text_lines
        if not is_comment(line.text) or extract_template(line.text) in templates or normalize_line(line.text) == "&"
    ]
