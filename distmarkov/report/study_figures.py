"""Figures of a study: its free energy, eigenfunctions, features, trajectory lengths and history."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from distmarkov.arrays import Array
from distmarkov.ensemble.time import Duration, choose_time_unit, get_frame_duration
from distmarkov.markov.chain import Chain
from distmarkov.projection.linear import Projection
from distmarkov.report import style
from distmarkov.study.parts import Landscape, Snapshot, Traces
from distmarkov.study.study import Study

_MAX_FREE_ENERGY_KT = 10.0


def plot_free_energy(landscape: Landscape, study: Study | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the free energy in kT over the first two slow components, or over the only one.

    Parameters
    ----------
    landscape : Landscape
        The equilibrium density on a grid, such as ``study.landscape``.
    study : Study, optional
        If given, its metastable sets are labelled on a two-dimensional landscape.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax = style.prepare_axes(ax)
    with np.errstate(divide="ignore"):
        energy = np.ma.masked_invalid(-np.log(landscape.density / landscape.density.max()))
    ax.set_xlabel(f"{style.escape_mathtext(landscape.columns[0])} (kinetic distance)")
    if energy.ndim == 1:
        ax.plot((landscape.edges[0][1:] + landscape.edges[0][:-1]) / 2, energy, color=style.get_color(0))
        ax.set_ylabel("free energy (kT)")
        return ax
    vmax = min(_MAX_FREE_ENERGY_KT, max(1, energy.max()))
    mesh = ax.pcolormesh(*landscape.edges, energy.T, cmap=style.COLOR_MAP, vmax=vmax)
    ax.use_sticky_edges = False
    ax.margins(0.12)
    ax.figure.colorbar(mesh, ax=ax, label="free energy (kT)")
    ax.set_ylabel(f"{style.escape_mathtext(landscape.columns[1])} (kinetic distance)")
    if (
        study is not None
        and study.sets
        and study.msm
        and study.kmeans
        and study.kinetics
        and study.kinetics.subsystem is None
    ):
        weights = study.msm.stationary_distribution * (study.sets.assignments == np.arange(study.sets.n_sets)[:, None])
        spans = np.array([edges[-1] - edges[0] for edges in landscape.edges])
        _label_sets(ax, study.kmeans.centers[study.msm.states, :2], weights, spans)
    return ax


def _label_sets(ax: Axes, centers: Array, set_weights: Array, spans: Array) -> None:
    """Label each set at one of `centers` (n_states, 2), given the weights (n_sets, n_states) and the axis spans."""
    anchors: list[Array] = []
    for index, weights in enumerate(set_weights):
        if not weights.any():
            continue
        # A set's mean may lie between its basins, so anchor the label to the member that is nearest to the mean.
        members = centers[weights > 0]
        anchor = members[np.argmin(np.sum((members - weights @ centers / weights.sum()) ** 2, axis=1))]
        # Sets that differ only along a later component coincide here. The vertical offset keeps narrow basins visible.
        offset = (15 * sum(np.abs((anchor - other) / spans).max() < 0.06 for other in anchors), 17)
        anchors.append(anchor)
        box = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": style.get_color(index), "lw": 1.5}
        ax.annotate(str(index), anchor, offset, textcoords="offset points", ha="center", va="center", bbox=box, size=9)


def plot_eigenfunctions(traces: Traces, model: Chain, k: int = 3, *, ax: Axes | None = None) -> Axes:
    """Plot the slowest eigenfunctions along concatenated trajectories. Each step is a slow transition.

    Parameters
    ----------
    traces : Traces
        The states of subsampled frames, such as ``study.traces``.
    model : MSM or LatentModel
        The model of those states.
    k : int, default 3
        The number of eigenfunctions.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax = style.prepare_axes(ax)
    functions = model.eigenfunctions(min(k, model.transitions.rank - 1)).real
    unit = choose_time_unit(traces.edges[-1], model.dt)
    dt, is_in_model = get_frame_duration(model.dt, unit), np.isin(traces.labels, model.states)
    values = np.full((len(traces.rows), functions.shape[1]), np.nan)
    values[is_in_model] = functions[np.searchsorted(model.states, traces.labels[is_in_model])]
    breaks = np.searchsorted(traces.rows, traces.edges[1:-1])  # no line joins one trajectory to the next
    for index, function in enumerate(functions.T):
        scaled_values = (values[:, index] - np.nanmin(function)) / ((np.nanmax(function) - np.nanmin(function)) or 1.0)
        heights = np.insert(0.8 * (scaled_values - 0.5) - index, breaks, np.nan)
        ax.plot(np.insert(traces.rows * dt, breaks, np.nan), heights, color=style.get_color(index), lw=0.7)
    boundaries = traces.edges[1:-1] * dt
    ax.vlines(boundaries, 0, 1, transform=ax.get_xaxis_transform(), color=style.MUTED_COLOR, lw=0.6, ls=":")
    ax.set_yticks(-np.arange(functions.shape[1]), [f"process {index + 1}" for index in range(functions.shape[1])])
    ax.set(xlabel=f"time, over {len(traces.names)} trajectories end to end ({unit})", xlim=(0, traces.edges[-1] * dt))
    ax.set_ylabel("eigenfunction (rescaled)")
    return ax


def plot_feature_correlations(projection: Projection, *, max_features: int = 14, ax: Axes | None = None) -> Axes:
    """Plot the correlations of the first six slow components with their most correlated features.

    Parameters
    ----------
    projection : TICA or VAMP
        The fitted projection.
    max_features : int, default 14
        The maximum number of features to plot.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax = style.prepare_axes(ax)
    correlations = projection.correlations[:, :6]
    # Take the most correlated feature of every component, then the second most correlated, and so on.
    ranked_rows = np.argsort(-np.abs(correlations), axis=0, kind="stable")[:max_features].ravel().tolist()
    rows = sorted(list(dict.fromkeys(ranked_rows))[:max_features])
    image = ax.imshow(correlations[rows], cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="correlation")
    ax.set_yticks(range(len(rows)), [style.escape_mathtext(projection.columns[j][:32]) for j in rows], size=8)
    ax.set_xticks(range(correlations.shape[1]), [str(index + 1) for index in range(correlations.shape[1])])
    ax.set_xlabel(f"{type(projection).__name__} component")
    return ax


def plot_lengths(lengths: Array, dt: Duration | None, *, ax: Axes | None = None) -> Axes:
    """Plot a histogram of the trajectory lengths.

    Parameters
    ----------
    lengths : ndarray of shape (n_trajectories,)
        The number of frames in each trajectory.
    dt : Duration or None
        The time between frames. If None, times are in frames.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax, unit = style.prepare_axes(ax), choose_time_unit(lengths.max(), dt)
    times = lengths * get_frame_duration(dt, unit)
    ax.hist(times, 30, range=(0, times.max()), color=style.get_color(0))
    ax.set(xlabel=f"length ({unit})", ylabel="trajectories")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def plot_history(history: Sequence[Snapshot], dt: Duration | None, *, k: int = 3, ax: Axes | None = None) -> Axes:
    """Plot the slowest timescales, with 95% bands, against the frame count at each run of a growing study.

    Parameters
    ----------
    history : sequence of Snapshot
        The estimates of each run, such as ``study.history``.
    dt : Duration or None
        The time between frames. If None, times are in frames.
    k : int, default 3
        The number of timescales.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax = style.prepare_axes(ax)
    unit = choose_time_unit(history[-1].timescales[0] / get_frame_duration(dt), dt)
    scale, frames = get_frame_duration(dt, unit) / get_frame_duration(dt), [snapshot.n_frames for snapshot in history]
    for index in range(min(k, *(len(snapshot.timescales) for snapshot in history))):
        rows = [[snapshot.timescales[index], snapshot.lower[index], snapshot.upper[index]] for snapshot in history]
        estimate, lower, upper = scale * np.array(rows).T
        ax.plot(frames, estimate, "o-", color=style.get_color(index), label=f"process {index + 1}")
        ax.fill_between(frames, lower, upper, color=style.get_color(index), alpha=0.2, lw=0)
    ax.set(xlabel="frames in the study", ylabel=f"timescale ({unit})")
    ax.set_ylim(bottom=0)
    ax.xaxis.set_major_formatter(EngFormatter())
    ax.legend(frameon=False)
    return ax
