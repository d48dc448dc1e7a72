"""The entry points that create a store from source files, or update it incrementally."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.diagnostics import emit_warning
from distmarkov.engine.write import require_new_store, update_ensemble
from distmarkov.ensemble.ensemble import Ensemble, Site
from distmarkov.ensemble.provenance import Provenance
from distmarkov.ensemble.store import load_ensemble, serialize_ensemble
from distmarkov.ensemble.time import Duration
from distmarkov.errors import DistmarkovError
from distmarkov.sources.assembly.decoding import SourceFrames, find_decoding_errors, should_decode_in_processes
from distmarkov.sources.assembly.incremental import find_reusable_rows, require_missing_frames_kept
from distmarkov.sources.assembly.inventory import Inventory, list_sources, scan_sources
from distmarkov.sources.assembly.options import IngestOptions
from distmarkov.sources.assembly.scanning import FileScan
from distmarkov.sources.discovery.files import BadFileError
from distmarkov.sources.discovery.missing import make_missing_error
from distmarkov.sources.plan import IngestPlan, plan_arrays, plan_files
from distmarkov.sources.readers.lazy_arrays import is_lazy_array
from distmarkov.storage.directory import Location, StorageDirectory
from distmarkov.storage.hashing import hash_json
from distmarkov.storage.manifests import Manifest, read_latest_manifest, require_store_or_empty

if TYPE_CHECKING:
    import mdtraj

    from distmarkov.features import Feature

type Sources = Location | ArrayLike | Iterable[Location | Sequence[Location] | ArrayLike]
type TopologySource = Location | mdtraj.Topology | mdtraj.Trajectory
type FeatureOption = str | Mapping[str, object] | Feature | Callable[..., ArrayLike] | Sequence[FeatureOption]

_PROGRESS_LABEL = "decoding frames"


@dataclass(frozen=True)
class SyncResult:
    """Describe the outcome of `sync_store`.

    Attributes
    ----------
    ensemble : Ensemble
        The stored ensemble. After a dry run that found changes, the planned ensemble, which reads from the sources.
    frames_decoded : int
        The number of frames that were decoded from the sources, or would be.
    changed : bool
        Whether a new version was committed, or would be.
    """

    ensemble: Ensemble
    frames_decoded: int
    changed: bool


def ingest(
    sources: Sources,
    store: Location,
    topology: TopologySource | None = None,
    features: FeatureOption | None = None,
    kind: str | None = None,
    dt: str | Duration | None = None,
    *,
    stride: int = 1,
    discard: int | str = 0,
    selection: str | None = None,
    sites: str | Mapping[str, str] | Sequence[Site] = "residues",
    skip_bad: bool = False,
    join: str = "layouts",
    rows: str | None = None,
    drop_missing: bool = False,
    header: bool | None = None,
    time_column: str | int | None = None,
    columns: Sequence[str | int] | None = None,
    periodic_columns: Sequence[str | int] | Mapping[str | int, float] | None = None,
) -> Ensemble:
    """Read trajectories into a new store of features or states.

    Nothing is written beside the sources. Each problem with them is issued as an `InputWarning`.

    Parameters
    ----------
    sources : str, path-like, array_like or list
        A path, a glob, a directory or a URL; a list of them; or a list of lists, each with the segments of one
        trajectory. They hold coordinates (XTC, DCD, TRR, NetCDF, MDTraj HDF5, a store of coordinates), or features
        or states (``.npy``, ``.npz``, Zarr, text tables). The arrays that `from_arrays` accepts are also sources.
    store : str or path-like
        The path or URL of the new store. `sync_store` updates an existing store.
    topology : str, path-like, mdtraj.Topology or mdtraj.Trajectory, optional
        A PDB, mmCIF, GRO, PSF or prmtop file, or an mdtraj object. HDF5 files and stores include their topology.
    features : str, mapping, Feature, callable or list, optional
        The features to compute. Default: backbone torsions. ``"coordinates"`` stores the selected atoms, so that the
        store can be the source of any features later.
    kind : {"features", "states"}, optional
        The content of arrays and tables. Default: floats are features, and integers are states.
    dt : str or Duration, optional
        The time between the frames in the files, before any stride. It overrides their timestamps.
    stride : int, default 1
        The interval, in frames of the files, between stored frames.
    discard : int or str, default 0
        The length to drop from the start of each run: a number of frames of the files, or a time such as ``"10 ns"``.
    selection : str, optional
        The atoms to read, in mdtraj's selection language. Default: the protein with its caps.
    sites : str, mapping or sequence, default "residues"
        ``"residues"``, ``"chains"``, or a selection for each site name. For arrays and tables, a label per column.
    skip_bad : bool, default False
        Whether to continue without unusable files, and record them in ``provenance.skipped``.
    join : {"layouts", "folders", "none"}, default "layouts"
        The files that are segments of one run, besides those in an inner list: those of a known naming layout; also
        all files in one directory; or no others.
    rows : {"frames", "trajectories"}, optional
        The meaning of the first axis of an array. Trajectories of states may be padded with -1.
    drop_missing : bool, default False
        Whether to ignore sources that name no file, broken links and zero-length files. `sync_store` then also
        removes the stored frames of missing files, which it otherwise keeps.
    header : bool, optional
        Whether a text table has a line of column names, even if they are numbers. Default: the rules of the manual.
    time_column : str, int or False, optional
        The column of times or frame numbers in table and array files, by name or by its index in the file from 0.
        False reads every time column as data. Default: found by its name or its constant step.
    columns : sequence of str or int, optional
        The columns to store, in this order. Default: all but times, indices, increasing columns and biases.
    periodic_columns : sequence of str or int, or mapping of them to float, optional
        The angles, which become a cosine and a sine. Without a period they are in degrees if a value exceeds 2 pi,
        and otherwise in radians. Default: the columns of files whose values wrap around; ``[]`` means none.

    Returns
    -------
    Ensemble
        The stored ensemble. Its ``provenance`` has the notes, the diagnostics and the skipped files of the ingest,
        and its ``recipe`` has them as text.

    Raises
    ------
    DistmarkovError
        If an option is invalid, if `store` is not empty, if a source names no file, or if a file is unusable and
        `skip_bad` is not set.
    """
    options = IngestOptions.from_arguments(
        topology,
        features,
        kind,
        dt,
        stride,
        discard,
        selection,
        sites,
        skip_bad,
        join,
        rows,
        drop_missing,
        header=header,
        time_column=time_column,
        columns=columns,
        periodic_columns=periodic_columns,
    )
    directory = StorageDirectory.from_location(store)
    require_new_store(directory)
    ens = _update_store(sources, directory, None, options, dry_run=False).ensemble
    for diagnostic in ens.provenance.diagnostics:
        if diagnostic.severity == "warning":
            emit_warning(diagnostic)
    return ens


def plan_ingest(
    sources: Sources,
    topology: TopologySource | None = None,
    features: FeatureOption | None = None,
    kind: str | None = None,
    dt: str | Duration | None = None,
    **keywords: object,
) -> IngestPlan:
    """Plan what `ingest` would store, decoding only the headers and the boundary frames of each file.

    Parameters
    ----------
    sources : str, path-like, array_like or list
        The files or arrays, as for `ingest`.
    topology : str, path-like, mdtraj.Topology or mdtraj.Trajectory, optional
        The topology, as for `ingest`.
    features : str, mapping, Feature, callable or list, optional
        The features to compute, as for `ingest`.
    kind : {"features", "states"}, optional
        The content of arrays and tables.
    dt : str or Duration, optional
        The time between the frames in the files, before any stride.
    **keywords : object
        The keyword-only parameters of `ingest`.

    Returns
    -------
    IngestPlan
        The plan. Its warnings are not issued: `IngestPlan.describe` shows them.

    Raises
    ------
    DistmarkovError
        If an option is invalid, if a source names no file, or if a file is unusable and `skip_bad` is not set.
    """
    options = IngestOptions.from_arguments(topology, features, kind, dt, **keywords)
    sources = list(sources) if isinstance(sources, Iterator) else sources
    if _has_array_objects(sources):
        return plan_arrays(sources, options)
    return _plan_with_retries(*scan_sources(list_sources(sources, options, Provenance()), checksums=False), {}, None)


def sync_store(
    sources: Sources,
    store: Location | StorageDirectory,
    topology: TopologySource | None = None,
    features: FeatureOption | None = None,
    kind: str | None = None,
    dt: str | Duration | None = None,
    *,
    dry_run: bool = False,
    **keywords: object,
) -> SyncResult:
    """Update `store` to equal a new `ingest` of the same arguments, decoding only the frames that it lacks.

    New files and the new frames of grown files are added, changed files are read again, and moved files are
    recognized by content. A missing file that `sources` still names keeps its stored frames, with a warning,
    unless ``drop_missing=True``; ``provenance.missing_files`` lists such files. Earlier versions stay in the store.
    If nothing has changed, nothing is committed and no trajectory is opened.

    Parameters
    ----------
    sources : str, path-like, array_like or list
        The files or arrays, as for `ingest`. Arrays are always stored anew.
    store : str or path-like
        The path or URL of the store, which is created if it does not exist.
    topology : str, path-like, mdtraj.Topology or mdtraj.Trajectory, optional
        The topology, as for `ingest`.
    features : str, mapping, Feature, callable or list, optional
        The features to compute, as for `ingest`.
    kind : {"features", "states"}, optional
        The content of arrays and tables.
    dt : str or Duration, optional
        The time between the frames in the files, before any stride.
    dry_run : bool, default False
        Whether to report what would change, without writing anything.
    **keywords : object
        The keyword-only parameters of `ingest`.

    Returns
    -------
    SyncResult
        The ensemble, the number of decoded frames, and whether the store changed.

    Raises
    ------
    DistmarkovError
        If `ingest` would reject the arguments, if `store` was not ingested from sources, or if the update needs
        frames of a missing file that the store lacks.
    """
    options = IngestOptions.from_arguments(topology, features, kind, dt, **keywords)
    directory = StorageDirectory.from_location(store)
    require_store_or_empty(directory)
    result = _update_store(sources, directory, read_latest_manifest(directory, "ensemble"), options, dry_run=dry_run)
    for diagnostic in result.ensemble.provenance.diagnostics:
        if diagnostic.severity == "warning":
            emit_warning(diagnostic)
    return result


def _has_array_objects(sources: object) -> bool:
    if isinstance(sources, Ensemble):
        raise DistmarkovError("The source is an Ensemble; expected files or arrays. Write it with store_ensemble.")
    items = sources if isinstance(sources, list | tuple) else [sources]
    return any(is_lazy_array(item) or (isinstance(item, np.ndarray) and item.dtype.kind in "fiub") for item in items)


def _plan_with_retries(
    inventory: Inventory, files: Mapping[str, FileScan], decoding_errors: dict[str, str], store_url: str | None
) -> IngestPlan:
    """Plan the ingest. With `skip_bad`, add a file with an invalid reference frame to `decoding_errors`, and retry."""
    while True:
        try:
            return plan_files(inventory, files, decoding_errors, store_url)
        except BadFileError as error:
            path, reason = error.args
            if not inventory.options.skip_bad or path not in files or path in decoding_errors:
                raise
            decoding_errors[path] = reason


def _select_undecoded_rows(frames: SourceFrames, reusable_rows: Array) -> SourceFrames:
    starts = np.append(0, reusable_rows[:, 0] + reusable_rows[:, 2])
    lengths = np.append(reusable_rows[:, 0], frames.shape[0]) - starts
    frames = frames.take_rows(starts[lengths > 0], lengths[lengths > 0])
    return replace(frames, holds_gil=should_decode_in_processes(frames.segments))


def _serialize_metadata(ens: Ensemble) -> object:
    """Return the content of the manifest of `ens`, without the location of its rows."""
    return serialize_ensemble(ens, [], (np.empty(0),) * 3)


def _update_store(
    sources: object, directory: StorageDirectory, base: Manifest | None, options: IngestOptions, *, dry_run: bool
) -> SyncResult:
    """Commit the ingest of `sources` as the version after `base`, unless nothing has changed."""
    stored = load_ensemble(directory, base) if base else None
    if stored and not stored.provenance.is_ingested:
        raise DistmarkovError(f"{directory} holds a store that was not ingested from sources. Choose a new path.")
    sources = list(sources) if isinstance(sources, Iterator) else sources
    if _has_array_objects(sources):  # changes to arrays cannot be detected, so no stored row is reused
        ens, no_rows = plan_arrays(sources, options).ensemble, np.empty((0, 3), np.int64)
        if dry_run:
            return SyncResult(ens, ens.n_frames, True)
        return SyncResult(*update_ensemble(ens, directory, base, no_rows, label=_PROGRESS_LABEL), True)
    inventory = list_sources(sources, options, stored.provenance if stored else Provenance())
    if directory in (
        StorageDirectory.from_location(item.file.path) for item in inventory.listing.files if item.format == "store"
    ):
        raise DistmarkovError(f"{directory} is among its own sources. Choose another path for the store.")
    record = inventory.previous.sources
    is_unchanged = record and record.signature and record.signature == inventory.signature
    # A missing file has the same signature whether its frames are kept or dropped.
    is_dropping = options.drop_missing and inventory.previous.missing_files
    if stored and is_unchanged and not (inventory.listing.match_errors or is_dropping):
        return SyncResult(stored, 0, False)
    inventory, files = scan_sources(inventory, directory.url)
    decoding_errors: dict[str, str] = {}
    while True:
        ens = _plan_with_retries(inventory, files, decoding_errors, directory.url).ensemble
        assert isinstance(ens.frames, SourceFrames)
        reusable_rows, metadata = find_reusable_rows(ens, stored, files), _serialize_metadata(ens)
        undecoded = _select_undecoded_rows(ens.frames, reusable_rows)
        paths = dict.fromkeys(segment.file.path for segment in undecoded.segments)
        if missing_paths := [path for path in paths if files[path].is_missing]:
            raise make_missing_error(missing_paths)
        if stored and options.discard:
            require_missing_frames_kept(ens, stored)
        if stored and not undecoded.shape[0] and hash_json(metadata) == hash_json(_serialize_metadata(stored)):
            return SyncResult(stored, 0, False)
        if dry_run:
            return SyncResult(ens, undecoded.shape[0], True)
        # Only the files that must be decoded determine whether processes are started.
        ens = replace(ens, frames=replace(ens.frames, holds_gil=undecoded.holds_gil))
        identity = inventory.signature and hash_json(inventory.signature, metadata, version("distmarkov"))
        try:
            ens, count = update_ensemble(ens, directory, base, reusable_rows, label=_PROGRESS_LABEL, identity=identity)
            return SyncResult(ens, count, changed=True)
        except BadFileError as error:
            if not options.skip_bad:
                raise
            # One validation pass finds every bad file, whereas retrying would take a pass for each.
            decoding_errors |= {error.args[0]: error.args[1]} | find_decoding_errors(undecoded)
