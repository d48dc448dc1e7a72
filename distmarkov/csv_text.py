"""CSV output that is safe from formula injection in spreadsheets."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from distmarkov.errors import escape_surrogates


def _escape_cell(value: object) -> object:
    # Spreadsheets evaluate text with these prefixes as a formula, unless an apostrophe precedes it.
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return escape_surrogates("'" * is_formula + value) if isinstance(value, str) else value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table to `path`. Text is quoted, so that it is one cell whichever delimiter the reader assumes."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([_escape_cell(value) for value in row] for row in (header, *rows))
