"""Diagnostics as Python warnings: categories, filtering, pickling, collection and attribution."""

import inspect
import pickle
import warnings
from typing import get_args

import pytest

from distmarkov.diagnostics import (
    WARNING_CATEGORIES,
    Code,
    ConvergenceWarning,
    Diagnostic,
    DistmarkovWarning,
    InputWarning,
    ModelWarning,
    ParameterWarning,
    SamplingWarning,
    collect_diagnostics,
    emit_warning,
    warn,
)

DIAGNOSTIC = Diagnostic.warning("not_converged", "EM stopped after 5 iterations.", "Raise max_iterations.", count=5)


def fit_with_warn():
    warn("not_converged", "EM stopped after 5 iterations.", "Raise max_iterations.", count=5)


def fit_with_emit_warning():
    emit_warning(DIAGNOSTIC)


@pytest.mark.parametrize(
    ("code", "category"),
    [
        ("skipped_files", InputWarning),
        ("insufficient_transitions", SamplingWarning),
        ("not_converged", ConvergenceWarning),
        ("chapman_kolmogorov_failed", ModelWarning),
        ("size_limit", ParameterWarning),
    ],
)
def test_warning_has_the_category_of_its_code(code, category):
    with pytest.warns(DistmarkovWarning) as records:
        warn(code, "Message.")
    assert [record.category for record in records] == [category]


def test_every_code_belongs_to_exactly_one_category():
    codes = [code for group in get_args(Code.__value__) for code in get_args(group.__value__)]
    assert sorted(codes) == sorted(WARNING_CATEGORIES)


def test_filter_on_a_subclass_does_not_affect_other_categories():
    with warnings.catch_warnings(action="error", category=DistmarkovWarning):
        warnings.simplefilter("ignore", SamplingWarning)
        warn("sparse_counts", "Ignored.")
        with pytest.raises(ConvergenceWarning):
            fit_with_warn()


def test_warning_exposes_its_diagnostic_and_prints_message_and_remedy():
    with pytest.warns(ConvergenceWarning) as records:
        fit_with_warn()
    warning = records[0].message
    assert warning.diagnostic == DIAGNOSTIC
    assert (warning.diagnostic.severity, warning.diagnostic.values) == ("warning", {"count": 5})
    assert str(warning) == "EM stopped after 5 iterations. Raise max_iterations."


def test_note_without_remedy_prints_only_its_message():
    note = Diagnostic.note("size_limit", "Only 3 sets were computed.")
    assert (note.severity, str(note)) == ("note", "Only 3 sets were computed.")


def test_equal_diagnostics_with_list_values_have_equal_hashes():
    assert len({Diagnostic.note("skipped_files", "Skipped.", paths=["a.xtc"]) for _ in range(2)}) == 1


def test_pickled_warning_preserves_category_and_diagnostic():
    warning = pickle.loads(pickle.dumps(ConvergenceWarning(DIAGNOSTIC)))
    assert (type(warning), warning.diagnostic) == (ConvergenceWarning, DIAGNOSTIC)


@pytest.mark.parametrize("fit", [fit_with_warn, fit_with_emit_warning])
def test_warning_is_attributed_to_the_caller_of_the_estimator(fit):
    with pytest.warns(ConvergenceWarning) as records:
        _, expected_line = fit(), inspect.currentframe().f_lineno
    assert (records[0].filename, records[0].lineno) == (__file__, expected_line)


@pytest.mark.parametrize("action", ["error", "ignore", "default"])
def test_collection_receives_every_diagnostic_regardless_of_filters(action):
    with warnings.catch_warnings(action=action), collect_diagnostics() as diagnostics:
        for _ in range(2):
            fit_with_warn()
    assert diagnostics == [DIAGNOSTIC] * 2


def test_collection_passes_other_warnings_through():
    with warnings.catch_warnings(record=True, action="always") as records, collect_diagnostics() as diagnostics:
        warnings.warn("Unrelated.", FutureWarning, stacklevel=1)
        fit_with_warn()
    assert ([record.category for record in records], diagnostics) == ([FutureWarning], [DIAGNOSTIC])


def test_nested_collection_receives_only_its_diagnostics():
    with collect_diagnostics() as outer:
        with collect_diagnostics() as inner:
            warn("sparse_counts", "Inner.")
        fit_with_warn()
    assert ([diagnostic.code for diagnostic in inner], outer) == (["sparse_counts"], [DIAGNOSTIC])


def test_collection_restores_the_warning_state_after_an_exception():
    expected = warnings.showwarning, list(warnings.filters)
    with pytest.raises(KeyError), collect_diagnostics():
        raise KeyError
    assert (warnings.showwarning, warnings.filters) == expected
