"""Starting or connecting to a cluster for the duration of a ``with`` block."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dask.config
import psutil

from distmarkov.diagnostics import warn
from distmarkov.engine.capacity import get_local_core_count, get_local_memory
from distmarkov.engine.cluster_monitor import ClusterMonitor, Workers, wrap_connection_errors
from distmarkov.engine.clusters.checks import WorkerChecks, create_probes
from distmarkov.engine.clusters.settings import QUEUE_CLASS_PREFIXES, ClusterSettings
from distmarkov.engine.clusters.tls import build_patch_script, patch_ssl
from distmarkov.engine.settings import configure, parse_memory
from distmarkov.errors import DistmarkovError, WorkerLostError
from distmarkov.storage.directory import Location

if TYPE_CHECKING:
    from distributed import Client, LocalCluster, Security

_log = logging.getLogger("distmarkov")
_monitors: dict[str, ClusterMonitor] = {}  # by client ID

_EXTERNAL_CLIENT_TIMEOUT_SECONDS = 3600.0  # its workers may be waiting in a batch queue
# By default Dask's workers return every freed block to the system, and incur a page fault on each reuse.
_ALLOCATOR_CONFIG = {
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**27,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
}


def get_monitor(client: Client) -> ClusterMonitor:
    """Return the monitor of `client`. For a client that `connect` did not create, create one that checks versions."""
    if client.id not in _monitors:
        monitor = ClusterMonitor(client, _EXTERNAL_CLIENT_TIMEOUT_SECONDS, [WorkerChecks(client, (), [])])
        monitor.poll_workers()
        for client_id in [key for key, other in _monitors.items() if other.client.status == "closed"]:
            del _monitors[client_id]
        _monitors[client.id] = monitor
    return _monitors[client.id]


def _count_local_workers(settings: ClusterSettings) -> int:
    """Return ``settings.workers``, or by default the most workers that the cores and memory allow."""
    max_workers = get_local_memory() // parse_memory(settings.memory or 1)
    return settings.workers or max(1, min(get_local_core_count(), max_workers))


def configure_planning(settings: ClusterSettings) -> AbstractContextManager[object]:
    """Plan passes for a cluster at its maximum size, without starting it.

    Parameters
    ----------
    settings : ClusterSettings
        The cluster to plan for.

    Returns
    -------
    context manager
        Restores the previous configuration on exit.
    """
    if settings.kind != "local":
        return configure(workers=settings.max_workers or settings.initial_workers, memory=settings.memory)
    is_default = not settings.workers and not settings.memory
    return configure(workers=None if is_default else _count_local_workers(settings), memory=settings.memory)


@contextmanager
def connect(
    settings: ClusterSettings, paths: Iterable[Location] = (), *, outputs: Iterable[Location] = ()
) -> Iterator[Client | None]:
    """Run the work of a ``with`` block on a cluster, and shut down everything that was started for it.

    Each worker is checked for the same code and file access as this process, before any work or when it joins.

    Parameters
    ----------
    settings : ClusterSettings
        The cluster to start or connect to.
    paths : iterable of str or path-like
        Files, directories and URLs that workers must be able to read.
    outputs : iterable of str or path-like
        Directories and URLs that both the workers and this process must be able to write to.

    Yields
    ------
    distributed.Client or None
        The client, or None if the work runs on local cores without one.

    Raises
    ------
    DistmarkovError
        If the cluster cannot be started or reached, or a worker fails a check.
    WorkerLostError
        If too few workers connect within ``settings.wait``.
    """
    with ExitStack() as stack:
        stack.enter_context(configure_planning(settings))
        probes = stack.enter_context(create_probes(outputs, include_local=settings.kind != "local"))
        if settings.kind == "local" and not settings.memory:
            yield None
            return
        client, checks = _start_client(settings, stack)
        if settings.kind != "local":
            checks.append(WorkerChecks(client, paths, probes))
        monitor = _monitors[client.id] = ClusterMonitor(client, settings.wait_seconds, checks)
        stack.callback(_monitors.pop, client.id, None)
        with wrap_connection_errors(client, "startup"):
            # A queue may start jobs hours apart, so work begins with the first worker.
            required_counts = {"local": _count_local_workers(settings), "scheduler": settings.workers or 1}
            n_workers = monitor.wait_for_workers(required_counts.get(settings.kind, 1))
        _log.info("Connected to %s, with %d workers", client.scheduler.address, n_workers)
        yield client


def _start_client(settings: ClusterSettings, stack: ExitStack) -> tuple[Client, list[Callable[[Workers], None]]]:
    """Return a client, and the functions to call periodically with its workers to maintain the cluster."""
    from distributed import Client

    patch_ssl()  # for the client, and for the scheduler and nannies that run in this process
    # A worker can be killed for reasons unrelated to its task, so a task fails only after several worker deaths.
    stack.enter_context(dask.config.set({"distributed.scheduler.allowed-failures": 5}))
    # Bootstrap tasks embed their counts, and users cannot act on Dask's warning about large graphs.
    stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 GB"}))
    if settings.kind == "local":
        return stack.enter_context(Client(stack.enter_context(_start_local_cluster(settings)))), []
    if settings.kind in QUEUE_CLASS_PREFIXES:
        from distmarkov.engine.clusters.queues import start_queue_cluster

        queue = stack.enter_context(start_queue_cluster(settings))
        return stack.enter_context(Client(queue.cluster)), [queue.maintain_jobs]
    if settings.kind == "kubernetes":
        from distmarkov.engine.clusters.kubernetes import start_kubernetes_cluster

        return stack.enter_context(_connect_to_scheduler(*stack.enter_context(start_kubernetes_cluster(settings)))), []
    return stack.enter_context(_connect_to_scheduler(*_load_address_and_security(settings))), []


def _kill_process(process: Any) -> None:
    with suppress(psutil.NoSuchProcess):
        psutil.Process(process.pid).kill()


@contextmanager
def _start_local_cluster(settings: ClusterSettings) -> Iterator[LocalCluster]:
    from distributed import LocalCluster
    from loky.backend.process import LokyProcess

    # Dask kills a worker that is slow to stop, and the kill method that loky's processes inherit does not work.
    LokyProcess.kill = _kill_process
    workers, memory = _count_local_workers(settings), parse_memory(settings.memory or 0)
    if workers * memory > (available_bytes := get_local_memory()):
        message = f"workers={workers} times memory={settings.memory!r} exceeds the free {available_bytes / 1e9:.1f} GB."
        values = {"workers": workers, "worker_bytes": memory, "available_bytes": available_bytes}
        warn("memory_oversubscribed", message, "Lower workers or memory.", **values)
    # loky's processes do not import the user's script again, so it needs no __main__ guard.
    with dask.config.set({"distributed.worker.multiprocessing-method": "loky", **_ALLOCATOR_CONFIG}):
        try:
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                memory_limit=memory,
                host="127.0.0.1",
                # Any client of a scheduler can run code, and every user of a machine can connect over loopback.
                security=True,
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
                # Ctrl-C reaches every process of a terminal. Only the driver should handle it.
                preload=["import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)", build_patch_script()],
            )
        except RuntimeError as error:
            raise WorkerLostError(f"The local workers did not start: {error.__cause__ or error}. Run again.") from error
        with cluster:
            yield cluster


def _load_address_and_security(settings: ClusterSettings) -> tuple[str, Security]:
    from distributed import Security

    address = str(settings.scheduler)
    paths = settings.tls_ca_file, settings.tls_cert, settings.tls_key
    names = "tls_ca_file", "tls_client_cert", "tls_client_key"
    security = Security(**{name: path for name, path in zip(names, paths, strict=True) if path})
    has_certificate = bool(security.tls_ca_file and security.tls_client_cert)
    if "://" not in address:
        address = f"{'tls' if has_certificate else 'tcp'}://{address}"
    if address.startswith("tls://") and not has_certificate:
        raise DistmarkovError(
            f"The scheduler at {address} requires TLS, and no certificate was given. "
            "Set tls_ca_file, tls_cert and tls_key under [cluster]."
        )
    for path in filter(None, paths):
        if not Path(path).is_file():
            raise DistmarkovError(f"There is no TLS file {path}. Check tls_ca_file, tls_cert and tls_key.")
    try:
        security.get_connection_args("client")
    except OSError as error:
        raise DistmarkovError(
            f"The TLS files cannot be used: {error}. Expected PEM files, and a key that belongs to the certificate."
        ) from error
    return address, security


def _connect_to_scheduler(address: str, security: Security) -> Client:
    from distributed import Client

    try:
        return Client(address, security=security)
    except (OSError, RuntimeError) as error:
        raise DistmarkovError(
            f"Could not connect to the scheduler at {address}: {error.__cause__ or error}. Check that it is running "
            "and can be reached from here, whether it uses tls:// or tcp://, and that it trusts this certificate."
        ) from error
