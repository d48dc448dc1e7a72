"""Time-lagged covariance matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, overload

from distmarkov.arrays import Array
from distmarkov.engine.passes import reduce_blocks
from distmarkov.ensemble.ensemble import Ensemble, require_ensemble
from distmarkov.ensemble.time import Duration, Lag, format_frames, is_collection, to_frames
from distmarkov.errors import DistmarkovError, format_value
from distmarkov.projection.moments import Moments, create_moments_statistic, merge_moments
from distmarkov.results.base import Result, declare_dimensions


@dataclass(frozen=True, eq=False, repr=False)
class Covariances(Result):
    """Hold the covariances of the pairs (frame t, frame t + lag), in float64.

    Each time window is centred on its mean, and the sums are divided by `n_pairs`.

    Attributes
    ----------
    c00, c0t, ctt : ndarray of shape (n_columns, n_columns)
        The covariance of the first frames, their cross-covariance with the second frames, and that of the second.
    mean0, meant : ndarray of shape (n_columns,)
        The means of the first and of the second frames.
    columns : list of str
        The feature names.
    n_pairs : int
        The number of pairs.
    lag : int
        The lag in frames.
    dt : Duration or None
        The time between frames, if known.
    n_skipped : int
        The number of trajectories that were no longer than the lag.
    """

    c00: Array = field(metadata=declare_dimensions("column", "other_column"))
    c0t: Array = field(metadata=declare_dimensions("column", "other_column"))
    ctt: Array = field(metadata=declare_dimensions("column", "other_column"))
    mean0: Array = field(metadata=declare_dimensions("column"))
    meant: Array = field(metadata=declare_dimensions("column"))
    columns: list[str] = field(metadata=declare_dimensions("column"))
    n_pairs: int
    lag: int
    dt: Duration | None
    n_skipped: int = 0

    @classmethod
    def from_moments(
        cls, moments: Moments, columns: Sequence[str], lag: int, dt: Duration | None, n_skipped: int = 0
    ) -> Self:
        """Create covariances by normalising summed moments.

        Parameters
        ----------
        moments : Moments
            The centred sums over all pairs, without a split.
        columns : sequence of str
            The feature names.
        lag : int
            The lag in frames.
        dt : Duration or None
            The time between frames, if known.
        n_skipped : int, default 0
            The number of trajectories that were no longer than the lag.

        Returns
        -------
        Covariances
            The sums divided by the number of pairs.
        """
        c00, c0t, ctt = (matrix / moments.n_pairs for matrix in (moments.m00, moments.m0t, moments.mtt))
        return cls(c00, c0t, ctt, moments.mean0, moments.meant, list(columns), moments.n_pairs, lag, dt, n_skipped)

    def _to_moments(self) -> Moments:
        n = self.n_pairs
        return Moments(n, self.mean0, self.meant, self.c00 * n, self.c0t * n, self.ctt * n)

    def merge(self, other: Covariances) -> Covariances:
        """Combine these covariances with those of another set of pairs, without reading any frames.

        Parameters
        ----------
        other : Covariances
            Covariances with the same `lag`, `dt` and `columns`.

        Returns
        -------
        Covariances
            The covariances of the union of the pairs. Neither operand is modified.

        Raises
        ------
        DistmarkovError
            If `lag`, `dt` or `columns` differ.
        """
        if (other.lag, other.dt) != (self.lag, self.dt):
            raise DistmarkovError(f"other has lag={other.lag}, dt={other.dt}; expected lag={self.lag}, dt={self.dt}.")
        if other.columns != self.columns:
            raise DistmarkovError(f"other.columns must equal the {len(self.columns):,} columns of these covariances.")
        moments = merge_moments(self._to_moments(), other._to_moments())
        return self.from_moments(moments, self.columns, self.lag, self.dt, self.n_skipped + other.n_skipped)

    def summary(self) -> Mapping[str, object]:
        """Summarize the covariances for display.

        Returns
        -------
        mapping of str to object
            The number of columns, the lag and the number of pairs.
        """
        return {"columns": len(self.columns), "lag": format_frames(self.lag, self.dt), "pairs": f"{self.n_pairs:,}"}


@overload
def covariances(ens: Ensemble, lag: Lag) -> Covariances: ...  # type: ignore[overload-overlap]
@overload
def covariances(ens: Ensemble, lag: Sequence[Lag]) -> list[Covariances]: ...
def covariances(ens: Ensemble, lag: Lag | Sequence[Lag]) -> Covariances | list[Covariances]:
    """Compute the time-lagged covariances of features at one or several lags, in a single pass.

    Parameters
    ----------
    ens : Ensemble
        The features. Trajectories no longer than the lag are skipped, with a warning.
    lag : int, str or sequence of these
        An int is in frames; a string such as ``"5 ns"`` is a physical time.

    Returns
    -------
    Covariances or list of Covariances
        A list if `lag` is a sequence.

    Raises
    ------
    DistmarkovError
        If `ens` holds states, or a lag is invalid or leaves no pairs.
    TooLargeError
        If the matrices would not fit in the memory of a worker.

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> ens = dm.from_arrays([np.array([1.0, -1.0] * 50 + [1.0])])
    >>> [round(float(cov.c0t[0, 0]), 2) for cov in dm.covariances(ens, [1, 2])]
    [-1.0, 1.0]
    """
    lags = require_ensemble(ens, "features").lag_frames(lag)
    ens.count_short_trajectories(max(lags))
    results = [
        Covariances.from_moments(moments, ens.columns, frames, ens.dt, int((ens.lengths <= frames).sum()))
        for frames, moments in zip(lags, reduce_blocks(ens, create_moments_statistic(lags, ens.n_columns)), strict=True)
    ]
    return results if is_collection(lag) else results[0]


def resolve_covariances(data: Ensemble | Covariances, lag: Lag | None) -> Covariances:
    """Return `data` if it is covariances at `lag`, or compute those of an ensemble at one lag."""
    if isinstance(data, Covariances):
        if lag is not None and to_frames(lag, data.dt) != data.lag:
            raise DistmarkovError(f"lag={lag!r} must equal the covariances' lag of {format_frames(data.lag, data.dt)}.")
        return data
    if lag is None or is_collection(lag):
        raise DistmarkovError(f"lag is {format_value(lag)}; expected one lag, such as 10 (frames) or '5 ns'.")
    return covariances(data, lag)
