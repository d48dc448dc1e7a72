"""Checksums that show whether a segment begins with the frames of an earlier scan.

Stores of format version 1 may hold a legacy checksum instead: a CRC-32C, of samples if the file is large.
"""

import hashlib
from collections.abc import Buffer, Iterable, Mapping, Sequence
from itertools import chain

from distmarkov.sources.discovery.files import MAX_CRC_BYTES
from distmarkov.sources.readers.reader import Segment

# Content is indexed by a hash of its first bytes, so that a file is compared with few of the stored checksums.
_HEAD_BYTES = 4096
_SHORT_CONTENT_KEY = "short"

type PrefixLengths = Mapping[str, Sequence[int]]


def index_prefix_lengths(checksums: Iterable[str]) -> PrefixLengths:
    """Index the byte counts that `checksums` cover by the hash of the content's first bytes."""
    lengths: dict[str, set[int]] = {}
    for checksum in checksums:
        head_key, length, _ = checksum.split()
        lengths.setdefault(head_key, set()).add(int(length))
    return {head_key: sorted(values) for head_key, values in lengths.items()}


def compute_checksums(content: Iterable[Buffer], lengths: PrefixLengths) -> list[str]:
    """Compute the SHA-256 of each prefix of `content` that `lengths` lists, then of all of it, in one pass.

    Examples
    --------
    >>> stored = compute_checksums([b"abc"], {})
    >>> compute_checksums([b"ab", b"cd"], index_prefix_lengths(stored))[:-1] == stored
    True
    """
    buffers, head_buffers = (memoryview(buffer).cast("B") for buffer in content), list[memoryview]()
    while sum(map(len, head_buffers)) < _HEAD_BYTES and (buffer := next(buffers, None)) is not None:
        head_buffers.append(buffer)
    head_key = hashlib.sha256(b"".join(buffer[:_HEAD_BYTES] for buffer in head_buffers)[:_HEAD_BYTES]).hexdigest()[:8]
    stops = sorted([*lengths.get(_SHORT_CONTENT_KEY, ()), *lengths.get(head_key, ())], reverse=True)
    hasher, offset, checksums = hashlib.sha256(), 0, []

    def format_checksum() -> str:
        return f"{head_key if offset >= _HEAD_BYTES else _SHORT_CONTENT_KEY} {offset} {hasher.hexdigest()[:32]}"

    for buffer in chain(head_buffers, buffers):
        start = offset
        while stops and stops[-1] <= start + len(buffer):
            hasher.update(buffer[offset - start : stops[-1] - start])
            offset = stops.pop()
            checksums.append(format_checksum())
        hasher.update(buffer[offset - start :])
        offset = start + len(buffer)
    return [*checksums, format_checksum()]


def format_crc(segment: Segment, crc: int) -> str:
    """Combine the legacy `crc` of `segment` with its format and shape."""
    return f"crc32c {segment.format} {segment.kind} {segment.width} {segment.n_frames} {crc}"


def is_legacy_checksum_complete(segment: Segment) -> bool:
    """Return whether the legacy checksum of `segment` covers all the data that its rows depend on."""
    if segment.format in ("netcdf", "hdf5"):  # it covers a sample of the frames, and no boxes
        return False
    return segment.format in ("npz", "text", "zarr", "store") or segment.file.size <= MAX_CRC_BYTES
