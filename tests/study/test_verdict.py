"""The verdict follows from codes and severities, never from the text of a message."""

from dataclasses import replace

import numpy as np
import pytest

import distmarkov as dm
from distmarkov.diagnostics import Diagnostic
from distmarkov.study.parts import DataPart, DecompositionPart, GlobalModelPart, LatentModelPart, StateSpacePart
from distmarkov.study.study import Study
from distmarkov.study.summary import build_summary
from distmarkov.study.verdict import judge
from tests.pipeline.factories import simulate_switches

MESSAGES = ["Reworded.", "The system does not decompose cleanly.", "No lag has converged.", ""]


@pytest.fixture(scope="module")
def study():
    """Build a study of two well sampled switches that has no global model, and passes."""
    ens = dm.from_arrays([simulate_switches(3000, seed) for seed in range(5)])
    partition = replace(dm.score_dependency(ens, 1).partition(), diagnostics=[])
    latent = replace(dm.fit_latent(dm.count_transitions(ens.select_columns([0]), 1), 2), diagnostics=[])
    return Study(
        token="token",
        settings={},
        versions={},
        reasons={"lag": "Chosen."},
        lengths=ens.lengths,
        dt=None,
        lag=1,
        data=DataPart("states", n_columns=2, n_sites=2, n_files=5),
        latent_model=LatentModelPart(latent),
        decomposition=DecompositionPart(partition=partition, imd=dm.fit_imd(ens, [[0], [1]], 1, n_samples=0)),
    )


def add_diagnostics(study, origin, *diagnostics):
    """Return `study` with `diagnostics` in the part `origin`."""
    diagnostics = list(diagnostics)
    match origin:
        case "data":
            return replace(study, data=replace(study.data, diagnostics=diagnostics))
        case "drift":
            return replace(study, state_space=StateSpacePart(drift=diagnostics))
        case "stage":
            return replace(study, stage_diagnostics=diagnostics)
        case "latent":
            return replace(study, latent_model=LatentModelPart(replace(study.latent, diagnostics=diagnostics)))
    member = replace(getattr(study.decomposition, origin), diagnostics=diagnostics)
    return replace(study, decomposition=replace(study.decomposition, **{origin: member}))


def get_severities(study):
    return [(diagnostic.code, diagnostic.severity) for diagnostic in judge(study).diagnostics]


def test_study_without_diagnostics_passes(study):
    assert (judge(study).headline, get_severities(study)) == ("The model passes its checks", [])
    assert (build_summary(study)["verdict"], build_summary(study)["diagnostics"]) == ("ok", [])


@pytest.mark.parametrize(
    ("origin", "code", "severity", "expected_severity"),
    [
        ("data", "skipped_files", "warning", "warning"),
        ("drift", "model_drift", "warning", "warning"),
        ("imd", "undersampled_subsystem", "warning", "warning"),
        ("partition", "coupled_subsystems", "warning", "warning"),
        ("partition", "unstable_partition", "note", "note"),
        ("stage", "short_trajectories", "warning", "note"),
        ("latent", "trapped_states", "warning", "note"),
    ],
)
def test_severity_depends_on_origin_and_not_on_wording(study, origin, code, severity, expected_severity):
    for message in MESSAGES:
        modified = add_diagnostics(study, origin, Diagnostic(code, severity, message))
        assert get_severities(modified) == [(code, expected_severity)]
        assert build_summary(modified)["verdict"] == ("warning" if expected_severity == "warning" else "ok")


def test_diagnostics_are_ranked_and_symptoms_are_omitted(study):
    codes = ["size_limit", "subsystem_lag_too_short", "coupled_subsystems", "insufficient_transitions"]
    study = add_diagnostics(study, "imd", *(Diagnostic.warning(code, "Text.") for code in codes))
    assert [code for code, _ in get_severities(study)] == [
        "insufficient_transitions",
        "coupled_subsystems",
        "size_limit",
    ]


def test_diagnostic_that_the_product_model_issued_again_counts_once(study):
    study = add_diagnostics(study, "imd", Diagnostic.warning("undersampled_subsystem", "First."))
    study = add_diagnostics(study, "stage", Diagnostic.warning("undersampled_subsystem", "Other words.", "And 3 more."))
    assert (judge(study).doubts, judge(study).remarks) == (["First."], [])


def test_coupling_is_a_note_without_a_product_model(study):
    study = add_diagnostics(study, "partition", Diagnostic.warning("coupled_subsystems", "Coupled."))
    study = replace(study, decomposition=replace(study.decomposition, imd=None))
    assert get_severities(study) == [("no_kinetics", "warning"), ("coupled_subsystems", "note")]


def test_global_model_of_one_state_is_a_warning(study):
    msm = dm.fit_msm(dm.count_transitions(dm.from_arrays([np.zeros(50, int)]), 1))
    assert get_severities(replace(study, global_model=GlobalModelPart(msm))) == [("no_kinetics", "warning")]


def test_summary_has_each_code_once_with_its_highest_severity(study):
    note, first, second = (
        Diagnostic("skipped_files", severity, message)
        for severity, message in [("note", "Note."), ("warning", "First."), ("warning", "Second.")]
    )
    summary = build_summary(add_diagnostics(study, "data", note, first, second))
    assert summary["diagnostics"] == [{"code": "skipped_files", "severity": "warning", "message": "First."}]
    assert summary["warnings"] == ["First.", "Second.", "Note."]
