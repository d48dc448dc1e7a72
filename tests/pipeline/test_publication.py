"""Output files are replaced as one transaction, and only if distmarkov published them."""

import shutil
from itertools import count

import pytest

import distmarkov as dm
from distmarkov.errors import CommitConflictError
from distmarkov.pipeline import publication

OLD_FILES = dict.fromkeys(["report.html", "summary.json", "tables/a.csv", "tables/obsolete.csv"], "old")
NEW_FILES = dict.fromkeys(["report.html", "summary.json", "tables/a.csv", "structures/b.pdb"], "new")
MOVE_COUNT = len(OLD_FILES) + len(NEW_FILES) + 2  # the checksum file moves out and in too


def publish(directory, files, **options):
    def write_files(staging):
        for name, text in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)

    publication.publish_files(directory, write_files, **options)


def read_visible_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and ".distmarkov" not in path.parts]
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(publication, "_LOCK_TIMEOUT_SECONDS", 0)
    publish(tmp_path / "study", OLD_FILES)
    return tmp_path / "study"


@pytest.fixture
def before_move(monkeypatch):
    """Return a function that registers a callback for the moment before the move with a given index."""
    move_file, indices = publication._move_file, count()

    def register(index, callback):
        def intercept(source, target):
            if next(indices) == index:
                callback()
            move_file(source, target)

        monkeypatch.setattr(publication, "_move_file", intercept)

    return register


@pytest.mark.parametrize("index", range(MOVE_COUNT))
def test_failed_move_restores_the_old_files(directory, before_move, index):
    def raise_io_error():
        raise OSError(5, "Input/output error")

    before_move(index, raise_io_error)
    with pytest.raises(dm.DistmarkovError, match=f"{directory}.*Input/output error"):
        publish(directory, NEW_FILES)
    assert read_visible_files(directory) == OLD_FILES
    publish(directory, NEW_FILES)
    assert read_visible_files(directory) == NEW_FILES


@pytest.mark.parametrize("index", range(MOVE_COUNT))
def test_killed_run_mixes_no_files_and_the_next_run_recovers(directory, before_move, index):
    snapshot = directory.with_name("killed")
    before_move(index, lambda: shutil.copytree(directory, snapshot))
    publish(directory, NEW_FILES)
    visible = read_visible_files(snapshot)
    assert len(set(visible.values())) <= 1
    assert "summary.json" not in visible or visible == OLD_FILES
    publish(snapshot, NEW_FILES)
    assert read_visible_files(snapshot) == NEW_FILES


@pytest.mark.parametrize("index", range(MOVE_COUNT))
def test_suspended_run_cannot_move_files_after_a_takeover(directory, before_move, index):
    newest_files = dict.fromkeys(OLD_FILES, "newest")
    before_move(index, lambda: publish(directory, newest_files))
    with pytest.raises(CommitConflictError):
        publish(directory, NEW_FILES)
    assert read_visible_files(directory) == newest_files


@pytest.mark.parametrize("name", ["report.html", "structures/b.pdb"])
def test_edited_or_foreign_file_is_refused_before_the_commit(directory, name):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text("mine")
    with pytest.raises(dm.DistmarkovError, match=f"already holds {name}"):
        publish(directory, NEW_FILES, commit=lambda: pytest.fail("committed"))
    assert read_visible_files(directory) == OLD_FILES | {name: "mine"}


def test_edited_obsolete_file_is_not_deleted(directory):
    (directory / "tables/obsolete.csv").write_text("mine")
    publish(directory, NEW_FILES)
    assert read_visible_files(directory) == NEW_FILES | {"tables/obsolete.csv": "mine"}


def test_retained_files_can_be_replaced_later(directory):
    publish(directory, {"summary.json": "updated"}, keep_others=True)
    assert read_visible_files(directory) == OLD_FILES | {"summary.json": "updated"}
    publish(directory, NEW_FILES)
    assert read_visible_files(directory) == NEW_FILES


def test_file_list_in_a_summary_cannot_delete_outside_the_directory(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/summary.json").write_text('{"token": "a", "verdict": "ok", "files": ["../run.xtc"]}')
    (tmp_path / "run.xtc").write_text("mine")
    publish(tmp_path / "study", NEW_FILES)
    assert (tmp_path / "run.xtc").read_text() == "mine"
