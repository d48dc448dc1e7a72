"""Features computed by a user-defined function."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.errors import DistmarkovError, format_value
from distmarkov.features.mdtraj_types import Topology, Trajectory
from distmarkov.features.table import Feature, FeatureTable, ReferenceSystem
from distmarkov.storage.hashing import hash_arrays

type FeatureFunction = Callable[[Trajectory], ArrayLike]

_NOISE_SCALES = np.array([0, 0.005, 0.01, 0.02])[:, None, None]  # nm, one for each test frame


def _get_function_name(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _call_function(
    function: FeatureFunction, topology: Topology, n_columns: int | None, xyz: Array, boxes: Array | None = None
) -> Array:
    """Return the validated (n_frames, n_columns) result. `boxes` is not passed on, so mdtraj applies no imaging."""
    import mdtraj

    name = _get_function_name(function)
    try:
        # Copy, because mdtraj centres and superposes in place.
        values = np.asarray(function(mdtraj.Trajectory(xyz.copy(), topology)), np.float32)
    except Exception as error:  # user code can raise any exception
        raise DistmarkovError(
            f"The function {name} failed ({type(error).__name__}: {error}); expected it to take an "
            "mdtraj.Trajectory and return numbers."
        ) from error
    if not values.size or values.shape[:1] != (len(xyz),) or n_columns not in (None, values[0].size):
        raise DistmarkovError(
            f"The function {name} returned shape {values.shape} for {len(xyz)} frames; "
            f"expected ({len(xyz)}, {n_columns or 'columns'}), with the same columns in every call."
        )
    if not np.isfinite(values).all():
        raise DistmarkovError(f"The function {name} returned NaN or infinity; expected finite numbers for every frame.")
    return values.reshape(len(xyz), -1)


@dataclass(frozen=True)
class Custom(Feature):
    """Compute columns with a user-defined function.

    Attributes
    ----------
    function : callable
        Takes an ``mdtraj.Trajectory`` of the selected atoms, made whole, and returns an array of shape (n_frames,)
        or (n_frames, n_columns). It is called on blocks of any size, so it must process frames independently.
    columns : sequence of str or None
        The name of each column. Default: the function's name and the column's index.
    sites : sequence of str or None
        The site of each column. Default: each column is a site.
    """

    name = "custom"
    function: FeatureFunction
    _: KW_ONLY
    columns: Sequence[str] | None = None
    sites: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise DistmarkovError(
                f"The custom feature has function={format_value(self.function)}; expected a Python function. "
                "A pipeline file runs no code: call ingest in Python, and use its store as the pipeline's input."
            )
        for option in ("columns", "sites"):
            if (names := getattr(self, option)) is not None:
                object.__setattr__(self, option, [names] if isinstance(names, str) else [str(name) for name in names])

    def to_dict(self) -> dict[str, object]:
        """Return the feature's name and options, with the function replaced by its name.

        Returns
        -------
        dict of str to JSON values
            The key ``name`` and every option that is not None.
        """
        return super().to_dict() | {"function": _get_function_name(self.function)}

    def build_table(self, reference: ReferenceSystem) -> FeatureTable:
        """Test the function on the reference structure, and build its columns.

        Parameters
        ----------
        reference : ReferenceSystem
            The selected atoms and their reference structure.

        Returns
        -------
        FeatureTable
            The column names, their sites, and the function that computes them.

        Raises
        ------
        DistmarkovError
            If the function fails, returns invalid values, couples frames, or does not match `columns` and `sites`.
        """
        topology, name = reference.system.topology, _get_function_name(self.function)
        # A name does not identify a function, so the digest covers its values on perturbed copies of the reference.
        noise = np.random.default_rng(0).normal(size=(len(_NOISE_SCALES), *reference.xyz.shape)) * _NOISE_SCALES
        test_frames = (reference.whole_xyz + noise).astype(np.float32)
        values = _call_function(self.function, topology, None, test_frames)
        n_columns = values.shape[1]
        compute = partial(_call_function, self.function, topology, n_columns)
        if not np.allclose(compute(test_frames[-1:]), values[-1:], rtol=1e-3, atol=1e-3 * np.abs(values).max()):
            raise DistmarkovError(
                f"The values of the function {name} depend on the other frames in a block; expected it to process "
                "each frame independently. Compare with a fixed structure, not with the first frame or the mean."
            )
        columns = self.columns or ([name] if n_columns == 1 else [f"{name} {index}" for index in range(n_columns)])
        sites = self.sites or columns
        if not len(columns) == len(sites) == n_columns:
            raise DistmarkovError(
                f"The function {name} returns {n_columns} columns, but len(columns)={len(columns)} and "
                f"len(sites)={len(sites)}; expected one name and one site for each column."
            )
        return FeatureTable(list(columns), list(sites), compute, hash_arrays([values]), uses_reference=True)
