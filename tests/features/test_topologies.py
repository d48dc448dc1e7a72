"""Topologies, selections, chains, gaps and site labels."""

import mdtraj
import numpy as np
import pytest

from distmarkov import features
from distmarkov.errors import DistmarkovError
from distmarkov.features import load_system


def relabel_trajectory(traj, residue_numbers=None):
    topology = traj.top.copy()
    for chain, original in zip(topology.chains, traj.top.chains, strict=True):
        chain.chain_id = original.chain_id
    for residue, residue_number in zip(topology.residues, residue_numbers or [], strict=False):
        residue.resSeq = residue_number
    return mdtraj.Trajectory(traj.xyz, topology)


@pytest.mark.parametrize(
    ("name", "selection", "n_atoms", "first", "last", "has_xyz"),
    [
        ("formats/bpti.pdb", "protein", 892, "A:ARG1", "A:ALA58", True),
        ("formats/frame0.h5", "protein", 22, "A:ACE1", "A:NME3", True),
        ("formats/alanine-dipeptide-explicit.prmtop", "protein", 22, "A:ACE1", "A:NME3", False),
        ("periodic/adk_oplsaa.gro", "protein", 3341, "A:MET1", "A:GLY214", True),
        ("periodic/tip125_tric_C36.psf", "all", 375, "SOLV:HOH1", "SOLV:HOH125", False),
        ("three-chains/WT.pcca2.r_00000.prot.pdb", "protein or resname 'ASH' 'NHE'", 6255, "A:GLU4", "C:NHE121", True),
    ],
)
@pytest.mark.slow
def test_loads_format_with_default_selection(data_directory, name, selection, n_atoms, first, last, has_xyz):
    system = load_system(data_directory / name)
    assert (system.selection, system.topology.n_atoms) == (selection, n_atoms)
    assert (system.labels[0], system.labels[-1], system.xyz is not None) == (first, last, has_xyz)
    np.testing.assert_array_equal(system.atoms, system.source.select(selection))
    assert all(text in repr(system) for text in (selection, f"{n_atoms:,} of", first))


def test_mmcif_topology_matches_pdb(featurize, bpti, tmp_path):
    bpti.save(str(tmp_path / "bpti.cif"))
    values, featurizer = featurize("positions", bpti, tmp_path / "bpti.cif")
    expected, from_pdb = featurize("positions", bpti)
    assert featurizer.sites == from_pdb.sites
    np.testing.assert_allclose(values, expected, atol=1e-4)


def test_selection_keywords_include_force_field_residues(three_chain_complex):
    top = three_chain_complex.top
    assert len(load_system(top, "protein").atoms) == top.n_atoms > len(top.select("protein"))
    np.testing.assert_array_equal(load_system(top, "backbone").atoms, top.select("name N CA C O"))
    np.testing.assert_array_equal(load_system(top, "sidechain").atoms, top.select("not name N CA C O H HA"))


def build_topology(*residues):
    topology = mdtraj.Topology()
    chain = topology.add_chain()
    for residue_number, (name, atoms) in enumerate(residues, 1):
        residue = topology.add_residue(name, chain, residue_number)
        for atom in atoms.split():
            topology.add_atom(atom, None, residue)
    return topology


def test_without_a_protein_the_default_is_all_but_water_and_ions():
    topology = build_topology(("HOH", "O H1 H2"), ("DG5", "P C1 1H2 MW"), ("CA", "CA"), ("XYZ", "BB"), ("NA+", "NA"))
    system = load_system(topology)
    assert system.labels == ["A:DG5_2", "A:XYZ4"]
    np.testing.assert_array_equal(system.atoms, topology.select(system.selection))
    xyz = np.random.default_rng(0).random((5, 3))
    columns = features.make_featurizer("positions", system, xyz).columns
    assert [column.split()[2] for column in columns[::3]] == ["P", "C1", "BB"]


@pytest.mark.parametrize(
    ("selection", "n_file_atoms", "expected"),
    [
        ("name CA", 14, [4, 7]),
        ("name CA", 6, [1, 4]),  # the protein
        ("name CA", 8, [1, 4]),  # with its ligand
        ("resname LIG", 11, [6, 7]),  # and the ions
        ("name CA", 2, [0, 1]),
    ],
)
def test_infers_atom_subset_from_file_atom_count(selection, n_file_atoms, expected):
    residues = ("HOH", "O H1 H2"), ("GLY", "N CA C"), ("GLY", "N CA C"), ("LIG", "C1 C2"), *[("CL", "CL")] * 3
    system = load_system(build_topology(*residues), selection, n_file_atoms=n_file_atoms)
    assert system.atoms.tolist() == expected
    assert ("the trajectories hold" in system.describe()) == (n_file_atoms != 14)


def test_atom_count_mismatch_reports_both_counts(data_directory):
    with pytest.raises(DistmarkovError, match="has 94 atoms, but the topology has 22"):
        load_system(data_directory / "formats/native.pdb", n_file_atoms=94)
    with pytest.raises(DistmarkovError, match="has 22 atoms"):  # the protein's count, but the selection includes water
        load_system(data_directory / "formats/alanine-dipeptide-explicit.prmtop", "resid 0 to 5", n_file_atoms=22)


@pytest.mark.parametrize("suffix", ["pdb", "gro", "psf", "prmtop", "h5", "tpr"])
def test_rejects_malformed_topology_file(tmp_path, suffix):
    path = tmp_path / f"malformed.{suffix}"
    path.write_text("not a topology\n")
    with pytest.raises(DistmarkovError, match=path.name):
        load_system(path)


def test_rejects_missing_topology_file(tmp_path):
    with pytest.raises(DistmarkovError, match="no topology file"):
        load_system(tmp_path / "absent.pdb")


def test_rejects_topology_of_wrong_type():
    with pytest.raises(DistmarkovError, match="no atoms"):
        load_system(7)


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        pytest.param("resname LIG", "matches none.*ARG, PRO", id="no_match"),
        pytest.param("name and and", "cannot be parsed", id="syntax_error"),
        pytest.param([1, 2], "expected a string", id="list"),
    ],
)
def test_rejects_invalid_selection(bpti, selection, message):
    with pytest.raises(DistmarkovError, match=message):
        load_system(bpti, selection)


def test_ignores_placeholder_coordinates(peptide):
    assert load_system(mdtraj.Trajectory(0 * peptide.xyz[:1], peptide.top)).xyz is None


def test_every_chain_has_torsions_and_unique_labels(featurize, three_chain_complex):
    values, featurizer = featurize(None, three_chain_complex)
    # Two open chains lose a phi and a psi each. The capped peptide has both for all of its 19 amino acids.
    assert values.shape[1] == 2 * (2 * 180 + 2 * 186 + 2 * 19)
    assert {"A:GLU4", "B:ARG4"} <= set(featurizer.sites)
    assert len(set(featurizer.sites)) == 181 + 187 + 19
    assert not featurizer.notes
    assert featurize(None, three_chain_complex, sites="chains")[1].sites == ["A"] * 720 + ["B"] * 744 + ["C"] * 76


@pytest.mark.parametrize("renumber", [False, True])
@pytest.mark.slow
def test_infers_chains_in_gro_file(featurize, three_chain_complex, tmp_path, renumber):
    relabel_trajectory(three_chain_complex[0], list(range(1, 390)) if renumber else None).save(
        str(tmp_path / "all.gro")
    )
    values, featurizer = featurize(None, three_chain_complex, tmp_path / "all.gro", sites="chains")
    expected, from_pdb = featurize(None, three_chain_complex, sites="chains")
    np.testing.assert_array_equal(values, expected)
    assert featurizer.sites == from_pdb.sites
    assert load_system(tmp_path / "all.gro", "resid 181").labels == ["B:ARG182" if renumber else "B:ARG4"]


@pytest.mark.parametrize("renumber", [False, True], ids=["gapped_numbering", "consecutive_numbering"])
@pytest.mark.parametrize("missing", [[20], [20, 21, 22, 23, 24]])
def test_no_torsion_spans_a_missing_loop(featurize, bpti, tmp_path, missing, renumber):
    gapped = bpti.atom_slice([atom.index for atom in bpti.top.atoms if atom.residue.resSeq not in missing])
    relabel_trajectory(gapped, list(range(1, 59)) if renumber else None).save(str(tmp_path / "cut.pdb"))
    values, featurizer = featurize(None, gapped, tmp_path / "cut.pdb")
    all_values, complete = featurize(None, bpti)
    removed = {"psi A:19", f"phi A:{missing[-1] + 1}", *(f"{angle} A:{n}" for n in missing for angle in ("phi", "psi"))}
    np.testing.assert_array_equal(values, all_values[:, [column[4:] not in removed for column in complete.columns]])
    assert "No peptide bond joins A:ILE19 and" in featurizer.notes[0]


def test_residue_numbering_does_not_affect_torsions(featurize, peptide):
    values, featurizer = featurize(None, relabel_trajectory(peptide, [41, 42, 100, 100, 100]))
    np.testing.assert_array_equal(values, featurize(None, peptide)[0])
    assert list(dict.fromkeys(featurizer.sites)) == ["X:TRP41", "X:LEU42", "X:ALA100", "X:LEU100", "X.2:LEU100"]


def test_cyclic_peptide_has_torsion_across_ring_closure(featurize):
    angles = np.arange(18) * 2 * np.pi / 18
    xyz = np.column_stack([0.37 * np.cos(angles), 0.37 * np.sin(angles), 0.03 * (-1) ** np.arange(18)])
    ring = mdtraj.Trajectory(xyz[None], build_topology(*[("GLY", "N CA C")] * 6))
    values, featurizer = featurize(features.backbone_torsions(angles="phi"), ring)
    expected = mdtraj.compute_dihedrals(ring, (np.arange(0, 18, 3)[:, None] + [-1, 0, 1, 2]) % 18)
    np.testing.assert_allclose(values[:, 1::2], np.sin(expected), atol=1e-5)
    assert featurizer.sites[0] == "A:GLY1"


def test_a_mutant_has_the_same_backbone_columns(featurize, peptide):
    mutant = relabel_trajectory(peptide)
    mutant.top.residue(1).name = "ILE"
    wild_type, mutated = featurize(None, peptide)[1], featurize(None, mutant)[1]
    assert wild_type.columns == mutated.columns
    assert wild_type.sites != mutated.sites


def test_feature_selection_indexes_the_full_topology(featurize, bpti):
    _, featurizer = featurize(features.backbone_torsions(selection="resid 30"), bpti, selection="resid 25 to 40")
    assert set(featurizer.sites) == {"A:GLN31"}
    with pytest.raises(DistmarkovError, match=r'selection="resid 25 to 40 or \(resid 3\)"'):
        featurize(features.distances(to="resid 3"), bpti, selection="resid 25 to 40")
