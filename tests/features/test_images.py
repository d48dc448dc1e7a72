"""Minimum images in triclinic boxes, compared with brute force and mdtraj."""

from itertools import product

import mdtraj
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import distmarkov as dm
from distmarkov import features
from distmarkov.features.molecules import find_molecules
from distmarkov.features.periodic import CONTACT_DISTANCE, compute_minimum_image, invert_box
from tests.features.factories import DODECAHEDRON, OCTAHEDRON, RING, RING_ATOMS, build_trajectory, list_alanines
from tests.strategies import seeds


def sample_box(rng, max_skew):
    """Return a random lower-triangular box. A skew above 0.5 gives a box that is not in reduced form."""
    return (np.eye(3) + np.tril(rng.uniform(-max_skew, max_skew, (3, 3)), -1)) * rng.uniform(5, 8, 3)


def compute_brute_force_lengths(vectors, box, n_cells=3):
    vectors = vectors - np.rint(vectors @ np.linalg.inv(box)) @ box
    shifts = np.array(list(product(range(-n_cells, n_cells + 1), repeat=3))) @ box
    return np.linalg.norm(vectors[..., None, :] + shifts, axis=-1).min(axis=-1)


def build_ligand_trajectory(rng, box, n_ligands, n_frames):
    """Build a rigid peptide and ligands at uniformly random positions. The first two touch in the first frame."""
    peptide = build_trajectory(list_alanines(6)).xyz
    centers = rng.uniform(-1, 2, (n_frames, n_ligands, 1, 3)) @ box
    centers[0, 1:2] = centers[0, :1] + [0.4, 0, 0]
    xyz = np.hstack([np.repeat(peptide, n_frames, axis=0), (centers + RING).reshape(n_frames, -1, 3)])
    traj = build_trajectory([*list_alanines(6), *[("B", "LIG", n, RING_ATOMS) for n in range(n_ligands)]], xyz)
    traj.unitcell_vectors = np.tile(box, (n_frames, 1, 1))
    return traj


@given(seeds, st.sampled_from([0.0, 0.5, 1.2]))
def test_minimum_image_matches_brute_force(seed, max_skew):
    rng, inverse = np.random.default_rng(seed), np.empty((3, 3))
    box, vectors = sample_box(rng, max_skew), rng.uniform(-30, 30, (20, 3))
    assert invert_box(box, inverse)
    images = np.array([compute_minimum_image(box, inverse, *vector) for vector in vectors])
    np.testing.assert_allclose(np.linalg.norm(images, axis=1), compute_brute_force_lengths(vectors, box, 5), atol=1e-9)
    cells = (images - vectors) @ inverse.T
    np.testing.assert_allclose(cells, np.rint(cells), atol=1e-9)


@given(seeds)
def test_each_ligand_is_moved_to_its_image_nearest_to_the_protein(seed):
    rng = np.random.default_rng(seed)
    traj = build_ligand_trajectory(rng, sample_box(rng, 0.5), 3, 4)
    box = traj.unitcell_vectors[0]
    # A ligand that overlaps the peptide in the reference frame is covalently bound to it.
    assume(compute_brute_force_lengths(traj.xyz[0, 18:, None] - traj.xyz[0, :18], box, 1).min() > 0.25)
    whole = find_molecules(traj.top, traj.xyz[0], box).make_whole(traj.xyz, traj.unitcell_vectors)
    vectors = whole[:, 18:].reshape(4, 3, 6, 1, 3) - whole[:, None, None, :18]
    expected = compute_brute_force_lengths(vectors, box, 1).min(axis=(2, 3))
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=-1).min(axis=(2, 3)), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [np.eye(3), DODECAHEDRON, OCTAHEDRON])
@pytest.mark.parametrize("n_ligands", [1, 3])
def test_distances_to_unbound_ligands_match_mdtraj(featurize, shape, n_ligands):
    traj = build_ligand_trajectory(np.random.default_rng(0), 6 * shape, n_ligands, 200)
    pairs = list(product(range(18), range(18, traj.n_atoms)))
    expected = mdtraj.compute_distances(traj, pairs).reshape(len(traj), 6, -1).min(axis=2)
    for feature, transform in [(features.distances, np.asarray), (features.inverse_distances, np.reciprocal)]:
        actual, _ = featurize(feature(to="resname LIG"), traj, selection="all")
        np.testing.assert_allclose(transform(actual), expected, atol=1e-4)


def test_chains_are_measured_at_minimum_images_only_while_unbound(featurize):
    chain, offsets = build_trajectory(list_alanines(8)).xyz[0], np.array([[3.2, 0, 0], [1.5, 1.9, 0]])
    traj = build_trajectory(
        [*list_alanines(8), *list_alanines(8, "B")], np.hstack([[chain] * 2, chain + offsets[:, None]])
    )
    traj.unitcell_vectors = np.tile(np.diag([7.5, 5, 5.0]), (2, 1, 1))
    traj.xyz[1, 24:, 0] += 1.5
    actual, _ = featurize(features.distances(pairs=[["A:1", "B:8"]]), traj)
    direct, imaged = (mdtraj.compute_distances(traj, [[1, 46]], periodic=periodic)[:, 0] for periodic in (False, True))
    assert (direct > imaged + CONTACT_DISTANCE).all()
    np.testing.assert_allclose(actual[:, 0], [direct[0], imaged[1]], atol=1e-5)


def test_partial_selection_is_measured_at_minimum_images(tmp_path):
    traj = build_ligand_trajectory(np.random.default_rng(0), 6 * DODECAHEDRON, 1, 100)
    traj.save(str(tmp_path / "run.dcd"))
    feature, selection = features.distances(to="resname LIG"), "resid 0 5 or resname LIG"
    ens = dm.ingest(tmp_path / "run.dcd", tmp_path / "store", traj[0], feature, selection=selection, dt="1 ps")
    expected, _ = mdtraj.compute_contacts(traj, [[0, 6], [5, 6]])
    np.testing.assert_allclose(ens[0], expected, atol=1e-4)
