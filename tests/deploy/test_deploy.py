import json
import os
import shutil
import stat
import subprocess
import sys
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from distmarkov.engine.clusters import tls
from tests.clusters.services import ROOT, create_keys, find_program
from tests.deploy.schemas import validate_resource

DEPLOY = ROOT / "deploy"
RESOURCES = {
    resource["kind"]: resource
    for file in sorted(DEPLOY.glob("kubernetes/*.yaml"))
    for resource in yaml.safe_load_all(file.read_text())
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DaskJob", "CronJob", "NetworkPolicy", "ServiceAccount", "Role", "RoleBinding"])
def test_manifest_matches_its_schema(kind):
    validate_resource(RESOURCES[kind])


@pytest.mark.parametrize("kind", ["DaskJob", "CronJob"])
def test_schema_rejects_misspelt_field(kind):
    misspelt = json.loads(json.dumps(RESOURCES[kind]).replace("readOnlyRootFilesystem", "readOnlyRoot"))
    with pytest.raises(Exception, match="readOnlyRoot"):
        validate_resource(misspelt)


def test_network_policy_selects_daskjob_and_cronjob_pods():
    expected = RESOURCES["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
    # The operator gives a DaskJob's labels to all its pods.
    assert RESOURCES["DaskJob"]["metadata"]["labels"] == expected
    assert RESOURCES["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["metadata"]["labels"] == expected


@pytest.mark.integration
def test_compose_file_is_valid_and_publishes_no_ports(tmp_path):
    command = [find_program("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format", "json"]
    environment = {"HOME": str(tmp_path), "STUDY": str(tmp_path), "RUN_AS": "1000:1000"}
    assert b"S3_SECRET" in subprocess.run(command, env=environment, capture_output=True).stderr
    config = json.loads(subprocess.check_output(command, env={**environment, "S3_SECRET": "dummy"}))
    assert {"scheduler", "worker", "s3", "study"} <= config["services"].keys()
    assert config["networks"]["default"]["internal"]
    assert not any("ports" in service for service in config["services"].values())


@pytest.mark.integration
def test_systemd_units_are_valid(tmp_path):
    (tmp_path / ".local/bin").mkdir(parents=True)
    (tmp_path / ".local/bin/distmarkov").symlink_to(sys.executable)
    units = [shutil.copy(unit, tmp_path) for unit in DEPLOY.glob("systemd/*")]
    command = [find_program("systemd-analyze"), "--user", "--man=no", "verify"]
    environment = {**os.environ, "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    process = subprocess.run([*command, *units], env=environment, capture_output=True, text=True)
    assert (process.returncode, [line for line in process.stderr.splitlines() if "distmarkov@" in line]) == (0, [])


def test_constraints_pin_every_dependency_within_its_range():
    lines = (DEPLOY / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["kubernetes"]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.integration
def test_generated_key_is_private_and_not_overwritten(tmp_path):
    key = create_keys(tmp_path / "keys")["tls_key"]
    assert stat.S_IMODE((tmp_path / "keys/tls.key").stat().st_mode) == 0o600
    second_run = subprocess.run([DEPLOY / "make-keys", tmp_path / "keys"], capture_output=True, text=True)
    assert (second_run.returncode, key in second_run.stderr) == (1, True)


def test_schedulers_nannies_and_workers_preload_the_tls_workaround():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    for role, flags in {"scheduler": ["--preload"], "worker": ["--preload", "--preload-nanny"]}.items():
        (container,) = RESOURCES["DaskJob"]["spec"]["cluster"]["spec"][role]["spec"]["containers"]
        for arguments in (services[role]["command"].split(), container["args"]):
            assert {arguments[arguments.index(flag) + 1] for flag in flags} == {tls.__name__}


def test_image_uses_the_project_python_version():
    assert f"FROM python:{(ROOT / '.python-version').read_text().strip()}-slim" in (DEPLOY / "Dockerfile").read_text()
