"""The figures of a latent model."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import distmarkov as dm
from distmarkov.report import latent_figures as figures
from distmarkov.systems.low_rank import rank_five_chain
from tests.report.artists import find_artist, get_legend_labels

PLOT_FUNCTIONS = [
    figures.plot_latent_choice,
    figures.plot_measure_by_k,
    figures.plot_measure,
    figures.plot_latent_timescales,
]


@pytest.fixture(scope="module")
def model():
    runs = rank_five_chain(30).sample_from_rarest(21, 1500)
    return dm.fit_latent(dm.count_transitions(dm.from_arrays(list(runs), dt="2 ns"), 1))


def test_criteria_are_plotted_as_gains_over_the_histogram(model):
    ax, choice = figures.plot_latent_choice(model), model.choice
    expected_gains = {
        "cross-validation": choice.scores - choice.scores[0],
        "BIC": (choice.bic[0] - choice.bic) / 2 / 30_000,
    }
    for label, expected in expected_gains.items():
        data_line, *_ = find_artist(ax, label)
        np.testing.assert_allclose(data_line.get_ydata().astype(float), expected)
    assert "AIC" not in get_legend_labels(figures.plot_latent_choice(model, criterion="bic"))


def test_measure_by_k_equals_the_histogram_at_k_1(model):
    ax = figures.plot_measure_by_k(model)
    lines = np.array([find_artist(ax, label).get_ydata() for label in get_legend_labels(ax)])
    np.testing.assert_allclose(lines.sum(axis=0), 1)
    np.testing.assert_allclose(lines[:, 0], model.counts.matrix.sum(axis=0) @ model.memberships / 30_000)


def test_measure_lies_within_its_interval(model):
    ax = figures.plot_measure(model)
    measure, band = find_artist(ax, "latent, K = 5").get_data().values, find_artist(ax, "95% interval").get_data()
    np.testing.assert_allclose(np.sort(measure), np.sort(model.invariant_measure))
    assert np.all((band.baseline < measure) & (measure < band.values))


def test_timescales_are_converted_to_the_requested_unit(model):
    ax = figures.plot_latent_timescales(model, k=3, unit="us")
    for label, chain in {"latent, K = 5": model, "full chain": model.full_chain}.items():
        np.testing.assert_allclose(find_artist(ax, label).datavalues, chain.timescales(3, "us"))
    assert ax.get_ylabel() == "timescale (us)"
    bounds = np.column_stack([model.timescale_interval.lower, model.timescale_interval.upper])[:3] / 1000
    np.testing.assert_allclose(np.array(find_artist(ax, "_interval").get_segments())[:, :, 1], bounds)


@pytest.mark.slow
def test_states_beyond_the_point_limit_are_averaged():
    trajectory = np.random.default_rng(0).integers(30_000, size=600_000)
    model = dm.fit_latent(dm.count_transitions(dm.from_arrays([trajectory]), 1), 1, n_samples=0)
    steps = find_artist(figures.plot_measure(model), "histogram").get_data()
    assert len(steps.values) == 300
    assert steps.values @ np.diff(steps.edges) == pytest.approx(1)


def test_choice_plot_rejects_model_with_fixed_k(model):
    with pytest.raises(dm.DistmarkovError, match="n_latent=None"):
        figures.plot_latent_choice(dm.fit_latent(model.counts, 1, n_samples=0))


@pytest.mark.filterwarnings("error", "ignore::distmarkov.DistmarkovWarning")
@pytest.mark.parametrize(
    "trajectory",
    [[0] * 50, [0, 1] * 50, [0, 1, 2, 3, 4, 5], [0] * 50 + [1] * 9],
    ids=["one_state", "periodic", "no_return", "trap"],
)
@pytest.mark.slow
def test_degenerate_models_are_drawn_on_the_callers_axes(trajectory):
    model, figure = dm.fit_latent(dm.count_transitions(dm.from_arrays([np.array(trajectory)]), 1)), Figure()
    for plot, ax in zip(PLOT_FUNCTIONS, figure.subplots(4), strict=True):
        assert plot(model, ax=ax) is ax
    figure.savefig(io.BytesIO(), dpi=30)
