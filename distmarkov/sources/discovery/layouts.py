"""Grouping of files into runs, by the user's lists and by the naming conventions of simulation programs."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from math import gcd
from operator import sub
from typing import Any

from distmarkov.diagnostics import Diagnostic
from distmarkov.errors import DistmarkovError, format_items
from distmarkov.sources.discovery.listing import (
    DiscoveredFile,
    get_run_stem,
    is_backup_or_failed_output,
    list_files,
    make_missing_entry,
)
from distmarkov.sources.discovery.messages import make_diagnostics
from distmarkov.sources.discovery.missing import NoMatchError, StoredPaths
from distmarkov.sources.discovery.paths import get_parent, make_natural_key

JOIN_MODES = ("layouts", "folders", "none")

_GROMACS_PART = re.compile(r"(.*)\.part(\d{4,})(\.[^./]+)")
_FAH_GENERATION = re.compile(
    r"((.*/RUN\d+)/CLONE\d+)/(?:results-?(\d+)/(?:positions|traj_comp|frame\d+)|frame(\d+))\.(?:xtc|trr|dcd)"
)
_DCD_SERIES = re.compile(r"(.*)-(\d{2,})\.dcd")
_SHAW_STEM = re.compile(r".*/DESRES[^/]*(/.*)?|.*-\d+-(protein|c-alpha|all)")
# These messages are inputs of the stored signature.
_REPEATED_MESSAGE = "Files that are listed more than once are read once: {}."
_COPIES_MESSAGE = "Files that are second copies of a segment are not read: {}."

type _GroupKey = tuple[str, str, str]  # layout, name and format


@dataclass(frozen=True, slots=True)
class SegmentGroup:
    """The files of one run, in order. A run becomes one trajectory, or several if it has gaps.

    Attributes
    ----------
    name : str
        The name of the run's first trajectory.
    files : sequence of DiscoveredFile
        The segments.
    layout : {"GROMACS parts", "Folding@home", "D. E. Shaw series", "listed", "folder", ""}
        The rule that grouped the files. These values are inputs of a stored hash.
    follows_gap : sequence of bool
        For each file, whether the numbering shows that a file is missing before it.
    start_label : str or None
        A label shared by runs that start from the same structure.
    """

    name: str
    files: Sequence[DiscoveredFile]
    layout: str
    follows_gap: Sequence[bool]
    start_label: str | None = None


@dataclass(frozen=True)
class SourceListing:
    """The runs that the sources name, the messages of their listing, and an error for each source without files."""

    groups: Sequence[SegmentGroup]
    diagnostics: Sequence[Diagnostic]
    notes: Sequence[str]
    match_errors: Sequence[NoMatchError]

    @property
    def files(self) -> list[DiscoveredFile]:
        """Return the files of all groups, in order."""
        return [entry for group in self.groups for entry in group.files]


def group_sources(sources: object, join: str, stored: StoredPaths) -> SourceListing:
    """List `sources`, including the `stored` files that no longer exist, and group the files by the rule `join`."""
    items = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str | os.PathLike) else [sources]
    paths_by_identity: dict[object, str] = {}
    repeated_paths: list[str] = []
    ignored_paths: list[str] = []
    match_errors: list[NoMatchError] = []

    def list_new_files(source: Any, *, is_segment: bool = False) -> list[DiscoveredFile]:
        try:
            entries = list_files(source, ignored_paths, stored)
        except NoMatchError as error:
            match_errors.append(error)
            # A placeholder prevents the segments before and after it from being joined.
            path = os.fspath(source) if "://" in os.fspath(source) else os.path.abspath(source)  # noqa: PTH100
            entries = [make_missing_entry(path, "text")] if is_segment else []
        new_entries = []
        for entry in entries:
            # A glob that the shell expanded includes backups, so only an inner list can name one.
            if not is_segment and len(entries) == 1 and is_backup_or_failed_output(entry.file.path):
                ignored_paths.append(entry.file.path)
            elif entry.identity in paths_by_identity:
                repeated_paths.append(entry.file.path)
            else:
                paths_by_identity[entry.identity] = entry.file.path
                new_entries.append(entry)
        return new_entries

    members_by_key: dict[_GroupKey, list[tuple[int, DiscoveredFile]]] = {}
    is_explicit: dict[str, bool] = {}
    for index, item in enumerate(items):
        if isinstance(item, list | tuple):
            listings = [list_new_files(source, is_segment=True) for source in item]
            if files := [entry for listing in listings for entry in listing]:
                members_by_key["listed", str(index), ""] = list(enumerate(files))
                is_explicit[str(index)] = all(len(listing) <= 1 for listing in listings)
            continue
        for entry in list_new_files(item):
            key, sequence_number = _classify_file(entry, join)
            members_by_key.setdefault(key, []).append((sequence_number, entry))
    if not members_by_key and not match_errors:
        raise DistmarkovError(
            f"There are no trajectory files in {format_items(items, 3) or 'an empty list'}; expected XTC, DCD, TRR, "
            "NetCDF, MDTraj HDF5, NumPy or text files. Backups and failed output are ignored."
        )
    groups, copy_paths = [], []
    xtc_stems = {get_run_stem(name) for _, name, _ in members_by_key if name.endswith(".xtc")}
    for (layout, name, _), members in members_by_key.items():
        if layout in ("listed", "folder"):
            groups.append(_make_user_group([entry for _, entry in members], layout, is_explicit.get(name, False)))
            continue
        if layout == "GROMACS parts" and name.endswith(".trr") and get_run_stem(name) in xtc_stems:
            copy_paths += [entry.file.path for _, entry in members]
            continue
        entries: dict[int, DiscoveredFile] = {}
        for sequence_number, entry in sorted(members, key=lambda member: (member[0], member[1].format != "xtc")):
            if entries.setdefault(sequence_number, entry) is not entry:
                copy_paths.append(entry.file.path)
        start_label = get_parent(name) if layout == "Folding@home" else None
        layout = layout if len(entries) > 1 or start_label else ""
        groups.append(SegmentGroup(name, list(entries.values()), layout, _find_skipped_numbers(entries), start_label))
    diagnostics = make_diagnostics("duplicate_files", repeated_paths, _REPEATED_MESSAGE, "List each file once.")
    diagnostics += make_diagnostics("duplicate_files", copy_paths, _COPIES_MESSAGE, "List one copy of each.")
    ignored_paths = sorted(set(ignored_paths) - set(paths_by_identity.values()), key=make_natural_key)
    note = f"Ignored, as backups or beside files of a preferred kind: {format_items(ignored_paths, 3)}."
    return SourceListing(_strip_common_directory(groups), diagnostics, [note] if ignored_paths else [], match_errors)


def _classify_file(entry: DiscoveredFile, join: str) -> tuple[_GroupKey, int]:
    """Return the key of the run that a file belongs to, and the file's sequence number in that run."""
    path = entry.file.path
    if join == "none" or entry.format in ("store", "zarr"):
        return ("", path, ""), 0
    if "/CLONE" in path and (match := _FAH_GENERATION.fullmatch(path)):
        return ("Folding@home", match[1], ""), int(match[3] or match[4])
    if join == "folders":
        return ("folder", get_parent(path), entry.format), 0
    if ".part" in path and (match := _GROMACS_PART.fullmatch(path)):
        return ("GROMACS parts", match[1] + match[3], ""), int(match[2])
    if entry.format == "dcd" and (match := _DCD_SERIES.fullmatch(path)) and _SHAW_STEM.fullmatch(match[1]):
        return ("D. E. Shaw series", match[1], ""), int(match[2])
    return ("GROMACS parts", path, ""), 1  # GROMACS does not number the first file


def _find_skipped_numbers(sequence_numbers: Iterable[int], increment: int = 1) -> list[bool]:
    """Return, for each of the increasing `sequence_numbers`, whether one is skipped before it."""
    return [False] + [current - previous > increment for previous, current in pairwise(sequence_numbers)]


def _find_series_gaps(name_numbers: list[list[int]], is_explicit: bool) -> list[bool]:
    """Return, for each file of a series, whether the numbers in its name show that a file is missing before it."""
    counters = list(dict.fromkeys(column for column in zip(*name_numbers, strict=True) if len(set(column)) > 1))
    if len(counters) == 1:
        steps = [current - previous for previous, current in pairwise(counters[0])]
        increment = 1 if gcd(*steps) % 5 else gcd(*steps)  # as in 100ns, 200ns
        # Files that are listed individually are a series only if most of the series is present.
        if min(steps) > 0 and not (is_explicit and sum(steps) // increment - len(steps) >= len(name_numbers)):
            return _find_skipped_numbers(counters[0], increment)
    elif len(counters) == 2 and (bounds := [n for pair in zip(*counters, strict=True) for n in pair]) == sorted(bounds):
        starts, stops = counters  # as in 0-100ns; an interval may end one frame before the next one begins
        tolerance = max(1, min(map(sub, stops, starts, strict=True)) // 2)
        return [False] + [start - stop > tolerance for stop, start in zip(stops, starts[1:], strict=False)]
    return [False] * len(name_numbers)


def _make_user_group(files: list[DiscoveredFile], layout: str, is_explicit: bool) -> SegmentGroup:
    """Make the group of an inner list or a directory. `is_explicit` means that each file was listed individually."""
    if layout == "folder":
        files.sort(key=lambda entry: make_natural_key(entry.file.path))
    if any(_GROMACS_PART.fullmatch(entry.file.path) for entry in files):
        keys, sequence_numbers = zip(*(_classify_file(entry, "layouts") for entry in files), strict=True)
        if len(set(keys)) == 1:
            files = [files[index] for index in sorted(range(len(files)), key=sequence_numbers.__getitem__)]
            return SegmentGroup(keys[0][1], files, "GROMACS parts", _find_skipped_numbers(sorted(sequence_numbers)))
    # A natural key alternates text and numbers. The names of one series differ only in their numbers.
    all_series = groupby((make_natural_key(entry.file.path) for entry in files), lambda key: key[::2])
    gaps = [gap for _, series in all_series for gap in _find_series_gaps([key[1::2] for key in series], is_explicit)]
    path = files[0].file.path
    match = _FAH_GENERATION.fullmatch(path)
    return SegmentGroup(get_parent(path) if layout == "folder" else path, files, layout, gaps, match and match[2])


def _strip_common_directory(groups: list[SegmentGroup]) -> list[SegmentGroup]:
    names = [group.start_label or group.name for group in groups]
    first, last = min(names, default=""), max(names, default="")  # their common prefix is that of all names
    start = max((slash.end() for slash in re.finditer("/", first) if last.startswith(first[: slash.end()])), default=0)
    return [
        replace(group, name=group.name[start:], start_label=group.start_label and group.start_label[start:])
        for group in groups
    ]
