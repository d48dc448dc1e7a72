"""Timing and memory measurement, and comparison with a peer library on the same cores."""

import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import psutil


@dataclass(frozen=True)
class ResultRow:
    """Hold one row of the table. `is_met` is None if there is no `target`."""

    label: str
    measured: str
    target: str = ""
    is_met: bool | None = None
    peak_bytes: int | None = None


@dataclass
class MemoryPeaks:
    """Hold the peak resident bytes of a process (`driver`) and of its largest descendant (`worker`)."""

    driver: int = 0
    worker: int = 0


@contextmanager
def monitor_memory(pid=None, interval_seconds=0.05):
    """Yield `MemoryPeaks` of the process `pid`, sampled every `interval_seconds` until the block exits."""
    process, peaks, stop_event = psutil.Process(pid), MemoryPeaks(), threading.Event()

    def sample_memory():
        while True:
            with suppress(psutil.Error):
                peaks.driver = max(peaks.driver, process.memory_info().rss)
                for child in process.children(recursive=True):
                    peaks.worker = max(peaks.worker, child.memory_info().rss)
            if stop_event.wait(interval_seconds):
                return

    thread = threading.Thread(target=sample_memory, daemon=True)
    thread.start()
    try:
        yield peaks
    finally:
        stop_event.set()
        thread.join()


def measure_best_time(call, max_repeats=5, budget_seconds=3.0):
    """Return the minimum time in seconds of up to `max_repeats` calls, and the last return value.

    After `budget_seconds`, it stops at three calls, or at once if a call took three times the budget.
    """
    times = []
    while len(times) < max_repeats and (
        sum(times) < budget_seconds or (len(times) < 3 and times[-1] < 3 * budget_seconds)
    ):
        start_time = time.perf_counter()
        value = call()
        times.append(time.perf_counter() - start_time)
    return min(times), value


def compare_with_peer(label, call, peer_name, peer_call, is_equivalent, target_speedup, peer_scale=1.0):
    """Time `call` and `peer_call`, check `is_equivalent(actual, expected)`, and return a row with the speedup.

    An untimed first `call` compiles the kernels and measures the peak memory. A peer that is too slow does a subset
    of the work, and its time is multiplied by `peer_scale`.
    """
    with monitor_memory() as peaks:
        call()
    seconds, actual = measure_best_time(call)
    peer_seconds, expected = measure_best_time(peer_call)
    if not is_equivalent(actual, expected):
        raise AssertionError(f"{label}: distmarkov and {peer_name} disagree")
    speedup = peer_seconds * peer_scale / seconds
    scale_note = "" if peer_scale == 1 else f", scaled from 1/{peer_scale:.0f} of the work"
    measured = (
        f"**{speedup:,.1f}x** {peer_name} ({seconds:.3g} s against {peer_seconds * peer_scale:.3g} s{scale_note})"
    )
    if target_speedup is None:
        return ResultRow(label, measured, peak_bytes=peaks.driver)
    return ResultRow(label, measured, f"{target_speedup:g}x", speedup >= target_speedup, peaks.driver)


def measure_matmul_rate(size=3000):
    """Measure the float64 operations per second of a square matrix product on all cores."""
    a, b = np.random.default_rng(0).random((2, size, size))
    return 2 * size**3 / measure_best_time(lambda: a @ b)[0]


def compute_rate_fraction(ens, seconds, rate):
    """Return the fraction of the matrix-product `rate` that the covariances of `ens` reached, and its description.

    The operation count is that of the direct formula: half a product for C00 and Ctt together, and one for C0t.
    Only two thirds of these are executed, so the fraction can exceed 1.
    """
    fraction = 3 * ens.n_frames * ens.n_columns**2 / seconds / rate
    details = f"{fraction * 2 / 3:.0%} in operations carried out; {seconds:.3g} s at {rate / 1e9:.0f} Gflop/s"
    return fraction, f"**{fraction:.0%}** of the matrix-product rate ({details})"
