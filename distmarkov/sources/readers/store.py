"""The reader for a distmarkov store as a source, typically a store of coordinates."""

import json
from collections.abc import Buffer, Iterator
from functools import cached_property, lru_cache

import google_crc32c
import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.frames import Frames, JoinedFrames
from distmarkov.ensemble.store import load_ensemble
from distmarkov.sources.discovery.files import SourceFile
from distmarkov.sources.readers.coordinates import has_coordinates, split_coordinates
from distmarkov.sources.readers.lazy_arrays import read_strided_rows
from distmarkov.sources.readers.reader import ArrayOptions, FrameData, Reader, Segment, SegmentKind, SegmentMetadata
from distmarkov.storage.directory import StorageDirectory
from distmarkov.storage.manifests import read_manifest


@lru_cache(maxsize=2)
def load_source_store(file: SourceFile) -> tuple[Ensemble, list[str]]:
    """Load the listed version of a store, whose number is ``file.size``, and the names of its batches."""
    directory = StorageDirectory(file.path)
    manifest = read_manifest(directory, "ensemble", file.size)
    return load_ensemble(directory, manifest), manifest.batches


class StoreReader(Reader):
    """A reader that treats each trajectory of a store as a segment."""

    format = "store"

    def scan(self, options: ArrayOptions) -> Iterator[SegmentMetadata]:
        ens, _ = load_source_store(self.file)
        kind: SegmentKind = "atoms" if has_coordinates(ens) else ens.kind
        width = ens.n_columns // 3 - 3 if kind == "atoms" else ens.n_columns
        dt = ens.dt and [ens.dt.value, ens.dt.unit]
        for index, (name, n_frames) in enumerate(zip(ens.names, ens.lengths.tolist(), strict=True)):
            labels: dict[str, object] = {"name": name, "dt": dt, "start": ens.starts and ens.starts[index]}
            if kind != "atoms" and index == 0:
                labels |= {"columns": list(ens.columns), "sites": list(ens.sites)}
            layout = {"row": int(ens.edges[index]), "held": ens.frames.cost.buffer_bytes}
            yield SegmentMetadata(Segment(self.file, "store", str(index), kind, n_frames, width, layout), labels=labels)

    @cached_property
    def _frames(self) -> Frames:
        ens, _ = load_source_store(self.file)
        return ens.frames.slice_rows(0, ens.n_frames)  # a window has separate buffers, which are freed with this reader

    def read(self, segment: Segment, frames: range, atoms: Array) -> FrameData:
        first_row = segment.layout["row"]
        rows = read_strided_rows(self._frames, range(first_row + frames.start, first_row + frames.stop, frames.step))
        if segment.kind != "atoms":
            return rows, None
        xyz, boxes = split_coordinates(rows)
        return xyz[:, atoms], boxes

    def _find_extents(self, segment: Segment) -> tuple[list[str], list[list[int]]]:
        """Return the batch names, offsets and lengths of `segment`, which identify it: batches are immutable."""
        ens, batches = load_source_store(self.file)
        assert isinstance(ens.frames, JoinedFrames)
        batch_indices, *ranges = ens.frames.find_extents(ens.edges[[int(segment.member)]], np.array([segment.n_frames]))
        return [batches[index] for index in batch_indices], [array.tolist() for array in ranges]

    def iter_content(self, segment: Segment) -> Iterator[Buffer]:
        batches, ranges = self._find_extents(segment)
        return (json.dumps(extent).encode() for extent in zip(batches, *ranges, strict=True))

    def compute_crc(self, segment: Segment) -> int:
        return int(google_crc32c.value(json.dumps(self._find_extents(segment)).encode()))
