"""The demo: a synthetic protein with a known answer, analysed by the standard pipeline."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from distmarkov.ensemble.time import format_time
from distmarkov.errors import DistmarkovError
from distmarkov.pipeline.analyze import analyze
from distmarkov.pipeline.file import resolve_local_path
from distmarkov.pipeline.outputs import PipelineResult
from distmarkov.report.tables import format_site_ranges
from distmarkov.systems.protein import DemoProtein, write_demo_protein

_SOURCE_DIRECTORY = "synthetic"


def _describe_known_answer(protein: DemoProtein) -> str:
    switches = "; ".join(
        f"{format_site_ranges(sites)} ({format_time(time, 'ps')})"
        for sites, time in zip(protein.subsystems, protein.timescales, strict=True)
    )
    return f"This data is synthetic. Independent switches were planted, with these relaxation times: {switches}."


def _format_comparison(protein: DemoProtein, result: PipelineResult) -> str:
    from rich.console import Console
    from rich.table import Table

    table = Table("planted switch", "known time", "found subsystem", "found time", title="Synthetic data")
    imd = result.study.imd
    subsystems = list(zip(imd.subsystems, imd.models, strict=True)) if imd else []
    for sites, time in zip(protein.subsystems, protein.timescales, strict=True):
        matches = [(group, model) for group, model in subsystems if set(group) & set(sites)]
        table.add_row(
            format_site_ranges(sites),
            format_time(time, "ps"),
            "\n".join(format_site_ranges(group) for group, _ in matches) or "none",
            "\n".join(format_time(model.timescales(1, "ps")[0], "ps") for _, model in matches),
        )
    console = Console()
    with console.capture() as capture:
        console.print(table)
    return capture.get()


def run_demo(out: Path, cluster: Mapping[str, Any]) -> str:
    """Write the protein's files into `out`, analyse them, and return the verdict with the known answer beside it."""
    out = resolve_local_path(out, "--out")
    source_directory = out / _SOURCE_DIRECTORY
    if out.exists() and (out.is_file() or (any(out.iterdir()) and not source_directory.is_dir())):
        raise DistmarkovError(f"--out={out} is a file, or a non-empty directory with no demo. Choose another.")
    source_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=source_directory) as temporary_directory:
        protein = write_demo_protein(Path(temporary_directory))
        for path in (protein.topology, *protein.trajectories):
            if not (source_directory / path.name).exists():
                path.replace(source_directory / path.name)
    data = {"sources": [str(source_directory / "*.xtc")], "topology": str(source_directory / protein.topology.name)}
    result = analyze(
        data, out, output={"title": "Demo protein", "note": _describe_known_answer(protein)}, cluster=cluster
    )
    return f"{result}\n\n{_format_comparison(protein, result)}"
