"""Minimum-image distances between molecules that are not bound to each other.

A *body* is a chain or a ligand. Bodies in contact form a complex, within which distances are measured as assembled,
like those within a molecule. Between complexes, each pair of atoms is measured at its own minimum image.
"""

from dataclasses import dataclass

import numpy as np

from distmarkov.arrays import Array, compute_offsets, expand_ranges
from distmarkov.ensemble.frames import make_read_only
from distmarkov.features.molecules import prepare_boxes
from distmarkov.features.periodic import (
    CONTACT_DISTANCE,
    compute_bounding_sphere,
    compute_displacement,
    compute_inverse_widths,
    find_closest_image,
    has_other_image,
    invert_box,
)
from distmarkov.features.residues import is_heavy
from distmarkov.features.system import System
from distmarkov.jit import compile_kernel

_LIGAND_CONTACT_DISTANCE = 0.45  # nm between heavy atoms; chains use CONTACT_DISTANCE, which suits C-alphas too


@compile_kernel
def _are_in_contact(frame: Array, first: int, second: int, cutoff: float) -> bool:
    x, y, z = compute_displacement(frame, first, second)
    return x * x + y * y + z * z < cutoff**2


@compile_kernel
def _find_contact(frame: Array, fixed_atoms: Array, mobile_atoms: Array, cutoff: float, contact: Array) -> bool:
    """Test whether two sets of atoms are in contact, and write the first such pair of atoms to `contact`."""
    x0 = y0 = z0 = np.inf
    x1 = y1 = z1 = -np.inf
    for atom in mobile_atoms:
        x, y, z = frame[atom, 0], frame[atom, 1], frame[atom, 2]
        x0, y0, z0, x1, y1, z1 = min(x0, x), min(y0, y), min(z0, z), max(x1, x), max(y1, y), max(z1, z)
    for fixed in fixed_atoms:
        x, y, z = frame[fixed, 0], frame[fixed, 1], frame[fixed, 2]
        if max(x0 - x, x - x1, y0 - y, y - y1, z0 - z, z - z1) < cutoff:
            for mobile in mobile_atoms:
                if _are_in_contact(frame, fixed, mobile, cutoff):
                    contact[0], contact[1] = fixed, mobile
                    return True
    return False


@compile_kernel
def _label_complexes(frame: Array, atoms: Array, offsets: Array, contacts: Array, labels: Array) -> None:
    """Write the complex of each body to `labels`. `contacts` (n_bodies, n_chains, 2) caches atoms in contact."""
    n_bodies, n_chains = contacts.shape[:2]
    for body in range(n_bodies):
        labels[body] = body
    for is_exhaustive in (False, True):  # the contacts of the previous frame usually connect a complex
        for body in range(1, n_bodies):
            for chain in range(min(body, n_chains)):
                if labels[body] == labels[chain]:
                    continue
                contact, cutoff = (
                    contacts[body, chain],
                    CONTACT_DISTANCE if body < n_chains else _LIGAND_CONTACT_DISTANCE,
                )
                if is_exhaustive:
                    chain_atoms = atoms[offsets[chain] : offsets[chain + 1]]
                    is_bound = _find_contact(
                        frame, chain_atoms, atoms[offsets[body] : offsets[body + 1]], cutoff, contact
                    )
                else:
                    is_bound = contact[0] >= 0 and _are_in_contact(frame, contact[0], contact[1], cutoff)
                if is_bound:
                    old_label, new_label = labels[body], labels[chain]
                    for other in range(n_bodies):
                        if labels[other] == old_label:
                            labels[other] = new_label


@compile_kernel
def _apply_minimum_images(
    xyz: Array,
    boxes: Array,
    bodies: tuple[Array, Array, int],
    parts: tuple[Array, Array, Array],
    part_pairs: Array,
    out: Array,
) -> None:
    (body_atoms, body_offsets, n_chains), (atoms, offsets, part_bodies) = bodies, parts
    inverse, labels = np.empty((3, 3)), np.empty(len(body_offsets) - 1, np.int64)
    contacts = np.full((len(labels), n_chains, 2), -1)
    centers, radii = np.empty(len(part_bodies), np.int64), np.empty(len(part_bodies))
    for f in range(len(xyz)):
        frame, box = xyz[f], boxes[f % len(boxes)]
        if not invert_box(box, inverse):
            continue
        _label_complexes(frame, body_atoms, body_offsets, contacts, labels)
        if labels.min() == labels.max():
            continue
        for part in range(len(part_bodies)):
            centers[part], radii[part] = compute_bounding_sphere(frame, atoms, offsets[part], offsets[part + 1])
        inverse_widths = compute_inverse_widths(inverse)
        for p in range(len(part_pairs)):
            column, a, b = part_pairs[p, 0], part_pairs[p, 1], part_pairs[p, 2]
            if labels[part_bodies[a]] == labels[part_bodies[b]]:
                continue
            vector, radius = compute_displacement(frame, centers[a], centers[b]), out[f, column] + radii[a] + radii[b]
            if has_other_image(box, inverse, inverse_widths, vector, radius):
                first, second = atoms[offsets[a] : offsets[a + 1]], atoms[offsets[b] : offsets[b + 1]]
                out[f, column] = find_closest_image(frame, box, inverse, first, second, float(out[f, column]))[0]


@dataclass(frozen=True, eq=False)
class IntermolecularPairs:
    """Hold the pairs of atom groups that span two bodies.

    Attributes
    ----------
    bodies : (ndarray, ndarray, int)
        The heavy atoms sorted by body, the offset of each body, and the number of leading bodies that are chains.
    parts : (ndarray, ndarray, ndarray)
        The atoms, offsets and body of each part, which is the intersection of a group and a body.
    part_pairs : ndarray of shape (n, 3)
        A column and two of its parts.
    """

    bodies: tuple[Array, Array, int]
    parts: tuple[Array, Array, Array]
    part_pairs: Array

    def apply_minimum_images(self, xyz: Array, boxes: Array | None, distances: Array) -> None:
        """Reduce `distances` (n_frames, n_pairs) in place, where an image of an unbound molecule is closer."""
        if boxes is not None:
            bodies = (make_read_only(self.bodies[0]), make_read_only(self.bodies[1]), self.bodies[2])
            parts = (make_read_only(self.parts[0]), make_read_only(self.parts[1]), make_read_only(self.parts[2]))
            part_pairs = make_read_only(self.part_pairs)
            _apply_minimum_images(make_read_only(xyz), prepare_boxes(boxes), bodies, parts, part_pairs, distances)


def assign_bodies(system: System) -> tuple[Array, int]:
    """Return the body of each selected residue and the number of chains, which have the lowest indices."""
    chains = np.array(system.chain_indices, np.int64)
    bodies = np.where(chains >= 0, chains, chains.max() + 1 + np.array(system.primary_residues))
    return np.unique(bodies, return_inverse=True)[1], max(1, len(np.unique(chains[chains >= 0])))


def find_intermolecular_pairs(system: System, atoms: Array, offsets: Array, pairs: Array) -> IntermolecularPairs | None:
    """Select the `pairs` of groups that span bodies, if any. Group g is ``atoms[offsets[g]:offsets[g + 1]]``."""
    residue_bodies, n_chains = assign_bodies(system)
    atom_bodies = residue_bodies[[atom.residue.index for atom in system.topology.atoms]]
    n_bodies, groups = int(atom_bodies.max()) + 1, np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    keys = groups * n_bodies + atom_bodies[atoms]
    part_keys, part_sizes = np.unique(keys, return_counts=True)
    part_bodies, part_counts = part_keys % n_bodies, np.bincount(part_keys // n_bodies)
    first_parts, pair_counts = compute_offsets(part_counts), part_counts[pairs].prod(axis=1)
    columns = np.repeat(np.arange(len(pairs)), pair_counts)
    ranks = np.divmod(expand_ranges(np.zeros_like(pair_counts), pair_counts), part_counts[pairs[columns, 1]])
    part_pairs = np.column_stack([columns, first_parts[pairs[columns]] + np.column_stack(ranks)]).astype(np.int64)
    part_pairs = part_pairs[part_bodies[part_pairs[:, 1]] != part_bodies[part_pairs[:, 2]]]
    if not len(part_pairs):
        return None
    heavy_atoms = np.flatnonzero([is_heavy(atom) for atom in system.topology.atoms])
    body_offsets = compute_offsets(np.bincount(atom_bodies[heavy_atoms], minlength=n_bodies))
    bodies = heavy_atoms[np.argsort(atom_bodies[heavy_atoms], kind="stable")], body_offsets, n_chains
    parts = atoms[np.argsort(keys, kind="stable")], compute_offsets(part_sizes), part_bodies
    return IntermolecularPairs(bodies, parts, part_pairs)
