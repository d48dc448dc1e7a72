"""The weak-coupling model of Hempel et al.: dependency scores and product timescales against the coupling."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from distmarkov.imd import fit_imd, product_of, score_dependency, score_transition_matrix, validate_imd
from distmarkov.report import style
from distmarkov.report.panels import create_panels
from distmarkov.systems.channels import weak_coupling

_SCORES = ("trace", "frobenius")


class Parameters(BaseModel, extra="forbid"):
    """Configure the weak-coupling experiment.

    Attributes
    ----------
    couplings : list of float
        The coupling strengths, from 0 to 0.09.
    n_frames : int
        The number of frames sampled at each coupling.
    seed : int
        The random seed.
    """

    couplings: list[Annotated[float, Field(ge=0, le=0.09)]] = Field(
        default=[0, 0.005, 0.01, 0.02, 0.03, 0.04, 0.05], min_length=1
    )
    n_frames: int = Field(default=200_000, ge=1_000, le=100_000_000)
    seed: int = Field(default=0, ge=0)


def _evaluate_coupling(coupling: float, n_frames: int, rng: np.random.Generator) -> dict[str, Any]:
    system = weak_coupling(coupling)
    states = system.sample(n_frames, rng)
    imd = fit_imd(states, [["A"], ["B"]], 1, n_samples=0)
    comparison = validate_imd(imd, states, [1], n_samples=0).comparisons[0]
    return {
        **{f"exact_{score}": score_transition_matrix(system.matrix, (2, 2), score) for score in _SCORES},
        **{f"sampled_{score}": float(score_dependency(states, 1, score).matrix[0, 1]) for score in _SCORES},
        "sampled_feature_score": float(score_dependency(states.map(np.asarray, states.columns, float), 1).matrix[0, 1]),
        "exact_timescales": product_of([system.matrix]).timescales(3).tolist(),
        "product_timescales": imd.timescales(3).tolist(),
        "held_out_gain": comparison.gain,
        "joint_is_better": comparison.joint_is_better,
    }


def run(parameters: Parameters, output_directory: Path) -> dict[str, object]:
    """Write the figure, and return each quantity at each coupling. Times are in steps."""
    rng, couplings = np.random.default_rng(parameters.seed), sorted(set(parameters.couplings))
    rows = [_evaluate_coupling(coupling, parameters.n_frames, rng) for coupling in couplings]
    results = {name: [row[name] for row in rows] for name in rows[0]}

    figure, (score_ax, timescale_ax) = create_panels(1, 2)
    for score, color in zip(_SCORES, style.COLORS, strict=False):
        score_ax.plot(couplings, results[f"exact_{score}"], color=color, label=f"{score} score of the states")
        score_ax.plot(couplings, results[f"sampled_{score}"], "o", color=color)
    feature_scores = results["sampled_feature_score"]
    score_ax.plot(couplings, feature_scores, "s", color=style.MUTED_COLOR, label="VAMP-2 score of the features")
    score_ax.set(xlabel="coupling", ylabel="dependency", title="Scores: exact (lines) and sampled (dots)")
    score_ax.legend(frameon=False)
    timescale_ax.plot(couplings, results["exact_timescales"], "k-")[0].set_label("exact coupled system")
    product_lines = timescale_ax.plot(couplings, results["product_timescales"], "o", color=style.get_color(0))
    product_lines[0].set_label("fitted product")
    timescale_ax.set(xlabel="coupling", ylabel="timescale (steps)", ylim=(0, None), title="Timescales")
    timescale_ax.legend(frameon=False, loc="lower left")
    figure.savefig(output_directory / "figure.png", dpi=150)
    return {"couplings": couplings, **results}
