"""Loading of a topology, and selection of the atoms to analyse."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from os import PathLike
from pathlib import Path

import numpy as np

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError, format_items, format_value
from distmarkov.features import hdf5, mdanalysis, residues
from distmarkov.features.mdtraj_types import Atom, Residue, Topology, Trajectory
from distmarkov.features.topology import normalize_residues, read_psf

type TopologySource = str | PathLike[str] | Topology | Trajectory

_AMBER_SUFFIXES = (".prmtop", ".parm7", ".prm7")
_TOPOLOGY_SUFFIXES = (*_AMBER_SUFFIXES, ".psf")
_STRUCTURE_SUFFIXES = (".pdb", ".pdb.gz", ".cif", ".cif.gz", ".mmcif", ".pdbx", ".gro", ".h5", ".hdf5", ".mol2")

_BACKBONE_ATOMS = {"N", "CA", "C", "O"}
_MAX_LIGAND_IONS = 4  # more selected ions of one type are bulk salt


@dataclass(frozen=True, eq=False, repr=False)
class System:
    """Hold the selected atoms of a topology.

    Attributes
    ----------
    atoms : ndarray of shape (n_selected,)
        Their indices in a frame of the trajectory files.
    topology : mdtraj.Topology
        The topology of the selected atoms only.
    selection : str
        The expression that selected them.
    xyz : ndarray of shape (n_selected, 3) or None
        Their coordinates in the topology file, in nm.
    box : ndarray of shape (3, 3) or None
        The box vectors in the topology file as rows, in nm.
    labels, chains : list of str
        The site label, such as ``A:LEU42``, and the chain of each selected residue.
    source : mdtraj.Topology
        The full topology.
    source_atoms : ndarray of shape (n_selected,)
        The indices of the selected atoms in `source`.
    n_file_atoms : int
        The number of atoms in a frame of the trajectory files.
    with_backbone : System or None
        The selection extended by the backbone of its chains, if the files contain backbone atoms that it omits.
    omitted_residue_names : list of str
        The molecules in the files, other than water and ions, that the default selection leaves out.
    """

    atoms: Array
    topology: Topology
    selection: str
    xyz: Array | None
    box: Array | None
    labels: list[str]
    chains: list[str]
    source: Topology
    source_atoms: Array
    n_file_atoms: int
    with_backbone: System | None = None
    omitted_residue_names: list[str] = field(default_factory=list)

    @cached_property
    def primary_residues(self) -> list[int]:
        """Return, for each residue, the first one with its label. They differ for atoms that are listed apart."""
        indices: dict[str, int] = {}
        return [indices.setdefault(label, index) for index, label in enumerate(self.labels)]

    @cached_property
    def chain_indices(self) -> list[int]:
        """Return the polymer chain of each residue, or -1 if it belongs to a ligand or the solvent."""
        chains = residues.find_polymer_chains(self.source)[0]
        first_atoms = self.source_atoms[[residue.atom(0).index for residue in self.topology.residues]]
        return [chains[self.source.atom(atom).residue.index] for atom in first_atoms.tolist()]

    def find_ligand_residues(self) -> list[int]:
        """Find the selected residues that are neither polymer, water nor bulk salt.

        Returns
        -------
        list of int
            Sorted indices into the selected residues.
        """
        others = [self.topology.residue(i) for i in sorted(set(self.primary_residues)) if self.chain_indices[i] < 0]
        counts, has_water = Counter(residue.name for residue in others), any(residue.is_water for residue in others)
        max_ions = 0 if has_water else _MAX_LIGAND_IONS
        return [r.index for r in others if not residues.is_solvent(r) or counts[r.name] <= max_ions]

    def select_atoms(self, selection: str) -> Array:
        """Find the selected atoms that match a further selection.

        Parameters
        ----------
        selection : str
            An expression in mdtraj's selection language. Its indices refer to the full topology.

        Returns
        -------
        ndarray of int
            Sorted indices into the selected atoms.

        Raises
        ------
        DistmarkovError
            If `selection` is invalid or matches none of the selected atoms.
        """
        source_indices = _evaluate_selection(self.source, selection)
        indices = np.flatnonzero(np.isin(self.source_atoms, source_indices))
        if not len(indices):
            raise DistmarkovError(
                f"{selection!r} matches {len(source_indices):,} atoms, but none within selection={self.selection!r}. "
                f'Include them with selection="{self.selection} or ({selection})".'
            )
        return indices

    def describe(self) -> str:
        """Summarize the selection in one line.

        Returns
        -------
        str
            The selection, its atom and residue counts, and its chains.
        """
        chains, labels = dict.fromkeys(self.chains), list(dict.fromkeys(self.labels))
        text = (
            f"{self.selection!r}: {len(self.atoms):,} of {self.source.n_atoms:,} atoms, {len(labels):,} residues "
            f"({labels[0]} to {labels[-1]}), chain{'s' * (len(chains) > 1)} {format_items(chains)}"
        )
        if self.n_file_atoms != self.source.n_atoms:
            text += f"; the trajectories hold {self.n_file_atoms:,} of the topology's atoms"
        return text

    def __repr__(self) -> str:
        return f"System {self.describe()}"


def load_system(topology: TopologySource, selection: str | None = None, *, n_file_atoms: int | None = None) -> System:
    """Read a topology and select atoms.

    Parameters
    ----------
    topology : str, path-like, mdtraj.Topology or mdtraj.Trajectory
        A file may be in PDB, mmCIF, GRO, PSF, prmtop, mol2 or MDTraj HDF5 format.
    selection : str, optional
        An expression in mdtraj's selection language. Default: the protein with its caps or, without a protein,
        all but water and ions.
    n_file_atoms : int, optional
        The number of atoms in a frame of the trajectory files. These may contain the whole system (the default),
        or only the selection, the protein, the solute, or all but water.

    Returns
    -------
    System
        The selected atoms.

    Raises
    ------
    DistmarkovError
        If the topology is unreadable, `selection` is invalid or empty, or `n_file_atoms` matches no such subset.
    """
    source, xyz, box = _load_structure(topology)
    if is_default := selection is None:
        selection, selected_atoms = _choose_default_selection(source)
    else:
        selected_atoms = _evaluate_selection(source, selection)
    assert selection is not None
    file_atoms = _infer_file_atoms(source, selected_atoms, n_file_atoms)
    all_chains = residues.assign_chain_names(source)
    primary_residues = residues.find_primary_residues(source)
    all_labels = residues.label_residues(all_chains, [*map(residues.format_residue, source.residues)], primary_residues)
    omitted_atoms = np.setdiff1d(file_atoms, selected_atoms).tolist() if is_default else []
    omitted_indices = dict.fromkeys(primary_residues[source.atom(atom).residue.index] for atom in omitted_atoms)
    omitted_names = dict.fromkeys(r.name for r in map(source.residue, omitted_indices) if not residues.is_solvent(r))
    if xyz is not None and not (np.isfinite(xyz[selected_atoms]).all() and np.ptp(xyz[selected_atoms], axis=0).any()):
        xyz = None  # placeholder coordinates, written by tools that have a topology but no structure

    def build_system(atoms: Array) -> System:
        residue_indices = dict.fromkeys(source.atom(atom).residue.index for atom in atoms.tolist())
        return System(
            atoms=np.searchsorted(file_atoms, atoms),
            topology=source if len(atoms) == source.n_atoms else source.subset(atoms),
            selection=selection,
            xyz=None if xyz is None else xyz[atoms],
            box=box,
            labels=[all_labels[residue] for residue in residue_indices],
            chains=[all_chains[residue] for residue in residue_indices],
            source=source,
            source_atoms=atoms,
            n_file_atoms=len(file_atoms),
            omitted_residue_names=list(omitted_names),
        )

    system = build_system(selected_atoms)
    chains = set(system.chains)
    monomers = compress(source.residues, (chain >= 0 for chain in residues.find_polymer_chains(source)[0]))
    backbone = [i for r in monomers if all_chains[r.index] in chains for i in residues.find_trace_atoms(r)]
    extended_atoms = np.union1d(selected_atoms, np.intersect1d(np.array(backbone, np.int64), file_atoms))
    if len(extended_atoms) == len(selected_atoms):
        return system
    return replace(system, with_backbone=build_system(extended_atoms))


def _load_structure(source: TopologySource) -> tuple[Topology, Array | None, Array | None]:
    """Return the topology, and the coordinates and box of its first frame if it has them."""
    import mdtraj

    loaded = _read_structure_file(Path(source)) if isinstance(source, str | PathLike) else source
    is_trajectory = isinstance(loaded, mdtraj.Trajectory)
    topology = loaded.topology if is_trajectory else loaded
    if not isinstance(topology, mdtraj.Topology) or not topology.n_atoms:
        raise DistmarkovError(f"topology={format_value(source)} has no atoms; expected a path or an mdtraj Topology.")
    topology = normalize_residues(topology)
    if not is_trajectory or not loaded.n_frames:
        return topology, None, None
    return topology, loaded.xyz[0], None if loaded.unitcell_lengths is None else loaded[0].unitcell_vectors[0]


def _read_structure_file(path: Path) -> Trajectory | Topology:
    import mdtraj

    path = path.expanduser()
    if not path.is_file():
        raise DistmarkovError(f"There is no topology file {path}. Check the path.")
    if not path.name.endswith(suffixes := _STRUCTURE_SUFFIXES + _TOPOLOGY_SUFFIXES + mdanalysis.SUFFIXES):
        raise DistmarkovError(f"The topology {path} must end in one of {', '.join(suffixes)}. Convert it to PDB.")
    try:
        if path.suffix == ".psf":
            loaded = read_psf(path)
        elif path.name.endswith(_TOPOLOGY_SUFFIXES):
            loaded = mdtraj.load_topology(str(path))
        elif path.suffix in (".h5", ".hdf5"):
            loaded = hdf5.read_structure(path)
        elif path.suffix in mdanalysis.SUFFIXES:
            loaded = mdanalysis.read_structure(path)
        elif path.suffix in (".gro", ".mol2"):  # their readers cannot seek
            loaded = mdtraj.load(str(path))
        else:
            loaded = mdtraj.load_frame(str(path), 0)
    except DistmarkovError:
        raise
    except Exception as error:  # a malformed line can make the parsers raise any exception
        raise DistmarkovError(
            f"The topology {path} could not be read ({type(error).__name__}: {error}). "
            "Check that it is complete and that its format matches its suffix."
        ) from error
    if path.suffix in _AMBER_SUFFIXES:
        for residue in loaded.residues:  # mdtraj counts from 0, and Amber from 1
            residue.resSeq = residue.index + 1
    return loaded


def _filter_atoms(topology: Topology, predicate: Callable[[Residue], bool]) -> Array:
    indices = [atom.index for residue in topology.residues if predicate(residue) for atom in residue.atoms]
    return np.sort(np.array(indices, np.int64))


def format_resname_selection(names: set[str]) -> str:
    """Return the selection of the residues with any of `names`."""
    return "resname " + " ".join(map(repr, sorted(names)))


def _format_residue_selection(topology: Topology, indices: set[int]) -> str:
    """Return the selection of the residues `indices`, by name unless another residue shares one of their names."""
    names = {topology.residue(index).name for index in indices}
    if any(residue.name in names and residue.index not in indices for residue in topology.residues):
        return "resid " + " ".join(map(str, sorted(indices)))
    return format_resname_selection(names)


class _AttributeOverride:
    """Expose the attributes of `target`, except those given as `overrides`."""

    def __init__(self, target: object, **overrides: object) -> None:
        vars(self).update(overrides, _target=target)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_target"], name)


def _correct_protein_flags(atom: Atom, is_protein: bool) -> object:
    """Return `atom` with the correct values of the flags that mdtraj derives from the residue's name alone."""
    if atom.residue.is_protein == is_protein:
        return atom
    return _AttributeOverride(
        atom,
        residue=_AttributeOverride(atom.residue, is_protein=is_protein),
        is_backbone=is_protein and atom.name in _BACKBONE_ATOMS,
        is_sidechain=is_protein and atom.name not in {*_BACKBONE_ATOMS, "HA", "H"},
    )


def _choose_default_selection(topology: Topology) -> tuple[str, Array]:
    if protein := residues.find_polymer_chains(topology)[1]:
        nonstandard = {index for index in protein if not topology.residue(index).is_protein}
        selection = f"protein or {_format_residue_selection(topology, nonstandard)}" if nonstandard else "protein"
        return selection, _filter_atoms(topology, lambda residue: residue.index in protein)
    names = {residue.name for residue in topology.residues if not residues.is_solvent(residue)}
    solute = _filter_atoms(topology, lambda residue: residue.name in names)
    if 0 < len(solute) < topology.n_atoms:
        return format_resname_selection(names), solute
    return "all", np.arange(topology.n_atoms)


def _evaluate_selection(topology: Topology, selection: str) -> Array:
    from mdtraj.core.selection import parse_selection

    example = "such as 'protein and not name H' or 'chainid 0 and resSeq 10 to 50'"
    if not isinstance(selection, str):
        raise DistmarkovError(f"selection is {format_value(selection)}; expected a string {example}.")
    protein = residues.find_polymer_chains(topology)[1]
    try:
        matches = parse_selection(selection).expr
        atoms = np.flatnonzero(
            [bool(matches(_correct_protein_flags(a, a.residue.index in protein))) for a in topology.atoms]
        )
    except Exception as error:  # mdtraj compiles and evaluates the expression, which can raise any exception
        raise DistmarkovError(
            f"The selection {selection!r} cannot be parsed; expected mdtraj's selection language, {example}."
        ) from error
    if not len(atoms):
        names = dict.fromkeys(residue.name for residue in topology.residues)
        raise DistmarkovError(
            f"The selection {selection!r} matches none of the topology's {topology.n_atoms:,} atoms. "
            f"Its residues are named {format_items(names, 30)}."
        )
    return atoms


def _infer_file_atoms(topology: Topology, selected_atoms: Array, n_file_atoms: int | None) -> Array:
    """Infer from `n_file_atoms` which atoms of the topology the trajectory files contain."""
    if n_file_atoms in (None, topology.n_atoms):
        return np.arange(topology.n_atoms)
    protein = residues.find_polymer_chains(topology)[1]
    predicates = (
        lambda r: r.index in protein,
        residues.is_protein,
        lambda r: not residues.is_solvent(r),
        lambda r: not r.is_water,
    )
    for file_atoms in (*(_filter_atoms(topology, predicate) for predicate in predicates), selected_atoms):
        if len(file_atoms) == n_file_atoms and np.isin(selected_atoms, file_atoms).all():
            return file_atoms
    raise DistmarkovError(
        f"The trajectory has {n_file_atoms} atoms, but the topology has {topology.n_atoms}, of which "
        f"{len(selected_atoms)} are selected. Pass the trajectory's topology, or select exactly its atoms."
    )
