"""The figures of a Markov model."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import distmarkov as dm
from distmarkov.markov import chapman_kolmogorov, implied_timescales
from distmarkov.report.markov_figures import plot_ck, plot_flux_network, plot_populations, plot_timescales
from tests.markov.factories import WELL_SETS, WELLS, make_low_rank_model, simulate_states
from tests.report.artists import find_artist, render_axes


@pytest.fixture(scope="module")
def states():
    return simulate_states(WELLS, 3_000, 10, dt="2 ns")


@pytest.fixture(scope="module")
def msm(states):
    return dm.fit_msm(dm.count_transitions(states, 2))


@pytest.fixture(scope="module")
def ck(states, msm):
    return chapman_kolmogorov(msm, states, WELL_SETS)


@pytest.fixture(scope="module")
def flux(msm):
    return msm.flux([0, 1], [4, 5]).lumped(WELL_SETS)


def test_timescales_and_chosen_lag_are_plotted_in_physical_units(states):
    its, ax = implied_timescales(states, [1, 2, 5], k=2), Figure().subplots()
    assert render_axes(plot_timescales(its, "4 ns", ax=ax)) is ax
    assert_allclose(find_artist(ax, "2").get_xydata(), np.column_stack([[2, 4, 10], its.timescales[:, 1]]))
    assert (find_artist(ax, "_chosen lag").get_xdata()[0], ax.get_xlabel()) == (4, "lag (ns)")


def test_ck_plots_one_source_row_or_the_diagonal(ck):
    assert_allclose(find_artist(render_axes(plot_ck(ck, 2)), "_set 1").get_ydata(), ck.estimated[:, 2, 1])
    assert_allclose(find_artist(plot_ck(ck), "set 1").get_ydata(), ck.predicted[:, 1, 1])


def test_ck_rejects_source_out_of_range(ck):
    with pytest.raises(dm.DistmarkovError, match="from 0 to 2"):
        plot_ck(ck, 3)


def test_bar_heights_equal_set_or_state_populations(msm):
    sets = msm.pcca(3)
    for result, expected in [(sets, sets.populations), (msm.bootstrap(), msm.stationary_distribution)]:
        assert_allclose(find_artist(render_axes(plot_populations(result)), "population").datavalues, expected)


def test_flux_network_labels_fractions_and_end_points(flux):
    ax = render_axes(plot_flux_network(flux, names=["a", r"$\nothing$", "c"]))
    fractions = flux.net_flux.toarray() / flux.total_flux
    assert {f"{fractions[0, 1]:.0%}", "source", "target"} <= {text.get_text() for text in ax.texts}


def test_flux_network_rejects_wrong_name_count(flux):
    with pytest.raises(dm.DistmarkovError, match="3 nodes"):
        plot_flux_network(flux, names=["a"])


def test_flux_network_of_many_states_has_a_bounded_label_count():
    assert len(render_axes(plot_flux_network(make_low_rank_model(0, 100_000, n_transient=2).flux(5, 6))).texts) < 50


@pytest.mark.slow
def test_model_with_a_single_state_is_plotted():
    states = dm.from_arrays([np.zeros(1000, int)])
    msm = dm.fit_msm(dm.count_transitions(states, 1))
    assert not render_axes(plot_timescales(implied_timescales(states))).lines
    assert find_artist(render_axes(plot_populations(msm.bootstrap())), "population").datavalues.tolist() == [1]
    assert_allclose(find_artist(render_axes(plot_ck(chapman_kolmogorov(msm, states, [[0]]))), "set 0").get_ydata(), 1)
