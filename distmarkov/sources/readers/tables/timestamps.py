"""Correction of time stamps that are printed with too few digits."""

import numpy as np

from distmarkov.arrays import Array

_MIN_UNEVEN_STEPS = 50


def restore_rounded_times(times: Array) -> Array | None:
    """Return evenly spaced times if `times` is uneven only because of print precision, and otherwise None.

    GROMACS prints six digits, so past 1 us in ps, frames 25 ps apart appear 20 and 30 ps apart. Missing frames are
    mistaken for this only if many are missing, each exactly where a step of two significant digits predicts it.
    """
    steps = np.diff(times)
    if len(steps) < _MIN_UNEVEN_STEPS or steps.min() < 0 or not steps.max() > 1e-30:
        return None
    step = float(f"{steps.mean():.2g}")
    if np.count_nonzero(np.abs(steps - step) > 0.01 * step) < _MIN_UNEVEN_STEPS or steps.max() > 1000 * step:
        return None

    def are_multiples_of(unit: Array | float) -> bool:
        return bool(np.all(np.abs(times / unit - np.rint(times / unit)) < 1e-6))

    resolution: Array | float = next((10.0**-n for n in range(7) if are_multiples_of(10.0**-n)), 0.0)
    if are_multiples_of(sixth_digit := 10.0 ** (np.floor(np.log10(np.maximum(np.abs(times), 1e-30))) - 5)):
        resolution = np.maximum(resolution, sixth_digit)
    tolerance = resolution / 2 + np.abs(times) * 2.0**-23  # the simulation stored them as float32
    grid = np.arange(len(times)) * step
    min_start, max_start = np.max(times - grid - tolerance), np.min(times - grid + tolerance)
    return None if min_start > max_start else grid + np.clip(times[0], min_start, max_start)
