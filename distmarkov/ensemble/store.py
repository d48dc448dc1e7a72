"""The stored form of an ensemble: the content of its manifest, and the chunk shape of its batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.frames import Frames, JoinedFrames
from distmarkov.ensemble.origins import Origins
from distmarkov.ensemble.provenance import Provenance
from distmarkov.ensemble.stored_frames import StoredFrames
from distmarkov.ensemble.time import Duration
from distmarkov.storage.chunks import ChunkedArray
from distmarkov.storage.directory import Location, StorageDirectory
from distmarkov.storage.manifests import Manifest, get_batch_directory, read_manifest

_MIB = 2**20
_CHUNK_COLUMNS = 256


def open_ensemble(store: Location | StorageDirectory, *, version: int | None = None) -> Ensemble:
    """Open a stored ensemble without reading its frames.

    Parameters
    ----------
    store : str or path-like
        A path, or a URL such as ``s3://bucket/study.zarr``.
    version : int, optional
        The version to open, counted from 1. By default the latest.

    Returns
    -------
    Ensemble
        An ensemble whose frames are read and verified on demand.

    Raises
    ------
    DistmarkovError
        If `store` is not an ensemble store, has no such `version`, or has a newer format.
    DamagedStoreError
        If the manifest is missing or corrupt, or `clean` deleted the version.
    """
    directory = StorageDirectory.from_location(store)
    return load_ensemble(directory, read_manifest(directory, "ensemble", version))


def get_batch_arrays(directory: StorageDirectory, manifest: Manifest) -> list[ChunkedArray]:
    """Return the frame array of each batch in `manifest`."""
    return [
        ChunkedArray.from_description(get_batch_directory(directory, batch) / manifest.content["kind"], description)
        for batch, description in zip(manifest.batches, manifest.content["arrays"], strict=True)
    ]


def _get_integer_columns(table: Mapping[str, Any], *names: str) -> list[Array]:
    return [np.array(table[name], np.int64) for name in names]


def load_frames(directory: StorageDirectory, manifest: Manifest) -> JoinedFrames:
    """Return the rows of a committed ensemble as extents of its batches."""
    tables = [StoredFrames(array, 0, array.shape[0]) for array in get_batch_arrays(directory, manifest)]
    return JoinedFrames(tables, *_get_integer_columns(manifest.content["extents"], "batch", "offset", "length"))


def load_ensemble(directory: StorageDirectory, manifest: Manifest) -> Ensemble:
    """Create the ensemble that `manifest` describes."""
    content = manifest.content
    if origins := content["origins"]:
        file_indices, first_frames, lengths = _get_integer_columns(origins, "file", "first", "length")
        origins = Origins(tuple(origins["paths"]), file_indices, first_frames, lengths, origins["stride"])
    ens = Ensemble(
        frames=load_frames(directory, manifest),
        lengths=np.array(content["lengths"], np.int64),
        names=content["names"],
        columns=content["columns"],
        sites=content["sites"],
        dt=Duration(*content["dt"]) if content["dt"] else None,
        starts=content["starts"],
        origins=origins,
        provenance=Provenance.from_json(content["recipe"]),
    )
    object.__setattr__(ens, "location", directory.url)
    object.__setattr__(ens, "version", manifest.version)
    return ens


def serialize_ensemble(ens: Ensemble, arrays: list[ChunkedArray], extents: Sequence[Array]) -> dict[str, Any]:
    """Return the manifest content for `ens`, whose rows are `extents` (batch, offset, length) of `arrays`."""
    origins = ens.origins
    return {
        "kind": ens.kind,
        "arrays": [array.describe() for array in arrays],
        "extents": {name: column.tolist() for name, column in zip(("batch", "offset", "length"), extents, strict=True)},
        "lengths": ens.lengths.tolist(),
        "names": list(ens.names),
        "columns": list(ens.columns),
        "sites": list(ens.sites),
        "dt": ens.dt and [ens.dt.value, ens.dt.unit],
        "starts": None if ens.starts is None else list(ens.starts),
        "origins": origins
        and {
            "paths": list(origins.paths),
            "file": origins.file_indices.tolist(),
            "first": origins.first_frames.tolist(),
            "length": origins.lengths.tolist(),
            "stride": origins.stride,
        },
        "recipe": ens.provenance.to_json(),
    }


def _balance_chunk_size(size: int, max_chunk_size: int) -> int:
    """Return the smallest chunk size that needs no more chunks than `max_chunk_size`, to minimize padding."""
    return -(-size // -(-size // max(1, max_chunk_size)))


def choose_chunk_shape(frames: Frames) -> tuple[int, int]:
    """Return the rows and columns of a chunk: about 4 MiB, unless write tasks would be too few or too slow."""
    n_rows, n_columns = frames.shape
    width = _balance_chunk_size(n_columns, _CHUNK_COLUMNS)
    source_bytes = frames.cost.frame_bytes
    chunk_rows = min(
        4 * _MIB // (4 * width),
        32 * _MIB // (4 * n_columns),  # a reader of all columns holds a whole row of chunks
        2048 * _MIB // source_bytes,  # one task computes a row of chunks
        max(-(-n_rows // 16), 4 * _MIB // source_bytes),  # small data is still split among several workers
    )
    return _balance_chunk_size(n_rows, chunk_rows), width
