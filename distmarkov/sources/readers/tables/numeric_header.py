"""Detection of the integer column names that pandas writes, which resemble a first frame."""

import re

import numpy as np

from distmarkov.sources.readers.column_roles import has_constant_step
from distmarkov.sources.readers.tables.messages import LineError, quote_text
from distmarkov.sources.readers.tables.text import Line, is_number, parse_number, split_row

_MIN_VALUES = 20


def is_numeric_header(
    sample: list[Line],
    separator: str | None,
    comments: list[Line],
    header: bool | None,
    is_spreadsheet: bool,
    warnings: list[str],
) -> bool:
    """Test whether the first line of `sample` holds names, by the table in docs/tables.md. Raise if it is ambiguous."""
    if any(re.match(r'[\s"]*(?:@|#!)', line.text) for line in comments):  # a Grace or PLUMED header
        return False
    if header is not None:
        return header
    first_line = sample[0]
    separator = separator or ("\t" if "\t" in first_line.text else None)
    names, *rows = (split_row(line.text, separator) for line in sample)
    if not all(map(str.isdecimal, names[not names[0] :])) or len(set(names)) < len(names) or not rows:
        return False
    if not names[0]:
        return bool(rows[0][0])
    is_repeated, is_range = rows[0] == names, names == [str(index) for index in range(len(names))]
    rows = [
        row for row in rows if len(row) == len(names) and all(map(is_number, row)) and (row != names or not row[1:])
    ]
    if not rows:
        return False
    values = np.array([[parse_number(cell) for cell in row] for row in [names, *rows]])
    has_time_column = len(names) > 1 and len(rows) > 2 and all(map(has_constant_step, (values[:, 0], values[:3, 0])))
    is_large = values[1:].size >= _MIN_VALUES
    float_columns = [column for column in zip(*rows, strict=True) if all(re.search("[.,eE]", cell) for cell in column)]
    cells = [cell.replace(",", ".") for column in float_columns for cell in column]
    # Python's repr, and a format that pads with zeros, never write a frame's value as a bare integer.
    is_repr = all(cell == repr(parse_number(cell)) for cell in cells) and any(len(cell) > 16 for cell in cells)
    is_padded = any(re.search(r"\.\d*0(?:$|[eE])", cell) for cell in cells)
    if has_time_column or (not float_columns and not np.array_equal(values, np.rint(values))):
        is_suspect = is_range and (is_repr or is_padded)
    elif float_columns and is_range:
        if is_repr or (is_padded and (is_spreadsheet or names[1:])) or (separator and float_columns[1:]):
            return True
        is_suspect = is_large and (is_spreadsheet or len(names) > 1)
    elif is_range:
        if len(names) > 2 and is_large and not (values[1:] == values[0, -1]).any():
            return True
        is_suspect = is_spreadsheet or len(names) > 3
    elif len(float_columns) == len(names) > 1 and (is_repr or is_padded):
        return True
    else:
        is_suspect = is_large and len(names) > 1 and values[0].min() > values[1:].max() + 1
    if not is_suspect or comments:  # pandas writes no comments
        return False
    message = (
        f"{quote_text(first_line.text)} may be a frame, or the numbers that pandas writes as column names. "
        "Give header=False if it is a frame, and header=True if it holds names."
    )
    if is_large and not is_repeated:
        raise LineError(first_line.number, message)
    warnings.append(f"line {first_line.number} is read as a frame, but {message}")
    return False
