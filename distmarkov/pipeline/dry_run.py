"""The plan of a run, as text."""

from typing import Any

from dask.utils import format_bytes
from rich import box
from rich.console import Console
from rich.table import Table

from distmarkov.diagnostics import Diagnostic
from distmarkov.engine.blocks import PassRequirements, plan_pass
from distmarkov.engine.capacity import get_capacity
from distmarkov.ensemble.frames import ReadCost
from distmarkov.ensemble.time import format_frames
from distmarkov.errors import format_count
from distmarkov.markov import default_lags
from distmarkov.markov.counting.counts import compute_counting_requirements
from distmarkov.pipeline.stage import Stage, StageContext
from distmarkov.pipeline.stages import STAGES, models, states
from distmarkov.projection.moments import create_moments_statistic
from distmarkov.study.parameter_selection import MAX_COMPONENTS, MAX_REDUCED_COLUMNS


def _estimate_column_count(context: StageContext, stage: Stage[Any]) -> int:
    """Return the number of columns that `stage` reads, or an upper bound if they are not computed yet."""
    if not isinstance(stage.frame_source, Stage) or context.get_result(stage.frame_source).status != "to run":
        return context.get_frames(stage.frame_source).n_columns
    bounds = {states.REDUCED_STAGE: MAX_REDUCED_COLUMNS, states.PROJECTED_STAGE: MAX_COMPONENTS, states.STATES_STAGE: 1}
    return bounds.get(stage.frame_source, len(context.ens.site_columns))


def _format_pass_cost(context: StageContext, stage: Stage[Any]) -> list[str]:
    """Format the bytes, the task count and the memory per task of one pass of `stage` over all frames."""
    if stage.frame_source is None or context.get_result(stage).status != "to run":
        return ["", "", ""]
    n_frames, n_columns = context.ens.n_frames, _estimate_column_count(context, stage)
    lag = states.get_lag(context) if context.get(states.LAG_STAGE) else 1
    requirements = PassRequirements(overlap=lag, frame_bytes=16 * n_columns)
    if stage is states.COVARIANCES_STAGE:
        requirements = create_moments_statistic([lag], n_columns).requirements
    elif stage is models.COUNTS_STAGE:  # about a dozen lags; those that do not fit in memory together take more passes
        max_lag = max(lag, default_lags(context.ens)[-1])
        requirements = compute_counting_requirements(n_frames, [max_lag], models.get_state_count(context))
    plan = plan_pass(n_frames, ReadCost(8 * n_columns), requirements, stage.name)
    task_count = -(-n_frames // plan.task_frames)
    return [format_bytes(4 * n_frames * n_columns), f"{task_count:,}", format_bytes(plan.task_bytes)]


def describe_plan(context: StageContext, frames_to_decode: int, diagnostics: list[Diagnostic]) -> str:
    """List the stages of a dry run, with the cost of one pass for each that would run."""
    ens, capacity = context.ens, get_capacity()
    table = Table("stage", "", "bytes a pass", "tasks", "memory a task", box=box.SIMPLE_HEAD)
    table.add_row("ingest", "to run" if frames_to_decode else "reused")
    for stage in STAGES:
        if (status := context.get_result(stage).status) != "absent":
            table.add_row(stage.label, status, *_format_pass_cost(context, stage))
    console = Console(width=100)
    with console.capture() as capture:
        console.print(table)
    lines = [
        f"{format_count(len(ens), 'trajectory')}, {format_frames(ens.n_frames, ens.dt)}, {ens.n_columns:,} columns",
        f"{frames_to_decode:,} frames to decode, {format_bytes(4 * frames_to_decode * ens.n_columns)} to store",
        f"{capacity.n_slots:,} tasks run at once, and each may use {format_bytes(capacity.task_bytes)} of memory",
        *ens.provenance.notes,
        *(f"warning: {diagnostic}" for diagnostic in diagnostics),
    ]
    return "\n".join([*lines, capture.get().rstrip()])
