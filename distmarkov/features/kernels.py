"""Kernels for torsions, distances and superposition."""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.features.periodic import (
    BROKEN_BOND_LENGTH,
    MAX_UNIMAGED_LENGTH,
    compute_displacement,
    compute_minimum_image,
    invert_box,
)
from distmarkov.jit import compile_fastmath_kernel, compile_kernel

_TILE_SIZE = 64  # frames per tile of the minimum-distance kernel, contiguous for vectorisation
_TORSION_BATCH_SIZE = 512  # torsions per batch, summed over its frames


@compile_fastmath_kernel
def _compute_cos_sin(bonds: Array, size: int, cos_sin: Array, squared_lengths: Array) -> float:
    """Compute the cosine and sine of the torsion, and the sum of squared bond lengths, for `size` columns of `bonds`.

    With bonds a, b and c, the cosine is proportional to (a x b).(b x c) and the sine to |b| a.(b x c), so no angle
    is computed. Return a positive value if any bond may need its minimum image.
    """
    excess = 0.0
    for t in range(size):
        ax, ay, az = np.float64(bonds[0, t]), np.float64(bonds[1, t]), np.float64(bonds[2, t])
        bx, by, bz = np.float64(bonds[3, t]), np.float64(bonds[4, t]), np.float64(bonds[5, t])
        cx, cy, cz = np.float64(bonds[6, t]), np.float64(bonds[7, t]), np.float64(bonds[8, t])
        bb = bx * bx + by * by + bz * bz
        squared_length = ax * ax + ay * ay + az * az + bb + cx * cx + cy * cy + cz * cz
        squared_lengths[t] = squared_length
        excess += squared_length if squared_length > MAX_UNIMAGED_LENGTH**2 else 0.0
        nx, ny, nz = by * cz - bz * cy, bz * cx - bx * cz, bx * cy - by * cx
        cos = (ay * bz - az * by) * nx + (az * bx - ax * bz) * ny + (ax * by - ay * bx) * nz
        sin = (ax * nx + ay * ny + az * nz) * np.sqrt(bb)
        square = cos * cos + sin * sin
        scale = 1 / np.sqrt(square if square > 0 else 1.0)
        # The torsion of collinear atoms is undefined. Use 0, as atan2 does.
        cos_sin[0, t], cos_sin[1, t] = (cos if square > 0 else 1.0) * scale, sin * scale
    return excess


@compile_kernel
def compute_torsions(xyz: Array, boxes: Array, quartets: Array, out: Array) -> int:
    """Write the cosine and sine of each quartet's torsion to adjacent columns of `out`.

    Return the index of the first frame with a bond that remains broken, or -1.
    """
    n = len(quartets)
    batch_frames = max(1, _TORSION_BATCH_SIZE // n)
    # Bonds are gathered for a batch of frames first, so that the arithmetic on them vectorises.
    bonds = np.empty((9, batch_frames * n), np.float32)
    cos_sin, squared_lengths = np.empty((2, batch_frames * n)), np.empty(batch_frames * n)
    inverse, broken_frame, offsets = np.empty((3, 3)), -1, (3 * quartets).astype(np.uint32)
    for start in range(0, len(xyz), batch_frames):
        n_frames = min(batch_frames, len(xyz) - start)
        for f in range(n_frames):
            frame, frame_offset = xyz[start + f].ravel(), np.uint64(f * n)
            for t in range(n):
                i, j, k, m = offsets[t, 0], offsets[t, 1], offsets[t, 2], offsets[t, 3]
                slot = frame_offset + np.uint64(t)
                for axis in (np.uint32(0), np.uint32(1), np.uint32(2)):
                    bonds[axis, slot] = frame[j + axis] - frame[i + axis]
                    bonds[3 + axis, slot] = frame[k + axis] - frame[j + axis]
                    bonds[6 + axis, slot] = frame[m + axis] - frame[k + axis]
        if _compute_cos_sin(bonds, n_frames * n, cos_sin, squared_lengths):
            for index in np.flatnonzero(squared_lengths[: n_frames * n] > MAX_UNIMAGED_LENGTH**2):
                frame_index = start + int(index) // n
                box = boxes[frame_index % len(boxes)]
                has_box = invert_box(box, inverse)
                for row in (0, 3, 6):
                    x, y, z = float(bonds[row, index]), float(bonds[row + 1, index]), float(bonds[row + 2, index])
                    if has_box:
                        x, y, z = compute_minimum_image(box, inverse, x, y, z)
                    bonds[row, index], bonds[row + 1, index], bonds[row + 2, index] = x, y, z
                    if broken_frame < 0 and x * x + y * y + z * z > BROKEN_BOND_LENGTH**2:
                        broken_frame = frame_index
            _compute_cos_sin(bonds, n_frames * n, cos_sin, squared_lengths)
        for f in range(n_frames):
            row_out, cosines, sines = out[start + f], cos_sin[0, f * n :], cos_sin[1, f * n :]
            for t in range(n):
                row_out[2 * t], row_out[2 * t + 1] = cosines[t], sines[t]
    return broken_frame


@compile_kernel
def compute_angle_cosines(xyz: Array, boxes: Array, triplets: Array, out: Array) -> int:
    """Write the cosine of the angle at the middle atom of each triplet to `out`.

    Return the index of the first frame with a bond that remains broken, or -1.
    """
    inverse, broken_frame = np.empty((3, 3)), -1
    for f in range(len(xyz)):
        frame, box = xyz[f], boxes[f % len(boxes)]
        for t in range(len(triplets)):
            x, y, z = compute_displacement(frame, triplets[t, 1], triplets[t, 0])
            u, v, w = compute_displacement(frame, triplets[t, 1], triplets[t, 2])
            if max(x * x + y * y + z * z, u * u + v * v + w * w) > MAX_UNIMAGED_LENGTH**2:
                if invert_box(box, inverse):
                    x, y, z = compute_minimum_image(box, inverse, x, y, z)
                    u, v, w = compute_minimum_image(box, inverse, u, v, w)
                if broken_frame < 0 and max(x * x + y * y + z * z, u * u + v * v + w * w) > BROKEN_BOND_LENGTH**2:
                    broken_frame = f
            norm = np.sqrt((x * x + y * y + z * z) * (u * u + v * v + w * w))
            out[f, t] = min(1.0, max(-1.0, (x * u + y * v + z * w) / norm)) if norm > 0 else 1.0
    return broken_frame


@compile_fastmath_kernel
def compute_atom_distances(xyz: Array, atoms: Array, runs: Array, out: Array) -> None:
    """Write distances between single atoms to `out`. A run (i, j, n) is ``atoms[i]`` to each of ``atoms[j:j + n]``."""
    points = np.empty((3, len(atoms)), np.float32)
    for f in range(len(xyz)):
        for i in range(len(atoms)):
            for axis in range(3):
                points[axis, i] = xyz[f, atoms[i], axis]
        column = 0
        for r in range(len(runs)):
            i, j, n = runs[r, 0], runs[r, 1], runs[r, 2]
            x, y, z = points[0, i], points[1, i], points[2, i]
            xs, ys, zs, target = points[0, j:], points[1, j:], points[2, j:], out[f, column:]
            for k in range(n):
                target[k] = np.sqrt((xs[k] - x) ** 2 + (ys[k] - y) ** 2 + (zs[k] - z) ** 2)
            column += n


@compile_fastmath_kernel
def compute_min_distances(xyz: Array, atoms: Array, offsets: Array, pairs: Array, out: Array) -> None:
    """Write the minimum distance of each pair of groups to `out`. Group g is ``atoms[offsets[g]:offsets[g + 1]]``."""
    tile = np.zeros((len(atoms), 3, _TILE_SIZE), np.float32)
    minima = np.empty((_TILE_SIZE, _TILE_SIZE), np.float32)
    for start in range(0, len(xyz), _TILE_SIZE):
        n_frames = min(_TILE_SIZE, len(xyz) - start)
        for f in range(n_frames):
            for i in range(len(atoms)):
                for axis in range(3):
                    tile[i, axis, f] = xyz[start + f, atoms[i], axis]
        for pair_start in range(0, len(pairs), _TILE_SIZE):
            n_pairs = min(_TILE_SIZE, len(pairs) - pair_start)
            for p in range(n_pairs):
                group_a, group_b, row = pairs[pair_start + p, 0], pairs[pair_start + p, 1], minima[p]
                for f in range(_TILE_SIZE):
                    row[f] = np.inf
                for i in range(offsets[group_a], offsets[group_a + 1]):
                    for j in range(offsets[group_b], offsets[group_b + 1]):
                        a, b = tile[i], tile[j]
                        for f in range(_TILE_SIZE):
                            u, v, w = a[0, f] - b[0, f], a[1, f] - b[1, f], a[2, f] - b[2, f]
                            square = u * u + v * v + w * w
                            row[f] = square if square < row[f] else row[f]
                for f in range(_TILE_SIZE):
                    row[f] = np.sqrt(row[f])
            for f in range(n_frames):
                target = out[start + f, pair_start : pair_start + n_pairs]
                for p in range(n_pairs):
                    target[p] = minima[p, f]


@compile_fastmath_kernel
def _find_optimal_quaternion(s: Array, matrix: Array, square: Array) -> tuple[float, float, float, float]:
    """Return the quaternion of the optimal rotation, given s[i, j] = sum of frame_i reference_j (Horn, 1987).

    It is the leading eigenvector of a 4 x 4 matrix. Repeated squaring to rank one converges even if eigenvalues
    are nearly degenerate, as they are for long, thin molecules. `matrix` and `square` are 4 x 4 scratch arrays.
    """
    shift = 1e-30
    for i in range(3):
        for j in range(3):
            shift += 3 * s[i, j] ** 2
    shift = np.sqrt(shift)  # no eigenvalue lies below minus this
    trace = s[0, 0] + s[1, 1] + s[2, 2]
    matrix[0, 0] = (shift + trace) / (4 * shift)
    for i in range(3):
        j, k = (i + 1) % 3, (i + 2) % 3
        matrix[0, i + 1] = matrix[i + 1, 0] = (s[j, k] - s[k, j]) / (4 * shift)
        matrix[j + 1, k + 1] = matrix[k + 1, j + 1] = (s[j, k] + s[k, j]) / (4 * shift)
        matrix[i + 1, i + 1] = (shift + 2 * s[i, i] - trace) / (4 * shift)
    for _ in range(50):
        for i in range(4):
            a, b, c, d = matrix[i, 0], matrix[i, 1], matrix[i, 2], matrix[i, 3]
            for j in range(4):
                square[i, j] = a * matrix[0, j] + b * matrix[1, j] + c * matrix[2, j] + d * matrix[3, j]
        trace = square[0, 0] + square[1, 1] + square[2, 2] + square[3, 3]
        scale = 1 / trace
        for i in range(4):
            for j in range(4):
                matrix[i, j] = square[i, j] * scale
        if trace > 1 - 1e-5:
            break
    pivot = 0
    for i in range(1, 4):
        if matrix[i, i] > matrix[pivot, pivot]:
            pivot = i
    a, b, c, d = matrix[pivot, 0], matrix[pivot, 1], matrix[pivot, 2], matrix[pivot, 3]
    scale = 1 / np.sqrt(a * a + b * b + c * c + d * d)
    return a * scale, b * scale, c * scale, d * scale


@compile_fastmath_kernel
def superpose_atoms(xyz: Array, fit_atoms: Array, target: Array, center: Array, atoms: Array, out: Array) -> None:
    """Superpose `fit_atoms` on `target` + `center` by least squares, and write the transformed `atoms` to `out`.

    `target` has shape (len(fit_atoms), 3) and zero mean. `out` has shape (n_frames, 3 * len(atoms)).
    """
    s, matrix, square = np.empty((3, 3)), np.empty((4, 4)), np.empty((4, 4))
    for f in range(len(xyz)):
        frame = xyz[f]
        mx = my = mz = xx = xy = xz = yx = yy = yz = zx = zy = zz = 0.0
        for i in range(len(fit_atoms)):
            x, y, z = (
                np.float64(frame[fit_atoms[i], 0]),
                np.float64(frame[fit_atoms[i], 1]),
                np.float64(frame[fit_atoms[i], 2]),
            )
            u, v, w = target[i, 0], target[i, 1], target[i, 2]
            mx, my, mz = mx + x, my + y, mz + z
            xx, xy, xz = xx + x * u, xy + x * v, xz + x * w
            yx, yy, yz = yx + y * u, yy + y * v, yz + y * w
            zx, zy, zz = zx + z * u, zy + z * v, zz + z * w
        mx, my, mz = mx / len(fit_atoms), my / len(fit_atoms), mz / len(fit_atoms)
        s[0, 0], s[0, 1], s[0, 2] = xx, xy, xz
        s[1, 0], s[1, 1], s[1, 2] = yx, yy, yz
        s[2, 0], s[2, 1], s[2, 2] = zx, zy, zz
        a, b, c, d = _find_optimal_quaternion(s, matrix, square)
        xx, xy, xz = a * a + b * b - c * c - d * d, 2 * (b * c - a * d), 2 * (b * d + a * c)
        yx, yy, yz = 2 * (b * c + a * d), a * a - b * b + c * c - d * d, 2 * (c * d - a * b)
        zx, zy, zz = 2 * (b * d - a * c), 2 * (c * d + a * b), a * a - b * b - c * c + d * d
        u, v, w, row = center[0], center[1], center[2], out[f]
        for i in range(len(atoms)):
            x, y, z = frame[atoms[i], 0] - mx, frame[atoms[i], 1] - my, frame[atoms[i], 2] - mz
            row[3 * i] = xx * x + xy * y + xz * z + u
            row[3 * i + 1] = yx * x + yy * y + yz * z + v
            row[3 * i + 2] = zx * x + zy * y + zz * z + w
