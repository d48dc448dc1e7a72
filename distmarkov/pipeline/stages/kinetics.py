"""Stages of the study's answer: the kinetics of the global model, or of the product where that is better."""

from dataclasses import replace
from typing import Any

from distmarkov.diagnostics import collect_diagnostics
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.pipeline.schema import AUTO
from distmarkov.pipeline.stage import Stage, StageContext
from distmarkov.pipeline.stages import models
from distmarkov.pipeline.stages.decomposition import (
    IMD_STAGE,
    IMD_VALIDATION_STAGE,
    PARTITION_STAGE,
    SUBSYSTEM_STATES_STAGE,
)
from distmarkov.pipeline.stages.states import STATES_STAGE
from distmarkov.study.kinetics import Kinetics, compute_kinetics, run_ck_test
from distmarkov.study.product_kinetics import compute_product_kinetics, explain_product_preference


def _compute_global_kinetics(context: StageContext) -> Kinetics:
    selection, options = context[models.SELECTION_STAGE], models.get_resampling_options(context)
    kinetics = compute_kinetics(selection, context[models.MSM_STAGE], context[models.MODEL_SETS_STAGE], **options)
    if selection.hmm is None:
        return replace(kinetics, ck_test=context[models.CK_TEST_STAGE])
    counts, sets = context[models.TEST_COUNTS_STAGE], context[models.SETS_STAGE]
    return replace(kinetics, ck_test=run_ck_test(selection.hmm, counts, sets, **options))


GLOBAL_KINETICS_STAGE = Stage("global_kinetics", _compute_global_kinetics, (models.CK_TEST_STAGE,), models.has_kinetics)


def _get_subsystem_states(context: StageContext) -> Ensemble:
    imd = context[IMD_STAGE]
    assert imd is not None
    return imd.assign_states(context.get_frames(SUBSYSTEM_STATES_STAGE))


def _select_kinetics(context: StageContext) -> Kinetics | None:
    kinetics, scored = context.get(GLOBAL_KINETICS_STAGE), context.get(PARTITION_STAGE)
    if (imd := context.get(IMD_STAGE)) is None:
        return kinetics
    diagnostics = [*context[IMD_VALIDATION_STAGE].diagnostics, *(scored.partition.diagnostics if scored else ())]
    is_coupled = any(diagnostic.code == "coupled_subsystems" for diagnostic in diagnostics)
    if (reason := explain_product_preference(kinetics, imd, is_coupled)) is None:
        return kinetics
    states, n_sets = _get_subsystem_states(context), context.settings.model.n_metastable
    with collect_diagnostics():  # the subsystems' problems are diagnostics of the product model
        return compute_product_kinetics(
            states, imd, reason, None if n_sets == AUTO else int(n_sets), **models.get_selection_options(context)
        )


KINETICS_STAGE = Stage(
    "kinetics",
    _select_kinetics,
    (
        GLOBAL_KINETICS_STAGE,
        PARTITION_STAGE,
        IMD_STAGE,
        IMD_VALIDATION_STAGE,
        "model.n_metastable",
        *models.SELECTION_SETTINGS,
    ),
)


def get_answer_states(context: StageContext, kinetics: Kinetics) -> Ensemble:
    """Return the states whose labels ``kinetics.set_states`` holds."""
    if kinetics.subsystem is None:
        return context.get_frames(STATES_STAGE)
    return _get_subsystem_states(context).select_columns([kinetics.subsystem])


STAGES: list[Stage[Any]] = [GLOBAL_KINETICS_STAGE, KINETICS_STAGE]
