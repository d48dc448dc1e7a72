"""Correction of the residue boundaries that file formats and their parsers lose."""

import re
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from distmarkov.features.mdtraj_types import Residue, Topology
from distmarkov.features.residues import is_heavy, is_nucleotide, is_protein

_PSF_ATOM_LINE = re.compile(r"(\s*\d+\s+\S+\s+)(-?\d+)([A-Za-z]?)(\s.*)")


def read_psf(path: Path) -> Topology:
    """Read a PSF file. mdtraj rejects insertion codes, so it is given a renumbered copy if there are any."""
    import mdtraj

    lines = path.read_text(errors="replace").splitlines()
    start = next((index + 1 for index, line in enumerate(lines) if "!NATOM" in line), len(lines))
    stop = next((index for index in range(start, len(lines)) if not lines[index].strip()), len(lines))
    matches = {index: match for index in range(start, stop) if (match := _PSF_ATOM_LINE.match(lines[index]))}
    if not any(match[3] for match in matches.values()):
        return mdtraj.load_topology(str(path))
    serials: dict[tuple[int, str], int] = {}
    for index, match in matches.items():
        lines[index] = f"{match[1]}{serials.setdefault((int(match[2]), match[3]), len(serials))}{match[4]}"
    with TemporaryDirectory() as directory:
        (renumbered_path := Path(directory, "renumbered.psf")).write_text("\n".join([*lines, ""]))
        topology = mdtraj.load_topology(str(renumbered_path))
    numbers = [number for number, _ in serials]
    for residue in topology.residues:
        residue.resSeq = numbers[residue.resSeq]
    return topology


def _find_merged_starts(residue: Residue) -> list[int]:
    """Return the first atom of each further monomer that was merged into `residue` because it has the same number."""
    if residue.is_water or not (is_protein(residue) or is_nucleotide(residue)):
        return []
    counts = Counter(atom.name for atom in residue.atoms)
    # Ligands can repeat names arbitrarily, whereas merged monomers repeat each backbone atom equally often.
    backbone_counts = {counts[name] for name in ("N", "CA", "C", "BB", "C4'", "C4*") if name in counts}
    if len(backbone_counts) != 1 or backbone_counts == {1}:
        return []
    starts = []
    names: set[str] = set()
    for atom in filter(is_heavy, residue.atoms):
        if atom.name in names:
            starts.append(atom.index)
            names.clear()
        names.add(atom.name)
    return starts if {len(starts) + 1} == backbone_counts else []


def normalize_residues(topology: Topology) -> Topology:
    """Return a topology in which each residue is a contiguous range of atoms of one monomer.

    `topology` is not modified, and is returned if it already has that form.
    """
    import mdtraj

    starts = {index for residue in topology.residues for index in _find_merged_starts(residue)}
    if not starts and all(atom.index == index for index, atom in enumerate(topology.atoms)):
        return topology
    normalized, previous = mdtraj.Topology(), None
    for atom in map(topology.atom, range(topology.n_atoms)):
        source = atom.residue
        if previous is None or source.chain is not previous.chain:
            chain = normalized.add_chain(source.chain.chain_id)
        if source is not previous or atom.index in starts:
            residue = normalized.add_residue(source.name, chain, source.resSeq, source.segment_id)
        normalized.add_atom(atom.name, atom.element, residue, atom.serial)
        previous = source
    # Bonds are assigned by atom name, which is ambiguous in a merged residue.
    merged_residues = {topology.atom(index).residue.index for index in starts}
    for first, second in topology.bonds:
        if merged_residues.isdisjoint((first.residue.index, second.residue.index)):
            normalized.add_bond(normalized.atom(first.index), normalized.atom(second.index))
    return normalized
