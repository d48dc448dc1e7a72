"""XTC files to a model, timed as separate processes including start-up."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import ResultRow, compare_with_peer, monitor_memory

PENTAPEPTIDE_DIRECTORY = Path(__file__).parents[2] / "shared/data/pentapeptide"
TOPOLOGY = PENTAPEPTIDE_DIRECTORY / "init-ww-penta.pdb"


def run_script(name, directory, *arguments):
    command = [sys.executable, Path(__file__).with_name("scripts") / f"{name}.py", directory, TOPOLOGY, *arguments]
    return np.array(subprocess.check_output(command, text=True).split(), float)


def run_analyze(directory):
    with TemporaryDirectory() as output_directory:
        options = ["--top", TOPOLOGY, "--lag", "5", "--components", "4", "--clusters", "100", "--out", output_directory]
        command = [sys.executable, "-m", "distmarkov", "analyze", f"{directory}/*.xtc", *options]
        subprocess.run(command, check=True, capture_output=True)
        summary = json.loads(Path(output_directory, "summary.json").read_text())
    return np.array(summary["msm"]["timescales"][:3]) / summary["dt"]


def benchmark_study(n_files, target):
    sources = sorted(PENTAPEPTIDE_DIRECTORY.glob("*.xtc"))
    with TemporaryDirectory() as directory:
        for index in range(n_files):
            shutil.copy(sources[index % len(sources)], Path(directory, f"run{index}.xtc"))
        for label, call, variant, target_speedup in [
            ("XTC files to MSM", lambda: run_script("msm_distmarkov", directory), "plain", target),
            ("XTC files to MSM", lambda: run_script("msm_distmarkov", directory), "tuned", target),
            ("`analyze`, with all models and the report", lambda: run_analyze(directory), "plain", None),
        ]:
            with monitor_memory() as peaks:
                call()
            row = compare_with_peer(
                f"{label}, {5001 * n_files:,} frames",
                call,
                f"a {variant} script",
                lambda variant=variant: run_script("msm_peer", directory, variant),
                lambda actual, expected: np.allclose(actual, expected, rtol=0.05),
                target_speedup,
            )
            yield replace(row, peak_bytes=peaks.worker)


def run_benchmarks(quick):
    if not PENTAPEPTIDE_DIRECTORY.is_dir():
        yield ResultRow("XTC files to MSM", "skipped: the pentapeptide data is absent")
        return
    yield from benchmark_study(25, 1)
    if not quick:
        yield from benchmark_study(400, 3)
