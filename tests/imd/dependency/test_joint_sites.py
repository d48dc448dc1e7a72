"""Partitions of ensembles with a joint site, whose columns depend on two other sites."""

import numpy as np

import distmarkov as dm
from tests.pipeline.factories import simulate_switches


def test_joint_site_does_not_merge_its_two_members():
    signals = [simulate_switches(5000, seed) @ [[1.0, 0, 1], [0, 1, 1]] for seed in range(6)]
    trajectories = [signal + 0.1 * np.random.default_rng(0).normal(size=signal.shape) for signal in signals]
    dependency = dm.score_dependency(dm.from_arrays(trajectories, sites=["A", "B", "A -- B"]), 2)
    partition = dependency.partition()
    assert (partition.subsystems, partition.fast_sites) == ([["A"], ["B"]], [])
    assert len(dm.report.plot_dependency_matrix(dependency, partition).get_xticks()) == 2
