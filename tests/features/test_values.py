"""Features of whole molecules, compared with mdtraj and its stored reference values."""

import json
import pickle

import mdtraj
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from distmarkov import features
from distmarkov.features.superposition import superpose_frames
from tests.strategies import seeds


def compute_mdtraj_torsions(traj, angles):
    """Return the cosine and sine of each torsion, ordered by residue and then by angle."""
    torsions = {}
    for rank, angle in enumerate(angles):
        quartets, values = getattr(mdtraj, f"compute_{angle}")(traj, periodic=False)
        for quartet, column in zip(quartets, values.T, strict=True):
            torsions[traj.top.atom(quartet[1]).residue.index, rank] = column
    return np.column_stack([function(torsions[key]) for key in sorted(torsions) for function in (np.cos, np.sin)])


@pytest.mark.parametrize(
    ("feature", "angles"),
    [
        (None, ["phi", "psi"]),
        (features.backbone_torsions(angles="omega"), ["omega"]),
        ("sidechain_torsions", ["chi1", "chi2", "chi3", "chi4"]),
        (features.sidechain_torsions(angles=["chi5"]), ["chi5"]),
    ],
)
def test_torsions_match_mdtraj(featurize, lysozyme, feature, angles):
    values, _ = featurize(feature, lysozyme)
    assert values.dtype == np.float32
    np.testing.assert_allclose(values, compute_mdtraj_torsions(lysozyme, angles), atol=2e-5)


def test_torsion_columns_and_sites_are_named_by_residue(featurize, peptide):
    values, featurizer = featurize("backbone_torsions", peptide)
    assert featurizer.columns[:4] == ["cos psi X:1", "sin psi X:1", "cos phi X:2", "sin phi X:2"]
    assert featurizer.sites == ["X:TRP1"] * 2 + ["X:LEU2"] * 4 + ["X:ALA3"] * 4 + ["X:LEU4"] * 4 + ["X:LEU5"] * 2
    subset, narrowed = featurize(features.backbone_torsions(selection="resSeq 3"), peptide)
    assert narrowed.sites == ["X:ALA3"] * 4
    np.testing.assert_array_equal(subset, values[:, 6:10])


def test_isoleucine_has_chi2_under_its_force_field_name(featurize, bpti):
    renamed = mdtraj.Trajectory(bpti.xyz, bpti.top.copy())
    for index in renamed.top.select("resname ILE and name CD1"):
        renamed.top.atom(index).name = "CD"
    np.testing.assert_array_equal(featurize("sidechain_torsions", renamed)[0], featurize("sidechain_torsions", bpti)[0])


def test_collinear_atoms_give_zero_torsion(featurize, peptide):
    line = peptide[:2]
    line.xyz[1] = np.arange(line.n_atoms)[:, None] * np.float32([2**-7, 0, 0])
    np.testing.assert_array_equal(featurize(None, line)[0][1], [1, 0] * 8)


@pytest.mark.parametrize("scheme", ["ca", "closest", "closest-heavy", "sidechain", "sidechain-heavy"])
def test_distances_equal_the_stored_references(featurize, data_directory, bpti, scheme):
    pairs = [[f"A:{r + 1}" for r in pair] for pair in np.loadtxt(data_directory / "formats/contacts.dat", dtype=int)]
    values, _ = featurize(features.distances(scheme=scheme, pairs=pairs), bpti)
    np.testing.assert_allclose(values[0], np.loadtxt(data_directory / f"formats/cc_{scheme}.dat"), atol=1e-6)


@pytest.mark.filterwarnings("ignore:selected topology includes at least one glycine")
@pytest.mark.parametrize("scheme", ["ca", "closest", "closest-heavy", "sidechain", "sidechain-heavy"])
def test_all_pair_distances_match_mdtraj(featurize, peptide, bpti, scheme):
    for traj in (peptide, bpti):  # many frames, and many pairs: both fill more than one tile
        expected, _ = mdtraj.compute_contacts(traj, scheme=scheme, periodic=False)
        np.testing.assert_allclose(featurize({"name": "distances", "scheme": scheme}, traj)[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "scheme", "cutoff"),
    [({}, "closest-heavy", 0.45), ({"scheme": "ca"}, "ca", 0.8), ({"cutoff": 0.6}, "closest-heavy", 0.6)],
)
def test_contacts_are_distances_below_the_cutoff(featurize, bpti, options, scheme, cutoff):
    expected = mdtraj.compute_contacts(bpti, scheme=scheme, periodic=False)[0] < cutoff
    assert 50 < expected.sum() < 500
    np.testing.assert_array_equal(featurize(features.contacts(**options), bpti)[0], expected)


def compute_min_distance(traj, first, second):
    a, b = (traj.xyz[:, traj.top.select(f"({text}) and not element H")] for text in (first, second))
    return np.linalg.norm(a[:, :, None] - b[:, None], axis=3).min(axis=(1, 2))


def test_distances_to_ligand_match_brute_force(featurize, three_chain_complex):
    feature = features.distances(to="chainid 2", selection="chainid 0 and resSeq 50 to 52")
    values, featurizer = featurize(feature, three_chain_complex, sites={"peptide": "chainid 2"})
    expected = [
        compute_min_distance(three_chain_complex, f"chainid 0 and resSeq {n}", "chainid 2") for n in (50, 51, 52)
    ]
    np.testing.assert_allclose(values.T, expected, atol=1e-6)
    assert featurizer.sites[0] == "A:ARG50 -- peptide"


def test_distances_between_groups_match_brute_force(featurize, bpti):
    groups = {"start": "resSeq 1 to 5", "loop": "resSeq 12 to 16", "end": "resSeq 50 to 58"}
    values, featurizer = featurize(features.distances(groups=groups), bpti)
    pairs = [("start", "loop"), ("start", "end"), ("loop", "end")]
    np.testing.assert_allclose(
        values.T, [compute_min_distance(bpti, groups[a], groups[b]) for a, b in pairs], atol=1e-6
    )
    assert featurizer.sites == [f"{a} -- {b}" for a, b in pairs]


def test_min_separation_does_not_apply_between_chains(featurize, three_chain_complex):
    ends = "(chainid 0 and resSeq 183 184) or (chainid 1 and resSeq 4 5)"
    _, featurizer = featurize(features.distances(selection=ends), three_chain_complex)
    assert featurizer.columns == [f"ca distance A:{a} to B:{b}" for a in (183, 184) for b in (4, 5)]


def test_distances_above_max_columns_are_subsampled_evenly_with_a_note(featurize, lysozyme):
    values, featurizer = featurize(features.distances(max_columns=500), lysozyme)
    pairs = np.array([[int(word[2:]) - 1 for word in column.split()[2::2]] for column in featurizer.columns])
    assert len(pairs) == 32 * 31 // 2  # 33 residues would give 528
    assert set(np.diff(np.unique(pairs))) == {5, 6}
    assert "12,090 columns; kept 496" in featurizer.notes[0]
    np.testing.assert_allclose(values, mdtraj.compute_contacts(lysozyme, pairs, "ca", periodic=False)[0], atol=1e-6)


def test_subsampled_contacts_include_all_reference_contacts(featurize, bpti):
    all_contacts, _ = featurize("contacts", bpti)
    subsampled, featurizer = featurize(features.contacts(max_columns=400), bpti)
    assert subsampled.shape == (1, 400)
    assert subsampled.sum() == all_contacts.sum()
    assert "reference" in featurizer.recipe


def test_alpha_carbon_model_defaults_to_distances(featurize, lysozyme):
    trace = lysozyme.atom_slice(lysozyme.top.select("name CA and resid 0 to 29"))
    values, featurizer = featurize(None, trace)
    expected, _ = mdtraj.compute_contacts(trace, scheme="ca", periodic=False)
    np.testing.assert_allclose(values, expected, atol=1e-6)
    assert "no protein backbone" in featurizer.notes[0]
    np.testing.assert_array_equal(featurize("contacts", trace)[0], expected < 0.8)


def compute_mdtraj_positions(traj, reference, selection, fit):
    fitted = traj[:].superpose(reference, 0, traj.top.select(fit))
    return fitted.xyz[:, traj.top.select(selection)].reshape(len(traj), -1)


@pytest.mark.parametrize(
    ("options", "selection", "fit"),
    [
        ({}, "not element H", "not element H"),
        ({"selection": "name CA"}, "name CA", "name CA"),
        ({"selection": "name CB", "fit": "backbone"}, "name CB", "backbone"),
    ],
)
def test_positions_match_mdtraj(featurize, lysozyme, options, selection, fit):
    values, featurizer = featurize(features.positions(**options), lysozyme)
    np.testing.assert_allclose(values, compute_mdtraj_positions(lysozyme, lysozyme, selection, fit), atol=2e-5)
    assert "hinge" in featurizer.notes[0]


@given(seeds, st.integers(3, 30), st.sampled_from([1.0, 0.01, 0.0]), st.sampled_from([0.0, 0.02, 3.0]), st.booleans())
def test_superposition_is_the_least_squares_rotation(seed, n_atoms, thickness, noise, half_turn):
    rng = np.random.default_rng(seed)
    target = rng.normal(size=(n_atoms, 3)) * [3, max(thickness, 0.05), thickness] + 5  # round, thin or flat
    rotation = Rotation.from_rotvec([0, np.pi, 0]) if half_turn else Rotation.from_quat(rng.normal(size=4))
    frame = (rotation.apply(target) + noise * rng.normal(size=target.shape) - 20).astype(np.float32)
    atoms = np.arange(n_atoms)
    actual = superpose_frames(frame[None], atoms, target, atoms).reshape(-1, 3)
    centered = frame - frame.mean(axis=0, dtype=float)
    optimal, _ = Rotation.align_vectors(target - target.mean(axis=0), centered)
    np.testing.assert_allclose(actual, optimal.apply(centered) + target.mean(axis=0), atol=1e-5)


@pytest.mark.parametrize("domains", ["chains", "sites", {f"chain {n}": f"chainid {n}" for n in range(3)}])
def test_domain_positions_are_invariant_to_hinge_rotation(featurize, three_chain_complex, domains):
    hinged, second = three_chain_complex[:], three_chain_complex.top.select("chainid 1")
    pivot = hinged.xyz[:, second].mean(axis=1, keepdims=True)
    hinged.xyz[:, second] = (hinged.xyz[:, second] - pivot) @ Rotation.from_rotvec([0.2, 0, 0]).as_matrix() + pivot
    start = three_chain_complex[0]
    values, _ = featurize(features.positions(selection="name CA", domains=domains), hinged, start, sites="chains")
    chains = [f"name CA and chainid {n}" for n in range(3)]
    expected = np.hstack([compute_mdtraj_positions(three_chain_complex, start, chain, chain) for chain in chains])
    np.testing.assert_allclose(values, expected, atol=5e-5)


def test_topology_structure_is_the_reference_for_any_frame_order(featurize, data_directory, peptide):
    pdb = data_directory / "pentapeptide/init-ww-penta.pdb"
    forward, featurizer = featurize("positions", peptide, pdb)
    backward, reversed_featurizer = featurize("positions", peptide[::-1], pdb)
    np.testing.assert_array_equal(forward, backward[::-1])
    assert featurizer.recipe == reversed_featurizer.recipe
    np.testing.assert_allclose(featurizer.recipe["reference"], mdtraj.load(pdb).xyz[0], atol=1e-6)


def test_position_column_names_depend_on_the_reference(featurize, data_directory, peptide):
    pdb = data_directory / "pentapeptide/init-ww-penta.pdb"
    expected, from_file = featurize("positions", peptide, pdb)
    _, from_frame = featurize("positions", peptide[7:], peptide.topology)
    assert from_frame.recipe != from_file.recipe
    assert set(from_frame.columns).isdisjoint(from_file.columns)
    values, explicit = featurize(features.positions(reference=pdb), peptide, peptide.topology)
    assert explicit.columns == from_file.columns
    np.testing.assert_array_equal(values, expected)


def test_secondary_structure_matches_mdtraj(featurize, lysozyme):
    values, featurizer = featurize("secondary_structure", lysozyme[:5])
    codes = mdtraj.compute_dssp(lysozyme[:5])
    np.testing.assert_array_equal(values[:, 0::2], codes == "H")
    np.testing.assert_array_equal(values[:, 1::2], codes == "E")
    assert featurizer.columns[:2] == ["helix A:1", "strand A:1"]


def test_custom_function_gives_values_columns_and_sites(featurize, peptide):
    values, featurizer = featurize(mdtraj.compute_rg, peptide)
    np.testing.assert_allclose(values[:, 0], mdtraj.compute_rg(peptide), rtol=1e-6)
    assert featurizer.columns == featurizer.sites == ["compute_rg"]
    ends = features.custom(lambda t: t.xyz[:, 0] - t.xyz[:, -1], columns=["x", "y", "z"], sites=["ends"] * 3)
    values, featurizer = featurize(ends, peptide)
    np.testing.assert_array_equal(values, peptide.xyz[:, 0] - peptide.xyz[:, -1])
    assert featurizer.sites == ["ends"] * 3


def test_functions_with_the_same_name_have_different_recipes(featurize, peptide):
    recipes = [featurize(lambda t, k=k: t.xyz[:, k, 0], peptide)[1].recipe for k in (0, 1, 0)]
    assert recipes[0] == recipes[2] != recipes[1]


def test_combined_features_pickle_without_topology_and_are_independent_of_block_size(featurize, peptide):
    specs = ["backbone_torsions", features.sidechain_torsions, {"name": "distances"}, features.contacts(), "positions"]
    values, featurizer = featurize(specs, peptide)
    np.testing.assert_array_equal(values, np.hstack([featurize(spec, peptide)[0] for spec in specs]))
    assert len(featurizer.columns) == len(featurizer.sites) == values.shape[1]
    assert "170 columns" in repr(featurizer)
    assert b"mdtraj" not in pickle.dumps(featurizer)
    copy, boxes = pickle.loads(pickle.dumps(featurizer)), peptide.unitcell_vectors
    blocks = [copy(peptide.xyz[a:b], boxes[a:b]) for a, b in [(0, 1), (1, 1), (1, 70), (70, len(peptide))]]
    np.testing.assert_array_equal(np.vstack(blocks), values)


def test_recipe_round_trips_through_json(featurize, wrap_atoms, peptide):
    specs = [features.positions(fit="name CA"), features.distances(pairs=[("X:TRP1", "X:5")]), "backbone_torsions"]
    broken = wrap_atoms(peptide, 3 * np.eye(3), 1.0)
    values, featurizer = featurize(specs, broken, peptide.topology, sites={"head": "resSeq 1 2"})
    recipe = json.loads(json.dumps(featurizer.recipe))
    assert recipe == featurizer.recipe
    system = features.load_system(peptide.topology)
    rebuilt = features.make_featurizer(recipe["features"], system, np.array(recipe["reference"]), sites=recipe["sites"])
    assert rebuilt.recipe == recipe
    np.testing.assert_array_equal(rebuilt(broken.xyz, broken.unitcell_vectors), values)
