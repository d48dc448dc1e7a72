"""Cross-validation of the product against one joint model of the same subsystems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, pairwise
from math import prod

import numpy as np
from scipy import sparse
from scipy.special import stdtrit

from distmarkov.arrays import Array
from distmarkov.ensemble.time import convert_to_timescales, get_frame_duration
from distmarkov.errors import format_items
from distmarkov.imd.product.fit import IMD, fit_subsystem_model
from distmarkov.imd.product.model import format_state_count
from distmarkov.imd.product.processes import find_slowest_processes
from distmarkov.imd.product.subsystems import Pools, expand_pool_values
from distmarkov.markov.analysis.labels import locate_labels
from distmarkov.markov.counting.counts import Counts, convert_to_counts
from distmarkov.markov.linalg.connectivity import compute_entry_rows
from distmarkov.markov.msm import MSM
from distmarkov.results.base import Result, declare_dimensions, format_numbers

_MIN_COUNTS_PER_STATE = 20  # the mean effective count that a joint model needs
_MAX_JOINT_STATES = 4_096
_MAX_COARSE_SUBSYSTEMS = 12
_MAX_EXTRA_PAIRS = 200
_MAX_GROUP_SIZE = 4  # with more two-state subsystems, the noise of the joint model hides a coupling
_SIGNIFICANCE_LEVEL = 0.005
_MIN_COUPLED_GAIN = 0.01
_N_TIMESCALES = 5


@dataclass(frozen=True, eq=False, repr=False)
class JointComparison(Result):
    """Hold the held-out log-likelihoods of a joint model and of the product.

    Both models normalise the counts of the other folds, with one pseudocount spread evenly over each row.

    Attributes
    ----------
    subsystems : list of int
        The indices of the compared subsystems.
    coarse : bool
        Whether each subsystem was coarse-grained to the two sides of its slowest process.
    n_states : int
        The number of states of the joint model.
    n_candidates : int
        The number of pairs of subsystems among which this one is the most dependent; 1 if there was no selection.
    product_log_likelihood, joint_log_likelihood : float
        The mean log-likelihood per held-out transition.
    standard_error : float
        The standard error of their difference, from its variation over the folds.
    joint_is_better : bool
        Whether the joint model is significantly better (one-sided t test at the level 0.5% / `n_candidates`).
    unseen_fraction : float
        The fraction of the held-out transitions that are absent from the training folds of the joint model.
    product_timescales, joint_timescales : ndarray of shape (k,)
        The slowest timescales, estimated from all folds.
    unit : str
        The unit of the timescales.
    """

    subsystems: list[int]
    coarse: bool
    n_states: int
    n_candidates: int
    product_log_likelihood: float
    joint_log_likelihood: float
    standard_error: float
    joint_is_better: bool
    unseen_fraction: float
    product_timescales: Array = field(metadata=declare_dimensions("process"))
    joint_timescales: Array = field(metadata=declare_dimensions("process"))
    unit: str

    @property
    def gain(self) -> float:
        """Return the joint model's improvement as a fraction of the product's log-likelihood; negative if worse."""
        return 1 - self.joint_log_likelihood / self.product_log_likelihood

    @property
    def coupled(self) -> bool:
        """Return whether the joint model is better both significantly and by more than 1%."""
        return self.joint_is_better and self.gain > _MIN_COUPLED_GAIN

    @property
    def verdict(self) -> str:
        """Return a message that states the outcome."""
        subject = f"{'the slowest processes of ' * self.coarse}subsystems {format_items(self.subsystems)}"
        selection = f"; the worst of {self.n_candidates} pairs" if self.n_candidates > 1 else ""
        prefix = f"On held-out data, a joint model of {subject} ({self.n_states:,} states{selection})"
        if not self.joint_is_better:
            return f"{prefix} is no better than their product."
        conclusion = f"they are {'weakly ' * (not self.coupled)}coupled, or pooled but not identical"
        return f"{prefix} improves on their product by {self.gain:.2%} in log-likelihood, so {conclusion}."

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The verdict, and the log-likelihoods and timescales of the two models.
        """
        return {
            "verdict": self.verdict,
            "log-likelihood": f"product {self.product_log_likelihood:.5g}, joint {self.joint_log_likelihood:.5g} "
            f"(difference to +-{self.standard_error:.2g})",
            f"product timescales ({self.unit})": format_numbers(self.product_timescales),
            f"joint timescales ({self.unit})": format_numbers(self.joint_timescales),
        }


@dataclass(frozen=True, eq=False)
class JointSpace:
    """Define the joint states of several subsystems, and the comparisons to make on them.

    A joint state is a mixed-radix number in Kronecker order, with one digit per subsystem. ``digits[axis]`` has the
    digit of each state in ``labels[axis]``. Each entry of `searches` lists candidate groups of axes, and yields one
    comparison: that of its most dependent group.
    """

    subsystems: list[int]
    labels: list[Array]
    digits: list[Array]
    searches: list[list[tuple[int, ...]]]

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the radix of each subsystem."""
        return tuple(int(digits.max()) + 1 for digits in self.digits)

    def encode_states(self, states: Array) -> Array:
        """Return the joint state of each row of subsystem `states`; -1 where a state is outside its model."""
        codes, is_valid = np.zeros(len(states), np.int32), np.ones(len(states), bool)
        for subsystem, labels, digits, radix in zip(self.subsystems, self.labels, self.digits, self.shape, strict=True):
            indices, is_present = locate_labels(labels, states[:, subsystem])
            is_valid &= is_present
            codes = codes * radix + digits[indices]
        return np.where(is_valid, codes, -1)


def _split_slowest_process(model: MSM) -> tuple[float, Array]:
    """Return the modulus of the slowest eigenvalue, and the side of that process, 0 or 1, of each state."""
    if len(model.states) == 1:
        return 0.0, np.zeros(1, np.int32)
    values = model.eigenfunctions(1)[:, 0].real
    order = np.argsort(values, kind="stable")
    weights = model.stationary_distribution[order]
    # Maximise the explained variance. A split at 0 would divide the larger well where the other is rare.
    lower_weights, upper_weights = np.cumsum(weights)[:-1], np.cumsum(weights[::-1])[-2::-1]
    split = np.argmax(np.cumsum(weights * values[order])[:-1] ** 2 / (lower_weights * upper_weights))
    return float(abs(model.eigenvalues(2)[1])), (np.argsort(order) > split).astype(np.int32)


def plan_joint_spaces(
    imd: IMD, n_pairs: int, n_folds: int, requested_pairs: Sequence[Sequence[int]]
) -> tuple[list[JointSpace], list[JointSpace], list[str]]:
    """Return the main joint spaces that the data supports, those of extra pairs, and a note on each omitted space.

    The extra pairs are `requested_pairs` and the consecutive members of each pool.
    """
    dynamic = [i for i, size in enumerate(imd.shape) if size > 1]
    if len({model.lag for model in imd.models}) > 1:
        return [], [], ["The subsystems have different lags, so they have no product to compare with a joint model."]
    if len(dynamic) < 2:
        return [], [], ["Fewer than two subsystems move, so the product is the joint model."]
    if n_folds < 3:
        return [], [], ["The data is too short to hold any out, so the product was not compared with a joint model."]
    max_states = min(_MAX_JOINT_STATES, n_pairs // imd.lag // _MIN_COUNTS_PER_STATE)
    spaces, notes = [], []
    if imd.n_states <= max_states:
        labels = [imd.models[i].states for i in dynamic]
        digits = [np.arange(len(states)) for states in labels]
        spaces.append(JointSpace(dynamic, labels, digits, [[tuple(range(len(dynamic)))]]))
    else:
        notes.append(
            f"A joint model of all {format_state_count(imd.n_states)} global states cannot be estimated: "
            f"with {n_pairs // imd.lag:,} effective counts, the limit is {max_states:,} states."
        )
    splits = expand_pool_values(imd.pools, (_split_slowest_process(imd.models[pool[0]]) for pool in imd.pools))
    slowest = sorted(dynamic, key=lambda i: -splits[i][0])[:_MAX_COARSE_SUBSYSTEMS]
    if (group_size := min(_MAX_GROUP_SIZE, len(slowest), max_states.bit_length() - 1)) < 2:
        return spaces, [], notes

    def create_coarse_space(members: list[int], searches: list[list[tuple[int, ...]]]) -> JointSpace:
        return JointSpace(members, [imd.models[i].states for i in members], [splits[i][1] for i in members], searches)

    searches = [] if spaces and 2**group_size == imd.n_states else [[tuple(range(group_size))]]
    if len(slowest) > 2:
        searches.append(list(combinations(range(len(slowest)), 2)))
    if searches:
        spaces.append(create_coarse_space(slowest, searches))
    candidates = [*(pair for pool in imd.pools for pair in pairwise(pool)), *requested_pairs]
    dynamic_set, slowest_set = set(dynamic), set(slowest)
    extra_pairs = [pair for pair in candidates if dynamic_set.issuperset(pair) and not slowest_set.issuperset(pair)]
    return spaces, [create_coarse_space(list(pair), [[(0, 1)]]) for pair in extra_pairs[:_MAX_EXTRA_PAIRS]], notes


@dataclass(frozen=True, eq=False)
class _JointCounts:
    """Hold n sparse joint transition counts by fold. `sources` and `targets` are (n_subsystems, n) digits."""

    sources: Array
    targets: Array
    folds: Array
    counts: Array
    shape: tuple[int, ...]

    def ravel_states(self) -> tuple[Array, ...]:
        """Return the joint source state and the joint target state of each entry."""
        return tuple(np.ravel_multi_index(tuple(digits), self.shape) for digits in (self.sources, self.targets))

    def select_axes(self, axes: list[int]) -> _JointCounts:
        """Sum the counts over all subsystems but those at `axes`."""
        shape = tuple(self.shape[axis] for axis in axes)
        key_shape = (*shape, *shape, int(self.folds.max()) + 1)
        keys = np.ravel_multi_index((*self.sources[axes], *self.targets[axes], self.folds), key_shape)
        keys, inverse = np.unique(keys, return_inverse=True)
        *digits, folds = np.unravel_index(keys, key_shape)
        sources, targets = np.split(np.array(digits), 2)
        return _JointCounts(sources, targets, folds, np.bincount(inverse, self.counts), shape)

    def pool_axes(self, axes: list[int]) -> _JointCounts:
        """Concatenate the transitions of the identical subsystems at `axes`, as those of a single subsystem."""
        sources, targets = (digits[axes].reshape(1, -1) for digits in (self.sources, self.targets))
        folds, counts = (np.tile(values, len(axes)) for values in (self.folds, self.counts))
        return _JointCounts(sources, targets, folds, counts, (self.shape[axes[0]],))

    def _sum_other_folds(self, keys: Array) -> Array:
        """Sum, for each entry, the counts that have the same key and another fold."""
        fold_keys = keys * (self.folds.max() + 1) + self.folds
        inverses = [np.unique(values, return_inverse=True)[1] for values in (keys, fold_keys)]
        totals, fold_totals = (np.bincount(inverse, self.counts)[inverse] for inverse in inverses)
        return np.asarray(totals - fold_totals)

    def predict_held_out(self) -> tuple[Array, Array]:
        """Return the log-probability and the count of each entry's transition, from all folds but the entry's."""
        (sources, targets), n_states = self.ravel_states(), prod(self.shape)
        training_counts = self._sum_other_folds(sources * n_states + targets)
        return np.log((training_counts + 1 / n_states) / (self._sum_other_folds(sources) + 1)), training_counts

    def fit_model(self, reversible: bool) -> MSM:
        """Fit an MSM to all folds."""
        matrix = sparse.csr_array((self.counts, self.ravel_states()), (prod(self.shape),) * 2)
        return fit_subsystem_model(convert_to_counts(matrix), reversible)


def _group_axes_by_pool(subsystems: Sequence[int], pools: Pools) -> list[list[int]]:
    """Return the indices in `subsystems` of the members of each pool that has any there."""
    return [axes for pool in pools if (axes := [axis for axis, index in enumerate(subsystems) if index in pool])]


def _cross_validate_counts(imd: IMD, subsystems: list[int], table: _JointCounts, n_candidates: int) -> JointComparison:
    """Compare the two models by leaving out each fold in turn. The timescales of the result are empty."""
    joint, training_counts = table.predict_held_out()
    pool_axes = _group_axes_by_pool(subsystems, imd.pools)
    product = sum(table.pool_axes(axes).predict_held_out()[0].reshape(len(axes), -1).sum(axis=0) for axes in pool_axes)
    weights = table.counts / table.counts.sum()
    fold_weights, gains = np.bincount(table.folds, weights), np.bincount(table.folds, weights * (joint - product))
    n_folds = np.count_nonzero(fold_weights)
    error = np.sqrt(np.sum((gains - gains.sum() * fold_weights) ** 2) * n_folds / (n_folds - 1))
    return JointComparison(
        subsystems=subsystems,
        coarse=table.shape != tuple(len(imd.models[i].states) for i in subsystems),
        n_states=prod(table.shape),
        n_candidates=n_candidates,
        product_log_likelihood=float(np.sum(weights * product)),
        joint_log_likelihood=float(weights @ joint),
        standard_error=float(error),
        joint_is_better=bool(gains.sum() > stdtrit(n_folds - 1, 1 - _SIGNIFICANCE_LEVEL / n_candidates) * error),
        unseen_fraction=float(weights[training_counts == 0].sum()),
        product_timescales=np.empty(0),
        joint_timescales=np.empty(0),
        unit=imd.time_unit,
    )


def _add_timescales(imd: IMD, comparison: JointComparison, table: _JointCounts) -> JointComparison:
    pool_axes, lag_time = _group_axes_by_pool(comparison.subsystems, imd.pools), imd.lag * get_frame_duration(imd.dt)
    factors = [model for axes in pool_axes for model in [table.pool_axes(axes).fit_model(imd.reversible)] * len(axes)]
    product = find_slowest_processes(factors, _N_TIMESCALES, None).timescales * lag_time
    joint = convert_to_timescales(table.fit_model(imd.reversible).eigenvalues(len(product) + 1)[1:], lag_time)
    return replace(comparison, product_timescales=product[: len(joint)], joint_timescales=joint)


def _decode_counts(space: JointSpace, counts: Counts) -> _JointCounts | None:
    """Split the joint states of `counts` into digits. Return None if fewer than three folds have transitions."""
    entries = counts.by_fold.tocoo()
    if len(np.unique(entries.col)) < 3:
        return None
    indices = compute_entry_rows(counts.matrix)[entries.row], counts.matrix.indices[entries.row]
    sources, targets = (np.array(np.unravel_index(counts.states[i], space.shape), np.int16) for i in indices)
    return _JointCounts(sources, targets, entries.col, entries.data.astype(np.float64), space.shape)


def _find_most_dependent_group(
    imd: IMD, candidates: Sequence[tuple[JointSpace, _JointCounts, tuple[int, ...]]], n_candidates: int
) -> JointComparison:
    """Compare each candidate (space, its counts, group of axes), and return the result furthest from independence."""
    results = []
    for space, space_table, group in candidates:
        axes = sorted(group, key=space.subsystems.__getitem__)
        table = space_table.select_axes(axes)
        results.append((_cross_validate_counts(imd, [space.subsystems[i] for i in axes], table, n_candidates), table))
    return _add_timescales(imd, *max(results, key=lambda result: (result[0].joint_is_better, result[0].gain)))


def compare_joint_space(imd: IMD, space: JointSpace, counts: Counts) -> list[JointComparison]:
    """Return one comparison per search of `space`, or none if fewer than three folds of `counts` have transitions."""
    if (table := _decode_counts(space, counts)) is None:
        return []
    searches = [[(space, table, group) for group in groups] for groups in space.searches]
    return [_find_most_dependent_group(imd, candidates, len(candidates)) for candidates in searches]


def compare_extra_pairs(imd: IMD, pairs: Sequence[tuple[JointSpace, Counts]]) -> list[JointComparison]:
    """Return the comparison of the most dependent of `pairs`, or none if no pair has enough folds."""
    candidates = [(space, table, (0, 1)) for space, counts in pairs if (table := _decode_counts(space, counts))]
    return [_find_most_dependent_group(imd, candidates, len(pairs))] if candidates else []
