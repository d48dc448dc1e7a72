"""A study's headline numbers, for ``summary.json``."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from distmarkov.diagnostics import Diagnostic
from distmarkov.errors import escape_surrogates
from distmarkov.study.kinetics import Kinetics
from distmarkov.study.study import Study
from distmarkov.study.verdict import judge


def convert_to_json(value: Any) -> Any:
    """Convert `value` to strict JSON: arrays become lists, and non-finite numbers become None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    if isinstance(value, str):
        return escape_surrogates(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _merge_diagnostics(diagnostics: list[Diagnostic]) -> list[dict[str, str]]:
    """Return one entry per code, with its first message of the highest severity. Warnings come first."""
    entries: dict[str, dict[str, str]] = {}
    for item in sorted(diagnostics, key=lambda item: item.severity != "warning"):
        entries.setdefault(item.code, {"code": item.code, "severity": item.severity, "message": item.message})
    return list(entries.values())


def _summarize_kinetics(kinetics: Kinetics | None) -> dict[str, Any]:
    entries: dict[str, Any] = {key: getattr(kinetics, key, None) for key in ("model", "reason", "subsystem")}
    entries["sets"] = kinetics.sets if kinetics else []
    for name in ("timescales", "populations", "mfpt", "rates"):
        for suffix, bound in (("", "estimate"), ("_lower", "lower"), ("_upper", "upper")):
            entries[name + suffix] = getattr(getattr(kinetics, name), bound) if kinetics else []
    return entries


def build_summary(study: Study) -> dict[str, Any]:
    """Build the summary. Every study has the same keys, and a missing value is empty or None."""
    msm, bootstrap, imd, latent = study.msm, study.bootstrap, study.imd, study.latent
    verdict, latent_part = judge(study), study.latent_model
    summary: dict[str, Any] = convert_to_json(
        {
            "verdict": "warning" if verdict.doubts else "ok",
            "n_trajectories": len(study.lengths),
            "n_frames": study.n_frames,
            "time_unit": study.time_unit,
            "dt": study.dt and study.dt.value,
            "lag": study.lag_time,
            "lag_frames": study.lag,
            "kinetics": _summarize_kinetics(study.kinetics),
            "msm": {
                "n_states": msm and len(msm.states),
                "timescales": bootstrap.timescales.estimate if bootstrap else [],
                "timescales_lower": bootstrap.timescales.lower if bootstrap else [],
                "timescales_upper": bootstrap.timescales.upper if bootstrap else [],
                "set_populations": bootstrap.set_populations.estimate if bootstrap else [],
                "ck_passed": study.ck_test and study.ck_test.passed,
            },
            "imd": {
                "subsystems": imd.subsystems if imd else [],
                "fast_sites": study.partition.fast_sites if study.partition else [],
                "timescales": imd.timescales() if imd else [],
            },
            "latent": {
                "n_latent": latent and latent.n_latent,
                "timescales": latent.timescales() if latent else [],
                "set_populations": latent_part.bootstrap.set_populations.estimate if latent_part.bootstrap else [],
                "ck_passed": latent_part.ck_test and latent_part.ck_test.passed,
            },
            "skipped": study.data.skipped,
            "warnings": [*verdict.doubts, *verdict.remarks],
            "diagnostics": _merge_diagnostics(verdict.diagnostics),
        }
    )
    return summary
