"""Rendering of figures, and lookup of their artists by label."""

import io


def render_axes(ax):
    """Render the figure of `ax`, so that a drawing error fails the test, and return `ax`."""
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)
    return ax


def find_artist(ax, label):
    """Return the only artist or container of `ax` with `label`. A leading underscore hides it from the legend."""
    (artist,) = (artist for artist in [*ax.get_children(), *ax.containers] if artist.get_label() == label)
    return artist


def get_legend_labels(ax):
    """Return the labels that a legend of `ax` lists."""
    return ax.get_legend_handles_labels()[1]
