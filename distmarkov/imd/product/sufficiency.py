"""The sampling of each subsystem, and the gain in effective counts of their product over a joint model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic
from distmarkov.ensemble.ensemble import Site
from distmarkov.errors import format_count, format_items
from distmarkov.imd.product.subsystems import Pools, expand_pool_values, format_subsystems
from distmarkov.markov.msm import MSM
from distmarkov.markov.validation.sampling_diagnostics import MIN_TRANSITIONS, compute_sampling_diagnostics
from distmarkov.results.base import Result, declare_dimensions

type SamplingSummary = tuple[float, float, float, int]


@dataclass(frozen=True, eq=False, repr=False)
class Sufficiency(Result):
    """Hold the connectivity and the effective counts of each subsystem.

    An effective count is a sliding-window count divided by the lag.

    Attributes
    ----------
    n_visited, n_connected : ndarray of shape (n_subsystems,)
        The number of visited states, and of those in the strongly connected set, which are the model's states.
    dropped_fraction : ndarray of shape (n_subsystems,)
        The fraction of the frames in the other states.
    effective_counts : ndarray of shape (n_subsystems,)
        The total effective count of each model. Pooled subsystems each have the sum over their pool.
    rarest_counts : ndarray of shape (n_subsystems,)
        The minimum effective count of a state.
    crossings : ndarray of shape (n_subsystems,)
        The number of transitions of the slowest process, in its rarer direction.
    restart_states : ndarray of shape (n_subsystems,)
        The best state to start a new trajectory from: a dropped state, or else the one that contributes most to the
        error of the slowest timescale.
    product_count : float
        The effective count of the least sampled row of the product. Errors add, so it is
        ``1 / sum(1 / rarest_counts)``.
    log10_joint_count : float
        The decimal logarithm of the expected effective count of that row in one model of all global states.
    """

    n_visited: Array = field(metadata=declare_dimensions("subsystem"))
    n_connected: Array = field(metadata=declare_dimensions("subsystem"))
    dropped_fraction: Array = field(metadata=declare_dimensions("subsystem"))
    effective_counts: Array = field(metadata=declare_dimensions("subsystem"))
    rarest_counts: Array = field(metadata=declare_dimensions("subsystem"))
    crossings: Array = field(metadata=declare_dimensions("subsystem"))
    restart_states: Array = field(metadata=declare_dimensions("subsystem"))
    product_count: float
    log10_joint_count: float

    @classmethod
    def from_models(cls, models: Sequence[MSM], summaries: Sequence[SamplingSummary], pools: Pools) -> Sufficiency:
        """Combine the sampling summaries of all subsystems.

        Parameters
        ----------
        models : sequence of MSM
            The model of each subsystem.
        summaries : sequence of tuple
            For each model: the total and the minimum effective count, the crossings and the restart state.
        pools : sequence of sequence of int
            The indices of the subsystems that share each model.

        Returns
        -------
        Sufficiency
            The sampling of the subsystems and of their product.
        """
        totals, minima, crossings, restart_states = map(np.array, zip(*summaries, strict=True))
        pool_sizes = np.array(expand_pool_values(pools, map(len, pools)))
        n_connected = np.array([len(model.states) for model in models])
        is_dynamic = n_connected > 1  # a model of one state has no parameter, and so adds no error
        n_pairs = (totals / pool_sizes)[is_dynamic].min() if is_dynamic.any() else 1.0
        return cls(
            n_visited=np.array([len(model.counts.states) for model in models]),
            n_connected=n_connected,
            dropped_fraction=np.array([model.dropped_fraction for model in models]),
            effective_counts=totals,
            rarest_counts=minima,
            crossings=crossings,
            restart_states=restart_states,
            product_count=float(1 / np.sum(1 / minima[is_dynamic])) if is_dynamic.any() else 0.0,
            log10_joint_count=float(np.log10(n_pairs) + np.log10(minima[is_dynamic] / totals[is_dynamic]).sum()),
        )

    @property
    def undersampled(self) -> list[int]:
        """Return the indices of the subsystems that dropped states or have fewer than 10 `crossings`."""
        return [int(i) for i in np.flatnonzero((self.crossings < MIN_TRANSITIONS) | (self.dropped_fraction > 0))]

    @property
    def log10_gain(self) -> float:
        """Return the orders of magnitude of additional data that a joint model needs to match `product_count`."""
        return float(np.log10(self.product_count) - self.log10_joint_count) if self.product_count else 0.0

    def summary(self) -> Mapping[str, object]:
        """Return the fields of the printed representation.

        Returns
        -------
        mapping of str to object
            The connected states, the undersampled subsystems and the counts of the rarest global state.
        """
        return {
            "connected": f"{self.n_connected.sum():,} of {self.n_visited.sum():,} visited states",
            "undersampled": format_items(self.undersampled) or "none",
            "counts of the rarest global state": f"{self.product_count:.3g} in the product, "
            f"10^{self.log10_joint_count:.1f} in a joint model",
        }


def summarize_sampling(model: MSM) -> SamplingSummary:
    """Return the total and the minimum effective count, the crossings of the slowest process, and the restart state."""
    if len(model.states) == 1:
        index = np.searchsorted(model.counts.states, model.states[0])
        total = model.counts.matrix[index, index] / model.lag
        return total, total, 0.0, np.append(model.dropped_states, model.states)[0]
    sampling = compute_sampling_diagnostics(model, 1, np.full(len(model.states), -1), 0)
    counts, restart_state = sampling.state_transitions, np.append(model.dropped_states, sampling.undersampled_states)[0]
    return counts.sum(), counts.min(), sampling.process_transitions[0], restart_state


def _format_crossings(model: MSM, crossings: float) -> str:
    if len(model.counts.states) == 1:
        return "never leaves one state"
    if len(model.states) == 1:
        return f"never returns to a state, so it is held in state {model.states[0]}"
    return f"about {crossings:.1f}"


def diagnose_sampling(
    subsystems: Sequence[Sequence[Site]], models: Sequence[MSM], sufficiency: Sufficiency
) -> Iterator[Diagnostic]:
    """Yield one diagnostic for all subsystems with too few crossings, and one for all others that dropped states."""
    crossings, dropped = sufficiency.crossings, sufficiency.dropped_fraction
    if indices := np.flatnonzero(crossings < MIN_TRANSITIONS).tolist():
        details = {i: _format_crossings(models[i], crossings[i]) for i in sorted(indices, key=crossings.__getitem__)}
        message = (
            f"In {len(indices):,} of {format_count(len(models), 'subsystem')}, the slowest process has fewer than "
            f"{MIN_TRANSITIONS} transitions in its rarer direction ({format_subsystems(subsystems, details)})."
        )
        remedy, minimum = "Simulate longer.", float(crossings.min())
        yield Diagnostic.warning("insufficient_transitions", message, remedy, subsystems=indices, crossings=minimum)
    if indices := np.flatnonzero((dropped > 0) & (sufficiency.n_connected > 1)).tolist():
        details = {
            i: f"{format_count(len(models[i].dropped_states), 'state')} with {dropped[i]:.2%} of the frames"
            for i in sorted(indices, key=lambda i: -dropped[i])
        }
        message = (
            f"In {len(indices):,} of {format_count(len(models), 'subsystem')}, states that are not strongly connected "
            f"were dropped ({format_subsystems(subsystems, details)})."
        )
        remedy, maximum = "Simulate longer.", float(dropped[indices].max())
        yield Diagnostic.warning("disconnected_states", message, remedy, subsystems=indices, dropped_fraction=maximum)
