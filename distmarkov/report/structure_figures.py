"""Figures of observables and secondary structure along the committor."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from distmarkov.errors import DistmarkovError, require_choice
from distmarkov.report.style import COLOR_MAP, COLORS, escape_mathtext, get_color, prepare_axes
from distmarkov.structures import CommittorProfile

_COMMITTOR_LABEL = "committor (0: source, 1: target)"


def _draw_heat_map(
    ax: Axes, profile: CommittorProfile, columns: list[int], names: Sequence[object], label: str, vmax: float | None
) -> None:
    """Draw a row for each of `columns` of the profile. Empty bins stay blank."""
    grid = np.full((len(columns), profile.n_bins), np.nan)
    grid[:, profile.bins] = profile.mean[:, columns].T
    extent = (0, 1, -0.5, len(columns) - 0.5)
    image = ax.imshow(grid, COLOR_MAP, aspect="auto", origin="lower", extent=extent, interpolation="nearest")
    image.set(label=label, clim=(None if vmax is None else 0, vmax))
    ax.figure.colorbar(image, ax=ax, label=escape_mathtext(label))
    ax.yaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(
        FuncFormatter(lambda row, _: escape_mathtext(names[columns[int(row)]])[:32] if 0 <= row < len(columns) else "")
    )
    ax.set_xlabel(_COMMITTOR_LABEL)


def plot_along_committor(
    profile: CommittorProfile, columns: Sequence[str] | None = None, *, label: str = "mean", ax: Axes | None = None
) -> Axes:
    """Plot the mean of each column against the committor, with a band of one standard deviation.

    More than eight columns are plotted as a heat map.

    Parameters
    ----------
    profile : CommittorProfile
        The result of `mean_along_committor`.
    columns : str or sequence of str, optional
        The names of the columns to plot. By default, all columns.
    label : str, default "mean"
        The name and unit of the quantity, such as "RMSD (nm)".
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    DistmarkovError
        If a column is unknown.
    """
    ax, column_indices = prepare_axes(ax), {name: index for index, name in enumerate(profile.columns)}
    names = [columns] if isinstance(columns, str) else columns or profile.columns
    selected = [column_indices[require_choice("column", name, column_indices)] for name in names]
    if len(selected) > len(COLORS):
        _draw_heat_map(ax, profile, selected, profile.columns, label, None)
        return ax
    for index, column in enumerate(selected):
        mean, std, color = profile.mean[:, column], profile.std[:, column], get_color(index)
        ax.fill_between(profile.committor, mean - std, mean + std, color=color, alpha=0.15, linewidth=0)
        ax.plot(profile.committor, mean, "o-", color=color, markersize=4, label=escape_mathtext(names[index]))
    ax.set(xlabel=_COMMITTOR_LABEL, ylabel=escape_mathtext(label), xlim=(-0.02, 1.02))
    if len(selected) > 1:
        ax.legend(frameon=False, fontsize="small")
    return ax


def plot_secondary_structure(profile: CommittorProfile, kind: str = "helix", *, ax: Axes | None = None) -> Axes:
    """Plot each residue's fraction of time in a helix or a strand against the committor, as a heat map.

    Parameters
    ----------
    profile : CommittorProfile
        The result of `dssp_along_committor`.
    kind : {"helix", "strand"}, default "helix"
        The secondary structure to plot.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    DistmarkovError
        If `kind` is unknown, or `profile` has no columns of that kind.
    """
    require_choice("kind", kind, ("helix", "strand"))
    columns = [index for index, name in enumerate(profile.columns) if name.startswith(f"{kind} ")]
    if not columns:
        raise DistmarkovError(f"profile has no secondary structure of kind={kind!r}. Use dssp_along_committor.")
    ax = prepare_axes(ax)
    _draw_heat_map(ax, profile, columns, profile.sites, f"fraction of time in a {kind}", 1)
    return ax
