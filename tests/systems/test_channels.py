"""The ion channel systems, compared with the values of their published definitions."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import distmarkov as dm
from distmarkov.imd.product import product_of
from distmarkov.systems import channels


def compute_scores(pairs):
    """Compute the trace, Frobenius, VAMP-1 and VAMP-2 scores of a matrix of pair probabilities."""
    row_sums, column_sums = pairs.sum(axis=1), pairs.sum(axis=0)
    matrices = pairs / row_sums[:, None], pairs / np.sqrt(np.outer(row_sums, column_sums))
    return np.array([np.sum(np.linalg.svd(matrix)[1] ** power) for matrix in matrices for power in (1, 2)])


def compute_dependency(system, site_a, site_b):
    joint_scores, scores_a, scores_b = (
        compute_scores(system.pair_probabilities(sites)) for sites in ([site_a, site_b], [site_a], [site_b])
    )
    return np.abs(joint_scores - scores_a * scores_b)


def test_gate_matrix_is_the_exponential_of_the_rate_matrix():
    opening, closing = channels.compute_gate_rates()
    gate = channels.gate_matrix()
    np.testing.assert_allclose(gate, expm(0.1 * np.array([[-opening, opening], [closing, -closing]])))
    assert gate.round(6).tolist() == [[0.948274, 0.051726], [0.005523, 0.994477]]
    assert channels.compute_gate_rates(10)[0] == pytest.approx(channels.compute_gate_rates(10 + 1e-7)[0])


def test_product_of_four_gates_matches_the_tetramer():
    channel = product_of([channels.gate_matrix()] * 4, dt="0.1 ms")
    np.testing.assert_allclose(channel.transition_matrix, channels.tetramer().matrix)
    assert round(channel.stationary_probability(1), 8) == 0.66645166
    assert channel.lump_by_count(1).timescales(4).round(4).tolist() == [1.6963, 0.8481, 0.5654, 0.4241]
    conductance = 24 * channel.relaxation(0, {1: 1}, ["2 ms", "4 ms", "8 ms"])
    assert conductance.round(3).tolist() == [3.677, 10.748, 15.430]


def test_conductance_solves_the_hodgkin_huxley_equation():
    opening, closing = channels.compute_gate_rates()
    solution = solve_ivp(
        lambda _, n: opening * (1 - n) - closing * n, (0, 8), [0], t_eval=[2, 4, 8], rtol=1e-9, atol=1e-12
    )
    np.testing.assert_allclose(channels.compute_hodgkin_huxley_conductance([2, 4, 8]), 24 * solution.y[0] ** 4)


@pytest.mark.parametrize(("coupling", "expected"), [(0, [0, 0]), (0.01, [0.032, 0.039936]), (0.05, [0.16, 0.1792])])
def test_weak_coupling_has_the_exact_dependency_scores(coupling, expected):
    np.testing.assert_allclose(compute_dependency(channels.weak_coupling(coupling), "A", "B")[:2], expected, atol=1e-12)


@pytest.mark.slow
def test_dimer_has_the_exact_dependency_scores():
    full_coupling, half_coupling = channels.channel_dimer(1), channels.channel_dimer(0.5)
    for system, site_a, site_b, expected in [
        (full_coupling, "A:switch", "A:gate1", [0.3221, 0.4766, 0.7354, 0.3830]),  # the second is 0.4766499
        (full_coupling, "B:gate1", "B:gate4", [0.4179, 0.1477, 0.6050, 0.3001]),
        (full_coupling, "A:switch", "B:gate2", [0.0021, 0.0028, 0.0012, 0.0006]),
        (full_coupling, "A:gate3", "B:gate1", [0.0002, 0.0043, 0.0028, 0.0032]),
        (half_coupling, "B:switch", "B:gate1", [0.2805, 0.4479, 0.6451, 0.3006]),
        (half_coupling, "A:gate1", "A:gate2", [0.3489, 0.1832, 0.5116, 0.1965]),
    ]:
        assert compute_dependency(system, site_a, site_b).round(4).tolist() == expected


def test_sampled_sites_follow_the_exact_chain():
    system = channels.weak_coupling(0.05)
    joint = system.sample(200_000, seed=1)[0] @ [2, 1]
    pair_frequencies = np.bincount(4 * joint[:-2] + joint[2:]).reshape(4, 4) / len(joint)
    np.testing.assert_allclose(pair_frequencies, system.pair_probabilities(["A", "B"], lag=2), atol=0.005)


def test_sample_uses_the_start_states_and_the_time_step():
    ens = channels.three_state_chains(2).sample(5, n_runs=3, start=[2, 1])
    assert [run[0].tolist() for run in ens] == [[2, 1]] * 3
    assert str(channels.tetramer().sample(2).dt) == "0.1 ms"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: channels.weak_coupling(0.1), "0 to 0.09"),
        (lambda: channels.channel_dimer(2), "0 to 1"),
        (lambda: channels.three_state_chains(20), "limit"),
        (lambda: channels.tetramer().sample(5, start=[0, 0, 0, 2]), "a state for each site"),
        (lambda: channels.tetramer().pair_probabilities(["gate5"]), "unknown site 'gate5'"),
    ],
    ids=["switch_coupling", "dimer_coupling", "too_many_chains", "start_out_of_range", "unknown_site"],
)
def test_rejects_invalid_argument(call, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        call()
