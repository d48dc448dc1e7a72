"""Folds: a few nearly independent subsets of the data, which bootstrap and cross-validation resample."""

import numpy as np

from distmarkov.arrays import Array, compute_offsets, expand_ranges
from distmarkov.ensemble.ensemble import Ensemble

MAX_FOLDS = 32

_MIN_INDEPENDENT_UNITS = 10  # with this many trajectories, or starting structures, no trajectory is split
_TARGET_SPLIT_FOLDS = 20
_MIN_LAGS_PER_FOLD = 20


def compute_fold_offsets(ens: Ensemble, lag: int) -> Array:
    """Return the first row of each fold, followed by the number of rows. A pair is in its first frame's fold.

    A fold consists of consecutive whole trajectories. Those with the same starting structure stay together if there
    are enough such groups. If a few trajectories contain most of the pairs, they are split into ranges of equal length.
    The folds depend only on ``ens.lengths``, ``ens.starts`` and `lag`.
    """
    pair_counts = np.maximum(ens.lengths - lag, 0)
    pair_offsets, n_pairs = compute_offsets(pair_counts), int(pair_counts.sum())
    trajectories = np.flatnonzero(pair_counts > 0)
    offsets = np.zeros_like(trajectories)
    if n_pairs**2 < (_MIN_INDEPENDENT_UNITS - 0.5) * np.sum(pair_counts.astype(float) ** 2):
        fold_length = max(n_pairs / _TARGET_SPLIT_FOLDS, _MIN_LAGS_PER_FOLD * lag)
        n_folds = (pair_counts > 0) * np.maximum(1, np.round(pair_counts / fold_length)).astype(np.int64)
        trajectories = np.repeat(np.arange(len(ens)), n_folds)
        offsets = expand_ranges(np.zeros_like(n_folds), n_folds) * pair_counts[trajectories] // n_folds[trajectories]
    if ens.starts is not None and not offsets.any():
        start_labels = np.asarray(ens.starts)[trajectories]
        is_fold_start = np.append(True, start_labels[1:] != start_labels[:-1])
        if is_fold_start.sum() >= _MIN_INDEPENDENT_UNITS:
            trajectories, offsets = trajectories[is_fold_start], offsets[is_fold_start]
    if len(trajectories) > MAX_FOLDS:
        fold_indices = (pair_offsets[trajectories] + offsets) * MAX_FOLDS // n_pairs
        is_fold_start = np.append(True, fold_indices[1:] != fold_indices[:-1])
        trajectories, offsets = trajectories[is_fold_start], offsets[is_fold_start]
    return np.concatenate([[0], (ens.edges[trajectories] + offsets)[1:], [ens.n_frames]])
