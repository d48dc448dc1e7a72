"""Creation of ensembles from in-memory or lazy arrays."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble, Site
from distmarkov.ensemble.frames import Frames, MemoryFrames, concatenate_frames
from distmarkov.ensemble.time import Duration
from distmarkov.errors import DistmarkovError
from distmarkov.sources.readers.lazy_arrays import LazyFrames, is_lazy_array, require_storable_frames, split_lazy_array
from distmarkov.sources.readers.values import passes_fast_validation, remove_mask, require_labels, require_valid_rows
from distmarkov.storage.directory import Location

# Smaller trajectories are concatenated into batches, so that reading a block needs no loop over trajectories.
_MIN_UNCOPIED_BYTES = 2**16
_BATCH_BYTES = 2**25


def from_arrays(
    arrays: ArrayLike | Iterable[ArrayLike],
    dt: str | Duration | None = None,
    sites: Sequence[Site] | None = None,
    store: Location | None = None,
    *,
    names: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    starts: Sequence[object] | None = None,
) -> Ensemble:
    """Create an ensemble from arrays.

    Large arrays are not copied, so they must not be modified afterwards.

    Parameters
    ----------
    arrays : array_like or iterable of array_like
        One array per trajectory, of shape (n_frames,) or (n_frames, n_columns); a single array is one trajectory.
        Floats are features. Integers are states, with -1 for "unassigned" and a column for each site.
        Masked states are unassigned. Zarr, Dask and xarray arrays are read on demand, a chunk at a time.
    dt : str or Duration, optional
        The time between frames, such as ``"100 ps"``.
    sites : sequence of int or str, optional
        The site of each column. Default: each column is a separate site, numbered from 0.
    store : str or path-like, optional
        The path or URL of a new Zarr store to write the ensemble to.
    names, columns : sequence of str, optional
        The name of each trajectory, and of each column. Default: their indices.
    starts : sequence, optional
        For each trajectory, a label shared by the trajectories that start from the same structure.

    Returns
    -------
    Ensemble
        The ensemble, backed by `store` if that is given.

    Raises
    ------
    DistmarkovError
        If the arrays differ in width or kind, if a feature is masked or not finite, if a state is out of range, or
        if a sequence of labels has the wrong length.

    Examples
    --------
    >>> from_arrays([np.zeros((100, 3)), np.ones((50, 3))], dt="10 ps").lengths.tolist()
    [100, 50]
    """
    arrays = list(arrays) if isinstance(arrays, Iterator) else arrays
    examples = {type(array): array for array in arrays}.values() if isinstance(arrays, list | tuple) else [arrays]
    batches: Sequence[Frames]
    if any(map(is_lazy_array, examples)):
        batches, labels = _wrap_lazy_arrays(arrays)
        lengths = [frames.shape[0] for frames in batches]
    else:
        trajectories, labels = _convert_trajectories(arrays), {}
        batches, lengths = [MemoryFrames(rows) for rows in _iter_batches(trajectories)], list(map(len, trajectories))
    width = batches[0].shape[1]
    ens = Ensemble(
        frames=concatenate_frames(batches),
        lengths=np.array(lengths, np.int64),
        names=require_labels("names", names, len(lengths), "trajectory"),
        columns=require_labels("columns", labels.get("columns") if columns is None else columns, width, "column"),
        sites=require_labels("sites", labels.get("sites") if sites is None else sites, width, "column", allow_int=True),
        dt=None if dt is None else Duration.parse(dt),
        starts=None if starts is None else require_labels("starts", starts, len(lengths), "trajectory"),
    )
    if store is None:
        return ens
    from distmarkov.engine.write import store_ensemble

    require_storable_frames(ens.frames)
    return store_ensemble(ens, store)


def _wrap_lazy_arrays(arrays: Any) -> tuple[list[LazyFrames], dict[str, list[Any]]]:
    """Return the frames of each trajectory, of which at least one is lazy, and the labels that the arrays carry."""
    trajectories: list[LazyFrames] = []
    labels: dict[str, list[Any]] = {}
    for item in [arrays] if is_lazy_array(arrays) else arrays:
        name = f"Trajectory {len(trajectories)}"
        array = item if is_lazy_array(item) else remove_mask(item, name)
        array_trajectories, array_labels = split_lazy_array(array, len(trajectories), allow_stack=item is arrays)
        if any(labels.setdefault(key, values) != values for key, values in array_labels.items()):
            raise DistmarkovError(f"{name} names other columns than the trajectories before it; expected the same.")
        trajectories += array_trajectories
    # Validate the widths and dtypes on a placeholder row of each trajectory.
    _convert_trajectories([np.zeros((min(1, item.shape[0]), item.shape[1]), item.array.dtype) for item in trajectories])
    return trajectories, labels


def _convert_trajectories(arrays: Any) -> list[Array]:
    """Convert the trajectories to two-dimensional arrays, and require one width and one kind."""
    try:
        if isinstance(arrays, np.ndarray) and arrays.dtype != object and arrays.ndim < 3:
            if arrays.ndim == 2 and arrays.dtype.kind in "iu" and arrays.shape[1] > len(arrays) > 0:
                raise DistmarkovError(
                    f"An array of {len(arrays):,} rows of {arrays.shape[1]:,} states can be read in two ways. Pass "
                    "list(array) if each row is a trajectory, or [array] if each is a frame of many sites."
                )
            arrays = [arrays]
        trajectories = [remove_mask(array, f"Trajectory {index}") for index, array in enumerate(arrays)]
    except (TypeError, ValueError) as error:
        raise DistmarkovError(f"Expected a list of arrays, one for each trajectory: {error}.") from None
    if (first := next((array for array in trajectories if array.size), None)) is None:
        raise DistmarkovError("There are no frames; expected a list with one array for each trajectory.")
    width = first.shape[1] if first.ndim == 2 else 1
    for index, array in enumerate(trajectories):
        if array.shape[1:] != first.shape[1:] or array.dtype != first.dtype or array is first:
            array = _require_compatible_array(f"Trajectory {index}", array, first.dtype, width)
        trajectories[index] = array[:, None] if array.ndim == 1 else array
    return trajectories


def _require_compatible_array(name: str, array: Array, first_dtype: np.dtype[Any], width: int) -> Array:
    """Return `array` if it has the kind of `first_dtype` and `width` columns. An empty array is given both."""
    if array.ndim not in (1, 2):
        raise DistmarkovError(
            f"{name} has the shape {array.shape}; expected (frames,) or (frames, columns). "
            "Pass a list with one array for each trajectory."
        )
    if not len(array):
        return np.empty((0, width), first_dtype)
    if array.dtype.kind not in "fiub":
        raise DistmarkovError(f"{name} holds {array.dtype}; expected floats (features) or integers (states).")
    if (array.dtype.kind == "f") != (first_dtype.kind == "f"):
        raise DistmarkovError(
            f"{name} holds {array.dtype} and the first holds {first_dtype}. Floats are features and "
            "integers are states, so convert them all to one kind."
        )
    if (column_count := array.size // len(array)) != width:
        raise DistmarkovError(f"{name} has {column_count} columns, and the first has {width}.")
    return array


def _iter_batches(trajectories: list[Array]) -> Iterator[Array]:
    """Yield the validated rows of `trajectories` in few arrays, with a dtype that the kernels accept."""
    groups: list[tuple[int, list[Array]]] = []
    group_bytes = _BATCH_BYTES
    for index, array in enumerate(trajectories):
        is_large = array.nbytes >= _MIN_UNCOPIED_BYTES
        if is_large or group_bytes >= _BATCH_BYTES:
            groups.append((index, []))
            group_bytes = 0
        groups[-1][1].append(array)
        group_bytes += _BATCH_BYTES if is_large else array.nbytes
    for first_index, group in groups:
        rows = group[0] if len(group) == 1 else np.concatenate(group)
        if not passes_fast_validation(rows):
            for index, array in enumerate(group, first_index):
                require_valid_rows(array, f"Trajectory {index}")
        if group[0].dtype.kind == "f":
            yield rows.astype(np.float32 if rows.itemsize <= 4 else np.float64, copy=False)
        else:
            yield rows.astype(np.int64 if rows.dtype == np.int64 else np.int32, copy=False)
