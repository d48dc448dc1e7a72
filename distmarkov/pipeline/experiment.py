"""Pipeline files that reproduce an experiment of one of the papers."""

import json
import pkgutil
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from distmarkov import experiments
from distmarkov.errors import DistmarkovError, format_items, require_choice
from distmarkov.pipeline.file import parse_tables
from distmarkov.pipeline.identity import claim_directories
from distmarkov.pipeline.publication import SUMMARY_FILE, publish_files, validate_replaceable
from distmarkov.storage.directory import StorageDirectory
from distmarkov.study.summary import convert_to_json


def run_experiment(tables: Mapping[str, Any], path: Path, *, dry_run: bool) -> str:
    """Run the ``[experiment]`` of a file, and write ``figure.png`` and ``summary.json`` beside it."""
    if set(tables) != {"experiment"} or not isinstance(tables["experiment"], dict):
        raise DistmarkovError(
            f"{path} has {format_items(tables)}; an experiment's file has the table [experiment] alone."
        )
    options = dict(tables["experiment"])
    names = [module.name for module in pkgutil.iter_modules(experiments.__path__)]
    name = require_choice("experiment", options.pop("name", ""), names)
    module = import_module(f"{experiments.__name__}.{name}")
    parameters = parse_tables(module.Parameters, options, f"[experiment] of {path}")
    if dry_run:
        return f"Would run the experiment {name} with {parameters}"

    def write_files(staging: Path) -> None:
        with directory.wrap_errors("write figure.png"):
            summary = {"experiment": name, "parameters": parameters.model_dump(), **module.run(parameters, staging)}
        with directory.wrap_errors(f"write {SUMMARY_FILE}"):
            (staging / SUMMARY_FILE).write_text(json.dumps(convert_to_json(summary), indent=1))

    directory = StorageDirectory.from_location(path.parent)
    with claim_directories(path, [name], directory):
        validate_replaceable(path.parent, ["figure.png", SUMMARY_FILE])
        publish_files(path.parent, write_files)
    return f"Figure: {path.parent / 'figure.png'}\nNumbers: {path.parent / 'summary.json'}"
