"""Column roles and periodic fields in PLUMED COLVAR files."""

import math
import re

from distmarkov.errors import format_items
from distmarkov.sources.readers.tables.body import TableBody
from distmarkov.sources.readers.tables.dialect import TableDialect
from distmarkov.sources.readers.tables.messages import LineError, quote_text
from distmarkov.sources.readers.tables.table import ColumnRoles
from distmarkov.sources.readers.tables.text import Line, is_number


def _parse_directive(line: Line, keyword: str) -> list[str] | None:
    """Return the words after ``#! KEYWORD``, ignoring separators that a spreadsheet added, or None for other lines."""
    match = re.match(rf'[\s"]*#![\s",;|]*{keyword}\b', line.text, re.IGNORECASE)
    return re.findall(r'(?:[^\s",;|]|(?<=\d),(?=\d))+', line.text[match.end() :]) if match else None


def is_colvar(dialect: TableDialect) -> bool:
    """Test whether the header has a ``#! FIELDS`` line. Raise for a PLUMED header without one."""
    if any(_parse_directive(line, "FIELDS") is not None for line in dialect.comments):
        return True
    for line in dialect.comments:
        if _parse_directive(line, "SET") is not None:
            raise LineError(line.number, "there is a '#! SET' but no '#! FIELDS' to name the columns. Restore it.")
    return False


def read_colvar(dialect: TableDialect, body: TableBody) -> ColumnRoles:
    """Name the columns, and parse the periods."""
    # A run that was killed before its first row leaves a header without rows, so use the last.
    header = next(line for line in reversed(dialect.comments) if _parse_directive(line, "FIELDS") is not None)
    fields = _parse_directive(header, "FIELDS") or []
    if len(fields) != dialect.n_columns:
        raise LineError(
            dialect.first_row.number,
            f"{quote_text(dialect.first_row.text)} has {dialect.n_columns} values, and the FIELDS of line "
            f"{header.number} name {len(fields)}; expected equal counts. Correct the header, or wait for a full row.",
        )
    keys = [name.casefold() for name in fields]
    if "height" in keys and any(name.startswith("sigma_") for name in keys):
        raise LineError(header.number, "these are metadynamics hills; expected frames. Pass the run's COLVAR file.")
    time_columns = [index for index, name in enumerate(keys) if name == "time"]
    periods = _parse_periods([line for line in dialect.comments if line.number > header.number])
    # The elements t.1 and t.2 of a vector share the range of t.
    period_keys = [name if name in periods else re.sub(r"(?:\.\d+)+$", "", name) for name in keys]
    return ColumnRoles(
        body,
        fields,
        time_columns,
        dict.fromkeys(time_columns, "ps"),
        periods={index: periods[key] for index, key in enumerate(period_keys) if key in periods},
        restarts=_find_restarts(body, header, keys),
        notes=["times are in ps, PLUMED's default; give dt if the run set other UNITS." for _ in time_columns],
    )


def _find_restarts(body: TableBody, header: Line, fields: list[str]) -> list[int]:
    rows = []
    for row, line in body.text_lines:
        if (words := _parse_directive(line, "FIELDS")) is not None:
            if [name.casefold() for name in words] != fields:
                raise LineError(
                    line.number,
                    f"the restart has the fields {format_items(words)}; expected those of line {header.number}, "
                    f"{format_items(fields)}. Split the file here.",
                )
            rows.append(row)
    return rows


def _parse_periods(comments: list[Line]) -> dict[str, float]:
    """Return the period of each field that has ``#! SET min_x`` and ``#! SET max_x``."""
    bounds: dict[str, dict[str, Line]] = {}
    for line in comments:
        key, *value = _parse_directive(line, "SET") or [""]
        side, _, name = key.casefold().partition("_")
        if side in ("min", "max"):
            bounds.setdefault(name, {})[side] = Line(line.number, "".join(value))
    periods = {}
    for name, limits in bounds.items():
        periods[name] = _parse_bound(limits["max"]) - _parse_bound(limits["min"]) if len(limits) == 2 else math.nan
        if not 1e-30 < periods[name] < math.inf:
            raise LineError(
                max(limits.values()).number,
                f"the periodic field {name} has no range; expected a SET min_{name} below a SET max_{name}. "
                "Correct the header.",
            )
    return periods


def _parse_bound(line: Line) -> float:
    """Evaluate a bound such as ``-pi``, ``2*pi``, ``pi/2`` or ``0.5``."""
    text = line.text.casefold().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if is_number(text):
        return float(text)
    if match := re.fullmatch(r"([-+]?)(?:(\d+(?:\.\d*)?)\*?)?pi(?:/([1-9]\d*))?", text):
        return float(match[1] + (match[2] or "1")) * math.pi / float(match[3] or 1)
    raise LineError(line.number, f"the bound is {quote_text(line.text)}; expected a number or a multiple of pi.")
