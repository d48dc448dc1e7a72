"""Validation and normalisation of subsystems, pools and per-subsystem options.

A *pool* lists the indices of identical subsystems that share one model. An unpooled subsystem is a pool of one.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Ensemble, Site
from distmarkov.ensemble.time import Lag, is_collection
from distmarkov.errors import DistmarkovError, format_items, format_value, require_count
from distmarkov.imd.dependency.partition import Partition

type SubsystemsOption = Partition | Iterable[Iterable[Site]]
type Pools = Sequence[Sequence[int]]


def _require_nested_lists(name: str, value: Any, expected: str) -> list[list[Any]]:
    if not is_collection(value) or not all(map(is_collection, groups := list(value))):
        raise DistmarkovError(f"{name} is {format_value(value):.80}; expected {expected}.")
    return [list(group) for group in groups]


def parse_subsystems(name: str, value: SubsystemsOption) -> list[list[Site]]:
    """Return the sites of each subsystem. `value`, the argument `name`, is a partition or a list of lists of sites."""
    expected = "a partition, or a list of lists of sites such as [['a', 'b'], ['c']]"
    groups = _require_nested_lists(name, getattr(value, "subsystems", value), expected)
    subsystems = [[site.item() if isinstance(site, np.generic) else site for site in group] for group in groups]
    if not subsystems:
        raise DistmarkovError(f"{name} has no subsystem. If every site is fast, use a shorter lag or other features.")
    for index, sites in enumerate(subsystems):
        if not sites or not all(isinstance(site, str | int) for site in sites):
            raise DistmarkovError(f"{name}[{index}] must list one or more sites, each a str or an int.")
    if duplicates := [site for site, count in Counter(s for sites in subsystems for s in sites).items() if count > 1]:
        raise DistmarkovError(f"{name} lists sites more than once: {format_items(duplicates)}. List each site once.")
    return subsystems


def format_subsystem(subsystems: Sequence[Sequence[Site]], index: int) -> str:
    """Format the index and the first sites of a subsystem for a message.

    >>> format_subsystem([["a"], ["b", "c"]], 1)
    'Subsystem 1 (b, c)'
    """
    return f"Subsystem {index} ({format_items(subsystems[index], 3)})"


def format_subsystems(subsystems: Sequence[Sequence[Site]], details: Mapping[int, str]) -> str:
    """Format the first three subsystems in `details`, each with its first sites and its entry.

    >>> format_subsystems([["a"], ["b", "c"]], {1: "3 states", 0: "2 states"})
    'subsystem 1 (b, c): 3 states; subsystem 0 (a): 2 states'
    """
    items = [f"subsystem {i} ({format_items(subsystems[i], 3)}): {text}" for i, text in islice(details.items(), 3)]
    return "; ".join(items + [f"and {len(details) - 3:,} more"] * (len(details) > 3))


def create_column_names(n_subsystems: int) -> list[str]:
    """Create the column names of an ensemble that holds the state of each subsystem."""
    return [f"subsystem {index}" for index in range(n_subsystems)]


def broadcast_option(name: str, value: Any, n_subsystems: int) -> list[Any]:
    """Return one value of the option `name` per subsystem, given a single value or a list."""
    values = list(value) if is_collection(value) else [value] * n_subsystems
    if len(values) != n_subsystems:
        raise DistmarkovError(
            f"{name} has {len(values)} entries; expected one value, or one for each of the {n_subsystems} subsystems."
        )
    return values


def parse_pools(pool: bool | Pools | None, columns: Sequence[Array]) -> list[list[int]]:
    """Return the sorted pools of all subsystems, given the option `pool` and the column indices of each subsystem."""
    n = len(columns)
    value = [] if pool is None or pool is False else [range(n)] if pool is True else pool
    groups = _require_nested_lists("pool", value, "True, or lists of subsystem indices such as [[0, 1, 2]]")
    pools = [sorted(require_count("An index in pool", index, 0) for index in group) for group in groups]
    indices = [index for members in pools for index in members]
    if len(set(indices)) < len(indices) or max(indices, default=0) >= n:
        raise DistmarkovError(f"pool lists {format_items(indices)}; expected distinct indices from 0 to {n - 1}.")
    require_equal_in_pools("numbers of columns", pools, list(map(len, columns)))
    return sorted([*filter(None, pools), *([index] for index in set(range(n)) - set(indices))])


def require_equal_in_pools(quantity: str, pools: Pools, values: Sequence[object]) -> None:
    """Reject a pool whose members differ in `values`, which has one entry per subsystem."""
    for pool in pools:
        if len(distinct := dict.fromkeys(values[index] for index in pool)) > 1:
            raise DistmarkovError(
                f"The pooled subsystems {format_items(pool)} have different {quantity} ({format_items(distinct)}). "
                "Pool only identical subunits, with their sites in the same order."
            )


def expand_pool_values[T](pools: Pools, values: Iterable[T]) -> list[T]:
    """Return one value per subsystem, given one per pool."""
    by_subsystem = {index: value for pool, value in zip(pools, values, strict=True) for index in pool}
    return [by_subsystem[index] for index in range(len(by_subsystem))]


def parse_lags(ens: Ensemble, lag: Lag | Sequence[Lag], pools: Pools) -> list[int]:
    """Return the lag of each subsystem, in frames."""
    lags = ens.lag_frames(broadcast_option("lag", lag, sum(map(len, pools))))
    require_equal_in_pools("lags", pools, lags)
    return lags
