"""Inputs and diagnostic lookups for the tests of latent models."""

import numpy as np
import pytest

import distmarkov as dm

METHODS = ["dbmr", "plsa"]
ignore_diagnostics = pytest.mark.filterwarnings("ignore::distmarkov.DistmarkovWarning")


def count_paths(*paths, lag=1):
    """Count the transitions of trajectories that are given as sequences of states."""
    return dm.count_transitions(dm.from_arrays([np.array(path) for path in paths]), lag)


def get_codes(model):
    """Return the codes of the diagnostics of `model`, in order."""
    return [diagnostic.code for diagnostic in model.diagnostics]


def has_diagnostic(model, code, value_name):
    """Test whether `model` has a diagnostic of `code` that reports the quantity `value_name`."""
    return any(diagnostic.code == code and value_name in diagnostic.values for diagnostic in model.diagnostics)
