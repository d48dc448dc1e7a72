"""The options of an ingest, validated before any file is opened."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import zip_longest
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self

import obstore

from distmarkov.ensemble.time import Duration, get_frame_duration
from distmarkov.errors import DistmarkovError, format_suggestion, format_value, require_choice, require_count
from distmarkov.sources.discovery.files import SourceFile, require_utf8, split_url
from distmarkov.sources.discovery.layouts import JOIN_MODES
from distmarkov.sources.readers.reader import ArrayOptions
from distmarkov.storage.directory import StorageDirectory

# Far above the length of any trajectory, and low enough that frame indices fit in 64 bits.
_MAX_FRAMES = {"stride": 10**9, "discard": 10**15}
_COLUMN_OPTIONS = ("header", "time_column", "columns", "periodic_columns")


@dataclass(frozen=True)
class IngestOptions:
    """The keywords of `ingest`, which documents them. Their names and order are inputs of the stored signature."""

    topology: Any = None
    features: object = None
    kind: Literal["features", "states"] | None = None
    dt: Duration | None = None
    stride: int = 1
    discard: int | Duration = 0
    selection: str | None = None
    sites: Any = "residues"
    skip_bad: bool = False
    join: str = "layouts"
    rows: Literal["frames", "trajectories"] | None = None
    drop_missing: bool = False
    header: bool | None = None
    time_column: str | int | None = None
    columns: list[str | int] | None = None
    periodic_columns: list[list[Any]] | None = None

    @classmethod
    def from_arguments(cls, *arguments: object, **keywords: Any) -> Self:
        """Validate options that are passed as to the constructor, and parse `dt` and a `discard` time as durations."""
        names = [field.name for field in fields(cls)]
        for name in (name for name in keywords if name not in names):
            raise DistmarkovError(f"Ingest has no option {name!r}. {format_suggestion(name, names)}")
        keywords |= zip(names, arguments, strict=False)
        require_choice("join", keywords.get("join", cls.join), JOIN_MODES)
        for name, choices in (("kind", ("features", "states")), ("rows", ("frames", "trajectories"))):
            if keywords.get(name) is not None:
                require_choice(name, keywords[name], choices)
        discard: Any = keywords.get("discard") or 0
        is_time = isinstance(discard, str | Duration)
        keywords["discard"] = Duration.parse(discard) if is_time else require_count("discard", discard, 0)
        keywords["stride"] = require_count("stride", keywords.get("stride", 1))
        for name in (name for name in _MAX_FRAMES if isinstance(keywords[name], int)):
            _require_within_limit(name, keywords[name], keywords[name])
        if not isinstance(drop_missing := keywords.get("drop_missing", False), bool):
            raise DistmarkovError(f"drop_missing is {format_value(drop_missing)}; expected True or False.")
        keywords["dt"] = None if keywords.get("dt") is None else Duration.parse(keywords["dt"])
        return cls(**keywords | _parse_column_options(keywords))

    @property
    def array_options(self) -> ArrayOptions:
        """Return the options that a scan depends on."""
        return ArrayOptions(self.kind, self.rows, self.header, self.time_column, self.columns, self.periodic_columns)

    def count_discarded_frames(self, dt: Duration | None) -> int:
        """Convert `discard` to a number of source frames, which are `dt` apart."""
        if not isinstance(self.discard, Duration):
            return self.discard
        frame_count = self.discard.value / get_frame_duration(dt, self.discard.unit)
        _require_within_limit("discard", self.discard, frame_count)
        return math.ceil(frame_count * (1 - 1e-9))

    def reject_coordinate_options(self, kind: str) -> None:
        """Reject the options that apply only to coordinates, for sources of `kind` "features" or "states"."""
        names = [name for name in ("features", "selection") if getattr(self, name) is not None]
        if names or (isinstance(self.sites, str | Mapping) and self.sites != "residues"):
            name = names[0] if names else "sites"
            raise DistmarkovError(f"The sources hold {kind}, not coordinates, so {name}= does not apply. Leave it out.")

    def reject_column_options(self, content: str, names: Sequence[str] = _COLUMN_OPTIONS) -> None:
        """Reject the options `names`, which do not apply to sources that are `content`."""
        for name in (name for name in names if getattr(self, name) is not None):
            raise DistmarkovError(f"The sources are {content}, so {name}= does not apply. Leave it out.")

    def compute_signature(self, listing: object) -> str | None:
        """Hash the options with the JSON value `listing`. Return None if an option, such as a function, has no hash."""
        try:
            # The listing already reflects drop_missing.
            names = [field.name for field in fields(self) if field.name not in ("topology", "drop_missing")]
            names = [name for name in names if name not in _COLUMN_OPTIONS or getattr(self, name) is not None]
            options = {name: _serialize_option(getattr(self, name)) for name in names}
            file = find_topology_file(self.topology)
            # Stored signatures depend on the order of the keys, which `hash_json` would sort.
            text = json.dumps([options, file.format_key() if file else _serialize_option(self.topology), listing])
        except TypeError:
            return None
        return hashlib.sha256(text.encode()).hexdigest()


def _parse_references(name: str, value: object) -> list[str | int]:
    """Convert one column reference or several to a list of distinct names and indices."""
    items: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    is_valid = all(isinstance(item, str | Integral) and not isinstance(item, bool) for item in items)
    if not is_valid or len(set(items)) < len(items) or not (items or name == "periodic_columns"):
        raise DistmarkovError(f"{name} is {format_value(value)}; expected distinct column names, or indices from 0.")
    return [str(item) if isinstance(item, str) else int(item) for item in items]


def _parse_column_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the options for the columns of tables and arrays, and convert them to JSON values."""
    header, time_column, columns, periodic = map(keywords.get, _COLUMN_OPTIONS)
    if not isinstance(header, bool | None):
        raise DistmarkovError(f"header is {format_value(header)}; expected True, False or None.")
    if time_column is not None and time_column is not False:
        (time_column,) = _parse_references("time_column", [time_column])
    if periodic is not None:
        references = _parse_references("periodic_columns", periodic)
        periods = list(periodic.values()) if isinstance(periodic, Mapping) else []
        if not all(isinstance(period, Real) and 0 < float(period) < math.inf for period in periods):
            raise DistmarkovError(f"periodic_columns is {format_value(periodic)}; expected positive periods.")
        if references and keywords.get("kind") == "states":
            raise DistmarkovError("periodic_columns applies to features, but kind is 'states'. Leave one of them out.")
        periodic = [list(pair) for pair in zip_longest(references, map(float, periods))]
    columns = None if columns is None else _parse_references("columns", columns)
    return {"time_column": time_column, "columns": columns, "periodic_columns": periodic}


def _require_within_limit(name: str, value: object, frame_count: float) -> None:
    if frame_count > (limit := _MAX_FRAMES[name]):
        raise DistmarkovError(f"{name} is {value}, above its limit of {limit:,} frames. Pass a smaller {name}.")


def _serialize_option(value: Any) -> object:
    if isinstance(value, Duration):
        return str(value)
    if hasattr(value, "to_dict") and not isinstance(value, type) and not hasattr(value, "function"):
        value = value.to_dict()
    if isinstance(value, Mapping):
        if value.get("reference") is not None:
            raise TypeError("the features depend on another file")
        return {key: _serialize_option(item) for key, item in value.items()}
    return [_serialize_option(item) for item in value] if isinstance(value, list | tuple) else value


def find_topology_file(topology: object) -> SourceFile | None:
    """Return the file that `topology` names; None if it is an mdtraj object, or if the file does not exist."""
    if not isinstance(topology, str | os.PathLike):
        return None
    if (location := StorageDirectory.from_location(topology)).is_local:
        return SourceFile.from_stat(location.url, Path(location.url).stat()) if Path(location.url).is_file() else None
    require_utf8(location.url)
    bucket, key = split_url(location.url)
    with bucket.wrap_errors(f"read {key}"), suppress(FileNotFoundError):
        return SourceFile.from_object_metadata(bucket, obstore.head(bucket.open_store(), key))
    return None
