"""The stored form of `Provenance`, whose keys belong to the storage format."""

import json
from dataclasses import replace

import numpy as np
import pytest

import distmarkov as dm
from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.provenance import AtomRecord, Provenance, ProvenanceJson, SourceRecord

ATOMS = AtomRecord("packed", "name CA", [[0, 10], [3, 2]], ["a.xtc", 0, 42], "xyz", "box", {"atoms": [4]})
SOURCES = SourceRecord({"a.xtc": [1, 2]}, "abc", ["features", None], ["b.xtc"], "/study/ensemble.zarr", 2)
COMPLETE = Provenance(
    is_ingested=True,
    notes=["Joined 2 segments."],
    diagnostics=[Diagnostic.warning("skipped_files", "Skipped 1 file.", "Repair it.", paths=["c.xtc"])],
    skipped=[["c.xtc", "truncated"]],
    feature_spec={"kind": "torsions"},
    atoms=ATOMS,
    sources=SOURCES,
    stage_inputs={"key": "def"},
    discretization_hash="123",
)
COMPLETE_JSON = {
    "notes": ["Joined 2 segments."],
    "diagnostics": [["skipped_files", "warning", "Skipped 1 file.", "Repair it.", {"paths": ["c.xtc"]}]],
    "skipped": [["c.xtc", "truncated"]],
    "columns": {"kind": "torsions"},
    "topology": "packed",
    "selection": "name CA",
    "atoms": [[0, 10], [3, 2]],
    "n_atoms": 5,
    "reference": {"place": ["a.xtc", 0, 42], "xyz": "xyz", "box": "box"},
    "scaffold": {"atoms": [4]},
    "files": {"a.xtc": [1, 2]},
    "signature": "abc",
    "reading": ["features", None],
    "missing": ["b.xtc"],
    "store_url": "/study/ensemble.zarr",
    "decoder_version": 2,
    "stage": {"key": "def"},
    "discretization_hash": "123",
}


def test_every_field_is_stored_under_its_fixed_key():
    assert COMPLETE.to_json() == COMPLETE_JSON
    assert Provenance.from_json(COMPLETE_JSON) == COMPLETE
    assert COMPLETE_JSON.keys() | {"warnings"} == ProvenanceJson.__optional_keys__


def test_default_provenance_is_stored_as_an_empty_object():
    assert Provenance().to_json() == {}
    assert Provenance.from_json({}) == Provenance()


@pytest.mark.parametrize(
    "provenance",
    [
        Provenance(is_ingested=True, notes=[], skipped=[]),
        Provenance(atoms=replace(ATOMS, reference_box=None, scaffold=None)),
        Provenance(sources=SourceRecord({}, None, [None, None])),
    ],
    ids=["ingest_without_notes", "atoms_without_box_or_scaffold", "sources_without_signature"],
)
def test_round_trip_through_json_text_preserves_unset_fields(provenance):
    assert Provenance.from_json(json.loads(json.dumps(provenance.to_json()))) == provenance


def test_warnings_of_format_version_1_become_source_file_diagnostics():
    provenance = Provenance.from_json({"notes": [], "warnings": ["a.xtc is incomplete."], "skipped": []})
    assert provenance.is_ingested
    assert list(provenance.diagnostics) == [Diagnostic.warning("source_files", "a.xtc is incomplete.")]
    assert "warnings" not in provenance.to_json()


def test_store_preserves_provenance_and_recipe(tmp_path):
    dm.store_ensemble(replace(dm.from_arrays([np.zeros((3, 1))]), provenance=COMPLETE), tmp_path)
    ens = dm.open_ensemble(tmp_path)
    assert ens.provenance == COMPLETE
    assert ens.provenance.missing_files == ["b.xtc"]
    assert ens.recipe == {
        "notes": ["Joined 2 segments."],
        "warnings": ["Skipped 1 file. Repair it."],
        "skipped": [["c.xtc", "truncated"]],
    }
