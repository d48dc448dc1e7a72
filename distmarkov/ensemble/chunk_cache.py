"""Reading row ranges of a chunked array without decoding a chunk twice."""

from collections.abc import Callable

import numpy as np

from distmarkov.arrays import Array


class ChunkCache:
    """Keep the last `size` chunks of the latest read, in which the next block or trajectory usually begins."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._chunks: dict[int, Array] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return ChunkCache, (self._size,)  # cached chunks are not sent to workers

    def read_rows(self, rows: range, chunk_rows: int, read_chunk: Callable[[int], Array], first_row: int = 0) -> Array:
        """Return a non-empty range of rows. ``read_chunk(index)`` must omit the rows before `first_row`."""
        indices = range(rows.start // chunk_rows, -(-rows.stop // chunk_rows))
        cached, self._chunks = self._chunks, {}  # another thread may be reading too
        slices = []
        for index in indices:
            chunk = cached[index] if index in cached else read_chunk(index)
            offset = max(first_row, index * chunk_rows)
            slices.append(chunk[max(0, rows.start - offset) : rows.stop - offset])
            if index in indices[-self._size :]:
                self._chunks[index] = chunk
        return slices[0] if len(slices) == 1 else np.concatenate(slices)
