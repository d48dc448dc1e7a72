"""Lumping of a product into a few states: diag(X^T pi)^-1 X^T diag(pi) P X, without forming P.

X holds the membership of each global state in each lump, and X^T diag(pi) P X is the matrix of equilibrium *flows*.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from distmarkov.arrays import Array
from distmarkov.ensemble.time import format_frames
from distmarkov.errors import DistmarkovError, TooLargeError, format_items
from distmarkov.imd.product.kronecker import convolve_distributions
from distmarkov.markov.chain import Chain
from distmarkov.markov.linalg.transitions import SparseTransitions
from distmarkov.markov.msm import MSM
from distmarkov.results.base import declare_dimensions, format_numbers

MAX_LUMPS = 1_000

_MIN_WEIGHT = 1e-280  # the flows of rarer states would underflow
_MIN_REST_WEIGHT = 1e-9  # it is a difference from 1, so a smaller value has too few significant digits


@dataclass(frozen=True, eq=False, repr=False)
class LumpedChain(Chain):
    """Hold a product that is coarse-grained to a few states, with the analysis methods of a Markov chain.

    One step is exact at equilibrium. Longer times are exact only if the lumped process is Markovian, as the count of
    identical two-state subunits is.

    Attributes
    ----------
    states : ndarray of shape (n_states,)
        The index of each lump, or its count for `Product.lump_by_count`.
    stationary_distribution : ndarray of shape (n_states,)
        The equilibrium probability of each lump.
    lag : int
        The lag, in frames.
    dt : Duration or None
        The time between frames, if known.
    names : list of str
        The user's name of each lump.
    transition_matrix : ndarray of shape (n_states, n_states)
        The row-stochastic transition matrix.
    reversible : bool
        Whether every factor of the product satisfies detailed balance.
    """

    names: list[str] = field(metadata=declare_dimensions("state"))
    transition_matrix: Array = field(metadata=declare_dimensions("state", "next_state"))
    reversible: bool

    @property
    def transitions(self) -> SparseTransitions:
        """Return the transition matrix as an operator."""
        matrix = sparse.csr_array(self.transition_matrix)
        return SparseTransitions(matrix, self.stationary_distribution, self.reversible)

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The names of the lumps, the lag, the stationary distribution and the timescales.
        """
        return {
            "states": format_items(self.names),
            "lag": format_frames(self.lag, self.dt),
            "stationary distribution": format_numbers(self.stationary_distribution),
            f"timescales ({self.time_unit})": format_numbers(self.timescales()),
        }


def build_lumped_chain(flows: Array, models: Sequence[MSM], names: Sequence[str] | None = None) -> LumpedChain:
    """Build the chain with the equilibrium `flows`, omitting the lumps of negligible weight."""
    states = np.flatnonzero(flows.sum(axis=1) > _MIN_WEIGHT)
    flows = flows[np.ix_(states, states)]
    weights = flows.sum(axis=1)
    labels = [str(state) if names is None else names[state] for state in states.tolist()]
    matrix, reversible = flows / weights[:, None], all(model.reversible for model in models)
    return LumpedChain(states, weights / weights.sum(), models[0].lag, models[0].dt, labels, matrix, reversible)


def _validate_lump_count(n_lumps: int) -> None:
    if n_lumps > MAX_LUMPS:
        raise TooLargeError(f"The lumping has {n_lumps:,} states, and the limit is {MAX_LUMPS:,}. Define fewer lumps.")


def _compute_subsystem_flows(model: MSM, memberships: Array) -> Array:
    """Compute X^T diag(pi) P X within one subsystem, given `memberships` = X^T."""
    return np.asarray((memberships * model.stationary_distribution) @ (model.sparse_matrix @ memberships.T))


def compute_count_flows(models: Sequence[MSM], counts: Sequence[Array]) -> Array:
    """Compute the flows between the values of a sum over subsystems. ``counts[i]`` has the term of each state of i."""
    _validate_lump_count(sum(int(terms.max()) for terms in counts) + 1)
    memberships = (np.eye(terms.max() + 1)[:, terms] for terms in counts)
    return convolve_distributions(list(map(_compute_subsystem_flows, models, memberships, strict=True)), n_axes=2)


def compute_set_flows(models: Sequence[MSM], masks: list[list[Array]], lump_indices: Array, names: list[str]) -> Array:
    """Compute the flows between unions of product sets, and a last lump of the remaining states if there are any.

    ``masks[s][i]`` selects the states of subsystem i in set s, which belongs to the lump ``lump_indices[s]``.
    """
    _validate_lump_count(n_sets := len(masks))
    flows, weights, intersects = np.ones((n_sets, n_sets)), np.ones(n_sets), np.ones((n_sets, n_sets), bool)
    for model, subsystem_masks in zip(models, zip(*masks, strict=True), strict=True):
        memberships = np.array(subsystem_masks, np.float64)
        flows *= _compute_subsystem_flows(model, memberships)
        weights *= memberships @ model.stationary_distribution
        intersects &= memberships @ memberships.T > 0
    if len(overlaps := np.argwhere(np.triu(intersects, 1))):
        first, second = (names[index] for index in lump_indices[overlaps[0]])
        raise DistmarkovError(f"lumps[{first!r}] and lumps[{second!r}] share a global state. List each state once.")
    unions = np.eye(len(names))[:, lump_indices]
    flows, weights = unions @ flows @ unions.T, unions @ weights
    if (is_empty := weights <= _MIN_WEIGHT).any():
        raise DistmarkovError(f"lumps[{names[is_empty.argmax()]!r}] has no probability. Enlarge it, or omit it.")
    if 1 - weights.sum() < _MIN_REST_WEIGHT:
        return np.asarray(flows)
    to_rest, from_rest = np.maximum(weights - flows.sum(axis=1), 0), np.maximum(weights - flows.sum(axis=0), 0)
    return np.block([[flows, to_rest[:, None]], [from_rest, max(1 - weights.sum() - from_rest.sum(), 0)]])


def compute_membership_flows(stationary: Array, operator: LinearOperator, lumps: ArrayLike) -> Array:
    """Compute X^T diag(pi) P X, where `lumps` is X or the lump index of each global state."""
    lumps, n_states = np.asarray(lumps), len(stationary)
    is_matrix = lumps.ndim == 2 and len(lumps) == n_states and lumps.dtype.kind in "iubf"
    if lumps.shape == (n_states,) and lumps.dtype.kind in "iub" and lumps.min() >= 0:
        _validate_lump_count(int(lumps.max()) + 1)
        memberships = sparse.csr_array((np.ones(n_states), (lumps.astype(np.int64), np.arange(n_states))))
    elif is_matrix and np.all(lumps >= 0) and np.allclose(lumps.sum(axis=1), 1):
        _validate_lump_count(lumps.shape[1])
        memberships = sparse.csr_array(lumps.T, dtype=np.float64)
    else:
        raise DistmarkovError(
            f"lumps has shape {lumps.shape}; expected a mapping from names to global states, or for each of the "
            f"{n_states:,} states a non-negative index or a row of memberships that sums to 1."
        )
    # The lumps are processed one at a time, so that only one dense vector is in memory.
    columns = (operator @ memberships[[lump]].toarray()[0] for lump in range(memberships.shape[0]))
    return np.column_stack([memberships @ (stationary * column) for column in columns])
