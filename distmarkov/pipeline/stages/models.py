"""Stages of the global models: counts, the MSM, metastable sets, the latent model, and their validation."""

from typing import Any, TypedDict

import numpy as np

from distmarkov import markov
from distmarkov.engine.passes import gather_rows, sample_rows
from distmarkov.latent import LatentModel, fit_latent
from distmarkov.markov import MSM, Bootstrap, ChapmanKolmogorov, Counts, Flux, ImpliedTimescales, MetastableSets
from distmarkov.markov.analysis.metastable import reorder_sets
from distmarkov.markov.counting.counts import count_at_lags
from distmarkov.markov.counting.milestoning import apply_milestoning
from distmarkov.pipeline.schema import AUTO
from distmarkov.pipeline.stage import Condition, Stage, StageContext, create_choice_stage, require_stages
from distmarkov.pipeline.stages.states import (
    CLUSTERS_STAGE,
    JOINT_STATES_STAGE,
    LAG_STAGE,
    N_CLUSTERS_STAGE,
    STATES_STAGE,
    get_lag,
    has_features,
)
from distmarkov.study.kinetics import MAX_TIMESCALES, count_test_lags, run_ck_test
from distmarkov.study.metastable import (
    assign_sets_to_labels,
    compute_slowest_flux,
    find_metastable_sets,
    map_to_observed_states,
    match_set_order,
)
from distmarkov.study.model_selection import ModelSelection, select_model
from distmarkov.study.parameter_selection import Choice, choose_n_sets
from distmarkov.study.study import Study

RESAMPLING_SETTINGS = ("model.n_samples", "model.seed")
SELECTION_SETTINGS = ("model.is_lag_fixed", "model.reversible", *RESAMPLING_SETTINGS)
_MATCHED_WINDOWS, _WINDOW_FRAMES = 500, 10  # the sample that matches sets, which reads at most 500 ranges


class ResamplingOptions(TypedDict):
    """The keywords of every function that resamples."""

    n_samples: int
    seed: int


class SelectionOptions(ResamplingOptions):
    """The keywords of every function that selects a model."""

    reversible: bool | None
    is_lag_fixed: bool


def get_resampling_options(context: StageContext) -> ResamplingOptions:
    """Return the values of `RESAMPLING_SETTINGS` as keywords."""
    return {"n_samples": context.settings.model.n_samples, "seed": context.settings.model.seed}


def get_state_count(context: StageContext) -> int:
    """Return the number of clusters, or 0 if it is unknown."""
    return choice.value if (choice := context.get(N_CLUSTERS_STAGE)) else 0


def _has_global_states(context: StageContext) -> bool:
    return context.has(STATES_STAGE) or context.ens.n_columns == 1


def _count_transitions(context: StageContext) -> list[Counts]:
    states, lag = context.get_frames(STATES_STAGE), get_lag(context)
    lags = sorted({*markov.default_lags(states), lag})
    return count_at_lags(states, lags, lag, get_state_count(context), context.settings.model.unassigned)


def get_selection_options(context: StageContext) -> SelectionOptions:
    """Return the values of `SELECTION_SETTINGS` as keywords."""
    model = context.settings.model
    reversible = None if model.reversible == AUTO else bool(model.reversible)
    return {"reversible": reversible, "is_lag_fixed": model.is_lag_fixed, **get_resampling_options(context)}


def _select_model(context: StageContext) -> ModelSelection:
    states, settings = context.get_frames(STATES_STAGE), context.settings.model
    if settings.unassigned == "milestone" and not has_features(context):
        states = apply_milestoning(states)
    counts = [counts for counts in context[COUNTS_STAGE] if counts.lag >= get_lag(context)]
    min_hidden = 2 if settings.n_metastable == AUTO else int(settings.n_metastable)
    return select_model(states, counts, min_hidden=min_hidden, **get_selection_options(context))


def _get_model_counts(context: StageContext) -> Counts:
    return next(counts for counts in context[COUNTS_STAGE] if counts.lag == context[SELECTION_STAGE].lag)


def _fit_msm(context: StageContext) -> MSM:
    return markov.fit_msm(_get_model_counts(context), context[SELECTION_STAGE].reversible)


COUNTS_STAGE = Stage(
    "counts", _count_transitions, (LAG_STAGE, STATES_STAGE, "model.unassigned"), _has_global_states, STATES_STAGE
)
SELECTION_STAGE = Stage(
    "model_selection",
    _select_model,
    (COUNTS_STAGE, "model.n_metastable", *SELECTION_SETTINGS),
    require_stages(COUNTS_STAGE),
    STATES_STAGE,
)
MSM_STAGE = Stage("msm", _fit_msm, (SELECTION_STAGE,), require_stages(COUNTS_STAGE))


def has_kinetics(context: StageContext) -> bool:
    """Return whether the MSM has more than one state or, in a dry run, may have."""
    return len(msm.states) > 1 if (msm := context.get(MSM_STAGE)) else context.has(MSM_STAGE)


def _get_timescale_count(context: StageContext) -> int:
    return max(1, min(MAX_TIMESCALES, len(context[MSM_STAGE].states) - 1))


def _compute_implied_timescales(context: StageContext) -> ImpliedTimescales:
    k, reversible = _get_timescale_count(context), context[MSM_STAGE].reversible
    return markov.implied_timescales(
        context[COUNTS_STAGE], k=k, reversible=reversible, **get_resampling_options(context)
    )


IMPLIED_TIMESCALES_STAGE = Stage(
    "implied_timescales", _compute_implied_timescales, (MSM_STAGE, *RESAMPLING_SETTINGS), has_kinetics
)


def _get_selected_model(context: StageContext) -> MSM:
    return context[SELECTION_STAGE].hmm or context[MSM_STAGE]


def _choose_n_sets(context: StageContext) -> Choice[int]:
    return choose_n_sets(_get_selected_model(context), context[SELECTION_STAGE].n_processes)


def _has_same_states(context: StageContext, previous: Study) -> bool:
    if clusters := context.get(CLUSTERS_STAGE):
        return previous.kmeans is not None and np.array_equal(previous.kmeans.centers, clusters.kmeans.centers)
    return (
        context.get_result(JOINT_STATES_STAGE).status in ("kept", "reused")
        and previous.state_space.joint_states is None
    )


def _find_model_sets(context: StageContext) -> MetastableSets:
    """Find the sets over the selected model's states, and number them as the previous study numbered their frames."""
    sets, previous = (
        find_metastable_sets(_get_selected_model(context), context[N_SETS_STAGE].value),
        context.previous_study,
    )
    if previous is None or previous.sets is None or sets.empty_sets:
        return sets
    starts = sample_rows(context.ens.n_frames, _MATCHED_WINDOWS, context.settings.model.seed)
    rows = np.unique(np.minimum(starts[:, None] + np.arange(_WINDOW_FRAMES), context.ens.n_frames - 1))
    states = context.get_frames(STATES_STAGE)
    previous_states = states if _has_same_states(context, previous) else previous.state_space.assign_states(context.ens)
    if previous_states is None:
        return sets
    observed_sets = map_to_observed_states(sets, context[SELECTION_STAGE].hmm, context[MSM_STAGE])
    previous_indices, indices = (
        assign_sets_to_labels(item, gather_rows(labels, rows)[:, 0])
        for item, labels in ((previous.sets, previous_states), (observed_sets, states))
    )
    return reorder_sets(sets, match_set_order(previous_indices, indices, sets.n_sets))


def _find_observed_sets(context: StageContext) -> MetastableSets:
    return map_to_observed_states(context[MODEL_SETS_STAGE], context[SELECTION_STAGE].hmm, context[MSM_STAGE])


def _compute_flux(context: StageContext) -> Flux | None:
    return compute_slowest_flux(context[MSM_STAGE], context[SETS_STAGE])


def _count_test_lags(context: StageContext) -> list[Counts]:
    states = context.get_frames(STATES_STAGE)
    return count_test_lags(states, _get_selected_model(context), context.settings.model.unassigned)


N_SETS_STAGE = create_choice_stage(
    "n_metastable", _choose_n_sets, (MSM_STAGE,), is_applicable=has_kinetics, freezable=False
)
MODEL_SETS_STAGE = Stage("model_sets", _find_model_sets, (MSM_STAGE, N_SETS_STAGE), has_kinetics)
SETS_STAGE = Stage("sets", _find_observed_sets, (MODEL_SETS_STAGE,), has_kinetics)
FLUX_STAGE = Stage("flux", _compute_flux, (SETS_STAGE,), has_kinetics)
TEST_COUNTS_STAGE = Stage("test_counts", _count_test_lags, (MSM_STAGE,), has_kinetics, STATES_STAGE)


def _is_latent_enabled(context: StageContext) -> bool:
    return context.has(COUNTS_STAGE) and context.settings.latent.enabled


def _fit_latent(context: StageContext) -> LatentModel:
    options, counts = context.settings.latent, _get_model_counts(context)
    n_latent = None if options.n_latent == AUTO else int(options.n_latent)
    return fit_latent(counts, n_latent, options.method, context.settings.model.seed)


def _has_latent_kinetics(context: StageContext) -> bool:
    latent = context.get(LATENT_STAGE)
    return context.has(SETS_STAGE) and (bool(latent.invariant_measure.any()) if latent else context.has(LATENT_STAGE))


LATENT_STAGE = Stage(
    "latent", _fit_latent, (SELECTION_STAGE, "latent.method", "latent.n_latent", "model.seed"), _is_latent_enabled
)


def _create_validation_stages[M: MSM | LatentModel](
    model_stage: Stage[M], prefix: str, is_applicable: Condition
) -> tuple[Stage[Bootstrap], Stage[ChapmanKolmogorov | None]]:
    """Create the bootstrap and the Chapman-Kolmogorov test of a model, on the study's metastable sets."""

    def run_bootstrap(context: StageContext) -> Bootstrap:
        k, sets = _get_timescale_count(context), context[SETS_STAGE]
        return context[model_stage].bootstrap(k=k, sets=sets, **get_resampling_options(context))

    def test_model(context: StageContext) -> ChapmanKolmogorov | None:
        counts, sets = context[TEST_COUNTS_STAGE], context[SETS_STAGE]
        return run_ck_test(context[model_stage], counts, sets, **get_resampling_options(context))

    return (
        Stage(f"{prefix}bootstrap", run_bootstrap, (model_stage, SETS_STAGE), is_applicable),
        Stage(f"{prefix}ck_test", test_model, (model_stage, SETS_STAGE, TEST_COUNTS_STAGE), is_applicable),
    )


BOOTSTRAP_STAGE, CK_TEST_STAGE = _create_validation_stages(MSM_STAGE, "", has_kinetics)
LATENT_BOOTSTRAP_STAGE, LATENT_CK_TEST_STAGE = _create_validation_stages(LATENT_STAGE, "latent_", _has_latent_kinetics)

STAGES: list[Stage[Any]] = [
    *(COUNTS_STAGE, SELECTION_STAGE, MSM_STAGE, IMPLIED_TIMESCALES_STAGE),
    *(N_SETS_STAGE, MODEL_SETS_STAGE, SETS_STAGE, TEST_COUNTS_STAGE, BOOTSTRAP_STAGE, CK_TEST_STAGE, FLUX_STAGE),
    *(LATENT_STAGE, LATENT_BOOTSTRAP_STAGE, LATENT_CK_TEST_STAGE),
]
