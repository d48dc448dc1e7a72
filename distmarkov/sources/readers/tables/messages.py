"""Exceptions and messages that the table parsers share."""

import re

from distmarkov.errors import DistmarkovError
from distmarkov.sources.readers.tables.text import Line, is_missing, is_number


class TableError(DistmarkovError):
    """A table is malformed or ambiguous. `read_table` prefixes the message with the file name."""


class LineError(TableError):
    """One line of a table is malformed or ambiguous."""

    def __init__(self, line_number: int, message: str) -> None:
        super().__init__(f", line {line_number}: {message}")


def quote_text(text: str) -> str:
    """Quote text from the file for a message, truncated to 60 characters."""
    text = text.strip()
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def make_cell_error(line_number: int, cell: str, index: int) -> LineError:
    """Create the error for a `cell` that is not a number, in the column with the zero-based `index`."""
    if is_missing(cell) or not cell:
        remedy = "Fill in the value (-1 for an unassigned state), or split the file at this row."
    elif re.fullmatch(r"[-+]?\d{1,3}(?:[,.'\s]\d{3})+(?:[.,]\d+)?", cell):
        remedy = "Save the numbers without thousands separators."
    else:
        remedy = "Correct the value, remove a column of text, or start the line with # if it is not a frame."
    content = quote_text(cell) if cell else "empty"
    return LineError(line_number, f"column {index + 1} is {content}; expected a number. {remedy}")


def make_row_error(line: Line, cells: list[str]) -> LineError:
    """Create the error for the first non-numeric cell of a row."""
    index = next((index for index, cell in enumerate(cells) if cell and not is_number(cell)), 0)
    return make_cell_error(line.number, cells[index], index)


def make_thousands_error(cell: Line, mark: str) -> LineError:
    """Create the error for a value in which `mark` may be a decimal mark or a thousands separator."""
    return LineError(
        cell.number,
        f"{quote_text(cell.text)} may be a fraction, or the integer {cell.text.replace(mark, '')}. Save the "
        "file without thousands separators, and fractions with a decimal point and four or more decimals.",
    )


def format_truncation_warning(line: Line) -> str:
    """Format the warning for a truncated row."""
    return f"line {line.number}, {quote_text(line.text)}, is incomplete (a running or killed job), and was dropped."
