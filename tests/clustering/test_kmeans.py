"""k-means, against brute-force distances and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

import distmarkov as dm
from distmarkov.clustering.kernels import find_nearest_centers
from distmarkov.ensemble.frames import make_read_only
from tests.strategies import chunking_options, seeds


@pytest.mark.slow
@given(seeds, st.integers(1, 40), st.integers(1, 300), st.sampled_from([1e-20, 1.0, 1e20]))
def test_assignment_is_exact_near_cluster_boundaries(seed, n_columns, k, scale):
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(k, n_columns)) + 100
    a, b = centers[rng.integers(k, size=(2, 700))]
    rows = (a + b) / 2 + 1e-8 * rng.normal(size=a.shape)
    labels = find_nearest_centers(centers * scale, make_read_only(rows * scale))
    distances = cdist(rows, centers)
    assert_allclose(distances[np.arange(700), labels], distances.min(axis=1), rtol=0, atol=1e-12)


@pytest.mark.slow
def test_inertia_is_within_two_percent_of_scikit_learn(pentapeptide):
    projected = dm.fit_tica(pentapeptide, 5, 4).transform(pentapeptide)
    rows = np.vstack(list(projected))
    model = dm.fit_kmeans(projected, 100)
    inertia = cdist(rows, model.centers, "sqeuclidean").min(axis=1).sum()
    assert inertia <= model.inertia < 1.02 * KMeans(100, random_state=0).fit(rows).inertia_


@pytest.mark.slow
@given(chunking_options)
def test_chunking_does_not_change_clusters(chunking):
    rng = np.random.default_rng(0)
    ens = dm.from_arrays([rng.normal(size=(n, 2)) for n in (300, 1, 200)])
    expected = dm.fit_kmeans(ens, 7)
    with dm.configure(**chunking):
        actual = dm.fit_kmeans(ens, 7)
        states = actual.assign(ens)
    assert_allclose(actual.centers, expected.centers, atol=1e-12)
    assert_array_equal(states[2], cdist(ens[2], expected.centers).argmin(axis=1))


def test_value_absent_from_sample_gets_a_cluster():
    values = np.zeros(400_000)
    values[::2], values[123_457] = 1, 9
    with pytest.warns(dm.DistmarkovWarning, match="only 3 distinct"):
        model = dm.fit_kmeans(dm.from_arrays([values]), 5)
    assert_allclose(model.centers[:, 0], [0, 1, 9], atol=1e-12)


def test_lazy_and_stored_assignments_are_equal(tmp_path):
    ens = dm.from_arrays([np.array([0.0, 9.0, 0.1, 9.1])], store=tmp_path / "features")
    model = dm.fit_kmeans(ens, 2)
    model.assign(ens, store=tmp_path / "states")
    assert model.assign(ens)[0].tolist() == dm.open_ensemble(tmp_path / "states")[0].tolist() == [0, 1, 0, 1]
