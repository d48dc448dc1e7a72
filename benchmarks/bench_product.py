"""The product model at 2^200 states, and the fit of many subsystems against a loop over deeptime."""

import numpy as np

import distmarkov as dm
from benchmarks.harness import ResultRow, compare_with_peer, measure_best_time, monitor_memory
from distmarkov.imd import product_of, validate_imd


def _sample_switches(n_frames, n_sites):
    rng = np.random.default_rng(0)
    flips = rng.random((n_frames, n_sites), np.float32) < np.geomspace(0.003, 0.05, n_sites)
    return np.bitwise_xor.accumulate(flips, axis=0).astype(np.int32)


def _benchmark_large_product():
    p01, p10 = np.random.default_rng(0).uniform(0.001, 0.02, (2, 200))
    matrices = [[[1 - a, a], [b, 1 - b]] for a, b in zip(p01, p10, strict=True)]

    def analyze_product():  # rebuilds the product, so that no spectrum is cached
        model = product_of(matrices)
        return model.timescales(100), model.relaxation(0, {1: 1}, range(1000), combine="sum")

    seconds, (timescales, relaxation) = measure_best_time(analyze_product)
    rates = np.zeros(1)
    for rate in -np.log1p(-p01 - p10):
        rates = np.sort(np.append(rates, rates + rate))[:101]
    np.testing.assert_allclose(timescales, 1 / rates[1:])
    np.testing.assert_allclose(relaxation, (1 - (1 - p01 - p10) ** np.arange(1000)[:, None]) @ (p01 / (p01 + p10)))
    label = "200 two-state subsystems: build the product, its 100 slowest timescales, a relaxation at 1,000 times"
    return ResultRow(label, f"{seconds:.3g} s", "under 1 s", seconds < 1)


def _get_slowest_timescales(imd):
    return [model.timescales(1)[0] for model in imd.models]


def _fit_peer_on_states(trajectory, lag):
    from deeptime.markov import TransitionCountEstimator
    from deeptime.markov.msm import MaximumLikelihoodMSM

    counts = TransitionCountEstimator(lag, "sliding").fit_fetch(trajectory).submodel_largest()
    return MaximumLikelihoodMSM().fit_fetch(counts).timescales(1)[0]


def _fit_peer_on_features(rows, lag, n_clusters):
    from deeptime.decomposition import TICA
    from sklearn.cluster import KMeans

    points = TICA(lag, dim=1).fit_fetch(rows).transform(rows)
    # Clustering a sample is the peer's fastest setting, and what fit_imd does.
    clusters = KMeans(n_clusters, n_init=1, random_state=0).fit(points[:: max(1, len(points) // 20_000)])
    return _fit_peer_on_states(clusters.predict(points), lag)


def _benchmark_states(states):
    trajectories, ens = np.ascontiguousarray(states.T), dm.from_arrays([states])
    return compare_with_peer(
        f"fit_imd on states: {len(trajectories)} subsystems by {len(states):,} frames, no error bars",
        lambda: _get_slowest_timescales(dm.fit_imd(ens, [[site] for site in ens.sites], 2, n_samples=0)),
        "a deeptime MSM for each",
        lambda: [_fit_peer_on_states(trajectory, 2) for trajectory in trajectories],
        lambda actual, expected: np.allclose(actual, expected, rtol=1e-4),
        2,
    )


def run_benchmarks(quick):
    yield _benchmark_large_product()
    yield _benchmark_states(_sample_switches(300_000 if quick else 2_000_000, 20))

    n_frames, n_sites = (30_000, 10) if quick else (200_000, 200)
    states, subsystems = _sample_switches(n_frames, n_sites), [[site] for site in range(n_sites)]
    yield _benchmark_states(states)
    ens = dm.from_arrays([states])
    with monitor_memory() as peaks:
        seconds, _ = measure_best_time(lambda: validate_imd(dm.fit_imd(ens, subsystems, 2), ens), max_repeats=2)
    yield ResultRow("the same with error bars, and validate_imd", f"{seconds:.3g} s", peak_bytes=peaks.driver)

    n_sites = min(n_sites, 20)
    noise = np.random.default_rng(1).standard_normal((n_frames, 4 * n_sites), np.float32)
    features = np.repeat(states[:, :n_sites], 4, axis=1).astype(np.float32) + noise / 5
    subsystem_features = [np.ascontiguousarray(columns) for columns in np.split(features, n_sites, axis=1)]
    ens = dm.from_arrays([features], sites=np.repeat(range(n_sites), 4))
    yield compare_with_peer(
        f"fit_imd on features: {n_sites} subsystems of 4 columns by {n_frames:,} frames, 20 states each, no error bars",
        lambda: _get_slowest_timescales(
            dm.fit_imd(ens, subsystems[:n_sites], 2, n_components=1, n_clusters=20, n_samples=0)
        ),
        "deeptime and scikit-learn for each",
        lambda: [_fit_peer_on_features(columns, 2, 20) for columns in subsystem_features],
        lambda actual, expected: np.allclose(actual, expected, rtol=0.02),
        2,
    )
