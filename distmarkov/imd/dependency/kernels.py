"""Compiled inner loops of the dependency scores."""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from distmarkov.arrays import Array
from distmarkov.jit import compile_kernel


@compile_kernel
def whiten_residuals(overlaps: Array, thresholds: Array) -> Array:
    """Find, for each (r, r) overlap G, a T with T^T (1 - G) T = 1 on the directions of variance above its threshold.

    The method is Gram-Schmidt with pivoting on the largest residual variance. The other columns of T are zero.
    """
    n, r = overlaps.shape[0], overlaps.shape[1]
    whiteners = np.zeros((n, r, r))
    residual, basis, pivot_row, axis = np.empty((r, r)), np.empty((r, r)), np.empty(r), np.empty(r)
    for pair in range(n):
        for i in range(r):
            for j in range(r):
                basis[i, j] = i == j
                residual[i, j] = basis[i, j] - overlaps[pair, i, j]
        for step in range(r):
            pivot = 0
            for i in range(r):
                if residual[i, i] > residual[pivot, pivot]:
                    pivot = i
            if residual[pivot, pivot] <= thresholds[pair]:
                break
            scale = 1 / np.sqrt(residual[pivot, pivot])
            for j in range(r):
                pivot_row[j], axis[j] = residual[pivot, j] * scale, basis[pivot, j] * scale
                whiteners[pair, j, step] = axis[j]
            for i in range(r):
                coefficient = pivot_row[i]
                for j in range(r):
                    residual[i, j] -= coefficient * pivot_row[j]
                    basis[i, j] -= coefficient * axis[j]
    return whiteners


@compile_kernel
def compute_label_masks(rows: Array) -> Array:
    """Compute, for each column, a mask with bit i + 1 set if the label i occurs. All labels above 61 set bit 63."""
    masks = np.zeros(rows.shape[1], np.int64)
    for t in range(len(rows)):
        for j in range(rows.shape[1]):
            masks[j] |= 1 << min(rows[t, j] + 1, 63)
    return masks


@compile_kernel
def pack_states(rows: Array, labels: Array) -> Array:
    """Pack whether each row has each of the (n_states, n_sites) `labels` into (n_sites, n_states, n_words) bits."""
    n_states, n_sites = labels.shape
    bits = np.empty((n_sites, n_states, (len(rows) + 63) // 64), np.int64)
    words = np.empty(n_sites, np.int64)
    for w in range(bits.shape[2]):
        batch = rows[64 * w : 64 * w + 64]
        for state in range(n_states):
            for j in range(n_sites):
                words[j] = 0
            for t in range(len(batch)):
                for j in range(n_sites):
                    words[j] |= np.int64(batch[t, j] == labels[state, j]) << t
            for j in range(n_sites):
                bits[j, state, w] = words[j]
    return bits


@intrinsic  # type: ignore[untyped-decorator]
def _popcount(_context: object, word_type: Any) -> Any:
    return word_type(word_type), lambda _context, builder, _signature, arguments: builder.ctpop(arguments[0])


@compile_kernel
def count_common_bits(first: Array, second: Array, upper_only: bool) -> Array:
    """Count the set bits common to each row of `first` and each of `second`; `upper_only` skips the lower triangle."""
    counts = np.zeros((len(first), len(second)), np.int64)
    last_i, last_j = len(first) - 1, len(second) - 1
    for start in range(0, len(second), 32):  # these rows stay in the CPU cache during the loop over `first`
        for i in range(0, len(first), 4):  # unrolled 4 x 2, so that each loaded word is reused
            i1, i2, i3 = min(i + 1, last_i), min(i + 2, last_i), min(i + 3, last_i)
            for j in range(max(start, i * upper_only), min(start + 32, len(second)), 2):
                j1 = min(j + 1, last_j)
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = 0
                for w in range(first.shape[1]):
                    a, b = second[j, w], second[j1, w]
                    a0, b0 = a0 + _popcount(first[i, w] & a), b0 + _popcount(first[i, w] & b)
                    a1, b1 = a1 + _popcount(first[i1, w] & a), b1 + _popcount(first[i1, w] & b)
                    a2, b2 = a2 + _popcount(first[i2, w] & a), b2 + _popcount(first[i2, w] & b)
                    a3, b3 = a3 + _popcount(first[i3, w] & a), b3 + _popcount(first[i3, w] & b)
                counts[i, j], counts[i1, j], counts[i2, j], counts[i3, j] = a0, a1, a2, a3
                counts[i, j1], counts[i1, j1], counts[i2, j1], counts[i3, j1] = b0, b1, b2, b3
    return counts
