"""Replacing the output files of a directory as one transaction, without touching any other file.

All old files are moved out before any new file is moved in, and ``summary.json`` leaves first and arrives last.
The visible files therefore never mix two runs, and they are complete whenever ``summary.json`` exists.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from distmarkov.errors import CommitConflictError, DistmarkovError, format_items
from distmarkov.storage.directory import StorageDirectory

METADATA_DIRECTORY = ".distmarkov"
SUMMARY_FILE = "summary.json"

_CHECKSUM_FILE = f"{METADATA_DIRECTORY}/outputs.json"
_JOURNAL_FILE = "journal.json"
_LOCK_TIMEOUT_SECONDS = 10.0
_STAGING_EXPIRY_SECONDS = 86_400


def read_summary(directory: Path) -> dict[str, Any]:
    """Return the ``summary.json`` that a study or an experiment wrote in `directory`, or an empty dictionary."""
    with suppress(OSError, ValueError):
        summary = json.loads((directory / SUMMARY_FILE).read_bytes())
        if isinstance(summary, dict) and any(
            keys <= summary.keys() for keys in ({"token", "files", "verdict"}, {"experiment", "parameters"})
        ):
            return summary
    return {}


def _compute_checksum(path: Path) -> str | None:
    """Return the SHA-256 of a regular file, or None if `path` is anything else."""
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_files(directory: Path) -> list[str]:
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def _read_checksums(directory: Path) -> dict[str, str | None]:
    """Return the checksum of each file that was published in `directory`, by relative path."""
    try:
        checksums = dict(json.loads((directory / _CHECKSUM_FILE).read_bytes()))
    except FileNotFoundError, ValueError:  # format version 1 lists the files in the summary, without checksums
        summary = read_summary(directory)
        names = [*summary.get("files", ["figure.png"]), SUMMARY_FILE] if summary else []
        checksums = {name: _compute_checksum(directory / name) for name in names}
    return {name: value for name, value in checksums.items() if (directory / name).resolve().is_relative_to(directory)}


def validate_replaceable(directory: Path, names: Iterable[str]) -> None:
    """Raise if one of the files `names` exists in `directory` and is not as distmarkov published it."""
    checksums = _read_checksums(directory)
    foreign_names = [
        name
        for name in names
        if os.path.lexists(directory / name) and (_compute_checksum(directory / name) or "") != checksums.get(name)
    ]
    if foreign_names:
        raise DistmarkovError(
            f"{directory} already holds {format_items(foreign_names)}, which distmarkov did not write or which was "
            "edited since, and this run would replace it. Move it away, or use another directory."
        )


def _move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    source.rename(target)


def _roll_back(directory: Path, transaction: Path) -> None:
    """Undo the moves of an incomplete transaction. Repeating this after an interruption is safe."""
    journal = transaction / _JOURNAL_FILE
    if not journal.exists():
        return
    old_names, new_checksums = json.loads(journal.read_bytes())
    for name, checksum in reversed(new_checksums.items()):
        if not (transaction / "new" / name).exists() and _compute_checksum(directory / name) == checksum:
            _move_file(directory / name, transaction / "new" / name)
    for name in reversed(old_names):
        if (transaction / "old" / name).exists() and not os.path.lexists(directory / name):
            _move_file(transaction / "old" / name, directory / name)
    journal.unlink()


@contextmanager
def _lock_outputs(directory: Path, staging: Path) -> Iterator[Path]:
    """Yield a transaction directory that is the only entry of the lock directory.

    Every move of a transaction has its source or target in that directory. Renaming it therefore stops a holder
    that is suspended or dead, so the lock can be taken over after a timeout and needs no file system locks.
    """
    lock, request = directory / METADATA_DIRECTORY / "lock", staging / "lock"
    transaction = lock / uuid4().hex
    (request / transaction.name).mkdir(parents=True)
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while not transaction.exists():
        try:
            request.rename(lock)  # succeeds only if the lock directory is absent or empty
        except OSError:
            if not lock.is_dir():
                raise
            if time.monotonic() < deadline:
                time.sleep(0.05)
                continue
            with suppress(StopIteration, FileNotFoundError):
                next(lock.iterdir()).rename(transaction)
                shutil.rmtree(request)
            deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    try:
        _roll_back(directory, transaction)
        for name in ("old", "new"):
            shutil.rmtree(transaction / name, ignore_errors=True)
        yield transaction
    except FileNotFoundError:
        if transaction.exists():
            raise
        raise CommitConflictError(f"Another run took over the outputs in {directory}. Run again.") from None
    finally:
        _roll_back(directory, transaction)
        shutil.rmtree(transaction, ignore_errors=True)


def _swap_files(directory: Path, transaction: Path, old_names: list[str], new_checksums: Mapping[str, Any]) -> None:
    (transaction / "old").mkdir()
    pending_journal = transaction / f"{_JOURNAL_FILE}.new"
    pending_journal.write_text(json.dumps([old_names, new_checksums]))
    pending_journal.rename(transaction / _JOURNAL_FILE)
    for name in old_names:
        _move_file(directory / name, transaction / "old" / name)
    for name in new_checksums:
        _move_file(transaction / "new" / name, directory / name)
    (transaction / _JOURNAL_FILE).unlink()


def _plan_replacement(directory: Path, new_names: list[str], *, keep_others: bool) -> tuple[list[str], dict[str, Any]]:
    """Return the published files to move out, and the checksums of those that stay."""
    validate_replaceable(directory, new_names)
    checksums = _read_checksums(directory)
    retained_checksums = {
        name: checksum for name, checksum in checksums.items() if keep_others and name not in new_names
    }
    # An obsolete output that was edited is the user's file now, and stays.
    old_names = [
        name
        for name, checksum in checksums.items()
        if name not in retained_checksums and checksum and _compute_checksum(directory / name) == checksum
    ]
    for parent in {(directory / name).parent for name in (*old_names, *new_names)}:
        if parent.exists() and not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
            raise DistmarkovError(f"Could not write to {parent}: it is not a writable directory.")
    return sorted(old_names, key=lambda name: name != SUMMARY_FILE), retained_checksums


@contextmanager
def _create_staging_directory(directory: Path) -> Iterator[Path]:
    parent = directory / METADATA_DIRECTORY
    for stale_staging in parent.glob(f"staging-{'[0-9a-f]' * 32}"):
        with suppress(FileNotFoundError):
            if time.time() - stale_staging.stat().st_mtime > _STAGING_EXPIRY_SECONDS:
                shutil.rmtree(stale_staging, ignore_errors=True)
    staging = parent / f"staging-{uuid4().hex}"
    (staging / "new").mkdir(parents=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def publish_files(
    directory: Path,
    write_files: Callable[[Path], object],
    *,
    commit: Callable[[], object] = lambda: None,
    validate_current: Callable[[], object] = lambda: None,
    keep_others: bool = False,
) -> None:
    """Replace the published files of a directory by new ones, all or none.

    Parameters
    ----------
    directory : Path
        The resolved output directory.
    write_files : callable
        Writes the new files, ``summary.json`` among them, into the empty directory that it is given.
    commit : callable, optional
        Called once the new files are written and known to be publishable.
    validate_current : callable, optional
        Called under the lock. It raises if the new files are already out of date.
    keep_others : bool, default False
        Keep the published files that have no replacement, instead of deleting them.

    Raises
    ------
    DistmarkovError
        If a file that distmarkov did not publish would be replaced, or a write fails. The old files stay.
    """
    with (
        StorageDirectory.from_location(directory).wrap_errors("write the outputs"),
        _create_staging_directory(directory) as staging,
    ):
        new_directory = staging / "new"
        write_files(new_directory)
        StorageDirectory.from_location(new_directory).flush()
        names = sorted(_list_files(new_directory), key=lambda name: name == SUMMARY_FILE)
        checksums = {name: _compute_checksum(new_directory / name) for name in names}
        with _lock_outputs(directory, staging):
            _plan_replacement(directory, names, keep_others=keep_others)
        commit()
        with _lock_outputs(directory, staging) as transaction:
            validate_current()
            old_names, retained_checksums = _plan_replacement(directory, names, keep_others=keep_others)
            StorageDirectory.from_location(new_directory).write(
                _CHECKSUM_FILE, json.dumps(retained_checksums | checksums).encode()
            )
            checksums = {_CHECKSUM_FILE: _compute_checksum(new_directory / _CHECKSUM_FILE), **checksums}
            old_names += [_CHECKSUM_FILE] * (directory / _CHECKSUM_FILE).exists()
            new_directory.rename(transaction / "new")
            _swap_files(directory, transaction, old_names, checksums)
