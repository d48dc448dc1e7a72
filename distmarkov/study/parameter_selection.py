"""Automatic selection of the parameters that a pipeline file sets to "auto"."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from distmarkov.arrays import Array
from distmarkov.clustering.kernels import find_nearest_centers
from distmarkov.clustering.lloyd import fit_sample
from distmarkov.diagnostics import collect_diagnostics
from distmarkov.engine.graph import map_tasks
from distmarkov.engine.passes import gather_rows, sample_rows
from distmarkov.engine.write import compute
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.time import Lag, convert_to_timescales, format_frames, format_time, get_frame_duration
from distmarkov.errors import DistmarkovError, format_count
from distmarkov.imd import SiteReduction, reduce_sites
from distmarkov.imd.product.joint_states import JointStates, find_joint_states
from distmarkov.markov import MSM, MetastableSets, count_transitions, cross_validate, default_lags, implied_timescales
from distmarkov.markov.validation.sampling_diagnostics import compute_sampling_diagnostics
from distmarkov.projection import Covariances, covariances, fit_tica, fit_vamp
from distmarkov.projection.decay import compute_integrated_times, select_by_decay
from distmarkov.projection.linear import Projection, select_components
from distmarkov.study.metastable import find_metastable_sets

# These limits do not depend on the workers' memory, so that a study gives the same result on any machine.
MAX_PROJECTED_COLUMNS = 2_000
MAX_COMPONENTS = 10
_MAX_JOINT_STATES = 2_000
MAX_REDUCED_COLUMNS = 1_000
_SUBSAMPLE_FRAMES = 1_000_000
_MAX_CANDIDATE_COMPONENTS = 30
_LAGS_PER_SLOWEST_TIME = 50  # a process that is 20 times faster than the slowest then lasts over two lags
_CLUSTER_COUNTS = (50, 100, 200, 400)
_MIN_PAIRS_PER_STATE = 20
_SCORE_TOLERANCE = 0.003  # a timescale ten lags long then moves by under 2%


@dataclass(frozen=True)
class Choice[T]:
    """Hold a parameter's value and the reason for it."""

    value: T
    reason: str


def subsample_ensemble(ens: Ensemble, n_frames: int | None = None) -> Ensemble:
    """Select about `n_frames` (a million) frames for trial models, as middle ranges of trajectories of all lengths."""
    n_frames = n_frames or _SUBSAMPLE_FRAMES
    ratio = ens.n_frames // n_frames
    if ratio < 2:
        return ens
    indices = np.sort(np.argsort(-ens.lengths, kind="stable")[:: max(1, min(ratio, len(ens) // 10))])
    lengths = ens.lengths[indices]
    sample_lengths = np.ceil(lengths * min(1.0, n_frames / lengths.sum())).astype(np.int64)
    return ens.select_rows(ens.edges[indices] + (lengths - sample_lengths) // 2, sample_lengths)


def select_slowest_columns(ens: Ensemble, reduction: SiteReduction) -> Ensemble:
    """Apply `reduction` to `ens`, and select the `MAX_REDUCED_COLUMNS` slowest components."""
    columns = np.sort(np.argsort(-np.abs(reduction.spectrum), kind="stable")[:MAX_REDUCED_COLUMNS])
    return reduction.transform(ens).select_columns(columns)


def fit_joint_states(ens: Ensemble, seed: int) -> JointStates | None:
    """Enumerate the combinations of all sites' states, or return None if a sample has too many for one model."""
    sample = gather_rows(ens, sample_rows(ens.n_frames, min(100_000, 2**24 // ens.n_columns), seed))
    if len(np.unique(sample, axis=0)) > min(_MAX_JOINT_STATES, max(64, len(sample) // 4)):
        return None
    return find_joint_states(ens, [np.arange(ens.n_columns)], [[0]])


def _assign_to_centers(projected: Ensemble, centers: Array) -> Ensemble:
    return projected.map(partial(find_nearest_centers, centers), ["state"], np.int32)


def _sample_frames(projected: Ensemble, k: int, seed: int) -> Array:
    return gather_rows(projected, sample_rows(projected.n_frames, max(20_000, 50 * k), seed))


def _compute_max_states(ens: Ensemble, lag: int) -> int:
    return max(2, int(np.maximum(ens.lengths - lag, 0).sum()) // (_MIN_PAIRS_PER_STATE * lag))


def _sort_by_persistence(ens: Ensemble, lag: int, seed: int) -> Array:
    """Sort the columns by how often they change within `lag`, relative to shuffled frames, in ascending order."""
    rows = sample_rows(max(1, ens.n_frames - lag), min(50_000, 2**23 // ens.n_columns), seed)
    initial, lagged = gather_rows(ens, rows), gather_rows(ens, np.minimum(rows + lag, ens.n_frames - 1))
    shuffled_changes = (initial != np.random.default_rng(seed).permutation(lagged)).sum(axis=0)
    return np.argsort(((initial != lagged).sum(axis=0) + 1) / (shuffled_changes + 1), kind="stable")


def _assign_trial_states(ens: Ensemble, lag: int, seed: int) -> Ensemble:
    """Assign the joint states of all sites, or of the most persistent sites that one model can hold."""
    if joint_states := fit_joint_states(ens, seed):
        return joint_states.assign_lazily(ens)
    n_columns, order = ens.n_columns // 4, _sort_by_persistence(ens, lag, seed)
    while n_columns > 1:
        if joint_states := fit_joint_states(subset := ens.select_columns(np.sort(order[:n_columns])), seed):
            return joint_states.assign_lazily(subset)
        n_columns //= 4
    return ens.select_columns(order[:1])


def _choose_site_lag(ens: Ensemble, reversible: bool, seed: int) -> tuple[int, str]:
    lags = default_lags(ens)
    states = _assign_trial_states(ens, lags[len(lags) // 3], seed)
    its = implied_timescales(states, lags, k=3, n_samples=50, seed=seed, reversible=reversible)
    lag = its.choose_lag().lag
    # At lag 1, a process of about one frame still looks slow. Lag 2 loses nothing if the slowest is far longer.
    if lag == 1 and 2 in lags and np.any(its.timescales[0, :1] >= 20 * get_frame_duration(ens.dt)):
        lag = 2
    return lag, f"The search starts at {format_frames(lag, ens.dt)}, from the implied timescales of a trial model."


def _fit_candidates(cov: Covariances, ens: Ensemble, method: str, n_candidates: int) -> tuple[Projection, Array]:
    """Fit up to `n_candidates` components, and return them with their integrated autocorrelation times in frames."""
    with collect_diagnostics():  # the rank may be lower
        projection = (fit_vamp if method == "vamp" else fit_tica)(cov, n_components=n_candidates)
    sample = subsample_ensemble(ens)
    times = compute_integrated_times(projection, sample, default_lags(sample, 20))
    # The timescale at the lag is a lower bound, and it covers the events that the sample lacks.
    lower_bounds = convert_to_timescales(np.clip(projection.spectrum, 0, 1), cov.lag) * (projection.spectrum > 0.5)
    return projection, np.maximum(times, np.minimum(lower_bounds, ens.n_frames))


def _choose_feature_lag(ens: Ensemble) -> tuple[int, str]:
    lags = default_lags(ens)
    trial_lag = lags[len(lags) // 3]
    if ens.n_columns > MAX_PROJECTED_COLUMNS:
        ens = compute(select_slowest_columns(ens, reduce_sites(ens, trial_lag)))
    slowest = _fit_candidates(covariances(ens, trial_lag), ens, "tica", _MAX_CANDIDATE_COMPONENTS)[1].max()
    lag = max(lag for lag in lags if lag <= max(slowest / _LAGS_PER_SLOWEST_TIME, 2 if slowest > 20 else 1))
    time = format_time(slowest * get_frame_duration(ens.dt), ens.time_unit)
    return (
        lag,
        f"The search starts at {format_frames(lag, ens.dt)}, far below the features' correlation time of {time}.",
    )


def choose_lag(ens: Ensemble, reversible: bool, seed: int) -> Choice[Lag]:
    """Choose the lag of the projection and the subsystems. It is the shortest that the model selection tries."""
    ens = subsample_ensemble(ens)
    ens.lag_frames(1)  # raises if no trajectory has two frames
    with collect_diagnostics():  # the trial models are discarded
        if ens.kind == "features":
            lag, reason = _choose_feature_lag(ens)
        elif ens.n_columns > 1:
            lag, reason = _choose_site_lag(ens, reversible, seed)
        else:
            lag, reason = 1, "The search starts at one frame."
    return Choice(format_lag_setting(lag, ens), reason)


def format_lag_setting(lag: int, ens: Ensemble) -> Lag:
    """Convert `lag` in frames to its form in a pipeline file."""
    return str(ens.dt * lag) if ens.dt else lag


def choose_projection(cov: Covariances, ens: Ensemble) -> Choice[str]:
    """Choose VAMP if the runs are short and drift from their starts, which biases TICA, and otherwise TICA."""
    tica = fit_tica(cov)
    lags_per_run = float(np.median(ens.lengths[ens.lengths > cov.lag])) / cov.lag
    # The windows' means differ by one lag's worth of the drift over a run, in standard deviations.
    drift = np.abs((cov.meant - cov.mean0) @ tica.components[:, :MAX_COMPONENTS]).max() * (lags_per_run - 1)
    slowest = tica.timescales(1, "frames")[0]
    if drift > 0.3 and lags_per_run * cov.lag < 20 * slowest:
        time = format_time(slowest * get_frame_duration(ens.dt), ens.time_unit)
        return Choice(
            "vamp",
            f"The runs are short relative to the slowest process ({time}) and drift by {drift:.1f} standard deviations "
            "from start to end, so they are not at equilibrium, which TICA assumes.",
        )
    return Choice("tica", "The runs show no drift from their starts that would bias TICA.")


def fit_projection(cov: Covariances, ens: Ensemble, method: str, n_components: int) -> Projection:
    """Fit the `n_components` components of TICA or VAMP whose autocorrelation in `ens` lasts longest."""
    projection, times = _fit_candidates(cov, ens, method, max(n_components, _MAX_CANDIDATE_COMPONENTS))
    select_components(projection.spectrum, n_components)  # warns if the rank is lower
    return select_by_decay(projection, times, n_components)


def choose_n_components(cov: Covariances, ens: Ensemble, method: str) -> Choice[int]:
    """Choose the number of components whose autocorrelation outlasts the lag, from 1 to 10."""
    n_slow = int(np.sum(_fit_candidates(cov, ens, method, _MAX_CANDIDATE_COMPONENTS)[1] >= cov.lag))
    reason = (
        f"The autocorrelation of {format_count(n_slow, 'component')} outlasts the lag; 1 to {MAX_COMPONENTS} are used."
    )
    return Choice(min(max(n_slow, 1), MAX_COMPONENTS), reason)


def choose_n_clusters(projected: Ensemble, lag: int, seed: int) -> Choice[int]:
    """Choose the smallest cluster count whose cross-validated VAMP-2 score is within tolerance of the best."""
    max_states = _compute_max_states(projected, lag)
    candidates = [k for k in _CLUSTER_COUNTS if k <= max_states]
    if len(candidates) < 2:
        reason = f"The data is too short for more, at {_MIN_PAIRS_PER_STATE} independent transitions a state."
        return Choice(min(max_states, _CLUSTER_COUNTS[0]), reason)
    trial = subsample_ensemble(projected)
    trial = trial if trial.lengths.max() > 4 * lag else projected
    sample = _sample_frames(trial, candidates[-1], seed)
    fits = map_tasks([partial(fit_sample, sample, k, seed) for k in candidates], "trying cluster counts")
    with collect_diagnostics():
        scores = [
            cross_validate(count_transitions(_assign_to_centers(trial, fit.centers), lag), min(5, projected.n_columns))
            for fit in fits
        ]
    means = np.array([score.mean for score in scores])
    if np.isnan(means).any():
        return Choice(candidates[0], "The data has too few folds to cross-validate more.")
    index = int(np.argmax(means >= means.max() * (1 - _SCORE_TOLERANCE)))
    scores_text = ", ".join(f"{mean:.3f} at {k}" for k, mean in zip(candidates, means, strict=True))
    reason = f"The fewest whose held-out VAMP-2 score is within 0.3% of the best ({scores_text})."
    return Choice(candidates[index], reason)


def _is_undersampled(model: MSM, sets: MetastableSets) -> bool:
    sampling = compute_sampling_diagnostics(model, sets.n_sets - 1, sets.assignments, sets.n_sets)
    return bool(sampling.undersampled_sets) or sets.n_sets - 2 in sampling.undersampled_processes


def choose_n_sets(model: MSM, n_processes: int) -> Choice[int]:
    """Choose the set count at the widest gap in the timescales, for at most `n_processes` and no undersampled set."""
    reason = "The widest gap between one timescale and the next is there."
    with collect_diagnostics():
        sets = find_metastable_sets(model)
        prefix = f"The widest gap in the timescales is at {sets.n_sets} sets, but"
        if sets.n_sets > (max_sets := max(1, n_processes) + 1):
            sets, reason = find_metastable_sets(model, max_sets), f"{prefix} the faster processes are not resolved."
        while sets.n_sets > 2 and _is_undersampled(model, sets):
            sets = find_metastable_sets(model, sets.n_sets - 1)
            reason = f"{prefix} with more than {sets.n_sets} some have under 10 transitions."
    return Choice(sets.n_sets, reason)


def require_enough_frames(ens: Ensemble) -> None:
    """Raise if `ens` has too few pairs of consecutive frames for any model."""
    if (n_pairs := int(np.maximum(ens.lengths - 1, 0).sum())) < 10:
        raise DistmarkovError(
            f"The data has {n_pairs} pairs of consecutive frames, too few for a kinetic model (10 are needed). "
            "To compute its features alone, use `distmarkov ingest`."
        )
