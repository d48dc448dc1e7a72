"""The checks of whether a study's data can determine its answer."""

import numpy as np

from distmarkov.diagnostics import Diagnostic
from distmarkov.errors import format_count
from distmarkov.markov import MSM
from distmarkov.markov.validation.sampling_diagnostics import MIN_TRANSITIONS
from distmarkov.study.checks import CheckResults, Passed
from distmarkov.study.kinetics import Kinetics
from distmarkov.study.study import Study

MAX_DROPPED_FRACTION = 0.05
_MIN_PAIRS_PER_FEATURE = 20  # at this ratio, noise reaches correlations of about 0.4
_MAX_ONE_WAY_TRANSITIONS = 0.25  # one event counts for about 1, and recrossings of a boundary for far less
_MAX_REWEIGHTING, _MAX_REWEIGHTED_POPULATION = 10, 0.1
_SAMPLING_REMEDY = "Start new runs from the restart frames."


def _get_global_msm(study: Study) -> MSM | None:
    """Return the global MSM, unless the answer is the product."""
    return None if study.kinetics and study.kinetics.model == "product" else study.msm


def _check_feature_count(study: Study) -> CheckResults:
    if (projection := study.projection) is None:
        return
    n_pairs = int(np.maximum(study.lengths - projection.lag, 0).sum())
    if n_pairs < _MIN_PAIRS_PER_FEATURE * (n_features := len(projection.columns)):
        yield Diagnostic.warning(
            "insufficient_frames",
            f"{n_pairs:,} pairs of frames are too few for {n_features:,} features: noise alone gives slow components.",
            f"Use fewer features, or {_MIN_PAIRS_PER_FEATURE} pairs for each.",
            n_pairs=n_pairs,
            n_features=n_features,
        )


def _check_connectivity(study: Study) -> CheckResults:
    if (msm := _get_global_msm(study)) is None or (fraction := float(msm.dropped_fraction)) <= MAX_DROPPED_FRACTION:
        return
    is_dropped = np.isin(msm.counts.states, msm.dropped_states)
    n_entries, n_exits = (start @ (msm.counts.matrix @ ~start) for start in (~is_dropped, is_dropped))
    if n_entries or n_exits:
        event = "enter them and never return" if n_entries > n_exits else "leave them and never return"
        message = (
            f"A transition was seen only one way. The model leaves out states with {fraction:.0%} of the frames, since "
            f"runs {event}, so the slowest process and the populations are unknown."
        )
        remedy = "Extend the runs, or add runs, until the reverse transition is seen."
        yield Diagnostic.warning("insufficient_transitions", message, remedy, dropped_fraction=fraction)
    else:
        message = f"The model leaves out {fraction:.0%} of the frames, which no transition connects to the rest."
        yield Diagnostic.warning(
            "disconnected_states", message, "Add runs that connect them.", dropped_fraction=fraction
        )


def _describe_process(index: int, n_transitions: float) -> str:
    is_one_way = n_transitions < _MAX_ONE_WAY_TRANSITIONS
    return f"process {index + 1} " + ("was seen only one way" if is_one_way else f"has {max(1, int(n_transitions))}")


def _check_transitions(kinetics: Kinetics) -> CheckResults:
    """Check the transition counts of the processes and the sets. A process within the sets gives only a note."""
    transitions, n_between_sets = kinetics.process_transitions, max(1, len(kinetics.sets) - 1)
    if kinetics.model == "product":
        n_between_sets = len(transitions)
    processes = np.flatnonzero(transitions < MIN_TRANSITIONS).tolist()
    sets = np.flatnonzero(kinetics.set_transitions < MIN_TRANSITIONS).tolist() if len(kinetics.sets) > 1 else []
    is_warning = bool(sets) or min(processes, default=n_between_sets) < n_between_sets
    if not is_warning:
        minimum = int(transitions[:n_between_sets].min())
        yield Passed(f"Each process between the sets was crossed at least {minimum:,} times each way.")
    if processes or sets:
        details = [_describe_process(index, transitions[index]) for index in processes]
        details += [
            f"set {index} has {format_count(int(kinetics.set_transitions[index]), 'visit')}" for index in sets[:5]
        ]
        subject = "the slow kinetics" if is_warning else "every process within the sets"
        yield (Diagnostic.warning if is_warning else Diagnostic.note)(
            "insufficient_transitions",
            f"There are too few transitions to trust {subject}: {', '.join(details)}. At least "
            f"{MIN_TRANSITIONS} each way are needed.",
            _SAMPLING_REMEDY,
            processes=[index + 1 for index in processes],
            transitions=transitions[processes].tolist(),
            sets=sets,
        )


def _check_answer_sampling(study: Study) -> CheckResults:
    if (kinetics := study.kinetics) is None:
        return
    yield from _check_transitions(kinetics)
    if np.isnan(kinetics.timescales.lower[0]):
        message = "The data is too short to resample, so there are no error bars."
        yield Diagnostic.warning("insufficient_folds", message, "Add data.")


def _check_reweighting(study: Study) -> CheckResults:
    if (msm := _get_global_msm(study)) is None or study.kinetics is None:
        return
    stationary = msm.stationary_distribution
    histogram = msm.counts.histogram[np.searchsorted(msm.counts.states, msm.states)]
    is_extreme = stationary > _MAX_REWEIGHTING * histogram / histogram.sum()
    if (population := float(stationary[is_extreme].sum())) > _MAX_REWEIGHTED_POPULATION:
        is_source = np.isin(msm.counts.states, msm.states[is_extreme])
        n_exits = float(is_source @ (msm.counts.matrix @ ~is_source)) / msm.lag
        fraction = float(histogram[is_extreme].sum())
        yield (Diagnostic.warning if n_exits < MIN_TRANSITIONS else Diagnostic.note)(
            "extreme_reweighting",
            f"States with {100 * fraction:.2g}% of the frames get {population:.0%} of the population, because runs "
            f"enter them more often than they leave. That weight rests on about {n_exits:.2g} exits.",
            "Extend the runs that end in those states.",
            states=msm.states[is_extreme].tolist(),
            frame_fraction=fraction,
            population=population,
        )


SAMPLING_CHECKS = (_check_feature_count, _check_connectivity, _check_answer_sampling, _check_reweighting)
