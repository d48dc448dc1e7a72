"""The dependency between sites, its noise floor, and the partition into subsystems."""

from distmarkov.imd.dependency.bases import SiteBases
from distmarkov.imd.dependency.matrix import Dependency, score_dependency
from distmarkov.imd.dependency.partition import Partition
from distmarkov.imd.dependency.reduction import SiteReduction, reduce_sites
from distmarkov.imd.dependency.state_scores import score_transition_matrix

__all__ = [
    "Dependency",
    "Partition",
    "SiteBases",
    "SiteReduction",
    "reduce_sites",
    "score_dependency",
    "score_transition_matrix",
]
