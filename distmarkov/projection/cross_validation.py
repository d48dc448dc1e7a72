"""The VAMP-2 score on held-out data, for selecting features and numbers of states."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import pairwise

import numpy as np

from distmarkov.arrays import Array
from distmarkov.diagnostics import warn
from distmarkov.engine.blocks import Block
from distmarkov.engine.folds import compute_fold_offsets
from distmarkov.engine.passes import Statistic, reduce_blocks
from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.ensemble.time import Duration, Lag, format_frames, is_collection
from distmarkov.errors import DistmarkovError, format_value, require_count
from distmarkov.projection.linear import compute_column_scales, compute_whitening_matrix
from distmarkov.projection.moments import Moments, compute_block_moments, create_moments_statistic, merge_moments
from distmarkov.results.base import Result, declare_dimensions


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(Result):
    """Hold the cross-validated VAMP-2 scores of `k` processes, without the 1 of the constant function.

    Higher is better. Scores are comparable only at the same `lag` and `k`.

    Attributes
    ----------
    scores, training_scores : ndarray of shape (n_splits,)
        The score of each split on its held-out folds and on its training folds. A large difference means overfitting.
    k : int
        The number of scored processes.
    lag : int
        The lag in frames.
    dt : Duration or None
        The time between frames, if known.
    """

    scores: Array = field(metadata=declare_dimensions("split"))
    training_scores: Array = field(metadata=declare_dimensions("split"))
    k: int
    lag: int
    dt: Duration | None

    @property
    def mean(self) -> float:
        """Return the mean held-out score.

        Returns
        -------
        float
            The mean of `scores`, or NaN if there was only one fold.
        """
        return float(self.scores.mean()) if len(self.scores) else np.nan

    @property
    def standard_error(self) -> float:
        """Return the standard error of `mean`.

        Returns
        -------
        float
            The standard error over the splits, or NaN if there was only one fold.
        """
        return float(self.scores.std(ddof=1) / np.sqrt(len(self.scores))) if len(self.scores) else np.nan

    def summary(self) -> Mapping[str, object]:
        """Summarize the scores for display.

        Returns
        -------
        mapping of str to object
            The mean held-out score with its standard error, the number of processes and the lag.
        """
        score = f"{self.mean:.4g} +- {self.standard_error:.2g} over {len(self.scores)} splits"
        return {"held-out VAMP-2": score, "processes": self.k, "lag": format_frames(self.lag, self.dt)}


def assign_fold_splits(n_folds: int, n_splits: int) -> Array:
    """Return the split that holds out each fold. The assignment is round-robin, so each split spans all the data."""
    return np.arange(n_folds) % require_count("n_splits", n_splits, 2)


def compute_vamp2_score(c00: Array, c0t: Array, ctt: Array) -> float:
    """Compute the VAMP-2 score from the held-out covariances of functions with unit variance in the training data."""
    w0, wt = (compute_whitening_matrix(matrix, np.ones(len(c00))) for matrix in (c00, ctt))
    return float(np.sum((w0.T @ c0t @ wt) ** 2))


def score_splits[T](
    splits: list[T], score_split: Callable[[list[T], T], tuple[float, float]], k: int, lag: int, dt: Duration | None
) -> CrossValidation:
    """Hold out each of `splits` in turn. ``score_split(training, held_out)`` returns the two scores in that order."""
    if len(splits) < 2:
        message = "There is only one fold, so no data can be held out and the score is NaN."
        warn("insufficient_folds", message, "Add data, or use a shorter lag.", n_folds=len(splits))
        splits = []
    scores = np.reshape([score_split(splits[:i] + splits[i + 1 :], split) for i, split in enumerate(splits)], (-1, 2))
    return CrossValidation(scores[:, 1], scores[:, 0], k, lag, dt)


def _compute_split_moments(lag: int, fold_offsets: Array, fold_splits: Array, block: Block) -> list[Moments]:
    """Compute the moments of the pairs of `block` that belong to each split."""
    empty = np.zeros(0)
    moments = [Moments(0, empty, empty, empty, empty, empty)] * (int(fold_splits.max()) + 1)
    fold_ranges = pairwise(np.clip(fold_offsets - block.start, 0, block.n_owned))
    for split, (start, stop) in zip(fold_splits, fold_ranges, strict=True):
        if start < stop:
            first, last = np.searchsorted(block.bounds, [start + 1, stop])
            bounds = np.clip(block.bounds[first - 1 : last + 1], start, stop + lag) - start
            fold_block = Block(block.data[start : start + bounds[-1]], block.start + start, stop - start, bounds)
            moments[split] = merge_moments(moments[split], compute_block_moments([lag], None, fold_block)[0])
    return moments


def _score_split(k: int, training_splits: list[Moments], held_out: Moments) -> tuple[float, float]:
    """Fit VAMP to `training_splits`, and return the training score and the held-out score of `k` processes."""
    training = reduce(merge_moments, training_splits)
    c00, c0t, ctt = (matrix / training.n_pairs for matrix in (training.m00, training.m0t, training.mtt))
    w0, wt = (compute_whitening_matrix(cov, compute_column_scales(c00, ctt)) for cov in (c00, ctt))
    left, singular_values, right = np.linalg.svd(w0.T @ c0t @ wt, full_matrices=False)
    if not len(singular_values):
        return 0.0, 0.0
    u, v, n = w0 @ left[:, :k], wt @ right[:k].T, held_out.n_pairs
    projected = u.T @ held_out.m00 @ u / n, u.T @ held_out.m0t @ v / n, v.T @ held_out.mtt @ v / n
    return float(np.sum(singular_values[:k] ** 2)), compute_vamp2_score(*projected)


def cross_validate_features(ens: Ensemble, lag: Lag, k: int = 5, *, n_splits: int = 5) -> CrossValidation:
    """Cross-validate the VAMP-2 score of features, in a single pass over the frames.

    Each split fits VAMP to its training folds, and scores the `k` slowest processes on its held-out folds.

    Parameters
    ----------
    ens : Ensemble
        The features.
    lag : int or str
        An int is in frames; a string such as ``"5 ns"`` is a physical time.
    k : int, default 5
        The number of processes to score.
    n_splits : int, default 5
        The number of splits, at least 2.

    Returns
    -------
    CrossValidation
        The held-out and training scores. With only one fold there are none, and a warning is issued.

    Raises
    ------
    DistmarkovError
        If `lag` is a sequence, or `k` or `n_splits` is invalid.

    References
    ----------
    .. [1] Wu and Noé, "Variational approach for learning Markov processes from time series data",
       J. Nonlinear Sci. 30, 23 (2020).

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> noise = np.random.default_rng(0).normal(size=(20_000, 3))
    >>> round(cross_validate_features(dm.from_arrays([noise]), lag=1, k=1).mean, 2)
    0.0
    """
    if is_collection(lag):
        raise DistmarkovError(f"lag is {format_value(lag)}; expected one lag. Scores at two lags are not comparable.")
    k, (lag_frames,) = require_count("k", k), require_ensemble(ens, "features").lag_frames(lag)
    ens.count_short_trajectories(lag_frames)
    fold_offsets = compute_fold_offsets(ens, lag_frames)
    fold_splits = assign_fold_splits(len(fold_offsets) - 1, n_splits)
    # One set of moments per split merges like one set per lag, and needs as much memory.
    template = create_moments_statistic([lag_frames] * (int(fold_splits.max()) + 1), ens.n_columns)
    compute_block = partial(_compute_split_moments, lag_frames, fold_offsets, fold_splits)
    splits = reduce_blocks(ens, Statistic("cross-validation", compute_block, template.merge, template.requirements))
    return score_splits([split for split in splits if split.n_pairs], partial(_score_split, k), k, lag_frames, ens.dt)
