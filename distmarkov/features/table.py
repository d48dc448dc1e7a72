"""The base class of features, the reference system that a feature takes, and the table of columns that it builds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from numbers import Real
from typing import ClassVar, Self

import numpy as np

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError, format_suggestion, format_value
from distmarkov.features.molecules import Molecules, find_molecules
from distmarkov.features.residues import is_heavy, label_residues
from distmarkov.features.system import System


@dataclass(frozen=True, eq=False)
class ReferenceSystem:
    """Pair a system with its reference structure.

    Attributes
    ----------
    system : System
        The selected atoms.
    xyz : ndarray of shape (n_selected, 3)
        The coordinates as read, in nm. Molecules may be broken across the box.
    box : ndarray of shape (3, 3) or None
        The box vectors as rows, in nm.
    peptide_bonds : dict of int to int
        The peptide bonds: the index of the residue of the N, by that of the residue of the C.
    sites : list of str
        The site of each atom.
    """

    system: System
    xyz: Array
    box: Array | None
    peptide_bonds: dict[int, int]
    sites: list[str]

    @cached_property
    def molecules(self) -> Molecules:
        """Return the connectivity with which frames are made whole."""
        return find_molecules(self.system.topology, self.xyz, self.box)

    @cached_property
    def whole_xyz(self) -> Array:
        """Return `xyz` made whole, and rounded to four decimals so that it is unchanged by text serialization."""
        return self.molecules.make_whole(self.xyz[None], self.box).squeeze(0).astype(float).round(4)

    @cached_property
    def residue_ids(self) -> list[str]:
        """Return ``chain:number`` for each residue. Column names use these, so that a mutant has the same columns."""
        numbers = [str(residue.resSeq) for residue in self.system.topology.residues]
        return label_residues(self.system.chains, numbers, self.system.primary_residues)

    @cached_property
    def atom_residues(self) -> Array:
        """Return the index of each atom's primary residue."""
        return np.array([self.system.primary_residues[atom.residue.index] for atom in self.system.topology.atoms])

    @cached_property
    def heavy_mask(self) -> Array:
        """Return the boolean mask of heavy atoms."""
        return np.array([is_heavy(atom) for atom in self.system.topology.atoms])

    def select_atoms(self, selection: str | None) -> Array:
        """Return the indices of the atoms that match `selection`, or of all atoms if it is None."""
        return np.arange(len(self.xyz)) if selection is None else self.system.select_atoms(selection)

    def select_residues(self, selection: str | None) -> list[int]:
        """Return the sorted indices of the residues that have an atom in `selection`."""
        residues = {self.system.topology.atom(atom).residue.index for atom in self.select_atoms(selection).tolist()}
        return sorted({self.system.primary_residues[residue] for residue in residues})


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """Hold the columns of one feature for one system.

    Attributes
    ----------
    columns, sites : list of str
        The name and the site of each column.
    compute : callable
        Maps coordinates (n_frames, n_atoms, 3) and boxes to float32 values (n_frames, n_columns).
    digest : str
        A hash of the inputs that determine the values.
    needs_whole_molecules : bool
        Whether `compute` requires molecules to be made whole first.
    uses_reference : bool
        Whether the columns depend on the reference structure.
    notes : list of str
        Messages for the user.
    extra_sites : dict of str to ndarray
        The atoms of each site that this feature adds to those of the system.
    uses_boxes : bool
        Whether `compute` takes the boxes even after molecules were made whole.
    """

    columns: list[str]
    sites: list[str]
    compute: partial[Array]
    digest: str
    needs_whole_molecules: bool = True
    uses_reference: bool = False
    notes: list[str] = field(default_factory=list)
    extra_sites: dict[str, Array] = field(default_factory=dict)
    uses_boxes: bool = False


@dataclass(frozen=True, kw_only=True)
class Feature(ABC):
    """Specify a type of feature and its options, independently of any molecule.

    Attributes
    ----------
    name : str
        The name by which ``features=`` and pipeline files refer to the type.
    """

    name: ClassVar[str]

    def __new__(cls, *_: object, **options: object) -> Self:
        valid_keys = [option.name for option in fields(cls)]
        for key in (key for key in options if key not in valid_keys):
            raise DistmarkovError(f"The feature {cls.name} has no option {key!r}. {format_suggestion(key, valid_keys)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for option in fields(self):
            if option.type == str | None and not isinstance(value := getattr(self, option.name), str | None):
                raise DistmarkovError(f"{option.name} of {self.name} is {format_value(value)}; expected a string.")

    @abstractmethod
    def build_table(self, reference: ReferenceSystem) -> FeatureTable:
        """Build the columns of this feature for one system.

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
            If the system lacks the atoms that the feature requires.
        """

    def to_dict(self) -> dict[str, object]:
        """Return the feature's name and options, in the form that a pipeline file uses.

        Returns
        -------
        dict of str to JSON values
            The key ``name`` and every option that is not None.
        """
        values = {option.name: getattr(self, option.name) for option in fields(self)}
        return {"name": self.name} | {key: value for key, value in values.items() if value is not None}


def require_number(option: str, value: object, maximum: float, unit: str) -> float:
    """Validate that `value`, the value of `option`, is above 0 and at most `maximum`, and return it as a float."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= maximum:
        raise DistmarkovError(f"{option}={format_value(value)} must be above 0 and at most {maximum:g}, {unit}.")
    return float(value)
