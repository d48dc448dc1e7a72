"""Hidden Markov models."""

from distmarkov.hmm.fit import fit_hmm
from distmarkov.hmm.model import HMM

__all__ = ["HMM", "fit_hmm"]
