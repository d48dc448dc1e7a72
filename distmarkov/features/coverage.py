"""The default features of a system, and notes on the molecules that no column measures."""

from collections.abc import Sequence

from distmarkov.errors import format_items
from distmarkov.features.pairs import Distances
from distmarkov.features.sites import get_site_members
from distmarkov.features.system import format_resname_selection
from distmarkov.features.table import Feature, FeatureTable, ReferenceSystem
from distmarkov.features.torsions import BackboneTorsions, NucleicTorsions, find_torsions


def choose_default_features(reference: ReferenceSystem) -> tuple[list[Feature], list[str]]:
    """Return the torsions of each type of polymer and the distances to each type of ligand, and notes."""
    system = reference.system
    features: list[Feature] = [f for f in (BackboneTorsions(), NucleicTorsions()) if any(find_torsions(f, reference))]
    if not features:
        return [Distances()], ["The selection has no protein backbone, so the features are distances between residues."]
    residues = list(system.topology.residues)
    other_names = {residue.name for residue in residues if system.chain_indices[residue.index] < 0}
    other_names -= {residue.name for residue in residues if system.chain_indices[residue.index] >= 0}
    if len(other_names) == len({residue.name for residue in residues}):
        return features, []
    ligand_names = sorted(other_names & {residues[index].name for index in system.find_ligand_residues()})
    # Copies of a ligand are interchangeable, so each residue is measured to the closest copy.
    features += [
        Distances(selection=f"not {format_resname_selection(other_names)}", to=format_resname_selection({name}))
        for name in ligand_names
    ]
    note = f"The features include the distance of each residue to {format_items(ligand_names)}."
    return features, [note] if ligand_names else []


def describe_unmeasured_molecules(reference: ReferenceSystem, tables: Sequence[FeatureTable]) -> list[str]:
    """Return notes that name the molecules outside the default selection, and the selected ones in no column."""
    system, notes = reference.system, []
    if names := system.omitted_residue_names:
        notes.append(
            f"The default selection leaves out {format_items(names)}. To analyse a ligand, pass "
            f'selection="{system.selection} or resname {names[0]}" (--selection).'
        )
    sites = {member for table in tables for site in set(table.sites) for member in get_site_members(site)}
    extra_sites = {site: atoms for table in tables for site, atoms in table.extra_sites.items()}
    if not sites <= {*reference.sites, *extra_sites}:
        return notes  # the atoms of a custom column are unknown
    atoms = {atom for atom, site in enumerate(reference.sites) if site in sites}
    atoms.update(atom for indices in extra_sites.values() for atom in indices.tolist())
    molecules = [
        f"chain {system.chains[index]}" if chain >= 0 else system.topology.residue(index).name
        for index, chain in enumerate(system.chain_indices)
    ]
    measured = {molecules[system.topology.atom(atom).residue.index] for atom in atoms}
    if names := [name for name in dict.fromkeys(molecules) if name not in measured]:
        notes.append(
            f"No column measures {format_items(names)}, although selected. "
            "Add a feature for it, such as distances with to='resname LIG' for a ligand."
        )
    return notes
