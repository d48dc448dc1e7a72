"""Baum-Welch iterations, accelerated by squared extrapolation (SQUAREM)."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from distmarkov.arrays import Array
from distmarkov.hmm.forward_backward import Expectations, Parameters, ShardedLabels
from distmarkov.markov.estimation.maximum_likelihood import estimate_transition_matrix

# Far below one count. It keeps the hidden chain irreducible and the recursions free of subnormal numbers.
PSEUDOCOUNT = 1e-12
_STEP_TOLERANCE_FRACTION = 0.1  # a plain step gains less than an extrapolated cycle


@dataclass(frozen=True, eq=False)
class Solution:
    """The last parameters of an iteration, their expectations, and the number of expectation steps."""

    parameters: Parameters
    expectations: Expectations
    n_iterations: int
    converged: bool


# Yields parameters, and is sent their expectations, so that several iterations can share each pass.
type Iteration[T] = Generator[Parameters, Expectations, T]


def normalize_counts(counts: Array) -> Array:
    """Return `counts` as probabilities along the last axis, none of which is 0."""
    padded = counts + PSEUDOCOUNT
    return np.ascontiguousarray(padded / padded.sum(axis=-1, keepdims=True))


def maximize_likelihood(expectations: Expectations, reversible: bool) -> Parameters:
    """Return the parameters that maximise the expected log-likelihood."""
    counts = expectations.transitions.sum(axis=0) + PSEUDOCOUNT
    if reversible and len(counts) > 2:  # every chain of two states is reversible
        counts = estimate_transition_matrix(sparse.csr_array(counts), True)[1].matrix.toarray()
    transitions = counts / counts.sum(axis=1, keepdims=True)
    return Parameters(transitions, normalize_counts(expectations.emissions), normalize_counts(expectations.initial))


def extrapolate_steps(steps: Sequence[Parameters], max_length: float) -> tuple[Parameters, float]:
    """Extrapolate three successive iterates, in the square roots of the probabilities so that they stay positive."""
    roots = [np.sqrt([vars(step)[name] for step in steps]) for name in vars(steps[0])]
    slopes, curvatures = ([np.diff(root, order, axis=0)[0] for root in roots] for order in (1, 2))
    slope_norm, curvature_norm = (np.sqrt(sum(np.sum(part**2) for part in parts)) for parts in (slopes, curvatures))
    length = float(np.clip(slope_norm / max(curvature_norm, 1e-300), 1, max_length))
    values = (
        normalize_counts((root[0] + 2 * length * slope + length**2 * curvature) ** 2)
        for root, slope, curvature in zip(roots, slopes, curvatures, strict=True)
    )
    return Parameters(*values), length


def iterate_to_maximum(
    start: Parameters, reversible: bool, tolerance: float, max_iterations: int
) -> Iteration[Solution]:
    """Iterate until a cycle of three expectation steps gains at most `tolerance` in log-likelihood.

    A cycle is not completed if its first step gains far less than that.
    """
    current, max_length, n_iterations, gain = start, 4.0, 1, np.inf
    expectations = yield current
    while gain > tolerance and n_iterations + 3 <= max_iterations:
        first = maximize_likelihood(expectations, reversible)
        first_expectations = yield first
        if abs(first_expectations.log_likelihood - expectations.log_likelihood) <= _STEP_TOLERANCE_FRACTION * tolerance:
            return Solution(first, first_expectations, n_iterations + 1, True)
        second = maximize_likelihood(first_expectations, reversible)
        extrapolated, length = extrapolate_steps([current, first, second], max_length)
        extrapolated_expectations = yield extrapolated
        if extrapolated_expectations.log_likelihood >= first_expectations.log_likelihood:
            current = maximize_likelihood(extrapolated_expectations, reversible)
            max_length = max(max_length, 4 * length)
        else:
            current, max_length = second, max(1.0, length / 4)
        previous, expectations = expectations, (yield current)
        gain, n_iterations = abs(expectations.log_likelihood - previous.log_likelihood), n_iterations + 3
    return Solution(current, expectations, n_iterations, bool(gain <= tolerance))


def run_iterations[T](
    labels: ShardedLabels, iterations: Sequence[Iteration[T]], omitted_folds: Sequence[int | None]
) -> list[T]:
    """Run several iterations to their ends, with one pass over the labels for each step of all of them."""
    pending, solutions = {index: next(iteration) for index, iteration in enumerate(iterations)}, {}
    while pending:
        results = labels.compute_expectations(list(pending.values()), [omitted_folds[index] for index in pending])
        for index, expectations in zip(list(pending), results, strict=True):
            try:
                pending[index] = iterations[index].send(expectations)
            except StopIteration as stop:
                solutions[index] = stop.value
                del pending[index]
    return [solutions[index] for index in range(len(iterations))]
