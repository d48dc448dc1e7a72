"""Figures of several panels."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distmarkov.report import style


def create_panels(n_rows: int, n_columns: int) -> tuple[Figure, list[Axes]]:
    """Create a figure that needs no pyplot or display, and return it with its axes in row-major order."""
    width, height = style.FIGURE_SIZE
    figure = Figure(figsize=(width * n_columns, height * n_rows**0.85), layout="constrained")
    return figure, [style.prepare_axes(ax) for ax in figure.subplots(n_rows, n_columns, squeeze=False).flat]
