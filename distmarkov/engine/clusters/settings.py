"""The ``[cluster]`` section of a pipeline file."""

import re
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, Self

from dask.utils import parse_bytes, parse_timedelta
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from distmarkov.errors import DistmarkovError

# The prefix of each queue's class in dask-jobqueue.
QUEUE_CLASS_PREFIXES = {name.lower(): name for name in ("SLURM", "PBS", "LSF", "SGE", "OAR", "Moab", "HTCondor")}

_TLS_FILES = ("tls_ca_file", "tls_cert", "tls_key")
_JOB_KEYS = {"workers", "memory", "max_workers", "workers_per_job", "interface", "job_folder", "options"}
_KEYS_BY_KIND = dict.fromkeys(QUEUE_CLASS_PREFIXES, _JOB_KEYS | {"queue", "account", "walltime"}) | {
    "htcondor": _JOB_KEYS,
    "local": {"workers", "memory"},
    "scheduler": {"scheduler", "memory", "workers", *_TLS_FILES},
    "kubernetes": {"workers", "memory", "image", "namespace", "options"},
}
_REQUIRED_KEYS_BY_KIND = {"local": set(), "scheduler": {"scheduler"}, "kubernetes": {"image", "memory"}}
_MIN_WORKER_BYTES = 400 * 10**6
# These values are unquoted in job scripts, so they must contain nothing that a shell or a directive interprets.
_SHELL_SAFE_PATTERN = r"^[\w.,:@/+=-]+$"


class ClusterSettings(BaseModel):
    """Specify where a study runs. The defaults use this machine's cores and start no server.

    Attributes
    ----------
    kind : {"local", "scheduler", "slurm", "pbs", "lsf", "sge", "oar", "moab", "htcondor", "kubernetes"}
        The type of cluster. By default "scheduler" if `scheduler` is set, and otherwise "local".
    workers : int or None
        The number of single-threaded workers. By default all local cores, or one job or pod. With `max_workers`
        it is the minimum, and with `scheduler` the number to wait for before work starts.
    max_workers : int or None
        The size to which a batch cluster grows while it has tasks.
    memory : str or None
        The memory of one worker, such as "4 GB". For local work it is enforced on worker processes.
    wait : str or None
        The timeout for a cluster without workers, such as "30 min".
    scheduler : str or None
        The address of a running Dask scheduler.
    tls_ca_file, tls_cert, tls_key : str or None
        The client's TLS files for that scheduler. By default those in Dask's configuration.
    workers_per_job : int or None
        The number of workers in each batch job. By default 1.
    queue, account, walltime : str or None
        The queue, account and time limit of each batch job.
    interface : str or None
        The network interface of a batch cluster, such as "ib0".
    job_folder : str or None
        The directory for keys and job logs, which compute nodes must share. By default under ``~/.cache``.
    image, namespace : str or None
        The container image of the pods, and their Kubernetes namespace.
    options : dict
        Keyword arguments of the queue's class in dask-jobqueue, or fields of a Kubernetes pod's ``spec``,
        with those of its container under ``container``.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    kind: Literal["local", "scheduler", "slurm", "pbs", "lsf", "sge", "oar", "moab", "htcondor", "kubernetes"] = "local"
    workers: int | None = Field(None, ge=1, le=10_000, strict=True)
    max_workers: int | None = Field(None, ge=1, le=10_000, strict=True)
    memory: str | None = None
    wait: str | None = None
    scheduler: str | None = None
    tls_ca_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    workers_per_job: int | None = Field(None, ge=1, le=1024, strict=True)
    queue: str | None = Field(None, pattern=_SHELL_SAFE_PATTERN)
    account: str | None = Field(None, pattern=_SHELL_SAFE_PATTERN)
    walltime: str | None = Field(None, pattern=_SHELL_SAFE_PATTERN)
    interface: str | None = Field(None, pattern=_SHELL_SAFE_PATTERN)
    job_folder: str | None = None
    image: str | None = Field(None, pattern=_SHELL_SAFE_PATTERN)
    namespace: str | None = Field(None, pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")
    options: dict[str, object] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _infer_kind(cls, data: Any) -> Any:
        return {"kind": "scheduler", **data} if isinstance(data, dict) and data.get("scheduler") else data

    @field_validator("memory")
    @classmethod
    def _validate_memory(cls, memory: str | None) -> str | None:
        if memory is not None and parse_bytes(memory) < _MIN_WORKER_BYTES:
            raise ValueError(f"a worker cannot start in {memory!r}; expected '400 MB' or more, with its unit")
        return memory

    @field_validator("wait")
    @classmethod
    def _validate_wait(cls, wait: str | None) -> str | None:
        try:
            parse_seconds(wait or 0)
        except DistmarkovError as error:
            raise ValueError(str(error)) from None
        return wait

    @field_validator("scheduler")
    @classmethod
    def _validate_scheduler(cls, address: str | None) -> str | None:
        if address is not None:
            scheme, _, host_and_port = address.rpartition("://")
            host, _, port = host_and_port.rpartition(":")
            if scheme not in ("", "tcp", "tls") or not host or "@" in host or not port.isdigit() or int(port) > 65535:
                raise ValueError("expected an address such as 'tls://host:8786', with no user name or password")
        return address

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        keys, allowed_keys = {name for name, value in self if value} - {"kind", "wait"}, _KEYS_BY_KIND[self.kind]
        if unused := ", ".join(sorted(keys - allowed_keys)):
            raise ValueError(f"kind={self.kind!r} has no use for {unused}; it takes {', '.join(sorted(allowed_keys))}")
        required_keys = _REQUIRED_KEYS_BY_KIND.get(self.kind, {"memory"})
        if keys & set(_TLS_FILES):
            required_keys = required_keys | {"tls_ca_file", "tls_cert"}  # the key may be in the certificate's file
            if str(self.scheduler).startswith("tcp://"):
                raise ValueError("TLS files are set for a tcp:// address, which is not encrypted; use tls://")
        if missing := sorted(required_keys - keys):
            raise ValueError(f"kind={self.kind!r} also needs {' and '.join(missing)}")
        if self.max_workers and self.max_workers < self.initial_workers:
            raise ValueError(f"max_workers={self.max_workers} must be at least the {self.initial_workers} that start")
        return self

    @property
    def initial_workers(self) -> int:
        """Return the initial size of a batch or Kubernetes cluster, rounded up to whole jobs."""
        workers_per_job = self.workers_per_job or 1
        return -(-(self.workers or 1) // workers_per_job) * workers_per_job

    @property
    def wait_seconds(self) -> float:
        """Return `wait` in seconds. The default is 12 hours for a batch queue, and otherwise 10 minutes."""
        return parse_seconds(self.wait or ("12 h" if self.kind in QUEUE_CLASS_PREFIXES else "10 min"))

    def resolve_paths(self, base: Path) -> Self:
        """Resolve the relative paths of the TLS files and `job_folder`.

        Parameters
        ----------
        base : pathlib.Path
            The directory of the pipeline file.

        Returns
        -------
        ClusterSettings
            A copy with absolute paths.
        """
        paths = {name: getattr(self, name) for name in (*_TLS_FILES, "job_folder")}
        paths = {name: str((base / Path(path).expanduser()).absolute()) for name, path in paths.items() if path}
        return self.model_copy(update=paths)


def parse_seconds(duration: str | float | timedelta) -> float:
    """Convert a wall-clock duration, such as ``"30 min"``, to seconds."""
    with suppress(KeyError, ValueError, IndexError, TypeError):
        # Dask accepts "m" and "minutes", but not "min".
        seconds = float(parse_timedelta(re.sub("min$", "m", duration) if isinstance(duration, str) else duration))
        if 0 <= seconds < 1e10:
            return seconds
    raise DistmarkovError(f"{duration!r} is not a length of time; expected one such as '90 s', '30 min' or '2 days'.")
