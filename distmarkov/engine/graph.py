"""Task graphs: independent tasks whose values are merged in a tree and finalized on a worker.

A task is a `functools.partial` of a module-level function. It may run twice, so its writes must be
idempotent, and it must not call the engine.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import batched
from typing import Any
from uuid import uuid4

from dask.task_spec import Task, TaskRef

from distmarkov.engine.schedulers import execute_graph, submit_tasks

_FAN_IN = 2  # a merge holds all its inputs at once, and a statistic can be large


@dataclass(frozen=True)
class Reduction[T]:
    """Tasks whose values are merged in order, with an optional final step on a worker.

    `merge` is associative and mutates neither operand. Only the value that `finalize` returns is sent to the driver.
    """

    tasks: Sequence[partial[T]]
    merge: Callable[[T, T], T]
    finalize: Callable[[T], Any] | None = None


def _merge_values[T](merge: Callable[[T, T], T], finalize: Callable[[T], Any] | None, *values: T) -> Any:
    value = reduce(merge, values)
    return value if finalize is None else finalize(value)


def _call_and_finalize(finalize: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return finalize(function(*args, **kwargs))


def run_reductions(reductions: Sequence[Reduction[Any]], label: str, *, processes: bool = False) -> list[Any]:
    """Run several reductions as one graph, and return the value of each.

    The graph runs on the active ``dask.distributed`` client, or else on local threads; `processes`
    asks for local processes instead, for tasks that hold the GIL.
    """
    name = f"{label.replace(' ', '_')}-{uuid4().hex}"
    graph: dict[Any, Task] = {}
    roots = []

    def add_task(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        key = (name, len(graph))
        graph[key] = Task(key, function, *args, **kwargs)
        return key

    for reduction in reductions:
        tasks = reduction.tasks
        if len(tasks) == 1 and reduction.finalize is not None:
            tasks = [
                partial(_call_and_finalize, reduction.finalize, tasks[0].func, *tasks[0].args, **tasks[0].keywords)
            ]
        level = [add_task(task.func, *task.args, **task.keywords) for task in tasks]
        while len(level) > 1:
            finalize = reduction.finalize if len(level) <= _FAN_IN else None
            add_merge = partial(add_task, _merge_values, reduction.merge, finalize)
            groups = batched(level, _FAN_IN, strict=False)
            level = [add_merge(*map(TaskRef, keys)) if len(keys) > 1 else keys[0] for keys in groups]
        roots += level
    return execute_graph(graph, roots, label, processes=processes) if graph else []


def reduce_tasks[T](
    tasks: Sequence[partial[T]], merge: Callable[[T, T], T], label: str, *, processes: bool = False
) -> T:
    """Run one or more `tasks` and return their merged value."""
    value: T = run_reductions([Reduction(tasks, merge)], label, processes=processes)[0]
    return value


def map_tasks[T](tasks: Sequence[partial[T]], label: str, *, processes: bool = False) -> list[T]:
    """Run `tasks` and return their values in order."""
    return run_reductions([Reduction([task], lambda value, _: value) for task in tasks], label, processes=processes)


def _call_all[T](calls: Sequence[partial[T]]) -> list[T]:
    return [call() for call in calls]


def map_batched[T](calls: Sequence[partial[T]], n_tasks: int, label: str) -> list[T]:
    """Distribute `calls` round-robin among `n_tasks` tasks (at least one), and return their values in order."""
    n_tasks = max(1, min(len(calls), n_tasks))
    batches = map_tasks([partial(_call_all, calls[first::n_tasks]) for first in range(n_tasks)], label)
    return [batches[index % n_tasks][index // n_tasks] for index in range(len(calls))]


def persist_tasks(tasks: Sequence[partial[Any]], label: str) -> list[Any]:
    """Run `tasks` and return handles to their values, which stay on the workers for repeated use.

    A later task that has a handle as an argument receives the value. The scheduler retains the tasks, so it
    recomputes a value that is lost with its worker. A value is released with its handle.
    """
    return submit_tasks(tasks, label) or map_tasks(tasks, label)
