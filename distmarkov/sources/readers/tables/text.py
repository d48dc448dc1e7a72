"""Tokenizing of text tables into lines, cells and numbers."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?|(?ai:nan|inf|infinity))")
_SPREADSHEET_ERROR = r"#(?:N/A|NV|DIV/0!|VALUE!|WERT!|REF!|NUM!|NAME\?|NULL!)"
_MISSING_VALUE = re.compile(rf"{_SPREADSHEET_ERROR}|NA|[Nn]/[Aa]|NULL|null|None|<NA>|[-?*]+")
# A spreadsheet's error value starts like a comment, and skipping its row would lose a frame.
_COMMENT = re.compile(rf"[\s\"]*(?!{_SPREADSHEET_ERROR})[#@&]")
_TRAILING_COMMENT = re.compile(rf"\s(?!{_SPREADSHEET_ERROR})#")
_BLANK = re.compile(r"[\s,;|\"]*")
_WORD = re.compile(r'"([^"]*)"(?!\S)|(\S+)')


class Line(NamedTuple):
    """Hold the text of a line, or of one cell in it, and the line number, counted from 1."""

    number: int
    text: str


def iter_lines(text: str, offset: int = 0, line_number: int = 1) -> Iterator[tuple[int, Line]]:
    """Yield the offset and the content of each non-blank line from `offset`, where line `line_number` starts."""
    while offset < len(text):
        stop = text.find("\n", offset)
        stop = len(text) if stop < 0 else stop
        if not is_blank(line := text[offset:stop]):
            yield offset, Line(line_number, line)
        offset, line_number = stop + 1, line_number + 1


def is_blank(line: str) -> bool:
    """Test whether `line` contains only white space, separators and quotes."""
    return _BLANK.fullmatch(line) is not None


def is_comment(line: str) -> bool:
    """Test whether `line` starts with ``#``, or with Grace's ``@`` or ``&``."""
    return _COMMENT.match(line) is not None


def is_number(cell: str) -> bool:
    """Test whether `cell` is a number, with a decimal point or a decimal comma."""
    return _NUMBER.fullmatch(cell) is not None


def parse_number(cell: str) -> float:
    """Convert a cell that satisfies `is_number` to a float."""
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def is_missing(cell: str) -> bool:
    """Test whether `cell` is a missing-value marker, such as ``NA``."""
    return _MISSING_VALUE.fullmatch(cell) is not None


def split_cells(line: str, separator: str | None) -> list[str]:
    """Split `line` into cells without quotes or padding. A `separator` of None means any white space.

    >>> split_cells('"a, b", c,', ","), split_cells(' 1\\t"x y" ', None)
    (['a, b', 'c', ''], ['1', 'x y'])
    """
    if '"' not in line:
        cells = line.split(separator)
    elif separator is None:
        cells = [quoted or unquoted for quoted, unquoted in _WORD.findall(line)]
    else:
        try:
            cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            cells = line.split(separator)
    return [cell.strip() for cell in cells]


def split_row(line: str, separator: str | None) -> list[str]:
    """Split a data row into cells, ignoring a trailing comment."""
    if "#" in line:
        line = _TRAILING_COMMENT.split(line, maxsplit=1)[0]
    return split_cells(line if separator else unquote_line(line), separator)


def unquote_line(line: str) -> str:
    """Remove the quotes and padding that a spreadsheet adds when it saves a space-separated line as one cell."""
    line = line.rstrip(",; ")
    # A no-break space separates thousands, not values.
    return line[1:-1] if re.fullmatch(r'"[^"\xa0\u202f]*"', line) else line


def find_nonempty(cells: list[str]) -> tuple[int, ...]:
    """Return the indices of the non-empty cells."""
    return tuple(index for index, cell in enumerate(cells) if cell)


def resembles_row(cells: list[str], n_columns: int) -> bool:
    """Test whether `cells` is a malformed data row, which must not be skipped as a title."""
    cells = [cell for cell in cells if cell]
    if len(cells) != n_columns:
        return bool(cells) and is_number(cells[0].split()[0])
    value_pattern = r"[-+(]?\d" if n_columns == 1 else r"[-+(]?\d+[.,\N{FULLWIDTH FULL STOP}]\d"
    return any(is_number(cell) or is_missing(cell) or re.match(value_pattern, cell) for cell in cells)
