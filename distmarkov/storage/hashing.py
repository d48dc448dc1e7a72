"""Content hashes. Stores use them as keys, so the hash of a value must never change."""

import hashlib
import json
from collections.abc import Iterable

from distmarkov.arrays import Array

_BATCH_ELEMENTS = 2**20


def hash_json(*values: object, length: int = 20) -> str:
    """Return the first `length` hexadecimal digits of the SHA-256 of JSON `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:length]


def hash_arrays(arrays: Iterable[Array]) -> str:
    """Return 16 hexadecimal digits that identify the shapes and values of `arrays`, whatever their dtypes."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(repr(array.shape).encode())
        values = array.ravel()
        for start in range(0, len(values), _BATCH_ELEMENTS):
            hasher.update(values[start : start + _BATCH_ELEMENTS].astype("<f8") + 0.0)  # adding 0 clears -0
    return hasher.hexdigest()[:16]
