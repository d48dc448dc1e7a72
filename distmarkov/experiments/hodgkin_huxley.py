"""Fig. 3 of Hempel et al.: a potassium channel modelled from its four gates, and as a classical five-state MSM."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from matplotlib.axes import Axes
from pydantic import BaseModel, Field

from distmarkov.arrays import Array
from distmarkov.diagnostics import DistmarkovWarning
from distmarkov.imd.product import Product, fit_imd, product_of
from distmarkov.markov import count_transitions, fit_msm
from distmarkov.report import style
from distmarkov.report.panels import create_panels
from distmarkov.sources.arrays import from_arrays
from distmarkov.systems import channels
from distmarkov.systems.chains import count_steps_to_connect, sample_chains

_STEP_MS = channels.GATE_STEP.value
_CLAMP_STEPS = range(121)
_CLAMP_TIMES = _STEP_MS * np.array(_CLAMP_STEPS)
_TITLES = {"imd": "IMD: four gates", "classical": "Classical MSM: five states"}


class Parameters(BaseModel, extra="forbid"):
    """Configure the Hodgkin-Huxley experiment.

    Attributes
    ----------
    voltage : float
        The depolarisation in mV.
    sampling : list of float
        The simulation lengths in ms.
    n_realizations : int
        The number of independent simulations of each length.
    seed : int
        The random seed.
    """

    voltage: float = Field(default=63.0, ge=0, le=80)
    sampling: list[Annotated[float, Field(ge=1, le=1e6)]] = Field(
        default=[3, 10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000], min_length=1
    )
    n_realizations: int = Field(default=100, ge=2, le=10_000)
    seed: int = Field(default=0, ge=0)


@dataclass(frozen=True)
class _MethodResults:
    """Hold one method's estimates, which are NaN where the counts are not connected.

    Attributes
    ----------
    connection_times : ndarray of shape (n_realizations,)
        The time in ms until the counts are connected.
    timescales : ndarray of shape (n_realizations, n_lengths, 4)
        The implied timescales in ms.
    conductance : ndarray of shape (n_realizations, n_lengths, n_times)
        The conductance in mS/cm^2 after the voltage step.
    """

    connection_times: Array
    timescales: Array
    conductance: Array

    @property
    def connected_fractions(self) -> Array:
        """Return the fraction of realisations that are connected at each simulation length."""
        return np.asarray(np.isfinite(self.timescales[..., 0]).mean(axis=0))


def _compute_conductance(model: Product, open_state: int) -> Array:
    return np.asarray(channels.MAX_CONDUCTANCE * model.transition_probability(0, open_state, _CLAMP_STEPS))


def _estimate_kinetics(method: str, gates: Array) -> tuple[Array, Array]:
    """Return the four timescales of the open-gate count, and the conductance, from connected `gates` (4, n_frames)."""
    if method == "classical":
        model = product_of([fit_msm(count_transitions(from_arrays(gates.sum(axis=0), channels.GATE_STEP), 1))])
        return model.timescales(4), _compute_conductance(model, 4)
    with warnings.catch_warnings(action="ignore", category=DistmarkovWarning):  # short runs are undersampled by design
        imd = fit_imd(from_arrays(gates.T, channels.GATE_STEP), [[0], [1], [2], [3]], 1, n_samples=0)
    return imd.lump_by_count(1).timescales(4), _compute_conductance(imd, 1)


def _simulate_realizations(parameters: Parameters, sampling: Array) -> dict[str, _MethodResults]:
    rng, matrix = np.random.default_rng(parameters.seed), channels.gate_matrix(parameters.voltage)
    n_steps, shape = np.round(sampling / _STEP_MS).astype(int), (parameters.n_realizations, len(sampling))
    method_results = {
        method: _MethodResults(np.empty(shape[0]), *(np.full((*shape, n), np.nan) for n in (4, len(_CLAMP_STEPS))))
        for method in _TITLES
    }
    for realization in range(parameters.n_realizations):
        gates = sample_chains(matrix, n_steps[-1] + 1, 4, rng)
        while np.isinf(classical_steps := count_steps_to_connect(gates.sum(axis=0), 5)):
            gates = np.hstack([gates, sample_chains(matrix, gates.shape[1] + 1, 4, rng, gates[:, -1])[:, 1:]])
        min_steps = {"imd": max(count_steps_to_connect(gate, 2) for gate in gates), "classical": classical_steps}
        for method, results in method_results.items():
            results.connection_times[realization] = min_steps[method] * _STEP_MS
            for length_index in np.flatnonzero(n_steps >= min_steps[method]):
                estimate = _estimate_kinetics(method, gates[:, : n_steps[length_index] + 1])
                results.timescales[realization, length_index], results.conductance[realization, length_index] = estimate
    return method_results


def _compute_quartiles(values: Array) -> Array:
    """Compute the quartiles over the connected realisations, or NaN where there is none."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.asarray(np.nanpercentile(values, [25, 50, 75], axis=0))


def _draw_results(
    column: list[Axes], results: _MethodResults, sampling: Array, exact_conductance: Array, exact_timescales: Array
) -> None:
    conductance_ax, connection_ax, timescale_ax = column
    lower, median, upper = _compute_quartiles(results.conductance)
    for color, i in zip(style.COLORS[:4], range(len(sampling))[::-2], strict=False):
        if results.connected_fractions[i] < 0.5:
            break
        conductance_ax.plot(_CLAMP_TIMES, median[i], color=color, label=f"{sampling[i]:,g} ms sampled")
        conductance_ax.fill_between(_CLAMP_TIMES, lower[i], upper[i], color=color, alpha=0.2, linewidth=0)
    conductance_ax.plot(_CLAMP_TIMES, exact_conductance, "k--", label="Hodgkin-Huxley")
    conductance_ax.set(xlabel="time since the voltage step (ms)", ylabel="conductance (mS/cm²)")
    conductance_ax.set_ylim(0, 1.25 * exact_conductance.max())
    conductance_ax.legend(frameon=False, loc="lower right")

    connection_ax.plot(sampling, 100 * results.connected_fractions, "o-", color=style.get_color(0))
    connection_ax.set(xlabel="sampling (ms)", ylabel="connected models (%)", xscale="log", ylim=(-4, 104))

    lower, median, upper = _compute_quartiles(results.timescales)
    for process, name, color in ((0, "first", style.get_color(0)), (3, "fourth", style.get_color(1))):
        timescale_ax.plot(sampling, median[:, process], "o-", color=color, label=name)
        timescale_ax.fill_between(sampling, lower[:, process], upper[:, process], color=color, alpha=0.2, linewidth=0)
        timescale_ax.axhline(exact_timescales[process], color="k", linestyle="--", linewidth=0.8)
    timescale_ax.set(xscale="log", xlim=connection_ax.get_xlim(), ylim=(0, 2.3 * exact_timescales[0]))
    timescale_ax.set(xlabel="sampling (ms)", ylabel="implied timescale (ms)")
    timescale_ax.legend(frameon=False, ncols=2, loc="upper right")


def _list_medians(values: Array) -> object:
    """Return the medians over the connected realisations as nested lists, with None where there is none."""
    medians = _compute_quartiles(values)[1]
    return np.ma.masked_array(medians, np.isnan(medians)).tolist()


def run(parameters: Parameters, output_directory: Path) -> dict[str, object]:
    """Write the figure, and return the exact values and each method's medians over its connected realisations."""
    sampling = np.unique(parameters.sampling)
    channel = product_of([channels.gate_matrix(parameters.voltage)] * 4, dt=channels.GATE_STEP)
    exact_timescales = channel.lump_by_count(1).timescales(4)
    exact_conductance = channels.compute_hodgkin_huxley_conductance(_CLAMP_TIMES, parameters.voltage)
    all_results = _simulate_realizations(parameters, sampling)

    figure, panels = create_panels(3, 2)
    for column, (method, results) in enumerate(all_results.items()):
        _draw_results(panels[column::2], results, sampling, exact_conductance, exact_timescales)
        panels[column].set_title(_TITLES[method])
    figure.savefig(output_directory / "figure.png", dpi=150)
    classical_time, imd_time = (all_results[method].connection_times.mean() for method in ("classical", "imd"))
    return {
        "time_unit": "ms",
        "exact": {
            "open_probability": channel.stationary_probability(1),
            "timescales": exact_timescales.tolist(),
            "conductance_at_2_4_8": _compute_conductance(channel, 1)[[20, 40, 80]].tolist(),
        },
        "sampling": sampling.tolist(),
        **{
            method: {
                "mean_time_to_connect": float(results.connection_times.mean()),
                "connected_share": results.connected_fractions.tolist(),
                "timescales": _list_medians(results.timescales),
                "largest_conductance_error": _list_medians(np.abs(results.conductance - exact_conductance).max(axis=2)),
            }
            for method, results in all_results.items()
        },
        "gain": float(classical_time / imd_time),
    }
