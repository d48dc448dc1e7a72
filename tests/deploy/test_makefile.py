"""The Makefile's choice of interpreter and its reuse of an environment, with mock interpreters."""

import os
import shutil
import subprocess

import pytest

from tests.clusters.services import ROOT, find_program

pytestmark = pytest.mark.integration

PROJECT_VERSION = (ROOT / ".python-version").read_text().strip()
MOCK_PYTHON = """#!/bin/sh
case "$*" in
  *_base_executable*) echo "$0" ;;
  *print*version_info*) echo {version} ;;
  "-m venv --clear .venv") rm -r .venv && exec "$0" -m venv .venv ;;
  "-m venv .venv") mkdir -p .venv/bin && cp "$0" .venv/bin/python && echo {version} >.venv/pyvenv.cfg ;;
  "-m pip"*) echo "$*" >>pip.log ;;
esac
"""
BROKEN_SHIM = "#!/bin/sh\nexit 127\n"


def write_interpreter(directory, name, script):
    (directory / "bin" / name).write_text(script)
    (directory / "bin" / name).chmod(0o700)


@pytest.fixture
def checkout(tmp_path):
    for name in ("Makefile", ".python-version", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "bin").mkdir()
    write_interpreter(tmp_path, "python3", MOCK_PYTHON.format(version="3.99"))
    write_interpreter(tmp_path, f"python{PROJECT_VERSION}", MOCK_PYTHON.format(version=PROJECT_VERSION))
    return tmp_path


def run_make(checkout):
    """Return the exit status of an installation, and the Python version of the environment after it."""
    environment = {"PATH": f"{checkout}/bin:{os.defpath}"}
    process = subprocess.run(
        [find_program("make"), ".venv/.product"], cwd=checkout, env=environment, capture_output=True
    )
    return process.returncode, (checkout / ".venv/pyvenv.cfg").read_text().strip()


def test_uses_the_project_version_and_installs_once(checkout):
    assert run_make(checkout) == (0, PROJECT_VERSION)
    (checkout / "pip.log").unlink()
    assert run_make(checkout) == (0, PROJECT_VERSION)
    assert not (checkout / "pip.log").exists()


def test_falls_back_to_python3_and_rebuilds_an_environment_of_another_version(checkout):
    run_make(checkout)
    write_interpreter(checkout, f"python{PROJECT_VERSION}", BROKEN_SHIM)
    assert run_make(checkout) == (0, "3.99")
    assert (checkout / ".venv/.product").exists()


def test_refuses_to_replace_an_environment_that_it_did_not_create(checkout):
    subprocess.run([checkout / "bin/python3", "-m", "venv", ".venv"], cwd=checkout, check=True)
    assert run_make(checkout) == (2, "3.99")
