"""Transition counts of an ensemble of states, split by fold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, overload

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.folds import MAX_FOLDS, compute_fold_offsets
from distmarkov.engine.passes import Statistic, merge_elementwise, reduce_blocks
from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.ensemble.time import Duration, Lag, format_frames, is_collection
from distmarkov.errors import DistmarkovError, require_choice
from distmarkov.markov.counting.kernels import find_row_ends, sum_over_folds
from distmarkov.markov.counting.milestoning import apply_milestoning
from distmarkov.markov.counting.sparse_counts import SparseCounts, count_labels, merge_sparse_counts
from distmarkov.results.base import Result, declare_dimensions

if TYPE_CHECKING:
    import xarray as xr

MAX_DENSE_STATES = 5_000
UNASSIGNED_RULES = ("milestone", "split")


@dataclass(frozen=True, eq=False, repr=False)
class Counts(Result):
    """Represent the sliding-window transition counts at one lag.

    Attributes
    ----------
    states : ndarray of shape (n_states,)
        Every visited label, sorted.
    matrix : sparse array of shape (n_states, n_states)
        ``matrix[i, j]`` is the number of frame pairs from ``states[i]`` to ``states[j]``.
    visits : ndarray of shape (n_states,)
        The number of frames in each state. It includes the unassigned frames that milestoning gave its label.
    by_fold : sparse array of shape (matrix.nnz, n_folds)
        Each entry of ``matrix.data`` split by fold, so that resampling reads no frames.
    lag : int
        The lag, in frames.
    dt : Duration or None
        The time between frames, if known.
    n_skipped : int
        The number of trajectories that were no longer than the lag.
    unassigned : {"milestone", "split"}
        The rule that was applied to unassigned frames; see `count_transitions`.
    """

    states: Array = field(metadata=declare_dimensions("state"))
    matrix: sparse.csr_array
    visits: Array = field(metadata=declare_dimensions("state"))
    by_fold: sparse.csr_array
    lag: int
    dt: Duration | None
    n_skipped: int = 0
    unassigned: str = "split"  # the rule of stored counts that predate this field

    @property
    def n_folds(self) -> int:
        """Return the number of folds, which is 1 if the counts cannot be resampled."""
        return int(self.by_fold.shape[1])

    @property
    def histogram(self) -> Array:
        """Return the fraction of the frames in each state."""
        return np.asarray(self.visits / self.visits.sum())

    def reweight_folds(self, weights: Array) -> sparse.csr_array:
        """Compute the count matrix of a resample or a training set.

        Parameters
        ----------
        weights : ndarray of shape (n_folds,)
            The multiplicity of each fold.

        Returns
        -------
        sparse array of shape (n_states, n_states)
            The weighted sum of the folds' count matrices.
        """
        indices, indptr = self.matrix.indices.copy(), self.matrix.indptr.copy()
        matrix = sparse.csr_array((self.by_fold @ weights, indices, indptr), self.matrix.shape)
        matrix.eliminate_zeros()
        return matrix

    def to_xarray(self) -> xr.Dataset:
        """Convert the counts to a dataset.

        Returns
        -------
        xarray.Dataset
            The visits and the count matrix.
        """
        return add_matrix_variable(super().to_xarray(), "matrix", self.matrix)

    def summary(self) -> Mapping[str, object]:
        """Summarize the counts for display.

        Returns
        -------
        mapping of str to object
            The lag, and the numbers of states, transitions and folds.
        """
        return {
            "states": f"{len(self.states):,}",
            "lag": format_frames(self.lag, self.dt),
            "transitions": f"{self.matrix.sum():,} ({self.matrix.nnz:,} distinct) in {self.n_folds} folds",
        }


def add_matrix_variable(dataset: xr.Dataset, name: str, matrix: sparse.csr_array) -> xr.Dataset:
    """Return `dataset` with a square `matrix` over its states: dense up to 5,000 states, and in COO form above."""
    states = dataset["state"].to_numpy()
    if len(states) <= MAX_DENSE_STATES:
        return dataset.assign({name: (("state", "next_state"), matrix.toarray())}).assign_coords(next_state=states)
    entries = matrix.tocoo()
    coordinates = {"source": ("entry", states[entries.row]), "target": ("entry", states[entries.col])}
    return dataset.assign({name: ("entry", entries.data)}).assign_coords(coordinates)


def build_counts(
    visits: SparseCounts,
    pairs: SparseCounts,
    n_folds: int,
    lag: int,
    dt: Duration | None,
    n_skipped: int = 0,
    unassigned: str = "milestone",
) -> Counts:
    """Build `Counts` from the merged counts of labels (`visits`) and of label pairs (`pairs`)."""
    states, size = visits.keys, len(pairs.keys)
    index_dtype = np.dtype("int32" if size < 2**31 else "int64")
    columns, totals = np.empty(size, index_dtype), np.empty(size, np.int64)
    fold_indptr, indptr = np.zeros(size + 1, index_dtype), np.zeros(len(states) + 1, index_dtype)
    nnz = size and sum_over_folds(pairs.keys, pairs.counts, columns, totals, fold_indptr[1:])
    columns, totals, fold_indptr = columns[:nnz], totals[:nnz], fold_indptr[: nnz + 1]
    if len(states) and states[-1] >= len(states):  # the labels differ from the state indices
        if states[-1] <= 4 * nnz:
            index_by_label = np.empty(states[-1] + 1, index_dtype)
            index_by_label[states] = np.arange(len(states))
            columns = index_by_label[columns]
        else:
            columns = np.searchsorted(states, columns).astype(index_dtype)
    find_row_ends(pairs.keys, fold_indptr, states, indptr[1:])
    matrix = sparse.csr_array((totals, columns, indptr), (len(states),) * 2)
    by_fold = sparse.csr_array((pairs.counts, pairs.folds.astype(index_dtype), fold_indptr), (nnz, n_folds))
    return Counts(states, matrix, visits.counts, by_fold, lag, dt, n_skipped, unassigned)


def _count_block(lags: Sequence[int], fold_offsets: Sequence[Array], block: Block) -> list[SparseCounts]:
    return count_labels(block.data[:, 0], block, lags, fold_offsets)


@overload
def count_transitions(states: Ensemble, lag: Lag, unassigned: str = ...) -> Counts: ...  # type: ignore[overload-overlap]
@overload
def count_transitions(states: Ensemble, lag: Sequence[Lag], unassigned: str = ...) -> list[Counts]: ...
def count_transitions(
    states: Ensemble, lag: Lag | Sequence[Lag], unassigned: str = "milestone"
) -> Counts | list[Counts]:
    """Count transitions at one lag, or at several lags in a single pass.

    No pair spans two trajectories. Unassigned frames (-1) at either end of a trajectory are ignored.

    Parameters
    ----------
    states : Ensemble
        An ensemble of states with one column.
    lag : int, str or sequence of these
        An int is frames; a string such as ``"5 ns"`` is physical.
    unassigned : {"milestone", "split"}, default "milestone"
        The rule for a -1 between assigned frames. With "milestone" it takes the last assigned label, which keeps the
        transitions between cores and costs two more passes. With "split" it is missing data, and no pair spans it.

    Returns
    -------
    Counts or list of Counts
        The counts; a list in the order of `lag` if that is a sequence.

    Raises
    ------
    DistmarkovError
        If `states` is not a single column of states, or has no pair of frames at the longest lag,
        or `unassigned` is unknown.

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> states = dm.from_arrays([np.array([7, 7, 9, -1, 9, 7])])
    >>> counts = dm.count_transitions(states, lag=1)
    >>> counts.states.tolist(), counts.matrix.toarray().tolist()
    ([7, 9], [[1, 1], [1, 2]])
    >>> dm.count_transitions(states, lag=1, unassigned="split").matrix.toarray().tolist()
    [[1, 1], [1, 0]]
    """
    if require_ensemble(states, "states").n_columns != 1:
        raise DistmarkovError(
            f"states has {states.n_columns} columns, one for each site; expected 1. Select a site with "
            "select_sites, or model them all with fit_imd. If each row is a trajectory, pass list(array)."
        )
    lags = states.lag_frames(lag)
    counts_by_lag = count_at_lags(states, lags, required_lag=max(lags), unassigned=unassigned)
    return counts_by_lag if is_collection(lag) else counts_by_lag[0]


def compute_counting_requirements(n_frames: int, lags: Sequence[int], n_states: int = 0) -> PassRequirements:
    """Compute the requirements of a counting pass. They exclude the pair counts if `n_states` is 0 (unknown)."""
    return PassRequirements(
        overlap=max(lags),
        frame_bytes=16 + 20 * len(lags),
        value_bytes=17 * len(lags) * min(n_frames, MAX_FOLDS * n_states**2) // 2,
        block_bytes=2**28,  # large, because each block ends with a merge of all distinct pairs so far
        remedy="Use fewer states or a shorter lag.",
    )


def _run_passes(ens: Ensemble, lags: Sequence[int], n_states: int, unassigned: str) -> list[Counts]:
    """Count at all `lags` in one pass, or recursively at each half of them if their counts exceed a task's memory."""
    requirements = compute_counting_requirements(ens.n_frames, lags, n_states)
    if (middle := len(lags) // 2) and 8 * requirements.value_bytes > get_capacity().task_bytes:
        halves = lags[:middle], lags[middle:]
        return [counts for half in halves for counts in _run_passes(ens, half, n_states, unassigned)]
    fold_offsets = [compute_fold_offsets(ens, lag) for lag in lags]
    count_block, merge = partial(_count_block, lags, fold_offsets), partial(merge_elementwise, merge_sparse_counts)
    visits, *pair_counts = reduce_blocks(ens, Statistic("transition counts", count_block, merge, requirements))
    return [
        build_counts(visits, pairs, len(offsets) - 1, lag, ens.dt, int((ens.lengths <= lag).sum()), unassigned)
        for lag, offsets, pairs in zip(lags, fold_offsets, pair_counts, strict=True)
        if len(pairs.keys)
    ]


def count_at_lags(
    ens: Ensemble, lags: Sequence[int], required_lag: int, n_states: int = 0, unassigned: str = "milestone"
) -> list[Counts]:
    """Count at each of `lags` that has a pair of frames. Raise `DistmarkovError` if the lag `required_lag` has none."""
    require_choice("unassigned", unassigned, UNASSIGNED_RULES)
    ens.count_short_trajectories(required_lag)
    # The visits show whether any frame is unassigned, so data without -1 needs no scan.
    counts_by_lag = _run_passes(ens, lags, n_states, unassigned)
    is_fully_assigned = bool(counts_by_lag) and counts_by_lag[0].visits.sum() == ens.n_frames
    if unassigned == "milestone" and not is_fully_assigned and (filled := apply_milestoning(ens)) is not ens:
        counts_by_lag.clear()  # frees their memory for the next pass
        counts_by_lag = _run_passes(filled, lags, n_states, unassigned)
    if all(counts.lag != required_lag for counts in counts_by_lag):
        lag_text = format_frames(required_lag, ens.dt)
        if unassigned == "milestone":
            raise DistmarkovError(
                f"No trajectory is longer than the lag of {lag_text} without the unassigned frames (-1) at its ends. "
                "Use a shorter lag, or assign more frames to states."
            )
        raise DistmarkovError(
            f"No range of assigned frames is longer than the lag of {lag_text}: with unassigned='split', every pair "
            "meets a -1. Use a shorter lag, or unassigned='milestone' if -1 marks the frames between states."
        )
    return counts_by_lag


def convert_to_counts(counts: Counts | Array | sparse.csr_array) -> Counts:
    """Convert a square count matrix to `Counts` with a lag of one frame and one fold. Return `Counts` unchanged."""
    if isinstance(counts, Counts):
        return counts
    if not (sparse.issparse(counts) or isinstance(counts, np.ndarray)) or counts.dtype.kind not in "iuf":
        raise DistmarkovError(f"counts must be Counts at one lag or a numeric matrix; found {type(counts).__name__}.")
    if counts.ndim != 2 or counts.shape[0] != counts.shape[1]:
        raise DistmarkovError(f"counts has shape {counts.shape}; expected a square matrix.")
    matrix = sparse.csr_array(counts, dtype=np.float64 if counts.dtype.kind == "f" else np.int64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if not (matrix.nnz and np.all(np.isfinite(matrix.data)) and matrix.data.min() > 0):
        raise DistmarkovError("counts is empty, or has a negative or non-finite entry; expected transition counts.")
    fold_indptr = np.arange(matrix.nnz + 1, dtype=matrix.indptr.dtype)
    by_fold = sparse.csr_array((matrix.data, np.zeros_like(matrix.indices), fold_indptr), (matrix.nnz, 1))
    visits = (matrix.sum(axis=0) + matrix.sum(axis=1)) / 2
    return Counts(np.arange(matrix.shape[0]), matrix, visits, by_fold, 1, None)
