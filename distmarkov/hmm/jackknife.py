"""The contribution of each fold to the hidden transition counts, from refits that omit it.

A fold has a direct effect, its own expected counts, and an indirect one: it changes the parameters, and so the decoding
of the other folds. The first is exact. The second is a response per frame, which is measured on a subsample.
"""

from dataclasses import dataclass, replace

import numpy as np

from distmarkov.arrays import Array, compute_offsets, split_ranges
from distmarkov.hmm.baum_welch import PSEUDOCOUNT, Iteration, extrapolate_steps, normalize_counts, run_iterations
from distmarkov.hmm.forward_backward import Parameters, ShardedLabels

_MAX_ITERATIONS = 10
_MAX_EXTRAPOLATION = 30.0
_TOLERANCE = 0.05  # in standard deviations of a fold's counts
_MIN_SUBSAMPLE_FRAMES = 2**16
_MIN_SUBSAMPLE_LAGS = 2**13
_SUBSAMPLE_FRACTION = 1 / 64


@dataclass(frozen=True, eq=False)
class _Response:
    """One kind of expected counts by fold, of the data and of the subsample, which has `fraction` of the frames."""

    counts: Array
    subsample_counts: Array
    fraction: float

    def predict_counts(self, fold: int, changed: Array | None = None) -> Array:
        """Predict the counts without `fold`, at the parameters where those of the subsample are `changed`."""
        counts, reference = (np.delete(item, fold, axis=0).sum(axis=0) for item in (self.counts, self.subsample_counts))
        if changed is not None:  # the limit keeps a count positive that the subsample overrepresents
            counts += (changed - reference) * np.minimum(1 / self.fraction, counts / (reference + PSEUDOCOUNT))
        return np.asarray(counts)

    def update_probabilities(self, probabilities: Array, counts: Array) -> Array:
        """Scale `probabilities` by the relative change to `counts`, so that the fit is an exact fixed point."""
        totals = self.counts.sum(axis=0) + PSEUDOCOUNT
        return normalize_counts(probabilities * totals.sum(axis=1, keepdims=True) * (counts + PSEUDOCOUNT) / totals)


def _select_subsample(labels: ShardedLabels, n_hidden: int) -> ShardedLabels:
    """Select the first rows of each fold. They depend only on the data and the lag."""
    ens, folds = labels.ens, labels.fold_offsets
    fraction = max(_SUBSAMPLE_FRACTION, max(_MIN_SUBSAMPLE_FRAMES, _MIN_SUBSAMPLE_LAGS * labels.lag) / ens.n_frames)
    if fraction >= 1:
        return labels
    sizes = np.ceil(np.diff(folds) * fraction).astype(np.int64)
    _, trajectories, offsets, lengths = split_ranges(ens.edges, folds[:-1], sizes)
    subsample = ens.select_rows((ens.edges[trajectories] + offsets)[lengths > 0], lengths[lengths > 0])
    return ShardedLabels(subsample, labels.states, labels.lag, compute_offsets(sizes), n_hidden)


def _refit_without_fold(
    start: Parameters, transitions: _Response, emissions: _Response, fold: int, tolerances: Array
) -> Iteration[Array]:
    """Refit from `start` without `fold`, and return the expected transitions once they change within `tolerances`."""
    steps, counts, emission_counts = [start], transitions.predict_counts(fold), emissions.predict_counts(fold)
    for _ in range(_MAX_ITERATIONS):
        matrix = transitions.update_probabilities(start.transitions, counts)
        steps.append(
            Parameters(matrix, emissions.update_probabilities(start.emissions, emission_counts), start.initial)
        )
        if len(steps) == 3:
            steps = [extrapolate_steps(steps, _MAX_EXTRAPOLATION)[0]]
        expectations = yield steps[-1]
        previous, counts = counts, transitions.predict_counts(fold, expectations.transitions.sum(axis=0))
        emission_counts = emissions.predict_counts(fold, expectations.emissions)
        if np.all(np.abs(counts - previous) < tolerances):
            break
    return counts


def compute_fold_contributions(labels: ShardedLabels, parameters: Parameters, folds: Array) -> Array:
    """Return the expected transitions (n_folds, m, m) that are lost when each of `folds` is omitted from the fit.

    Resampling them approximates refitting each resample. They are clipped at 0 and scaled to add up to the expected
    counts. The rows of other folds are 0.
    """
    (full,) = labels.compute_expectations([parameters], [None], by_fold=True)
    subsample, start, reference = _select_subsample(labels, len(parameters.initial)), parameters, full
    if subsample is not labels:  # its ranges may start in the middle of a trajectory, in any hidden state
        start = replace(start, initial=0.99 * start.initial + 0.01 * normalize_counts(full.emissions.sum(axis=(0, 2))))
        (reference,) = subsample.compute_expectations([start], [None], by_fold=True)
    fraction = subsample.ens.n_frames / labels.ens.n_frames
    transitions = _Response(full.transitions, reference.transitions, fraction)
    emissions = _Response(full.emissions, reference.emissions, fraction)
    counts, total = full.transitions[folds], full.transitions.sum(axis=0)
    # An entry needs no more precision than the total of the exits from either of its states.
    exit_variances = np.var(counts.sum(axis=2) - counts.diagonal(axis1=1, axis2=2), axis=0)
    variances = np.var(counts, axis=0) + 0.25 * np.minimum.outer(exit_variances, exit_variances)
    tolerances = _TOLERANCE * np.sqrt(variances + 1e-4 * (counts.mean(axis=0) + labels.lag**2))
    refits = [_refit_without_fold(start, transitions, emissions, fold, tolerances) for fold in folds]
    losses = total - np.array(run_iterations(subsample, refits, folds.tolist()))
    contributions = np.zeros_like(full.transitions)
    # A refit changes the counts of all folds, so the losses are centred on the folds' own counts.
    contributions[folds] = np.maximum(losses + (counts - losses).mean(axis=0), 0) + PSEUDOCOUNT
    return np.asarray(contributions * (total / contributions.sum(axis=0)))
