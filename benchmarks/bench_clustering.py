"""k-means and assignment against scikit-learn."""

from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.metrics import pairwise_distances_argmin_min

import distmarkov as dm
from benchmarks.harness import compare_with_peer
from benchmarks.inputs import make_basin_features


def compute_inertia(frames, centers):
    return np.sum(pairwise_distances_argmin_min(frames, centers.astype(frames.dtype))[1].astype(float) ** 2)


def benchmark_fit(frames, n_clusters):
    ens = dm.from_arrays([frames])
    mini_batch = partial(MiniBatchKMeans, batch_size=8192, compute_labels=False)
    peers = [("scikit-learn", KMeans, 5), ("its mini-batch version", mini_batch, None)]
    for name, estimator, target in peers:
        inertia_excess = []

        def has_similar_inertia(actual, expected, inertia_excess=inertia_excess):
            inertia_excess.append(compute_inertia(frames, actual) / compute_inertia(frames, expected) - 1)
            return inertia_excess[0] < 0.02

        row = compare_with_peer(
            f"k-means, {len(frames):,} x {frames.shape[1]}, {n_clusters} clusters",
            lambda: dm.fit_kmeans(ens, n_clusters).centers,
            name,
            lambda estimator=estimator: estimator(n_clusters, n_init=1, random_state=0).fit(frames).cluster_centers_,
            has_similar_inertia,
            target,
        )
        yield replace(row, measured=f"{row.measured}; inertia {inertia_excess[0]:+.1%}")


def benchmark_assignment(frames, n_clusters):
    ens = dm.from_arrays([frames])
    kmeans = dm.fit_kmeans(ens, n_clusters)
    peer = KMeans(n_clusters, n_init=1, max_iter=1).fit(frames[: 4 * n_clusters])
    peer.cluster_centers_ = kmeans.centers.astype(frames.dtype)
    return compare_with_peer(
        f"assignment, {len(frames):,} x {frames.shape[1]}, {n_clusters} clusters",
        lambda: kmeans.assign(ens)[0],
        "scikit-learn",
        lambda: peer.predict(frames),
        # scikit-learn's float32 distances give a different label at some near-ties.
        lambda actual, expected: np.mean(actual == expected) > 0.9999,
        2 if frames.shape[1] <= 5 else 1,
    )


def run_benchmarks(quick):
    n_frames = 50_000 if quick else 10**6
    for n_columns, n_clusters in [(4, 100), (10, 300)]:
        yield from benchmark_fit(make_basin_features(n_frames, n_columns), n_clusters)
    for n_columns, n_clusters in [(2, 100), (4, 1000), (10, 200), (50, 200)]:
        yield benchmark_assignment(make_basin_features(2 * n_frames, n_columns), n_clusters)
