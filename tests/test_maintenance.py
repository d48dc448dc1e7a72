import os
import shutil
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import distmarkov as dm
from distmarkov.engine.write import update_ensemble
from distmarkov.errors import CommitConflictError, DamagedStoreError
from distmarkov.maintenance import clean, verify
from distmarkov.storage import manifests
from distmarkov.storage.directory import StorageDirectory
from distmarkov.storage.manifests import read_manifest

ROWS = np.arange(600, dtype=np.float32).reshape(150, 4)
ORPHAN_BATCH = "d" * 32


def create_study(directory):
    with dm.configure(chunk_shape=(40, 2)):
        dm.from_arrays([ROWS], store=directory / "ensemble.zarr")
        dm.from_arrays([ROWS.astype(int)], store=directory / "states.zarr")
    dm.fit_msm(np.ones((40, 40))).save(directory / "cache/msm")
    (directory / "report.html").touch()
    return directory


@pytest.fixture
def study(tmp_path):
    return create_study(tmp_path / "study")


@pytest.fixture(scope="module")
def shared_study(tmp_path_factory):
    return create_study(tmp_path_factory.mktemp("study"))


def list_chunks(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file() and "c" in path.relative_to(directory).parts)


def set_age(directory, days):
    for path in [directory, *directory.rglob("*")]:
        os.utime(path, (time.time() - days * 86400,) * 2)


def replace_rows(store, rows):
    directory = StorageDirectory.from_location(store)
    return update_ensemble(
        dm.from_arrays([rows]), directory, read_manifest(directory), np.empty((0, 3), int), label="test"
    )[0]


def write_orphan_batch(store):
    (store / "batches" / ORPHAN_BATCH / "features/c/0").mkdir(parents=True)
    (store / "batches" / ORPHAN_BATCH / "features/c/0/0").write_bytes(b"12345")
    return store / "batches" / ORPHAN_BATCH


def test_verify_reads_every_chunk_of_an_intact_study(study):
    result = verify(study)
    assert (result.ok, len(result.stores), result.n_chunks) == (True, 3, len(list_chunks(study)))
    assert verify(study / "ensemble.zarr").n_bytes == ROWS.nbytes
    assert str(result).endswith("all are intact.")


@pytest.mark.slow
@given(
    st.dictionaries(
        st.integers(0, 17), st.tuples(st.sampled_from(["delete", "truncate", "flip"]), st.floats(0, 0.999)), max_size=6
    )
)
def test_each_damaged_chunk_is_reported_and_raises_on_read(shared_study, corruptions):
    files = list_chunks(shared_study)
    originals = {files[index]: files[index].read_bytes() for index in corruptions}
    for (path, data), (kind, fraction) in zip(originals.items(), corruptions.values(), strict=True):
        offset = int(fraction * len(data))
        path.write_bytes(
            data[:offset] if kind == "truncate" else data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :]
        )
        if kind == "delete":
            path.unlink()
    try:
        assert sorted(message.split()[2] for message in verify(shared_study).faults) == sorted(map(str, originals))
        for store in {str(path).partition("/batches")[0] for path in originals}:
            with pytest.raises(DamagedStoreError):
                dm.open_ensemble(store)[0] if store.endswith(".zarr") else dm.load(store)
    finally:
        for path, data in originals.items():
            path.write_bytes(data)


def test_verify_reports_damaged_metadata_and_manifests_together(study):
    (array,) = study.glob("ensemble.zarr/batches/*/features/zarr.json")
    array.write_text(array.read_text().replace("150", "140"))
    (study / "ensemble.zarr/zarr.json").unlink()
    (study / "states.zarr/manifests/00000001.json").write_text("{}")
    shutil.rmtree(study / "cache/msm/manifests")
    text = str(verify(study))
    for fragment in (
        "features/zarr.json is corrupt",
        "zarr/zarr.json is missing",
        "1.json is damaged",
        "no manifest",
        "4 faults",
    ):
        assert fragment in text


def test_interrupted_first_write_is_reported_as_unfinished(study):
    write_orphan_batch(study / "cache/tica")
    assert (verify(study).ok, verify(study).unfinished) == (True, [str(study / "cache/tica")])
    assert not verify(study / "cache/tica").ok


@pytest.mark.parametrize("function", [verify, clean])
def test_rejects_directory_without_stores(function, tmp_path):
    (tmp_path / "batches/training").mkdir(parents=True)
    with pytest.raises(dm.DistmarkovError, match="no distmarkov store"):
        function(tmp_path)


def test_clean_removes_only_old_orphan_batches_and_probes(study):
    orphan, probe = write_orphan_batch(study / "ensemble.zarr"), study / f".probe-{ORPHAN_BATCH}"
    probe.mkdir()
    (study / "ensemble.zarr/batches/notes").mkdir()
    assert (clean(study).removed, len(clean(study).retained)) == ([], 2)
    set_age(study, 2)
    paths_before = sorted(study.rglob("*"))
    assert str(clean(study, dry_run=True)) == "Would remove 2 unused directories (5 B)."
    assert sorted(study.rglob("*")) == paths_before
    assert sorted(clean(study).removed) == [str(probe), str(orphan)]
    assert [path for path in paths_before if not path.exists() and not path.is_relative_to(orphan)] == [probe]
    assert verify(study).ok


@pytest.mark.parametrize(
    "name",
    [
        f"ml/batches/{ORPHAN_BATCH}/md.xtc",
        f"ml/batches/{ORPHAN_BATCH}/weights/c/0/0",  # Zarr of another program, in no store
        f"ensemble.zarr/batches/{ORPHAN_BATCH}/md.xtc",
        f"ensemble.zarr/batches/{ORPHAN_BATCH}",
        ".probe-results/notes.txt",
        f".probe-{ORPHAN_BATCH}/notes.txt",
    ],
)
def test_clean_keeps_files_that_no_store_wrote(study, name):
    (study / name).parent.mkdir(parents=True, exist_ok=True)
    (study / name).write_text("user data")
    set_age(study, 30)
    assert clean(study).removed == []
    assert (study / name).read_text() == "user data"


def test_clean_removes_a_first_write_that_never_committed(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(manifests, "commit_manifest", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        dm.from_arrays([ROWS], store=tmp_path / "frames.zarr")
    assert len(clean(tmp_path, older_than=0).removed) == 1
    assert not list_chunks(tmp_path)


def test_store_is_not_written_into_a_foreign_zarr_group(tmp_path):
    (tmp_path / "batches/training").mkdir(parents=True)
    (tmp_path / "zarr.json").write_text("user data")
    with pytest.raises(dm.DistmarkovError, match="not a distmarkov store"):
        dm.from_arrays([ROWS], store=tmp_path)
    assert (tmp_path / "zarr.json").read_text() == "user data"


def test_superseded_version_is_retained_until_older_than_elapses(study):
    store = study / "ensemble.zarr"
    set_age(study, 30)
    reader = dm.open_ensemble(store)
    replace_rows(store, ROWS + 1)
    assert not clean(study).removed
    assert_array_equal(reader[0], ROWS)
    set_age(study, 2)
    assert len(clean(study).removed) == 1
    assert_array_equal(dm.open_ensemble(store)[0], ROWS + 1)


def test_clean_retains_old_batches_that_the_latest_version_uses(study):
    directory = StorageDirectory.from_location(study / "ensemble.zarr")
    extended = dm.from_arrays([ROWS, ROWS])
    update_ensemble(extended, directory, read_manifest(directory), np.array([[0, 0, 150]]), label="test")
    assert not clean(study, older_than=0).removed


def test_commit_conflicts_if_clean_deleted_its_batch(study, monkeypatch):
    store, commit = study / "ensemble.zarr", manifests.commit_manifest
    monkeypatch.setattr(
        manifests, "commit_manifest", lambda *arguments: (clean(store, older_than=0), commit(*arguments))
    )
    with pytest.raises(CommitConflictError, match="clean deleted"):
        replace_rows(store, ROWS + 1)
    assert_array_equal(dm.open_ensemble(store)[0], ROWS)


def test_clean_retains_batch_that_its_writer_claimed(study, monkeypatch):
    store, create = study / "ensemble.zarr", StorageDirectory.create

    def clean_before_manifest(directory, name, data):
        if name.startswith("manifests"):
            assert len(clean(store, older_than=0).retained) == 1
        return create(directory, name, data)

    monkeypatch.setattr(StorageDirectory, "create", clean_before_manifest)
    assert_array_equal(replace_rows(store, ROWS + 1)[0], ROWS + 1)


def test_clean_removes_nothing_if_a_manifest_is_corrupt_or_missing(study):
    shutil.rmtree(study / "states.zarr/manifests")
    assert not clean(study, older_than=0).removed
    orphan = write_orphan_batch(study / "cache/msm")
    (study / "ensemble.zarr/manifests/00000001.json").write_text("")
    with pytest.raises(DamagedStoreError):
        clean(study, older_than=0)
    assert orphan.exists()


def test_clean_replaces_superseded_manifests_by_stubs(tmp_path):
    directory = StorageDirectory.from_location(tmp_path)
    dm.from_arrays([ROWS] * 2000, store=tmp_path)
    stale_manifest = read_manifest(directory)
    replace_rows(tmp_path, ROWS + 1)
    clean(tmp_path, older_than=0)
    assert (tmp_path / "manifests/00000001.json").stat().st_size < 200
    with pytest.raises(dm.DistmarkovError, match="deleted by clean"):
        dm.open_ensemble(tmp_path, version=1)
    assert (stale_manifest.version, verify(tmp_path).ok, clean(tmp_path, older_than=0).removed) == (1, True, [])
