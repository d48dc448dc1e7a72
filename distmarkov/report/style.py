"""Colours, sizes and axes settings that are common to all figures."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distmarkov import palette

COLORS, MUTED_COLOR = palette.COLORS, palette.MUTED_COLOR
COLOR_MAP = "viridis"
FIGURE_SIZE = (5.2, 3.6)


def get_color(index: int) -> str:
    """Return the colour of a process, set or subsystem, which is the same in every figure."""
    return COLORS[index % len(COLORS)]


def prepare_axes(ax: Axes | None) -> Axes:
    """Return `ax` without its top and right spines. If it is None, create a figure that needs no pyplot or display."""
    if ax is None:
        ax = Figure(figsize=FIGURE_SIZE, layout="constrained").subplots()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def escape_mathtext(text: object) -> str:
    """Escape a user-supplied label, so that matplotlib does not parse it as mathtext."""
    return str(text).replace("$", r"\$")
