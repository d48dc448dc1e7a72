"""Conversion of global states and observables from the user's labels to arrays over each subsystem's states."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distmarkov.arrays import Array
from distmarkov.ensemble.ensemble import Site
from distmarkov.ensemble.time import is_collection
from distmarkov.errors import DistmarkovError, format_items, format_suggestion, format_value
from distmarkov.imd.product.subsystems import broadcast_option, format_subsystem

type Selection = int | Iterable[int | tuple[int, ...]]
type SiteSelections = Mapping[str, Selection] | Mapping[int, Selection] | Mapping[Site, Selection]
type GlobalState = int | set[int] | SiteSelections | Sequence[Selection | None] | Array
type Observable = Mapping[int, float] | Callable[[int], float] | Sequence[ArrayLike | None]


def _match_rows(table: Array, selection: Any, subject: str) -> Array:
    """Return the mask of the rows of (n_states, n_columns) `table` that equal a label or tuple in `selection`."""
    width = table.shape[1]
    is_single = not is_collection(selection) or (isinstance(selection, tuple) and width > 1)
    mask = np.zeros(len(table), bool)
    for state in [selection] if is_single else selection:
        labels = state if isinstance(state, tuple) else (state,)
        if len(labels) != width or not all(isinstance(label, Integral) for label in labels):
            expected = "an integer" if width == 1 else f"a tuple of {width} labels"
            raise DistmarkovError(f"{subject} got {format_value(state)}; expected {expected}, or a list of them.")
        if not (matches := (table == labels).all(axis=1)).any():
            choices = [tuple(row) if width > 1 else row[0] for row in np.unique(table, axis=0).tolist()]
            raise DistmarkovError(
                f"{subject} has no state {state!r} in its model: it was never visited, or is not strongly connected. "
                f"Expected one of: {format_items(choices)}."
            )
        mask |= matches
    return mask


@dataclass(frozen=True, eq=False)
class StateLabels:
    """Resolve the user's labels to the states of the subsystems of a product.

    Attributes
    ----------
    subsystems : sequence of sequence of str or int
        The sites of each subsystem.
    states : sequence of ndarray of shape (n_states,)
        The state labels of each subsystem.
    tables : sequence of ndarray of shape (n_states, n_columns)
        The site labels in each state of each subsystem, or its state labels if its sites have no states.
    site_columns : mapping of str or int to (int, ndarray)
        For each site, the index of its subsystem and of its columns in that table.
    """

    subsystems: Sequence[Sequence[Site]]
    states: Sequence[Array]
    tables: Sequence[Array]
    site_columns: Mapping[Site, tuple[int, Array]]

    def match_conditions(self, state: GlobalState) -> list[Array]:
        """Return, per subsystem, the (n_conditions, n_states) mask of the states that meet each condition."""
        masks: list[list[Array]] = [[] for _ in self.states]
        if isinstance(state, Mapping):
            for site, labels in state.items():
                if site not in self.site_columns:
                    suggestion = format_suggestion(str(site), list(map(str, self.site_columns)))
                    raise DistmarkovError(f"No subsystem has the site {site!r}. {suggestion}")
                index, columns = self.site_columns[site]
                masks[index].append(_match_rows(self.tables[index][:, columns], labels, f"Site {site!r}"))
        elif isinstance(state, set | frozenset) or not is_collection(state):
            selection: Any = list(state) if isinstance(state, set | frozenset) else [state]
            _match_rows(np.concatenate(self.tables, axis=None)[:, None], selection, "The product")
            return [np.isin(table, selection).T for table in self.tables]
        else:
            for index, selection in enumerate(broadcast_option("The global state", state, len(self.states))):
                if selection is not None:
                    items = [selection, *selection] if is_collection(selection) else []
                    has_site_labels = any(isinstance(item, tuple) for item in items)
                    table = self.tables[index] if has_site_labels else self.states[index][:, None]
                    masks[index].append(_match_rows(table, selection, format_subsystem(self.subsystems, index)))
        return [np.array(rows, bool).reshape(-1, len(states)) for rows, states in zip(masks, self.states, strict=True)]

    def match_states(self, state: GlobalState) -> list[Array]:
        """Return, per subsystem, the (n_states,) mask of the states that meet all conditions of `state`."""
        return [np.asarray(conditions.all(axis=0)) for conditions in self.match_conditions(state)]

    def evaluate_observable(self, observable: Observable, combine: np.ufunc) -> list[Array]:
        """Return each subsystem's term or factor of `observable` on its states, reducing its sites with `combine`."""
        if isinstance(observable, Mapping) or callable(observable):
            labels = np.unique(np.concatenate(self.tables, axis=None))
            if isinstance(observable, Mapping):
                _match_rows(labels[:, None], list(observable), "The product")
                outputs = [observable.get(label, 0.0) for label in labels.tolist()]
            else:
                outputs = [observable(label) for label in labels.tolist()]
            values = _require_finite_values("observable", outputs, len(labels))
            return [combine.reduce(values[np.searchsorted(labels, table)], axis=1) for table in self.tables]
        return [
            np.full(len(self.states[index]), combine.identity, np.float64)
            if entry is None
            else _require_finite_values(f"observable[{index}]", entry, len(self.states[index]))
            for index, entry in enumerate(broadcast_option("observable", observable, len(self.states)))
        ]


def _require_finite_values(name: str, values: ArrayLike, n_states: int) -> Array:
    try:
        array = np.asarray(values, np.float64)
    except TypeError, ValueError:
        array = np.empty(0)
    if array.shape != (n_states,) or not np.isfinite(array).all():
        raise DistmarkovError(f"{name} must give a finite number for each of {n_states} states.")
    return array
