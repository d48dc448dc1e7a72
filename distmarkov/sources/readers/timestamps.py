"""Estimation of the time step from timestamps, and detection of jumps in them."""

from dataclasses import dataclass

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.time import Duration

STEP_TOLERANCE = 0.1  # the allowed error of a timestamp, as a fraction of the step; tables print few digits
_MAX_JUMP_COUNT = 16
_MIN_EQUAL_JUMPS = 3  # this many consecutive equal jumps are a change of the time step, not gaps


@dataclass(frozen=True, slots=True)
class TimeAxis:
    """The spacing of a segment's timestamps.

    Attributes
    ----------
    step, error : float
        The time between frames and its uncertainty, in ps. The step is 0 if the timestamps determine none.
    resolution : float
        The rounding error of the difference of two timestamps, in ps.
    irregularity : str
        The reason that no single step describes the segment; empty if one does.
    """

    step: float = 0.0
    error: float = 0.0
    resolution: float = 0.0
    irregularity: str = ""


def compute_resolution(times: Array) -> float:
    """Return twice the float32 spacing at the largest timestamp, since most formats store times as float32."""
    return float(np.abs(times[[times.argmin(), times.argmax()]]).max()) * 2.0**-22 if len(times) else 0.0


def fit_time_axis(times: Array, resolution: float) -> tuple[TimeAxis | None, Array]:
    """Return the time axis, or None if `times` are constant or not finite, and the frames that follow a jump.

    >>> axis, jumps = fit_time_axis(np.array([0.0, 2, 4, 10, 12]), 0.0)
    >>> axis.step, jumps.tolist()
    (2.0, [3])
    """
    if not np.isfinite(times).all() or (len(times) > 1 and (times == times[0]).all()):
        return None, np.empty(0, np.int64)
    steps = np.diff(times)
    positive_steps = steps[steps > 0]
    if not len(positive_steps):
        return TimeAxis(resolution=resolution), np.arange(1, len(times))
    middle = (len(positive_steps) - 1) // 2
    median_step = np.partition(positive_steps, middle)[middle]
    if resolution < median_step / 2:  # the timestamps resolve single frames, so any large deviation is a jump
        is_regular = np.abs(steps - median_step) <= max(STEP_TOLERANCE * median_step, resolution)
    else:
        is_regular = (steps >= 0) & (steps <= median_step + resolution / 2)
    regular_steps, jumps = steps[is_regular], np.flatnonzero(~is_regular)
    step = float(regular_steps.mean())
    noise = max(resolution, float(np.abs(regular_steps - step).max()))
    error = noise * min(len(regular_steps), len(jumps) + 1) / len(regular_steps)
    return TimeAxis(step, error, resolution, _describe_irregularity(steps, jumps, step)), jumps + 1


def _describe_irregularity(steps: Array, jumps: Array, step: float) -> str:
    if len(jumps) > max(_MAX_JUMP_COUNT, len(steps) / 3):
        return f"its time stamps are uneven: {len(jumps):,} of {len(steps):,} steps differ from {step:.6g}"
    jumps = jumps[steps[jumps] > 0]
    first, last = jumps[: 1 - _MIN_EQUAL_JUMPS], jumps[_MIN_EQUAL_JUMPS - 1 :]
    is_new_step = (last - first == _MIN_EQUAL_JUMPS - 1) & np.isclose(steps[first], steps[last], rtol=STEP_TOLERANCE)
    if not is_new_step.any():
        return ""
    frame = first[is_new_step.argmax()]
    usual_step, new_step = (Duration(float(f"{value:.6g}"), "ps") for value in (step, steps[frame]))
    return f"its time step is mostly {usual_step}, but {new_step} from frame {frame:,} on"


def recover_exact_times(times: Array, step_counts: Array) -> Array | None:
    """Return `times` without float32 rounding if they are a round time step times the 32-bit `step_counts`, else None.

    Late in a long run, float32 cannot distinguish consecutive frames, but the integrator's step count can.
    """
    counts = step_counts[0] + np.append(0, np.cumsum(np.diff(step_counts.astype(np.int32)), dtype=np.int64))
    if counts[-1] == counts[0] or times[-1] <= times[0]:
        return None
    estimate = (times[-1] - times[0]) / (counts[-1] - counts[0])
    for digits in (1, 2, 3):
        if (step := float(f"{estimate:.{digits}g}")) > 0:
            exact_times: Array = (counts + round((times[0] / step - counts[0]) / 2**32) * 2**32) * step
            if np.abs(exact_times - times).max() <= compute_resolution(times):
                return exact_times
    return None


def have_equal_steps(first: TimeAxis, second: TimeAxis) -> bool:
    """Return whether two axes have the same step, within their uncertainties."""
    return abs(first.step - second.step) <= first.error + second.error + 1e-5 * first.step


def round_step(axis: TimeAxis) -> float:
    """Round the step of `axis` to the fewest significant digits that its uncertainty allows.

    >>> round_step(TimeAxis(100.00001, 1e-4))
    100.0
    """
    candidates = (float(f"{axis.step:.{digits}g}") for digits in range(1, 18))
    return next(step for step in candidates if abs(step - axis.step) <= axis.error + 1e-9 * axis.step)
