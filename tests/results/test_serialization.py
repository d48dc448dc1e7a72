import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import distmarkov as dm
from distmarkov.results.serialization import save_result


@pytest.fixture(scope="module")
def results():
    ens = dm.from_arrays([np.random.default_rng(0).normal(size=(9000, 40))], dt="5 ps")
    kmeans = dm.fit_kmeans(ens, 50)
    msm = dm.fit_msm(dm.count_transitions(kmeans.assign(ens), 2))
    return [dm.covariances(ens, 1), dm.fit_tica(ens, 1), dm.fit_vamp(ens, 1), kmeans, msm.counts, msm]


def assert_results_equal(actual, expected):
    assert type(actual) is type(expected)
    if dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            assert_results_equal(getattr(actual, field.name), getattr(expected, field.name))
    elif sparse.issparse(expected):
        assert_results_equal(actual.toarray(), expected.toarray())
    else:
        assert_array_equal(actual, expected, strict=True)


def test_load_returns_the_latest_saved_result(results, tmp_path):
    for result in results:
        path = tmp_path / type(result).__name__
        dataclasses.replace(result, **{dataclasses.fields(result)[0].name: np.zeros(1)}).save(path)
        result.save(path)
        actual = dm.load(path)
        assert_results_equal(actual, result)
        assert repr(actual) == repr(result)
        assert actual.to_xarray().identical(result.to_xarray())
        assert type(result).__name__ in actual._repr_html_()


def test_round_trip_preserves_types_of_plain_values(tmp_path):
    value = {1: (np.inf, 2j, None), "a": [np.array(["x", "yz"]), np.array([1j]), np.empty((0, 3))]}
    save_result(value, tmp_path / "value")
    assert repr(dm.load(tmp_path / "value")) == repr(value)


def test_result_fields_and_arrays_are_read_only(results):
    with pytest.raises(ValueError, match="read-only"):
        results[0].c00[0, 0] = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        results[0].lag = 2


def test_xarray_view_uses_states_as_coordinate(results):
    assert_array_equal(results[-1].to_xarray().stationary_distribution.state, results[-1].states)


def test_rejects_saving_over_result_of_another_type(results, tmp_path):
    results[0].save(tmp_path)
    with pytest.raises(dm.DistmarkovError, match="another type"):
        results[1].save(tmp_path)


def test_sparse_matrices_are_read_only_and_in_the_xarray_view(results):
    counts, msm = results[-2:]
    with pytest.raises(ValueError, match="read-only"):
        counts.matrix.data[0] = 0
    assert_array_equal(counts.to_xarray().matrix, counts.matrix.toarray())
    assert_array_equal(msm.to_xarray().transition_matrix, msm.transition_matrix)


def test_rejects_unregistered_dataclass_without_writing(tmp_path):
    with pytest.raises(dm.DistmarkovError, match="Point is not a registered result type"):
        save_result(dataclasses.make_dataclass("Point", ["x"])(1), tmp_path)
    assert not list(tmp_path.iterdir())
