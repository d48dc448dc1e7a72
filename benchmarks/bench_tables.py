"""Reading long text tables, against plain parsers that check neither headers nor values."""

import io

import numpy as np
import pandas as pd

from benchmarks.harness import ResultRow, measure_best_time
from distmarkov.sources.readers.tables import read_table


def _benchmark_table(label, content, name, n_time_columns):
    seconds, table = measure_best_time(lambda: read_table(content, name))
    numpy_seconds, expected = measure_best_time(lambda: np.loadtxt(io.BytesIO(content), ndmin=2), max_repeats=2)
    pandas_seconds, _ = measure_best_time(
        lambda: pd.read_csv(io.BytesIO(content), sep=r"\s+", comment="#", header=None), max_repeats=2
    )
    if not np.array_equal(table.values, expected[:, n_time_columns:]):
        raise AssertionError(f"{label}: distmarkov and numpy.loadtxt disagree")
    return ResultRow(
        label, f"{seconds:.3g} s (numpy.loadtxt {numpy_seconds:.3g} s, pandas.read_csv {pandas_seconds:.3g} s)"
    )


def run_benchmarks(quick):
    rng, n_repeats = np.random.default_rng(0), 10 if quick else 1000
    states = "".join(f"{state}\n" for state in rng.integers(1000, size=10_000)) * n_repeats
    yield _benchmark_table(f"read a state file of {10_000 * n_repeats:,} rows", states.encode(), "run.dtraj", 0)
    file = io.BytesIO()
    np.savetxt(file, np.column_stack([np.arange(1000), rng.normal(size=(1000, 4))]), fmt="%.6f")
    colvar = b"#! FIELDS time a b c d\n" + file.getvalue() * n_repeats
    yield _benchmark_table(f"read a COLVAR of {1000 * n_repeats:,} rows and 4 features", colvar, "COLVAR", 1)
