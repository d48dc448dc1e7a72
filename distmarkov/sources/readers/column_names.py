"""The names of time, index and bias columns, in tables and for the arrays of an archive."""

import re

import numpy as np

from distmarkov.arrays import Array

_UNIT_PATTERNS = {
    "fs": "fs|femtoseconds?",
    "ps": "ps|psec|picoseconds?",
    "ns": "ns|nsec|nanoseconds?",
    "us": "us|\N{GREEK SMALL LETTER MU}s|mus|microseconds?",
    "ms": "ms|milliseconds?",
    "s": "s|sec|seconds?",
}
_TIME_PATTERN = r"(?:(?:sim|simulation|simulated|md) ?)?time(?: ?stamps?)?"
INDEX_SUFFIX_PATTERN = r"(?: ?(?:index|idx|id|number|num|no|nr))?"
_INDEX_PATTERN = rf"(?:frame|time ?step|step|snapshot|row)s?{INDEX_SUFFIX_PATTERN}|index|unnamed 0(?: \d+)?"
# A non-zero value proves a bias. The first pattern matches PLUMED's components, and the second normalized names.
_PLUMED_EVIDENCE = re.compile(r"(?:^|[._])r?bias$|\.(?:force2|rct|work)$|\..*_work$", re.IGNORECASE)
_EVIDENCE = re.compile(
    r"(?:(?:metad|total|[uve]) ?)?bias(?: energy| potential)?|(?:restraint|umbrella|boost) (?:energy|potential)"
    r"|(?:restraint|umbrella|window) cent(?:er|re)|\d+ ref"
)
_PLUMED_AUXILIARY = re.compile(r"\.(?:zed|neff|nker|acc)$|\..*_(?:cntr|kappa)$", re.IGNORECASE)
_WEIGHT = re.compile(r"(?:log ?|frame )?weights?|logw")


def normalize_name(name: str) -> str:
    """Convert a column name to lower case, and remove its punctuation.

    >>> normalize_name("Time_[ns]"), normalize_name("timePs")
    ('time ns', 'time ps')
    """
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=ime)(?=[A-Z])", " ", name).casefold()))


def parse_time_unit(name: str) -> str | None:
    """Return the time unit at the end of `name`, or None if there is none or it is scaled, as in "Time (10 ps)".

    >>> [parse_time_unit(name) for name in ("Time (ns)", "t/ps", "time", "Time (10 ps)", "rate (1/ns)")]
    ['ns', 'ps', None, None, None]
    """
    if re.search(r"\d|\N{REPLACEMENT CHARACTER}|[(\[][^(\[]*/", name):
        return None
    last_word = normalize_name(name).rpartition(" ")[2]
    return next((unit for unit, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, last_word)), None)


def is_time_name(name: str) -> bool:
    """Test whether `name` unambiguously denotes the time of a frame."""
    base_name = normalize_name(re.split(r"[(\[]", name)[0])
    return re.fullmatch(rf"{_TIME_PATTERN}(?: in)?(?: (?:{'|'.join(_UNIT_PATTERNS.values())}))?", base_name) is not None


def is_index_name(name: str) -> bool:
    """Test whether `name` unambiguously denotes a frame, step or row index."""
    return re.fullmatch(_INDEX_PATTERN, normalize_name(name)) is not None


def is_time_or_index_name(name: str) -> bool:
    """Test whether `name` unambiguously denotes a time or an index."""
    return is_time_name(name) or is_index_name(name)


def is_possible_time_name(name: str) -> bool:
    """Test whether `name` denotes a time or an index, provided that its column increases."""
    pattern = r"\b(?:time|frame|step|index)\b|^(?:t|i|n|id|idx|no|nr)$"
    return parse_time_unit(name) is not None or re.search(pattern, normalize_name(name)) is not None


def find_bias_columns(names: list[str], values: Array, path: str) -> tuple[list[int], list[int]]:
    """Return the indices of the columns that describe a bias, and of those among them that prove one."""
    has_colvars_suffix = re.search(r"\.(?:traj|colvars)(?:\.[^/]*)?$", path, re.IGNORECASE)
    is_colvars = names[0] == "step" and (has_colvars_suffix or any(name.startswith(("x0_", "fa_")) for name in names))
    actions = {name.rpartition(".")[0] for name in names if re.search(r".\.(?:.*_|r)?bias$", name, re.IGNORECASE)}
    indices, evidence = [], []
    for index, name in enumerate(names):
        words, (prefix, _, variable) = normalize_name(re.split(r"[(\[]", name)[0]), name.partition("_")
        prefix = prefix if is_colvars and variable else ""
        is_energy = _PLUMED_EVIDENCE.search(name) or _EVIDENCE.fullmatch(words) or prefix in ("E", "W", "fa", "x0")
        is_weight = _WEIGHT.fullmatch(words)
        is_auxiliary = prefix in ("ft", "Ep", "Ek") or (prefix in ("r", "vr") and variable in names)
        if (
            is_energy
            or is_weight
            or is_auxiliary
            or _PLUMED_AUXILIARY.search(name)
            or name.rpartition(".")[0] in actions
        ):
            indices.append(index)
        if (is_energy or is_weight) and np.any(np.abs(values[:, index] - (values[0, index] if is_weight else 0)) > 0):
            evidence.append(index)
    return indices, evidence
