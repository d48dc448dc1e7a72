"""Time-lagged covariances, and the linear projections computed from them: TICA and VAMP."""

from distmarkov.projection.covariances import Covariances, covariances
from distmarkov.projection.cross_validation import CrossValidation, cross_validate_features
from distmarkov.projection.tica import TICA, fit_tica
from distmarkov.projection.vamp import VAMP, fit_vamp

__all__ = [
    "TICA",
    "VAMP",
    "Covariances",
    "CrossValidation",
    "covariances",
    "cross_validate_features",
    "fit_tica",
    "fit_vamp",
]
