"""The verdict on a study: its findings, its diagnostics, and what to simulate next."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from distmarkov.diagnostics import WARNING_CATEGORIES, Code, Diagnostic, InputWarning
from distmarkov.errors import format_count, format_items
from distmarkov.latent.baseline import compute_total_variation
from distmarkov.markov import Interval
from distmarkov.study.checks import MODEL_CHECKS, Passed, check_latent_markovianity
from distmarkov.study.kinetics import Kinetics
from distmarkov.study.metastable import assign_sets_to_labels
from distmarkov.study.sampling_checks import MAX_DROPPED_FRACTION, SAMPLING_CHECKS
from distmarkov.study.study import Study

_MAX_PRINTED_ITEMS = 12
# The causes by falling effect on the answer. Other codes follow them.
_RANKED_CODES: tuple[Code, ...] = (
    *("model_drift", "disconnected_states", "no_kinetics", "insufficient_frames"),
    *("unresolved_processes", "insufficient_transitions", "coupled_subsystems", "extreme_reweighting"),
    *("lag_too_short", "biased_timescale", "models_disagree", "chapman_kolmogorov_failed", "lag_not_converged"),
)
_BIAS_SYMPTOMS: set[Code] = {"chapman_kolmogorov_failed", "models_disagree", "subsystem_lag_too_short"}
_SAMPLING_SYMPTOMS: set[Code] = {*_BIAS_SYMPTOMS, "biased_timescale", "lag_not_converged"}
# The codes that each cause explains. Beside a warning of the cause, they are omitted.
_SYMPTOMS: dict[Code, set[Code]] = {
    "insufficient_transitions": {*_SAMPLING_SYMPTOMS, "one_way_transition", "no_kinetics", "undersampled_subsystem"},
    "coupled_subsystems": {*_BIAS_SYMPTOMS, "biased_timescale"},
    "unresolved_processes": _SAMPLING_SYMPTOMS,
    "lag_too_short": _BIAS_SYMPTOMS,
    "biased_timescale": _BIAS_SYMPTOMS,
}


@dataclass(frozen=True)
class Verdict:
    """Hold the assessment of a study. Any diagnostic of severity "warning" makes it a warning.

    Attributes
    ----------
    findings, passed, next_steps : list of str
        The main results, the checks that passed, and what to simulate next.
    diagnostics : list of Diagnostic
        One for each cause, by falling effect on the answer, with the severity that it has for the study as a whole.
    """

    findings: list[str]
    passed: list[str]
    diagnostics: list[Diagnostic]
    next_steps: list[str]

    @property
    def doubts(self) -> list[str]:
        """Return the text of each diagnostic of severity "warning"."""
        return [str(diagnostic) for diagnostic in self.diagnostics if diagnostic.severity == "warning"]

    @property
    def remarks(self) -> list[str]:
        """Return the text of each diagnostic of severity "note"."""
        return [str(diagnostic) for diagnostic in self.diagnostics if diagnostic.severity == "note"]

    @property
    def headline(self) -> str:
        """Return the verdict in one line."""
        if self.doubts:
            return f"Warning: {format_count(len(self.doubts), 'reason')} to doubt these results"
        return "The model passes its checks"

    def __str__(self) -> str:
        sections = {"Found": self.findings, "Doubts": self.doubts, "Also noted": self.remarks, "Next": self.next_steps}
        lines, wrapper = [self.headline], textwrap.TextWrapper(100, initial_indent="  - ", subsequent_indent="    ")
        for title, messages in sections.items():
            if messages:
                lines += [f"{title}:", *map(wrapper.fill, messages[:_MAX_PRINTED_ITEMS])]
            if len(messages) > _MAX_PRINTED_ITEMS:
                lines.append(f"  - and {len(messages) - _MAX_PRINTED_ITEMS:,} more, in the report")
        return "\n".join(lines)


def _format_interval(study: Study, times: Interval, index: int | tuple[int, int]) -> str:
    estimate, lower, upper = (study.format_time(values[index]) for values in (times.estimate, times.lower, times.upper))
    if np.isinf(times.upper[index]):
        return f"{estimate} (95%: over {lower})" if times.lower[index] else f"{estimate} (with no bounds)"
    return estimate if np.isnan(times.lower[index]) else f"{estimate} (95%: {lower} to {upper})"


def _describe_kinetics(study: Study, kinetics: Kinetics) -> Iterator[str]:
    faster = ", ".join(map(study.format_time, kinetics.timescales.estimate[1:4]))
    slowest = _format_interval(study, kinetics.timescales, 0)
    yield f"The slowest process takes {slowest}" + (f"; the next take {faster}." if faster else ".")
    populations = [f"{100 * value:.{3 if value >= 0.1 else 2}g}%" for value in kinetics.populations.estimate]
    subject = "There are" if kinetics.subsystem is None else f"The slowest subsystem, {kinetics.subsystem}, has"
    yield f"{subject} {len(populations)} metastable sets, with populations of {format_items(populations)}."
    if kinetics.flux is not None:
        ends = np.array([kinetics.flux.source[0], kinetics.flux.target[0]])
        source, target = assign_sets_to_labels(kinetics.model_sets, ends).tolist()
        forward, backward = (
            _format_interval(study, kinetics.mfpt, pair) for pair in ((source, target), (target, source))
        )
        yield f"The passage from set {source} to set {target} takes {forward}, and the return {backward}."
    yield kinetics.reason


def _describe_findings(study: Study) -> Iterator[str]:
    if study.kinetics is not None:
        yield from _describe_kinetics(study, study.kinetics)
    if (imd := study.imd) is not None:
        n_fast = len(study.partition.fast_sites) if study.partition else 0
        suffix = f" Set aside as fast: {format_count(n_fast, 'site')} of {study.data.n_sites:,}." if n_fast else ""
        if len(imd.subsystems) == 1:
            yield f"The slow sites move as one subsystem.{suffix}"
        else:
            yield f"The slow sites form {len(imd.subsystems):,} subsystems.{suffix}"
    elif study.partition is not None:
        yield "No site has a slow process of its own at this lag, so there are no subsystems to model."
    if (latent := study.latent) is not None:
        distance = compute_total_variation(latent.invariant_measure, latent.histogram)
        yield (
            f"The latent model has K = {latent.n_latent}. Its invariant measure moves {distance:.1%} of the "
            "probability from where the histogram of the frames has it."
        )


def _describe_next_steps(study: Study, has_warnings: bool) -> Iterator[str]:
    if study.imd is not None and (undersampled := study.imd.sufficiency.undersampled):
        yield f"These subsystems need more transitions: {format_items(undersampled)}."
    if restarts := study.restarts:
        first = restarts[0]
        goal = "To improve the sampling" if has_warnings else "To narrow the error bars"
        yield (
            f"{goal}, start new runs from {format_items([restart.name for restart in restarts], 5)}. The first is "
            f"frame {first.file_frame:,} (from 0) of {first.file}; tables/restarts.csv lists a frame for each."
        )


def _collect_part_diagnostics(study: Study) -> Iterator[Diagnostic]:
    """Yield the diagnostics of the estimators. Only those of the answer's model keep their severity."""
    kinetics, decomposition = study.kinetics, study.decomposition
    uses_product = kinetics.model == "product" if kinetics else study.imd is not None and study.msm is None
    for part in (decomposition.imd, decomposition.validation, decomposition.partition):
        for diagnostic in part.diagnostics if part else ():
            is_refitted = kinetics is not None and diagnostic.code in ("subsystem_lag_too_short", "not_converged")
            is_minor = (
                diagnostic.code == "disconnected_states"
                and cast("float", diagnostic.values.get("dropped_fraction", 1)) <= MAX_DROPPED_FRACTION
            )
            yield diagnostic if uses_product and not (is_refitted or is_minor) else replace(diagnostic, severity="note")
    if kinetics and kinetics.selection and kinetics.selection.hmm:
        for diagnostic in kinetics.selection.hmm.diagnostics:
            is_one_way = diagnostic.code == "one_way_transition"
            yield (
                replace(diagnostic, code="insufficient_transitions")
                if is_one_way
                else replace(diagnostic, severity="note")
            )
    # What a stage issued is a note, since the checks decide whether its effect is large.
    for diagnostic in study.latent.diagnostics if study.latent else ():
        yield replace(diagnostic, severity="note", message=f"Latent model: {diagnostic.message}")
    yield from (replace(diagnostic, severity="note") for diagnostic in study.stage_diagnostics)
    yield from (result for result in check_latent_markovianity(study) if isinstance(result, Diagnostic))


def _rank_causes(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """Keep the first diagnostic of the highest severity for each code, omit symptoms, and sort by effect."""
    warning_codes = {diagnostic.code for diagnostic in diagnostics if diagnostic.severity == "warning"}
    symptoms = set().union(*(_SYMPTOMS.get(code, ()) for code in warning_codes))
    ranks = {code: rank for rank, code in enumerate(_RANKED_CODES)}
    causes: dict[object, Diagnostic] = {}
    for item in sorted(diagnostics, key=lambda item: (item.severity != "warning", ranks.get(item.code, len(ranks)))):
        # Each of these is about another file, or another kept model.
        is_distinct = WARNING_CATEGORIES[item.code] is InputWarning or item.code == "model_drift"
        if item.code not in symptoms:
            causes.setdefault((item.code, item.message) if is_distinct else item.code, item)
    return list(causes.values())


def judge(study: Study) -> Verdict:
    """Run the checks of a study and combine them with the diagnostics of its parts.

    Parameters
    ----------
    study : Study
        The results of a pipeline.

    Returns
    -------
    Verdict
        The `headline`, `findings`, `passed`, `next_steps` and `diagnostics`. The texts of the last are `doubts`
        (severity "warning") and `remarks` (severity "note").
    """
    results = [result for check in (*SAMPLING_CHECKS, *MODEL_CHECKS) for result in check(study)]
    failures = [result for result in results if isinstance(result, Diagnostic)]
    diagnostics = _rank_causes(
        [*study.state_space.drift, *failures, *study.data.diagnostics, *_collect_part_diagnostics(study)]
    )
    has_warnings = any(diagnostic.severity == "warning" for diagnostic in diagnostics)
    return Verdict(
        findings=list(_describe_findings(study)),
        passed=[result.message for result in results if isinstance(result, Passed)],
        diagnostics=diagnostics,
        next_steps=list(_describe_next_steps(study, has_warnings)),
    )
