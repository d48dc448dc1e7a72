"""The entry point of the table readers, which detects the format and dispatches to its parser."""

import io
import re
from pathlib import PurePath

from distmarkov.errors import DistmarkovError, TooLargeError, require_choice
from distmarkov.sources.readers.reader import ArrayOptions
from distmarkov.sources.readers.tables.body import read_body
from distmarkov.sources.readers.tables.dialect import detect_dialect
from distmarkov.sources.readers.tables.header import find_header, validate_titles
from distmarkov.sources.readers.tables.messages import LineError, TableError
from distmarkov.sources.readers.tables.plain import read_plain
from distmarkov.sources.readers.tables.plumed import is_colvar, read_colvar
from distmarkov.sources.readers.tables.table import ParsedTable, build_table
from distmarkov.sources.readers.tables.xvg import has_grace_labels, read_xvg

MAX_BYTES = 2**31


def _decode_text(data: bytes, name: str) -> str:
    """Decode `data` as UTF-8, and convert all line endings to line feeds."""
    if len(data) > MAX_BYTES:
        raise TooLargeError(
            f"{name} has {len(data):,} bytes; the limit for a text table is {MAX_BYTES:,}. "
            "Split it into several files and list them as one trajectory's segments, or save it as .npy."
        )
    # Comments often contain paths in a local encoding. A replacement character never parses as a number.
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace").read()
    if (offset := text.find("\0")) >= 0:
        raise LineError(
            text.count("\n", 0, offset) + 1,
            "a zero byte shows that the file is UTF-16 ('Unicode text'), binary or damaged. Save it as UTF-8 text.",
        )
    return re.sub(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\(B)", "", text) if "\x1b" in text else text  # terminal colour codes


def read_table(data: bytes, name: str, kind: str | None = None, options: ArrayOptions | None = None) -> ParsedTable:
    """Read a PLUMED COLVAR, GROMACS xvg, CSV, TSV or state file, or plain columns of numbers.

    Parameters
    ----------
    data : bytes
        The whole file as UTF-8, at most `MAX_BYTES` long.
    name : str
        The file's path, used for its suffix and in messages.
    kind : {"features", "states"}, optional
        By default, COLVAR and xvg files contain features, ``.dtraj`` files contain states, and any other file
        contains states if every value is an integer of at least -1.
    options : ArrayOptions, optional
        The options `header`, `time_column`, `columns` and `periodic_columns` of `ingest`.

    Returns
    -------
    ParsedTable
        The values, column names, times and segment boundaries.

    Raises
    ------
    DistmarkovError
        If the table is too large, malformed or ambiguous.

    Examples
    --------
    >>> table = read_table(b"Time (ns);d\\r\\n0;1,5\\r\\n0,1;2,25\\r\\n", "run.csv")
    >>> table.columns, table.values.tolist(), table.times.tolist()
    (['d'], [[1.5], [2.25]], [0.0, 100.0])
    """
    suffix, options = PurePath(name).suffix.lower(), options or ArrayOptions()
    if kind is not None:
        require_choice("kind", kind, ("features", "states"))
    elif suffix == ".dtraj":
        kind = "states"
    try:
        text, is_spreadsheet = _decode_text(data, name), suffix in (".csv", ".tsv")
        dialect = detect_dialect(text, kind, options.header, is_spreadsheet=is_spreadsheet)
        if (is_plumed := is_colvar(dialect)) or suffix == ".xvg" or has_grace_labels(dialect):
            validate_titles(dialect)
            body = read_body(text, dialect, is_fixed_format=True)
            roles, kind = (read_colvar if is_plumed else read_xvg)(dialect, body), kind or "features"
        else:
            header = find_header(dialect, options.header, is_spreadsheet=is_spreadsheet)
            roles = read_plain(dialect, header, read_body(text, dialect, is_fixed_format=False), options)
        del text  # release its memory before the values are copied
        return build_table(roles, name, kind, options)
    except TableError as error:
        raise DistmarkovError(f"{name}{error}") from None
