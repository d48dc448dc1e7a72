"""The stage cache, which reuses a stored value unless the stage's key or the data has changed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from operator import attrgetter
from typing import Any, TypedDict, cast

import numpy as np

from distmarkov.diagnostics import Diagnostic, collect_diagnostics
from distmarkov.engine.write import update_ensemble
from distmarkov.ensemble.coverage import compute_coverage, find_common_rows
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.store import load_ensemble
from distmarkov.errors import DamagedStoreError
from distmarkov.pipeline.stage import Stage, StageContext, StageResult, Status
from distmarkov.results.migrations import migrate_stage_record
from distmarkov.results.serialization import load, save_result
from distmarkov.storage.directory import StorageDirectory
from distmarkov.storage.hashing import hash_json
from distmarkov.storage.manifests import list_versions, read_latest_manifest, require_store_or_empty

_MAX_SUPERSEDED_RECORDS = 8
# In a dry run: a stage that would run, and whose token depends on its value.
_UNKNOWN_RESULT = StageResult("to run")


class _Record(TypedDict):
    """The stored form of a stage's result, with the key and the hash of the data that it was computed for."""

    key: str
    data: str
    value: Any
    diagnostics: list[Diagnostic]


def _load_record(directory: StorageDirectory, record_version: int) -> _Record:
    return cast("_Record", migrate_stage_record(cast("dict[str, Any]", load(directory, version=record_version))))


def _find_superseded_record(directory: StorageDirectory, latest_version: int, key: str) -> _Record | None:
    """Return the newest of the last few superseded records that has `key`, or None."""
    for record_version in reversed(range(max(1, latest_version - _MAX_SUPERSEDED_RECORDS), latest_version)):
        with suppress(DamagedStoreError):  # deleted by `clean`
            if (record := _load_record(directory, record_version))["key"] == key:
                return record
    return None


def _decode_value(stage: Stage[Any], record: _Record) -> Any:
    return stage.codec.decode(record["value"]) if stage.codec else record["value"]


def hash_source_files(ens: Ensemble) -> str:
    """Hash the paths of the source files and which are missing. Either can change while the rows do not."""
    return hash_json(ens.origins and ens.origins.paths, ens.provenance.missing_files)


@dataclass(frozen=True)
class StageCache:
    """Resolve stages to their results, for one version of a study's ensemble.

    Attributes
    ----------
    context : StageContext
        The unrestricted context, with the results so far.
    stores : StorageDirectory
        The directory of the study's stores.
    dry_run : bool
        Compute and write nothing.
    validate_current : callable
        Called before each write. It raises if another run has committed newer results.
    """

    context: StageContext
    stores: StorageDirectory
    dry_run: bool = False
    validate_current: Callable[[], None] = lambda: None

    @cached_property
    def data_hash(self) -> str:
        """Return the hash of the frames and the software version. It is new for frames not yet stored."""
        ens = self.context.ens
        return hash_json(compute_coverage(ens), list(ens.starts or ()), version("distmarkov"))

    @cached_property
    def _column_hash(self) -> str:
        """Return the hash of the column definitions, whose change invalidates even a freezable stage."""
        ens, stride = self.context.ens, self.context.settings.data.stride
        return hash_json(ens.provenance.feature_spec, list(ens.columns), list(ens.sites), str(ens.dt), stride)

    def resolve(self, stage: Stage[Any]) -> StageResult:
        """Reuse or compute `stage`, whose inputs must already have results."""
        context = self.context
        if stage.is_applicable and not stage.is_applicable(context):
            return StageResult("absent")
        if stage.get_override and (value := stage.get_override(context)) is not None:
            fingerprint = stage.get_fingerprint(context, value) if stage.get_fingerprint else value
            return StageResult("given", hash_json(fingerprint), value)
        if any(isinstance(item, Stage) and context.get_result(item) is _UNKNOWN_RESULT for item in stage.inputs):
            return _UNKNOWN_RESULT
        tokens = [
            context.get_result(item).token if isinstance(item, Stage) else attrgetter(item)(context.settings)
            for item in stage.inputs
        ]
        key = hash_json(stage.name, self._column_hash, tokens)
        return self._resolve_frames(stage, key, stage.store) if stage.store else self._resolve_value(stage, key)

    def _resolve_value(self, stage: Stage[Any], key: str) -> StageResult:
        directory = self.context.get_cache_directory(stage.name)
        latest_version = max(list_versions(directory), default=0)
        is_frozen = stage.freezable and self.context.settings.model.keep_states
        record = _load_record(directory, latest_version) if latest_version else None
        if record and record["key"] != key:
            # If a setting was changed and then restored, its labels must be restored too.
            record = _find_superseded_record(directory, latest_version, key) if is_frozen else None
            if record and not self.dry_run:
                self._save_record(record, directory, latest_version)
        status: Status
        if record and (record["data"] == self.data_hash or is_frozen):
            status = "reused" if record["data"] == self.data_hash else "kept"
            value = _decode_value(stage, record)
        elif self.dry_run:
            return _UNKNOWN_RESULT if stage.get_fingerprint or stage.freezable else StageResult("to run", key)
        else:
            with collect_diagnostics() as diagnostics:
                value = stage.compute(self.context.restrict(stage, record and _decode_value(stage, record)))
            stored_value = stage.codec.encode(value) if stage.codec else value
            status, record = "done", _Record(key=key, data=self.data_hash, value=stored_value, diagnostics=diagnostics)
            self._save_record(record, directory, latest_version)
        token = hash_json(key, record["data"]) if stage.freezable else key
        if stage.get_fingerprint:
            token = hash_json(stage.get_fingerprint(self.context, value))
        return StageResult(status, token, value, record["diagnostics"])

    def _save_record(self, record: _Record, directory: StorageDirectory, latest_version: int) -> None:
        self.validate_current()
        save_result(record, directory, base_version=latest_version)

    def _resolve_frames(self, stage: Stage[Ensemble], key: str, store: str) -> StageResult:
        """Update a derived ensemble, computing only the rows that its source has gained."""
        directory, coverage = self.stores / store, compute_coverage(self.context.get_frames(stage.frame_source))
        require_store_or_empty(directory)
        manifest = read_latest_manifest(directory, "ensemble")
        inputs = {"key": key, "data": self.data_hash, "source": coverage, "files": hash_source_files(self.context.ens)}
        stored_inputs = manifest.content["recipe"].get("stage", {}) if manifest else {}
        if manifest and stored_inputs == inputs:
            return StageResult("reused", key, load_ensemble(directory, manifest))
        if self.dry_run:
            return StageResult("to run", key)
        reusable_rows = np.empty((0, 3), np.int64)
        if stored_inputs.get("key") == key:
            reusable_rows = find_common_rows(stored_inputs["source"], coverage or {})
        lazy = stage.compute(self.context.restrict(stage))
        stored, _ = update_ensemble(
            replace(lazy, provenance=replace(lazy.provenance, stage_inputs=inputs)),
            directory,
            manifest,
            reusable_rows,
            label=stage.label,
            identity=hash_json(inputs),
            before_commit=self.validate_current,
        )
        return StageResult("done", key, stored)
