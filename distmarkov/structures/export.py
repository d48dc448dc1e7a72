"""Export of frames as PDB or XTC, with a table of each frame's source file and frame index."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.csv_text import write_csv
from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.errors import DistmarkovError, TooLargeError, format_value
from distmarkov.structures.coordinates import load_reference_system, read_coordinates

if TYPE_CHECKING:
    import mdtraj

_PDB_SIGNATURE = "REMARK 250 WRITTEN BY DISTMARKOV"

_MAX_PDB_MODELS = 9999  # the MODEL record has four digits for its serial number


@contextmanager
def stage_files(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory whose files move to `output_directory` on success, so a failure replaces none."""
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=output_directory, prefix=".writing-") as staging_directory:
            yield Path(staging_directory)
            for file in list(Path(staging_directory).iterdir()):
                file.replace(output_directory / file.name)
    except OSError as error:
        raise DistmarkovError(f"{output_directory} could not be written ({error}). Use another directory.") from error


def require_replaceable(path: Path, pdb_path: Path) -> None:
    """Raise if `path` exists and its companion `pdb_path` lacks the signature, since it may be a user's input."""
    if not path.is_file() or not path.stat().st_size:
        return
    if pdb_path.is_file():
        with pdb_path.open("rb") as file:
            if file.read(len(_PDB_SIGNATURE)) == _PDB_SIGNATURE.encode():
                return
    raise DistmarkovError(f"{path} exists, and distmarkov did not write it. Choose another name, or remove it.")


def write_pdb(path: Path, topology: mdtraj.Topology, frames: Iterable[Array], remarks: Iterable[str]) -> None:
    """Write `frames`, each of shape (n_atoms, 3) in nm, as PDB models after the signature and `remarks`."""
    from mdtraj.formats import PDBTrajectoryFile

    body_path = path.with_name("body")
    with PDBTrajectoryFile(str(body_path), "w") as file:
        for serial, xyz in enumerate(frames, 1):
            file.write(10 * xyz, topology, modelIndex=serial)
    with path.open("w", encoding="utf-8") as output_file, body_path.open(encoding="utf-8") as body_file:
        output_file.write(f"{_PDB_SIGNATURE}\n")
        for remark in remarks:
            text = remark.encode("unicode_escape").decode()  # a line break in a name would start a new record
            output_file.writelines(f"REMARK 250 {text[start : start + 69]}\n" for start in range(0, len(text), 69))
        output_file.writelines(body_file)
    body_path.unlink()


def _choose_xtc_precision(xyz: Array) -> float:
    """Return the XTC precision in steps per nm: 1e6, near the float32 resolution, unless the compression needs less.

    XTC stores 32-bit integers, and corrupts a frame whose closest consecutive atoms are millions of steps apart.
    """
    first_atom_distance = np.abs(np.diff(xyz[:, :2], axis=1)).sum(axis=2).max(initial=0)
    return 1e6 / float(max(1, first_atom_distance, np.abs(xyz).max() / 1000))


def _write_xtc(path: Path, batches: Iterable[Array]) -> None:
    from mdtraj.formats import XTCTrajectoryFile

    with XTCTrajectoryFile(str(path), "w") as file:
        n_written = 0
        for xyz in batches:
            steps = np.arange(n_written, n_written + len(xyz), dtype=np.int32)
            # The public `write` rounds to 0.001 nm, which can move a superposed frame across a state boundary.
            precision = np.full(len(xyz), _choose_xtc_precision(xyz), np.float32)
            file._write(xyz, steps.astype(np.float32), steps, np.zeros((len(xyz), 3, 3), np.float32), precision)
            n_written += len(xyz)


def _require_frames(frames: ArrayLike) -> Array:
    try:
        pairs = np.atleast_2d(frames)
    except ValueError:  # a ragged list
        pairs = np.empty(0)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not len(pairs) or pairs.dtype.kind not in "iu":
        raise DistmarkovError(
            f"frames={format_value(frames)} must be one or more rows of (trajectory, frame), as from sample_frames."
        )
    return pairs


def write_frames(ens: Ensemble, frames: ArrayLike, path: str | PathLike[str], *, superpose: bool = True) -> list[Path]:
    """Write frames of the selected atoms as PDB or XTC, with whole molecules and without a box.

    Parameters
    ----------
    ens : Ensemble
        An ensemble that was ingested from MD files, or one derived from it. The source files must still exist.
    frames : array_like of shape (n, 2)
        The (trajectory, frame) pairs to write.
    path : str or path-like
        The output file, ending in ``.pdb`` or ``.xtc``. An earlier export is replaced; no other file is.
    superpose : bool, default True
        Whether to superpose on the ensemble's first frame. If False, a PDB file holds XTC frames without rounding.

    Returns
    -------
    list of Path
        First `path`. Then `path` plus ``.csv``, which lists the source file and 0-based frame index of each frame.
        Then, for an XTC, `path` plus ``.pdb``, which is its topology.

    Raises
    ------
    DistmarkovError
        If `frames` or the suffix is invalid, a frame cannot be read, or an output file cannot be written or replaced.
    TooLargeError
        If a PDB file would have more than 9,999 models.
    """
    ens, frames, path = require_ensemble(ens), _require_frames(frames), Path(path)
    if path.suffix not in (".pdb", ".xtc"):
        raise DistmarkovError(f"path={path.name!r} must end in .pdb or .xtc.")
    if path.suffix == ".pdb" and len(frames) > _MAX_PDB_MODELS:
        raise TooLargeError(f"len(frames)={len(frames):,} exceeds the PDB limit of {_MAX_PDB_MODELS:,}. Write an XTC.")
    pdb_path = path if path.suffix == ".pdb" else path.with_name(f"{path.name}.pdb")
    output_paths = list(dict.fromkeys([path, path.with_name(f"{path.name}.csv"), pdb_path]))
    for output_path in output_paths:
        require_replaceable(output_path, pdb_path)
    rows, remarks = [], []
    for serial, (trajectory, frame) in enumerate(frames.tolist(), 1):
        source_file, source_frame = ens.source_of(trajectory, frame)
        rows.append((serial, trajectory, ens.names[trajectory], frame, source_file, source_frame))
        remarks += [f"MODEL {serial} IS FRAME {source_frame} (FROM 0) OF", source_file]
    structure = load_reference_system(ens)
    topology, batches = structure.system.topology, read_coordinates(ens, structure, frames, superpose=superpose)
    with stage_files(path.parent) as directory:
        if path.suffix == ".pdb":
            write_pdb(directory / pdb_path.name, topology, chain.from_iterable(batches), remarks)
        else:
            _write_xtc(directory / path.name, batches)
            write_pdb(directory / pdb_path.name, topology, [structure.whole_xyz], [f"REFERENCE FRAME OF {path.name}"])
        write_csv(directory / f"{path.name}.csv", ["model", "trajectory", "name", "frame", "file", "file_frame"], rows)
    return output_paths
