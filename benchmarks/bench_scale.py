"""A whole study through the command line, on two workers of 2 GB: its time, its memory, and its updates.

The full size needs 45 GB of free disk in the temporary directory.
"""

import json
import os
import pickle
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import tomli_w

import distmarkov as dm
from benchmarks.harness import MemoryPeaks, ResultRow, monitor_memory
from benchmarks.soak import COMMAND, WORKERS
from distmarkov.engine.clusters import ClusterSettings, configure_planning
from distmarkov.ensemble.stored_frames import StoredFrames
from distmarkov.storage.chunks import ChunkedArray
from distmarkov.storage.directory import StorageDirectory

N_COLUMNS = 256
TIMESCALES = (200, 80, 30)  # frames; each is a two-state switch that moves four columns
LAG = 5


def _write_run(directory, n_frames, run_index):
    rng = np.random.default_rng(run_index)
    rows = rng.random((n_frames, N_COLUMNS), np.float32)
    for switch, timescale in enumerate(TIMESCALES):
        flips = rng.random(n_frames) < -np.expm1(-1 / timescale) / 2
        rows[:, 4 * switch : 4 * switch + 4] += 3 * ((np.cumsum(flips) + rng.integers(2)) % 2)[:, None]
    np.save(directory / f"run_{run_index:03}.npy", rows)


def _write_runs(directory, n_frames, run_indices):
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(_write_run, directory, n_frames), run_indices))
    os.sync()  # otherwise the flush of these files would count towards the time of the study


@dataclass(frozen=True)
class _StudyMeasurement:
    seconds: float
    peaks: MemoryPeaks
    has_spilled: bool
    summary: dict


def _run_study(directory):
    """Run the study, and monitor its memory and the spill directories of its workers."""
    environment = {**os.environ, "DASK_TEMPORARY_DIRECTORY": str(directory / "dask")}
    start_time, has_spilled = time.perf_counter(), False
    with (directory / "log").open("w") as log:
        driver = subprocess.Popen([*COMMAND, "run", directory, *WORKERS], env=environment, stdout=log, stderr=log)
    with monitor_memory(driver.pid, 0.1) as peaks:
        while driver.poll() is None:
            with suppress(OSError):
                has_spilled |= any(directory.glob("dask/*/worker-*/storage/*"))
            time.sleep(0.1)
    assert driver.returncode == 0, (directory / "log").read_text()
    seconds, summary = time.perf_counter() - start_time, json.loads((directory / "summary.json").read_text())
    np.testing.assert_allclose(summary["msm"]["timescales"][0], TIMESCALES[0], rtol=0.25)
    return _StudyMeasurement(seconds, peaks, has_spilled, summary)


def _create_and_run_study(directory, n_frames, n_files):
    _write_runs(directory, n_frames, range(n_files))
    tables = {"data": {"sources": "run_*.npy"}, "model": {"lag": LAG, "keep_states": True}}
    (directory / "pipeline.toml").write_text(tomli_w.dumps(tables))
    return _run_study(directory)


def _format_study_row(size, measurement):
    return ResultRow(
        f"Whole study of {size}, from .npy files, on two workers of 2 GB",
        f"{measurement.seconds:.0f} s; driver {measurement.peaks.driver / 1e9:.2f} GB, "
        f"largest worker {measurement.peaks.worker / 1e9:.2f} GB, "
        f"{'spilled' if measurement.has_spilled else 'no spilling'}",
        "no spilling, driver under 1 GB",
        # Workers begin to spill at 60% of their limit.
        not measurement.has_spilled and measurement.peaks.worker < 1.2e9 and measurement.peaks.driver < 1e9,
        max(measurement.peaks.driver, measurement.peaks.worker),
    )


def _benchmark_studies(n_frames, n_files):
    small_size, large_size = (f"{n * n_frames * N_COLUMNS * 4 / 1e9:.2g} GB" for n in (n_files // 10, n_files))
    with TemporaryDirectory() as temporary_directory:
        _create_and_run_study(Path(temporary_directory), 20_000, 2)  # compiles the kernels
    with TemporaryDirectory() as temporary_directory:
        small = _create_and_run_study(Path(temporary_directory), n_frames, n_files // 10)
    yield _format_study_row(small_size, small)
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        large = _create_and_run_study(directory, n_frames, n_files)
        yield _format_study_row(large_size, large)
        time_ratio = large.seconds / small.seconds
        memory_ratio = max(large.peaks.driver / small.peaks.driver, large.peaks.worker / small.peaks.worker)
        measured = f"{time_ratio:.1f}x the time, {memory_ratio:.2f}x the peak memory"
        yield ResultRow(
            f"From {small_size} to {large_size}",
            measured,
            "at most 11x, and 1.25x",
            time_ratio <= 11 and memory_ratio <= 1.25,
        )

        _write_runs(directory, n_frames, range(n_files, n_files + n_files // 20))
        update = _run_study(directory)
        assert update.summary["frames_decoded"] == n_frames * (n_files // 20)
        fraction = update.seconds / large.seconds
        measured = f"{fraction:.0%} of the first run ({update.seconds:.0f} s)"
        yield ResultRow(
            f"5% more than {large_size}, with keep_states", measured, "under 20%", fraction < 0.2, update.peaks.driver
        )

        # Move the stored chunks, so that a run that reads a frame fails.
        for store in directory.glob("*.zarr"):
            if store.name != "results.zarr":
                for chunk_directory in list(store.glob("batches/*/*/c")):
                    chunk_directory.rename(chunk_directory.with_name("hidden"))
        unchanged = _run_study(directory)
        n_decoded = unchanged.summary["frames_decoded"]
        yield ResultRow(
            "Nothing new", f"{n_decoded} frames read, in {unchanged.seconds:.1f} s", "no frames read", n_decoded == 0
        )


class _GraphBuiltError(Exception):
    """Stop a pass once its graph is built."""


def _make_placeholder_ensemble(n_frames, n_columns, dtype):
    """Create an ensemble of 100,000 trajectories in a store that does not exist."""
    array = ChunkedArray(
        StorageDirectory("/absent"), (n_frames, n_columns), (2**20 // n_columns, n_columns), np.dtype(dtype)
    )
    columns = [f"x{column}" for column in range(n_columns)]
    lengths = np.full(100_000, n_frames // 100_000)
    return dm.Ensemble(StoredFrames(array, 0, n_frames), lengths, list(map(str, range(100_000))), columns, columns)


def _benchmark_planning(n_frames):
    layouts = ((N_COLUMNS, np.float32), (10, np.float32), (1, np.int32))
    features, projected, states = (
        _make_placeholder_ensemble(n_frames, n_columns, dtype) for n_columns, dtype in layouts
    )
    task_counts = []

    def serialize_graph(graph, *_, **__):
        pickle.dumps(graph)  # as a Dask client does before it submits the graph
        task_counts.append(len(graph))
        raise _GraphBuiltError

    with TemporaryDirectory() as temporary_directory:
        passes = [
            partial(dm.store_ensemble, features, f"{temporary_directory}/frames"),
            partial(dm.covariances, features, LAG),
            partial(dm.score_dependency, features, LAG),
            partial(dm.store_ensemble, features.select_columns(range(10)), f"{temporary_directory}/projected"),
            partial(dm.fit_kmeans, projected, 200),
            partial(dm.count_transitions, states, [LAG, 2 * LAG]),
        ]
        cluster = ClusterSettings(kind="slurm", memory="4 GB", workers=256)
        start_time = time.perf_counter()
        with configure_planning(cluster), mock.patch("distmarkov.engine.graph.execute_graph", serialize_graph):
            for run_pass in passes:
                with suppress(_GraphBuiltError):
                    run_pass()
        seconds = time.perf_counter() - start_time
    assert len(task_counts) == len(passes)
    return ResultRow(
        f"Planning {n_frames * N_COLUMNS * 4 / 1e12:.2g} TB in 100,000 trajectories, for 256 workers",
        f"{seconds:.1f} s to build and serialize the graphs of {len(task_counts)} passes, "
        f"of up to {max(task_counts):,} tasks",
        "under 30 s",
        seconds < 30,
    )


def run_benchmarks(quick):
    yield _benchmark_planning(10**9)
    yield from _benchmark_studies(10_000, 20) if quick else _benchmark_studies(98_000, 200)
