"""Ambiguous tables are either read correctly or rejected."""

import numpy as np
import pandas as pd
import pytest

from distmarkov.errors import DistmarkovError
from distmarkov.sources.readers.reader import ArrayOptions
from distmarkov.sources.readers.tables import read_table

RNG = np.random.default_rng(0)
FLOATS = RNG.normal(size=(100, 2))
STATES = RNG.integers(1, 5, (100, 1))
GATES = RNG.integers(0, 2, (100, 4))
MICROSTATES = RNG.integers(0, 100, (100, 2))
FRAMES = np.arange(100)


def read_text(text, name="a.csv", kind=None, **options):
    return read_table(text.encode(), name, kind, ArrayOptions(**options))


def format_rows(*columns, separator=" "):
    return pd.concat(map(pd.DataFrame, columns), axis=1).to_csv(sep=separator, index=False, header=False)


def format_decimal_commas(values, digits):
    return "".join(f"{value:.{digits}f}\n" for value in values).replace(".", ",")


@pytest.mark.parametrize("kind", [None, "features"])
@pytest.mark.parametrize("header", ["# lid distance, run 1\n", "Distance, nm\n", "# lid, run 1, nm\n"])
def test_a_comma_in_the_title_does_not_split_decimals(header, kind):
    assert read_text(header + "0,3584\n0,0584\n", kind=kind).values.tolist() == [[0.3584], [0.0584]]
    with pytest.raises(DistmarkovError, match="line 2: '0,3584' may be one number"):
        read_text(header + "0,3584\n0,3610\n", kind=kind)


@pytest.mark.parametrize(
    "text",
    [format_decimal_commas(FLOATS[:, 0] + 5, 1), "3,4\n3,5\n3,3\n", "3,5\n4,0\n2,5\n", "lid,nm\n0,35\n0,05\n"],
)
def test_rejects_comma_that_may_be_decimal_mark_or_separator(text):
    with pytest.raises(DistmarkovError, match=r"line \d+: '\d,\d+' may be one number.*kind='states'"):
        read_text(text)
    assert read_text(text, kind="states").values.shape[1] == 2


@pytest.mark.parametrize(
    ("header", "states"),
    [("", GATES[:, :2]), ("", GATES[:, :2] * [0, 1]), ("gate A, gate B\n", GATES[:, :2]), ("# a, b\n", MICROSTATES)],
)
def test_two_state_columns_are_not_read_as_decimal_commas(header, states):
    assert read_text(header + format_rows(states, separator=","), "a.txt").values.tolist() == states.tolist()


def test_frame_index_is_not_read_as_integer_part():
    assert read_text(format_rows(FRAMES, STATES + 6, separator=",")).values.tolist() == (STATES + 6).tolist()


@pytest.mark.parametrize("separator", [",", " ", "\t", ";"])
@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(FLOATS[:, 0]),
        pd.DataFrame(FLOATS),
        pd.DataFrame(FLOATS.round(2)),
        pd.DataFrame(GATES),
        pd.DataFrame(GATES[:, :3]),
        pd.DataFrame(FLOATS, columns=[41, 42]),
        pd.DataFrame(FLOATS, columns=[1, 2]),
        pd.DataFrame({0: STATES[:, 0], 1: FLOATS[:, 0]}),
    ],
)
def test_reads_integer_column_names_from_pandas(frame, separator):
    for index in (False, True)[: 1 + (separator != " ")]:
        table = read_text(frame.to_csv(sep=separator, index=index))
        assert (table.values.tolist(), table.columns) == (frame.to_numpy().tolist(), list(map(str, frame.columns)))


def test_repeated_numeric_header_starts_a_segment():
    table = read_text(pd.DataFrame(FLOATS).to_csv(index=False) * 2)
    assert (table.values.tolist(), table.restarts) == (FLOATS.tolist() * 2, [100])


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(STATES),
        pd.DataFrame(GATES * 3),
        pd.DataFrame(GATES, columns=[41, 42, 50, 51]),
        pd.DataFrame((FRAMES // 10 + 2) % 3),
        pd.DataFrame(1 - GATES[:, [0, 0]]),
        pd.DataFrame(FLOATS[:, 0].astype(np.float32)),
        pd.DataFrame({0: FRAMES + 1, 1: FLOATS[:, 0]}),
    ],
)
def test_rejects_first_line_that_may_be_header_or_frame(frame):
    text = frame.to_csv(index=False)
    with pytest.raises(DistmarkovError, match=r"line 1: '[\d,]+' may be a frame, or .*header=False.*header=True"):
        read_text(text)
    assert [len(read_text(text, header=header).values) for header in (True, False)] == [100, 101]
    assert len(read_text(",".join("abcd"[: frame.shape[1]]) + "\n" + text).values) == 101


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("0\n" + format_rows(FRAMES // 10 % 3), "a.csv"),
        ("0\n" + format_rows(STATES), "a.dtraj"),
        ("0\n" + format_rows(MICROSTATES[:, 0] + 1), "a.txt"),
        ("0,1\n" + format_rows(GATES[:, :2], separator=","), "a.csv"),
        ("0 1 2\n" + format_rows(GATES[:, :3] * 2), "a.dat"),
        ("0\n" + format_rows(FLOATS[:99, 0]) + "0\n", "a.csv"),
        ("0 1\n" + "".join(f"{(n + 1) / 8:g} {x:g}\n" for n, x in enumerate(FLOATS[:, 0])), "a.dat"),
        ("#! FIELDS a b\n0 1\n" + format_rows(FLOATS), "COLVAR"),
    ],
)
def test_first_frame_of_integers_is_not_a_header(text, name):
    assert len(read_text(text, name).values) == 101


@pytest.mark.parametrize(
    ("text", "step"),
    [
        (format_rows(FRAMES, FRAMES * 10.0, FLOATS), 10),
        (format_rows(FLOATS, FRAMES * 10.0), 10),
        (pd.DataFrame(np.c_[FRAMES * 10.0, FLOATS]).to_csv(), None),
        ("# frame time x y\n# made by vmd\n" + format_rows(FRAMES, FRAMES * 10, FLOATS), 10),
        ("# time in ps\n# t x y\n" + format_rows(FRAMES * 10, FLOATS), 10),
        (format_rows(FRAMES * 0 + 3, FRAMES, FLOATS), 1),
    ],
)
def test_excludes_all_time_and_index_columns(text, step):
    table = read_text(text, "a.dat")
    assert table.values.tolist() == FLOATS.tolist()
    assert table.ticks.tolist() == (FRAMES * (step or 10)).tolist()


def test_finds_column_names_above_another_comment():
    assert read_text("# frame time d\n# written using vmd\n0 0 0.5\n1 2 0.7\n").columns == ["d"]


@pytest.mark.parametrize(
    "text",
    [
        "simulation,state\n" + format_rows(FRAMES // 10, STATES, separator=","),
        "# run state\n" + format_rows(FRAMES // 10, STATES),
        "\n" + format_rows(FRAMES // 10, FRAMES % 10, STATES),
        "\n" + format_rows(FRAMES // 10, FRAMES, STATES),
        "system t state\n" + format_rows(FRAMES // 10, FRAMES % 10, STATES),
    ],
)
def test_rejects_several_runs_in_one_table(text):
    with pytest.raises(DistmarkovError, match=r"line 12: .* changes from 0 to 1.*separate file"):
        read_text(text)


@pytest.mark.parametrize("name", ["traj", "trajectory", "index"])
def test_the_only_column_of_data_may_have_any_name(name):
    for text in (f"{name}\n{format_rows(STATES)}", f"frame {name}\n{format_rows(FRAMES, STATES)}"):
        assert read_text(text).values.tolist() == STATES.tolist()


@pytest.mark.parametrize(
    "headers", [("run_a.xtc", "run_b.xtc"), ("from wt/md.dcd", "from mutant.dcd"), ("run A", "run B")]
)
def test_similar_header_comment_starts_a_segment(headers):
    assert read_text("# {}\n1\n2\n# a remark\n2\n# {}\n3\n".format(*headers)).restarts == [3]


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_empty_rows_between_frames_start_a_segment(separator):
    values = np.insert(FLOATS, [0, 0, 40, 60, 60, 60, 100], np.nan, axis=0)
    table = read_text(pd.DataFrame(values, columns=["a", "b"]).to_csv(sep=separator, index=False))
    assert (table.values.tolist(), table.restarts) == (FLOATS.tolist(), [40, 60])


def test_blank_line_after_every_row_is_spacing():
    assert read_text("1\n\n2\n\n1\n\n\n3\n\n", "a.dtraj").restarts == [3]


def test_warns_of_ambiguous_first_line_that_equals_the_second():
    text = "0\n" + format_rows(FRAMES // 10 % 3)
    assert "header=True" in read_text(text).warnings[0]
    assert not read_text(text, header=False).warnings
    table = read_text(text, header=True)
    assert (table.values.ravel().tolist(), table.restarts) == ((FRAMES // 10 % 3).tolist(), [])


def test_header_option_overrides_text_lines():
    assert read_text("# two gates\n0 1\n1 1\n", "a.dat", header=False).sites == [0, 1]
    assert read_text("end to end\n0.5\n", "a.dat", header=True).columns == ["end to end"]


def test_pandas_header_of_one_float_column_is_recognized_with_any_suffix():
    assert read_text(pd.DataFrame(FLOATS[:, 0]).to_csv(index=False), "a.dat").values.tolist() == FLOATS[:, :1].tolist()


def test_title_starting_with_time_is_not_a_header():
    values = np.random.default_rng(0).normal(size=(40, 2))
    table = read_table(("# Time evolution\n# phi psi\n" + "".join(f"{a} {b}\n" for a, b in values)).encode(), "a.dat")
    assert (table.columns, table.values.shape) == (["phi", "psi"], (40, 2))


@pytest.mark.parametrize("number_format", ["g", ".17g"])
def test_leading_zero_of_rmsd_is_a_frame(number_format):
    values = [0, *np.random.default_rng(0).random(40)]
    assert len(read_table("".join(f"{value:{number_format}}\n" for value in values).encode(), "rmsd.dat").values) == 41
