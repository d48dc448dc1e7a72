"""Detection of the column names of a CSV, TSV or plain table."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from distmarkov.sources.readers import column_names
from distmarkov.sources.readers.column_roles import is_increasing
from distmarkov.sources.readers.tables.dialect import TableDialect, split_any_separator
from distmarkov.sources.readers.tables.messages import LineError, make_cell_error, make_row_error, quote_text
from distmarkov.sources.readers.tables.text import (
    Line,
    find_nonempty,
    is_number,
    parse_number,
    resembles_row,
    split_cells,
    split_row,
    unquote_line,
)

_UNIT = re.compile(
    r"|[(\[].*[)\]]|[-1%°]|nm|Å|A|angstroms?|deg|degrees?|rad|K|bar|k(?:J|cal)/mol|units?", re.IGNORECASE
)


@dataclass(frozen=True)
class TableHeader:
    """Hold the name of each column, which may be empty, and the units from a row below the names."""

    names: list[str]
    units: list[str] = field(default_factory=list)
    is_certain: bool = False  # A comment with as many words as there are columns may still be prose.
    has_index: bool = False  # The first column is a data frame's index.


def find_header(dialect: TableDialect, has_header: bool | None, *, is_spreadsheet: bool) -> TableHeader:
    """Find the column names in the last text line above the data, or else in a comment.

    Several words above a single column are its name if `is_spreadsheet` or `has_header` is set, and otherwise a title.
    """
    titles, unnamed = dialect.titles, TableHeader([""] * dialect.n_columns)
    if has_header is False:
        validate_titles(dialect)
        return unnamed
    if len(titles) > 1 and (header := _match_names(titles[-2].text, dialect)):
        cells = split_cells(titles[-1].text, dialect.separator or ("\t" if "\t" in titles[-1].text else None))
        units = [cells[i] if i < len(cells) else "" for i in dialect.column_indices]
        if all(_UNIT.fullmatch(cell) or (cell.isalpha() and column_names.parse_time_unit(cell)) for cell in cells):
            _reject_malformed_row(titles[-2], dialect)
            return replace(header, units=units)
    if titles:
        _reject_malformed_row(titles[-1], dialect)
        text = titles[-1].text if dialect.separator or dialect.n_columns == 1 else unquote_line(titles[-1].text)
        is_title = not (is_spreadsheet or has_header) and dialect.n_columns == 1 and len(_split_words(text)) > 1
        if not is_title and (header := _match_names(text, dialect)):
            return header
        _reject_name_count_mismatch(titles[-1], dialect)
        validate_titles(dialect)
    texts = [re.sub(r"^\s*#+ *", "", line.text) for line in reversed(dialect.comments) if dialect.n_columns > 1]
    headers = [_parse_comment_header(text, dialect) for text in texts]
    first_cells = (next(filter(None, split_row(line.text, dialect.separator)), "") for line in dialect.sample)
    # Other comments may follow the names, which are then recognized by a leading time or index name.
    if is_increasing(np.array([parse_number(cell) for cell in first_cells if is_number(cell)])):
        headers[:0] = [other for other in headers if other and column_names.is_possible_time_name(other.names[0])]
    return next(iter(headers), None) or unnamed


def _parse_comment_header(text: str, dialect: TableDialect) -> TableHeader | None:
    header = None if re.search(r"[:=]\s", text) else _match_names(text, dialect, from_comment=True)
    return header if header and not any(map(is_number, header.names)) else None


def _split_words(text: str) -> list[str]:
    """Split `text` into words, each with the bracketed unit that follows it."""
    return split_cells(text, None) if '"' in text else re.findall(r"\S+(?:\s[(\[][^()\[\]]*[)\]])?", text)


def _iter_candidate_splits(text: str, separator: str | None) -> Iterator[list[str]]:
    """Yield the possible splits of `text` into names, the most reliable first."""
    if separator and separator in text:
        yield split_cells(text, separator)
        return
    if "\t" in text:
        yield split_cells(text, "\t")
    yield _split_words(text)
    if separator is None:
        yield re.split(r"\s{2,}|\t", text.strip())
        yield split_any_separator(text)


def _match_names(text: str, dialect: TableDialect, *, from_comment: bool = False) -> TableHeader | None:
    """Return the header that `text` defines, or None if it does not have one name for each column."""
    if dialect.separator and dialect.separator in text:
        cells = split_cells(text, dialect.separator)
        names = [cells[i] for i in dialect.column_indices if i < len(cells)]
        if len(names) == dialect.n_columns and set(find_nonempty(cells)) <= set(dialect.column_indices):
            # A spreadsheet pads a title with separators.
            is_title = dialect.n_columns > 1 and not any(names[1:])
            return None if is_title else TableHeader(names, is_certain=not from_comment, has_index=not names[0])
    elif dialect.separator and not from_comment:
        return None
    candidates = [[name for name in candidate if name] for candidate in _iter_candidate_splits(text, dialect.separator)]
    for names in candidates:
        if len(names) == dialect.n_columns and (from_comment or dialect.separator is None):
            return TableHeader(names, is_certain=not from_comment)
    # pandas leaves the name of its index empty, and R leaves it out.
    lacks_one_name = not from_comment and len(candidates[0]) == dialect.n_columns - 1
    if lacks_one_name and (text.startswith("\t") or _has_row_names(dialect)):
        return TableHeader(["", *candidates[0]], is_certain=True, has_index=True)
    return None


def _has_row_names(dialect: TableDialect) -> bool:
    """Test whether the first column holds R's row names: it counts from 1, or is the only quoted column."""
    if dialect.first_row.text.startswith('"') and dialect.first_row.text.count('"') == 2:
        return True
    first_cells = [split_cells(line.text, dialect.separator)[0] for line in dialect.sample]
    return len(first_cells) > 1 and first_cells == [str(i + 1) for i in range(len(first_cells))]


def _reject_malformed_row(line: Line, dialect: TableDialect) -> None:
    has_tabs = not dialect.separator and "\t" in line.text
    cells = split_any_separator(line.text) if has_tabs else split_cells(line.text, dialect.separator)
    # Columns may be named by numbers, such as those of residues, after a time or an index.
    first, other_cells = cells[0], [cell for cell in cells[1:] if cell]
    starts_with_index = (
        not first or column_names.is_time_or_index_name(first) or column_names.is_possible_time_name(first)
    )
    has_numeric_names = all(map(str.isdecimal, other_cells if starts_with_index and other_cells else cells))
    if not has_numeric_names and resembles_row(cells, dialect.n_columns):
        raise make_row_error(line, cells)


def validate_titles(dialect: TableDialect) -> None:
    """Raise if a title line resembles a data row. Call this only if no header follows the titles."""
    for line in dialect.titles:
        _reject_malformed_row(line, dialect)


def _reject_name_count_mismatch(line: Line, dialect: TableDialect) -> None:
    """Raise if `line` has several delimited names, which makes it a header with the wrong count, not a title."""
    separator = dialect.separator or "\t"
    cells = split_cells(line.text, separator)
    if len(find_nonempty(cells)) < 2:
        return
    row = split_cells(dialect.first_row.text, separator)
    if empty_indices := [i for i in find_nonempty(cells) if i < len(row) and not row[i]]:
        raise make_cell_error(dialect.first_row.number, "", empty_indices[0])
    raise LineError(
        dialect.first_row.number,
        f"{quote_text(dialect.first_row.text)} has {dialect.n_columns} values, and line {line.number} has "
        f"{len(find_nonempty(cells))} names; expected one for each value. Correct the names, use decimal points "
        "without thousands separators, or start a title with #.",
    )
