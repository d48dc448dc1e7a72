"""Incremental updates decode only what changed, and give the same store as a new ingest."""

import os
import shutil
import warnings
from itertools import count

import mdtraj
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distmarkov as dm
from distmarkov.diagnostics import InputWarning
from distmarkov.features import Contacts, Positions
from distmarkov.sources.assembly.decoding import Decoder
from distmarkov.sources.discovery.files import SourceFile
from distmarkov.sources.ingest import sync_store
from tests.sources.factories import (
    TRAJECTORY_SUFFIXES,
    get_frame_ids,
    get_messages,
    list_range,
    make_coordinates,
    make_topology,
    truncate_file,
    write_trajectory,
)

_STORE_INDICES = count()


def sync_and_verify(directory, features="coordinates", **options):
    """Update the store, compare it with a new ingest, and verify the reported number of decoded frames."""
    options = {"topology": make_topology(), "features": features} | options
    decode_rows, decoded_counts = Decoder.decode_rows, []
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore", dm.DistmarkovWarning)
        expected = dm.ingest(directory / "runs", directory / f"expected{next(_STORE_INDICES)}", **options)
        patch.setattr(
            Decoder,
            "decode_rows",
            lambda *arguments: decoded_counts.append(len(arguments[-1])) or decode_rows(*arguments),
        )
        dry_run = sync_store(directory / "runs", directory / "store", dry_run=True, **options)
        assert not decoded_counts
        result = sync_store(directory / "runs", directory / "store", **options)
    assert (dry_run.frames_decoded, dry_run.changed) == (sum(decoded_counts), result.changed)
    assert result.frames_decoded == sum(decoded_counts)
    ens = dm.open_ensemble(directory / "store")
    for name in ("names", "columns", "sites", "dt", "starts", "recipe"):
        assert getattr(ens, name) == getattr(expected, name)
    assert ens.provenance.diagnostics == expected.provenance.diagnostics
    assert all(np.array_equal(a, b) for a, b in zip(ens, expected, strict=True))
    return result


@pytest.mark.parametrize("suffix", TRAJECTORY_SUFFIXES)
def test_decodes_only_new_files_and_frames(tmp_path, suffix):
    path = write_trajectory(tmp_path / f"runs/b.{suffix}", range(10))
    assert sync_and_verify(tmp_path, stride=3).frames_decoded == 4
    write_trajectory(path, range(17))
    write_trajectory(tmp_path / f"runs/a.{suffix}", range(50, 55))
    result = sync_and_verify(tmp_path, stride=3)
    assert (result.frames_decoded, get_frame_ids(result.ensemble)) == (4, [[50, 53], list_range(0, 17, 3)])
    os.utime(path)
    assert sync_and_verify(tmp_path, stride=3).frames_decoded == 0
    write_trajectory(path, [*range(4), 77, *range(5, 20)], range(0, 200, 10))  # longer, and changed in the middle
    assert sync_and_verify(tmp_path, stride=3).frames_decoded == 7
    path.unlink()
    result = sync_and_verify(tmp_path, stride=3, drop_missing=True)
    assert (result.frames_decoded, result.changed, len(result.ensemble)) == (0, True, 1)


def test_decodes_frame_once_it_is_complete(tmp_path):
    path = write_trajectory(tmp_path / "runs/a.xtc", range(9))
    truncate_file(path, 20)
    assert "incomplete" in get_messages(sync_and_verify(tmp_path).ensemble)
    write_trajectory(path, range(12))
    result = sync_and_verify(tmp_path)
    assert (result.frames_decoded, get_messages(result.ensemble)) == (4, "")


@pytest.mark.parametrize("is_topology_file", [True, False])
def test_unchanged_sources_commit_nothing_and_open_no_file(tmp_path, monkeypatch, is_topology_file):
    mdtraj.Trajectory(make_coordinates([0]), make_topology()).save(tmp_path / "top.pdb")
    write_trajectory(tmp_path / "runs/a.xtc", range(9), range(9))
    arguments = (
        tmp_path / "runs",
        tmp_path / "store",
        tmp_path / "top.pdb" if is_topology_file else make_topology(),
        "positions",
    )
    with pytest.warns(InputWarning, match="frame numbers"):
        sync_store(*arguments)
    monkeypatch.delattr(SourceFile, "read")
    with pytest.warns(InputWarning, match="frame numbers"):
        result = sync_store(*arguments)
    assert (result.frames_decoded, result.changed, result.ensemble.version) == (0, False, 1)


def test_changed_options_decode_only_affected_frames(tmp_path):
    write_trajectory(tmp_path / "runs/a.xtc", range(20))
    assert sync_and_verify(tmp_path, discard=5).frames_decoded == 15
    assert sync_and_verify(tmp_path, discard=2).frames_decoded == 3
    assert sync_and_verify(tmp_path, discard=2, dt="1 ns").frames_decoded == 0
    assert sync_and_verify(tmp_path, selection="resSeq 1 to 6").frames_decoded == 20
    assert sync_and_verify(tmp_path, selection="resSeq 2 to 7").frames_decoded == 20
    assert sync_and_verify(tmp_path, "distances").frames_decoded == 20
    assert sync_and_verify(tmp_path, "distances", stride=2).frames_decoded == 10
    assert sync_and_verify(tmp_path, "distances", stride=2, discard=1).frames_decoded == 10


def test_superposition_reference_matches_new_ingest(tmp_path):
    write_trajectory(tmp_path / "runs/m.xtc", range(10))
    sync_and_verify(tmp_path, "positions")
    write_trajectory(tmp_path / "runs/z.xtc", range(20, 25))
    assert sync_and_verify(tmp_path, "positions").frames_decoded == 5
    write_trajectory(tmp_path / "runs/a.xtc", range(40, 45))
    assert sync_and_verify(tmp_path, "positions").frames_decoded == 20


def test_reuses_rows_of_file_with_gaps(tmp_path):
    frame_ids = [*range(6), *range(10, 16), *range(20, 29)]
    for n_frames, discard, expected in ((15, 0, 15), (21, 0, 6), (21, 12, 0), (21, 0, 8)):
        write_trajectory(tmp_path / "runs/a.xtc", frame_ids[:n_frames])
        assert sync_and_verify(tmp_path, discard=discard).frames_decoded == expected


def test_detects_changed_feature_options_and_reference_file(tmp_path):
    write_trajectory(tmp_path / "runs/a.xtc", range(10))
    topology, reference = tmp_path / "top.pdb", tmp_path / "reference.pdb"
    mdtraj.Trajectory(make_coordinates([0]), make_topology()).save(topology)
    for cutoff, expected in ((1.0, 10), (1.0, 0), (1.2, 10)):
        assert (
            sync_and_verify(tmp_path, Contacts(scheme="ca", cutoff=cutoff), topology=topology).frames_decoded
            == expected
        )
    for frame, expected in ((3, 10), (3, 0), (4, 10)):
        mdtraj.Trajectory(make_coordinates([frame]), make_topology()).save(reference)
        assert (
            sync_and_verify(tmp_path, Positions(reference=str(reference)), topology=topology).frames_decoded == expected
        )


def test_detects_changed_topology_file(tmp_path):
    write_trajectory(tmp_path / "runs/a.xtc", range(10))
    for shift, expected in ((0, 10), (0, 0), (0.5, 10)):
        mdtraj.Trajectory(make_coordinates([0]) + shift, make_topology()).save(tmp_path / "top.pdb")
        assert sync_and_verify(tmp_path, "positions", topology=tmp_path / "top.pdb").frames_decoded == expected


def test_detects_rewrite_with_preserved_size_and_mtime(tmp_path):
    path = write_trajectory(tmp_path / "runs/a.dcd", range(10))
    sync_and_verify(tmp_path)
    status = path.stat()
    os.utime(write_trajectory(path, range(1, 11)), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert sync_and_verify(tmp_path).frames_decoded == 10


def test_decodes_only_new_rows_of_tables_and_arrays(tmp_path):
    (tmp_path / "runs").mkdir()
    options = {"features": None, "topology": None}
    for text, expected in (("1\n2\n3", 3), ("1\n2\n34\n5\n", 4), ("1\n2\n34\n5\n6\n", 1)):
        (tmp_path / "runs/a.dtraj").write_text(text)
        assert sync_and_verify(tmp_path, **options).frames_decoded == expected
    for n_frames, expected in ((5, 5), (8, 3)):
        np.save(tmp_path / "runs/a.npy", np.arange(2.0 * n_frames).reshape(-1, 2))
        assert sync_and_verify(tmp_path, **options).frames_decoded == expected


def test_decodes_only_new_frames_of_source_store(tmp_path):
    for n_frames, expected in ((10, 10), (10, 0), (14, 4)):
        sync_store(
            write_trajectory(tmp_path / "a.xtc", range(n_frames)), tmp_path / "runs", make_topology(), "coordinates"
        )
        assert sync_and_verify(tmp_path, "distances", topology=None).frames_decoded == expected


def test_rejects_store_not_ingested_from_sources(tmp_path):
    dm.from_arrays([np.ones(5)], store=tmp_path / "store")
    with pytest.raises(dm.DistmarkovError, match="not ingested from sources"):
        sync_store(write_trajectory(tmp_path / "a.xtc", range(3)), tmp_path / "store", make_topology())


_UPDATES = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 25), st.integers(0, 14)), min_size=2, max_size=4)


@settings(max_examples=12)
@given(_UPDATES, st.integers(1, 3), st.integers(0, 2))
@pytest.mark.slow
def test_any_sequence_of_updates_matches_new_ingest(tmp_path_factory, updates, stride, discard):
    directory = tmp_path_factory.mktemp("updates")
    write_trajectory(directory / "runs/other.xtc", range(90, 95))
    for part_number, first_step, n_frames in updates:
        path, steps = directory / f"runs/md.part{part_number:04d}.xtc", np.arange(first_step, first_step + n_frames)
        if n_frames:
            write_trajectory(path, 100 * part_number + steps, 10 * steps)
        else:
            path.unlink(missing_ok=True)
        sync_and_verify(directory, stride=stride, discard=discard, drop_missing=True)
    shutil.rmtree(directory)
