"""Execution of a graph on a ``dask.distributed`` client, on local threads or on local processes."""

import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import cycle
from typing import Any
from uuid import uuid4

import dask.config
import dask.local
from threadpoolctl import ThreadpoolController

from distmarkov.engine.capacity import get_active_client, get_capacity
from distmarkov.engine.cluster_monitor import wrap_connection_errors
from distmarkov.engine.progress import track_progress
from distmarkov.errors import WorkerLostError

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
# In-memory data is embedded in its tasks on purpose: scattered data would be lost with its worker.
_LARGE_GRAPH_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1 PB"}
_WORKER_DIED_MESSAGE = "A worker died during {label}: it ran out of memory, was killed, or crashed on a source file."


type _Graph = Mapping[Any, Any]


def execute_graph(graph: _Graph, roots: list[Any], label: str, *, processes: bool) -> list[Any]:
    """Run `graph` and return the values of the keys `roots`. Without a client, `processes` selects processes."""
    client = get_active_client()
    with track_progress(label, len(graph)) as on_task_done:
        if client is not None:
            return _run_on_client(client, graph, roots, label, on_task_done)
        callbacks = [(None, None, None, lambda *_: on_task_done(), None)]
        if processes:
            return _run_on_processes(graph, roots, label, callbacks)
        return _run_on_threads(graph, roots, callbacks)


def submit_tasks(tasks: Sequence[partial[Any]], label: str) -> list[Any] | None:
    """Submit `tasks` to the active client and return their futures, or None if there is no client."""
    client = get_active_client()
    if client is None:
        return None
    name = f"{label.replace(' ', '_')}-{uuid4().hex}"
    # Without placement hints, the scheduler may run these tasks, and all that depend on them, on one worker.
    hints = cycle([{"workers": [worker], "allow_other_workers": True} for worker in sorted(client.nthreads())] or [{}])
    with dask.config.set(_LARGE_GRAPH_CONFIG):
        return [client.submit(task, key=(name, i), **next(hints)) for i, task in enumerate(tasks)]


@lru_cache(maxsize=2)
def _get_thread_controller(_scipy_loaded: bool) -> Any:
    # Finding the BLAS libraries takes milliseconds. SciPy bundles another, so search again once it is loaded.
    return ThreadpoolController()


def limit_blas_threads() -> Any:
    """Return a context manager that restricts BLAS and OpenMP to the calling thread."""
    return _get_thread_controller("scipy.linalg" in sys.modules).limit(limits=1)


def _run_on_threads(graph: _Graph, roots: list[Any], callbacks: list[Any]) -> list[Any]:
    slots = get_capacity().n_slots
    with limit_blas_threads():
        if len(graph) == 1 or slots == 1:
            return list(dask.local.get_sync(graph, roots, callbacks=callbacks))
        # Leaving the block waits for running tasks, so none is still writing when an error is raised.
        with ThreadPoolExecutor(slots, thread_name_prefix="distmarkov") as pool:
            return list(dask.local.get_async(pool.submit, slots, graph, roots, callbacks=callbacks))


def _run_on_processes(graph: _Graph, roots: list[Any], label: str, callbacks: list[Any]) -> list[Any]:
    # loky's processes do not import the user's script again, so it needs no __main__ guard.
    from loky import get_reusable_executor

    slots = get_capacity().n_slots
    # Ctrl-C reaches every process of a terminal. Only the driver should handle it.
    ignore_interrupts = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
    pool = get_reusable_executor(max_workers=slots, timeout=30, env=_SINGLE_THREAD_ENVIRONMENT, **ignore_interrupts)
    try:
        return list(dask.local.get_async(pool.submit, slots, graph, roots, callbacks=callbacks))
    except BrokenExecutor as error:
        raise WorkerLostError(_WORKER_DIED_MESSAGE.format(label=label)) from error
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise


def _run_on_client(
    client: Any, graph: _Graph, roots: list[Any], label: str, on_task_done: Callable[[], None]
) -> list[Any]:
    from distributed import KilledWorker, wait

    from distmarkov.engine.clusters.connection import get_monitor  # only needed with a client, and slow to import

    name, n_reported, can_query = next(iter(graph))[0], 0, True
    with wrap_connection_errors(client, label):
        monitor = get_monitor(client)
        with dask.config.set(_LARGE_GRAPH_CONFIG):
            futures = client.get(graph, roots, sync=False)
        try:
            while not any(future.status == "error" for future in futures):
                try:
                    wait(futures, timeout=1)
                    break
                except TimeoutError:
                    monitor.poll_workers()
                try:
                    n_completed = client.run_on_scheduler(_count_completed_tasks, name) if can_query else 0
                except ValueError:  # the scheduler blocks run_function, which only disables the progress bar
                    n_completed, can_query = 0, False
                for _ in range(n_completed - n_reported):
                    on_task_done()
                n_reported = max(n_reported, n_completed)
            if monitor.checks:  # check workers that joined during the run before using their values or errors
                monitor.poll_workers()
            return list(client.gather(futures))
        except KilledWorker as error:
            raise WorkerLostError(_WORKER_DIED_MESSAGE.format(label=label)) from error
        finally:
            for future in futures:
                future.release()


def _count_completed_tasks(name: str, dask_scheduler: Any) -> int:
    group = dask_scheduler.task_groups.get(name)
    return 0 if group is None else int(sum(group.states[state] for state in ("memory", "released", "forgotten")))
