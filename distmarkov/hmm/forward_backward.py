"""The expectation step over shards of labels.

A shard holds whole trajectories, or one piece of a long one. For those pieces a first pass computes transfer matrices,
a scan over them gives the messages at every cut, and the second pass is then exact on each piece alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from distmarkov.arrays import Array
from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.graph import map_tasks, persist_tasks, reduce_tasks
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.hmm import kernels
from distmarkov.hmm.shards import Shard, plan_shards

_MIN_END_LAGS = 64


@dataclass(frozen=True, eq=False)
class Parameters:
    """The transition matrix (m, m), emission matrix (m, n) and initial distribution (m,) of m hidden states."""

    transitions: Array
    emissions: Array
    initial: Array

    @property
    def likelihoods(self) -> Array:
        """Return the emission table that the kernels take."""
        return np.ascontiguousarray(np.vstack([self.emissions.T, np.ones(len(self.initial))]))


@dataclass(frozen=True, eq=False)
class Expectations:
    """Expected counts: of hidden transitions by fold (n_folds, m, m), of emissions (m, n) and of first states (m,).

    If requested, `emissions` is also split by fold, with shape (n_folds, m, n).
    """

    log_likelihood: float
    transitions: Array
    emissions: Array
    initial: Array

    def __add__(self, other: Self) -> Expectations:
        return Expectations(*(vars(self)[name] + value for name, value in vars(other).items()))


type Messages = tuple[Array, Array]


def compute_posteriors(
    labels: Array, bounds: Array, fold_offsets: Array, model: Parameters, messages: Messages
) -> tuple[float, Array, Array]:
    """Return a shard's log-likelihood, posteriors (n_frames, m), and expected transitions by fold."""
    (priors, futures), n_hidden, likelihoods = messages, len(model.initial), model.likelihoods
    posteriors, pair_counts = np.zeros((len(labels), n_hidden)), np.zeros((len(fold_offsets) - 1, n_hidden, n_hidden))
    arguments, hidden = (labels, bounds, model.transitions, likelihoods), tuple(range(n_hidden))
    log_likelihood = kernels.run_forward(*arguments, priors, posteriors, hidden)
    kernels.run_backward(*arguments, futures, len(priors), fold_offsets[:-1], posteriors, pair_counts, hidden)
    return log_likelihood, posteriors, pair_counts * model.transitions


def _load_labels(data: Shard | tuple[Array, Array]) -> tuple[Array, Array]:
    return data.load() if isinstance(data, Shard) else data


def _sum_emissions(labels: Array, bounds: Array, posteriors: Array, n_labels: int) -> Array:
    """Sum the posteriors of each label into shape (m, n_labels + 1); the last column is for the label -1."""
    totals = np.zeros((n_labels + 1, posteriors.shape[1]))
    kernels.sum_posteriors(labels, bounds, posteriors, totals, tuple(range(posteriors.shape[1])))
    return totals.T


def _compute_expectations(
    data: Shard | tuple[Array, Array],
    fold_offsets: Array,
    is_continuation: bool,
    by_fold: bool,
    jobs: Sequence[tuple[Parameters, Messages, int | None]],
) -> list[Expectations]:
    (labels, bounds), results = _load_labels(data), []
    for model, messages, omitted_fold in jobs:
        log_likelihood, posteriors, transitions = compute_posteriors(labels, bounds, fold_offsets, model, messages)
        if omitted_fold is not None:
            posteriors[fold_offsets[omitted_fold] : fold_offsets[omitted_fold + 1]] = transitions[omitted_fold] = 0
        sum_ranges = partial(_sum_emissions, labels, posteriors=posteriors, n_labels=model.emissions.shape[1])
        if by_fold:
            emissions = np.array([sum_ranges(np.array([fold])) for fold in pairwise(fold_offsets)])
        else:
            emissions = sum_ranges(bounds)
        first_frames = np.minimum(bounds, bounds[:, :1] + (0 if is_continuation else len(messages[0])))
        results.append(
            Expectations(log_likelihood, transitions, emissions[..., :-1], sum_ranges(first_frames).sum(axis=1))
        )
    return results


def _compute_transfer(labels: Array, model: Parameters, lag: int) -> Array:
    """Compute the transfer matrix of each sequence, up to a factor.

    If the products over both ends have rank one, the frames between them only contribute to that factor.
    """
    (head, tail), size = np.empty((2, lag, *model.transitions.shape)), _MIN_END_LAGS * lag
    multiply = partial(kernels.multiply_transfers, transitions=model.transitions, emissions=model.likelihoods)
    while 4 * size <= len(labels):
        tail_start = (len(labels) - size) // lag * lag
        if multiply(labels[:size], products=head) and multiply(labels[tail_start:], products=tail):
            return np.asarray(head.sum(axis=2)[:, :, None] * tail.sum(axis=1)[:, None, :])
        size *= 4
    multiply(labels, products=head)
    return np.asarray(head)


def _compute_transfers(data: Shard | tuple[Array, Array], models: Sequence[Parameters], lag: int) -> Array:
    labels = _load_labels(data)[0]
    return np.array([_compute_transfer(labels, model, lag) for model in models])


def _add_lists(left: list[Expectations], right: list[Expectations]) -> list[Expectations]:
    return [first + second for first, second in zip(left, right, strict=True)]


def _normalize(vectors: Array) -> Array:
    return np.asarray(vectors / vectors.sum(axis=-1, keepdims=True))


class ShardedLabels:
    """The labels of an ensemble, indexed by `states`, for models of `n_hidden` states.

    With `persist`, they stay on the workers if they fit in half of their memory. Otherwise each pass reads them again.
    """

    def __init__(
        self, ens: Ensemble, states: Array, lag: int, fold_offsets: Array, n_hidden: int, *, persist: bool = True
    ) -> None:
        self.ens, self.states, self.lag, self.fold_offsets = ens, states, lag, fold_offsets
        self.shards, capacity = plan_shards(ens, states, lag, fold_offsets, n_hidden), get_capacity()
        self._handles: list[Any] = list(self.shards)
        if persist and 4 * ens.n_frames + 16 * len(ens) <= capacity.n_slots * capacity.task_bytes // 2:
            self._handles = persist_tasks([partial(Shard.load, shard) for shard in self.shards], "loading states")

    def compute_messages(self, models: Sequence[Parameters]) -> list[list[Messages]]:
        """Return, for each shard and model, the priors of its first frames and the likelihood of what follows it."""
        n_hidden = len(models[0].initial)
        priors = [np.array([np.tile(model.initial, (self.lag, 1)) for model in models])] * len(self.shards)
        futures = [np.empty((len(models), 0, n_hidden))] * len(self.shards)
        cut = [index for index, shard in enumerate(self.shards) if shard.is_continuation or shard.is_continued]
        tasks = [partial(_compute_transfers, self._handles[index], models, self.lag) for index in cut]
        transfers = dict(zip(cut, map_tasks(tasks, "transfer matrices"), strict=True))
        for index in cut:
            if self.shards[index].is_continued:
                priors[index + 1] = _normalize(np.vecmat(priors[index], transfers[index]))
        for index in reversed(cut):
            if self.shards[index].is_continuation:
                following = futures[index] if self.shards[index].is_continued else np.ones(n_hidden)
                futures[index - 1] = _normalize(np.matvec(transfers[index], following))
        return [list(zip(*pair, strict=True)) for pair in zip(priors, futures, strict=True)]

    def compute_expectations(
        self, models: Sequence[Parameters], omitted_folds: Sequence[int | None], *, by_fold: bool = False
    ) -> list[Expectations]:
        """Run the expectation step of several models in one pass, each without the counts of its omitted fold."""
        tasks = [
            partial(
                _compute_expectations,
                handle,
                shard.fold_offsets,
                shard.is_continuation,
                by_fold,
                list(zip(models, messages, omitted_folds, strict=True)),
            )
            for shard, handle, messages in zip(self.shards, self._handles, self.compute_messages(models), strict=True)
        ]
        return reduce_tasks(tasks, _add_lists, "forward-backward")
