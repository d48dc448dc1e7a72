import csv

import numpy as np

from distmarkov.csv_text import write_csv


def test_escapes_formula_text_and_leaves_numbers_unquoted(tmp_path):
    write_csv(tmp_path / "t.csv", ["=name", "value"], [["=1+1", -2.5], [" @x", np.int64(3)], ["a;=b", np.float64(-1)]])
    with (tmp_path / "t.csv").open() as file:
        rows = list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))
    assert rows == [["'=name", "value"], ["'=1+1", -2.5], ["' @x", 3], ["a;=b", -1]]
