"""Covariances and VAMP against deeptime, in float64."""

import numpy as np
from deeptime.covariance import Covariance
from deeptime.decomposition import VAMP

import distmarkov as dm
from benchmarks.harness import (
    ResultRow,
    compare_with_peer,
    compute_rate_fraction,
    measure_best_time,
    measure_matmul_rate,
)
from benchmarks.inputs import make_slow_features

LAG = 10


def fit_peer_covariances(arrays, lag):
    estimator = Covariance(lag, compute_c0t=True, compute_ctt=True, remove_data_mean=True, bessels_correction=False)
    return estimator.fit(arrays).fetch_model()


def has_equal_covariances(actual, expected):
    return np.allclose(
        [actual.c00, actual.c0t, actual.ctt], [expected.cov_00, expected.cov_0t, expected.cov_tt], atol=1e-8
    )


def benchmark_covariances(n_frames, n_columns, rate):
    arrays = np.split(make_slow_features(n_frames, n_columns, dtype=np.float64), 2)
    ens = dm.from_arrays(arrays)
    label = f"covariances, {n_frames:,} x {n_columns:,}"
    yield compare_with_peer(
        label,
        lambda: dm.covariances(ens, LAG),
        "deeptime",
        lambda: fit_peer_covariances(arrays, LAG),
        has_equal_covariances,
        2,
    )
    if n_columns >= 256:
        fraction, measured = compute_rate_fraction(ens, measure_best_time(lambda: dm.covariances(ens, LAG), 3)[0], rate)
        yield ResultRow(label, measured, "80%", fraction >= 0.8)


def run_benchmarks(quick):
    size_divisor, rate = (20 if quick else 1), measure_matmul_rate(500 if quick else 3000)
    for n_frames, n_columns in [(4_000_000, 16), (1_000_000, 64), (300_000, 256), (50_000, 1000), (16_000, 4000)]:
        yield from benchmark_covariances(n_frames // size_divisor, n_columns, rate)

    arrays = np.split(make_slow_features(500_000 // size_divisor, 100, dtype=np.float64), 5)
    ens, lags = dm.from_arrays(arrays), [1, 2, 5, 10, 20]
    yield compare_with_peer(
        "VAMP, 500,000 x 100",
        lambda: dm.fit_vamp(ens, LAG, 4).singular_values,
        "deeptime",
        lambda: VAMP(LAG, dim=4).fit(arrays).fetch_model().singular_values[:4],
        np.allclose,
        2,
    )
    yield compare_with_peer(
        "covariances at five lags, 500,000 x 100",
        lambda: dm.covariances(ens, lags),
        "deeptime",
        lambda: [fit_peer_covariances(arrays, lag) for lag in lags],
        lambda actual, expected: all(map(has_equal_covariances, actual, expected, strict=True)),
        3.5,
    )

    frames = make_slow_features(10**7 // size_divisor, 16)
    single_run, short_runs = dm.from_arrays([frames]), dm.from_arrays(frames.reshape(-1, 100, 16))
    ratio = (
        measure_best_time(lambda: dm.covariances(short_runs, LAG))[0]
        / measure_best_time(lambda: dm.covariances(single_run, LAG))[0]
    )
    yield ResultRow(
        "covariances, 100,000 runs of 100 frames", f"**{ratio:.2f}x** the time of one run", "2x", ratio <= 2
    )
