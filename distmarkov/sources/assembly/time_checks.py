"""Warnings about the time between the frames of coordinate files, where that cannot be determined reliably."""

import math
from collections.abc import Sequence

from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.time import Duration
from distmarkov.sources.assembly.scanning import SegmentScan
from distmarkov.sources.discovery.messages import make_diagnostics
from distmarkov.sources.readers.timestamps import round_step

# No integrator has a shorter step, and a longer interval is usually a time in fs that was written as ps.
_MIN_PLAUSIBLE_PS, _MAX_PLAUSIBLE_PS = 1e-4, 1e5
_INTERVAL_TOLERANCE = 0.01


def _get_timestamp_step(scan: SegmentScan) -> float:
    """Return the step of the timestamps in ps, or 0 if they have none."""
    axis = scan.time_axis
    return round_step(axis) if axis and not axis.irregularity and not scan.labels.get("unitless") else 0.0


def check_plausible_dt(scans: Sequence[SegmentScan], dt: Duration) -> list[Diagnostic]:
    """Return a warning if `dt`, from the timestamps of coordinate files, is implausible for molecular dynamics."""
    if _MIN_PLAUSIBLE_PS <= dt.to("ps") < _MAX_PLAUSIBLE_PS:
        return []
    paths = [scan.segment.path for scan in scans if scan.segment.kind == "atoms" and scan.time_axis]
    template = (
        f"The time stamps of {{}} are {dt} apart, which is implausible for MD. Every reported time scales with it."
    )
    remedy = "Give the time between frames as dt (--dt), to correct or to confirm it."
    return make_diagnostics("suspect_time_stamps", paths, template, remedy)


def check_common_interval(scans: Sequence[SegmentScan], *, is_dt_given: bool) -> list[Diagnostic]:
    """Return a warning if coordinate files without timestamps may have another interval than the other files."""
    scans = [scan for scan in scans if scan.segment.kind == "atoms" and scan.segment.n_frames > 1]
    steps = {scan.segment.path: step for scan in scans if (step := _get_timestamp_step(scan))}
    headers = {scan.segment.path: interval for scan in scans if (interval := scan.labels.get("header_interval"))}
    intervals = dict(list(steps.items())[:1]) | headers  # the timestamps were already compared with each other
    first_path = next(iter(intervals), "")
    if outliers := [
        path
        for path, interval in intervals.items()
        if not math.isclose(interval, intervals[first_path], rel_tol=_INTERVAL_TOLERANCE)
    ]:
        details = {path: f"{Duration(float(f'{intervals[path]:.4g}'), 'ps')}" for path in [first_path, *outliers]}
        template = "By their DCD headers or time stamps, files differ in the time between frames, but are pooled: {}."
        remedy = "Unless the headers are wrong, ingest them separately, or subsample the finer ones."
        return make_diagnostics("suspect_time_stamps", details, template, remedy)
    timed_paths = steps.keys() | headers.keys() | {scan.segment.path for scan in scans if scan.labels.get("dt")}
    paths = [scan.segment.path for scan in scans if scan.segment.path not in timed_paths]
    template = "Files with time stamps are pooled with others, whose time between frames is unknown: {}."
    remedy = "If all have the same time between frames, give it as dt (--dt). Otherwise ingest them separately."
    return make_diagnostics("suspect_time_stamps", paths if steps and not is_dt_given else [], template, remedy)
