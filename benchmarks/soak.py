"""Kill a worker or the driver at random moments of a study, and check that its final result never changes.

    python -m benchmarks.soak --rounds 50

Odd rounds update a finished study with more data, and check that it is intact immediately after the kill.
Only processes that this script started are killed.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import tomli_w

import distmarkov as dm
from distmarkov.maintenance import clean, verify
from distmarkov.systems.protein import write_demo_protein

COMMAND = [sys.executable, "-m", "distmarkov"]
WORKERS = ["--workers", "2", "--memory", "2GB"]
_TIMEOUT_SECONDS = 600


def write_sources(directory, n_frames=3000):
    """Write the first `n_frames` of four trajectories of the demo protein as XTC files."""
    import mdtraj

    with TemporaryDirectory() as temporary_directory:
        protein = write_demo_protein(Path(temporary_directory))
        directory.mkdir(parents=True)
        shutil.copy(protein.topology, directory)
        for path in protein.trajectories[:4]:
            next(mdtraj.iterload(str(path), n_frames, top=str(protein.topology))).save(str(directory / path.name))
    return directory


def write_pipeline(directory, sources, run_pattern="*", **sections):
    directory.mkdir(parents=True, exist_ok=True)
    tables = {
        "data": {"sources": f"{sources}/run_{run_pattern}.xtc", "topology": f"{sources}/protein.pdb"},
        "model": {"lag": 5, "n_components": 3, "n_clusters": 12, "n_samples": 20},
        "output": {"n_structures": 2},
    }
    merged = {name: {**tables.get(name, {}), **sections.get(name, {})} for name in {*tables, *sections}}
    (directory / "pipeline.toml").write_text(tomli_w.dumps(merged))
    return directory


def run_study(directory, *flags, prefix=()):
    """Run a study to completion, and assert that it succeeds."""
    process = subprocess.run(
        [*prefix, *COMMAND, "run", directory, *flags], capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
    )
    assert process.returncode == 0, process.stderr
    return process


def _list_commits(directory):
    return set(directory.glob("*/manifests/*.json")) | set(directory.glob("cache/*/manifests/*.json"))


@dataclass(frozen=True)
class RunningStudy:
    """A run in progress. Each stage ends with a commit, so the number of commits measures its progress."""

    driver: subprocess.Popen
    directory: Path
    initial_commits: set

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def wait_for_commits(self, n_commits):
        while self.driver.poll() is None and len(_list_commits(self.directory) - self.initial_commits) < n_commits:
            time.sleep(0.005)


@contextmanager
def start_study(directory, *flags):
    """Start a run, and kill its process group on exit."""

    def kill_process_group():
        with suppress(ProcessLookupError):
            os.killpg(driver.pid, signal.SIGKILL)

    initial_commits, command = _list_commits(directory), [*COMMAND, "run", directory, *flags]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, preexec_fn=restore_sigint) as driver,
    ):
        timeout_timer = threading.Timer(_TIMEOUT_SECONDS, kill_process_group)
        timeout_timer.start()
        try:
            yield RunningStudy(driver, directory, initial_commits)
        finally:
            timeout_timer.cancel()
            kill_process_group()


def _flatten_json(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in items for name, leaf in _flatten_json(item, f"{path}.{key}").items()}


def read_outcome(directory, stores=None):
    """Return every value of a study's summary, its transition matrix, and the state of every frame."""
    summary, stores = json.loads((directory / "summary.json").read_text()), stores or directory
    assert all((directory / name).stat().st_size for name in summary["files"])
    for key in ("token", "frames_decoded"):
        del summary[key]
    frames = {
        name: np.concatenate(list(dm.open_ensemble(f"{stores}/{name}.zarr"))) for name in ("states", "subsystem_states")
    }
    return {**_flatten_json(summary), **frames, "matrix": dm.load(f"{stores}/results.zarr").msm.transition_matrix}


def assert_outcomes_equal(actual, expected):
    """Assert that labels and strings are equal, and that floats are equal to within rounding."""
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    for name, value in expected.items():
        if np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(actual[name], value, rtol=1e-6, atol=1e-9, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], value, err_msg=name)


def _find_worker_processes(driver):
    with suppress(psutil.Error):
        return [child for child in psutil.Process(driver.pid).children() if "popen_loky" in " ".join(child.cmdline())]
    return []


def interrupt_study(directory, target_role, n_commits, delay_seconds, flags=WORKERS, signal_number=signal.SIGKILL):
    """Signal the "driver" or a "worker" `delay_seconds` after `n_commits` commits. SIGINT goes to all processes.

    Returns the run's exit status, or None if it finished earlier, and its log.
    """
    with start_study(directory, *flags) as running:
        running.wait_for_commits(n_commits)
        time.sleep(delay_seconds)
        driver, targets = running.driver, [running.driver]
        while target_role == "worker" and driver.poll() is None and not (targets := _find_worker_processes(driver)):
            time.sleep(0.02)
        if driver.poll() is not None:
            return None, running.log
        with suppress(psutil.NoSuchProcess):
            if signal_number == signal.SIGINT:
                os.killpg(driver.pid, signal_number)
            else:
                targets[n_commits % len(targets)].send_signal(signal_number)
        return driver.wait(), running.log


@dataclass(frozen=True)
class ReferenceRun:
    """An uninterrupted run: its outcome, and the name and duration in seconds of each stage."""

    expected_outcome: dict
    stages: list[tuple[str, float]]

    @classmethod
    def from_study(cls, directory, flags):
        start = time.time()
        with start_study(directory, *flags) as running:
            assert running.driver.wait() == 0, running.log
        commit_times = sorted(
            (path.stat().st_mtime, path.parents[1].stem) for path in _list_commits(directory) - running.initial_commits
        )
        times, names = zip(*commit_times, (time.time(), "the end"), strict=True)
        return cls(read_outcome(directory), list(zip(names, np.diff([start, *times]), strict=True)))


def run_soak_test(temporary_directory, rounds, seed):
    sources, rng = write_sources(temporary_directory / "sources"), random.Random(seed)
    base_study = write_pipeline(temporary_directory / "earlier", sources, "[123]")
    run_study(base_study)
    base_token = dm.load(base_study / "results.zarr").token

    def reset_study(is_update):
        shutil.rmtree(temporary_directory / "study", ignore_errors=True)
        if is_update:
            shutil.copytree(base_study, temporary_directory / "study")
        return write_pipeline(temporary_directory / "study", sources)

    references = [ReferenceRun.from_study(reset_study(is_update), WORKERS) for is_update in (False, True)]
    stage_order, n_completed = [], 0
    while n_completed < rounds:
        is_update, target_role = n_completed % 2, ("worker", "driver")[n_completed // 2 % 2]
        reference, study = references[is_update], reset_study(is_update)
        # Sampling without replacement interrupts every stage, however short, before any is repeated.
        stage_order = stage_order or rng.sample(range(len(reference.stages)), len(reference.stages))
        stage_index = stage_order.pop() % len(reference.stages)
        stage, seconds = reference.stages[stage_index]
        status, log = interrupt_study(study, target_role, stage_index, rng.uniform(0, seconds))
        if status is None:
            continue
        assert status in ((0, 1) if target_role == "worker" else (0, -signal.SIGKILL)), log
        assert status == 0 or "Traceback" not in log, log
        if is_update:
            assert verify(study).ok, verify(study)
            results = dm.load(study / "results.zarr")
            assert results.token == base_token or len(results.lengths) == 4
        if status:
            run_study(study)
        clean(study, older_than=0)
        assert verify(study).ok, verify(study)
        assert_outcomes_equal(read_outcome(study), reference.expected_outcome)
        n_completed += 1
        recovery = "the next run finished" if status else "the run continued"
        run_kind = "an update" if is_update else "a first run"
        print(f"{n_completed:3}: {target_role} killed in {run_kind} at {stage!r}; {recovery}", flush=True)
    print(f"All {rounds} results equal that of the uninterrupted run.")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        run_soak_test(Path(temporary_directory), options.rounds, options.seed)


if __name__ == "__main__":
    main()
