"""The stored rows that an ensemble covers, so that later versions can reuse results computed from them.

Batches are immutable, so a batch name and an offset identify a row permanently.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from distmarkov.arrays import Array, compute_offsets, find_range_index, split_ranges
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.frames import JoinedFrames
from distmarkov.ensemble.stored_frames import StoredFrames

type Coverage = dict[str, Any]

_BATCH_ADDRESS_STRIDE = 2**44  # exceeds the number of rows in any batch


def compute_coverage(ens: Ensemble) -> Coverage | None:
    """Return the stored rows and columns of `ens` as JSON values, or None unless all are read from a store."""
    frames = ens.frames
    if not isinstance(frames, JoinedFrames) or not all(isinstance(table, StoredFrames) for table in frames.tables):
        return None
    tables = cast(Sequence[StoredFrames], frames.tables)
    return {
        "batches": [table.array.directory.url.rsplit("/", 2)[-2] for table in tables],
        "batch": frames.table_indices.tolist(),
        "offset": (frames.offsets + np.array([table.start for table in tables])[frames.table_indices]).tolist(),
        "length": frames.lengths.tolist(),
        "trajectories": ens.lengths.tolist(),
        "columns": None if tables[0].columns is None else tables[0].columns.tolist(),
    }


def find_common_rows(old: Coverage, new: Coverage) -> Array:
    """Return the row ranges common to `old` and `new`, sorted, as (n, 3): start in `new`, start in `old`, length."""
    if old["columns"] != new["columns"]:
        return np.empty((0, 3), np.int64)
    batch_indices = {name: index for index, name in enumerate(dict.fromkeys(old["batches"] + new["batches"]))}

    def compute_addresses(coverage: Coverage) -> tuple[Array, Array]:
        batches = np.array([batch_indices[name] for name in coverage["batches"]])[coverage["batch"]]
        return batches * _BATCH_ADDRESS_STRIDE + coverage["offset"], np.array(coverage["length"], np.int64)

    (old_addresses, old_lengths), (new_addresses, new_lengths) = compute_addresses(old), compute_addresses(new)
    order = np.argsort(old_addresses)
    # The odd intervals between these edges are in `old`, and the even intervals are not.
    old_bounds = np.column_stack([old_addresses, old_addresses + old_lengths])[order].ravel()
    edges = np.concatenate([[0], old_bounds, [len(batch_indices) * _BATCH_ADDRESS_STRIDE]])
    _, intervals, _, lengths = subranges = np.array(split_ranges(edges, new_addresses, new_lengths))
    extents, intervals, offsets, lengths = subranges[:, (intervals % 2 == 1) & (lengths > 0)]
    new_rows = compute_offsets(new_lengths)[extents] + edges[intervals] + offsets - new_addresses[extents]
    return np.column_stack([new_rows, compute_offsets(old_lengths)[order[intervals // 2]] + offsets, lengths])


def select_added_pairs(ens: Ensemble, old: Coverage, lag: int) -> Ensemble | None:
    """Select the rows whose pairs at `lag` are exactly those that `ens` has and `old` lacks. There may be none.

    Returns None if sums over `old` cannot be extended, because a trajectory was removed, changed or split.
    """
    if (new := compute_coverage(ens)) is None:
        return None
    new_rows, old_rows, common_lengths = find_common_rows(old, new).T
    old_edges = compute_offsets(old["trajectories"])
    subranges = np.array(split_ranges(old_edges, old_rows, common_lengths))
    range_indices, old_trajectories, _, lengths = subranges[:, subranges[3] > 0]
    starts = (new_rows - old_rows)[range_indices] + old_edges[old_trajectories]  # of the old trajectories, in `ens`
    trajectories = find_range_index(ens.edges[:-1], starts)
    old_lengths = np.zeros(len(ens), np.int64)
    np.add.at(old_lengths, trajectories, lengths)
    is_complete = old_lengths[trajectories] == np.diff(old_edges)[old_trajectories]
    is_prefix = is_complete & (starts == ens.edges[trajectories]) & (old_lengths <= ens.lengths)[trajectories]
    if common_lengths.sum() != old_edges[-1] or not is_prefix.all():
        return None
    first_frames = np.maximum(old_lengths - lag, 0)
    has_new_pairs = (ens.lengths > old_lengths) & (ens.lengths - first_frames > lag)
    return ens.select_rows((ens.edges[:-1] + first_frames)[has_new_pairs], (ens.lengths - first_frames)[has_new_pairs])
