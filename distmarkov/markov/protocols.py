"""The interfaces that analysis and validation require of a model.

Validation code depends on these protocols, never on a model's class. `Chain` implements `AnalyzableModel` from a
transition operator, and `EstimatedChain` is a partial implementation of `RefittableModel`.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from distmarkov.arrays import Array
from distmarkov.ensemble.time import Duration
from distmarkov.errors import DistmarkovError
from distmarkov.markov.analysis.flux import Flux
from distmarkov.markov.analysis.labels import Labels
from distmarkov.markov.analysis.metastable import MetastableSets
from distmarkov.markov.counting.counts import Counts
from distmarkov.markov.estimation.intervals import ChainStatistic, LeadingEigenvalues, Resamples
from distmarkov.markov.linalg.transitions import Transitions


class AnalyzableModel(Protocol):
    """Provide timescales, passage times, flux and metastable sets. `Chain` documents each member."""

    @property
    def states(self) -> Array: ...
    @property
    def stationary_distribution(self) -> Array: ...
    @property
    def lag(self) -> int: ...
    @property
    def dt(self) -> Duration | None: ...
    @property
    def transitions(self) -> Transitions: ...
    @property
    def recurrent_indices(self) -> Array: ...
    @property
    def recurrent_transitions(self) -> Transitions: ...
    def eigenvalues(self, k: int) -> Array: ...
    def eigenfunctions(self, k: int) -> Array: ...
    def timescales(self, k: int | None = None, unit: str | None = None) -> Array: ...
    def mfpt(self, source: Labels, target: Labels, unit: str | None = None) -> float: ...
    def committor(self, source: Labels, target: Labels, backward: bool = False) -> Array: ...
    def flux(self, source: Labels, target: Labels, unit: str | None = None) -> Flux: ...
    def pcca(self, n: int | None = None, *, anchors: Labels | None = None) -> MetastableSets: ...


@runtime_checkable
class RefittableModel(AnalyzableModel, Protocol):
    """Provide estimates from resampled folds and from other lags, for intervals and validation.

    Fold weights have shape (n_samples, n_folds), and hold the multiplicity of each fold in each resample.
    """

    @property
    def counts(self) -> Counts:
        """Return the counts that the model was estimated from."""

    @property
    def is_reversible(self) -> bool:
        """Return True if the estimator imposes detailed balance."""

    @property
    def observed_states(self) -> Array:
        """Return the labels of the data that the model describes. They are `states`, unless those are hidden."""

    def get_observed_counts(self) -> Counts:
        """Return the counts between the labels of the data. They are `counts`, unless the states are hidden."""

    def group_observed_states(self) -> list[list[int]]:
        """Group `observed_states` into the default sets of the Chapman-Kolmogorov test."""

    def predict_set_transitions(self, memberships: Array, counts: Sequence[Counts], weights: Array, /) -> Array:
        """Predict what the Chapman-Kolmogorov test checks; see `EstimatedChain.predict_set_transitions`."""

    def get_resampling_counts(self, seed: int, /) -> Counts:
        """Return `counts` in the folds that the bootstrap draws. `seed` determines any random split."""

    def refit_resamples(self, counts: Counts, weights: Array, k: int, statistic: ChainStatistic, /) -> Resamples:
        """Refit the model to its `counts` for each row of `weights`; keep `k` eigenvalues and `statistic`."""

    def refit_eigenvalues(
        self, counts: Sequence[Counts], weights: Sequence[Array], k: int, /
    ) -> list[LeadingEigenvalues]:
        """Fit a model with the same settings, and its resamples, at each lag; keep `k` eigenvalues of each."""

    def estimate_set_transitions(
        self, memberships: Array, counts: Sequence[Counts], weights: Sequence[Array], one_step: Array, /
    ) -> list[Array]:
        """Estimate the reference of the Chapman-Kolmogorov test; see `EstimatedChain.estimate_set_transitions`."""


def require_model(model: object) -> RefittableModel:
    """Return `model` after checking that it can be refitted and has a recurrent state."""
    if not isinstance(model, RefittableModel):
        raise DistmarkovError(
            f"model must be a result of fit_msm, fit_hmm or fit_latent, found {type(model).__name__}."
        )
    if not model.stationary_distribution.any():
        raise DistmarkovError("No state of this model recurs, so it has no kinetics. Use a smaller n_latent.")
    return model
