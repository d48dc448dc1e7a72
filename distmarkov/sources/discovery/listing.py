"""Expansion of a path, a glob, a directory or a URL into the source files that it names."""

import glob
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import obstore

from distmarkov.errors import DistmarkovError, format_value
from distmarkov.sources.discovery.files import SourceFile, require_utf8, split_url
from distmarkov.sources.discovery.missing import NoMatchError, StoredPaths
from distmarkov.sources.discovery.paths import get_basename, get_parent, make_natural_key
from distmarkov.storage.directory import StorageDirectory
from distmarkov.storage.manifests import read_manifest
from distmarkov.storage.object_store import require_plain_url

# In order of preference, for files that differ only in their suffix.
_TRAJECTORY_SUFFIXES = ("xtc", "dcd", "nc", "ncdf", "netcdf", "h5", "hdf5", "trr")
# A directory supplies these only if it has none of the above. A ".crd" file there is usually a single structure.
_SECONDARY_SUFFIXES = ("mdcrd", "trj", "h5md", "lammpstrj", "lammpsdump")
_NUMPY_SUFFIXES = ("npy", "npz")
_TABLE_SUFFIXES = ("dtraj", "xvg", "csv", "tsv", "txt", "dat", "colvar")
_PICKLE_SUFFIXES = ("pkl", "pickl", "pickle", "pyemma")
_NON_TRAJECTORY_SUFFIXES = ("pdb", "gro", "cif", "psf", "prmtop", "parm7", "tpr", "cpt", "edr")
_UNSUPPORTED_SUFFIXES = ("tng", "dtr", "gsd", "xyz", "lh5")
_FORMAT_ALIASES = {"nc": "netcdf", "ncdf": "netcdf", "h5": "hdf5"}
_FORMAT_ALIASES |= {"crd": "mdcrd", "trj": "mdcrd", "lammpstrj": "lammps", "lammpsdump": "lammps"}
_AMBER_REPLICA_NAME = re.compile(r"(.*\.(nc|crd|trj)|(.*\.)?mdcrd)\.\d+")
_GROMACS_DEFAULT_STEM = re.compile(r"(?<=/)traj_comp(?=(\.part\d+)?$)")
_DIRECTORY_FORMATS = ("store", "zarr")
_ZARR_METADATA_NAMES = {"zarr.json", ".zarray", ".zgroup"}
_BACKUP_NAME = re.compile(r"#.*#|bck\.\d+\..*|\._.*")
_FAILED_OUTPUT_PATH = re.compile(r"/CLONE\d+/(.*/)?[^/]*0x0[^/]*/|/0x0[0-9a-fA-F]*/")
_DOCUMENTATION_NAME = re.compile(r"(readme|provenance|license).*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class DiscoveredFile:
    """A listed source file with its format. `identity` is equal for two paths to the same file."""

    file: SourceFile
    format: str
    identity: object
    is_missing: bool = False


def make_missing_entry(path: str, format: str) -> DiscoveredFile:
    """Return the listing entry for a file that does not exist."""
    return DiscoveredFile(SourceFile(path, 0, ""), format, path, is_missing=True)


def _get_suffix(path: str) -> str:
    name = get_basename(path).lower()
    if name.startswith("colvar") and not name.endswith((".npy", ".npz")):
        return "colvar"
    return "mdcrd" if _AMBER_REPLICA_NAME.fullmatch(name) else name.rpartition(".")[2]


def get_run_stem(path: str) -> str:
    """Return the part of `path` that the files of one run in different formats share.

    >>> get_run_stem("/md/traj_comp.xtc"), get_run_stem("/md/traj.trr")
    ('/md/traj', '/md/traj')
    """
    return _GROMACS_DEFAULT_STEM.sub("traj", path.rpartition(".")[0])


def _detect_format(path: str) -> str:
    """Return the format that the suffix suggests. The scan corrects it from the first bytes of the file."""
    suffix = _get_suffix(path)
    if suffix in _PICKLE_SUFFIXES:
        raise DistmarkovError(f"{path} is a pickle, which can run code and is never loaded. Save its arrays as .npy.")
    if suffix in _NON_TRAJECTORY_SUFFIXES + _UNSUPPORTED_SUFFIXES:
        raise DistmarkovError(
            f"{path} is not a trajectory that can be read; expected XTC, DCD, TRR, NetCDF, MDTraj HDF5, NumPy, Zarr "
            "or a text table. Pass a topology as the topology (--top), and convert other trajectories to XTC."
        )
    is_format = suffix in _TRAJECTORY_SUFFIXES + _SECONDARY_SUFFIXES + _NUMPY_SUFFIXES
    return _FORMAT_ALIASES.get(suffix, suffix if is_format else "text")


def is_backup_or_failed_output(path: str) -> bool:
    """Return whether `path` is a backup that a program made, or is among the failed output of Folding@home."""
    return bool(_BACKUP_NAME.fullmatch(get_basename(path)) or ("0x0" in path and _FAILED_OUTPUT_PATH.search(path)))


def _select_preferred_kind(paths: list[str]) -> list[str]:
    """Select the trajectories among `paths`, one per stem; failing those the NumPy files; failing those the tables."""
    suffixes = {path: _get_suffix(path) for path in paths}
    trajectories = [path for path in paths if suffixes[path] in _TRAJECTORY_SUFFIXES]
    trajectories.sort(key=lambda path: -_TRAJECTORY_SUFFIXES.index(suffixes[path]))
    by_stem = {path.rpartition(".")[0]: path for path in trajectories}
    xtc_stems = {get_run_stem(path) for path in trajectories if suffixes[path] == "xtc"}
    tables = (path for path in paths if suffixes[path] in _TABLE_SUFFIXES)
    return (
        [path for path in by_stem.values() if not (suffixes[path] == "trr" and get_run_stem(path) in xtc_stems)]
        or [path for path in paths if suffixes[path] in _SECONDARY_SUFFIXES]
        or [path for path in paths if suffixes[path] in _NUMPY_SUFFIXES]
        or [path for path in tables if not _DOCUMENTATION_NAME.fullmatch(get_basename(path))]
    )


def _is_zarr(child_names: Iterable[str]) -> bool:
    return not _ZARR_METADATA_NAMES.isdisjoint(child_names)


def list_descendants(directory: StorageDirectory) -> list[SourceFile]:
    """List every file below `directory`, at any depth."""
    if directory.is_local:
        paths = (parent / name for parent, _, names in Path(directory.url).walk(follow_symlinks=True) for name in names)
        return [SourceFile.from_stat(str(path), path.stat()) for path in paths]
    bucket, key = split_url(directory.url)
    with bucket.wrap_errors(f"list {key}"):
        pages = obstore.list(bucket.open_store(), key)
        return [SourceFile.from_object_metadata(bucket, metadata) for page in pages for metadata in page]


def _make_zarr_entry(directory: StorageDirectory) -> DiscoveredFile:
    """Describe a directory that is one source: a distmarkov store, or any other Zarr array or group."""
    url = directory.url
    require_utf8(url)
    if Path(url, "batches").is_dir() if directory.is_local else "batches" in directory.list_children():
        manifest = read_manifest(directory, "ensemble")
        return DiscoveredFile(SourceFile(url, manifest.version, " ".join(manifest.batches)), "store", url)
    files = sorted(list_descendants(directory), key=lambda file: file.path)
    for file in files:
        require_utf8(file.path)
    tag = hashlib.sha256(f"[{', '.join(file.format_key() for file in files)}]".encode()).hexdigest()[:32]
    return DiscoveredFile(SourceFile(url, sum(file.size for file in files), tag), "zarr", url)


def _iter_visible_files(directory: str) -> Iterator[str]:
    """Yield the files below `directory`, without hidden files, Zarr directories and link cycles."""
    visited_paths = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_paths or _is_zarr(names):
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (f"{parent}/{name}" for name in names if not name.startswith("."))


def _make_local_entry(path: str) -> DiscoveredFile:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
    except FileNotFoundError:  # a broken link, which the scan reports with the other bad files
        return DiscoveredFile(SourceFile(path, 2**62, ""), _detect_format(path), path)
    if not stat.S_ISREG(status.st_mode):
        raise DistmarkovError(f"{path} is not a regular file. Save its content to one.")
    identity = status.st_dev, status.st_ino or path
    return DiscoveredFile(SourceFile.from_stat(path, status), _detect_format(path), identity)


def _list_local_files(source: str, ignored_paths: list[str], stored: StoredPaths) -> list[DiscoveredFile]:
    source_path = os.path.abspath(os.path.expanduser(source))  # noqa: PTH100, PTH111 (links must not be resolved)
    if os.path.isfile(source_path):  # noqa: PTH113 (a Path costs more than the call)
        return [_make_local_entry(source_path)]
    pattern = str(Path(glob.escape(str(Path.cwd()))) / Path(source).expanduser())
    exists, is_glob = os.path.lexists(source_path), glob.has_magic(source)
    matches = [source_path] if exists else glob.glob(pattern, recursive=True)  # noqa: PTH207 (an absolute pattern)
    stored_matches = stored.match_local_paths(source_path, None if exists or not is_glob else os.path.normpath(pattern))
    if not matches and not stored_matches:
        raise NoMatchError(f"No file matches {source}. Check the path{', or the pattern' * is_glob}.")
    paths: dict[str, None] = {}
    zarr_exists, includes_directory = {}, False
    for match in map(os.path.normpath, matches):
        if not os.path.isdir(match):  # noqa: PTH112 (a Path costs more than the call)
            paths[match] = None
        elif _is_zarr(child.name for child in Path(match).iterdir()):
            metadata_paths = [Path(match, name) for name in _ZARR_METADATA_NAMES]
            has_metadata = any(path.exists() and path.stat().st_size for path in metadata_paths)
            zarr_exists[match] = has_metadata or not stored.is_stub_missing(match)
        else:
            paths |= dict.fromkeys(_iter_visible_files(match))
            includes_directory = True
    for path in paths.keys() & stored.paths_by_ancestor.keys():
        if stored.formats.get(path, "zarr") in _DIRECTORY_FORMATS:
            del paths[path]  # a broken link that replaced a directory
    missing_entries = {}
    for path, is_in_directory in stored_matches.items():
        if stored.formats[path] in _DIRECTORY_FORMATS:
            if not is_in_directory:
                zarr_exists.setdefault(path, False)
        elif path not in paths and not os.path.lexists(path):
            missing_entries[path] = make_missing_entry(path, _detect_format(path))
            includes_directory |= is_in_directory
    data_paths = _select_data_paths([*paths, *missing_entries], includes_directory, ignored_paths)
    if data_paths and source.endswith("*"):  # a store among data files is the output of an earlier ingest
        zarr_exists = {}
    return [
        _make_zarr_entry(StorageDirectory(path)) if is_present else make_missing_entry(path, "zarr")
        for path, is_present in zarr_exists.items()
    ] + [missing_entries.get(path) or _make_local_entry(path) for path in data_paths]


def _is_study(directory: str) -> bool:
    names = ("report.html", "ensemble.zarr")
    if "://" in directory:
        return not set(names).isdisjoint(StorageDirectory(directory).list_children())
    return any(Path(directory, name).exists() for name in names)


def _select_data_paths(paths: list[str], includes_directory: bool, ignored_paths: list[str]) -> list[str]:
    """Select the data among `paths`, and append the others that could be mistaken for data to `ignored_paths`."""
    directories = set(map(get_parent, paths))
    parents = {get_parent(directory) for directory in directories if directory.endswith(("/structures", "/tables"))}
    outputs = tuple(f"{study}/{name}/" for study in filter(_is_study, parents) for name in ("structures", "tables"))
    candidates = [path for path in paths if not path.startswith(outputs)]
    data_paths = [path for path in candidates if not is_backup_or_failed_output(path)]
    if includes_directory or len(set(map(_get_suffix, data_paths))) > 1:
        # A glob can match names without a known suffix, such as "cv.0" and "cv.1".
        data_paths = _select_preferred_kind(data_paths) or ([] if includes_directory else data_paths)
    trajectory_suffixes = _TRAJECTORY_SUFFIXES + _SECONDARY_SUFFIXES
    has_trajectories = any(_get_suffix(path) in trajectory_suffixes for path in data_paths)
    if has_trajectories or includes_directory:
        suffixes = trajectory_suffixes if has_trajectories else _NUMPY_SUFFIXES + _TABLE_SUFFIXES
        candidates = [path for path in candidates if _get_suffix(path) in suffixes]
    ignored_paths += set(candidates).difference(data_paths)
    return data_paths


def _matches_pattern(pattern: list[str], components: list[str]) -> bool:
    """Return whether the glob `pattern` matches the path `components`, or a directory that contains it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches_pattern(pattern[1:], components[start:]) for start in range(len(components)))
    return bool(components) and fnmatchcase(components[0], pattern[0]) and _matches_pattern(pattern[1:], components[1:])


def _list_remote_files(source: str, ignored_paths: list[str], stored: StoredPaths) -> list[DiscoveredFile]:
    require_utf8(source)
    bucket, key = split_url(StorageDirectory.from_location(source).url)
    pattern = key.split("/") if key else []
    prefix_length = next((index for index, component in enumerate(pattern) if glob.has_magic(component)), len(pattern))
    with bucket.wrap_errors(f"list {key}"):
        if key and prefix_length == len(pattern):
            try:
                file = SourceFile.from_object_metadata(bucket, obstore.head(bucket.open_store(), key))
                return [DiscoveredFile(file, _detect_format(file.path), file.path)]
            except FileNotFoundError:
                if _is_zarr((bucket / key).list_children()):
                    return [_make_zarr_entry(bucket / key)]
        pages = obstore.list(bucket.open_store(), "/".join(pattern[:prefix_length]) or None, chunk_size=1000)
        matches = [item for page in pages for item in page if _matches_pattern(pattern, item["path"].split("/"))]
    objects = (SourceFile.from_object_metadata(bucket, metadata) for metadata in matches)
    files = {file.path: file for file in objects}
    paths = dict.fromkeys(files)
    for path in stored.find_candidates(url := f"{bucket}/{key}".rstrip("/")):
        if stored.formats[path] in _DIRECTORY_FORMATS:
            if path == url:
                return [make_missing_entry(path, "zarr")]
        elif _matches_pattern(pattern, split_url(path)[1].split("/")):
            paths[path] = None
    if not paths:
        raise NoMatchError(f"No object matches {source}. Check the URL.")
    includes_directory = any(not fnmatchcase(get_basename(path), get_basename(key)) for path in paths)
    formats = {path: _detect_format(path) for path in _select_data_paths([*paths], includes_directory, ignored_paths)}
    return [
        DiscoveredFile(files[path], format, path) if path in files else make_missing_entry(path, format)
        for path, format in formats.items()
    ]


def _mark_stub(entry: DiscoveredFile, stored: StoredPaths) -> DiscoveredFile:
    """Mark the broken link or zero-length file that a purge can leave as missing."""
    file = entry.file
    is_stub = entry.format != "store" and not (file.size and file.version_tag)
    return make_missing_entry(file.path, entry.format) if is_stub and stored.is_stub_missing(file.path) else entry


def list_files(
    source: object, ignored_paths: list[str] | None = None, stored: StoredPaths | None = None
) -> list[DiscoveredFile]:
    """List the data files that a path, a glob, a directory or a URL names, in natural order.

    Files that are left out are appended to `ignored_paths`. A backup is listed only if `source` is its path. The
    `stored` files that `source` names are listed even if they no longer exist, and are then marked as missing.
    """
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise DistmarkovError(
            f"The source {format_value(source):.60} is not a path; expected a path, a glob, a list of those, or a "
            "list of lists with one trajectory's segments in each."
        )
    location = require_plain_url(os.fspath(source).removeprefix("file://"))
    ignored_paths = [] if ignored_paths is None else ignored_paths
    stored, list_entries = stored or StoredPaths(), _list_remote_files if "://" in location else _list_local_files
    try:
        entries = [_mark_stub(entry, stored) for entry in list_entries(location, ignored_paths, stored)]
    except OSError as error:
        raise DistmarkovError(f"Could not list {location}: {error}. Check the path and its permissions.") from error
    return sorted(entries, key=lambda entry: make_natural_key(entry.file.path)) if len(entries) > 1 else entries
