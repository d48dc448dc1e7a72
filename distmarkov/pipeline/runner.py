"""Running a pipeline file: from its sources, through its stages, to its outputs."""

import logging
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from distmarkov.diagnostics import collect_diagnostics
from distmarkov.engine.clusters import configure_planning, connect
from distmarkov.ensemble.time import format_frames
from distmarkov.errors import CommitConflictError, DistmarkovError, escape_surrogates, format_count
from distmarkov.pipeline.assembly import build_study
from distmarkov.pipeline.cache import StageCache
from distmarkov.pipeline.dry_run import describe_plan
from distmarkov.pipeline.experiment import run_experiment
from distmarkov.pipeline.feature_selection import attach_ranking, create_selector
from distmarkov.pipeline.file import (
    build_ingest_arguments,
    flatten_sources,
    parse_pipeline,
    read_toml,
    resolve_local_path,
    resolve_stores,
)
from distmarkov.pipeline.identity import claim_directories, validate_identity
from distmarkov.pipeline.outputs import PipelineResult, publish_study, require_no_outputs
from distmarkov.pipeline.schema import Pipeline
from distmarkov.pipeline.stage import StageContext
from distmarkov.pipeline.stages import STAGES
from distmarkov.results.serialization import load, save_result
from distmarkov.sources.ingest import SyncResult, sync_store
from distmarkov.storage.directory import Location, StorageDirectory
from distmarkov.storage.manifests import list_versions, require_store_or_empty
from distmarkov.study.parameter_selection import require_enough_frames
from distmarkov.study.study import Study

_logger = logging.getLogger("distmarkov")
_MIN_LOGGED_SECONDS = 0.25


def run_pipeline(
    path: Location, *, dry_run: bool = False, cluster: Mapping[str, object] | None = None
) -> PipelineResult | str:
    """Run a pipeline file, as ``distmarkov run`` does, and reuse the stages whose inputs have not changed.

    Parameters
    ----------
    path : str or path-like
        The TOML file, or a directory with a ``pipeline.toml``. The outputs are written beside the file.
    dry_run : bool, default False
        Write nothing, and return the plan.
    cluster : mapping, optional
        Keys that override those of the file's ``[cluster]``.

    Returns
    -------
    PipelineResult or str
        The study with its summary and its directory; text for an experiment or a dry run.

    Raises
    ------
    DistmarkovError
        If the file or its sources are invalid, or its directory or stores belong to another study.
    CommitConflictError
        If another run of the same study committed first.
    """
    path = resolve_local_path(path, "The pipeline file")
    path = path.resolve() / "pipeline.toml" if path.is_dir() else path.parent.resolve() / path.name
    tables = read_toml(path)
    if "experiment" in tables:
        return run_experiment(tables, path, dry_run=dry_run)
    pipeline = parse_pipeline(tables, path, cluster)
    return _plan_study(pipeline, path) if dry_run else run_study(pipeline, path)


def _run_stages(cache: StageCache) -> None:
    for stage in STAGES:
        start_time = time.monotonic()
        cache.context.set_result(stage, result := cache.resolve(stage))
        seconds = time.monotonic() - start_time
        level = logging.INFO if seconds > _MIN_LOGGED_SECONDS else logging.DEBUG
        _logger.log(level, "%s: %s, %.1f s", stage.label, result.status, seconds)


def _plan_study(pipeline: Pipeline, path: Path) -> str:
    """Describe what a run would do, without starting a cluster or writing anything."""
    stores, arguments = resolve_stores(pipeline, path.parent), build_ingest_arguments(pipeline.data, path.parent)
    validate_identity(path, pipeline.data.sources, stores)
    lines, results = [], stores / "results.zarr"
    previous = load(results) if pipeline.data.has_automatic_features and list_versions(results) else None
    if selector := create_selector(pipeline, path.parent, stores, previous):
        pipeline, line = selector.plan_selection()
        arguments, lines = build_ingest_arguments(pipeline.data, path.parent), [line]
    with collect_diagnostics() as diagnostics:
        sync_result = sync_store(store=stores / "ensemble.zarr", dry_run=True, **arguments)
    with configure_planning(pipeline.cluster.resolve_paths(path.parent)):
        context = StageContext(sync_result.ensemble, pipeline, stores)
        _run_stages(StageCache(context, stores, dry_run=True))
        return "\n".join([*lines, describe_plan(context, sync_result.frames_decoded, diagnostics)])


def _validate_latest_version(store: StorageDirectory, expected_version: int) -> None:
    if (latest_version := max(list_versions(store), default=0)) != expected_version:
        raise CommitConflictError(
            f"{store} is at version {latest_version}; expected {expected_version}. Another run committed first, so "
            "this one published nothing. Run the pipeline again."
        )


def _find_source_roots(sources: list[str | list[str]]) -> list[str]:
    """Return the longest prefix of each source that has no wildcard. The workers must be able to read these."""
    roots = []
    for source in flatten_sources(sources):
        wildcard_index = min((source.index(wildcard) for wildcard in "*?[" if wildcard in source), default=None)
        roots.append(source if wildcard_index is None else source[:wildcard_index].rpartition("/")[0] or "/")
    return list(dict.fromkeys(roots))


def _log_ingest(sync_result: SyncResult, seconds: float) -> None:
    ens = sync_result.ensemble
    size = f"{format_count(len(ens), 'trajectory')}, {format_frames(ens.n_frames, ens.dt)}"
    _logger.info("%s; %s frames decoded in %.1f s", size, f"{sync_result.frames_decoded:,}", seconds)
    for note in ens.provenance.notes if sync_result.changed else ():
        _logger.info("%s", escape_surrogates(note))


def run_study(pipeline: Pipeline, path: Path) -> PipelineResult:
    """Update the study of the pipeline file at `path` to its settings and its sources."""
    stores, arguments = resolve_stores(pipeline, path.parent), build_ingest_arguments(pipeline.data, path.parent)
    require_store_or_empty(stores / "results.zarr")
    with claim_directories(path, pipeline.data.sources, stores):
        return _update_study(pipeline, path.parent, stores, arguments)


def _update_study(
    pipeline: Pipeline, directory: Path, stores: StorageDirectory, arguments: dict[str, Any]
) -> PipelineResult:
    results = stores / "results.zarr"
    # Read before any work, so that the slower of two concurrent runs cannot replace the newer results.
    base_version = max(list_versions(results), default=0)
    previous = load(results, version=base_version) if base_version else None
    if previous is None:
        require_no_outputs(directory)
    elif not isinstance(previous, Study):
        raise DistmarkovError(f"{results} contains a {type(previous).__name__}; expected a Study. Move it elsewhere.")
    validate_current = partial(_validate_latest_version, results, base_version)
    with connect(
        pipeline.cluster.resolve_paths(directory), _find_source_roots(arguments["sources"]), outputs=[stores.url]
    ):
        validate_current()  # a batch queue can take hours to start the workers
        ranking = None
        if selector := create_selector(pipeline, directory, stores, previous):
            ranking = selector.select_features()
            pipeline = selector.resolve_pipeline(ranking.selected)
            arguments = build_ingest_arguments(pipeline.data, directory)
        start_time = time.monotonic()
        with collect_diagnostics() as diagnostics:
            sync_result = sync_store(store=stores / "ensemble.zarr", **arguments)
        _log_ingest(sync_result, time.monotonic() - start_time)
        require_enough_frames(ens := sync_result.ensemble)
        context = StageContext(ens, pipeline, stores, previous)
        _run_stages(cache := StageCache(context, stores, validate_current=validate_current))
        study = attach_ranking(build_study(context, cache.data_hash, diagnostics), ranking)
        if previous is not None and previous.token == study.token:
            return publish_study(
                previous, ens, directory, sync_result.frames_decoded, validate_current, validate_current
            )

        def commit_results() -> None:
            # The results must describe the frames and labels that the study's other stores hold.
            for ensemble in (ens, *(context[stage] for stage in STAGES if stage.store and context.has(stage))):
                _validate_latest_version(StorageDirectory(str(ensemble.location)), ensemble.version or 0)
            save_result(study, results, base_version=base_version)

        validate_committed = partial(_validate_latest_version, results, base_version + 1)
        return publish_study(study, ens, directory, sync_result.frames_decoded, commit_results, validate_committed)
