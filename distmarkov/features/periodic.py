"""Kernels for periodic boxes: minimum images, and unwrapping of molecules.

The box is applied only to atoms that should be close and are not. A frame whose molecules are whole is therefore
unchanged, even if a fit has rotated it relative to its box.
"""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.jit import compile_kernel

type Vector = tuple[float, float, float]

MAX_UNIMAGED_LENGTH = 0.5  # nm; in a valid box, a shorter vector equals its minimum image
BROKEN_BOND_LENGTH = 1.0  # nm; no bond is this long
CONTACT_DISTANCE = 0.8  # nm between the sampled atoms of molecules in contact

_MAX_ANCHOR_DISTANCE = 1.2  # nm between a molecule's anchor atoms, while it is bound as in the reference
_MIN_BOX_WIDTH = 1.05  # nm; programs write a box of 1 nm or 1 Å as a placeholder, and no simulation is so small
_MAX_LIGAND_ATOMS = 100
_MAX_CELL_INDEX = 1e9
_MAX_FIXED_SAMPLES = 512
_MAX_MOBILE_SAMPLES = 32


@compile_kernel
def invert_box(box: Array, inverse: Array) -> bool:
    """Write the reciprocal vectors of `box` to the rows of `inverse`. Return False for a placeholder box."""
    for i in range(3):
        j, k = (i + 1) % 3, (i + 2) % 3
        for x in range(3):
            y, z = (x + 1) % 3, (x + 2) % 3
            inverse[i, x] = box[j, y] * box[k, z] - box[j, z] * box[k, y]
    volume = box[0, 0] * inverse[0, 0] + box[0, 1] * inverse[0, 1] + box[0, 2] * inverse[0, 2]
    for i in range(3):
        for x in range(3):
            inverse[i, x] /= volume
        # A reciprocal vector's length is one over the box's width. An empty box gives NaN, which fails too.
        if not inverse[i, 0] ** 2 + inverse[i, 1] ** 2 + inverse[i, 2] ** 2 < _MIN_BOX_WIDTH**-2:
            return False
    return True


@compile_kernel
def _translate_vector(box: Array, a: float, b: float, c: float, x: float, y: float, z: float) -> Vector:
    """Subtract `a`, `b` and `c` times the box vectors from (x, y, z)."""
    return (
        x - (a * box[0, 0] + b * box[1, 0] + c * box[2, 0]),
        y - (a * box[0, 1] + b * box[1, 1] + c * box[2, 1]),
        z - (a * box[0, 2] + b * box[1, 2] + c * box[2, 2]),
    )


@compile_kernel
def _compute_fractions(inverse: Array, x: float, y: float, z: float) -> Vector:
    return (
        inverse[0, 0] * x + inverse[0, 1] * y + inverse[0, 2] * z,
        inverse[1, 0] * x + inverse[1, 1] * y + inverse[1, 2] * z,
        inverse[2, 0] * x + inverse[2, 1] * y + inverse[2, 2] * z,
    )


@compile_kernel
def compute_inverse_widths(inverse: Array) -> Vector:
    """Return the reciprocal of the box's width along each of its vectors."""
    return (
        np.sqrt(inverse[0, 0] ** 2 + inverse[0, 1] ** 2 + inverse[0, 2] ** 2),
        np.sqrt(inverse[1, 0] ** 2 + inverse[1, 1] ** 2 + inverse[1, 2] ** 2),
        np.sqrt(inverse[2, 0] ** 2 + inverse[2, 1] ** 2 + inverse[2, 2] ** 2),
    )


@compile_kernel
def _find_cell_range(fraction: float, radius: float) -> tuple[int, int]:
    """Return the start and stop of the integers within `radius` of `fraction`; an empty range for NaN or infinity."""
    if not abs(fraction) + radius < _MAX_CELL_INDEX:
        return 0, 0
    return int(np.ceil(fraction - radius)), int(np.floor(fraction + radius)) + 1


@compile_kernel
def compute_minimum_image(box: Array, inverse: Array, x: float, y: float, z: float) -> Vector:
    """Return the shortest periodic image of a vector, in any triclinic box.

    Rounding the fractional coordinates gives an image of length r. A shorter one has fractional coordinates of at most
    r over the box's width along each axis, so only those cells are searched.
    """
    fa, fb, fc = _compute_fractions(inverse, x, y, z)
    image = _translate_vector(box, np.rint(fa), np.rint(fb), np.rint(fc), x, y, z)
    min_square = image[0] ** 2 + image[1] ** 2 + image[2] ** 2
    if min_square < MAX_UNIMAGED_LENGTH**2:
        return image
    radius, (ka, kb, kc) = np.sqrt(min_square), compute_inverse_widths(inverse)
    (a0, a1), (b0, b1) = _find_cell_range(fa, radius * ka), _find_cell_range(fb, radius * kb)
    c0, c1 = _find_cell_range(fc, radius * kc)
    for a in range(a0, a1):
        for b in range(b0, b1):
            for c in range(c0, c1):
                u, v, w = _translate_vector(box, float(a), float(b), float(c), x, y, z)
                if u * u + v * v + w * w < min_square:
                    min_square, image = u * u + v * v + w * w, (u, v, w)
    return image


@compile_kernel
def compute_displacement(frame: Array, start: int, end: int) -> tuple[float, float, float]:
    """Return the vector from atom `start` to atom `end`, in float64."""
    return (
        np.float64(frame[end, 0]) - frame[start, 0],
        np.float64(frame[end, 1]) - frame[start, 1],
        np.float64(frame[end, 2]) - frame[start, 2],
    )


@compile_kernel
def compute_bounding_sphere(frame: Array, atoms: Array, start: int, stop: int) -> tuple[int, float]:
    """Return the middle one of ``atoms[start:stop]``, and its largest distance to the others."""
    center, max_square = atoms[(start + stop) // 2], 0.0
    for i in range(start, stop):
        x, y, z = compute_displacement(frame, center, atoms[i])
        max_square = max(max_square, x * x + y * y + z * z)
    return center, np.sqrt(max_square)


@compile_kernel
def has_other_image(box: Array, inverse: Array, inverse_widths: Vector, vector: Vector, radius: float) -> bool:
    """Test whether an image of `vector`, other than itself, is shorter than `radius`."""
    (x, y, z), (ka, kb, kc) = vector, inverse_widths
    fa, fb, fc = _compute_fractions(inverse, x, y, z)
    (a0, a1), (b0, b1) = _find_cell_range(fa, radius * ka), _find_cell_range(fb, radius * kb)
    c0, c1 = _find_cell_range(fc, radius * kc)
    n_images = 0
    for a in range(a0, a1):
        for b in range(b0, b1):
            for c in range(c0, c1):
                u, v, w = _translate_vector(box, float(a), float(b), float(c), x, y, z)
                n_images += (a != 0 or b != 0 or c != 0) and u * u + v * v + w * w < radius**2
    return n_images > 0


@compile_kernel
def find_closest_image(
    frame: Array, box: Array, inverse: Array, fixed_atoms: Array, mobile_atoms: Array, distance: float
) -> tuple[float, Vector]:
    """Return the minimum distance between two sets of atoms over all images, and the shift of `mobile_atoms` to it.

    Only distances below `distance` are searched. If there is none, return `distance` and a shift of zero.
    """
    fixed_center, fixed_radius = compute_bounding_sphere(frame, fixed_atoms, 0, len(fixed_atoms))
    center, radius = compute_bounding_sphere(frame, mobile_atoms, 0, len(mobile_atoms))
    shift, (ka, kb, kc) = (0.0, 0.0, 0.0), compute_inverse_widths(inverse)
    x, y, z = compute_displacement(frame, fixed_center, center)
    u, v, w = compute_minimum_image(box, inverse, x, y, z)
    if u * u + v * v + w * w < distance**2:  # this bounds the number of cells to search
        distance, shift = np.sqrt(u * u + v * v + w * w), (u - x, v - y, w - z)
    (fa, fb, fc), limit = _compute_fractions(inverse, x, y, z), distance + radius + fixed_radius
    (a0, a1), (b0, b1) = _find_cell_range(fa, limit * ka), _find_cell_range(fb, limit * kb)
    c0, c1 = _find_cell_range(fc, limit * kc)
    for a in range(a0, a1):
        for b in range(b0, b1):
            for c in range(c0, c1):
                sx, sy, sz = _translate_vector(box, float(a), float(b), float(c), 0.0, 0.0, 0.0)
                if (x + sx) ** 2 + (y + sy) ** 2 + (z + sz) ** 2 > (distance + radius + fixed_radius) ** 2:
                    continue
                for fixed in fixed_atoms:
                    u, v, w = compute_displacement(frame, fixed, center)
                    if (u + sx) ** 2 + (v + sy) ** 2 + (w + sz) ** 2 < (distance + radius) ** 2:
                        for atom in mobile_atoms:
                            u, v, w = compute_displacement(frame, fixed, atom)
                            square = (u + sx) ** 2 + (v + sy) ** 2 + (w + sz) ** 2
                            if square < distance**2:
                                distance, shift = np.sqrt(square), (sx, sy, sz)
    return distance, shift


@compile_kernel
def _find_image_shift(
    frame: Array, box: Array, inverse: Array, fixed_atoms: Array, mobile_atoms: Array, anchor: int, is_host: bool
) -> Vector:
    """Return the lattice vector that moves `mobile_atoms` next to `fixed_atoms`."""
    is_ligand = not is_host and len(mobile_atoms) <= _MAX_LIGAND_ATOMS
    max_square = (CONTACT_DISTANCE if is_ligand else _MAX_ANCHOR_DISTANCE) ** 2
    x, y, z = compute_displacement(frame, anchor, mobile_atoms[0])
    if anchor >= 0 and x * x + y * y + z * z < max_square:
        return 0.0, 0.0, 0.0
    u, v, w = compute_minimum_image(box, inverse, x, y, z)
    is_bound, shift = anchor >= 0 and u * u + v * v + w * w < max_square, (u - x, v - y, w - z)
    # A chain at its reference position is bound there, even if it is also in contact with a periodic image.
    # A ligand may have moved to another pocket, so an image at its reference position may be a coincidence.
    if is_bound and len(mobile_atoms) > _MAX_LIGAND_ATOMS:
        return shift
    fixed_step, mobile_step = len(fixed_atoms) // _MAX_FIXED_SAMPLES + 1, len(mobile_atoms) // _MAX_MOBILE_SAMPLES + 1
    for i in range(0, len(mobile_atoms), mobile_step):
        for j in range(0, len(fixed_atoms), fixed_step):
            u, v, w = compute_displacement(frame, fixed_atoms[j], mobile_atoms[i])
            if u * u + v * v + w * w < CONTACT_DISTANCE**2:
                return 0.0, 0.0, 0.0
    if is_bound:
        return shift
    if len(mobile_atoms) > _MAX_LIGAND_ATOMS:  # the search over all atoms of two chains would dominate the cost
        fixed_atoms, mobile_atoms = fixed_atoms[::fixed_step].copy(), mobile_atoms[::mobile_step].copy()
    return find_closest_image(frame, box, inverse, fixed_atoms, mobile_atoms, np.inf)[1]


@compile_kernel
def unwrap_molecules(xyz: Array, boxes: Array, order: Array, parents: Array, offsets: Array, n_host_atoms: int) -> int:
    """Make molecules whole in place, and move each next to the preceding ones among ``order[:n_host_atoms]``, if any.

    Molecule m consists of the atoms ``order[offsets[m]:offsets[m + 1]]``. The entry of an atom in `parents` is a
    bonded atom earlier in `order` or, for a molecule's first atom, its contact in the reference structure or -1.
    Return the index of the first frame with a bond that remains broken, or -1.
    """
    inverse, broken_frame = np.empty((3, 3)), -1
    for f in range(len(xyz)):
        frame, box = xyz[f], boxes[f % len(boxes)]
        is_periodic = invert_box(box, inverse)
        for m in range(len(offsets) - 1):
            start, stop = offsets[m], offsets[m + 1]
            for i in range(start + 1, stop):
                atom = order[i]
                x, y, z = compute_displacement(frame, parents[i], atom)
                if x * x + y * y + z * z > MAX_UNIMAGED_LENGTH**2:
                    u, v, w = compute_minimum_image(box, inverse, x, y, z) if is_periodic else (x, y, z)
                    frame[atom, 0] += u - x
                    frame[atom, 1] += v - y
                    frame[atom, 2] += w - z
                    if broken_frame < 0 and u * u + v * v + w * w > BROKEN_BOND_LENGTH**2:
                        broken_frame = f
            if m > 0 and is_periodic and n_host_atoms:
                hosts, is_host = order[: min(start, n_host_atoms)], start < n_host_atoms
                x, y, z = _find_image_shift(frame, box, inverse, hosts, order[start:stop], parents[start], is_host)
                if x != 0 or y != 0 or z != 0:
                    for i in range(start, stop):
                        frame[order[i], 0] += x
                        frame[order[i], 1] += y
                        frame[order[i], 2] += z
    return broken_frame
