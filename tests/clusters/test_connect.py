import os
import shutil
import subprocess
import sys
import time
from functools import partial

import dask.config
import pytest
from distributed import Client, Security

import distmarkov as dm
from distmarkov.engine.capacity import get_capacity
from distmarkov.engine.cluster_monitor import get_workers
from distmarkov.engine.clusters import ClusterSettings, checks, connect
from distmarkov.engine.clusters.connection import get_monitor
from distmarkov.engine.graph import map_tasks
from distmarkov.errors import WorkerLostError
from tests.clusters.services import (
    ROOT,
    build_unshare_command,
    create_keys,
    find_free_ports,
    start_scheduler,
    wait_until,
)

SHORT_CONNECT_TIMEOUT = {"distributed.comm.timeouts.connect": "2s"}


def assert_connect_raises(message, error=dm.DistmarkovError, paths=(), outputs=(), **settings):
    with pytest.raises(error, match=message) as caught, connect(ClusterSettings(**settings), paths, outputs=outputs):
        pytest.fail("the block must not run")
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.integration
def test_local_cluster_uses_tls_on_loopback_and_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os, signal, sys
from functools import partial
from distmarkov.engine.clusters import ClusterSettings, connect
from distmarkov.engine.graph import map_tasks
sys.path.append({str(ROOT)!r})
from tests.clusters.services import get_listening_addresses
with connect(ClusterSettings(workers=1, memory="1 GB")) as client:
    (worker,) = client.scheduler_info()["workers"].values()
    hosts = {{address.ip for address in get_listening_addresses(os.getpid())}}
    print(client.scheduler.address[:4], worker["memory_limit"], hosts)
    print(map_tasks([partial(os.getpid)], "test") != [os.getpid()])
    os.kill(map_tasks([partial(os.getpid)], "test")[0], signal.SIGSTOP)  # it now ignores a graceful shutdown
print(get_listening_addresses(os.getpid()))
""")
    process = subprocess.run([sys.executable, tmp_path / "script.py"], text=True, capture_output=True)
    assert (process.stdout, process.stderr) == ("tls: 1000000000 {'127.0.0.1'}\nTrue\nset()\n", "")


@pytest.mark.slow
@pytest.mark.integration
def test_rejects_client_without_trusted_certificate(scheduler, tmp_path):
    host_and_port, untrusted_keys = scheduler.address.removeprefix("tls://"), create_keys(tmp_path / "keys")
    with dask.config.set(SHORT_CONNECT_TIMEOUT):
        assert_connect_raises("no certificate was given", scheduler=scheduler.address)
        assert_connect_raises("Could not connect", scheduler=f"tcp://{host_and_port}")
        # This client trusts the scheduler, so the scheduler rejects the client.
        assert_connect_raises(
            "Could not connect",
            scheduler=host_and_port,
            **{**untrusted_keys, "tls_ca_file": scheduler.keys["tls_ca_file"]},
        )
        assert_connect_raises("no TLS file", **{**scheduler.settings, "tls_key": str(tmp_path / "absent")})
        assert_connect_raises("cannot be used", **{**scheduler.settings, "tls_key": untrusted_keys["tls_key"]})
        assert_connect_raises("Check that it is running", scheduler=f"127.0.0.1:{find_free_ports(1)[0]}")


@pytest.mark.slow
@pytest.mark.integration
def test_raises_if_no_worker_connects_before_timeout(scheduler):
    assert_connect_raises("has had 0 workers", WorkerLostError, wait="0.3 s", **scheduler.settings)


@pytest.mark.slow
@pytest.mark.integration
def test_rejects_worker_with_different_code_at_startup_or_on_joining(scheduler, tmp_path):
    shutil.copytree(ROOT / "distmarkov", tmp_path / "distmarkov", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "distmarkov/errors.py").write_text("raise ImportError")
    with (
        scheduler.start_worker(),
        connect(ClusterSettings(**scheduler.settings)) as client,
        scheduler.start_worker(cwd=tmp_path),
    ):
        client.wait_for_workers(2)
        with pytest.raises(dm.DistmarkovError, match=r"tls://127.0.0.1:\d+: has distmarkov .* \(code \w+\) where"):
            map_tasks([partial(abs, -1)], "test")
        assert_connect_raises("has distmarkov", **scheduler.settings)
        with Client(scheduler.address, security=client.security), pytest.raises(dm.DistmarkovError, match="has distm"):
            map_tasks([partial(abs, -1)], "test")


@pytest.mark.slow
@pytest.mark.integration
def test_raises_if_workers_stay_paused_at_memory_limit(scheduler):
    environment = {**os.environ, "DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "0.25"}
    settings = ClusterSettings(**scheduler.settings)
    with scheduler.start_worker(env=environment), connect(settings) as client:
        get_monitor(client).timeout_seconds = 0.1
        client.run(lambda dask_worker: setattr(dask_worker, "large_buffer", b"x" * 500_000_000))
        wait_until(lambda: [worker["status"] for worker in get_workers(client).values()] == ["paused"])
        with pytest.raises(WorkerLostError, match="1 are paused at their memory limit"):
            map_tasks([partial(abs, -1)], "test")


def test_version_comparison_uses_each_packages_component_count():
    expected = {"numpy": "2.4.6", "dask": "2026.1.0", "Python": "3.14.7"}
    assert checks._compare_versions(expected, {"numpy": "2.4.1", "dask": "2026.1.0", "Python": "3.14.2"}) == []
    assert len(checks._compare_versions(expected, {"numpy": "missing", "dask": "2026.1.1", "Python": "3.15.7"})) == 3


@pytest.mark.slow
@pytest.mark.integration
def test_rejects_worker_without_shared_file_system(scheduler, tmp_path):
    for name in ("runs", "out", "shared"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.xtc").touch()
    # The worker sees separate, empty file systems at two paths, like a node-local /tmp.
    mount_script = 'mount -t tmpfs none "$0/runs" && mount -t tmpfs none "$0/out" && exec "$@"'
    with scheduler.start_worker(prefix=[*build_unshare_command("mount"), "sh", "-c", mount_script, tmp_path]):
        assert_connect_raises(f"cannot read {tmp_path}/runs/a.xtc", paths=[tmp_path / "runs"], **scheduler.settings)
        assert_connect_raises(f"does not share {tmp_path}/out ", outputs=[tmp_path / "out"], **scheduler.settings)
        with connect(ClusterSettings(**scheduler.settings), [tmp_path / "shared/*.xtc"], outputs=[tmp_path / "shared"]):
            assert get_capacity().n_slots == 1
    assert not list(tmp_path.glob("*/.probe*"))


@pytest.mark.slow
@pytest.mark.integration
def test_rejects_worker_without_credentials(scheduler, bucket):
    environment = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    with scheduler.start_worker(env=environment):
        message = assert_connect_raises(
            "No credentials", paths=[f"{bucket}/a.xtc"], outputs=[bucket], **scheduler.settings
        )
    assert "cannot read" in message
    assert "cannot write" in message


@pytest.mark.slow
@pytest.mark.integration
def test_scheduler_that_blocks_run_function_works_and_lost_processes_raise(tmp_path):
    environment = {**os.environ, "DASK_DISTRIBUTED__SCHEDULER__BLOCKED_HANDLERS": "['run_function']"}
    with start_scheduler(tmp_path, env=environment) as scheduler:
        keys = scheduler.keys
        security = Security(
            tls_ca_file=keys["tls_cert"], tls_client_cert=keys["tls_cert"], tls_client_key=keys["tls_key"]
        )
        with (
            scheduler.start_worker() as worker,
            Client(scheduler.address, security=security, set_as_default=False) as observer,
        ):
            wait_until(observer.nthreads)
            with connect(ClusterSettings(wait="1 s", **scheduler.settings)):
                assert map_tasks([partial(time.sleep, 1.2)], "test") == [None]
                with pytest.raises(WorkerLostError, match="has had 0 workers"):
                    map_tasks([partial(os.kill, worker.pid, 9)], "test")
        with (
            scheduler.start_worker(),
            dask.config.set(SHORT_CONNECT_TIMEOUT),
            connect(ClusterSettings(**scheduler.settings)),
        ):
            with pytest.raises(WorkerLostError, match="scheduler was lost during test"):
                map_tasks([partial(os.kill, scheduler.process.pid, 9)], "test")
            with pytest.raises(WorkerLostError, match="scheduler was lost during planning"):
                get_capacity()
