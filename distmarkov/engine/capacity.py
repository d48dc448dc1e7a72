"""The number of concurrent tasks, and the memory available to each."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from dask.system import CPU_COUNT
from dask.utils import format_bytes

from distmarkov.engine.cluster_monitor import get_workers, wrap_connection_errors
from distmarkov.engine.settings import get_setting, parse_memory
from distmarkov.errors import TooLargeError

# Dask's workers start to spill at 60% of their limit, which includes the memory of the loaded libraries.
_USABLE_MEMORY_FRACTION = 0.55
_LIBRARY_BYTES = 250 * 2**20
_DEFAULT_WORKER_BYTES = 2 * 2**30


def get_active_client() -> Any:
    """Return the current ``dask.distributed`` client or None, without importing distributed."""
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return sys.modules["distributed"].default_client()
    return None


@dataclass(frozen=True)
class Capacity:
    """The number of concurrent tasks (`n_slots`), and the memory limit of each in bytes."""

    n_slots: int
    task_bytes: int

    def require_memory(self, required_bytes: int, job: str, remedy: str) -> None:
        """Raise `TooLargeError` with `remedy` if each task of `job` needs more than `task_bytes`."""
        if required_bytes > self.task_bytes:
            raise TooLargeError(
                f"{job} needs {format_bytes(required_bytes)} in each task, and a task may use "
                f"{format_bytes(self.task_bytes)}. {remedy} Or give each worker more memory."
            )


def _compute_task_bytes(memory_limit: int, n_threads: int) -> int:
    return int(max(memory_limit * _USABLE_MEMORY_FRACTION - _LIBRARY_BYTES, memory_limit / 8)) // n_threads


def get_local_core_count() -> int:
    """Return the number of cores that this process's affinity, cgroup and Slurm allocation allow."""
    return min(int(CPU_COUNT), int(os.environ.get("SLURM_CPUS_ON_NODE") or CPU_COUNT))


@cache
def _read_cgroup_limits(root: Path = Path("/")) -> list[int]:
    """Read the memory limits of this process's control group and its ancestors, as Slurm and systemd set."""
    limits: list[int] = []
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            for ancestor in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    limits.append(int(Path(f"{root}/sys/fs/cgroup/{controllers}/{ancestor}/{file_name}").read_text()))
    return limits


def get_local_memory() -> int:
    """Return the bytes available to this process and its children, within any container or job limit."""
    per_cpu_total_mib = int(os.environ.get("SLURM_MEM_PER_CPU") or 0) * int(os.environ.get("SLURM_CPUS_ON_NODE") or 0)
    slurm_bytes = (int(os.environ.get("SLURM_MEM_PER_NODE") or 0) or per_cpu_total_mib) * 2**20
    return min(filter(None, [psutil.virtual_memory().total, slurm_bytes, *_read_cgroup_limits()]))


def get_capacity() -> Capacity:
    """Return the capacity of the active client's cluster, limited by its smallest worker, or else of this machine."""
    memory, n_workers = parse_memory(get_setting("memory") or 0), get_setting("workers")
    if (client := get_active_client()) is None:
        slots = n_workers or get_local_core_count()
        return Capacity(slots, _compute_task_bytes(memory or get_local_memory() // slots, 1))
    with wrap_connection_errors(client, "planning"):
        workers = get_workers(client).values()
    memory = memory or _DEFAULT_WORKER_BYTES
    task_sizes = [_compute_task_bytes(worker["memory_limit"] or memory, worker["nthreads"]) for worker in workers]
    # An adaptive cluster has no workers until it has tasks, so it is planned for at its configured size.
    slots = max(n_workers or 1, sum(worker["nthreads"] for worker in workers))
    return Capacity(slots, min(task_sizes, default=_compute_task_bytes(memory, 1)))
