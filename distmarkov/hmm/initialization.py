"""The start of Baum-Welch, and the number of hidden states.

Overlap between hidden states scales down a process's autocorrelation by the same factor at every lag. The ratio of the
autocorrelations at two lags is therefore its eigenvalue, however faint it is.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, sparse

from distmarkov.arrays import Array
from distmarkov.ensemble.time import convert_to_timescales
from distmarkov.errors import DistmarkovError
from distmarkov.hmm.baum_welch import normalize_counts
from distmarkov.hmm.forward_backward import Parameters
from distmarkov.hmm.model import HMM
from distmarkov.markov import MSM, Counts, MetastableSets
from distmarkov.markov.analysis.metastable import MAX_AUTOMATIC_SETS, build_slow_basis, run_pcca
from distmarkov.markov.estimation.maximum_likelihood import divide_rows
from distmarkov.markov.linalg.transitions import SparseTransitions
from distmarkov.markov.validation.set_transitions import reindex_rows

_SMOOTHING = 1e-3
_N_EXTRA_PROCESSES = 10  # a faint slow process can have a smaller autocorrelation than many fast ones
_MIN_STANDARD_ERRORS = 4
_MIN_GAP = 3


def _build_parameters(matrix: Array, memberships: Array, counts: Counts) -> Parameters:
    """Build a start from a coarse-grained `matrix`. No probability is 0, since Baum-Welch would keep it so."""
    exits = np.abs(1 - np.diag(matrix))
    matrix = np.maximum(np.abs(matrix), _SMOOTHING * np.maximum(exits, _SMOOTHING)[:, None])
    joint = (memberships + _SMOOTHING).T * counts.visits
    return Parameters(normalize_counts(matrix), normalize_counts(joint), normalize_counts(joint.sum(axis=1)))


def initialize_from_sets(msm: MSM, sets: MetastableSets) -> Parameters:
    """Coarse-grain `msm` on the memberships of `sets`. A label without memberships starts in every hidden state."""
    memberships = reindex_rows(sets.memberships, sets.states, msm.states)
    weighted = memberships.T * msm.stationary_distribution
    matrix = np.linalg.lstsq(weighted @ memberships, weighted @ (msm.sparse_matrix @ memberships))[0]
    memberships = reindex_rows(sets.memberships, sets.states, msm.counts.states)
    memberships[~memberships.any(axis=1)] = 1 / sets.n_sets
    return _build_parameters(matrix, memberships, msm.counts)


def _build_symmetric_chain(counts: Counts) -> SparseTransitions:
    """Build the chain of the symmetrised counts, with a weak link to the commonest label so that none is dropped."""
    indices = np.arange(len(counts.states))
    hub = np.full_like(indices, np.argmax(counts.visits))
    linked = counts.matrix + sparse.csr_array((np.full(len(hub), _SMOOTHING), (indices, hub)), counts.matrix.shape)
    symmetric = sparse.csr_array(linked + linked.T)
    row_sums = symmetric.sum(axis=1)
    return SparseTransitions(divide_rows(symmetric, symmetric.data, row_sums), row_sums / row_sums.sum(), True)


def _compute_correlations(counts: Counts, functions: Array) -> Array:
    """Compute the time-lagged correlations of orthonormal `functions` from their jumps, which drift does not bias."""
    symmetric = (counts.matrix + counts.matrix.T) / (2 * counts.matrix.sum())
    jumps = functions.T @ (symmetric.sum(axis=1)[:, None] * functions - symmetric @ functions)
    return np.asarray(np.eye(len(jumps)) - jumps)


def _find_slow_processes(counts_by_lag: Sequence[Counts], chain: SparseTransitions, k: int) -> tuple[Array, Array, int]:
    """Return the eigenvalues and functions of `k` processes, of which the returned number are significant and first."""
    counts = counts_by_lag[-1]
    amplitudes, basis = build_slow_basis(*chain.compute_eigenpairs(min(k + 1, len(counts.states))), chain.stationary)
    functions, amplitudes = basis[:, 1:], amplitudes[1 : basis.shape[1]].real
    n_pairs = max(counts.matrix.sum() / counts_by_lag[0].lag, 1)
    correlations = _compute_correlations(counts, functions)
    # The functions are fitted to the noise at the first lag, so they are tested at the second.
    is_significant = np.minimum(amplitudes, np.diag(correlations)) > _MIN_STANDARD_ERRORS / np.sqrt(n_pairs)
    eigenvalues, slow_functions = amplitudes[is_significant], functions[:, is_significant]
    if len(counts_by_lag) > 1 and is_significant.any():
        ratios, axes = linalg.eigh(correlations[np.ix_(is_significant, is_significant)], np.diag(eigenvalues))
        # The axes have unit autocorrelation, so this is the variance of the noise relative to the signal's.
        noise = np.sum(axes**2, axis=0) - 1
        eigenvalues = np.clip(np.minimum(ratios, 1 - noise / np.sqrt(n_pairs) - 1 / n_pairs), 0, 1)
        order = np.argsort(-eigenvalues, kind="stable")
        eigenvalues, slow_functions = eigenvalues[order], slow_functions @ axes[:, order]
    eigenvalues = np.append(eigenvalues, amplitudes[~is_significant])
    return eigenvalues, np.hstack([slow_functions, functions[:, ~is_significant]]), int(is_significant.sum())


def _choose_hidden_count(eigenvalues: Array) -> int:
    """Cut the timescales at their last gap of `_MIN_GAP`, or else at the largest. Half a lag is the noise level.

    Unlike metastable sets, hidden states must also cover a faster process: emissions have no memory to describe it.
    """
    timescales = np.clip(convert_to_timescales(np.append(eigenvalues, 0), 1), 0.5, 1e15)
    ratios = np.minimum(timescales[:-1] / timescales[1:], _MIN_GAP)[: MAX_AUTOMATIC_SETS - 1]
    return len(ratios) + 1 - int(np.argmax(ratios[::-1])) if len(ratios) and ratios.max() > 1 else 2


def initialize_from_counts(counts_by_lag: Sequence[Counts], n_hidden: int | None) -> tuple[Parameters, int]:
    """Start from the counts at the lag and, if present, at twice the lag. Also return the significant process count."""
    counts, chain = counts_by_lag[0], _build_symmetric_chain(counts_by_lag[0])
    k = (n_hidden or MAX_AUTOMATIC_SETS) + _N_EXTRA_PROCESSES
    eigenvalues, functions, n_significant = _find_slow_processes(counts_by_lag, chain, k)
    n_hidden = n_hidden or _choose_hidden_count(eigenvalues[:n_significant])
    if n_hidden > len(eigenvalues) + 1:
        raise DistmarkovError(
            f"n_hidden={n_hidden} must be at most {len(eigenvalues) + 1}, the number of independent observed states. "
            "Use more states, or pass a start as initial."
        )
    functions = np.column_stack([np.ones(len(functions)), functions[:, : n_hidden - 1]])
    basis = build_slow_basis(np.ones(n_hidden), functions, chain.stationary)[1]
    memberships = run_pcca(counts.states, chain.stationary, basis, np.ones(len(basis), bool)).memberships
    coefficients = np.linalg.lstsq(functions, memberships)[0]
    matrix = np.linalg.lstsq(coefficients, np.append(1, eigenvalues[: n_hidden - 1])[:, None] * coefficients)[0]
    return _build_parameters(matrix, memberships, counts), n_significant


def _require_probabilities(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Array:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise DistmarkovError(f"The {name} of initial must be a numeric array of shape {shape}.") from error
    if array.shape != shape:
        raise DistmarkovError(f"The {name} of initial has shape {array.shape}; expected {shape}.")
    if not (np.all(array >= 0) and np.allclose(array.sum(axis=-1), 1, atol=1e-4)):
        raise DistmarkovError(f"The {name} of initial must be non-negative, with rows that sum to 1.")
    return normalize_counts(array)


def convert_start(initial: HMM | Sequence[ArrayLike], n_hidden: int | None, counts: Counts) -> Parameters:
    """Validate the `initial` of `fit_hmm`, and convert it to parameters over ``counts.states``."""
    if isinstance(initial, HMM):
        emissions = reindex_rows(initial.emission_matrix.T, initial.observed_states, counts.states).T
        matrix = np.linalg.matrix_power(initial.sparse_matrix.toarray(), max(1, round(counts.lag / initial.lag)))
        initial = matrix, normalize_counts(emissions + _SMOOTHING * counts.histogram)
    if not (isinstance(initial, tuple | list) and len(initial) in (2, 3) and hasattr(initial[0], "__len__")):
        raise DistmarkovError(
            f"initial={initial!r:.60} must be an HMM, or (transition_matrix, emission_matrix[, initial_distribution])."
        )
    size = n_hidden or max(len(initial[0]), 2)
    distribution = initial[2] if len(initial) == 3 else np.full(size, 1 / size)
    return Parameters(
        _require_probabilities("transition_matrix", initial[0], (size, size)),
        _require_probabilities("emission_matrix", initial[1], (size, len(counts.states))),
        _require_probabilities("initial_distribution", distribution, (size,)),
    )
