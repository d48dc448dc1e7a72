"""The file format of checkpoints: named arrays as ``.npz``, followed by a CRC-32C."""

import io
from collections.abc import Mapping

import google_crc32c
import numpy as np

from distmarkov.arrays import Array
from distmarkov.storage.directory import StorageDirectory


def _compute_checksum(name: str, data: Array) -> bytes:
    # The name is included, so that a file that was renamed to another checkpoint's name is rejected.
    return int(google_crc32c.extend(google_crc32c.value(name.encode()), data)).to_bytes(4, "little")


def write_checkpoint(directory: StorageDirectory, name: str, arrays: Mapping[str, Array]) -> None:
    """Replace the checkpoint file `name` atomically."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    buffer.write(_compute_checksum(name, np.frombuffer(buffer.getbuffer(), np.uint8)))
    directory.write(name, buffer.getvalue())


def read_checkpoint(directory: StorageDirectory, name: str) -> dict[str, Array] | None:
    """Return the arrays of the checkpoint file `name`, or None if it is missing or damaged and must be recomputed."""
    data = np.frombuffer(directory.read(name) or b"", np.uint8)
    if len(data) <= 4 or _compute_checksum(name, data[:-4]) != data[-4:].tobytes():
        return None
    return dict(np.load(io.BytesIO(data[:-4].data), allow_pickle=False))
