"""The forward and backward recursions of a hidden Markov model at a lag.

A trajectory holds `lag` interleaved sequences: the frames ``s, s + lag, ...`` for each offset ``s``. `emissions` is
(n_states + 1, n_hidden). Its last row is ones, so that the label -1 is a frame without an observation.

`hidden` is ``tuple(range(n_hidden))``. The length of a tuple is a compile-time constant, so the loops are unrolled.
Vectors are rescaled only when they become small, since a division per frame would be most of the recursion's latency.
"""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.hmm.stack_arrays import allocate_matrix
from distmarkov.jit import compile_fastmath_kernel

_RESCALE_BELOW = 1e-50
_RANK_ONE_TOLERANCE = 1e-14


@compile_fastmath_kernel
def run_forward(
    labels: Array,
    bounds: Array,
    transitions: Array,
    emissions: Array,
    priors: Array,
    filtered: Array,
    hidden: tuple[int, ...],
) -> float:
    """Write the weights of each frame's hidden states given its past to `filtered`; return the log-likelihood.

    `bounds` is the start and stop of each trajectory, and `priors` (lag, n_hidden) that of each sequence's first state.
    """
    lag, n_hidden, log_likelihood = len(priors), len(hidden), 0.0
    matrix, weights = allocate_matrix(hidden), allocate_matrix(hidden)[0]
    for i in range(n_hidden):
        for j in range(n_hidden):
            matrix[i, j] = transitions[i, j]
    for start, stop in bounds:
        for frame in range(start, stop):
            label, row, total = labels[np.uint64(frame)], np.uint64(frame), 0.0  # unsigned: no test for wraparound
            if frame - start < lag:
                for j in range(n_hidden):
                    weights[j] = priors[frame - start, j]
            else:
                for j in range(n_hidden):
                    weights[j] = 0.0
                    for i in range(n_hidden):
                        weights[j] += filtered[np.uint64(frame - lag), i] * matrix[i, j]
            for j in range(n_hidden):
                weights[j] *= emissions[label, j]
                total += weights[j]
            if total < _RESCALE_BELOW or frame + lag >= stop:
                log_likelihood += np.log(total)
                for j in range(n_hidden):
                    weights[j] /= total
            for j in range(n_hidden):
                filtered[row, j] = weights[j]
    return float(log_likelihood)


@compile_fastmath_kernel
def run_backward(
    labels: Array,
    bounds: Array,
    transitions: Array,
    emissions: Array,
    futures: Array,
    lag: int,
    fold_starts: Array,
    probabilities: Array,
    pair_counts: Array,
    hidden: tuple[int, ...],
) -> None:
    """Turn the filtered `probabilities` into posteriors, and add each fold's expected transitions to `pair_counts`.

    `futures` (lag, n_hidden) is the likelihood of what follows the last trajectory, given the next hidden state of each
    sequence; it has no rows if nothing follows. `pair_counts` (n_folds, n_hidden, n_hidden) lacks the factor
    `transitions`.
    """
    n_hidden, fold, messages = len(hidden), len(fold_starts) - 1, np.zeros((lag, len(hidden)))
    matrix, sums = allocate_matrix(hidden), allocate_matrix(hidden)
    message, backward, weights = allocate_matrix(hidden)[0], allocate_matrix(hidden)[0], allocate_matrix(hidden)[0]
    for i in range(n_hidden):
        for j in range(n_hidden):
            matrix[i, j], sums[i, j] = transitions[i, j], 0.0
    messages[: len(futures)] = futures
    for index in range(len(bounds) - 1, -1, -1):
        start, stop, offset = bounds[index, 0], bounds[index, 1], 0
        end = stop
        while end > start:  # once for each fold that the trajectory spans
            while fold_starts[fold] >= end:
                fold -= 1
            begin = max(start, fold_starts[fold])
            for frame in range(end - 1, begin - 1, -1):
                offset = (offset if offset else lag) - 1
                row, slot, total, norm = np.uint64(frame), np.uint64(offset), 0.0, 0.0
                if frame + lag < stop or len(futures):
                    for j in range(n_hidden):
                        message[j] = messages[slot, j]
                    for i in range(n_hidden):
                        backward[i] = 0.0
                        for j in range(n_hidden):
                            backward[i] += matrix[i, j] * message[j]
                else:
                    for i in range(n_hidden):
                        message[i], backward[i] = 0.0, 1.0
                for i in range(n_hidden):
                    weights[i] = probabilities[row, i]
                    total += weights[i] * backward[i]
                    norm += backward[i]
                inverse, label = 1.0 / total, labels[row]
                for i in range(n_hidden):
                    probabilities[row, i] = weights[i] * inverse * backward[i]
                    for j in range(n_hidden):
                        sums[i, j] += weights[i] * inverse * message[j]
                    messages[slot, i] = emissions[label, i] * backward[i]
                if norm < _RESCALE_BELOW:
                    for i in range(n_hidden):
                        messages[slot, i] /= norm
            for i in range(n_hidden):
                for j in range(n_hidden):
                    pair_counts[fold, i, j] += sums[i, j]
                    sums[i, j] = 0.0
            end = begin


@compile_fastmath_kernel
def sum_posteriors(labels: Array, ranges: Array, posteriors: Array, totals: Array, hidden: tuple[int, ...]) -> None:
    """Add the `posteriors` of the frames in `ranges` (start and stop of each) to the row of `totals` of their label."""
    for start, stop in ranges:
        for frame in range(start, stop):
            label = labels[frame]
            for i in range(len(hidden)):
                totals[label, i] += posteriors[np.uint64(frame), i]


@compile_fastmath_kernel
def multiply_transfers(labels: Array, transitions: Array, emissions: Array, products: Array) -> bool:
    """Write, for each sequence, the product of ``diag(emissions[label]) @ transitions`` to `products`, rescaled.

    Once a product has rank one, which takes a few informative frames, only its row space is propagated.
    Return True if all products have rank one.
    """
    lag, n_hidden = products.shape[:2]
    row, is_rank_one = np.empty(n_hidden), True
    for offset in range(lag):
        product, scales, n_rows = np.eye(n_hidden), np.ones(n_hidden), n_hidden
        for frame in range(offset, len(labels), lag):
            deviation = 0.0
            for k in range(n_rows):
                total = 0.0
                for j in range(n_hidden):
                    row[j] = 0.0
                    for i in range(n_hidden):
                        row[j] += product[k, i] * emissions[labels[frame], i] * transitions[i, j]
                    total += row[j]
                for j in range(n_hidden):
                    product[k, j] = row[j] / total
                    deviation = max(deviation, abs(product[k, j] - product[0, j]) - _RANK_ONE_TOLERANCE * product[0, j])
                if n_rows > 1:
                    scales[k] *= total
            if n_rows > 1:
                scales /= scales.max()
                n_rows = n_rows if deviation > 0 else 1
        for k in range(n_hidden):
            for j in range(n_hidden):
                products[offset, k, j] = scales[k] * product[min(k, n_rows - 1), j]
        is_rank_one &= n_rows == 1
    return is_rank_one
