"""The checks of a study's model. Each yields a `Diagnostic` for a problem, and `Passed` for a test that passed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.time import format_frames, get_frame_duration
from distmarkov.markov import ChapmanKolmogorov
from distmarkov.study.kinetics import Kinetics
from distmarkov.study.model_selection import MAX_REPORTED_BIAS
from distmarkov.study.product_kinetics import MAX_TIMESCALE_RATIO
from distmarkov.study.study import Study

_MAX_RESOLUTION = 0.5  # the test of the timescales must be able to detect a twofold error


@dataclass(frozen=True)
class Passed:
    """Describe a check that passed."""

    message: str

    def __str__(self) -> str:
        return self.message


type CheckResults = Iterator[Diagnostic | Passed]


def _check_model_exists(study: Study) -> CheckResults:
    if study.kinetics is not None:
        return
    if study.msm is not None:
        yield Diagnostic.warning("no_kinetics", "Only one state is ever returned to, so the data shows no kinetics.")
    elif study.imd is None and study.partition is not None and study.partition.subsystems:
        message = "No model could be fitted: the sites are coupled, and their states have too many combinations."
        yield Diagnostic.warning("no_kinetics", message, 'Set kind = "features", which clusters them.')
    elif study.imd is None or max(study.imd.shape) < 2:
        message = "No model could be fitted: there is neither a global one nor a subsystem with a slow process."
        yield Diagnostic.warning("no_kinetics", message)


def _suggest_feature_option(study: Study) -> str:
    """Return a sentence on the option that compares features, or an empty string if the sources are no coordinates."""
    if study.feature_ranking is not None:
        return " Add them to [data] candidates."
    return ' Set features = "auto" to rank candidates.' if "features" in study.settings["data"] else ""


def _check_time_resolution(study: Study) -> CheckResults:
    if (kinetics := study.kinetics) and kinetics.timescales.estimate[0] < kinetics.lag * get_frame_duration(study.dt):
        yield Diagnostic.warning(
            "unresolved_processes",
            f"Every process is faster than the lag of {format_frames(kinetics.lag, study.dt)}, so none is resolved.",
            "Use a shorter lag."
            if kinetics.lag > 1
            else f"Save frames more often, or use slower features.{_suggest_feature_option(study)}",
            lag=kinetics.lag,
        )


def _suggest_bias_remedy(study: Study) -> str:
    if "lag" not in study.reasons:
        return 'Set lag = "auto".'
    return "Extend the runs, or " + (
        f"add features that separate the states.{_suggest_feature_option(study)}"
        if study.projection
        else "refine the states."
    )


def _check_bias(study: Study) -> CheckResults:
    if (kinetics := study.kinetics) is None:
        return
    lag = format_frames(kinetics.lag, study.dt)
    if (selection := kinetics.selection) is None:  # a study of release 0.1.0 has only its implied timescales
        if study.implied_timescales and study.implied_timescales.is_too_short(study.lag):
            message = f"The lag of {lag} is too short: the timescales go on growing, so these are too fast."
            yield Diagnostic.warning("lag_too_short", message, "Run the study again.", lag=study.lag)
        return
    max_lag = format_frames(selection.max_lag, study.dt)
    if selection.bias > MAX_REPORTED_BIAS:
        decay_time = selection.decay_time * get_frame_duration(study.dt)
        is_longer = decay_time > kinetics.timescales.estimate[0]
        yield Diagnostic.warning(
            "biased_timescale" if "lag" in study.reasons else "lag_too_short",
            f"At a lag of {lag}, the slowest timescale is at least {selection.bias:.0%} too short"
            + (f": correlations take {study.format_time(decay_time)} to decay." if is_longer else "."),
            _suggest_bias_remedy(study),
            lag=kinetics.lag,
            bias=selection.bias,
        )
    elif selection.resolution > _MAX_RESOLUTION:
        message = f"The data is too short to test the slowest timescale at lags beyond {lag}, so it may be too fast."
        yield Diagnostic.warning("lag_not_converged", message, "Extend the runs.", lag=kinetics.lag)
    else:
        yield Passed(f"The timescales agree with the decay of correlations at lags of up to {max_lag}.")
    if not selection.reversible and "reversible" in study.reasons:
        message = "Held-out counts refute detailed balance, so the non-reversible estimator is used."
        yield Diagnostic.note("driven_dynamics", message)


def _can_detect_twofold_error(test: ChapmanKolmogorov, kinetics: Kinetics) -> bool:
    """Return whether `test` would detect a slowest process that takes twice as long as in `kinetics`."""
    decays = np.exp(-test.lag_times / kinetics.timescales.estimate[0])
    retention = np.nan_to_num(np.diagonal(test.predicted, axis1=1, axis2=2))
    # Where sets overlap or are empty, the predictions show less of the process than the populations imply.
    visible = (retention[0] - retention[-1]) / max(decays[0] - decays[-1], 1e-12)
    deviations = np.outer(np.sqrt(decays) - decays, np.minimum(visible, 1 - kinetics.populations.estimate))
    return bool(np.any(deviations > np.diagonal(test.thresholds, axis1=1, axis2=2)))


def _check_markovianity(study: Study) -> CheckResults:
    if (kinetics := study.kinetics) is None or (test := kinetics.ck_test) is None:
        return
    horizon = f"up to {format_frames(int(test.lags[-1]), study.dt)} ahead"
    if not test.passed:
        yield Diagnostic.warning(
            "chapman_kolmogorov_failed",
            f"The Chapman-Kolmogorov test fails: {horizon}, predictions are off by {test.largest_deviation:.2f}.",
            _suggest_bias_remedy(study),
            deviation=float(test.largest_deviation),
        )
    elif _can_detect_twofold_error(test, kinetics):
        yield Passed(f"The Chapman-Kolmogorov test passes: {horizon}, to {test.tolerance} or within noise.")
    else:
        message = f"The Chapman-Kolmogorov test is uninformative: {horizon}, it could not detect a twofold error."
        yield Diagnostic.note("uninformative_test", message)


def _check_product_agreement(study: Study) -> CheckResults:
    kinetics, imd = study.kinetics, study.imd
    if kinetics is None or kinetics.model == "product" or imd is None or sum(size > 1 for size in imd.shape) < 2:
        return
    product, timescales = float(imd.timescales(1)[0]), kinetics.timescales
    estimate, lower, upper = (float(values[0]) for values in (timescales.estimate, timescales.lower, timescales.upper))
    message = (
        f"The slowest timescale is {study.format_time(product)} in the product of the subsystems, and "
        f"{study.format_time(estimate)} in the global model."
    )
    values = {"product_timescale": product, "global_timescale": estimate}
    if estimate / MAX_TIMESCALE_RATIO < product < estimate * MAX_TIMESCALE_RATIO:
        yield Passed(message)
    elif lower <= product <= upper:
        yield Diagnostic.note(
            "uninformative_test", f"{message} The error bars are too wide to compare them.", "", **values
        )
    elif product < estimate:
        yield Diagnostic.note("models_disagree", f"{message} The product misses part of that process.", "", **values)
    else:
        remedy = "Use more components or clusters." if study.projection else "Use a longer lag."
        yield Diagnostic.warning("models_disagree", f"{message} The global model misses a process.", remedy, **values)


def check_latent_markovianity(study: Study) -> CheckResults:
    """Assess the latent model's Chapman-Kolmogorov test. A failure is a note, since that model is not the answer."""
    if (test := study.latent_model.ck_test) is None or study.kinetics is None:
        return
    deviation = float(test.largest_deviation)
    details = f"the Chapman-Kolmogorov test: its predictions are off by up to {deviation:.2f} in probability"
    if not test.passed:
        remedy = "Use it for the invariant measure, not for kinetics."
        yield Diagnostic.note(
            "chapman_kolmogorov_failed", f"The latent model fails {details}.", remedy, deviation=deviation
        )
    elif study.kinetics.model != "product" and _can_detect_twofold_error(test, study.kinetics):
        yield Passed(f"The latent model passes {details}, which is small or within noise.")


MODEL_CHECKS = (_check_model_exists, _check_time_resolution, _check_bias, _check_markovianity, _check_product_agreement)
