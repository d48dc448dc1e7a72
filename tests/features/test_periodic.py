"""Molecules broken across a periodic box give the features of whole molecules, which are left unchanged."""

import mdtraj
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import distmarkov as dm
from distmarkov import features
from distmarkov.features.molecules import BrokenMoleculeError, find_molecules
from distmarkov.sources.retrieve import read_structures
from tests.features.factories import DODECAHEDRON, OCTAHEDRON
from tests.strategies import seeds

FEATURE_NAMES = ["backbone_torsions", "sidechain_torsions", "distances", "positions"]


def make_trajectory(xyz, topology, box):
    traj = mdtraj.Trajectory(xyz, topology)
    if box is not None:
        traj.unitcell_vectors = np.tile(box, (len(traj), 1, 1))
    return traj


def rotate_frames(traj, box, seed):
    """Rotate each frame but not its box, as a fit does."""
    rotations = Rotation.from_quat(np.random.default_rng(seed).normal(size=(len(traj), 4))).as_matrix()
    return make_trajectory(traj.xyz @ rotations, traj.topology, box)


# The two files were rounded to 0.001 nm separately.
@pytest.mark.parametrize(
    ("feature", "tolerance"),
    [("backbone_torsions", 0.006), ("sidechain_torsions", 0.006), ("distances", 0.001), ("positions", 0.001)],
)
@pytest.mark.slow
def test_broken_lysozyme_matches_whole_lysozyme(featurize, data_directory, lysozyme, feature, tolerance):
    pdb = data_directory / "periodic/1am7_protein.pdb"
    broken = mdtraj.load(data_directory / "periodic/1am7_uncorrected.xtc", top=pdb)
    assert np.ptp(broken.xyz, axis=1).max(axis=1).min() > 5.9
    actual, expected = featurize(feature, broken, pdb)[0], featurize(feature, lysozyme, pdb)[0]
    np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("variant", ["corrected", "uncorrected"])
@pytest.mark.parametrize("selection", ["resSeq 48 to 62 or resSeq 151 to 165", "name CA and resSeq 58 158", "name CB"])
@pytest.mark.slow
def test_disconnected_selection_preserves_distances(data_directory, lysozyme, tmp_path, variant, selection):
    def compute_distances(xyz):
        return np.linalg.norm(xyz - xyz[:, :1], axis=2)

    source, pdb = data_directory / f"periodic/1am7_{variant}.xtc", data_directory / "periodic/1am7_protein.pdb"
    expected = compute_distances(lysozyme.xyz[:, lysozyme.topology.select(selection)])
    feature = features.Custom(lambda structures: compute_distances(structures.xyz))
    ens = dm.ingest(source, tmp_path / "spans", pdb, feature, selection=selection, dt="1 ps")
    dm.ingest(source, tmp_path / "atoms", pdb, "coordinates", selection=selection, dt="1 ps")
    reingested = dm.ingest(tmp_path / "atoms", tmp_path / "again", features=feature)
    exported = read_structures(dm.open_ensemble(tmp_path / "spans"), [(0, frame) for frame in range(len(expected))])
    for actual in (ens[0], reingested[0], compute_distances(exported.xyz)):
        np.testing.assert_allclose(actual, expected, atol=0.002)


def test_rejects_disconnected_selection_fitted_while_broken(data_directory, tmp_path):
    pdb = data_directory / "periodic/1am7_protein.pdb"
    broken = mdtraj.load(data_directory / "periodic/1am7_uncorrected.xtc", top=pdb)
    rotate_frames(broken, broken.unitcell_vectors[0], 0).save(tmp_path / "fit.xtc")
    with pytest.raises(dm.DistmarkovError, match="make it whole before fitting"):
        dm.ingest(tmp_path / "fit.xtc", tmp_path / "store", pdb, "distances", selection="resSeq 58 158", dt="1 ps")


def test_torsions_of_broken_lysozyme_match_mdtraj_minimum_images(featurize, data_directory):
    broken = mdtraj.load(
        data_directory / "periodic/1am7_uncorrected.xtc", top=data_directory / "periodic/1am7_protein.pdb"
    )
    values, _ = featurize(features.backbone_torsions(angles="phi"), broken)
    np.testing.assert_allclose(values[:, 1::2], np.sin(mdtraj.compute_phi(broken, periodic=True)[1]), atol=2e-5)


@pytest.mark.slow
def test_unwraps_solvated_triclinic_protein_with_broken_topology_file(featurize, data_directory):
    gro = data_directory / "periodic/adk_oplsaa.gro"
    system = features.load_system(gro)
    broken = mdtraj.load(data_directory / "periodic/adk_oplsaa.xtc", top=system.source, atom_indices=system.atoms)
    whole = broken.make_molecules_whole()
    assert np.abs(whole.xyz - broken.xyz).max() > 5
    featurizer = features.make_featurizer(FEATURE_NAMES, system)
    assert len(featurizer.columns) > 4 * 213
    np.testing.assert_allclose(featurizer(broken.xyz, broken.unitcell_vectors), featurizer(whole.xyz, None), atol=1e-4)
    alpha_carbons = whole.xyz[:, whole.top.select("name CA")]
    np.testing.assert_allclose(
        featurizer(broken.xyz, broken.unitcell_vectors)[:, featurizer.columns.index("ca distance A:1 to A:214")],
        np.linalg.norm(alpha_carbons[:, 0] - alpha_carbons[:, -1], axis=1),
        atol=1e-5,
    )


@given(seeds, st.sampled_from([np.eye(3), DODECAHEDRON, OCTAHEDRON]), st.floats(1.6, 5), st.booleans())
@pytest.mark.slow
def test_peptide_features_are_invariant_to_wrapping(featurize, wrap_atoms, peptide, seed, shape, size, torsions_only):
    # In the smaller boxes the peptide is longer than half the box, where nearest images give wrong distances.
    names, whole = (
        FEATURE_NAMES[:2] if torsions_only else FEATURE_NAMES,
        make_trajectory(peptide.xyz[:20], peptide.topology, None),
    )
    broken = wrap_atoms(whole, size * shape, np.random.default_rng(seed).uniform(-9, 9, (20, 1, 3)))
    np.testing.assert_allclose(featurize(names, broken, whole[0])[0], featurize(names, whole)[0], atol=5e-5)


@pytest.mark.parametrize("box", [np.diag([7.12, 8.34, 11.9]), 13 * DODECAHEDRON, 12 * OCTAHEDRON])
@pytest.mark.slow
def test_the_chains_of_a_complex_are_brought_together(featurize, wrap_atoms, three_chain_complex, box):
    whole = make_trajectory(np.tile(three_chain_complex.xyz, (4, 1, 1)), three_chain_complex.topology, None)
    broken = wrap_atoms(whole, box, np.random.default_rng(0).uniform(0, 12, (12, 1, 3)))
    # With a topology alone, the reference structure is broken too.
    actual, _ = featurize("distances", broken, whole.topology)
    np.testing.assert_allclose(actual, featurize("distances", whole)[0], atol=1e-5)


def test_chain_in_contact_with_periodic_image_is_restored_to_reference_position(featurize, wrap_atoms, bpti):
    protein = bpti.xyz[0] - bpti.xyz[0].mean(axis=0)
    length = np.ptp(protein[:, 0])
    dimer = make_trajectory(
        [np.vstack([protein, protein + np.array([length, 0, 0])])] * 20, bpti.top.join(bpti.top), None
    )
    broken = wrap_atoms(dimer, np.diag([2 * length, 8, 8]), np.random.default_rng(0).uniform(0, 8, (20, 1, 3)))
    np.testing.assert_allclose(featurize("distances", broken, dimer[0])[0], featurize("distances", dimer)[0], atol=1e-5)


def test_unwraps_alpha_carbon_trace_with_missing_loop(featurize, wrap_atoms, lysozyme):
    trace = lysozyme.atom_slice(lysozyme.top.select("name CA and not resid 50 to 60"))
    broken = wrap_atoms(trace, 6.5 * np.eye(3), np.random.default_rng(0).uniform(0, 6, (len(trace), 1, 3)))
    np.testing.assert_allclose(featurize(None, broken)[0], featurize(None, trace)[0], atol=1e-5)


@pytest.mark.parametrize("box", [np.diag([7.12, 8.34, 11.9]), np.eye(3), 0.1 * np.eye(3), 3 * OCTAHEDRON])
@pytest.mark.slow
def test_fitted_complex_is_unaffected_by_stale_or_placeholder_box(featurize, three_chain_complex, box):
    whole = make_trajectory(np.tile(three_chain_complex.xyz, (4, 1, 1)), three_chain_complex.topology, None)
    fitted = rotate_frames(whole, box, 0)
    np.testing.assert_allclose(
        featurize(FEATURE_NAMES, fitted, whole[0])[0], featurize(FEATURE_NAMES, whole)[0], atol=1e-4
    )
    np.testing.assert_allclose(
        featurize(FEATURE_NAMES[:3], fitted)[0], featurize(FEATURE_NAMES[:3], whole)[0], atol=1e-4
    )


def test_five_formats_agree_despite_placeholder_boxes(featurize, data_directory):
    pdb, names = data_directory / "formats/native.pdb", ["distances", "positions"]
    expected, _ = featurize(names, mdtraj.load(data_directory / "formats/frame0.xtc", top=pdb), pdb)
    for suffix in ("dcd", "trr", "nc", "h5"):
        traj = mdtraj.load(data_directory / f"formats/frame0.{suffix}", **({} if suffix == "h5" else {"top": pdb}))
        np.testing.assert_allclose(featurize(names, traj, pdb)[0], expected, atol=0.002)


@pytest.fixture(scope="module")
def make_ligand_complex(bpti):
    """Return a function that builds BPTI with a three-atom ligand at `offsets` from its centre."""
    topology = bpti.top.copy()
    residue = topology.add_residue("LIG", topology.add_chain("L"), 1)
    for _ in range(3):
        topology.add_atom("C", mdtraj.element.carbon, residue)
    protein = bpti.xyz[0] - bpti.xyz[0].mean(axis=0)
    ligand = np.array([[0, 0, 0], [0.15, 0, 0], [0.2, 0.14, 0]])
    return lambda offsets, box=None: make_trajectory(
        [np.vstack([protein, ligand + offset]) for offset in offsets], topology, box
    )


def find_surface_point(bpti, direction, gap):
    protein = bpti.xyz[0] - bpti.xyz[0].mean(axis=0)
    return protein[np.argmax(protein @ direction)] + gap * np.asarray(direction)


@pytest.mark.parametrize("start", [0.3, 1.5], ids=["initially_bound", "initially_unbound"])
def test_diffusing_ligand_is_measured_at_its_minimum_image(featurize, wrap_atoms, bpti, make_ligand_complex, start):
    rng, box = np.random.default_rng(1), 8 * np.eye(3)
    whole = make_ligand_complex([find_surface_point(bpti, [1, 0, 0], start), *rng.uniform(-3, 3, (60, 3))], box)
    broken = wrap_atoms(whole, box, rng.uniform(0, 8, (61, 1, 3)))
    feature = features.distances(groups={"protein": "protein", "ligand": "resname LIG"})
    pairs = whole.top.select_pairs("protein and not element H", "resname LIG")
    expected = mdtraj.compute_distances(broken, pairs, periodic=True).min(axis=1)
    np.testing.assert_allclose(featurize(feature, broken, selection="all")[0][:, 0], expected, atol=1e-5)


def test_ligand_at_another_site_of_fitted_protein_is_not_shifted(featurize, bpti, make_ligand_complex):
    whole = make_ligand_complex(
        [find_surface_point(bpti, direction, 0.3) for direction in np.vstack([np.eye(3), -np.eye(3)] * 4)]
    )
    feature = features.distances(to="resname LIG")
    actual, _ = featurize(feature, rotate_frames(whole, np.diag([3.2, 3.6, 4.4]), 2), whole[0], "all")
    np.testing.assert_allclose(actual, featurize(feature, whole, selection="all")[0], atol=1e-5)


def test_repeated_atom_names_give_distinct_columns(featurize, bpti, make_ligand_complex):
    feature = features.positions(selection="resname LIG", fit="name CA")
    _, featurizer = featurize(feature, make_ligand_complex([find_surface_point(bpti, [1, 0, 0], 0.3)]), selection="all")
    assert [column.split()[2] for column in featurizer.columns[::3]] == ["C", "C.2", "C.3"]


def test_every_water_of_a_box_is_made_whole(data_directory, wrap_atoms):
    top = data_directory / "formats/alanine-dipeptide-explicit.prmtop"
    whole = mdtraj.load(data_directory / "formats/alanine-dipeptide-explicit.dcd", top=top)[:2]
    broken = wrap_atoms(whole, whole.unitcell_vectors[0])
    molecules = find_molecules(whole.top, broken.xyz[0], broken.unitcell_vectors[0])
    assert len(molecules.offsets) - 1 == 750
    unwrapped = mdtraj.Trajectory(molecules.make_whole(broken.xyz, broken.unitcell_vectors), whole.top)
    bonds = [(a.index, b.index) for a, b in whole.top.bonds]
    assert mdtraj.compute_distances(broken, bonds, periodic=False).max() > 2
    assert mdtraj.compute_distances(unwrapped, bonds, periodic=False).max() < 0.17


@pytest.mark.parametrize("feature", ["backbone_torsions", "positions"])
def test_rejects_molecule_that_its_box_cannot_unwrap(featurize, wrap_atoms, peptide, feature):
    xyz = peptide.xyz[:4].copy()
    xyz[2] = wrap_atoms(peptide[2], 4 * np.eye(3), -xyz[2].mean(axis=0)).xyz
    for box in (None, 7 * np.eye(3)):
        with pytest.raises(BrokenMoleculeError, match="make it whole before fitting") as error_info:
            featurize(feature, make_trajectory(xyz, peptide.topology, box))
        assert error_info.value.frame == 2


def test_first_frame_replaces_broken_topology_structure(featurize, wrap_atoms, peptide):
    broken = make_trajectory(
        wrap_atoms(peptide[0], 3 * np.eye(3), -peptide.xyz[0].mean(axis=0)).xyz, peptide.topology, None
    )
    np.testing.assert_array_equal(featurize(FEATURE_NAMES, peptide, broken)[0], featurize(FEATURE_NAMES, peptide)[0])
