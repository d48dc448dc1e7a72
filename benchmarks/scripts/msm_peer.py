"""XTC files to an MSM with MDTraj, deeptime and scikit-learn.

The variant "tuned" also decodes in one process per core, and fits k-means to a sample of the frames.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import mdtraj
import numpy as np


def compute_torsions(topology, path):
    run = mdtraj.load(path, top=topology)
    angles = np.hstack([compute(run, periodic=False)[1] for compute in (mdtraj.compute_phi, mdtraj.compute_psi)])
    return np.hstack([np.cos(angles), np.sin(angles)])


if __name__ == "__main__":
    directory, topology, variant = sys.argv[1:]
    featurize_file, paths = (
        partial(compute_torsions, mdtraj.load_topology(topology)),
        sorted(Path(directory).glob("*.xtc")),
    )
    if variant == "tuned":
        with ProcessPoolExecutor() as pool:
            features = list(pool.map(featurize_file, paths))
    else:
        features = list(map(featurize_file, paths))

    from deeptime.decomposition import TICA
    from deeptime.markov.msm import MaximumLikelihoodMSM
    from sklearn.cluster import KMeans

    tica = TICA(lagtime=5, dim=4).fit(features).fetch_model()
    projected = np.vstack([tica.transform(run) for run in features]).astype(np.float32)
    stride = max(1, len(projected) // 200_000) if variant == "tuned" else 1
    kmeans = KMeans(100, n_init=1, random_state=0).fit(projected[::stride])
    states = np.split(kmeans.predict(projected), np.cumsum([len(run) for run in features])[:-1])
    print(*MaximumLikelihoodMSM(lagtime=5).fit(states).fetch_model().timescales(3))
