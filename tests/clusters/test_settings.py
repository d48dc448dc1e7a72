import subprocess
import sys
import tomllib
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
from pydantic import ValidationError

import distmarkov as dm
from distmarkov.engine import capacity
from distmarkov.engine.clusters import ClusterSettings, configure_planning, connect
from distmarkov.engine.clusters.settings import parse_seconds
from tests.clusters.services import ROOT

SLURM = {"kind": "slurm", "memory": "2 GB"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"worker": 2}, "Extra inputs"),
        ({"workers": 0}, "greater than"),
        ({"workers": True}, "valid integer"),
        ({"memory": "2"}, "with its unit"),
        ({"memory": "lots"}, "memory"),
        ({"wait": "soon"}, "not a length of time"),
        ({"queue": "gpu"}, "no use for queue"),
        ({"kind": "local", "scheduler": "tls://h:1"}, "no use for scheduler"),
        ({"kind": "scheduler"}, "also needs scheduler"),
        ({"kind": "slurm"}, "also needs memory"),
        ({"kind": "kubernetes"}, "image and memory"),
        ({"scheduler": "host"}, "expected an address"),
        ({"scheduler": "tls://me:hunter2@host:1"}, "no user name"),
        ({"scheduler": "tls://h:1", "tls_key": "k"}, "tls_ca_file and tls_cert"),
        ({"scheduler": "tcp://h:1", "tls_ca_file": "a", "tls_cert": "c"}, "not encrypted"),
        ({**SLURM, "workers_per_job": 8, "max_workers": 4}, "at least the 8"),
        ({**SLURM, "queue": "a\ntouch b"}, "pattern"),
        ({**SLURM, "account": "$(id)"}, "pattern"),
    ],
    ids=[
        "unknown_key",
        "zero_workers",
        "bool_workers",
        "memory_without_unit",
        "malformed_memory",
        "malformed_wait",
        "queue_for_local",
        "scheduler_for_local",
        "missing_scheduler",
        "missing_memory",
        "missing_image",
        "address_without_port",
        "address_with_password",
        "key_without_certificate",
        "tls_files_for_tcp",
        "max_workers_below_job_size",
        "newline_in_queue",
        "shell_code_in_account",
    ],
)
def test_rejects_invalid_settings_without_quoting_secrets(options, message):
    with pytest.raises(ValidationError, match=message) as caught:
        ClusterSettings(**options)
    assert "hunter2" not in str(caught.value)


def test_relative_paths_are_resolved_against_pipeline_directory():
    settings = ClusterSettings(scheduler="h:1", tls_ca_file="keys/ca", tls_cert="/etc/c").resolve_paths(Path("/study"))
    assert (settings.kind, settings.tls_ca_file, settings.tls_cert) == ("scheduler", "/study/keys/ca", "/etc/c")
    assert ClusterSettings(**settings.model_dump()) == settings


def test_parses_valid_durations_and_rejects_invalid_ones():
    assert [parse_seconds(duration) for duration in ("30 min", "2 days", "1h", 5, timedelta(minutes=2))] == [
        1800,
        172800,
        3600,
        5,
        120,
    ]
    for invalid in ("", -1, "1 parsec", None):
        with pytest.raises(dm.DistmarkovError, match="length of time"):
            parse_seconds(invalid)


@pytest.mark.integration
def test_local_cores_start_no_client_and_do_not_import_distributed():
    script = (
        "import sys; from distmarkov.engine.clusters import *; from distmarkov.engine.capacity import get_capacity\n"
        "with connect(ClusterSettings(workers=3)) as client:\n"
        "    print(client, get_capacity().n_slots, 'distributed' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "None 3 False\n"


def test_configure_planning_sets_capacity_without_starting_cluster():
    section = tomllib.loads((ROOT / "deploy/slurm/cluster.toml").read_text())["cluster"]
    with configure_planning(ClusterSettings(**section)):
        assert capacity.get_capacity().n_slots == 256
        assert 10**9 < capacity.get_capacity().task_bytes < 0.6 * 4 * 10**9


@pytest.mark.parametrize("allocation", [{"SLURM_MEM_PER_NODE": "1000"}, {"SLURM_MEM_PER_CPU": "1000"}])
def test_capacity_is_limited_to_slurm_allocation(allocation, monkeypatch):
    for name, value in {"SLURM_CPUS_ON_NODE": "1", **allocation}.items():
        monkeypatch.setenv(name, value)
    with connect(ClusterSettings()):
        assert (capacity.get_capacity().n_slots, capacity.get_local_memory()) == (1, 1000 * 2**20)
        assert capacity.get_capacity().task_bytes < 600 * 2**20


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "7000", "job/step/memory.max": "max"}),
        ("3:cpu:/other\n4:memory:/job/step", {"memory/job/memory.limit_in_bytes": "7000"}),
    ],
)
def test_reads_memory_limit_of_ancestor_cgroup(membership, files, tmp_path):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert capacity._read_cgroup_limits(tmp_path) == [7000]
    assert capacity.get_local_memory() <= psutil.virtual_memory().total
