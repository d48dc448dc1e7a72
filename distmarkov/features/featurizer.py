"""Parsing of feature specifications, and construction of the function that computes them from coordinates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError, format_items, require_choice
from distmarkov.features.bonds import ExpectedBonds, find_expected_bonds
from distmarkov.features.centers import CenterOfMassDistances
from distmarkov.features.collective import RMSD, NativeContacts, RadiusOfGyration
from distmarkov.features.coverage import choose_default_features, describe_unmeasured_molecules
from distmarkov.features.dssp import SecondaryStructure
from distmarkov.features.function import Custom, FeatureFunction
from distmarkov.features.molecules import Molecules, find_peptide_bonds
from distmarkov.features.named_angles import Angles
from distmarkov.features.pairs import Contacts, Distances, InverseDistances
from distmarkov.features.sites import Sites, assign_atom_sites, compute_site_atom_ranges, get_site_members
from distmarkov.features.superposition import Positions
from distmarkov.features.surface import SolventAccessibleArea
from distmarkov.features.system import System
from distmarkov.features.table import Feature, FeatureTable, ReferenceSystem
from distmarkov.features.torsions import BackboneTorsions, NucleicTorsions, SidechainTorsions

type FeatureSpec = str | Feature | type[Feature] | Mapping[str, object] | FeatureFunction
type FeatureSpecs = FeatureSpec | Sequence[FeatureSpec] | None

_FEATURE_CLASSES: dict[str, type[Feature]] = {
    cls.name: cls
    for cls in (BackboneTorsions, SidechainTorsions, Positions, Distances, Contacts, SecondaryStructure, Custom)
}
_FEATURE_CLASSES |= {
    cls.name: cls for cls in (RMSD, NativeContacts, CenterOfMassDistances, RadiusOfGyration, SolventAccessibleArea)
}
_FEATURE_CLASSES |= {cls.name: cls for cls in (NucleicTorsions, Angles, InverseDistances)}


def parse_features(features: FeatureSpecs) -> list[Feature]:
    """Convert feature specifications to validated `Feature` objects.

    Parameters
    ----------
    features : str, Feature, mapping, callable, list of these, or None
        A mapping holds a ``name`` and options. A callable is the function of a `custom` feature.

    Returns
    -------
    list of Feature
        One object for each specification. None gives an empty list, which selects the default feature.

    Raises
    ------
    DistmarkovError
        If `features` is an empty list, or a name or an option is invalid.

    Examples
    --------
    >>> parse_features(["positions", {"name": "distances", "scheme": "closest"}])[1].scheme
    'closest'
    """
    if not isinstance(features, list | tuple):
        return [] if features is None else [_parse_feature(features)]
    if not features:
        raise DistmarkovError("features is empty; expected at least one feature, such as 'backbone_torsions'.")
    return [_parse_feature(feature) for feature in features]


def _parse_feature(spec: object) -> Feature:
    if isinstance(spec, Feature):
        return spec
    if isinstance(spec, type) and issubclass(spec, Feature):
        spec = spec.name
    if callable(spec):
        return Custom(spec)
    options = {str(key): value for key, value in spec.items()} if isinstance(spec, Mapping) else {"name": spec}
    if "name" not in options:
        raise DistmarkovError(f"The feature with keys [{format_items(options)}] has no name. Add name = 'distances'.")
    cls = _FEATURE_CLASSES[require_choice("feature", options.pop("name"), _FEATURE_CLASSES)]
    return cls(**({"function": None} if cls is Custom else {}) | options)


@dataclass(frozen=True, eq=False, repr=False)
class Featurizer:
    """Compute the features of one system when called with coordinates.

    It holds only arrays, so it is cheap to pickle, unless DSSP or a custom function needs the topology.

    Attributes
    ----------
    columns, sites : list of str
        The name and the site of each column.
    notes : list of str
        Messages about chain gaps, subsampled pairs and the choice of a default feature.
    recipe : dict of str to JSON values
        The specification of the columns. Equal recipes give equal columns. If they depend on a structure,
        ``recipe["reference"]`` holds its coordinates, which `make_featurizer` accepts as `reference_xyz`.
        ``recipe["site_atoms"]`` maps each site to its [start, stop] ranges of selected atoms.
    n_atoms : int
        The number of selected atoms.
    tables : list of FeatureTable
        The columns of each feature, in order.
    molecules : Molecules or None
        The connectivity used to make molecules whole, or None if no feature requires that.
    bonds : ExpectedBonds
        The bonds whose lengths are validated in the first frame of each block.
    n_chains : int
        The number of polymer chains with selected atoms.
    """

    columns: list[str]
    sites: list[str]
    notes: list[str]
    recipe: dict[str, object]
    n_atoms: int
    tables: list[FeatureTable]
    molecules: Molecules | None
    bonds: ExpectedBonds
    n_chains: int

    def __call__(self, xyz: Array, boxes: Array | None = None) -> Array:
        """Compute the features of a block of frames.

        Parameters
        ----------
        xyz : ndarray of shape (n_frames, n_atoms, 3)
            The coordinates of the selected atoms, in nm.
        boxes : ndarray of shape (n_frames, 3, 3), optional
            The box vectors as rows, in nm.

        Returns
        -------
        ndarray of shape (n_frames, n_columns)
            The features, as float32.

        Raises
        ------
        DistmarkovError
            If a shape is wrong, the bond lengths contradict the topology, or a molecule cannot be made whole.
        """
        xyz, boxes_shape = np.asarray(xyz, np.float32), None if boxes is None else np.shape(boxes)
        if xyz.shape[1:] != (self.n_atoms, 3) or boxes_shape not in (None, (len(xyz), 3, 3)):
            raise DistmarkovError(
                f"xyz has shape {xyz.shape} and boxes {boxes_shape}; "
                f"expected (frames, {self.n_atoms}, 3), and (frames, 3, 3) or None."
            )
        if not len(xyz):
            return np.empty((0, len(self.columns)), np.float32)
        if self.molecules is not None:
            return self.compute_assembled(self.molecules.make_whole(xyz, boxes), boxes)
        return self._compute_tables(xyz, [boxes] * len(self.tables))

    def compute_assembled(self, xyz: Array, boxes: Array | None) -> Array:
        """Compute the features of frames whose molecules are already whole and whose complexes are assembled.

        Parameters
        ----------
        xyz : ndarray of shape (n_frames, n_atoms, 3)
            The float32 coordinates of at least one frame, in nm.
        boxes : ndarray of shape (n_frames, 3, 3) or None
            The box vectors as rows, in nm. They apply only to distances between unbound molecules.

        Returns
        -------
        ndarray of shape (n_frames, n_columns)
            The features, as float32.
        """
        return self._compute_tables(xyz, [boxes if table.uses_boxes else None for table in self.tables])

    def _compute_tables(self, xyz: Array, table_boxes: list[Array | None]) -> Array:
        self.bonds.validate_frame(xyz[0])
        blocks = [table.compute(xyz, boxes) for table, boxes in zip(self.tables, table_boxes, strict=True)]
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)

    def __repr__(self) -> str:
        return f"Featurizer of {len(self.columns):,} columns in {len(set(self.sites)):,} sites"


def make_reference_system(
    system: System, xyz: Array | None = None, box: Array | None = None, sites: Sites = "residues"
) -> ReferenceSystem:
    """Pair `system` with the topology file's structure, or with the frame `xyz` if that has more peptide bonds.

    The topology file is preferred because it does not depend on the order of the trajectory files.
    """
    if xyz is not None and np.shape(xyz) != (len(system.atoms), 3):
        raise DistmarkovError(f"reference_xyz has shape {np.shape(xyz)}; expected ({len(system.atoms)}, 3).")
    atom_sites = assign_atom_sites(system, sites)
    structures = [] if system.xyz is None else [(system.xyz, box if system.box is None else system.box)]
    structures += [] if xyz is None else [(np.asarray(xyz), box)]
    if not structures:
        raise DistmarkovError("The topology has no coordinates. Pass a frame as reference_xyz.")
    candidates = [
        ReferenceSystem(system, *structure, find_peptide_bonds(system.topology, *structure), atom_sites)
        for structure in structures
    ]
    return max(candidates, key=lambda candidate: len(candidate.peptide_bonds))


def make_featurizer(
    features: FeatureSpecs,
    system: System,
    reference_xyz: Array | None = None,
    reference_box: Array | None = None,
    *,
    sites: Sites = "residues",
) -> Featurizer:
    """Build the function that computes `features` for `system`.

    Parameters
    ----------
    features : str, Feature, mapping, callable, list of these, or None
        See `parse_features`. None selects backbone or nucleic-acid torsions and the distances to each selected
        ligand, or C-alpha distances if there is no backbone.
    system : System
        The selected atoms, from `load_system`.
    reference_xyz : ndarray of shape (n_atoms, 3), optional
        A frame in nm, required if the topology has no coordinates. Bonds, chain gaps and the target of
        superposition are then derived from it.
    reference_box : ndarray of shape (3, 3), optional
        The box vectors of that frame as rows, in nm.
    sites : {"residues", "chains"} or mapping of str to str, default "residues"
        The definition of a site. A mapping gives the atom selection of each site name.

    Returns
    -------
    Featurizer
        A callable that maps coordinates and boxes to features.

    Raises
    ------
    DistmarkovError
        If there is no reference structure, the bond lengths in `reference_xyz` contradict the topology, a feature has
        no columns for `system`, or two columns have the same name.
    """
    parsed_features = parse_features(features)
    notes: list[str] = []
    reference = make_reference_system(system, reference_xyz, reference_box, sites)
    bonds = find_expected_bonds(system)
    if reference_xyz is not None:
        bonds.validate_frame(np.asarray(reference_xyz))
    if not parsed_features:
        parsed_features, notes = choose_default_features(reference)
    tables = [feature.build_table(reference) for feature in parsed_features]
    columns = [column for table in tables for column in table.columns]
    column_sites = [site for table in tables for site in table.sites]
    if len(set(columns)) < len(columns):
        raise DistmarkovError(
            f"The column {Counter(columns).most_common(1)[0][0]!r} occurs more than once; expected unique names. "
            "Remove the duplicate feature, or set the columns option of the custom feature."
        )
    notes += [note for table in tables for note in table.notes]
    notes += describe_unmeasured_molecules(reference, tables)
    if n_joint := sum(len(get_site_members(site)) > 1 for site in column_sites):
        notes.append(f"{n_joint:,} columns lie between two sites. Each such pair of sites is a separate site.")
    extra_sites = {site: atoms for table in tables for site, atoms in table.extra_sites.items()}
    recipe: dict[str, object] = {
        "features": [feature.to_dict() for feature in parsed_features],
        "sites": sites if isinstance(sites, str) else dict(sites),
        "digests": [table.digest for table in tables],
        "site_atoms": compute_site_atom_ranges(reference.sites, extra_sites),
    }
    if any(table.uses_reference for table in tables):
        recipe["reference"] = reference.whole_xyz.tolist()
    molecules = reference.molecules if any(table.needs_whole_molecules for table in tables) else None
    notes, n_chains = list(dict.fromkeys(notes)), len(set(system.chain_indices) - {-1})
    return Featurizer(columns, column_sites, notes, recipe, len(system.atoms), tables, molecules, bonds, n_chains)
