"""Every example in the manual runs, and the manual names what exists."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

import distmarkov as dm
from distmarkov.cli import app
from distmarkov.diagnostics import WARNING_CATEGORIES
from distmarkov.pipeline.file import parse_pipeline
from distmarkov.pipeline.schema import Pipeline

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.filterwarnings("default::distmarkov.diagnostics.DistmarkovWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "example"}
    for index, code in enumerate(find_code_blocks(page, "python"), 1):
        exec(compile(code, f"{page.name}, example {index}", "exec"), namespace)


@each_page
def test_pipeline_examples_are_valid_and_commands_parse(page):
    for text in find_code_blocks(page, "toml"):
        tables = tomllib.loads(text)
        if "experiment" not in tables:
            parse_pipeline({**tables, "data": {"sources": "*.xtc", **tables.get("data", {})}}, page)
    for text in find_code_blocks(page, "sh"):
        for line in re.findall(r"^distmarkov (.*)", text.replace("\\\n", " "), re.MULTILINE):
            app.parse_args(shlex.split(line, comments=True), exit_on_error=False)


@each_page
def test_relative_links_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_manual_lists_every_diagnostic_code():
    text = (ROOT / "docs/report.md").read_text()
    assert [code for code in WARNING_CATEGORIES if f"`{code}`" not in text] == []


def test_manual_lists_every_public_name_key_and_page():
    api, keys = (ROOT / "docs/api.md").read_text(), (ROOT / "docs/pipeline.md").read_text()
    assert [name for name in [*dm.__all__, *dm.report.__all__] if not re.search(rf"\b{name}\b", api)] == []
    sections = [spec.annotation for name, spec in Pipeline.model_fields.items() if name != "cluster"]
    assert [key for section in sections for key in section.model_fields if f"{key} = " not in keys] == []
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
