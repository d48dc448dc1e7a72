"""Kernels for RMSD, native contacts, centres of mass and the radius of gyration."""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.features.kernels import _find_optimal_quaternion
from distmarkov.jit import compile_fastmath_kernel

_MAX_EXPONENT = 60.0  # its exponential and the reciprocal of that are normal float32 numbers


@compile_fastmath_kernel
def gather_atoms(xyz: Array, atoms: Array, out: Array) -> None:
    """Copy ``xyz[:, atoms]`` to `out`, several times faster than NumPy's indexing."""
    for f in range(len(xyz)):
        frame, row = xyz[f], out[f]
        for i in range(len(atoms)):
            atom = atoms[i]
            row[i, 0], row[i, 1], row[i, 2] = frame[atom, 0], frame[atom, 1], frame[atom, 2]


@compile_fastmath_kernel
def compute_rmsd(xyz: Array, atoms: Array, target: Array, out: Array) -> None:
    """Write the minimum RMSD of `atoms` from `target`, of shape (3, len(atoms)) and zero mean, to `out`."""
    s, matrix, square = np.empty((3, 3)), np.empty((4, 4)), np.empty((4, 4))
    n, target_square, points = len(atoms), np.sum(target * target), np.empty((3, len(atoms)), np.float32)
    for f in range(len(xyz)):
        frame = xyz[f]
        for i in range(n):  # gathered first, so that the sums vectorise
            atom = atoms[i]
            points[0, i], points[1, i], points[2, i] = frame[atom, 0], frame[atom, 1], frame[atom, 2]
        total = target_square
        for axis in range(3):
            first = second = su = sv = sw = 0.0
            for i in range(n):
                x = np.float64(points[axis, i])
                first, second = first + x, second + x * x
                su, sv, sw = su + x * target[0, i], sv + x * target[1, i], sw + x * target[2, i]
            s[axis, 0], s[axis, 1], s[axis, 2] = su, sv, sw
            total += second - first * first / n
        a, b, c, d = _find_optimal_quaternion(s, matrix, square)
        overlap = (
            (a * a + b * b - c * c - d * d) * s[0, 0]
            + (a * a - b * b + c * c - d * d) * s[1, 1]
            + (a * a - b * b - c * c + d * d) * s[2, 2]
            + 2 * a * (b * (s[1, 2] - s[2, 1]) + c * (s[2, 0] - s[0, 2]) + d * (s[0, 1] - s[1, 0]))
            + 2 * (b * c * (s[0, 1] + s[1, 0]) + b * d * (s[0, 2] + s[2, 0]) + c * d * (s[1, 2] + s[2, 1]))
        )
        out[f] = np.sqrt(max(total - 2 * overlap, 0.0) / n)


@compile_fastmath_kernel
def compute_contact_exponents(xyz: Array, pairs: Array, thresholds: Array, beta: float, out: Array) -> None:
    """Write ``beta * (distance - threshold)`` of each of the (n, 2) atom `pairs` to `out` (n_frames, n)."""
    scale, limit = np.float32(beta), np.float32(_MAX_EXPONENT)
    for f in range(len(xyz)):
        frame, row = xyz[f], out[f]
        for p in range(len(pairs)):
            i, j = pairs[p, 0], pairs[p, 1]
            x, y, z = frame[i, 0] - frame[j, 0], frame[i, 1] - frame[j, 1], frame[i, 2] - frame[j, 2]
            row[p] = x * x + y * y + z * z
        for p in range(len(pairs)):
            exponent = scale * (np.sqrt(row[p]) - thresholds[p])
            exponent = exponent if exponent < limit else limit
            row[p] = exponent if exponent > -limit else -limit


@compile_fastmath_kernel
def compute_centers(xyz: Array, atoms: Array, offsets: Array, weights: Array, out: Array) -> None:
    """Write the weighted sum of each group's positions to `out`. Group g is ``atoms[offsets[g]:offsets[g + 1]]``."""
    for f in range(len(xyz)):
        frame = xyz[f]
        for g in range(len(offsets) - 1):
            x = y = z = 0.0
            for i in range(offsets[g], offsets[g + 1]):
                atom, weight = atoms[i], weights[i]
                x, y, z = x + weight * frame[atom, 0], y + weight * frame[atom, 1], z + weight * frame[atom, 2]
            out[f, g, 0], out[f, g, 1], out[f, g, 2] = x, y, z


@compile_fastmath_kernel
def compute_gyration_radius(xyz: Array, atoms: Array, weights: Array, out: Array) -> None:
    """Write the radius of gyration of `atoms`, whose `weights` sum to 1, to `out`."""
    for f in range(len(xyz)):
        frame = xyz[f]
        mx = my = mz = square = 0.0
        for i in range(len(atoms)):
            atom, weight = atoms[i], weights[i]
            x, y, z = np.float64(frame[atom, 0]), np.float64(frame[atom, 1]), np.float64(frame[atom, 2])
            mx, my, mz = mx + weight * x, my + weight * y, mz + weight * z
            square += weight * (x * x + y * y + z * z)
        out[f] = np.sqrt(max(square - mx * mx - my * my - mz * mz, 0.0))
