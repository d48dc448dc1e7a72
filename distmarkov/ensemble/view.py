"""Lazy xarray views of a table of frames."""

from collections.abc import Sequence
from functools import partial
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr

from distmarkov.arrays import Array, compute_offsets, find_range_index
from distmarkov.ensemble.frames import Frames
from distmarkov.ensemble.time import Duration, get_frame_duration, get_time_unit

_CHUNK_BYTES = 64 * 2**20


def _read_chunk(frames: Frames, start: int, stop: int) -> Array:
    return frames.slice_rows(start, stop).read(0, stop - start)


def _compute_times(edges: Array, frame_duration: float, rows: Array) -> Array:
    return np.asarray((rows - edges[find_range_index(edges, rows)]) * frame_duration)


def build_dataset(
    variable: str,
    frames: Frames,
    lengths: Array,
    names: Sequence[str],
    columns: Sequence[str],
    sites: Sequence[str | int],
    dt: Duration | None,
) -> xr.Dataset:
    """Build a Dask-backed dataset of `frames`, with each row's trajectory and time since that trajectory's start."""
    edges = compute_offsets(lengths)
    rows = da.arange(frames.shape[0], chunks=max(1, _CHUNK_BYTES // max(8, frames.cost.frame_bytes)))
    trajectories = rows.map_blocks(partial(find_range_index, edges), meta=np.empty(0, np.int64))
    times = rows.map_blocks(partial(_compute_times, edges, get_frame_duration(dt)), meta=np.empty(0, float))
    values = da.map_blocks(
        lambda block_info=None: _read_chunk(frames, *block_info[None]["array-location"][0]),
        chunks=(rows.chunks[0], (len(columns),)),
        meta=np.empty((0, 0), frames.dtype),
        name=f"{variable}-{uuid4().hex}",  # the default name is a hash, which would read the rows
    )
    coordinates = {
        "column": list(columns),
        "site": ("column", list(sites)),
        "trajectory": ("frame", trajectories),
        "time": ("frame", times, {"units": get_time_unit(dt)}),
        "name": ("run", list(names)),
        "length": ("run", lengths),
    }
    return xr.Dataset({variable: (("frame", "column"), values)}, coordinates, {"dt": str(dt)} if dt else {})
