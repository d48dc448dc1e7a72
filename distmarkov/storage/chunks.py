"""Chunk-level reads and writes of Zarr arrays.

zarr-python writes the metadata. Chunks are read and written here, one file at a time, because zarr-python returns
the fill value for a missing chunk instead of raising an error that names it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import google_crc32c
import numpy as np

from distmarkov.arrays import Array
from distmarkov.errors import DamagedStoreError
from distmarkov.storage.directory import StorageDirectory

# The CRC-32C of any data followed by its checksum. Comparing with it needs no copy, and releases the GIL.
_CRC32C_RESIDUE = 0x48674BC7


def _create_codec() -> Any:
    """Create the shuffled LZ4 codec. On states it compresses as well as zstd and reads seven times as fast."""
    from numcodecs import Blosc, blosc

    blosc.use_threads = False  # as in zarr-python; Dask provides the parallelism
    return Blosc(cname="lz4", clevel=5, shuffle=Blosc.SHUFFLE)


@dataclass(frozen=True)
class ChunkedArray:
    """A Zarr 3 array: little-endian, compressed unless it holds floats, with a CRC-32C after each chunk."""

    directory: StorageDirectory
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def from_description(cls, directory: StorageDirectory, description: Mapping[str, Any]) -> ChunkedArray:
        """Create the array in `directory` from the output of `describe`."""
        return cls(directory, tuple(description["shape"]), tuple(description["chunks"]), np.dtype(description["dtype"]))

    def describe(self) -> dict[str, Any]:
        """Return the shape, chunk shape and dtype for a manifest, so that reads need no Zarr metadata."""
        return {"shape": list(self.shape), "chunks": list(self.chunks), "dtype": self.dtype.name}

    @property
    def is_compressed(self) -> bool:
        """Return whether chunks are compressed. Floats are not: they shrink by under 10% and read more slowly."""
        return self.dtype.kind not in "fc"

    @property
    def grid_shape(self) -> list[int]:
        """Return the number of chunks along each axis."""
        return [-(-size // chunk_size) for size, chunk_size in zip(self.shape, self.chunks, strict=True)]

    def iter_chunk_indices(self) -> Iterator[tuple[int, ...]]:
        """Iterate over the grid indices of all chunks."""
        return product(*map(range, self.grid_shape))

    def get_chunk_slices(self, index: Sequence[int]) -> tuple[slice, ...]:
        """Return the slices of the array that the chunk at `index` covers."""
        return tuple(
            slice(i * chunk_size, min(size, (i + 1) * chunk_size))
            for i, chunk_size, size in zip(index, self.chunks, self.shape, strict=True)
        )

    def write_chunk(self, index: Sequence[int], values: Array) -> None:
        """Write the chunk at `index`. The write is idempotent."""
        if values.shape != self.chunks:  # Zarr pads the chunks at an array's edge
            values = np.pad(
                values, [(0, chunk_size - size) for chunk_size, size in zip(self.chunks, values.shape, strict=True)]
            )
        values = np.ascontiguousarray(values, self.dtype.newbyteorder("<")).reshape(-1)
        data = np.frombuffer(_create_codec().encode(values), np.uint8) if self.is_compressed else values.view(np.uint8)
        self.directory.write(
            _format_chunk_key(index), b"".join([data.data, google_crc32c.value(data).to_bytes(4, "little")])
        )

    def read_chunk(self, index: Sequence[int]) -> Array:
        """Read the chunk at `index`, verify its checksum, and remove its padding."""
        content = self.directory.read(_format_chunk_key(index))
        data = np.frombuffer(content or b"", np.uint8)
        if len(data) > 4 and google_crc32c.value(content) == _CRC32C_RESIDUE:
            values = np.frombuffer(_create_codec().decode(data[:-4]), np.uint8) if self.is_compressed else data[:-4]
            if len(values) == np.prod(self.chunks) * self.dtype.itemsize:
                unpadded = tuple(
                    slice(axis_slice.stop - axis_slice.start) for axis_slice in self.get_chunk_slices(index)
                )
                return values.view(self.dtype.newbyteorder("<")).reshape(self.chunks)[unpadded]
        status = "missing" if content is None else "truncated or corrupt"
        remedy = "Restore it from a backup, or rebuild the store from its sources."
        raise DamagedStoreError(f"The chunk {self.directory}/{_format_chunk_key(index)} is {status}. {remedy}")


def _format_chunk_key(index: Sequence[int]) -> str:
    return "/".join(["c", *map(str, index)])


type GroupMembers = Mapping[str, tuple[ChunkedArray, Sequence[str]]]


def build_group_metadata(path: str, arrays: GroupMembers, attributes: Mapping[str, object]) -> dict[str, bytes]:
    """Return the Zarr metadata files of the group at `path`, by key. `arrays` has each array and its dimensions."""
    import zarr
    from zarr.codecs import BloscCodec, Crc32cCodec

    documents: dict[str, Any] = {}
    group = zarr.create_group(zarr.storage.MemoryStore(documents), path=path, attributes=dict[str, Any](attributes))
    for name, (array, dimensions) in arrays.items():
        group.create_array(
            name,
            shape=array.shape,
            chunks=array.chunks,
            dtype=array.dtype,
            # Valid data never has these values, so other readers cannot mistake a missing chunk for data.
            fill_value={"f": np.nan, "i": np.iinfo(f"i{min(8, array.dtype.itemsize)}").min}.get(array.dtype.kind, 0),
            compressors=[BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")] * array.is_compressed + [Crc32cCodec()],
            dimension_names=list(dimensions),
        )
    return {key: document.to_bytes() for key, document in documents.items()}


def write_group(store: StorageDirectory, path: str, arrays: GroupMembers, attributes: Mapping[str, object]) -> None:
    """Write the metadata of a Zarr group. It is built in memory, so that an object store needs one request a file."""
    documents = build_group_metadata(path, arrays, attributes)
    # Deepest first: a store is recognized by its batches directory, even if the writer is killed here.
    for key in sorted(documents, key=len, reverse=True):
        store.write(key, documents[key])
