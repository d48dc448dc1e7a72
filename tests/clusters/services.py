"""Real servers for tests: a Dask scheduler with workers, S3 and Slurm. Each is private to the test that starts it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
DASHBOARD_FLAGS = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def find_program(name):
    """Return the path of a program that .ci/install-services installs, or skip the test if it is absent."""
    search_paths = [str(ROOT / ".tools/services/bin"), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(search_paths)) or pytest.skip(
        f"{name} is absent: run .ci/install-services"
    )


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, timeout_seconds=180):
    """Poll `condition` and return its first true value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition was still false at the timeout"
        time.sleep(0.02)
    return value


def get_process_tree(pid):
    """Return the process `pid` and its descendants."""
    with suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def get_listening_addresses(pid):
    """Return the TCP addresses on which the process `pid` or a descendant listens."""
    addresses = set()
    for process in get_process_tree(pid):
        with suppress(psutil.Error):
            addresses |= {
                connection.laddr
                for connection in process.net_connections("tcp")
                if connection.status == psutil.CONN_LISTEN
            }
    return addresses


@contextmanager
def start_process(command, log=os.devnull, **options):
    """Start `command`, and kill it and its descendants on exit."""
    with Path(log).open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        for member in get_process_tree(process.pid) if process.poll() is None else ():
            with suppress(psutil.Error):
                member.kill()
        process.wait()


def create_keys(directory):
    """Create a certificate and key with deploy/make-keys, and return them as cluster settings."""
    find_program("openssl")
    subprocess.run([ROOT / "deploy/make-keys", directory], check=True, capture_output=True)
    return {
        "tls_ca_file": f"{directory}/tls.crt",
        "tls_cert": f"{directory}/tls.crt",
        "tls_key": f"{directory}/tls.key",
    }


@dataclass
class Scheduler:
    """A `dask scheduler` process that uses TLS."""

    process: subprocess.Popen
    address: str
    keys: dict

    @property
    def settings(self):
        return {"scheduler": self.address, **self.keys}

    def start_worker(self, *, prefix=(), arguments=("--no-nanny",), **options):
        command = [
            *prefix,
            *_build_dask_command("worker", self.keys),
            self.address,
            "--nthreads",
            1,
            "--memory-limit",
            "2GB",
        ]
        return start_process([*command, *arguments], **options)


def _build_dask_command(role, keys):
    flags = [argument for name, path in keys.items() for argument in (f"--{name.replace('_', '-')}", path)]
    return [sys.executable, "-m", "dask", role, "--host", "127.0.0.1", *DASHBOARD_FLAGS, *flags]


@contextmanager
def start_scheduler(directory, arguments=(), **options):
    keys, file = create_keys(directory / "keys"), directory / "scheduler.json"
    command = [*_build_dask_command("scheduler", keys), "--port", 0, "--scheduler-file", file, *arguments]
    with start_process(command, directory / "scheduler.log", **options) as process:
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        yield Scheduler(process, json.loads(file.read_text())["address"], keys)


def get_tls_patch_status(client):
    """Return whether the scheduler, all nannies and all workers clear OpenSSL's error queue, by role."""
    is_patched = partial(eval, "hasattr(__import__('ssl').SSLSocket.read, 'clears_error_queue')", {})
    return {
        "scheduler": client.run_on_scheduler(is_patched),
        "nanny": set(client.run(is_patched, nanny=True).values()) == {True},
        "worker": set(client.run(is_patched).values()) == {True},
    }


def build_s3_environment(port, directory):
    """Return variables for dummy keys and a loopback endpoint, without the user's AWS files or instance metadata."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy-key-name",
        "AWS_SECRET_ACCESS_KEY": "dummy-key-secret",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(directory / "aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(directory / "aws-credentials"),
    }


@contextmanager
def start_s3_server(directory):
    """Start SeaweedFS with the bucket "studies", and yield the environment variables to connect to it."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    names = [f"-{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = find_free_ports(len(names))
    environment = build_s3_environment(ports[0], directory)
    command = [
        *(find_program("weed"), "server", f"-dir={directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
        *(
            "-master.telemetry=false",
            "-master.peers=none",
            "-s3.port.iceberg=0",
            "-master.volumeSizeLimitMB=256",
            "-volume.max=40",
        ),
        *(f"-{service}.localSocket={directory}/{service}.sock" for service in ("s3", "filer")),
        *(f"{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=environment["AWS_ENDPOINT_URL"],
        aws_access_key_id=environment["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=environment["AWS_SECRET_ACCESS_KEY"],
    )

    def create_bucket_if_listening():
        assert process.poll() is None, (directory / "s3.log").read_text()
        with suppress(BotoCoreError, ClientError):
            return any(
                address.port == ports[0] for address in get_listening_addresses(process.pid)
            ) and client.create_bucket(Bucket="studies")

    with start_process(command, directory / "s3.log", env=environment, cwd=directory) as process:
        wait_until(create_bucket_if_listening)
        assert {address.ip for address in get_listening_addresses(process.pid)} == {"127.0.0.1"}
        yield environment


def build_unshare_command(*kinds):
    """Return a command prefix that creates new namespaces, or skip the test if that is not permitted."""
    command = [find_program("unshare"), *(f"--{kind}" for kind in kinds)]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("creating namespaces requires root")
    return command


_SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=32 RealMemory=256000
PartitionName=short Nodes=localhost Default=YES
"""


def _find_process_id(pid, name):
    with suppress(psutil.Error):
        return next((process.pid for process in get_process_tree(pid) if process.name() == name), None)


@contextmanager
def start_slurm(directory):
    """Start one Slurm node in a loopback-only network namespace, and yield the command prefix that enters it."""
    munged, slurmctld, slurmd, ip = map(find_program, ["munged", "slurmctld", "slurmd", "ip"])
    (directory / "slurm.conf").write_text(_SLURM_CONF.format(directory=directory))
    (directory / "munge.key").touch(0o600)
    (directory / "munge.key").write_bytes(os.urandom(128))
    for name in ("state", "spool"):
        (directory / name).mkdir()
    # Slurm resolves no name on a machine whose only address is 127.0.0.1. In a PID namespace, all jobs are
    # killed when its first process exits.
    setup_script = (
        f"hostname localhost && {ip} link set lo up && {ip} address add 127.0.0.2/8 dev lo && sleep inf; exit"
    )
    with ExitStack() as stack:
        unshare = build_unshare_command("net", "uts", "pid", "fork", "mount-proc")
        namespace_process = stack.enter_context(start_process([*unshare, "bash", "-c", setup_script]))
        namespace_pid = wait_until(lambda: _find_process_id(namespace_process.pid, "sleep"))
        command_prefix = [
            find_program("nsenter"),
            f"--target={namespace_pid}",
            "--net",
            "--uts",
            "--pid",
            "--mount",
            f"--wd={directory}",
        ]
        command_prefix += ["env", f"SLURM_CONF={directory}/slurm.conf"]
        files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(
            start_process([*command_prefix, munged, "-F", "--force", f"--socket={directory}/munge.socket", *files])
        )
        wait_until((directory / "munge.socket").exists)
        for daemon in (slurmctld, slurmd):
            stack.enter_context(start_process([*command_prefix, daemon, "-D"], directory / f"{Path(daemon).name}.log"))
        wait_until(
            lambda: subprocess.run([*command_prefix, "sinfo", "-ho%t"], capture_output=True).stdout == b"idle\n", 60
        )
        yield command_prefix
