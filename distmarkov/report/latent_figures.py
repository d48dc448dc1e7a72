"""Figures of a latent model: the choice of K, the invariant measure, and its timescales."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from distmarkov.arrays import Array
from distmarkov.ensemble.time import get_frame_duration
from distmarkov.errors import DistmarkovError, require_choice, require_count
from distmarkov.latent import LatentChoice, LatentModel
from distmarkov.report import style

_MAX_POINTS = 300
_MAX_LINES = 40
_OPAQUE_LEGEND: dict[str, Any] = {"framealpha": 0.95, "edgecolor": "none", "columnspacing": 0.8}
_LATENT_COLOR, _FULL_CHAIN_COLOR, _TRAP_COLOR = style.get_color(0), style.get_color(1), style.get_color(5)


def _require_k_search(model: LatentModel) -> LatentChoice:
    if model.choice is None:
        raise DistmarkovError("model.choice is None, since K was fixed. Fit with n_latent=None to search for K.")
    return model.choice


def _configure_k_axis(ax: Axes, choice: LatentChoice) -> None:
    ax.axvline(choice.chosen, color=style.MUTED_COLOR, linewidth=0.8, zorder=0)
    ax.set_xscale("log", base=2)
    label = f"latent states, K ({'with self-transitions' if choice.self_transitions else '1 is the histogram'})"
    ax.set(xlabel=label, xlim=(0.85, 1.2 * max(2, choice.candidates[-1])))
    ax.xaxis.set(major_locator=LogLocator(2), minor_formatter=NullFormatter())
    ax.xaxis.set_major_formatter("{x:g}")


def plot_latent_choice(model: LatentModel, *, criterion: str = "all", ax: Axes | None = None) -> Axes:
    """Plot the score of each candidate K relative to the histogram, with the full chain's as dashed lines.

    All criteria are on one scale, where higher is better: the gain in log-likelihood per transition over the histogram.
    With self-transitions, the reference is the model with K = 1.

    Parameters
    ----------
    model : LatentModel
        A model that was fitted with ``n_latent=None``.
    criterion : {"all", "cv", "aic", "bic"}, default "all"
        The score to plot: on held-out folds ("cv"), or on all counts less the AIC or BIC penalty.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    DistmarkovError
        If K was not chosen by a search, or `criterion` is unknown.
    """
    choice, ax = _require_k_search(model), style.prepare_axes(ax)
    scale = -model.lag / (2 * model.counts.matrix.sum())
    curves = {
        "cv": ("cross-validation", choice.scores, choice.full_score),
        "aic": ("AIC", choice.aic * scale, choice.full_aic * scale),
        "bic": ("BIC", choice.bic * scale, choice.full_bic * scale),
    }
    require_choice("criterion", criterion, ["all", *curves])
    selected = {name: curve for name, curve in curves.items() if criterion in ("all", name)}
    max_gain = max(max(scores.max(), baseline) - scores[0] for _, scores, baseline in selected.values()) or 1.0
    # Penalties grow without bound, and would compress the range of the best scores.
    min_gain = -0.5 * max_gain
    for index, (name, (label, scores, baseline)) in enumerate(selected.items()):
        errors, color = choice.errors if name == "cv" else None, style.get_color(index)
        label += f" (full chain: {baseline - scores[0]:.3g})" if baseline - scores[0] < min_gain else ""
        ax.errorbar(choice.candidates, scores - scores[0], errors, fmt="o-", markersize=3.5, color=color, label=label)
        ax.axhline(baseline - scores[0], color=color, linestyle="--", linewidth=1)
    ax.plot([], [], "--", color=style.MUTED_COLOR, linewidth=1, label="full chain")
    ax.plot([], [], "|", color=style.MUTED_COLOR, markersize=10, label=f"chosen: K = {choice.chosen}")
    _configure_k_axis(ax, choice)
    reference = "K = 1" if choice.self_transitions else "the histogram"
    ax.set(ylabel=f"gain over {reference}\n(log-likelihood per transition)", ylim=(min_gain, 1.15 * max_gain))
    ax.legend(fontsize="small", **_OPAQUE_LEGEND)
    return ax


def plot_measure_by_k(model: LatentModel, *, ax: Axes | None = None) -> Axes:
    """Plot the invariant measure against K, summed over the states of each latent state of the chosen model.

    Parameters
    ----------
    model : LatentModel
        A model that was fitted with ``n_latent=None``.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    DistmarkovError
        If K was not chosen by a search.
    """
    choice, ax = _require_k_search(model), style.prepare_axes(ax)
    assignments = model.memberships.argmax(axis=1)
    weights = np.array([np.bincount(assignments, measure, model.n_latent) for measure in choice.measures])
    for index, curve in enumerate(weights.T[:_MAX_LINES]):
        is_labeled = index < len(style.COLORS) - 2
        color, alpha, label = (style.get_color(index), 1, str(index)) if is_labeled else (style.MUTED_COLOR, 0.4, None)
        ax.plot(choice.candidates, curve, "o-", ms=3.5, zorder=2 + is_labeled, color=color, alpha=alpha, label=label)
    _configure_k_axis(ax, choice)
    ax.set(ylabel="invariant measure (probability)", ylim=(-0.02 * weights.max(), 1.3 * weights.max()))
    title = f"summed over each latent state of K = {choice.chosen}"
    ax.legend(title=title, ncols=6, fontsize="small", title_fontsize="small", loc="upper center", **_OPAQUE_LEGEND)
    return ax


def plot_measure(model: LatentModel, *, ax: Axes | None = None) -> Axes:
    """Plot the invariant measure with its 95% interval, the histogram and the full chain's measure.

    States are ordered by latent state and then by frame count, with traps last. With more than 300 states, neighbours
    in that order are averaged, and so are their bounds.

    Parameters
    ----------
    model : LatentModel
        The fitted model.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax, n_states, is_trap = style.prepare_axes(ax), len(model.states), model.trap_indices >= 0
    order = np.lexsort((-model.histogram, model.memberships.argmax(axis=1), is_trap))
    edges = np.linspace(0, n_states, min(n_states, _MAX_POINTS) + 1).astype(int)

    def average_bins(values: Array) -> Array:
        return np.asarray(np.add.reduceat(values[order], edges[:-1]) / np.diff(edges))

    ax.stairs(average_bins(model.histogram), edges, fill=True, color=style.MUTED_COLOR, alpha=0.35, label="histogram")
    measures = model.histogram, model.invariant_measure, model.full_chain_measure
    max_probability = max(average_bins(values).max() for values in measures)
    if model.n_samples:
        lower, upper = average_bins(model.measure_interval.lower), average_bins(model.measure_interval.upper)
        ax.stairs(upper, edges, baseline=lower, fill=True, color=_LATENT_COLOR, alpha=0.25, label="95% interval")
        # The bound of an undetermined weight can be 1, so it extends beyond the axes.
        max_probability = max(max_probability, min(2 * max_probability, np.nan_to_num(upper).max()))
    label, centers = f"latent, K = {model.n_latent}", (edges[1:] + edges[:-1]) / 2
    ax.stairs(average_bins(model.invariant_measure), edges, baseline=None, color=_LATENT_COLOR, label=label)
    ax.plot(centers, average_bins(model.full_chain_measure), ".", ms=2.5, color=_FULL_CHAIN_COLOR, label="full chain")
    if is_trap.any():
        ax.axvspan(n_states - int(is_trap.sum()), n_states, color=_TRAP_COLOR, alpha=0.15, linewidth=0, label="traps")
    ax.set(xlabel="states, by latent state", ylabel="probability of a state", xlim=(0, n_states))
    ax.set_ylim(0, 1.3 * max_probability)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.legend(frameon=False, ncols=3, fontsize="small", columnspacing=1, loc="upper center")
    return ax


def plot_latent_timescales(model: LatentModel, *, k: int = 8, unit: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the slowest timescales with 95% intervals, next to the full chain's, which they tend to underestimate.

    Parameters
    ----------
    model : LatentModel
        The fitted model.
    k : int, default 8
        The number of timescales. At most 10 are plotted.
    unit : str, optional
        The time unit, such as "ns". By default, that of the model.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    ax, k = style.prepare_axes(ax), min(require_count("k", k), 10)
    baselines = [] if model.roles.all() else [(model.full_chain, "full chain", _FULL_CHAIN_COLOR, 0.2)]
    for chain, label, color, offset in [(model, f"latent, K = {model.n_latent}", _LATENT_COLOR, -0.2), *baselines]:
        timescales = np.nan_to_num(chain.timescales(unit=unit)[:k], posinf=np.nan)
        ax.bar(np.arange(1, len(timescales) + 1) + offset, timescales, 0.4, color=color, label=label)
    if (interval := model.timescale_interval) is not None:
        scale = get_frame_duration(model.dt, unit) / get_frame_duration(model.dt)
        lower, upper = scale * np.nan_to_num([interval.lower[:k], interval.upper[:k]], nan=np.nan, posinf=np.nan)
        ax.vlines(np.arange(1, len(lower) + 1) - 0.2, lower, upper, color="black", linewidth=1.2, label="_interval")
    ax.set(xlabel="process", ylabel=f"timescale ({unit or model.time_unit})")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(frameon=False)
    return ax
