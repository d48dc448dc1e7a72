"""Unwrapping of disconnected selections along the backbone that connects them: the scaffold.

The fragments alone do not determine which periodic image belongs to the molecule, because the nearest image may
belong to a neighbouring copy.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from distmarkov.arrays import Array
from distmarkov.features.featurizer import Featurizer, make_reference_system
from distmarkov.features.molecules import Molecules
from distmarkov.features.system import System

_JSON_KEYS = ("atoms", "selected", "order", "parents", "edges")


@dataclass(frozen=True, eq=False)
class Scaffold:
    """Hold the selected atoms together with the backbone atoms that connect them.

    Attributes
    ----------
    atoms : ndarray of shape (n_atoms,)
        The indices of the atoms to read from a trajectory file.
    selected_indices : ndarray of shape (n_selected,)
        The indices of the selected atoms in `atoms`.
    molecules : Molecules
        The connectivity of `atoms`.
    """

    atoms: Array
    selected_indices: Array
    molecules: Molecules

    def make_whole(self, xyz: Array, boxes: Array | None) -> Array:
        """Unwrap `xyz` (n_frames, n_atoms, 3) and return the selected atoms, which then need no box."""
        return self.molecules.make_whole(xyz, boxes)[:, self.selected_indices]

    def compute_features(
        self, featurizer: Callable[[Array, Array | None], Array], xyz: Array, boxes: Array | None
    ) -> Array:
        """Apply `featurizer` to the unwrapped selected atoms of `xyz` (n_frames, n_atoms, 3)."""
        xyz = np.ascontiguousarray(self.make_whole(xyz, boxes))
        # The fragments of several chains do not show whether those are bound, so they are measured as assembled.
        if isinstance(featurizer, Featurizer) and featurizer.n_chains == 1 and len(xyz):
            return featurizer.compute_assembled(xyz, boxes)
        return featurizer(xyz, None)

    def to_json(self) -> dict[str, list[int]]:
        """Serialize the scaffold for a store, so that exported structures are unwrapped as the featurized ones were."""
        arrays = self.atoms, self.selected_indices, self.molecules.order, self.molecules.parents, self.molecules.offsets
        hosts = {"hosts": [self.molecules.n_host_atoms]} if self.molecules.n_host_atoms else {}
        return {key: array.tolist() for key, array in zip(_JSON_KEYS, arrays, strict=True)} | hosts

    @classmethod
    def from_json(cls, stored: Mapping[str, object]) -> Self:
        """Deserialize the result of `to_json`."""
        atoms, selected_indices, order, parents, offsets = (np.array(stored[key]) for key in _JSON_KEYS)
        n_host_atoms = int(np.array(stored["hosts"])[0]) if "hosts" in stored else None
        return cls(atoms, selected_indices, Molecules(order, parents, offsets, True, n_host_atoms))


def find_scaffold(system: System, xyz: Array, box: Array | None) -> tuple[Scaffold, System] | None:
    """Return the scaffold and `system` with its structure unwrapped, or None if the selection is connected.

    `xyz` is one frame of the atoms of ``system.with_backbone``.
    """
    extended_system = system.with_backbone
    assert extended_system is not None
    selected_indices = np.searchsorted(extended_system.atoms, system.atoms)
    if len(make_reference_system(system, xyz[selected_indices], box).molecules.offsets) == 2:
        return None
    reference = make_reference_system(extended_system, xyz, box)
    # Every edge along a backbone is short, so a long edge means an invalid frame.
    scaffold = Scaffold(extended_system.atoms, selected_indices, replace(reference.molecules, is_atomistic=True))
    whole_xyz = None if system.xyz is None else scaffold.make_whole(reference.xyz[None], reference.box)[0]
    return scaffold, replace(system, xyz=whole_xyz, box=None)
