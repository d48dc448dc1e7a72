"""Detection of a table's separator, and of where its data rows start and end."""

import re
from dataclasses import dataclass
from itertools import islice, pairwise

from distmarkov.sources.readers.tables import messages
from distmarkov.sources.readers.tables.messages import LineError, TableError, quote_text
from distmarkov.sources.readers.tables.numeric_header import is_numeric_header
from distmarkov.sources.readers.tables.text import (
    Line,
    find_nonempty,
    is_blank,
    is_comment,
    is_number,
    iter_lines,
    split_cells,
    split_row,
)

# The comma comes last, since beside any other separator it is a decimal mark. Tabs count as white space.
_SEPARATORS = (";", "|", ",")
_MAX_TITLE_LINES = 1000
_SAMPLE_ROWS = 200
_MIN_INDEX_ROWS = 8  # If the digits before a comma have a constant step over this many rows, they are an index.
_SAMPLE_CHARACTERS = 2**16


@dataclass(frozen=True)
class TableDialect:
    """Describe the structure of a table, as inferred from its first data row."""

    comments: list[Line]
    titles: list[Line]  # Non-comment lines above the data. The last usually holds the column names.
    sample: list[Line]  # The first rows.
    offset: int
    separator: str | None
    column_indices: tuple[int, ...]  # The cells with values; a spreadsheet may save empty columns around them.
    warnings: list[str]

    @property
    def first_row(self) -> Line:
        """Return the first data row."""
        return self.sample[0]

    @property
    def n_columns(self) -> int:
        """Return the number of values in a row."""
        return len(self.column_indices)


def detect_dialect(text: str, kind: str | None, header: bool | None, *, is_spreadsheet: bool) -> TableDialect:
    """Scan `text` up to its first data row, and infer the separator and the columns from that row."""
    comments: list[Line] = []
    titles: list[Line] = []
    warnings: list[str] = []
    for offset, line in iter_lines(text):
        if is_comment(line.text):
            comments.append(line)
        elif not re.fullmatch(r'"?sep=.?"?\s*', line.text, re.IGNORECASE):
            for separator in (*(mark for mark in _SEPARATORS if mark in line.text), None):
                cells = split_row(line.text, separator)
                if any(cells) and all(is_number(cell) for cell in cells if cell):
                    sample = _sample_rows(text, offset, line.number)
                    if not titles and is_numeric_header(sample, separator, comments, header, is_spreadsheet, warnings):
                        break
                    if separator == "," and _has_decimal_commas(text, sample, titles, comments, kind):
                        separator, cells = None, split_row(line.text, None)
                    _reject_thousands_points(sample, separator)
                    return TableDialect(comments, titles, sample, offset, separator, find_nonempty(cells), warnings)
            titles.append(line)
            if len(titles) > _MAX_TITLE_LINES:
                break
    raise _make_no_data_error(titles)


def _sample_rows(text: str, offset: int, line_number: int) -> list[Line]:
    rows = []
    for start, line in islice(iter_lines(text, offset, line_number), _SAMPLE_ROWS):
        if not is_comment(line.text):
            rows.append(line)
        if len(rows) > 1 and start > offset + _SAMPLE_CHARACTERS:
            break
    return rows


def _has_decimal_commas(
    text: str, sample: list[Line], titles: list[Line], comments: list[Line], kind: str | None
) -> bool:
    """Test whether rows such as ``0,25`` are one number rather than two. Raise if that is ambiguous."""
    header = "".join(line.text for line in (titles or comments)[-1:])
    names = split_cells(header, ",")
    sample = [line for line in sample if line.text != header]
    rows = [line for line in sample if re.fullmatch(r"\s*-?\d+(?:,\d+(?:[eE][-+]?\d+)?)?\s*", line.text)]
    if len(rows) < len(sample):
        if len(names) != len(split_cells(sample[0].text, ",")):
            _reject_dual_use_commas(sample)
        return False
    integer_digits, _, fraction_digits = zip(*(line.text.strip().partition(",") for line in rows), strict=True)
    steps = {float(b) - float(a) for a, b in pairwise(integer_digits)}
    if len(rows) >= _MIN_INDEX_ROWS and len(steps) == 1 and min(steps) > 0:
        return False
    has_two_names = len(names) == 2 and bool(names[1])
    # A comma with a space after it may belong to a title, as in "Distance, nm".
    has_header = has_two_names and ", " not in header
    # No program writes the integer 5 as 05, or 0 as -0.
    ambiguous_rows = [line for line in rows if re.search(r",0\d|-0,", line.text)]
    if ambiguous_rows and not has_header:
        return True
    # Fractional digits either have a fixed length or no trailing zero.
    has_trailing_zero = any(re.fullmatch(r"\d+0", digits) for digits in fraction_digits)
    if not has_header and not (has_two_names and has_trailing_zero and len(set(map(len, fraction_digits))) > 1):
        # Tenths include the digits 8 and 9, unless they are halves or the integer part is constant.
        digits_vary = len(set(fraction_digits)) > 1 and max(fraction_digits) > "2"
        has_constant_integer = digits_vary and not re.search(rf"(?m)^ *(?!{integer_digits[0]},)-?\d+,", text)
        has_decimal_pattern = has_constant_integer or set(fraction_digits) == {"0", "5"}
        is_suspect = has_decimal_pattern or (titles and not has_two_names) or kind == "features"
        ambiguous_rows = [line for line in rows if is_suspect or re.search(r",(?:\d\d|[89])", line.text)]
    if ambiguous_rows and kind != "states":
        raise LineError(
            ambiguous_rows[0].number,
            f"{quote_text(ambiguous_rows[0].text)} may be one number with a decimal comma, or two integers. "
            "Save with decimal points; for two columns, add the header 'a,b' (no space) or give kind='states'.",
        )
    return False


def _reject_dual_use_commas(sample: list[Line]) -> None:
    for line in sample:
        if re.fullmatch(r"-?\d+,\d+(?:, ?-?\d+,\d+)+", line.text) and re.search(r",0\d|-0,", line.text):
            raise LineError(
                line.number,
                f"{quote_text(line.text)} seems to have commas both inside and between its numbers. "
                "Save the file with decimal points, or with semicolons between the columns.",
            )


def _reject_thousands_points(sample: list[Line], separator: str | None) -> None:
    """Raise if a column has values such as 84, 372 and 2.011, which may all be integers."""
    sample_text = "\n".join(line.text for line in sample)
    n_points = sample_text.count(".")
    if not n_points or len(re.findall(r"(?<![\d.])[1-9]\d{0,2}\.\d{3}(?![\deE])", sample_text)) < n_points:
        return
    for column in zip(*(split_row(line.text, separator) for line in sample), strict=False):
        point_cells = [Line(line.number, cell) for line, cell in zip(sample, column, strict=True) if "." in cell]
        if point_cells and sum(re.fullmatch(r"[1-9]\d{0,2}", cell) is not None for cell in column) > 1:
            raise messages.make_thousands_error(point_cells[0], ".")


def _make_no_data_error(titles: list[Line]) -> TableError:
    for line in titles[1:] + titles[:1]:
        cells = split_any_separator(line.text)
        has_number = any(re.match(r"[-+(]?\.?\d", cell) for cell in cells)
        if has_number and len(cells) == len(split_any_separator(titles[-1].text)):
            return messages.make_row_error(line, cells)
    content = f"only text such as {quote_text(titles[-1].text)} (line {titles[-1].number})" if titles else "no frames"
    return TableError(f" holds {content}; expected a row of numbers for each frame. Check that it is the right file.")


def split_any_separator(line: str) -> list[str]:
    """Split a line whose separator is unknown."""
    return split_cells(line, next((mark for mark in (";", "\t", "|", ",") if mark in line), None))


def find_data_end(text: str, dialect: TableDialect, *, is_fixed_format: bool) -> tuple[int, list[str]]:
    """Return the offset at which the complete lines end, and a warning if a truncated row follows.

    Editors and spreadsheets also omit the final line feed, so the last row is dropped only if it is detectably short.
    """
    start = text.rfind("\n") + 1
    last_line = text[start:]
    if is_blank(last_line) or is_comment(last_line):
        return start, []
    sample_start = max(dialect.offset, start - max(_SAMPLE_CHARACTERS, 5 * len(dialect.first_row.text)))
    previous_lines = text[sample_start:start].split("\n")[sample_start > dialect.offset :][-_SAMPLE_ROWS:]
    rows = [line for line in previous_lines if not is_blank(line) and not is_comment(line)]
    if start <= dialect.offset or not _is_truncated(last_line, rows, dialect, is_fixed_format):
        return len(text), []
    return start, [messages.format_truncation_warning(Line(text.count("\n") + 1, last_line))]


def _is_truncated(last_line: str, rows: list[str], dialect: TableDialect, is_fixed_format: bool) -> bool:
    def split_values(line: str) -> list[str]:
        return [cell for cell in split_row(line, dialect.separator) if cell]

    cells = split_values(last_line)
    if not cells or not all(map(is_number, cells[:-1])) or not is_number(cells[-1].lstrip('"') + "0"):
        return False
    if len(cells) != dialect.n_columns or not is_number(cells[-1]):
        return len(cells) <= dialect.n_columns
    # In a fixed format, the text after the integer part of the last value has the same length in every row.
    *suffixes, last_suffix = ("".join(split_values(line)[-1:]).lstrip("+-0123456789") for line in (*rows, last_line))
    is_padded = is_fixed_format or any(re.search(r"[.,]\d+0$|[eE]", suffix) for suffix in suffixes)
    if is_padded and len({len(suffix) for suffix in suffixes}) == 1:
        return len(last_suffix) < len(suffixes[0])
    # GROMACS also writes numbers of any length, aligned to the right of fixed columns.
    is_aligned = len(rows) > 1 and len({len(line) for line in rows}) == 1 and all(line[:2] == "  " for line in rows)
    return is_aligned and len(last_line.rstrip()) < len(rows[0].rstrip())
