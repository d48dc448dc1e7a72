"""The resolution of ``features = "auto"``, which precedes the ingest and writes nothing."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distmarkov.diagnostics import collect_diagnostics
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.provenance import Provenance
from distmarkov.ensemble.store import load_ensemble
from distmarkov.errors import DistmarkovError
from distmarkov.markov import default_lags
from distmarkov.pipeline.feature_syntax import FeatureSetting, format_features
from distmarkov.pipeline.file import build_ingest_arguments
from distmarkov.pipeline.schema import Pipeline
from distmarkov.sources.assembly.inventory import Inventory, list_sources, scan_sources
from distmarkov.sources.assembly.options import IngestOptions, find_topology_file
from distmarkov.sources.assembly.scanning import FileScan
from distmarkov.sources.discovery.files import BadFileError
from distmarkov.sources.plan import plan_files
from distmarkov.storage.directory import StorageDirectory
from distmarkov.storage.hashing import hash_json
from distmarkov.storage.manifests import read_latest_manifest, require_store_or_empty
from distmarkov.study.feature_ranking import FeatureRanking, build_ranking, score_sample, select_candidate
from distmarkov.study.parameter_selection import require_enough_frames, subsample_ensemble
from distmarkov.study.study import Study

_logger = logging.getLogger("distmarkov")
_SAMPLE_FRAMES = 50_000
_MIN_SAMPLE_LAGS = 200
DEFAULT_CANDIDATES: list[list[FeatureSetting]] = [
    ["backbone_torsions"],
    ["backbone_torsions", "sidechain_torsions"],
    ["nucleic_torsions"],
    [{"name": "distances", "max_columns": 1000}],
    [{"name": "contacts", "max_columns": 1000}],
]


def _set_features(pipeline: Pipeline, features: list[FeatureSetting] | None) -> Pipeline:
    return pipeline.model_copy(update={"data": pipeline.data.model_copy(update={"features": features})})


def _list_reference_paths(features: list[dict[str, Any]]) -> Iterator[str]:
    for feature in features:
        paths = feature.get("reference", [])
        yield from [paths] if isinstance(paths, str) else paths


@dataclass(frozen=True)
class FeatureSelector:
    """Select the features of a pipeline with ``features = "auto"``.

    Attributes
    ----------
    pipeline : Pipeline
        The settings.
    directory : Path
        The directory of the pipeline file.
    store : StorageDirectory
        The store of the study's features, which may not exist yet.
    previous : FeatureRanking or None
        The ranking of the previous run.
    """

    pipeline: Pipeline
    directory: Path
    store: StorageDirectory
    previous: FeatureRanking | None

    @cached_property
    def _candidates(self) -> dict[str, list[Any]]:
        return {format_features(features): features for features in self.pipeline.data.candidates or DEFAULT_CANDIDATES}

    def _build_arguments(self, label: str | None) -> dict[str, Any]:
        return build_ingest_arguments(self.resolve_pipeline(label).data, self.directory)

    @cached_property
    def _specifications(self) -> dict[str, list[dict[str, Any]]]:
        """Return each candidate as a store records it. This validates names and options before any file is read."""
        from distmarkov.features import parse_features

        parsed = {label: parse_features(self._build_arguments(label)["features"]) for label in self._candidates}
        return {label: json.loads(json.dumps([item.to_dict() for item in items])) for label, items in parsed.items()}

    @cached_property
    def _inventory(self) -> Inventory:
        require_store_or_empty(self.store)
        manifest, arguments = read_latest_manifest(self.store, "ensemble"), self._build_arguments(None)
        provenance = load_ensemble(self.store, manifest).provenance if manifest else Provenance()
        return list_sources(arguments.pop("sources"), IngestOptions.from_arguments(**arguments), provenance)

    @cached_property
    def _current(self) -> str | None:
        """Return the candidate whose features the store holds."""
        stored = self._inventory.previous.feature_spec.get("features")
        # A moved study has other paths of its reference files in the store.
        fallback = self.previous.selected if self.previous and self.previous.selected in self._candidates else None
        return next((label for label, features in self._specifications.items() if features == stored), fallback)

    @cached_property
    def _key(self) -> str:
        """Hash the settings, and the sizes and modification times of all files that the scores depend on."""
        paths = [path for features in self._specifications.values() for path in _list_reference_paths(features)]
        references, model = [file and file.format_key() for file in map(find_topology_file, paths)], self.pipeline.model
        settings = [list(self._candidates), model.lag, model.keep_states, self.pipeline.data.drop_missing]
        return hash_json(self._inventory.signature, references, settings, version("distmarkov"))

    def resolve_pipeline(self, label: str | None) -> Pipeline:
        """Return the pipeline with the features of the candidate `label`, or with the default features for None."""
        return _set_features(self.pipeline, None if label is None else self._candidates[label])

    def _is_up_to_date(self) -> bool:
        return self.previous is not None and (self.previous.key, self.previous.selected) == (self._key, self._current)

    def plan_selection(self) -> tuple[Pipeline, str]:
        """Return the pipeline that a dry run assumes, and a line that says so. No candidate is scored."""
        is_kept = self._current is not None and (self._is_up_to_date() or self.pipeline.model.keep_states)
        label = self._current or (next(iter(self._candidates)) if self.pipeline.data.candidates else None)
        message = (
            f"{len(self._candidates)} candidates to rank on a sample; this plan assumes {label or 'the default'}"
            if not is_kept
            else f"{label}, as in the previous run"
        )
        return self.resolve_pipeline(label), f"features: {message}"

    def _keep_current(self, cause: str, remedy: str) -> FeatureRanking:
        """Select the stored features without scoring any, and retain the previous scores."""
        if self._current is None:
            stored = format_features(self._inventory.previous.feature_spec["features"])
            raise DistmarkovError(
                f"The stored features ({stored}) are not among data.candidates, and cannot be replaced, since {cause}. "
                f"Add them to the candidates, or {remedy}."
            )
        reason = f"It is kept, and the candidates were not ranked again, since {cause}."
        if self.previous is None:
            return build_ranking({}, {}, (self._current, reason), 0, self._key)
        return replace(self.previous, selected=self._current, reason=reason, key=self._key)

    def select_features(self) -> FeatureRanking:
        """Return the previous ranking if nothing has changed, and otherwise select anew."""
        if self.previous and self._is_up_to_date():
            return self.previous
        has_features = isinstance(self._inventory.previous.feature_spec.get("features"), list)
        if has_features and self.pipeline.model.keep_states:
            return self._keep_current("keep_states is set", "set keep_states = false")
        inventory, files = scan_sources(self._inventory, self.store.url, checksums=has_features)
        topology = inventory.options.topology
        if has_features and (
            any(file.is_missing for file in files.values()) or (topology and not find_topology_file(topology))
        ):
            return self._keep_current("files are missing", "restore the files")
        decoding_errors: dict[str, str] = {}
        while True:
            try:
                return self._rank_candidates(inventory, files, decoding_errors)
            except BadFileError as error:
                if not inventory.options.skip_bad or error.args[0] in decoding_errors:
                    raise
                decoding_errors[error.args[0]] = error.args[1]

    def _rank_candidates(
        self, inventory: Inventory, files: dict[str, FileScan], decoding_errors: dict[str, str]
    ) -> FeatureRanking:
        def plan_ensemble(label: str | None, stride: int) -> Ensemble:
            features = self._build_arguments(label).get("features")
            options = replace(inventory.options, features=features, stride=inventory.options.stride * stride)
            with collect_diagnostics():  # the ingest reports them
                return plan_files(replace(inventory, options=options), files, decoding_errors, None).ensemble

        valid_labels, ens, error = [], None, None
        for label in self._candidates:
            try:
                ens = plan_ensemble(label, 1)
                valid_labels.append(label)
            except DistmarkovError as candidate_error:  # a default candidate may not apply to the molecule
                if self.pipeline.data.candidates or isinstance(candidate_error, BadFileError):
                    raise
                error = error or candidate_error
        if ens is None:
            assert error is not None
            raise error
        require_enough_frames(ens)
        lags = default_lags(ens)
        lag = ens.lag_frames(self.pipeline.model.lag)[0] if self.pipeline.model.is_lag_fixed else lags[len(lags) // 2]
        # A stride thins the data and retains its rare transitions, which shorter ranges would lose.
        stride = max(size for size in range(1, max(1, ens.n_frames // _SAMPLE_FRAMES) + 1) if lag % size == 0)
        n_frames = max(_SAMPLE_FRAMES, _MIN_SAMPLE_LAGS * lag // stride)
        samples = {label: subsample_ensemble(plan_ensemble(label, stride), n_frames) for label in valid_labels}
        scores = {label: score_sample(sample, lag // stride) for label, sample in samples.items()}
        selection = select_candidate(scores, self._current if self._current in scores else None)
        _logger.info("features: %s. %s", *selection)
        return build_ranking(scores, samples, selection, lag, self._key)


def create_selector(
    pipeline: Pipeline, directory: Path, stores: StorageDirectory, previous: object
) -> FeatureSelector | None:
    """Create the selector from the `previous` results, if any. Return None unless the features are "auto"."""
    ranking = previous.feature_ranking if isinstance(previous, Study) else None
    is_automatic = pipeline.data.has_automatic_features
    return FeatureSelector(pipeline, directory, stores / "ensemble.zarr", ranking) if is_automatic else None


def attach_ranking(study: Study, ranking: FeatureRanking | None) -> Study:
    """Return `study` with the `ranking` of its features, which its token then covers."""
    if ranking is None:
        return study
    return replace(study, feature_ranking=ranking, token=hash_json(study.token, ranking.key, ranking.selected))
