"""The record of how an ensemble's rows were computed, and its stored form."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, Self, TypedDict, cast

from distmarkov.diagnostics import Diagnostic

type JsonObject = Mapping[str, Any]


class ProvenanceJson(TypedDict, total=False):
    """The stored form of a `Provenance`. The keys belong to the storage format, and None values are omitted."""

    notes: Sequence[str]
    skipped: Sequence[Sequence[str]]
    diagnostics: Sequence[Sequence[Any]]
    warnings: Sequence[str]  # only in format version 1
    columns: JsonObject
    stage: JsonObject
    discretization_hash: str
    topology: str
    selection: str
    atoms: Sequence[Sequence[int]]
    n_atoms: int
    reference: JsonObject
    scaffold: JsonObject
    files: Mapping[str, Sequence[Any]]
    signature: str
    reading: Sequence[str | None]
    missing: Sequence[str]
    store_url: str
    decoder_version: int


@dataclass(frozen=True)
class AtomRecord:
    """Describe the atoms that features were computed from.

    Attributes
    ----------
    topology : str
        The packed topology of the selected atoms.
    selection : str
        The selection, in MDTraj's language.
    ranges : sequence of two sequences of int
        The first index and the length of each range of selected atoms in the source files.
    reference_key : sequence
        The source path, the frame index and the atom checksum of the reference frame.
    reference_xyz, reference_box : str
        The packed coordinates and box of the reference frame. The box is None if it has none.
    scaffold : mapping or None
        The additional atoms that are read to make the selection whole.
    """

    topology: str
    selection: str
    ranges: Sequence[Sequence[int]]
    reference_key: Sequence[str | int]
    reference_xyz: str
    reference_box: str | None
    scaffold: JsonObject | None = None

    @property
    def n_atoms(self) -> int:
        """Return the number of selected atoms."""
        return sum(self.ranges[1])


@dataclass(frozen=True)
class SourceRecord:
    """Describe the source files as they were scanned, so that an update decodes only what changed.

    Attributes
    ----------
    scans : mapping of str to list
        The stored scan of each file, by path.
    signature : str or None
        The hash of the options and the file listing; None if an option cannot be hashed.
    array_options : sequence
        The options ``kind`` and ``rows`` that the files were scanned with.
    missing : sequence of str
        The files that no longer exist, and whose stored frames are retained.
    store_url : str or None
        The location of the store while files are missing, used to detect a later move of the project.
    decoder_version : int
        The version of the rules that converted the files to rows; 1 for release 0.1.0.
    """

    scans: Mapping[str, Sequence[Any]]
    signature: str | None
    array_options: Sequence[str | None]
    missing: Sequence[str] = ()
    store_url: str | None = None
    decoder_version: int = 1


@dataclass(frozen=True)
class Provenance:
    """Describe how the rows of an ensemble were computed. A derived ensemble inherits it.

    Attributes
    ----------
    is_ingested : bool
        Whether the rows came from `ingest` or `sync_store`.
    notes : sequence of str
        The choices that the ingest made.
    diagnostics : sequence of Diagnostic
        The problems that the ingest found.
    skipped : sequence of (str, str)
        The path of each file that ``skip_bad`` excluded, with the reason.
    feature_spec : mapping
        The definition of the columns. Equal definitions give equal columns.
    atoms : AtomRecord or None
        The atoms, if the sources hold coordinates.
    sources : SourceRecord or None
        The source files, if there are any.
    stage_inputs : mapping or None
        The inputs of the pipeline stage that stored these rows.
    discretization_hash : str or None
        The hash of the discretization that assigned these states.
    """

    is_ingested: bool = False
    notes: Sequence[str] = ()
    diagnostics: Sequence[Diagnostic] = ()
    skipped: Sequence[Sequence[str]] = ()
    feature_spec: JsonObject = field(default_factory=dict)
    atoms: AtomRecord | None = None
    sources: SourceRecord | None = None
    stage_inputs: JsonObject | None = None
    discretization_hash: str | None = None

    @property
    def missing_files(self) -> list[str]:
        """Return the source files that no longer exist, and whose stored frames are retained."""
        return list(self.sources.missing) if self.sources else []

    def to_json(self) -> ProvenanceJson:
        """Convert to the form that a manifest stores.

        Returns
        -------
        ProvenanceJson
            A dictionary of JSON values under fixed keys.
        """
        stored: dict[str, object] = {"columns": self.feature_spec or None, "stage": self.stage_inputs}
        stored["discretization_hash"] = self.discretization_hash
        if self.is_ingested:
            stored["notes"], stored["skipped"] = list(self.notes), [list(item) for item in self.skipped]
            stored["diagnostics"] = [list(astuple(diagnostic)) for diagnostic in self.diagnostics]
        if atoms := self.atoms:
            reference = {"place": atoms.reference_key, "xyz": atoms.reference_xyz, "box": atoms.reference_box}
            stored |= {"topology": atoms.topology, "selection": atoms.selection, "atoms": atoms.ranges}
            stored |= {"n_atoms": atoms.n_atoms, "reference": reference, "scaffold": atoms.scaffold}
        if sources := self.sources:
            stored |= {"files": sources.scans, "signature": sources.signature, "reading": sources.array_options}
            stored |= {"missing": list(sources.missing) or None, "store_url": sources.store_url}
            stored["decoder_version"] = sources.decoder_version if sources.decoder_version > 1 else None
        return cast(ProvenanceJson, {key: value for key, value in stored.items() if value is not None})

    @classmethod
    def from_json(cls, stored: ProvenanceJson) -> Self:
        """Read the form that a manifest of any format version stores.

        Parameters
        ----------
        stored : ProvenanceJson
            The result of `to_json`. Format version 1 has messages under "warnings" instead of "diagnostics".

        Returns
        -------
        Provenance
            The record.
        """
        atoms = sources = None
        if "topology" in stored:
            key, xyz, box = (stored["reference"][name] for name in ("place", "xyz", "box"))
            scaffold = stored.get("scaffold")
            atoms = AtomRecord(stored["topology"], stored["selection"], stored["atoms"], key, xyz, box, scaffold)
        if "files" in stored:
            missing, store_url = stored.get("missing", ()), stored.get("store_url")
            sources = SourceRecord(
                stored["files"],
                stored.get("signature"),
                stored["reading"],
                missing,
                store_url,
                stored.get("decoder_version", 1),
            )
        diagnostics = [Diagnostic(*item) for item in stored.get("diagnostics", ())]
        diagnostics += [Diagnostic.warning("source_files", message) for message in stored.get("warnings", ())]
        return cls(
            is_ingested="skipped" in stored,
            notes=stored.get("notes", ()),
            diagnostics=diagnostics or (),
            skipped=stored.get("skipped", ()),
            feature_spec=stored.get("columns", {}),
            atoms=atoms,
            sources=sources,
            stage_inputs=stored.get("stage"),
            discretization_hash=stored.get("discretization_hash"),
        )
