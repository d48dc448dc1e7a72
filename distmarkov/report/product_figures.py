"""Figures of a decomposition: each subsystem's timescales and counts, and the product's processes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Site
from distmarkov.ensemble.time import get_frame_duration
from distmarkov.errors import format_items, require_count
from distmarkov.imd.product import IMD, IMDValidation, Product
from distmarkov.markov.validation.sampling_diagnostics import MIN_TRANSITIONS
from distmarkov.report.style import MUTED_COLOR, escape_mathtext, get_color, prepare_axes

_RANK_MARKERS = {"slowest": "o", "second": "s", "third": "D"}


def _format_subsystem(subsystems: Sequence[Sequence[Site]], index: int) -> str:
    first_site, *other_sites = subsystems[index]
    name = f"site {first_site}" if isinstance(first_site, int) else first_site[:16]
    return escape_mathtext(f"#{index} {name}" + (f" +{len(other_sites)}" if other_sites else ""))


def _label_rows(ax: Axes, names: Sequence[str], ylabel: str) -> None:
    """Label the rows from top to bottom."""
    ax.set_yticks(range(len(names)), names, fontsize="small")
    ax.set(ylim=(max(len(names), 1) - 0.4, -0.6), ylabel=ylabel)


def _set_log_scale(ax: Axes, axis_name: str, values: Array) -> None:
    """Set a logarithmic "x" or "y" axis that spans `values`, with plain tick labels if the range is narrow."""
    valid_values = values[np.isfinite(values) & (values > 0)]
    low, high = (valid_values.min() / 2, valid_values.max() * 2) if len(valid_values) else (1, 10)
    ax.set(**{f"{axis_name}scale": "log", f"{axis_name}lim": (low, high)})
    axis = ax.xaxis if axis_name == "x" else ax.yaxis
    if high < 500 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(NullFormatter())


def _draw_timescales(ax: Axes, timescales: Array, bounds: Array, colors: Sequence[str], rank: int = 0) -> None:
    """Draw a marker and an interval per row. `bounds` has the shape (2, n_rows), and is clipped to the axis."""
    rows, (x_min, x_max) = np.arange(len(timescales)) + 0.14 * rank, ax.get_xlim()
    if len(timescales):
        name, marker = list(_RANK_MARKERS.items())[rank]
        lower, upper = np.where(np.isnan(timescales), np.nan, np.clip(bounds, x_min, x_max))
        ax.hlines(rows, lower, upper, colors=colors, linewidth=1.2)
        size = 14 if rank else 30
        ax.scatter(np.minimum(timescales, x_max), rows, size, colors, marker=marker, zorder=3, label=f"_{name}")


def _label_subsystem_rows(ax: Axes, imd: IMD, order: Array, criterion: str) -> None:
    ylabel = "subsystem" if len(order) == len(imd.models) else f"{len(order)} {criterion} of {len(imd.models):,}"
    _label_rows(ax, [_format_subsystem(imd.subsystems, index) for index in order], ylabel)


def plot_subsystem_timescales(
    imd: IMD, *, max_subsystems: int = 16, unit: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the three slowest timescales of the slowest subsystems, with 95% intervals.

    The grey region is below the lag. Only a subsystem's slowest timescale is plotted there.

    Parameters
    ----------
    imd : IMD
        The fitted decomposition.
    max_subsystems : int, default 16
        The maximum number of subsystems to plot.
    unit : str, optional
        The time unit, such as "ns". By default, that of the model.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax, interval = prepare_axes(ax), imd.subsystem_timescales(unit)
    order = np.argsort(-interval.estimate[:, 0], kind="stable")[: require_count("max_subsystems", max_subsystems)]
    lags = np.array([imd.models[i].lag for i in order]) * get_frame_duration(imd.dt, unit)
    timescales, bounds = interval.estimate[order], np.array([interval.lower[order], interval.upper[order]])
    timescales[:, 1:][timescales[:, 1:] <= lags[:, None]] = np.nan
    _set_log_scale(ax, "x", np.append(timescales, lags))
    ax.barh(range(len(order)), lags, height=1, color=MUTED_COLOR, alpha=0.2, linewidth=0)
    for rank, (name, marker) in enumerate(_RANK_MARKERS.items()):
        if np.isfinite(timescales[:, rank]).any():
            _draw_timescales(ax, timescales[:, rank], bounds[..., rank], list(map(get_color, order)), rank)
            ax.plot([], [], marker, color="k", markersize=4, label=name)
    _label_subsystem_rows(ax, imd, order, "slowest")
    ax.set_xlabel(f"timescale ({unit or imd.time_unit})")
    _add_legend(ax)
    return ax


def _add_legend(ax: Axes, n_columns: int = 3) -> None:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small", ncols=n_columns, loc="lower center", bbox_to_anchor=(0.5, 1))


def plot_product_processes(imd: Product, *, k: int = 12, unit: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the slowest global processes, labelled by their subsystems. Those of several subsystems are grey.

    Parameters
    ----------
    imd : Product
        The product model, such as a fitted decomposition.
    k : int, default 12
        The number of processes.
    unit : str, optional
        The time unit, such as "ns". By default, that of the model.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax, processes = prepare_axes(ax), imd.processes(min(require_count("k", k), imd.n_states - 1) or None, unit)
    names = []
    for indices, ranks in zip(processes.subsystems, processes.ranks, strict=True):
        terms = [_format_subsystem(imd.subsystems, i) if len(indices) == 1 else f"#{i}" for i in indices]
        terms = [f"{terms[i]} ({_format_ordinal(rank + 1)})" if rank else terms[i] for i, rank in enumerate(ranks)]
        names.append(" & ".join(terms) if len(terms) <= 3 else format_items(terms, 2))
    _set_log_scale(ax, "x", processes.timescales)
    colors = [get_color(indices[0]) if len(indices) == 1 else MUTED_COLOR for indices in processes.subsystems]
    _draw_timescales(ax, processes.timescales, np.array([processes.lower, processes.upper]), colors)
    _label_rows(ax, names, "contributing subsystems")
    ax.set_xlabel(f"timescale of the product ({processes.unit})")
    return ax


def _format_ordinal(n: int) -> str:
    return f"{n}{'th' if n // 10 % 10 == 1 else {1: 'st', 2: 'nd', 3: 'rd'}.get(n % 10, 'th')}"


def plot_effective_counts(imd: IMD, *, max_subsystems: int = 16, ax: Axes | None = None) -> Axes:
    """Plot the effective counts of the subsystems with the fewest crossings of their slowest process.

    Parameters
    ----------
    imd : IMD
        The fitted decomposition.
    max_subsystems : int, default 16
        The maximum number of subsystems to plot.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax, sufficiency = prepare_axes(ax), imd.sufficiency
    order = np.argsort(sufficiency.crossings, kind="stable")[: require_count("max_subsystems", max_subsystems)]
    crossings, rarest_counts = sufficiency.crossings[order], sufficiency.rarest_counts[order]
    rows = np.arange(len(order))
    _set_log_scale(ax, "x", np.concatenate([crossings, rarest_counts, [1, MIN_TRANSITIONS]]))
    colors = [get_color(5 if index in sufficiency.undersampled else 0) for index in order]
    ax.barh(rows, crossings, height=0.6, color=colors, label="_crossings")
    ax.plot([], [], "s", color=get_color(0), label="crossings of the slowest process")
    ax.plot(rarest_counts, rows, "k|", markersize=9, markeredgewidth=2, label="counts of the rarest state")
    ax.axvline(MIN_TRANSITIONS, color=MUTED_COLOR, linestyle="--", label="enough crossings")
    if get_color(5) in colors:
        ax.plot([], [], "s", color=get_color(5), label="undersampled")
    _label_subsystem_rows(ax, imd, order, "least sampled")
    ax.set_xlabel("effective counts (sliding counts / lag)")
    _add_legend(ax, 2)
    return ax


def plot_subsystem_lags(validation: IMDValidation, *, max_subsystems: int = 6, ax: Axes | None = None) -> Axes:
    """Plot each subsystem's slowest timescale against the lag.

    Subsystems whose timescale still rises are dashed, and are selected first; then the slowest are.

    Parameters
    ----------
    validation : IMDValidation
        The result of `validate_imd`.
    max_subsystems : int, default 6
        The maximum number of subsystems to plot.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax = prepare_axes(ax)
    scans = {i: scan for i, scan in enumerate(validation.timescales) if scan is not None and scan.timescales.size}
    order = sorted(scans, key=lambda i: (i not in validation.rising, -np.nanmax(scans[i].timescales[:, 0])))
    selected = {i: scans[i] for i in order[: require_count("max_subsystems", max_subsystems)]}
    if not selected:
        return ax
    _set_log_scale(ax, "x", np.concatenate([scan.lag_times for scan in selected.values()]))
    _set_log_scale(ax, "y", np.concatenate([scan.timescales[:, 0] for scan in selected.values()]))
    for index, scan in selected.items():
        color, line_format = get_color(index), "o--" if index in validation.rising else "o-"
        label = _format_subsystem(validation.subsystems, index)
        ax.plot(scan.lag_times, scan.timescales[:, 0], line_format, color=color, markersize=3, label=label)
        bounds = np.clip([scan.lower[:, 0], scan.upper[:, 0]], *ax.get_ylim())
        ax.fill_between(scan.lag_times, *bounds, color=color, alpha=0.1, linewidth=0)
    ax.set(xlabel=f"lag ({scan.time_unit})", ylabel=f"slowest timescale ({scan.time_unit})")
    _add_legend(ax)
    return ax
