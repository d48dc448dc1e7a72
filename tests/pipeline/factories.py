"""Small studies with known answers, as files on disk."""

import json

import numpy as np
import tomli_w

from distmarkov.cli import main

FLIP_PROBABILITIES = (0.01, 0.03)
TIMESCALES = [-1 / np.log(1 - 2 * probability) for probability in FLIP_PROBABILITIES]


def simulate_switches(n_frames, seed, flip_probabilities=FLIP_PROBABILITIES):
    """Simulate independent two-state switches, one per column. The probabilities are per frame."""
    return (
        np.cumsum(np.random.default_rng(seed).random((n_frames, len(flip_probabilities))) < flip_probabilities, axis=0)
        % 2
    )


def simulate_features(n_frames, seed):
    """Simulate features: columns 0 and 1 follow the first switch, column 2 the second, and column 3 is noise."""
    signal = np.c_[simulate_switches(n_frames, seed)[:, [0, 0, 1]], np.zeros(n_frames)]
    return (signal + 0.1 * np.random.default_rng(seed + 1000).normal(size=signal.shape)).astype(np.float32)


def write_runs(directory, runs):
    directory.mkdir(parents=True, exist_ok=True)
    for name, run in runs.items():
        np.save(directory / f"{name}.npy", run)


def write_toml(directory, sources="../runs/*.npy", data=None, model=None, **tables):
    directory.mkdir(parents=True, exist_ok=True)
    model = {"lag": 2, "n_clusters": 12, "n_samples": 20, **(model or {})}
    (directory / "pipeline.toml").write_text(
        tomli_w.dumps({"data": {"sources": sources, **(data or {})}, "model": model, **tables})
    )
    return directory


def run_study(directory, *options):
    assert main(["run", str(directory), *options]) == 0
    return read_summary(directory)


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())
