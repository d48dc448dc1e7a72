"""Fig. 2 of Gerber et al.: the invariant measure of Lorenz-63 from a latent model with two states."""

import time
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from pydantic import BaseModel, Field

from distmarkov.arrays import Array
from distmarkov.clustering import Grid, fit_grid
from distmarkov.diagnostics import DistmarkovWarning
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.latent import LatentModel, fit_latent, scores
from distmarkov.markov import count_transitions, fit_msm
from distmarkov.report import style
from distmarkov.report.panels import create_panels
from distmarkov.systems.lorenz import TIME_STEP, sample_lorenz

_LABELS = {"latent": "latent, K = 2", "full_chain": "full chain", "histogram": "histogram"}
_STYLES = {"latent": ("o-", style.COLORS[0]), "full_chain": ("s-", style.COLORS[1]), "histogram": ("x:", "black")}


class Parameters(BaseModel, extra="forbid"):
    """Configure the Lorenz-63 experiment.

    Attributes
    ----------
    n_frames : int
        The length of the trajectory of panels A, B and D.
    n_boxes : int
        The number of boxes along each axis in panels A to C.
    lengths : list of int
        The trajectory lengths of panel C, in frames.
    n_realizations : int
        The number of trajectories of each length.
    reference_frames : int
        The length of the trajectory whose histogram is the reference of panel C.
    grids : list of int
        The numbers of boxes along each axis in panel D.
    seed : int
        The random seed.
    """

    n_frames: int = Field(default=1_000_000, ge=10_000, le=10_000_000)
    n_boxes: int = Field(default=100, ge=4, le=400)
    lengths: list[Annotated[int, Field(ge=5_000, le=3_000_000)]] = Field(
        default=[10_000, 30_000, 100_000, 300_000, 1_000_000], min_length=1
    )
    n_realizations: int = Field(default=8, ge=2, le=500)
    reference_frames: int = Field(default=10_000_000, ge=100_000, le=50_000_000)
    grids: list[Annotated[int, Field(ge=4, le=400)]] = Field(default=[12, 25, 50, 100, 200], min_length=1)
    seed: int = Field(default=0, ge=0)


def _fit_two_state_model(states: Ensemble) -> LatentModel:
    return fit_latent(count_transitions(states, 1), 2, n_samples=0)


def _compute_errors(parameters: Parameters, rng: np.random.Generator) -> dict[str, Array]:
    """Compute each estimate's L1 distance from the reference histogram, of shape (n_lengths, n_realizations)."""
    reference_run = sample_lorenz(parameters.reference_frames, rng)
    grid = fit_grid(reference_run, parameters.n_boxes)
    reference = np.bincount(grid.assign(reference_run)[0]) / reference_run.n_frames
    errors = {name: np.empty((len(parameters.lengths), parameters.n_realizations)) for name in _LABELS}
    for row, column in np.ndindex(errors["latent"].shape):
        # The few frames in boxes that the reference run never visited are unassigned.
        model = _fit_two_state_model(grid.assign(sample_lorenz(parameters.lengths[row], rng)))
        expected = reference[model.states]
        measures = model.invariant_measure, model.full_chain_measure, model.histogram
        for name, measure in zip(_LABELS, measures, strict=True):
            errors[name][row, column] = np.abs(measure - expected).sum() + 1 - expected.sum()
    return errors


def _time_fits(ens: Ensemble, grids: list[int]) -> dict[str, list[float]]:
    """Return the state count, and the seconds to fit each model, on each grid."""
    costs: dict[str, list[float]] = {"n_states": [], "latent": [], "full_chain": []}
    for n_boxes in sorted(grids):
        counts = count_transitions(fit_grid(ens, n_boxes).assign(ens), 1)
        timestamps = [time.perf_counter()]
        fit_latent(counts, 2, n_samples=0)
        timestamps.append(time.perf_counter())
        fit_msm(counts, reversible=False)
        timestamps.append(time.perf_counter())
        for name, value in zip(costs, [len(counts.states), *np.diff(timestamps).tolist()], strict=True):
            costs[name].append(value)
    return costs


def _compute_bic(model: LatentModel) -> dict[str, float]:
    """Compute the BIC of the latent model and of the full chain, counting either all pairs or the observed pairs."""
    matrix, n = model.counts.matrix, len(model.states)
    full_log_likelihood = scores.compute_full_log_likelihood(matrix)
    parameter_counts = np.array([3 * n - 2, n * (n - 1), matrix.nnz - n])
    log_likelihoods = np.array([model.log_likelihood, full_log_likelihood, full_log_likelihood])
    bic = scores.compute_information_criteria(log_likelihoods, parameter_counts, matrix.sum(), 1)[1]
    return dict(zip(["latent", "full_chain", "full_chain_seen_pairs"], bic.tolist(), strict=True))


def _draw_attractor(measure_ax: Axes, wings_ax: Axes, grid: Grid, model: LatentModel) -> None:
    (x, _, z), shape = grid.boxes.T, (grid.shape[2], grid.shape[0])
    pixels, extent = z * shape[1] + x, (grid.low[0], grid.high[0], grid.low[2], grid.high[2])

    def sum_over_y(values: Array) -> Array:
        return np.bincount(pixels, values, shape[0] * shape[1]).reshape(shape)

    measure = np.ma.masked_equal(sum_over_y(model.invariant_measure), 0)
    image = measure_ax.imshow(measure, style.COLOR_MAP, LogNorm(), aspect="auto", origin="lower", extent=extent)
    measure_ax.figure.colorbar(image, label="invariant measure, summed over y")
    membership = sum_over_y(model.invariant_measure * model.memberships[:, 1]) / measure
    wings_ax.imshow(membership > 0.5, ListedColormap(style.COLORS[:2]), aspect="auto", origin="lower", extent=extent)
    measure_ax.set(xlabel="x", ylabel="z", title="A  Invariant measure")
    wings_ax.set(xlabel="x", ylabel="z", title="B  The two latent states")


def run(parameters: Parameters, output_directory: Path) -> dict[str, object]:
    """Write the figure, and return the agreement with the wings, the errors, the fit times and the BIC."""
    rng = np.random.default_rng(parameters.seed)
    ens = sample_lorenz(parameters.n_frames, rng)
    grid = fit_grid(ens, parameters.n_boxes)
    states = grid.assign(ens)
    with warnings.catch_warnings(action="ignore", category=DistmarkovWarning):  # runs end in unvisited boxes
        model = _fit_two_state_model(states)
        errors, costs = _compute_errors(parameters, rng), _time_fits(ens, parameters.grids)
    agreement = float(np.mean(model.memberships.argmax(axis=1)[states[0]] == (ens[0][:, 0] > 0)))

    figure, (measure_ax, wings_ax, error_ax, cost_ax) = create_panels(2, 2)
    _draw_attractor(measure_ax, wings_ax, grid, model)
    times = TIME_STEP * np.array(parameters.lengths)
    mean_errors = {name: values.mean(axis=1).tolist() for name, values in errors.items()}
    for name, (line_format, color) in _STYLES.items():
        error_bar = 2 * errors[name].std(axis=1, ddof=1) / parameters.n_realizations**0.5
        error_ax.errorbar(times, mean_errors[name], error_bar, fmt=line_format, color=color, label=_LABELS[name])
        if name in costs:
            cost_ax.plot(costs["n_states"], costs[name], line_format, color=color, label=_LABELS[name])
    error_ax.set(xscale="log", xlabel="length of the run (Lorenz time)", ylabel="L1 error of the measure", ylim=(0, 2))
    cost_ax.set(xscale="log", yscale="log", xlabel="visited boxes, n", ylabel="time to fit (s)")
    for ax, title in ((error_ax, "C  Error, with two standard errors"), (cost_ax, "D  Cost")):
        ax.set_title(title)
        ax.legend(frameon=False)
    figure.savefig(output_directory / "figure.png", dpi=150)
    return {
        "n_states": len(model.states),
        "wing_agreement": max(agreement, 1 - agreement),
        "log_likelihood_per_step": model.log_likelihood / (parameters.n_frames - 1),
        "distance_from_histogram": float(np.abs(model.invariant_measure - model.histogram).sum()),
        "bic": _compute_bic(model),
        "errors": {"lengths": parameters.lengths, **mean_errors},
        "seconds": costs,
    }
