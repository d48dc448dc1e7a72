"""Stages that go back from the models to the frames: drift, the figures' data, structures and restarts."""

from typing import Any

import numpy as np

from distmarkov import structures
from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic
from distmarkov.pipeline.cache import hash_source_files
from distmarkov.pipeline.stage import Stage, StageContext, require_stages
from distmarkov.pipeline.stages.decomposition import IMD_STAGE, PARTITION_STAGE, SUBSYSTEM_STATES_STAGE
from distmarkov.pipeline.stages.kinetics import KINETICS_STAGE, get_answer_states
from distmarkov.pipeline.stages.models import (
    BOOTSTRAP_STAGE,
    COUNTS_STAGE,
    FLUX_STAGE,
    MSM_STAGE,
    has_kinetics,
)
from distmarkov.pipeline.stages.states import (
    CLUSTERS_STAGE,
    COVARIANCES_STAGE,
    JOINT_STATES_STAGE,
    PROJECTED_STAGE,
    PROJECTION_STAGE,
    STATES_STAGE,
    get_lag,
)
from distmarkov.sources.retrieve import load_reference_structure
from distmarkov.structures.secondary_structure import UnreadableFramesError
from distmarkov.study import drift, frame_data
from distmarkov.study.parts import Landscape, Restart, Traces

_FITTED_STAGES: tuple[Stage[Any], ...] = (PROJECTION_STAGE, CLUSTERS_STAGE, JOINT_STATES_STAGE, PARTITION_STAGE)
_MIN_DSSP_RESIDUES = 10


def _has_frozen_stage(context: StageContext) -> bool:
    return any(context.get_result(stage).status == "kept" for stage in _FITTED_STAGES)


def _detect_model_drift(context: StageContext) -> list[Diagnostic]:
    if clusters := context.get(CLUSTERS_STAGE):
        return [
            *drift.detect_distant_frames(context[PROJECTED_STAGE], clusters.kmeans, clusters.coverage),
            *drift.detect_missed_processes(context[PROJECTION_STAGE], context[COVARIANCES_STAGE].covariances),
        ]
    diagnostics: list[Diagnostic] = []
    if context.has(STATES_STAGE):
        diagnostics += drift.detect_new_combinations(context.ens, context[STATES_STAGE], context.settings.model.seed)
    if scored := context.get(PARTITION_STAGE):
        diagnostics += drift.detect_slowed_sites(context.ens, scored.partition.fast_sites, get_lag(context))
    return diagnostics


DRIFT_STAGE = Stage("misfits", _detect_model_drift, (STATES_STAGE, *_FITTED_STAGES), _has_frozen_stage, PROJECTED_STAGE)


def _compute_landscape(context: StageContext) -> Landscape:
    seed = context.settings.model.seed
    return frame_data.compute_landscape(context[PROJECTED_STAGE], context[STATES_STAGE], context[MSM_STAGE], seed)


def _sample_traces(context: StageContext) -> Traces:
    return frame_data.sample_traces(context.get_frames(STATES_STAGE))


LANDSCAPE_STAGE = Stage(
    "landscape", _compute_landscape, (MSM_STAGE, "model.seed"), require_stages(PROJECTED_STAGE), PROJECTED_STAGE
)
TRACES_STAGE = Stage("traces", _sample_traces, (COUNTS_STAGE,), has_kinetics, STATES_STAGE)


def _hash_source_files(context: StageContext) -> str:
    return hash_source_files(context.ens)


def _select_set_frames(context: StageContext) -> dict[str, Array]:
    kinetics = context[KINETICS_STAGE]
    assert kinetics is not None
    groups = {name: labels for name, labels in zip(kinetics.sets, kinetics.core_states, strict=True) if labels}
    states, n_samples = get_answer_states(context, kinetics), max(1, context.settings.output.n_structures)
    sampled = structures.sample_frames(states, groups, n_samples, context.settings.model.seed)
    central = structures.central_frames(context[PROJECTED_STAGE], states, groups)
    return {name: np.vstack([central[name], sampled[name]]) for name in groups}


SOURCE_FILES_STAGE = Stage("source_files", _hash_source_files, get_override=_hash_source_files)
SET_FRAMES_STAGE = Stage(
    "set_frames",
    _select_set_frames,
    (KINETICS_STAGE, PROJECTED_STAGE, SOURCE_FILES_STAGE, "output.n_structures", "model.seed"),
    require_stages(KINETICS_STAGE, PROJECTED_STAGE),
    PROJECTED_STAGE,
)


def _compute_secondary_structure(context: StageContext) -> structures.CommittorProfile | None:
    reference, flux = load_reference_structure(context.ens), context[FLUX_STAGE]
    if flux is None or reference is None or len(reference.topology.select("protein and name N")) < _MIN_DSSP_RESIDUES:
        return None
    states, msm, seed = context[STATES_STAGE], context[MSM_STAGE], context.settings.model.seed
    try:
        return structures.dssp_along_committor(
            context.ens, states, msm, flux.forward_committor, n_samples=30, seed=seed
        )
    except UnreadableFramesError:  # the ingest warns of the missing files
        return None


SECONDARY_STRUCTURE_STAGE = Stage(
    "secondary_structure",
    _compute_secondary_structure,
    (FLUX_STAGE, SOURCE_FILES_STAGE, "model.seed"),
    require_stages(FLUX_STAGE, PROJECTED_STAGE),
    STATES_STAGE,
)


def _select_restarts(context: StageContext) -> list[Restart]:
    restarts: list[Restart] = []
    seed = context.settings.model.seed
    if imd := context.get(IMD_STAGE):
        states = imd.assign_states(context.get_frames(SUBSYSTEM_STATES_STAGE))
        restarts += frame_data.select_subsystem_restarts(context.ens, states, imd, seed)
    if bootstrap := context.get(BOOTSTRAP_STAGE):
        states = context.get_frames(STATES_STAGE)
        restarts += frame_data.select_state_restarts(context.ens, states, bootstrap.evidence, seed)
    return restarts


RESTARTS_STAGE = Stage(
    "restarts",
    _select_restarts,
    (BOOTSTRAP_STAGE, IMD_STAGE, SOURCE_FILES_STAGE, "model.seed"),
    frame_source=STATES_STAGE,
)

STAGES: list[Stage[Any]] = [
    *(DRIFT_STAGE, LANDSCAPE_STAGE, TRACES_STAGE),
    *(SOURCE_FILES_STAGE, SET_FRAMES_STAGE, SECONDARY_STRUCTURE_STAGE, RESTARTS_STAGE),
]
