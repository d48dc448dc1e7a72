"""The figures of a dependency matrix and its partition."""

import io
from dataclasses import replace

import numpy as np
import pytest

import distmarkov as dm
from distmarkov.report import dependency_figures as figures
from distmarkov.systems.planted import planted_groups
from tests.report.artists import find_artist, get_legend_labels

MATRIX_LABEL = "dependency (vamp2)"


def make_partitioned_dependency(sizes, n_noise_sites):
    """Score and partition planted groups whose site names are invalid mathtext."""
    ens, _ = planted_groups(sizes, 3000, n_noise_sites=n_noise_sites, dwell_frames=20)
    dep = dm.score_dependency(replace(ens, sites=[rf"$\bad{{{site}$" for site in ens.sites]), 2)
    return dep, dep.partition()


def render_svg(ax):
    """Render the figure of `ax`, check that its size is bounded, and return `ax`."""
    file = io.BytesIO()
    ax.figure.savefig(file, format="svg")
    assert file.tell() < 400_000
    return ax


@pytest.fixture(scope="module")
def three_groups():
    return make_partitioned_dependency([3, 2, 1], 2)


def test_matrix_is_ordered_by_subsystem(three_groups):
    dep, partition = three_groups
    image = find_artist(figures.plot_dependency_matrix(dep), MATRIX_LABEL)
    np.testing.assert_array_equal(image.get_array(), dep.matrix)
    ax = render_svg(figures.plot_dependency_matrix(dep, partition))
    order = [dep.sites.index(site) for sites in [*partition.subsystems, partition.fast_sites] for site in sites]
    np.testing.assert_array_equal(find_artist(ax, MATRIX_LABEL).get_array(), dep.matrix[np.ix_(order, order)])
    assert sorted(patch.get_width() for patch in ax.patches) == [1, 2, 3]


def test_graph_has_a_node_per_slow_site_and_an_edge_per_coupled_pair(three_groups):
    ax = render_svg(figures.plot_dependency_graph(*three_groups))
    assert get_legend_labels(ax) == ["large"]
    assert len(find_artist(ax, "large").get_segments()) == 4
    assert len(find_artist(ax, "_sites").get_offsets()) == 6


def test_within_and_between_histograms_are_normalized(three_groups):
    ax = render_svg(figures.plot_within_between(*three_groups))
    labels = get_legend_labels(ax)
    assert labels == ["within subsystems (4 pairs)", "between subsystems (11 pairs)"]
    assert [find_artist(ax, label).get_data().values.sum() for label in labels] == pytest.approx([1, 1])


def test_stability_has_a_point_per_slow_site(three_groups):
    _, partition = three_groups
    points = find_artist(render_svg(figures.plot_site_stability(partition)), "_testable").get_offsets()
    assert sorted(points[:, 1]) == sorted(partition.stability)


@pytest.mark.slow
def test_sites_beyond_the_limits_are_pooled_or_omitted(monkeypatch):
    monkeypatch.setattr(figures, "_MAX_PIXELS", 16)
    monkeypatch.setattr(figures, "_MAX_NODES", 45)
    dep, partition = make_partitioned_dependency([30, 10, 5, 5], 7)
    pixels = find_artist(render_svg(figures.plot_dependency_matrix(dep)), MATRIX_LABEL).get_array()
    np.testing.assert_array_equal(pixels, np.pad(dep.matrix, (0, 3)).reshape(15, 4, 15, 4).max(axis=(1, 3)))
    assert render_svg(figures.plot_dependency_graph(dep, partition)).get_title() == "45 of 50 slow sites"


def test_partition_without_slow_sites_draws_a_placeholder():
    dep, partition = make_partitioned_dependency([], 3)
    assert not render_svg(figures.plot_dependency_matrix(dep, partition)).patches
    for ax in (
        figures.plot_dependency_graph(dep, partition),
        figures.plot_within_between(dep, partition),
        figures.plot_site_stability(partition),
    ):
        (placeholder,) = render_svg(ax).texts
        assert "slow process" in placeholder.get_text()


def test_rejects_partition_of_different_sites(three_groups):
    dep, _ = make_partitioned_dependency([], 3)
    with pytest.raises(dm.DistmarkovError, match="different sites"):
        figures.plot_dependency_graph(dep, three_groups[1])
