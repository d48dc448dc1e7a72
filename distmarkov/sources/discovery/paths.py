"""Operations on the text of a path or URL."""

import re
from collections.abc import Iterator
from typing import Any


def make_natural_key(name: str) -> list[Any]:
    """Return a sort key that orders numbers by value, and a name before the names that extend its stem.

    >>> sorted(["run10.nc", "run2.nc", "run.nc"], key=make_natural_key)
    ['run.nc', 'run2.nc', 'run10.nc']
    """
    stem, *suffix = re.split(r"\.(?=[A-Za-z][^./]*$)", name)
    key: list[Any] = [int(token) if index % 2 else token for index, token in enumerate(re.split("([0-9]+)", stem))]
    return [*key, -1, *suffix] if suffix else key


def get_basename(path: str) -> str:
    """Return the last component of a path or URL."""
    return path.rpartition("/")[2]


def get_parent(path: str) -> str:
    """Return a path or URL without its last component."""
    return path.rpartition("/")[0]


def iter_ancestors(path: str) -> Iterator[str]:
    """Yield `path`, then each directory that contains it."""
    while path:
        yield path
        path = get_parent(path)
