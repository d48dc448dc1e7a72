"""The command line. Each command imports what it needs, so that help and usage errors are fast."""

import logging
import signal
import sys
import warnings
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TextIO

from cyclopts import App, CycloptsError, Parameter

from distmarkov.diagnostics import DistmarkovWarning
from distmarkov.errors import CommitConflictError, DamagedStoreError, DistmarkovError, escape_surrogates, redact_secrets
from distmarkov.pipeline.feature_syntax import parse_feature_text

if TYPE_CHECKING:
    from distmarkov.ensemble.ensemble import Ensemble

app = App(
    name="distmarkov",
    help="From molecular dynamics trajectories to a validated Markov model.",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)

_EXIT_STATUSES: dict[type, int] = {CommitConflictError: 3, DamagedStoreError: 4}


def _print_escaped(value: object, file: TextIO | None = None) -> None:
    print(escape_surrogates(str(value)), file=file)


def _parse_frames_or_time(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _is_feature_text(text: str) -> bool:
    if not (name := text.partition(":")[0]).isidentifier() or "://" in text or Path(text).exists():
        return False
    from distmarkov import features

    return any(getattr(getattr(features, key), "name", None) == name for key in features.__all__)


def _drop_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


@Parameter(name="*", group="Data")
@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """Hold the options that convert files to frames.

    Parameters
    ----------
    top
        The topology: PDB, mmCIF, GRO, PSF or prmtop.
    features
        A feature and its options, such as distances or 'rmsd:reference=native.pdb,selection=name CA'. Repeat to
        combine. Default: backbone_torsions. With analyze, auto selects the best of the candidates.
    candidates
        A candidate for --features auto: a feature, or several joined by ' + '. Repeat for each.
    dt
        The time between the files' frames, such as 100ps. It overrides their time stamps.
    stride
        Keep every n-th frame.
    discard
        Drop the start of each run: frames, or a time such as 10ns.
    selection
        Atoms to keep, in MDTraj's language. Default: the protein with its caps.
    sites
        What can be independent.
    kind
        Whether arrays and tables hold features or states.
    join
        Which files are segments of one run: those that known layouts name (the default), those that are in one
        directory, all, or none.
    rows
        What the rows of a wide integer array are.
    header
        Whether text tables have a line of column names.
    time_column
        The name or the index of the column of times, or none.
    columns
        The name or the index of a column of a table to store. Repeat for each.
    periodic_columns
        The name or the index of a column of angles. Repeat for each.
    skip_bad
        Skip files that cannot be read, and record them.
    drop_missing
        Remove the stored frames of source files that have disappeared. Default: keep them, with a warning.
    """

    top: Annotated[str | None, Parameter(alias="--topology")] = None
    features: list[str] | None = None
    candidates: list[str] | None = None
    dt: str | None = None
    stride: int | None = None
    discard: str | None = None
    selection: str | None = None
    sites: Literal["residues", "chains"] | None = None
    kind: Literal["features", "states"] | None = None
    join: Literal["layouts", "folders", "all", "none"] | None = None
    rows: Literal["frames", "trajectories"] | None = None
    header: Annotated[bool | None, Parameter(negative="--no-header")] = None
    time_column: str | None = None
    columns: list[str] | None = None
    periodic_columns: list[str] | None = None
    skip_bad: bool = False
    drop_missing: bool = False

    def to_table(self, files: tuple[str, ...]) -> dict[str, Any]:
        """Return the keys of a pipeline file's ``[data]``, which are also the arguments of `ingest`."""
        if not files:
            raise DistmarkovError("No files were given; expected paths or a quoted glob, such as 'runs/*.xtc'.")
        for name in files:
            is_unit = name in ("fs", "ps", "ns", "us", "ms") and not Path(name).exists()
            if is_unit or _is_feature_text(name):
                option = "--candidates" if self.candidates else "--features"
                hint = f"Omit the space, such as 5{name}" if is_unit else f"Repeat {option} for each"
                raise DistmarkovError(f"{name!r} was parsed as a file, which does not exist. {hint}.")
        options = asdict(self)
        options.update(
            sources=[list(files)] if self.join == "all" else list(files),
            join=None if self.join == "all" else self.join,
            topology=options.pop("top"),
            features=[feature for text in self.features or () for feature in parse_feature_text(text)] or None,
            candidates=[parse_feature_text(text) for text in self.candidates or ()] or None,
            discard=self.discard and _parse_frames_or_time(self.discard),
            time_column=False if self.time_column == "none" else self.time_column,
            skip_bad=self.skip_bad or None,
            drop_missing=self.drop_missing or None,
        )
        return _drop_none(**options)


@Parameter(name="*", group="Execution")
@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """Hold the options that select the workers.

    Parameters
    ----------
    workers
        Local cores to use, or workers to start. Default: all cores.
    memory
        The limit of each worker, such as 2GB.
    scheduler
        The address of a running Dask scheduler.
    """

    workers: int | None = None
    memory: str | None = None
    scheduler: str | None = None

    def to_table(self) -> dict[str, Any]:
        """Return the keys of a pipeline file's ``[cluster]``."""
        return _drop_none(**asdict(self))


_DEFAULT_INPUT, _DEFAULT_EXECUTION = InputOptions(), ExecutionOptions()


@app.command
def demo(*, out: Path = Path("demo"), execution: ExecutionOptions = _DEFAULT_EXECUTION) -> None:
    """Make a small synthetic protein with planted switches, and find them.

    Parameters
    ----------
    out
        The directory for its files and its study.
    """
    from distmarkov.pipeline.demo import run_demo

    _print_escaped(run_demo(out, execution.to_table()))


@app.command
def analyze(
    *files: str,
    out: Path,
    lag: str | None = None,
    components: int | None = None,
    clusters: int | None = None,
    metastable: int | None = None,
    seed: int | None = None,
    input_options: InputOptions = _DEFAULT_INPUT,
    execution: ExecutionOptions = _DEFAULT_EXECUTION,
) -> None:
    """Go from trajectory files to a validated model and its report.

    Parameters
    ----------
    files
        Trajectories, directories or globs. Quote a glob, and later runs will pick up new files.
    out
        The directory of the study. Repeat the command to update it, with the same or corrected options.
    lag
        A time such as 5ns, or a number of frames. Default: the shortest without measurable bias.
    components
        Slow components to cluster. Default: chosen.
    clusters
        States of the model. Default: chosen by cross-validation.
    metastable
        Metastable sets. Default: chosen from the gap in the timescales.
    seed
        Fixes every random choice. Default: 0.
    """
    from distmarkov.pipeline.analyze import analyze

    model = _drop_none(
        lag=lag and _parse_frames_or_time(lag),
        n_components=components,
        n_clusters=clusters,
        n_metastable=metastable,
        seed=seed,
    )
    _print_escaped(analyze(input_options.to_table(files), out, model=model, cluster=execution.to_table()))


@app.command
def run(pipeline: Path, /, *, dry_run: bool = False, execution: ExecutionOptions = _DEFAULT_EXECUTION) -> None:
    """Run a pipeline file, reusing whatever has not changed.

    Parameters
    ----------
    pipeline
        A TOML file, or a directory with a pipeline.toml. Output goes beside the file.
    dry_run
        Show the stages, what would be reused and what they would cost, and write nothing.
    """
    from distmarkov.pipeline.runner import run_pipeline

    _print_escaped(run_pipeline(pipeline, dry_run=dry_run, cluster=execution.to_table()))


def _connect_cluster(execution: ExecutionOptions) -> AbstractContextManager[object]:
    from distmarkov.engine.clusters import connect
    from distmarkov.engine.clusters.settings import ClusterSettings
    from distmarkov.pipeline.file import parse_tables

    return connect(parse_tables(ClusterSettings, execution.to_table(), "the command line"))


@app.command
def ingest(
    *files: str,
    out: str | None = None,
    dry_run: bool = False,
    input_options: InputOptions = _DEFAULT_INPUT,
    execution: ExecutionOptions = _DEFAULT_EXECUTION,
) -> None:
    """Turn trajectory files into a Zarr store of features or states.

    Parameters
    ----------
    files
        Trajectories, directories or globs.
    out
        The new store: a path or a URL.
    dry_run
        Show how the files would be grouped, dt and the size of the store, and decode nothing.
    """
    from distmarkov.sources.ingest import ingest, plan_ingest

    if out is None and not dry_run:
        raise DistmarkovError("--out is missing; expected the path of the new store, or --dry-run.")
    if input_options.candidates or "auto" in (input_options.features or ()):
        raise DistmarkovError("--features auto and --candidates apply to analyze; ingest expected named features.")
    with _connect_cluster(execution):
        if out is None or dry_run:
            _print_escaped(plan_ingest(**input_options.to_table(files)).describe())
        else:
            _print_escaped(_describe_ensemble(ingest(store=out, **input_options.to_table(files))))


def _describe_ensemble(ens: Ensemble) -> str:
    return "\n".join([repr(ens), *(f"  {note}" for note in ens.provenance.notes)])


@app.command
def info(store: str, /) -> None:
    """Describe a store of frames, a saved result, or a study.

    Parameters
    ----------
    store
        A path or a URL.
    """
    from distmarkov.ensemble.store import load_ensemble
    from distmarkov.results.serialization import load, resolve_results_store
    from distmarkov.storage.directory import StorageDirectory
    from distmarkov.storage.manifests import read_manifest

    directory = resolve_results_store(StorageDirectory.from_location(store))
    manifest = read_manifest(directory)
    is_ensemble = manifest.kind == "ensemble"
    _print_escaped(_describe_ensemble(load_ensemble(directory, manifest)) if is_ensemble else load(directory))
    _print_escaped(f"  store: {directory}, version {manifest.version}")


@app.command
def verify(store: str, /, *, execution: ExecutionOptions = _DEFAULT_EXECUTION) -> None:
    """Check every chunk of a store, or of all the stores of a study.

    Parameters
    ----------
    store
        A path or a URL.
    """
    from distmarkov.maintenance import verify

    with _connect_cluster(execution):
        result = verify(store)
    if not result.ok:
        raise DamagedStoreError(str(result))
    _print_escaped(result)


@app.command
def clean(store: str, /, *, older_than: float = 24.0, dry_run: bool = False) -> None:
    """Delete the files of failed runs and superseded versions from a store or a study.

    Parameters
    ----------
    store
        A path or a URL.
    older_than
        The minimum age in hours, which protects a run in progress.
    dry_run
        Only list what would be deleted.
    """
    from distmarkov.maintenance import clean

    _print_escaped(clean(store, older_than=f"{older_than} h", dry_run=dry_run))


def _show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    kind = "warning" if issubclass(category, DistmarkovWarning) else category.__name__
    _print_escaped(f"{kind}: {message}", sys.stderr)


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("  %(message)s" if sys.stderr.isatty() else "%(asctime)s %(message)s"))
    logger = logging.getLogger("distmarkov")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    # A batch system ends a job with SIGTERM; treating it as Ctrl-C shuts down the workers that we started.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", DistmarkovWarning)
            warnings.showwarning = _show_warning
            app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        _print_escaped(redact_secrets(f"error: {error}"), sys.stderr)
        return 2
    except (DistmarkovError, OSError) as error:
        _print_escaped(redact_secrets(f"error: {error}"), sys.stderr)
        return _EXIT_STATUSES.get(type(error), 1)
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept, and the same command resumes from it.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        logger.removeHandler(handler)
    return 0
