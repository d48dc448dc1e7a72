import sys
from collections import Counter
from itertools import pairwise

import networkx as nx
import numpy as np
import pytest
from deeptime.markov.msm import MarkovStateModel
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import distmarkov as dm
from tests.markov.factories import FLOWS, make_block_counts, make_labelled_msm, make_low_rank_model
from tests.strategies import seeds

parametrize_reversible = pytest.mark.parametrize("reversible", [True, False])


@parametrize_reversible
@pytest.mark.parametrize("n_states", [12, 450])
def test_committors_flux_and_passage_times_match_deeptime(n_states, reversible):
    msm = make_labelled_msm(make_block_counts(1, n_states), reversible)
    reference = MarkovStateModel(msm.transition_matrix)
    source_indices, target_indices = [0, 2], [n_states - 3, n_states - 1]
    source, target = msm.states[source_indices], msm.states[target_indices]
    flux, expected = msm.flux(source, target, "ns"), reference.reactive_flux(source_indices, target_indices)
    assert_allclose(msm.committor(source, target), expected.forward_committor, atol=1e-10)
    assert_allclose(msm.committor(source, target, backward=True), expected.backward_committor, atol=1e-10)
    assert_allclose(0.2 * flux.gross_flux.toarray(), expected.gross_flux, atol=1e-14)
    assert_allclose(0.2 * flux.net_flux.toarray(), expected.net_flux, atol=1e-14)
    assert_allclose([0.2 * flux.total_flux, 0.2 * flux.rate], [expected.total_flux, expected.rate], rtol=1e-9)
    assert_allclose(msm.mfpt(source, target), 200 * reference.mfpt(source_indices, target_indices), rtol=1e-9)
    assert (flux.source, flux.target, flux.time_unit) == (source.tolist(), target.tolist(), "ns")


@parametrize_reversible
@pytest.mark.parametrize(("n", "barrier"), [(7, 1.0), (40, 18.0), pytest.param(100_000, 6.0, marks=pytest.mark.slow)])
def test_birth_death_chain_matches_closed_forms(n, barrier, reversible):
    pi = np.exp(-barrier * np.sin(np.linspace(0, np.pi, n)) ** 2 - np.linspace(0, 1, n))
    pi /= pi.sum()
    flow = 0.3 * np.minimum(pi[1:], pi[:-1])
    diagonal = pi - np.append(flow, 0) - np.append(0, flow)
    msm = dm.fit_msm(sparse.diags_array([flow, diagonal, flow], offsets=[-1, 0, 1]), reversible)
    resistance = np.append(0, np.cumsum(1 / flow))
    flux, rtol = msm.flux(0, n - 1), 1e-5 if n > 7 else 1e-12
    assert_allclose(flux.forward_committor, resistance / resistance[-1], rtol=rtol)
    assert_allclose(flux.backward_committor, 1 - resistance / resistance[-1], atol=rtol)
    assert_allclose(flux.total_flux, 1 / resistance[-1], rtol=rtol)
    assert_allclose(msm.mfpt(0, n - 1), np.sum(np.cumsum(pi)[:-1] / flow), rtol=rtol)
    assert_allclose(1 / flux.rate, msm.mfpt(0, n - 1), rtol=rtol)
    assert flux.pathways().paths == [list(range(n))]


def test_total_flux_is_inverse_round_trip_time_in_every_unit():
    msm = make_labelled_msm(make_block_counts(2, 9), reversible=False)
    for unit in (None, "us", "frames"):
        round_trip = msm.mfpt(5, 85, unit) + msm.mfpt(85, 5, unit)
        assert 1 / msm.flux(5, 85, unit).total_flux == pytest.approx(round_trip)
    assert msm.mfpt({5, 15}, range(5, 20, 10)) == 0


@given(seeds, st.integers(5, 12), st.booleans())
def test_pathways_are_sorted_and_sum_to_the_net_flux(seed, n_states, reversible):
    msm = make_labelled_msm(make_block_counts(seed, n_states, coupling=0.3), reversible)
    flux = msm.flux([5, 15], msm.states[-2:])
    pathways, net_flux, edge_fluxes = flux.pathways(1.0, max_paths=1000), flux.net_flux.toarray(), Counter()
    assert pathways.converged
    assert pathways.fractions.sum() == pytest.approx(1)
    assert np.all(np.diff(pathways.fluxes) <= 0)
    for path, value in zip(pathways.paths, pathways.fluxes, strict=True):
        assert path[0] in flux.source
        assert path[-1] in flux.target
        edge_fluxes.update(dict.fromkeys(pairwise(np.array(path) // 10), value))
    assert all(value <= net_flux[edge] * (1 + 1e-9) for edge, value in edge_fluxes.items())
    graph = nx.DiGraph(net_flux > 0)
    all_paths = (
        path for start in (0, 1) for path in nx.all_simple_edge_paths(graph, start, [n_states - 2, n_states - 1])
    )
    assert pathways.fluxes[0] == max(min(net_flux[edge] for edge in path) for path in all_paths)


def test_pathways_stop_at_requested_fraction_and_match_deeptime():
    msm = make_labelled_msm(make_block_counts(3, 8, coupling=0.3))
    paths, fluxes = MarkovStateModel(msm.transition_matrix).reactive_flux([0], [7]).pathways(0.8)
    actual = msm.flux(5, 75).pathways(0.8)
    assert actual.paths == [(10 * path + 5).tolist() for path in paths]
    assert_allclose(200 * actual.fluxes, fluxes)
    assert actual.fractions[:-1].sum() < 0.8 <= actual.fractions.sum()
    assert not msm.flux(5, 75).pathways(max_paths=2).converged


@parametrize_reversible
def test_lumped_flux_matches_deeptime_and_preserves_rate(reversible):
    msm = make_labelled_msm(make_block_counts(4, 9), reversible)
    flux = msm.flux([5], [75, 85])
    lumped = flux.lumped([[5, 15], [], [25, 35, 45], [75, 85]])
    assert lumped.sets == [[15], [], [25, 35, 45], [75, 85], [5], [55, 65]]
    assert (lumped.source, lumped.target) == ([4], [3])
    sets, expected = MarkovStateModel(msm.transition_matrix).reactive_flux([0], [7, 8]).coarse_grain([[1], [2, 3, 4]])
    order = [lumped.sets.index(sorted(10 * state + 5 for state in members)) for members in sets]
    assert_allclose(200 * lumped.net_flux.toarray()[np.ix_(order, order)], expected.net_flux, atol=1e-15)
    assert_allclose(lumped.forward_committor[order], expected.forward_committor)
    binned = flux.by_committor(4)
    assert (binned.sets[0], binned.sets[-1]) == ([5], [75, 85])
    assert np.all(np.diff(binned.forward_committor) > 0)
    for coarse in (lumped, binned, lumped.by_committor(2)):
        assert_allclose([coarse.total_flux, coarse.rate], [flux.total_flux, flux.rate])
        assert sorted(label for labels in coarse.sets for label in labels) == msm.states.tolist()


@pytest.mark.parametrize("n_sets", [2, 3, 4])
def test_pcca_matches_deeptime(n_sets):
    msm = make_labelled_msm(make_block_counts(5, 30, n_sets))
    actual, expected = msm.pcca(), MarkovStateModel(msm.transition_matrix).pcca(n_sets).memberships
    assert_allclose(actual.memberships, expected[:, (actual.memberships.T @ expected).argmax(axis=1)], atol=1e-6)
    populations = [msm.stationary_distribution[np.isin(msm.states, labels)].sum() for labels in actual.sets]
    assert_allclose(actual.populations, sorted(populations, reverse=True))
    assert_allclose(actual.free_energies, np.log(populations[0] / np.array(populations)), atol=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_pcca_with_anchors_matches_pcca_of_the_censored_chain(seed):
    counts = np.zeros((15, 15))
    counts[:12, :12] = make_block_counts(seed, 12, 3)
    for rare_state, neighbour in [(12, 0), (13, 5), (14, 11)]:  # each is entered once, and is slower than any well
        counts[rare_state, rare_state], counts[rare_state, neighbour], counts[neighbour, rare_state] = 1e-3, 1e-8, 1e-8
    msm = dm.fit_msm(counts)
    assert [12] in msm.pcca(4).sets
    matrix = msm.transition_matrix
    hitting_probabilities = np.linalg.solve(np.eye(3) - matrix[12:, 12:], matrix[12:, :12])
    expected = MarkovStateModel(matrix[:12, :12] + matrix[:12, 12:] @ hitting_probabilities).pcca(3).memberships
    expected = np.vstack([expected, hitting_probabilities @ expected])
    actual = msm.pcca(anchors=range(12))
    assert_allclose(actual.memberships, expected[:, (actual.memberships.T @ expected).argmax(axis=1)], atol=1e-4)
    assert 0.9 < actual.crispness <= 1
    assert msm.pcca(3, anchors=[0, 1]).sets == msm.pcca(3, anchors=[]).sets == msm.pcca(3).sets


def test_pcca_splits_birth_death_chain_at_its_barriers():
    msm = dm.fit_msm(FLOWS)
    assert msm.pcca().sets == [[0, 1], [4, 5], [2, 3]]
    psi = msm.eigenfunctions(1)[:, 0]
    assert_allclose(msm.pcca(2).memberships[:, 0], (psi - psi[-1]) / (psi[0] - psi[-1]), atol=1e-12)


def test_pcca_finds_wells_despite_complex_or_negative_eigenvalues():
    cycle = np.kron(np.eye(3) + 0.02 * np.roll(np.eye(3), 1, axis=1), np.ones((2, 2)))
    assert dm.fit_msm(cycle, reversible=False).pcca().sets == [[0, 1], [2, 3], [4, 5]]
    alternating = np.kron([[1, 0.05], [0.05, 1]], [[0.001, 1], [1, 0.001]])
    assert dm.fit_msm(alternating).pcca(2).sets == [[0, 1], [2, 3]]


def test_pcca_warns_of_empty_sets_and_avoids_them_by_default():
    with pytest.warns(dm.DistmarkovWarning, match="are empty"):
        results = [dm.fit_msm(make_block_counts(seed, 7, 1)).pcca(4) for seed in range(25)]
    for sets in results:
        assert sets.populations.sum() == pytest.approx(1)
        assert sets.empty_sets == [index for index, labels in enumerate(sets.sets) if not labels]
    assert not any(dm.fit_msm(make_block_counts(seed, 7, 1)).pcca().empty_sets for seed in range(25))


@parametrize_reversible
def test_observables_match_dense_matrix_powers(reversible):
    msm = make_labelled_msm(make_block_counts(6, 8, coupling=0.001), reversible)
    pi, (a, b), start = msm.stationary_distribution, np.random.default_rng(0).random((2, 8, 2)), np.eye(8)[1]
    assert_allclose(msm.expectation(a), pi @ a)
    for steps in ([3, 0, 1], [1000, 0, 1, 777]):
        powers, times = [np.linalg.matrix_power(msm.transition_matrix, s) for s in steps], [4 * s for s in steps]
        assert_allclose(msm.relaxation(15, a, times), [start @ power @ a for power in powers])
        assert_allclose(msm.relaxation(start, a[:, 0], times), [start @ power @ a[:, 0] for power in powers])
        assert_allclose(msm.correlation(a, times, other=b), [pi @ (a * (power @ b)) for power in powers])
    assert_allclose(msm.relaxation(15, a, "1 s"), pi @ a)
    functions = msm.eigenfunctions(2)
    assert_allclose(msm.correlation(functions, "2 ns"), np.exp(-2 / msm.timescales(2, "ns")))
    assert np.all(functions.max(axis=0) >= -0.999 * functions.min(axis=0))
    assert_allclose(msm.free_energies, np.log(pi.max() / pi), atol=1e-12)


@given(seeds, st.integers(0, 3))
@pytest.mark.slow
def test_low_rank_chain_matches_its_dense_matrix(seed, n_transient):
    chain = make_low_rank_model(seed, 16, n_transient=n_transient)
    matrix = (chain.operator.memberships @ chain.operator.emissions)[n_transient:, n_transient:]
    reference, source, target = MarkovStateModel(matrix), [4 - n_transient], [15 - n_transient]
    flux, expected = chain.flux([*range(n_transient), 4], 15), reference.reactive_flux(source, target)
    assert np.isnan(flux.forward_committor[:n_transient]).all()
    assert_allclose(flux.backward_committor[n_transient:], expected.backward_committor, atol=1e-10)
    assert_allclose(flux.net_flux.toarray()[n_transient:, n_transient:], expected.net_flux, atol=1e-12)
    assert_allclose([flux.rate, flux.by_committor().rate], expected.rate)
    assert_allclose(chain.mfpt(4, 15), reference.mfpt(source, target))
    assert_allclose(
        chain.relaxation(4, np.arange(16), 99), np.linalg.matrix_power(matrix, 99)[source[0]] @ range(n_transient, 16)
    )
    sets = chain.pcca(4)
    assert_allclose(sets.memberships.sum(axis=1), np.arange(16) >= n_transient)
    assert sets.assignments[:n_transient].tolist() == [-1] * n_transient


def test_large_low_rank_chain_is_analyzed_without_its_dense_matrix():
    chain = make_low_rank_model(0, 100_000, n_transient=1)
    sets = chain.pcca()
    assert np.mean([np.bincount(np.array(labels) % 4).max() / len(labels) for labels in sets.sets]) > 0.95
    flux = chain.flux(sets.sets[0], sets.sets[3])
    assert flux.lumped(sets).pathways(1.0).fluxes.sum() == pytest.approx(flux.total_flux)
    with pytest.raises(dm.DistmarkovError, match="Lump it first"):
        flux.pathways()
    with pytest.warns(dm.DistmarkovWarning, match="ignored: 0"):
        assert chain.mfpt(1, [0, 2]) == chain.mfpt(1, 2)
    with pytest.raises(dm.DistmarkovError, match="stationary probability 0: 0"):
        chain.mfpt(0, 1)


@pytest.mark.parametrize("n", [12, 45, 500])
def test_passage_time_to_very_rare_state_is_accurate(n):
    up, down = 0.1, 0.3 if n < 100 else 0.11
    matrix = up * np.eye(n, k=1) + down * np.eye(n, k=-1)
    msm = dm.fit_msm(matrix + np.diag(1 - matrix.sum(axis=1)), reversible=False)
    expected = sum(((down / up) ** np.arange(i + 1)).sum() / up for i in range(n - 1))
    assert msm.mfpt(0, n - 1) == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_repeated_timescale_has_its_full_multiplicity():
    counts = gate = sparse.csr_array([[30.0, 1], [1, 30]])
    for _ in range(10):
        counts = sparse.kronsum(counts, gate)
    expected = -1 / np.log(1 - np.array([2] * 11 + [4]) / 341)
    assert_allclose(dm.fit_msm(counts).timescales(12), expected, rtol=1e-6)


def test_to_deeptime_preserves_kinetics_and_labels():
    msm = make_labelled_msm(FLOWS)
    converted = msm.to_deeptime()
    assert_allclose(converted.timescales(3), msm.timescales(3, "frames"))
    assert converted.mfpt([0], [5]) == pytest.approx(msm.mfpt(5, 55, "frames"))
    assert converted.count_model.state_symbols.tolist() == msm.states.tolist()


def test_to_deeptime_raises_without_deeptime(monkeypatch):
    msm = make_labelled_msm(FLOWS)
    monkeypatch.setitem(sys.modules, "deeptime.markov", None)
    with pytest.raises(dm.DistmarkovError, match="needs deeptime"):
        msm.to_deeptime()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        pytest.param(lambda msm: msm.mfpt(0, 5), "source has labels that are not in the model: 0", id="unknown_label"),
        pytest.param(lambda msm: msm.mfpt(5.0, 15), "source=5.0 must be an integer label", id="float_label"),
        pytest.param(lambda msm: msm.mfpt([[5], [15, 25]], 15), "must be an integer label", id="nested_labels"),
        pytest.param(lambda msm: msm.mfpt([], 15), "source is empty", id="empty_source"),
        pytest.param(lambda msm: msm.flux([5, 15], 15), "both contain 15", id="source_overlaps_target"),
        pytest.param(lambda msm: msm.flux(5, 15).pathways(0), "fraction=0", id="zero_fraction"),
        pytest.param(lambda msm: msm.flux(5, 15).lumped([[5], [5]]), r"sets\[1\] repeats 5", id="overlapping_sets"),
        pytest.param(lambda msm: msm.flux(5, 15).lumped(3), "list of lists", id="scalar_sets"),
        pytest.param(lambda msm: msm.pcca(7), "n=7 must be at most 6", id="more_sets_than_states"),
        pytest.param(lambda msm: msm.pcca(2, anchors={5, 6}), "not in the model: 6", id="unknown_anchor"),
        pytest.param(lambda msm: msm.relaxation([0, 0, 0, 0, 0, 1], np.ones(6), 4), "as floats", id="integer_start"),
        pytest.param(lambda msm: msm.pcca(1000), "at most 200", id="set_count_above_limit"),
        pytest.param(lambda msm: msm.expectation([1, 2]), "each of the 6 states", id="short_observable"),
        pytest.param(lambda msm: msm.relaxation(5, np.ones(6), 6), "Use 4 or 8 frames", id="time_not_multiple_of_lag"),
        pytest.param(lambda msm: msm.relaxation(np.ones(6), np.ones(6), 4), "sums to 1", id="unnormalized_start"),
        pytest.param(
            lambda msm: msm.correlation(np.ones(6), 4, other=np.ones((6, 2))), "must equal", id="mismatched_observables"
        ),
    ],
)
def test_analysis_rejects_invalid_argument(call, message):
    with pytest.raises(dm.DistmarkovError, match=message):
        call(make_labelled_msm(FLOWS))


def test_latent_model_with_trap_matches_msm_without_the_trap():
    counts = np.zeros((7, 7))
    counts[:6, :6] = 100 * np.kron([[1, 0.02, 0], [0.02, 2, 0.05], [0, 0.05, 3]], np.ones((2, 2)))
    counts[5, 6], counts[6, 6] = 1, 500
    with pytest.warns(dm.DistmarkovWarning):
        latent = dm.fit_latent(counts, 4)
    msm = dm.fit_msm(counts[:6, :6])
    assert latent.pcca().sets == msm.pcca().sets
    assert latent.mfpt([0, 1], [4, 5]) == pytest.approx(msm.mfpt([0, 1], [4, 5]))
    assert latent.flux([0, 1], [4, 5]).rate == pytest.approx(msm.flux([0, 1], [4, 5]).rate)
