"""Building the `Study` from the values of the stages and from the previous study."""

import platform
from importlib.metadata import version
from typing import Any

import numpy as np

from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.provenance import JsonObject
from distmarkov.pipeline.schema import AUTO
from distmarkov.pipeline.stage import StageContext
from distmarkov.pipeline.stages import STAGES, decomposition, frames, models, states
from distmarkov.pipeline.stages.kinetics import KINETICS_STAGE
from distmarkov.storage.hashing import hash_json
from distmarkov.study import parts
from distmarkov.study.parameter_selection import Choice, format_lag_setting
from distmarkov.study.study import Study

_LIBRARIES = ("distmarkov", "numpy", "scipy", "numba", "dask", "zarr", "mdtraj", "matplotlib")
_MODEL_DEFINING_KEYS = ("projection", "n_components", "n_clusters", "reversible", "unassigned")
_FILE_SELECTION_KEYS = {"sources", "topology", "skip_bad", "drop_missing", "dt", "candidates"}


def _has_same_features(previous: Study, settings: JsonObject) -> bool:
    """Return whether `settings` convert frames to rows as `previous` did, whichever files they come from."""
    old, new = previous.settings["data"], settings["data"]
    return all(old.get(key) == new.get(key) for key in {*old, *new} - _FILE_SELECTION_KEYS)


def _extend_history(context: StageContext, previous: Study | None, settings: JsonObject) -> list[parts.Snapshot]:
    if (kinetics := context[KINETICS_STAGE]) is None:
        return []
    timescales = kinetics.timescales
    current = parts.Snapshot(context.ens.n_frames, timescales.estimate, timescales.lower, timescales.upper)
    if previous is None or previous.dt != context.ens.dt or not _has_same_features(previous, settings):
        return [current]
    # An automatic choice may follow the data. Any other change would look like an effect of the added frames.
    fixed_keys = [key for key in _MODEL_DEFINING_KEYS if getattr(context.settings.model, key) != AUTO]
    if any(previous.settings["model"].get(key, settings["model"][key]) != settings["model"][key] for key in fixed_keys):
        return [current]
    if context.settings.model.is_lag_fixed and previous.lag != states.get_lag(context):
        return [current]
    return [*(snapshot for snapshot in previous.history if snapshot.n_frames < current.n_frames), current]


def _collect_automatic_choices(context: StageContext) -> dict[str, Choice[Any]]:
    """Return the value and the reason for each key of ``[model]`` that is "auto" and applies to the study."""
    choices = {stage.name: value for stage in STAGES if isinstance(value := context.get(stage), Choice)}
    kinetics = context[KINETICS_STAGE]
    if selection := context.get(models.SELECTION_STAGE) or (kinetics and kinetics.selection):
        if context.has(models.SELECTION_STAGE) and selection.lag != selection.initial_lag:
            reason = f"{choices['lag'].reason} The global model has less bias at this longer lag."
            choices["lag"] = Choice(format_lag_setting(selection.lag, context.ens), reason)
        outcome = "do not refute" if selection.reversible else "refute"
        choices["reversible"] = Choice(selection.reversible, f"Held-out counts {outcome} detailed balance.")
    return {name: choice for name, choice in choices.items() if getattr(context.settings.model, name) == AUTO}


def _collect_stage_diagnostics(context: StageContext, previous: Study | None) -> list[Diagnostic]:
    diagnostics = [diagnostic for stage in STAGES for diagnostic in context.get_result(stage).diagnostics]
    old_kmeans = previous.kmeans if previous and context.settings.model.keep_states else None
    clusters = context.get(states.CLUSTERS_STAGE)
    if old_kmeans and clusters and not np.array_equal(old_kmeans.centers, clusters.kmeans.centers):
        message = "The states were fitted afresh, as the features or a setting changed: their labels are new."
        diagnostics.append(Diagnostic.note("states_refitted", message))
    return list(dict.fromkeys(diagnostics))


def build_study(context: StageContext, data_hash: str, ingest_diagnostics: list[Diagnostic]) -> Study:
    """Build the study from a context in which every stage has run."""
    ens, provenance, get = context.ens, context.ens.provenance, context.get
    choices, previous = _collect_automatic_choices(context), context.previous_study
    settings = context.settings.model_dump(mode="json", exclude_none=True, exclude={"cluster"})
    settings["model"] |= {name: choice.value for name, choice in choices.items()}
    if context.settings.data.features is None and provenance.atoms:  # the default depends on the molecule
        settings["data"]["features"] = [feature["name"] for feature in provenance.feature_spec["features"]]

    tokens = [context.get_result(stage).token for stage in STAGES]
    clusters, scored = get(states.CLUSTERS_STAGE), get(decomposition.PARTITION_STAGE)
    return Study(
        token=hash_json(data_hash, settings, ens.recipe, list(ens.names), tokens),
        settings=settings,
        versions={"Python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
        reasons={name: choice.reason for name, choice in choices.items()},
        lengths=ens.lengths,
        dt=ens.dt,
        lag=msm.lag if (msm := get(models.MSM_STAGE)) else states.get_lag(context),
        kinetics=context[KINETICS_STAGE],
        data=parts.DataPart(
            kind=ens.kind,
            n_columns=ens.n_columns,
            n_sites=len(ens.site_columns),
            n_files=len(ens.origins.paths) if ens.origins else 0,
            notes=list(provenance.notes),
            skipped=[list(item) for item in provenance.skipped],
            diagnostics=list(dict.fromkeys([*provenance.diagnostics, *ingest_diagnostics])),
        ),
        state_space=parts.StateSpacePart(
            reduction=get(states.REDUCTION_STAGE),
            projection=get(states.PROJECTION_STAGE),
            kmeans=clusters.kmeans if clusters else None,
            drift=get(frames.DRIFT_STAGE) or [],
            joint_states=get(states.JOINT_STATES_STAGE),
        ),
        global_model=parts.GlobalModelPart(
            msm=get(models.MSM_STAGE),
            implied_timescales=get(models.IMPLIED_TIMESCALES_STAGE),
            sets=get(models.SETS_STAGE),
            bootstrap=get(models.BOOTSTRAP_STAGE),
            ck_test=get(models.CK_TEST_STAGE),
            flux=get(models.FLUX_STAGE),
        ),
        latent_model=parts.LatentModelPart(
            get(models.LATENT_STAGE), get(models.LATENT_BOOTSTRAP_STAGE), get(models.LATENT_CK_TEST_STAGE)
        ),
        decomposition=parts.DecompositionPart(
            dependency=scored.dependency if scored else None,
            partition=scored.partition if scored else None,
            imd=get(decomposition.IMD_STAGE),
            validation=get(decomposition.IMD_VALIDATION_STAGE),
        ),
        frames=parts.FramesPart(
            landscape=get(frames.LANDSCAPE_STAGE),
            traces=get(frames.TRACES_STAGE),
            secondary_structure=get(frames.SECONDARY_STRUCTURE_STAGE),
            set_frames=get(frames.SET_FRAMES_STAGE),
            restarts=context[frames.RESTARTS_STAGE],
        ),
        stage_diagnostics=_collect_stage_diagnostics(context, previous),
        history=_extend_history(context, previous, settings),
    )
