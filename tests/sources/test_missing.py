"""Source files that are deleted, moved and restored between updates of a store."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import mdtraj
import numpy as np
import pytest
import zarr

import distmarkov as dm
from distmarkov.diagnostics import collect_diagnostics
from distmarkov.maintenance import clean
from distmarkov.sources.assembly import scanning
from distmarkov.sources.discovery.files import SourceFile
from distmarkov.sources.readers import open_reader
from distmarkov.sources.retrieve import read_structures, select_readable_frames
from distmarkov.storage.directory import StorageDirectory
from distmarkov.systems.protein import write_demo_protein
from tests.clusters.conftest import bucket, configure_s3, s3_port
from tests.sources.factories import (
    TRAJECTORY_SUFFIXES,
    get_frame_ids,
    list_range,
    make_coordinates,
    make_topology,
    write_trajectory,
)

__all__ = ["bucket", "configure_s3", "s3_port"]


def sync_and_verify(sources, store, *arguments, missing=(), **options):
    """Update the store, and assert that a warning names exactly the `missing` files."""
    with collect_diagnostics() as diagnostics:
        result = dm.sync_store(sources, store, *arguments, **options)
    messages = [str(item) for item in diagnostics if item.code == "missing_files" and "drop_missing" in item.remedy]
    assert len(messages) == bool(missing)
    assert all(str(path) in messages[0] for path in missing)
    assert sorted(result.ensemble.provenance.missing_files) == sorted(map(str, missing))
    return result


def sync_coordinates(directory, sources="runs", **options):
    sources = directory / sources if isinstance(sources, str) else sources
    return sync_and_verify(sources, directory / "store", make_topology(), "coordinates", **options)


def sample_states(seed, frame_count=60):
    return np.random.default_rng(seed).integers(0, 5, frame_count)


def get_rows(result):
    return [rows.ravel().tolist() for rows in result.ensemble]


def purge_file(path, leftover_kind):
    path.unlink()
    if leftover_kind == "stub":
        path.touch()
    elif leftover_kind == "link":
        path.symlink_to(path.with_name("nowhere"))


@pytest.fixture
def write_legacy_store():
    """Return a `sync_store` that records CRC-32C digests, as the first release did."""
    scan_file = scanning._scan_file

    def scan_with_crc(entry, *arguments):
        file, reader = scan_file(entry, *arguments), open_reader(entry.file, entry.format)
        return replace(file, scans=[replace(scan, digest=reader.compute_crc(scan.segment)) for scan in file.scans])

    def write_store(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(scanning, "_scan_file", scan_with_crc)
            dm.sync_store(*arguments)

    return write_store


@pytest.mark.parametrize("leftover_kind", ["nothing", "stub", "link"])
@pytest.mark.parametrize("style", ["directory", "glob", "paths"])
def test_keeps_frames_until_dropped(tmp_path, monkeypatch, style, leftover_kind):
    paths = [
        write_trajectory(tmp_path / f"runs/r{index}.xtc", range(20 * index, 20 * index + 5), range(0, 50, 10))
        for index in range(3)
    ]
    sources = {"directory": "runs", "glob": "**/r?.xtc", "paths": paths}[style]
    sync_coordinates(tmp_path, sources)
    content = paths[0].read_bytes()
    for path in paths[:2]:
        purge_file(path, leftover_kind)
    write_trajectory(paths[2], range(40, 48), range(0, 80, 10))
    expected = [list_range(5), list_range(20, 25), list_range(40, 48)]
    result = sync_coordinates(tmp_path, sources, missing=paths[:2])
    assert (result.frames_decoded, get_frame_ids(result.ensemble)) == (3, expected)
    clean(tmp_path / "store", older_than="0.001 s")
    with monkeypatch.context() as patch:
        patch.delattr(SourceFile, "read")
        result = sync_coordinates(tmp_path, sources, missing=paths[:2])
    assert (result.changed, get_frame_ids(result.ensemble)) == (False, expected)

    paths[0].unlink(missing_ok=True)
    paths[0].write_bytes(content)
    assert sync_coordinates(tmp_path, sources, missing=paths[1:2]).frames_decoded == 0
    for changed in (True, False):
        result = sync_coordinates(tmp_path, sources, drop_missing=True)
        assert (result.changed, result.frames_decoded, get_frame_ids(result.ensemble)) == (changed, 0, expected[::2])


@pytest.mark.parametrize("is_link", [False, True])
@pytest.mark.parametrize("sources", ["runs", "runs/*.xtc", "ru*"])
def test_keeps_frames_of_deleted_directory(tmp_path, sources, is_link):
    paths = [
        write_trajectory(tmp_path / f"runs/{name}.xtc", range(first_id, first_id + 4))
        for name, first_id in (("a", 0), ("b", 50))
    ]
    sync_coordinates(tmp_path, sources)
    shutil.rmtree(tmp_path / "runs")
    if is_link:
        (tmp_path / "runs").symlink_to(tmp_path / "nowhere")
    assert get_frame_ids(sync_coordinates(tmp_path, sources, missing=paths).ensemble) == [
        list_range(4),
        list_range(50, 54),
    ]
    with pytest.raises(dm.DistmarkovError, match=r"No file matches|Every source file is missing"):
        sync_coordinates(tmp_path, sources, drop_missing=True)


def test_drops_file_that_sources_no_longer_name(tmp_path):
    paths = [
        write_trajectory(tmp_path / f"runs/{name}.xtc", range(first_id, first_id + 4))
        for name, first_id in (("a", 0), ("b", 50))
    ]
    sync_coordinates(tmp_path)
    paths[0].unlink()
    assert get_frame_ids(sync_coordinates(tmp_path, "runs/[b-z].xtc").ensemble) == [list_range(50, 54)]


def test_missing_segment_stays_joined_and_dropped_segment_splits(tmp_path):
    paths = [
        write_trajectory(tmp_path / f"{name}.dcd", range(5 * index, 5 * index + 6)) for index, name in enumerate("abc")
    ]
    sync_coordinates(tmp_path, [paths], stride=2)
    paths[1].unlink()
    write_trajectory(paths[2], range(10, 20))
    assert get_frame_ids(sync_coordinates(tmp_path, [paths], stride=2, missing=paths[1:2]).ensemble) == [
        list_range(0, 20, 2)
    ]
    assert get_frame_ids(sync_coordinates(tmp_path, [paths], drop_missing=True).ensemble) == [
        list_range(6),
        list_range(10, 20),
    ]


def test_other_files_do_not_replace_missing_trajectories(tmp_path):
    path = write_trajectory(tmp_path / "runs/md.xtc", range(8))
    write_trajectory(tmp_path / "runs/md.trr", range(0, 8, 4))
    sync_coordinates(tmp_path)
    path.unlink()
    assert get_frame_ids(sync_coordinates(tmp_path, missing=[path]).ensemble) == [list_range(8)]


@pytest.mark.parametrize(
    "changed_options", [{"stride": 2}, {"discard": 1}, {"selection": "resSeq 1 to 6"}, {"features": "positions"}]
)
def test_rejects_options_that_need_missing_frames(tmp_path, changed_options):
    paths = [
        write_trajectory(tmp_path / f"runs/{name}.xtc", range(first_id, first_id + 9))
        for name, first_id in (("a", 0), ("b", 50))
    ]
    options = {"topology": make_topology(), "features": "coordinates", "discard": 3}
    dm.sync_store(tmp_path / "runs", tmp_path / "store", **options)
    paths[0].unlink()
    with pytest.raises(dm.DistmarkovError, match=r"a\.xtc.*drop_missing"):
        dm.sync_store(tmp_path / "runs", tmp_path / "store", **options | changed_options)
    assert dm.open_ensemble(tmp_path / "store").version == 1
    result = sync_and_verify(tmp_path / "runs", tmp_path / "store", **options, missing=paths[:1])
    assert get_frame_ids(result.ensemble) == [list_range(3, 9), list_range(53, 59)]


@pytest.mark.parametrize("purge_topology", [False, True])
@pytest.mark.parametrize("selection", [None, "resid 1 to 3 or resid 7 to 9"])
@pytest.mark.parametrize("features", [None, "positions", "contacts"])
@pytest.mark.slow
def test_new_file_is_decoded_as_before_the_purge(tmp_path, features, selection, purge_topology):
    demo = write_demo_protein(tmp_path / "demo")
    frames, run_directory = mdtraj.load(tmp_path / "demo/run_1.xtc", top=demo.topology), tmp_path / "runs"
    run_directory.mkdir()
    frames[:10].save(run_directory / "a.xtc")
    options = {"topology": demo.topology, "features": features, "selection": selection}
    sync_and_verify(run_directory, tmp_path / "store", **options)
    frames[50:60].save(run_directory / "b.xtc")
    expected = sync_and_verify(run_directory, tmp_path / "expected", **options).ensemble
    (run_directory / "a.xtc").unlink()
    if purge_topology:
        Path(demo.topology).unlink()
    for frames_decoded in (10, 0):
        result = sync_and_verify(run_directory, tmp_path / "store", **options, missing=[run_directory / "a.xtc"])
        assert result.frames_decoded == frames_decoded
    assert result.ensemble.columns == expected.columns
    np.testing.assert_array_equal(list(result.ensemble), list(expected))
    assert any("topology" in message for message in result.ensemble.recipe["warnings"]) == purge_topology
    assert select_readable_frames(result.ensemble, [(1, 3), (0, 9), (1, 0)]).tolist() == [[1, 3], [1, 0]]
    np.testing.assert_array_equal(*(read_structures(ens, [(1, 3)]).xyz for ens in (result.ensemble, expected)))
    with pytest.raises(dm.DistmarkovError, match=r"a\.xtc.*drop_missing"):
        dm.sync_store(run_directory, tmp_path / "store", **options | {"features": "distances"})


def test_reference_frame_is_kept_while_files_are_missing(tmp_path):
    path = write_trajectory(tmp_path / "runs/m.h5", range(6))
    before = sync_and_verify(tmp_path / "runs", tmp_path / "store", features="positions").ensemble[0]
    path.unlink()
    write_trajectory(tmp_path / "runs/z.h5", [70, 3, 71], range(0, 30, 10))
    after = sync_and_verify(tmp_path / "runs", tmp_path / "store", features="positions", missing=[path]).ensemble
    np.testing.assert_array_equal(after[0], before)
    np.testing.assert_allclose(after[1][1], before[3], atol=1e-6)


def test_keeps_arrays_of_npz_zarr_and_store(tmp_path):
    arrays = [sample_states(seed) for seed in range(5)]
    sources = [tmp_path / name for name in ("a.npz", "b.zarr", "c.zarr")]
    np.savez(sources[0], *arrays[:2])
    zarr.create_array(sources[1], data=arrays[2])
    dm.from_arrays(arrays[3:], store=sources[2])
    sync_and_verify(sources, tmp_path / "store")
    sources[0].unlink()
    (sources[1] / "zarr.json").write_bytes(b"")
    shutil.rmtree(sources[2])
    assert get_rows(sync_and_verify(sources, tmp_path / "store", missing=sources)) == [a.tolist() for a in arrays]


@pytest.fixture(params=["v2", "v3", "sharded", "group"])
def zarr_source(request, tmp_path):
    """Return the path of a Zarr source, its array of the states 1 to 12, and the path of its first chunk file."""
    path, name = tmp_path / "a.zarr", "run" if request.param == "group" else ""
    layout = {"chunks": (2,), "shards": (4,)} if request.param == "sharded" else {"chunks": (4,)}
    version = 2 if request.param == "v2" else 3
    array = zarr.create_array(path, name=name or None, data=np.arange(1, 13), zarr_format=version, **layout)
    return path, array, path / name / ("0" if version == 2 else "c/0")


@pytest.mark.parametrize("has_grown", [False, True])
def test_keeps_frames_of_zarr_that_lost_a_chunk_until_restored(tmp_path, zarr_source, has_grown):
    path, array, chunk_path = zarr_source
    sync_and_verify(path, tmp_path / "store")
    content = chunk_path.read_bytes()
    chunk_path.unlink()
    if has_grown:
        array.append(np.arange(13, 21))
    for changed in (True, False):
        result = sync_and_verify(path, tmp_path / "store", missing=[path])
        assert (result.changed, result.frames_decoded, get_rows(result)) == (changed, 0, [list_range(1, 13)])
    with pytest.raises(dm.DistmarkovError, match=r"a\.zarr.*drop_missing"):
        dm.sync_store(path, tmp_path / "store", stride=2)
    chunk_path.write_bytes(content)
    result = sync_and_verify(path, tmp_path / "store")
    assert (result.frames_decoded, get_rows(result)) == (8 * has_grown, [list_range(1, 13 + 8 * has_grown)])


def test_dropped_zarr_is_not_ingested_as_fill_values(tmp_path, zarr_source):
    path, array, chunk_path = zarr_source
    np.save(tmp_path / "b.npy", [7, 8])
    arguments = [path, tmp_path / "b.npy"], tmp_path / "store"
    sync_and_verify(*arguments)
    chunk_path.unlink()
    for drop_missing in (True, True, False):
        assert get_rows(sync_and_verify(*arguments, drop_missing=drop_missing)) == [[7, 8]]
        array[-1] += 1
    array[:] = np.arange(1, 13)
    assert get_rows(sync_and_verify(*arguments)) == [list_range(1, 13), [7, 8]]


def test_zarr_chunks_equal_to_fill_value_are_not_missing(tmp_path):
    path, states = tmp_path / "a.zarr", np.array([0, 0, 1, 2])
    array = zarr.create_array(path, data=states, chunks=(2,))
    sync_and_verify(path, tmp_path / "store")
    array.append(np.array([0, 0]))
    assert sync_and_verify(path, tmp_path / "store").frames_decoded == 2
    array[2] = 5
    assert get_rows(sync_and_verify(path, tmp_path / "store")) == [[0, 0, 5, 2, 0, 0]]


def test_keeps_features_of_missing_store_of_coordinates(tmp_path):
    source = tmp_path / "atoms.zarr"
    dm.ingest(write_trajectory(tmp_path / "a.xtc", range(6)), source, make_topology(), "coordinates")
    expected = get_rows(sync_and_verify(source, tmp_path / "store", features="positions"))
    shutil.rmtree(source)
    assert get_rows(sync_and_verify(source, tmp_path / "store", features="positions", missing=[source])) == expected


@pytest.mark.parametrize("pattern", ["runs", "runs/*.xtc"])
@pytest.mark.integration
@pytest.mark.slow
def test_keeps_frames_of_missing_objects(tmp_path, bucket, pattern):
    mdtraj.Trajectory(make_coordinates([0]), make_topology()).save(tmp_path / "top.pdb")
    contents = [
        write_trajectory(tmp_path / "a.xtc", range(first_id, first_id + 4)).read_bytes() for first_id in (0, 50)
    ]
    run_directory = StorageDirectory(bucket) / "runs"
    for name, content in zip(("a.xtc", "b.xtc"), contents, strict=True):
        run_directory.write(name, content)
    run_directory.write("top.pdb", (tmp_path / "top.pdb").read_bytes())
    arguments = f"{bucket}/{pattern}", tmp_path / "store", f"{run_directory}/top.pdb", "coordinates"
    sync_and_verify(*arguments)
    run_directory.remove()
    assert sync_and_verify(*arguments, missing=[f"{run_directory}/a.xtc", f"{run_directory}/b.xtc"]).frames_decoded == 0
    run_directory.write("c.xtc", contents[1])
    result = sync_and_verify(*arguments, missing=[f"{run_directory}/a.xtc"])
    assert (result.frames_decoded, get_frame_ids(result.ensemble)) == (0, [list_range(4), list_range(50, 54)])


@pytest.mark.parametrize("suffix", TRAJECTORY_SUFFIXES)
def test_recognizes_file_that_moved_and_grew(tmp_path, suffix):
    write_trajectory(tmp_path / f"runs/a.{suffix}", range(40))
    sync_coordinates(tmp_path)
    (tmp_path / f"runs/a.{suffix}").unlink()
    path = write_trajectory(tmp_path / f"runs/new/b.{suffix}", range(43))
    result = sync_coordinates(tmp_path)
    assert (result.frames_decoded, get_frame_ids(result.ensemble)) == (3, [list_range(43)])
    assert result.ensemble.source_of(0, 0) == (str(path), 0)


@pytest.mark.parametrize("deleted_numbers", [[], [2], [1, 2, 3]])
def test_moved_project_keeps_its_missing_files(tmp_path, deleted_numbers):
    def get_segment_paths(project, numbers):
        return [tmp_path / f"{project}/runs/md.part000{number}.xtc" for number in numbers]

    for index, path in enumerate(get_segment_paths("old", [1, 2, 3])):
        write_trajectory(path, range(5 * index, 5 * index + 5))
    sync_coordinates(tmp_path / "old")
    for path in get_segment_paths("old", deleted_numbers):
        path.unlink()
    if len(deleted_numbers) == 3:
        sync_coordinates(tmp_path / "old", missing=get_segment_paths("old", deleted_numbers))
    (tmp_path / "old").rename(tmp_path / "new")
    for changed in (True, False):
        result = sync_coordinates(tmp_path / "new", "runs/*.xtc", missing=get_segment_paths("new", deleted_numbers))
        assert (result.changed, result.frames_decoded, get_frame_ids(result.ensemble)) == (changed, 0, [list_range(15)])


def test_similar_state_trajectories_are_not_treated_as_moves(tmp_path):
    first = sample_states(0, 5000)
    second = first.copy()
    second[2500] += 1
    old = {"a": first, "b": np.zeros(20, int)}
    new = {"c": second, "d": np.repeat([0, 1], 30)}
    for name, states in old.items():
        np.save(tmp_path / f"{name}.npy", states)
    sync_and_verify(tmp_path / "*.npy", tmp_path / "store")
    missing = [tmp_path / f"{name}.npy" for name in old]
    for path, (name, states) in zip(missing, new.items(), strict=True):
        path.unlink()
        np.save(tmp_path / f"{name}.npy", states)
    result = sync_and_verify(tmp_path / "*.npy", tmp_path / "store", missing=missing)
    assert get_rows(result) == [states.tolist() for states in (old | new).values()]


def test_swapped_and_copied_files_reuse_matching_rows(tmp_path):
    for name, seed in (("a", 0), ("b", 1)):
        np.save(tmp_path / f"{name}.npy", sample_states(seed))
    sync_and_verify(tmp_path / "*.npy", tmp_path / "store")
    for name, seed in (("a", 1), ("b", 0), ("c", 0)):
        np.save(tmp_path / f"{name}.npy", sample_states(seed))
    result = sync_and_verify(tmp_path / "*.npy", tmp_path / "store")
    assert (result.frames_decoded, get_rows(result)) == (60, [sample_states(seed).tolist() for seed in (1, 0, 0)])


def test_legacy_store_handles_missing_moved_and_grown_files(tmp_path, write_legacy_store):
    paths = [
        write_trajectory(tmp_path / f"runs/r{index}.xtc", range(20 * index, 20 * index + 5), range(0, 50, 10))
        for index in range(4)
    ]
    write_legacy_store(tmp_path / "runs", tmp_path / "store", make_topology(), "coordinates")
    assert not sync_coordinates(tmp_path).changed
    paths[0].unlink()
    paths[1].rename(paths[1].with_name("r1_moved.xtc"))
    paths[2].unlink()
    write_trajectory(paths[2].with_name("r2_grown.xtc"), range(40, 47), range(0, 70, 10))
    write_trajectory(paths[3], range(60, 66), range(0, 60, 10))
    result = sync_coordinates(tmp_path, missing=paths[:1])
    assert get_frame_ids(result.ensemble) == [list_range(5), list_range(20, 25), list_range(40, 47), list_range(60, 66)]
    assert result.frames_decoded == 5 + 7 + 1


def test_store_of_an_older_decoder_decodes_its_files_again_and_keeps_missing_frames(tmp_path):
    paths = [
        write_trajectory(tmp_path / f"runs/r{index}.xtc", range(20 * index, 20 * index + 5), range(0, 50, 10))
        for index in range(3)
    ]
    with pytest.MonkeyPatch.context() as patch:
        for module in ("plan", "assembly.inventory"):
            patch.setattr(f"distmarkov.sources.{module}.DECODER_VERSION", 1)
        dm.sync_store(tmp_path / "runs", tmp_path / "store", make_topology(), "coordinates")
    paths[0].unlink()
    paths[1].rename(paths[1].with_name("r1_moved.xtc"))
    result = sync_coordinates(tmp_path, missing=paths[:1])
    assert get_frame_ids(result.ensemble) == [list_range(5), list_range(20, 25), list_range(40, 45)]
    assert (result.frames_decoded, sync_coordinates(tmp_path, missing=paths[:1]).changed) == (10, False)


def test_discard_does_not_remove_the_only_copy_of_frames(tmp_path):
    paths = [tmp_path / f"r{index}.npy" for index in range(2)]
    for index, path in enumerate(paths):
        np.save(path, np.random.default_rng(index).normal(size=(50, 2)))
    dm.sync_store(paths, tmp_path / "store", discard=5)
    paths[0].unlink()
    with pytest.raises(dm.DistmarkovError, match=r"only copy of frames of .*r0\.npy"):
        dm.sync_store(paths, tmp_path / "store", discard=6)
    with pytest.warns(dm.InputWarning):
        assert dm.sync_store(paths, tmp_path / "store", discard=5).ensemble.n_frames == 90


def test_sampled_legacy_checksum_is_not_trusted(tmp_path, write_legacy_store):
    path, values = tmp_path / "a.npy", np.random.default_rng(0).standard_normal((1_500_000, 4), dtype="f4")
    np.save(path, values)
    write_legacy_store(path, tmp_path / "store")
    values[17_000:23_000] = 7
    np.save(path, grown := np.r_[values, values[:10]])
    np.testing.assert_array_equal(sync_and_verify(path, tmp_path / "store").ensemble[0], grown)


@pytest.mark.parametrize("seed", range(4))
def test_random_file_operations_match_reference_model(tmp_path, seed):
    rng, store = np.random.default_rng(seed), tmp_path / "store"
    contents, missing_paths = {}, set()

    def save_file(path, states):
        np.save(path, states)
        contents[path] = states
        missing_paths.discard(path)

    for step in range(25):
        operation = rng.choice(["add", "grow", "rewrite", "delete", "move", "restore", "drop"]) if step > 2 else "add"
        candidates = sorted(missing_paths if operation == "restore" else contents.keys() - missing_paths)
        path, new_path = (
            candidates[rng.integers(len(candidates))] if candidates else None,
            tmp_path / f"r{step:02d}.npy",
        )
        expected_decoded = 0
        if operation == "add" or path is None:
            save_file(new_path, rng.integers(0, 5, expected_decoded := int(rng.integers(30, 900))))
        elif operation in ("grow", "move"):
            states = np.r_[contents[path], rng.integers(0, 5, expected_decoded := int(rng.integers(0, 3)))]
            if operation == "move":
                path.unlink()
                del contents[path]
            save_file(new_path if operation == "move" else path, states)
        elif operation == "rewrite":
            states, status = contents[path].copy(), path.stat()
            states[rng.integers(expected_decoded := len(states))] += 5
            save_file(path, states)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        elif operation == "delete":
            purge_file(path, rng.choice(["nothing", "stub"]))
            missing_paths.add(path)
        elif operation == "restore":
            save_file(path, contents[path])
        else:
            for path in missing_paths:
                path.unlink(missing_ok=True)
                del contents[path]
            missing_paths.clear()
        result = sync_and_verify(
            tmp_path / "*.npy", store, missing=missing_paths, drop_missing=bool(operation == "drop")
        )
        assert get_rows(result) == [contents[path].tolist() for path in sorted(contents)]
        assert result.frames_decoded == expected_decoded
