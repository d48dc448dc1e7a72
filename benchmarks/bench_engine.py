"""The overhead of a Zarr store, the speedup from a second worker, and the start-up time."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import distmarkov as dm
from benchmarks.harness import ResultRow, measure_best_time
from benchmarks.inputs import make_random_walk, make_slow_features


def benchmark_store(label, rows, run_pass):
    with TemporaryDirectory() as directory:
        in_memory = dm.from_arrays([rows])
        dm.store_ensemble(in_memory, directory)
        chunk_paths = [path for path in Path(directory).glob("batches/*/*/c/**/*") if path.is_file()]
        read_seconds = measure_best_time(lambda: sum(len(path.read_bytes()) for path in chunk_paths))[0]
        memory_seconds = measure_best_time(lambda: run_pass(in_memory), 10)[0]
        store_seconds = measure_best_time(lambda: run_pass(dm.open_ensemble(directory)), 10)[0]
    ratio = store_seconds / max(read_seconds, memory_seconds)
    times = f"{store_seconds:.3g} s; reading its files {read_seconds:.3g} s, in memory {memory_seconds:.3g} s"
    return ResultRow(f"{label} over a Zarr store", f"**{ratio:.2f}x** the slower ({times})", "1.5x", ratio <= 1.5)


def benchmark_two_workers(rows):
    ens, times = dm.from_arrays([rows]), []
    for n_workers in (1, 2):
        with dm.configure(workers=n_workers):
            times.append(measure_best_time(lambda: dm.covariances(ens, 10))[0])
    ratio = times[0] / times[1]
    label = f"two workers, covariances of {len(rows):,} x {rows.shape[1]}"
    return ResultRow(label, f"**{ratio:.2f}x** one worker", "1.8x", ratio >= 1.8)


def run_benchmarks(quick):
    size_divisor = 50 if quick else 1
    for n_frames, n_columns in [(10**7, 16), (300_000, 600)]:
        frames = make_slow_features(n_frames // size_divisor, n_columns)
        yield benchmark_store(f"covariances of {n_columns} columns", frames, lambda ens: dm.covariances(ens, 10))
        yield benchmark_two_workers(frames)
    yield benchmark_store(
        "counts", make_random_walk(10**8 // size_divisor, 100), lambda ens: dm.count_transitions(ens, 10)
    )
    for label, command in [
        ("`distmarkov --help`", [Path(sys.executable).with_name("distmarkov"), "--help"]),
        ("`import distmarkov`", [sys.executable, "-c", "import distmarkov"]),
    ]:
        seconds = measure_best_time(lambda command=command: subprocess.run(command, check=True, capture_output=True))[0]
        yield ResultRow(label, f"**{seconds:.2f} s**", "0.5 s", seconds <= 0.5)
