"""Compiled loops over a batch of CSR matrices with the same sparsity pattern.

The batch is the last axis of every array, so that the innermost loops vectorise.
"""

import numpy as np

from distmarkov.arrays import Array
from distmarkov.jit import compile_kernel


@compile_kernel
def accumulate_balance_terms(
    indptr: Array,
    indices: Array,
    forward_counts: Array,
    backward_counts: Array,
    scales: Array,
    is_log_scale: bool,
    hessian: bool,
    gradient: Array,
    entries: Array,
    row_sums: Array,
) -> None:
    """Evaluate the detailed balance equations, with S = C + C^T and r = exp(v_j - v_i).

    The sum over j of (C_ji - r C_ij) / (1 + r) is added to `gradient`. `entries` is set to S_ij / (1 + r), or if
    `hessian` to S_ij r / (1 + r)^2 off the diagonal, and is added to `row_sums`. `scales` is exp(v), or v if
    `is_log_scale`.
    """
    batch_size = scales.shape[1]
    for i in range(len(indptr) - 1):
        for e in range(indptr[i], indptr[i + 1]):
            j = indices[e]
            for b in range(batch_size):
                weight_i, weight_j = scales[i, b], scales[j, b]
                if is_log_scale:
                    weight_i, weight_j = 1.0, np.exp(min(max(weight_j - weight_i, -300.0), 300.0))
                inverse_sum = 1.0 / (weight_i + weight_j)
                weight_i, weight_j = weight_i * inverse_sum, weight_j * inverse_sum
                entry = (forward_counts[e, b] + backward_counts[e, b]) * weight_i
                if hessian:
                    entry *= weight_j * (i != j)
                entries[e, b] = entry
                row_sums[i, b] += entry
                gradient[i, b] += backward_counts[e, b] * weight_i - forward_counts[e, b] * weight_j


@compile_kernel
def add_products(indptr: Array, indices: Array, entries: Array, vectors: Array, out: Array) -> None:
    """Add the product of each matrix of the batch with its column of `vectors` to `out`."""
    for i in range(len(indptr) - 1):
        for e in range(indptr[i], indptr[i + 1]):
            j = indices[e]
            for b in range(vectors.shape[1]):
                out[i, b] += entries[e, b] * vectors[j, b]
