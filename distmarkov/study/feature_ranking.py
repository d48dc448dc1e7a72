"""The ranking of candidate features by their held-out VAMP-2 scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from distmarkov.arrays import Array
from distmarkov.diagnostics import collect_diagnostics
from distmarkov.engine.write import compute
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.imd import reduce_sites
from distmarkov.projection import CrossValidation, cross_validate_features
from distmarkov.results.base import Result, declare_dimensions
from distmarkov.study.parameter_selection import MAX_REDUCED_COLUMNS, select_slowest_columns

N_SCORED_PROCESSES = 5
_MAX_IN_MEMORY_BYTES = 2**28
_MIN_RELATIVE_GAIN = 0.02  # a smaller gain, even if significant, does not justify decoding every frame again
_SIGNIFICANCE_LEVEL = 0.01  # low, since every update repeats the test


@dataclass(frozen=True, eq=False, repr=False)
class FeatureRanking(Result):
    """Hold the candidates of ``features = "auto"``, in descending order of their scores.

    Attributes
    ----------
    candidates : list of str
        The features of each candidate, in the syntax of the command line.
    scores, standard_errors, training_scores : ndarray of shape (n_candidates,)
        The mean held-out VAMP-2 score, its standard error, and the mean training score. NaN if not scored.
    column_counts : ndarray of shape (n_candidates,)
        The number of columns.
    selected : str
        The candidate that the study uses.
    reason : str
        Why it is used.
    lag : int
        The lag of the scores, in frames of the study.
    n_frames : int
        The number of frames in the sample; 0 if no candidate was scored.
    key : str
        A hash of the settings and the files for which the selection was made.
    """

    candidates: list[str]
    scores: Array = field(metadata=declare_dimensions("candidate"))
    standard_errors: Array = field(metadata=declare_dimensions("candidate"))
    training_scores: Array = field(metadata=declare_dimensions("candidate"))
    column_counts: Array = field(metadata=declare_dimensions("candidate"))
    selected: str
    reason: str
    lag: int
    n_frames: int
    key: str


def score_sample(sample: Ensemble, lag: int) -> CrossValidation:
    """Cross-validate the features of `sample`. Many columns are first reduced, as before the study's projection."""
    with collect_diagnostics():  # the study reports the problems of its own data
        if sample.n_columns > MAX_REDUCED_COLUMNS:
            if 4 * sample.n_frames * sample.n_columns <= _MAX_IN_MEMORY_BYTES:
                sample = compute(sample)  # so that the two passes decode it once
            sample = select_slowest_columns(sample, reduce_sites(sample, lag))
        return cross_validate_features(sample, lag, N_SCORED_PROCESSES)


def _is_significantly_better(scores: Array, current_scores: Array) -> bool:
    """Apply a one-sided paired t-test to the scores of the same splits, and require a relevant gain."""
    from scipy.special import stdtrit

    gains = scores - current_scores
    noise = stdtrit(len(gains) - 1, 1 - _SIGNIFICANCE_LEVEL) * gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > max(noise, _MIN_RELATIVE_GAIN * current_scores.mean()))


def select_candidate(scores: Mapping[str, CrossValidation], current: str | None) -> tuple[str, str]:
    """Return the best candidate and the reason. The `current` one is replaced only by a significantly better one."""
    if any(np.isnan(score.mean) for score in scores.values()):
        reason = "The data has too few folds to cross-validate, so the stored features or the first candidate are used."
        return current or next(iter(scores)), reason
    best = max(scores, key=lambda label: scores[label].mean)
    if current is None or best == current:
        return best, "It has the highest held-out score."
    if _is_significantly_better(scores[best].scores, scores[current].scores):
        return best, f"Its held-out score is significantly higher than that of {current}, which it replaces."
    return current, f"It is kept from the previous run, since the lead of {best} is within noise or under 2%."


def build_ranking(
    scores: Mapping[str, CrossValidation],
    samples: Mapping[str, Ensemble],
    selection: tuple[str, str],
    lag: int,
    key: str,
) -> FeatureRanking:
    """Build the ranking from the scores and the sample of each candidate, and the selected one with its reason."""
    labels = sorted(scores, key=lambda label: -np.nan_to_num(scores[label].mean))
    ordered = [scores[label] for label in labels]
    return FeatureRanking(
        candidates=labels,
        scores=np.array([score.mean for score in ordered]),
        standard_errors=np.array([score.standard_error for score in ordered]),
        training_scores=np.array([score.training_scores.mean() if len(score.scores) else np.nan for score in ordered]),
        column_counts=np.array([samples[label].n_columns for label in labels], np.int64),
        selected=selection[0],
        reason=selection[1],
        lag=lag,
        n_frames=max((sample.n_frames for sample in samples.values()), default=0),
        key=key,
    )
