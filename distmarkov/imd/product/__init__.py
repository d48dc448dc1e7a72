"""One Markov model for each subsystem, and their product."""

from distmarkov.imd.product.discretization import Discretization, fit_discretization
from distmarkov.imd.product.fit import IMD, fit_imd, fit_imd_states
from distmarkov.imd.product.joint_comparison import JointComparison
from distmarkov.imd.product.joint_states import JointStates
from distmarkov.imd.product.lumping import LumpedChain
from distmarkov.imd.product.model import Product, product_of
from distmarkov.imd.product.processes import Processes
from distmarkov.imd.product.sufficiency import Sufficiency
from distmarkov.imd.product.validation import IMDValidation, validate_imd

__all__ = [
    "IMD",
    "Discretization",
    "IMDValidation",
    "JointComparison",
    "JointStates",
    "LumpedChain",
    "Processes",
    "Product",
    "Sufficiency",
    "fit_discretization",
    "fit_imd",
    "fit_imd_states",
    "product_of",
    "validate_imd",
]
