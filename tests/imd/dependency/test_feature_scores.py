"""Dependency scores of features and the site reduction, against deeptime and brute force."""

from itertools import combinations

import numpy as np
import pytest
from deeptime.decomposition import VAMP
from distributed import Client
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

import distmarkov as dm
from distmarkov.errors import TooLargeError
from distmarkov.imd import reduce_sites
from distmarkov.imd.dependency import feature_tiles, matrix
from tests.strategies import chunking_options, seeds, trajectory_lengths

SITES = ["a", "b", "a", "c", "d", "b", "a", "e", "d"]  # unequal widths, and no site has adjacent columns


def simulate_mixed_features(lengths, width=9, seed=0):
    rng = np.random.default_rng(seed)
    mixing = np.eye(width) + 0.4 * rng.normal(size=(width, width))
    decays = np.linspace(0.1, 0.95, width)
    return [
        np.column_stack([lfilter([1], [1, -a], rng.normal(size=n + 1))[1:] for a in decays]) @ mixing for n in lengths
    ]


def extract_centered_pairs(trajectories, lag):
    x, y = np.vstack([rows[:-lag] for rows in trajectories]), np.vstack([rows[lag:] for rows in trajectories])
    return x - x.mean(axis=0), y - y.mean(axis=0)


def compute_singular_functions(x, y):
    """Compute the singular values and functions by orthonormalising the frames, without a covariance matrix."""
    x, y = (u[:, s > 1e-6 * s[0]] for u, s, _ in (np.linalg.svd(z, full_matrices=False) for z in (x, y)))
    left, values, right = np.linalg.svd(x.T @ y)
    return values, x @ left, y @ right.T


def score_by_brute_force(ens, lag, exponent, rank=None):
    x, y = extract_centered_pairs(list(ens), lag)
    bases = [compute_singular_functions(x[:, columns], y[:, columns]) for columns in ens.site_columns.values()]
    site_scores = np.array([np.sum(values[:rank] ** exponent) for values, _, _ in bases])
    dependency = np.zeros((len(bases), len(bases)))
    for i, j in combinations(range(len(bases)), 2):
        functions = (np.hstack([bases[i][side][:, :rank], bases[j][side][:, :rank]]) for side in (1, 2))
        joint_score = np.sum(compute_singular_functions(*functions)[0] ** exponent)
        dependency[i, j] = dependency[j, i] = abs(site_scores[i] + site_scores[j] - joint_score)
    return site_scores, dependency


@pytest.mark.parametrize("exponent", [1, 2])
def test_scores_equal_deeptime_vamp_of_each_pair(exponent):
    trajectories = simulate_mixed_features([700, 400])
    ens = dm.from_arrays(trajectories, sites=SITES)

    def score_sites(*sites):
        arrays = [np.ascontiguousarray(rows[:, ens.get_site_columns(sites)]) for rows in trajectories]
        return VAMP(lagtime=3).fit_fetch(arrays).score(exponent) - 1

    dependency = dm.score_dependency(ens, 3, f"vamp{exponent}")
    assert dependency.sites == list("abcde")
    for (i, a), (j, b) in combinations(enumerate(dependency.sites), 2):
        expected = abs(score_sites(a) + score_sites(b) - score_sites(a, b))
        assert dependency.matrix[i, j] == dependency.matrix[j, i] == pytest.approx(expected, abs=1e-9)
        assert dependency.normalized[i, j] == pytest.approx(expected / min(score_sites(a), score_sites(b)), abs=1e-8)
    assert not dependency.matrix.diagonal().any()
    assert not dependency.normalized.diagonal().any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::distmarkov.diagnostics.InputWarning")
@settings(max_examples=20)
@given(
    trajectory_lengths,
    st.integers(1, 30),
    chunking_options,
    st.integers(1, 9),
    st.sampled_from([1, 2]),
    st.sampled_from([None, 1, 2]),
    seeds,
)
def test_scores_are_independent_of_chunking_and_band_width(lengths, lag, chunking, band_width, exponent, rank, seed):
    assume(sum(max(0, n - lag) for n in lengths) > 25)
    ens = dm.from_arrays(simulate_mixed_features(lengths, seed=seed), sites=SITES)
    chunking["block_frames"] += 10
    with dm.configure(**chunking), pytest.MonkeyPatch.context() as patch:
        patch.setattr(feature_tiles, "MAX_BAND_COLUMNS", band_width)
        dependency = dm.score_dependency(ens, lag, f"vamp{exponent}", rank=rank)
    expected_scores, expected_matrix = score_by_brute_force(ens, lag, exponent, rank)
    np.testing.assert_allclose(dependency.site_scores, expected_scores, atol=1e-8)
    np.testing.assert_allclose(dependency.matrix, expected_matrix, atol=1e-7)


@pytest.mark.parametrize("exponent", [1, 2])
def test_rank_deficient_and_badly_scaled_sites_match_brute_force(exponent):
    a, b, c, d = simulate_mixed_features([900], 4)[0].T
    unscaled = np.column_stack([a, b, a + b, b, c, a, b, d, d + 1e-4 * c, d, d + 1e-4 * c])
    sites = [0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    _, expected = score_by_brute_force(dm.from_arrays([unscaled], sites=sites), 2, exponent)
    scaled = np.column_stack([(unscaled + 100) * np.logspace(-8, 8, 11), np.full(900, 3.3)])
    dependency = dm.score_dependency(dm.from_arrays([scaled], sites=[*sites, 5]), 2, f"vamp{exponent}")
    np.testing.assert_allclose(dependency.matrix[:5, :5], expected, atol=1e-5)
    assert dependency.normalized[0, 2] == pytest.approx(1)  # sites 0 and 2 span the same space
    np.testing.assert_allclose(dependency.matrix[5], 0, atol=1e-12)
    assert not dependency.normalized[5].any()


def test_pentapeptide_scores_match_reference_values(pentapeptide):
    dependency = dm.score_dependency(pentapeptide, "0.5 ns")
    indices = {site: index for index, site in enumerate(dependency.sites)}
    site_scores = [dependency.site_scores[indices[site]] for site in range(1, 6)]
    assert site_scores == pytest.approx([0.005271, 1.05921, 0.664725, 0.693681, 0.000198], abs=1e-6)
    pair_scores = [dependency.normalized[indices[a], indices[b]] for a, b in [(2, 3), (2, 4), (3, 4), (3, 5)]]
    assert pair_scores == pytest.approx([0.000902, 0.000640, 0.000185, 6.75939], abs=1e-6, rel=1e-5)


@pytest.mark.slow
@pytest.mark.integration
def test_workers_reproduce_local_result(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_tiles, "MAX_BAND_COLUMNS", 3)
    features = dm.from_arrays(simulate_mixed_features([3000, 2000]), sites=SITES, store=tmp_path / "features")
    states = dm.from_arrays([(rows > 0).astype(int) for rows in features], sites=SITES)
    for ens in (features, states):
        local = dm.score_dependency(ens, 2)
        with Client(cluster), dm.configure(task_frames=2000):
            remote = dm.score_dependency(ens, 2, checkpoint=tmp_path / "tiles")
            remote_partition = remote.partition()
        np.testing.assert_allclose(remote.matrix, local.matrix, atol=1e-10)
        np.testing.assert_allclose(remote_partition.coupling, local.partition().coupling, atol=1e-4)


def test_tiles_fit_memory_limit_that_full_covariances_exceed():
    ens = dm.from_arrays([np.random.default_rng(0).normal(size=(300, 400))], sites=np.repeat(range(100), 4))
    expected = dm.score_dependency(ens, 1)
    with dm.configure(memory="40 MB"):
        with pytest.raises(TooLargeError):
            dm.covariances(ens, 1)
        np.testing.assert_allclose(dm.score_dependency(ens, 1).matrix, expected.matrix, atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param({"ens": np.zeros((9, 2))}, "Expected an Ensemble", id="array_instead_of_ensemble"),
        pytest.param({"lag": [1, 2]}, "one lag", id="several_lags"),
        pytest.param({"lag": 50}, "shorter lag", id="lag_as_long_as_trajectory"),
        pytest.param({"score": "trace"}, "score for features", id="score_of_states"),
        pytest.param({"score": "vamp_2"}, "Did you mean 'vamp2'", id="misspelt_score"),
        pytest.param({"rank": 0}, "rank is 0", id="zero_rank"),
    ],
)
def test_score_dependency_rejects_invalid_argument(arguments, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        dm.score_dependency(**{"ens": dm.from_arrays(simulate_mixed_features([50])), "lag": 1} | arguments)


def test_trajectory_no_longer_than_lag_is_skipped_with_warning():
    with pytest.warns(dm.DistmarkovWarning, match="skipped"):
        assert dm.score_dependency(dm.from_arrays(simulate_mixed_features([50, 2])), 2).n_skipped == 1


def test_rejects_more_sites_than_limit(monkeypatch):
    monkeypatch.setattr(matrix, "MAX_SITES", 8)
    with pytest.raises(TooLargeError, match="9 sites"):
        dm.score_dependency(dm.from_arrays(simulate_mixed_features([50])), 1)


def test_reduction_equals_vamp_of_each_site(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_tiles, "MAX_BAND_COLUMNS", 4)
    trajectories = [np.column_stack([rows, np.ones(len(rows))]) for rows in simulate_mixed_features([500, 300])]
    ens = dm.from_arrays(trajectories, sites=[*SITES, "constant"], dt="1 ns")
    reduce_sites(ens, "2 ns", 2, checkpoint=tmp_path / "tiles").save(tmp_path / "saved")
    reduction = dm.load(tmp_path / "saved")
    components = reduction.transform(ens)
    assert list(components.sites) == reduction.component_sites == list("aabbcdde")
    assert len(set(components.columns)) == reduction.n_components == reduction.to_xarray().sizes["component"]
    for site in "abcde":
        site_features = ens.select_sites([site])
        vamp = dm.fit_vamp(site_features, 2, min(2, site_features.n_columns))
        np.testing.assert_allclose(components.select_sites([site])[1], vamp.transform(site_features)[1], atol=1e-9)
        np.testing.assert_allclose(reduction.spectrum[components.get_site_columns([site])], vamp.singular_values)
    assert "8 of 10 features" in repr(reduction)
    with pytest.raises(dm.DistmarkovError, match="fitted to 10 features"):
        reduction.transform(components)
    with pytest.raises(dm.DistmarkovError, match="constant"):
        reduce_sites(ens.select_sites(["constant"]), 1)
