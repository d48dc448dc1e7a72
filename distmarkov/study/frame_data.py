"""Extracting the landscape, the traces and the restart frames, whose size does not grow with the data."""

from collections.abc import Iterator

import numpy as np

from distmarkov.engine.passes import gather_rows, sample_rows
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.imd import IMD
from distmarkov.markov import MSM, SamplingDiagnostics
from distmarkov.structures import sample_frames
from distmarkov.study.parts import Landscape, Restart, Traces

_MAX_LANDSCAPE_FRAMES = 300_000
_MAX_TRACED_TRAJECTORIES = 8
_MAX_TRACE_POINTS = 4_000
_MAX_RESTART_STATES = 5
_MAX_RESTART_SUBSYSTEMS = 10


def compute_landscape(projected: Ensemble, states: Ensemble, msm: MSM, seed: int) -> Landscape:
    """Compute the histogram of the first two components, with each state weighted to its stationary probability."""
    rows = sample_rows(projected.n_frames, _MAX_LANDSCAPE_FRAMES, seed)
    points = gather_rows(projected, rows)[:, :2].astype(np.float64)
    labels = gather_rows(states, rows)[:, 0]
    is_active = np.isin(labels, msm.states)
    indices = np.searchsorted(msm.states, labels[is_active])
    weights = (msm.stationary_distribution / np.maximum(1, np.bincount(indices, minlength=len(msm.states))))[indices]
    n_bins = int(np.clip(np.sqrt(len(rows)) / 3, 10, 90))
    density, edges = np.histogramdd(points[is_active], n_bins, weights=weights)
    return Landscape(density, list(edges), list(projected.columns[:2]))


def sample_traces(states: Ensemble) -> Traces:
    """Sample the states of the longest trajectories at a constant stride."""
    longest = states.select_trajectories(np.sort(np.argsort(-states.lengths, kind="stable")[:_MAX_TRACED_TRAJECTORIES]))
    rows = np.arange(0, longest.n_frames, -(-longest.n_frames // _MAX_TRACE_POINTS))
    return Traces(rows, gather_rows(longest, rows)[:, 0], longest.edges, list(longest.names))


def _sample_restarts(
    ens: Ensemble, states: Ensemble, labels: dict[str, int], reasons: dict[str, str], seed: int
) -> Iterator[Restart]:
    for name, frames in sample_frames(states, labels, 1, seed).items():
        for trajectory, frame in frames.tolist():
            file, file_frame = ens.source_of(trajectory, frame) if ens.origins else (ens.names[trajectory], frame)
            yield Restart(name, reasons[name], trajectory, frame, file, file_frame)


def select_state_restarts(
    ens: Ensemble, states: Ensemble, sampling: SamplingDiagnostics, seed: int
) -> Iterator[Restart]:
    """Yield a frame in each of the states where new runs would reduce the model's variance most."""
    labels, reasons = {}, {}
    for index in np.argsort(-sampling.priorities, kind="stable")[:_MAX_RESTART_STATES]:
        name, priority, count = (
            f"state {sampling.states[index]}",
            sampling.priorities[index],
            sampling.state_transitions[index],
        )
        labels[name] = int(sampling.states[index])
        reasons[name] = f"{priority:.0%} of the precision to gain; {count:,.0f} counts so far"
    return _sample_restarts(ens, states, labels, reasons, seed)


def select_subsystem_restarts(ens: Ensemble, states: Ensemble, imd: IMD, seed: int) -> Iterator[Restart]:
    """Yield a frame for each undersampled subsystem, in ascending order of their transition counts."""
    crossings = imd.sufficiency.crossings
    for index in sorted(imd.sufficiency.undersampled, key=crossings.__getitem__)[:_MAX_RESTART_SUBSYSTEMS]:
        name, label = f"subsystem {index}", int(imd.sufficiency.restart_states[index])
        reason = f"its slowest process was crossed {crossings[index]:.0f} times"
        yield from _sample_restarts(ens, states.select_columns([index]), {name: label}, {name: reason}, seed)
