"""Complete studies through the command line: on clusters, in an object store, and with injected failures."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import distmarkov as dm
from benchmarks.soak import (
    COMMAND,
    WORKERS,
    assert_outcomes_equal,
    interrupt_study,
    read_outcome,
    run_study,
    start_study,
    write_pipeline,
    write_sources,
)
from distmarkov.maintenance import clean, verify
from distmarkov.storage.directory import StorageDirectory
from distmarkov.storage.manifests import list_versions
from tests.clusters.services import ROOT, build_unshare_command, get_listening_addresses, start_slurm, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.integration]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("study") / "sources")


@pytest.fixture(scope="module")
def local_run(sources):
    """Return the outcome of a default run, and every address on which it listened."""
    study, addresses = write_pipeline(sources.parent / "local", sources), set()
    with start_study(study) as running:
        while running.driver.poll() is None:
            addresses |= get_listening_addresses(running.driver.pid)
            time.sleep(0.05)
        assert running.driver.returncode == 0, running.log
    return read_outcome(study), addresses


@pytest.fixture(scope="module")
def base_study(sources):
    """Return a finished study of three of the four trajectories."""
    run_study(study := write_pipeline(sources.parent / "earlier", sources, "[123]"))
    return study


@pytest.fixture
def extended_study(base_study, sources, tmp_path):
    """Return a copy of `base_study` whose pipeline file adds the fourth trajectory."""
    return write_pipeline(shutil.copytree(base_study, tmp_path / "study"), sources)


def drop_history(outcome):
    return {name: value for name, value in outcome.items() if "history" not in name}


def assert_study_unchanged(study, base_study):
    assert verify(study).ok
    assert dm.load(study / "results.zarr").token == dm.load(base_study / "results.zarr").token
    for name in ("report.html", "summary.json"):
        assert (study / name).read_bytes() == (base_study / name).read_bytes()


def test_default_run_opens_no_listening_socket(local_run):
    assert local_run[1] == set()


def test_tls_scheduler_with_s3_storage_matches_local_run(scheduler, bucket, sources, local_run, tmp_path):
    for path in sources.iterdir():
        StorageDirectory.from_location(bucket).write(f"sources/{path.name}", path.read_bytes())
    study = write_pipeline(
        tmp_path,
        f"{bucket}/sources",
        output={"stores": f"{bucket}/study"},
        cluster={**scheduler.settings, "workers": 2},
    )
    with scheduler.start_worker(), scheduler.start_worker():
        process = run_study(study)
    assert "with 2 workers" in process.stderr
    assert_outcomes_equal(read_outcome(study, f"{bucket}/study"), local_run[0])
    assert not list(study.glob("*.zarr"))
    stores = StorageDirectory.from_location(f"{bucket}/study")
    texts = [
        process.stdout.encode(),
        process.stderr.encode(),
        *(path.read_bytes() for path in study.rglob("*") if path.is_file()),
    ]
    texts += [bytes(stores.read(name)) for name, _, _ in stores.list_files() if name.endswith(".json")]
    assert not any(b"dummy-key" in text for text in texts)


def test_slurm_job_scripts_match_local_run(sources, local_run, tmp_path, monkeypatch):
    pytest.importorskip("dask_jobqueue")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    cluster = {"kind": "slurm", "memory": "2 GB", "workers_per_job": 2, "max_workers": 4, "queue": "short"}
    cluster |= {"walltime": "00:20:00", "interface": "lo", "job_folder": "jobs", "wait": "3 min"}
    studies = {
        "one-node": write_pipeline(tmp_path / "one-node", sources),
        "many-nodes": write_pipeline(tmp_path / "many-nodes", sources, cluster=cluster),
    }
    with start_slurm(tmp_path) as command_prefix:
        for name, study in studies.items():
            script = ROOT / f"deploy/slurm/{name}.sbatch"
            subprocess.run(
                [*command_prefix, "sbatch", f"--output={study}/log", script, study / "pipeline.toml"], check=True
            )
        # Nothing is left in the queue once the drivers have ended.
        wait_until(
            lambda: time.sleep(0.5) or not subprocess.check_output([*command_prefix, "squeue", "--noheader"]), 400
        )
        jobs = subprocess.check_output(
            [*command_prefix, "squeue", "--noheader", "--states=all", "--format=%j %T"], text=True
        )
    logs = [(study / "log").read_text() for study in studies.values()]
    assert set(jobs.splitlines()) == {"distmarkov COMPLETED", "distmarkov-driver COMPLETED", "distmarkov CANCELLED"}, (
        logs
    )
    assert "Connected to tls://127.0.0.1" in logs[1]
    for study in studies.values():
        assert_outcomes_equal(read_outcome(study), local_run[0])


def test_killed_worker_does_not_change_results(sources, local_run, tmp_path):
    status, log = interrupt_study(write_pipeline(tmp_path, sources), "worker", 6, 0.0)
    assert status == 0, log
    assert_outcomes_equal(read_outcome(tmp_path), local_run[0])


def test_full_disk_preserves_previous_study(extended_study, base_study, tmp_path):
    # The study is copied to a nearly full file system, run there, and copied back.
    script = """
        mount -t tmpfs -o size=$(( $(du -sk "$0" | cut -f1) + 1000 ))k none "$1" && cp -a "$0/." "$1" || exit 99
        "${@:2}" run "$1"; status=$?
        rm -r "$0" && cp -a "$1" "$0" && exit $status
    """
    (tmp_path / "disk").mkdir()
    command = [*build_unshare_command("mount"), "bash", "-c", script, extended_study, tmp_path / "disk", *COMMAND]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, "No space left" in process.stderr, "Traceback" in process.stderr) == (1, True, False), (
        process.stderr
    )
    assert_study_unchanged(extended_study, base_study)


def test_killed_or_interrupted_driver_preserves_previous_study_and_finished_stages(
    extended_study, base_study, local_run
):
    for signal_number, flags, expected_status in [(signal.SIGKILL, [], -signal.SIGKILL), (signal.SIGINT, WORKERS, 130)]:
        actual_status, log = interrupt_study(extended_study, "driver", 4, 0.0, flags, signal_number)
        assert (actual_status, "Traceback" in log) == (expected_status, False), log
        assert_study_unchanged(extended_study, base_study)
    versions = {
        name: list_versions(StorageDirectory.from_location(extended_study / name))
        for name in ("ensemble.zarr", "cache/covariances")
    }
    run_study(extended_study)
    assert_outcomes_equal(drop_history(read_outcome(extended_study)), drop_history(local_run[0]))
    assert versions == {name: list_versions(StorageDirectory.from_location(extended_study / name)) for name in versions}


def test_slower_of_two_concurrent_runs_reports_commit_conflict(extended_study, local_run):
    with start_study(extended_study) as slower:
        slower.wait_for_commits(3)
        slower.driver.send_signal(signal.SIGSTOP)
        run_study(extended_study)
        slower.driver.send_signal(signal.SIGCONT)
        assert (slower.driver.wait(), "Another run committed" in slower.log) == (3, True), slower.log
    clean(extended_study, older_than=0)
    assert verify(extended_study).ok
    assert_outcomes_equal(drop_history(read_outcome(extended_study)), drop_history(local_run[0]))
