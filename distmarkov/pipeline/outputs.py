"""The files that a study writes beside its pipeline file."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from distmarkov.csv_text import write_csv
from distmarkov.ensemble.ensemble import Ensemble
from distmarkov.ensemble.provenance import JsonObject
from distmarkov.errors import CommitConflictError, DistmarkovError, format_items
from distmarkov.pipeline.publication import METADATA_DIRECTORY, SUMMARY_FILE, publish_files, read_summary
from distmarkov.report.tables import tables_of
from distmarkov.storage.directory import StorageDirectory
from distmarkov.study.study import Study
from distmarkov.study.summary import build_summary
from distmarkov.study.verdict import judge

_logger = logging.getLogger("distmarkov")


@dataclass(frozen=True, repr=False)
class PipelineResult:
    """Hold the outcome of a pipeline run. It prints the verdict.

    Attributes
    ----------
    study : Study
        The results.
    summary : dict
        The content of ``summary.json``.
    folder : Path
        The directory of the pipeline file and the outputs.
    """

    study: Study
    summary: JsonObject
    folder: Path

    def __repr__(self) -> str:
        return f"\n{judge(self.study)}\n\nReport: {self.folder / 'report.html'}"


def _write_structures(study: Study, ens: Ensemble, directory: Path) -> None:
    from distmarkov import structures
    from distmarkov.sources.retrieve import load_reference_structure, select_readable_frames

    directory.mkdir()
    if load_reference_structure(ens) is None:
        return
    for name, frames in (study.frames.set_frames or {}).items():
        stem = name.replace(" ", "_")
        if len(central := select_readable_frames(ens, frames[:1])):
            structures.write_frames(ens, central, directory / f"{stem}_central.pdb")
        if study.settings["output"]["n_structures"] and len(sample := select_readable_frames(ens, frames[1:])):
            structures.write_frames(ens, sample, directory / f"{stem}_sample.xtc")
    restart_frames = [(restart.trajectory, restart.frame) for restart in study.restarts]
    if len(starts := select_readable_frames(ens, restart_frames)):
        structures.write_frames(ens, starts, directory / "restarts.pdb")
    if study.imd is not None:
        fast_sites = study.partition.fast_sites if study.partition else ()
        structures.write_subsystems(ens, study.imd.subsystems, directory, fast_sites)


def _write_outputs(study: Study, ens: Ensemble, directory: Path, staging: Path) -> list[str]:
    """Write every output of `directory` but the summary to `staging`, and return their relative paths."""
    from distmarkov.report.page import render_report

    wrap_errors = StorageDirectory.from_location(directory).wrap_errors
    with wrap_errors("write structures/"):
        _write_structures(study, ens, staging / "structures")
    (staging / "tables").mkdir()
    for table in tables_of(study).values():
        with wrap_errors(f"write tables/{table.name}.csv"):
            write_csv(staging / "tables" / f"{table.name}.csv", table.header, table.rows)
    structures = sorted(path.name for path in (staging / "structures").iterdir())
    with wrap_errors("write report.html"):
        (staging / "report.html").write_text(render_report(study, structures), encoding="utf-8")
    return sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())


def require_no_outputs(directory: Path) -> None:
    """Raise, before a first run does any work, if `directory` has files that the outputs could replace."""
    if read_summary(directory) or (directory / METADATA_DIRECTORY / "lock").exists():
        return  # `publish_files` checks the files of an existing study one by one
    existing_names = [name for name in ("report.html", SUMMARY_FILE) if (directory / name).exists()]
    existing_names += [
        f"{name}/"
        for name in ("structures", "tables")
        if (directory / name).is_file() or any(directory.glob(f"{name}/*"))
    ]
    if existing_names:
        raise DistmarkovError(
            f"{directory} already holds {format_items(existing_names)}, which a study would replace. "
            "Use another directory."
        )


def publish_study(
    study: Study,
    ens: Ensemble,
    directory: Path,
    frames_decoded: int,
    commit: Callable[[], None],
    validate_current: Callable[[], None],
) -> PipelineResult:
    """Stage the outputs, `commit` the results, and publish the outputs unless `validate_current` raises.

    A run that fails while writing, or conflicts with another, therefore leaves the previous outputs unchanged.
    """
    start_time, published = time.monotonic(), read_summary(directory)
    summary = {**build_summary(study), "frames_decoded": frames_decoded, "token": study.token, "files": []}
    is_rendered = published.get("token") == study.token and all(
        (directory / name).is_file() for name in published["files"]
    )

    def write_files(staging: Path) -> None:
        summary["files"] = published["files"] if is_rendered else _write_outputs(study, ens, directory, staging)
        with StorageDirectory.from_location(directory).wrap_errors(f"write {SUMMARY_FILE}"):
            (staging / SUMMARY_FILE).write_text(json.dumps(summary, indent=1, allow_nan=False))

    def validate_published() -> None:
        validate_current()
        if is_rendered and read_summary(directory).get("token") != study.token:
            raise CommitConflictError(f"Another run replaced the outputs in {directory}. Run again.")

    publish_files(directory, write_files, commit=commit, validate_current=validate_published, keep_others=is_rendered)
    if not is_rendered:
        _logger.info("report: done in %.1f s", time.monotonic() - start_time)
    return PipelineResult(study, summary, directory)
