"""Validation of an ensemble that must hold one state for each frame."""

from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.errors import DistmarkovError, format_items


def require_states(states: object) -> Ensemble:
    """Return `states` after checking that it is an ensemble of states with one column."""
    states = require_ensemble(states, "states")
    if states.n_columns != 1:
        raise DistmarkovError(
            f"states.n_columns={states.n_columns} must be 1. Use select_sites on one of {format_items(states.sites)}."
        )
    return states
