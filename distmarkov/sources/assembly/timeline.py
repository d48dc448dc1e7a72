"""Assembly of scanned runs into trajectories: the time step, joining, and the options `stride` and `discard`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import PurePosixPath

from distmarkov.diagnostics import Code, Diagnostic
from distmarkov.ensemble.time import Duration, format_frames
from distmarkov.errors import DistmarkovError, format_items
from distmarkov.sources.assembly import joining
from distmarkov.sources.assembly.joining import Extent, Link, UniformFrameRange
from distmarkov.sources.assembly.options import IngestOptions
from distmarkov.sources.assembly.scanning import SegmentScan, is_same_frame
from distmarkov.sources.assembly.time_checks import check_common_interval, check_plausible_dt
from distmarkov.sources.discovery.layouts import SegmentGroup
from distmarkov.sources.discovery.messages import make_diagnostics
from distmarkov.sources.readers.reader import Segment
from distmarkov.sources.readers.timestamps import TimeAxis, have_equal_steps, round_step

_POSTPROCESSING_SUFFIX = re.compile(
    r"(?:[-_.](?:no_?pbc|pbc|nojump|whole|mol|cent(?:er|re|ered)|fit(?:ted)?|aligned))+$", re.IGNORECASE
)
# The code, the message template and the remedy of each problem that assembly can detect.
_PROBLEMS: dict[str, tuple[Code, str, str]] = {
    "split": (
        "split_trajectory",
        "Trajectories are split where frames are missing, time jumps or new data begins: before {}.",
        "If segments are missing, add them to the sources.",
    ),
    "reordered": (
        "suspect_segments",
        "The segments of {} were listed out of time order, and were sorted by their time stamps.",
        "List them in time order.",
    ),
    "discarded": ("source_files", "Some runs have no frames left after discarding: {}.", "Pass a smaller discard."),
    "overwritten": (
        "suspect_segments",
        "By their time stamps, later segments replace half or more of the frames of {}.",
        "If they are different runs, list them separately.",
    ),
    "unjoined": (
        "suspect_segments",
        "Some files look like segments of one run, but are read as separate trajectories: {}.",
        "To join them, list them as one trajectory's segments, or set join='folders'.",
    ),
    "duplicated": (
        "duplicate_files",
        "Some files look like copies of one run, and count as independent, which makes error bars too narrow: {}.",
        "List one of each.",
    ),
}

type _LinkedScans = list[tuple[SegmentScan, Link]]


@dataclass
class Timeline:
    """The trajectories of an ingest, as extents of segments.

    Attributes
    ----------
    segments : list of Segment
        The segments that `extents` refer to.
    extents, names, start_labels, layouts : list
        For each trajectory: its extents, its name, the label of its starting structure, and its `SegmentGroup.layout`.
    dt : Duration or None
        The time between the frames of the files, before any stride.
    notes : list of str
        The choices that were made.
    diagnostics : list of Diagnostic
        The problems that were detected.
    """

    segments: list[Segment] = field(default_factory=list)
    extents: list[list[Extent]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    start_labels: list[str | None] = field(default_factory=list)
    layouts: list[str] = field(default_factory=list)
    dt: Duration | None = None
    notes: list[str] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)


def _get_regular_axis(scan: SegmentScan) -> TimeAxis | None:
    """Return the time axis of `scan` if it has a single, known step."""
    if declared_dt := scan.labels.get("dt"):
        return TimeAxis(Duration(*declared_dt).to("ps"))
    return axis if (axis := scan.time_axis) and axis.step and not axis.irregularity else None


def _infer_axis_across_files(runs: Sequence[Sequence[SegmentScan]]) -> TimeAxis | None:
    """Return the smallest step between consecutive files, for runs that have one frame per file."""
    axes = [
        TimeAxis(current.ranges[0].start_time - previous.ranges[0].start_time, current.time_axis.resolution)
        for scans in runs
        for previous, current in pairwise(scans)
        if previous.time_axis and current.time_axis
    ]
    return min((axis for axis in axes if axis.step > axis.error), key=lambda axis: axis.step, default=None)


def _resolve_dt(runs: Sequence[Sequence[SegmentScan]], dt: Duration | None, timeline: Timeline) -> float:
    """Set ``timeline.dt`` to the option `dt` or from the timestamps. Return the step of the timestamps, or 0."""
    scans = [scan for run in runs for scan in run]
    axes = [(scan, axis) for scan in scans if (axis := _get_regular_axis(scan))]
    if all(scan.segment.n_frames == 1 for scan in scans) and (axis := _infer_axis_across_files(runs)):
        axes = [(scans[0], axis)]
    best_scan, best_axis = min(axes, key=lambda pair: pair[1].error, default=(scans[0], TimeAxis()))
    step = round_step(best_axis) if axes else 0.0
    untimed_paths = [
        scan.segment.path
        for scan in scans
        if scan.labels.get("unitless") or (scan.segment.n_frames > 1 and not _get_regular_axis(scan))
    ]
    if conflicts := [(scan, axis) for scan, axis in axes if not have_equal_steps(best_axis, axis)]:
        sizes = [(scan.segment.path, round_step(axis)) for scan, axis in [(best_scan, best_axis), *conflicts]]
        steps = [f"{path} has {f'{size:g}' if untimed_paths else Duration(size, 'ps')}" for path, size in sizes]
        if dt is None:
            raise DistmarkovError(
                f"The files differ in the time between frames: {format_items(steps, 4)}. A model needs one time step. "
                "Ingest them separately, or subsample the finer ones; if the time stamps are wrong, give the true dt."
            )
        template = f"dt is {dt} as given, but the files' time stamps differ: {{}}."
        timeline.diagnostics += make_diagnostics("suspect_time_stamps", steps, template, "Check each file's time step.")
    timeline.diagnostics += check_common_interval(scans, is_dt_given=dt is not None)
    file_dt = Duration(step, "ps") if axes and not untimed_paths else None
    if declared_dt := scans[0].labels.get("dt"):
        file_dt = file_dt and Duration(*declared_dt)
    timeline.dt = dt or file_dt
    if dt:
        is_different = file_dt and not have_equal_steps(best_axis, TimeAxis(dt.to("ps")))
        timeline.notes.append(f"dt is {dt}, as given" + (f"; the time stamps say {file_dt}." if is_different else "."))
    elif file_dt:
        timeline.notes.append(f"dt is {file_dt}, from the {'source store' if declared_dt else 'time stamps'}.")
        paths = [scan.segment.path for scan, _ in axes if scan.time_axis and scan.ranges[0].start_time == 0]
        template = "The time stamps equal the frame numbers (0, 1, 2 ps, ...) in {}, as converters often write them."
        remedy = "Unless frames really are 1 ps apart, give dt (--dt)."
        timeline.diagnostics += make_diagnostics("suspect_time_stamps", paths if step == 1 else [], template, remedy)
        timeline.diagnostics += check_plausible_dt(scans, file_dt)
    else:
        paths = untimed_paths or [scan.segment.path for scan in scans]
        reason = f"there are no usable time stamps in {format_items(paths, 3)}"
        timeline.notes.append(f"dt is unknown, since {reason}. Times are in frames; give dt for physical ones.")
    return step


def _make_ranges(scan: SegmentScan, segment_index: int, link: Link, default_step: float) -> list[UniformFrameRange]:
    axis = scan.time_axis or TimeAxis()
    step = 0.0 if scan.time_axis is None or axis.irregularity else axis.step or default_step
    stops, ranges = [item.first_frame for item in scan.ranges[1:]] + [scan.segment.n_frames], []
    for item, stop in zip(scan.ranges, stops, strict=True):
        extent = segment_index, item.first_frame, stop - item.first_frame
        timing = item.start_time, item.end_time, step, axis.resolution
        link = link if not item.first_frame else "resumed" if item.is_resumed else "jump"
        ranges.append(UniformFrameRange(*extent, link, *timing, item.first_fingerprint, item.last_fingerprint))
    return ranges


def _iter_runs(group: SegmentGroup, scans: Mapping[str, Sequence[SegmentScan]]) -> Iterator[tuple[str, _LinkedScans]]:
    """Yield the name and the linked segments of the run `group`. Each array of a single file is a separate run."""
    file_scans = [scans.get(entry.file.path, ()) for entry in group.files]
    if len(file_scans) == 1:
        for scan in file_scans[0]:
            default_name = f"{group.name}:{scan.segment.member}" if len(file_scans[0]) > 1 else group.name
            yield scan.labels.get("name") or default_name, [(scan, "next")] if scan.segment.n_frames else []
        return
    run: _LinkedScans = []
    link: Link = "resumed" if group.layout == "GROMACS parts" else "next"
    is_previous_complete = True
    for entry, members, follows_gap in zip(group.files, file_scans, group.follows_gap, strict=True):
        if len(members) > 1:
            raise DistmarkovError(
                f"{entry.file.path} holds {len(members):,} trajectories, so it cannot be a segment. List it separately."
            )
        if has_frames := bool(members and members[0].segment.n_frames):
            run.append((members[0], link if is_previous_complete and not follows_gap else "gap"))
        is_previous_complete = has_frames and not members[0].is_truncated
    yield group.name, run


def build_timeline(
    groups: Sequence[SegmentGroup], scans: Mapping[str, Sequence[SegmentScan]], options: IngestOptions
) -> Timeline:
    """Join the usable `scans`, by path, of each of the `groups`. At least one scan must have frames."""
    timeline, dropped_counts, problems, run_ends = Timeline(), Counter[str](), defaultdict(list), []
    runs = [(group, name, run) for group in groups for name, run in _iter_runs(group, scans) if run]
    step = _resolve_dt([[scan for scan, _ in run] for _, _, run in runs], options.dt, timeline)
    discard = options.count_discarded_frames(timeline.dt)
    for group, name, run in runs:
        first_scan, first_index = run[0][0], len(timeline.segments)
        timeline.segments += [scan.segment for scan, _ in run]
        segments = [_make_ranges(scan, index, link, step) for index, (scan, link) in enumerate(run, first_index)]
        if len(segments) > 1 and group.layout in ("listed", "folder"):
            order = joining.find_time_order(segments, is_same_frame)
            if order != sorted(order):
                segments = [[replace(segments[index][0], link="gap"), *segments[index][1:]] for index in order]
                problems["reordered"].append(name)
        ranges = [frames for segment in segments for frames in segment]
        result = joining.join_ranges(ranges, is_same_frame, is_exact=first_scan.segment.kind != "atoms")
        dropped_counts += result.dropped_counts
        if 2 * result.dropped_counts["overlap"] >= sum(frames.n_frames for frames in ranges):
            problems["overwritten"].append(name)
        problems["split"] += [f"{timeline.segments[index].path} (frame {frame:,})" for index, frame in result.splits]
        if not (trajectories := joining.subsample_run(result, discard, options.stride)):
            problems["discarded"].append(name)
        for index, extents in enumerate(trajectories):
            timeline.extents.append(extents)
            timeline.names.append(f"{name} [{index + 1}]" if index else name)
            timeline.start_labels.append(group.start_label or first_scan.labels.get("start"))
            timeline.layouts.append(group.layout)
        if group.layout != "listed" and not first_scan.segment.member:
            run_ends.append((name, ranges[0], ranges[-1]))
    if not timeline.extents:
        raise make_discard_error(discard, max(sum(scan.segment.n_frames for scan, _ in run) for _, _, run in runs))
    for (previous_name, _, previous), (name, current, _) in pairwise(run_ends):
        if options.join != "none" and joining.is_continuation(previous, current, is_same_frame):
            problems["unjoined"].append(f"{previous_name} and {name}")
    problems["duplicated"] = _find_duplicate_runs(run_ends)
    for problem, (code, template, remedy) in _PROBLEMS.items():
        timeline.diagnostics += make_diagnostics(code, problems[problem], template, remedy)
    timeline.notes += _iter_notes(dropped_counts, discard, options.stride, timeline.dt)
    return timeline


def make_discard_error(discard: int, max_length: int) -> DistmarkovError:
    """Return the error for discarding at least as many frames as the longest run has."""
    return DistmarkovError(
        f"Discarding {discard:,} frames leaves none: the longest run has {max_length:,}. Pass a smaller discard."
    )


def _is_same_structure(first: object, second: object) -> bool:
    return isinstance(first, str) and isinstance(second, str) and is_same_frame(first, second)


def _find_duplicate_runs(run_ends: Sequence[tuple[str, UniformFrameRange, UniformFrameRange]]) -> list[str]:
    """Name the pairs of runs that seem to have the same frames, given each run's name and first and last range."""
    pairs, names_by_key, ends_by_stem = [], dict[object, str](), dict[object, tuple[str, object]]()
    for name, _, last in run_ends:
        if last.n_frames > 1 and last.last_fingerprint is not None:
            path = PurePosixPath(name)
            # Fitting or centring changes every coordinate, so such copies are matched by name.
            stem = _POSTPROCESSING_SUFFIX.sub("", path.stem) if isinstance(last.last_fingerprint, str) else path.stem
            content_key = last.n_frames, last.first_fingerprint, last.last_fingerprint
            for key in (content_key, (last.n_frames, last.end_time, path.parent, stem, path.suffix)):
                if (original_name := names_by_key.setdefault(key, name)) != name:
                    pairs.append(f"{original_name} and {name}")
                    break
            else:
                # A conversion to another format rounds the coordinates, so such copies are compared within a tolerance.
                original_name, fingerprint = ends_by_stem.setdefault((path.parent, stem), (name, last.last_fingerprint))
                if original_name != name and _is_same_structure(fingerprint, last.last_fingerprint):
                    pairs.append(f"{original_name} and {name}")
    return pairs


def _iter_notes(dropped_counts: Counter[str], discard: int, stride: int, dt: Duration | None) -> Iterator[str]:
    if dropped_counts["repeat"]:
        yield f"Frames dropped because they repeat the end of the segment before: {dropped_counts['repeat']:,}."
    if dropped_counts["overlap"]:
        yield f"Frames replaced by a later segment that overlaps them: {dropped_counts['overlap']:,}."
    if discard:
        yield f"Each run begins after {format_frames(discard, dt)} that are discarded."
    if stride > 1:
        yield f"One frame in {stride:,} is kept" + (f", so stored frames are {dt * stride} apart." if dt else ".")
