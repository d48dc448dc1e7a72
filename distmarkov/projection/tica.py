"""Time-lagged independent component analysis (TICA)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.time import Lag, convert_to_timescales, get_frame_duration
from distmarkov.errors import require_count
from distmarkov.projection import linear
from distmarkov.projection.covariances import Covariances, resolve_covariances
from distmarkov.results.base import format_numbers


@dataclass(frozen=True, eq=False, repr=False)
class TICA(linear.Projection):
    """Project features onto the linear combinations that decorrelate most slowly.

    Attributes
    ----------
    mean : ndarray of shape (n_columns,)
        The mean that is subtracted from the features.
    components : ndarray of shape (n_columns, n_components)
        The coefficients of each component, normalised to unit variance.
    spectrum : ndarray of shape (n_processes,)
        The eigenvalues by decreasing modulus: `n_components` if that was specified, or else all.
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

    @property
    def eigenvalues(self) -> Array:
        """Return the autocorrelation of each component at the lag.

        Returns
        -------
        ndarray of shape (n_processes,)
            The eigenvalues by decreasing modulus: `n_components` if that was specified, or else all.
        """
        return self.spectrum

    def timescales(self, k: int | None = None, unit: str | None = None) -> Array:
        """Compute the relaxation times of the leading components.

        Parameters
        ----------
        k : int, optional
            The maximum number of timescales. Default: `n_components`.
        unit : str, optional
            A time unit such as ``"ns"``. Default: the unit of `dt`, or frames if `dt` is None.

        Returns
        -------
        ndarray of shape (k,)
            The timescales ``-lag / log(abs(eigenvalue))``, in `unit`.
        """
        k = self.n_components if k is None else require_count("k", k)
        return convert_to_timescales(self.spectrum[:k], self.lag * get_frame_duration(self.dt, unit))

    def summary(self) -> Mapping[str, object]:
        """Summarize the projection for display.

        Returns
        -------
        mapping of str to object
            The number of components, the lag and the leading eigenvalues.
        """
        return {**super().summary(), "eigenvalues": format_numbers(self.eigenvalues)}


def fit_tica(ens: Ensemble | Covariances, lag: Lag | None = None, n_components: int | None = None) -> TICA:
    """Fit TICA by solving the generalised eigenproblem Ct v = lambda C0 v.

    C0 = (C00 + Ctt) / 2 and Ct = (C0t + C0t^T) / 2, both about the mean of the two time windows. This symmetrisation
    assumes equilibrium: for short trajectories that start far from it, use `fit_vamp`.

    Parameters
    ----------
    ens : Ensemble or Covariances
        The features, or their covariances.
    lag : int or str, optional
        An int is in frames; a string such as ``"5 ns"`` is a physical time. Required unless `ens` is covariances.
    n_components : int, optional
        The number of components. Default: the fewest that account for 95% of the summed squared eigenvalues.

    Returns
    -------
    TICA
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
    .. [1] Pérez-Hernández, Paul, Giorgino, De Fabritiis and Noé, "Identification of slow molecular order parameters
       for Markov model construction", J. Chem. Phys. 139, 015102 (2013).

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> slow = np.repeat([1.0, -1.0] * 10, 100)
    >>> noise = np.random.default_rng(0).normal(size=2000)
    >>> tica = dm.fit_tica(dm.from_arrays([np.c_[slow + noise, noise]]), lag=1)
    >>> tica.n_components, round(float(tica.eigenvalues[0]), 2)
    (1, 0.98)
    """
    cov = resolve_covariances(ens, lag)
    mean, half_drift = (cov.mean0 + cov.meant) / 2, (cov.mean0 - cov.meant) / 2
    mean_correction = np.outer(half_drift, half_drift)
    c0 = (cov.c00 + cov.ctt) / 2 + mean_correction
    ct = (cov.c0t + cov.c0t.T) / 2 - mean_correction

    scales = linear.compute_column_scales(c0, c0)
    whitening = linear.compute_whitening_matrix(c0, scales)
    eigenvalues, eigenvectors = np.linalg.eigh(whitening.T @ ct @ whitening)
    order = np.argsort(-np.abs(eigenvalues), kind="stable")
    linear.check_pair_count(int(cov.n_pairs), len(eigenvalues))
    spectrum, n_components = linear.select_components(eigenvalues[order], n_components)
    components = whitening @ eigenvectors[:, order[:n_components]]
    components *= linear.compute_canonical_signs(components, scales)
    correlations = linear.compute_feature_correlations(c0, components)
    return TICA(mean, components, spectrum, correlations, cov.columns, cov.lag, cov.dt)
