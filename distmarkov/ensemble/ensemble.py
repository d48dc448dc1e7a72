"""The Ensemble: ragged trajectories of features or states."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from distmarkov.arrays import Array, compute_offsets, find_range_index
from distmarkov.diagnostics import warn
from distmarkov.ensemble.frames import Frames, MappedFrames, make_read_only, take_ranges
from distmarkov.ensemble.origins import Origins
from distmarkov.ensemble.provenance import Provenance
from distmarkov.ensemble.time import Duration, Lag, format_frames, get_time_unit, is_collection, to_frames
from distmarkov.errors import DistmarkovError, format_items, format_suggestion

if TYPE_CHECKING:
    import xarray as xr

type Kind = Literal["features", "states"]
type Site = str | int

MAX_LABEL = 2**31 - 1


class _TrajectoryIndexError(DistmarkovError, IndexError):
    pass


def _to_list(value: Any) -> list[Any]:
    return list(value) if is_collection(value) else [value]


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """Represent trajectories of features (floats) or states (integers), in memory or in a store.

    Create one with `ingest`, `from_arrays` or `open_ensemble`. ``ens[i]`` reads trajectory `i` as a NumPy array.
    A *row* is the index of a frame in the concatenation of all trajectories.

    Attributes
    ----------
    frames : Frames
        The lazily read table of shape (n_frames, n_columns).
    lengths : ndarray of shape (n_trajectories,)
        The number of frames in each trajectory.
    names : sequence of str
        The name of each trajectory.
    columns : sequence of str
        The name of each column.
    sites : sequence of str or int
        The site of each column.
    dt : Duration or None
        The time between frames, if known.
    starts : sequence of str or None
        A label of each trajectory's starting structure, if known.
    origins : Origins or None
        The source file and frame of every row, if the rows came from files.
    provenance : Provenance
        The record of how the rows were computed from their sources.
    location : str or None
        The path or URL of the store; None for a derived or in-memory ensemble.
    version : int or None
        The version of the store that was opened; None for a derived or in-memory ensemble.
    """

    frames: Frames
    lengths: Array
    names: Sequence[str]
    columns: Sequence[str]
    sites: Sequence[Site]
    dt: Duration | None = None
    starts: Sequence[str] | None = None
    origins: Origins | None = None
    provenance: Provenance = field(default_factory=Provenance)
    # Not constructor arguments, so that `replace` resets them: a derived ensemble is not the stored one.
    location: str | None = field(default=None, init=False)
    version: int | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "lengths", make_read_only(self.lengths))

    @property
    def kind(self) -> Kind:
        """Return "features" for floating-point columns and "states" for integer columns."""
        return "features" if self.frames.dtype.kind == "f" else "states"

    @property
    def recipe(self) -> dict[str, list[str] | list[list[str]]]:
        """Return the "notes", "warnings" and "skipped" files of the ingest, as text."""
        return {
            "notes": list(self.provenance.notes),
            "warnings": [str(diagnostic) for diagnostic in self.provenance.diagnostics],
            "skipped": [list(item) for item in self.provenance.skipped],
        }

    @cached_property
    def edges(self) -> Array:
        """Return the first row of each trajectory, followed by `n_frames`: shape (n_trajectories + 1,)."""
        return compute_offsets(self.lengths)

    @property
    def n_frames(self) -> int:
        """Return the total number of frames."""
        return int(self.edges[-1])

    @property
    def n_columns(self) -> int:
        """Return the number of features, or of state columns, in each frame."""
        return self.frames.shape[1]

    @cached_property
    def site_columns(self) -> dict[Site, Array]:
        """Return the column indices of each site, with the sites in order of first appearance."""
        columns_by_site: dict[Site, list[int]] = {}
        for column, site in enumerate(self.sites):
            columns_by_site.setdefault(site, []).append(column)
        return {site: np.array(columns) for site, columns in columns_by_site.items()}

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Array:
        """Read trajectory `index` with shape (length, n_columns), or (length,) for one column of states."""
        index = self._normalize_index(index)
        rows = make_read_only(self.frames.read(int(self.edges[index]), int(self.edges[index + 1])))
        return rows[:, 0] if self.kind == "states" and self.n_columns == 1 else rows

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def _normalize_index(self, index: int) -> int:
        if not isinstance(index, int | np.integer) or not -len(self) <= index < len(self):
            raise _TrajectoryIndexError(
                f"There is no trajectory {index!r}; expected an index from 0 to {len(self) - 1}. "
                "For several trajectories, use select_trajectories."
            )
        return int(index) % len(self)

    def locate_row(self, row: int) -> tuple[int, int]:
        """Find the trajectory and frame of a row.

        Parameters
        ----------
        row : int
            An index into the concatenated trajectories.

        Returns
        -------
        trajectory : int
            The index of the trajectory.
        frame : int
            The index of the frame within the trajectory.
        """
        trajectory = int(find_range_index(self.edges, row))
        return trajectory, int(row - self.edges[trajectory])

    def source_of(self, trajectory: int, frame: int) -> tuple[str, int]:
        """Return the source file of a frame and the frame's index in that file.

        Parameters
        ----------
        trajectory, frame : int
            The index of the trajectory, and of the frame within it.

        Returns
        -------
        path : str
            The path or URL of the file.
        source_frame : int
            The zero-based index of the frame in the file.

        Raises
        ------
        DistmarkovError
            If an index is out of range, or the ensemble was created from arrays.
        """
        trajectory = self._normalize_index(trajectory)
        if self.origins is None:
            raise DistmarkovError("This ensemble was created from arrays, so its frames have no source files.")
        if not 0 <= frame < (length := self.lengths[trajectory]):
            raise DistmarkovError(f"Trajectory {trajectory} has no frame {frame}; its length is {length:,}.")
        return self.origins.locate_row(int(self.edges[trajectory]) + frame)

    def get_site_columns(self, sites: Iterable[Site]) -> Array:
        """Return the column indices of the specified sites.

        Parameters
        ----------
        sites : str, int or iterable of them
            One or more sites.

        Returns
        -------
        ndarray of int
            The column indices, grouped by site in the order of `sites`.

        Raises
        ------
        DistmarkovError
            If `sites` is empty or contains an unknown site.
        """
        sites = _to_list(sites)
        for site in sites:
            if site not in self.site_columns:
                site_names = [str(name) for name in self.site_columns]
                raise DistmarkovError(f"There is no site {site!r}. {format_suggestion(str(site), site_names)}")
        if not sites:
            raise DistmarkovError("sites is empty: no site is selected. Pass at least one.")
        return np.concatenate([self.site_columns[site] for site in sites])

    def select_sites(self, sites: Iterable[Site]) -> Ensemble:
        """Select the columns of the specified sites, without reading or copying frames.

        Parameters
        ----------
        sites : str, int or iterable of them
            One or more sites.

        Returns
        -------
        Ensemble
            A view with the columns grouped by site in the order of `sites`.

        Raises
        ------
        DistmarkovError
            If `sites` is empty or contains an unknown site.
        """
        return self.select_columns(self.get_site_columns(sites))

    def select_columns(self, columns: Sequence[int] | Array) -> Ensemble:
        """Select columns by index, without reading or copying frames.

        Parameters
        ----------
        columns : sequence of int
            Indices from 0 to ``n_columns - 1``.

        Returns
        -------
        Ensemble
            A view with the columns in the order of `columns`.

        Raises
        ------
        DistmarkovError
            If `columns` is not a one-dimensional sequence of valid indices.
        """
        indices = np.asarray(columns)
        if (
            indices.ndim != 1
            or indices.dtype.kind not in "iu"
            or not np.all((indices >= 0) & (indices < self.n_columns))
        ):
            raise DistmarkovError(f"columns={columns!r} must be a list of indices from 0 to {self.n_columns - 1}.")
        return replace(
            self,
            frames=self.frames.select_columns(indices),
            columns=[self.columns[i] for i in indices],
            sites=[self.sites[i] for i in indices],
        )

    def select_trajectories(self, trajectories: Iterable[int]) -> Ensemble:
        """Select trajectories by index, without reading or copying frames.

        Parameters
        ----------
        trajectories : int or iterable of int
            One or more indices. Negative indices count from the end.

        Returns
        -------
        Ensemble
            A view with the trajectories in the order of `trajectories`.

        Raises
        ------
        DistmarkovError
            If `trajectories` is empty or an index is out of range.
        """
        indices = np.array([self._normalize_index(i) for i in _to_list(trajectories)], np.int64)
        if not len(indices):
            raise DistmarkovError("trajectories is empty; expected at least one index.")
        return self.select_rows(self.edges[indices], self.lengths[indices])

    def select_rows(self, starts: Array, lengths: Array) -> Ensemble:
        """Select ranges of rows as separate trajectories, without reading or copying frames.

        Parameters
        ----------
        starts, lengths : ndarray of shape (n_ranges,)
            The first row and the length of each range. A range must lie within one trajectory.

        Returns
        -------
        Ensemble
            A view with one trajectory for each range.
        """
        trajectories = find_range_index(self.edges[:-1], starts).tolist()
        return replace(
            self,
            frames=take_ranges(self.frames, starts, lengths),
            lengths=lengths,
            names=[self.names[i] for i in trajectories],
            starts=None if self.starts is None else [self.starts[i] for i in trajectories],
            origins=None if self.origins is None else self.origins.take_ranges(starts, lengths),
        )

    def map(
        self,
        function: Callable[[Array], Array],
        columns: Sequence[str],
        dtype: DTypeLike,
        sites: Sequence[Site] | None = None,
    ) -> Ensemble:
        """Derive new columns by applying a function lazily to the frames.

        Parameters
        ----------
        function : callable
            Maps an array of shape (n, n_columns) to one of shape (n, len(columns)). It receives blocks of any
            size, so each output row must depend only on the same input row.
        columns : sequence of str
            The names of the new columns.
        dtype : dtype
            The dtype of the new columns: floating-point for features, integer for states.
        sites : sequence of str or int, optional
            The site of each new column. By default each column is a separate site.

        Returns
        -------
        Ensemble
            A lazy ensemble with the same trajectories.
        """
        frames = MappedFrames(self.frames, function, len(columns), np.dtype(dtype))
        return replace(self, frames=frames, columns=list(columns), sites=list(columns if sites is None else sites))

    def lag_frames(self, lag: Lag | Iterable[Lag]) -> list[int]:
        """Convert one or more lags to frames.

        Parameters
        ----------
        lag : int, str or iterable of them
            An int is a number of frames. A string is a physical time, such as ``"5 ns"``.

        Returns
        -------
        list of int
            Each lag in frames.

        Raises
        ------
        DistmarkovError
            If `lag` is empty or invalid, or no trajectory is longer than the largest lag.
        """
        lags = [to_frames(item, self.dt) for item in _to_list(lag)]
        if not lags:
            raise DistmarkovError("lag is an empty list; expected at least one lag.")
        max_length = int(self.lengths.max(initial=0))
        if max(lags) >= max_length:
            raise DistmarkovError(
                f"No trajectory is longer than the lag of {format_frames(max(lags), self.dt)}: the longest has "
                f"{format_frames(max_length, self.dt)}. Use a shorter lag."
            )
        return lags

    def count_short_trajectories(self, lag: int) -> int:
        """Count the trajectories that have no pair of frames at a lag.

        Parameters
        ----------
        lag : int
            The lag in frames.

        Returns
        -------
        int
            The number of trajectories with at most `lag` frames.

        Warns
        -----
        InputWarning
            If there are any, with the code ``"short_trajectories"``.
        """
        if names := [self.names[i] for i in np.flatnonzero(self.lengths <= lag).tolist()]:
            warn(
                "short_trajectories",
                f"{len(names):,} of {len(self):,} trajectories are no longer than the lag of "
                f"{format_frames(lag, self.dt)} and were skipped: {format_items(names, 3)}.",
                n_skipped=len(names),
                lag=int(lag),
            )
        return len(names)

    def to_xarray(self) -> xr.Dataset:
        """Return a lazy xarray view of the frames.

        Returns
        -------
        xarray.Dataset
            The Dask-backed variable ``features`` or ``states``, with the dimensions (frame, column).
        """
        from distmarkov.ensemble.view import build_dataset

        return build_dataset(self.kind, self.frames, self.lengths, self.names, self.columns, self.sites, self.dt)

    @property
    def time_unit(self) -> str:
        """Return the unit of `dt`, or "frames" if `dt` is unknown."""
        return get_time_unit(self.dt)

    def __repr__(self) -> str:
        return (
            f"Ensemble of {self.kind}\n"
            f"  trajectories: {len(self):,} ({format_items(self.names, 3)})\n"
            f"  length: {format_frames(self.n_frames, self.dt)}; "
            f"{self.lengths.min():,} to {self.lengths.max():,} frames each\n"
            f"  dt: {self.dt or 'unknown'}\n"
            f"  columns: {self.n_columns:,} ({format_items(self.columns, 3)})\n"
            f"  sites: {len(self.site_columns):,} ({format_items(self.site_columns, 5)})"
        )

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"


def require_ensemble(ens: object, kind: Kind | None = None) -> Ensemble:
    """Return `ens`. Raise unless it is an `Ensemble` and, if `kind` is not None, of that kind."""
    if not isinstance(ens, Ensemble):
        raise DistmarkovError(
            f"Expected an Ensemble, found {type(ens).__name__}. Create one with from_arrays, ingest or open_ensemble."
        )
    if kind not in (None, ens.kind):
        remedy = (
            "Turn features into states with fit_kmeans(...).assign(...), or pass integer arrays."
            if kind == "states"
            else "Integer arrays are read as states; pass floats if these are features."
        )
        raise DistmarkovError(f"Expected an ensemble of {kind}, found {ens.kind}. {remedy}")
    return ens


def require_columns(ens: object, columns: Sequence[str], model: str) -> Ensemble:
    """Return `ens`. Raise unless it has exactly the feature `columns` that `model` was fitted to."""
    ens = require_ensemble(ens, "features")
    if ens.n_columns != len(columns):
        raise DistmarkovError(
            f"This {model} was fitted to {len(columns):,} features ({format_items(columns, 3)}), but the ensemble has "
            f"{ens.n_columns:,} ({format_items(ens.columns, 3)}). Compute the same features for both."
        )
    for index, (expected, actual) in enumerate(zip(columns, ens.columns, strict=True)):
        if expected != actual:
            raise DistmarkovError(
                f"This {model} was fitted to other features: column {index} is {actual!r}, expected {expected!r}. "
                "Compute the same features for both."
            )
    return ens
