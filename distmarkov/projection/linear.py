"""The linear algebra common to TICA and VAMP: whitening, the number of components, and the projection."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic, emit_warning, warn
from distmarkov.ensemble.ensemble import Ensemble, require_columns
from distmarkov.ensemble.time import Duration, format_frames
from distmarkov.errors import DistmarkovError, require_count
from distmarkov.projection.kernels import center_rows
from distmarkov.results.base import Result, declare_dimensions

_KINETIC_VARIANCE_FRACTION = 0.95
_MIN_PAIRS_PER_RANK = 15  # at this ratio, white noise reaches a correlation of 0.5

# Well above the rounding error of float64 moments and of float32 storage, both relative to a column's variance.
RANK_TOLERANCE = 1e-10


def compute_column_scales(c00: Array, ctt: Array) -> Array:
    """Return the standard deviation of each column over both time windows."""
    return np.asarray(np.sqrt(np.maximum(np.diag(c00) + np.diag(ctt), 0) / 2))


def compute_whitening_matrix(covariance: Array, scales: Array) -> Array:
    """Return W of shape (n_columns, rank), such that ``W.T @ covariance @ W`` is the identity.

    The rank is determined after dividing each column by its scale, so it does not depend on the features' units.
    """
    inverse_scales = np.divide(1.0, scales, out=np.zeros_like(scales), where=scales > 0)
    variances, axes = np.linalg.eigh(covariance * np.outer(inverse_scales, inverse_scales))
    is_retained = variances > RANK_TOLERANCE * max(1.0, variances[-1] / 1000)
    return np.asarray(inverse_scales[:, None] * axes[:, is_retained] / np.sqrt(variances[is_retained]))


def compute_canonical_signs(vectors: Array, scales: Array) -> Array:
    """Return the sign of each column of `vectors` that makes its largest scaled weight positive."""
    weights = vectors * scales[:, None]
    # Symmetric features give tied weights, so the first weight within 0.1% of the largest decides.
    leading_rows = np.argmax(np.abs(weights) >= 0.999 * np.abs(weights).max(axis=0), axis=0)
    return np.where(weights[leading_rows, np.arange(weights.shape[1])] < 0, -1.0, 1.0)


def check_pair_count(n_pairs: int, rank: int) -> None:
    """Warn if white noise with `n_pairs` pairs and `rank` independent columns would appear to have slow components."""
    if n_pairs >= _MIN_PAIRS_PER_RANK * rank:
        return
    # The upper edge of the canonical correlations of independent data (Wachter, Ann. Statist. 8, 937, 1980).
    ratio = min(rank / n_pairs, 0.5)
    noise_correlation = 2 * (ratio * (1 - ratio)) ** 0.5
    message = (
        f"{n_pairs:,} pairs of frames are too few for features of rank {rank:,}: noise alone gives correlations of "
        f"up to {noise_correlation:.2f}."
    )
    remedy = f"Use fewer features, or at least {_MIN_PAIRS_PER_RANK} pairs for each."
    values = {"n_pairs": n_pairs, "rank": rank, "noise_correlation": noise_correlation}
    emit_warning(Diagnostic("insufficient_frames", "warning", message, remedy, values), stacklevel=4)


def select_components(spectrum: Array, n_components: int | None) -> tuple[Array, int]:
    """Return the values to report and the number of components to retain, from the `spectrum` in decreasing order."""
    if not (rank := len(spectrum)):
        raise DistmarkovError("Every feature of ens is constant. Select at least one feature that varies.")
    if n_components is None:
        cumulative = np.cumsum(spectrum**2)
        return spectrum, int(np.searchsorted(cumulative, _KINETIC_VARIANCE_FRACTION * cumulative[-1])) + 1
    if (n_components := require_count("n_components", n_components)) > rank:
        message = f"n_components={n_components} exceeds the rank {rank} of the features; all components are retained."
        warn("fewer_than_requested", message, requested=n_components, available=rank)
    return spectrum[:n_components], min(n_components, rank)


def project_rows(mean: Array, weights: Array, rows: Array) -> Array:
    """Return ``(rows - mean) @ weights`` in float64."""
    return np.asarray(center_rows(rows, mean) @ weights)


def compute_feature_correlations(covariance: Array, components: Array) -> Array:
    """Return the correlation of each feature with each unit-variance component, or 0 for a constant feature."""
    std, cross_covariance = np.sqrt(np.maximum(np.diag(covariance), 0))[:, None], covariance @ components
    return np.asarray(np.divide(cross_covariance, std, out=np.zeros_like(cross_covariance), where=std > 0))


@dataclass(frozen=True, eq=False, repr=False)
class Projection(Result):
    """Map features linearly to slow components.

    Attributes
    ----------
    mean : ndarray of shape (n_columns,)
        The mean that is subtracted from the features.
    components : ndarray of shape (n_columns, n_components)
        The coefficients of each component, normalised to unit variance.
    spectrum : ndarray of shape (n_processes,)
        The eigenvalues or singular values by decreasing modulus: `n_components` if that was specified, or else all.
    correlations : ndarray of shape (n_columns, n_components)
        The correlation of each feature with each component, which identifies the features of a slow process.
    columns : list of str
        The names of the fitted features. `transform` rejects others.
    lag : int
        The lag in frames.
    dt : Duration or None
        The time between frames, if known.
    scales : ndarray of shape (n_components,) or None
        The scale of each component in `weights`. None stands for `spectrum`.
    """

    mean: Array = field(metadata=declare_dimensions("column"))
    components: Array = field(metadata=declare_dimensions("column", "component"))
    spectrum: Array = field(metadata=declare_dimensions("process"))
    correlations: Array = field(metadata=declare_dimensions("column", "component"))
    columns: list[str] = field(metadata=declare_dimensions("column"))
    lag: int
    dt: Duration | None
    scales: Array | None = field(default=None, kw_only=True)

    @property
    def n_components(self) -> int:
        """Return the number of retained components.

        Returns
        -------
        int
            The number of columns that `transform` produces.
        """
        return int(self.components.shape[1])

    @property
    def weights(self) -> Array:
        """Return the kinetic map, in which Euclidean distances approximate kinetic distances.

        Returns
        -------
        ndarray of shape (n_columns, n_components)
            Each column of `components`, scaled by its entry of `scales`, or else of `spectrum`.
        """
        return np.asarray(
            self.components * (self.spectrum[: self.n_components] if self.scales is None else self.scales)
        )

    def transform(self, ens: Ensemble) -> Ensemble:
        """Project features onto the kinetic map, lazily.

        Parameters
        ----------
        ens : Ensemble
            Features with the fitted `columns`.

        Returns
        -------
        Ensemble
            A lazy ensemble of `n_components` columns, ``(frame - mean) @ weights``.

        Raises
        ------
        DistmarkovError
            If the columns of `ens` differ from `columns`.
        """
        method = type(self).__name__
        ens = require_columns(ens, self.columns, method)
        names = [f"{method} {index + 1}" for index in range(self.n_components)]
        return ens.map(partial(project_rows, self.mean, self.weights), names, ens.frames.dtype)

    def summary(self) -> Mapping[str, object]:
        """Summarize the projection for display.

        Returns
        -------
        mapping of str to object
            The number of components and the lag.
        """
        components = f"{self.n_components} of {len(self.columns):,} features"
        return {"components": components, "lag": format_frames(self.lag, self.dt)}
