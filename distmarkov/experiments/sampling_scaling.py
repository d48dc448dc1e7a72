"""Fig. 1 of Hempel et al.: the steps until independent chains are connected singly, in pairs and jointly."""

from itertools import combinations
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from distmarkov.arrays import Array
from distmarkov.report import style
from distmarkov.report.panels import create_panels
from distmarkov.systems.chains import count_steps_to_connect, sample_chains
from distmarkov.systems.channels import three_state_chains

_MODEL_LABELS = {"chains": "each chain (IMD)", "pairs": "each pair (dependency)", "full": "the full system"}


class Parameters(BaseModel, extra="forbid"):
    """Configure the sampling experiment.

    Attributes
    ----------
    n_chains : list of int
        The numbers of independent three-state chains.
    n_realizations : int
        The number of simulations of each system.
    seed : int
        The random seed.
    """

    n_chains: list[Annotated[int, Field(ge=2, le=9)]] = Field(default=[2, 3, 4, 5, 6], min_length=1)
    n_realizations: int = Field(default=300, ge=2, le=100_000)
    seed: int = Field(default=0, ge=0)


def _sample_connection_steps(n_chains: int, rng: np.random.Generator) -> list[float]:
    """Sample the steps until every chain, every pair and the full system are connected."""
    matrix = three_state_chains(1).matrix
    runs: Array = rng.integers(3, size=(n_chains, 1))
    # Extend the trajectories until they connect. Resampling them would bias the result towards short times.
    while np.isinf(full_steps := count_steps_to_connect(3 ** np.arange(n_chains) @ runs, 3**n_chains)):
        extension = sample_chains(matrix, 20 * 3**n_chains, n_chains, rng, runs[:, -1])
        runs = np.hstack([runs, extension[:, 1:]])
    chain_steps = max(count_steps_to_connect(run, 3) for run in runs)
    return [chain_steps, max(count_steps_to_connect(3 * a + b, 9) for a, b in combinations(runs, 2)), full_steps]


def run(parameters: Parameters, output_directory: Path) -> dict[str, object]:
    """Write the figure, and return each model's mean step count with its standard error."""
    rng, sizes = np.random.default_rng(parameters.seed), sorted(set(parameters.n_chains))
    steps = np.array([[_sample_connection_steps(n, rng) for _ in range(parameters.n_realizations)] for n in sizes])
    means, errors = steps.mean(axis=1).T, steps.std(axis=1, ddof=1).T / np.sqrt(parameters.n_realizations)

    figure, (ax,) = create_panels(1, 1)
    colors = style.get_color(0), style.MUTED_COLOR, style.get_color(5)
    for label, mean, error, color in zip(_MODEL_LABELS.values(), means, errors, colors, strict=True):
        ax.plot(sizes, mean, "o-", color=color, label=label)
        ax.fill_between(sizes, mean - 1.96 * error, mean + 1.96 * error, color=color, alpha=0.25, linewidth=0)
    ax.set(xlabel="independent three-state chains", ylabel="mean steps until connected", yscale="log", xticks=sizes)
    ax.legend(frameon=False)
    figure.savefig(output_directory / "figure.png", dpi=150)
    return {
        "n_chains": sizes,
        "mean_steps": dict(zip(_MODEL_LABELS, means.tolist(), strict=True)),
        "standard_errors": dict(zip(_MODEL_LABELS, errors.tolist(), strict=True)),
    }
