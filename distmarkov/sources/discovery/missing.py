"""Missing files: those that a store records and the sources still name, but that no longer exist."""

import glob
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from distmarkov.diagnostics import Diagnostic
from distmarkov.errors import DistmarkovError, format_count, format_items
from distmarkov.sources.discovery.messages import MAX_LISTED_ITEMS
from distmarkov.sources.discovery.paths import iter_ancestors

_DROP_REMEDY = "set drop_missing (--drop-missing) to remove their frames."


class NoMatchError(DistmarkovError):
    """A source names no file, existing or stored."""


@dataclass(frozen=True)
class StoredPaths:
    """The source files that a store records, which a listing includes even if they no longer exist.

    Attributes
    ----------
    formats : mapping of str to str
        The format of each file, by path.
    paths_with_frames : collection of str
        The files that the store holds frames of.
    drop_missing : bool
        Whether every broken link and zero-length file counts as missing, stored or not.
    """

    formats: Mapping[str, str] = field(default_factory=dict)
    paths_with_frames: Collection[str] = ()
    drop_missing: bool = False

    @cached_property
    def paths_by_ancestor(self) -> dict[str, list[str]]:
        """Map each stored path, and each directory above one, to the stored paths at or below it."""
        index: dict[str, list[str]] = {}
        for path in self.formats:
            for ancestor in iter_ancestors(path):
                index.setdefault(ancestor, []).append(path)
        return index

    def is_stub_missing(self, path: str) -> bool:
        """Return whether a broken link or zero-length file at `path` counts as missing."""
        return self.drop_missing or path in self.paths_with_frames

    def find_candidates(self, pattern: str) -> list[str]:
        """Return the paths below the directory that precedes the first wildcard of `pattern`."""
        directory = re.split(r"/[^/]*[*?[]", pattern, maxsplit=1)[0]
        return self.paths_by_ancestor.get(directory, []) if directory else list(self.formats)

    def match_local_paths(self, path: str, pattern: str | None) -> dict[str, bool]:
        """Map each file that `path`, or else the glob `pattern`, names to whether it is named through a directory."""
        if path in self.paths_by_ancestor or pattern is None:
            return {file: file != path for file in self.paths_by_ancestor.get(path, ())}
        match_path = re.compile(glob.translate(pattern, recursive=True)).match
        files = (file for file in self.find_candidates(pattern) if any(map(match_path, iter_ancestors(file))))
        return {file: not match_path(file) for file in files}


def _format_missing_paths(paths: Collection[str]) -> str:
    verb = "is" if len(paths) == 1 else "are"
    return f"{format_count(len(paths), 'source file')} {verb} missing: {format_items(paths, MAX_LISTED_ITEMS)}."


def make_missing_diagnostic(paths: Sequence[str]) -> Diagnostic:
    """Return the warning that the stored frames of the missing `paths` are kept."""
    message = f"{_format_missing_paths(paths)} The stored frames are kept, and cannot be decoded again."
    remedy = f"Restore the files, or {_DROP_REMEDY}"
    return Diagnostic.warning("missing_files", message, remedy, count=len(paths), items=list(paths[:MAX_LISTED_ITEMS]))


def make_missing_error(paths: Collection[str]) -> DistmarkovError:
    """Return the error for an update that needs frames of the missing `paths` that the store lacks."""
    return DistmarkovError(
        f"{_format_missing_paths(paths)} This update needs frames of those files that the store does not hold, so "
        f"nothing was changed. Restore the files, revert the change of options or sources, or {_DROP_REMEDY}"
    )
