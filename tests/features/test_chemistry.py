"""Atom order, residue boundaries, the classification of molecules, and the columns of ligands."""

import mdtraj
import numpy as np
import pytest

import distmarkov as dm
from distmarkov import features
from distmarkov.errors import DistmarkovError
from tests.features.factories import RING, RING_ATOMS, build_trajectory, list_alanines


def append_ligand(protein, ligand_xyz, name="BEN"):
    ligand = build_trajectory([("L", name, 900, RING_ATOMS)])
    xyz = np.hstack([np.repeat(protein.xyz[:1], len(ligand_xyz), axis=0), ligand_xyz])
    return mdtraj.Trajectory(xyz, protein.top.join(ligand.top))


def swap_atoms(traj, first_selection, second_selection):
    first, second, xyz = traj.top.select(first_selection), traj.top.select(second_selection), traj.xyz.copy()
    xyz[:, first], xyz[:, second] = traj.xyz[:, second], traj.xyz[:, first]
    return mdtraj.Trajectory(xyz, traj.top, time=traj.time)


@pytest.mark.parametrize(("first", "second"), [("C", "O"), ("N", "CA"), ("CB", "CG"), ("CA", "H"), ("CG", "CD1")])
@pytest.mark.parametrize("has_structure", [True, False])
def test_rejects_two_swapped_atoms_and_names_a_bond(featurize, peptide, first, second, has_structure):
    swapped = swap_atoms(peptide[:2], f"resSeq 2 and name {first}", f"resSeq 2 and name {second}")
    with pytest.raises(DistmarkovError, match=r"bond from X:LEU2 \w+ to X:LEU2 \w+ is 0\.\d\d nm"):
        featurize(None, swapped, peptide[0] if has_structure else peptide.top)


def test_rejects_alpha_carbon_selection_in_another_atom_order(featurize, bpti):
    with pytest.raises(DistmarkovError, match=r"CA to .* CA is .* same order"):
        featurize(None, mdtraj.Trajectory(np.roll(bpti.xyz, 7, axis=1), bpti.top), bpti, "name CA")


def test_rejects_ligand_in_another_atom_order(featurize, bpti):
    traj = append_ligand(bpti, [RING + 5])
    swapped = swap_atoms(traj, "resname BEN and name C1", "resname BEN and name C3")
    with pytest.raises(DistmarkovError, match="bond from L:BEN900"):
        featurize(None, swapped, traj, "all")


def test_rejects_later_file_in_another_atom_order(peptide, tmp_path):
    peptide[:5].save(tmp_path / "first.xtc")
    swap_atoms(peptide[5:10], "name C", "name O").save(tmp_path / "second.xtc")
    with pytest.raises(DistmarkovError, match=r"second\.xtc.*same order"):
        dm.ingest([tmp_path / "first.xtc", tmp_path / "second.xtc"], tmp_path / "store", peptide[0])


@pytest.mark.parametrize("selection", ["all", "backbone", "name CA", "name CA CB", "sidechain"])
@pytest.mark.parametrize("noise", [0, 0.015])
def test_accepts_partial_and_imprecise_structures(featurize, bpti, selection, noise):
    subset = bpti.atom_slice(bpti.top.select(selection))
    xyz = subset.xyz + np.random.default_rng(0).normal(scale=noise, size=subset.xyz.shape)
    values, _ = featurize("distances", mdtraj.Trajectory(xyz, subset.top), subset)
    np.testing.assert_allclose(values, featurize("distances", subset)[0], atol=10 * noise)


def test_accepts_coarse_grained_beads_with_long_bonds(featurize):
    traj = build_trajectory([("A", name, n, "BB SC1") for n, name in enumerate(["LEU", "HIH", "LEU", "LYS"], 1)])
    traj.xyz *= 2.5
    for first in range(0, 8, 2):
        traj.top.add_bond(traj.top.atom(first), traj.top.atom(first + 1))
    values, _ = featurize(None, traj)
    np.testing.assert_allclose(values, mdtraj.compute_distances(traj, [[0, 6]]), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "atoms", "is_named"),
    [
        ("CAL", "CAL", False),
        ("CAL", "CA", False),
        ("UNK", "C1 C2", True),
        ("DHA", "C12 C13", True),
        ("DPP", "N C11 P", True),
        ("SAM", "N CA C OXT", True),
        ("GLU", "N CA C OXT", True),
    ],
)
def test_default_selection_excludes_and_names_other_molecules(featurize, name, atoms, is_named):
    traj = build_trajectory([*list_alanines(4), ("B", name, 1, atoms)])
    for selection in (None, "protein", "backbone"):
        assert features.load_system(traj, selection).atoms.tolist() == list(range(12))
    assert any(f"leaves out {name}" in note for note in featurize(None, traj)[1].notes) == is_named


def test_one_name_can_denote_an_amino_acid_and_a_ligand():
    traj = build_trajectory([*list_alanines(2), ("A", "UNK", 3, "N CA C"), ("B", "UNK", 1, "C1 C2")])
    assert features.load_system(traj, "protein").atoms.tolist() == list(range(9))


def test_selected_ligand_does_not_enter_the_superposition(featurize, bpti):
    traj = append_ligand(bpti, [RING + 4, RING - 4])
    values, _ = featurize("positions", traj, selection="all")
    np.testing.assert_allclose(values, traj.xyz[:, traj.top.select("not element H")].reshape(2, -1), atol=2e-4)


@pytest.mark.filterwarnings("ignore:WARNING. two consecutive residues")
def test_splits_residues_that_share_name_and_number(featurize, peptide, tmp_path):
    renumbered = peptide[0]
    for residue in renumbered.top.residues:
        residue.resSeq = 82
    renumbered.save(str(tmp_path / "kabat.gro"))
    np.testing.assert_array_equal(featurize(None, peptide, tmp_path / "kabat.gro")[0], featurize(None, peptide)[0])


def test_reads_psf_with_insertion_codes(tmp_path):
    numbers = ["82", "82A", "82B", "83"]
    atoms = [f"{i + 1} PROA {numbers[i // 3]} GLY {name} C 0.0 12.011 0" for i, name in enumerate(["N", "CA", "C"] * 4)]
    lines = ["PSF", "", "1 !NTITLE", "REMARKS", "", "12 !NATOM", *atoms, "", "1 !NBOND: bonds", "1 2", "", ""]
    (tmp_path / "top.psf").write_text("\n".join(lines))
    assert features.load_system(tmp_path / "top.psf").labels == [
        "PROA:GLY82",
        "PROA.2:GLY82",
        "PROA.3:GLY82",
        "PROA:GLY83",
    ]


@pytest.mark.parametrize("suffix", ["pdb", "gro"])
def test_hydrogens_listed_apart_belong_to_their_residue(featurize, wrap_atoms, peptide, tmp_path, suffix):
    atoms = sorted(peptide.top.atoms, key=lambda atom: atom.element.symbol == "H")
    residues = [
        (
            "X",
            residue.name,
            residue.resSeq,
            " ".join(a.name for a in residue.atoms if (a.element.symbol == "H") == is_hydrogen),
        )
        for is_hydrogen in (False, True)
        for residue in peptide.top.residues
    ]
    reordered = build_trajectory(residues, peptide.xyz[:5, [atom.index for atom in atoms]])
    reordered[0].save(str(path := tmp_path / f"apart.{suffix}"))
    specs = ["backbone_torsions", features.distances(scheme="closest"), features.contacts(min_separation=1)]
    actual, featurizer = featurize(specs, wrap_atoms(reordered, 2.5 * np.eye(3)), path)
    np.testing.assert_allclose(actual, featurize(specs, mdtraj.Trajectory(peptide.xyz[:5], peptide.top))[0], atol=1e-4)
    assert len(featurizer.recipe["site_atoms"]) == 5


def test_topology_with_noncontiguous_residue_keeps_its_atom_order(featurize):
    traj = build_trajectory(list_alanines(3))
    traj.top.add_atom("MW", mdtraj.element.virtual, traj.top.residue(0))
    extended = mdtraj.Trajectory(np.hstack([traj.xyz, traj.xyz[:, :1] + 0.05]), traj.top)
    _, featurizer = featurize(None, extended, extended)
    assert featurizer.recipe["site_atoms"] == {"A:ALA1": [[0, 3], [9, 10]], "A:ALA2": [[3, 6]], "A:ALA3": [[6, 9]]}


@pytest.mark.parametrize(
    "residues",
    [
        [("A", "ACE", 1, "C"), ("A", "ALA", 2, "N CA C"), ("A", "NME", 3, "N")],
        [("A", "ALA", 2, "CY N CA C NT")],
        [("A", "ALAD", 2, "CLP NL CA CRP NR")],
    ],
    ids=["amber", "charmm_patches", "charmm_dipeptide"],
)
def test_capped_residue_has_phi_and_psi(featurize, residues):
    traj = build_trajectory(residues)
    values, featurizer = featurize(None, traj)
    expected = mdtraj.compute_dihedrals(traj, [[0, 1, 2, 3], [1, 2, 3, 4]])
    assert featurizer.columns[::2] == ["cos phi A:2", "cos psi A:2"]
    np.testing.assert_allclose(values[:, ::2] + 1j * values[:, 1::2], np.exp(1j * expected), atol=1e-5)


@pytest.mark.parametrize(
    "spec", [None, "distances", "contacts", features.distances(max_columns=200), features.contacts(max_columns=200)]
)
def test_every_residue_is_measured_to_a_selected_ligand(featurize, bpti, spec):
    tip = bpti.xyz[0, bpti.top.select("name CA")[14]]
    values, featurizer = featurize(spec, append_ligand(bpti, [RING + 9, RING + tip]), selection="all")
    ligand_columns = np.array(["BEN" in site for site in featurizer.sites])
    assert ligand_columns.sum() == 58
    assert np.ptp(values[:, ligand_columns], axis=0).max() >= 1
    assert len(featurizer.columns) <= getattr(spec, "max_columns", 3000)


def test_subsampled_contacts_include_an_unbound_chain(featurize, bpti, peptide):
    traj = mdtraj.Trajectory(np.hstack([bpti.xyz, peptide.xyz[:1] + 20]), bpti.top.join(peptide.top))
    for chain, name in zip(traj.top.chains, "AB", strict=True):
        chain.chain_id = name
    _, featurizer = featurize(features.contacts(max_columns=600), traj, sites="chains")
    assert featurizer.sites.count("A -- B") == 58 * 5


def test_note_names_selected_ligand_that_explicit_features_omit(featurize, bpti):
    _, featurizer = featurize("backbone_torsions", append_ligand(bpti, [RING + 9]), selection="all")
    assert any("No column measures BEN" in note for note in featurizer.notes)


def test_default_selection_of_trypsin_names_benzamidine(data_directory):
    system = features.load_system(data_directory / "trypsin/trypsin_benzamidine.pdb")
    assert any("leaves out BEN." in note for note in features.make_featurizer(None, system).notes)
