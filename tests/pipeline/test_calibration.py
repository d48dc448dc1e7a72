"""A seeded sample of the calibration benchmark, on a seed that it neither develops nor reports on."""

import numpy as np
import pytest

from benchmarks.calibration import MAX_ERROR, is_wrong, score_study

pytestmark = [pytest.mark.slow, pytest.mark.integration]


@pytest.mark.parametrize(
    ("family", "models"),
    [
        ("nuisance", {"msm"}),
        ("two_timescales", {"msm", "hmm"}),
        ("overlap", {"hmm"}),
        ("unassigned_barrier", {"msm"}),
        ("faint_process", {"hmm"}),
        ("driven_ring", {"msm"}),
    ],
)
def test_default_study_passes_with_the_exact_kinetics(family, models, tmp_path, no_figures):
    record = score_study(family, 1000, tmp_path)
    assert (record["warnings"], record["model"] in models) == ([], True)
    assert not is_wrong(record["timescales"][:1])
    for name in ("timescales", "populations", "mfpt"):
        assert np.median([ratio for ratio, _ in record[name]]) == pytest.approx(1, abs=MAX_ERROR)
    assert family != "two_timescales" or len(record["timescales"]) > 1


@pytest.mark.parametrize("family", ["few_transitions", "absorbing_set"])
def test_too_few_slow_events_are_reported_as_such(family, tmp_path, no_figures):
    assert score_study(family, 1000, tmp_path)["warnings"][0] == "insufficient_transitions"
