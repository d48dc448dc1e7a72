"""Dependency scores of states, against exact values, deeptime and brute force."""

from itertools import combinations

import numpy as np
import pytest
from deeptime.markov import TransitionCountEstimator
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import distmarkov as dm
from distmarkov.errors import TooLargeError
from distmarkov.imd import score_transition_matrix
from distmarkov.imd.dependency import state_scores, state_tiles
from distmarkov.systems.channels import channel_dimer, weak_coupling
from tests.strategies import chunking_options, seeds, trajectory_lengths

SCORES = ("trace", "frobenius", "vamp1", "vamp2")
DIMER_DEPENDENCIES = {  # by coupling and pair of sites, in the order of SCORES
    1.0: {
        ("A:switch", "A:gate1"): (0.3221, 0.4766, 0.7354, 0.3830),  # the second is 0.4766499
        ("A:gate1", "A:gate2"): (0.4179, 0.1477, 0.6050, 0.3001),
        ("A:switch", "B:gate1"): (0.0021, 0.0028, 0.0012, 0.0006),
        ("A:gate1", "B:gate1"): (0.0002, 0.0043, 0.0028, 0.0032),
    },
    0.5: {
        ("A:switch", "A:gate1"): (0.2805, 0.4479, 0.6451, 0.3006),
        ("A:gate1", "A:gate2"): (0.3489, 0.1832, 0.5116, 0.1965),
    },
}


def score_by_svd(counts, score):
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    row_sums, column_sums = counts.sum(axis=1, keepdims=True), counts.sum(axis=0)
    operator = counts / np.sqrt(row_sums * column_sums) if "vamp" in score else counts / row_sums
    return np.sum(np.linalg.svd(operator, compute_uv=False) ** (2 if score in ("vamp2", "frobenius") else 1))


def count_by_brute_force(trajectories, columns, lag):
    transitions = [
        (tuple(rows[t, columns]), tuple(rows[t + lag, columns]))
        for rows in trajectories
        for t in range(len(rows) - lag)
        if rows[t : t + lag + 1, columns].min() >= 0
    ]
    indices = {state: index for index, state in enumerate({state for pair in transitions for state in pair})}
    counts = np.zeros((len(indices), len(indices)))
    for source, target in transitions:
        counts[indices[source], indices[target]] += 1
    return counts


def simulate_states(rng, n_frames, n_states, hold_probability=0.8):
    return rng.integers(n_states, size=n_frames + 1)[np.cumsum(rng.random(n_frames) > hold_probability)]


@pytest.mark.slow
@pytest.mark.parametrize("coupling", DIMER_DEPENDENCIES)
def test_exact_and_sampled_dimer_scores_match_reference_values(coupling):
    dimer = channel_dimer(coupling)
    ens = dimer.sample(10**6)
    sampled = {score: dm.score_dependency(ens, 1, score) for score in SCORES}
    for pair, values in DIMER_DEPENDENCIES[coupling].items():
        joint = dimer.pair_probabilities(list(pair))
        for score, expected in zip(SCORES, values, strict=True):
            assert round(score_transition_matrix(joint / joint.sum(1, keepdims=True), (2, 2), score), 4) == expected
            assert sampled[score].matrix[tuple(map(dimer.sites.index, pair))] == pytest.approx(expected, abs=0.02)
    channels = [[site for site in dimer.sites if site[0] == name] for name in "AB"]
    for dependency in sampled.values():
        partition = dependency.partition()
        assert (partition.subsystems, partition.fast_sites, partition.warnings) == (channels, [], [])


@pytest.mark.parametrize(("coupling", "trace", "frobenius"), [(0, 0, 0), (0.01, 0.032, 0.039936), (0.05, 0.16, 0.1792)])
def test_weak_coupling_scores_match_exact_values(coupling, trace, frobenius):
    actual = [score_transition_matrix(weak_coupling(coupling).matrix, (2, 2), score) for score in SCORES[:2]]
    assert actual == pytest.approx([trace, frobenius], abs=1e-12)


@given(seeds, st.integers(1, 5), st.integers(1, 5), st.sampled_from(SCORES))
def test_kronecker_products_score_zero(seed, n_a, n_b, score):
    a, b = (np.random.default_rng(seed + n).dirichlet(np.ones(n), n) for n in (n_a, n_b))
    assert score_transition_matrix(np.kron(a, b), (n_a, n_b), score) < 1e-12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param({"shape": (2, 3)}, r"expected \(6, 6\)", id="mismatched_shape"),
        pytest.param({"shape": 4}, "two sites", id="scalar_shape"),
        pytest.param({"matrix": np.ones((4, 4))}, "sum to 1", id="unnormalized_matrix"),
        pytest.param({}, "more than one stationary", id="ambiguous_stationary"),
        pytest.param({"stationary": [1, 1, 1, 1]}, "4 probabilities", id="unnormalized_stationary"),
    ],
)
def test_score_transition_matrix_rejects_invalid_argument(arguments, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        score_transition_matrix(**{"matrix": np.eye(4), "shape": (2, 2)} | arguments)


def test_reducible_matrix_is_scored_with_explicit_stationary_distribution():
    assert score_transition_matrix(np.eye(4), (2, 2), stationary=[0.5, 0, 0, 0.5]) == pytest.approx(2)


def test_scores_equal_those_of_deeptime_counts_of_each_pair():
    rng = np.random.default_rng(0)
    sizes = [2, 3, 2, 9, 5, 12]
    trajectories = [np.column_stack([simulate_states(rng, n, size) for size in sizes]) for n in (5000, 3000)]

    def score_paths(paths):
        return score_by_svd(TransitionCountEstimator(2, "sliding").fit_fetch(paths).count_matrix, "vamp2")

    site_scores = [score_paths([rows[:, i].copy() for rows in trajectories]) for i in range(6)]
    dependency = dm.score_dependency(dm.from_arrays(trajectories), 2)
    np.testing.assert_allclose(dependency.site_scores, site_scores)
    for i, j in combinations(range(6), 2):
        joint_score = score_paths([rows[:, i] * sizes[j] + rows[:, j] for rows in trajectories])
        expected = abs(joint_score - site_scores[i] * site_scores[j])
        assert dependency.matrix[j, i] == pytest.approx(expected, abs=1e-11)
        assert dependency.normalized[i, j] == pytest.approx(expected / (min(site_scores[i], site_scores[j]) - 1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::distmarkov.diagnostics.InputWarning")
@settings(max_examples=25)
@given(
    trajectory_lengths,
    st.integers(1, 20),
    chunking_options,
    st.sampled_from(SCORES),
    st.sampled_from([0, 0.02]),
    st.booleans(),
    seeds,
)
def test_gaps_and_sparse_labels_match_brute_force_for_any_chunking(
    lengths, lag, chunking, score, gap_probability, single_site_bands, seed
):
    assume(max(lengths) > lag)
    rng = np.random.default_rng(seed)
    column_labels = [[0, 1], [5, 10**9], [1, 2, 3], [4], [0, 61], [62, 63], range(3, 11), [0, 1]]
    trajectories = [
        np.column_stack([np.array(labels)[simulate_states(rng, n, len(labels), 0.5)] for labels in column_labels])
        for n in lengths
    ]
    for rows in trajectories:
        rows[rng.random(rows.shape) < gap_probability] = -1
    ens = dm.from_arrays(trajectories, sites=[0, 1, 2, 3, 4, 5, 6, 4])
    site_columns = list(ens.site_columns.values())
    site_counts = [count_by_brute_force(trajectories, columns, lag) for columns in site_columns]
    assume(all(counts.size for counts in site_counts))
    chunking["block_frames"] += 15
    with dm.configure(**chunking), pytest.MonkeyPatch.context() as patch:
        patch.setattr(state_tiles, "MAX_BAND_TRANSITIONS", 1 if single_site_bands else 1024)
        dependency = dm.score_dependency(ens, lag, score, unassigned="split")
    site_scores = [score_by_svd(counts, score) for counts in site_counts]
    np.testing.assert_allclose(dependency.site_scores, site_scores)
    assert dependency.n_pairs.tolist() == [counts.sum() for counts in site_counts]
    for i, j in combinations(range(7), 2):
        joint_counts = count_by_brute_force(trajectories, np.append(site_columns[i], site_columns[j]), lag)
        expected = abs(score_by_svd(joint_counts, score) - site_scores[i] * site_scores[j]) if joint_counts.size else 0
        assert dependency.matrix[i, j] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("max_bitset_states", [6, 1], ids=["bitsets", "sparse"])
def test_rank_one_retains_only_coupling_of_slowest_process(score, max_bitset_states, monkeypatch):
    monkeypatch.setattr(state_tiles, "MAX_BITSET_STATES", max_bitset_states)
    rng = np.random.default_rng(1)
    # A state has a slow bit and a fast bit. Sites 0 and 1 share only the fast bit, and sites 0 and 2 only the slow bit.
    slow, fast = ([simulate_states(rng, 100_000, 2, probability) for _ in range(2)] for probability in (0.95, 0.5))
    three_state_site = np.where(slow[0], 2, simulate_states(rng, 100_000, 2, 0))
    ens = dm.from_arrays([np.column_stack([2 * slow[0] + fast[0], 2 * slow[1] + fast[0], three_state_site])])
    full_rank, rank_one = (dm.score_dependency(ens, 1, score, rank=rank) for rank in (None, 1))
    np.testing.assert_allclose(dm.score_dependency(ens, 1, score, rank=50).matrix, full_rank.matrix, atol=1e-10)
    assert rank_one.site_scores[0] == pytest.approx(1 + 0.95 ** (2 if score in ("vamp2", "frobenius") else 1), abs=0.01)
    assert rank_one.matrix[0, 2] > 0.5
    assert full_rank.matrix[0, 1] > 1
    assert rank_one.matrix[0, 1] < 0.01


def test_rejects_site_with_too_many_states():
    with pytest.raises(TooLargeError, match="site 1 has more than 1,000 states"):
        dm.score_dependency(dm.from_arrays([np.column_stack([np.zeros(1500, int), np.arange(1500)])]), 1)


def test_rejects_pair_with_too_many_joint_states_for_svd(monkeypatch):
    monkeypatch.setattr(state_scores, "MAX_DECOMPOSED_STATES", 50)
    ens = dm.from_arrays([np.random.default_rng(0).integers(10, size=(2000, 2))])
    with pytest.raises(TooLargeError, match="100 joint states"):
        dm.score_dependency(ens, 1, "vamp1")


def test_rejects_states_without_assigned_frame_pair():
    with pytest.raises(dm.DistmarkovError, match="every frame pair spans a -1"):
        dm.score_dependency(dm.from_arrays([np.array([[0, 1], [-1, -1], [1, 0]])]), 1, unassigned="split")


@pytest.mark.parametrize("n_states", [2, 9])
def test_unassigned_site_scores_zero_and_is_in_no_subsystem(n_states):
    path = simulate_states(np.random.default_rng(0), 4000, n_states)
    dependency = dm.score_dependency(dm.from_arrays([np.column_stack([path, np.full(4000, -1), path])]), 1)
    assert not dependency.normalized[1].any()
    assert dependency.partition().subsystems == [[0, 2]]
