"""The method of Figs. 3 and 4 of Gerber et al., on a run of the rank-5 chain that ends in a trap."""

import warnings
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from pydantic import BaseModel, Field

from distmarkov.arrays import Array
from distmarkov.diagnostics import DistmarkovWarning
from distmarkov.ensemble.time import convert_to_timescales
from distmarkov.latent import LatentModel, fit_latent
from distmarkov.markov import count_transitions
from distmarkov.report import latent_figures, style
from distmarkov.report.panels import create_panels
from distmarkov.systems.low_rank import rank_five_chain

_MAX_POINTS = 4_000
_N_SQUARINGS = 60


class Parameters(BaseModel, extra="forbid"):
    """Configure the terminal trap experiment.

    Attributes
    ----------
    n_states : int
        The number of states outside the trap.
    n_frames : int
        The length of the trajectory.
    trapped_share : float
        The fraction of the frames that are in the trap.
    method : {"dbmr", "plsa"}
        The estimator of the latent model.
    seed : int
        The random seed.
    """

    n_states: int = Field(default=200, ge=10, le=2_000)
    n_frames: int = Field(default=100_000, ge=2_000, le=100_000_000)
    trapped_share: float = Field(default=0.05, ge=0.01, le=0.4)
    method: Literal["dbmr", "plsa"] = "dbmr"
    seed: int = Field(default=0, ge=0)


def _compute_literal_measure(model: LatentModel) -> Array:
    """Compute the paper's Eq. 6 unmodified: the limiting distribution of the fitted chain, including its traps."""
    matrix_power = model.emissions @ model.memberships
    for _ in range(_N_SQUARINGS):
        matrix_power = matrix_power @ matrix_power
        matrix_power /= matrix_power.sum(axis=1, keepdims=True)
    return np.asarray(model.histogram @ model.memberships @ matrix_power @ model.emissions)


def _draw_trajectory(ax: Axes, model: LatentModel, trajectory: Array, values: Array, label: str) -> None:
    frames = np.arange(0, len(trajectory), -(-len(trajectory) // _MAX_POINTS))
    state_indices = np.searchsorted(model.states, trajectory[frames])
    ax.plot(frames, values[state_indices], ".", markersize=2, color=style.get_color(0))
    entry_frame = frames[np.argmax(model.trap_indices[state_indices] >= 0)]
    ax.axvspan(entry_frame, len(trajectory), color=style.get_color(5), alpha=0.15, linewidth=0)
    ax.set(xlabel="time (frames); the trap is shaded", ylabel=label, xlim=(0, len(trajectory)))


def run(parameters: Parameters, output_directory: Path) -> dict[str, object]:
    """Write the figure, and return the chosen K, each estimate's trap weight and error, and the timescales."""
    chain = rank_five_chain(parameters.n_states)
    ens = chain.sample_into_trap(parameters.n_frames, parameters.trapped_share, parameters.seed)
    with warnings.catch_warnings(action="ignore", category=DistmarkovWarning):  # the trap is intended
        model = fit_latent(
            count_transitions(ens, 1), method=parameters.method, seed=parameters.seed, self_transitions=False
        )
    is_trap = model.states >= parameters.n_states

    figure, panels = create_panels(3, 2)
    latent_figures.plot_latent_choice(model, ax=panels[0]).set_title("Choice of K")
    latent_figures.plot_measure_by_k(model, ax=panels[1]).set_title("The measure as K grows")
    latent_figures.plot_measure(model, ax=panels[2]).set_title("The measure and the histogram")
    latent_figures.plot_latent_timescales(model, ax=panels[3], k=5).set_title("Timescales")
    _draw_trajectory(panels[4], model, ens[0], model.invariant_measure, "invariant measure of the state")
    panels[4].set_title("The measure along the run")
    for eigenfunction in model.eigenfunctions(1).T.real:
        _draw_trajectory(panels[5], model, ens[0], eigenfunction, "slowest eigenfunction")
    panels[5].set_title("The slowest process along the run")
    figure.savefig(output_directory / "figure.png", dpi=150)

    expected = chain.stationary_distribution[model.states[~is_trap]]
    literal_measure = _compute_literal_measure(model)
    estimates = {"latent": model.invariant_measure, "histogram": model.histogram, "literal": literal_measure}
    return {
        "n_latent": model.n_latent,
        "traps": [states.tolist() for states in model.traps],
        "trap_weight": {name: float(measure[is_trap].sum()) for name, measure in estimates.items()},
        "l1_error": {
            name: float(np.abs(measure[~is_trap] - expected).sum() + measure[is_trap].sum() + 1 - expected.sum())
            for name, measure in estimates.items()
        },
        "timescales": {
            "latent": model.timescales()[:4].tolist(),
            "full_chain": model.full_chain.timescales()[:4].tolist(),
            "exact": np.sort(convert_to_timescales(np.linalg.eigvals(chain.basin_transition_matrix), 1))[
                -2::-1
            ].tolist(),
        },
        "warnings": model.warnings,
    }
