"""Figures of the dependency between sites, and of their partition."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.colors import PowerNorm
from matplotlib.patches import Rectangle

from distmarkov.arrays import Array, compute_offsets
from distmarkov.ensemble.ensemble import Site
from distmarkov.errors import DistmarkovError
from distmarkov.features.sites import separable_sites
from distmarkov.imd import Dependency, Partition
from distmarkov.imd.dependency.partition import MIN_STABILITY
from distmarkov.report.style import COLOR_MAP, MUTED_COLOR, escape_mathtext, get_color, prepare_axes

_MAX_PIXELS = 400
_MAX_TICK_LABELS = 20
_MAX_OUTLINES = 100
_MAX_NODES = 150
_MAX_EDGES_PER_NODE = 6
_MIN_DEPENDENCY = 1e-6
_MIN_COLOR_LIMIT = 0.025  # so that a matrix of pure noise stays dark


def _find_site_indices(dep: Dependency, partition: Partition, sites: Sequence[Site]) -> Array:
    """Return the index of each of `sites` in `dep`, after checking that `partition` has the same sites."""
    if set(separable_sites(dep.sites)) != {*partition.slow_sites, *partition.fast_sites}:
        raise DistmarkovError("partition and dep have different sites. Pass the result of dep.partition().")
    site_indices = {site: index for index, site in enumerate(dep.sites)}
    return np.array([site_indices[site] for site in sites], np.int64)


def _set_site_ticks(axis: Axis, sites: Sequence[Site], rotation: int = 0) -> None:
    ticks = range(0, len(sites), -(-len(sites) // _MAX_TICK_LABELS))
    axis.set_ticks(ticks, [escape_mathtext(str(sites[tick])[:20]) for tick in ticks], fontsize=7, rotation=rotation)


def _draw_placeholder(ax: Axes, text: str) -> Axes:
    ax.text(0.5, 0.5, text, ha="center", va="center", color=MUTED_COLOR, transform=ax.transAxes)
    ax.set_axis_off()
    return ax


def plot_dependency_matrix(dep: Dependency, partition: Partition | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the dependency of every pair of sites as a heat map.

    With more than 400 sites, each pixel shows the maximum over the pairs that it covers.

    Parameters
    ----------
    dep : Dependency
        The scores from `score_dependency`.
    partition : Partition, optional
        If given, the sites are ordered by subsystem, followed by the fast sites, and the subsystems are outlined.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    DistmarkovError
        If `partition` and `dep` have different sites.
    """
    ax, sites, order = prepare_axes(ax), dep.sites, np.arange(len(dep.sites))
    if partition is not None:
        sites = [site for subsystem in (*partition.subsystems, partition.fast_sites) for site in subsystem]
        order = _find_site_indices(dep, partition, sites)
    return _draw_matrix(ax, dep.matrix, order, sites, partition, f"dependency ({dep.score})", _MIN_COLOR_LIMIT)


def _draw_matrix(
    ax: Axes, values: Array, order: Array, sites: Sequence[Site], partition: Partition | None, label: str, vmax: float
) -> Axes:
    """Draw `values` with rows and columns in `order`, on a colour scale that reaches at least `vmax`."""
    n_sites = len(sites)
    stride = -(-n_sites // _MAX_PIXELS)
    starts = np.arange(0, n_sites, stride)
    pixels = np.array([np.maximum.reduceat(values[order[i : i + stride]].max(axis=0)[order], starts) for i in starts])
    end = len(starts) * stride - 0.5
    norm = PowerNorm(0.5, 0, max(pixels.max(), vmax))
    image = ax.imshow(pixels, COLOR_MAP, norm, interpolation="none", extent=(-0.5, end, end, -0.5), label=label)
    ax.figure.colorbar(image, ax=ax, label=label)
    xlabel = "site"
    if partition is not None:
        sizes = np.array(list(map(len, partition.subsystems)), np.int64)
        corners, line_width = compute_offsets(sizes) - 0.5, min(1.0, 100 / n_sites)
        for index in np.argsort(-sizes, kind="stable")[:_MAX_OUTLINES]:
            corner, size = corners[index], sizes[index]
            ax.add_patch(Rectangle((corner, corner), size, size, fill=False, color="white", lw=line_width))
        xlabel = "site, by subsystem" + (", then fast" if n_sites > len(partition.slow_sites) else "")
    _set_site_ticks(ax.xaxis, sites, rotation=90)
    _set_site_ticks(ax.yaxis, sites)
    ax.set(xlabel=xlabel, ylabel="site", xlim=(-0.5, n_sites - 0.5), ylim=(n_sites - 0.5, -0.5))
    return ax


def plot_coupling(partition: Partition, *, ax: Axes | None = None) -> Axes:
    """Plot the couplings between slow sites, from 0 to 1, ordered by subsystem.

    Parameters
    ----------
    partition : Partition
        The partition that was computed from these couplings.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax = prepare_axes(ax)
    if not partition.slow_sites:
        return _draw_placeholder(ax, "no slow sites")
    order = np.argsort(partition.subsystem_indices, kind="stable")
    sites = [partition.slow_sites[index] for index in order]
    return _draw_matrix(ax, partition.coupling, order, sites, partition, "coupling (fraction of slow motion)", 1.0)


def _compute_node_positions(weights: Array, node_subsystems: Array) -> Array:
    """Compute a spring layout of each subsystem in a separate grid cell, of shape (n_nodes, 2)."""
    import networkx

    positions = np.zeros((len(node_subsystems), 2))
    subsystems, sizes = np.unique(node_subsystems, return_counts=True)
    n_columns = int(np.ceil(np.sqrt(1.4 * len(subsystems))))
    for cell, (subsystem, size) in enumerate(zip(subsystems, sizes, strict=True)):
        nodes = np.flatnonzero(node_subsystems == subsystem)
        layout = networkx.spring_layout(networkx.from_numpy_array(weights[np.ix_(nodes, nodes)]), seed=0)
        radius = 0.38 * np.sqrt(size / sizes.max())
        positions[nodes] = radius * np.array(list(layout.values())) + [cell % n_columns, -(cell // n_columns)]
    return positions


def plot_dependency_graph(dep: Dependency, partition: Partition, *, ax: Axes | None = None) -> Axes:
    """Plot the slow sites as a graph, coloured by subsystem, with each site's strongest significant couplings.

    With more than 150 slow sites, those of the largest subsystems are plotted, the slowest of each first.

    Parameters
    ----------
    dep : Dependency
        The scores from `score_dependency`.
    partition : Partition
        The result of ``dep.partition()``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    DistmarkovError
        If `partition` and `dep` have different sites.
    """
    ax, groups = prepare_axes(ax), partition.subsystem_indices
    scores = dep.site_scores[_find_site_indices(dep, partition, partition.slow_sites)]
    if not len(groups):
        return _draw_placeholder(ax, "No site has a slow process")
    nodes = np.sort(np.lexsort((-scores, groups, -np.bincount(groups)[groups]))[:_MAX_NODES])
    weights = partition.coupling[np.ix_(nodes, nodes)] * partition.significant[np.ix_(nodes, nodes)]
    positions = _compute_node_positions(weights, groups[nodes])
    is_strong = np.argsort(np.argsort(-weights, axis=1, kind="stable"), axis=1) < _MAX_EDGES_PER_NODE
    edges = np.argwhere(np.triu((is_strong | is_strong.T) & (weights > 0)))
    strengths = weights[tuple(edges.T)]
    for is_large, line_style, name in ((True, "solid", "large"), (False, "dotted", "significant but small")):
        mask = (strengths >= partition.threshold) == is_large
        if mask.any():
            segments, widths = list(positions[edges[mask]]), 0.5 + strengths[mask]
            ax.add_collection(LineCollection(segments, colors=MUTED_COLOR, lw=widths, ls=line_style, label=name))
    colors = [get_color(group) for group in groups[nodes]]
    ax.scatter(positions[:, 0], positions[:, 1], s=min(90, 2400 / len(nodes)), c=colors, zorder=3, label="_sites")
    if len(nodes) <= 2 * _MAX_TICK_LABELS:
        for node, position in zip(nodes, positions, strict=True):
            name = escape_mathtext(str(partition.slow_sites[node])[:20])
            ax.annotate(name, position, (0, 6), textcoords="offset points", ha="center", fontsize=7, zorder=4)
    if len(strengths):
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False, fontsize=8)
    if len(nodes) < len(groups):
        ax.set_title(f"{len(nodes)} of {len(groups):,} slow sites", fontsize=9)
    ax.margins(0.1)
    ax.set_axis_off()
    return ax


def plot_within_between(dep: Dependency, partition: Partition, *, ax: Axes | None = None) -> Axes:
    """Plot histograms of the normalised dependency of slow sites within and between subsystems.

    Values below 1e-6 are counted in the first bin.

    Parameters
    ----------
    dep : Dependency
        The scores from `score_dependency`.
    partition : Partition
        The result of ``dep.partition()``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    DistmarkovError
        If `partition` and `dep` have different sites.

    References
    ----------
    Hempel et al., "Independent Markov decomposition: Toward modeling kinetics of biomolecular complexes",
    PNAS 118, e2105230118 (2021), Fig. 5.
    """
    ax = prepare_axes(ax)
    slow_indices, groups = _find_site_indices(dep, partition, partition.slow_sites), partition.subsystem_indices
    if len(slow_indices) < 2:
        return _draw_placeholder(ax, "Fewer than two sites have a slow process")
    values = np.log10(np.maximum(dep.normalize_submatrix(slow_indices), _MIN_DEPENDENCY))
    is_pair, is_within = ~np.tri(len(slow_indices), dtype=bool), groups[:, None] == groups
    low, high = np.floor(values[is_pair].min()), max(0, np.floor(values.max()) + 1)
    for index, (name, mask) in enumerate({"within": is_pair & is_within, "between": is_pair & ~is_within}.items()):
        counts, edges = np.histogram(values[mask], int(5 * (high - low)) or 1, (low, high))
        label = f"{name} subsystems ({counts.sum():,} pairs)"
        fractions = counts / max(1, int(counts.sum()))
        ax.stairs(fractions, 10.0**edges, fill=True, alpha=0.6, color=get_color(index), label=label)
    ax.set(xscale="log", xlabel=f"normalised dependency ({dep.score})", ylabel="fraction of pairs")
    ax.margins(y=0.25)
    ax.legend(frameon=False, fontsize=8, loc="upper left")
    return ax


def plot_site_stability(partition: Partition, *, ax: Axes | None = None) -> Axes:
    """Plot how consistently each slow site stays in its subsystem when the data is resampled.

    Parameters
    ----------
    partition : Partition
        The partition, with the stability of each slow site.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax, n_sites = prepare_axes(ax), len(partition.slow_sites)
    if not n_sites:
        return _draw_placeholder(ax, "No site has a slow process")
    order = np.argsort(partition.subsystem_indices, kind="stable")
    colors = np.array([get_color(group) for group in partition.subsystem_indices[order]])
    for testable, marker, name in ((True, "o", "_testable"), (False, "x", "too few transitions to test")):
        if len(x := np.flatnonzero(partition.testable[order] == testable)):
            y, size = partition.stability[order][x], np.clip(2000 / n_sites, 3, 30)
            ax.scatter(x, y, size, colors[x], marker=marker, label=name, rasterized=n_sites > _MAX_NODES)
    ax.axhline(MIN_STABILITY, color=MUTED_COLOR, lw=0.8, ls="dashed", label="unstable below")
    _set_site_ticks(ax.xaxis, [partition.slow_sites[index] for index in order], rotation=90)
    ax.set(xlabel="site, by subsystem", ylabel="stability (overlap in resamples)", ylim=(0, 1.05))
    ax.legend(frameon=False, fontsize=8, loc="lower left")
    return ax
