import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import distmarkov as dm
from distmarkov.engine.blocks import PassRequirements, plan_spans
from distmarkov.engine.folds import MAX_FOLDS, compute_fold_offsets
from distmarkov.engine.graph import Reduction, map_tasks, persist_tasks, run_reductions
from distmarkov.errors import WorkerLostError


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4))
def test_reduction_of_any_size_merges_in_order_and_finalizes_once(sizes):
    reductions = [Reduction([partial(list, [i]) for i in range(n)], list.__add__, str) for n in sizes]
    assert run_reductions(reductions, "test") == [str(list(range(n))) for n in sizes]


def test_task_count_is_independent_of_trajectory_count():
    rows = np.zeros((200_000, 8), np.float32)
    single, split = dm.from_arrays([rows]), dm.from_arrays(list(rows.reshape(-1, 10, 8)))
    task_count = len(plan_spans(single, PassRequirements(), "test"))
    assert len(plan_spans(split, PassRequirements(), "test")) == task_count <= os.cpu_count()


@pytest.mark.slow
@pytest.mark.integration
def test_cluster_results_equal_local_results(cluster, tmp_path):
    arrays = [np.random.default_rng(seed).normal(size=(3000, 4)).cumsum(axis=0) % 5 for seed in range(3)]

    def compute_counts(store):
        ens = dm.from_arrays(arrays, store=store)
        projected = dm.fit_tica(ens, 2, 2).transform(ens)
        return dm.count_transitions(dm.fit_kmeans(projected, 5).assign(projected), 2).matrix.toarray()

    expected = compute_counts(tmp_path / "local")
    with Client(cluster), dm.configure(task_frames=1000):
        assert_allclose(compute_counts(tmp_path / "cluster"), expected, rtol=0)
        assert os.getpid() not in map_tasks([partial(os.getpid)] * 2, "test")
        handles = persist_tasks([partial(np.arange, 3), partial(np.arange, 5)], "test")
        assert map_tasks([partial(np.sum, handle) for handle in handles], "test") == [3, 10]
        next((tmp_path / "local").glob("batches/*/*/c/0/0")).unlink()
        with pytest.raises(dm.DistmarkovError, match="missing"):
            dm.covariances(dm.open_ensemble(tmp_path / "local"), 1)


@pytest.mark.integration
def test_terminated_process_raises_worker_lost_error():
    with pytest.raises(WorkerLostError, match="during test"):
        map_tasks([partial(os._exit, 1)], "test", processes=True)


@pytest.mark.integration
def test_script_without_main_guard_can_use_processes(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from functools import partial\nfrom distmarkov.engine.graph import map_tasks\n"
        "print(map_tasks([partial(abs, -1), partial(abs, -2)], 'test', processes=True))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "[1, 2]\n"


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=80), st.integers(1, 40))
def test_fold_count_is_bounded_and_every_fold_has_pairs(lengths, lag):
    ens = dm.from_arrays([np.zeros(n, int) for n in [*lengths, lag + 1]])
    edges = compute_fold_offsets(ens, lag)
    has_pair = np.concatenate([np.arange(n) < n - lag for n in ens.lengths])
    assert (edges[0], edges[-1]) == (0, ens.n_frames)
    assert len(edges) - 1 <= MAX_FOLDS
    assert np.all(np.diff(edges) > 0)
    assert np.add.reduceat(has_pair, edges[:-1]).all()


def test_folds_do_not_split_trajectories_or_start_groups_if_there_are_enough():
    trajectories = [np.zeros(1000, int)] * 24
    assert compute_fold_offsets(dm.from_arrays(trajectories), 1).tolist() == list(range(0, 24_001, 1000))
    assert compute_fold_offsets(dm.from_arrays(trajectories, starts=np.arange(24) // 2), 1).tolist() == list(
        range(0, 24_001, 2000)
    )
    assert len(compute_fold_offsets(dm.from_arrays(trajectories[:1]), 1)) == 21
