"""Column roles in GROMACS xvg files, which are input files of the plotting program Grace."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from distmarkov.sources.readers.column_names import is_possible_time_name, is_time_or_index_name, parse_time_unit
from distmarkov.sources.readers.tables.body import TableBody
from distmarkov.sources.readers.tables.dialect import TableDialect
from distmarkov.sources.readers.tables.messages import LineError, quote_text
from distmarkov.sources.readers.tables.table import ColumnRoles
from distmarkov.sources.readers.tables.text import Line

_LABEL = re.compile(r"(?:([xy])axis label|s(\d{1,9}) legend|legend string (\d{1,9})|(type)) (.*)", re.IGNORECASE)
_GRAPH = re.compile(r"with g\d+", re.IGNORECASE)
_ESCAPE = re.compile(r"\\(?:[A-Za-z]\{[^{}]*\}|[sSNx0-9+-])")


def _parse_command(line: Line) -> str:
    """Return the text after the @ of `line`, without quotes and with single spaces."""
    text = line.text.strip(' \t",;|')
    return " ".join(text[1:].replace('"', " ").split()) if text.startswith("@") else ""


def _parse_label(line: Line) -> tuple[str, Line] | None:
    """Return the key ("x", "y", "type" or a data set index) and the plain text of a label, or None."""
    if not (match := _LABEL.fullmatch(_parse_command(line))):
        return None
    # The text of a label is quoted; other commands, such as "xaxis label char size 1", set its style.
    if not match[4] and '"' not in line.text:
        return None
    key = (match[1] or match[2] or match[3] or match[4]).lower()
    return key, Line(line.number, _ESCAPE.sub("", re.sub(r"\\[x8]m|\\mu", "u", match[5])).strip())


def _parse_labels(lines: list[Line]) -> dict[str, Line]:
    return dict(filter(None, map(_parse_label, lines)))


def has_grace_labels(dialect: TableDialect) -> bool:
    """Test whether the header labels an axis or a data set."""
    return bool(_parse_labels(dialect.comments))


def read_xvg(dialect: TableDialect, body: TableBody) -> ColumnRoles:
    """Use the first column as time, and name the others by their legends."""
    labels = _parse_labels(dialect.comments)
    if "type" in labels and labels["type"].text.lower() not in ("xy", "nxy"):
        raise LineError(
            labels["type"].number,
            f"the data's type is {quote_text(labels['type'].text)}, which has error bars or sizes; expected xy. "
            "Pass a file with values for each frame.",
        )
    if any(_GRAPH.fullmatch(_parse_command(line)) and row < len(body.values) for row, line in body.text_lines):
        return _merge_graphs(dialect, body)
    _require_one_quantity(labels, body, dialect.n_columns - 1)
    x_label, y_label = (labels[axis].text if axis in labels else "" for axis in "xy")
    names = [x_label]
    for index in range(1, dialect.n_columns):
        legend = labels.get(str(index - 1))
        default_name = y_label if dialect.n_columns == 2 or not y_label else f"{y_label} {index}"
        names.append(legend.text if legend else default_name)
    restarts = [row for row, line in body.text_lines if line.text.lstrip(' \t"').startswith("&") or _parse_label(line)]
    if x_label.lower().startswith("projection on"):
        # gmx anaeig -2d plots one projection against another, with a row for each frame.
        return ColumnRoles(body, names, restarts=restarts)
    return _assign_time_column(ColumnRoles(body, names, restarts=restarts), labels.get("x"))


def _assign_time_column(roles: ColumnRoles, label: Line | None) -> ColumnRoles:
    text = label.text if label else ""
    if label and text and not (is_time_or_index_name(text) or is_possible_time_name(text)):
        raise LineError(label.number, f"the x axis is {quote_text(text)}; expected time. Write a row for each frame.")
    unit = parse_time_unit(text)
    return replace(roles, names=[text, *roles.names[1:]], time_columns=[0], units={0: unit} if unit else {})


def _require_one_quantity(labels: dict[str, Line], body: TableBody, n_columns: int) -> None:
    """Raise if data sets have different labels, since they are then not segments of one series."""
    later_labels = [entry for row, line in body.text_lines if row < len(body.values) and (entry := _parse_label(line))]
    has_sets = any(0 < row < len(body.values) and "&" in line.text for row, line in body.text_lines)
    for key, label in [*labels.items(), *later_labels]:
        if key.isdecimal() and n_columns and has_sets:
            key = str(int(key) % n_columns)
        first_label = labels.get(key, label)
        if label.text.casefold() != first_label.text.casefold():
            raise LineError(
                label.number,
                f"the label {quote_text(label.text)} differs from {quote_text(first_label.text)} in line "
                f"{first_label.number}, so the data sets may be different runs or different quantities. "
                "Use a file per run and a column per quantity.",
            )


def _merge_graphs(dialect: TableDialect, body: TableBody) -> ColumnRoles:
    """Convert the graphs of ``gmx anaeig -proj``, one per eigenvector over the same frames, to columns."""
    headers: dict[int, list[Line]] = {0: list(dialect.comments)}
    for row, line in body.text_lines:
        headers.setdefault(row, []).append(line)
    n_rows = len(body.values)
    starts = [
        row
        for row, lines in headers.items()
        if row == 0 or (row < n_rows and any(_GRAPH.fullmatch(_parse_command(line)) for line in lines))
    ]
    graphs = [body.values[start:stop] for start, stop in pairwise([*starts, n_rows])]
    names = [""]
    for start, graph in zip(starts, graphs, strict=True):
        if not np.array_equal(graph[:, 0], graphs[0][:, 0]):
            raise LineError(
                body.line_numbers[start],
                "this graph's times differ from the first graph's; expected the same frames. Use a file per run.",
            )
        label = _parse_labels(headers[start]).get("y")
        names += [label.text if label else ""] * (dialect.n_columns - 1)
    values = np.hstack([graphs[0], *(graph[:, 1:] for graph in graphs[1:])])
    roles = ColumnRoles(
        replace(body, values=values, line_numbers=body.line_numbers[: len(values)]),
        names,
        restarts=[row for row, line in body.text_lines if "&" in line.text],
        notes=[f"its {len(graphs)} graphs cover the same frames, and are read as columns."],
    )
    return _assign_time_column(roles, _parse_labels([line for lines in headers.values() for line in lines]).get("x"))
