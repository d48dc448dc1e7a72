"""k-means clustering of an ensemble."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.clustering import lloyd
from distmarkov.clustering.kernels import find_nearest_centers
from distmarkov.diagnostics import warn
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.passes import Statistic, gather_rows, reduce_blocks, sample_rows
from distmarkov.engine.write import materialize_ensemble
from distmarkov.ensemble.ensemble import Ensemble, require_columns, require_ensemble
from distmarkov.errors import TooLargeError, require_count
from distmarkov.results.base import Result, declare_dimensions
from distmarkov.storage.directory import Location

MAX_CLUSTERS = 100_000

_MAX_SAMPLE_ELEMENTS = 2**24


@dataclass(frozen=True, eq=False, repr=False)
class KMeans(Result):
    """Discretize features by their nearest cluster centre.

    Attributes
    ----------
    centers : ndarray of shape (n_clusters, n_columns)
        The centres, sorted lexicographically. State ``i`` is the frames nearest to ``centers[i]``.
    columns : list of str
        The names of the fitted features.
    inertia : float
        The sum of the squared distances of all frames to their centres in the last pass. A new assignment can only
        lower it.
    seed : int
        The seed of the sample and of the initial centres.
    n_passes : int
        The number of refinement passes over all frames.
    converged : bool
        Whether the refinement converged within `max_passes`.
    """

    centers: Array = field(metadata=declare_dimensions("state", "column"))
    columns: list[str] = field(metadata=declare_dimensions("column"))
    inertia: float
    seed: int
    n_passes: int
    converged: bool

    def assign(self, ens: Ensemble, *, store: Location | None = None) -> Ensemble:
        """Assign each frame to its nearest centre, exactly.

        Parameters
        ----------
        ens : Ensemble
            Features with the fitted `columns`.
        store : str or path-like, optional
            A directory or URL to write the states to. Without it, the states of in-memory frames are computed
            immediately, and those of stored frames on each use.

        Returns
        -------
        Ensemble
            The state of each frame, as an index into `centers`.

        Raises
        ------
        DistmarkovError
            If the columns of `ens` differ from `columns`.
        """
        ens = require_columns(ens, self.columns, "k-means model")
        states = ens.map(partial(find_nearest_centers, self.centers), ["state"], np.int32)
        return materialize_ensemble(states, store, "assigning states")

    def summary(self) -> Mapping[str, object]:
        """Summarize the clustering for display.

        Returns
        -------
        mapping of str to object
            The number of clusters, the inertia, the seed and the convergence status.
        """
        return {
            "clusters": f"{len(self.centers):,} in {len(self.columns):,} dimensions",
            "inertia": f"{self.inertia:.6g}",
            "seed": self.seed,
            "converged": f"{self.converged} ({self.n_passes} passes over all frames)",
        }


def compute_sample_size(n_clusters: int, n_columns: int, min_frames: int = 100_000) -> int:
    """Return the sample size: `min_frames` or 300 per cluster, up to 128 MiB, but at least 8 per cluster."""
    return max(8 * n_clusters, min(max(min_frames, 300 * n_clusters), _MAX_SAMPLE_ELEMENTS // n_columns))


def _accumulate_block(centers: Array, block: Block) -> lloyd.ClusterStatistics:
    return lloyd.accumulate_clusters(block.data, centers)


def fit_kmeans(
    ens: Ensemble, n_clusters: int, seed: int = 0, *, tolerance: float = 5e-4, max_passes: int = 50
) -> KMeans:
    """Cluster frames by k-means: initialize and iterate on a sample, then refine over all frames.

    Parameters
    ----------
    ens : Ensemble
        The features, usually a few slow components.
    n_clusters : int
        The number of clusters, at most 100,000. Data with fewer distinct frames gives one cluster per distinct frame,
        with a warning.
    seed : int, default 0
        The seed of the sampled frame indices and of the initial centres.
    tolerance : float, default 5e-4
        The refinement stops when a pass lowers the inertia by at most this fraction.
    max_passes : int, default 50
        The maximum number of refinement passes. A warning is issued if they do not converge.

    Returns
    -------
    KMeans
        The cluster centres.

    Raises
    ------
    DistmarkovError
        If `ens` holds states, or `n_clusters`, `seed` or `max_passes` is invalid.
    TooLargeError
        If both `n_clusters` and the number of frames exceed 100,000.

    References
    ----------
    .. [1] Arthur and Vassilvitskii, "k-means++: The advantages of careful seeding", SODA (2007).

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> ens = dm.from_arrays([np.array([0.0, 0.2, 5.0, 5.2])])
    >>> dm.fit_kmeans(ens, 2).assign(ens)[0].tolist()
    [0, 0, 1, 1]
    """
    ens, seed = require_ensemble(ens, "features"), require_count("seed", seed, 0)
    n_clusters, max_passes = require_count("n_clusters", n_clusters), require_count("max_passes", max_passes)
    if (k := min(n_clusters, ens.n_frames)) > MAX_CLUSTERS:
        raise TooLargeError(f"n_clusters={n_clusters} exceeds the limit of {MAX_CLUSTERS:,}. Lower it.")
    sample = gather_rows(ens, sample_rows(ens.n_frames, compute_sample_size(k, ens.n_columns), seed))

    def accumulate_frames(centers: Array) -> lloyd.ClusterStatistics:
        # Tasks are sized in bytes, so frame_bytes expresses the run time per frame, which grows with k.
        remedy = "Use fewer clusters or features."
        requirements = PassRequirements(frame_bytes=4 + k // 4, value_bytes=2 * centers.nbytes, remedy=remedy)
        statistic = Statistic("k-means", partial(_accumulate_block, centers), lloyd.merge_clusters, requirements)
        return reduce_blocks(ens, statistic)

    fit = lloyd.run_lloyd(accumulate_frames, lloyd.fit_sample(sample, k, seed).centers, k, tolerance, max_passes)
    if not fit.converged:
        message = f"k-means was still improving after max_passes={max_passes} passes over all frames."
        warn("not_converged", message, "Raise max_passes.", max_passes=max_passes)
    elif len(fit.centers) < n_clusters:
        message = f"The data has only {len(fit.centers):,} distinct frames, too few for n_clusters={n_clusters}."
        warn("fewer_than_requested", message, requested=n_clusters, available=len(fit.centers))
    centers = lloyd.sort_centers(fit.centers)
    return KMeans(centers, list(ens.columns), fit.inertia, seed, fit.n_iterations, fit.converged)
