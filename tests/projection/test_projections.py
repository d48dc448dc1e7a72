"""TICA and VAMP, against deeptime and reference values."""

import numpy as np
import pytest
from deeptime.decomposition import TICA, VAMP
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import distmarkov as dm
from distmarkov.diagnostics import SamplingWarning


@pytest.fixture(scope="module")
def arrays():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(4, 4))
    processes = [[lfilter([1], [1, -a], rng.normal(size=n)) for a in (0.99, 0.9, 0.7, 0.2)] for n in (3000, 1000, 50)]
    return [np.transpose(trajectory) @ mixing for trajectory in processes]


@pytest.mark.parametrize("fit", [dm.fit_tica, dm.fit_vamp])
@pytest.mark.parametrize("shape", [(60, 300), (500, 100)])
def test_warns_of_too_few_pairs_with_the_noise_level(fit, shape):
    with pytest.warns(SamplingWarning) as record:
        projection = fit(dm.from_arrays([np.random.default_rng(0).normal(size=shape)]), 1)
    diagnostic = record[0].message.diagnostic
    assert (diagnostic.code, diagnostic.values["n_pairs"]) == ("insufficient_frames", shape[0] - 1)
    assert 0.5 < abs(projection.spectrum[0]) < diagnostic.values["noise_correlation"] + 0.05


@pytest.mark.parametrize("fit", [dm.fit_tica, dm.fit_vamp])
def test_duplicate_columns_need_no_more_pairs(fit):
    rows = np.tile(np.random.default_rng(0).normal(size=(100, 2)), 100)
    assert len(fit(dm.from_arrays([rows]), 1).spectrum) == 2


def test_tica_agrees_with_deeptime(arrays):
    reference = TICA(lagtime=3, epsilon=1e-12).fit(arrays).fetch_model()
    ens = dm.from_arrays(arrays)
    tica = dm.fit_tica(ens, 3, 4)
    assert_allclose(tica.eigenvalues, reference.singular_values, atol=1e-8)
    assert_allclose(np.abs(tica.transform(ens)[1]), np.abs(reference.transform(arrays[1])), atol=1e-8)
    assert_allclose(tica.timescales(), reference.timescales(lagtime=3), rtol=1e-6)


def test_vamp_agrees_with_deeptime(arrays):
    reference = VAMP(lagtime=3, epsilon=1e-12, scaling="kinetic_map").fit(arrays).fetch_model()
    ens = dm.from_arrays(arrays)
    vamp = dm.fit_vamp(ens, 3, 4)
    assert_allclose(vamp.singular_values, reference.singular_values, atol=1e-8)
    assert_allclose([vamp.score(1), vamp.score(2)], [reference.score(r, epsilon=1e-12) - 1 for r in (1, 2)], atol=1e-8)
    assert_allclose(np.abs(vamp.transform(ens)[1]), np.abs(reference.transform(arrays[1])), atol=1e-8)


def test_pentapeptide_spectra_match_reference_values(pentapeptide):
    tica, vamp = dm.fit_tica(pentapeptide, "0.5 ns"), dm.fit_vamp(pentapeptide, 5)
    assert_allclose(tica.eigenvalues[:4], [0.83074233, 0.80489714, 0.78696931, 0.65657135], atol=1e-5)
    assert_allclose(vamp.singular_values[:4], [0.83093685, 0.80499418, 0.78709467, 0.65675122], atol=1e-5)
    scores = [dm.fit_vamp(pentapeptide.select_sites([site]), 5).score(2) for site in range(1, 6)]
    assert_allclose(scores, [0.005271, 1.05921, 0.664725, 0.693681, 0.000198], atol=1e-5)


@pytest.mark.parametrize("fit", [dm.fit_tica, dm.fit_vamp])
@pytest.mark.parametrize(
    ("modify", "tolerance"),
    [
        (lambda a: np.c_[a, np.full(len(a), 0.1), np.zeros(len(a))], 1e-9),
        (lambda a: np.c_[a, a[:, :2], a[:, 0] - 3 * a[:, 1]], 1e-9),
        (lambda a: a * [1e-9, 1, 1e9, 1e3], 1e-9),
        (lambda a: (a + 1e4).astype(np.float32), 5e-3),  # the float32 spacing at 1e4 is 1e-3
    ],
    ids=["constant", "duplicated", "scaled", "offset"],
)
def test_degenerate_or_rescaled_columns_preserve_slow_components(arrays, fit, modify, tolerance):
    original, modified = dm.from_arrays(arrays), dm.from_arrays([modify(a) for a in arrays])
    expected, actual = fit(original, 3), fit(modified, 3)
    assert_allclose(actual.spectrum, expected.spectrum, atol=tolerance)
    assert_allclose(np.abs(actual.transform(modified)[0]), np.abs(expected.transform(original)[0]), atol=tolerance)


def test_default_n_components_retains_95_percent_of_squared_eigenvalues(arrays):
    tica = dm.fit_tica(dm.from_arrays(arrays), 3)
    fractions = np.cumsum(tica.eigenvalues**2) / np.sum(tica.eigenvalues**2)
    assert fractions[tica.n_components - 2] < 0.95 <= fractions[tica.n_components - 1]


def test_correlations_match_those_of_projected_frames(arrays):
    ens = dm.from_arrays(arrays[:1])
    vamp = dm.fit_vamp(ens, 3, 2)
    expected = np.corrcoef(ens[0][:-3].T, vamp.transform(ens)[0][:-3].T)[:4, 4:]
    assert_allclose(vamp.correlations, expected, atol=1e-10)


def test_warns_if_n_components_exceeds_rank(arrays):
    with pytest.warns(dm.DistmarkovWarning, match="n_components=9 exceeds the rank 4"):
        assert dm.fit_tica(dm.from_arrays(arrays), 1, 9).n_components == 4


@pytest.mark.parametrize(
    ("columns", "message"),
    [([0, 1], "fitted to 4 features"), ([1, 0, 2, 3], "other features: column 0")],
    ids=["missing", "reordered"],
)
def test_transform_rejects_different_columns(arrays, columns, message):
    ens = dm.from_arrays(arrays)
    with pytest.raises(dm.DistmarkovError, match=message):
        dm.fit_tica(ens, 1).transform(ens.select_columns(columns))


def test_rejects_features_that_are_all_constant():
    with pytest.raises(dm.DistmarkovError, match="constant"):
        dm.fit_vamp(dm.from_arrays([np.ones((9, 2))]), 1)


def test_rejects_several_lags(arrays):
    with pytest.raises(dm.DistmarkovError, match="one lag"):
        dm.fit_tica(dm.from_arrays(arrays), [1, 2])


def test_rejects_lag_that_differs_from_covariances(arrays):
    with pytest.raises(dm.DistmarkovError, match=r"lag=2 must equal .* lag of 1 frame"):
        dm.fit_tica(dm.covariances(dm.from_arrays(arrays), 1), 2)


@pytest.mark.filterwarnings("ignore:.*no longer than the lag")
@pytest.mark.parametrize("block_frames", [None, 37, 1000])
@pytest.mark.parametrize("fit", [dm.fit_tica, dm.fit_vamp])
def test_column_that_varies_only_in_unpaired_frames_counts_as_constant(arrays, fit, block_frames):
    trajectories = [np.c_[a, np.full(len(a), 0.3)] for a in arrays]
    trajectories.insert(1, np.c_[arrays[0][:4], np.ones(4)])
    with dm.configure(block_frames=block_frames):
        actual = fit(dm.from_arrays(trajectories), 5)
    assert_allclose(actual.spectrum, fit(dm.from_arrays(arrays), 5).spectrum, atol=1e-9)
