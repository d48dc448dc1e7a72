"""Fitting of subsystems, against separate fits of each and against brute force."""

from collections import Counter
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st

import distmarkov as dm
from distmarkov.diagnostics import collect_diagnostics
from distmarkov.errors import TooLargeError
from distmarkov.imd.product import discretization, fit, fit_discretization, fit_imd, fit_imd_states, joint_states
from distmarkov.systems.chains import sample_chain
from distmarkov.systems.channels import tetramer
from distmarkov.systems.scenarios import sample_glauber_ring
from tests.strategies import chunking_options, seeds

SUBSYSTEMS = [["b"], ["a", "c"]]


def simulate_switch(flip_probability, n_frames, seed):
    matrix = [[1 - flip_probability, flip_probability], [flip_probability, 1 - flip_probability]]
    return sample_chain(matrix, n_frames, seed)


def fill_gaps(rows):
    filled = rows.copy()
    for t, column in np.argwhere(rows < 0):
        if t and rows[t:, column].max() >= 0:
            filled[t, column] = filled[t - 1, column]
    return filled


@pytest.fixture(scope="module")
def features():
    """Return interleaved columns in which the sites a and c follow one switch, b follows another, and d is noise."""
    rng = np.random.default_rng(0)
    slow, fast = simulate_switch(0.01, 30_000, 1), simulate_switch(0.03, 30_000, 2)
    rows = np.column_stack([slow, fast, 0 * slow, -slow, 2 * fast]) + 0.1 * rng.normal(size=(30_000, 5))
    return dm.from_arrays(np.split(rows.astype(np.float32), [9_000, 20_000]), dt="1 ns", sites=list("abdcb"))


def assert_same_models(actual_imd, expected_imd):
    for actual, expected in zip(actual_imd.models, expected_imd.models, strict=True):
        np.testing.assert_array_equal(actual.states, expected.states)
        np.testing.assert_array_equal(actual.counts.by_fold.toarray(), expected.counts.by_fold.toarray())
        np.testing.assert_allclose(actual.transition_matrix, expected.transition_matrix)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::distmarkov.diagnostics.DistmarkovWarning")
@given(seeds, chunking_options, st.integers(1, 5), st.booleans(), st.sampled_from(["milestone", "split"]))
def test_joint_state_counts_match_brute_force(seed, chunking, lag, is_pooled, unassigned):
    rng = np.random.default_rng(seed)
    trajectories = [rng.choice([-1, 0, 7, 2**31 - 1], (n, 5), p=[0.02, 0.58, 0.2, 0.2]) for n in (90, 3, 150)]
    subsystems, pool = [[3, 0], [2], [1, 4]], [[0, 2]] if is_pooled else None
    with dm.configure(**chunking):
        imd = fit_imd(dm.from_arrays(trajectories), subsystems, lag, pool=pool, n_samples=0, unassigned=unassigned)
    if unassigned == "milestone":
        trajectories = list(map(fill_gaps, trajectories))
    for index, model in enumerate(imd.models):
        expected = Counter(
            (tuple(rows[t, sites]), tuple(rows[t + lag, sites]))
            for sites in (subsystems[::2] if is_pooled and index != 1 else [subsystems[index]])
            for rows in trajectories
            for t in range(len(rows) - lag)
            if rows[t : t + lag + 1, sites].min() >= 0
        )
        labels = [tuple(row) for row in imd.joint_states.get_site_labels(index, model.counts.states)]
        assert labels == sorted(labels)
        assert model.counts.unassigned == unassigned
        assert {(labels[i], labels[j]): count for (i, j), count in model.counts.matrix.todok().items()} == expected


def test_queries_use_original_site_labels():
    gates = tetramer().sample(200_000, seed=1)[0]
    ens = dm.from_arrays([10 + 5 * gates], dt="0.1 ms", sites=list("wxyz"))
    imd = fit_imd(ens, [["z", "w"], ["x"], ["y"]], 1)
    assert imd.joint_states.combinations[0].tolist() == [[10, 10], [10, 15], [15, 10], [15, 15]]
    assert imd.models[1].states.tolist() == [10, 15]
    frequency = np.mean((gates[:, 3] == 1) & (gates[:, 0] == 0))
    for state in ({"z": 15, "w": 10}, [(15, 10), None, None], [2, None, None], [[(15, 10)], [10, 15], None]):
        assert imd.stationary_probability(state) == pytest.approx(frequency, rel=1e-3)
    histograms = [np.bincount(n_open) / len(gates) for n_open in (gates[:, 0] + gates[:, 3], gates[:, 1], gates[:, 2])]
    np.testing.assert_allclose(imd.how_many(15), reduce(np.convolve, histograms), rtol=5e-3)
    np.testing.assert_allclose(24 * imd.relaxation(10, {15: 1}, ["4 ms", "8 ms"]), [10.748, 15.430], rtol=0.06)
    sample = imd.sample(3, start={"z": 15, "w": 10, "x": 10, "y": 15})
    assert (sample.sites, sample[0][0].tolist()) == (list("zwxy"), [15, 10, 10, 15])
    new_states = dm.from_arrays([np.array([[10, 10, 15, 15], [11, 10, 10, 10]])], sites=list("wxyz"))
    assert imd.assign(new_states)[0].tolist() == [[2, 10, 15], [-1, 10, 10]]
    with pytest.raises(dm.DistmarkovError, match="have 3 columns in ens"):
        imd.assign(dm.from_arrays([np.zeros((2, 5), int)], sites=list("wwxyz")))


def test_wide_subsystem_has_only_visited_states():
    identical_columns = np.repeat(simulate_switch(0.05, 5_000, 0)[:, None], 100, axis=1)
    imd = fit_imd(dm.from_arrays([identical_columns]), [range(100)], 1)
    assert imd.shape == (2,)
    assert imd.how_many(1)[[0, 100]].sum() == pytest.approx(1)


def test_rejects_subsystem_with_too_many_joint_states(monkeypatch):
    monkeypatch.setattr(joint_states, "MAX_JOINT_STATES", 50)
    with pytest.raises(TooLargeError, match="over 50 joint states"):
        fit_imd(dm.from_arrays([np.random.default_rng(0).integers(2, size=(500, 20))]), [range(20)], 1)


@pytest.mark.parametrize(("method", "fit_projection"), [("tica", dm.fit_tica), ("vamp", dm.fit_vamp)])
def test_models_of_features_equal_separate_fits(features, method, fit_projection):
    imd = fit_imd(features, SUBSYSTEMS, "2 ns", method=method)
    states = np.concatenate(list(imd.assign(features)))
    for index, sites in enumerate(SUBSYSTEMS):
        subsystem_features = features.select_sites(sites)
        projection = fit_projection(subsystem_features, 2)
        np.testing.assert_allclose(imd.discretization.projections[index].weights, projection.weights, rtol=1e-8)
        points = np.concatenate(list(projection.transform(subsystem_features)))
        labels = np.linalg.norm(points[:, None] - imd.discretization.centers[index], axis=2).argmin(axis=1)
        np.testing.assert_array_equal(states[:, index], labels)
        msm = dm.fit_msm(dm.count_transitions(dm.from_arrays(np.split(labels, [9_000, 20_000])), 2))
        np.testing.assert_allclose(imd.models[index].transition_matrix, msm.transition_matrix)
    rates = -np.log([0.98, 0.94, 0.98 * 0.94])
    np.testing.assert_allclose(imd.timescales(3), 1 / rates, rtol=0.12)
    assert imd.processes(3).subsystems == [[1], [0], [0, 1]]
    assert imd.stationary_probability({"c": range(10)}) == imd.stationary_probability([None, range(10)])
    assert (imd.warnings, imd.converged) == ([], True)


@pytest.mark.slow
@pytest.mark.integration
def test_cluster_reproduces_local_models(features, cluster):
    expected = fit_imd(features, SUBSYSTEMS, 2, n_clusters=[4, 6])
    assert expected.shape == (4, 6)
    with Client(cluster):
        assert_same_models(fit_imd(features, SUBSYSTEMS, 2, n_clusters=[4, 6]), expected)


@pytest.mark.slow
def test_models_are_independent_of_chunking_bands_and_storage(features, tmp_path, monkeypatch):
    expected = fit_imd(features, SUBSYSTEMS, 2, n_clusters=[4, 6])
    monkeypatch.setattr(discretization, "_MAX_BAND_BYTES", 1)
    with dm.configure(block_frames=701, task_frames=7_001, chunk_shape=(4_000, 2)):
        stored_features = dm.store_ensemble(features, tmp_path / "features.zarr")
        state_map = fit_discretization(stored_features, SUBSYSTEMS, 2, n_clusters=[4, 6])
        state_map.assign(stored_features, tmp_path / "states.zarr")
    states = dm.open_ensemble(tmp_path / "states.zarr")
    assert_same_models(fit_imd_states(state_map, states, 2), expected)
    with pytest.raises(dm.DistmarkovError, match="not assigned by this discretisation"):
        fit_imd_states(fit_discretization(features, SUBSYSTEMS, 2, n_clusters=3), states, 2)
    with pytest.raises(dm.DistmarkovError, match="other features"):
        state_map.assign(replace(features, columns=list("vwxyz")))


def test_all_subsystems_share_two_passes(features):
    read_sizes = []
    ens = features.map(lambda rows: read_sizes.append(len(rows)) or rows, features.columns, np.float32, features.sites)
    fit_imd(ens, [["a"], ["b"], ["c"]], 1, n_samples=0)
    assert sum(read_sizes) == pytest.approx(2 * features.n_frames, rel=0.01)


def test_pooled_subunits_share_states_and_counts():
    switches = np.column_stack([simulate_switch(0.02, 20_000, seed) for seed in range(3)])
    rows = switches + 0.05 * np.random.default_rng(0).normal(size=switches.shape)
    imd = fit_imd(dm.from_arrays([rows]), [[0], [1], [2]], 1, pool=True, n_clusters=2, n_components=5)
    expected = dm.count_transitions(dm.from_arrays(list(switches.T)), 1).matrix.toarray()
    for model in imd.models:
        np.testing.assert_array_equal(model.counts.matrix.toarray(), expected)
    assert len(set(imd.timescales(3))) == 1
    assert imd.discretization.projections[2].columns == ["2"]


@pytest.fixture
def undersampled_states():
    """Return six sites, of which all but the first are undersampled, each for another reason."""
    times = np.arange(4_000)
    one_transition, three_transitions = times >= 1_500, times // 1_000 % 2
    absorbed = np.where(times < 3_900, simulate_switch(0.1, 4_000, 1), 5)
    columns = [simulate_switch(0.1, 4_000, 0), one_transition, three_transitions, 0 * times, times, absorbed]
    return dm.from_arrays([np.column_stack(columns)])


def test_undersampled_subsystems_give_one_diagnostic_per_cause(undersampled_states):
    with collect_diagnostics() as issued:
        imd = fit_imd(undersampled_states, [[site] for site in range(6)], 1)
    assert imd.shape == (2, 1, 2, 1, 1, 2)
    assert imd.sufficiency.undersampled == [1, 2, 3, 4, 5]
    assert issued == imd.diagnostics
    assert [(diagnostic.code, diagnostic.values) for diagnostic in issued] == [
        ("insufficient_transitions", {"subsystems": [1, 2, 3, 4], "crossings": 0}),
        ("disconnected_states", {"subsystems": [5], "dropped_fraction": pytest.approx(0.025)}),
    ]
    for fragment in ["held in state 1", "subsystem 3 (3): never leaves", "subsystem 4 (4)", "and 1 more"]:
        assert fragment in imd.warnings[0]
    assert imd.processes(1).subsystems == [[2]]


def test_unconverged_and_large_models_give_one_diagnostic_per_cause(monkeypatch):
    fit_model = fit.fit_subsystem_model
    monkeypatch.setattr(fit, "fit_subsystem_model", lambda *arguments: replace(fit_model(*arguments), converged=False))
    monkeypatch.setattr(fit, "MAX_RESAMPLED_STATES", 2)
    ens = dm.from_arrays([np.random.default_rng(0).integers([3, 2, 4], size=(2_000, 3))])
    with collect_diagnostics() as issued:
        fit_imd(ens, [[0], [1], [2]], 1, n_samples=20)
    actual = [(diagnostic.code, diagnostic.values["subsystems"]) for diagnostic in issued]
    assert actual == [("not_converged", [0, 1, 2]), ("size_limit", [0, 2])]


def test_strongly_coupled_ring_is_rejected_before_counting(monkeypatch):
    ens = dm.from_arrays(list(sample_glauber_ring(24, 0.6, 6_000, 10, np.random.default_rng(0))))
    monkeypatch.delattr(fit, "count_pools")
    with pytest.raises(TooLargeError, match="24 columns visits over 3,000 joint states"):
        fit_imd(ens, [range(24)], 10)


def test_constant_features_give_one_state(features):
    trajectories = [np.column_stack([rows[:, 0], np.full(len(rows), 0.3)]) for rows in features]
    with pytest.warns(dm.DistmarkovWarning, match=r"subsystem 1 \(1\): never leaves"):
        assert fit_imd(dm.from_arrays(trajectories), [[0], [1]], 1).shape == (20, 1)


def test_different_lags_give_models_but_reject_product_queries(features):
    imd = fit_imd(features, SUBSYSTEMS, [1, "4 ns"])
    assert [model.lag for model in imd.models] == [1, 4]
    assert imd.models[1].timescales(1) == pytest.approx(49.5, rel=0.12)
    assert "1 frame (1 ns), 4 frames" in repr(imd)
    for query in [
        imd.timescales,
        imd.operator,
        lambda: imd.sample(5),
        lambda: imd.transition_matrix,
        lambda: imd.lump_by_count(0),
        lambda: imd.relaxation(0, {0: 1}, 4),
        lambda: imd.lump({"a": 0}),
    ]:
        with pytest.raises(dm.DistmarkovError, match="different lags"):
            query()


def test_pentapeptide_timescales_match_reference_values(pentapeptide):
    imd = fit_imd(pentapeptide, [[2], [3], [4]], 5)
    np.testing.assert_allclose(imd.timescales(3, "ns"), [4.65, 4.53, 2.78], rtol=0.15)
    np.testing.assert_allclose([model.timescales(1, "ns")[0] for model in imd.models], [2.68, 4.43, 4.36], rtol=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param({"part": ["a", "b"]}, "list of lists", id="flat_list_of_sites"),
        pytest.param({"part": []}, "no subsystem", id="no_subsystem"),
        pytest.param({"part": [["a"], []]}, "one or more sites", id="empty_subsystem"),
        pytest.param({"part": [["a"], ["a", "b"]]}, "more than once: a", id="duplicate_site"),
        pytest.param({"part": [["e"]]}, "no site 'e'", id="unknown_site"),
        pytest.param({"n_clusters": [2, 3, 4]}, "each of the 2", id="too_many_option_values"),
        pytest.param({"n_clusters": 10**6}, "limit", id="too_many_clusters"),
        pytest.param({"n_components": 0}, "1 or more", id="zero_components"),
        pytest.param({"unassigned": "drop"}, "Unknown unassigned", id="unknown_rule"),
        pytest.param({"method": "pca"}, "Unknown method", id="unknown_method"),
        pytest.param({"pool": [0, 1]}, "lists of subsystem indices", id="flat_pool"),
        pytest.param({"pool": [[0, 2]]}, "from 0 to 1", id="pool_index_out_of_range"),
        pytest.param({"pool": True, "lag": [1, 2]}, "different lags", id="pool_of_different_lags"),
        pytest.param(
            {"part": [["a"], ["b"]], "pool": True}, "different numbers of columns", id="pool_of_unequal_widths"
        ),
    ],
)
def test_fit_imd_rejects_invalid_argument(features, arguments, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        fit_imd(features, **{"part": SUBSYSTEMS, "lag": 1} | arguments)


@pytest.mark.parametrize(
    ("fit_model", "message"),
    [
        pytest.param(lambda ens: fit_imd(ens, [[0]], 1, n_clusters=5), "apply to features", id="clustering_option"),
        pytest.param(lambda ens: fit_imd(ens, [[0, 1]], 1), "-1 in every frame", id="unassigned_subsystem"),
        pytest.param(lambda ens: fit_imd_states(None, ens, 1), "result of fit_discretization", id="no_discretization"),
    ],
)
def test_fit_of_states_rejects_invalid_argument(fit_model, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        fit_model(dm.from_arrays([np.array([[0, -1], [1, -1], [0, -1]])]))


def test_models_round_trip_through_storage(features, tmp_path):
    for ens, subsystems in [(features, SUBSYSTEMS), (tetramer().sample(20_000), [["gate1", "gate2"], ["gate3"]])]:
        imd = fit_imd(ens, subsystems, 2)
        imd.save(tmp_path / ens.kind)
        loaded = dm.load(tmp_path / ens.kind)
        assert_same_models(loaded, imd)
        np.testing.assert_array_equal(loaded.assign(ens)[0], imd.assign(ens)[0])
        np.testing.assert_array_equal(loaded.processes(3).upper, imd.processes(3).upper)
        assert loaded.to_xarray().identical(imd.to_xarray())
        for attribute in ("discretization", "joint_states", "sufficiency"):
            assert repr(getattr(loaded, attribute)) == repr(getattr(imd, attribute))
        assert repr(loaded) == repr(imd)
