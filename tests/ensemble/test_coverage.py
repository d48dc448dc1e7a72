import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distmarkov as dm
from distmarkov.arrays import compute_offsets
from distmarkov.engine.write import update_ensemble
from distmarkov.ensemble.coverage import compute_coverage, select_added_pairs
from distmarkov.storage.directory import StorageDirectory
from distmarkov.storage.manifests import read_manifest


def list_pairs(ens, lag):
    return sorted((trajectory[t], trajectory[t + lag]) for trajectory in ens for t in range(len(trajectory) - lag))


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=5), st.integers(1, 6))
def test_old_and_added_pairs_contain_each_pair_exactly_once(tmp_path_factory, sizes, lag):
    old_lengths, added_lengths = np.array([*sizes, (3, 2)]).T
    trajectories = [100 * i + np.arange(n) for i, n in enumerate(old_lengths + added_lengths)]
    directory = StorageDirectory.from_location(tmp_path_factory.mktemp("store"))
    old = dm.from_arrays(
        [trajectory[:n] for trajectory, n in zip(trajectories, old_lengths, strict=True) if n], store=directory.url
    )
    complete = dm.from_arrays(trajectories)
    reused_rows = np.column_stack([complete.edges[:-1], compute_offsets(old_lengths)[:-1], old_lengths])
    new, _ = update_ensemble(complete, directory, read_manifest(directory), reused_rows, label="test")
    added = select_added_pairs(new, compute_coverage(old), lag)
    assert sorted(list_pairs(old, lag) + list_pairs(added, lag)) == list_pairs(complete, lag)


def test_added_pairs_are_none_after_rows_are_removed_split_or_replaced(tmp_path):
    ens = dm.from_arrays([np.arange(20).reshape(10, 2)] * 2, store=tmp_path / "a")
    old = compute_coverage(ens)
    assert select_added_pairs(ens, old, 2).n_frames == 0
    modified_ensembles = [
        ens.select_trajectories([1]),
        ens.select_rows(np.array([0, 4, 10]), np.array([4, 6, 10])),
        ens.select_rows(np.array([1, 10]), np.array([9, 10])),
        ens.select_columns([0]),
        dm.store_ensemble(ens, tmp_path / "b"),
        dm.compute(ens),
    ]
    assert [select_added_pairs(other, old, 2) for other in modified_ensembles] == [None] * 6
