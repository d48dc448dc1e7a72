"""Resuming and updating the dependency tiles from a checkpoint."""

import numpy as np
import pytest

import distmarkov as dm
from distmarkov.arrays import compute_offsets
from distmarkov.engine import passes, tiles
from distmarkov.engine.write import update_ensemble
from distmarkov.imd.dependency import feature_tiles, state_tiles
from distmarkov.storage.directory import StorageDirectory
from distmarkov.storage.manifests import read_manifest

LAG = 3


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(feature_tiles, "MAX_BAND_COLUMNS", 2)
    monkeypatch.setattr(state_tiles, "MAX_BAND_TRANSITIONS", 8)
    with dm.configure(workers=1):
        yield


@pytest.fixture
def read_sizes(monkeypatch):
    """Return a list that records the number of frames that each task reads."""
    sizes, original = [], passes._reduce_span
    monkeypatch.setattr(
        passes, "_reduce_span", lambda statistic, span: sizes.append(span.n_owned) or original(statistic, span)
    )
    return sizes


@pytest.fixture(params=["features", "states"])
def trajectories(request):
    rng = np.random.default_rng(0)
    if request.param == "states":
        return [rng.integers([2, 2, 2, 2, 8, 8], size=(n, 6)) for n in (900, 700, 60)]
    return [rng.normal(size=(n, 6)).cumsum(axis=0).astype(np.float32) for n in (900, 700, 60)]


def score_and_verify(ens, directory, read_sizes, lag=LAG, **options):
    """Score with the checkpoint `directory`, compare with a run without it, and return the sizes of the reads."""
    expected = dm.score_dependency(ens, lag, **options)
    read_sizes.clear()
    actual = dm.score_dependency(ens, lag, checkpoint=directory, **options)
    np.testing.assert_allclose(actual.matrix, expected.matrix, atol=1e-9)
    np.testing.assert_allclose(actual.bases.values, expected.bases.values, atol=1e-9)
    return list(read_sizes)


def create_store_versions(trajectories, initial_lengths, path):
    """Return a store version with the first `initial_lengths` frames, and the next version with all frames."""
    initial = dm.from_arrays([rows[:n] for rows, n in zip(trajectories, initial_lengths, strict=False)], store=path)
    ens, directory = dm.from_arrays(trajectories), StorageDirectory.from_location(path)
    offsets = compute_offsets(initial_lengths)[:-1]
    reused_ranges = np.column_stack([ens.edges[: len(initial_lengths)], offsets, initial_lengths])
    return initial, update_ensemble(ens, directory, read_manifest(directory), reused_ranges, label="test")[0]


@pytest.mark.slow
def test_interrupted_run_computes_only_missing_tiles(trajectories, tmp_path, read_sizes, monkeypatch):
    ens = dm.from_arrays(trajectories, store=tmp_path / "store")
    n_tasks = len(score_and_verify(ens, tmp_path / "uninterrupted", read_sizes))
    results, original = [], tiles._finalize_and_save

    def finalize_or_interrupt(*arguments):
        if len(results) == n_tasks - 2:
            raise KeyboardInterrupt
        results.append(original(*arguments))
        return results[-1]

    with monkeypatch.context() as patch:
        patch.setattr(tiles, "_finalize_and_save", finalize_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            dm.score_dependency(ens, LAG, checkpoint=tmp_path / "tiles")
    assert len(score_and_verify(ens, tmp_path / "tiles", read_sizes)) == 2
    assert score_and_verify(ens, tmp_path / "tiles", read_sizes) == []


@pytest.mark.slow
def test_append_reads_only_new_frame_pairs(trajectories, tmp_path, read_sizes):
    initial, updated = create_store_versions(trajectories, [900, 680], tmp_path / "store")
    directory = tmp_path / "tiles"
    score_and_verify(initial, directory, read_sizes)
    n_files = len(list(directory.iterdir()))
    assert set(score_and_verify(updated, directory, read_sizes)) == {20 + LAG + 60}
    assert len(list(directory.iterdir())) == n_files
    assert score_and_verify(updated, directory, read_sizes, score="vamp1", rank=1) == []
    assert set(score_and_verify(updated, directory, read_sizes, lag=4)) == {1660}
    assert set(score_and_verify(initial, directory, read_sizes, lag=4)) == {1580}  # frames were removed


def test_appended_new_label_gives_same_scores_as_fresh_run(tmp_path, read_sizes):
    states = np.random.default_rng(0).integers(2, size=(500, 4))
    states[480:, 1] = 7
    for ens in create_store_versions([states], [400], tmp_path / "store"):
        score_and_verify(ens, tmp_path / "tiles", read_sizes)


def test_tiles_beyond_byte_budget_are_recomputed(trajectories, tmp_path, read_sizes, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_CHECKPOINT_SUM_BYTES", 400)
    initial, updated = create_store_versions(trajectories, [900, 680], tmp_path / "store")
    score_and_verify(initial, tmp_path / "tiles", read_sizes)
    assert set(score_and_verify(updated, tmp_path / "tiles", read_sizes)) == {83, 1660}


@pytest.mark.parametrize("entry_kinds", ["tile", "tile sums", "tile rows"])
@pytest.mark.parametrize("corruption", ["flip", "truncate", "swap"])
def test_corrupt_entries_are_recomputed(trajectories, tmp_path, read_sizes, entry_kinds, corruption):
    ens, directory = dm.from_arrays(trajectories, store=tmp_path / "store"), tmp_path / "tiles"
    dm.score_dependency(ens, LAG, checkpoint=directory)
    paths = [path for kind in entry_kinds.split() for path in sorted(directory.glob(f"{kind}-*"))]
    contents = [bytearray(path.read_bytes()) for path in paths]
    for index, (path, data) in enumerate(zip(paths, contents, strict=True)):
        if corruption == "flip":
            data[len(data) // 2] ^= 1
        path.write_bytes({"flip": data, "truncate": data[: index * 3], "swap": contents[index - 1]}[corruption])
    assert set(score_and_verify(ens, directory, read_sizes)) == (set() if entry_kinds == "tile" else {1660})
    assert score_and_verify(ens, directory, read_sizes) == []


def test_arrays_are_identified_by_content_and_unrelated_files_are_preserved(trajectories, tmp_path, read_sizes):
    (tmp_path / "tile-notes.bin").write_text("unrelated")
    score_and_verify(dm.from_arrays(trajectories), tmp_path, read_sizes)
    with dm.configure(block_frames=77):
        assert score_and_verify(dm.from_arrays([rows.copy() for rows in trajectories]), tmp_path, read_sizes) == [1660]
    trajectories[1][[5, 300]] = trajectories[1][[300, 5]]
    assert len(score_and_verify(dm.from_arrays(trajectories), tmp_path, read_sizes)) > 1
    assert len(score_and_verify(dm.from_arrays(trajectories, sites=[0, 0, 1, 2, 3, 4]), tmp_path, read_sizes)) > 1
    assert (tmp_path / "tile-notes.bin").read_text() == "unrelated"
