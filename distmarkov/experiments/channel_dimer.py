"""Fig. 4 of Hempel et al.: the dependency in a dimer of channels against their coupling, and its graph."""

from itertools import combinations
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from pydantic import BaseModel, Field

from distmarkov.imd import Dependency, Partition, score_dependency, score_transition_matrix
from distmarkov.report import style
from distmarkov.report.panels import create_panels
from distmarkov.systems.chains import SiteChain
from distmarkov.systems.channels import channel_dimer

# By symmetry, every pair of sites is equivalent to one of these.
_REPRESENTATIVE_PAIRS = {
    "switch, own gate": ("A:switch", "A:gate1"),
    "gates of one channel": ("A:gate1", "A:gate2"),
    "switch, other gate": ("A:switch", "B:gate1"),
    "gates of two channels": ("A:gate1", "B:gate1"),
    "the two switches": ("A:switch", "B:switch"),
}


class Parameters(BaseModel, extra="forbid"):
    """Configure the channel dimer experiment.

    Attributes
    ----------
    couplings : list of float
        The couplings within a channel, from 0 to 1.
    n_frames : int
        The number of frames sampled at each coupling.
    score : {"trace", "frobenius", "vamp1", "vamp2"}
        The dependency score.
    seed : int
        The random seed.
    """

    couplings: list[Annotated[float, Field(ge=0, le=1)]] = Field(
        default=[0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1], min_length=1
    )
    n_frames: int = Field(default=1_000_000, ge=1_000, le=100_000_000)
    score: Literal["trace", "frobenius", "vamp1", "vamp2"] = "trace"
    seed: int = Field(default=0, ge=0)


def _classify_pair(a: object, b: object) -> tuple[bool, int]:
    """Return whether two sites are in one channel, and how many of them are switches."""
    return str(a)[0] == str(b)[0], f"{a}{b}".count("switch")


def _compute_exact_score(system: SiteChain, pair: tuple[str, str], score: str) -> float:
    probabilities = system.pair_probabilities(pair)
    pi = probabilities.sum(axis=1)
    return score_transition_matrix(probabilities / pi[:, None], (2, 2), score, stationary=pi)


def _get_sampled_scores(dep: Dependency, pair: tuple[str, str]) -> list[float]:
    """Return the sampled score of every pair of sites that is equivalent to `pair`."""
    site_pairs = combinations(enumerate(dep.sites), 2)
    return [float(dep.matrix[i, j]) for (i, a), (j, b) in site_pairs if _classify_pair(a, b) == _classify_pair(*pair)]


def _draw_graph(dep: Dependency, partition: Partition, seed: int, ax: Axes) -> None:
    import networkx as nx

    # Without a weak attraction between all sites, the layout collapses each independent group to a point.
    attractions = dep.matrix / dep.matrix.max() + 0.05 * (1 - np.eye(len(dep.sites)))
    layout = nx.spring_layout(nx.from_numpy_array(attractions), seed=seed, iterations=300)
    positions = np.array([layout[index] for index in range(len(dep.sites))])
    edges = np.array(sorted(combinations(range(len(positions)), 2), key=dep.matrix.__getitem__))
    weights = dep.matrix[tuple(edges.T)]
    lines = LineCollection(list(positions[edges]), cmap="Greys", linewidths=0.5 + 2 * weights / weights.max())
    lines.set(array=weights, clim=(-0.15 * weights.max(), weights.max()))
    ax.add_collection(lines)
    ax.figure.colorbar(lines, ax=ax, label=f"dependency ({dep.score})").ax.set_ylim(bottom=0)
    colors = {site: style.get_color(index) for index, sites in enumerate(partition.subsystems) for site in sites}
    for site, position in zip(dep.sites, positions, strict=True):
        marker = "s" if "switch" in str(site) else "o"
        ax.plot(*position, marker, color=colors.get(site, style.MUTED_COLOR), markersize=15)
        ax.annotate(str(site)[0], tuple(position), ha="center", va="center", color="white", weight="bold")
    ax.margins(0.1)
    ax.set_axis_off()


def run(parameters: Parameters, output_directory: Path) -> dict[str, object]:
    """Write the figure, and return the exact scores, the sampled scores and the partition at each coupling."""
    rng, couplings = np.random.default_rng(parameters.seed), sorted(set(parameters.couplings))
    exact: dict[str, list[float]] = {name: [] for name in _REPRESENTATIVE_PAIRS}
    sampled: dict[str, list[list[float]]] = {name: [] for name in _REPRESENTATIVE_PAIRS}
    subsystems = []
    for coupling in couplings:
        system = channel_dimer(coupling)
        dep = score_dependency(system.sample(parameters.n_frames, rng), 1, parameters.score)
        partition = dep.partition(seed=parameters.seed)
        subsystems.append(partition.subsystems)
        for name, pair in _REPRESENTATIVE_PAIRS.items():
            exact[name].append(_compute_exact_score(system, pair, parameters.score))
            sampled[name].append(_get_sampled_scores(dep, pair))

    figure, (score_ax, graph_ax) = create_panels(1, 2)
    for index, name in enumerate(_REPRESENTATIVE_PAIRS):
        color = style.get_color(2 + index) if index < 2 else style.MUTED_COLOR
        score_ax.plot(couplings, exact[name], color=color, label=[name, name, "between channels", None, None][index])
        score_ax.plot(couplings, sampled[name], ".", color=color)
    score_ax.set(xlabel="coupling within a channel, λ", ylabel=f"dependency ({parameters.score})")
    score_ax.set_title("Exact (lines) and sampled (dots)")
    score_ax.legend(frameon=False, loc="center right")
    _draw_graph(dep, partition, parameters.seed, graph_ax)
    graph_ax.set_title(f"λ = {couplings[-1]:g}: colours are subsystems;\nsquares are switches", fontsize="medium")
    figure.savefig(output_directory / "figure.png", dpi=150)
    errors = [np.abs(np.array(sampled[name]).T - exact[name]).max() for name in _REPRESENTATIVE_PAIRS]
    return {
        "couplings": couplings,
        "exact": exact,
        "sampled_mean": {name: np.mean(values, axis=1).tolist() for name, values in sampled.items()},
        "largest_error": float(max(errors)),
        "subsystems": subsystems,
    }
