"""Diagnostics: problems with a result, as data that programs can test and filter.

No code reads the text of a diagnostic. Its `code` identifies the cause, and stays the same across releases.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

type Severity = Literal["warning", "note"]
type DiagnosticValue = bool | int | float | str | list[int] | list[float] | list[str] | None


class DistmarkovWarning(UserWarning):
    """Warn that a result was computed but has a problem.

    This is the base of all warnings of distmarkov. Filter by a subclass, or inspect `diagnostic`.
    """

    @property
    def diagnostic(self) -> Diagnostic:
        """Return the `Diagnostic` with the code, message, remedy and values of this warning."""
        diagnostic: Diagnostic = self.args[0]
        return diagnostic


class InputWarning(DistmarkovWarning):
    """Warn that source files or trajectories were skipped, split or repaired, or may be misread."""


class SamplingWarning(DistmarkovWarning):
    """Warn that the data has too few frames, transitions or folds for a quantity in the result."""


class ConvergenceWarning(DistmarkovWarning):
    """Warn that an iterative estimator reached its iteration limit."""


class ModelWarning(DistmarkovWarning):
    """Warn that a model failed a validation test, or is biased."""


class ParameterWarning(DistmarkovWarning):
    """Warn that a parameter value could not be applied as requested."""


type _InputCode = Literal[
    "source_files",
    "short_trajectories",
    "missing_files",
    "skipped_files",
    "duplicate_files",
    "incomplete_file",
    "suspect_time_stamps",
    "split_trajectory",
    "suspect_segments",
    "biased_simulation",
    "omitted_molecules",
]
type _SamplingCode = Literal[
    "insufficient_transitions",
    "insufficient_folds",
    "insufficient_frames",
    "disconnected_states",
    "sparse_counts",
    "trapped_states",
    "untestable_independence",
    "unstable_partition",
    "undersampled_subsystem",
    "one_way_transition",
    "extreme_reweighting",
]
type _ConvergenceCode = Literal["not_converged"]
type _ModelCode = Literal[
    "biased_measure",
    "latent_rank_sensitivity",
    "latent_rank_increased",
    "full_chain_preferred",
    "uninformative_test",
    "no_slow_process",
    "no_decomposition",
    "coupled_subsystems",
    "subsystem_lag_too_short",
    "no_global_model",
    "model_drift",
    "states_refitted",
    "lag_too_short",
    "lag_not_converged",
    "unresolved_processes",
    "no_kinetics",
    "chapman_kolmogorov_failed",
    "models_disagree",
    "biased_timescale",
    "driven_dynamics",
]
type _ParameterCode = Literal["fewer_than_requested", "empty_selection", "size_limit", "memory_oversubscribed"]
type Code = _InputCode | _SamplingCode | _ConvergenceCode | _ModelCode | _ParameterCode

WARNING_CATEGORIES: Mapping[str, type[DistmarkovWarning]] = {
    code: category
    for codes, category in [
        (_InputCode, InputWarning),
        (_SamplingCode, SamplingWarning),
        (_ConvergenceCode, ConvergenceWarning),
        (_ModelCode, ModelWarning),
        (_ParameterCode, ParameterWarning),
    ]
    for code in get_args(codes.__value__)
}


@dataclass(frozen=True)
class Diagnostic:
    """Describe one problem with a result.

    Attributes
    ----------
    code : str
        The stable identifier of the cause, such as ``"insufficient_transitions"``.
    severity : {"warning", "note"}
        A warning means that the result may be wrong. A note is information.
    message : str
        The description of the problem.
    remedy : str
        The recommended action; empty if there is none.
    values : mapping of str to JSON values
        The quantities that the message reports.
    """

    code: Code
    severity: Severity
    message: str
    remedy: str = ""
    values: Mapping[str, DiagnosticValue] = field(default_factory=dict, hash=False)

    @classmethod
    def warning(cls, code: Code, message: str, remedy: str = "", **values: DiagnosticValue) -> Self:
        """Create a diagnostic of severity "warning".

        Parameters
        ----------
        code, message, remedy : str
            The attributes of the same names.
        **values : JSON values
            The quantities that the message reports.

        Returns
        -------
        Diagnostic
            The new diagnostic.
        """
        return cls(code, "warning", message, remedy, values)

    @classmethod
    def note(cls, code: Code, message: str, remedy: str = "", **values: DiagnosticValue) -> Self:
        """Create a diagnostic of severity "note".

        Parameters
        ----------
        code, message, remedy : str
            The attributes of the same names.
        **values : JSON values
            The quantities that the message reports.

        Returns
        -------
        Diagnostic
            The new diagnostic.
        """
        return cls(code, "note", message, remedy, values)

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".rstrip()


def emit_warning(diagnostic: Diagnostic, *, stacklevel: int = 3) -> None:
    """Issue `diagnostic` as a Python warning of its code's category, attributed to the caller's caller."""
    # The diagnostic is the warning's only argument, so that it survives pickling and prints as its text.
    warnings.warn(WARNING_CATEGORIES[diagnostic.code](diagnostic), stacklevel=stacklevel)


def warn(code: Code, message: str, remedy: str = "", **values: DiagnosticValue) -> None:
    """Create a diagnostic of severity "warning" and issue it with `emit_warning`."""
    emit_warning(Diagnostic.warning(code, message, remedy, **values), stacklevel=4)


@contextmanager
def collect_diagnostics() -> Iterator[list[Diagnostic]]:
    """Yield a list that receives the diagnostics issued in the block. Other warnings are shown as usual."""
    diagnostics: list[Diagnostic] = []
    with warnings.catch_warnings(action="always", category=DistmarkovWarning):
        show_warning = warnings.showwarning

        def intercept_warning(message: Warning | str, *arguments: Any, **keywords: Any) -> None:
            if isinstance(message, DistmarkovWarning):
                diagnostics.append(message.diagnostic)
            else:
                show_warning(message, *arguments, **keywords)

        warnings.showwarning = intercept_warning
        yield diagnostics
