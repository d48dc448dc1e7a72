"""Features of molecular structures. Each name that `features=` accepts is also a class here, which takes options."""

from distmarkov.features.centers import CenterOfMassDistances
from distmarkov.features.collective import RMSD, NativeContacts, RadiusOfGyration
from distmarkov.features.dssp import SecondaryStructure
from distmarkov.features.featurizer import Featurizer, make_featurizer, parse_features
from distmarkov.features.function import Custom
from distmarkov.features.named_angles import Angles
from distmarkov.features.pairs import Contacts, Distances, InverseDistances
from distmarkov.features.sites import get_site_members, separable_sites
from distmarkov.features.superposition import Positions
from distmarkov.features.surface import SolventAccessibleArea
from distmarkov.features.system import System, load_system
from distmarkov.features.table import Feature
from distmarkov.features.torsions import BackboneTorsions, NucleicTorsions, SidechainTorsions

backbone_torsions = BackboneTorsions
sidechain_torsions = SidechainTorsions
nucleic_torsions = NucleicTorsions
angles = Angles
positions = Positions
distances = Distances
inverse_distances = InverseDistances
contacts = Contacts
secondary_structure = SecondaryStructure
custom = Custom
rmsd = RMSD
native_contacts = NativeContacts
center_of_mass_distances = CenterOfMassDistances
radius_of_gyration = RadiusOfGyration
sasa = SolventAccessibleArea

__all__ = [
    "Feature",
    "Featurizer",
    "System",
    "angles",
    "backbone_torsions",
    "center_of_mass_distances",
    "contacts",
    "custom",
    "distances",
    "get_site_members",
    "inverse_distances",
    "load_system",
    "make_featurizer",
    "native_contacts",
    "nucleic_torsions",
    "parse_features",
    "positions",
    "radius_of_gyration",
    "rmsd",
    "sasa",
    "secondary_structure",
    "separable_sites",
    "sidechain_torsions",
]
