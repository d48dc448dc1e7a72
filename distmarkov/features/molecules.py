"""Molecular connectivity, inferred from one reference structure.

Bonds are inferred from distances, because the bonds of a topology are unreliable: PDB and GRO files have none for
nonstandard residues, and mdtraj adds them across missing loops.
"""

from dataclasses import dataclass, replace
from itertools import compress, pairwise, product
from typing import TYPE_CHECKING

import numpy as np

from distmarkov.arrays import Array, compute_offsets, expand_ranges
from distmarkov.errors import DistmarkovError
from distmarkov.features.mdtraj_types import Topology
from distmarkov.features.periodic import BROKEN_BOND_LENGTH, CONTACT_DISTANCE, invert_box, unwrap_molecules
from distmarkov.features.residues import (
    find_alpha_carbon,
    find_polymer_chains,
    find_primary_residues,
    index_residue_atoms,
    is_heavy,
)

if TYPE_CHECKING:
    from scipy import sparse

_MAX_BOND_LENGTH = 0.25  # nm; across even one missing residue, C and N are further apart
_MAX_HEAVY_BOND_LENGTH = 0.19  # nm; shorter than any nonbonded contact between heavy atoms
_MAX_ALPHA_CARBON_DISTANCE = 0.45  # nm between consecutive C-alphas, if the atoms between them are absent
_BOND_SEARCH_WINDOW = 256  # the number of subsequent atoms searched, which bounds the cost of a very large residue
_NO_BOX = np.zeros((1, 3, 3))


class BrokenMoleculeError(DistmarkovError):
    """A molecule cannot be made whole with its box. `frame` is the index of the frame within the block."""

    frame: int = 0


def raise_if_broken(broken_frame: int) -> None:
    """Raise `BrokenMoleculeError` for the frame index that a kernel returned, unless that is -1."""
    if broken_frame >= 0:
        error = BrokenMoleculeError(
            f"Bonded atoms are over {BROKEN_BOND_LENGTH:g} nm apart, even with the frame's box applied. Either the "
            "molecule is broken across a box that was then removed or invalidated by a fit (make it whole before "
            "fitting), or the topology does not match the trajectory's atoms."
        )
        error.frame = broken_frame
        raise error


def prepare_boxes(boxes: Array | None) -> Array:
    """Convert `boxes` to the float64 (n, 3, 3) array that kernels take. None becomes a single box of zeros."""
    return _NO_BOX if boxes is None or not len(boxes) else np.array(boxes, np.float64, order="C").reshape(-1, 3, 3)


@dataclass(frozen=True, eq=False)
class Molecules:
    """Hold the spanning trees of bonds and contacts along which molecules are made whole.

    Attributes
    ----------
    order, parents, offsets : ndarray of int
        The trees, in the form that `periodic.unwrap_molecules` takes.
    is_atomistic : bool
        Whether every tree edge is a chemical bond, so that a long edge means an invalid frame.
    n_host_atoms : int or None
        The number of leading atoms of `order` around which the other molecules are positioned. None means all.
    """

    order: Array
    parents: Array
    offsets: Array
    is_atomistic: bool
    n_host_atoms: int | None = None

    def make_whole(self, xyz: Array, boxes: Array | None) -> Array:
        """Return a copy of `xyz` (n_frames, n_atoms, 3) with molecules made whole and complexes assembled."""
        xyz = np.array(xyz, np.float32, order="C")
        n_host_atoms = self.n_host_atoms or len(self.order)
        broken_frame = unwrap_molecules(xyz, prepare_boxes(boxes), self.order, self.parents, self.offsets, n_host_atoms)
        if self.is_atomistic:
            raise_if_broken(broken_frame)
        return xyz


def _compute_reciprocal_vectors(box: Array | None) -> Array | None:
    inverse = np.empty((3, 3))
    with np.errstate(all="ignore"):
        # Call the uncompiled function, so that a job that needs no whole molecules compiles nothing here.
        is_periodic = box is not None and getattr(invert_box, "py_func", invert_box)(np.asarray(box, float), inverse)
    return inverse if is_periodic else None


def _compute_bond_lengths(xyz: Array, box: Array | None, pairs: Array) -> Array:
    """Return the minimum-image distances of the (n, 2) `pairs` of nearby atoms in one frame."""
    vectors = xyz[pairs[:, 1]].astype(float) - xyz[pairs[:, 0]]
    if (inverse := _compute_reciprocal_vectors(box)) is not None:
        vectors -= np.rint(vectors @ inverse.T) @ box
    return np.asarray(np.linalg.norm(vectors, axis=1))


def find_backbone_bonds(topology: Topology, xyz: Array, box: Array | None, first: str, second: str) -> dict[int, int]:
    """Map each residue whose atom `first` is bonded to an atom `second` to the residue of that atom.

    Residue numbers and chains are ignored.
    """
    atoms = index_residue_atoms(topology)
    residues = [residue for residue, names in enumerate(atoms) if names]

    def select_bonded(pairs: list[tuple[int, int]]) -> dict[int, int]:
        pairs = [(a, b) for a, b in pairs if a != b and first in atoms[a] and second in atoms[b]]
        atom_pairs = np.array([(atoms[a][first], atoms[b][second]) for a, b in pairs], np.int64).reshape(-1, 2)
        return dict(compress(pairs, _compute_bond_lengths(xyz, box, atom_pairs) < _MAX_BOND_LENGTH))

    bonds = select_bonded(list(pairwise(residues)))
    chain_starts = [residues[0], *(b for a, b in pairwise(residues) if a not in bonds)]
    chain_ends = [residue for residue in residues if residue not in bonds]
    ring_closures = select_bonded(list(zip(chain_ends, chain_starts, strict=True)))
    return bonds | ring_closures


def find_peptide_bonds(topology: Topology, xyz: Array, box: Array | None) -> dict[int, int]:
    """Map each residue whose C is bonded to an N to the residue of that N."""
    return find_backbone_bonds(topology, xyz, box, "C", "N")


def _find_candidate_edges(topology: Topology, xyz: Array, box: Array | None) -> tuple[Array, Array]:
    """Return the atom pairs within a residue or bonded to the next residue, and their distances."""
    residues = np.array(find_primary_residues(topology))[[atom.residue.index for atom in topology.atoms]]
    heavy_mask = np.array([is_heavy(atom) for atom in topology.atoms])
    order, ranks = np.argsort(residues, kind="stable"), np.arange(len(residues))
    stops = np.searchsorted(residues[order], residues[order] + 1, side="right")
    counts = np.minimum(stops - ranks - 1, _BOND_SEARCH_WINDOW)
    pairs = order[np.column_stack([np.repeat(ranks, counts), expand_ranges(ranks + 1, counts)])]
    lengths = _compute_bond_lengths(xyz, box, pairs)
    is_heavy_bond = heavy_mask[pairs].all(axis=1) & (lengths < _MAX_HEAVY_BOND_LENGTH)
    is_edge = (residues[pairs[:, 0]] == residues[pairs[:, 1]]) | is_heavy_bond

    alpha_carbons = [(find_alpha_carbon(residue), residue.chain.index) for residue in topology.residues]
    neighbours = [(a, b) for (a, chain_a), (b, chain_b) in pairwise(alpha_carbons) if chain_a == chain_b]
    trace = np.array([pair for pair in neighbours if None not in pair], np.int64).reshape(-1, 2)
    trace_lengths = _compute_bond_lengths(xyz, box, trace)
    is_linked = (trace_lengths < _MAX_ALPHA_CARBON_DISTANCE) & (trace_lengths >= _MAX_HEAVY_BOND_LENGTH)
    return np.vstack([pairs[is_edge], trace[is_linked]]), np.concatenate([lengths[is_edge], trace_lengths[is_linked]])


def _build_spanning_forest(n_nodes: int, pairs: Array, lengths: Array) -> sparse.csr_array:
    from scipy import sparse

    # The weights are offset by 1, because a weight of zero means no edge.
    graph = sparse.csr_array((lengths + 1, pairs.T.astype(np.int32)), shape=(n_nodes, n_nodes))
    return sparse.csgraph.minimum_spanning_tree(graph)


def _traverse_forest(forest: sparse.csr_array, roots: Array) -> tuple[Array, Array]:
    """Return the nodes in breadth-first order from one root per tree, and the parent of each node (-1 for a root)."""
    from scipy import sparse

    super_root = forest.shape[0]
    edges = np.hstack([forest.nonzero(), [np.full(len(roots), super_root), roots]]).astype(np.int32)
    graph = sparse.csr_array((np.ones(edges.shape[1]), edges), shape=(super_root + 1, super_root + 1))
    order, parents = sparse.csgraph.breadth_first_order(graph, super_root, directed=False)
    return order[1:].astype(np.int64), np.where(parents == super_root, -1, parents)[:super_root].astype(np.int64)


def _build_molecules(forest: sparse.csr_array, molecule_ids: Array, roots: Array) -> Molecules:
    """Build the trees of the molecules, in the order of their `roots`."""
    order, parents = _traverse_forest(forest, roots)
    ranks = np.argsort(molecule_ids[roots])[molecule_ids]
    order = order[np.argsort(ranks[order], kind="stable")]
    is_atomistic = bool(np.all(forest.data - 1 < _MAX_BOND_LENGTH))
    return Molecules(order, parents[order], compute_offsets(np.bincount(ranks)), is_atomistic)


def _find_contacts(xyz: Array, box: Array | None, molecule_ids: Array, atoms: Array) -> tuple[Array, Array]:
    """Return the closest pair of `atoms` for every two molecules in contact, and its cost.

    The cost is the distance, with a penalty for contacts that require a periodic image.
    """
    from scipy.spatial import KDTree

    points = xyz[atoms].astype(float)
    pairs = KDTree(points).query_pairs(CONTACT_DISTANCE, output_type="ndarray")
    costs = np.linalg.norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1)
    if (inverse := _compute_reciprocal_vectors(box)) is not None:
        points -= np.floor(points @ inverse.T) @ box
        tree = KDTree(points)
        for cell in list(product((-1, 0, 1), repeat=3))[13:]:  # the other half gives the same pairs, reversed
            image_tree = KDTree(points + np.array(cell) @ box)
            contacts = tree.sparse_distance_matrix(image_tree, CONTACT_DISTANCE, output_type="ndarray")
            pairs = np.vstack([pairs, np.column_stack([contacts["i"], contacts["j"]])])
            costs = np.concatenate([costs, contacts["v"] + CONTACT_DISTANCE])
    pairs, order = atoms[pairs], np.argsort(costs, kind="stable")
    order = order[molecule_ids[pairs[order, 0]] != molecule_ids[pairs[order, 1]]]
    molecule_pairs = np.sort(molecule_ids[pairs[order]], axis=1).astype(np.int64)
    closest = order[np.unique(molecule_pairs[:, 0] * len(molecule_ids) + molecule_pairs[:, 1], return_index=True)[1]]
    return pairs[closest], costs[closest]


def find_molecules(topology: Topology, xyz: Array, box: Array | None) -> Molecules:
    """Infer molecules and complexes from one frame `xyz` (n_atoms, 3), which may be broken across `box`."""
    from scipy.sparse.csgraph import connected_components

    forest = _build_spanning_forest(len(xyz), *_find_candidate_edges(topology, xyz, box))
    n_molecules, molecule_ids = connected_components(forest, directed=False)
    roots = np.unique(molecule_ids, return_index=True)[1]
    molecules = _build_molecules(forest, molecule_ids, roots)
    if n_molecules == 1:
        return molecules

    frames = np.array(xyz[None], np.float32, order="C")
    unwrap_molecules(frames, prepare_boxes(box), molecules.order, molecules.parents, molecules.offsets, 0)
    residue_starts = np.unique([atom.residue.index for atom in topology.atoms], return_index=True)[1]
    pairs, costs = _find_contacts(frames[0], box, molecule_ids, np.union1d(residue_starts, np.arange(0, len(xyz), 4)))
    sizes, chains = np.bincount(molecule_ids), np.array(find_polymer_chains(topology)[0])
    is_polymer = np.bincount(molecule_ids, chains[[atom.residue.index for atom in topology.atoms]] >= 0) > 0
    if not is_polymer.any():
        is_polymer = 2 * sizes >= sizes.max()
    sizes *= is_polymer
    # Only polymers form complexes, so that the image of a ligand does not depend on other ligands.
    is_link = is_polymer[molecule_ids[pairs]].all(axis=1)
    contact_forest = _build_spanning_forest(n_molecules, molecule_ids[pairs[is_link]], costs[is_link])
    size_order = np.argsort(-sizes, kind="stable")
    complex_ids = connected_components(contact_forest, directed=False)[1]
    complex_roots = size_order[np.sort(np.unique(complex_ids[size_order], return_index=True)[1])]
    order, parent_molecules = _traverse_forest(contact_forest, complex_roots)
    # The complex of the largest molecule is assembled first, and the others are positioned around it.
    order = order[np.argsort(np.argsort(complex_ids[complex_roots])[complex_ids[order]], kind="stable")]

    is_host = np.isin(complex_ids, complex_ids[2 * sizes >= sizes.max()])
    for first, second in molecule_ids[pairs[np.argsort(-costs, kind="stable")]].tolist():  # the closest is last
        for ligand, host in ((first, second), (second, first)):
            if is_host[host] and not is_polymer[ligand]:
                parent_molecules[ligand] = host

    anchors = np.full(n_molecules, -1)
    for atoms, partners in (pairs.T, pairs.T[::-1]):
        is_child = parent_molecules[molecule_ids[atoms]] == molecule_ids[partners]
        children = molecule_ids[atoms[is_child]]
        roots[children], anchors[children] = atoms[is_child], partners[is_child]
    molecules = _build_molecules(forest, molecule_ids, roots[order])
    molecules.parents[molecules.offsets[:-1]] = anchors[order]
    return replace(molecules, n_host_atoms=int(is_host[molecule_ids].sum()))
