"""Stages from features to states: the lag, the projection and the clustering."""

from dataclasses import dataclass
from typing import Any

from distmarkov.clustering import KMeans, fit_kmeans
from distmarkov.diagnostics import warn
from distmarkov.ensemble.coverage import Coverage, compute_coverage, select_added_pairs
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.time import Lag
from distmarkov.imd import JointStates, SiteReduction, reduce_sites
from distmarkov.pipeline.stage import Codec, Stage, StageContext, create_choice_stage, require_stages
from distmarkov.projection import Covariances, covariances
from distmarkov.projection.linear import Projection
from distmarkov.study import parameter_selection
from distmarkov.study.parameter_selection import Choice


@dataclass(frozen=True)
class AccumulatedCovariances:
    """Hold covariances and the frames that they cover."""

    covariances: Covariances
    coverage: Coverage | None


@dataclass(frozen=True)
class FittedClusters:
    """Hold a clustering and the frames that it was fitted to."""

    kmeans: KMeans
    coverage: Coverage


def has_features(context: StageContext) -> bool:
    """Return whether the ensemble holds features, rather than states."""
    return context.ens.kind == "features"


def get_lag(context: StageContext) -> int:
    """Return the lag of the projection and the subsystems, in frames. The global model's may be longer."""
    return _convert_lag(context, context[LAG_STAGE])


def _convert_lag(context: StageContext, choice: Choice[Lag]) -> int:
    return context.ens.lag_frames(choice.value)[0]


def _choose_lag(context: StageContext) -> Choice[Lag]:
    return parameter_selection.choose_lag(
        context.ens, context.settings.model.allows_reversible, context.settings.model.seed
    )


LAG_STAGE = create_choice_stage(
    "lag", _choose_lag, ("model.allows_reversible", "model.seed"), frame_source="ensemble", get_fingerprint=_convert_lag
)


def _is_too_wide(context: StageContext) -> bool:
    return has_features(context) and context.ens.n_columns > parameter_selection.MAX_PROJECTED_COLUMNS


def _fit_reduction(context: StageContext) -> SiteReduction:
    return reduce_sites(context.ens, get_lag(context), checkpoint=context.get_cache_directory("sites"))


def _apply_reduction(context: StageContext) -> Ensemble:
    return parameter_selection.select_slowest_columns(context.ens, context[REDUCTION_STAGE])


REDUCTION_STAGE = Stage("reduction", _fit_reduction, (LAG_STAGE,), _is_too_wide, "ensemble", freezable=True)
REDUCED_STAGE = Stage(
    "reduced", _apply_reduction, (REDUCTION_STAGE,), require_stages(REDUCTION_STAGE), "ensemble", store="cache/reduced"
)


def _update_covariances(context: StageContext) -> AccumulatedCovariances:
    """Compute the covariances, reading only the pairs of frames that the previous value lacks."""
    ens, lag, previous = context.get_frames(REDUCED_STAGE), get_lag(context), context.get_previous(COVARIANCES_STAGE)
    if previous and previous.coverage and (added := select_added_pairs(ens, previous.coverage, lag)) is not None:
        total = previous.covariances.merge(covariances(added, lag)) if len(added) else previous.covariances
    else:
        total = covariances(ens, lag)
    return AccumulatedCovariances(total, compute_coverage(ens))


COVARIANCES_STAGE: Stage[AccumulatedCovariances] = Stage(
    "covariances",
    _update_covariances,
    (LAG_STAGE, REDUCED_STAGE),
    has_features,
    REDUCED_STAGE,
    codec=Codec(AccumulatedCovariances, ("covariances", "coverage")),
)


def _choose_method(context: StageContext) -> Choice[str]:
    return parameter_selection.choose_projection(context[COVARIANCES_STAGE].covariances, context.ens)


def _choose_n_components(context: StageContext) -> Choice[int]:
    cov, ens = context[COVARIANCES_STAGE].covariances, context.get_frames(REDUCED_STAGE)
    return parameter_selection.choose_n_components(cov, ens, context[METHOD_STAGE].value)


def _fit_projection(context: StageContext) -> Projection:
    method, n_components = context[METHOD_STAGE].value, context[N_COMPONENTS_STAGE].value
    cov, ens = context[COVARIANCES_STAGE].covariances, context.get_frames(REDUCED_STAGE)
    return parameter_selection.fit_projection(cov, ens, method, n_components)


def _apply_projection(context: StageContext) -> Ensemble:
    return context[PROJECTION_STAGE].transform(context.get_frames(REDUCED_STAGE))


METHOD_STAGE = create_choice_stage("projection", _choose_method, (COVARIANCES_STAGE,), is_applicable=has_features)
N_COMPONENTS_STAGE = create_choice_stage(
    "n_components", _choose_n_components, (COVARIANCES_STAGE, METHOD_STAGE), is_applicable=has_features
)
PROJECTION_STAGE = Stage(
    "components", _fit_projection, (COVARIANCES_STAGE, METHOD_STAGE, N_COMPONENTS_STAGE), has_features, freezable=True
)
PROJECTED_STAGE = Stage(
    "projected", _apply_projection, (PROJECTION_STAGE,), has_features, REDUCED_STAGE, store="projected.zarr"
)


def _choose_n_clusters(context: StageContext) -> Choice[int]:
    seed = context.settings.model.seed
    return parameter_selection.choose_n_clusters(context[PROJECTED_STAGE], get_lag(context), seed)


def _fit_clusters(context: StageContext) -> FittedClusters:
    projected = context[PROJECTED_STAGE]
    kmeans = fit_kmeans(projected, context[N_CLUSTERS_STAGE].value, context.settings.model.seed)
    return FittedClusters(kmeans, compute_coverage(projected) or {})


N_CLUSTERS_STAGE = create_choice_stage(
    "n_clusters",
    _choose_n_clusters,
    (PROJECTED_STAGE, "model.seed"),
    is_applicable=has_features,
    frame_source=PROJECTED_STAGE,
)
CLUSTERS_STAGE = Stage(
    "clusters",
    _fit_clusters,
    (PROJECTED_STAGE, N_CLUSTERS_STAGE, "model.seed"),
    has_features,
    PROJECTED_STAGE,
    freezable=True,
    codec=Codec(FittedClusters, ("kmeans", "coverage")),
)


def _has_site_states(context: StageContext) -> bool:
    return not has_features(context) and context.ens.n_columns > 1


def _fit_joint_states(context: StageContext) -> JointStates | None:
    joint_states = parameter_selection.fit_joint_states(context.ens, context.settings.model.seed)
    if joint_states is None:
        message = (
            "The sites' states have too many combinations for one global model, so only the subsystems are modelled."
        )
        warn("no_global_model", message, n_columns=context.ens.n_columns)
    return joint_states


def _can_assign_states(context: StageContext) -> bool:
    return context.has(CLUSTERS_STAGE) or context.has(JOINT_STATES_STAGE)


def _assign_states(context: StageContext) -> Ensemble:
    if joint_states := context.get(JOINT_STATES_STAGE):
        return joint_states.assign_lazily(context.ens)
    return context[CLUSTERS_STAGE].kmeans.assign(context[PROJECTED_STAGE])


JOINT_STATES_STAGE = Stage(
    "joint_states", _fit_joint_states, ("model.seed",), _has_site_states, "ensemble", freezable=True
)
STATES_STAGE = Stage(
    "states",
    _assign_states,
    (CLUSTERS_STAGE, JOINT_STATES_STAGE),
    _can_assign_states,
    PROJECTED_STAGE,
    store="states.zarr",
)

STAGES: list[Stage[Any]] = [
    *(LAG_STAGE, REDUCTION_STAGE, REDUCED_STAGE, COVARIANCES_STAGE),
    *(METHOD_STAGE, N_COMPONENTS_STAGE, PROJECTION_STAGE, PROJECTED_STAGE),
    *(N_CLUSTERS_STAGE, CLUSTERS_STAGE, JOINT_STATES_STAGE, STATES_STAGE),
]
