"""The map from the states of sites to the states of subsystems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise

import numpy as np

from distmarkov.arrays import Array, compute_offsets
from distmarkov.engine.blocks import Block, PassRequirements
from distmarkov.engine.passes import Statistic, merge_elementwise, reduce_blocks
from distmarkov.engine.write import materialize_ensemble
from distmarkov.ensemble.ensemble import Ensemble, Site, require_ensemble
from distmarkov.errors import DistmarkovError, TooLargeError, format_items
from distmarkov.imd.product.subsystems import Pools, create_column_names, expand_pool_values
from distmarkov.jit import compile_kernel
from distmarkov.results.base import Result
from distmarkov.storage.directory import Location

MAX_JOINT_STATES = 1_000_000


@compile_kernel
def _find_first_occurrences(rows: Array) -> Array:
    """Return the index of the first row equal to each row, or -1 if it contains -1, using a hash table."""
    n_rows, width = rows.shape
    n_bits = 1
    while 1 << n_bits < 2 * n_rows:
        n_bits += 1
    slots, first_rows = np.full(1 << n_bits, -1, np.int32), np.empty(n_rows, np.int32)
    for t in range(n_rows):
        key, min_label = np.uint64(0), 0
        for j in range(width):
            key = (key + np.uint64(rows[t, j] + 1)) * np.uint64(0x9E3779B97F4A7C15)
            key ^= key >> np.uint64(32)
            min_label = min(min_label, rows[t, j])
        slot, first_rows[t] = np.int64(key >> np.uint64(64 - n_bits)), -1
        while min_label == 0 and first_rows[t] < 0:
            if slots[slot] < 0:
                slots[slot] = t
            is_equal = True
            for j in range(width):
                is_equal &= rows[slots[slot], j] == rows[t, j]
            if is_equal:
                first_rows[t] = slots[slot]
            slot = (slot + 1) & (len(slots) - 1)
    return first_rows


def _find_unique_rows(max_states: int, *tables: Array) -> Array:
    """Return the unique rows of all `tables` that contain no -1, in order of first appearance."""
    rows = np.concatenate(tables, dtype=np.int32)
    unique_rows: Array = rows[_find_first_occurrences(rows) == np.arange(len(rows))]
    if len(unique_rows) > max_states:
        raise TooLargeError(
            f"A subsystem of {rows.shape[1]} columns visits over {max_states:,} joint states, which is the "
            "limit for this number of frames. Split it, or pass its sites as features, which are clustered."
        )
    return unique_rows


def _find_block_combinations(max_states: int, offsets: Array, block: Block) -> list[Array]:
    return [_find_unique_rows(max_states, block.data[:, start:stop]) for start, stop in pairwise(offsets)]


def _merge_combinations(max_states: int, first: list[Array], second: list[Array]) -> list[Array]:
    return merge_elementwise(partial(_find_unique_rows, max_states), first, second)


def _assign_rows(combinations: Sequence[Array | None], offsets: Array, rows: Array) -> Array:
    states = np.take(rows, offsets[:-1], axis=1)
    for index, (table, (start, stop)) in enumerate(zip(combinations, pairwise(offsets), strict=True)):
        if table is not None:
            codes = _find_first_occurrences(np.concatenate([table, rows[:, start:stop]], dtype=np.int32))[len(table) :]
            states[:, index] = np.where(codes < len(table), codes, -1)
    return states


@dataclass(frozen=True, eq=False, repr=False)
class JointStates(Result):
    """Hold the map from the states of sites to one state per subsystem.

    Attributes
    ----------
    column_sites : list of list of str or int
        The site of each column of each subsystem.
    combinations : list of ndarray of shape (n_states, n_columns) or None
        For each subsystem, row ``j`` holds the site labels of its state ``j``. Only visited combinations are listed,
        sorted, which is Kronecker order if all were visited. An entry is None for a subsystem of a single column,
        whose labels are used unchanged.
    """

    column_sites: list[list[Site]]
    combinations: list[Array | None]

    def get_site_labels(self, subsystem_index: int, states: Array) -> Array:
        """Return the site labels of states of one subsystem.

        Parameters
        ----------
        subsystem_index : int
            The index of the subsystem.
        states : ndarray of shape (...)
            State labels of that subsystem.

        Returns
        -------
        ndarray of shape (..., n_columns)
            The label of each of its columns.
        """
        table = self.combinations[subsystem_index]
        return states[..., None] if table is None else np.asarray(table[states])

    def assign_lazily(self, ens: Ensemble) -> Ensemble:
        """Assign the states lazily, so that they are computed on each read.

        Parameters
        ----------
        ens : Ensemble
            States of the sites.

        Returns
        -------
        Ensemble
            The states of `assign`.

        Raises
        ------
        DistmarkovError
            If `ens` lacks a site, or has another number of columns for one.
        """
        ens = require_ensemble(ens, "states")
        columns = [ens.get_site_columns(dict.fromkeys(sites)) for sites in self.column_sites]
        widths = list(map(len, columns))
        for sites, width in zip(self.column_sites, widths, strict=True):
            if width != len(sites):
                raise DistmarkovError(
                    f"The sites {format_items(dict.fromkeys(sites))} have {width} columns in ens; expected "
                    f"{len(sites)}. Pass states with the columns that the model was fitted to."
                )
        site_states, names = ens.select_columns(np.concatenate(columns)), create_column_names(len(columns))
        if site_states.n_columns == len(names):
            return replace(site_states, columns=names, sites=names)
        return site_states.map(partial(_assign_rows, self.combinations, compute_offsets(widths)), names, np.int32)

    def assign(self, ens: Ensemble, store: Location | None = None) -> Ensemble:
        """Assign the state of every subsystem in every frame.

        Parameters
        ----------
        ens : Ensemble
            States of the sites.
        store : str or path-like, optional
            The store to write the states to.

        Returns
        -------
        Ensemble
            States, with one column per subsystem; -1 where a site has -1 or the combination is unknown.

        Raises
        ------
        DistmarkovError
            If `ens` lacks a site, or has another number of columns for one.
        """
        return materialize_ensemble(self.assign_lazily(ens), store, "assigning subsystem states")

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The number of subsystems, and the number of columns of each.
        """
        return {"subsystems": len(self.column_sites), "columns": format_items(list(map(len, self.column_sites)))}


def find_joint_states(
    ens: Ensemble, columns: Sequence[Array], pools: Pools, max_states: int = MAX_JOINT_STATES
) -> JointStates:
    """Find the label combinations that each pool visits, up to `max_states`. Single columns need no pass."""
    max_states = min(max_states, MAX_JOINT_STATES)
    multi_columns = {index: indices for index, indices in enumerate(columns) if len(indices) > 1}
    visited = {}
    if multi_columns:
        site_states = ens.select_columns(np.concatenate(list(multi_columns.values())))
        offsets = compute_offsets(list(map(len, multi_columns.values())))
        find_in_block = partial(_find_block_combinations, max_states, offsets)
        frame_bytes = 24 + 8 * site_states.n_columns
        requirements = PassRequirements(frame_bytes=frame_bytes, min_frames=8192, remedy="Use fewer sites.")
        statistic = Statistic("joint states", find_in_block, partial(_merge_combinations, max_states), requirements)
        visited = dict(zip(multi_columns, reduce_blocks(site_states, statistic), strict=True))
    merge_tables = partial(_find_unique_rows, max_states)
    tables = [reduce(merge_tables, [visited[i] for i in pool]) if pool[0] in visited else None for pool in pools]
    tables = [None if table is None else table[np.lexsort(table.T[::-1])] for table in tables]
    return JointStates([[ens.sites[i] for i in indices] for indices in columns], expand_pool_values(pools, tables))
