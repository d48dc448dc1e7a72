"""Projection of each site on its slowest components, for features too wide for one global projection."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.engine.tiles import TileCheckpoint, run_tiles
from distmarkov.ensemble.ensemble import Ensemble, Site, require_columns, require_ensemble
from distmarkov.ensemble.time import Duration, Lag, format_frames
from distmarkov.errors import DistmarkovError, require_count
from distmarkov.imd.dependency.bases import SiteBases
from distmarkov.imd.dependency.feature_tiles import compute_band_width, create_diagonal_tile, split_into_bands
from distmarkov.imd.dependency.matrix import require_single_lag
from distmarkov.projection.linear import project_rows
from distmarkov.results.base import Result, declare_dimensions, format_numbers
from distmarkov.storage.directory import Location, StorageDirectory

_MAX_BAND_COLUMNS = 256  # the width of a store's chunks


@dataclass(frozen=True, eq=False, repr=False)
class SiteReduction(Result):
    """Hold a linear map from the features of each site to that site's slowest VAMP components.

    Attributes
    ----------
    components : scipy.sparse.csr_array of shape (n_columns, n_components)
        The weights of the unit-variance components, ordered by site and then slowest first.
    spectrum : ndarray of shape (n_components,)
        The singular value of each component.
    component_sites : list of str or int
        The site of each component.
    mean : ndarray of shape (n_columns,)
        The mean of each feature.
    columns : list of str
        The names of the fitted features. `transform` rejects others.
    lag : int
        The lag, in frames.
    dt : Duration or None
        The time between frames, if known.
    """

    components: sparse.csr_array
    spectrum: Array = field(metadata=declare_dimensions("component"))
    component_sites: list[Site] = field(metadata=declare_dimensions("component"))
    mean: Array = field(metadata=declare_dimensions("column"))
    columns: list[str] = field(metadata=declare_dimensions("column"))
    lag: int
    dt: Duration | None

    @property
    def n_components(self) -> int:
        """Return the number of columns that `transform` produces, over all sites."""
        return len(self.spectrum)

    def transform(self, ens: Ensemble) -> Ensemble:
        """Project features on the components, lazily.

        Parameters
        ----------
        ens : Ensemble
            Features with the fitted `columns`.

        Returns
        -------
        Ensemble
            The components, scaled by their singular values and labelled with their sites.

        Raises
        ------
        DistmarkovError
            If the columns of `ens` differ from `columns`.
        """
        ens = require_columns(ens, self.columns, "reduction")
        counters: dict[Site, Iterator[int]] = defaultdict(lambda: count(1))
        names = [f"{site} VAMP {next(counters[site])}" for site in self.component_sites]
        weights = sparse.csc_array(self.components * self.spectrum)
        return ens.map(partial(project_rows, self.mean, weights), names, ens.frames.dtype, self.component_sites)

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The numbers of components and sites, the lag and the largest singular values.
        """
        return {
            "components": f"{self.n_components:,} of {len(self.columns):,} features",
            "sites": f"{len(set(self.component_sites)):,}",
            "lag": format_frames(self.lag, self.dt),
            "largest singular values": format_numbers(np.sort(self.spectrum)[::-1]),
        }


def reduce_sites(
    ens: Ensemble, lag: Lag, n_components: int = 2, *, checkpoint: Location | StorageDirectory | None = None
) -> SiteReduction:
    """Find the slowest components of each site from its covariances, in memory linear in the number of features.

    Parameters
    ----------
    ens : Ensemble
        Features.
    lag : int or str
        A number of frames, or a physical time such as ``"5 ns"``.
    n_components : int, default 2
        The number of components per site. A site of lower rank gets fewer, and a constant site gets none.
    checkpoint : str or path-like, optional
        A directory or URL for finalized tiles, as in `score_dependency`. The two functions need separate ones.

    Returns
    -------
    SiteReduction
        The linear map from the features to the components.

    Raises
    ------
    DistmarkovError
        If an argument is invalid, or every feature is constant.
    """
    lag = require_single_lag(require_ensemble(ens, "features"), lag)
    n_components = require_count("n_components", n_components)
    ens.count_short_trajectories(lag)
    sites, columns = list(ens.site_columns), list(ens.site_columns.values())
    bands = split_into_bands(np.array(list(map(len, columns))), min(_MAX_BAND_COLUMNS, compute_band_width()))
    tiles = [create_diagonal_tile([columns[site] for site in band], lag, None, n_components) for band in bands]
    tile_checkpoint = None if checkpoint is None else TileCheckpoint.open(checkpoint, ens, lag)
    results = run_tiles(ens, tiles, "sites' covariances", tile_checkpoint)
    if tile_checkpoint is not None:
        tile_checkpoint.remove_stale_files()
    bases = SiteBases.from_bases([SiteBases.from_arrays(result) for result in results])
    if not (mask := bases.values > 0).any():
        raise DistmarkovError("Every feature of ens is constant, so there is nothing to reduce. Check the features.")
    terms = np.argsort(np.concatenate(columns))
    weights = bases.build_block_diagonal(bases.before, mask).tocsr()[terms]
    weight_sites = [sites[site] for site in np.nonzero(mask)[0]]
    return SiteReduction(weights, bases.values[mask], weight_sites, bases.mean[terms], list(ens.columns), lag, ens.dt)
