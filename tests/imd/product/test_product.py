"""The product model, against the explicit Kronecker matrix."""

from functools import reduce
from itertools import combinations, product
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import distmarkov as dm
from distmarkov.errors import TooLargeError
from distmarkov.imd.product import product_of
from tests.strategies import seeds

shapes = st.lists(st.integers(1, 4), min_size=1, max_size=4)
SWITCH = np.array([[0.9, 0.1], [0.3, 0.7]])


def create_random_product(shape, seed):
    """Return a product of irreversible chains, its explicit matrix and stationary distribution, and its states."""
    rng = np.random.default_rng(seed)
    matrices = [0.6 * np.eye(n) + 0.4 * rng.dirichlet(np.ones(n), n) for n in shape]
    matrix = reduce(np.kron, matrices)
    stationary = np.linalg.matrix_power(matrix, 2**14)[0]
    return product_of(matrices), matrix, stationary / stationary.sum(), np.array(list(product(*map(range, shape))))


def lump_matrix(matrix, stationary, memberships):
    return (memberships.T * stationary) @ matrix @ memberships / (stationary @ memberships)[:, None]


@given(shapes, seeds)
def test_timescales_match_explicit_matrix(shape, seed):
    model, matrix, _, _ = create_random_product([*shape[:3], 2], seed)
    expected = -1 / np.log(np.sort(np.abs(np.linalg.eigvals(matrix)))[-2::-1])
    processes = model.processes(len(expected))
    np.testing.assert_allclose(processes.timescales, expected, rtol=1e-6)
    np.testing.assert_allclose(model.timescales(1), expected[:1], rtol=1e-6)
    for eigenvalue, subsystems, ranks in zip(processes.eigenvalues, processes.subsystems, processes.ranks, strict=True):
        factors = [model.models[i].eigenvalues(4)[rank + 1] for i, rank in zip(subsystems, ranks, strict=True)]
        assert eigenvalue == pytest.approx(np.prod(factors))
    assert len(set(zip(map(tuple, processes.subsystems), map(tuple, processes.ranks), strict=True))) == len(expected)


@given(shapes, seeds)
def test_probabilities_and_operator_match_explicit_matrix(shape, seed):
    model, matrix, stationary, states = create_random_product(shape, seed)
    rng = np.random.default_rng(seed)
    a, b = rng.integers(len(states), size=2)
    np.testing.assert_array_equal(model.states, states)
    np.testing.assert_allclose(model.transition_matrix, matrix)
    np.testing.assert_allclose(model.stationary_distribution, stationary)
    assert model.stationary_probability(states[a]) == pytest.approx(stationary[a])
    assert model.transition_probability(states[a], states[b]) == pytest.approx(matrix[a, b])
    expected = [np.linalg.matrix_power(matrix, n)[a, b] for n in (7, 0, 2)]
    np.testing.assert_allclose(model.transition_probability(states[a], states[b], [7, 0, 2]), expected)
    source, target = states[:, 0] == 0, states[:, -1] <= states[b, -1]
    actual = model.transition_probability({0: 0}, [*[None] * (len(shape) - 1), range(states[b, -1] + 1)], log=True)
    assert np.exp(actual) == pytest.approx((stationary * source) @ matrix @ target / (stationary @ source))
    vectors, operator = rng.random((len(states), 3)), model.operator()
    np.testing.assert_allclose(operator @ vectors, matrix @ vectors)
    np.testing.assert_allclose(operator @ vectors[:, 0], matrix @ vectors[:, 0])
    np.testing.assert_allclose(vectors[:, 0] @ operator, vectors[:, 0] @ matrix)
    np.testing.assert_allclose(operator.T @ vectors, matrix.T @ vectors)


@given(shapes, seeds)
def test_relaxation_and_counts_match_explicit_matrix(shape, seed):
    model, matrix, stationary, states = create_random_product([*shape[:3], 2], seed)
    distributions = np.array([np.linalg.matrix_power(matrix, n)[0] for n in range(5)])
    products = model.relaxation(0, lambda label: label + 0.5, range(5))
    np.testing.assert_allclose(products, distributions @ (states + 0.5).prod(axis=1))
    sums = model.relaxation(0, {1: 2.0}, range(5), combine="sum")
    np.testing.assert_allclose(sums, distributions @ (2 * (states == 1)).sum(axis=1))
    last_subsystem_observable = [*[None] * (states.shape[1] - 1), [3, 5]]
    for combine in ("sum", "product"):
        actual = model.relaxation(0, last_subsystem_observable, 4, combine=combine)
        assert actual == pytest.approx(distributions[4] @ (3 + 2 * states[:, -1]))
    np.testing.assert_allclose(model.distributions(0, range(5))[-1][:, 1], distributions @ states[:, -1])
    memberships = np.eye(states.shape[1] + 1)[(states == 1).sum(axis=1)]
    np.testing.assert_allclose(model.how_many(1), stationary @ memberships)
    np.testing.assert_allclose(model.how_many(1, start=0, times=range(5)), distributions @ memberships)
    chain = model.lump_by_count(1)
    np.testing.assert_array_equal(chain.states, np.flatnonzero(memberships.any(axis=0)))
    np.testing.assert_allclose(chain.transition_matrix, lump_matrix(matrix, stationary, memberships[:, chain.states]))


@given(seeds)
def test_user_defined_lumps_match_explicit_matrix(seed):
    model, matrix, stationary, states = create_random_product([3, 2, 4], seed)
    named_chain = model.lump({"low": [0, None, [0, 1]], "high": [{0: 2, 1: 1}, {0: 1, 2: 3}]})
    low = (states[:, 0] == 0) & (states[:, 2] <= 1)
    high = ((states[:, 0] == 2) & (states[:, 1] == 1)) | ((states[:, 0] == 1) & (states[:, 2] == 3))
    memberships = np.column_stack([low, high, ~low & ~high])
    assert named_chain.names == ["low", "high", "rest"]
    for chain in (named_chain, model.lump(memberships), model.lump(memberships.argmax(axis=1))):
        np.testing.assert_allclose(chain.transition_matrix, lump_matrix(matrix, stationary, memberships), atol=1e-13)
        np.testing.assert_allclose(chain.stationary_distribution, stationary @ memberships)
    memberships = np.random.default_rng(seed).dirichlet([1, 1], len(states))
    np.testing.assert_allclose(model.lump(memberships).transition_matrix, lump_matrix(matrix, stationary, memberships))
    marginal_chain = model.lump({"a": {1: 0}, "b": {1: 1}})
    np.testing.assert_allclose(marginal_chain.transition_matrix, model.models[1].transition_matrix)


@pytest.mark.slow
def test_two_hundred_switches_are_queried_without_enumeration():
    rng = np.random.default_rng(0)
    opening, closing = rng.uniform(0.001, 0.02, (2, 200))
    model = product_of([[[1 - a, a], [b, 1 - b]] for a, b in zip(opening, closing, strict=True)])
    rates = np.sort(-np.log1p(-opening - closing))
    sums = np.sort([sum(terms) for n in range(1, 5) for terms in combinations(rates[: (200, 100, 40, 20)[n - 1]], n)])
    assert sums[99] < min(rates[:5].sum(), rates[20] + rates[:3].sum(), rates[40] + rates[:2].sum(), rates[100])
    assert model.n_states == 2**200
    np.testing.assert_allclose(model.timescales(100), 1 / sums[:100], rtol=1e-9)
    p_open = opening / (opening + closing) * (1 - (1 - opening - closing) ** np.array([[1], [50], [10**15]]))
    np.testing.assert_allclose(model.transition_probability(0, 1, [50, 10**15]), p_open[1:].prod(axis=1))
    assert model.transition_probability(0, 1, log=True) == pytest.approx(np.log(opening).sum())
    np.testing.assert_allclose(model.how_many(1, start=0, times=50), stats.poisson_binom(p_open[1]).pmf(np.arange(201)))
    assert "10^60.2" in repr(model)
    for query in (
        lambda: model.transition_matrix,
        model.operator,
        lambda: model.states,
        lambda: model.timescales(10**6),
    ):
        with pytest.raises(TooLargeError, match="limit"):
            query()


def test_identical_subunits_have_degenerate_timescales_and_lump_exactly():
    model, timescale = product_of([SWITCH] * 400, dt="2 ns"), -2 / np.log(0.6)
    np.testing.assert_allclose(model.timescales(402), [timescale] * 400 + [timescale / 2] * 2)
    assert model.stationary_probability(1, log=True) == pytest.approx(400 * np.log(0.25))
    chain = model.lump_by_count(1)
    np.testing.assert_allclose(chain.timescales(3, "ps"), 1000 * timescale / np.arange(1, 4))
    assert chain.stationary_distribution[100] == pytest.approx(comb(400, 100) * 0.25**100 * 0.75**300)


def test_rejects_more_lumps_than_limit():
    with pytest.raises(TooLargeError, match="1,001 states"):
        product_of([SWITCH] * 1000).lump_by_count(1)


def test_eigenvalues_of_modulus_one_and_zero_give_infinite_and_negligible_timescales():
    timescales = product_of([[[0, 1], [1, 0]], [[0.5, 0.5], [0.5, 0.5]], SWITCH]).timescales()
    np.testing.assert_allclose(timescales[:3], [np.inf, *[-1 / np.log(0.6)] * 2])
    assert len(timescales) == 7
    assert np.all(timescales[3:] < 0.03)


def test_warns_if_k_exceeds_number_of_processes():
    with pytest.warns(dm.DistmarkovWarning, match="has 0"):
        assert not len(product_of([[[1.0]]]).timescales(1))


@pytest.mark.parametrize("steps", [[40, 0, 3], [10**6]], ids=["short", "long"])
def test_large_subsystem_propagates_like_matrix_power(steps):
    rng = np.random.default_rng(0)
    matrix = sum(np.eye(250)[rng.permutation(250)] * rng.random((250, 1)) for _ in range(4))
    matrix /= matrix.sum(axis=1, keepdims=True)
    expected = [np.linalg.matrix_power(matrix, n)[0] for n in steps]
    np.testing.assert_allclose(product_of([sparse.csr_array(matrix)]).distributions(0, steps)[0], expected, atol=1e-11)


def test_samples_reproduce_equilibrium_flows():
    model, matrix, stationary, _ = create_random_product([2, 3], 1)
    ens = model.sample(100_000, seed=3)
    joint_states = ens[0] @ [3, 1]
    flows = np.bincount(6 * joint_states[:-1] + joint_states[1:], minlength=36).reshape(6, 6) / len(joint_states)
    np.testing.assert_allclose(flows, stationary[:, None] * matrix, atol=0.012)
    np.testing.assert_array_equal(model.sample(100_000, seed=3)[0], ens[0])
    assert [rows[0].tolist() for rows in model.sample(2, n_runs=3, start=[1, 2])] == [[1, 2]] * 3


def test_rejects_different_lags_and_time_that_is_no_multiple_of_lag():
    states = dm.from_arrays([np.array([0, 0, 1, 1, 1, 0, 0, 0, 1, 1])])
    lag_1_model, lag_2_model = (dm.fit_msm(dm.count_transitions(states, lag)) for lag in (1, 2))
    assert product_of([lag_2_model, lag_2_model]).lag == 2
    with pytest.raises(dm.DistmarkovError, match="different lags"):
        product_of([lag_1_model, lag_2_model])
    with pytest.raises(dm.DistmarkovError, match="multiple of the lag"):
        product_of([lag_2_model]).relaxation(0, {1: 1}, 3)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        pytest.param([0], "one for each of the 2", id="too_few_entries"),
        pytest.param([0, 2], r"Subsystem 1 \(1\) has no state 2", id="unknown_subsystem_label"),
        pytest.param(5, "no state 5", id="unknown_label"),
        pytest.param("open", "expected an integer", id="string_label"),
        pytest.param({7: 0}, "No subsystem has the site 7", id="unknown_site"),
    ],
)
def test_rejects_invalid_global_state(state, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        product_of([SWITCH] * 2).stationary_probability(state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param({"start": {0: []}}, "matches the start", id="empty_start"),
        pytest.param({"observable": {4: 1}}, "no state 4", id="unknown_label"),
        pytest.param({"observable": [[1, 2, 3], None]}, "each of 2 states", id="too_many_values"),
        pytest.param({"observable": {1: "a"}}, "finite number", id="string_value"),
        pytest.param({"combine": "mean"}, "Unknown combine", id="unknown_combine"),
        pytest.param({"times": -1}, "0 or more", id="negative_time"),
    ],
)
def test_relaxation_rejects_invalid_argument(arguments, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        product_of([SWITCH] * 2).relaxation(**{"start": 0, "observable": {1: 1}, "times": 1} | arguments)


def test_how_many_rejects_start_without_times():
    with pytest.raises(dm.DistmarkovError, match="both"):
        product_of([SWITCH] * 2).how_many(1, start=0)


def test_timescales_rejects_zero_k():
    with pytest.raises(dm.DistmarkovError, match="1 or more"):
        product_of([SWITCH] * 2).timescales(0)


@pytest.mark.parametrize(
    ("lumps", "message"),
    [
        pytest.param({"a": {0: 0}, "b": {1: 0}}, "share a global state", id="overlapping_sets"),
        pytest.param({"a": {0: []}}, "no probability", id="empty_set"),
        pytest.param({}, "a name and a set", id="empty_mapping"),
        pytest.param([0, 1], "each of the 4 states", id="too_few_indices"),
    ],
)
def test_rejects_invalid_lumps(lumps, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        product_of([SWITCH] * 2).lump(lumps)


@pytest.mark.parametrize(
    ("models", "message"),
    [
        pytest.param([], "list of MSMs", id="empty_list"),
        pytest.param([SWITCH, np.eye(2)], r"models\[1\] is reducible", id="reducible_matrix"),
        pytest.param([SWITCH.T], "transpose", id="column_stochastic_matrix"),
        pytest.param([None], "square", id="none"),
        pytest.param(SWITCH, "square", id="matrix_instead_of_list"),
    ],
)
def test_product_of_rejects_invalid_models(models, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        product_of(models)


def test_product_of_rejects_chain_that_is_not_an_msm():
    with pytest.raises(dm.DistmarkovError, match="square"):
        product_of([product_of([SWITCH]).lump_by_count(1)])


def test_product_of_accepts_models_and_every_matrix_type_together():
    msm = product_of([SWITCH]).models[0]
    model = product_of([msm, SWITCH, SWITCH.tolist(), sparse.csr_array(SWITCH)])
    assert model.models[0] is msm
    np.testing.assert_allclose(model.transition_matrix, reduce(np.kron, [SWITCH] * 4))


def test_results_round_trip_through_storage(tmp_path):
    model = product_of([SWITCH] * 3, dt="1 ns")
    for index, result in enumerate([model, model.processes(), model.lump_by_count(1)]):
        result.save(tmp_path / f"{index}.zarr")
        loaded = dm.load(tmp_path / f"{index}.zarr")
        assert repr(loaded) == repr(result)
        assert loaded.to_xarray().identical(result.to_xarray())


def test_dt_applies_to_models_without_dt_and_must_match_others():
    msm = dm.fit_msm(np.array([[90, 10], [10, 90]]))
    model = product_of([msm, msm], dt="5 ns")
    assert model.timescales(1) == pytest.approx([-5 / np.log(0.8)])
    with pytest.raises(dm.DistmarkovError, match=r"must equal models\[0\].dt=5 ns"):
        product_of(model.models, dt="1 ns")
