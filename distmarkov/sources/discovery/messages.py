"""Diagnostics that list source files or trajectories."""

from collections.abc import Collection, Mapping

from distmarkov.diagnostics import Code, Diagnostic
from distmarkov.errors import format_items

MAX_LISTED_ITEMS = 50


def make_diagnostics(code: Code, items: Collection[str], template: str, remedy: str = "") -> list[Diagnostic]:
    """Return one warning whose `template` is filled with the first `items`, or none if there are no items.

    The values of a mapping are shown in parentheses. The diagnostic's values are ``count`` and the first ``items``.
    """
    labels = [f"{item} ({detail})" for item, detail in items.items()] if isinstance(items, Mapping) else items
    message, listed_items = template.format(format_items(labels, 3)), list(items)[:MAX_LISTED_ITEMS]
    return [Diagnostic.warning(code, message, remedy, count=len(items), items=listed_items)] if items else []
