"""The ``analyze`` command, which writes a pipeline file and runs it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from distmarkov.ensemble.time import Duration
from distmarkov.errors import CommitConflictError, DistmarkovError, escape_surrogates, format_items
from distmarkov.pipeline.file import (
    flatten_sources,
    format_pipeline,
    is_generated,
    map_paths,
    parse_pipeline,
    read_toml,
    resolve_local_path,
    resolve_stores,
    write_pipeline,
)
from distmarkov.pipeline.identity import validate_identity
from distmarkov.pipeline.outputs import PipelineResult, require_no_outputs
from distmarkov.pipeline.runner import run_study
from distmarkov.pipeline.schema import AUTO, Pipeline
from distmarkov.storage.directory import Location
from distmarkov.storage.manifests import list_versions
from distmarkov.storage.object_store import require_plain_url


def _make_portable(path: Any, out: Path) -> Any:
    """Convert a path for a pipeline file in `out`. Relative paths stay relative, so that a project can be moved."""
    if isinstance(path, list):
        return [_make_portable(item, out) for item in path]
    text = require_plain_url(os.fspath(path))
    if "://" in text:
        return text
    expanded = Path(text).expanduser()
    is_external = expanded.is_absolute() and not expanded.is_relative_to(out)
    portable = str(expanded) if is_external else os.path.relpath(expanded, out)
    if (escaped := escape_surrogates(portable)) != portable:
        raise DistmarkovError(
            f"The path {escaped} is not valid UTF-8, so a pipeline file cannot hold it. Rename it, or match it with "
            "a glob in quotes."
        )
    return portable


def _is_equivalent(requested: Any, existing: Any) -> bool:
    with suppress(DistmarkovError):  # times are the same in any unit
        return Duration.parse(requested).equals(Duration.parse(existing))
    return bool(requested == existing)


def _find_changed_keys(requested: Pipeline, existing: Pipeline) -> list[str]:
    """List the keys in which `existing` differs from `requested`. A requested "auto" matches any value."""
    features = requested.data.features or (existing.data.features and ["backbone_torsions"])
    data = {**dict(requested.data), "features": features}
    model = {key: value for key, value in requested.model.model_dump(exclude_unset=True).items() if value != AUTO}
    return [
        f"{name}.{key}"
        for name, table in (("data", data), ("model", model))
        for key, value in table.items()
        if not _is_equivalent(value, getattr(getattr(existing, name), key))
    ]


def _can_rewrite(file: Path, text: str, requested: Pipeline) -> bool:
    """Return whether replacing `file`, whose content is `text`, loses no edit and drops no source of a study."""
    existing = parse_pipeline(read_toml(file), file)
    has_all_sources = set(flatten_sources(existing.data.sources)) <= set(flatten_sources(requested.data.sources))
    has_results = bool(list_versions(resolve_stores(existing, file.parent) / "results.zarr"))
    return is_generated(text) and (has_all_sources or not has_results)


def analyze(
    data: Mapping[str, Any],
    out: Location,
    *,
    model: Mapping[str, Any] | None = None,
    output: Mapping[str, Any] | None = None,
    cluster: Mapping[str, Any] | None = None,
) -> PipelineResult:
    """Write ``out/pipeline.toml`` and run it.

    The tables are those of a pipeline file, with paths relative to the working directory. A repeated request updates
    the study to its options. It is refused if it differs from an edited file, or lacks a source of the study.
    """
    out = resolve_local_path(out, "--out").resolve()
    file = out / "pipeline.toml"
    tables = {
        "data": map_paths(data, lambda path: _make_portable(path, out)),
        "model": dict(model or {}),
        "output": dict(output or {}),
    }
    pipeline = parse_pipeline(tables, "the options", cluster)
    if out.exists() and not out.is_dir():
        raise DistmarkovError(f"--out {out} is a file; expected a directory for the study.")
    old_text = file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else None
    if old_text is not None and not _can_rewrite(file, old_text, pipeline):
        existing = parse_pipeline(read_toml(file), file, cluster)
        if changed_keys := _find_changed_keys(pipeline, existing):
            hint = " A quoted glob there matches new files automatically." if "data.sources" in changed_keys else ""
            raise DistmarkovError(
                f"{out} holds a study that differs in {format_items(changed_keys)}. Choose another --out, or change "
                f"{file} and update the study with `distmarkov run`.{hint}"
            )
        return run_study(existing, file)
    stores = resolve_stores(pipeline, out)
    validate_identity(file, pipeline.data.sources, stores)
    require_no_outputs(out)
    write_pipeline(format_pipeline(pipeline), out)
    try:
        return run_study(pipeline, file)
    except CommitConflictError:
        raise
    except DistmarkovError:  # a file with invalid options must not block the next command
        if not list_versions(stores / "results.zarr"):
            file.unlink(missing_ok=True)
            if not any(out.iterdir()):
                out.rmdir()
        elif old_text is not None:
            write_pipeline(old_text, out)
        raise
