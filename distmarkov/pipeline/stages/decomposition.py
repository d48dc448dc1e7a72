"""Stages of the independent Markov decomposition: the partition, the subsystems' states and their product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distmarkov import imd
from distmarkov.diagnostics import warn
from distmarkov.ensemble.ensemble import Ensemble, Site
from distmarkov.errors import TooLargeError
from distmarkov.features import separable_sites
from distmarkov.pipeline.stage import Codec, Stage, StageContext, require_stages
from distmarkov.pipeline.stages.models import RESAMPLING_SETTINGS, get_resampling_options
from distmarkov.pipeline.stages.states import LAG_STAGE, METHOD_STAGE, get_lag, has_features


@dataclass(frozen=True)
class ScoredPartition:
    """Hold a partition and the scores behind it. They are one stage, since both must see the same frames."""

    dependency: imd.Dependency
    partition: imd.Partition


def _should_search_subsystems(context: StageContext) -> bool:
    options = context.settings.imd
    return options.enabled and options.subsystems is None and len(context.ens.site_columns) > 1


def _find_partition(context: StageContext) -> ScoredPartition:
    options, sites = context.settings.imd, separable_sites(context.ens.sites)
    ens = context.ens if len(sites) == len(context.ens.site_columns) else context.ens.select_sites(sites)
    checkpoint = context.get_cache_directory("tiles")
    dependency = imd.score_dependency(ens, get_lag(context), options.score, checkpoint=checkpoint)
    partition = dependency.partition(options.n_subsystems, options.threshold, seed=context.settings.model.seed)
    return ScoredPartition(dependency, partition)


PARTITION_STAGE = Stage(
    "partition",
    _find_partition,
    (LAG_STAGE, "imd.score", "imd.n_subsystems", "imd.threshold", "model.seed"),
    _should_search_subsystems,
    "ensemble",
    freezable=True,
    codec=Codec(ScoredPartition, ("dependency", "partition")),
)


def _get_subsystems(context: StageContext) -> Sequence[Sequence[Site]]:
    return context.settings.imd.subsystems or context[PARTITION_STAGE].partition.subsystems


def _has_subsystems(context: StageContext) -> bool:
    if context.settings.imd.subsystems is not None:
        return context.settings.imd.enabled
    return bool(_get_subsystems(context)) if context.get(PARTITION_STAGE) else context.has(PARTITION_STAGE)


def _needs_discretization(context: StageContext) -> bool:
    return has_features(context) and _has_subsystems(context)


def _fit_discretization(context: StageContext) -> imd.Discretization:
    method, seed = context[METHOD_STAGE].value, context.settings.model.seed
    return imd.fit_discretization(context.ens, _get_subsystems(context), get_lag(context), method=method, seed=seed)


def _assign_subsystem_states(context: StageContext) -> Ensemble:
    return context[DISCRETIZATION_STAGE].assign_lazily(context.ens)


DISCRETIZATION_STAGE = Stage(
    "discretization",
    _fit_discretization,
    (LAG_STAGE, METHOD_STAGE, PARTITION_STAGE, "imd.subsystems", "model.seed"),
    _needs_discretization,
    "ensemble",
    freezable=True,
)
SUBSYSTEM_STATES_STAGE = Stage(
    "subsystem_states",
    _assign_subsystem_states,
    (DISCRETIZATION_STAGE,),
    require_stages(DISCRETIZATION_STAGE),
    "ensemble",
    store="subsystem_states.zarr",
)


def _fit_imd(context: StageContext) -> imd.IMD | None:
    lag, reversible, options = (
        get_lag(context),
        context.settings.model.allows_reversible,
        get_resampling_options(context),
    )
    if has_features(context):
        states = context[SUBSYSTEM_STATES_STAGE]
        return imd.fit_imd_states(context[DISCRETIZATION_STAGE], states, lag, reversible=reversible, **options)
    try:
        return imd.fit_imd(
            context.ens,
            _get_subsystems(context),
            lag,
            reversible=reversible,
            unassigned=context.settings.model.unassigned,
            **options,
        )
    except TooLargeError as error:
        if context.settings.imd.subsystems is not None:
            raise
        warn("size_limit", f"The subsystems that were found have no model. {error}")
        return None


def _validate_imd(context: StageContext) -> imd.IMDValidation:
    pairs = scored.partition.significant_pairs if (scored := context.get(PARTITION_STAGE)) else ()
    states = context.get_frames(SUBSYSTEM_STATES_STAGE)
    model = context[IMD_STAGE]
    assert model is not None
    return imd.validate_imd(model, states, pairs=pairs, **get_resampling_options(context))


IMD_STAGE = Stage(
    "imd",
    _fit_imd,
    (
        LAG_STAGE,
        PARTITION_STAGE,
        "imd.subsystems",
        SUBSYSTEM_STATES_STAGE,
        "model.allows_reversible",
        "model.unassigned",
        *RESAMPLING_SETTINGS,
    ),
    _has_subsystems,
    SUBSYSTEM_STATES_STAGE,
)
IMD_VALIDATION_STAGE = Stage(
    "imd_validation", _validate_imd, (IMD_STAGE,), require_stages(IMD_STAGE), SUBSYSTEM_STATES_STAGE
)

STAGES: list[Stage[Any]] = [
    *(PARTITION_STAGE, DISCRETIZATION_STAGE, SUBSYSTEM_STATES_STAGE),
    *(IMD_STAGE, IMD_VALIDATION_STAGE),
]
