"""Workers as jobs of a batch system, through dask-jobqueue."""

import logging
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask.config

from distmarkov.engine.cluster_monitor import Workers
from distmarkov.engine.clusters.settings import QUEUE_CLASS_PREFIXES, ClusterSettings
from distmarkov.engine.clusters.tls import build_patch_script
from distmarkov.engine.settings import parse_memory
from distmarkov.errors import DistmarkovError, WorkerLostError
from distmarkov.storage.directory import StorageDirectory

_log = logging.getLogger("distmarkov")
_LOST_JOB_TIMEOUT_SECONDS = 60.0  # after this long without its workers, a job's node is assumed to have failed
_MAX_FAILED_STARTS = 3
# These are set here, so that the cluster is encrypted and has the planned size.
_RESERVED_OPTIONS = {"security", "protocol", "cores", "processes", "memory", "n_workers", "job_cls", "asynchronous"}


class QueueCluster:
    """A dask-jobqueue cluster whose jobs are replaced when they end, for example at their wall time."""

    def __init__(self, cluster: Any, log_directory: Path) -> None:
        self.cluster, self._log_directory = cluster, log_directory
        self._last_seen: dict[Any, float] = {}
        self._failed_starts = 0

    def maintain_jobs(self, workers: Workers) -> None:
        """Submit missing jobs. Raise if the queue rejects one, or if jobs repeatedly end without a worker."""
        names = {str(worker["name"]) for worker in workers.values()}
        try:
            self.cluster.sync(self._replace_ended_jobs, names | {name.rpartition("-")[0] for name in names})
        except (RuntimeError, OSError, ValueError) as error:
            reason = str(error).rpartition("stderr:")[2].strip() or str(error)
            remedy = "Check queue, account, walltime and memory."
            raise DistmarkovError(f"The batch system rejected a job: {reason}\n{remedy}") from error
        if workers:
            self._failed_starts = 0
        elif self._failed_starts >= _MAX_FAILED_STARTS:
            raise WorkerLostError(
                f"{self._failed_starts} batch jobs ended before their workers connected. Check that compute nodes "
                f"can run {sys.executable} and reach this machine (see cluster.interface). {self._read_log_tail()}"
            )

    async def _replace_ended_jobs(self, connected_names: set[str]) -> None:
        now = time.monotonic()
        for name, job in list(self.cluster.workers.items()):
            if name in connected_names:
                self._last_seen[job] = now
            elif job.end_marker.exists() or now - self._last_seen.get(job, now) > _LOST_JOB_TIMEOUT_SECONDS:
                self._failed_starts += self._last_seen.pop(job, None) is None
                self.cluster.workers.pop(name, None)
                await job.close()
        if self.cluster.worker_spec.keys() - self.cluster.workers.keys():
            await self.cluster

    def _read_log_tail(self) -> str:
        logs = [log for log in self._log_directory.glob("*") if log.is_file() and log.stat().st_size]
        if not logs:
            return f"They wrote no logs in {self._log_directory}."
        latest_log = max(logs, key=lambda log: log.stat().st_mtime)
        return "\n  ".join([f"{latest_log} ends with:", *latest_log.read_text(errors="replace").splitlines()[-5:]])


def _create_job_class(job_class: Any, directory: Path) -> Any:
    """Subclass `job_class` to create a marker file on exit, since dask-jobqueue never polls the queue."""
    from distributed.core import Status

    class JobWithEndMarker(job_class):  # type: ignore[misc]
        def __init__(self, *args: Any, job_script_prologue: list[str], **kwargs: Any) -> None:
            self.end_marker = directory / f"ended-{uuid4().hex}"
            prologue = [f"trap 'touch {self.end_marker}' EXIT", *job_script_prologue]
            super().__init__(*args, job_script_prologue=prologue, **kwargs)

        async def close(self) -> None:
            await super().close()
            self.status = Status.closed  # dask-jobqueue does not set it, and Dask asserts it for referenced jobs

    return JobWithEndMarker


@contextmanager
def _create_private_directory(settings: ClusterSettings) -> Iterator[Path]:
    """Yield a new directory with mode 0700. On failure its logs are retained; its keys are always deleted."""
    parent = StorageDirectory.from_location(settings.job_folder or "~/.cache/distmarkov/jobs")
    if shlex.quote(parent.url) != parent.url:
        raise DistmarkovError(
            f"The directory {parent.url!r} has characters, such as spaces, that job scripts cannot hold. "
            "Set job_folder under [cluster] to a plain path that compute nodes share."
        )
    with parent.wrap_errors("create a job directory"):
        Path(parent.url).mkdir(parents=True, exist_ok=True)
        directory = Path(tempfile.mkdtemp(prefix="run-", dir=parent.url))
    try:
        yield directory
    finally:
        for file in directory.glob("*.pem"):
            file.unlink()
    shutil.rmtree(directory, ignore_errors=True)  # a cancelled job may still be writing its log


def _create_security(directory: Path) -> Any:
    """Create a certificate and key in `directory` with mode 0600, and return Dask's security settings."""
    from distributed import Security

    temporary, cert, key = Security.temporary(), str(directory / "cert.pem"), str(directory / "key.pem")
    for path, text in ((cert, temporary.tls_worker_cert), (key, temporary.tls_worker_key)):
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
    roles = "client", "scheduler", "worker"
    files = {f"tls_{role}_cert": cert for role in roles} | {f"tls_{role}_key": key for role in roles}
    return Security(require_encryption=True, tls_ca_file=cert, **files)


def _write_preload(directory: Path) -> list[str]:
    """Write the TLS workaround to `directory`, and return the arguments that preload it in nannies and workers."""
    script = directory / "distmarkov_tls.py"
    script.write_text(build_patch_script(), "utf-8")
    # --preload replaces the preloads of Dask's configuration, so those are repeated.
    preloads = [*dask.config.get("distributed.worker.preload", []), str(script)]
    return ["--preload-nanny", str(script), *(item for name in preloads for item in ("--preload", shlex.quote(name)))]


def _build_cluster_options(settings: ClusterSettings, directory: Path) -> dict[str, Any]:
    """Build the keyword arguments of the queue's cluster class. The site's dask-jobqueue configuration adds others."""
    if reserved := sorted(_RESERVED_OPTIONS & settings.options.keys()):
        remedy = "Use workers, workers_per_job and memory; TLS is always on."
        raise DistmarkovError(f"cluster.options cannot set {', '.join(reserved)}. {remedy}")

    def get_option(name: str, default: Any) -> Any:
        return settings.options.get(name) or dask.config.get(f"jobqueue.{settings.kind}.{name}", None) or default

    for name in ("worker_extra_args", "job_script_prologue", "job_extra_directives"):
        if not isinstance(get_option(name, []), list):
            raise DistmarkovError(f"cluster.options.{name} has the wrong type; expected a list of strings.")
    workers_per_job = settings.workers_per_job or 1
    job_options = {name: getattr(settings, name) for name in ("queue", "account", "walltime", "interface")}
    if settings.kind in ("lsf", "sge", "oar"):
        job_options["project"] = job_options.pop("account")
    return {
        "job_name": "distmarkov",
        "log_directory": str(directory / "logs"),
        "python": shlex.quote(sys.executable),
        **({"disk": get_option("disk", "10 GB")} if settings.kind == "htcondor" else {}),
        **{name: value for name, value in job_options.items() if value},
        **settings.options,
        "cores": workers_per_job,
        "processes": workers_per_job,
        "memory": f"{workers_per_job * parse_memory(settings.memory or 0)} B",
        "security": _create_security(directory),
        "scheduler_options": {
            **get_option("scheduler_options", {}),
            "dashboard": False,
            "dashboard_address": "127.0.0.1:0",
        },
        "worker_extra_args": [
            *get_option("worker_extra_args", []),
            *("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
            *_write_preload(directory),
        ],
        "job_script_prologue": get_option("job_script_prologue", []),
        "silence_logs": "critical",
    }


@contextmanager
def start_queue_cluster(settings: ClusterSettings) -> Iterator[QueueCluster]:
    """Start a scheduler here and submit jobs for its workers. They are cancelled when the block ends."""
    try:
        import dask_jobqueue
    except ModuleNotFoundError:
        raise DistmarkovError(f"kind={settings.kind!r} needs dask-jobqueue. Run: pip install dask-jobqueue") from None
    cluster_class = getattr(dask_jobqueue, f"{QUEUE_CLASS_PREFIXES[settings.kind]}Cluster")
    if not shutil.which(submit_command := cluster_class.job_cls.submit_command.split()[0]):
        raise DistmarkovError(f"There is no {submit_command} command on PATH. Run this on a submit host of the queue.")
    with ExitStack() as stack:
        directory = stack.enter_context(_create_private_directory(settings))
        # Dask would cancel a job by name some time after losing its worker, which would cancel its replacement.
        stack.enter_context(dask.config.set({"distributed.deploy.lost-worker-timeout": "365 days"}))
        options = _build_cluster_options(settings, directory)
        job_class = _create_job_class(cluster_class.job_cls, directory)
        try:
            cluster = stack.enter_context(cluster_class(job_cls=job_class, **options))
        except (ValueError, TypeError, RuntimeError, OSError) as error:
            reason = str(error).partition(" Very likely")[0]
            raise DistmarkovError(f"Could not start the {settings.kind} cluster: {reason} Check [cluster].") from error
        _log.debug("Job script:\n%s", cluster.job_script())
        # Not through scale(), which submits in the background, where a rejection would only be logged.
        for _ in range(settings.initial_workers // options["processes"]):
            cluster.worker_spec.update(cluster.new_worker_spec())
        queue = QueueCluster(cluster, Path(options["log_directory"]))
        queue.maintain_jobs({})
        if settings.max_workers:
            # Queue waits are long, so idle workers are retained for a minute.
            max_workers = settings.max_workers // options["processes"] * options["processes"]
            cluster.adapt(minimum=settings.initial_workers, maximum=max_workers, interval="1s", wait_count=60)
        yield queue
