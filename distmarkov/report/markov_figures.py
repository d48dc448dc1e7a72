"""Figures of a Markov model: its timescales, its Chapman-Kolmogorov test, its populations and its flux."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from distmarkov.arrays import Array
from distmarkov.ensemble.time import Lag, get_frame_duration, to_frames
from distmarkov.errors import DistmarkovError, format_count, require_count
from distmarkov.markov import Bootstrap, ChapmanKolmogorov, Flux, ImpliedTimescales, MetastableSets
from distmarkov.report.style import MUTED_COLOR, escape_mathtext, get_color, prepare_axes
from distmarkov.study.kinetics import Kinetics

_MAX_BARS = 20
_MAX_NODES = 12
_MAX_ARROWS = 16
_MIN_FLUX_FRACTION = 0.01


def plot_timescales(its: ImpliedTimescales, lag: Lag | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot implied timescales against the lag, with 95% bands.

    Processes in the grey region are faster than the lag, so they are not resolved.

    Parameters
    ----------
    its : ImpliedTimescales
        The result of `implied_timescales`.
    lag : int or str, optional
        A lag to mark with a vertical line, in frames or as a time such as "5 ns".
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax, lags = prepare_axes(ax), its.lag_times
    timescales = np.where(np.isfinite(its.timescales) & (its.timescales > 0), its.timescales, np.nan)
    y_min, y_max = np.nanmin(timescales, initial=lags[0]), np.nanmax(timescales, initial=lags[-1])
    y_min, y_max = max(y_min, lags[0] / 10) / 1.5, y_max * 2.5
    for index, curve in enumerate(timescales.T):
        band = np.clip([its.lower[:, index], its.upper[:, index]], y_min, y_max)
        ax.fill_between(lags, band[0], band[1], color=get_color(index), alpha=0.16, linewidth=0)
        ax.plot(lags, curve, "o-", color=get_color(index), markersize=3, label=str(index + 1))
    x_limits = np.array([lags[0] / 1.2, lags[-1] * 1.2])
    ax.fill_between(x_limits, y_min, x_limits, color=MUTED_COLOR, alpha=0.3, linewidth=0, zorder=0)
    if lag is not None:
        lag_time = to_frames(lag, its.dt) * get_frame_duration(its.dt, its.time_unit)
        ax.axvline(lag_time, color="black", linestyle="--", linewidth=1, label="_chosen lag")
        ax.annotate(" chosen lag", (lag_time, 1), xycoords=ax.get_xaxis_transform(), va="top", fontsize="small")
        x_limits = np.array([min(x_limits[0], lag_time / 1.2), max(x_limits[1], lag_time * 1.2)])
    ax.set(xscale="log", yscale="log", xlim=x_limits, ylim=(y_min, y_max))
    ax.set(xlabel=f"lag ({its.time_unit})", ylabel=f"implied timescale ({its.time_unit})")
    if timescales.size:
        ax.legend(title="process", loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return ax


def plot_ck(ck: ChapmanKolmogorov, source: int | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot a Chapman-Kolmogorov test: predicted (lines) and estimated (points) probabilities, with 95% intervals.

    Parameters
    ----------
    ck : ChapmanKolmogorov
        The result of `chapman_kolmogorov`.
    source : int, optional
        The index of a starting set, from which the probability of being in each set is plotted. By default, each
        set's probability of being in itself is plotted.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    DistmarkovError
        If `source` is not the index of a set.
    """
    n_sets = len(ck.sets)
    if source is not None and require_count("source", source, 0) >= n_sets:
        raise DistmarkovError(f"source={source} must be the index of a set, from 0 to {n_sets - 1}.")
    ax, times = prepare_axes(ax), ck.lag_times
    for target in range(n_sets):
        entry, color = (slice(None), target if source is None else source, target), get_color(target)
        # A set that is absent from a resample has bounds of 0 and 1, which would cover the other curves.
        band, bars = (
            [np.where(upper[entry] - lower[entry] < 0.99, bound[entry], np.nan) for bound in (lower, upper)]
            for lower, upper in ((ck.predicted_lower, ck.predicted_upper), (ck.estimated_lower, ck.estimated_upper))
        )
        suffix = " (no band)" if np.isnan(band).all() else ""
        ax.fill_between(times, band[0], band[1], color=color, alpha=0.16, linewidth=0)
        ax.plot(times, ck.predicted[entry], ":" if suffix else "-", color=color, label=f"set {target}{suffix}")
        ax.vlines(times, bars[0], bars[1], color=color, linewidth=1)
        ax.plot(times, ck.estimated[entry], "o", color=color, ms=4, markerfacecolor="white", label=f"_set {target}")
    ax.plot([], [], color=MUTED_COLOR, label="predicted")
    ax.plot([], [], "o", color=MUTED_COLOR, markersize=4, markerfacecolor="white", label="estimated")
    ylabel = "probability of being in the starting set" if source is None else f"probability, starting in set {source}"
    ax.set(xlabel=f"time ({ck.time_unit})", ylabel=ylabel, ylim=(-0.03, 1.03))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small", ncols=1 + n_sets // 14)
    return ax


def plot_populations(result: Bootstrap | MetastableSets | Kinetics, *, ax: Axes | None = None) -> Axes:
    """Plot equilibrium populations, with the free energy in kT on the right axis.

    At most the 20 largest populations are plotted.

    Parameters
    ----------
    result : Bootstrap or MetastableSets or Kinetics
        The sets. A bootstrap adds 95% intervals; if it has no sets, its states are plotted.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax, kind = prepare_axes(ax), "set" if result.sets else "state"
    if isinstance(result, MetastableSets):
        values = lower = upper = result.populations
    else:
        interval = result.set_populations if isinstance(result, Bootstrap) and result.sets else result.populations
        values, lower, upper = interval.estimate, interval.lower, interval.upper
    labels = result.states if isinstance(result, Bootstrap) and kind == "state" else np.arange(len(values))
    indices = np.sort(np.argsort(-values, kind="stable")[:_MAX_BARS])
    positions, max_population = np.arange(len(indices)), values.max()
    y_min = values[indices][values[indices] > 0].min(initial=1) / 5
    colors = [get_color(int(index) if kind == "set" else 0) for index in indices]
    ax.bar(positions, values[indices], color=colors, label="population")
    ax.vlines(positions, np.maximum(lower[indices], y_min), upper[indices], color="black", linewidth=1.2)
    ax.set_xticks(positions, [str(label) for label in labels[indices]], rotation=90 * (len(indices) > 12))
    xlabel = kind if len(indices) == len(values) else f"{kind} (the {len(indices)} most populated of {len(values):,})"
    ax.set(xlabel=xlabel, ylabel="equilibrium population", yscale="log", ylim=(y_min, min(1.2, 4 * max_population)))
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max_population < 30 * y_min else (1,)))
    ax.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    energy_ax = ax.twinx()
    energy_ax.spines["top"].set_visible(False)
    energy_ax.set(ylim=np.log(max_population / np.array(ax.get_ylim())), ylabel="free energy (kT)")
    return ax


def _compute_ring_positions(committor: Array) -> Array:
    """Compute node positions (n_nodes, 2) by committor, from left to right on a ring, so no arrow crosses a node."""
    ranks = np.argsort(np.argsort(committor, kind="stable"))
    max_rank, is_upper = max(len(ranks) - 1, 1), ranks % 2 == 1
    n_on_side = np.where(is_upper, max_rank // 2, (max_rank - 1) // 2)
    arc_fractions = np.where(ranks == max_rank, 1, (ranks + 1) // 2 / (n_on_side + 1))
    angles = np.pi * (1 - arc_fractions) * np.where(is_upper, 1, -1)
    return np.column_stack([np.cos(angles), np.sin(angles)])


def _draw_flux_arrows(ax: Axes, fractions: Array, x: Array, y: Array, radii: Array) -> None:
    """Draw an arrow and a percentage for the largest `fractions` of the total flux. `radii` are in points."""
    occupied = x + 1j * y
    for entry in np.argsort(-fractions, axis=None)[:_MAX_ARROWS]:
        i, j = np.unravel_index(entry, fractions.shape)
        if (fraction := fractions[i, j]) < _MIN_FLUX_FRACTION:
            break
        arrow = {"arrowstyle": "-|>", "color": MUTED_COLOR, "linewidth": 0.6 + 4 * fraction, "mutation_scale": 12}
        ax.annotate("", (x[j], y[j]), (x[i], y[i]), arrowprops={**arrow, "shrinkA": radii[i], "shrinkB": radii[j] + 2})
        # Prefer the midpoint of the arrow, unless a node or an earlier percentage is within 0.3 of it.
        candidates = occupied[i] + np.array([0.5, 0.4, 0.6, 0.3, 0.7]) * (occupied[j] - occupied[i])
        point = candidates[np.argmax(np.minimum(np.abs(candidates[:, None] - occupied).min(axis=1), 0.3))]
        occupied = np.append(occupied, point)
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        ax.text(point.real, point.imag, f"{fraction:.0%}", ha="center", va="center", size="x-small", bbox=box, zorder=4)


def _label_node(ax: Axes, name: str, role: str, x: float, y: float, radius: float) -> None:
    """Write `role` outside the ring, and `name` with it unless the name fits inside the node."""
    dx, dy = (int(np.sign(x)), 0) if abs(y) < 0.01 else (0, int(np.sign(y)))
    if len(name) < 4:
        ax.text(x, y, name, ha="center", va="center", fontsize="small", zorder=6)
    text, offset = role if len(name) < 4 else f"{name}\n{role}", (dx * (radius + 2), dy * (radius + 2))
    horizontal, vertical = ("center", "left", "right")[dx], ("center", "bottom", "top")[dy]
    ax.annotate(text, (x, y), offset, textcoords="offset points", ha=horizontal, va=vertical, fontsize="x-small")


def plot_flux_network(flux: Flux, *, names: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Plot the net flux as arrows, labelled with their fraction of the total, between nodes ordered by committor.

    Node size increases with population. A flux between more than 12 states or sets is lumped by committor, and
    each node is then labelled with its number of states.

    Parameters
    ----------
    flux : Flux
        The reactive flux. Pass ``flux.lumped(sets)`` to plot sets.
    names : sequence of str, optional
        A name for each of ``flux.states``. By default, their labels.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    DistmarkovError
        If `names` does not have one name per node.
    """
    if names is not None and len(names) != len(flux.states):
        raise DistmarkovError(f"len(names)={len(names)} must match the {len(flux.states)} nodes of flux.")
    ax, labels = prepare_axes(ax), list(flux.states if names is None else names)
    if is_binned := np.count_nonzero(flux.stationary_distribution) > _MAX_NODES:
        flux = flux.by_committor()
        labels = [format_count(len(members), "state") for members in flux.sets or []]
    nodes = np.flatnonzero(flux.stationary_distribution > 0)
    committor, populations = flux.forward_committor[nodes], flux.stationary_distribution[nodes]
    role_codes = np.isin(flux.states[nodes], flux.target) * 1 - np.isin(flux.states[nodes], flux.source)
    x, y = _compute_ring_positions(committor + role_codes).T
    radii = 8 + 12 * np.sqrt(populations / populations.max())
    _draw_flux_arrows(ax, flux.net_flux[nodes][:, nodes].toarray() / flux.total_flux, x, y, radii)
    colors = [get_color(0 if is_binned or flux.sets is None else int(node)) for node in nodes]
    ax.scatter(x, y, s=4 * radii**2, c=colors, alpha=0.55, linewidths=0, zorder=5)
    for i, node in enumerate(nodes):
        role = {-1: "source", 0: f"q = {committor[i]:.2f}", 1: "target"}[role_codes[i]]
        _label_node(ax, escape_mathtext(labels[node]), role, x[i], y[i], radii[i])
    unit = "frame" if flux.time_unit == "frames" else flux.time_unit
    ax.set(xlim=(-1.5, 1.5), ylim=(y.min() - 0.55, y.max() + 0.55), xticks=[], yticks=[])
    ax.set_xlabel("fraction of the net flux; q is the forward committor")
    ax.set_title(f"total flux {flux.total_flux:.3g} per {unit}; rate {flux.rate:.3g} per {unit}", fontsize="small")
    ax.spines[["left", "bottom"]].set_visible(False)
    return ax
