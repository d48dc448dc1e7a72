"""Conversions of stored results from one schema version to the next.

They work on stored keys, and never change once released. Format version 1 stored warnings as text, so this is
the only module that reads the text of a message.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from distmarkov.diagnostics import Code, Diagnostic

# The first pattern that matches a message of format version 1 gives its code.
_VERSION_1_CODES: dict[str, Code] = {
    r"^The system does not decompose cleanly|^On held-out data": "coupled_subsystems",
    r"^The system does not decompose": "no_decomposition",
    r"^The data is too short to tell whether": "untestable_independence",
    r"^The data is too short to tell slow|^No frame is in the states": "insufficient_frames",
    r"^The subsystems of .* change when": "unstable_partition",
    r"^No site has a slow process": "no_slow_process",
    r"has timescales that still rise beyond": "subsystem_lag_too_short",
    r"is undersampled: |never leaves one state": "undersampled_subsystem",
    r"^(A trap holds|[\d,]+ traps hold)": "trapped_states",
    r"are not connected both ways|are outside the main connected set": "disconnected_states",
    r"^The states are thinly sampled|^The counts are too sparse": "sparse_counts",
    r"^K is \d+, although": "latent_rank_increased",
    r"^The measure depends on K": "latent_rank_sensitivity",
    r"^The full chain predicts": "full_chain_preferred",
    r"^The measure is biased": "biased_measure",
    r"^The search for K ended|get no error bars": "size_limit",
    r"^There are no error bars|^The counts had too few folds|^There is only one fold": "insufficient_folds",
    r"was still improving|had not converged": "not_converged",
    r"were asked for, but|^The data has only .* distinct frames|^No state belongs mostly": "fewer_than_requested",
    r"so the test cannot fail": "uninformative_test",
    r"^The kept \w+ do(es)? not fit": "model_drift",
    r"^The states were fitted afresh": "states_refitted",
    r"^The sites' states have too many combinations": "no_global_model",
    r"trajectories are no longer than the lag": "short_trajectories",
    r"^target has states|have no atoms of their own": "empty_selection",
}
_LATENT_WARNING = re.compile(r"A trap holds|[\d,]+ traps hold|Latent states with|\w+ was still|The measure is biased")
_STUDY_PART_KEYS = {
    "data": ("study.Data", ["kind", "n_columns", "n_sites", "n_files", "notes", "skipped"]),
    "state_space": ("study.StateSpace", ["reduction", "projection", "kmeans"]),
    "global_model": ("study.GlobalModel", ["msm", "implied_timescales", "sets", "bootstrap", "ck_test", "flux"]),
    "latent_model": ("study.LatentModel", []),
    "decomposition": ("study.Decomposition", ["dependency", "partition", "imd"]),
    "frames": ("study.Frames", ["landscape", "traces", "secondary_structure", "set_frames", "restarts"]),
}


@dataclass(frozen=True)
class StoredResult:
    """Represent a nested result that a migration creates, by its tag and its stored members of schema version 1."""

    tag: str
    members: dict[str, Any]


def convert_messages(messages: Iterable[str]) -> list[Diagnostic]:
    """Convert messages of format version 1 to diagnostics. Those of no known pattern are about source files."""

    def find_code(message: str) -> Code:
        return next((code for key, code in _VERSION_1_CODES.items() if re.search(key, message)), "source_files")

    return [Diagnostic.warning(find_code(message), message) for message in messages]


def migrate_warnings(members: dict[str, Any], is_warning: Callable[[Diagnostic], object] = bool) -> dict[str, Any]:
    """Replace the messages under "warnings" by "diagnostics". Those that fail `is_warning` become notes."""
    members = dict(members)
    diagnostics = convert_messages(members.pop("warnings"))
    members["diagnostics"] = [item if is_warning(item) else replace(item, severity="note") for item in diagnostics]
    return members


def migrate_partition_warnings(members: dict[str, Any]) -> dict[str, Any]:
    """Convert a partition's messages, of which only a coupling between subsystems is a warning."""
    return migrate_warnings(members, lambda diagnostic: diagnostic.code == "coupled_subsystems")


def migrate_latent_warnings(members: dict[str, Any]) -> dict[str, Any]:
    """Convert a latent model's messages, of which those that its fit issued are warnings."""
    return migrate_warnings(members, lambda diagnostic: _LATENT_WARNING.match(diagnostic.message))


def _convert_to_kinetics(lag: int, global_model: dict[str, Any]) -> StoredResult:
    """Return the kinetics that a study of format version 1 reported: its MSM's, with whole sets as cores."""
    bootstrap, unknown = global_model["bootstrap"], global_model["bootstrap"].mfpt.estimate * float("nan")
    members = {
        "model": "msm",
        "reason": "The release that fitted this study always reported its Markov state model.",
        "lag": lag,
        "time_unit": bootstrap.time_unit,
        "timescales": bootstrap.timescales,
        "timescale_samples": bootstrap.timescales.estimate[None][:0],
        "model_sets": global_model["sets"],
        "set_states": bootstrap.sets,
        "core_states": bootstrap.sets,
        "populations": bootstrap.set_populations,
        "mfpt": bootstrap.mfpt,
        "rates": replace(bootstrap.mfpt, estimate=unknown, lower=unknown, upper=unknown),
        "process_transitions": bootstrap.evidence.process_transitions,
        "set_transitions": bootstrap.evidence.set_transitions,
        "flux": global_model["flux"],
        "ck_test": global_model["ck_test"],
    }
    return StoredResult("study.Kinetics", members)


def migrate_study_to_parts(members: dict[str, Any]) -> dict[str, Any]:
    """Group the members of a study into parts, and convert its messages to diagnostics."""
    members = dict(members)
    parts = {name: {key: members.pop(key) for key in keys} for name, (_, keys) in _STUDY_PART_KEYS.items()}
    parts["data"]["diagnostics"] = convert_messages(members.pop("data_warnings"))
    parts["state_space"]["drift"] = convert_messages(members.pop("misfits"))
    parts["decomposition"]["validation"] = members.pop("imd_validation")
    parts["latent_model"] = {key: members.pop(f"latent_{key}", None) for key in ("bootstrap", "ck_test")}
    parts["latent_model"]["model"] = members.pop("latent")
    members["stage_diagnostics"] = convert_messages(members.pop("warnings"))
    if parts["global_model"]["bootstrap"]:
        members["kinetics"] = _convert_to_kinetics(members["lag"], parts["global_model"])
    return members | {name: StoredResult(tag, parts[name]) for name, (tag, _) in _STUDY_PART_KEYS.items()}


def migrate_stage_record(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a stage's cache record of format version 1, and return any other unchanged."""
    if "warnings" not in record:
        return record
    if isinstance(record["value"], tuple):  # an automatic choice
        value, reason = record["value"]
        record = record | {"value": {"value": value, "reason": reason}}
    return migrate_warnings(record)
