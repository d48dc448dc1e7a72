"""Diagnostics for sources that can be ingested together, but may not describe the same unbiased dynamics."""

from collections.abc import Iterator, Sequence

from distmarkov.diagnostics import Diagnostic
from distmarkov.errors import format_items
from distmarkov.sources.assembly.options import IngestOptions
from distmarkov.sources.assembly.scanning import SegmentScan
from distmarkov.sources.discovery.messages import make_diagnostics


def _has_names(scan: SegmentScan) -> bool:
    return any(name != str(index) for index, name in enumerate(scan.labels.get("columns", ())))


def iter_consistency_diagnostics(scans: Sequence[SegmentScan], options: IngestOptions) -> Iterator[Diagnostic]:
    """Yield the diagnostics for bias columns, for columns matched by position, and for unverified time steps."""
    biased_scans = [scan for scan in scans if scan.labels.get("biases")]
    names = format_items(list(dict.fromkeys(name for scan in biased_scans for name in scan.labels["biases"])))
    evidence = f"The bias is not zero ({names})".replace("{", "{{").replace("}", "}}")
    yield from make_diagnostics(
        "biased_simulation",
        [scan.segment.path for scan in biased_scans],
        evidence + " in {}, so the kinetics of those runs are not physical.",
        "Estimate kinetics from unbiased runs.",
    )
    tables = [scan for scan in scans if scan.segment.format != "store" and scan.segment.width > 1]
    if any(map(_has_names, tables)):
        yield from make_diagnostics(
            "source_files",
            [scan.segment.path for scan in tables if not _has_names(scan)],
            "There are no column names in {}, so the columns are matched by position to those of the other files.",
            "Check their order, or name the columns in every file.",
        )
    scans = [scan for scan in scans if scan.segment.n_frames > 1 and scan.segment.kind != "atoms"]
    untimed_paths = [scan.segment.path for scan in scans if not (scan.time_axis or scan.labels.get("dt"))]
    if options.dt is None and len(untimed_paths) < len(scans):
        yield from make_diagnostics(
            "suspect_time_stamps",
            untimed_paths,
            "There are no time stamps in {}, so the time between frames may differ from that of the other files.",
            "If it is the same in all files, give dt.",
        )
