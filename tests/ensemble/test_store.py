import json

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import distmarkov as dm
from distmarkov.engine.write import update_ensemble
from distmarkov.errors import CommitConflictError
from distmarkov.storage import manifests
from distmarkov.storage.directory import StorageDirectory

ROWS = np.arange(150 * 5, dtype=np.float32).reshape(150, 5)


@pytest.fixture(params=["features", "states"])
def store(request, tmp_path):
    rows = ROWS if request.param == "features" else ROWS.astype(int)
    with dm.configure(chunk_shape=(40, 2)):
        dm.from_arrays([rows[:100], rows[100:]], "2 ns", ["a", "a", "b", 7, 7], tmp_path / "s.zarr", names=["x", "y"])
    return tmp_path / "s.zarr"


def test_store_round_trip_preserves_rows_and_labels(store):
    ens = dm.open_ensemble(store)
    assert (list(ens.names), list(ens.sites), str(ens.dt)) == (["x", "y"], ["a", "a", "b", 7, 7], "2 ns")
    assert_array_equal(np.vstack(list(ens)), ROWS)
    assert_array_equal(ens.select_sites([7, "a"]).select_trajectories([1])[0], ROWS[100:, [3, 4, 0, 1]])
    view = ens.to_xarray()
    assert view[ens.kind].chunks is not None
    assert_array_equal(view[ens.kind], ROWS)
    assert (view.trajectory.values[101], view.time.values[101]) == (1, 2.0)


def test_batch_opens_in_plain_xarray(store):
    (batch,) = (store / "batches").glob("*/")
    (values,) = xr.open_zarr(batch, consolidated=False).values()
    assert_array_equal(values, ROWS)


@pytest.mark.parametrize(
    "corrupt",
    [None, lambda content: content[:-9], lambda content: b"", lambda content: bytes([content[0] ^ 1]) + content[1:]],
    ids=["missing", "truncated", "empty", "bit_flip"],
)
def test_damaged_chunk_raises_error_with_its_path(store, corrupt):
    (chunk,) = store.glob("batches/*/*/c/1/2")
    chunk.write_bytes(corrupt(chunk.read_bytes())) if corrupt else chunk.unlink()
    with pytest.raises(dm.DistmarkovError, match=r"c/1/2 is (missing|truncated or corrupt)"):
        dm.open_ensemble(store)[0]


def test_corrupt_or_missing_manifest_raises_error(store):
    manifest = store / "manifests/00000001.json"
    manifest.write_text(manifest.read_text().replace("[100, 50]", "[50, 100]"))
    with pytest.raises(dm.DistmarkovError, match="damaged"):
        dm.open_ensemble(store)
    manifest.unlink()
    with pytest.raises(dm.DistmarkovError, match="did not finish"):
        dm.open_ensemble(store)


def test_rejects_newer_format_version(store, monkeypatch):
    assert json.loads((store / "manifests/00000001.json").read_text())["format_version"] == 2
    monkeypatch.setattr(manifests, "FORMAT_VERSION", 0)
    with pytest.raises(dm.DistmarkovError, match="Upgrade"):
        dm.open_ensemble(store)


def test_rejects_destination_with_existing_store_or_files(store):
    (store.parent / "notes.txt").write_text("user data")
    for destination, message in [
        (store, "already holds"),
        (store.parent, "not a distmarkov"),
        (store.parent / "notes.txt", "not a"),
    ]:
        with pytest.raises(dm.DistmarkovError, match=message):
            dm.from_arrays([ROWS], store=destination)
    with pytest.raises(dm.DistmarkovError, match="open_ensemble reads it"):
        dm.fit_msm(np.ones((2, 2))).save(store)


def test_failed_write_commits_nothing_and_can_be_repeated(tmp_path):
    rows = ROWS.astype(float)
    rows[-1] = 1e300
    with (
        dm.configure(chunk_shape=(40, 2), block_frames=40),
        pytest.raises(dm.DistmarkovError, match="Rescale"),
    ):
        dm.from_arrays([rows], store=tmp_path / "s")
    with pytest.raises(dm.DistmarkovError, match="did not finish"):
        dm.open_ensemble(tmp_path / "s")
    assert dm.from_arrays([ROWS], store=tmp_path / "s").n_frames == 150


def test_update_stores_only_new_rows_and_second_writer_conflicts(tmp_path):
    directory = StorageDirectory.from_location(tmp_path / "s")
    dm.from_arrays([ROWS[:30], ROWS[60:100]], store=directory.url)
    extended = dm.from_arrays([ROWS[:60], ROWS[60:]])
    base, reused_rows = manifests.read_manifest(directory), np.array([[0, 0, 30], [60, 30, 40]])
    update_ensemble(extended, directory, base, reused_rows, label="test")
    with pytest.raises(CommitConflictError):
        update_ensemble(extended, directory, base, reused_rows, label="test")
    second_manifest = manifests.read_manifest(directory)
    assert [array["shape"][0] for array in second_manifest.content["arrays"]] == [70, 80]
    assert len(list((tmp_path / "s/batches").glob("*/"))) == 2
    assert_array_equal(np.vstack(list(dm.open_ensemble(directory))), ROWS)
    truncated, _ = update_ensemble(
        dm.from_arrays([ROWS[20:110]]), directory, second_manifest, np.array([[0, 20, 90]]), label="test"
    )
    assert_array_equal(truncated[0], ROWS[20:110])


@pytest.mark.parametrize("event", ["none", "corrupt_chunk", "clean", "changed_identity"])
def test_write_with_identity_resumes_from_valid_chunks(tmp_path, event):
    def interrupt_at_row_120(rows):
        if rows[-1, 0] >= ROWS[120, 0]:
            raise KeyboardInterrupt
        return rows

    ens, directory, no_rows = dm.from_arrays([ROWS]), StorageDirectory.from_location(tmp_path), np.empty((0, 3), int)
    with dm.configure(chunk_shape=(40, 2), block_frames=20):
        with pytest.raises(KeyboardInterrupt):
            update_ensemble(
                ens.map(interrupt_at_row_120, ens.columns, np.float32),
                directory,
                None,
                no_rows,
                label="test",
                identity="a",
            )
        if event == "corrupt_chunk":
            next(tmp_path.glob("batches/*/features/c/1/2")).write_bytes(b"truncated")
        if event == "clean":
            dm.clean(tmp_path, older_than=0)
        identity = "b" if event == "changed_identity" else "a"
        stored, n_computed = update_ensemble(ens, directory, None, no_rows, label="test", identity=identity)
        with pytest.raises(CommitConflictError):  # a second writer uses the same batch, and must not delete it
            update_ensemble(ens, directory, None, no_rows, label="test", identity=identity)
    assert n_computed == {"none": 30, "corrupt_chunk": 110}.get(event, 150)
    assert_array_equal(stored[0], ROWS)


def test_chunk_cache_is_bounded_after_many_updates(tmp_path, monkeypatch):
    monkeypatch.setattr("distmarkov.ensemble.frames._MAX_OPEN_BUFFER_BYTES", 2000)
    directory = StorageDirectory.from_location(tmp_path)
    ens = dm.from_arrays([ROWS[:10]], store=tmp_path)
    for stop in range(20, 151, 10):
        reused_rows = np.array([[0, 0, stop - 10]])
        ens, _ = update_ensemble(
            dm.from_arrays([ROWS[:stop]]), directory, manifests.read_manifest(directory), reused_rows, label="test"
        )
    assert_array_equal(ens[0], ROWS)
    cached_bytes = sum(
        chunk.nbytes
        for table in [*ens.frames.tables, *ens.frames._readers.values()]
        for chunk in table._cache._chunks.values()
    )
    assert cached_bytes <= 4 * ROWS[:10].nbytes <= ens.frames.cost.buffer_bytes
