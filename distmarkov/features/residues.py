"""Classification and naming of residues, atoms and chains."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, product
from string import ascii_uppercase, digits

from distmarkov.features.mdtraj_types import Atom, Residue, Topology

_N_TERMINAL_CAPS = {"ACE", "FOR"}
_C_TERMINAL_CAPS = {"NME", "NMA", "NAC", "NHE", "NH2", "CT3"}
_NUCLEIC_BACKBONE_ATOMS = ("P", "O5'", "C5'", "C4'", "C3'", "O3'")
_TERMINAL_ATOMS = {"OXT", "OC2", "OT2", "O2", "NT"}  # NT is the amide cap that CHARMM patches into the last residue
_STANDARD_AMINO_ACIDS = frozenset(
    "ALA ARG ASN ASP CYS GLN GLU GLY HIS ILE LEU LYS MET PHE PRO SER THR TRP TYR VAL".split()  # noqa: SIM905
)


def index_atoms_by_name(residue: Residue) -> dict[str, int]:
    """Map the name of each atom of `residue` to its index. The older sugar names, such as ``C1*``, become ``C1'``."""
    return {atom.name.replace("*", "'"): atom.index for atom in residue.atoms}


def is_protein(residue: Residue) -> bool:
    """Test for an amino acid or a cap. Any but a standard name needs backbone atoms, as CAL and UNK are ambiguous."""
    if residue.name in _STANDARD_AMINO_ACIDS or residue.name in _N_TERMINAL_CAPS or residue.name in _C_TERMINAL_CAPS:
        return True
    if residue.is_water:
        return False
    if residue.is_protein and find_alpha_carbon(residue) is not None:
        return True
    return index_atoms_by_name(residue).keys() >= {"N", "CA", "C"}


def is_nucleotide(residue: Residue) -> bool:
    """Test for the sugar atoms of a nucleotide."""
    return not residue.is_water and index_atoms_by_name(residue).keys() >= {"C4'", "C3'", "O3'"}


def is_solvent(residue: Residue) -> bool:
    """Test for water or a monatomic ion. A single bead named CA is a residue of a coarse-grained model instead."""
    if residue.n_atoms == 1 and not is_protein(residue):
        return find_alpha_carbon(residue) is None and not residue.is_nucleic
    return bool(residue.is_water)


def find_primary_residues(topology: Topology) -> list[int]:
    """Return each residue's index or, for atoms that are listed apart from their residue, the index of that residue.

    Parsers make a second residue of such atoms, typically hydrogens or virtual sites. It has the chain, number and
    name of the first, and none of its atom names.
    """
    candidates: dict[tuple[str, int, str], list[tuple[int, set[str]]]] = {}
    primary_residues = []
    for residue in topology.residues:
        names = {atom.name for atom in residue.atoms}
        earlier = candidates.setdefault((_get_chain_id(residue), residue.resSeq, residue.name), [])
        if match := next((candidate for candidate in earlier if candidate[1].isdisjoint(names)), None):
            match[1].update(names)
        else:
            earlier.append(match := (residue.index, names))
        primary_residues.append(match[0])
    return primary_residues


def index_residue_atoms(topology: Topology) -> list[dict[str, int]]:
    """Map atom names to indices for each residue. Atoms that are listed apart belong to their primary residue."""
    atoms: list[dict[str, int]] = [{} for _ in range(topology.n_residues)]
    for residue, primary in zip(topology.residues, find_primary_residues(topology), strict=True):
        atoms[primary] |= index_atoms_by_name(residue)
    return atoms


def _classify_monomer(residue: Residue) -> str | None:
    if is_protein(residue):
        return "protein"
    if residue.is_nucleic or is_nucleotide(residue):
        return "nucleic"
    is_bead = find_alpha_carbon(residue) is not None and (residue.n_atoms == 1 or "BB" in index_atoms_by_name(residue))
    return "protein" if is_bead else None


def _is_terminal(residue: Residue) -> bool:
    return residue.name in _C_TERMINAL_CAPS or not _TERMINAL_ATOMS.isdisjoint(index_atoms_by_name(residue))


def _continues_chain(previous: Residue, residue: Residue, monomer: str) -> bool:
    if _get_chain_id(previous) != _get_chain_id(residue) or previous.segment_id != residue.segment_id:
        return False
    if previous.chain is not residue.chain and (not _get_chain_id(residue) or residue.resSeq < previous.resSeq):
        return False
    if monomer == "protein":
        return not _is_terminal(previous)
    return "P" in index_atoms_by_name(residue) or not is_nucleotide(residue)


def find_polymer_chains(topology: Topology) -> tuple[list[int], set[int]]:
    """Return the polymer chain of each residue, or -1 for other molecules, and the indices of the protein residues.

    Beside a polymer, a free amino acid or nucleotide, such as SAM or ATP, is a ligand.
    """
    primary_residues, monomers = find_primary_residues(topology), {}
    runs: list[list[Residue]] = []
    for residue in topology.residues:
        if primary_residues[residue.index] == residue.index and (monomer := _classify_monomer(residue)):
            monomers[residue.index] = monomer
            if runs and monomers[runs[-1][-1].index] == monomer and _continues_chain(runs[-1][-1], residue, monomer):
                runs[-1].append(residue)
            else:
                runs.append([residue])
    has_polymer = any(len(run) > 1 for run in runs)

    def is_chain(run: list[Residue]) -> bool:
        is_fragment = run[0].name in _STANDARD_AMINO_ACIDS and not _is_terminal(run[0])
        return len(run) > 1 or is_fragment or (not has_polymer and is_protein(run[0]))

    runs = list(filter(is_chain, runs))
    chains = {residue.index: chain for chain, run in enumerate(runs) for residue in run}
    protein_chains = {chain for chain, run in enumerate(runs) if any(map(is_protein, run))}
    chain_indices = [chains.get(primary, -1) for primary in primary_residues]
    return chain_indices, {index for index, chain in enumerate(chain_indices) if chain in protein_chains}


def find_alpha_carbon(residue: Residue) -> int | None:
    """Return the index of the residue's C-alpha or backbone bead, or None. A calcium ion has none."""
    if residue.name.rstrip("2+") in ("CA", "CAL"):
        return None
    atoms = index_atoms_by_name(residue)
    return atoms.get("CA", atoms.get("BB"))


def find_trace_atoms(residue: Residue) -> list[int]:
    """Return the minimal set of atoms that traces a chain through `residue`; empty unless it is in a polymer."""
    if residue.is_water:
        return []
    if (alpha_carbon := find_alpha_carbon(residue)) is not None:
        return [alpha_carbon]
    atoms = index_atoms_by_name(residue)
    return [atoms[name] for name in _NUCLEIC_BACKBONE_ATOMS if name in atoms] if "O3'" in atoms else []


def is_heavy(atom: Atom) -> bool:
    """Test whether `atom` is neither a hydrogen nor a virtual site. A coarse-grained bead is heavy."""
    atomic_number = getattr(atom.element, "atomic_number", 0)
    if atomic_number == 0:
        return not atom.name.lstrip(digits).startswith(("H", "M", "EP", "LP"))
    # In formats without elements, the hydrogens HG and HE are parsed as mercury and helium.
    return atomic_number > 1 and not (atom.name.startswith("H") and atom.residue.is_protein)


def _generate_chain_ids(used_ids: set[str]) -> Iterator[str]:
    names = ("".join(letters) for size in count(1) for letters in product(ascii_uppercase, repeat=size))
    return (name for name in names if name not in used_ids)


def _get_chain_id(residue: Residue) -> str:
    return str((residue.chain.chain_id or "").strip() or (residue.segment_id or "").strip())


def _is_chain_start(previous: Residue | None, residue: Residue) -> bool:
    if previous is None or previous.chain is not residue.chain or residue.resSeq < previous.resSeq:
        return True
    return is_protein(previous) != is_protein(residue) or (_is_terminal(previous) and is_protein(previous))


def assign_chain_names(topology: Topology) -> list[str]:
    """Return the chain of each residue: the topology's chain or segment identifier, or else a generated letter.

    GRO and prmtop files have no chains. In them, a chain ends at a terminus or where residue numbers decrease.
    """
    unused_ids = _generate_chain_ids({_get_chain_id(residue) for residue in topology.residues})
    names: list[str] = []
    previous, generated_id = None, ""
    for residue, primary in zip(topology.residues, find_primary_residues(topology), strict=True):
        if primary != residue.index:
            names.append(names[primary])
            continue
        chain_id = _get_chain_id(residue)
        if not chain_id and (not generated_id or _is_chain_start(previous, residue)):
            generated_id = next(unused_ids)
        names.append(chain_id or generated_id)
        previous = residue
    return names


def make_unique_labels(chains: Iterable[str], names: Iterable[str]) -> list[str]:
    """Build ``chain:name`` labels. Duplicates, as from insertion codes, get a numbered chain.

    >>> make_unique_labels("AAB", ["GLY52", "GLY52", "GLY52"])
    ['A:GLY52', 'A.2:GLY52', 'B:GLY52']
    """
    counts: Counter[tuple[str, str]] = Counter()
    labels = []
    for chain, name in zip(chains, names, strict=True):
        counts[chain, name] += 1
        labels.append(f"{chain}:{name}" if counts[chain, name] == 1 else f"{chain}.{counts[chain, name]}:{name}")
    return labels


def label_residues(chains: Sequence[str], names: Sequence[str], primary_residues: Sequence[int]) -> list[str]:
    """Build a ``chain:name`` label for each residue, which is unique to its primary residue."""
    indices = sorted(set(primary_residues))
    labels = make_unique_labels((chains[i] for i in indices), (names[i] for i in indices))
    labels_by_index = dict(zip(indices, labels, strict=True))
    return [labels_by_index[primary] for primary in primary_residues]


def format_residue(residue: Residue) -> str:
    """Format the residue's name and number, with an underscore between them if the name ends in a digit."""
    return f"{residue.name}{'_' if residue.name[-1:].isdigit() else ''}{residue.resSeq}"
