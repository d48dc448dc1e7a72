"""Saving and loading of results, without pickle.

A result is a tree. Its structure and its small arrays are JSON in a manifest, and its large arrays are
Zarr arrays in a batch, so a result is committed and checksummed in the same way as an ensemble.
"""

import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any
from uuid import uuid4

import numpy as np

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.time import Duration
from distmarkov.errors import DistmarkovError
from distmarkov.results.registry import SCHEMAS, build_result, get_tag
from distmarkov.storage import manifests
from distmarkov.storage.chunks import ChunkedArray, write_group
from distmarkov.storage.directory import Location, StorageDirectory

_MAX_INLINE_ELEMENTS = 1024
_CHUNK_BYTES = 16 * 2**20


def _encode_value(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    """Convert `value` to JSON and move its large arrays to `arrays`. Each JSON object has its type as its only key."""

    def encode_members(members: Mapping[str, object]) -> dict[str, Any]:
        return {key: _encode_value(member, f"{path}.{key}", arrays) for key, member in members.items()}

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, Duration):
        return {"duration": [value.value, value.unit]}
    if isinstance(value, list | tuple):
        items = [_encode_value(item, f"{path}.{index}", arrays) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"mapping": _encode_value([list(item) for item in value.items()], path, arrays)}
    if isinstance(value, Diagnostic):
        items = [value.code, value.severity, value.message, value.remedy, value.values]
        return {"diagnostic": _encode_value(items, path, arrays)}
    if is_dataclass(value):  # the registry decides which dataclasses are results
        schema = SCHEMAS[tag := get_tag(type(value))]
        names = [field.name for field in fields(value) if "unsaved" not in field.metadata]
        members = {schema.stored_keys.get(name, name): getattr(value, name) for name in names}
        return {"result": [tag, encode_members(members), schema.version]}
    if isinstance(value, np.ndarray):
        if value.size > _MAX_INLINE_ELEMENTS and value.dtype.kind in "biufc":
            arrays[path] = value
            return {"stored": path}
        items = value.ravel().tolist()
        items = items if value.dtype.kind in "biuf" else _encode_value(items, path, arrays)
        return {"array": [value.dtype.str, value.shape, items]}
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value):
        csr = value.tocsr()
        return {"csr": [csr.shape, encode_members({"data": csr.data, "indices": csr.indices, "indptr": csr.indptr})]}
    raise DistmarkovError(f"The field {path} has the type {type(value).__name__}, which cannot be saved.")


def _decode_value(node: Any, arrays: Mapping[str, ChunkedArray]) -> Any:
    if isinstance(node, list):
        return [_decode_value(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    match tag:
        case "complex":
            return complex(*body)
        case "duration":
            return Duration(*body)
        case "diagnostic":
            return Diagnostic(*_decode_value(body, arrays))
        case "tuple":
            return tuple(_decode_value(body, arrays))
        case "mapping":
            return dict(_decode_value(body, arrays))
        case "array":
            return np.array(_decode_value(body[2], arrays), body[0]).reshape(body[1])
        case "stored":
            stored = arrays[body]
            values = np.empty(stored.shape, stored.dtype)
            for index in stored.iter_chunk_indices():
                values[stored.get_chunk_slices(index)] = stored.read_chunk(index)
            return values
    members = {name: _decode_value(item, arrays) for name, item in body[1].items()}
    if tag == "csr":
        from scipy.sparse import csr_array

        return csr_array((members["data"], members["indices"], members["indptr"]), shape=tuple(body[0]))
    return build_result(body[0], members, body[2] if len(body) > 2 else 1)


def get_result_arrays(directory: StorageDirectory, manifest: manifests.Manifest) -> dict[str, ChunkedArray]:
    """Return the Zarr arrays of a committed result, by name."""
    batch = manifests.get_batch_directory(directory, manifest.batches[0])
    return {
        name: ChunkedArray.from_description(batch / name, item) for name, item in manifest.content["arrays"].items()
    }


def _get_root_tag(tree: Any) -> str:
    return str(tree["result"][0]) if isinstance(tree, dict) and "result" in tree else "plain values"


def save_result(result: object, path: Location | StorageDirectory, *, base_version: int | None = None) -> None:
    """Commit a result, or a list or mapping of results, as the latest version of the store at `path`.

    If `base_version` is not None, the commit fails unless that version (0 for an empty store) is still the latest.
    """
    directory = StorageDirectory.from_location(path)
    manifests.require_store_or_empty(directory)
    large_arrays: dict[str, Array] = {}
    tree = _encode_value(result, "result", large_arrays)
    if base_version is None:
        base = manifests.read_latest_manifest(directory, "result")
        base_version = base.version if base else 0
        if base and (stored_tag := _get_root_tag(base.content["tree"])) != _get_root_tag(tree):
            raise DistmarkovError(f"{directory} holds a result of another type ({stored_tag}). Choose a new path.")
    if not base_version:
        manifests.mark_store(directory)
    batch = uuid4().hex
    batch_directory, arrays = manifests.get_batch_directory(directory, batch), {}
    for name, array in large_arrays.items():
        chunk_rows = min(len(array), max(1, _CHUNK_BYTES * len(array) // array.nbytes))
        stored = ChunkedArray(batch_directory / name, array.shape, (chunk_rows, *array.shape[1:]), array.dtype)
        for index in stored.iter_chunk_indices():
            stored.write_chunk(index, array[stored.get_chunk_slices(index)])
        arrays[name] = stored, [f"{name}_{axis}" for axis in range(array.ndim)]
    write_group(directory, f"batches/{batch}", arrays, {})
    content = {"tree": tree, "arrays": {name: stored.describe() for name, (stored, _) in arrays.items()}}
    manifests.commit_manifest(directory, manifests.Manifest(base_version + 1, "result", [batch], content), [batch])


def resolve_results_store(directory: StorageDirectory) -> StorageDirectory:
    """Return the results store in `directory` if it is a study directory, and otherwise `directory`."""
    return directory / "results.zarr" if "results.zarr" in directory.list_children() else directory


def load(path: Location | StorageDirectory, *, version: int | None = None) -> object:
    """Read a result that ``result.save(path)`` wrote.

    Parameters
    ----------
    path : str or path-like
        A path, or a URL such as ``s3://bucket/msm.zarr``. For a study directory, its results are read.
    version : int, optional
        The version to read, counted from 1. By default the latest.

    Returns
    -------
    object
        The result, of the type that was saved.

    Raises
    ------
    DistmarkovError
        If `path` is not a result store, has no such `version`, or has a newer format.
    DamagedStoreError
        If the manifest or a chunk is missing or corrupt.
    """
    directory = resolve_results_store(StorageDirectory.from_location(path))
    manifest = manifests.read_manifest(directory, "result", version)
    return _decode_value(manifest.content["tree"], get_result_arrays(directory, manifest))
