"""Readers of source files, one for each format, and of lazy arrays."""

from collections.abc import Iterable

from distmarkov.sources.discovery.files import SourceFile
from distmarkov.sources.readers.array_files import NpyReader, NpzReader, ZarrReader
from distmarkov.sources.readers.containers import Hdf5Reader, NetcdfReader
from distmarkov.sources.readers.dcd import DcdReader
from distmarkov.sources.readers.gromacs import TrrReader, XtcReader
from distmarkov.sources.readers.mdanalysis import H5mdReader, LammpsDumpReader, MdcrdReader
from distmarkov.sources.readers.reader import Reader
from distmarkov.sources.readers.store import StoreReader
from distmarkov.sources.readers.table_files import TextReader

_TRAJECTORY_READERS = (
    XtcReader,
    DcdReader,
    NetcdfReader,
    Hdf5Reader,
    TrrReader,
    H5mdReader,
    LammpsDumpReader,
    MdcrdReader,
)
_ARRAY_READERS = (NpyReader, NpzReader, TextReader, ZarrReader, StoreReader)
_READERS: dict[str, type[Reader]] = {reader.format: reader for reader in _TRAJECTORY_READERS + _ARRAY_READERS}

# The approximate time for which reading holds the GIL or a lock, by format.
_SECONDS_PER_FILE = {"netcdf": 2e-3, "hdf5": 4e-3, "text": 1e-3}
_SECONDS_PER_BYTE = {"netcdf": 2e-9, "hdf5": 8e-9, "text": 2e-8, "npz": 1e-9, "trr": 1e-9}
_SECONDS_PER_BYTE |= {"h5md": 2e-8, "lammps": 1e-7, "mdcrd": 1e-7}
_PROCESS_STARTUP_SECONDS = 3.0


def open_reader(file: SourceFile, format: str) -> Reader:
    """Create the reader for `file`, without reading anything."""
    return _READERS[format](file)


def should_use_processes(files: Iterable[tuple[str, int]]) -> bool:
    """Return whether reading `files`, as (format, size in bytes), holds the GIL longer than processes take to start."""
    seconds = (_SECONDS_PER_FILE.get(format, 4e-4) + _SECONDS_PER_BYTE.get(format, 0) * size for format, size in files)
    return sum(seconds) > _PROCESS_STARTUP_SECONDS
