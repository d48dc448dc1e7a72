"""The variational approach for Markov processes (VAMP)."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.time import Lag
from distmarkov.errors import DistmarkovError
from distmarkov.projection import linear
from distmarkov.projection.covariances import Covariances, resolve_covariances
from distmarkov.results.base import declare_dimensions, format_numbers


@dataclass(frozen=True, eq=False, repr=False)
class VAMP(linear.Projection):
    """Project features onto the linear combinations that best predict the features one lag later.

    Attributes
    ----------
    mean : ndarray of shape (n_columns,)
        The mean that is subtracted from the features.
    components : ndarray of shape (n_columns, n_components)
        The coefficients of each component, normalised to unit variance.
    spectrum : ndarray of shape (n_processes,)
        The singular values in decreasing order: `n_components` if that was specified, or else all.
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
    lagged_components : ndarray of shape (n_columns, n_components)
        The linear combinations of the later frame that `components` predict.
    """

    lagged_components: Array = field(metadata=declare_dimensions("column", "component"))

    @property
    def singular_values(self) -> Array:
        """Return the singular values of the whitened time-lagged covariance.

        Returns
        -------
        ndarray of shape (n_processes,)
            The values in decreasing order: `n_components` if that was specified, or else all.
        """
        return self.spectrum

    def score(self, r: float = 2) -> float:
        """Compute the VAMP-r score, without the 1 of the constant function.

        Parameters
        ----------
        r : float, default 2
            The exponent, at least 1.

        Returns
        -------
        float
            The sum of `singular_values` to the power `r`.

        Raises
        ------
        DistmarkovError
            If `r` is a string or is below 1.
        """
        if isinstance(r, str) or r < 1:
            raise DistmarkovError(f"r={r!r} must be a number of at least 1, such as 1 (VAMP-1) or 2 (VAMP-2).")
        return float(np.sum(self.spectrum**r))

    def summary(self) -> Mapping[str, object]:
        """Summarize the projection for display.

        Returns
        -------
        mapping of str to object
            The number of components, the lag, the leading singular values and the VAMP-2 score.
        """
        singular_values = format_numbers(self.singular_values)
        return {**super().summary(), "singular values": singular_values, "VAMP-2 score": f"{self.score(2):.4g}"}


def fit_vamp(ens: Ensemble | Covariances, lag: Lag | None = None, n_components: int | None = None) -> VAMP:
    """Fit VAMP by the singular value decomposition of C00^(-1/2) C0t Ctt^(-1/2).

    The covariances are not symmetrised, so the result is valid for trajectories that start far from equilibrium.

    Parameters
    ----------
    ens : Ensemble or Covariances
        The features, or their covariances.
    lag : int or str, optional
        An int is in frames; a string such as ``"5 ns"`` is a physical time. Required unless `ens` is covariances.
    n_components : int, optional
        The number of components. Default: the fewest that account for 95% of the summed squared singular values.

    Returns
    -------
    VAMP
        The fitted projection.

    Raises
    ------
    DistmarkovError
        If `lag` is missing or differs from that of the covariances, or every feature is constant.

    Warns
    -----
    SamplingWarning
        If there are so few pairs of frames per independent feature that noise gives slow components.

    References
    ----------
    .. [1] Wu and Noé, "Variational approach for learning Markov processes from time series data",
       J. Nonlinear Sci. 30, 23 (2020).
    """
    cov = resolve_covariances(ens, lag)
    scales = linear.compute_column_scales(cov.c00, cov.ctt)
    left_whitening, right_whitening = (linear.compute_whitening_matrix(matrix, scales) for matrix in (cov.c00, cov.ctt))
    left, singular_values, right = np.linalg.svd(left_whitening.T @ cov.c0t @ right_whitening, full_matrices=False)
    linear.check_pair_count(int(cov.n_pairs), len(singular_values))
    spectrum, n_components = linear.select_components(singular_values, n_components)
    components = left_whitening @ left[:, :n_components]
    signs = linear.compute_canonical_signs(components, scales)
    components *= signs
    correlations = linear.compute_feature_correlations(cov.c00, components)
    lagged_components = right_whitening @ right[:n_components].T * signs
    return VAMP(cov.mean0, components, spectrum, correlations, cov.columns, cov.lag, cov.dt, lagged_components)
