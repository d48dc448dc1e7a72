"""A stage reads only what its key covers, and the cache recomputes it exactly when that changes."""

from dataclasses import replace

import numpy as np
import pytest

import distmarkov as dm
from distmarkov.diagnostics import warn
from distmarkov.pipeline.cache import StageCache
from distmarkov.pipeline.file import parse_pipeline
from distmarkov.pipeline.stage import Stage, StageContext, UndeclaredInputError, create_choice_stage
from distmarkov.pipeline.stages import STAGES
from distmarkov.storage.directory import StorageDirectory
from distmarkov.study.parameter_selection import Choice

SEED_STAGE = Stage("seed", lambda context: context.settings.model.seed, ("model.seed",))
DOUBLE_STAGE = Stage("double", lambda context: 2 * context[SEED_STAGE], (SEED_STAGE,))
ABSENT_STAGE = replace(DOUBLE_STAGE, name="absent", is_applicable=lambda context: False)
CHOICE_STAGE = create_choice_stage("n_clusters", lambda context: Choice(5, "Fixed."), (SEED_STAGE,))


@pytest.fixture
def run_stage(tmp_path):
    """Return a function that runs a stage after the stages above, and returns its result."""
    ens = dm.from_arrays([np.zeros((10, 1))], store=tmp_path / "ensemble.zarr")
    stores = StorageDirectory.from_location(tmp_path)

    def run_stage(last_stage, **model):
        context = StageContext(ens, parse_pipeline({"data": {"sources": "a"}, "model": model}, "the test"), stores)
        cache = StageCache(context, stores)
        for stage in (SEED_STAGE, DOUBLE_STAGE, ABSENT_STAGE, CHOICE_STAGE, last_stage):
            context.set_result(stage, cache.resolve(stage))
        return context.get_result(last_stage)

    return run_stage


@pytest.mark.parametrize(
    "read",
    [
        lambda context: context[SEED_STAGE],
        lambda context: context.get(SEED_STAGE),
        lambda context: context.has(SEED_STAGE),
        lambda context: context.settings.model.seed,
    ],
    ids=["getitem", "get", "has", "setting"],
)
@pytest.mark.parametrize(
    "inputs",
    [(), ("model.n_samples",), (ABSENT_STAGE,), (CHOICE_STAGE,)],
    ids=["nothing", "other_setting", "through_absent_stage", "through_choice"],
)
def test_rejects_read_that_the_key_does_not_cover(run_stage, read, inputs):
    with pytest.raises(UndeclaredInputError, match=r"'reader' reads '(model\.)?seed'"):
        run_stage(Stage("reader", read, inputs))


def test_indirect_input_is_readable_and_invalidates_the_stage(run_stage):
    stage = Stage("reader", lambda context: context[SEED_STAGE] + context.settings.model.seed, (DOUBLE_STAGE,))
    results = [run_stage(stage, seed=1), run_stage(stage, seed=1, n_samples=50), run_stage(stage, seed=2)]
    assert [(result.status, result.value) for result in results] == [("done", 2), ("reused", 2), ("done", 4)]


def test_equal_choice_does_not_invalidate_downstream_stages(run_stage):
    stage = Stage("reader", lambda context: context[CHOICE_STAGE].value, (CHOICE_STAGE,))
    results = [
        run_stage(stage),
        run_stage(stage, seed=1),
        run_stage(stage, n_clusters=5),
        run_stage(stage, n_clusters=6),
    ]
    assert [result.status for result in results] == ["done", "reused", "reused", "done"]


def test_reused_stage_has_its_original_diagnostics(run_stage):
    stage = Stage("reader", lambda context: warn("not_converged", "Message.", "Remedy.", n_steps=3))
    expected = [dm.Diagnostic.warning("not_converged", "Message.", "Remedy.", n_steps=3)]
    assert run_stage(stage).diagnostics == run_stage(stage).diagnostics == expected


def test_stages_have_unique_names_and_follow_their_inputs():
    assert len({stage.name for stage in STAGES}) == len(STAGES)
    for index, stage in enumerate(STAGES):
        assert {item for item in stage.inputs if isinstance(item, Stage)} <= set(STAGES[:index])
