"""The generated job scripts, executed unchanged by mocks of each queue's commands."""

import os
import signal
import stat
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import distmarkov as dm
from distmarkov.engine.cluster_monitor import get_workers
from distmarkov.engine.clusters import ClusterSettings, connect, queues
from distmarkov.engine.clusters.settings import QUEUE_CLASS_PREFIXES
from distmarkov.engine.graph import map_tasks
from tests.clusters.services import get_listening_addresses, get_tls_patch_status, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.integration]

dask_jobqueue = pytest.importorskip("dask_jobqueue")

SUBMIT_SCRIPT = """#!/bin/bash
cp "$1" "{directory}/$$.job"
log=$(sed -n 's/^#[A-Z]* -e //p' "$1")
[ -d "$log" ] || log=$(dirname "$log")
setsid bash "{directory}/$$.job" >/dev/null 2>"$log/$$.err" &
echo $! | tee -a "{directory}/submitted"
"""
CANCEL_SCRIPT = '#!/bin/bash\necho "$1" >>"{directory}/cancelled"\nkill -KILL -- "-$1"\n'


@pytest.fixture
def create_settings(tmp_path, monkeypatch):
    """Yield a factory of settings for a mock queue whose jobs run locally."""
    for name, script in {
        "sbatch": SUBMIT_SCRIPT,
        "qsub": SUBMIT_SCRIPT,
        "scancel": CANCEL_SCRIPT,
        "qdel": CANCEL_SCRIPT,
    }.items():
        (tmp_path / name).write_text(script.format(directory=tmp_path))
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    yield partial(ClusterSettings, kind="slurm", memory="1 GB", interface="lo", job_folder=str(tmp_path / "jobs"))
    for job_id in set(read_job_ids(tmp_path, "submitted")) - set(read_job_ids(tmp_path, "cancelled")):
        with suppress(ProcessLookupError):
            os.killpg(job_id, signal.SIGKILL)


def read_job_ids(directory, file_name):
    return (
        [int(job_id) for job_id in (directory / file_name).read_text().split()]
        if (directory / file_name).exists()
        else []
    )


def test_jobs_use_tls_are_replaced_at_wall_time_and_are_cancelled(create_settings, tmp_path):
    with connect(create_settings(kind="pbs", workers_per_job=2, queue="short"), outputs=[tmp_path / "out"]) as client:
        (key,) = tmp_path.glob("jobs/*/key.pem")
        assert [stat.S_IMODE(path.stat().st_mode) for path in (key, key.parent)] == [0o600, 0o700]
        client.wait_for_workers(2)
        assert all(address.startswith("tls://127.0.0.1:") for address in get_workers(client))
        assert {address.ip for address in get_listening_addresses(os.getpid())} == {"127.0.0.1"}
        assert set(get_tls_patch_status(client).values()) == {True}
        (first_job_id,) = read_job_ids(tmp_path, "submitted")
        assert "#PBS -q short" in next(tmp_path.glob("*.job")).read_text()
        os.killpg(first_job_id, signal.SIGTERM)
        wait_until(lambda: not get_workers(client))
        assert map_tasks([partial(os.getsid, 0)], "test") == read_job_ids(tmp_path, "submitted")[1:]
    assert set(read_job_ids(tmp_path, "cancelled")) == set(read_job_ids(tmp_path, "submitted"))
    assert not list(tmp_path.glob("jobs/*"))


def test_adaptive_cluster_grows_up_to_max_workers(create_settings, tmp_path):
    with connect(create_settings(max_workers=2)) as client:
        assert len(read_job_ids(tmp_path, "submitted")) == 1
        backlog = client.map(time.sleep, [0.2] * 1000, pure=False)
        wait_until(lambda: len(get_workers(client)) == 2)
        client.cancel(backlog)
    assert len(read_job_ids(tmp_path, "submitted")) == 2


def test_failed_job_start_is_reported_with_its_log(create_settings, tmp_path):
    options = {"job_script_prologue": ["echo 'module: no python' >&2", "exit 1"]}
    with (
        pytest.raises(dm.DistmarkovError, match=r"(?s)jobs ended before.*no python"),
        connect(create_settings(options=options)),
    ):
        pytest.fail("the block must not run")
    assert list(tmp_path.glob("jobs/*/logs/*"))
    assert not list(tmp_path.glob("jobs/*/*.pem"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, "rejected a job: no such partition"),
        ({"options": {"security": False}}, "TLS is always on"),
        ({"options": {"partition": "x"}}, "unexpected keyword argument 'partition'"),
        ({"options": {"job_script_prologue": "module load"}}, "expected a list"),
        ({"job_folder": "/tmp/my jobs"}, "job scripts cannot hold"),
        ({"interface": "absent0"}, "not a valid network interface"),
        ({"kind": "oar"}, "no oarsub command"),
    ],
    ids=[
        "job_rejected",
        "reserved_option",
        "unknown_option",
        "prologue_not_a_list",
        "space_in_job_folder",
        "unknown_interface",
        "no_submit_command",
    ],
)
def test_invalid_queue_settings_raise_error_with_cause(create_settings, tmp_path, overrides, message):
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho no such partition >&2\nexit 1")
    with pytest.raises(dm.DistmarkovError, match=message), connect(create_settings(**overrides)):
        pytest.fail("the block must not run")


@pytest.mark.filterwarnings("ignore:OAR Job memory")
@pytest.mark.parametrize("kind", QUEUE_CLASS_PREFIXES)
def test_job_script_of_every_queue_enables_tls(kind, tmp_path):
    cluster_class = getattr(dask_jobqueue, f"{QUEUE_CLASS_PREFIXES[kind]}Cluster")
    job_options = {} if kind == "htcondor" else {"queue": "short", "account": "lab42", "walltime": "01:00:00"}
    keywords = queues._build_cluster_options(
        ClusterSettings(kind=kind, memory="2 GiB", workers_per_job=4, **job_options), tmp_path
    )
    for name in ("scheduler_options", "silence_logs"):
        del keywords[name]
    if kind == "lsf":
        keywords |= {"lsf_units": "mb", "use_stdin": True}  # the defaults would query LSF
    script = queues._create_job_class(cluster_class.job_cls, tmp_path)(
        "tls://127.0.0.1:1", "w", **keywords
    ).job_script()
    for fragment in (
        sys.executable,
        "--nthreads 1",
        "--memory-limit 2.00GiB",
        f"--tls-key {tmp_path}/key.pem",
        f"--preload-nanny {tmp_path}/distmarkov_tls.py --preload {tmp_path}/distmarkov_tls.py",
        *job_options.values(),
    ):
        assert fragment in script
    assert Path(tmp_path, "key.pem").read_text() not in script
