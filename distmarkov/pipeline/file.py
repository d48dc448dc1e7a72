"""Reading and writing pipeline files."""

import glob
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, ValidationError

from distmarkov.errors import DistmarkovError, format_suggestion, format_value
from distmarkov.pipeline.schema import DataSettings, Pipeline
from distmarkov.storage.directory import Location, StorageDirectory
from distmarkov.storage.hashing import hash_json
from distmarkov.storage.object_store import require_plain_url


def resolve_local_path(location: Location, name: str) -> Path:
    """Return the parameter `name` as an absolute path. A URL is refused, even after pathlib has collapsed it."""
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(location)):
        raise DistmarkovError(
            f"{name} is a URL; expected a local directory or file. To store results remotely, set [output] stores."
        )
    return Path(location).expanduser().absolute()


def read_toml(path: Path) -> dict[str, Any]:
    """Read the tables of a TOML file."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise DistmarkovError(f"Cannot read the pipeline file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise DistmarkovError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def _list_keys(model: type[BaseModel], prefix: str = "") -> list[str]:
    """List every dotted key that `model` accepts."""
    keys = []
    for name, spec in model.model_fields.items():
        keys.append(prefix + name)
        if isinstance(spec.annotation, type) and issubclass(spec.annotation, BaseModel):
            keys += _list_keys(spec.annotation, f"{prefix}{name}.")
    return keys


def _format_error(details: Mapping[str, Any], keys: list[str]) -> str:
    key = ".".join(map(str, details["loc"]))
    if details["type"] == "missing":
        return f"{key} is required."
    if details["type"] == "extra_forbidden":
        section, _, name = key.rpartition(".")
        if matches := [candidate for candidate in keys if candidate.rpartition(".")[2] == name.lower()]:
            return f"Unknown key {key}. Did you mean {matches[0]!r}?"
        siblings = [candidate.rpartition(".")[2] for candidate in keys if candidate.rpartition(".")[0] == section]
        return f"Unknown key {key}. {format_suggestion(name, siblings)}"
    if details["type"] == "value_error":
        return f"{key}: {details['ctx']['error']}"
    if key.startswith(("cluster", "output")):  # these tables are where users put credentials
        return f"{key}: {details['msg']}."
    return f"{key} is {format_value(details['input'])}. {details['msg']}."


def parse_tables[M: BaseModel](model: type[M], tables: Mapping[str, Any], origin: object) -> M:
    """Parse `tables` as `model`, or raise one error that names `origin` and lists every invalid key."""
    try:
        return model.model_validate(tables)
    except ValidationError as error:
        messages = [_format_error(details, _list_keys(model)) for details in error.errors()]
        raise DistmarkovError("\n  ".join([f"In {origin}:", *messages])) from None


def parse_pipeline(tables: Mapping[str, Any], origin: object, cluster: Mapping[str, object] | None = None) -> Pipeline:
    """Parse `tables` as a pipeline, with the keys of `cluster` overriding those of ``[cluster]``."""
    file_cluster = tables.get("cluster", {})
    if cluster and isinstance(file_cluster, dict):
        if "scheduler" in cluster:  # a different cluster, which may still use the same certificates
            file_cluster = {key: value for key, value in file_cluster.items() if key.startswith("tls_")}
        tables = {**tables, "cluster": {**file_cluster, **cluster}}
    return parse_tables(Pipeline, tables, origin)


def flatten_sources(sources: list[str | list[str]]) -> list[str]:
    """Return every path or glob of ``[data] sources``, including those in lists of segments."""
    return [source for group in sources for source in (group if isinstance(group, list) else [group])]


def resolve_stores(pipeline: Pipeline, directory: Path) -> StorageDirectory:
    """Return the location of the stores of a pipeline file in `directory`."""
    return StorageDirectory.from_location(_resolve_paths(pipeline.output.stores, directory, is_pattern=False))


def _resolve_paths(path: Any, base: Path, *, is_pattern: bool = True) -> Any:
    """Resolve a path, a glob or a list of them against `base`. URLs are unchanged."""
    if isinstance(path, list):
        return [_resolve_paths(item, base) for item in path]
    if "://" in require_plain_url(path):
        return path
    literal_path = base / Path(path).expanduser()
    is_glob = is_pattern and glob.escape(path) != path and not literal_path.exists()
    return str(glob.escape(str(base)) / Path(path).expanduser() if is_glob else literal_path)


def _map_references(features: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to the paths in the option ``reference`` of a feature, or of nested lists of features."""
    if isinstance(features, list):
        return [_map_references(item, convert) for item in features]
    paths = features.get("reference") if isinstance(features, dict) else None
    if all(isinstance(path, str) for path in (paths if isinstance(paths, list) else [paths])):
        return {**features, "reference": convert(paths)}
    return features


def map_paths(data: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Return ``[data]`` with `convert` applied to each path or list of paths in it."""
    converted = {key: convert(value) if key in ("sources", "topology") else value for key, value in data.items()}
    for key in {"features", "candidates"} & converted.keys():
        converted[key] = _map_references(converted[key], convert)
    return converted


def build_ingest_arguments(data: DataSettings, base: Path) -> dict[str, Any]:
    """Convert ``[data]`` to the arguments of `ingest`, for a pipeline file in `base`."""
    return map_paths(
        data.model_dump(exclude_none=True, exclude={"candidates"}), lambda path: _resolve_paths(path, base)
    )


def _add_checksum(body: str) -> str:
    return f"# Written by distmarkov analyze, which rewrites it until it is edited ({hash_json(body)[:12]}).\n{body}"


def format_pipeline(pipeline: Pipeline) -> str:
    """Format a pipeline as TOML, with a first line that `is_generated` recognises."""
    tables = pipeline.model_dump(mode="json", exclude_none=True, exclude={"cluster"})
    header = "# To repeat or update this study: distmarkov run pipeline.toml\n# Paths are relative to this file.\n\n"
    return _add_checksum(header + tomli_w.dumps(tables))


def is_generated(text: str) -> bool:
    """Return whether `text` is from `format_pipeline`, and has not been edited."""
    return text == _add_checksum(text.partition("\n")[2])


def write_pipeline(text: str, directory: Path) -> None:
    """Write ``pipeline.toml`` atomically."""
    StorageDirectory.from_location(directory).write("pipeline.toml", text.encode())
