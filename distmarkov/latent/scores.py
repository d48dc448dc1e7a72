"""Scores of a model of the counts: the held-out log-likelihood and information criteria."""

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.latent.factors import Factors, compute_reciprocal, sum_columns
from distmarkov.latent.measure import compute_count_unit
from distmarkov.markov.linalg.connectivity import compute_entry_rows

_UNSEEN_THRESHOLD = 1e-3  # relative to the background probability, since PLSA's probabilities never reach 0 exactly
_BATCH_ELEMENTS = 2**20


def compute_transition_probabilities(factors: Factors, sources: Array, targets: Array) -> Array:
    """Return P_ij for each pair of `sources` and `targets`."""
    probabilities = _compute_jump_probabilities(factors, sources, targets)
    if factors.self_transitions is None:
        return probabilities
    return np.asarray(probabilities + factors.self_transitions[sources] * ((sources == targets) - probabilities))


def compute_log_likelihood(factors: Factors, matrix: sparse.csr_array) -> float:
    """Return the log-likelihood of the counts `matrix`, to which `factors` were fitted."""
    if factors.self_transitions is None:
        return factors.history[-1]
    probabilities = compute_transition_probabilities(factors, compute_entry_rows(matrix), matrix.indices)
    return float(matrix.data @ np.log(np.maximum(probabilities, 1e-300)))


def _compute_jump_probabilities(factors: Factors, sources: Array, targets: Array) -> Array:
    """Return (Gamma Lambda)_ij for each pair of `sources` and `targets`."""
    assignment, emission_counts = factors.assignment, factors.emission_counts
    scales = compute_reciprocal(sum_columns(emission_counts))
    if factors.is_hard:
        labels = assignment[sources]
        return np.asarray(emission_counts[targets, labels] * scales[labels])
    batch_size = _BATCH_ELEMENTS // len(scales)
    batches = (slice(start, start + batch_size) for start in range(0, len(sources), batch_size))
    return np.concatenate([assignment[sources[batch]] * emission_counts[targets[batch]] @ scales for batch in batches])


def compute_full_chain_probabilities(training: sparse.csr_array, sources: Array, targets: Array) -> Array:
    """Return C_ij / c_i for each pair of `sources` and `targets`, and NaN if state i has no outgoing counts."""
    row_sums = training.sum(axis=1)
    # SciPy cannot index with arrays that are backed by a worker's buffer, hence the copies.
    return np.asarray(training[sources.copy(), targets.copy()] / np.where(row_sums > 0, row_sums, np.nan)[sources])


def compute_background(training: sparse.csr_array, sources: Array, targets: Array) -> tuple[Array, Array]:
    """Return the training histogram at each target, and a mask of the pairs that `training` does not cover.

    A pair is uncovered if its source was never visited, or its target never entered. Such a target gets half a count.
    """
    column_sums = training.sum(axis=0)
    is_uncovered = (column_sums[targets] == 0) | ((column_sums + training.sum(axis=1))[sources] == 0)
    return np.maximum(column_sums[targets], 0.5 * compute_count_unit(training)) / column_sums.sum(), is_uncovered


def score_folds(probabilities: Array, background: Array, is_uncovered: Array, by_fold: sparse.csr_array) -> Array:
    """Return the log-likelihood and the number of unseen transitions of each held-out fold, with shape (2, n_folds).

    All candidates use one smoothing rule: (1 - e) P_ij + e b_j, where b is `background` and e is the fraction of
    unseen transitions. Optimising e instead would shrink an overfitted model until it tied with a good one.

    Uncovered pairs get b_j from every candidate, and do not contribute to e. So K = 1 has exactly the score of b, and
    a model for which every transition is unseen cannot exceed that score.
    """
    is_unseen = ~(probabilities > _UNSEEN_THRESHOLD * background)
    covered_counts, pseudocount = by_fold.sum(axis=1) * ~is_uncovered, 0.5 * compute_count_unit(by_fold)
    unseen_fraction = (covered_counts @ is_unseen + pseudocount) / (covered_counts.sum() + 2 * pseudocount)
    probabilities = np.where(is_uncovered | np.isnan(probabilities), background, probabilities)
    smoothed = probabilities + unseen_fraction * (background - probabilities)
    return np.array([np.log(smoothed) @ by_fold, (is_unseen | is_uncovered) @ by_fold])


def compute_full_log_likelihood(matrix: sparse.csr_array) -> float:
    """Return the log-likelihood of the full chain, which is an upper bound for every latent model."""
    return float(matrix.data @ np.log(matrix.data / matrix.sum(axis=1)[compute_entry_rows(matrix)]))


def compute_information_criteria(
    log_likelihood: Array, n_parameters: Array, n_counts: float, lag: int
) -> tuple[Array, Array]:
    """Return AIC and BIC. Sliding windows overlap, so `log_likelihood` and `n_counts` are divided by `lag`."""
    deviance = -2 * log_likelihood / lag
    return deviance + 2 * n_parameters, deviance + n_parameters * np.log(max(n_counts / lag, 1.0))
