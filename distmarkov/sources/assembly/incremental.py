"""Selection of the stored rows that remain valid after the sources have grown or changed."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.origins import Origins
from distmarkov.errors import DistmarkovError, format_items
from distmarkov.sources.assembly.scanning import FileScan


class _Extent(NamedTuple):
    path: str
    start: int  # the bounds of a strided range of source frames
    stop: int
    first_row: int


def _list_extents(origins: Origins) -> list[_Extent]:
    paths = [origins.paths[index] for index in origins.file_indices.tolist()]
    stops = origins.first_frames + origins.lengths * origins.stride
    return list(
        map(_Extent, paths, origins.first_frames.tolist(), stops.tolist(), origins.edges[:-1].tolist(), strict=True)
    )


def require_missing_frames_kept(new: Ensemble, old: Ensemble) -> None:
    """Raise if `new` discards leading frames that `old` holds of a missing file, since nothing could restore them."""
    if not (new.origins and old.origins):
        return
    new_starts, old_starts = (
        {extent.path: extent.start for extent in reversed(_list_extents(origins))}
        for origins in (new.origins, old.origins)
    )
    missing_paths = set(new.provenance.missing_files) & old_starts.keys()
    if paths := sorted(path for path in missing_paths if new_starts.get(path, np.inf) > old_starts[path]):
        raise DistmarkovError(
            f"discard would remove the only copy of frames of {format_items(paths, 3)}, which is missing. Restore the "
            "file, use the previous discard, or remove all its frames with drop_missing."
        )


def find_reusable_rows(new: Ensemble, old: Ensemble | None, files: Mapping[str, FileScan]) -> Array:
    """Find the rows of `new` that `old` holds, as an array of (first row in `new`, first row in `old`, row count).

    A row depends only on its source frame and the feature definition, so it is reusable wherever joining puts it.
    """
    if not (old and old.origins and new.origins and new.origins.stride == old.origins.stride):
        return np.empty((0, 3), np.int64)
    if new.provenance.feature_spec != old.provenance.feature_spec:
        return np.empty((0, 3), np.int64)
    stored_segments = {
        scan.segment.path: file.stored_segments.get(scan.segment.member)
        for file in files.values()
        for scan in file.scans
    }
    extents_by_path: dict[str, list[_Extent]] = {}
    for extent in reversed(_list_extents(old.origins)):
        extents_by_path.setdefault(extent.path, []).append(extent)
    stride, row_ranges = new.origins.stride, []
    for extent in _list_extents(new.origins):
        if (segment := stored_segments[extent.path]) is None:
            continue
        old_extents = extents_by_path.get(segment.path, [])
        # New extents increase through the file, so old extents that end before this one cannot match again.
        while old_extents and old_extents[-1].stop <= extent.start:
            old_extents.pop()
        for old_extent in reversed(old_extents):
            if old_extent.start >= extent.stop:
                break
            start, stop = max(extent.start, old_extent.start), min(extent.stop, old_extent.stop, segment.n_frames)
            if stop > start and (extent.start - old_extent.start) % stride == 0:
                new_row, old_row = (item.first_row + (start - item.start) // stride for item in (extent, old_extent))
                row_ranges.append((new_row, old_row, -(-(stop - start) // stride)))
    return np.array(row_ranges, np.int64).reshape(-1, 3)
