"""The kinetics of a product of subsystems, and when it replaces the global model as the answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.time import format_time, get_frame_duration
from distmarkov.imd import IMD
from distmarkov.imd.product.counting import count_pools
from distmarkov.markov import default_lags, fit_msm
from distmarkov.markov.estimation.intervals import compute_interval_scale, compute_percentile_interval
from distmarkov.study.kinetics import MAX_TIMESCALES, Kinetics, compute_kinetics, count_test_lags, run_ck_test
from distmarkov.study.metastable import find_metastable_sets, map_to_observed_states
from distmarkov.study.model_selection import MAX_REPORTED_BIAS, TIMESCALE_RANGE, select_model
from distmarkov.study.parameter_selection import choose_n_sets

MAX_TIMESCALE_RATIO = 1.3  # two timescales agree within this factor

_COMPARED_PROCESS_COUNT = 3


def _is_biased(kinetics: Kinetics) -> bool:
    return kinetics.selection is not None and kinetics.selection.bias > MAX_REPORTED_BIAS


def explain_product_preference(kinetics: Kinetics | None, imd: IMD, is_coupled: bool) -> str | None:
    """Return why the product is a better answer than the global `kinetics`, or None if it is not."""
    if max(imd.shape) < 2:
        return None
    if kinetics is None:
        return "There is no global model, so the product of the subsystems is used."
    if is_coupled or len(imd.models) < 2:
        return None
    if MAX_TIMESCALE_RATIO * imd.timescales(1)[0] < kinetics.timescales.estimate[0]:
        return None  # the slowest process involves several subsystems, or sites that were set aside
    if _is_biased(kinetics):
        return "Every global model is measurably biased, so the product of the subsystems is used."
    product_times, timescales = imd.timescales()[:_COMPARED_PROCESS_COUNT], kinetics.timescales
    min_time = max(product_times[0] / TIMESCALE_RANGE, 4 * kinetics.lag * get_frame_duration(imd.dt))
    # The timescales of a subsystem are lower bounds, so the slower of two estimates is the better one.
    limits = np.append(
        np.fmax(MAX_TIMESCALE_RATIO * timescales.estimate, timescales.upper), np.zeros(len(product_times))
    )
    for index in np.flatnonzero(product_times > np.maximum(limits[: len(product_times)], min_time)):
        time = format_time(product_times[index], imd.time_unit)
        return f"The global model lacks a process of {time} that the subsystems show, so their product is used."
    return None


def multiply_kinetics(
    factors: Mapping[int, Kinetics], interval_scale: float, frame_duration: float, reason: str
) -> Kinetics:
    """Combine the kinetics of independent subsystems, by index. In a process of several, their rates add."""
    singles = [(index, k) for index, factor in factors.items() for k in range(len(factor.process_transitions))]

    def compute_rate(process: Sequence[tuple[int, int]]) -> float:
        return sum(1 / factors[index].timescales.estimate[k] for index, k in process)

    singles = sorted(singles, key=lambda single: compute_rate([single]))[:MAX_TIMESCALES]
    # The slowest five never involve three subsystems, since each of the six parts of such a process is slower.
    pairs = [pair for pair in combinations(singles, 2) if pair[0][0] != pair[1][0]]
    processes = sorted([*((single,) for single in singles), *pairs], key=compute_rate)[:MAX_TIMESCALES]
    is_biased = [any(_is_biased(factors[index]) for index, _ in process) for process in processes]
    processes = processes[: max(1, [*is_biased, True].index(True))]
    n_samples = min(len(factor.timescale_samples) for factor in factors.values())
    with np.errstate(divide="ignore"):
        rates = [sum(1 / factors[index].timescale_samples[:n_samples, k] for index, k in item) for item in processes]
        samples = -np.sort(-1 / np.array(rates).T, axis=1)
    estimate = np.array([1 / compute_rate(process) for process in processes])
    slowest = factors[slowest_index := singles[0][0]]
    # The true timescale of a biased factor may exceed that of the slowest.
    decay_time = max(
        (item.selection.decay_time for item in factors.values() if item.selection and _is_biased(item)), default=0
    )
    if (selection := slowest.selection) and decay_time:
        bias = max(selection.bias, 1 - estimate[0] / (decay_time * frame_duration))
        selection = replace(selection, bias=float(bias), decay_time=max(selection.decay_time, decay_time))
    return replace(
        slowest,
        selection=selection,
        model="product",
        reason=reason,
        timescales=compute_percentile_interval(estimate, samples, interval_scale),
        timescale_samples=samples,
        process_transitions=np.array([min(factors[i].process_transitions[k] for i, k in item) for item in processes]),
        subsystem=slowest_index,
    )


def compute_product_kinetics(
    states: Ensemble,
    imd: IMD,
    reason: str,
    n_sets: int | None,
    *,
    reversible: bool | None,
    is_lag_fixed: bool,
    n_samples: int,
    seed: int,
) -> Kinetics:
    """Select a model for each of the slowest subsystems, from the `states` that `imd` assigns, and multiply those.

    Each subsystem gets `n_sets` sets if its model has as many states.
    """
    dynamic = [index for index, size in enumerate(imd.shape) if size > 1]
    indices = sorted(dynamic, key=lambda index: -imd.models[index].timescales(1)[0])[: MAX_TIMESCALES + 1]
    lags = sorted({imd.lag, *(lag for lag in default_lags(states) if lag > imd.lag)})
    counts_by_subsystem = count_pools(states, [[index] for index in indices], [lags] * len(indices), imd.unassigned)
    factors, models = {}, {}
    for index, counts in zip(indices, counts_by_subsystem, strict=True):
        column = states.select_columns([index])
        selection = select_model(
            column, counts, reversible=reversible, is_lag_fixed=is_lag_fixed, n_samples=n_samples, seed=seed
        )
        msm = fit_msm(counts[lags.index(selection.lag)], selection.reversible)
        model, models[index] = selection.hmm or msm, (selection.hmm, msm)
        set_count = n_sets or choose_n_sets(model, selection.n_processes).value
        sets = find_metastable_sets(model, min(set_count, len(model.states)))
        factors[index] = compute_kinetics(selection, msm, sets, n_samples, seed)
    product = multiply_kinetics(
        factors, compute_interval_scale(counts_by_subsystem[0][0]), get_frame_duration(imd.dt), reason
    )
    assert product.subsystem is not None
    hmm, msm = models[product.subsystem]
    observed_sets = map_to_observed_states(product.model_sets, hmm, msm)
    counts = count_test_lags(states.select_columns([product.subsystem]), hmm or msm, imd.unassigned)
    return replace(product, ck_test=run_ck_test(hmm or msm, counts, observed_sets, n_samples, seed))
