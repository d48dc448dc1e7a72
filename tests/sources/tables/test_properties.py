"""Property tests: the dialect of a table does not change its values, and corruption never creates rows."""

import re
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distmarkov.errors import DistmarkovError
from distmarkov.sources.readers.tables import body, read_table

HEADERS = {
    "a.csv": [["Time (ns)", "phi", "end to end"]],
    "COLVAR": [["#!", "FIELDS", "time", "phi", "d"]],
    "a.xvg": [["# gmx"], ['@ xaxis label "Time (ns)"'], ['@ s0 legend "phi"'], ['@ s1 legend "d"']],
}
# Two decimals cannot be mistaken for thousands.
two_column_rows = st.lists(
    st.tuples(*[st.integers(-(10**6), 10**6).map(lambda n: n / 100)] * 2), min_size=1, max_size=12
)


@st.composite
def serialize_table(draw, header, rows):
    """Draw the bytes of a table in a dialect that an editor or a spreadsheet might write."""
    separator = draw(st.sampled_from([",", ";", "\t", "|", ", ", "   "]))
    is_quoted, has_trailing_separator, has_blank_lines, has_title = (draw(st.booleans()) for _ in range(4))
    has_decimal_comma = draw(st.booleans()) and (is_quoted or "," not in separator)
    convert_case = draw(st.sampled_from([str, str.upper, str.lower]))

    def format_line(cells):
        cells = ['"{}"'.format(cell.replace('"', '""')) if is_quoted else cell for cell in cells]
        return separator.join(cells) + separator * has_trailing_separator

    lines = [format_line(["Results of the second run"]), format_line(["Temperature", "300"]), ""] * (
        has_title and len(header[0]) == 3
    )
    lines += [format_line(map(convert_case, cells)) for cells in header]
    for row in rows:
        lines += draw(st.lists(st.sampled_from(["", "  ", separator * 2]), max_size=2 * has_blank_lines))
        lines.append(format_line([cell.replace(".", ",") if has_decimal_comma else cell for cell in row]))
    newline = draw(st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]))
    return (newline.join(lines) + newline * draw(st.integers(0, 2))).encode(
        draw(st.sampled_from(["utf-8", "utf-8-sig"]))
    )


@pytest.mark.parametrize("name", HEADERS)
@settings(max_examples=150)
@given(values=two_column_rows, chunk_size=st.sampled_from([1, 40, 2**16]), data=st.data())
@pytest.mark.slow
def test_features_are_independent_of_dialect(name, values, chunk_size, data):
    rows = [[str(2 * n), *(f"{x:.2f}" for x in row)] for n, row in enumerate(values)]
    with mock.patch.object(body, "_CHUNK_CHARACTERS", chunk_size):
        table = read_table(data.draw(serialize_table(HEADERS[name], rows)), name, "features")
    assert table.values.tolist() == [list(row) for row in values]
    assert table.times.tolist() == [2 * n * (1 if name == "COLVAR" else 1000) for n in range(len(rows))]
    assert [column.lower() for column in table.columns] == ["phi", "end to end" if name == "a.csv" else "d"]
    assert not table.restarts
    assert not table.warnings


@settings(max_examples=100)
@given(states=st.lists(st.tuples(*[st.integers(-1, 10**9)] * 3), min_size=1, max_size=7), data=st.data())
def test_states_are_independent_of_dialect(states, data):
    content = data.draw(serialize_table([["# states"]], [list(map(str, row)) for row in states]))
    assert read_table(content, "a.dtraj", None).values.tolist() == [list(row) for row in states]


TOKENS = [
    *'\n\n\n\n\r\t ,,;|."#@&-e0123\ufeff\xa0\x0c\x1c\x85\u2212\u0663',
    *[
        "1.5",
        "1,5",
        "1 2\n",
        "1,2\n",
        "nan",
        "1e400",
        "1e308",
        "NA",
        "#N/A",
        "time",
        "t",
        "(ns)",
        "a",
        "run",
        "sep=;\n",
    ],
    *["#! FIELDS time a\n", "#! FIELDS", "#! SET min_a 0\n", "#! SET max_a ", "pi", "a.bias", "&\n", "@ with g1\n"],
    *['@ s1 legend "a"\n', '@ xaxis label "Time (ps)"\n', "@TYPE "],
]
NON_DIRECTIVE_TOKENS = [token for token in TOKENS if not token.startswith(("#!", "@ ", "@T"))]
texts = st.lists(st.sampled_from(TOKENS), max_size=25).map("".join)


@settings(max_examples=600)
@given(
    content=texts.map(str.encode) | st.binary(max_size=30),
    name=st.sampled_from(["a.csv", "a.xvg", "a.dtraj", "COLVAR", ""]),
    kind=st.sampled_from([None, "features", "states"]),
)
@pytest.mark.slow
def test_arbitrary_input_is_parsed_consistently_or_rejected(content, name, kind):
    with suppress(DistmarkovError):
        table = read_table(content, name, kind)
        n_rows, n_columns = table.values.shape
        lines = re.split(r"[\r\n]", content.decode(errors="replace"))
        assert 0 < n_rows <= sum(re.match(r"[^#@&]*\d", line) is not None for line in lines)
        assert 0 < n_columns == len(set(table.columns)) == len(table.sites)
        assert np.isfinite(table.values).all()
        assert all(0 < row < n_rows for row in table.restarts)
        assert all(times is None or times.shape == (n_rows,) for times in (table.times, table.ticks))


@pytest.mark.parametrize("separator", [",", ";", " "])
@settings(max_examples=200)
@given(
    insertion=st.lists(st.sampled_from(NON_DIRECTIVE_TOKENS), max_size=3).map("".join),
    row=st.integers(0, 3),
    offset=st.integers(0, 9),
)
def test_corrupting_one_row_leaves_other_rows_unchanged(separator, insertion, row, offset):
    lines = [f"{n}.25{separator}{n}.75" for n in (7, 5, 9, 6, 8)]
    lines[row] = lines[row][:offset] + insertion + lines[row][offset:]
    content = "\n".join([f"x{separator}y", *lines, ""]).encode()

    def try_read_values():
        try:
            return read_table(content, "a.csv", "features").values.tolist()
        except DistmarkovError:
            return None

    values = try_read_values()
    with mock.patch.object(body, "_parse_with_numpy", return_value=None):
        assert try_read_values() == values
    if values is not None:
        expected = [[n + 0.25, n + 0.75] for n in (7, 5, 9, 6, 8)]
        assert values[:row] == expected[:row]
        assert values[row - 4 :] == expected[row + 1 :]
        assert len(values) <= 5 + insertion.count("\n") + insertion.count("\r")
