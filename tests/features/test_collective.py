"""RMSD, native contacts, centres of mass, the radius of gyration and surface areas, against mdtraj."""

import pickle

import mdtraj
import numpy as np
import pytest
from numpy.testing import assert_allclose

from distmarkov import features
from distmarkov.errors import DistmarkovError
from distmarkov.features.molecules import BrokenMoleculeError

TRICLINIC_BOX = np.array([[9.0, 0, 0], [0, 9.0, 0], [4.5, 4.5, 6.4]])
HALVES = {"first": "resid < 60", "second": "resid >= 60"}


@pytest.fixture(scope="module")
def protein(lysozyme):
    return lysozyme[::4]


def save_structure(frame, path):
    """Write a PDB file, and return it as read, with its rounding."""
    frame.save(path)
    return mdtraj.load(path)


def compute_native_fraction(traj, pairs, cutoff=0.45, tolerance=1.8):
    native = mdtraj.compute_distances(traj[0], pairs, periodic=False)[0]
    distances = mdtraj.compute_distances(traj, pairs[native < cutoff], periodic=False).astype(float)
    return np.mean(1 / (1 + np.exp(50 * (distances - tolerance * native[native < cutoff]))), axis=1)


@pytest.mark.parametrize("selection", [None, "name CA", "resid 3 to 9 or resid 90 to 99"])
def test_rmsd_to_each_reference_file_matches_mdtraj(featurize, protein, tmp_path, selection):
    paths = [tmp_path / "first.pdb", tmp_path / "last.pdb"]
    references = [save_structure(frame, path) for frame, path in zip((protein[0], protein[-1]), paths, strict=True)]
    actual, _ = featurize(features.rmsd(reference=paths, selection=selection), protein)
    atoms = protein.top.select(selection or "not element H")
    expected = np.column_stack([mdtraj.rmsd(protein[:], item, atom_indices=atoms) for item in references])
    assert_allclose(actual**2, expected**2, atol=2e-5)  # mdtraj's float32 error is in the square


def test_rmsd_after_a_fit_on_other_atoms_matches_mdtraj(featurize, protein):
    actual, _ = featurize(features.rmsd(selection="resid 100 to 110", fit="name CA"), protein)
    atoms, fitted = protein.top.select("resid 100 to 110"), protein[:]
    fitted.superpose(protein[0], atom_indices=protein.top.select("name CA"))
    expected = np.sqrt(((fitted.xyz[:, atoms] - protein.xyz[0, atoms]) ** 2).sum(axis=2).mean(axis=1))
    assert_allclose(actual[:, 0], expected, atol=2e-4)


def test_reference_with_other_numbers_and_fewer_residues_is_matched_by_sequence(featurize, protein, tmp_path):
    atoms = protein.top.select("resid >= 5 and name CA")
    reference = protein[1].atom_slice(atoms)
    for residue in reference.top.residues:
        residue.resSeq += 3
    reference = save_structure(reference, tmp_path / "shifted.pdb")
    actual, featurizer = featurize(features.rmsd(reference=tmp_path / "shifted.pdb", selection="name CA"), protein)
    assert_allclose(actual[:, 0] ** 2, mdtraj.rmsd(protein.atom_slice(atoms), reference) ** 2, atol=2e-5)
    assert any("lacks 5 of" in note for note in featurizer.notes)
    with pytest.raises(DistmarkovError, match="expected the same molecule"):
        featurize(features.rmsd(reference=tmp_path / "shifted.pdb"), protein)


@pytest.mark.parametrize(
    ("selection", "cutoff", "tolerance"), [("not element H", 0.45, 1.8), ("name CA", 0.8, 1.2)], ids=["heavy", "CA"]
)
def test_native_contacts_match_mdtraj_distances(featurize, protein, selection, cutoff, tolerance):
    traj = protein[:]
    traj.xyz = (traj.xyz * np.linspace(1, 1.6, len(traj))[:, None, None]).round(4)  # expansion breaks contacts
    residues = np.array([atom.residue.index for atom in traj.top.atoms])
    atoms = traj.top.select(selection)
    pairs = atoms[np.column_stack(np.triu_indices(len(atoms), 1))]
    pairs = pairs[residues[pairs[:, 1]] - residues[pairs[:, 0]] > 3]
    traj.unitcell_vectors = None
    actual, _ = featurize(features.native_contacts(selection=selection), traj)
    assert_allclose(actual[:, 0], compute_native_fraction(traj, pairs, cutoff, tolerance), atol=1e-5)
    assert actual[-1, 0] < actual[0, 0] - 0.005


def test_native_contacts_to_a_partner_count_only_the_interface(featurize, protein):
    first, second = (protein.top.select(f"not element H and {selection}") for selection in HALVES.values())
    pairs = np.dstack(np.meshgrid(first, second)).reshape(-1, 2)
    actual, _ = featurize(features.native_contacts(to=HALVES["second"], cutoff=0.44995, tolerance=1.1), protein)
    assert_allclose(actual[:, 0], compute_native_fraction(protein, pairs, 0.44995, 1.1), atol=1e-3)


def test_center_of_mass_distances_match_mdtraj(featurize, protein, peptide):
    actual, featurizer = featurize(features.center_of_mass_distances(groups=HALVES), protein)
    first, second = (mdtraj.compute_center_of_mass(protein, selection) for selection in HALVES.values())
    assert_allclose(actual[:, 0], np.linalg.norm(first - second, axis=1), atol=1e-5)
    assert featurizer.sites == ["first -- second"]
    actual, _ = featurize("center_of_mass_distances", peptide)
    centers = [mdtraj.compute_center_of_mass(peptide, f"resid {index}") for index in range(5)]
    expected = [np.linalg.norm(centers[a] - centers[b], axis=1) for a, b in ((0, 3), (0, 4), (1, 4))]
    assert_allclose(actual, np.transpose(expected), atol=1e-5)


def test_unbound_ligand_has_minimum_image_distances_and_no_effect_on_protein_variables(featurize, peptide):
    rng, host, topology = np.random.default_rng(0), peptide[np.zeros(60, int)], peptide.top.copy()
    residue = topology.add_residue("LIG", topology.add_chain())
    for name in ("C1", "C2"):
        topology.add_atom(name, mdtraj.element.carbon, residue)
    ligand = (rng.random((len(host), 1, 3)) @ TRICLINIC_BOX) + np.array([[0, 0, 0], [0.15, 0, 0]])
    traj = mdtraj.Trajectory(np.hstack([host.xyz, ligand]), topology)
    traj.unitcell_vectors = np.tile(TRICLINIC_BOX, (len(traj), 1, 1))
    actual, _ = featurize(features.center_of_mass_distances(to="resname LIG"), traj, selection="all")
    centers = np.stack([mdtraj.compute_center_of_mass(traj, f"resid {index}") for index in range(6)], axis=1)
    shifts = (np.indices((7, 7, 7)).reshape(3, -1).T - 3) @ TRICLINIC_BOX
    expected = np.linalg.norm((centers[:, :5] - centers[:, 5:])[:, :, None] + shifts, axis=3).min(axis=2)
    assert_allclose(actual, expected, atol=1e-4)
    names = ["rmsd", "radius_of_gyration"]
    assert_allclose(featurize(names, traj, selection="all")[0], featurize(names, host)[0], atol=1e-4)


def test_radius_of_gyration_matches_mdtraj(featurize, protein):
    actual, _ = featurize(features.radius_of_gyration(mass_weighted=False), protein)
    assert_allclose(actual[:, 0], mdtraj.compute_rg(protein), atol=1e-5)
    # compute_rg(masses=...) measures from the geometric centre, so the inertia tensor is the weighted reference.
    actual, _ = featurize(features.radius_of_gyration(selection="resid < 60"), protein)
    part = protein.atom_slice(protein.top.select("resid < 60"))
    mass = sum(atom.element.mass for atom in part.top.atoms)
    expected = np.sqrt(np.trace(mdtraj.compute_inertia_tensor(part), axis1=1, axis2=2) / (2 * mass))
    assert_allclose(actual[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"probe_radius": 0.2, "n_sphere_points": 100}])
def test_sasa_matches_mdtraj(featurize, protein, options):
    actual, featurizer = featurize(features.sasa(**options), protein[-1])
    expected = mdtraj.shrake_rupley(protein[-1], mode="residue", **options)
    point_area = 4 * np.pi * 0.38**2 / options.get("n_sphere_points", 960)
    assert_allclose(actual, expected, atol=2 * point_area)  # rounding can move a point across a sphere
    assert np.median(np.abs(actual - expected)) < 1e-5
    assert featurizer.sites == features.load_system(protein[0]).labels


def test_sasa_of_a_selection_is_occluded_by_the_other_atoms(featurize, peptide):
    selection = "resid 1 2 and sidechain"
    actual, _ = featurize(features.sasa(selection=selection), peptide[:3])
    atoms = peptide.top.select(selection)
    expected = [mdtraj.shrake_rupley(frame, mode="residue", atom_indices=atoms)[0, 1:3] for frame in peptide[:3]]
    assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize(
    "feature",
    [
        "rmsd",
        features.rmsd(selection="name CA"),
        features.rmsd(selection="resid 3 to 9 or resid 90 to 99"),
        features.native_contacts(cutoff=0.44995, tolerance=1.1),
        features.center_of_mass_distances(groups=HALVES),
        "radius_of_gyration",
        features.sasa(n_sphere_points=200),
    ],
    ids=str,
)
def test_broken_molecule_gives_the_values_of_the_whole_one(featurize, wrap_atoms, protein, feature):
    broken = wrap_atoms(protein, TRICLINIC_BOX, -protein.xyz[0].mean(axis=0).round(3))
    assert np.ptp(broken.xyz[0, :, 0]) > 8
    actual, featurizer = featurize(feature, broken)
    assert_allclose(actual, featurize(feature, protein)[0], atol=0.01 if "sasa" in featurizer.columns[0] else 1e-4)
    assert_allclose(pickle.loads(pickle.dumps(featurizer))(broken.xyz, broken.unitcell_vectors), actual)


def test_frame_that_stays_broken_is_reported_by_its_index_in_the_block(featurize, protein):
    xyz, featurizer = np.tile(protein.xyz[0], (120, 1, 1)), featurize("rmsd", protein[0])[1]
    xyz[110, 1000:] += 3
    with pytest.raises(BrokenMoleculeError) as error:
        featurizer(xyz)
    assert error.value.frame == 110


@pytest.mark.parametrize("name", ["rmsd", "native_contacts", "positions"])
def test_recipe_covers_the_reference_file_and_a_missing_one_is_named(featurize, protein, tmp_path, name):
    feature, featurizers = {"name": name, "reference": str(tmp_path / "native.pdb")}, []
    with pytest.raises(DistmarkovError, match=r"reference='.*native.pdb' is not an existing local file"):
        featurize(feature, protein[0])
    for index in (0, 1):
        protein[index].save(tmp_path / "native.pdb")
        featurizers.append(featurize(feature, protein[0])[1])
    assert featurizers[0].recipe != featurizers[1].recipe
    assert featurizers[0].columns != featurizers[1].columns


def test_variable_of_several_sites_is_excluded_from_the_partition(featurize, protein):
    selected = ["rmsd", features.radius_of_gyration(selection=HALVES["first"]), "backbone_torsions"]
    sites = featurize(selected, protein[0], sites=HALVES)[1].sites
    assert sites[:2] == ["first -- second", "first"]
    assert features.separable_sites(sites) == ["first", "second"]


def test_masses_are_right_if_names_were_read_as_other_elements(featurize, peptide):
    mislabeled = mdtraj.Trajectory(peptide.xyz, peptide.top.copy())
    for atom in mislabeled.top.atoms:
        if atom.name in ("CA", "HG"):
            atom.element = mdtraj.element.get_by_symbol(atom.name)
    assert_allclose(featurize("radius_of_gyration", mislabeled)[0], featurize("radius_of_gyration", peptide)[0])


def test_beads_have_equal_masses_and_no_surface(featurize, protein):
    beads = protein.atom_slice(protein.top.select("name CA CB"))
    for atom in beads.top.atoms:
        atom.name, atom.element = ("BB", mdtraj.element.boron) if atom.name == "CA" else ("SC1", mdtraj.element.sulfur)
    assert_allclose(featurize("radius_of_gyration", beads)[0][:, 0], mdtraj.compute_rg(beads), atol=1e-5)
    with pytest.raises(DistmarkovError, match="expected an atomistic model"):
        featurize("sasa", beads)


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ({"name": "rmsd", "reference": []}, "expected a path or a list"),
        ({"name": "rmsd", "selection": "index 0 1"}, "2 atoms to superpose"),
        ({"name": "native_contacts", "cutoff": 4.5}, "cutoff=4.5 must be above 0 and at most 3"),
        ({"name": "native_contacts", "min_separation": 9}, "no native contact"),
        ({"name": "center_of_mass_distances", "scheme": "ca"}, "does not apply"),
        ({"name": "radius_of_gyration", "mass_weighted": "yes"}, "expected true or false"),
        ({"name": "sasa", "probe_radius": 1.4}, "probe_radius=1.4 must be"),
    ],
)
def test_rejects_invalid_option(featurize, peptide, feature, message):
    with pytest.raises(DistmarkovError, match=message):
        featurize(feature, peptide[0])
