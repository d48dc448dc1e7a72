"""The base class of chains that are estimated from transition counts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from distmarkov.arrays import Array
from distmarkov.markov.analysis.metastable import StateSets
from distmarkov.markov.chain import Chain
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.estimation.intervals import ChainStatistic, LeadingEigenvalues, Resamples
from distmarkov.markov.protocols import require_model
from distmarkov.markov.validation.bootstrap import Bootstrap, run_bootstrap
from distmarkov.markov.validation.set_transitions import count_set_transitions, propagate_sets


@dataclass(frozen=True, eq=False, repr=False)
class EstimatedChain(Chain, ABC):
    """Implement `RefittableModel` for a subclass that provides `refit_resamples` and `refit_eigenvalues`.

    Attributes
    ----------
    counts : Counts
        The counts that the model was estimated from, over every visited state.
    """

    counts: Counts

    @property
    def is_reversible(self) -> bool:
        """Return True if the estimator imposes detailed balance."""
        return False

    @property
    def observed_states(self) -> Array:
        """Return the labels of the data that the model describes. They are `states`, unless those are hidden."""
        return self.states

    @abstractmethod
    def refit_resamples(self, counts: Counts, weights: Array, k: int, statistic: ChainStatistic, /) -> Resamples:
        """Refit the model to its `counts` for each row of the fold `weights`, which has at least one row."""

    @abstractmethod
    def refit_eigenvalues(self, counts: Sequence[Counts], weights: Sequence[Array], k: int) -> list[LeadingEigenvalues]:
        """Fit a model with the same settings, and its resamples, at each lag; keep `k` eigenvalues of each."""

    def get_resampling_counts(self, seed: int) -> Counts:
        """Return the counts in the folds that `bootstrap` draws.

        Parameters
        ----------
        seed : int
            The seed of the random split, for a subclass that splits counts with too few folds.

        Returns
        -------
        Counts
            The model's `counts`.
        """
        return self.counts

    def get_observed_counts(self) -> Counts:
        """Return the counts between the labels of the data, at the model's lag.

        Returns
        -------
        Counts
            The model's `counts`, unless its states are hidden.
        """
        return self.counts

    def group_observed_states(self) -> list[list[int]]:
        """Group `observed_states` into the default sets of the Chapman-Kolmogorov test.

        Returns
        -------
        list of list of int
            The labels in each set of `pcca`.
        """
        return self.pcca().sets

    def predict_set_transitions(self, memberships: Array, counts: Sequence[Counts], weights: Array) -> Array:
        """Predict the transition probabilities between sets at multiples of the lag, for the Chapman-Kolmogorov test.

        Parameters
        ----------
        memberships : ndarray of shape (n_states, n_sets)
            The membership of each of `observed_states` in each set.
        counts : sequence of Counts
            The observed counts at the model's lag, then those at its multiples.
        weights : ndarray of shape (n_samples, n_folds)
            The fold weights of the resamples.

        Returns
        -------
        ndarray of shape (1 + n_samples, n_lags, n_sets, n_sets)
            The prediction from the stationary distribution within each set, followed by its resamples.
        """
        start_weights = memberships * self.stationary_distribution[:, None]
        return propagate_sets(self, [start_weights] * len(counts), memberships, counts, weights)

    def estimate_set_transitions(
        self, memberships: Array, counts: Sequence[Counts], weights: Sequence[Array], one_step: Array
    ) -> list[Array]:
        """Estimate the transition probabilities between sets that the Chapman-Kolmogorov test compares with.

        They come from the row-normalised counts. A refit would repeat any structural error of the model, such as
        too few latent states, and so conceal it.

        Parameters
        ----------
        memberships : ndarray of shape (n_states, n_sets)
            The membership of each state in each set.
        counts : sequence of Counts
            The model's counts, then those at multiples of its lag.
        weights : sequence of ndarray of shape (n_samples, n_folds)
            The fold weights of the resamples at each lag.
        one_step : ndarray of shape (1 + n_samples, n_sets, n_sets)
            The probabilities at the model's lag, from the model and its resamples. An override that refits can
            return this as its first item.

        Returns
        -------
        list of ndarray of shape (1 + n_samples, n_sets, n_sets)
            For each lag, the estimate followed by its resamples.
        """
        return [count_set_transitions(self, memberships, *lag_data) for lag_data in zip(counts, weights, strict=True)]

    def bootstrap(
        self, n_samples: int = 100, *, seed: int = 0, k: int = 5, sets: StateSets | None = None, unit: str | None = None
    ) -> Bootstrap:
        """Compute 95% intervals by resampling the folds of the stored counts, without reading frames.

        Parameters
        ----------
        n_samples : int, default 100
            The number of resamples, from 20 to 100,000. With 0, the result has only the estimates and `evidence`.
        seed : int, default 0
            The seed of the resamples.
        k : int, default 5
            The maximum number of timescales.
        sets : iterable of iterable of int, or MetastableSets, optional
            Disjoint sets of labels, for which populations and passage times are computed.
        unit : str, optional
            The unit of times. By default, `time_unit`.

        Returns
        -------
        Bootstrap
            The estimates and their intervals. With fewer than 5 folds the bounds are NaN, and there is a warning.

        Raises
        ------
        DistmarkovError
            If `n_samples` is out of range, `sets` is invalid, or the model has no recurrent state.
        """
        return run_bootstrap(require_model(self), n_samples, seed, k, sets, unit)
