"""Parsing of the data rows. NumPy parses them in chunks, and a chunk that it rejects is parsed line by line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from distmarkov.arrays import Array
from distmarkov.sources.readers.tables import messages
from distmarkov.sources.readers.tables.dialect import TableDialect, find_data_end
from distmarkov.sources.readers.tables.messages import LineError, quote_text
from distmarkov.sources.readers.tables.text import Line, is_blank, is_comment, is_number, parse_number, split_row

_CHUNK_CHARACTERS = 2**16
_RESTART_HEADER = re.compile(r"#!\s*FIELDS|# This file was created")
_THOUSANDS = re.compile(r"(?<![\d,])[1-9]\d{0,2},\d{3}(?![\deE])")


@dataclass(frozen=True)
class TableBody:
    """Hold the data rows of a table, and the text lines between them."""

    values: Array  # (n_rows, n_columns), float64
    line_numbers: Array  # (n_rows,)
    text_lines: list[tuple[int, Line]]  # Comments and repeated titles, each with the number of rows above it.
    warnings: list[str]


@dataclass
class _ParserState:
    """Accumulate the row count and the non-numeric content of the chunks parsed so far."""

    n_rows: int = 0
    text_lines: list[tuple[int, Line]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    decimal_marks: dict[str, Line] = field(default_factory=dict)  # The first value with each decimal mark.
    has_ambiguous_commas: bool = True  # Every comma so far could be a thousands separator.


def normalize_line(line: str) -> str:
    """Remove case, quotes and spacing from `line`, so that a repeated header compares equal to the first."""
    return re.sub(r'[\s"\ufeff]+', "", line).strip(",;").casefold()


def read_body(text: str, dialect: TableDialect, *, is_fixed_format: bool) -> TableBody:
    """Parse all data rows. `is_fixed_format` means that a program wrote every number with a fixed width."""
    stop, truncation_warnings = find_data_end(text, dialect, is_fixed_format=is_fixed_format)
    state, line_number = _ParserState(), dialect.first_row.number
    # An integer header that a frame can equal is not recognized when it recurs.
    has_floats = re.search(r"\d\.\d", dialect.first_row.text) is not None
    header_lines = [line.text for line in dialect.titles if has_floats or not re.fullmatch(r"\d[\d\W]*", line.text)]
    titles = set(map(normalize_line, header_lines))
    numeric_headers = [line for line in header_lines[-1:] if line[0].isdecimal()]
    value_blocks, line_number_blocks = [], []
    for chunk in _iter_chunks(text, dialect.offset, stop):
        # NumPy would parse a repeated numeric header as a data row.
        has_numeric_header = any(f"\n{header}\n" in f"\n{chunk}\n" for header in numeric_headers)
        parsed = None if has_numeric_header else _parse_with_numpy(chunk, line_number, dialect, state)
        values, line_numbers = parsed or _parse_by_line(chunk, line_number, dialect, titles, state)
        value_blocks.append(values)
        line_number_blocks.append(line_numbers.astype(np.uint32))
        state.n_rows += len(values)
        line_number += chunk.count("\n") + 1
    if not state.n_rows:
        raise LineError(dialect.first_row.number, "the only row is incomplete. Wait for more frames.")
    _require_one_decimal_mark(state, dialect)
    values, line_numbers = np.concatenate(value_blocks), np.concatenate(line_number_blocks)
    return TableBody(values, line_numbers, state.text_lines, dialect.warnings + state.warnings + truncation_warnings)


def _iter_chunks(text: str, start: int, stop: int) -> Iterator[str]:
    """Yield chunks of complete lines, each without its final line feed."""
    stop -= text[stop - 1] == "\n"
    while start < stop:
        end = text.find("\n", start + _CHUNK_CHARACTERS, stop)
        end = stop if end < 0 else end
        yield text[start:end]
        start = end + 1


def _parse_with_numpy(
    chunk: str, line_number: int, dialect: TableDialect, state: _ParserState
) -> tuple[Array, Array] | None:
    """Return the values and line numbers of `chunk`, or None if it contains anything but data rows and empty lines."""
    separator, cleaned = dialect.separator, chunk
    if not chunk.strip() or dialect.column_indices[-1] >= dialect.n_columns:
        return None
    if padding := dialect.first_row.text[len(dialect.first_row.text.rstrip(separator or ",;")) :]:
        cleaned = cleaned.replace(f"{padding}\n", "\n").removesuffix(padding)
    if '"' in cleaned:
        # Quotes that enclose whole cells without a separator in them change nothing.
        delimiters = re.escape(separator) + r"\n" if separator else r"\s"
        cleaned = re.sub(rf'"(?<![^{delimiters}]")([^"{delimiters}]+)"(?![^{delimiters}])', lambda m: m[1], cleaned)
    decimal_marks = [mark for mark in ".," if mark != separator and mark in cleaned]
    rows = (cleaned.replace(",", ".") if "," in decimal_marks else cleaned).split("\n")
    if not any(rows):
        return None
    try:
        values = np.loadtxt(rows, delimiter=separator, comments=None, ndmin=2)
    except ValueError:
        return None
    row_indices = np.arange(len(rows)) if len(values) == len(rows) else np.flatnonzero([bool(row) for row in rows])
    if values.shape != (len(row_indices), dialect.n_columns):
        return None
    for mark in sorted(decimal_marks, key=cleaned.index):
        if mark not in state.decimal_marks:
            row = cleaned.count("\n", 0, cleaned.index(mark))
            _record_decimal_marks(split_row(cleaned.split("\n")[row], separator), line_number + row, state)
    if "," in decimal_marks and state.has_ambiguous_commas:
        state.has_ambiguous_commas = len(_THOUSANDS.findall(cleaned)) == cleaned.count(",")
    return values, row_indices + line_number


def _parse_by_line(
    chunk: str, first_line_number: int, dialect: TableDialect, titles: set[str], state: _ParserState
) -> tuple[Array, Array]:
    rows: list[list[float]] = []
    line_numbers, column_indices = [], set(dialect.column_indices)
    # Concatenated files retain their byte-order marks.
    for line_number, text in enumerate(chunk.replace("\ufeff", "").split("\n"), first_line_number):
        if text.strip() == '""' and dialect.n_columns == 1:
            raise messages.make_cell_error(line_number, "", 0)
        if is_blank(text):
            continue
        if not is_comment(text) and (header_match := _RESTART_HEADER.search(text)):
            # A job was killed in the middle of a row, and its restart appended a header to that line.
            state.warnings.append(messages.format_truncation_warning(Line(line_number, text[: header_match.start()])))
            text = text[header_match.start() :]
        if is_comment(text) or (titles and normalize_line(text) in titles):
            state.text_lines.append((state.n_rows + len(rows), Line(line_number, text)))
            continue
        cells = split_row(text, dialect.separator)
        values = [cell for cell in cells if cell]
        if not all(map(is_number, values)):
            raise messages.make_row_error(Line(line_number, text), cells)
        if mismatches := {index for index, cell in enumerate(cells) if cell} ^ column_indices:
            raise _make_ragged_row_error(Line(line_number, text), cells, min(mismatches), dialect)
        _record_decimal_marks(values, line_number, state)
        rows.append([parse_number(cell) for cell in values])
        line_numbers.append(line_number)
    return np.array(rows, np.float64).reshape(-1, dialect.n_columns), np.array(line_numbers)


def _make_ragged_row_error(line: Line, cells: list[str], index: int, dialect: TableDialect) -> LineError:
    """Create the error for a row whose cell `index` is empty where the first row's is not, or the reverse."""
    if index < len(cells) and not cells[index]:
        return messages.make_cell_error(line.number, "", index)
    if index < len(split_row(dialect.first_row.text, dialect.separator)) and index not in dialect.column_indices:
        return messages.make_cell_error(dialect.first_row.number, "", index)
    return LineError(
        line.number,
        f"{quote_text(line.text)} has {sum(map(bool, cells))} values, and line {dialect.first_row.number} has "
        f"{dialect.n_columns}; expected equal counts. Complete the short row, or look for a separator inside a number.",
    )


def _record_decimal_marks(cells: list[str], line_number: int, state: _ParserState) -> None:
    for cell in cells:
        if "," in cell:
            state.decimal_marks.setdefault(",", Line(line_number, cell))
            state.has_ambiguous_commas = state.has_ambiguous_commas and _THOUSANDS.search(cell) is not None
        elif "." in cell and "." not in state.decimal_marks:
            state.decimal_marks["."] = Line(line_number, cell)


def _require_one_decimal_mark(state: _ParserState, dialect: TableDialect) -> None:
    if len(state.decimal_marks) == 2:
        earlier, later = sorted(state.decimal_marks.values())
        raise LineError(
            later.number,
            f"{quote_text(later.text)} and {quote_text(earlier.text)} (line {earlier.number}) mix commas and points; "
            "expected one decimal mark. Save the file with decimal points and without thousands separators.",
        )
    # Spreadsheets separate with semicolons exactly where the comma is the decimal mark.
    if "," in state.decimal_marks and state.has_ambiguous_commas and dialect.separator != ";":
        raise messages.make_thousands_error(state.decimal_marks[","], ",")
