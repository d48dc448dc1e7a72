"""Metastable sets by PCCA+, whose memberships are linear combinations of the slow eigenfunctions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.time import convert_to_timescales
from distmarkov.markov.analysis.labels import Labels, group_labels
from distmarkov.results.base import Result, declare_dimensions, format_numbers

type StateSets = Iterable[Labels] | MetastableSets

MAX_AUTOMATIC_SETS = 8
MAX_SETS = 200
MAX_EXTRA_PROCESSES = 20  # replacements for processes that are localised on states other than the anchors

_MAX_EVALUATIONS = 5_000
_MAX_OPTIMIZED_STATES = 2_000
_MAX_OPTIMIZED_SETS = 30  # above this, Nelder-Mead has too many dimensions to make progress


def compute_free_energies(populations: Array, reference: float | None = None) -> Array:
    """Compute ``-log(populations / reference)`` in kT. The default `reference` is the largest population."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(reference or populations.max()) - np.log(populations))


@dataclass(frozen=True, eq=False, repr=False)
class MetastableSets(Result):
    """Represent sets of states that the chain rarely leaves, by decreasing population.

    Attributes
    ----------
    states : ndarray of shape (n_states,)
        The model's labels.
    memberships : ndarray of shape (n_states, n_sets)
        The fuzzy membership of each state in each set. Rows sum to 1, or to 0 outside the recurrent set.
    assignments : ndarray of shape (n_states,)
        The index of the set in which each state has its largest membership; -1 outside the recurrent set.
    populations : ndarray of shape (n_sets,)
        The stationary probability of the states assigned to each set. They sum to 1.
    crispness : float
        From 1 / n_sets, for uninformative memberships, to 1, where each state is in exactly one set.
    converged : bool
        True if the maximisation of crispness converged. The memberships are valid in either case.
    """

    states: Array = field(metadata=declare_dimensions("state"))
    memberships: Array = field(metadata=declare_dimensions("state", "set"))
    assignments: Array = field(metadata=declare_dimensions("state"))
    populations: Array = field(metadata=declare_dimensions("set"))
    crispness: float
    converged: bool

    @property
    def n_sets(self) -> int:
        """Return the number of sets, including empty ones."""
        return len(self.populations)

    @property
    def sets(self) -> list[list[int]]:
        """Return the labels assigned to each set."""
        return group_labels(self.states, self.assignments, self.n_sets)

    @property
    def empty_sets(self) -> list[int]:
        """Return the indices of the sets that no state is assigned to; these sets come last."""
        return [int(index) for index in np.flatnonzero(self.populations == 0)]

    @property
    def free_energies(self) -> Array:
        """Return the free energy of each set relative to the most populated, in kT; infinite for an empty set."""
        return compute_free_energies(self.populations)

    def summary(self) -> Mapping[str, object]:
        """Summarize the sets for display.

        Returns
        -------
        mapping of str to object
            The number of sets, their sizes, populations and free energies, and the crispness.
        """
        return {
            "sets": f"{self.n_sets}" + (f", {len(self.empty_sets)} of them empty" if self.empty_sets else ""),
            "states in each": format_numbers([len(labels) for labels in self.sets], 8),
            "populations": format_numbers(self.populations, 8),
            "free energies (kT)": format_numbers(self.free_energies, 8),
            "crispness": f"{self.crispness:.3f}",
        }


def choose_set_count(eigenvalues: Array) -> int:
    """Choose the number of sets at the largest ratio between consecutive timescales.

    `eigenvalues` start with 1, by decreasing real part. Timescales below half the lag are noise, and count as half.
    """
    timescales = np.minimum(convert_to_timescales(np.maximum(eigenvalues[1:].real, 0), 1), 1e15)
    ratios = (timescales / np.maximum(np.append(timescales[1:], 0), 0.5))[: MAX_AUTOMATIC_SETS - 1]
    return int(np.argmax(ratios)) + 2 if len(ratios) else 1


def build_slow_basis(eigenvalues: Array, eigenvectors: Array, stationary: Array) -> tuple[Array, Array]:
    """Return `eigenvalues` by decreasing real part, and a real basis of `eigenvectors` in that order.

    The basis is orthonormal under `stationary`, and starts with the constant. A complex pair contributes its real
    and its imaginary part. Linearly dependent columns are omitted.
    """
    # Sort by real part, because an eigenvalue near -1 decays slowly but does not indicate metastability.
    order = np.append(0, 1 + np.argsort(-eigenvalues[1:].real, kind="stable"))
    eigenvalues, eigenvectors = eigenvalues[order], eigenvectors[:, order]
    basis = np.where(eigenvalues.imag < 0, eigenvectors.imag, eigenvectors.real)
    basis[:, 0] = 1
    sqrt_pi = np.sqrt(stationary)[:, None]
    residual_norms = np.abs(np.diag(np.linalg.qr(sqrt_pi * basis, mode="r")))
    basis = basis[:, residual_norms > 1e-9 * np.maximum(np.linalg.norm(sqrt_pi * basis, axis=0), 1e-3)]
    r_factor = np.linalg.qr(sqrt_pi * basis, mode="r")
    return eigenvalues, basis @ np.linalg.inv(r_factor * np.sign(np.diag(r_factor))[:, None])


def censor_slow_basis(is_anchor: Array, eigenvalues: Array, basis: Array, stationary: Array) -> tuple[Array, Array]:
    """Compute the eigenvalues and the slow basis of the chain censored to (observed only on) the mask `is_anchor`.

    Its slow functions maximise the ratio of the variance on the anchors to the mean squared jump, which is
    1 - eigenvalue for a column of `basis`. They are linear combinations of `basis`, orthonormal on the anchors.
    Only processes that are slower than the lag get a function.
    """
    if is_anchor.all():
        return eigenvalues, basis
    weights, nonconstant = stationary * is_anchor, basis[:, 1:]
    total_weight = max(weights.sum(), 1e-300)
    squared_jumps = np.maximum(1 - eigenvalues[1 : basis.shape[1]].real, 1e-15)
    scaled = (nonconstant - weights @ nonconstant / total_weight) / np.sqrt(squared_jumps)
    _, singular_values, axes = np.linalg.svd(np.sqrt(weights)[:, None] * scaled, full_matrices=False)
    censored_eigenvalues = 1 - singular_values[singular_values**2 >= 0.5] ** -2  # the bound is an eigenvalue of -1
    slow_indices = np.flatnonzero(censored_eigenvalues > np.exp(-1))
    functions = scaled @ axes[slow_indices].T * (np.sqrt(total_weight) / singular_values[slow_indices])
    return np.append(1, censored_eigenvalues), np.column_stack([basis[:, 0], functions])


def _find_simplex_vertices(basis: Array) -> list[int]:
    """Find rows that span a large simplex: each is the farthest from the affine hull of the previous ones."""
    vertices = [int(np.argmax(np.linalg.norm(basis, axis=1)))]
    residuals = basis - basis[vertices[0]]
    for _ in range(1, basis.shape[1]):
        distances = np.linalg.norm(residuals, axis=1)
        vertices.append(int(np.argmax(distances)))
        direction = residuals[vertices[-1]] / distances[vertices[-1]]
        residuals -= np.outer(residuals @ direction, direction)
    return vertices


def _complete_transform(block: Array, coordinates: Array) -> Array:
    """Return the matrix A with the lower right `block` for which ``basis @ A`` is row-stochastic.

    `coordinates` is the transposed basis without its constant.
    """
    transform = np.empty((len(block) + 1,) * 2)
    transform[1:, 1:], transform[1:, 0] = block, -block.sum(axis=1)
    transform[0] = -(transform[1:].T @ coordinates).min(axis=1)
    return np.asarray(transform / transform[0].sum())


def _compute_crispness(transform: Array) -> float:
    """Compute the sum over sets of <chi, chi> / <chi, 1> under pi, for the memberships chi = basis @ `transform`."""
    return float(((transform * transform).sum(axis=0) / np.maximum(transform[0], 1e-300)).sum())


def _maximize_crispness(basis: Array) -> tuple[Array, bool]:
    """Return the transform of maximum crispness by Nelder-Mead from the inner simplex, and whether it converged."""
    coordinates, size = basis[:, 1:].T.copy(), basis.shape[1] - 1
    initial = np.linalg.inv(basis[_find_simplex_vertices(basis)])
    if not 2 <= size < _MAX_OPTIMIZED_SETS:
        return (_complete_transform(initial[1:, 1:], coordinates) if size else initial), size < 2
    from scipy.optimize import minimize

    extreme_points = coordinates
    if len(basis) > _MAX_OPTIMIZED_STATES:  # only the states on the convex hull constrain the memberships
        directions = np.tile(initial[1:], 1 + 500 // size)
        directions *= np.random.default_rng(0).normal(1, 0.5, directions.shape)
        extreme_points = coordinates[:, np.unique([np.argmin(direction @ coordinates) for direction in directions.T])]
    result = minimize(
        lambda block: -_compute_crispness(_complete_transform(block.reshape(size, size), extreme_points)),
        initial[1:, 1:].ravel(),
        method="Nelder-Mead",
        options={"maxfev": min(200 * size**2, _MAX_EVALUATIONS)},
    )
    candidates = [_complete_transform(block.reshape(size, size), coordinates) for block in (result.x, initial[1:, 1:])]
    return max(candidates, key=_compute_crispness), bool(result.success)


def run_pcca(states: Array, stationary: Array, basis: Array, is_anchor: Array) -> MetastableSets:
    """Compute one set for each column of `basis`, which has a row for each state where `stationary` is positive.

    The simplex contains the rows that the mask `is_anchor` selects, and `basis` is orthonormal on those.
    """
    is_recurrent, n_sets = stationary > 0, basis.shape[1]
    transform, converged = _maximize_crispness(basis[is_anchor])
    chi = np.maximum(basis @ transform, 0)
    chi /= chi.sum(axis=1, keepdims=True)
    memberships, assignments = np.zeros((len(states), n_sets)), np.full(len(states), -1)
    memberships[is_recurrent], assignments[is_recurrent] = chi, chi.argmax(axis=1)
    populations = np.bincount(assignments[is_recurrent], stationary[is_recurrent], n_sets)
    first_indices = (assignments == np.arange(n_sets)[:, None]).argmax(axis=1)
    first_indices[populations == 0] = len(states)
    crispness = _compute_crispness(transform) / n_sets
    sets = MetastableSets(states, memberships, assignments, populations, crispness, converged)
    return reorder_sets(sets, np.lexsort((first_indices, -populations.round(10))))


def reorder_sets(sets: MetastableSets, order: Array) -> MetastableSets:
    """Return a copy of `sets` whose set ``i`` is the original set ``order[i]``."""
    assignments = np.where(sets.assignments < 0, -1, np.argsort(order)[sets.assignments])
    memberships = sets.memberships.take(order, axis=1)
    return replace(sets, memberships=memberships, assignments=assignments, populations=sets.populations[order])
