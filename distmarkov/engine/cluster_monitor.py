"""Monitoring of a Dask cluster, so that the loss of its workers or scheduler raises an error instead of hanging."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distmarkov.errors import WorkerLostError

if TYPE_CHECKING:
    from distributed import Client

type Workers = Mapping[str, Mapping[str, Any]]

_log = logging.getLogger("distmarkov")
_LOG_INTERVAL_SECONDS = 60.0


def get_workers(client: Client) -> Workers:
    """Return the scheduler's information on each worker, by address."""
    if client.status != "running":
        raise ConnectionError(f"the client is {client.status}")
    workers: Workers = client.sync(client.scheduler.identity, n_workers=-1)["workers"]
    return workers


@dataclass
class ClusterMonitor:
    """A client, the time that its cluster may lack workers, and the checks to call with its workers on each poll."""

    client: Client
    timeout_seconds: float
    checks: Sequence[Callable[[Workers], None]] = ()
    _shortage_start: float | None = field(default=None, init=False)
    _log_count: int = field(default=0, init=False)

    def poll_workers(self, min_workers: int = 1) -> int:
        """Run the checks and count the active workers. Raise after `timeout_seconds` below `min_workers`."""
        workers, now = get_workers(self.client), time.monotonic()
        for check in self.checks:
            check(workers)
        # A worker pauses near its memory limit, and never resumes if it has nothing to spill.
        n_active = sum(worker.get("status") != "paused" for worker in workers.values())
        if n_active >= min_workers:
            self._shortage_start, self._log_count = None, 0
        elif self._shortage_start is None:
            self._shortage_start = now
        elif (elapsed := now - self._shortage_start) > self.timeout_seconds:
            remedy = "Check that they start and can reach it, or raise wait under [cluster]."
            if n_paused := len(workers) - n_active:
                remedy = f"{n_paused} are paused at their memory limit: raise it."
            raise WorkerLostError(
                f"The scheduler at {self.client.scheduler.address} has had {n_active} workers for {elapsed:.0f} s; "
                f"expected at least {min_workers}. {remedy}"
            )
        elif elapsed > 5 + self._log_count * _LOG_INTERVAL_SECONDS:
            self._log_count += 1
            _log.info("Waiting for workers: %d of %d are connected", n_active, min_workers)
        return n_active

    def wait_for_workers(self, min_workers: int) -> int:
        """Wait until at least `min_workers` are active, and return their number."""
        placeholder = self.client.submit(int, pure=False)  # an adaptive cluster starts no worker until it has a task
        while (n_active := self.poll_workers(min_workers)) < min_workers:
            time.sleep(0.2)
        placeholder.release()
        return n_active


@contextmanager
def wrap_connection_errors(client: Client, label: str) -> Iterator[None]:
    """Convert the various exceptions that follow the loss of the scheduler to `WorkerLostError`."""
    from distributed.client import ClosedClientError
    from distributed.comm import CommClosedError

    try:
        yield
    except Exception as error:
        is_disconnected = isinstance(error, CancelledError | CommClosedError | ClosedClientError | ConnectionError)
        if is_disconnected or client.status != "running":
            raise WorkerLostError(
                f"The connection to the Dask scheduler was lost during {label}. Committed data is intact. "
                "Restart the scheduler and repeat the run."
            ) from error
        raise
