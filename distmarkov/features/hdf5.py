"""Reading of the topology in an MDTraj HDF5 file.

mdtraj opens these files with PyTables, which unpickles attributes, so an untrusted file could run code. h5py does not.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from distmarkov.errors import DistmarkovError
from distmarkov.features.mdtraj_types import Topology, Trajectory


def import_h5py(path: object) -> Any:
    """Return the h5py module, or raise an error that names `path` and what to install."""
    try:
        import h5py
    except ModuleNotFoundError:
        raise DistmarkovError(
            f"Reading the HDF5 file {path} requires h5py, which is not installed. Install it with: pip install h5py. "
            "If h5py has no build for this Python version, install distmarkov under Python 3.14, which includes it."
        ) from None
    return h5py


def open_file(path: str | Path) -> Any:
    """Open `path` for reading without a lock, which would conflict with that of a running simulation."""
    h5py = import_h5py(path)
    for is_swmr in (False, True):
        with suppress(OSError):
            return h5py.File(path, locking=False, swmr=is_swmr)
    return h5py.File(path)  # if this process has the file open already, the locking modes must agree


def _sort_by_index(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(items, key=lambda item: item["index"])


def read_structure(path: Path) -> Trajectory | Topology:
    """Read the first frame as an mdtraj Trajectory, or only the Topology if the file has no frame."""
    import mdtraj
    from mdtraj.core import element

    with open_file(path) as file:
        topology_json = json.loads(file["topology"][0])
        keys = ("coordinates", "cell_lengths", "cell_angles")
        xyz, lengths, angles = (file[key][:1] if key in file else None for key in keys)
    topology, elements = mdtraj.Topology(), element.Element._elements_by_symbol
    atoms = []
    for chain_json in _sort_by_index(topology_json["chains"]):
        chain = topology.add_chain(chain_json.get("chain_id"))
        for residue_json in _sort_by_index(chain_json["residues"]):
            segment_id = residue_json.get("segmentID", "")
            residue = topology.add_residue(residue_json["name"], chain, residue_json.get("resSeq"), segment_id)
            atoms += [atom | {"residue": residue} for atom in residue_json["atoms"]]
    for atom in _sort_by_index(atoms):  # the atoms of a residue need not be contiguous
        topology.add_atom(atom["name"], elements.get(atom["element"].upper(), element.virtual), atom["residue"])
    for first, second in topology_json["bonds"]:
        topology.add_bond(topology.atom(first), topology.atom(second))
    if xyz is None or not len(xyz):
        return topology
    return mdtraj.Trajectory(xyz, topology, unitcell_lengths=lengths, unitcell_angles=angles)
