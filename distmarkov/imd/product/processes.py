"""The slowest processes of a product."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.time import convert_to_timescales, format_time, get_frame_duration, get_time_unit
from distmarkov.errors import TooLargeError, format_items, require_count
from distmarkov.imd.product.kronecker import find_largest_products
from distmarkov.markov.msm import MSM
from distmarkov.results.base import Result, declare_dimensions

MAX_PROCESSES = 100_000


@dataclass(frozen=True, eq=False, repr=False)
class Processes(Result):
    """Hold global relaxation processes, slowest first. Each combines one process from each of several subsystems.

    Attributes
    ----------
    timescales : ndarray of shape (k,)
        The inverse of the sum of the rates of the combined processes, in `unit`.
    eigenvalues : ndarray of shape (k,)
        The product of their eigenvalues.
    subsystems : list of list of int
        For each global process, the indices of the subsystems that contribute to it.
    ranks : list of list of int
        The index of the process that each of those subsystems contributes; 0 is its slowest.
    lower, upper : ndarray of shape (k,)
        The 95% interval of each timescale, from resampled folds; NaN where there is none.
    unit : str
        The unit of the timescales.
    """

    timescales: Array = field(metadata=declare_dimensions("process"))
    eigenvalues: Array = field(metadata=declare_dimensions("process"))
    subsystems: list[list[int]]
    ranks: list[list[int]]
    lower: Array = field(metadata=declare_dimensions("process"))
    upper: Array = field(metadata=declare_dimensions("process"))
    unit: str

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The timescale and the subsystems of each of the 10 slowest processes.
        """
        names = [f"subsystem{'s' * (len(group) > 1)} {format_items(group)}" for group in self.subsystems[:10]]
        times = [format_time(time, self.unit) for time in self.timescales[:10]]
        return {f"process {index}": f"{time}, of {names[index]}" for index, time in enumerate(times)}


def find_slowest_processes(models: Sequence[MSM], k: int, unit: str | None) -> Processes:
    """Find up to `k` processes of the product of `models`, which share a lag, without intervals."""
    lag_time = models[0].lag * get_frame_duration(models[0].dt, unit)
    k = min(require_count("k", k), prod(len(model.states) for model in models) - 1)
    if k > MAX_PROCESSES:
        raise TooLargeError(f"k selects {k:,} processes, and the limit is {MAX_PROCESSES:,}. Reduce k.")
    spectra_by_model = {model: model.eigenvalues(k + 1)[1:] for model in set(models)}
    spectra = [spectra_by_model[model] for model in models]
    products = find_largest_products([np.minimum(np.abs(spectrum), 1) for spectrum in spectra], k)
    values = np.real_if_close(np.array([prod(spectra[i][j] for i, j in factors) for factors in products]), tol=1e-300)
    # Summing rates preserves the digits that the logarithm of a product near 1 would lose.
    with np.errstate(divide="ignore"):
        rates = [1 / convert_to_timescales(spectrum, lag_time) for spectrum in spectra]
        timescales = 1 / np.array([sum(rates[i][j] for i, j in factors) for factors in products], np.float64)
    subsystems, ranks = ([[factor[axis] for factor in factors] for factors in products] for axis in (0, 1))
    bounds = np.full(len(products), np.nan)
    return Processes(timescales, values, subsystems, ranks, bounds, bounds, unit or get_time_unit(models[0].dt))
