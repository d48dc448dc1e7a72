"""Error bars, effective counts and held-out comparisons, on systems whose correct verdict is known."""

import numpy as np
import pytest

import distmarkov as dm
from distmarkov.imd import fit_discretization, fit_imd, fit_imd_states, validate_imd
from distmarkov.systems import sample_chain, sample_chains, tetramer, three_state_chains, weak_coupling

ignore_diagnostics = pytest.mark.filterwarnings("ignore::distmarkov.diagnostics.DistmarkovWarning")


def simulate_switches(flip_probabilities, n_frames, seed=0):
    flips = np.random.default_rng(seed).random((n_frames, len(flip_probabilities))) < flip_probabilities
    return flips.cumsum(axis=0) % 2


def fit_and_validate(ens, part=None, lag=1, **options):
    imd = fit_imd(ens, part or [[site] for site in ens.site_columns], lag, n_samples=0, **options)
    return imd, validate_imd(imd, ens, n_samples=20)


def get_coupled_subsystems(validation):
    return [comparison.subsystems for comparison in validation.comparisons if comparison.coupled]


@pytest.mark.slow
def test_intervals_cover_true_timescales():
    rates = -np.log([0.98, 0.9, 0.98 * 0.9])
    ensembles = (dm.from_arrays([simulate_switches([0.01, 0.05], 20_000, seed)]) for seed in range(60))
    models = [fit_imd(ens, [[0], [1]], 1) for ens in ensembles]
    lower, upper = (np.array([getattr(imd.processes(3), bound) for imd in models]) for bound in ("lower", "upper"))
    assert np.all(np.mean((lower < 1 / rates) & (1 / rates < upper), axis=0) >= 0.88)
    deviations = np.std([imd.timescales(3) for imd in models], axis=0)
    np.testing.assert_allclose(np.median(upper - lower, axis=0), 2 * 1.96 * deviations, rtol=0.3)


def test_subsystem_intervals_equal_bootstrap_of_each_model():
    imd = fit_imd(three_state_chains(2).sample(5_000), [[0], [1]], 2, seed=4)
    actual = imd.subsystem_timescales()
    for index, model in enumerate(imd.models):
        expected = model.bootstrap(seed=4, k=2).timescales
        np.testing.assert_allclose(actual.lower[index, :2], expected.lower, rtol=1e-3)
        np.testing.assert_allclose(actual.upper[index, :2], expected.upper, rtol=1e-3)
    assert np.isnan(actual.estimate[:, 2]).all()


def test_zero_resamples_give_nan_intervals():
    assert np.isnan(fit_imd(tetramer().sample(30_000), [["gate1"]], 1, n_samples=0).processes(1).lower).all()


def test_effective_counts_and_gain_match_tetramer_values():
    gates = tetramer().sample(400_000)
    imd, _ = fit_and_validate(gates, lag=2)
    closed_counts, n_openings = (gates[0] == 0).sum(axis=0) / 2, (np.diff(gates[0], axis=0) == 1).sum(axis=0)
    np.testing.assert_allclose(imd.sufficiency.rarest_counts, closed_counts, rtol=1e-3)
    np.testing.assert_allclose(imd.sufficiency.crossings, n_openings, rtol=0.05)
    p_closed = 1 - 0.66645166**0.25
    assert imd.sufficiency.log10_gain == pytest.approx(np.log10(p_closed / 4 / p_closed**4), abs=0.05)
    pooled_imd, _ = fit_and_validate(gates, lag=2, pool=True)
    assert pooled_imd.sufficiency.log10_gain - imd.sufficiency.log10_gain == pytest.approx(np.log10(4), abs=0.01)


def test_held_out_likelihoods_match_brute_force():
    trajectories = list(weak_coupling(0.03).sample(300, n_runs=12))
    _, validation = fit_and_validate(dm.from_arrays(trajectories))

    def compute_log_likelihoods(paths, n):
        counts = np.array([np.bincount(n * path[:-1] + path[1:], minlength=n * n).reshape(n, n) for path in paths])
        training_counts = counts.sum(axis=0) - counts + 1 / n
        return (counts * np.log(training_counts / training_counts.sum(axis=2, keepdims=True))).sum(axis=(1, 2)) / 299

    joint = compute_log_likelihoods([rows @ [2, 1] for rows in trajectories], 4)
    product = sum(compute_log_likelihoods([rows[:, site] for rows in trajectories], 2) for site in (0, 1))
    (comparison,) = validation.comparisons
    assert comparison.joint_log_likelihood == pytest.approx(joint.mean())
    assert comparison.product_log_likelihood == pytest.approx(product.mean())
    assert comparison.standard_error == pytest.approx(np.std(joint - product, ddof=1) / np.sqrt(12))


@pytest.mark.slow
def test_independent_subsystems_pass_every_comparison():
    for seed in range(10):
        _, validation = fit_and_validate(three_state_chains(3).sample(5_000, seed))
        outcomes = [(result.n_states, result.coarse, result.joint_is_better) for result in validation.comparisons]
        assert outcomes == [(27, False, False), (8, True, False), (4, True, False)]
        assert validation.warnings == []


def test_strong_coupling_gives_warning_and_joint_timescales():
    _, validation = fit_and_validate(weak_coupling(0.05).sample(100_000))
    assert "are coupled" in validation.warnings[0]
    np.testing.assert_allclose(validation.comparisons[0].joint_timescales, -1 / np.log([0.8, 0.64, 0.6]), rtol=0.03)
    np.testing.assert_allclose(validation.comparisons[0].product_timescales, -1 / np.log([0.8, 0.6, 0.48]), rtol=0.03)


def test_weak_coupling_gives_only_note():
    _, validation = fit_and_validate(weak_coupling(0.01).sample(100_000))
    assert validation.warnings == []
    assert "weakly coupled" in validation.notes[-1]


def test_pooling_different_subunits_gives_warning():
    ens = dm.from_arrays([simulate_switches([0.01, 0.05], 50_000)])
    assert not fit_and_validate(ens)[1].warnings
    assert "pooled but not identical" in fit_and_validate(ens, pool=True)[1].warnings[0]


@pytest.mark.slow
def test_detects_coupled_pair_and_short_lag_among_forty_subsystems():
    rows = simulate_switches([0.003, 0.003, *[0.05] * 38], 40_000)
    rows[:, 1] = rows[:, 0] ^ simulate_switches([0.001], 40_000, 1)[:, 0]
    rows[:, 39] ^= np.random.default_rng(1).random(40_000) < 0.1  # misassigned frames shorten the apparent timescale
    _, validation = fit_and_validate(dm.from_arrays([rows]))
    assert "10^12.0 global states cannot be estimated" in validation.notes[1]
    comparison = validation.comparisons[-1]
    assert (comparison.subsystems, comparison.n_candidates, comparison.coupled) == ([0, 1], 66, True)
    assert comparison.joint_timescales[0] == pytest.approx(-1 / np.log(0.998), rel=0.3)
    assert validation.rising == [39]
    assert validation.diagnostics[0].values == {"subsystems": [39], "lag": 1}
    assert np.isfinite(validation.timescales[39].lower[0, 0])
    assert sum(np.isfinite(result.lower).any() for result in validation.timescales) < 25


@pytest.mark.slow
def test_features_and_stored_states_give_same_validation(tmp_path):
    paths = sample_chains([[0.999, 0.001], [0.02, 0.98]], 60_000, 2).T
    ens = dm.from_arrays([paths + 0.05 * np.random.default_rng(0).normal(size=paths.shape)], dt="1 ns")
    imd = fit_imd(ens, [[0], [1]], 2)
    validation = validate_imd(imd, ens, ["1 ns", 6])
    assert validation.timescales[0].lags.tolist() == [1, 2, 6]
    assert validation.timescales[0].timescales[1, 0] == pytest.approx(imd.models[0].timescales(1)[0])
    # Two coarse states retain the slow process only if the split lies between the wells, even if one is rare.
    np.testing.assert_allclose(validation.comparisons[-1].product_timescales[:3], imd.timescales(3), rtol=0.01)
    with dm.configure(block_frames=999, task_frames=20_000):
        states_validation = validate_imd(imd, imd.assign(ens, tmp_path / "states.zarr"), [1, 6])
    states_validation.save(tmp_path / "validation.zarr")
    loaded = dm.load(tmp_path / "validation.zarr")
    assert repr(loaded) == repr(validation)
    assert repr(loaded.comparisons[0]) == repr(validation.comparisons[0])
    assert loaded.comparisons[0].to_xarray().identical(validation.comparisons[0].to_xarray())


def test_pentapeptide_passes_validation(pentapeptide):
    imd = fit_imd(pentapeptide, [[2], [3], [4]], 5)
    validation = validate_imd(imd, pentapeptide)
    assert (imd.warnings, validation.warnings) == ([], [])
    np.testing.assert_allclose(validation.comparisons[0].joint_timescales[:2], [4650, 4530], rtol=0.15)


@ignore_diagnostics
@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param({"lag": [1, 2]}, "different lags", id="different_lags"),
        pytest.param({"part": [["A", "B"]]}, "the product is the joint model", id="single_subsystem"),
        pytest.param({"lag": 150}, "too short to hold any out", id="too_few_folds"),
    ],
)
def test_note_explains_omitted_comparison(options, message):
    assert message in fit_and_validate(weak_coupling().sample(4_000), **options)[1].notes[-1]


@ignore_diagnostics
def test_subsystems_that_are_rarely_assigned_together_are_not_compared():
    rows = np.column_stack([simulate_switches([0.1, 0.1], 4_000), np.zeros(4_000, int)])
    rows[:2_000, 0] = rows[2_100:, 1] = -1
    imd, validation = fit_and_validate(dm.from_arrays([rows]))
    assert (validation.comparisons, validation.timescales[2]) == ([], None)
    assert "Too few frames" in validation.notes[-1]
    assert repr(validate_imd(imd, imd.assign(dm.from_arrays([rows])), n_samples=20)) == repr(validation)


def test_rejects_ensemble_instead_of_model():
    ens = weak_coupling().sample(4_000)
    with pytest.raises(dm.DistmarkovError, match="result of fit_imd"):
        validate_imd(ens, ens)


@pytest.mark.slow
def test_subsystem_too_large_to_resample_gives_warning_and_no_intervals():
    rows = np.column_stack([np.random.default_rng(0).integers(2_100, size=30_000), simulate_switches([0.1], 30_000)])
    ens = dm.from_arrays([rows])
    with pytest.warns(dm.DistmarkovWarning, match="over 2,000 states get no error bars .*2,100 states"):
        imd = fit_imd(ens, [[0], [1]], 1)
    assert np.isnan(imd.subsystem_timescales().lower[:, 0]).tolist() == [True, False]
    assert [result.samples.size for result in validate_imd(imd, ens, [1]).timescales] == [0, 100]


def test_too_few_folds_give_no_error_bars():
    with pytest.warns(dm.DistmarkovWarning, match="no error bars"):
        imd = fit_imd(dm.from_arrays([sample_chain([[0.5, 0.5], [0.5, 0.5]], 70)]), [[0]], 1)
    assert np.isnan(imd.processes(1).upper).all()


@pytest.mark.slow
def test_significant_pairs_reveal_coupled_rates_among_faster_subsystems():
    states, rng = simulate_switches([0.002] * 12 + [0.004, 0], 200_000), np.random.default_rng(1)
    states[:, 13] = np.cumsum(rng.random(len(states)) < np.where(states[:, 12], 0.05, 0.005)) % 2
    ens = dm.from_arrays([states])
    partition = dm.score_dependency(ens, 2).partition()
    assert (len(partition.subsystems), partition.significant_pairs) == (14, [[12, 13]])
    imd = fit_imd(ens, partition, 2, n_samples=0)
    assert get_coupled_subsystems(validate_imd(imd, ens, pairs=partition.significant_pairs, n_samples=0)) == [[12, 13]]


@pytest.mark.parametrize(("last_probability", "expected"), [(0.01, []), (0.0005, [[12, 13]])], ids=["same", "slower"])
def test_last_of_many_pooled_subunits_is_compared(last_probability, expected):
    ens = dm.from_arrays([simulate_switches([0.01] * 13 + [last_probability], 100_000)])
    assert get_coupled_subsystems(fit_and_validate(ens, pool=True)[1]) == expected


def test_short_lag_of_several_subsystems_gives_one_warning():
    rows = simulate_switches([0.02] * 3, 20_000) ^ (np.random.default_rng(1).random((20_000, 3)) < [0.1, 0, 0.1])
    (diagnostic,) = fit_and_validate(dm.from_arrays([rows]))[1].diagnostics
    assert (diagnostic.code, diagnostic.values["subsystems"]) == ("subsystem_lag_too_short", [0, 2])


@pytest.mark.parametrize("source", ["sites", "assigned", "discretization"])
def test_fit_and_validation_apply_same_rule_to_unassigned_frames(source):
    rows = simulate_switches([0.01, 0.02], 40_000)
    discretization = fit_discretization(dm.from_arrays([rows.astype(float)]), [[0], [1]], 1, n_clusters=2)
    rows[1:][(np.diff(rows, axis=0) != 0) & (np.random.default_rng(1).random((39_999, 2)) < 0.75)] = -1
    ens = dm.from_arrays([rows])
    if source == "discretization":
        ens = ens.map(np.asarray, ["subsystem 0", "subsystem 1"], np.int32)
    for options, expected in [({}, 49.5), ({"unassigned": "split"}, 4 * 49.5)]:
        if source == "discretization":
            imd = fit_imd_states(discretization, ens, 1, n_samples=0, **options)
        else:
            imd = fit_imd(ens, [[0], [1]], 1, n_samples=0, **options)
        validation = validate_imd(imd, imd.assign(ens) if source == "assigned" else ens, [1], n_samples=0)
        assert imd.timescales(1)[0] == pytest.approx(expected, rel=0.2)
        assert validation.timescales[0].timescales[0, 0] == pytest.approx(imd.timescales(1)[0])
        assert validation.collective_timescale == pytest.approx(imd.timescales(1)[0], rel=0.05)
    with pytest.raises(dm.DistmarkovError, match=r"must equal imd\.unassigned='split'"):
        validate_imd(imd, ens, unassigned="milestone")


def test_rejects_states_with_different_dt():
    trajectories = [simulate_switches([0.01, 0.02], 20_000)]
    imd = fit_imd(dm.from_arrays(trajectories, "1 ns"), [[0], [1]], 1, n_samples=0)
    with pytest.raises(dm.DistmarkovError, match=r"states\.dt=100 ps must equal imd\.dt=1 ns"):
        validate_imd(imd, dm.from_arrays(trajectories, "100 ps"))
