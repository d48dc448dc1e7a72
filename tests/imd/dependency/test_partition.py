"""Partitions of systems whose subsystems are known."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.signal import lfilter
from scipy.spatial.distance import squareform

import distmarkov as dm
from distmarkov.imd.dependency import decay, noise_floor, sample
from distmarkov.imd.dependency.contrasts import create_sampling_design
from distmarkov.imd.dependency.grouping import find_linkage_groups
from distmarkov.systems.channels import channel_dimer, weak_coupling
from distmarkov.systems.planted import planted_groups
from tests.strategies import chunking_options, seeds, trajectory_lengths

INSUFFICIENT_DATA_CODES = {"insufficient_frames", "untestable_independence"}


def compute_partition(ens, lag=2, **options):
    return dm.score_dependency(ens, lag).partition(**options)


def get_codes(partition):
    return {diagnostic.code for diagnostic in partition.diagnostics}


def simulate_switch(rng, n_frames, dwell_time, n_states=2):
    return rng.integers(n_states, size=n_frames + 1)[np.cumsum(rng.random(n_frames) < 1 / dwell_time)]


def simulate_ar1(rng, n_frames, correlation_time):
    a = np.exp(-1 / correlation_time)
    return lfilter([np.sqrt(1 - a * a)], [1, -a], rng.normal(size=n_frames + 500))[500:]


@pytest.mark.slow
def test_recovers_planted_groups_of_one_to_ten_sites():
    n_exact = 0
    for seed in range(20):
        ens, expected = planted_groups(range(1, 11), 5000, n_noise_sites=15, seed=seed)
        partition = compute_partition(ens, 5)
        n_exact += partition.subsystems == expected and len(partition.fast_sites) == 15
    assert n_exact >= 19


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ar1", "three_states", "labels"])
@pytest.mark.parametrize(
    "lengths", [[6000], [3000, 2000, 1000, 300, 40], [60] * 150], ids=["single", "unequal", "many_short"]
)
def test_recovers_groups_for_each_signal_kind_and_trajectory_lengths(kind, lengths):
    rng = np.random.default_rng(len(lengths))
    groups = rng.permutation(np.repeat(range(5), [1, 2, 4, 7, 4]))  # group 4 is noise
    trajectories = []
    for n in lengths:
        hidden = [
            simulate_ar1(rng, n, 10 + 5 * k) if kind == "ar1" else simulate_switch(rng, n, 20 + 5 * k, 3)
            for k in range(4)
        ]
        paths = np.column_stack([*hidden, np.zeros(n, int)])[:, groups]
        if kind == "labels":
            is_random = rng.random(paths.shape) < np.where(groups < 4, 0.2, 1)
            trajectories.append(np.where(is_random, rng.integers(3, size=paths.shape), paths))
        else:
            signals = paths if kind == "ar1" else np.cos(np.repeat(2 * paths, 2, axis=1) + np.tile([0, 1.5], 18))
            trajectories.append(signals + rng.normal(0, 0.6, signals.shape))
    sites = np.repeat(range(18), trajectories[0].shape[1] // 18)
    partition = compute_partition(dm.from_arrays(trajectories, sites=sites))
    assert partition.subsystems == sorted(np.flatnonzero(groups == k).tolist() for k in range(4))
    assert partition.fast_sites == np.flatnonzero(groups == 4).tolist()
    assert partition.stability.min() > 0.9
    assert partition.warnings == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_trajectories", "n_frames", "dwell_frames", "common_start"),
    [(1, 2000, 200, False), (5, 400, 200, False), (5, 400, 200, True), (20, 200, 400, True)],
)
def test_thirty_switches_with_ten_transitions_are_not_merged(n_trajectories, n_frames, dwell_frames, common_start):
    options = {
        "n_trajectories": n_trajectories,
        "dwell_frames": dwell_frames,
        "common_start": common_start,
        "noise": 0.2,
    }
    results = [compute_partition(planted_groups([1] * 30, n_frames, seed=seed, **options)[0], 5) for seed in range(20)]
    assert sum(len(result.slow_sites) - len(result.subsystems) for result in results) < 10
    assert all((result.coupling >= result.threshold).any() for result in results)  # the threshold alone would merge
    assert sum("untestable_independence" in get_codes(result) for result in results) >= 15


def test_common_relaxation_neither_creates_nor_hides_coupling():
    rng = np.random.default_rng(0)
    states = [
        (np.arange(n)[:, None] > rng.exponential(40, 6))[:, [0, 1, 2, 3, 4, 5, 5]] for n in rng.integers(100, 300, 60)
    ]
    for trajectories in (states, [rows + rng.normal(0, 0.1, rows.shape) for rows in states]):
        assert compute_partition(dm.from_arrays(trajectories)).subsystems == [[0], [1], [2], [3], [4], [5, 6]]


def test_difference_between_labelled_starts_is_not_coupling():
    rng = np.random.default_rng(0)
    starts = np.tile([0, 1], 30)
    trajectories = [(np.cumsum(rng.random((100, 4)) < 0.003, axis=0) + start) % 2 for start in starts]
    assert compute_partition(dm.from_arrays(trajectories, starts=starts)).subsystems == [[0], [1], [2], [3]]
    assert compute_partition(dm.from_arrays(trajectories, starts=range(60))).subsystems == [[0, 1, 2, 3]]


@pytest.mark.slow
def test_coincident_rare_events_neither_create_nor_hide_coupling():
    rng = np.random.default_rng(0)
    events = np.abs(np.arange(5000)[:, None] - rng.integers(5000, size=60)) < 40
    frames = np.column_stack([events, *[simulate_switch(rng, 5000, 40)] * 2]) + rng.normal(0, 0.05, (5000, 62))
    assert [sites for sites in compute_partition(dm.from_arrays([frames])).subsystems if sites[1:]] == [[60, 61]]


def test_detects_couplings_whose_dependency_score_is_zero():
    rng = np.random.default_rng(0)
    a, b, c = (simulate_ar1(rng, 30_000, 10) for _ in range(3))
    # Two noisy copies of a process score 0 if it has sqrt(2) - 1 of their variance; so do equally slow mixtures.
    noisy_copies = a[:, None] + rng.normal(0, 2**0.25, (30_000, 2))
    dependency = dm.score_dependency(dm.from_arrays([np.column_stack([noisy_copies, b, b + 0.5 * c])]), 2)
    assert dependency.normalized.max() < 0.05
    assert dependency.partition().subsystems == [[0, 1], [2, 3]]


@pytest.mark.slow
def test_coupled_rates_merge_only_if_large_and_significant():
    weak, strong = (dm.score_dependency(weak_coupling(coupling).sample(50_000), 1) for coupling in (0.01, 0.05))
    assert strong.partition().subsystems == [["A", "B"]]
    partition = weak.partition()
    assert partition.significant[0, 1]
    assert partition.subsystems == [["A"], ["B"]]
    assert weak.partition(threshold=0.01).kept[0, 1]
    assert len(compute_partition(channel_dimer(0).sample(100_000), 1).subsystems) == 10


@pytest.mark.slow
def test_pentapeptide_residues_are_separate_subsystems(pentapeptide):
    for lag in (2, 5, 20):
        partition = compute_partition(pentapeptide, lag)
        assert (partition.subsystems, sorted(partition.fast_sites), partition.warnings) == ([[2], [3], [4]], [1, 5], [])
    assert max(len({2, 3, 4} & set(sites)) for sites in compute_partition(pentapeptide, 1).subsystems) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("n_copies", "n_trajectories", "stride"), [(12, 1, 1), (4, 3, 3), (2, 6, 6), (3, 12, 1)])
def test_independent_pentapeptide_copies_are_not_merged(pentapeptide, n_copies, n_trajectories, stride):
    sources = list(pentapeptide)
    trajectories = [
        np.hstack([sources[(index + stride * copy) % 12] for copy in range(n_copies)])
        for index in range(n_trajectories)
    ]
    sites = [10 * copy + site for copy in range(n_copies) for site in pentapeptide.sites]
    partition = compute_partition(dm.from_arrays(trajectories, sites=sites), 5)
    assert len(partition.slow_sites) > 2 * n_copies  # in a single trajectory, a residue may make no transition
    assert all(len({site // 10 for site in sites}) == 1 for sites in partition.subsystems)


def test_coupled_chain_is_one_subsystem_unless_options_split_it():
    rng = np.random.default_rng(0)
    links = np.column_stack([simulate_ar1(rng, 10_000, 5) for _ in range(9)]) * [1, 1, 1, 1, 0.75, 1, 1, 1, 1]
    dependency = dm.score_dependency(dm.from_arrays([links[:, 1:] + links[:, :-1]]), 2)
    default, halves = dependency.partition(), dependency.partition(n_subsystems=2)
    assert default.subsystems == [list(range(8))]
    assert "no_decomposition" in get_codes(default)
    assert halves.subsystems == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert "does not decompose cleanly" in repr(halves)
    assert len(dependency.partition(n_subsystems=8).subsystems) == 8
    assert len(dependency.partition(threshold=0.9).subsystems) == 8


def test_forced_split_of_one_group_is_unstable():
    partition = compute_partition(planted_groups([8], 3000, noise=1, dwell_frames=30)[0], n_subsystems=3)
    assert partition.stability.mean() < 0.8
    assert "unstable_partition" in get_codes(partition)


@pytest.mark.parametrize("kind", ["features", "states"])
def test_detects_subsystem_coupling_that_no_pair_of_sites_has(kind):
    rng = np.random.default_rng(0)
    if kind == "features":  # site 2 is the small difference between sites 0 and 1
        common, difference = simulate_ar1(rng, 30_000, 10), simulate_ar1(rng, 30_000, 10)
        frames = np.column_stack([common + 0.1 * difference, common - 0.1 * difference, difference])
    else:  # site 2 is the XOR of sites 0 and 1, which are fast and mostly equal
        common, difference = simulate_switch(rng, 30_000, 1.6), simulate_switch(rng, 30_000, 10, 6) == 0
        frames = np.column_stack([common, common ^ difference, difference])
    partition = compute_partition(dm.from_arrays([frames]), 1)
    assert partition.subsystems == [[0, 1], [2]]
    assert partition.coupling[2].max() < 0.1 < 0.7 < partition.between[0, 1]
    assert "coupled_subsystems" in get_codes(partition)


@pytest.mark.slow
def test_large_subsystem_is_independent_of_band_and_batch_sizes(monkeypatch):
    ens, expected = planted_groups([60, 3], 3000, dwell_frames=20)
    default = compute_partition(ens)
    monkeypatch.setattr(sample, "_MAX_BAND_VALUES", 30_000)
    monkeypatch.setattr(noise_floor, "_BATCH_SIGNALS", 7)
    banded = compute_partition(ens)
    assert default.subsystems == banded.subsystems == expected
    np.testing.assert_allclose(banded.coupling, default.coupling, atol=1e-4)
    assert not default.between_significant.any()


@pytest.mark.parametrize("n_frames", [2, 3, 8, 30])
def test_very_few_frames_are_reported_as_insufficient(n_frames):
    random_walk = np.random.default_rng(0).normal(size=(n_frames, 20)).cumsum(axis=0)
    for ens in (
        dm.from_arrays([random_walk], sites=np.repeat(range(5), 4)),
        dm.from_arrays([random_walk]),
        dm.from_arrays([random_walk > 0]),
    ):
        partition = compute_partition(ens, 1)
        assert get_codes(partition) & INSUFFICIENT_DATA_CODES
        assert len(partition.slow_sites) + len(partition.fast_sites) == len(ens.site_columns)


@pytest.mark.parametrize("kind", ["features", "states"])
def test_faint_slow_sites_are_distinguished_from_fast_sites_by_decay(kind):
    rng, n = np.random.default_rng(0), 60_000
    faint, distinct = (2.0 * simulate_switch(rng, n, 200) - 1 for _ in range(2))
    # Sites 0 and 1 have the only copies of a process, and site 3 is a faint copy of site 2. The others are fast.
    slow = np.column_stack([faint, faint, distinct, distinct]) + rng.normal(size=(n, 4)) * [2.7, 2.7, 0.2, 2.7]
    frames = np.column_stack([slow, *(simulate_ar1(rng, n, time) for time in (2, 2.3, 0.01))])
    dependency = dm.score_dependency(dm.from_arrays([frames if kind == "features" else frames > 0]), 5)
    values = dependency.bases.values[[0, 1, 3, 5], 0]
    assert decay.MIN_FAINT_VALUE < values.min() < values.max() < noise_floor.MIN_SLOW_VALUE
    partition = dependency.partition()
    assert (partition.subsystems, partition.fast_sites) == ([[0, 1], [2]], [3, 4, 5, 6])


def test_decay_of_wide_data_reads_fraction_of_frames(monkeypatch):
    rng, read_sizes = np.random.default_rng(0), []
    ens = dm.from_arrays([np.column_stack([simulate_ar1(rng, 40_000, 2) for _ in range(4)])])
    ens = ens.map(lambda rows: read_sizes.append(len(rows)) or rows, ens.columns, np.float64)
    dependency = dm.score_dependency(ens, 5)
    read_sizes.clear()
    monkeypatch.setattr(decay, "_MIN_READ_VALUES", 1)
    assert len(dependency.partition().fast_sites) == 4
    assert sum(read_sizes) == pytest.approx(40_000 / 8, rel=0.05)


def test_rules_for_unassigned_frames_share_no_checkpoint_and_survive_loading(tmp_path):
    rng = np.random.default_rng(0)
    filled = np.repeat(np.column_stack([simulate_switch(rng, 2_000, 10) for _ in range(2)])[:, [0, 0, 1]], 2, axis=0)
    filled = np.vstack([filled, filled[-1]])
    rows = filled.copy()
    rows[1::2, 1] = -1  # no frame pair of site 1 is assigned
    ens = dm.from_arrays([rows], store=tmp_path / "states")
    for options, reference, expected in 2 * [({}, filled, [[0, 1], [2]]), ({"unassigned": "split"}, rows, [[0], [2]])]:
        dm.score_dependency(ens, 2, checkpoint=tmp_path / "tiles", **options).save(tmp_path / "dependency")
        loaded = dm.load(tmp_path / "dependency")
        expected_matrix = dm.score_dependency(dm.from_arrays([reference]), 2, unassigned="split").matrix
        np.testing.assert_allclose(loaded.matrix, expected_matrix)
        assert loaded.partition().subsystems == expected


def test_white_noise_has_no_subsystem():
    partition = compute_partition(planted_groups([], 2000, n_noise_sites=20)[0])
    assert (partition.subsystems, len(partition.fast_sites)) == ([], 20)
    assert "No site has a slow process" in repr(partition)


def test_single_slow_site_is_reported_as_not_decomposing():
    ens, _ = planted_groups([1], 5000, dwell_frames=20)
    assert "only site" in " ".join(compute_partition(ens).warnings)


def test_identical_trajectories_are_reported_as_insufficient():
    trajectory = planted_groups([2], 5000)[0][0]
    assert get_codes(compute_partition(dm.from_arrays([trajectory, trajectory]))) & INSUFFICIENT_DATA_CODES


@settings(max_examples=8)
@given(chunking_options)
def test_partition_is_independent_of_chunking(chunking):
    ens, _ = planted_groups([1, 2, 3], 500, n_trajectories=3, dwell_frames=30)
    dependency = dm.score_dependency(ens, 12)
    expected = dependency.partition()
    with dm.configure(**chunking | {"block_frames": chunking["block_frames"] + 5}):
        actual = dependency.partition()
    assert (actual.subsystems, actual.stability.tolist()) == (expected.subsystems, expected.stability.tolist())
    np.testing.assert_allclose(actual.coupling, expected.coupling, atol=1e-5)


@given(trajectory_lengths, st.integers(1, 40), st.integers(4, 300), seeds)
def test_sampling_design_is_bounded_and_removes_mean_of_each_start(lengths, lag, size, seed):
    lengths, rng = np.array([*lengths * 5, 41, 41]), np.random.default_rng(seed)
    design = create_sampling_design(lengths, rng.integers(3, size=len(lengths)), lag, size)
    trajectory_indices = np.repeat(np.arange(len(lengths)), lengths)
    assert 0 < len(design.rows) <= 2 * size
    assert np.array_equal(trajectory_indices[design.rows], trajectory_indices[design.rows + lag])
    # The contrasts are an orthonormal basis of the residuals about the mean of each (start, time).
    values = rng.normal(size=len(design.rows))
    _, groups, counts = np.unique(design.starts * 1000 + design.times, return_inverse=True, return_counts=True)
    groups = np.unique(np.where(counts[groups] > 1, groups, -2 - design.starts), return_inverse=True)[1]
    residuals = values - (np.bincount(groups, values) / np.bincount(groups))[groups]
    contrasts = design.compute_contrasts(values[None])
    assert np.sum(contrasts**2) == pytest.approx(np.sum(residuals**2))
    assert contrasts.shape == (1, len(design.get_contrast_trajectories()))


@given(seeds, st.integers(2, 12), st.integers(1, 12))
def test_linkage_groups_equal_scipy_cut_tree(seed, n_sites, n_groups):
    similarity, n_groups = np.random.default_rng(seed).random(n_sites * (n_sites - 1) // 2), min(n_sites, n_groups)
    expected = cut_tree(linkage(1 - similarity, "average"), n_groups)[:, 0]
    actual = find_linkage_groups(squareform(similarity), np.ones((n_sites, n_sites), bool), n_groups)
    assert actual.tolist() == expected.tolist()


def test_loaded_dependency_gives_same_partition_only_for_same_frames(tmp_path):
    features, expected = planted_groups([3, 2], 4000, n_noise_sites=1, dwell_frames=30)
    states = dm.from_arrays([7 * (features[0] > 0)], sites=features.sites, store=tmp_path / "states")
    for ens in (features, states):
        dependency = dm.score_dependency(ens, 2)
        dependency.save(tmp_path / "dependency")
        loaded = dm.load(tmp_path / "dependency")
        assert repr(loaded) == repr(dependency)
        assert loaded.to_xarray().identical(dependency.to_xarray())
        assert loaded.to_xarray().normalized.dims == ("site", "other_site")
        if ens is features:
            with pytest.raises(dm.DistmarkovError, match=r"partition\(ens="):
                loaded.partition()
            with pytest.raises(dm.DistmarkovError, match="differs"):
                loaded.partition(ens=replace(features, lengths=np.array([2000, 2000])))
        loaded.partition(ens=features if ens is features else None).save(tmp_path / "partition")
        partition = dm.load(tmp_path / "partition")
        assert partition.subsystems == expected
        assert partition.to_xarray().identical(dependency.partition().to_xarray())
    shutil.rmtree(tmp_path / "states")
    dm.from_arrays([7 * (features[0] < 0)], sites=features.sites, store=tmp_path / "states")
    with pytest.raises(dm.DistmarkovError, match="recreated"):
        loaded.partition()


def test_empty_partition_round_trips_through_storage(tmp_path):
    compute_partition(planted_groups([], 500, n_noise_sites=2)[0]).save(tmp_path / "empty")
    assert dm.load(tmp_path / "empty").to_xarray().sizes["slow_site"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param({"n_subsystems": 3}, "only 2 of the 4 sites", id="more_subsystems_than_slow_sites"),
        pytest.param({"n_subsystems": 0}, "1 or more", id="zero_subsystems"),
        pytest.param({"threshold": 2}, "from 0 to 1", id="threshold_above_one"),
        pytest.param({"threshold": float("nan")}, "from 0 to 1", id="nan_threshold"),
        pytest.param({"seed": -1}, "seed", id="negative_seed"),
    ],
)
def test_partition_rejects_invalid_option(options, message):
    dependency = dm.score_dependency(planted_groups([2], 1000, n_noise_sites=2)[0], 1)
    with pytest.raises(dm.DistmarkovError, match=message):
        dependency.partition(**options)


def test_planted_groups_rejects_zero_dwell_time():
    with pytest.raises(dm.DistmarkovError, match="dwell"):
        planted_groups([1], dwell_frames=0)
