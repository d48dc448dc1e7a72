"""The figures of a decomposition."""

import numpy as np
import pytest

import distmarkov as dm
from distmarkov.imd import fit_imd, product_of, validate_imd
from distmarkov.report import product_figures as figures
from tests.report.artists import find_artist, get_legend_labels, render_axes

pytestmark = pytest.mark.filterwarnings("ignore::distmarkov.diagnostics.DistmarkovWarning")


def fit_switches(flip_probabilities, n_frames):
    """Fit and validate independent switches whose site names are invalid mathtext."""
    rows = (np.random.default_rng(0).random((n_frames, len(flip_probabilities))) < flip_probabilities).cumsum(
        axis=0
    ) % 2
    ens = dm.from_arrays([rows], dt="1 ns", sites=[rf"$\x{index}$" for index in range(len(flip_probabilities))])
    imd = fit_imd(ens, [[site] for site in ens.sites], 1, n_samples=20)
    return imd, validate_imd(imd, ens, [2], n_samples=20)


@pytest.mark.slow
def test_only_the_slowest_or_least_sampled_of_many_subsystems_are_plotted():
    imd, validation = fit_switches(np.geomspace(0.001, 0.2, 40), 10_000)
    slowest = np.sort([model.timescales(1, "ps")[0] for model in imd.models])[::-1]
    ax = render_axes(figures.plot_subsystem_timescales(imd, unit="ps"))
    np.testing.assert_allclose(find_artist(ax, "_slowest").get_offsets()[:, 0], slowest[:16])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("timescale (ps)", "16 slowest of 40")
    ax = render_axes(figures.plot_product_processes(imd, k=5))
    np.testing.assert_allclose(find_artist(ax, "_slowest").get_offsets()[:, 0], imd.timescales(5))
    ax = render_axes(figures.plot_effective_counts(imd))
    np.testing.assert_allclose(find_artist(ax, "_crossings").datavalues, np.sort(imd.sufficiency.crossings)[:16])
    assert "undersampled" in get_legend_labels(ax)
    ax = render_axes(figures.plot_subsystem_lags(validation))
    np.testing.assert_allclose(sorted(1000 * line.get_ydata()[0] for line in ax.lines), slowest[5::-1])


def test_processes_are_named_by_their_subsystems():
    model = product_of([[[0.9, 0.1], [0.1, 0.9]], [[0.7, 0.3, 0], [0.3, 0.4, 0.3], [0, 0.3, 0.7]]])
    names = [label.get_text() for label in render_axes(figures.plot_product_processes(model)).get_yticklabels()]
    assert names == ["#0 site 0", "#1 site 1", "#0 & #1", "#1 site 1 (2nd)", "#0 & #1 (2nd)"]


def test_model_without_transitions_plots_no_timescale():
    imd, validation = fit_switches([0.0], 500)
    for plot in (figures.plot_subsystem_timescales, figures.plot_product_processes):
        assert not render_axes(plot(imd)).collections
    assert find_artist(render_axes(figures.plot_effective_counts(imd)), "_crossings").datavalues.tolist() == [0]
    assert not render_axes(figures.plot_subsystem_lags(validation)).lines
