"""Blocks of frames with the lag's overlap, and the plan that splits an ensemble into tasks and blocks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from types import MappingProxyType

import numpy as np

from distmarkov.arrays import Array, expand_ranges, find_range_index
from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.settings import get_setting
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.frames import Frames, ReadCost, make_read_only
from distmarkov.errors import DistmarkovError, format_items

_MIB = 2**20
_MIN_TASK_BYTES = 2 * _MIB  # smaller tasks are dominated by scheduling overhead
_TARGET_TASK_BYTES = 1024 * _MIB  # about a second of streaming
_MAX_TASKS = 20_000

NO_ALIGNED: Mapping[str, Ensemble] = MappingProxyType({})


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive rows that a block owns, followed by the overlap that its last pairs extend into.

    A pair (t, t + lag) belongs to the block that owns t, so each pair is processed exactly once.

    Attributes
    ----------
    data : ndarray of shape (n_owned + overlap, n_columns)
        The rows, read-only and C-contiguous. The overlap is truncated at the end of the last trajectory.
    start : int
        The ensemble row of ``data[0]``.
    n_owned : int
        The number of rows that the block owns.
    bounds : ndarray of shape (n_trajectories + 1,)
        The offset in `data` of each trajectory that has owned rows, followed by the end of the last one.
    aligned : mapping of str to ndarray
        The same rows of other ensembles, by name, each in its original dtype.
    """

    data: Array
    start: int
    n_owned: int
    bounds: Array
    aligned: Mapping[str, Array] = field(default_factory=dict)

    def compute_pair_ranges(self, lag: int) -> tuple[Array, Array]:
        """Return, for each trajectory, the start and stop of the owned rows t whose t + `lag` is in it."""
        starts = self.bounds[:-1]
        return starts, np.maximum(starts, np.minimum(self.bounds[1:] - lag, self.n_owned))

    def compute_pair_rows(self, lag: int) -> Array:
        """Return every owned row t whose t + `lag` is in the same trajectory."""
        starts, stops = self.compute_pair_ranges(lag)
        return expand_ranges(starts, stops - starts)


@dataclass(frozen=True, eq=False)
class Span:
    """The lazy rows of one task. They are read block by block, so memory does not grow with the span's length."""

    frames: Frames
    start: int
    n_owned: int
    bounds: Array
    overlap: int
    block_frames: int
    aligned: Mapping[str, Frames] = field(default_factory=dict)

    def skip_rows(self, n_rows: int) -> Span:
        """Return this span without its first `n_rows` rows."""
        frames, aligned = _take_windows(self.frames, self.aligned, n_rows, self.frames.shape[0])
        start, n_owned, bounds = self.start + n_rows, self.n_owned - n_rows, np.maximum(self.bounds - n_rows, 0)
        return Span(frames, start, n_owned, bounds, self.overlap, self.block_frames, aligned)

    def read_blocks(self) -> Iterator[Block]:
        """Read the blocks in order."""
        # New windows, so that their buffers are released when this task ends.
        frames, aligned = _take_windows(self.frames, self.aligned, 0, self.frames.shape[0])
        for start, stop in _iter_row_ranges(self.n_owned, self.block_frames):
            bounds = _clip_bounds(self.bounds, start, stop, self.overlap)
            overlap_stop = start + int(bounds[-1])
            arrays = {name: make_read_only(table.read(start, overlap_stop)) for name, table in aligned.items()}
            yield Block(
                make_read_only(frames.read(start, overlap_stop)), self.start + start, stop - start, bounds, arrays
            )


def _take_windows(
    frames: Frames, aligned: Mapping[str, Frames], start: int, stop: int
) -> tuple[Frames, dict[str, Frames]]:
    return frames.slice_rows(start, stop), {name: table.slice_rows(start, stop) for name, table in aligned.items()}


def _iter_row_ranges(n_rows: int, range_length: int) -> Iterator[tuple[int, int]]:
    return pairwise([*range(0, n_rows, range_length), n_rows])


def _clip_bounds(edges: Array, start: int, stop: int, overlap: int) -> Array:
    """Return the boundaries, relative to `start`, of the trajectories with rows from `start` to `stop`."""
    first, last = find_range_index(edges, start), np.searchsorted(edges, stop, side="left")
    bounds: Array = np.clip(edges[first : last + 1], start, stop + overlap) - start
    return bounds


@dataclass(frozen=True)
class PassRequirements:
    """The overlap and memory that a pass needs, from which blocks are sized and memory is checked.

    Attributes
    ----------
    overlap : int
        The longest lag, in frames.
    frame_bytes : int
        The working memory for each frame of a block.
    value_bytes : int
        The size of a task's value. A merge holds about four values.
    block_bytes : int
        The fastest block size. The default fits in the processor's cache.
    min_frames : int
        The minimum efficient block length, used if memory allows.
    remedy : str
        The advice in the error that is raised when the pass does not fit in memory.
    """

    overlap: int = 0
    frame_bytes: int = 0
    value_bytes: int = 0
    block_bytes: int = 8 * _MIB
    min_frames: int = 1
    remedy: str = "Use fewer features or a shorter lag."


@dataclass(frozen=True)
class PassPlan:
    """The number of frames in a block and in a task, and the peak memory of a task in bytes."""

    block_frames: int
    task_frames: int
    task_bytes: int


def plan_pass(
    n_rows: int, cost: ReadCost, requirements: PassRequirements, label: str, n_concurrent_passes: int = 1
) -> PassPlan:
    """Size the blocks and tasks of one pass for the current workers. Raise `TooLargeError` if it cannot fit."""
    capacity = get_capacity()
    frame_bytes = max(1, cost.frame_bytes + requirements.frame_bytes)
    fixed_bytes = 4 * requirements.value_bytes + cost.buffer_bytes + min(requirements.overlap, n_rows) * frame_bytes
    capacity.require_memory(fixed_bytes + min(64, n_rows) * frame_bytes, f"The pass for {label}", requirements.remedy)
    # A block much shorter than its overlap would mostly read frames that other blocks own.
    preferred_frames = max(requirements.block_bytes // frame_bytes, requirements.min_frames, 4 * requirements.overlap)
    max_frames = (capacity.task_bytes - fixed_bytes) // frame_bytes
    block_frames = get_setting("block_frames") or max(1, min(preferred_frames, max_frames))

    total_bytes = n_rows * frame_bytes
    # Tasks that read little more than the size of their value would be dominated by merging.
    max_efficient_tasks = total_bytes // min(max(_MIN_TASK_BYTES, 4 * requirements.value_bytes), 64 * _MIB)
    tasks_per_slot = 4 if requirements.value_bytes < _MIB and total_bytes > 256 * _MIB * capacity.n_slots else 1
    n_tasks = max(1, min(-(-tasks_per_slot * capacity.n_slots // n_concurrent_passes), max_efficient_tasks))
    target_bytes = max(_TARGET_TASK_BYTES, 16 * requirements.value_bytes)
    if (n_tasks_by_size := min(total_bytes // target_bytes, _MAX_TASKS // n_concurrent_passes)) > n_tasks:
        n_tasks = -(-n_tasks_by_size // capacity.n_slots) * capacity.n_slots
    task_frames = get_setting("task_frames") or max(1, -(-n_rows // n_tasks))
    return PassPlan(block_frames, task_frames, fixed_bytes + min(block_frames, task_frames) * frame_bytes)


def validate_aligned(ens: Ensemble, aligned: Mapping[str, Ensemble]) -> None:
    """Raise unless each of the `aligned` ensembles has the trajectory lengths of `ens`."""
    for name, other in aligned.items():
        if not np.array_equal(ens.lengths, other.lengths):
            actual, expected = (f"{len(e):,} trajectories ({format_items(e.lengths, 4)} frames)" for e in (other, ens))
            raise DistmarkovError(
                f"The {name} have {actual}, but the {ens.kind} have {expected}. "
                "Compute both from the same files, with the same stride and discard."
            )


def compute_read_cost(ens: Ensemble, aligned: Mapping[str, Ensemble]) -> ReadCost:
    """Return the cost of reading `ens` together with `aligned`."""
    costs = [source.frames.cost for source in (ens, *aligned.values())]
    return ReadCost(
        sum(cost.frame_bytes for cost in costs),
        sum(cost.buffer_bytes for cost in costs),
        all(cost.in_memory for cost in costs),
        any(cost.holds_gil for cost in costs),
    )


def plan_spans(
    ens: Ensemble,
    requirements: PassRequirements,
    label: str,
    *,
    row_alignment: int = 1,
    n_concurrent_passes: int = 1,
    aligned: Mapping[str, Ensemble] = NO_ALIGNED,
) -> list[Span]:
    """Split `ens`, and the `aligned` ensembles of the same frames, into the spans of one pass.

    Spans start at multiples of `row_alignment`. `n_concurrent_passes` counts the similar passes in the graph.
    """
    validate_aligned(ens, aligned)
    plan = plan_pass(ens.n_frames, compute_read_cost(ens, aligned), requirements, label, n_concurrent_passes)
    aligned_frames = {name: other.frames for name, other in aligned.items()}
    spans = []
    for start, stop in _iter_row_ranges(ens.n_frames, -(-plan.task_frames // row_alignment) * row_alignment):
        bounds = _clip_bounds(ens.edges, start, stop, requirements.overlap)
        frames, windows = _take_windows(ens.frames, aligned_frames, start, start + int(bounds[-1]))
        spans.append(Span(frames, start, stop - start, bounds, requirements.overlap, plan.block_frames, windows))
    return spans
