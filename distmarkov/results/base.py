"""The base class of every result."""

from collections.abc import Mapping
from copy import copy
from dataclasses import Field, fields
from html import escape
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.time import Duration
from distmarkov.results.serialization import save_result
from distmarkov.storage.directory import Location, StorageDirectory

if TYPE_CHECKING:
    import xarray as xr

# Metadata for a field that is not saved, such as the ensemble that a result came from. It needs a default.
UNSAVED = {"unsaved": True}


def declare_dimensions(*dimensions: str) -> dict[str, tuple[str, ...]]:
    """Return field metadata that names an array's dimensions: ``field(metadata=declare_dimensions("state"))``."""
    return {"dimensions": dimensions}


def _create_read_only_view(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


class Result:
    """Provide read-only arrays, a printed summary, saving and an xarray view to a frozen dataclass.

    Declare a subclass with ``@dataclass(frozen=True, eq=False, repr=False)`` and add it to `registry.SCHEMAS`.
    Fields may be arrays, sparse matrices, JSON values, durations, diagnostics, tuples and other results.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, np.ndarray):
                object.__setattr__(self, field.name, _create_read_only_view(value))
            elif hasattr(value, "indptr"):
                frozen = copy(value)
                frozen.data = _create_read_only_view(value.data)
                object.__setattr__(self, field.name, frozen)

    def summary(self) -> Mapping[str, object]:
        """Return the values that the printed form shows.

        Returns
        -------
        mapping of str to object
            The values by label. By default, the scalar fields.
        """
        return {field.name: value for field in fields(self) if np.isscalar(value := getattr(self, field.name))}

    def __repr__(self) -> str:
        return "\n".join([type(self).__name__, *(f"  {name}: {value}" for name, value in self.summary().items())])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{escape(name)}</th><td style="text-align:left">{escape(str(value))}</td></tr>'
            for name, value in self.summary().items()
        )
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"

    def save(self, path: Location | StorageDirectory) -> None:
        """Write this result to a Zarr store, which `distmarkov.load` reads.

        An existing result of the same type is superseded atomically.

        Parameters
        ----------
        path : str or path-like
            A path, or a URL such as ``s3://bucket/msm.zarr``.

        Raises
        ------
        DistmarkovError
            If `path` contains anything other than a result of the same type.
        CommitConflictError
            If another process saves to `path` at the same time and commits first.
        """
        save_result(self, path)

    def to_xarray(self) -> xr.Dataset:
        """Convert this result to an xarray dataset.

        Returns
        -------
        xarray.Dataset
            The array fields as variables with named dimensions, and the scalar fields as attributes.
        """
        import xarray as xr

        variables, attributes = {}, {}
        for field in fields(self):
            value = getattr(self, field.name)
            if "dimensions" in field.metadata and value is not None:
                variables[field.name] = (field.metadata["dimensions"], np.asarray(value))
            elif np.isscalar(value) or isinstance(value, Duration):
                attributes[field.name] = str(value) if isinstance(value, Duration | bool) else value
        # A field named "states" over the dimension "state" is that dimension's labels.
        labels = {dims[0]: variables.pop(name) for name, (dims, _) in list(variables.items()) if dims == (name[:-1],)}
        return xr.Dataset(variables, coords=labels, attrs=attributes)


class HasDiagnostics:
    """Add `warnings` to a result that has a field ``diagnostics``."""

    diagnostics: list[Diagnostic]

    @property
    def warnings(self) -> list[str]:
        """Return the message and remedy of each diagnostic, as text."""
        return [str(diagnostic) for diagnostic in self.diagnostics]


def format_numbers(values: ArrayLike, max_items: int = 5) -> str:
    """Format the first `max_items` of `values` to four significant figures, for a summary."""
    values = np.ravel(values)
    return ", ".join(f"{value:.4g}" for value in values[:max_items]) + (", ..." if len(values) > max_items else "")
