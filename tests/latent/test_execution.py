"""Shards, clusters, checkpoints, storage and invalid arguments."""

import tracemalloc

import numpy as np
import pytest
from distributed import Client
from scipy import sparse

import distmarkov as dm
from distmarkov.errors import TooLargeError
from distmarkov.latent import kernels
from distmarkov.latent.shards import Shards
from distmarkov.systems.low_rank import rank_five_chain
from tests.latent.factories import METHODS


@pytest.fixture(scope="module")
def counts():
    return dm.count_transitions(rank_five_chain(40).sample_from_rarest(21, 600), 1)


def fit_model(counts, method, k=7, **options):
    return dm.fit_latent(counts, k, method, **{"n_starts": 2, "n_samples": 20, "tolerance": 1e-4} | options)


def assert_models_equal(actual, expected):
    for name in ("memberships", "emissions", "invariant_measure", "history"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-9, atol=1e-13)
    np.testing.assert_allclose(actual.measure_interval.upper, expected.measure_interval.upper, rtol=1e-9)
    np.testing.assert_allclose(actual.timescale_interval.upper, expected.timescale_interval.upper, rtol=1e-9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n_shards", "workers"), [(1, 1), (3, 2), (1000, 1)])
def test_sharded_fit_equals_unsharded_fit(counts, method, n_shards, workers):
    with dm.configure(workers=workers):
        actual = fit_model(counts, method, n_shards=n_shards)
    assert_models_equal(actual, fit_model(counts, method))


@pytest.mark.slow
@pytest.mark.integration
def test_cluster_selects_same_k_as_local_scheduler(counts, cluster):
    expected = fit_model(counts, "dbmr", None)
    with Client(cluster):
        actual = fit_model(counts, "dbmr", None)
    assert_models_equal(actual, expected)
    np.testing.assert_allclose(actual.choice.scores, expected.choice.scores)


@pytest.mark.slow
@pytest.mark.integration
def test_shards_persist_on_workers_and_survive_worker_restart(counts, cluster, monkeypatch):
    expected, sweep, shard_locations = fit_model(counts, "plsa", n_starts=1), Shards.__call__, []

    def record_sweep(shards, *arguments):
        update = sweep(shards, *arguments)
        shard_locations.append({key: workers[0] for key, workers in client.who_has(shards.handles).items()})
        if len(shard_locations) == 5:
            client.restart_workers([next(iter(shard_locations[-1].values()))])
        return update

    monkeypatch.setattr(Shards, "__call__", record_sweep)
    with Client(cluster) as client:
        assert_models_equal(fit_model(counts, "plsa", n_starts=1, n_shards=2), expected)
    assert len(set(shard_locations[0].values())) == 2
    assert shard_locations[0].keys() == shard_locations[-1].keys()
    assert set(shard_locations[4].values()) - set(shard_locations[-1].values())


def record_calls(kernel_name, monkeypatch, interrupt_at=None):
    """Return a list with one entry per call of a kernel, and raise KeyboardInterrupt in call `interrupt_at`."""
    calls, kernel = [], getattr(kernels, kernel_name)

    def record_call(*arguments):
        calls.append(None)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return kernel(*arguments)

    monkeypatch.setattr(kernels, kernel_name, record_call)
    return calls


def test_interrupted_fit_resumes_from_checkpoint(counts, tmp_path, monkeypatch):
    options = {"n_starts": 1, "n_samples": 0, "tolerance": 1e-5}
    expected = fit_model(counts, "plsa", **options)
    calls = record_calls("accumulate_posteriors", monkeypatch, interrupt_at=9)
    with pytest.raises(KeyboardInterrupt):
        fit_model(counts, "plsa", checkpoint=tmp_path, **options)
    assert_models_equal(fit_model(counts, "plsa", checkpoint=tmp_path, **options), expected)
    # The interrupted step and its predecessor run twice.
    assert len(calls) == len(expected.history) + 2


@pytest.mark.slow
def test_checkpoints_skip_finished_search_and_do_not_apply_to_other_counts(counts, tmp_path, monkeypatch):
    expected = fit_model(counts, "dbmr", None, checkpoint=tmp_path, n_samples=0)
    calls = record_calls("assign_rows", monkeypatch)
    assert_models_equal(fit_model(counts, "dbmr", None, checkpoint=tmp_path, n_samples=0), expected)
    assert not calls
    transposed = counts.matrix.T.tocsr()
    assert_models_equal(fit_model(transposed, "dbmr", 5, checkpoint=tmp_path), fit_model(transposed, "dbmr", 5))


def test_higher_iteration_limit_resumes_from_checkpoint(counts, tmp_path):
    with pytest.warns(dm.DistmarkovWarning, match="still improving"):
        fit_model(counts, "plsa", max_iterations=4, checkpoint=tmp_path)
    assert_models_equal(fit_model(counts, "plsa", checkpoint=tmp_path), fit_model(counts, "plsa"))


def test_damaged_checkpoint_is_recomputed(counts, tmp_path):
    expected = fit_model(counts, "dbmr", checkpoint=tmp_path, n_starts=1)
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert_models_equal(fit_model(counts, "dbmr", checkpoint=tmp_path, n_starts=1), expected)
    assert file.read_bytes() != data


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_peak_memory_is_subquadratic_in_states(method):
    n, rng = 20_000, np.random.default_rng(0)
    sources = np.repeat(np.arange(n), 12)
    targets = (2 * rng.integers(n // 2, size=len(sources)) + sources + (rng.random(len(sources)) < 0.01)) % n
    matrix = sparse.coo_array((np.ones(len(sources), int), (sources, targets)), (n, n))
    dm.fit_latent(np.ones((3, 3)), 2, method, n_samples=0)
    tracemalloc.start()
    try:
        model = fit_model(matrix, method, 2, n_starts=1, n_samples=0, tolerance=1e-3)
        model.mfpt(0, 1), model.timescales()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < n * n / 8  # one bit for each pair
    assert np.mean(model.memberships.argmax(axis=1)[::2] != model.memberships.argmax(axis=1)[1::2]) > 0.99


@pytest.mark.slow
def test_saved_model_loads_with_equal_arrays_and_summaries(tmp_path):
    ens = rank_five_chain(20).sample_into_trap(5000, 0.05)
    with pytest.warns(dm.DistmarkovWarning, match="trap"):
        model = dm.fit_latent(dm.count_transitions(dm.from_arrays(list(ens), dt="1 ns"), 2))
    model.save(tmp_path / "model.zarr")
    loaded = dm.load(tmp_path / "model.zarr")
    assert_models_equal(loaded, model)
    assert (repr(loaded), repr(loaded.choice)) == (repr(model), repr(model.choice))
    assert "A trap holds 5%" in loaded._repr_html_()
    assert loaded.mfpt(0, 10) == pytest.approx(model.mfpt(0, 10))
    dataset = loaded.to_xarray()
    assert dataset["memberships"].dims == ("state", "latent")
    assert dataset["histogram"].sel(state=slice(20, None)).sum() == pytest.approx(0.05)
    assert dataset.attrs["n_latent"] == model.n_latent
    assert loaded.choice.to_xarray()["measures"].sel(candidate=1).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param({"n_latent": 0}, "n_latent is 0", id="zero_n_latent"),
        pytest.param({"n_latent": 2.0}, "n_latent is 2.0", id="float_n_latent"),
        pytest.param({"n_latent": 41}, "n_latent=41 must not exceed the 40 states", id="n_latent_above_n_states"),
        pytest.param({"method": "plsi"}, "Did you mean 'plsa'", id="unknown_method"),
        pytest.param({"seed": -1}, "seed is -1", id="negative_seed"),
        pytest.param({"tolerance": float("nan")}, "tolerance=nan", id="nan_tolerance"),
        pytest.param({"max_iterations": 0}, "max_iterations is 0", id="zero_max_iterations"),
        pytest.param({"max_latent": 0}, "max_latent is 0", id="zero_max_latent"),
        pytest.param({"n_starts": 0}, "n_starts is 0", id="zero_n_starts"),
        pytest.param({"n_samples": 3}, "n_samples=3 must be", id="too_few_samples"),
        pytest.param({"n_shards": 0}, "n_shards is 0", id="zero_n_shards"),
        pytest.param({"checkpoint": 3}, "Expected a path", id="integer_checkpoint"),
    ],
)
def test_rejects_invalid_argument(counts, options, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        dm.fit_latent(counts, **options)


@pytest.mark.parametrize("name", ["n_latent", "max_latent"])
def test_rejects_k_above_limit(name):
    with pytest.raises(TooLargeError, match=f"{name}=5000 must be at most 4,096"):
        dm.fit_latent(sparse.eye_array(100_000), **{name: 5000})


def test_rejects_fit_that_exceeds_worker_memory():
    with dm.configure(memory="1 GB"), pytest.raises(TooLargeError, match="100,000 states and 500 latent states needs"):
        dm.fit_latent(sparse.eye_array(100_000), 500)
