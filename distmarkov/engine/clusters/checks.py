"""Checks that the workers run the same code as this process and can access the same files."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from distmarkov.engine.cluster_monitor import Workers
from distmarkov.engine.clusters.tls import build_patch_script, patch_ssl
from distmarkov.errors import DistmarkovError, format_items
from distmarkov.storage.directory import Location, StorageDirectory

PROBE_PREFIX = ".probe-"

_MAX_CHECKED_PATHS = 32
_ACCESS_REMEDY = (
    "Put the sources and the stores on a file system that every worker mounts at the same path, or in an "
    "object store whose credentials the workers have."
)
# The number of leading version components that must match. Dask's protocol can change in any release.
_VERSION_COMPONENTS = {"Python": 2, "distmarkov": 9, "dask": 3, "distributed": 3, "numpy": 2, "scipy": 2, "mdtraj": 2}


@contextmanager
def create_probes(outputs: Iterable[Location], *, include_local: bool) -> Iterator[list[StorageDirectory]]:
    """Create a temporary hidden directory with a token file in each of `outputs`, for workers to read.

    A path that exists on two machines may still be on two different disks. Local paths are probed if `include_local`.
    """
    directories = [StorageDirectory.from_location(output) for output in outputs]
    probes = [
        directory / f"{PROBE_PREFIX}{uuid4().hex}"
        for directory in directories
        if include_local or not directory.is_local
    ]
    try:
        for probe in probes:
            probe.create("token", b"first")
            if probe.create("token", b"second"):
                raise DistmarkovError(
                    f"The service behind {probe.url.rpartition('/')[0]} ignores conditional writes (If-None-Match), "
                    "so two runs could overwrite each other there. Upgrade it, or put the stores elsewhere."
                )
        yield probes
    finally:
        for probe in probes:
            with suppress(DistmarkovError):
                probe.remove()


def _sample_paths(paths: Iterable[Location]) -> list[StorageDirectory]:
    """Return an existing location to check for each of `paths`, or for an evenly spaced sample if there are many."""
    paths = list(paths)
    sample = map(StorageDirectory.from_location, paths[:: max(1, -(-len(paths) // _MAX_CHECKED_PATHS))])
    return [StorageDirectory(str(_find_existing_path(Path(item.url)))) if item.is_local else item for item in sample]


def _find_existing_path(path: Path) -> Path:
    path = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
    # Prefer a child, because the mount point of an unmounted file system exists as an empty directory.
    readable_children = (child for child in path.glob("[!.]*") if os.access(child, os.R_OK))
    return next(readable_children, path)


def _check_access(inputs: list[StorageDirectory], probes: list[StorageDirectory]) -> list[str]:
    """Describe each of `inputs` that this process cannot read, and each of `probes` that it cannot use."""
    problems = []
    for location in inputs:
        try:
            if not location.is_local:
                location.list_children()
            elif not os.access(location.url, os.R_OK):
                problems.append(f"cannot read {location}")
        except DistmarkovError as error:
            problems.append(f"cannot read {location} ({error})")
    for probe in probes:
        output = probe.url.rpartition("/")[0]
        try:
            if probe.read("token") is None:
                problems.append(f"does not share {output} with this process")
            else:
                probe.write(uuid4().hex, b"")
        except DistmarkovError as error:
            problems.append(f"cannot write to {output} ({error})")
    return problems


def _create_version_reporter() -> Callable[[], dict[str, str]]:
    """Return a function that is pickled by value, so that it runs even if distmarkov is missing or older."""

    def read_versions(names: list[str]) -> dict[str, str]:
        import hashlib
        import pathlib
        from importlib import metadata, util

        versions = {name: next((d.version for d in metadata.distributions(name=name)), "missing") for name in names}
        if (spec := util.find_spec("distmarkov")) and spec.origin:
            # Different checkouts can have the same version number, so the source code is hashed.
            files = sorted(pathlib.Path(spec.origin).parent.rglob("*.py"))
            digest = hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode())
            versions["distmarkov"] += f" (code {digest.hexdigest()[:8]})"
        return versions

    return partial(read_versions, [name for name in _VERSION_COMPONENTS if name != "Python"])


def _compare_versions(expected: Mapping[str, str], actual: Mapping[str, str]) -> list[str]:
    """Describe each package whose `actual` version differs from the `expected` one in a compared component."""
    return [
        f"has {name} {actual[name]} where this process has {expected[name]}"
        for name, n_components in _VERSION_COMPONENTS.items()
        if name in expected and expected[name].split(".")[:n_components] != actual[name].split(".")[:n_components]
    ]


def _raise_for_problems(problems_by_process: Mapping[str, list[str]], remedy: str) -> None:
    """Raise one error for all processes that have problems, grouping those with identical problems."""
    groups: dict[str, list[str]] = {}
    for process, problems in problems_by_process.items():
        if problems:
            groups.setdefault(" and ".join(problems[:3]), []).append(process)
    if groups:
        lines = [f"  {format_items(processes, 3)}: {text}" for text, processes in list(groups.items())[:8]]
        raise DistmarkovError("\n".join(["The cluster cannot run this study.", *lines, remedy]))


def _require_versions(expected: Mapping[str, str], versions_by_process: Mapping[str, Mapping[str, str]]) -> None:
    problems = {process: _compare_versions(expected, actual) for process, actual in versions_by_process.items()}
    _raise_for_problems(problems, "Install the same versions everywhere, for instance from deploy/constraints.txt.")


class WorkerChecks:
    """A callable that checks the versions and file access of each worker that it has not yet checked.

    On a TLS cluster it first applies `patch_ssl` in every process, since they may have started without the preload.
    """

    def __init__(self, client: Any, paths: Iterable[Location], probes: list[StorageDirectory]) -> None:
        self._client, self._inputs, self._probes = client, _sample_paths(paths), probes
        self._driver_versions = _create_version_reporter()()
        self._checked_addresses: set[str] = set()
        self._is_scheduler_patched = False

    def __call__(self, workers: Workers) -> None:
        addresses = sorted(workers.keys() - self._checked_addresses)
        if self._client.scheduler.address.startswith(("tls://", "wss://")):
            self._patch_processes({address: workers[address] for address in addresses})
        if not addresses:
            return
        # Python is compared first, by Dask's built-in query, because another version could not run pickled code.
        reports = self._client.get_versions()
        hosts = {"the scheduler": reports["scheduler"], **reports["workers"]}
        python_versions = {name: {"Python": report["host"]["python"]} for name, report in hosts.items()}
        _require_versions({"Python": reports["client"]["host"]["python"]}, python_versions)

        versions = self._run_on_workers(addresses, _create_version_reporter())
        if not self._checked_addresses:
            # The scheduler unpickles graphs, so it needs the same code. It raises ValueError if it blocks run_function.
            with suppress(ValueError):
                versions["the scheduler"] = self._client.run_on_scheduler(_create_version_reporter())
        _require_versions(self._driver_versions, versions)
        access_problems = self._run_on_workers(addresses, partial(_check_access, self._inputs, self._probes))
        _raise_for_problems(access_problems, _ACCESS_REMEDY)
        self._checked_addresses.update(access_problems)

    def _patch_processes(self, workers: Workers) -> None:
        """Apply `patch_ssl` in this process and the scheduler (once), and in `workers` and their nannies."""
        if self._is_scheduler_patched and not workers:
            return
        # Source text, unlike a pickled function, runs under any version of Python and of distmarkov.
        patch = partial(exec, build_patch_script(), {})
        if not self._is_scheduler_patched:
            patch_ssl()
            with suppress(ValueError):  # the scheduler blocks run_function, so only a preload can patch it
                self._client.run_on_scheduler(patch)
            self._is_scheduler_patched = True
        if workers:
            self._client.run(patch, workers=list(workers), on_error="ignore")
        if supervised := [address for address, worker in workers.items() if worker.get("nanny")]:
            # The scheduler raises KeyError if one of them has left. The others are then patched individually.
            try:
                self._client.run(patch, workers=supervised, nanny=True, on_error="ignore")
            except KeyError:
                for address in supervised:
                    with suppress(KeyError):
                        self._client.run(patch, workers=[address], nanny=True, on_error="ignore")

    def _run_on_workers(self, addresses: list[str], function: Callable[[], object]) -> dict[str, Any]:
        """Return the result of `function` by worker address. Workers that have died since the poll are omitted."""
        results = self._client.run(function, workers=addresses, on_error="return")
        errors = {address: result for address, result in results.items() if isinstance(result, Exception)}
        problems = {name: [f"raised {error!r}"] for name, error in errors.items() if not isinstance(error, OSError)}
        _raise_for_problems(problems, "See the workers' logs.")
        return {address: result for address, result in results.items() if address not in errors}
