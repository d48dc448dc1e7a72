"""Joining of the segments of one run into trajectories.

Two frames become consecutive only if their timestamps are one step apart, if the second follows a duplicate of the
first, or if the user or a file layout declares them consecutive and the timestamps do not contradict that.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

from distmarkov.sources.readers.timestamps import STEP_TOLERANCE

# The relation of a range to the previous range:
#   next     it is declared to follow
#   resumed  it is declared to follow, and may have restarted from an earlier checkpoint
#   gap      frames may be missing before it
#   jump     the timestamps jump within one file
type Link = Literal["next", "resumed", "gap", "jump"]
type BoundaryAction = Literal["join", "repeat", "overlap", "split"]
type Extent = tuple[int, int, int]  # segment index, first frame and frame count
type FrameComparator = Callable[[Any, Any], bool]

# A restart from the first checkpoint overlaps the previous range by at most this many frames.
_MAX_FIRST_CHECKPOINT_FRAMES = 10


@dataclass(frozen=True, slots=True)
class UniformFrameRange:
    """A range of frames of one segment that are evenly spaced in time.

    Attributes
    ----------
    segment_index, first_frame, n_frames : int
        The segment, and the range of its frames.
    link : {"next", "resumed", "gap", "jump"}
        The relation to the previous range.
    start_time, end_time : float
        The timestamps of the first and last frame.
    step, resolution : float
        The time between frames, which is 0 without timestamps, and the rounding error of the timestamps.
    first_fingerprint, last_fingerprint : object
        Values that identify the first and last frame; None if equal frames would be no evidence of a duplicate.
    """

    segment_index: int
    first_frame: int
    n_frames: int
    link: Link
    start_time: float = 0.0
    end_time: float = 0.0
    step: float = 0.0
    resolution: float = 0.0
    first_fingerprint: object = None
    last_fingerprint: object = None

    def locate_time(self, time: float) -> float:
        """Convert `time` to a fractional frame index relative to the start of this range."""
        mean_step = (self.end_time - self.start_time) / (self.n_frames - 1) if self.n_frames > 1 else self.step
        return (time - self.start_time) / (mean_step or self.step)


@dataclass(slots=True)
class _RangeSlice:
    frames: UniformFrameRange
    start: int
    stop: int
    starts_trajectory: bool
    run_offset: int  # frames from the start of the run to the start of `frames`


@dataclass
class JoinResult:
    """The trajectories of one run, and the changes made at its boundaries.

    Attributes
    ----------
    trajectories : list of list of Extent
        The extents of each trajectory.
    dropped_counts : Counter
        The number of frames dropped as a "repeat", and as an "overlap".
    run_offsets : list of int
        For each trajectory, the number of frames of the run before it, including missing frames.
    splits : list of (int, int)
        The segment index and the frame at which each trajectory but the first begins.
    """

    trajectories: list[list[Extent]] = field(default_factory=list)
    dropped_counts: Counter[str] = field(default_factory=Counter)
    run_offsets: list[int] = field(default_factory=list)
    splits: list[tuple[int, int]] = field(default_factory=list)


def _compute_tolerance(previous: UniformFrameRange, current: UniformFrameRange) -> float:
    """Return the allowed error of a timestamp, in steps."""
    return max(STEP_TOLERANCE, max(previous.resolution, current.resolution) / previous.step)


def _count_steps_between(previous: UniformFrameRange, current: UniformFrameRange) -> float | None:
    """Return the steps from the end of `previous` to the start of `current`; None if they have no common step."""
    if not previous.step or abs(previous.step - current.step) > STEP_TOLERANCE * previous.step:
        return None
    return (current.start_time - previous.end_time) / previous.step


def is_continuation(previous: UniformFrameRange, current: UniformFrameRange, is_same: FrameComparator) -> bool:
    """Return whether timestamps or fingerprints suggest that `current` continues `previous`."""
    steps = _count_steps_between(previous, current)
    if steps is not None and previous.n_frames > 1 and current.start_time > 1.5 * current.step:
        return bool(-previous.n_frames / 2 < steps < 1 + _compute_tolerance(previous, current))
    return previous.n_frames > 1 and is_same(previous.last_fingerprint, current.first_fingerprint)


def _classify_boundary(
    ranges: Sequence[UniformFrameRange], index: int, origin_index: int, is_same: FrameComparator, is_exact: bool
) -> BoundaryAction:
    """Choose the action before ``ranges[index]``. The timestamps were last reset at ``ranges[origin_index]``."""
    previous, current, origin = ranges[index - 1], ranges[index], ranges[origin_index]
    is_repeat = is_same(previous.last_fingerprint, current.first_fingerprint)
    default_action: BoundaryAction = "join" if current.link in ("next", "resumed") else "split"
    if (steps := _count_steps_between(previous, current)) is None:
        return "repeat" if is_repeat else default_action
    tolerance, is_resumed = _compute_tolerance(previous, current), current.link == "resumed"
    # Printed features can be equal by chance, so for them an advancing timestamp takes precedence.
    if is_repeat and steps <= 1 + tolerance and not (is_exact and steps > 0.5):
        return "repeat"
    if steps > 0.5:
        return "join" if abs(steps - 1) <= min(tolerance, 0.5) else "split"
    if tolerance > 0.5 and steps >= 1 - tolerance and current.first_fingerprint is not None and not is_exact:
        return "join"  # the timestamps are too coarse to resolve one step, and the frame is not a duplicate

    steps_since_origin = (current.start_time - origin.start_time) / previous.step
    if current.link == "jump":
        # No restart is declared. Without fingerprints, a duplicate timestamp marks a duplicate frame.
        is_duplicate = current.first_fingerprint is None and abs(steps) <= tolerance < steps_since_origin
        return "overlap" if is_duplicate else "split"
    # After a reset, the first timestamp is either 0 or one step.
    max_initial_time = (1 + STEP_TOLERANCE) * previous.step
    is_reset = max(abs(origin.start_time), abs(current.start_time)) <= max_initial_time
    if steps_since_origin > tolerance:
        if is_reset and is_resumed:  # a reset, or a restart from the first checkpoint
            return "split" if steps < -_MAX_FIRST_CHECKPOINT_FRAMES else "overlap"
        return default_action if is_reset and steps < -tolerance else "overlap"
    if is_same(origin.first_fingerprint, current.first_fingerprint):  # a rerun from the same structure
        return "overlap" if is_resumed else "split"
    if is_reset:
        return default_action
    if steps_since_origin >= -tolerance:  # two restarts from one checkpoint, or segments with a common start time
        return "overlap" if is_resumed else default_action
    return default_action if is_resumed and abs(current.start_time) <= max_initial_time else "split"


def _remove_overlap(
    slices: list[_RangeSlice], min_index: int, current: UniformFrameRange
) -> tuple[list[_RangeSlice], bool]:
    """Remove the frames of ``slices[min_index:]`` from the start time of `current` on.

    Return the removed frames, latest first, and whether `current` must start a new trajectory.
    """
    removed_slices, starts_trajectory = [], True
    while len(slices) > min_index:
        last = slices[-1]
        position, tolerance = last.frames.locate_time(current.start_time), _compute_tolerance(last.frames, current)
        if round(position) > last.start:
            removed_slices.append(replace(last, start=min(last.stop, round(position))))
            last.stop = removed_slices[-1].start
            return removed_slices, abs(position - last.stop) > tolerance
        starts_trajectory = last.starts_trajectory or abs(position - last.start) > tolerance
        removed_slices.append(slices.pop())
    return removed_slices, starts_trajectory


def _subtract_ranges(slices: Sequence[_RangeSlice], ranges: Sequence[UniformFrameRange]) -> list[_RangeSlice]:
    """Return the frames of `slices` whose times none of the `ranges` covers, each slice starting a trajectory."""
    remainders = []
    for item in slices:
        start = item.start
        for frames in sorted(ranges, key=lambda frames: frames.start_time):
            stop = min(item.stop, round(item.frames.locate_time(frames.start_time)))
            remainders += [replace(item, start=start, stop=stop, starts_trajectory=True)] if stop > start else []
            start = max(start, round(item.frames.locate_time(frames.end_time)) + 1)
        remainders += [replace(item, start=start, starts_trajectory=True)] if item.stop > start else []
    return remainders


def _compute_run_offset(previous: _RangeSlice, link: Link, action: BoundaryAction, steps: float | None) -> int:
    last_offset = previous.run_offset + previous.frames.n_frames - 1
    if action in ("join", "repeat"):
        return last_offset + (action == "join")
    if steps is not None and (action == "overlap" or steps > 0.5):
        return last_offset + round(steps)
    return last_offset + 1 if link == "gap" else 0  # a different run begins, unless segments are only missing


def join_ranges(ranges: Sequence[UniformFrameRange], is_same: FrameComparator, *, is_exact: bool = False) -> JoinResult:
    """Join the non-empty, ordered `ranges` of one run.

    `is_same` compares two fingerprints. `is_exact` means that it tests table rows for equality.
    """
    result = JoinResult()
    slices = [_RangeSlice(frames, 0, frames.n_frames, True, 0) for frames in ranges[:1]]
    origin_index, origin_slice_index = 0, 0  # the last reset of the timestamps, in `ranges` and in `slices`
    origin_indices, overlaps = [0], []
    for index, (previous, current) in enumerate(pairwise(ranges), 1):
        action = _classify_boundary(ranges, index, origin_index, is_same, is_exact)
        starts_trajectory, steps = action == "split", _count_steps_between(previous, current)
        run_offset = _compute_run_offset(slices[-1], current.link, action, steps)
        if action == "overlap":
            removed_slices, starts_trajectory = _remove_overlap(slices, origin_slice_index, current)
            overlaps.append((index, removed_slices))
        elif steps is None or (steps < -0.5 if action == "repeat" else steps < 0.5):
            origin_index, origin_slice_index = index, len(slices)
        origin_indices.append(origin_index)
        result.dropped_counts["repeat"] += action == "repeat"
        slices.append(_RangeSlice(current, int(action == "repeat"), current.n_frames, starts_trajectory, run_offset))
    for index, removed_slices in overlaps:
        # The overlapping range usually covers every removed frame, so the later ranges are rarely searched.
        if remainders := _subtract_ranges(removed_slices, [ranges[index]]):
            later_ranges = ranges[index : bisect_right(origin_indices, origin_indices[index])]
            remainders = _subtract_ranges(removed_slices[::-1], later_ranges)
        removed_count = sum(item.stop - item.start for item in removed_slices)
        dropped_count = removed_count - sum(item.stop - item.start for item in remainders)
        result.dropped_counts["repeat" if dropped_count == 1 else "overlap"] += dropped_count
        slices += remainders
    for item in slices:
        location = item.frames.segment_index, item.frames.first_frame + item.start
        if item.starts_trajectory:
            result.splits += [location] if result.trajectories else []
            result.trajectories.append([])
            result.run_offsets.append(max(0, item.run_offset + item.start))
        if item.stop > item.start:
            result.trajectories[-1].append((*location, item.stop - item.start))
    return result


def find_time_order(segments: Sequence[Sequence[UniformFrameRange]], is_same: FrameComparator) -> list[int]:
    """Return the indices of `segments` in time order if only that order is consistent, and otherwise as listed."""
    listed_order = list(range(len(segments)))
    time_order = sorted(listed_order, key=lambda index: segments[index][0].start_time)
    for previous, current in pairwise(segments):
        is_earlier = current[0].start_time < previous[0].start_time
        if is_earlier and is_same(previous[-1].last_fingerprint, current[0].first_fingerprint):
            return listed_order
    for previous, current in pairwise(segments[index] for index in time_order):
        steps = _count_steps_between(previous[-1], current[0])
        if steps is None or steps < -0.5 or current[0].start_time == previous[0].start_time:
            return listed_order
    return time_order


def subsample_run(run: JoinResult, discard: int, stride: int) -> list[list[Extent]]:
    """Drop the first `discard` frames of `run`, then select every `stride`-th frame of each trajectory.

    >>> subsample_run(JoinResult([[(0, 0, 5), (1, 1, 4)]], run_offsets=[0]), 1, 3)
    [[(0, 1, 2), (1, 3, 1)]]
    """
    trajectories = []
    for extents, run_offset in zip(run.trajectories, run.run_offsets, strict=True):
        offset, strided_extents = max(0, discard - run_offset), []
        for segment_index, first_frame, n_frames in extents:
            if count := len(range(offset, n_frames, stride)):
                strided_extents.append((segment_index, first_frame + offset, count))
            offset += count * stride - n_frames
        trajectories += [strided_extents] if strided_extents else []
    return trajectories
