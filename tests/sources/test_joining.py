"""Joining, compared with a simulated run in which each frame records its segment and time index."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distmarkov.sources.assembly.joining import (
    JoinResult,
    UniformFrameRange,
    find_time_order,
    join_ranges,
    subsample_run,
)
from distmarkov.sources.readers.timestamps import compute_resolution, fit_time_axis

LINKS = st.sampled_from(["next", "resumed", "gap", "jump"])


def is_same_frame(first, second):
    return first is not None and first == second


def expand_trajectories(result, segments):
    return [
        [frame for segment, first, count in extents for frame in segments[segment][first : first + count]]
        for extents in result.trajectories
    ]


@st.composite
def draw_restart_history(draw):
    """Draw the ranges, the segments of frames (segment index, time index), the final run, and its lost frames."""
    time_mode = draw(st.sampled_from(["continuous", "reset", "none"]))
    link = draw(st.sampled_from(["next", "resumed"]))
    step, origin = draw(st.sampled_from([0.002, 1.0, 200.0])), draw(st.sampled_from([0, 0, 7, 5000]))
    run, segments, ranges, lost_frames, follows_gap = [], [], [], set(), False
    for index in range(draw(st.integers(1, 7))):
        event = draw(st.sampled_from(["continue", "repeat", "delete", "rewind"])) if run else "continue"
        if event == "rewind" and time_mode == "continuous" and len(run) > 3:
            run = run[: draw(st.integers(2, len(run) - 1))]
        if event == "delete":
            deleted_frames = [(f"lost {index}", len(run) + i) for i in range(draw(st.integers(1, 5)))]
            run, lost_frames, follows_gap = run + deleted_frames, lost_frames | set(deleted_frames), True
        new_frames = [(index, len(run) + i) for i in range(draw(st.integers(1, 6)))]
        frames = run[-1:] * (event == "repeat") + new_frames
        run += new_frames
        first = origin + frames[0][1] if time_mode == "continuous" else 0
        times = np.float32([first * step, (first + len(frames) - 1) * step]).astype(float)
        # Only continuous timestamps reveal a gap that is not declared.
        declared_link = "gap" if follows_gap and (time_mode != "continuous" or draw(st.booleans())) else link
        timing = (*times, 0.0 if time_mode == "none" else step, compute_resolution(times))
        ranges.append(UniformFrameRange(index, 0, len(frames), declared_link, *timing, frames[0], frames[-1]))
        segments.append(frames)
        follows_gap = False
    return ranges, segments, run, lost_frames


@settings(max_examples=800)
@given(draw_restart_history())
@pytest.mark.slow
def test_joining_recovers_simulated_run(history):
    ranges, segments, run, lost_frames = history
    expected = [[]]
    for frame in run:
        expected.append([]) if frame in lost_frames else expected[-1].append(frame)
    expected = [frames for frames in expected if frames]
    actual = expand_trajectories(join_ranges(ranges, is_same_frame), segments)
    assert actual[: len(expected)] == expected
    # Frames abandoned by a rewind form separate trajectories, at the times that no later segment covers.
    latest = {frame[1]: frame for frames in segments for frame in frames}
    assert sorted(frame for frames in actual for frame in frames) == sorted(latest.values())
    for frames in actual[len(expected) :]:
        assert frames == [(frames[0][0], frames[0][1] + i) for i in range(len(frames))]


@st.composite
def draw_ranges(draw):
    ranges = []
    for index in range(draw(st.integers(1, 6))):
        count, start = draw(st.integers(1, 5)), draw(st.integers(-2, 24)) / 2
        step, fingerprints = draw(st.sampled_from([0.0, 1.0, 1.0, 1.0, 3.0])), st.sampled_from([None, *range(12)])
        timing = (start, start + step * (count - 1), step, draw(st.sampled_from([0.0, 0.0, 2.0])))
        ranges.append(UniformFrameRange(index, 0, count, draw(LINKS), *timing, draw(fingerprints), draw(fingerprints)))
    return ranges


@settings(max_examples=500)
@given(draw_ranges(), st.booleans())
@pytest.mark.slow
def test_joining_never_crashes_or_bridges_a_time_gap(ranges, is_exact):
    assert sorted(find_time_order([[item] for item in ranges], is_same_frame)) == list(range(len(ranges)))
    result = join_ranges(ranges, is_same_frame, is_exact=is_exact)
    trajectories = expand_trajectories(
        result, [[(item.segment_index, i) for i in range(item.n_frames)] for item in ranges]
    )
    frames = [frame for frames in trajectories for frame in frames]
    assert len(frames) == len(set(frames))
    assert all(frames == sorted(frames) for frames in trajectories)
    assert len(frames) + result.dropped_counts.total() == sum(item.n_frames for item in ranges)
    for (first_segment, i), (second_segment, j) in (pair for frames in trajectories for pair in pairwise(frames)):
        previous, current = ranges[first_segment], ranges[second_segment]
        if first_segment == second_segment:
            assert j == i + 1
        elif second_segment == first_segment + 1 and j == 0:
            time_difference = current.start_time - (previous.start_time + i * previous.step)
            if (
                previous.step == current.step > 0
                and not previous.resolution + current.resolution
                and time_difference > 0
            ):
                assert time_difference == previous.step
            elif current.link in ("gap", "jump"):
                assert previous.step == current.step > 0 < previous.resolution + current.resolution


@settings(max_examples=200)
@given(
    st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(0, 20),
    st.integers(1, 7),
)
def test_discard_and_stride_equal_slicing(lengths, discard, stride):
    trajectories = [
        [(10 * trajectory + segment, 2, count) for segment, count in enumerate(counts)]
        for trajectory, counts in enumerate(lengths)
    ]
    expected, remaining_discard, run_offsets = [], discard, np.cumsum([0, *map(sum, lengths)])[:-1].tolist()
    for extents in trajectories:
        frames = [(segment, first + i) for segment, first, count in extents for i in range(count)]
        expected.append(frames[remaining_discard::stride])
        remaining_discard = max(0, remaining_discard - len(frames))
    actual = [
        [(segment, first + i * stride) for segment, first, count in extents for i in range(count)]
        for extents in subsample_run(JoinResult(trajectories, run_offsets=run_offsets), discard, stride)
    ]
    assert actual == [frames for frames in expected if frames]


@settings(max_examples=300)
@given(
    st.sampled_from([0.002, 0.1, 1 / 3, 10.0]),
    st.integers(0, 10**6),
    st.sets(st.integers(1, 19).map(lambda n: 3 * n), max_size=6),
)
def test_rounded_timestamps_reveal_exactly_the_missing_frames(step, start, missing):
    time_indices = np.setdiff1d(np.arange(80), list(missing))
    times = ((start + time_indices) * step).astype(np.float32).astype(float)
    axis, jumps = fit_time_axis(times, compute_resolution(times))
    assert time_indices[jumps].tolist() == sorted(time_index + 1 for time_index in missing)
    assert abs(axis.step - step) <= axis.error + 1e-12


@settings(max_examples=300)
@given(st.lists(st.floats(width=32) | st.integers(0, 5).map(float), min_size=1, max_size=30))
def test_time_axis_is_finite_for_any_timestamps(timestamps):
    times = np.array(timestamps)
    axis, jumps = fit_time_axis(times, compute_resolution(times))
    assert axis is None or np.isfinite([axis.step, axis.error]).all()
    assert set(jumps.tolist()) <= set(range(1, len(times)))
