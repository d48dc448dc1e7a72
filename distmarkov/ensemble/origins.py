"""The mapping from rows to their source files and frames."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distmarkov.arrays import Array, compute_offsets, split_ranges


@dataclass(frozen=True, eq=False)
class Origins:
    """The segments that an ensemble's rows were read from, in the order of the rows.

    Segment ``i`` is ``lengths[i]`` frames of ``paths[file[i]]``: frame ``first[i]`` and every
    `stride`-th after it.
    """

    paths: tuple[str, ...]
    file_indices: Array
    first_frames: Array
    lengths: Array
    stride: int = 1

    @cached_property
    def edges(self) -> Array:
        """Return the first row of each segment, followed by the number of rows."""
        return compute_offsets(self.lengths)

    def locate_row(self, row: int) -> tuple[str, int]:
        """Return the source file of `row` and its zero-based frame index in that file."""
        origin = self.take_ranges(np.array([row]), np.array([1]))
        return self.paths[origin.file_indices[0]], int(origin.first_frames[0])

    def take_ranges(self, starts: Array, lengths: Array) -> Origins:
        """Return the origins of the concatenation of the specified row ranges."""
        _, segments, offsets, counts = split_ranges(self.edges, starts, lengths)
        first_frames = self.first_frames[segments] + offsets * self.stride
        return Origins(self.paths, self.file_indices[segments], first_frames, counts, self.stride)
