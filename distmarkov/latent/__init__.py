"""Latent Markov models: DBMR, PLSA, the selection of the number K of latent states, and the invariant measure."""

from distmarkov.latent.fit import fit_latent
from distmarkov.latent.model import LatentModel
from distmarkov.latent.selection import LatentChoice

__all__ = ["LatentChoice", "LatentModel", "fit_latent"]
