"""Features and their options as one line of text: ``NAME:KEY=VALUE,KEY=VALUE``."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from distmarkov.errors import DistmarkovError

type FeatureSetting = str | Mapping[str, object]

_COMBINATION_SEPARATOR = " + "
_CLOSING_BRACKETS = {"[": "]", "{": "}"}
# A quote opens a string only at the start of a value, since atom names such as C4' contain one.
_TOKEN_PATTERN = re.compile(r"""(?:^|(?<=[=,\[{]))\s*(?:"[^"]*"|'[^']*')| \+ |.""", re.DOTALL)


def _split_top_level(text: str, separator: str) -> list[str]:
    """Split `text` at each `separator` that is outside brackets and quoted values."""
    items, open_brackets = [""], list[str]()
    for token in _TOKEN_PATTERN.findall(text):
        if token == separator and not open_brackets:
            items.append("")
            continue
        items[-1] += token
        if token in _CLOSING_BRACKETS:
            open_brackets.append(token)
        elif open_brackets and token == _CLOSING_BRACKETS[open_brackets[-1]]:
            open_brackets.pop()
    if open_brackets:
        raise ValueError(f"{open_brackets[-1]!r} is not closed")
    return [item.strip() for item in items]


def _parse_value(text: str) -> object:
    if not text:
        raise ValueError("a value is empty")
    if re.fullmatch(r""""[^"]*"|'[^']*'""", text):
        return text[1:-1]
    if text[0] + text[-1] == "[]":
        return [_parse_value(item) for item in _split_top_level(text[1:-1], ",")]
    if text[0] + text[-1] == "{}":
        return _parse_options(text[1:-1])
    if re.fullmatch(r"[-+.\deE]+", text):
        for convert in (int, float):
            with suppress(ValueError):
                return convert(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _parse_options(text: str) -> dict[str, object]:
    options: dict[str, object] = {}
    for item in _split_top_level(text, ","):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not key or not equals:
            raise ValueError(f"{item!r} is not KEY=VALUE")
        if (key := key.strip("\"'")) in options:
            raise ValueError(f"{key} is set twice")
        options[key] = _parse_value(value)
    return options


def _parse_feature(text: str) -> FeatureSetting:
    name, colon, options_text = text.partition(":")
    if not colon:
        return name
    if "name" in (options := _parse_options(options_text)):
        raise ValueError("name is not an option")
    return {"name": name.strip(), **options}


def parse_feature_text(text: str) -> list[FeatureSetting]:
    """Convert features that are joined by " + " to their form in a pipeline file.

    >>> parse_feature_text("sasa + rmsd:reference=[a.pdb,b.pdb],selection=name CA")
    ['sasa', {'name': 'rmsd', 'reference': ['a.pdb', 'b.pdb'], 'selection': 'name CA'}]
    """
    try:
        return [_parse_feature(item) for item in _split_top_level(text, _COMBINATION_SEPARATOR)]
    except ValueError as error:
        raise DistmarkovError(
            f"The feature {text!r} cannot be parsed: {error}. Expected NAME:KEY=VALUE,KEY=VALUE, with lists as [a,b], "
            "tables as {a=b}, and quotes around a value that contains a comma."
        ) from None


def _format_value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}={_format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_features(features: Sequence[FeatureSetting]) -> str:
    """Format features as a label.

    >>> format_features(["sasa", {"name": "contacts", "cutoff": 0.5}])
    'sasa + contacts:cutoff=0.5'
    """
    labels = []
    for feature in features:
        options = {"name": feature} if isinstance(feature, str) else dict(feature)
        labels.append(f"{options.pop('name', '')}:{_format_value(options)[1:-1]}".removesuffix(":"))
    return _COMBINATION_SEPARATOR.join(labels)
