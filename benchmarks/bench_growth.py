"""The time of every public step on inputs of several shapes, at one size and at ten times that size."""

import logging
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tomli_w

import distmarkov as dm
from benchmarks.harness import ResultRow

LAG = 2
MIN_STEP_SECONDS = 0.05  # shorter steps are dominated by fixed costs and noise


def make_switch_features(n_runs, n_frames, n_columns, dtype, n_slow=8):
    """Generate white noise with up to `n_slow` slow switches that each displace two columns."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((n_runs, n_frames, n_columns), np.float32)
    for switch in range(min(n_slow, n_columns // 2)):
        flips = rng.random((n_runs, n_frames)) < 0.01 * (1 + switch % 5)
        rows[:, :, 2 * switch : 2 * switch + 2] += (
            5 * ((flips.cumsum(1) + rng.integers(2, size=(n_runs, 1))) % 2)[..., None]
        )
    return rows.astype(dtype, copy=False)


def time_steps(runs, use_store):
    times = {}

    def time_step(name, call, *args, **options):
        start_time = time.perf_counter()
        value = call(*args, **options)
        times[name] = time.perf_counter() - start_time
        return value

    with TemporaryDirectory() as directory:
        ens = time_step("from_arrays", dm.from_arrays, list(runs), store=f"{directory}/frames" if use_store else None)
        time_step("covariances", dm.covariances, ens, [1, LAG])
        time_step("fit_vamp", dm.fit_vamp, ens, LAG, 4)
        time_step("cross_validate_features", dm.cross_validate_features, ens, LAG, 3)
        time_step("reduce_sites", dm.reduce_sites, ens, LAG)
        projected = time_step("transform", dm.compute, time_step("fit_tica", dm.fit_tica, ens, LAG, 4).transform(ens))
        time_step("fit_grid", dm.fit_grid, projected, 10)
        states = time_step("assign", time_step("fit_kmeans", dm.fit_kmeans, projected, 100).assign, projected)
        counts = time_step("count_transitions", dm.count_transitions, states, LAG)
        msm = time_step("fit_msm", dm.fit_msm, counts)
        sets = time_step("pcca", msm.pcca, 4)
        time_step("flux", msm.flux, sets.sets[1], sets.sets[0])
        time_step("bootstrap", msm.bootstrap, sets=sets)
        time_step("implied_timescales", dm.implied_timescales, states, [1, 2, 5, 10])
        time_step("chapman_kolmogorov", dm.chapman_kolmogorov, msm, states, sets)
        time_step("cross_validate", dm.cross_validate, counts)
        time_step("fit_latent", dm.fit_latent, counts)
        partition = time_step("partition", time_step("score_dependency", dm.score_dependency, ens, LAG).partition)
        imd = time_step("fit_imd", dm.fit_imd, ens, partition, LAG)
        time_step("validate_imd", dm.validate_imd, imd, ens)
        time_step("sample_frames", dm.structures.sample_frames, states, {"first": sets.sets[0]})
        time_step("central_frames", dm.structures.central_frames, projected, states, {"first": sets.sets[0]})
        time_step("save", imd.save, f"{directory}/imd")
        time_step("load", dm.load, f"{directory}/imd")
        time_step("to_xarray", ens.to_xarray)
    return times


def benchmark_growth(label, small_shape, large_shape, dtype, use_store, max_ratio):
    small_times, large_times = (
        time_steps(make_switch_features(*shape, dtype), use_store) for shape in (small_shape, large_shape)
    )
    ratios = {
        name: large_times[name] / max(small_times[name], MIN_STEP_SECONDS / 10)
        for name in large_times
        if large_times[name] > MIN_STEP_SECONDS
    }
    worst_step, slowest_step = max(ratios, key=ratios.get, default="none"), max(large_times, key=large_times.get)
    measured = (
        f"{len(large_times)} steps, {sum(small_times.values()):.1f} s then {sum(large_times.values()):.1f} s; "
        f"`{worst_step}` grows most ({ratios.get(worst_step, 1):.0f}x), "
        f"`{slowest_step}` is slowest ({large_times[slowest_step]:.1f} s)"
    )
    return ResultRow(label, measured, f"{max_ratio}x", ratios.get(worst_step, 1) <= max_ratio)


def benchmark_many_sites(n_sites):
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for index, run in enumerate(make_switch_features(10, 2000, n_sites, np.float32, n_slow=n_sites // 25)):
            np.save(directory / f"run_{index}.npy", run)
        (directory / "pipeline.toml").write_text(tomli_w.dumps({"data": {"sources": "*.npy"}, "model": {"lag": LAG}}))
        start_time = time.perf_counter()
        result = dm.run_pipeline(directory)
        seconds, report_bytes = time.perf_counter() - start_time, (directory / "report.html").stat().st_size
    n_subsystems = len(result.summary["imd"]["subsystems"])
    measured = f"{seconds:.0f} s; {n_subsystems} of {n_sites // 25} subsystems; a report of {report_bytes / 1e6:.1f} MB"
    return ResultRow(f"a whole study of {n_sites:,} sites, 20,000 frames", measured, "under 10 MB", report_bytes < 1e7)


def run_benchmarks(quick):
    warnings.simplefilter("ignore", dm.DistmarkovWarning)
    logging.disable(logging.INFO)
    scale = 1 if quick else 10
    for dtype, use_store in ((np.float32, True), (np.float64, False)):  # compiles the kernels
        time_steps(make_switch_features(20, 1000, 8, dtype), use_store)
    cases = [
        (
            "one run, 3 x 10^5 to 3 x 10^6 frames of 16 columns, float64, memory",
            (1, 30_000 * scale, 16),
            1,
            np.float64,
            False,
        ),
        ("10^4 to 10^5 runs of 30 frames of 16 columns, float32, Zarr", (1000 * scale, 30, 16), 0, np.float32, True),
        (
            "ten runs, 3 x 10^4 to 3 x 10^5 frames of 300 columns, float32, Zarr",
            (10, 300 * scale, 300),
            1,
            np.float32,
            True,
        ),
        ("3 x 10^4 frames, 150 to 1,500 columns, float32, memory", (10, 300 * scale, 15 * scale), 2, np.float32, False),
    ]
    for label, small_shape, axis, dtype, use_store in cases:
        large_shape = [size * (10 if index == axis else 1) for index, size in enumerate(small_shape)]
        # Covariances are quadratic in the columns. A further factor of 1.5 allows for CPU cache effects.
        yield benchmark_growth(label, small_shape, large_shape, dtype, use_store, 150 if axis == 2 else 15)
    yield benchmark_many_sites(500 * scale)
