"""Discretisation of features into the states of each subsystem, by a projection and k-means for each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import isqrt

import numpy as np

from distmarkov.arrays import Array, compute_offsets
from distmarkov.clustering.kernels import find_nearest_centers
from distmarkov.clustering.kmeans import MAX_CLUSTERS, compute_sample_size
from distmarkov.clustering.lloyd import fit_sample, sort_centers
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.graph import map_tasks
from distmarkov.engine.passes import Statistic, merge_elementwise, reduce_blocks, sample_rows
from distmarkov.engine.write import materialize_ensemble
from distmarkov.ensemble.ensemble import Ensemble, Site, require_columns, require_ensemble
from distmarkov.ensemble.frames import make_read_only
from distmarkov.ensemble.time import Lag
from distmarkov.errors import DistmarkovError, TooLargeError, format_items, require_choice, require_count
from distmarkov.imd.product import subsystems as options
from distmarkov.projection.covariances import Covariances
from distmarkov.projection.linear import Projection, project_rows
from distmarkov.projection.moments import Moments, compute_block_moments, merge_moments
from distmarkov.projection.tica import fit_tica
from distmarkov.projection.vamp import fit_vamp
from distmarkov.results.base import Result
from distmarkov.storage.directory import Location
from distmarkov.storage.hashing import hash_arrays

type CountOption = int | Sequence[int | None] | None
type _MomentsAndSample = tuple[list[Moments], list[Array]]

_ESTIMATORS: dict[str, Callable[..., Projection]] = {"tica": fit_tica, "vamp": fit_vamp}
_MAX_DEFAULT_COMPONENTS = 10  # the 95% rule alone retains noise where a subsystem has many fast columns
_CLUSTERS_PER_COMPONENT = 20
_MAX_DEFAULT_CLUSTERS = 100
_MAX_BAND_BYTES = 2**27


@dataclass(frozen=True, eq=False, repr=False)
class Discretization(Result):
    """Hold the map from features to one state per subsystem.

    Attributes
    ----------
    subsystems : list of list of str or int
        The sites of each subsystem.
    projections : list of Projection or None
        The TICA or VAMP of each subsystem's columns; None where these are constant.
    centers : list of ndarray of shape (n_states, n_components)
        The cluster centres of each subsystem. State ``j`` consists of the frames nearest to row ``j``.
    columns : list of str
        The names of all features of the fitted ensemble. `assign` rejects others.
    subsystem_columns : list of ndarray
        The indices in `columns` of the features of each subsystem.
    pools : list of list of int
        The indices of the subsystems that share each projection and its centres.
    method : {"tica", "vamp"}
        The projection method.
    seed : int
        The seed of the frame sample and the initial centres.
    converged : bool
        Whether k-means converged in every subsystem.
    """

    subsystems: list[list[Site]]
    projections: list[Projection | None]
    centers: list[Array]
    columns: list[str]
    subsystem_columns: list[Array]
    pools: list[list[int]]
    method: str
    seed: int
    converged: bool

    @property
    def fingerprint(self) -> str:
        """Return the hash that identifies this discretisation in the provenance of the states that it assigns."""
        return hash_arrays([*self.centers, *self.subsystem_columns])

    def assign_lazily(self, ens: Ensemble) -> Ensemble:
        """Assign the states lazily, so that they are computed on each read.

        Parameters
        ----------
        ens : Ensemble
            Features with the fitted `columns`.

        Returns
        -------
        Ensemble
            States, with one column per subsystem.

        Raises
        ------
        DistmarkovError
            If the columns of `ens` differ from `columns`.
        """
        ens = require_columns(ens, self.columns, "discretisation")
        features = ens.select_columns(np.concatenate(self.subsystem_columns))
        offsets = compute_offsets([len(columns) for columns in self.subsystem_columns])
        assign_rows = partial(_assign_rows, self.projections, self.centers, offsets)
        states = features.map(assign_rows, options.create_column_names(len(self.subsystems)), np.int32)
        return replace(states, provenance=replace(ens.provenance, discretization_hash=self.fingerprint))

    def assign(self, ens: Ensemble, store: Location | None = None) -> Ensemble:
        """Assign the state of every subsystem in every frame.

        Parameters
        ----------
        ens : Ensemble
            Features with the fitted `columns`.
        store : str or path-like, optional
            The store to write the states to. Without it, they are computed immediately for frames in memory, and
            on each read for frames in a store.

        Returns
        -------
        Ensemble
            States, with one column per subsystem.

        Raises
        ------
        DistmarkovError
            If the columns of `ens` differ from `columns`.
        """
        return materialize_ensemble(self.assign_lazily(ens), store, "assigning subsystem states")

    def assign_states(self, ens: Ensemble) -> Ensemble:
        """Assign features lazily, or return states that this discretisation already assigned.

        Parameters
        ----------
        ens : Ensemble
            Features with the fitted `columns`, or the output of `assign`.

        Returns
        -------
        Ensemble
            States, with one column per subsystem.

        Raises
        ------
        DistmarkovError
            If `ens` holds other features, or states of another origin.
        """
        if require_ensemble(ens).kind == "features":
            return self.assign_lazily(ens)
        has_same_columns = list(ens.columns) == options.create_column_names(len(self.subsystems))
        if not has_same_columns or ens.provenance.discretization_hash not in (None, self.fingerprint):
            raise DistmarkovError(
                f"The states ({format_items(ens.columns, 3)}) were not assigned by this discretisation. "
                "Pass the features, or the output of its assign method."
            )
        return ens

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The numbers of subsystems, components and states, the options, and the convergence flag.
        """
        return {
            "subsystems": len(self.subsystems),
            "method": self.method,
            "components": format_items([centers.shape[1] for centers in self.centers]),
            "states": format_items([len(centers) for centers in self.centers]),
            "seed": self.seed,
            "converged": self.converged,
        }


def _project_rows(projection: Projection, rows: Array) -> Array:
    return make_read_only(project_rows(projection.mean, projection.weights, make_read_only(rows)).astype(rows.dtype))


def _assign_rows(projections: list[Projection | None], centers: list[Array], offsets: Array, rows: Array) -> Array:
    states = np.zeros((len(projections), len(rows)), np.int32)
    for index, (projection, (start, stop)) in enumerate(zip(projections, pairwise(offsets), strict=True)):
        if projection is not None:
            states[index] = find_nearest_centers(centers[index], _project_rows(projection, rows[:, start:stop]))
    return states.T


def _compute_block_statistics(offsets: Array, lags: Sequence[int], rows: Array, block: Block) -> _MomentsAndSample:
    """Compute the moments of each subsystem in `block`, and extract the sampled `rows` that it owns."""
    moments = [
        compute_block_moments([lag], None, replace(block, data=make_read_only(block.data[:, start:stop])))[0]
        for lag, (start, stop) in zip(lags, pairwise(offsets), strict=True)
    ]
    start, stop = np.searchsorted(rows, [block.start, block.start + block.n_owned])
    return moments, [block.data[rows[start:stop] - block.start]]


def _merge_statistics(first: _MomentsAndSample, second: _MomentsAndSample) -> _MomentsAndSample:
    return merge_elementwise(merge_moments, first[0], second[0]), first[1] + second[1]


def _read_subsystems(ens: Ensemble, columns: list[Array], lags: list[int], rows: Array) -> list[tuple[Moments, Array]]:
    """Return the moments and the sampled `rows` of several subsystems, from one pass over their `columns`."""
    widths = np.array(list(map(len, columns)))
    requirements = PassRequirements(
        overlap=max(lags),
        frame_bytes=28 * int(widths.max()),
        value_bytes=int(24 * (widths**2).sum() + len(rows) * widths.sum() * ens.frames.dtype.itemsize // 2),
        min_frames=8192,  # each subsystem costs a few calls in every block
        remedy="Use smaller subsystems, or fewer features per site.",
    )
    offsets = compute_offsets(widths)
    compute_block = partial(_compute_block_statistics, offsets, lags, rows)
    statistic = Statistic("subsystem covariances", compute_block, _merge_statistics, requirements)
    moments, chunks = reduce_blocks(ens.select_columns(np.concatenate(columns)), statistic)
    return list(zip(moments, np.split(np.concatenate(chunks), offsets[1:-1], axis=1), strict=True))


def _split_into_bands(pool_bytes: Sequence[int]) -> Iterator[slice]:
    """Yield ranges of pools whose statistics fit in memory together. Most systems need only one range."""
    available_bytes, start, band_bytes = min(_MAX_BAND_BYTES, get_capacity().task_bytes // 8), 0, 0
    for index, n_bytes in enumerate(pool_bytes):
        if band_bytes and band_bytes + n_bytes > available_bytes:
            yield slice(start, index)
            start, band_bytes = index, 0
        band_bytes += n_bytes
    yield slice(start, None)


def _fit_pool(
    cov: Covariances, sample: Array, method: str, n_components: int | None, n_clusters: int | None, seed: int
) -> tuple[Projection | None, Array, bool]:
    """Return the projection and the cluster centres of one pool, and whether k-means converged."""
    if not (cov.c00.any() and cov.ctt.any()):
        return None, np.zeros((1, 0)), True
    projection = _ESTIMATORS[method](cov)
    rank = min(n_components or min(projection.n_components, _MAX_DEFAULT_COMPONENTS), len(projection.spectrum))
    if rank != projection.n_components:
        projection = _ESTIMATORS[method](cov, n_components=rank)
    # A chain of k states has k^2 parameters, so k is bounded by the square root of the effective count.
    k = n_clusters or max(2, min(_CLUSTERS_PER_COMPONENT * rank, _MAX_DEFAULT_CLUSTERS, isqrt(cov.n_pairs // cov.lag)))
    clustering = fit_sample(_project_rows(projection, sample), min(k, len(sample)), seed)
    return projection, sort_centers(clustering.centers), clustering.converged


def _parse_counts(name: str, value: CountOption, pools: options.Pools) -> list[int | None]:
    counts = options.broadcast_option(name, value, sum(map(len, pools)))
    counts = [None if count is None else require_count(name, count) for count in counts]
    options.require_equal_in_pools(name, pools, counts)
    return counts


def fit_discretization(
    ens: Ensemble,
    subsystems: options.SubsystemsOption,
    lag: Lag | Sequence[Lag],
    *,
    n_components: CountOption = None,
    n_clusters: CountOption = None,
    method: str = "tica",
    pool: bool | options.Pools | None = None,
    seed: int = 0,
) -> Discretization:
    """Project and cluster the features of each subsystem, reading each column once.

    One pass computes the covariances of every subsystem and a sample of frames. The subsystems are then projected
    and clustered in parallel.

    Parameters
    ----------
    ens : Ensemble
        Features.
    subsystems : Partition or list of list of str or int
        The sites of each subsystem. Sites that are not listed are ignored.
    lag : int or str, or a list with one per subsystem
        The lag of the projections: a number of frames, or a physical time such as ``"5 ns"``.
    n_components : int or list of int, optional
        The number of components, for all subsystems or for each. Default: those that hold 95% of the kinetic
        variance, at most 10.
    n_clusters : int or list of int, optional
        The number of states, for all subsystems or for each. Default: 20 per component, at most 100 and the square
        root of the effective count.
    method : {"tica", "vamp"}, default "tica"
        The projection. Use "vamp" for short trajectories that start far from equilibrium.
    pool : bool or list of list of int, optional
        The identical subunits that share their states: True for all subsystems, or lists of subsystem indices.
        Their columns must correspond in order.
    seed : int, default 0
        The seed of the frame sample and the initial centres.

    Returns
    -------
    Discretization
        The map from features to the states of the subsystems.

    Raises
    ------
    DistmarkovError
        If an argument is invalid, or pooled subsystems differ in their options or numbers of columns.
    TooLargeError
        If `n_clusters` exceeds the limit of k-means.
    """
    ens, groups = require_ensemble(ens, "features"), options.parse_subsystems("subsystems", subsystems)
    method, seed = require_choice("method", method, _ESTIMATORS), require_count("seed", seed, 0)
    columns = [ens.get_site_columns(group) for group in groups]
    pools = options.parse_pools(pool, columns)
    lags = options.parse_lags(ens, lag, pools)
    ranks, sizes = _parse_counts("n_components", n_components, pools), _parse_counts("n_clusters", n_clusters, pools)
    if (max_size := max(size or _MAX_DEFAULT_CLUSTERS for size in sizes)) > MAX_CLUSTERS:
        raise TooLargeError(f"n_clusters={max_size:,} exceeds the limit of {MAX_CLUSTERS:,}. Reduce it.")
    max_width = max(len(members) * len(columns[members[0]]) for members in pools)
    rows = sample_rows(ens.n_frames, compute_sample_size(max_size, max_width, min_frames=20_000), seed)
    subsystem_bytes = [width * (len(rows) * ens.frames.dtype.itemsize + 48 * width) for width in map(len, columns)]

    fits = []
    for band in _split_into_bands([len(members) * subsystem_bytes[members[0]] for members in pools]):
        indices = [i for members in pools[band] for i in members]
        statistics = iter(_read_subsystems(ens, [columns[i] for i in indices], [lags[i] for i in indices], rows))
        tasks = []
        for members in pools[band]:
            first, (moments, sample) = members[0], next(statistics)
            # The rows of pooled subunits are interleaved, so that the sample keeps its size and represents all.
            sample = sample.copy()
            for offset in range(1, len(members)):
                member_moments, member_sample = next(statistics)
                moments = merge_moments(moments, member_moments)
                sample[offset :: len(members)] = member_sample[offset :: len(members)]
            cov = Covariances.from_moments(
                moments, [ens.columns[column] for column in columns[first]], lags[first], ens.dt
            )
            tasks.append(partial(_fit_pool, cov, sample, method, ranks[first], sizes[first], seed))
        fits += map_tasks(tasks, "clustering subsystems")

    projections, centers, converged = map(list, zip(*options.expand_pool_values(pools, fits), strict=True))
    for index in (i for members in pools for i in members[1:] if projections[i] is not None):
        projections[index] = replace(projections[index], columns=[ens.columns[column] for column in columns[index]])
    return Discretization(groups, projections, centers, list(ens.columns), columns, pools, method, seed, all(converged))
