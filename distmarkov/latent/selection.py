"""Selection of the number K of latent states, and of the self-transition term, by cross-validation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.latent import scores
from distmarkov.latent.baseline import MEASURE_TOLERANCE, FullChainBaseline, compute_total_variation, shrink_dwell_times
from distmarkov.latent.factors import Factors
from distmarkov.latent.initialization import FitProblem
from distmarkov.latent.measure import classify_model_states, compute_count_unit, compute_invariant_measure
from distmarkov.latent.multistart import FitJob, FitOptions, estimate_sweep_cost, fit_jobs, is_large, run_batched
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.linalg.connectivity import compute_entry_rows
from distmarkov.results.base import Result, declare_dimensions

_MAX_SPLITS = 5
_MIN_SEARCH_LIMIT, _MAX_SEARCH_LIMIT = 16, 256
_SOFT_LIMIT_COST = 2**23  # of one sweep at the soft limit of K
_HARD_LIMIT_ELEMENTS = 2**22  # of one (n_states, K) array at the hard limit of K
_MAX_TRAINING_STARTS = 4
_MAX_LARGE_CANDIDATE_STARTS = 2
_PILOT_RANK = 16  # the K at which the models with and without self-transitions are first compared
# In log-likelihood per transition. Below this the term does not improve the measure, and the diagonal counts are of
# more use in fitting the memberships.
_MIN_SELF_TRANSITION_GAIN = 0.02
_SEARCH_RESOLUTION = 1.15  # the search resolves values of K that differ by more than this factor


@dataclass(frozen=True, eq=False, repr=False)
class LatentChoice(Result):
    """Record the scores of each candidate number K of latent states, and those of the full chain.

    Attributes
    ----------
    candidates : ndarray of shape (n_candidates,)
        The values of K, increasing from 1, which without self-transitions is the histogram.
    chosen : int
        The smallest K that ties with the best: its score is within one standard error, and its measure within 5% in
        total variation. If that measure disagrees with the full chain's, the next K that agrees, or else the closest.
    limit : int
        The final upper limit of the search.
    scores, errors : ndarray of shape (n_candidates,)
        The held-out log-likelihood per transition, and the standard error of its difference from the best.
    unseen : ndarray of shape (n_candidates,)
        The fraction of held-out transitions that have negligible probability under the unsmoothed trained model, or
        that start in a state absent from the training counts.
    log_likelihoods, aic, bic : ndarray of shape (n_candidates,)
        The log-likelihood and the information criteria of the fit to all counts. Lower criteria are better.
    measures : ndarray of shape (n_candidates, n_states)
        The invariant measure of each candidate.
    full_score, full_error, full_unseen, full_aic, full_bic : float
        The same quantities for the full chain. `full_error` refers to its difference from the chosen model.
    self_transitions : bool
        Whether the candidates have the self-transition term.
    self_transition_gain : float or None
        The held-out log-likelihood per transition that this term adds at the K selected by score. None if the models
        with and without it were not compared.
    """

    candidates: Array = field(metadata=declare_dimensions("candidate"))
    chosen: int
    limit: int
    scores: Array = field(metadata=declare_dimensions("candidate"))
    errors: Array = field(metadata=declare_dimensions("candidate"))
    unseen: Array = field(metadata=declare_dimensions("candidate"))
    log_likelihoods: Array = field(metadata=declare_dimensions("candidate"))
    aic: Array = field(metadata=declare_dimensions("candidate"))
    bic: Array = field(metadata=declare_dimensions("candidate"))
    measures: Array = field(metadata=declare_dimensions("candidate", "state"))
    full_score: float
    full_error: float
    full_unseen: float
    full_aic: float
    full_bic: float
    self_transitions: bool = False
    self_transition_gain: float | None = None

    @property
    def score(self) -> float:
        """Return the held-out log-likelihood per transition of the chosen model.

        Returns
        -------
        float
            The entry of `scores` for `chosen`.
        """
        return float(self.scores[self.candidates == self.chosen][0])

    @property
    def chosen_unseen(self) -> float:
        """Return the fraction of held-out transitions that the chosen model had not seen in training.

        Returns
        -------
        float
            The entry of `unseen` for `chosen`.
        """
        return float(self.unseen[self.candidates == self.chosen][0])

    @property
    def by_score(self) -> int:
        """Return the K that the scores alone would select, without comparing the measures.

        Returns
        -------
        int
            The smallest candidate within one standard error of the best score.
        """
        return int(self.candidates[np.argmax(self.scores.max() - self.scores <= self.errors + 1e-10)])

    @property
    def full_chain_wins(self) -> bool:
        """Test whether the full chain predicts held-out counts better than the chosen model.

        Returns
        -------
        bool
            True if `full_score` exceeds `score` by more than `full_error`.
        """
        return self.full_score - self.score > self.full_error + 1e-12

    def summary(self) -> Mapping[str, object]:
        """Summarize the selection for display.

        Returns
        -------
        mapping of str to object
            The chosen K, the held-out scores, and the models that AIC and BIC prefer.
        """
        return {
            "chosen": f"K = {self.chosen}, of {', '.join(map(str, self.candidates))}",
            "held-out log-likelihood": f"{self.score:.5g} per transition; "
            f"{'K = 1' if self.self_transitions else 'histogram'} {self.scores[0]:.5g}, "
            f"full chain {self.full_score:.5g}",
            "AIC prefers": "the full chain" if self.full_aic < self.aic.min() else self.candidates[self.aic.argmin()],
            "BIC prefers": "the full chain" if self.full_bic < self.bic.min() else self.candidates[self.bic.argmin()],
        }


class _Split:
    """Hold the training counts of one split, and its held-out pairs with their counts in each of `held_out_folds`."""

    def __init__(self, counts: Counts, held_out_folds: Array) -> None:
        is_training = np.isin(np.arange(counts.n_folds), held_out_folds, invert=True)
        self.training = FitProblem(counts.reweight_folds(is_training.astype(float)))
        by_fold = counts.by_fold[:, held_out_folds]
        entries = np.flatnonzero(np.diff(by_fold.indptr))
        self.pairs = compute_entry_rows(counts.matrix)[entries], counts.matrix.indices[entries]
        self.by_fold = by_fold[entries]
        self.background, self.is_uncovered = scores.compute_background(self.training.matrix, *self.pairs)

    @cached_property
    def sticky_training(self) -> FitProblem:
        """Return the training problem of the model with self-transitions."""
        return FitProblem(self.training.matrix, True)

    def score_model(self, factors: Factors | None) -> Array:
        """Return the (2, n_folds) result of `scores.score_folds` for `factors`, or for the full chain if None."""
        if factors is None:
            probabilities = scores.compute_full_chain_probabilities(self.training.matrix, *self.pairs)
        else:
            probabilities = scores.compute_transition_probabilities(factors, *self.pairs)
        return scores.score_folds(probabilities, self.background, self.is_uncovered, self.by_fold)


def _compare_scores(first: Array, second: Array, fold_sizes: Array) -> tuple[float, float]:
    """Return the log-likelihood of `first` minus that of `second` per transition, and its standard error over folds."""
    differences, n_folds, n_counts = first[0] - second[0], len(fold_sizes), fold_sizes.sum()
    mean = differences.sum() / n_counts
    variance = np.sum((differences - mean * fold_sizes) ** 2) * n_folds / max(n_folds - 1, 1)
    return float(mean), float(np.sqrt(variance) / n_counts)


def _find_best_candidates(fold_scores: Mapping[int, Array], fold_sizes: Array) -> tuple[int, list[int]]:
    """Return the K with the best score, and every K within one standard error of it in increasing order."""
    best_k = max(sorted(fold_scores), key=lambda k: round(fold_scores[k][0].sum() / fold_sizes.sum(), 10))
    comparisons = {k: _compare_scores(fold_scores[best_k], fold_scores[k], fold_sizes) for k in sorted(fold_scores)}
    return best_k, [k for k, (difference, error) in comparisons.items() if difference <= error + 1e-10]


def _count_visited_states(matrix: sparse.csr_array) -> int:
    return int(np.count_nonzero(matrix.sum(axis=0) + matrix.sum(axis=1)))


def compute_search_limits(matrix: sparse.csr_array, max_latent: int | None) -> tuple[int, int]:
    """Return the soft limit of K, and the hard limit that applies while the score is still improving.

    Both are below n^2 / (2n - 1), where a latent model has as many parameters as the full chain.
    """
    n = _count_visited_states(matrix)
    # With powers of two, the last step is a full doubling, whose gain is distinguishable from noise.
    soft_exponent = np.round(np.log2(_SOFT_LIMIT_COST / estimate_sweep_cost(matrix)))
    hard_exponent = np.floor(np.log2(_HARD_LIMIT_ELEMENTS / matrix.shape[0]))
    limits = np.clip(np.exp2([soft_exponent, hard_exponent]), _MIN_SEARCH_LIMIT, _MAX_SEARCH_LIMIT)
    soft_limit, hard_limit = (max(1, min((n * n - 1) // (2 * n - 1), max_latent or int(limit))) for limit in limits)
    return soft_limit, hard_limit


def search_candidates(
    score_candidates: Callable[[list[int]], list[Array]], fold_sizes: Array, limits: tuple[int, int], full_score: float
) -> dict[int, Array]:
    """Double K until two consecutive steps bring no gain, then bisect the intervals around the chosen and the best K.

    If the score still improves at the soft limit, the search continues to the hard limit, unless it could not reach
    `full_score` there: a doubling adds at most one bit of information about the next state.
    Return the (2, n_folds) result of `score_candidates` for each evaluated K.
    """
    limit, hard_limit = limits
    fold_scores: dict[int, Array] = {}
    pending = sorted({1, min(2, limit), min(4, limit)})
    while pending:
        fold_scores.update(zip(pending, score_candidates(pending), strict=True))
        evaluated, (best_k, (chosen_k, *_)) = sorted(fold_scores), _find_best_candidates(fold_scores, fold_sizes)
        deficit = full_score - fold_scores[chosen_k][0].sum() / fold_sizes.sum()
        if chosen_k == limit < hard_limit and deficit < np.log(hard_limit / limit):
            limit = min(2 * limit, hard_limit)
        if evaluated[-1] < min(limit, 2 * chosen_k + 1):
            pending = [min(2 * evaluated[-1], limit)]
        else:
            intervals = [(low, high) for low, high in pairwise(evaluated) if {low, high} & {best_k, chosen_k}]
            pending = [(low + high) // 2 for low, high in intervals if high > max(low + 1, low * _SEARCH_RESOLUTION)]
    return fold_scores


def _can_gain_from_self_transitions(matrix: sparse.csr_array) -> bool:
    """Test whether there are off-diagonal counts, and enough diagonal ones for the minimum gain.

    A diagonal count gains at most about the logarithm of the number of counts.
    """
    diagonal, total = matrix.diagonal(), matrix.data.sum()
    max_gain = diagonal.sum() / total * np.log(total / compute_count_unit(matrix))
    return bool(np.count_nonzero(diagonal) < matrix.nnz and max_gain > _MIN_SELF_TRANSITION_GAIN)


def select_self_transitions(
    score_candidates: Callable[[bool, list[int]], list[Array]],
    search: Callable[[bool], dict[int, Array]],
    fold_sizes: Array,
    pilot_k: int,
) -> bool:
    """Test whether self-transitions improve the held-out score by more than one standard error and a minimum gain.

    Two searches for K would double the cost. So the model that is better at `pilot_k` is searched first, and the other
    only if it is better at the K that this search selects. The two selected models are then compared.
    """

    def is_sticky_better(sticky_k: int, plain_k: int) -> bool:
        (sticky,), (plain,) = score_candidates(True, [sticky_k]), score_candidates(False, [plain_k])
        gain, error = _compare_scores(sticky, plain, fold_sizes)
        return gain > max(error, _MIN_SELF_TRANSITION_GAIN)

    def select_k(self_transitions: bool) -> int:
        return _find_best_candidates(search(self_transitions), fold_sizes)[1][0]

    k = select_k(self_transitions := is_sticky_better(pilot_k, pilot_k))
    if is_sticky_better(k, k) == self_transitions:
        return self_transitions
    return is_sticky_better(select_k(True), select_k(False))


def select_rank(
    counts: Counts,
    self_transitions: bool | None,
    baseline: FullChainBaseline | None,
    limits: tuple[int, int],
    n_starts: int,
    options: FitOptions,
) -> tuple[LatentChoice, Factors]:
    """Select K, and `self_transitions` if None. Return the record of the search and the chosen fit.

    At least two folds must have counts.
    """
    matrix, fold_sizes = counts.matrix, counts.by_fold.sum(axis=0)
    n, folds = _count_visited_states(matrix), np.flatnonzero(fold_sizes)
    groups = [folds[index::_MAX_SPLITS] for index in range(min(_MAX_SPLITS, len(folds)))]
    if is_large(matrix):  # one split has enough counts
        groups, n_candidate_starts = groups[:1], min(n_starts, _MAX_LARGE_CANDIDATE_STARTS)
        splits = [_Split(counts, groups[0])]
    else:
        calls, n_candidate_starts = [partial(_Split, counts, group) for group in groups], n_starts
        splits = run_batched(calls, estimate_sweep_cost(matrix) * n, "training sets")
    fold_sizes, n_training_starts = fold_sizes[np.concatenate(groups)], min(n_candidate_starts, _MAX_TRAINING_STARTS)

    score_cache: dict[tuple[bool, int], Array] = {}

    def score_candidates(is_sticky: bool, batch: Sequence[int]) -> list[Array]:
        if missing := [k for k in batch if (is_sticky, k) not in score_cache]:
            problems = [split.sticky_training if is_sticky else split.training for split in splits]
            jobs = [FitJob(problem, k, n_training_starts, screened=True) for k in missing for problem in problems]
            fits = iter(fit_jobs(jobs, options))
            for k in missing:
                score_cache[is_sticky, k] = np.hstack([split.score_model(next(fits)) for split in splits])
        return [score_cache[is_sticky, k] for k in batch]

    def search_ranks(is_sticky: bool) -> dict[int, Array]:
        full_score = full_scores[0].sum() / fold_sizes.sum()
        return search_candidates(partial(score_candidates, is_sticky), fold_sizes, limits, full_score)

    full_scores = np.hstack([split.score_model(None) for split in splits])
    if is_compared := self_transitions is None and _can_gain_from_self_transitions(matrix):
        pilot_k = min(_PILOT_RANK, limits[0])
        self_transitions = select_self_transitions(score_candidates, search_ranks, fold_sizes, pilot_k)
    fold_scores, gain = search_ranks(self_transitions := bool(self_transitions)), None
    candidates, (best_k, tied) = sorted(fold_scores), _find_best_candidates(fold_scores, fold_sizes)
    if is_compared:
        gain, _ = _compare_scores(score_candidates(True, tied[:1])[0], score_candidates(False, tied[:1])[0], fold_sizes)
    if self_transitions:
        baseline = shrink_dwell_times(baseline, matrix)
    if baseline is None:
        splits.clear()  # each is as large as the counts

    problem, connectivity = FitProblem(matrix, self_transitions), classify_model_states(counts, self_transitions)
    log_likelihoods, measures, final_fits = {}, {}, {}

    def fit_candidates(batch: Sequence[int], final_k: int) -> None:
        """Fit each K of `batch` to all counts. Only `final_k` gets all starts, and only its factors are retained."""
        jobs = [FitJob(problem, k, n_starts if k == final_k else n_candidate_starts, k != final_k) for k in batch]
        for k, factors in zip(batch, fit_jobs(jobs, options), strict=True):
            log_likelihoods[k] = scores.compute_log_likelihood(factors, matrix)
            measures[k] = compute_invariant_measure(factors, connectivity)[0]
            if k == final_k:
                final_fits[k] = factors

    # Large counts are fitted for one K at a time, to bound the memory.
    for batch in [[k] for k in candidates] if is_large(matrix) else [candidates]:
        fit_candidates(batch, tied[0])
    # A rarely visited basin contributes little to the score, even if its probability is high.
    chosen_k = next(k for k in tied if compute_total_variation(measures[k], measures[best_k]) <= MEASURE_TOLERANCE)
    eligible = [k for k in candidates if k >= chosen_k]
    while baseline is not None:
        while not (agreeing := [k for k in eligible if baseline.agrees_with(measures[k])]) and eligible[-1] < limits[1]:
            eligible.append(min(2 * eligible[-1], limits[1]))
            (fold_scores[eligible[-1]],) = score_candidates(self_transitions, eligible[-1:])
            fit_candidates(eligible[-1:], chosen_k)
        closest_k = min(eligible, key=lambda k: round(baseline.compute_distance(measures[k]), 10))
        candidates, chosen_k = sorted(fold_scores), min(agreeing, default=closest_k)
        best_k = _find_best_candidates(fold_scores, fold_sizes)[0]
        if chosen_k in final_fits:
            break
        fit_candidates([chosen_k], chosen_k)  # the final fit can have another measure, so it is compared again
    if chosen_k not in final_fits:
        fit_candidates([chosen_k], chosen_k)

    # In the following arrays, the last entry belongs to the full chain.
    n_parameters = np.array([k * (n - 1) + n * (k - 1 + self_transitions) for k in candidates] + [n * (n - 1)])
    all_log_likelihoods = np.array([*log_likelihoods.values(), scores.compute_full_log_likelihood(matrix)])
    aic, bic = scores.compute_information_criteria(all_log_likelihoods, n_parameters, matrix.data.sum(), counts.lag)
    held_out, unseen = np.array([fold_scores[k] for k in candidates] + [full_scores]).sum(axis=2).T / fold_sizes.sum()
    return LatentChoice(
        candidates=np.array(candidates),
        chosen=chosen_k,
        limit=max(limits[0], candidates[-1]),
        scores=held_out[:-1],
        errors=np.array([_compare_scores(fold_scores[best_k], fold_scores[k], fold_sizes)[1] for k in candidates]),
        unseen=unseen[:-1],
        log_likelihoods=all_log_likelihoods[:-1],
        aic=aic[:-1],
        bic=bic[:-1],
        measures=np.array([*measures.values()]),
        full_score=float(held_out[-1]),
        full_error=_compare_scores(full_scores, fold_scores[chosen_k], fold_sizes)[1],
        full_unseen=float(unseen[-1]),
        full_aic=float(aic[-1]),
        full_bic=float(bic[-1]),
        self_transitions=self_transitions,
        self_transition_gain=gain,
    ), final_fits[chosen_k]
