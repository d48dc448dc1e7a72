"""The dependency matrix of all pairs of sites, computed in tiles."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
import psutil
from dask.utils import format_bytes

from distmarkov.arrays import Array
from distmarkov.engine.tiles import NamedArrays, Tile, TileCheckpoint, run_tiles
from distmarkov.ensemble.coverage import compute_coverage
from distmarkov.ensemble.ensemble import Ensemble, Site, require_ensemble
from distmarkov.ensemble.store import open_ensemble
from distmarkov.ensemble.time import Duration, Lag, format_frames, is_collection
from distmarkov.errors import DistmarkovError, TooLargeError, format_items, require_choice, require_count
from distmarkov.imd.dependency import feature_tiles, state_tiles
from distmarkov.imd.dependency.alphabets import build_alphabets, find_label_keys
from distmarkov.imd.dependency.bases import MAX_SLOW_FUNCTIONS, SiteBases
from distmarkov.imd.dependency.feature_scores import SCORE_EXPONENTS
from distmarkov.imd.dependency.partition import Partition, SiteStatistics, find_partition
from distmarkov.imd.dependency.state_scores import STATE_SCORES
from distmarkov.markov.counting.counts import UNASSIGNED_RULES
from distmarkov.markov.counting.milestoning import apply_milestoning
from distmarkov.results.base import UNSAVED, Result, declare_dimensions
from distmarkov.storage.directory import Location, StorageDirectory
from distmarkov.storage.hashing import hash_json

if TYPE_CHECKING:
    import xarray as xr

MAX_SITES = 30_000

_MIN_SITE_SCORE = 1e-12  # a lower score is rounding error: the site has no autocorrelation
_BYTES_PER_ELEMENT = 24


@dataclass(frozen=True, eq=False, repr=False)
class Dependency(Result):
    """Hold the deviation of each pair of sites from independence.

    Attributes
    ----------
    sites : list of str or int
        The site labels, in the order of the ensemble.
    matrix : ndarray of shape (n_sites, n_sites)
        ``|S(A) + S(B) - S(AB)|`` for features (Eq. 8), ``|R(AB) - R(A) R(B)|`` for states (Eq. 7). The diagonal is 0.
    site_scores : ndarray of shape (n_sites,)
        S(A), which excludes the constant function, or R(A), which includes it.
    n_pairs : ndarray of shape (n_sites,)
        The number of frame pairs in which each site is assigned.
    kind : {"features", "states"}
        The kind of the ensemble.
    score : str
        The name of the score.
    rank : int or None
        The maximum number of functions per site; None for all.
    lag : int
        The lag, in frames.
    dt : Duration or None
        The time between frames, if known.
    n_skipped : int
        The number of trajectories that were no longer than the lag.
    bases : SiteBases
        The slowest functions of each site, for `partition`.
    labels : ndarray or None
        The encoded state labels of each column, for `partition`; None for features.
    location : str or None
        The store of the ensemble, if it had one.
    version : int or None
        The commit of that store.
    layout : str
        A hash of the ensemble's kind, columns, sites and trajectory lengths.
    coverage : str
        A hash of the stored rows that the ensemble covers.
    ensemble : Ensemble or None
        The ensemble that was scored. It is not saved, so it is None after loading.
    unassigned : {"milestone", "split"}
        The rule that was applied to unassigned frames. `partition` applies it too.

    References
    ----------
    Hempel et al., "Independent Markov decomposition: Toward modeling kinetics of biomolecular complexes",
    PNAS 118, e2105230118 (2021).
    """

    sites: list[Site] = field(metadata=declare_dimensions("site"))
    matrix: Array = field(metadata=declare_dimensions("site", "other_site"))
    site_scores: Array = field(metadata=declare_dimensions("site"))
    n_pairs: Array = field(metadata=declare_dimensions("site"))
    kind: str
    score: str
    rank: int | None
    lag: int
    dt: Duration | None
    n_skipped: int
    bases: SiteBases
    labels: Array | None
    location: str | None
    version: int | None
    layout: str
    coverage: str
    ensemble: Ensemble | None = field(default=None, metadata=UNSAVED)
    unassigned: str = "split"  # the rule of stored results that predate this field

    @cached_property
    def normalized(self) -> Array:
        """Return `matrix` divided by the smaller of the two site scores, less 1 for states (Eq. 9).

        The shape is (n_sites, n_sites). An element can exceed 1, is mostly noise where a site has no slow process,
        and is 0 for a constant site.
        """
        values = self.normalize_submatrix(np.arange(len(self.sites)), np.float64)
        values.flags.writeable = False
        return values

    def normalize_submatrix(self, sites: Array, dtype: type = np.float32, min_divisor: float = 0.0) -> Array:
        """Compute a submatrix of `normalized` without allocating the full matrix.

        Parameters
        ----------
        sites : ndarray of shape (n_selected,)
            Site indices.
        dtype : type, default numpy.float32
            The data type of the result.
        min_divisor : float, default 0.0
            The lower bound of the divisor.

        Returns
        -------
        ndarray of shape (n_selected, n_selected)
            The normalised dependency of `sites`.
        """
        scores = np.maximum(self.site_scores[sites] - (self.kind == "states"), min_divisor)
        values: Array = np.zeros((len(sites), len(sites)), dtype)
        for row, site, score in zip(values, sites, scores, strict=True):
            divisor = np.minimum(scores, score)
            np.divide(self.matrix[site, sites], divisor, out=row, where=divisor > _MIN_SITE_SCORE, casting="same_kind")
        return values

    def partition(
        self,
        n_subsystems: int | None = None,
        threshold: float | None = None,
        seed: int = 0,
        *,
        ens: Ensemble | None = None,
    ) -> Partition:
        """Exclude the fast sites, and group the others by their significant and large couplings.

        This makes one more pass over the frames, and keeps a bounded sample of them in memory. Sites that may have a
        faint slow process are first sampled at twice the lag.

        Parameters
        ----------
        n_subsystems : int, optional
            The number of subsystems to form by average linkage. Default: the connected components of the couplings
            that are both significant and large.
        threshold : float, optional
            The minimum coupling that counts as large, from 0 to 1. Default: 0.1.
        seed : int, default 0
            The seed of the surrogates and the resamples.
        ens : Ensemble, optional
            The ensemble that was scored. It is required only after `load`, and only if it was not in a store.

        Returns
        -------
        Partition
            The subsystems, with their stability and diagnostics.

        Raises
        ------
        DistmarkovError
            If an option is out of range, or the scored ensemble is unavailable or differs from `ens`.
        """
        statistics = SiteStatistics(self.sites, self.bases, self.n_pairs, self.labels, self.lag, self.dt)
        ens = apply_unassigned_rule(self._resolve_ensemble(ens), self.unassigned)
        return find_partition(ens, statistics, self.normalize_submatrix, n_subsystems, threshold, seed)

    def _resolve_ensemble(self, ens: Ensemble | None) -> Ensemble:
        """Return the scored ensemble: `ens` if given, else the one in memory, else the reopened store."""
        if ens is None:
            if self.ensemble is not None:
                return self.ensemble
            if self.location is None:
                raise DistmarkovError("The scored ensemble was not in a store. Pass it again, as partition(ens=...).")
            ens = open_ensemble(self.location, version=self.version)
            if hash_json(compute_coverage(ens)) != self.coverage:
                raise DistmarkovError(f"The store {self.location} was recreated after it was scored. Score it again.")
        if _hash_layout(require_ensemble(ens)) != self.layout:
            raise DistmarkovError("ens differs from the scored ensemble in columns, sites or lengths. Rescore it.")
        return ens

    def to_xarray(self) -> xr.Dataset:
        """Convert the result to an xarray Dataset.

        Returns
        -------
        xarray.Dataset
            The arrays and `normalized`, with named dimensions, and the parameters as attributes.
        """
        return super().to_xarray().assign(normalized=(("site", "other_site"), self.normalized))

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The sites, the score, the lag and the largest dependency.
        """
        first, second = divmod(int(self.matrix.argmax()), len(self.sites))
        largest = f"{self.matrix[first, second]:.4g}, between {self.sites[first]} and {self.sites[second]}"
        return {
            "sites": f"{len(self.sites):,} ({format_items(self.sites, 5)})",
            "score": f"{self.score} of {self.kind}" + (f", rank {self.rank}" if self.rank else ""),
            "lag": format_frames(self.lag, self.dt),
            "largest": largest if first != second else "0",
        }


def _hash_layout(ens: Ensemble) -> str:
    return hash_json(ens.kind, list(ens.columns), list(ens.sites), ens.lengths.tolist())


def require_single_lag(ens: Ensemble, lag: Lag) -> int:
    """Return `lag` in frames. Reject a collection of lags, and a lag that no trajectory of `ens` exceeds."""
    if is_collection(lag):
        raise DistmarkovError("lag is a collection; expected one lag, such as 10 (frames) or '5 ns'.")
    return ens.lag_frames(lag)[0]


def apply_unassigned_rule(ens: Ensemble, unassigned: str) -> Ensemble:
    """Return `ens`, with milestoning applied if it holds states and `unassigned` is "milestone"."""
    require_choice("unassigned", unassigned, UNASSIGNED_RULES)
    return apply_milestoning(ens) if unassigned == "milestone" and ens.kind == "states" else ens


def _require_memory(n_sites: int) -> None:
    n_bytes, available_bytes = _BYTES_PER_ELEMENT * n_sites**2, psutil.virtual_memory().available
    if n_sites > MAX_SITES or n_bytes > available_bytes:
        raise TooLargeError(
            f"The dependency of {n_sites:,} sites needs {format_bytes(n_bytes)}; the limits are {MAX_SITES:,} sites "
            f"and the {format_bytes(available_bytes)} available. Use one site per residue, or select fewer sites."
        )


def _plan_tiles(
    ens: Ensemble, label_keys: Array | None, lag: int, score: str, rank: int | None
) -> tuple[list[Array], list[Tile], Callable[[list[NamedArrays]], Iterator[Tile]]]:
    """Return each band's site indices, the diagonal tiles, and a function from their results to the cross tiles."""
    if label_keys is None:
        columns = list(ens.site_columns.values())
        bands = feature_tiles.split_into_bands(np.array(list(map(len, columns))), feature_tiles.compute_band_width())
        tiles = [feature_tiles.create_diagonal_tile([columns[i] for i in band], lag, score, rank) for band in bands]
        return bands, tiles, lambda results: feature_tiles.create_cross_tiles(tiles, results, lag, score)
    alphabets = build_alphabets(ens, label_keys)
    bands = state_tiles.split_into_state_bands(alphabets, ens.n_frames)
    band_alphabets = [[alphabets[site] for site in band] for band in bands]
    options = lag, score, rank and min(rank, max(alphabet.size for alphabet in alphabets)), ens.n_frames
    tiles = [state_tiles.create_diagonal_tile(band, *options) for band in band_alphabets]
    return bands, tiles, lambda results: state_tiles.create_cross_tiles(band_alphabets, results, *options)


def score_dependency(
    ens: Ensemble,
    lag: Lag,
    score: str = "vamp2",
    *,
    rank: int | None = None,
    checkpoint: Location | StorageDirectory | None = None,
    unassigned: str = "milestone",
) -> Dependency:
    """Score the deviation of every pair of sites from independence.

    The matrix is computed in tiles across the workers, so the covariance matrix of all features is never formed.

    Parameters
    ----------
    ens : Ensemble
        Features or states. The states of a site with several columns are the combinations of their labels.
    lag : int or str
        A number of frames, or a physical time such as ``"5 ns"``.
    score : {"vamp2", "vamp1", "trace", "frobenius"}, default "vamp2"
        The score. ``"trace"`` and ``"frobenius"`` apply only to states.
    rank : int, optional
        The number of slowest functions, besides the constant, to restrict each site to. Default: all.
    checkpoint : str or path-like, optional
        A directory or URL for finalized tiles; use one per analysis. An interrupted run resumes from it. After frames
        are appended to a store, only those are read, for up to 1 GiB of tile moments.
    unassigned : {"milestone", "split"}, default "milestone"
        For states, the rule for a -1 between two assigned frames of a column: it takes the earlier label, or, for
        missing data, the frame pairs that span it are omitted.

    Returns
    -------
    Dependency
        The scores of the sites and of their pairs.

    Raises
    ------
    DistmarkovError
        If an argument is invalid, or no frame pair at `lag` is assigned.
    TooLargeError
        If there are too many sites, or a site or a pair has too many states.

    References
    ----------
    Hempel et al., "Independent Markov decomposition: Toward modeling kinetics of biomolecular complexes",
    PNAS 118, e2105230118 (2021).

    Examples
    --------
    >>> import numpy as np, distmarkov as dm
    >>> flips = np.random.default_rng(0).random((20_000, 2)) < 0.02
    >>> switches = np.cumsum(flips, axis=0) % 2
    >>> ens = dm.from_arrays([switches[:, [0, 1, 0]]], sites=["a", "b", "c"])
    >>> dm.score_dependency(ens, lag=1).partition().subsystems
    [['a', 'c'], ['b']]
    """
    lag = require_single_lag(require_ensemble(ens), lag)
    require_choice(f"score for {ens.kind}", score, STATE_SCORES if ens.kind == "states" else SCORE_EXPONENTS)
    rank = None if rank is None else require_count("rank", rank)
    sites = list(ens.site_columns)
    _require_memory(len(sites))
    n_skipped = ens.count_short_trajectories(lag)
    # Once a gap is filled the frames are not those of a store, so the checkpoint identifies them by their checksum.
    source, ens = ens, apply_unassigned_rule(ens, unassigned)
    tile_checkpoint = None if checkpoint is None else TileCheckpoint.open(checkpoint, ens, lag)
    label_keys = find_label_keys(ens, tile_checkpoint) if ens.kind == "states" else None

    bands, diagonal_tiles, create_cross_tiles = _plan_tiles(ens, label_keys, lag, score, rank)
    diagonal = run_tiles(ens, diagonal_tiles, "dependency within bands", tile_checkpoint)
    order = np.argsort(np.concatenate(bands))
    scores = np.concatenate([result["site_scores"] for result in diagonal])[order]
    n_pairs = np.concatenate([result["n_pairs"] for result in diagonal])[order]
    if not n_pairs.any():
        raise DistmarkovError(f"At lag={format_frames(lag, ens.dt)}, every frame pair spans a -1. Use a shorter lag.")
    off_diagonal = run_tiles(ens, list(create_cross_tiles(diagonal)), "dependency between bands", tile_checkpoint)
    if tile_checkpoint is not None:
        tile_checkpoint.remove_stale_files()

    matrix = np.zeros((len(sites), len(sites)))
    combine_scores = np.multiply if ens.kind == "states" else np.add
    band_pairs = [*zip(bands, bands, strict=True), *combinations(bands, 2)]
    for (rows, columns), result in zip(band_pairs, diagonal + off_diagonal, strict=True):
        block = np.abs(result["joint"] - combine_scores.outer(scores[rows], scores[columns]))
        block[result["joint"] == 0] *= ens.kind == "features"  # sites that are never assigned together score 0
        if rows is columns:
            block = np.triu(block, 1) + np.triu(block, 1).T
        matrix[np.ix_(rows, columns)], matrix[np.ix_(columns, rows)] = block, block.T
    return Dependency(
        sites=sites,
        matrix=matrix,
        site_scores=scores,
        n_pairs=n_pairs,
        kind=ens.kind,
        score=score,
        rank=rank,
        lag=lag,
        dt=ens.dt,
        n_skipped=n_skipped,
        bases=SiteBases.from_bases(list(map(SiteBases.from_arrays, diagonal)), MAX_SLOW_FUNCTIONS).select_sites(order),
        labels=label_keys,
        location=source.location,
        version=source.version,
        layout=_hash_layout(source),
        coverage=hash_json(compute_coverage(source)),
        ensemble=source,
        unassigned=unassigned,
    )
