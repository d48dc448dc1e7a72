import pytest


@pytest.fixture
def no_figures(monkeypatch):
    """Skip the rendering of figures, which would take most of a test's time."""
    monkeypatch.setattr("distmarkov.report.page._render_plot", lambda plot, study: "")
