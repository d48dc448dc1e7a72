"""Simulation of trajectories from a transition matrix."""

import numpy as np
import psutil
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError, TooLargeError, require_count
from distmarkov.jit import compile_kernel
from distmarkov.markov.estimation.maximum_likelihood import compute_stationary_distribution
from distmarkov.markov.linalg.connectivity import compute_entry_rows, restrict_matrix

type Seed = int | np.random.Generator
type MatrixLike = ArrayLike | sparse.sparray

_BATCH_SIZE = 2**16  # random numbers per batch, so that a batch fits in the CPU cache


@compile_kernel
def _compute_row_cdfs(indptr: Array, probabilities: Array) -> Array:
    cdf = probabilities.copy()
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row] + 1, indptr[row + 1]):
            cdf[entry] += cdf[entry - 1]
    return cdf


@compile_kernel
def _simulate_batch(
    indptr: Array, targets: Array, cdf: Array, uniforms: Array, starts: Array, path: Array, offset: int
) -> None:
    """Fill ``path[offset : offset + len(uniforms)]``. `path` is a concatenation of trajectories of equal length."""
    length = len(path) // len(starts)
    trajectory, frame = divmod(offset, length)
    state = path[offset - 1]
    for t in range(len(uniforms)):
        if frame == 0:
            state = starts[trajectory]
        else:
            low, size = indptr[state], indptr[state + 1] - indptr[state]
            while size > 1:  # branchless bisection, because branches on random numbers are mispredicted
                half = size // 2
                low += half * (cdf[low + half - 1] <= uniforms[t])
                size -= half
            state = targets[low]
        path[offset + t] = state
        frame += 1
        if frame == length:
            trajectory, frame = trajectory + 1, 0


def create_generator(seed: Seed) -> np.random.Generator:
    """Create a generator from an integer `seed`, or return `seed` if it is a generator."""
    return seed if isinstance(seed, np.random.Generator) else np.random.default_rng(require_count("seed", seed, 0))


def require_stochastic_matrix(matrix: MatrixLike) -> sparse.csr_array:
    """Return a CSR copy of `matrix` after checking that it is square and row-stochastic."""
    array: sparse.csr_array = matrix if sparse.issparse(matrix) else np.asarray(matrix)
    if array.ndim != 2 or not 0 < array.shape[0] == array.shape[1] or array.dtype.kind not in "iuf":
        raise DistmarkovError(f"matrix must be square and numeric, found {array.dtype} of shape {array.shape}.")
    array = sparse.csr_array(array, dtype=np.float64, copy=True)
    array.sum_duplicates()
    array.eliminate_zeros()
    row_sums = array.sum(axis=1)
    is_invalid = ~(np.abs(row_sums - 1) < 1e-6)
    is_invalid[compute_entry_rows(array)[array.data < 0]] = True
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise DistmarkovError(
            f"Row {row} of matrix sums to {row_sums[row]:.7g} or has a negative entry; expected "
            "probabilities that sum to 1. Normalise the rows, or transpose the matrix."
        )
    return array


def _compute_start_distribution(matrix: sparse.csr_array) -> Array:
    """Compute the stationary distribution of a possibly reducible `matrix`; it is 0 on transient states."""
    n_components, components = connected_components(matrix, directed=True, connection="strong")
    row_components = components[compute_entry_rows(matrix)]
    closed = np.setdiff1d(np.arange(n_components), row_components[row_components != components[matrix.indices]])
    if len(closed) > 1:
        raise DistmarkovError(f"matrix has {len(closed)} closed sets, so its equilibrium is not unique. Pass start.")
    recurrent_indices = np.flatnonzero(components == closed[0])
    distribution = np.zeros(matrix.shape[0])
    distribution[recurrent_indices] = compute_stationary_distribution(restrict_matrix(matrix, recurrent_indices))
    return distribution


def sample_chains(
    matrix: MatrixLike, n_frames: int, n_runs: int, seed: Seed = 0, start: ArrayLike | None = None
) -> Array:
    """Simulate independent trajectories of a Markov chain.

    Parameters
    ----------
    matrix : array_like or sparse array of shape (n_states, n_states)
        The row-stochastic transition matrix.
    n_frames : int
        The length of each trajectory.
    n_runs : int
        The number of trajectories.
    seed : int or numpy.random.Generator, default 0
        The seed, or the generator to draw from.
    start : int or array_like of shape (n_runs,), optional
        The first state of all trajectories, or of each. By default it is drawn from the stationary distribution.

    Returns
    -------
    ndarray of shape (n_runs, n_frames)
        The states, as int32.

    Raises
    ------
    DistmarkovError
        If `matrix` is not row-stochastic, `start` is out of range, or `start` is omitted and the stationary
        distribution is not unique.
    TooLargeError
        If the result does not fit in the available memory.
    """
    transitions, rng = require_stochastic_matrix(matrix), create_generator(seed)
    n_states = transitions.shape[0]
    size = require_count("n_frames", n_frames) * require_count("n_runs", n_runs)
    if size > (max_size := psutil.virtual_memory().available // 8):
        raise TooLargeError(
            f"n_runs * n_frames = {size:,}, but the available memory holds {max_size:,}. Reduce either."
        )
    if start is None:
        start = rng.choice(n_states, n_runs, p=_compute_start_distribution(transitions))
    starts = np.asarray(start)
    is_valid_array = starts.dtype.kind in "iu" and starts.shape in ((), (n_runs,))
    if not (is_valid_array and 0 <= starts.min() <= starts.max() < n_states):
        raise DistmarkovError(f"start={start!r} must be a state from 0 to {n_states - 1}, or n_runs such states.")
    starts = np.full(n_runs, starts, np.int32)
    indptr, targets = transitions.indptr.astype(np.int64), transitions.indices.astype(np.int32)
    cdf, path = _compute_row_cdfs(indptr, transitions.data), np.zeros(size, np.int32)
    for offset in range(0, size, _BATCH_SIZE):
        _simulate_batch(indptr, targets, cdf, rng.random(min(_BATCH_SIZE, size - offset)), starts, path, offset)
    return path.reshape(n_runs, n_frames)


def sample_chain(matrix: MatrixLike, n_frames: int, seed: Seed = 0, start: int | None = None) -> Array:
    """Simulate one trajectory of a Markov chain.

    Parameters
    ----------
    matrix : array_like or sparse array of shape (n_states, n_states)
        The row-stochastic transition matrix.
    n_frames : int
        The length of the trajectory.
    seed : int or numpy.random.Generator, default 0
        The seed, or the generator to draw from.
    start : int, optional
        The first state. By default it is drawn from the stationary distribution.

    Returns
    -------
    ndarray of shape (n_frames,)
        The states, as int32.

    Raises
    ------
    DistmarkovError
        If `matrix` is not row-stochastic, `start` is out of range, or `start` is omitted and the stationary
        distribution is not unique.

    Examples
    --------
    >>> sample_chain([[0, 1, 0], [0, 0, 1], [1, 0, 0]], 5, start=1).tolist()
    [1, 2, 0, 1, 2]
    """
    return sample_chains(matrix, n_frames, 1, seed, start).ravel()
