"""Parsing of each table format, and rejection of malformed tables."""

import io

import numpy as np
import pandas as pd
import pytest

from distmarkov.errors import DistmarkovError, TooLargeError
from distmarkov.sources.readers import tables
from distmarkov.sources.readers.tables import read_table

FIELDS = "#! FIELDS time a b\n"
AXES = '@    xaxis  label "Time (ps)"\n@    yaxis  label "RMSD"\n@TYPE xy\n'


def read_text(text, name="table.dat", kind=None):
    return read_table(text.encode(), name, kind)


@pytest.mark.parametrize(
    ("name", "columns", "step", "n_rows"),
    [
        ("COLVAR_muller_brown", ["p.x", "p.y", "p.z", "ene"], 2, 5001),
        ("gyrate.xvg", ["Rg", "RgX", "RgY", "RgZ"], 10, 4001),
        ("rmsd.xvg", ["RMSD (nm)"], 10, 4001),
        ("state_A.dat", ["n1h", "n2h", "o1h", "o2h", *(f"c{n}{x}" for n in range(1, 7) for x in "cnoh")], 4, 51),
    ],
)
def test_reads_plumed_and_gromacs_output(data_directory, name, columns, step, n_rows):
    content = (data_directory / "tables" / name).read_bytes()
    rows = [[float(word) for word in line.split()] for line in content.splitlines() if line[:1] not in b"#@"]
    table = read_table(content, name, None)
    assert table.columns == table.sites == columns
    assert table.values.tolist() == [row[1 : 1 + len(columns)] for row in rows]
    assert table.times.tolist() == list(range(0, step * n_rows, step))
    assert bool(table.biases) == name.startswith("COLVAR")


@pytest.mark.parametrize("name", ["COLVAR_muller_brown", "gyrate.xvg", "rmsd.xvg", "state_A.dat"])
def test_drops_last_row_truncated_at_any_byte(data_directory, name):
    lines = (data_directory / "tables" / name).read_bytes().splitlines(keepends=True)[:40]
    header, all_values = b"".join(lines[:-1]), read_table(b"".join(lines), name, None).values
    for length in range(len(lines[-1])):
        prefix = lines[-1][:length]
        table = read_table(header + prefix, name, None)
        is_complete = prefix.split() == lines[-1].split()
        assert np.array_equal(table.values, all_values if is_complete else all_values[:-1])
        assert any("incomplete" in warning for warning in table.warnings) == bool(prefix.strip() and not is_complete)


@pytest.mark.parametrize(
    ("text", "states"),
    [
        ("7\n", [[7]]),
        ("7", [[7]]),
        ("0 1 2\n", [[0, 1, 2]]),
        ("# discrete trajectory\n# lag 1\n3\n-1\n1000000000\n", [[3], [-1], [10**9]]),
        ("3.000000000000000000e+00\n1.000000000000000000e+01\n", [[3], [10]]),
        ("# two sites\n0 1\n1 1 # late\n", [[0, 1], [1, 1]]),
        ("0,1\n1,12\n", [[0, 1], [1, 12]]),
        ("12\n10\n11\n1", [[12], [10], [11], [1]]),
        ("Run 3 at 300 K\n4\n5\n", [[4], [5]]),
        ("States of gates\n4 0 1\n5 1 1\n", [[4, 0, 1], [5, 1, 1]]),
        ("#Frame Cnum\n1 4\n2 4\n3 0\n", [[4], [4], [0]]),
        ("frame states\n1 4\n2 4\n", [[4], [4]]),
        ("# time series\n2 4\n1 4\n", [[2, 4], [1, 4]]),
    ],
)
def test_reads_state_file(text, states):
    table = read_text(text, kind="states")
    assert table.values.dtype == np.int64
    assert table.values.tolist() == states
    assert table.times is None
    assert not table.warnings


def test_columns_of_states_are_sites():
    assert read_text("0 1\n1 1\n").sites == [0, 1]
    assert read_text("# gate1 gate2\n0 1\n1 1\n").sites == ["gate1", "gate2"]
    assert read_text("a,a,a (2)\n0,1,2\n").sites == ["a", "a (2)", "a (2) (2)"]


@pytest.mark.parametrize(
    ("text", "name", "kind", "dtype"),
    [
        ("1\n2\n", "a.txt", None, np.int64),
        ("1\n2\n", "a.txt", "features", np.float64),
        ("1\n-2\n", "a.txt", None, np.float64),
        ("1\n2.5\n", "a.csv", None, np.float64),
        (FIELDS + "0 1 2\n", "COLVAR", None, np.float64),
        (FIELDS + "0 1 2\n", "COLVAR", "states", np.int64),
        ("0 1\n", "a.XVG", None, np.float64),
    ],
)
def test_infers_kind_from_format_and_values(text, name, kind, dtype):
    assert read_text(text, name, kind).values.dtype == dtype


def test_concatenated_files_start_segments():
    assert read_text("# run 1\n0\n1\n# a remark\n1\n# run 2\n2\n").restarts == [3]
    table = read_text("\ufeffTime (ps),d\n0,0.5\n1,0.6\n\ufeffTIME (ps),d\n0,0.7\n")
    assert (table.restarts, table.times.tolist(), table.values.ravel().tolist()) == ([2], [0, 1, 0], [0.5, 0.6, 0.7])


@pytest.mark.parametrize(
    ("low", "high", "quarter"),
    [("-pi", "pi", np.pi / 2), ("0", "2*pi", np.pi / 2), ("-1.5", "2.5", 1), ("0", "pi/2", np.pi / 8)],
)
def test_colvar_periodic_column_becomes_cosine_and_sine(low, high, quarter):
    table = read_text(f"{FIELDS}#! SET min_a {low}\n#! SET max_a {high}\n#! SET other 1\n0 0 5\n1 {quarter!r} 6\n")
    assert table.columns == ["cos(a)", "sin(a)", "b"]
    assert table.sites == ["a", "a", "b"]
    np.testing.assert_allclose(table.values, [[1, 0, 5], [0, 1, 6]], atol=1e-15)


def test_colvar_restarts_keep_every_row():
    table = read_text(f"{FIELDS}{FIELDS}0 1 2\n1 3 4\n{FIELDS}1 3 4\n2 5 6\n3 7{FIELDS}0 8 9\n{FIELDS}#! FIELDS ti")
    assert table.restarts == [2, 4]
    assert table.times.tolist() == [0, 1, 1, 2, 0]
    assert table.values[:, 0].tolist() == [1, 3, 3, 5, 8]
    assert len(table.warnings) == 1
    assert "line 8, '3 7', is incomplete" in table.warnings[0]


@pytest.mark.parametrize("bias", [0, 0.1])
def test_colvar_excludes_bias_columns_and_warns_if_nonzero(bias):
    table = read_text(
        f"#! FIELDS time d.x biased m.bias m.other opes.rct r.d_cntr\n0 1 2 0 4 nan 6\n1 1 2 {bias} 4 0 6\n"
    )
    assert table.columns == ["d.x", "biased"]
    assert table.biases == ["m.bias"] * bool(bias)


def test_colvar_without_time_field_has_no_times():
    table = read_text("#! FIELDS a b\n0 1\n")
    assert (table.times, table.ticks, table.columns) == (None, None, ["a", "b"])


@pytest.mark.parametrize(
    ("label", "picoseconds"),
    [("Time (fs)", 1e-3), ("Time (ns)", 1e3), (r"Time (\xm\f{}s)", 1e6), (r"Time (\mus)", 1e6), ("t [µs]", 1e6)],
)
def test_xvg_times_are_converted_to_picoseconds(label, picoseconds):
    assert read_text(f'@ xaxis label "{label}"\n@ xaxis label char size 2\n0 5\n2 6\n').times.tolist() == [
        0,
        2 * picoseconds,
    ]


@pytest.mark.parametrize(
    "header", ["", '@ xaxis label "Time"\n', '@ xaxis label "Frame"\n', '@ xaxis label "Time (10 ps)"\n']
)
def test_xvg_without_a_unit_has_no_times(header):
    table = read_text(header + "0 5\n2 6\n", "a.xvg")
    assert (table.times, table.ticks.tolist(), table.values.tolist()) == (None, [0, 2], [[5], [6]])


@pytest.mark.parametrize(("start", "step", "digits"), [(999_000, 25, "g"), (999_000, 2, "g"), (0, 0.0025, ".3f")])
def test_restores_times_printed_with_few_digits(start, step, digits):
    def round_trip_times(frames):
        printed_times = [format(np.float32(start + step * frame), digits) for frame in frames]
        return [float(time) for time in printed_times], read_text(
            AXES + "".join(f"{x} 0.5\n" for x in printed_times)
        ).times.tolist()

    assert round_trip_times(range(2000))[1] == pytest.approx(start + step * np.arange(2000), rel=1e-12)
    printed_times, times = round_trip_times(np.delete(np.arange(2000), 1500))
    assert times == printed_times


def test_missing_frames_are_not_corrected_as_rounding():
    frames = np.flatnonzero(np.random.default_rng(0).random(2000) < 1 / 1.1)
    assert read_text(AXES + "".join(f"{frame} 0.5\n" for frame in frames)).times.tolist() == frames.tolist()


def test_xvg_columns_are_named_by_legend_or_y_label():
    assert read_text(AXES + '@ legend string 1 "b"\n0 1 2 3\n').columns == ["RMSD 1", "b", "RMSD 3"]


def test_xvg_data_sets_are_segments():
    table = read_text(f"{AXES}0 1\n1 2\n&\n0 3\n1 4\n{AXES}1 4\n&\n")
    assert (table.restarts, table.values.ravel().tolist()) == ([2, 4], [1, 2, 3, 4, 4])


def test_xvg_graphs_of_eigenvectors_are_columns():
    table = read_text(
        '@ with g0\n@ g0 on\n@ yaxis  label "vec 1"\n0 1\n1 2\n&\n'
        '@ with g1\n@ g1 on\n@ xaxis  label "Time (ns)"\n@ yaxis  label "vec 2"\n0 3\n1 4\n&\n'
    )
    assert (table.columns, table.values.tolist()) == (["vec 1", "vec 2"], [[1, 3], [2, 4]])
    assert (table.times.tolist(), table.restarts) == ([0, 1000], [])


def test_xvg_of_two_projections_has_no_time_column():
    table = read_text('@ xaxis label "projection on eigenvector 1 (nm)"\n@ yaxis label "second"\n0.5 1\n-0.2 2\n')
    assert (table.values.tolist(), table.times, table.ticks) == ([[0.5, 1], [-0.2, 2]], None, None)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("names", [None, ["phi 1", "d, e"]])
@pytest.mark.parametrize("index", [True, False])
def test_reads_pandas_output(separator, names, index):
    values = np.random.default_rng(0).normal(size=(4, 2))
    text = pd.DataFrame(values, columns=names).to_csv(sep=separator, index=index, decimal=".,"[separator == ";"])
    table = read_text(text, "a.csv")
    assert table.values.tolist() == values.tolist()
    assert table.columns == (names or ["0", "1"])


@pytest.mark.parametrize(
    "text",
    [
        '"","a","b"\n"1",0.5,2\n"2",1.5,3\n',
        '"a" "b"\n"1" 0.5 2\n"2" 1.5 3\n',
        "a b\n1 0.5 2\n2 1.5 3\n",
        "a\tb\n1\t0.5\t2\n2\t1.5\t3\n",
        "a,b\n1,0.5,2\n2,1.5,3\n",
        '"a";"b"\n"1";0,5;2\n"2";1,5;3\n',
        ",Unnamed: 0,a,b\n1,1,0.5,2\n2,2,1.5,3\n",
        "#,a,b\n1,0.5,2\n2,1.5,3\n",
        "run,Frame #,a,b\n7,1,0.5,2\n7,2,1.5,3\n",
    ],
)
def test_index_columns_are_not_features(text):
    table = read_text(text, "a.csv")
    assert (table.columns, table.values.tolist()) == (["a", "b"], [[0.5, 2], [1.5, 3]])
    assert (table.times, table.ticks.tolist()) == (None, [1, 2])


@pytest.mark.parametrize(
    ("header", "picoseconds"),
    [
        ("step,time_ns,d", 1e3),
        ("frame,t/fs,d", 1e-3),
        ('#"Step","Time (ps)","d"', 1),
        ("step,time,d\n,ns,nm", 1e3),
        ("step,time,d\n[-],[us],[nm]", 1e6),
        ("Elapsed Time (s),Time (ps),d", 1),
        ("frame,time,d", None),
    ],
)
def test_time_column_gives_times_only_with_a_unit(header, picoseconds):
    table = read_text(f"{header}\n0,0,0.5\n1,5,0.25\n", "a.csv")
    assert (table.columns, table.values.tolist()) == (["d"], [[0.5], [0.25]])
    assert (table.times if picoseconds else table.ticks).tolist() == [0, 5 * (picoseconds or 1)]
    assert (table.ticks if picoseconds else table.times) is None


def test_non_increasing_columns_with_time_like_names_are_features():
    table = read_text("T (K),residence time (ps),n\n300,4.5,3\n290,2.5,1\n310,7.5,2\n", "a.csv")
    assert (table.values.shape, table.times, table.ticks) == ((3, 3), None, None)


@pytest.mark.parametrize("line_format", ['"{}"\n', "{},,\n", '"{}";\n'])
def test_reads_space_separated_rows_saved_as_one_cell(line_format):
    table = read_text("".join(map(line_format.format, ["time a b", "0 0.5 2", "1 1.5 3"])))
    assert (table.columns, table.values.tolist()) == (["a", "b"], [[0.5, 2], [1.5, 3]])


def test_skipped_lines_are_reported_in_notes():
    table = read_text("First run\n1\n\n# remark\n2\n\n", "a.dtraj")
    assert (table.values.tolist(), table.sites, table.restarts) == ([[1], [2]], [0], [])
    assert "line 1, 'First run', is read as a title" in table.notes[0]


def test_reads_integer_column_names_after_time_column():
    assert read_text("time,41,42\n0,0.5,0.25\n", "a.csv").columns == ["41", "42"]


def test_first_column_with_constant_step_is_a_time_column():
    times, states = np.delete(np.arange(30) * 0.1, 12), np.random.default_rng(0).integers(3, size=29)
    file = io.BytesIO()
    np.savetxt(file, np.column_stack([times, states]))
    table = read_table(file.getvalue(), "a.dat", None)
    assert (table.values.ravel().tolist(), table.times, table.ticks.tolist()) == (states.tolist(), None, times.tolist())


def test_cyclic_states_are_not_a_time_column():
    states = [[n % 10, n % 2] for n in range(200)]
    assert read_text("".join(f"{a} {b}\n" for a, b in states)).values.tolist() == states


@pytest.mark.parametrize("header", ["", "d\n", "sep=;\nd\n"])
def test_reads_single_column_with_decimal_commas(header):
    assert read_text(header + "0,53\n1,05\n2\n", "a.csv").values.tolist() == [[0.53], [1.05], [2]]


def test_non_utf8_column_names_are_replaced_with_a_note():
    table = read_table("Time (µs),d (Å)\n0,0.5\n1,0.6\n".encode("cp1252"), "a.csv", None)
    assert (table.values.tolist(), table.times) == ([[0.5], [0.6]], None)
    assert any("not UTF-8" in note for note in table.notes)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        pytest.param("", "a.csv", "a.csv holds no frames", id="empty_file"),
        pytest.param("a,b\n", "a.csv", "only text such as 'a,b'", id="header_only"),
        pytest.param("time\n0\n1\n", "a.csv", "only time, index or bias columns", id="time_column_only"),
        pytest.param(
            "1\n2.5\n",
            "a.dtraj",
            r"a.dtraj, line 2: column 1 is 2.5; expected a whole number.*kind='features'",
            id="fractional_state",
        ),
        pytest.param("1\n\n-2\n", "a.dtraj", "line 3: column 1 is -2", id="negative_state"),
        pytest.param("1\n3000000000\n", "a.dtraj", "line 2: column 1 is 3000000000", id="state_overflow"),
        pytest.param("NA\n1\n", "a.dtraj", "line 1: column 1 is 'NA'", id="missing_first_state"),
        pytest.param("1O\n1\n", "a.dtraj", "line 1: column 1 is '1O'", id="letter_in_first_state"),
        pytest.param('a\n1\n""\n2\n', "a.csv", "line 3: column 1 is empty", id="quoted_empty_cell"),
        pytest.param("a,b\n1,2\n#N/A,3\n", "a.csv", "line 3: column 1 is '#N/A'", id="spreadsheet_error"),
        pytest.param("a,b\n1,x\n2,3\n", "a.csv", "line 2: column 2 is 'x'", id="text_in_first_row"),
        pytest.param("a,b\n1,x\n2,x\n", "a.csv", "line 2: column 2 is 'x'.*remove a column of text", id="text_column"),
        pytest.param("a,b\n1,2\nTotal,3", "a.csv", "line 3: column 1 is 'Total'", id="totals_row"),
        pytest.param("a,b\n1,2\n3,nan\n", "a.csv", "line 3: column 2 is nan", id="nan"),
        pytest.param("a,b\n1,2\n3,1e39\n", "a.csv", r"line 3: column 2 is 1e\+39", id="float32_overflow"),
        pytest.param("time,b\n1,2\ninf,1\n", "a.csv", "line 3: column 1 is inf", id="infinite_time"),
        pytest.param("a,b,c\n1,,2\n3,4,5\n", "a.csv", "line 2: column 2 is empty", id="empty_cell_below_header"),
        pytest.param("a\tb\n1\t\n2\t\n", "a.tsv", "line 2: column 2 is empty", id="empty_named_column"),
        pytest.param("1,,2\n3,4,5\n", "a.csv", "line 1: column 2 is empty", id="empty_cell_in_first_row"),
        pytest.param("1,2,3\n3,,5\n", "a.csv", "line 2: column 2 is empty", id="empty_cell_in_later_row"),
        pytest.param("1 2\n3\n4 5\n", "a.txt", "line 2: '3' has 1 values, and line 1 has 2", id="short_row"),
        pytest.param(
            "a,b\n0,5,1,25\n",
            "a.csv",
            "line 2: '0,5,1,25' has 4 values, and line 1 has 2 names",
            id="decimal_commas_in_two_columns",
        ),
        pytest.param(
            "a,b\n1,5,25\n1,6,75\n",
            "a.csv",
            "line 2: '1,5,25' has 3 values, and line 1 has 2 names",
            id="decimal_commas_in_one_column",
        ),
        pytest.param("0,05,1,25\n0,5,1,75\n", "a.csv", "line 1: '0,05,1,25'", id="dual_use_commas"),
        pytest.param(
            "0,53\n1,61\n",
            "a.csv",
            "line 1: '0,53' may be one number with a decimal comma, or two",
            id="ambiguous_comma",
        ),
        pytest.param(
            "a\tb\n1\t2,011\n2\t84\n",
            "a.tsv",
            "line 2: '2,011' may be a fraction, or the integer 2011",
            id="thousands_comma",
        ),
        pytest.param("a\n84\n372\n2.011\n", "a.tsv", "line 4: '2.011' may be a fraction", id="thousands_point"),
        pytest.param(
            "a;b\n990;0,5\n1.000;0,5\n",
            "a.csv",
            "line 3: '1.000' and '0,5' .line 2. mix commas and points",
            id="mixed_decimal_marks",
        ),
        pytest.param(
            'a,b\n1,2\n1,"1,894.16"\n', "a.csv", "line 3: column 2 is '1,894.16'.*thousands", id="quoted_thousands"
        ),
        pytest.param('a,b\n1,2\n"3,4\n5",6\n', "a.csv", "line 3: column 1 is '\"3'", id="multiline_cell"),
        pytest.param("traj,a\n0,1\n0,2\n1,1\n", "a.csv", "line 4: 'traj' changes from 0 to 1", id="several_runs"),
        pytest.param(
            "\ufeff1\n".encode("utf-16-le").decode("latin-1"), "a.txt", "UTF-16.*Save it as UTF-8", id="utf16"
        ),
        pytest.param(
            FIELDS + "0 1\n1 2\n",
            "COLVAR",
            "line 2: '0 1' has 2 values, and the FIELDS of line 1 name 3",
            id="colvar_field_count",
        ),
        pytest.param(
            FIELDS + "0 1 2\n#! FIELDS time b a\n1 2 3\n",
            "COLVAR",
            "line 3: the restart has the fields time, b, a",
            id="colvar_restart_fields",
        ),
        pytest.param(
            FIELDS + "#! SET min_a -pi\n0 1 2\n",
            "COLVAR",
            "line 2: the periodic field a has no range",
            id="colvar_missing_bound",
        ),
        pytest.param(
            FIELDS + "#! SET min_a x\n#! SET max_a 1\n0 1 2\n",
            "COLVAR",
            "line 2: the bound is 'x'",
            id="colvar_invalid_bound",
        ),
        pytest.param(FIELDS + "0 x 2\n1 1 2\n", "COLVAR", "line 2: column 2 is 'x'", id="colvar_text_value"),
        pytest.param("#! SET min_a -pi\n0 1 2\n", "COLVAR", "no '#! FIELDS'", id="colvar_without_fields"),
        pytest.param("#! FIELDS time a sigma_a height biasf\n0 1 2 3 4\n", "HILLS", "hills", id="hills_file"),
        pytest.param(
            '@ xaxis label "Residue"\n1 0.5\n', "rmsf.xvg", "line 1: the x axis is 'Residue'", id="xvg_non_time_axis"
        ),
        pytest.param("@TYPE xydy\n1 0.5 0.1\n", "a.xvg", "error bars", id="xvg_error_bars"),
        pytest.param(
            AXES + '0 1\n@ xaxis label "Time (ns)"\n1 2\n',
            "a.xvg",
            r"line 5: .*'Time \(ns\)' differs from 'Time \(ps\)'",
            id="xvg_unit_change",
        ),
        pytest.param(
            AXES + '@ s0 legend "a"\n@ s1 legend "b"\n0 1\n&\n0 2\n',
            "a.xvg",
            "different runs or different quantities",
            id="xvg_different_legends",
        ),
        pytest.param(
            "@ with g0\n0 1\n&\n@ with g1\n5 2\n", "a.xvg", "line 5: this graph's times differ", id="xvg_graph_times"
        ),
    ],
)
def test_rejects_malformed_table_with_line_and_value(text, name, message):
    with pytest.raises(DistmarkovError, match=message):
        read_text(text, name)


def test_rejects_unknown_kind():
    with pytest.raises(DistmarkovError, match="Did you mean 'states'"):
        read_text("1\n", kind="state")


def test_rejects_file_above_size_limit(monkeypatch):
    monkeypatch.setattr(tables.reader, "MAX_BYTES", 4)
    assert len(read_text("1\n2\n").values) == 2
    with pytest.raises(TooLargeError, match="5 bytes"):
        read_text("1\n2\n3")


def test_restarts_and_error_lines_are_correct_across_chunks():
    rows = [f"{n} {n % 7}.5 2\n" for n in range(40_000)]
    text = FIELDS + "".join(rows[:25_000]) + "\n" + FIELDS + "".join(rows[25_000:])
    table = read_text(text)
    assert table.restarts == [25_000]
    assert np.array_equal(table.values[:, 0], np.arange(40_000) % 7 + 0.5)
    for invalid_cell in ("x", "nan"):
        with pytest.raises(DistmarkovError, match=f"line 39004: column 2 is '?{invalid_cell}"):
            read_text(text.replace("\n39000 3.5", f"\n39000 {invalid_cell}"))
