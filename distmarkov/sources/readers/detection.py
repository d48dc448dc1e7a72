"""Detection of a file's format from its first bytes."""

from distmarkov.sources.discovery.files import SourceFile
from distmarkov.sources.readers.containers import detect_hdf5_convention
from distmarkov.sources.readers.dcd import MARKER_TYPES

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SIGNATURES = {
    "xtc": ((1995).to_bytes(4), (2023).to_bytes(4)),
    "trr": ((1993).to_bytes(4),),
    "dcd": tuple(MARKER_TYPES),
    "netcdf": (b"CDF\x01", b"CDF\x02", b"CDF\x05"),
    "lammps": (b"ITEM: ",),
    "npy": (b"\x93NUMPY",),
}


def detect_format(file: SourceFile, suffix_format: str) -> str:
    """Return the format whose signature `file` begins with, or `suffix_format` if it has no known signature."""
    if suffix_format in ("zarr", "store"):
        return suffix_format
    head = file.read(0, 12).tobytes()
    if head.startswith(_HDF5_SIGNATURE):
        return detect_hdf5_convention(file, suffix_format)
    return next((format for format, signatures in _SIGNATURES.items() if head.startswith(signatures)), suffix_format)
