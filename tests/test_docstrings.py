"""The public API has complete NumPy-style docstrings and concrete types, and every summary starts with a verb."""

import annotationlib
import ast
import dataclasses
import inspect
import re
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

import pytest
from numpydoc.docscrape import NumpyDocString
from numpydoc.validate import validate

import distmarkov as dm

PACKAGES = ["clustering", "features", "hmm", "imd", "latent", "markov", "projection", "report", "structures", "systems"]
DOCUMENTED_NAMES = [
    "engine.passes.Statistic",
    "engine.passes.reduce_blocks",
    "markov.sampling.sample_chains",
    "sources.retrieve.read_structures",
]
# Optional sections, and the line on which the summary starts.
IGNORED_CHECKS = {"ES01", "EX01", "SA01", "GL01"}
NON_VERB = re.compile(
    r"(The|An?|Whether|How|What|Where|Which|Who|When|Why|Each|Every|All|One|Two|For|Of|In|From|As|At|By|To|With|"
    r"This|These|That|Its|It|Up|Like|Same)\b|[^A-Z]|\w*[^su]s\b"
)
SOURCE_FILES = sorted(Path(dm.__file__).parent.rglob("*.py"))


def unwrap_member(member):
    match member:
        case property():
            return member.fget
        case cached_property():
            return member.func
        case classmethod() | staticmethod():
            return member.__func__
    return member


def collect_public_objects():
    """Return the public functions, classes, methods and properties, by the name of their definition."""
    modules = [dm, *(resolve_name(f"distmarkov.{package}") for package in PACKAGES)]
    objects = [getattr(module, name) for module in modules for name in module.__all__]
    objects += [resolve_name(f"distmarkov.{name}") for name in DOCUMENTED_NAMES]
    objects += [
        unwrap_member(inspect.getattr_static(cls, name))
        for cls in filter(inspect.isclass, objects)
        for name in dir(cls)
        if not name.startswith("_") and name not in getattr(cls, "__dataclass_fields__", ())
    ]
    return {
        f"{item.__module__}.{item.__qualname__}": item
        for item in objects
        if (inspect.isfunction(item) or inspect.isclass(item)) and item.__module__.startswith("distmarkov.")
    }


PUBLIC_OBJECTS = collect_public_objects()
each_public_name = pytest.mark.parametrize("name", sorted(PUBLIC_OBJECTS))


@each_public_name
def test_public_docstring_passes_numpydoc_validation(name):
    item = PUBLIC_OBJECTS[name]
    # The fields of a class are listed under Attributes, not under Parameters.
    ignored = IGNORED_CHECKS | ({"PR01"} if inspect.isclass(item) else set())
    assert [error for error in validate(name)["errors"] if error[0] not in ignored] == []
    assert not NON_VERB.match(inspect.getdoc(item))


@pytest.mark.parametrize(
    "name", sorted(name for name, item in PUBLIC_OBJECTS.items() if dataclasses.is_dataclass(item))
)
def test_public_dataclass_documents_the_type_of_each_field(name):
    cls = PUBLIC_OBJECTS[name]
    attributes = NumpyDocString(inspect.getdoc(cls))["Attributes"]
    documented = {field for attribute in attributes if attribute.type for field in attribute.name.split(", ")}
    assert {field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")} <= documented


@each_public_name
def test_public_signature_has_no_any(name):
    annotations = annotationlib.get_annotations(PUBLIC_OBJECTS[name], format=annotationlib.Format.STRING)
    assert {key: text for key, text in annotations.items() if re.search(r"\bAny\b", text) and key[0] != "_"} == {}


@pytest.mark.parametrize("path", SOURCE_FILES, ids=lambda path: str(path.relative_to(Path(dm.__file__).parent.parent)))
def test_function_summaries_start_with_a_verb(path):
    functions = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.FunctionDef)]
    assert [node.name for node in functions if NON_VERB.match(ast.get_docstring(node) or "Absent")] == []
