"""Compiled loops of DBMR, PLSA and their initializations. Each makes one pass over the non-zero counts.

Arrays over states and latent states have shape (n_states, n_latent), so each count accesses contiguous memory.
`indptr`, `indices` and `counts` are the arrays of a CSR matrix.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from distmarkov.arrays import Array
from distmarkov.jit import compile_fastmath_kernel

type CsrArrays = tuple[Array, Array, Array]  # indptr, indices, data

_PREFETCH_DISTANCE = 24  # non-zeros between prefetching a row and reading it
_TIE_TOLERANCE = 1e-12
_MIN_MOVE_GAIN = 1e-8  # log-likelihood per count of the row, above the rounding error
_MIN_PROBABILITY = 1e-100  # PLSA's posteriors decay geometrically, and subnormal numbers are slow


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch_element(_typing_context: Any, table: Any, row: Any, column: Any) -> Any:
    """Start loading ``table[row, column]`` into the CPU cache. Memory latency dominates a large sweep."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(table)(context, builder, arguments[0])
        index = [context.cast(builder, arguments[i], signature.args[i], types.intp) for i in (1, 2)]
        pointer = builder.bitcast(cgutils.get_item_pointer(context, builder, table, array, index), cgutils.voidptr_t)
        function_type = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [pointer.type, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], function_type)
        builder.call(function, [pointer, *map(cgutils.int32_t, (0, 3, 1))])  # read access, high locality, data cache

    return types.void(table, row, column), generate_code


@compile_fastmath_kernel
def fill_log_emissions(emission_counts: Array, totals: Array, log_emissions: Array) -> float:
    """Fill `log_emissions` with ``log(emission_counts / totals)``, and return the log-likelihood of the counts."""
    log_likelihood = 0.0
    for j in range(len(emission_counts)):
        row_sum = 0.0
        for k in range(len(totals)):
            if emission_counts[j, k] > 0:
                log_emissions[j, k] = np.log(emission_counts[j, k] / totals[k])
                row_sum += emission_counts[j, k] * log_emissions[j, k]
            else:
                log_emissions[j, k] = -np.inf
        log_likelihood += row_sum
    return log_likelihood


@compile_fastmath_kernel
def assign_rows(
    indptr: Array, indices: Array, counts: Array, log_emissions: Array, labels: Array, scores: Array, new_counts: Array
) -> None:
    """Assign each row to its most likely latent state, and add its counts to that column of `new_counts`.

    `scores` receives the log-likelihood of each row. A label is unchanged on a tie, or if `log_emissions` has no rows.
    """
    n_latent, last_entry = new_counts.shape[1], len(indices) - 1
    sums = np.zeros(n_latent)
    for i in range(len(labels)):
        best = labels[i]
        if len(log_emissions):
            for k in range(n_latent):
                sums[k] = 0.0
            for entry in range(indptr[i], indptr[i + 1]):
                prefetch_row = indices[min(entry + _PREFETCH_DISTANCE, last_entry)]
                for column in (0, n_latent // 2, n_latent - 1):
                    _prefetch_element(log_emissions, prefetch_row, column)
                j, count = np.uintp(indices[entry]), counts[entry]
                _prefetch_element(new_counts, j, best)
                for k in range(n_latent):
                    sums[k] += count * log_emissions[j, k]
            for k in range(n_latent):
                if sums[k] > sums[best] * (1 - _TIE_TOLERANCE):
                    best = k
            labels[i], scores[i] = best, sums[best]
        for entry in range(indptr[i], indptr[i + 1]):
            new_counts[np.uintp(indices[entry]), best] += counts[entry]


@compile_fastmath_kernel
def accumulate_posteriors(
    indptr: Array,
    indices: Array,
    counts: Array,
    emission_counts: Array,
    scales: Array,
    memberships: Array,
    new_memberships: Array,
    scores: Array,
    new_counts: Array,
) -> None:
    """Distribute each count over the latent states by their posterior, and sum the results by row and by column.

    The emissions are ``emission_counts * scales``. `scores` receives each row's log-likelihood under the input factors.
    """
    n_latent, last_entry = len(scales), len(indices) - 1
    weights, sums = np.empty(n_latent), np.empty(n_latent)
    for i in range(len(memberships)):
        for k in range(n_latent):
            weights[k], sums[k] = memberships[i, k] * scales[k], 0.0
        score, total = 0.0, 0.0
        for entry in range(indptr[i], indptr[i + 1]):
            prefetch_row = indices[min(entry + _PREFETCH_DISTANCE, last_entry)]
            for column in (0, n_latent // 2, n_latent - 1):
                _prefetch_element(emission_counts, prefetch_row, column)
                _prefetch_element(new_counts, prefetch_row, column)
            j, count = np.uintp(indices[entry]), counts[entry]
            probability = 0.0
            for k in range(n_latent):
                probability += weights[k] * emission_counts[j, k]
            probability = max(probability, _MIN_PROBABILITY)
            ratio, threshold = count / probability, probability * _MIN_PROBABILITY
            for k in range(n_latent):
                joint = weights[k] * emission_counts[j, k]
                expected_count = joint * ratio if joint > threshold else 0.0
                sums[k] += expected_count
                new_counts[j, k] += expected_count
            score += count * np.log(probability)
            total += count
        scores[i] = score
        for k in range(n_latent):
            new_memberships[i, k] = sums[k] / total if total > 0 else memberships[i, k]


@compile_fastmath_kernel
def apply_chebyshev_step(
    indptr: Array, indices: Array, values: Array, vectors: Array, shift: float, scale: float, previous: Array
) -> None:
    """Overwrite `previous` with ``scale * (A - shift * I) @ vectors - previous``, for the CSR matrix A."""
    n_vectors, last_entry = vectors.shape[1], len(indices) - 1
    sums = np.empty(n_vectors, vectors.dtype)
    for i in range(len(vectors)):
        for k in range(n_vectors):
            sums[k] = -shift * vectors[i, k]
        for entry in range(indptr[i], indptr[i + 1]):
            prefetch_row = indices[min(entry + _PREFETCH_DISTANCE, last_entry)]
            for column in (0, n_vectors // 2, n_vectors - 1):
                _prefetch_element(vectors, prefetch_row, column)
            j, value = np.uintp(indices[entry]), values[entry]
            for k in range(n_vectors):
                sums[k] += value * vectors[j, k]
        for k in range(n_vectors):
            previous[i, k] = scale * sums[k] - previous[i, k]


@compile_fastmath_kernel
def _add_row_by_block(matrix: CsrArrays, i: int, labels: Array, block_counts: Array) -> None:
    """Add row `i` to `block_counts` by block, without its diagonal entry, which would favour the current label."""
    indptr, indices, counts = matrix
    for entry in range(indptr[i], indptr[i + 1]):
        if indices[entry] != i:
            block_counts[np.uintp(labels[np.uintp(indices[entry])])] += counts[entry]


@compile_fastmath_kernel
def add_block_flows(matrix: CsrArrays, labels: Array, flows: Array) -> None:
    """Add the off-diagonal counts from block a to block b to ``flows[a, b]``."""
    for i in range(len(labels)):
        _add_row_by_block(matrix, i, labels, flows[labels[i]])


@compile_fastmath_kernel
def assign_blocks(forward: CsrArrays, backward: CsrArrays, log_ratios: Array, labels: Array) -> Array:
    """Return the most likely block of each state, with all other states fixed at `labels`.

    `forward` and `backward` are C and C^T. Row b of `log_ratios` scores a count to block b, and row K + b one from it.
    """
    n_blocks, new_labels = log_ratios.shape[1], labels.copy()
    block_counts, sums = np.zeros(2 * n_blocks), np.empty(n_blocks)
    outgoing, incoming = block_counts[:n_blocks], block_counts[n_blocks:]
    for i in range(len(labels)):
        _add_row_by_block(forward, i, labels, outgoing)
        _add_row_by_block(backward, i, labels, incoming)
        for k in range(n_blocks):
            sums[k] = 0.0
        for block in range(2 * n_blocks):
            count, block_counts[block] = block_counts[block], 0.0
            if count > 0:
                for k in range(n_blocks):
                    sums[k] += count * log_ratios[block, k]
        best = labels[i]
        for k in range(n_blocks):
            if sums[k] > sums[best] * (1 - _TIE_TOLERANCE):
                best = k
        new_labels[i] = best
    return new_labels


@compile_fastmath_kernel
def _compute_xlogx(value: float) -> float:
    return value * np.log(value) if value > 0 else 0.0


@compile_fastmath_kernel
def move_rows(
    indptr: Array, indices: Array, counts: Array, labels: Array, emission_counts: Array, max_sweeps: int
) -> None:
    """Move each row in turn to the latent state that maximises the exact likelihood, and update `emission_counts`."""
    n_latent, totals = emission_counts.shape[1], emission_counts.sum(axis=0)
    gains, terms = np.empty(n_latent), np.empty(emission_counts.shape)
    for j in range(len(terms)):
        for k in range(n_latent):
            terms[j, k] = _compute_xlogx(emission_counts[j, k])
    for _ in range(max_sweeps):
        n_moves = 0
        for i in range(len(labels)):
            previous, row_sum = labels[i], counts[indptr[i] : indptr[i + 1]].sum()
            totals[previous] -= row_sum
            for k in range(n_latent):
                gains[k] = _compute_xlogx(totals[k]) - _compute_xlogx(totals[k] + row_sum)
            for entry in range(indptr[i], indptr[i + 1]):
                j, count = indices[entry], counts[entry]
                emission_counts[j, previous] -= count
                terms[j, previous], own_term = _compute_xlogx(emission_counts[j, previous]), _compute_xlogx(count)
                for k in range(n_latent):
                    if emission_counts[j, k] > 0:  # the constant `own_term` is left out of every gain
                        gains[k] += _compute_xlogx(emission_counts[j, k] + count) - terms[j, k] - own_term
            best = previous
            for k in range(n_latent):
                if gains[k] > gains[best] + _MIN_MOVE_GAIN * row_sum:
                    best = k
            labels[i], n_moves = best, n_moves + (best != previous)
            totals[best] += row_sum
            for entry in range(indptr[i], indptr[i + 1]):
                j = indices[entry]
                emission_counts[j, best] += counts[entry]
                terms[j, best] = _compute_xlogx(emission_counts[j, best])
        if n_moves == 0:
            break
