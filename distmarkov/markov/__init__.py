"""Transition counts, Markov state models, their validation and their kinetic analysis."""

from distmarkov.markov.analysis.flux import Flux, Pathways
from distmarkov.markov.analysis.metastable import MetastableSets
from distmarkov.markov.counting.counts import Counts, count_transitions
from distmarkov.markov.estimation.intervals import Interval
from distmarkov.markov.msm import MSM, fit_msm
from distmarkov.markov.validation.bootstrap import Bootstrap
from distmarkov.markov.validation.chapman_kolmogorov import ChapmanKolmogorov, chapman_kolmogorov, ck_lags
from distmarkov.markov.validation.cross_validation import cross_validate
from distmarkov.markov.validation.sampling_diagnostics import SamplingDiagnostics
from distmarkov.markov.validation.timescales import ImpliedTimescales, LagChoice, default_lags, implied_timescales

__all__ = [
    "MSM",
    "Bootstrap",
    "ChapmanKolmogorov",
    "Counts",
    "Flux",
    "ImpliedTimescales",
    "Interval",
    "LagChoice",
    "MetastableSets",
    "Pathways",
    "SamplingDiagnostics",
    "chapman_kolmogorov",
    "ck_lags",
    "count_transitions",
    "cross_validate",
    "default_lags",
    "fit_msm",
    "implied_timescales",
]
