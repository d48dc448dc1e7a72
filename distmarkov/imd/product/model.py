"""The Kronecker product of independent Markov models."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from math import log10, prod
from typing import TypeIs

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from distmarkov.arrays import Array
from distmarkov.diagnostics import warn
from distmarkov.ensemble.ensemble import Ensemble, Site
from distmarkov.ensemble.frames import MemoryFrames
from distmarkov.ensemble.time import Duration, Lag, format_frames, format_time, get_time_unit, is_collection
from distmarkov.errors import DistmarkovError, TooLargeError, format_items, format_value, require_choice, require_count
from distmarkov.imd.product import lumping
from distmarkov.imd.product.global_states import GlobalState, Observable, StateLabels
from distmarkov.imd.product.joint_states import JointStates
from distmarkov.imd.product.kronecker import apply_factors, convolve_distributions, propagate_by_squaring
from distmarkov.imd.product.processes import Processes, find_slowest_processes
from distmarkov.imd.product.subsystems import create_column_names, format_subsystem
from distmarkov.markov.analysis.observables import convert_to_lag_steps, propagate_observable
from distmarkov.markov.counting.counts import MAX_DENSE_STATES
from distmarkov.markov.linalg.connectivity import label_connected_components
from distmarkov.markov.msm import MSM, fit_msm
from distmarkov.markov.sampling import Seed, create_generator, require_stochastic_matrix, sample_chains
from distmarkov.results.base import Result

type Times = Lag | Iterable[Lag]

MAX_VECTOR_STATES = 2**26

_MAX_SQUARING_STATES = 200
_COMBINE_OPERATIONS: dict[str, np.ufunc] = {"product": np.multiply, "sum": np.add}


@dataclass(frozen=True, eq=False, repr=False)
class Product(Result):
    """Represent P = P_1 (x) ... (x) P_N, and evaluate queries on it without enumerating its states.

    A *global state*, or a set of them, is written in one of three ways:

    - ``{"gate1": 0, "gate2": [0, 1]}``: one or more labels for selected sites; the others are unconstrained. In a
      model of features, a site denotes its subsystem.
    - ``[0, [1, 2], None]``: the same for each subsystem in order. A tuple holds the labels of its sites.
    - ``0`` or ``{0, 2}``: that label, or one of these, at every site.

    A start that is a set denotes the stationary distribution restricted to that set. *Times* are written like lags: an
    int is frames, a string is physical, and a list gives an array. Each must be a multiple of the lag.

    Attributes
    ----------
    subsystems : list of list of str or int
        The sites of each subsystem.
    models : list of MSM
        The model of each subsystem.
    joint_states : JointStates or None
        The map from the states of sites to those of subsystems; None if the sites have no states.
    """

    subsystems: list[list[Site]]
    models: list[MSM]
    joint_states: JointStates | None

    @property
    def lag(self) -> int:
        """Return the lag of all subsystems, in frames, or raise DistmarkovError if their lags differ."""
        return self._get_factors()[0].lag

    @property
    def dt(self) -> Duration | None:
        """Return the time between frames, or None if it is unknown."""
        return self.models[0].dt

    @property
    def time_unit(self) -> str:
        """Return the default unit of times: that of `dt`, or "frames"."""
        return get_time_unit(self.dt)

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the number of states of each subsystem."""
        return tuple(len(model.states) for model in self.models)

    @property
    def n_states(self) -> int:
        """Return the exact number of global states."""
        return prod(self.shape)

    def _format_lags(self) -> list[str]:
        return list(dict.fromkeys(format_frames(model.lag, model.dt) for model in self.models))

    def _get_factors(self) -> list[MSM]:
        """Return `models` after checking that they share a lag, which any propagation in time requires."""
        if len(lags := self._format_lags()) > 1:
            raise DistmarkovError(
                f"The subsystems have different lags ({format_items(lags, 3)}), and a product needs one. "
                "Use each of `models` separately, or fit all at the longest lag."
            )
        return self.models

    @cached_property
    def _labels(self) -> StateLabels:
        states, joint = [model.states for model in self.models], self.joint_states
        tables = [joint.get_site_labels(i, labels) if joint else labels[:, None] for i, labels in enumerate(states)]
        site_columns = {
            site: (i, np.flatnonzero([site == other for other in joint.column_sites[i]] if joint else [True]))
            for i, sites in enumerate(self.subsystems)
            for site in sites
        }
        return StateLabels(self.subsystems, states, tables, site_columns)

    def processes(self, k: int | None = None, unit: str | None = None) -> Processes:
        """Return the slowest global processes, and the subsystems that contribute to each.

        Parameters
        ----------
        k : int, optional
            The number of processes. Default: up to 10.
        unit : str, optional
            The unit of time. Default: `time_unit`.

        Returns
        -------
        Processes
            The processes, slowest first, without intervals.

        Raises
        ------
        DistmarkovError
            If the subsystems have different lags, or `k` is out of range.
        """
        processes = find_slowest_processes(self._get_factors(), 10 if k is None else k, unit)
        if k is not None and (count := len(processes.timescales)) < k:
            warn("fewer_than_requested", f"k={k}, but the model has {count} timescales.", k=int(k), available=count)
        return processes

    def timescales(self, k: int | None = None, unit: str | None = None) -> Array:
        """Return the slowest global relaxation times, with multiplicity.

        Parameters
        ----------
        k : int, optional
            The number of timescales. Default: up to 10.
        unit : str, optional
            The unit of time. Default: `time_unit`.

        Returns
        -------
        ndarray of shape (k,)
            The timescales, in descending order.

        Raises
        ------
        DistmarkovError
            If the subsystems have different lags, or `k` is out of range.
        """
        return self.processes(k, unit).timescales

    def _resolve_start(self, start: GlobalState | None) -> list[Array]:
        """Return each subsystem's stationary distribution, restricted to `start` if given."""
        distributions = []
        for index, mask in enumerate(self._labels.match_states({} if start is None else start)):
            if not mask.any():
                name = format_subsystem(self.subsystems, index)
                raise DistmarkovError(f"{name} has no state that matches the start. Start from a state of its model.")
            weights = self.models[index].stationary_distribution * mask
            distributions.append(weights / weights.sum())
        return distributions

    def _propagate_start(self, start: GlobalState | None, times: Times) -> Iterator[Array]:
        steps = convert_to_lag_steps(times, self.lag, self.dt)
        if max(steps, default=0) >= 2**63:
            raise TooLargeError(f"times reaches {max(steps):.3g} lags, and the limit is 2^63. Query the equilibrium.")
        step_array = np.array(steps, np.int64)
        for model, initial in zip(self.models, self._resolve_start(start), strict=True):
            if len(initial) <= _MAX_SQUARING_STATES or not steps:
                rows = propagate_by_squaring(model.sparse_matrix.toarray(), initial, step_array)
            else:  # a density relative to equilibrium evolves like an observable of the time-reversed chain
                weights = model.stationary_distribution
                rows = propagate_observable(model.transitions.reverse_time(), weights.__mul__, initial / weights, steps)
            yield rows if is_collection(times) else rows[0]

    def distributions(self, start: GlobalState, times: Times) -> list[Array]:
        """Return the distribution of each subsystem at given times after a start.

        Parameters
        ----------
        start : GlobalState
            The initial global state or set.
        times : int or str, or a list of them
            Multiples of the lag, in frames or physical.

        Returns
        -------
        list of ndarray of shape (n_times, n_subsystem_states)
            One array per subsystem. The first axis is absent for a single time.

        Raises
        ------
        DistmarkovError
            If `start` or `times` is invalid, or the subsystems have different lags.
        """
        return list(self._propagate_start(start, times))

    def stationary_probability(self, state: GlobalState, *, log: bool = False) -> float:
        """Return the equilibrium probability of a global state or set.

        Parameters
        ----------
        state : GlobalState
            The global state or set.
        log : bool, default False
            Whether to return the natural logarithm, which cannot underflow.

        Returns
        -------
        float
            The probability or its logarithm.

        Raises
        ------
        DistmarkovError
            If `state` is malformed, or names an unknown site or label.
        """
        distributions = [model.stationary_distribution for model in self.models]
        return float(_compute_probability(distributions, self._labels.match_states(state), log))

    def transition_probability(
        self, source: GlobalState, target: GlobalState, times: Times | None = None, *, log: bool = False
    ) -> float | Array:
        """Return the probability of being in a target at given times after a source.

        Parameters
        ----------
        source, target : GlobalState
            The initial and the final global state or set.
        times : int or str, or a list of them, optional
            Multiples of the lag, in frames or physical. Default: one lag.
        log : bool, default False
            Whether to return the natural logarithm, which cannot underflow.

        Returns
        -------
        float or ndarray of shape (n_times,)
            The probability or its logarithm; an array if `times` is a list.

        Raises
        ------
        DistmarkovError
            If an argument is invalid, or the subsystems have different lags.
        """
        distributions = self._propagate_start(source, self.lag if times is None else times)
        return _compute_probability(distributions, self._labels.match_states(target), log)

    def relaxation(
        self, start: GlobalState, observable: Observable, times: Times, *, combine: str = "product"
    ) -> float | Array:
        """Return the expectation of an observable at given times after a start.

        Parameters
        ----------
        start : GlobalState
            The initial global state or set.
        observable : mapping or callable or list
            A mapping or function from a label to a number, applied at every site; a label that a mapping lacks gives 0.
            Or a list with, for each subsystem, an array over the states of its model, or None.
        times : int or str, or a list of them
            Multiples of the lag, in frames or physical.
        combine : {"product", "sum"}, default "product"
            How the numbers of the sites or subsystems combine into the observable.

        Returns
        -------
        float or ndarray of shape (n_times,)
            The expectation; an array if `times` is a list.

        Raises
        ------
        DistmarkovError
            If an argument is invalid, or the subsystems have different lags.
        """
        operation = _COMBINE_OPERATIONS[require_choice("combine", combine, _COMBINE_OPERATIONS)]
        values = self._labels.evaluate_observable(observable, operation)
        terms: Iterable[Array] = map(np.matmul, self._propagate_start(start, times), values, strict=True)
        return reduce(operation, terms)

    def how_many(self, state: GlobalState, *, start: GlobalState | None = None, times: Times | None = None) -> Array:
        """Return the distribution of the number of sites or subsystems that match a state, such as open gates.

        Parameters
        ----------
        state : GlobalState
            The conditions to count.
        start : GlobalState, optional
            The initial global state or set. Default: equilibrium.
        times : int or str, or a list of them, optional
            Multiples of the lag after `start`, in frames or physical.

        Returns
        -------
        ndarray of shape (n_times, n_conditions + 1)
            Element ``n`` of the last axis is the probability of exactly n matches. The first axis is absent unless
            `times` is a list.

        Raises
        ------
        DistmarkovError
            If only one of `start` and `times` is given.
        """
        if (start is None) != (times is None):
            raise DistmarkovError("Only one of start and times was given; expected both, or neither for equilibrium.")
        distributions = self._resolve_start(None) if times is None else self._propagate_start(start, times)
        indicators = (np.eye(len(masks) + 1)[masks.sum(axis=0)] for masks in self._labels.match_conditions(state))
        return convolve_distributions(list(map(np.matmul, distributions, indicators, strict=True)))

    def lump_by_count(self, state: GlobalState) -> lumping.LumpedChain:
        """Lump the product by the number of sites or subsystems that match a state.

        Parameters
        ----------
        state : GlobalState
            The conditions to count, as in `how_many`.

        Returns
        -------
        Lumped
            The chain whose states are the counts.

        Raises
        ------
        TooLargeError
            If there are more than 1,000 possible counts.
        """
        counts = [masks.sum(axis=0) for masks in self._labels.match_conditions(state)]
        return lumping.build_lumped_chain(lumping.compute_count_flows(self._get_factors(), counts), self.models)

    def lump(self, lumps: Mapping[str, GlobalState | list[GlobalState]] | Array) -> lumping.LumpedChain:
        """Lump the product into user-defined states.

        Parameters
        ----------
        lumps : mapping or ndarray
            A mapping from each name to a set of global states, or to a list of such sets written as mappings. The sets
            must be disjoint, and the remaining states form a last lump, "rest". Or, for a product small enough to
            enumerate, the lump index of each of `states`, or (n_states, n_lumps) memberships whose rows sum to 1.

        Returns
        -------
        Lumped
            The chain between the lumps.

        Raises
        ------
        DistmarkovError
            If `lumps` is malformed, two sets overlap, or a named lump has no probability.
        TooLargeError
            If there are more than 1,000 lumps.
        """
        if not isinstance(lumps, Mapping):
            flows = lumping.compute_membership_flows(self.stationary_distribution, self.operator(), lumps)
            return lumping.build_lumped_chain(flows, self.models)
        names = [str(name) for name in lumps]
        unions = [value if _is_union(value) else [value] for value in lumps.values()]
        if not (unions and all(unions)):
            raise DistmarkovError("lumps or one of its entries is empty; expected a name and a set of states for each.")
        masks = [self._labels.match_states(state) for union in unions for state in union]
        lump_indices = np.repeat(np.arange(len(unions)), [len(union) for union in unions])
        flows = lumping.compute_set_flows(self._get_factors(), masks, lump_indices, names)
        return lumping.build_lumped_chain(flows, self.models, [*names, "rest"])

    def sample(self, n_frames: int, seed: Seed = 0, *, n_runs: int = 1, start: GlobalState | None = None) -> Ensemble:
        """Sample trajectories whose frames are one lag apart.

        Parameters
        ----------
        n_frames : int
            The number of frames per trajectory.
        seed : int or numpy.random.Generator, default 0
            The source of random numbers.
        n_runs : int, default 1
            The number of trajectories.
        start : GlobalState, optional
            The initial global state or set. Default: equilibrium.

        Returns
        -------
        Ensemble
            The states of the sites, ordered by subsystem, or those of the subsystems if the sites have no states.

        Raises
        ------
        DistmarkovError
            If an argument is invalid, or the subsystems have different lags.
        """
        rng, n_runs, columns = create_generator(seed), require_count("n_runs", n_runs), []
        tables = self._labels.tables
        for model, initial, table in zip(self._get_factors(), self._resolve_start(start), tables, strict=True):
            first_states = rng.choice(len(initial), n_runs, p=initial)
            paths = sample_chains(model.sparse_matrix, n_frames, n_runs, rng, first_states)
            columns.append(table.astype(np.int32)[paths.ravel()])
        joint = self.joint_states
        sites = [site for group in joint.column_sites for site in group] if joint else create_column_names(len(columns))
        names = [str(index) for index in range(n_runs)]
        frames, lengths = MemoryFrames(np.hstack(columns)), np.full(n_runs, n_frames, np.int64)
        return Ensemble(frames, lengths, names, [str(site) for site in sites], sites, self.dt and self.dt * self.lag)

    def _validate_state_count(self, max_states: int, query: str, alternative: str) -> None:
        if self.n_states > max_states:
            count = format_state_count(self.n_states)
            raise TooLargeError(f"{query} is limited to {max_states:,} states, not {count}. Use {alternative}.")

    @property
    def states(self) -> Array:
        """Return the (n_states, n_subsystems) labels of every global state, in Kronecker order."""
        self._validate_state_count(MAX_VECTOR_STATES // len(self.models), "states", "queries on selected states")
        labels = np.empty((self.n_states, len(self.models)), np.int32)
        for i, states in enumerate(self._labels.states):
            labels.reshape(prod(self.shape[:i]), len(states), -1, len(self.models))[..., i] = states[:, None]
        return labels

    @property
    def stationary_distribution(self) -> Array:
        """Return the (n_states,) equilibrium probabilities of `states`."""
        self._validate_state_count(MAX_VECTOR_STATES, "stationary_distribution", "stationary_probability")
        return reduce(np.kron, [model.stationary_distribution for model in self.models])

    @property
    def transition_matrix(self) -> Array:
        """Return the explicit (n_states, n_states) transition matrix over `states`, for up to 5,000 states."""
        self._validate_state_count(MAX_DENSE_STATES, "transition_matrix", "operator or transition_probability")
        return reduce(np.kron, [model.sparse_matrix.toarray() for model in self._get_factors()])

    def operator(self) -> LinearOperator:
        """Return the transition matrix P as a matrix-free operator over `states`.

        Returns
        -------
        scipy.sparse.linalg.LinearOperator of shape (n_states, n_states)
            ``P @ f`` propagates an observable, and ``p @ P`` a distribution.

        Raises
        ------
        TooLargeError
            If there are more than 2^26 global states.
        """
        self._validate_state_count(MAX_VECTOR_STATES, "operator", "transition_probability or relaxation")
        factors = [model.transition_matrix for model in self._get_factors()]
        matvec, rmatvec = partial(apply_factors, factors), partial(apply_factors, [factor.T for factor in factors])
        return LinearOperator((self.n_states,) * 2, matvec, rmatvec, matvec, np.float64, rmatvec)

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The numbers of subsystems and states, the lag and the slowest timescales.
        """
        lags = self._format_lags()
        times = [format_time(time, self.time_unit) for time in self.timescales()[:4]] if len(lags) == 1 else []
        return {
            "subsystems": f"{len(self.models):,}, of {format_items(self.shape)} states",
            "global states": format_state_count(self.n_states),
            "lag": format_items(lags, 3),
            "timescales": ", ".join(times) or "none",
        }


def format_state_count(n_states: int) -> str:
    """Format a number of states, as a power of 10 from 10^9 on.

    >>> format_state_count(1024), format_state_count(2**200)
    ('1,024', '10^60.2')
    """
    return f"{n_states:,}" if n_states < 10**9 else f"10^{log10(n_states):.1f}"


def _is_union(value: object) -> TypeIs[list[GlobalState]]:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _compute_probability(distributions: Iterable[Array], masks: Sequence[Array], log: bool) -> float | Array:
    factors: Iterable[Array] = map(np.matmul, distributions, masks, strict=True)
    with np.errstate(divide="ignore"):
        return sum(map(np.log, factors)) if log else reduce(np.multiply, factors)


def _holds_transition_matrix(factor: object) -> TypeIs[MSM]:
    """Return whether `factor` holds its transition matrix as `sparse_matrix`, instead of being the matrix itself."""
    return bool(sparse.issparse(getattr(factor, "sparse_matrix", None)))


def _convert_to_model(factor: MSM | ArrayLike, index: int, dt: Duration | None) -> MSM:
    """Return ``models[index]`` of `product_of` as a model with the frame spacing `dt`."""
    if _holds_transition_matrix(factor):
        if dt and factor.dt and not dt.equals(factor.dt):
            raise DistmarkovError(f"dt={dt} must equal models[{index}].dt={factor.dt}. Omit dt.")
        return factor if factor.dt or not dt else replace(factor, dt=dt)
    matrix = require_stochastic_matrix(factor)
    if label_connected_components(matrix).any():
        raise DistmarkovError(f"models[{index}] is reducible. Restrict it to one strongly connected component.")
    model = fit_msm(matrix, reversible=False)
    flows = sparse.diags_array(model.stationary_distribution) @ model.sparse_matrix
    return replace(model, dt=dt, reversible=bool((abs(flows - flows.T) - 1e-10 * flows).max() <= 0))


def product_of(models: Sequence[MSM | ArrayLike], *, dt: str | Duration | None = None) -> Product:
    """Build the product of separately fitted MSMs, or of transition matrices.

    Parameters
    ----------
    models : sequence of MSM or array_like or sparse array
        MSMs, which must share their lag, or irreducible row-stochastic matrices, whose lag is one frame.
    dt : str or Duration, optional
        The time between frames, for the models that have none.

    Returns
    -------
    Product
        The product. Its sites are 0, 1, ..., in the order of `models`.

    Raises
    ------
    DistmarkovError
        If `models` is empty, a matrix is not stochastic or is reducible, or the lags or `dt` differ.

    Examples
    --------
    >>> gates = product_of([[[0.9, 0.1], [0.1, 0.9]]] * 200)
    >>> gates.n_states == 2**200, gates.timescales(2).round(2).tolist()
    (True, [4.48, 4.48])
    >>> round(float(gates.relaxation(0, {1: 1}, times=1, combine="sum")), 6)
    20.0
    """
    if not is_collection(models) or not (factors := list(models)):
        raise DistmarkovError(f"models is {format_value(models):.80}; expected a non-empty list of MSMs or matrices.")
    duration = None if dt is None else Duration.parse(dt)
    models_by_id: dict[int, MSM] = {}  # a repeated factor is converted once, and then shares its spectrum
    for index, factor in enumerate(factors):
        if id(factor) not in models_by_id:
            models_by_id[id(factor)] = _convert_to_model(factor, index, duration)
    product = Product([[site] for site in range(len(factors))], [models_by_id[id(item)] for item in factors], None)
    product._get_factors()
    return product
