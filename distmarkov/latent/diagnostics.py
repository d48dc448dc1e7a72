"""The diagnostics of a latent fit."""

from collections.abc import Iterator

import numpy as np

from distmarkov.arrays import Array
from distmarkov.diagnostics import Diagnostic
from distmarkov.errors import format_items
from distmarkov.latent.baseline import MEASURE_TOLERANCE, FullChainBaseline, compute_total_variation
from distmarkov.latent.measure import DISCONNECTED, TRANSIENT, LatentChain, estimate_unvisited_probability
from distmarkov.latent.resampling import ReferenceFit
from distmarkov.latent.selection import LatentChoice
from distmarkov.markov.counting.counts import Counts

_MAX_DISCONNECTED_FRACTION = 1e-6
_MAX_UNVISITED_PROBABILITY = 0.05  # above this, fits to planted chains misassign states
_MAX_UNSEEN_FRACTION = 0.15  # above this, the selected K merges basins of planted chains
_SAMPLING_REMEDY = "Use fewer states or more data."


def check_fit(fit: ReferenceFit, chain: LatentChain) -> Iterator[Diagnostic]:
    """Yield one diagnostic each for traps, transient states, disconnected states and a run that did not converge."""
    counts, emission_counts, is_trapped = fit.counts, fit.factors.emission_counts, fit.connectivity.trap_indices >= 0
    if n_traps := int(fit.connectivity.trap_indices.max()) + 1:
        fraction = float(counts.histogram[is_trapped].sum())
        message = (
            f"{'A trap holds' if n_traps == 1 else f'{n_traps:,} traps hold'} {100 * fraction:.3g}% of the frames: the "
            f"data enters and never leaves the states {format_items(counts.states[is_trapped])}. Their probability is "
            "undetermined and is set to 0, so the measure and the kinetics are conditional on not being trapped."
        )
        remedy = "A trap may be the stable state: start new trajectories from it."
        yield Diagnostic.warning("trapped_states", message, remedy, n_traps=n_traps, frame_fraction=fraction)
    # The counts of the latent states outside the active set, by target state.
    inactive_counts = np.delete(emission_counts, chain.active_indices, axis=1).sum(axis=1) / emission_counts.sum()
    for role in (TRANSIENT, DISCONNECTED):
        if (has_role := (fit.connectivity.roles == role) & (counts.visits > 0)).any():
            is_excluded = inactive_counts[has_role].sum() > _MAX_DISCONNECTED_FRACTION
            yield _describe_outside_states(counts, has_role, role == TRANSIENT, is_excluded)
    if not fit.factors.converged:
        limit = fit.options.max_iterations
        message = f"{fit.options.method.upper()} was still improving after max_iterations={limit} iterations."
        yield Diagnostic.warning("not_converged", message, "Raise max_iterations.", max_iterations=limit)


def _describe_outside_states(counts: Counts, mask: Array, is_transient: bool, is_excluded: bool) -> Diagnostic:
    """Describe the transient or disconnected states in `mask`. It is a warning if their latent states are excluded."""
    fraction, role = float(counts.histogram[mask].sum()), "transient" if is_transient else "disconnected"
    message = (
        f"{role.capitalize()} states with {100 * fraction:.3g}% of the frames are outside the main connected set: "
        f"{format_items(counts.states[mask])}. "
    )
    if not is_excluded:
        message += "Their probability depends on the latent model alone."
        return Diagnostic.note("disconnected_states", message, role=role, frame_fraction=fraction)
    message += "Their weight is undetermined: they get probability 0, and measure_interval has its upper limit."
    if is_transient:
        remedy = "The main set is never left: start new trajectories from it, or extend them until one returns."
        return Diagnostic.warning("one_way_transition", message, remedy, role=role, frame_fraction=fraction)
    remedy = "Add trajectories that connect them to the main set in both directions."
    return Diagnostic.warning("disconnected_states", message, remedy, role=role, frame_fraction=fraction)


def check_sampling(counts: Counts, measure: Array, choice: LatentChoice | None) -> Iterator[Diagnostic]:
    """Yield one note if the counts are too sparse for the measure, for the selection of K, or for both."""
    findings, values = [], {}
    if (probability := estimate_unvisited_probability(counts, measure)) > _MAX_UNVISITED_PROBABILITY:
        values["unvisited_probability"] = probability
        findings.append(
            f"The states are undersampled: {probability:.0%} of the measure is on states visited only once, and about "
            "as much belongs to unvisited states."
        )
    if choice is not None and choice.chosen_unseen > _MAX_UNSEEN_FRACTION:
        values["unseen_fraction"] = choice.chosen_unseen
        findings.append(
            f"The counts are too sparse to determine K: at K = {choice.chosen}, {choice.chosen_unseen:.0%} of the "
            "held-out transitions were unseen in training. Slow processes may be missing, and the timescales too short."
        )
    if findings:
        yield Diagnostic.note("sparse_counts", " ".join(findings), _SAMPLING_REMEDY, **values)


def check_selection(choice: LatentChoice) -> Iterator[Diagnostic]:
    """Yield notes on the reliability of the selected K."""
    k = choice.chosen
    if k > choice.by_score:
        message = f"K is {k}: K = {choice.by_score} predicts held-out transitions as well, but has a biased measure."
        yield Diagnostic.note("latent_rank_increased", message, n_latent=k, n_latent_by_score=choice.by_score)
    indices = np.flatnonzero(choice.candidates >= k)[:2]  # the chosen K and the next larger candidate, if any
    if (distance := compute_total_variation(*choice.measures[indices[[0, -1]]])) > MEASURE_TOLERANCE:
        message = (
            f"The measure depends on K: K = {choice.candidates[indices[-1]]} predicts no better than K = {k}, but "
            f"differs by {distance:.0%} in total variation, which the intervals omit. A rare basin may be merged."
        )
        remedy = "Use a shorter lag, fewer states or more data."
        yield Diagnostic.note("latent_rank_sensitivity", message, remedy, n_latent=k, total_variation=distance)
    if choice.full_chain_wins:
        gain = choice.full_score - choice.score
        message = f"The full chain predicts held-out counts better, by {gain:.3g} in log-likelihood per transition."
        yield Diagnostic.note("full_chain_preferred", message, "Prefer the MSM for kinetics.", log_likelihood_gain=gain)
    if k == choice.limit < choice.measures.shape[1] // 2:
        message = f"The search for K ended at its limit of {k}."
        yield Diagnostic.note("size_limit", message, "Raise max_latent.", limit=k)


def check_bias(baseline: FullChainBaseline | None, measure: Array, is_k_selected: bool) -> Iterator[Diagnostic]:
    """Yield a warning if `measure` disagrees with `baseline`, or a note if the user set K, perhaps to coarse-grain."""
    if baseline is not None and not baseline.agrees_with(measure):
        distance = baseline.compute_distance(measure)
        message = (
            f"The measure is biased: it differs from the full chain's by {distance:.0%} in total variation, which the "
            f"intervals omit. {'No candidate K removes' if is_k_selected else 'Another n_latent may remove'} the bias."
        )
        remedy = "Use full_chain_measure, or try a longer lag or the other method."
        create_diagnostic = Diagnostic.warning if is_k_selected else Diagnostic.note
        yield create_diagnostic("biased_measure", message, remedy, total_variation=distance)
