"""The report: one HTML file, with no script and no network request."""

import base64
import io
import json
import math
from collections.abc import Sequence
from importlib.resources import files

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from distmarkov.ensemble.time import Duration
from distmarkov.errors import escape_surrogates
from distmarkov.report import style
from distmarkov.report.sections import Plot, build_sections
from distmarkov.report.tables import tables_of
from distmarkov.study.study import Study
from distmarkov.study.verdict import judge

_DOTS_PER_INCH = 130
_MAX_ROWS = 30
_MAX_CELL_CHARACTERS = 400


def _render_plot(plot: Plot, study: Study) -> str:
    """Render a figure as a PNG in a data URL, which has a bounded size and cannot contain markup."""
    width, height = style.FIGURE_SIZE
    figure = Figure(figsize=(2 * width, 0.8 * height) if plot.is_wide else style.FIGURE_SIZE, layout="constrained")
    ax = plot.draw(ax=figure.subplots())
    for axis in (ax.xaxis, ax.yaxis):  # one unit of time throughout the report
        quantity, separator, _ = axis.get_label_text().partition(f"({study.time_unit})")
        if separator:
            axis.set_label_text(f"{quantity}({study.display_unit})")
            axis.set_major_formatter(lambda value, _: f"{value * study.display_scale:g}")
            axis.set_minor_formatter(NullFormatter())
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_DOTS_PER_INCH, pil_kwargs={"compress_level": 3})
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        if math.isnan(value):
            return "\N{EN DASH}"
        return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"
    text = f"{value:,}" if isinstance(value, int) else str(value)
    return text if len(text) <= _MAX_CELL_CHARACTERS else f"{text[:_MAX_CELL_CHARACTERS]}\N{HORIZONTAL ELLIPSIS}"


def _format_setting(key: str, value: object) -> str:
    if key in ("lag", "dt", "discard") and isinstance(value, str):
        value = format(Duration.parse(value))
    return json.dumps(value, ensure_ascii=False)


def render_report(study: Study, structures: Sequence[str] = ()) -> str:
    """Render the report of a study.

    Parameters
    ----------
    study : Study
        The results of a pipeline.
    structures : sequence of str, optional
        The names of the files in ``structures/`` to link to.

    Returns
    -------
    str
        A self-contained HTML page.
    """
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(render_plot=_render_plot, format_cell=_format_cell)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    parameters = [
        (
            f"{section}.{key}",
            _format_setting(key, value),
            study.reasons.get(key, "") if section == "model" else "",
        )
        for section, table in study.settings.items()
        for key, value in table.items()
        if key != "note"
    ]
    with matplotlib.rc_context(matplotlib.rcParamsDefault):  # a user's own style may need LaTeX
        page = template.render(
            study=study,
            title=study.settings["output"].get("title", "Kinetic model"),
            note=study.settings["output"].get("note"),
            verdict=judge(study),
            sections=build_sections(study),
            tables=tables_of(study),
            parameters=parameters,
            structures=structures,
            max_rows=_MAX_ROWS,
        )
    return escape_surrogates(page)
