"""Means by state and along the committor, compared with brute-force loops and a closed form."""

import numpy as np
import pytest
from hypothesis import given

import distmarkov as dm
from distmarkov.errors import DistmarkovError
from distmarkov.report.structure_figures import plot_along_committor, plot_secondary_structure
from distmarkov.structures import mean_along_committor, mean_by_state
from tests.report.artists import find_artist
from tests.strategies import chunking_options, seeds, trajectory_lengths


@given(trajectory_lengths, seeds, chunking_options)
@pytest.mark.slow
def test_means_by_state_match_numpy_for_any_chunking(lengths, seed, chunking):
    rng = np.random.default_rng(seed)
    arrays = [np.array([7]), *(rng.choice([-1, 0, 7, 2**31 - 1], n) for n in lengths)]
    values = [rng.normal([1e4, 0], [0.01, 1], (len(array), 2)).astype(np.float32) for array in arrays]
    with dm.configure(**chunking):
        means = mean_by_state(values, dm.from_arrays(arrays))
    labels, all_values = np.concatenate(arrays), np.vstack(values).astype(float)
    assert means.states.tolist() == sorted(set(labels) - {-1})
    for index, state in enumerate(means.states):
        assert means.n_frames[index] == np.sum(labels == state)
        np.testing.assert_allclose(means.of(state)[0], all_values[labels == state].mean(axis=0), atol=1e-9)
        np.testing.assert_allclose(means.std[index], all_values[labels == state].std(axis=0), atol=1e-9)


@pytest.fixture(scope="module")
def oversampled_chain():
    """Return one-step runs on 10 - 20 - 30 - 40 with pi = (1, 2, 4, 1) / 8, most of which start in state 20."""
    counts = {(10, 10): 1, (10, 20): 1, (20, 10): 50, (20, 20): 100, (20, 30): 50, (30, 20): 1, (30, 30): 6}
    counts |= {(30, 40): 1, (40, 30): 1, (40, 40): 1}
    arrays = [np.array(pair) for pair, n in counts.items() for _ in range(n)]
    model = dm.fit_msm(dm.count_transitions(dm.from_arrays(arrays), 1))
    np.testing.assert_allclose(model.stationary_distribution, np.array([1, 2, 4, 1]) / 8)
    arrays.append(np.array([-1, 99]))  # frames outside the states of the model
    return arrays, dm.from_arrays(arrays), model, np.array([0, 1 / 3, 2 / 3, 1])


def test_profile_is_weighted_by_the_stationary_distribution(oversampled_chain):
    arrays, states, model, committor = oversampled_chain
    with dm.configure(block_frames=37, task_frames=100):
        profile = mean_along_committor(arrays, states, model, committor, n_bins=2)
    np.testing.assert_allclose(profile.mean[:, 0], [(10 + 2 * 20) / 3, (4 * 30 + 40) / 5])
    np.testing.assert_allclose(profile.std[:, 0], [10 * np.sqrt(2) / 3, 4])
    np.testing.assert_allclose(profile.committor, [2 / 9, 11 / 15])
    np.testing.assert_allclose(profile.population, [3 / 8, 5 / 8])
    assert profile.n_frames.sum() == states.n_frames - 2


def test_empty_bins_are_omitted(oversampled_chain):
    _, states, model, committor = oversampled_chain
    profile = mean_along_committor(states, states, model, committor)
    np.testing.assert_allclose(profile.mean[:, 0], model.states)
    np.testing.assert_allclose(profile.committor, committor)
    assert "4 of 10 bins" in repr(profile)


def test_trap_has_no_committor_and_no_weight():
    rng = np.random.default_rng(0)
    run = np.concatenate([np.repeat(rng.integers(3, size=300), 10) * 2 + rng.integers(2, size=3000), [9] * 200])
    states = dm.from_arrays(run)
    with pytest.warns(dm.DistmarkovWarning, match="trap"):
        model = dm.fit_latent(dm.count_transitions(states, 1), 4)
    committor = model.committor(0, 5)
    assert np.isnan(committor[-1])
    profile = mean_along_committor(run == 9, states, model, committor)
    assert profile.n_frames.sum() == 3000
    assert not profile.mean.any()


def test_results_are_equal_after_save_and_load(oversampled_chain, tmp_path):
    arrays, states, model, committor = oversampled_chain
    values = dm.from_arrays([array / 10 for array in arrays], columns=["size"], sites=["A:GLY1"])
    for result in (mean_by_state(values, states), mean_along_committor(values, states, model, committor)):
        result.save(tmp_path / type(result).__name__)
        loaded = dm.load(tmp_path / type(result).__name__)
        assert repr(loaded) == repr(result)
        assert loaded.to_xarray().identical(result.to_xarray())
        np.testing.assert_allclose(loaded.to_xarray()["mean"].sel(column="size")[:4], [1, 2, 3, 4])


def test_mean_by_state_rejects_observable_with_fewer_trajectories(oversampled_chain):
    arrays, states, _, _ = oversampled_chain
    with pytest.raises(DistmarkovError, match="same files"):
        mean_by_state(arrays[1:], states)


def test_mean_by_state_rejects_states_without_assigned_frames():
    with pytest.raises(DistmarkovError, match="unassigned"):
        mean_by_state(np.zeros(2), dm.from_arrays(np.array([-1, -1])))


def test_state_means_reject_unvisited_label(oversampled_chain):
    arrays, states, _, _ = oversampled_chain
    with pytest.raises(DistmarkovError, match="no frame is in 11"):
        mean_by_state(arrays, states).of([10, 11])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        pytest.param({"model": np.zeros(4)}, "Expected a model", id="array_as_model"),
        pytest.param({"committor": [0, 0.5, 1]}, "model's 4 states", id="committor_too_short"),
        pytest.param({"committor": [0, 0.5, 1, 2]}, "from 0 to 1", id="committor_above_one"),
    ],
)
def test_profile_rejects_invalid_argument(oversampled_chain, overrides, message):
    arrays, states, model, committor = oversampled_chain
    with pytest.raises(DistmarkovError, match=message):
        mean_along_committor(arrays, states, **({"model": model, "committor": committor} | overrides))


def test_profile_rejects_states_disjoint_from_the_model(oversampled_chain):
    arrays, _, model, committor = oversampled_chain
    with pytest.raises(DistmarkovError, match="was fitted to"):
        mean_along_committor(arrays, dm.from_arrays([array + 1 for array in arrays]), model, committor)


@pytest.fixture(scope="module")
def wide_profile(oversampled_chain):
    """Return a profile of 5,000 helix columns whose names contain mathtext delimiters."""
    arrays, states, model, committor = oversampled_chain
    names = [f"helix $A:{residue}$" for residue in range(5000)]
    values = dm.from_arrays([np.outer(array, np.arange(5000)) / 2e5 for array in arrays], columns=names)
    return mean_along_committor(values, states, model, committor)


def test_few_columns_are_plotted_as_lines(oversampled_chain, wide_profile):
    _, _, model, committor = oversampled_chain
    line = find_artist(plot_along_committor(wide_profile, wide_profile.columns[7:9], label="nm"), r"helix \$A:8\$")
    np.testing.assert_allclose(line.get_xydata(), np.column_stack([committor, model.states * 8 / 2e5]), 1e-6)
    assert len(plot_along_committor(wide_profile, wide_profile.columns[0]).lines) == 1


@pytest.mark.parametrize(
    ("plot", "label"), [(plot_along_committor, "mean"), (plot_secondary_structure, "fraction of time in a helix")]
)
def test_many_columns_are_plotted_as_a_heat_map_with_blank_empty_bins(wide_profile, plot, label):
    ax = plot(wide_profile)
    ax.figure.draw_without_rendering()
    assert np.flatnonzero(~find_artist(ax, label).get_array().mask[0]).tolist() == [0, 3, 6, 9]
    assert len(ax.get_yticklabels()) < 16


def test_plots_reject_columns_absent_from_the_profile(wide_profile):
    with pytest.raises(DistmarkovError, match="no secondary structure"):
        plot_secondary_structure(wide_profile, "strand")
    with pytest.raises(DistmarkovError, match="Unknown column"):
        plot_along_committor(wide_profile, ["helix"])
