"""The cache of compiled kernels, used by real processes on a small package."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.integration]

ROOT = Path(__file__).parents[1]
MODULES = {
    "__init__": "",
    "unrelated": "VALUE = 1",
    "constants": "import numpy as np\nOFFSET = 1\nSCALE = 10\nDEFAULT = 100\nTABLE = np.array([0, 1000])",
    "inner": """
from distmarkov.jit import compile_kernel
from sample import constants
from sample.constants import DEFAULT, OFFSET, TABLE

@compile_kernel
def add_constants(x, default=DEFAULT):
    return x + OFFSET + constants.SCALE + default + TABLE[1] + 10000
""",
    "intrinsics": """
from numba import types
from numba.extending import intrinsic

@intrinsic
def get_constant(typing_context):
    return types.int64(), lambda context, *_: context.get_constant(types.int64, 100000)
""",
    "middle": """
from distmarkov.jit import compile_kernel
from sample.inner import add_constants
from sample.intrinsics import get_constant

@compile_kernel
def recurse(x):
    if x <= 0:
        return add_constants(x) + get_constant()
    return recurse(x - 1)

@compile_kernel
def forward(x):
    return add_constants(x) + get_constant()
""",
    "outer": """
from distmarkov.jit import compile_kernel
from sample import unrelated
from sample.middle import forward

@compile_kernel
def compute(x):
    return forward(x)
""",
}
INITIAL_RESULT = 111111
LIMIT_FILE_SIZE = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"


@pytest.fixture
def package(tmp_path):
    (tmp_path / "sample").mkdir()
    for name, source in MODULES.items():
        (tmp_path / f"sample/{name}.py").write_text(source)
    return tmp_path / "sample"


def run_script(package, script, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"PYTHONPATH": str(ROOT), **variables}
    command = [sys.executable, "-B", "-c", script]
    process = subprocess.run(command, cwd=package.parent, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.split()


def run_kernel(package, setup="", **variables):
    """Return the kernel's result in a new process, and whether it was loaded from the cache."""
    script = f"from sample.outer import compute\n{setup}\nprint(compute(0), len(compute.stats.cache_hits))"
    result, hit_count = run_script(package, script, **variables)
    return int(result), hit_count == "1"


def edit_module(package, name, old, new):
    """Replace text and preserve the modification time, as an installer may."""
    path = package / f"{name}.py"
    file_stat = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))


def list_cache_files(package):
    return sorted(package.glob("__pycache__/*"))


def test_cache_is_reused_after_unrelated_edit(package):
    assert run_kernel(package, PYTHONHASHSEED="1") == (INITIAL_RESULT, False)
    edit_module(package, "unrelated", "1", "2")
    assert run_kernel(package, PYTHONHASHSEED="2") == (INITIAL_RESULT, True)


def test_edit_of_any_inlined_dependency_recompiles(package):
    expected = INITIAL_RESULT
    assert run_kernel(package) == (expected, False)
    file_count = len(list_cache_files(package))
    for name, prefix, value in [
        ("constants", "OFFSET = ", 1),
        ("constants", "SCALE = ", 10),
        ("constants", "DEFAULT = ", 100),
        ("constants", "[0, ", 1000),
        ("inner", "+ ", 10000),
        ("intrinsics", "int64, ", 100000),
    ]:
        edit_module(package, name, f"{prefix}{value}", f"{prefix}{2 * value}")
        expected += value
        assert run_kernel(package) == (expected, False)
    assert len(list_cache_files(package)) == file_count


def test_recursive_kernel_is_saved(package):
    assert run_script(package, "from sample.middle import recurse; print(recurse(3))") == [str(INITIAL_RESULT)]
    assert any(path.name.startswith("middle.recurse.") for path in list_cache_files(package))


def test_process_started_before_reinstall_does_not_cache_stale_code(package):
    reinstall = (
        "from pathlib import Path; p = Path('sample/inner.py'); p.write_text(p.read_text().replace('+ 1', '+ 2'))"
    )
    assert run_kernel(package, reinstall) == (INITIAL_RESULT, False)
    assert run_kernel(package) == (INITIAL_RESULT + 10000, False)


def test_failed_save_neither_raises_nor_loads_stale_code(package):
    run_kernel(package)
    edit_module(package, "constants", "OFFSET = 1", "OFFSET = 2")
    assert run_kernel(package, LIMIT_FILE_SIZE) == (INITIAL_RESULT + 1, False)
    assert list_cache_files(package) == []
    assert run_kernel(package) == (INITIAL_RESULT + 1, False)


def test_truncated_or_corrupt_file_is_replaced(package):
    run_kernel(package)
    for corrupt in (lambda content: content[:100], lambda content: content[:500] + b"corrupt!" + content[508:]):
        for path in list_cache_files(package):
            path.write_bytes(corrupt(path.read_bytes()))
        assert run_kernel(package) == (INITIAL_RESULT, False)
    assert run_kernel(package) == (INITIAL_RESULT, True)


def test_kernel_runs_without_a_writable_directory(package):
    # Permissions do not stop root, but no user can create a directory at or below a regular file.
    (blocker := package / "__pycache__").touch()
    variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocker))
    assert run_kernel(package, **variables) == (INITIAL_RESULT, False)
    assert not list(package.parent.rglob("*.kernel"))


def test_every_kernel_of_distmarkov_has_a_reproducible_cache_key(package):
    script = """
import importlib, pathlib
from distmarkov import jit
root = pathlib.Path(jit.__file__).parent
for path in sorted(root.rglob("*.py")):
    if "from distmarkov.jit import" in path.read_text():
        module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
        for value in filter(jit.is_jitted, list(vars(module).values())):
            print(value._cache._build_path((), value.targetctx.codegen()).name)
"""
    cache_directory = str(package.parent / "cache")
    first, second = (run_script(package, script, PYTHONHASHSEED=seed, NUMBA_CACHE_DIR=cache_directory) for seed in "12")
    assert first == second != []
