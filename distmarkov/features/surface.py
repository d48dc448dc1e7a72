"""The solvent-accessible surface area of each residue."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.frames import make_read_only
from distmarkov.errors import DistmarkovError, require_count
from distmarkov.features.elements import VIRTUAL_SITE, get_element_symbols
from distmarkov.features.table import Feature, FeatureTable, ReferenceSystem, require_number
from distmarkov.jit import compile_fastmath_kernel
from distmarkov.storage.hashing import hash_arrays

_PATCH_SIZE = 32  # the most sphere points that are tested together
_MAX_SPHERE_POINTS = 100_000


def _split_into_patches(points: Array) -> list[Array]:
    """Bisect the (n, 3) `points` along their widest axis, until each compact patch has at most `_PATCH_SIZE`."""
    if len(points) <= _PATCH_SIZE:
        return [points]
    halves = np.array_split(points[np.argsort(points[:, points.var(axis=0).argmax()], kind="stable")], 2)
    return [patch for half in halves for patch in _split_into_patches(half)]


def _build_sphere(n_points: int) -> tuple[Array, Array]:
    """Return the patches (n, 3, _PATCH_SIZE) of mdtraj's golden spiral, and each one's centre, radius and size."""
    y, angles = (2 * np.arange(n_points) + 1) / n_points - 1, np.arange(n_points) * np.pi * (3 - np.sqrt(5))
    radii = np.sqrt(1 - y * y)
    patches = _split_into_patches(np.column_stack([radii * np.cos(angles), y, radii * np.sin(angles)]))
    bounds = [[*p.mean(axis=0), np.linalg.norm(p - p.mean(axis=0), axis=1).max(), len(p)] for p in patches]
    padded = [np.resize(patch, (_PATCH_SIZE, 3)).T for patch in patches]
    return np.ascontiguousarray(padded, np.float32), np.array(bounds, np.float32)


@compile_fastmath_kernel
def _count_exposed_points(caps: Array, n_caps: int, patches: Array, bounds: Array, margins: Array) -> int:
    """Count the sphere points p outside all caps. A row (u, t) of `caps`, with a unit vector u, covers p.u > t."""
    count = 0
    for k in range(len(patches)):
        cx, cy, cz, radius = bounds[k, 0], bounds[k, 1], bounds[k, 2], bounds[k, 3]
        is_buried = False
        for j in range(n_caps):
            if cx * caps[j, 0] + cy * caps[j, 1] + cz * caps[j, 2] - caps[j, 3] > radius:
                is_buried = True
                break
        if is_buried:
            continue
        xs, ys, zs = patches[k, 0], patches[k, 1], patches[k, 2]
        for p in range(len(margins)):
            margins[p] = -1
        for j in range(n_caps):
            x, y, z, threshold = caps[j, 0], caps[j, 1], caps[j, 2], caps[j, 3]
            if cx * x + cy * y + cz * z - threshold > -radius:
                for p in range(len(margins)):
                    margin = xs[p] * x + ys[p] * y + zs[p] * z - threshold
                    margins[p] = margin if margin > margins[p] else margins[p]
        for p in range(int(bounds[k, 4])):
            count += margins[p] <= 0
    return count


@compile_fastmath_kernel
def _sum_exposed_areas(xyz: Array, radii: Array, columns: Array, patches: Array, bounds: Array, out: Array) -> None:
    """Add the exposed area of each atom to its entry of `columns` in `out`. An atom with column -1 only occludes."""
    n, max_radius, point_area = len(radii), radii.max(), 4 * np.pi / bounds[:, 4].sum()
    spheres, caps = np.empty((4, n), np.float32), np.empty((n, 4), np.float32)
    gaps, margins = np.empty(n, np.float32), np.empty(patches.shape[2], np.float32)
    for f in range(len(xyz)):
        order = np.argsort(xyz[f, :, 0])  # the neighbours of an atom are then within a range
        for i in range(n):
            spheres[0, i], spheres[1, i], spheres[2, i] = xyz[f, order[i], 0], xyz[f, order[i], 1], xyz[f, order[i], 2]
            spheres[3, i] = radii[order[i]]
        for i in range(n):
            if columns[order[i]] < 0:
                continue
            x, y, z, radius = spheres[0, i], spheres[1, i], spheres[2, i], spheres[3, i]
            start = np.searchsorted(spheres[0], x - radius - max_radius)
            stop = np.searchsorted(spheres[0], x + radius + max_radius)
            xs, ys, zs, rs = spheres[0, start:], spheres[1, start:], spheres[2, start:], spheres[3, start:]
            for j in range(stop - start):
                gaps[j] = (xs[j] - x) ** 2 + (ys[j] - y) ** 2 + (zs[j] - z) ** 2 - (rs[j] + radius) ** 2
            n_caps = 0
            for j in range(stop - start):
                if gaps[j] < 0:
                    u, v, w = xs[j] - x, ys[j] - y, zs[j] - z
                    square = u * u + v * v + w * w
                    if square > 0:
                        scale = np.float32(1) / np.sqrt(square)
                        caps[n_caps, 0], caps[n_caps, 1], caps[n_caps, 2] = u * scale, v * scale, w * scale
                        caps[n_caps, 3] = (radius * radius + square - rs[j] * rs[j]) * scale / (radius + radius)
                        n_caps += 1
            count = _count_exposed_points(caps, n_caps, patches, bounds, margins)
            out[f, columns[order[i]]] += count * point_area * radius * radius


def _compute_areas(atoms: Array, radii: Array, columns: Array, n_points: int, xyz: Array, boxes: Array | None) -> Array:
    out = np.zeros((len(xyz), columns.max() + 1))
    xyz, radii, columns = map(make_read_only, (np.take(xyz, atoms, axis=1), radii, columns))
    _sum_exposed_areas(xyz, radii, columns, *_build_sphere(n_points), out)
    return out.astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class SolventAccessibleArea(Feature):
    """Compute the solvent-accessible surface area of each residue in nm², with mdtraj's atomic radii.

    Attributes
    ----------
    selection : str or None
        Restricts the columns, and the atoms whose areas they sum. All other atoms still occlude the surface.
    probe_radius : float, default 0.14
        The radius of a solvent molecule in nm.
    n_sphere_points : int, default 960
        The number of points that represent the surface of an atom. Fewer are faster and less precise.

    References
    ----------
    Shrake and Rupley, J. Mol. Biol. 79, 351 (1973).
    """

    name = "sasa"
    selection: str | None = None
    probe_radius: float = 0.14
    n_sphere_points: int = 960

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "probe_radius", require_number("probe_radius", self.probe_radius, 1, "in nm"))
        object.__setattr__(self, "n_sphere_points", require_count("n_sphere_points", self.n_sphere_points))
        if self.n_sphere_points > _MAX_SPHERE_POINTS:
            raise DistmarkovError(f"n_sphere_points={self.n_sphere_points:,} must be at most {_MAX_SPHERE_POINTS:,}.")

    def build_table(self, reference: ReferenceSystem) -> FeatureTable:
        """Build the columns for one system.

        Parameters
        ----------
        reference : ReferenceSystem
            The selected atoms and their reference structure.

        Returns
        -------
        FeatureTable
            The column names, their sites, and the function that computes them.

        Raises
        ------
        DistmarkovError
            If an atom has no known radius, as in a coarse-grained model, or only virtual sites are selected.
        """
        from mdtraj.geometry.sasa import _ATOMIC_RADII

        symbols = get_element_symbols(reference)
        if symbols is None or not {*symbols} <= {*_ATOMIC_RADII, "D", VIRTUAL_SITE}:
            raise DistmarkovError(
                f"Some of the atoms {reference.system.describe()} have no element with a known radius; sasa expected "
                "an atomistic model. Use contacts instead, or a topology that has the elements."
            )
        atoms = np.flatnonzero(np.array(symbols) != VIRTUAL_SITE)
        is_selected = np.isin(atoms, reference.select_atoms(self.selection))
        if not is_selected.any():
            raise DistmarkovError(f"selection={self.selection!r} of sasa matches only virtual sites; expected atoms.")
        radii = [_ATOMIC_RADII["H" if symbols[atom] == "D" else symbols[atom]] + self.probe_radius for atom in atoms]
        atom_residues = reference.atom_residues[atoms[is_selected]]
        columns = np.full(len(atoms), -1)
        residues, first_atoms, columns[is_selected] = np.unique(atom_residues, return_index=True, return_inverse=True)
        arrays, suffix = (atoms, np.array(radii, np.float32), columns), f" ({self.selection})" if self.selection else ""
        return FeatureTable(
            columns=[f"sasa {reference.residue_ids[residue]}{suffix}" for residue in residues.tolist()],
            sites=[reference.sites[atom] for atom in atoms[is_selected][first_atoms].tolist()],
            compute=partial(_compute_areas, *arrays, self.n_sphere_points),
            digest=hash_arrays(arrays),
        )
